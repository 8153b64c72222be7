"""One field over time."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.core.fields.field import Canvas, Field, Requests
from viewgrain.core.fields.image import Image
from viewgrain.core.fields.raster import Raster
from viewgrain.core.undistortion import Undistortion
from viewgrain.core.undrawn import drawn, stacked
from viewgrain.core.warp import Warp

_EMPTY = "A clip needs at least one frame."


class Clip(Field):
    """The frames of a video, or of its masks, depth, flow, boxes or cameras. They render with a leading time axis.

    `SampleClip` chooses the same frames from every clip in a view, and only those are read and decoded. All frames get
    the same crop, resize and flip. `len(clip)` is the number of frames, `clip[t]` is a frame, and a slice is a clip.

    Args:
        frames: A list or array of frames, or a list of file paths. Any other sequence, such as a video reader, is
            indexed for a frame's bytes or array only when that frame is needed. Frames are not cached.
        field: The class or function that wraps each frame that is not a field yet, such as `vg.Mask`. With
            `np.asarray` the frames are plain numbers, such as actions.
        origin: Where the data comes from, for error messages.
    """

    KIND = "clip"

    def __init__(self, frames: Sequence[Any] | Array, field: Callable[[Any], Any] = Image, *, origin: str = "") -> None:
        if isinstance(frames, str | bytes | Field) or not (
            hasattr(frames, "__getitem__") and hasattr(frames, "__len__")
        ):
            raise TypeError(f"Clip takes a sequence of frames, not a {type(frames).__name__}.")
        if not len(frames):
            raise ValueError(_EMPTY)
        if field is Image and isinstance(frames, np.ndarray) and frames.shape[2:] in ((1,), (3,), (4,)):
            raise ValueError(f"Clip takes frames as (T, H, W, C), and {frames.shape} is one picture.")
        self.origin = origin
        self._frames: _Frames | list[Any] = _Frames(frames, field, origin)
        self._numbers: Sequence[int] = range(len(frames))
        self._changes: tuple[Callable[[Any], Any], ...] = ()

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, time: int | slice) -> Any:
        if isinstance(time, slice):
            return self.taken(range(len(self))[time])
        frame = self._frames[self._numbers[operator.index(time)]]
        for change in self._changes:
            frame = change(frame)
        return frame

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return np.array(list(self), dtype)

    def __repr__(self) -> str:
        return f"Clip({len(self)} of {self.kind.__name__})"

    @property
    def kind(self) -> type:
        """The class of its frames."""
        return type(self[0])

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of frames, and then the (height, width) of rasters or the shape of plain numbers."""
        first = self[0]
        return len(self), *(first.size if isinstance(first, Raster) else getattr(first, "shape", ()))

    def taken(self, times: Iterable[int]) -> Self:
        """Returns a clip of the frames at these indices."""
        if not (numbers := [self._numbers[time] for time in times]):
            raise ValueError(_EMPTY)
        return self.replace(_numbers=numbers)

    def mapped(self, change: Callable[[Any], Any]) -> Self:
        """Returns a clip whose frames are `change(frame)`. `change` is called on every access to a frame."""
        return self.replace(_changes=(*self._changes, change))

    def held(self) -> Self:
        """Returns a copy that holds on to its frames, so that each is read at most once."""
        return self.replace(_frames=list(self), _numbers=range(len(self)), _changes=())

    def warped(self, warp: Warp) -> Self:
        return self.mapped(functools.partial(_if_field, "warped", warp))

    def undistorted(self, undistortion: Undistortion) -> Self:
        return self.mapped(functools.partial(_if_field, "undistorted", undistortion))

    def rendered(self, requests: Requests, canvas: Canvas) -> list[tuple[str, Any]]:
        if not issubclass(self.kind, Field):
            if requests[-1][1]:
                raise ValueError(f"Render cannot resize {requests[-1][0]!r}, which is a clip of plain numbers.")
            return self._stacked([[(key, np.asarray(frame)) for key, _ in requests] for frame in self])
        return self._stacked([frame.fitted(canvas).rendered(requests, canvas) for frame in self._frames_of_one_kind()])

    def _frames_of_one_kind(self) -> list[Any]:
        frames = list(self)
        if len(kinds := {getattr(frame, "KIND", "numbers") for frame in frames}) > 1:
            raise self._error(f"its frames are of several kinds: {', '.join(sorted(kinds))}")
        return frames

    def _stacked(self, frames: list[list[tuple[str, Any]]]) -> list[tuple[str, Any]]:
        """Stacks each key's arrays or plans over time."""
        forms = [[(key, value.dtype, value.shape) for key, value in frame] for frame in frames]
        if odd := next((form for form in forms if form != forms[0]), None):
            one, other = (", ".join("{} {} {}".format(*output) for output in form) for form in (forms[0], odd))
            raise self._error(f"one frame gives {one}, and another {other}")
        return [(key, stacked([frame[n][1] for frame in frames])) for n, (key, _) in enumerate(frames[0])]

    def _error(self, cause: str) -> DataError:
        remedy = "Give all frames one form, padding boxes and points to one count."
        return DataError(f"{self.origin or 'data in memory'} (clip)", cause, remedy)

    def tensors(self, key: str) -> dict[str, Array]:
        def of(frame: Any) -> dict[str, Array]:
            if isinstance(frame, Raster):
                return {key: frame.whole()}
            return frame.tensors(key) if isinstance(frame, Field) else {key: np.asarray(frame)}

        return dict(drawn(dict(self._stacked([list(of(frame).items()) for frame in self]))))

    def verify(self, canvas: Canvas) -> None:
        for frame in self._frames_of_one_kind():
            if isinstance(frame, Field):
                frame.verify(canvas)

    def to_stored(self) -> dict[str, Any]:
        return {"frames": list(self)}

    @classmethod
    def from_stored(cls, **arguments: Any) -> Self:
        return cls(arguments["frames"], np.asarray).held()


