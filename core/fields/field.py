"""What a field's class says: how it moves, renders, is undistorted and is stored."""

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
"""The keys under which a field is wanted, each with a size to stretch the canvas to, or None."""


class Canvas(Protocol):
    """A view. Asking for its size may read a picture's header, or fail if it has no picture."""

    @property
    def size(self) -> Size: ...


class Field:
    """A field that lies on its view's canvas. Not an ABC, whose `isinstance` is too slow for every field.

    The defaults suit a field of coordinates, which gives them as `arrays`.
    """

    KIND: ClassVar[str]
    """Its name in stored records."""

    def __init_subclass__(cls) -> None:
        if "KIND" in vars(cls):
            _KINDS.setdefault(cls.KIND, cls)

    def replace(self, **attributes: Any) -> Self:
        """Returns a shallow copy with these attributes replaced. They are not validated."""
        clone = object.__new__(type(self))
        clone.__dict__.update(self.__dict__, **attributes)
        return clone

    def warped(self, warp: Warp) -> Self:
        """This field on the canvas that `warp` leads to."""
        raise NotImplementedError

    def undistorted(self, undistortion: Undistortion) -> Self:
        raise NotImplementedError

    def fitted(self, canvas: Canvas) -> Self:
        """In the pixels of its canvas, if it may be given for another size."""
        return self

    def arrays(self, key: str) -> dict[str, Array]:
        raise NotImplementedError

    def rendered(self, requests: Requests, canvas: Canvas) -> list[tuple[str, Any]]:
        """The keys and values that `Render` gives for it."""
        moved = [(key, self.warped(Warp.resize(canvas.size, size)) if size else self) for key, size in requests]
        return [(name, array.astype(np.float32)) for key, field in moved for name, array in field.arrays(key).items()]

    def tensors(self, key: str) -> dict[str, Array]:
        """What readers of other libraries get. The keys must not vary between records."""
        return self.arrays(key)

    def verify(self, canvas: Canvas) -> None:
        """Raises a `DataError` unless it can be rendered."""

    def to_stored(self) -> dict[str, Any]:
        """The arguments of `from_stored`. They enter fingerprints, so not even their order may change."""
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
    """A read-only float64 copy of `value`, whose shape must end with `last_axes`."""
    array = np.array(value, np.float64)
    if array.shape == (0,):
        array = array.reshape(0, *last_axes)
    if array.shape[-len(last_axes) :] != last_axes:
        raise ValueError(f"{name} must have shape (..., {', '.join(map(str, last_axes))}), not {array.shape}.")
    array.flags.writeable = False
    return array
