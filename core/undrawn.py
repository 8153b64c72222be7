"""Arrays that are only planned, so that they can be written straight into a batch.

Stacking them, normalising them or moving their channels changes only the plan. `core/drawing.py` has the plans that
decode pictures.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from viewgrain.core import memory, native
from viewgrain.core.arrays import Array
from viewgrain.core.native import BYTES, FLOATS
from viewgrain.core.rowwise import each


class Irregular(ValueError):
    """Rows differ in their fields, shapes or types, so that they cannot be taken together."""


class Outputs(Protocol):
    """All that a drawing takes from one decode of a picture."""

    def source(self) -> native.Source | None:
        """Returns the picture, if the kernels can decode it by themselves."""

    def task(self, source: native.Source) -> native.Task: ...

    def draw(self) -> None:
        """Does the work with a library's decoder where needed, and raises if the file is bad."""


class Drawing:
    """The work of filling some arrays, grouped by file.

    Attributes:
        first: Functions that write arrays by themselves.
        files: The `Outputs` of each decode.
        last: Functions that need the others' results.
    """

    __slots__ = ("_derived", "_written", "files", "first", "last")

    def __init__(self) -> None:
        self.first: list[Callable[[], object]] = []
        self.files: dict[object, Any] = {}
        self.last: list[Callable[[], object]] = []
        self._written: list[tuple[Undrawn, Array]] = []  # Those that are complete before anything is derived.
        self._derived: list[tuple[Undrawn, Callable[[Array, Array], object], Array]] = []

    def add(self, value: Undrawn | Array, target: Array, levels: Array | None = None) -> None:
        """Plans to write `value` into `target`, which may have any strides."""
        if isinstance(value, Undrawn):
            derived = len(self._derived)
            value.add_to(self, target, levels)
            if type(value) is _Stacked and levels is None and len(self._derived) == derived:
                self._written.append((value, target))
        elif levels is None:
            self.last.append(functools.partial(memory.copy, value, target))
        else:
            self.last.append(functools.partial(_look_up, value, levels, target))

    def derive(self, value: Undrawn, function: Callable[[Array, Array], object], target: Array) -> None:
        """Plans `function(value, target)`. If `value` is an output too, it is drawn only there."""
        self._derived.append((value, function, target))

    def run(self) -> None:
        afterwards: list[Callable[[], object]] = []
        for value, function, target in self._derived:  # It grows by what a value is itself derived from.
            if (array := next((own for plan, own in self._written if _are_same(plan, value)), None)) is None:
                self.add(value, array := np.empty(value.shape, value.dtype))
            afterwards.append(functools.partial(function, array, target))
        if self.first:
            each(operator.call, self.first)
        if self.files:
            _draw_files(list(self.files.values()))
        for work in self.last + afterwards[::-1]:
            work()


def _draw_files(files: list[Outputs]) -> None:
    """The kernels take all that they can in one call, so that other threads have the GIL for all that time."""
    waiting = {outputs: source for outputs, source in zip(files, each(_begun, files), strict=True) if source}
    tasks: list[tuple[Outputs | None, native.Task]] = []
    if covered := [(outputs, source, source.coverage) for outputs, source in waiting.items() if source.coverage]:
        by_file = {id(source.data): outputs for outputs, source in waiting.items() if isinstance(outputs, native.Job)}
        for outputs, source, coverage in covered:  # Depth shares the decode of the picture whose alpha it needs.
            colours = by_file.pop(id(coverage.data), None)
            tasks.append((colours, colours.task(coverage) if colours else native.Job().drawn_from(coverage)))
            tasks.append((outputs, outputs.task(source)))
        begun = {outputs for outputs, _ in tasks}
        waiting = {outputs: source for outputs, source in waiting.items() if outputs not in begun}
    tasks += [(outputs, outputs.task(source)) for outputs, source in waiting.items()]
    for (failed, _), status in zip(tasks, native.run([task for _, task in tasks]), strict=True):
        if status != native.DONE and failed:
            failed.draw()


def _begun(outputs: Outputs) -> native.Source | None:
    if not (source := outputs.source()):
        outputs.draw()
    return source


def _are_same(one: Undrawn, other: Undrawn) -> bool:
    if type(one) is not _Stacked or type(other) is not _Stacked:
        return one is other
    return one.shape == other.shape and all(map(_are_same, one.rows(), other.rows()))


def _look_up(pixels: Array, levels: Array, target: Array) -> None:
    if pixels.flags.c_contiguous and target.flags.c_contiguous:
        pixels, target = pixels.reshape(-1, *pixels.shape[-2:]), target.reshape(-1, *pixels.shape[-2:])
    height, width = size = pixels.shape[-3:-1]
    for place in np.ndindex(pixels.shape[:-3]):
        job = native.Job()
        job.add((0, 1, 0, width, False), (0, 1, 0, height, False), target[place], levels)
        job.draw_patch(pixels[place], 0, 0, size, None)


