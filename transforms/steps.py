"""Calls the steps of a stream, and defines what a step may declare to be run faster.

A class's declaration counts only in this package, and is not inherited, since a subclass may behave differently.

- `deferred` is a version of `map` or `random_map` that accepts and returns `Undrawn` pictures. They are drawn before
  the next step that lacks it.
- `takes_columns(columns)` returns whether `map` can take these fields with a leading axis of rows, with the same
  result as row by row.
- `canvas_warp(size)`, or `canvas_warp(size, rng)` for a random step, returns the `Warp` that is a geometric step's
  whole effect on a canvas of that size. With it, the step can be applied to a column of `Images`.
- `holds_the_gil` marks a step of a pipeline that spends so long in Python that threads would contend for the GIL.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from grain.transforms import Map, MapWithIndex, RandomMap

from viewgrain.core.columns import Images, Rows, only_pictures_move
from viewgrain.core.drawing import Undrawn, drawn
from viewgrain.core.view import View

Step = Map | RandomMap | MapWithIndex | Callable[[Any], Any]
_Generator = Callable[[int, int], np.random.Generator]
_Function = TypeVar("_Function", bound=Callable[..., Any])


def declared(step: Step, name: str) -> Any:
    """Returns what `step` declares under `name`, or None."""
    if type(step) is types.FunctionType:  # `functools.wraps` copies marks, so a mark names its function.
        return step if vars(step).get(name) is step else None
    is_ours = str(type(step).__module__).startswith("viewgrain.")
    return getattr(step, name) if is_ours and name in vars(type(step)) else None


def only_moves_pictures(function: _Function) -> _Function:
    """Decorates a function on rendered samples that may rename or drop their images, but never reads their pixels.

    Decoding can then wait until after the function, and write straight into the batch. The function receives
    placeholder objects in place of the image arrays.
    """
    vars(function)["deferred"] = function
    return function


def rows_have_axes(columns: Mapping[str, Any], fields: Iterable[str], count: int) -> bool:
    """Returns whether these columns are arrays with at least `count` axes besides the leading axis of rows."""
    return all(isinstance(column := columns.get(name), np.ndarray) and column.ndim > count for name in fields)


def rows_are_undrawn(columns: Mapping[str, Any], fields: Iterable[str]) -> bool:
    return all(type(column := columns.get(name)) is Rows and type(column[0]) is Undrawn for name in fields)


class _Call(NamedTuple):
    step: Step
    function: Callable[..., Any]
    is_random: bool
    takes_position: bool
    needs_drawing: bool


class Chain:
    """A sequence of steps. How to call each one is worked out once, not for every sample."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps, self._calls, follows_deferred = steps, [], False
        for step in steps:
            is_random = isinstance(step, RandomMap)
            takes_position = isinstance(step, MapWithIndex) and not isinstance(step, RandomMap | Map)
            deferred = declared(step, "deferred")
            function = deferred or _method(step)
            self._calls.append(_Call(step, function, is_random, takes_position, follows_deferred and not deferred))
            follows_deferred = bool(deferred)
        self.defers = follows_deferred
        """Whether the result may hold `Undrawn` pictures."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Chain, (self._steps,)  # Not every bound method can be pickled.

    def __call__(self, sample: Any, position: int, generator: _Generator, start: int = 0) -> Any:
        """Applies the steps from number `start` on. Random step n draws from `generator(position, n)`."""
        for number, (step, function, is_random, takes_position, needs_drawing) in enumerate(self._calls[start:], start):
            if needs_drawing:
                sample = drawn(sample)
            if is_random:
                sample = function(sample, generator(position, number))
            else:
                sample = function(position, sample) if takes_position else function(sample)
            if sample is None:  # Grain would drop the element, and every later row would shift.
                raise TypeError(f"The step {step!r} returned None. It must return the sample.")
        return sample

    def columns(
        self, columns: Mapping[str, Any], positions: Sequence[int], generator: _Generator
    ) -> tuple[Mapping[str, Any], int]:
        """Applies the leading steps that take these columns. Returns the result, and how many steps that was."""
        for number, (step, _, is_random, _, needs_drawing) in enumerate(self._calls):
            if needs_drawing and any(rows_are_undrawn(columns, [name]) for name in columns):
                return columns, number
            takes_columns, warp = declared(step, "takes_columns"), declared(step, "canvas_warp")
            if takes_columns and takes_columns(columns):
                columns = _method(step)(columns)
            elif warp and (name := _images_column(columns)) and only_pictures_move(columns, name):
                draws = [[generator(position, number) for position in positions]] if is_random else []
                moved = columns[name].warped(map(warp, columns[name].sizes(), *draws))
                columns = View.of({**columns, name: moved})
            else:
                return columns, number
        return columns, len(self._calls)


def _images_column(columns: Mapping[str, Any]) -> str | None:
    return next((name for name, column in columns.items() if type(column) is Images), None)


def _method(step: Step) -> Callable[..., Any]:
    if isinstance(step, RandomMap):
        return step.random_map
    if isinstance(step, Map):
        return step.map
    return step.map_with_index if isinstance(step, MapWithIndex) else step
