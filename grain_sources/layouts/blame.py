"""Names the file whose content made the code that reads it fail."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from viewgrain.core.errors import DataError

DAMAGED = "its manifest is damaged", "Copy or convert the dataset again."
"""The cause and remedy for a converted dataset that is not as its layout stored it."""


@contextlib.contextmanager
def blaming(where: str, cause: str = "", remedy: str = "Correct or remove it.") -> Iterator[None]:
    """Turns errors such as `KeyError` and `ValueError` inside the block into a `DataError`, with their detail."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        detail = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise DataError(where, f"{cause} ({detail})" if cause and detail else cause or detail, remedy) from None