class _Frames:
    """Builds a frame on every access. If frames were cached, a list of clips would end up holding the whole dataset."""

    def __init__(self, items: Sequence[Any] | Array, field: Callable[[Any], Any], origin: str) -> None:
        is_raster = isinstance(field, type) and issubclass(field, Raster)
        self._is_lazy = is_raster and not isinstance(items, list | tuple | np.ndarray)
        self._items, self._field, self._origin = items, field, origin

    def __getitem__(self, number: int) -> Any:
        item: Any = functools.partial(_read, self._items, number) if self._is_lazy else self._items[number]
        frame = item if isinstance(item, Field) else self._field(item)
        if isinstance(frame, Raster) and not frame.origin:
            return frame.replace(origin=f"{self._origin or 'data in memory'}, frame {number}")
        return frame


def _read(items: Any, number: int) -> bytes | Array:
    item = items[number]
    data = item if isinstance(item, bytes | bytearray | memoryview) else np.asarray(item)
    if isinstance(data, np.ndarray) and data.ndim < 2:
        raise TypeError(f"A clip's {type(items).__name__} must give bytes or arrays, not a {type(item).__name__}.")
    return data  # type: ignore[return-value]


def _if_field(method: str, argument: Any, frame: Any) -> Any:
    return getattr(frame, method)(argument) if isinstance(frame, Field) else frame


def first_of(field: Any) -> Any:
    """Returns a clip's first frame, or any other field as it is."""
    return field[0] if isinstance(field, Clip) else field


def frames_of(field: Any) -> Iterable[Any]:
    """Returns a clip's frames, or any other field as a single frame."""
    return field if isinstance(field, Clip) else (field,)


def each_frame(field: Any, change: Callable[[Any], Any]) -> Any:
    """Applies `change` to each frame of a clip, or to any other field directly."""
    return field.mapped(change) if isinstance(field, Clip) else change(field)
