"""The base class of spatial fields, which says how each is warped, rendered, undistorted and stored."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Protocol, Self, cast

import numpy as np
import numpy.typing as npt

from viewgrain.core import kinds
from viewgrain.core.arrays import Array, Size
from viewgrain.core.undistortion import Undistortion
from viewgrain.core.warp import Warp

Move = Callable[[npt.ArrayLike], Array]
Requests = Sequence[tuple[str, Size | None]]
"""The outputs wanted from a field: each is a key, and a size to resize the canvas to or None."""


class Canvas(Protocol):
    """What a field needs of its view. `size` may read a picture's header, and raises if the view has no canvas."""

    @property
    def size(self) -> Size: ...


class Field:
    """The base class of the fields that lie on a view's canvas. Derive from it for a new kind of coordinates.

    A subclass defines `KIND`, `moved`, `arrays` and `to_stored`, and is never changed in place. It then follows every
    crop, resize, flip, rotation and undistortion, and can be kept by a recipe, converted and fingerprinted. The other
    methods, except `from_stored`, are internal.

    >>> import numpy as np
    >>> class Arrows(vg.Field):
    ...     KIND = "example.arrows"
    ...     def __init__(self, ends):
    ...         self.ends = np.array(ends, float)  # (N, tail and head, x and y)
    ...     def moved(self, move, size):
    ...         return Arrows(move(self.ends))
    ...     def arrays(self, key):
    ...         return {key: self.ends[:, 0], f"{key}_vector": self.ends[:, 1] - self.ends[:, 0]}
    ...     def to_stored(self):
    ...         return {"ends": self.ends}
    >>> view = vg.View(image=vg.Image(np.zeros((48, 64, 3), np.uint8)), gaze=Arrows([[[10, 20], [13, 24]]]))
    >>> sample = vg.transforms.Render().map(vg.transforms.Flip().map(view))
    >>> sample["gaze"].tolist(), sample["gaze_vector"].tolist()
    ([[54.0, 20.0]], [[-3.0, 4.0]])
    """

    KIND: ClassVar[str]
    """Its name in stored records. Yours needs a dot, as in "my_project.lines", which keeps it apart from ours."""

    def __init_subclass__(cls) -> None:
        if "KIND" in vars(cls):
            kinds.register(cls)

    # This is not an ABC, because `isinstance` on an ABC is too slow to call for every field.
    def __new__(cls, *_: Any, **__: Any) -> Self:
        _require_complete(cast(Any, cls))
        return object.__new__(cls)

    def moved(self, move: Move, size: Size) -> Self:
        """Returns a new field on the next canvas, whose (height, width) is `size`.

        `move` maps positions (..., 2), as (x, y) in pixels, to that canvas. It may mirror, and it bends straight lines
        if it undistorts. So hold lengths and angles as points, and compute them in `arrays`.
        """
        raise NotImplementedError

    def arrays(self, key: str) -> dict[str, Array]:
        """Returns what `Render` outputs for this field under the name `key`. Floats become float32."""
        raise NotImplementedError

    def to_stored(self) -> dict[str, Any]:
        """Returns the arguments for `from_stored`, as arrays, numbers or text.

        They enter fingerprints, so not even their order may change.
        """
        raise NotImplementedError

    @classmethod
    def from_stored(cls, **arguments: Any) -> Self:
        """Builds the field from the result of `to_stored`, by default with the constructor."""
        return cls(**arguments)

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
        return self._checked(self.moved(_on_floats(warp.points), warp.size))

    def undistorted(self, undistortion: Undistortion) -> Self:
        return self._checked(self.moved(_on_floats(undistortion.points), undistortion.size))

    def _checked(self, moved: Self) -> Self:
        """Anything else would pass as a plain value, and stay behind at the next step."""
        if not isinstance(moved, Field):
            raise TypeError(f"{type(self).__name__}.moved must return a new field, not a {type(moved).__name__}.")
        return moved

    def fitted(self, canvas: Canvas) -> Self:
        """Returns this field in the pixels of `canvas`. Only a camera can be given for another size."""
        return self

    def rendered(self, requests: Requests, canvas: Canvas) -> list[tuple[str, Any]]:
        """Returns the (key, value) pairs that `Render` outputs for this field."""
        outputs = []
        for key, size in requests:
            for name, array in (self.warped(Warp.resize(canvas.size, size)) if size else self).arrays(key).items():
                outputs.append((name, np.array(array, np.float32 if np.asarray(array).dtype.kind == "f" else None)))
        return outputs

    def tensors(self, key: str) -> dict[str, Array]:
        """Returns the plain arrays to store for other libraries, such as TFDS. Every record must give the same keys."""
        return self.arrays(key)

    def verify(self, canvas: Canvas) -> None:
        """Raises a `DataError` unless it can be rendered."""


@functools.cache
def _require_complete(cls: Any) -> None:
    """It runs on first use, since cloudpickle defines a class empty and then fills it in."""

    def lacks(*names: str) -> bool:
        return all(getattr(cls, name, None) is getattr(Field, name, None) for name in names)

    needed = {
        # With its parent's kind, it would be read back as the parent.
        "KIND": lacks("KIND") or (kinds.is_users(cls.KIND) and "KIND" not in vars(cls)),
        "moved(self, move, size)": lacks("moved", "warped"),
        "arrays(self, key)": lacks("arrays", "rendered"),
        "to_stored(self)": lacks("to_stored"),
    }
    if missing := [name for name, is_missing in needed.items() if is_missing]:
        raise TypeError(f"{cls.__name__} must define {' and '.join(missing)}. See help(vg.Field).")
    if "KIND" in vars(cls):
        kinds.register(cls)


def _on_floats(move: Callable[[Array], Array]) -> Move:
    return lambda xy: move(frozen_floats(xy, "The positions given to move", 2))


def frozen_floats(value: npt.ArrayLike, name: str, *last_axes: int) -> Array:
    """Returns a read-only float64 copy of `value`, whose shape must end with `last_axes`."""
    array = np.array(value, np.float64)
    if array.shape == (0,):
        array = array.reshape(0, *last_axes)
    if array.shape[-len(last_axes) :] != last_axes:
        raise ValueError(f"{name} must have shape (..., {', '.join(map(str, last_axes))}), not {array.shape}.")
    array.setflags(write=False)
    return array