class Undrawn:
    """The plan for an array.

    Attributes:
        colour_axis: If it is uint8 RGB that can be normalised while it is drawn, the axis of its channels: -1 or -3.
    """

    __slots__ = ("colour_axis", "dtype", "shape")
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    colour_axis: int | None
    is_image = False
    """Whether it comes from an `Image`."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def add_to(self, drawing: Drawing, target: Array, levels: Array | None) -> None:
        """`levels` is a float32 (3, 256) table with the output for each channel and byte, if it has a `colour_axis`."""
        raise NotImplementedError

    def rows(self) -> Sequence[Any]:
        """Returns the entries of its first axis."""
        return rows_of(np.asarray(self))

    def taken(self, rows: Array) -> Undrawn | Array:
        """Like `self[rows]`, for a non-empty array of row numbers."""
        return _restacked(self.rows(), rows.tolist())

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return np.asarray(drawn([self])[0], dtype)


def rows_of(value: Undrawn | Array) -> Sequence[Any]:
    if isinstance(value, Undrawn):
        return value.rows()
    return list(value) if value.ndim > 1 else [value[row, ...] for row in range(len(value))]


def taken(value: Undrawn | Array, rows: Array) -> Undrawn | Array:
    """Returns `value[rows]`, without copying large arrays."""
    if isinstance(value, Undrawn):
        return value.taken(rows) if rows.size else np.empty((*rows.shape, *value.shape[1:]), value.dtype)
    if rows.size and value.nbytes >= memory.SMALL * len(value):
        return _restacked(value, rows.tolist())
    return np.asarray(value[rows])


def _restacked(parts: Any, rows: list[Any]) -> Undrawn:
    return _Stacked([parts[row] if type(row) is int else _restacked(parts, row) for row in rows])


def colour_axis(value: Undrawn | Array) -> int | None:
    if isinstance(value, Undrawn):
        return value.colour_axis
    is_rgb = value.ndim > 2 and value.shape[-1] == 3 and value.dtype == BYTES
    return -1 if is_rgb and value.shape[-3] * value.shape[-2] * 3 >= memory.SMALL else None


class Computed(Undrawn):
    """What `function(*arguments, out)` writes. With `any_strides=False`, `out` is always contiguous."""

    __slots__ = ("_any_strides", "_write")

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: Any,
        function: Callable[..., object],
        *arguments: Any,
        any_strides: bool = True,
    ) -> None:
        self.shape, self.dtype, self.colour_axis = shape, np.dtype(dtype), None
        self._write, self._any_strides = functools.partial(function, *arguments), any_strides

    def add_to(self, drawing: Drawing, target: Array, levels: Array | None) -> None:
        if self._any_strides or target.flags.c_contiguous:
            drawing.first.append(functools.partial(self._write, target))
        else:
            drawing.first.append(lambda: memory.copy(np.asarray(self), target))


class _Stacked(Undrawn):
    __slots__ = ("_parts",)

    @property
    def is_image(self) -> bool:  # type: ignore[override]
        return getattr(self._parts[0], "is_image", False)

    def __init__(self, parts: Sequence[Any]) -> None:
        axes = {part.colour_axis if isinstance(part, Undrawn) else colour_axis(part) for part in parts}
        self._parts, self.shape, self.dtype = parts, (len(parts), *parts[0].shape), parts[0].dtype
        self.colour_axis = axes.pop() if len(axes) == 1 else None

    def add_to(self, drawing: Drawing, target: Array, levels: Array | None) -> None:
        for part, place in zip(self._parts, target, strict=True):
            if isinstance(part, Undrawn):
                part.add_to(drawing, place, levels)
            else:
                drawing.add(part, place, levels)

    def rows(self) -> Sequence[Any]:
        return self._parts


def stacked(parts: Sequence[Any]) -> Undrawn | Array:
    """Stacks arrays or plans of one shape and dtype. Only small arrays are copied now."""
    first = parts[0]
    shape, dtype, are_arrays = first.shape, first.dtype, True
    for part in parts:
        if part.shape != shape or part.dtype != dtype:
            raise Irregular(f"is {dtype} {shape} in one sample and {part.dtype} {part.shape} in another")
        are_arrays = are_arrays and not isinstance(part, Undrawn)
    if are_arrays and (first.nbytes < memory.SMALL or dtype.hasobject):
        return np.array(parts, dtype)
    return _Stacked(parts)


class _Changed(Undrawn):
    """Another plan or array with a change to each of its pictures."""

    __slots__ = ("_inner", "_setting")
    _inner: Undrawn | Array
    _setting: tuple[Any, ...]

    @property
    def is_image(self) -> bool:  # type: ignore[override]
        return getattr(self._inner, "is_image", False)

    def rows(self) -> Sequence[Any]:
        if self.ndim < 4:
            return super().rows()
        return [type(self)(row, *self._setting) for row in rows_of(self._inner)]  # type: ignore[call-arg]

    def taken(self, rows: Array) -> Undrawn | Array:
        if self.ndim < 4:
            return super().taken(rows)
        return type(self)(taken(self._inner, rows), *self._setting)  # type: ignore[call-arg]


class Levelled(_Changed):
    """Pictures that have a `colour_axis`, through a table of `levels`."""

    __slots__ = ()

    def __init__(self, inner: Undrawn | Array, levels: Array) -> None:
        self._inner, self._setting = inner, (levels,)
        self.shape, self.dtype, self.colour_axis = inner.shape, FLOATS, None

    def add_to(self, drawing: Drawing, target: Array, levels: Array | None) -> None:
        drawing.add(self._inner, target, *self._setting)


class Planar(_Changed):
    """(..., H, W, C) as (..., C, H, W)."""

    __slots__ = ()

    def __init__(self, inner: Undrawn | Array) -> None:
        *leading, height, width, channels = inner.shape
        self._inner, self._setting, self.shape, self.dtype = inner, (), (*leading, channels, height, width), inner.dtype
        self.colour_axis = -3 if colour_axis(inner) == -1 else None

    def add_to(self, drawing: Drawing, target: Array, levels: Array | None) -> None:
        drawing.add(self._inner, target.swapaxes(-3, -2).swapaxes(-2, -1), levels)


class Reversed(_Changed):
    """RGB (..., H, W, 3) as BGR."""

    __slots__ = ()

    def __init__(self, inner: Undrawn | Array) -> None:
        self._inner, self._setting, self.shape, self.dtype = inner, (), inner.shape, inner.dtype
        self.colour_axis = colour_axis(inner)

    def add_to(self, drawing: Drawing, target: Array, levels: Array | None) -> None:
        drawing.add(self._inner, target[..., ::-1], None if levels is None else levels[::-1].copy())


class _Derived(Undrawn):
    """What `function(array, out)` makes of a plan with the same first `leading` axes, whose rows it treats alike."""

    __slots__ = ("_function", "_inner", "_leading")

    def __init__(
        self,
        inner: Undrawn,
        leading: int,
        shape: tuple[int, ...],
        dtype: Any,
        function: Callable[[Array, Array], object],
    ) -> None:
        self._inner, self._leading, self._function = inner, leading, function
        self.shape, self.dtype, self.colour_axis = (*inner.shape[:leading], *shape), np.dtype(dtype), None

    def add_to(self, drawing: Drawing, target: Array, levels: Array | None) -> None:
        drawing.derive(self._inner, self._function, target)

    def _of(self, inner: Undrawn | Array, leading: int) -> Undrawn:
        return derived(inner, leading, self.shape[self._leading :], self.dtype, self._function)

    def rows(self) -> Sequence[Any]:
        return [self._of(row, self._leading - 1) for row in self._inner.rows()] if self._leading else super().rows()

    def taken(self, rows: Array) -> Undrawn | Array:
        return (
            self._of(self._inner.taken(rows), self._leading + rows.ndim - 1) if self._leading else super().taken(rows)
        )


def derived(
    value: Undrawn | Array, leading: int, shape: tuple[int, ...], dtype: Any, function: Callable[[Array, Array], object]
) -> Undrawn:
    """Plans an array with the first `leading` axes of `value`, and then `shape`."""
    if isinstance(value, Undrawn):
        return _Derived(value, leading, shape, dtype, function)
    return Computed((*value.shape[:leading], *shape), dtype, function, value)


def draw(value: Undrawn | Array, target: Array, levels: Array | None = None) -> None:
    (drawing := Drawing()).add(value, target, levels)
    drawing.run()


def drawn(sample: Any, wanted: Callable[[Undrawn], object] | None = None) -> Any:
    """Replaces the plans in `sample`'s nested dicts and lists, or those `wanted`, with arrays. It works in place."""
    drawing, found = None, list[tuple[Any, Any, Undrawn]]()
    if type(sample) is dict or type(sample) is list:
        _find_plans(sample, found)
    for holder, key, plan in found:
        if wanted is None or wanted(plan):
            drawing, holder[key] = drawing or Drawing(), np.empty(plan.shape, plan.dtype)
            plan.add_to(drawing, holder[key], None)
    if drawing:
        drawing.run()
    return sample


def _find_plans(holder: Any, found: list[tuple[Any, Any, Undrawn]]) -> None:
    for key, value in holder.items() if type(holder) is dict else enumerate(holder):
        if isinstance(value, Undrawn):
            found.append((holder, key, value))
        elif type(value) is dict or type(value) is list:
            _find_plans(value, found)
