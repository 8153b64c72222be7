"""Type aliases shared by every layer, and tests of dtypes."""

from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]
Size: TypeAlias = tuple[int, int]
"""(height, width)."""
Box: TypeAlias = tuple[float, float, float, float]
"""(x0, y0, x1, y1), with the picture's corner at (0, 0)."""
Region: TypeAlias = tuple[int, int, int, int]
"""(left, top, right, bottom) in whole pixels. It lies inside the picture and is not empty."""
Colour: TypeAlias = tuple[int, int, int]

BLACK: Colour = (0, 0, 0)
WHITE: Colour = (255, 255, 255)


def is_bfloat16(dtype: np.dtype[Any]) -> bool:
    """Compares the type's name, since `ml_dtypes` can take a second to import."""
    return dtype.type.__name__ == "bfloat16"


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or is_bfloat16(dtype)


def is_real(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biuf" or is_bfloat16(dtype)
