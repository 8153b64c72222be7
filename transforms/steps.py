"""How a step is called, and what a step may declare about itself.

A declaration counts only in this package, and in the step's own class, since a subclass may do something else.

- `deferred` is a twin of `map` or `random_map` that takes and gives `Undrawn` pictures. Before any other step, the
  pictures are drawn.
- `takes_columns(columns)` says whether `map`, given these fields with a leading axis of rows, treats each row as it
  would treat it alone.
- `canvas_warp(size)`, or `canvas_warp(size, rng)` for a random step, gives all that a geometric step does to a
  canvas of that size. With it, the step takes a column of `Images`.
- `holds_the_gil` marks a step that goes with so much Python that threads would queue for the interpreter.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from grain.transforms import Map, MapWithIndex, RandomMap

from viewgrain.core.columns import Images, Rows
from viewgrain.core.drawing import Undrawn, drawn
from viewgrain.core.view import View

Step = Map | RandomMap | MapWithIndex | Callable[[Any], Any]
_Generator = Callable[[int, int], np.random.Generator]
_Function = TypeVar("_Function", bound=Callable[..., Any])


def declared(step: Step, name: str) -> Any:
    if type(step) is types.FunctionType:  # A wrapper made with `functools.wraps` inherits the mark of another.
        return step if vars(step).get(name) is step else None
    is_ours = str(type(step).__module__).startswith("viewgrain.")
    return getattr(step, name) if is_ours and name in vars(type(step)) else None


def only_moves_pictures(function: _Function) -> _Function:
    """Marks a function on rendered samples that at most moves or drops their pictures, and never looks at one.

    The pictures can then be drawn later, straight into the batch. In their place the function gets stand-ins.
    """
    vars(function)["deferred"] = function
    return function


def rows_have_axes(columns: Mapping[str, Any], fields: Iterable[str], count: int) -> bool:
    """Whether each row of these fields has `count` axes, so that work on the last `count` spares the axis of rows."""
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
    """Steps, with the way to call each worked out once."""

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
            elif warp and (name := _images_column(columns)):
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
