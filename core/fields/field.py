"""The base class of spatial fields, which says how each is warped, rendered, undistorted and stored."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Sequence
from typing import Any, ClassVar, Protocol, Self

import numpy as np
import numpy.typing as npt

from viewgrain.core.arrays import Array, Size
from viewgrain.core.undistortion import Undistortion
from viewgrain.core.warp import Warp

_KINDS: dict[str, type[Field]] = {}

Requests = Sequence[tuple[str, Size | None]]
"""The outputs wanted from a field: each is a key, and a size to resize the canvas to or None."""


class Canvas(Protocol):
    """What a field needs of its view. `size` may read a picture's header, and raises if the view has no canvas."""

    @property
    def size(self) -> Size: ...


class Field:
    """A field that lies on its view's canvas.

    The defaults suit a field of coordinates, which implements `arrays`. This is not an ABC, because `isinstance` on an
    ABC is too slow to call for every field.
    """

    KIND: ClassVar[str]
    """Its name in stored records."""

    def __init_subclass__(cls) -> None:
        if "KIND" in vars(cls):
            _KINDS.setdefault(cls.KIND, cls)

    def replace(self, **attributes: Any) -> Self:
        """Returns a shallow copy with these attributes replaced. They are not validated."""
        clone = object.__new__(type(self))
        object.__setattr__(clone, "__dict__", self.__dict__ | attributes)
        return clone

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        """Refuses, since NumPy would otherwise batch fields as objects."""
        raise TypeError(f"A vg.{type(self).__name__} is not an array yet. Put Render() before the batching.")

    def warped(self, warp: Warp) -> Self:
        """Returns this field on the output canvas of `warp`."""
        raise NotImplementedError

    def undistorted(self, undistortion: Undistortion) -> Self:
        raise NotImplementedError

    def fitted(self, canvas: Canvas) -> Self:
        """Returns this field in the pixels of `canvas`. Only a camera can be given for another size."""
        return self

    def arrays(self, key: str) -> dict[str, Array]:
        raise NotImplementedError

    def rendered(self, requests: Requests, canvas: Canvas) -> list[tuple[str, Any]]:
        """Returns the (key, value) pairs that `Render` outputs for this field."""
        outputs = []
        for key, size in requests:
            for name, array in (self.warped(Warp.resize(canvas.size, size)) if size else self).arrays(key).items():
                outputs.append((name, array.astype(np.float32)))
        return outputs

    def tensors(self, key: str) -> dict[str, Array]:
        """Returns the plain arrays to store for other libraries, such as TFDS. Every record must give the same keys."""
        return self.arrays(key)

    def verify(self, canvas: Canvas) -> None:
        """Raises a `DataError` unless it can be rendered."""

    def to_stored(self) -> dict[str, Any]:
        """Returns the arguments for `from_stored`. They enter fingerprints, so not even their order may change."""
        raise NotImplementedError

    @classmethod
    def from_stored(cls, **arguments: Any) -> Self:
        return cls(**arguments)


def field_class(kind: str) -> type[Field]:
    if kind not in _KINDS and str(kind).isidentifier():
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module(f"{__package__}.{kind}")
    return _KINDS[kind]


def frozen_floats(value: npt.ArrayLike, name: str, *last_axes: int) -> Array:
    """Returns a read-only float64 copy of `value`, whose shape must end with `last_axes`."""
    array = np.array(value, np.float64)
    if array.shape == (0,):
        array = array.reshape(0, *last_axes)
    if array.shape[-len(last_axes) :] != last_axes:
        raise ValueError(f"{name} must have shape (..., {', '.join(map(str, last_axes))}), not {array.shape}.")
    array.setflags(write=False)
    return array
