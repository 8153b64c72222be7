"""How steps are called: those that take a batch, and the adapter for all others."""

from __future__ import annotations

import contextvars
import functools
import inspect
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np
from grain.transforms import Map, MapWithIndex, RandomMap

from viewgrain.core.arrays import Array
from viewgrain.core.batch import Batch
from viewgrain.core.undrawn import Irregular, Undrawn, drawn
from viewgrain.core.view import View

Step = Map | RandomMap | MapWithIndex | Callable[[Any], Any] | Callable[[Any, np.random.Generator], Any]
Generators: TypeAlias = Sequence[np.random.Generator]
_Draws = Callable[[int], Generators]
"""Takes a random step's number, and gives each row's generator as it was before that step."""
_Function = TypeVar("_Function", bound=Callable[..., Any])

after_render = contextvars.ContextVar("after render", default=False)
"""Whether a dict is a rendered sample. Its fields have lost their types, so it must not be taken for a record."""


class BatchMap(Map):
    """The base of transforms that take many rows at once. A subclass defines `map_batch`.

    It is still a Grain `Map`: `map` treats one sample as a batch of one. `vg.batches` divides a batch among hosts and
    cores, so a row's result must not depend on the other rows.

    >>> class Centre(vg.transforms.BatchMap):
    ...     def map_batch(self, batch):
    ...         return batch.replace(x=batch["x"] - batch["x"].mean(axis=1, keepdims=True))
    >>> Centre().map({"x": [1.0, 3.0]})
    {'x': array([-1.,  1.])}
    """

    def map_batch(self, batch: Batch) -> Mapping[str, Any]:
        """Returns a `vg.Batch`, or a dict of fields with a leading axis of rows.

        If the rows differ in a field that it asks for, it is called again for each row by itself.
        """
        raise NotImplementedError

    def map(self, sample: Any) -> Any:
        return _checked(self.map_batch(Batch([sample])), 1, self).samples()[0]


class RandomBatchMap(RandomMap):
    """Like `BatchMap`, for a transform that draws random numbers. A subclass defines `random_map_batch`."""

    def random_map_batch(self, batch: Batch, rngs: Generators) -> Mapping[str, Any]:
        """Like `BatchMap.map_batch`. `rngs` has a generator for each row, which only that row may draw from."""
        raise NotImplementedError

    def random_map(self, sample: Any, rng: np.random.Generator) -> Any:
        return _checked(self.random_map_batch(Batch([sample]), [rng]), 1, self).samples()[0]


class Finisher:
    """A step that knows what some keys of the finished batch mean. The loader itself knows only `index` and `valid`."""

    def record_keys(self) -> Collection[str]:
        """Returns the keys that hold record numbers, and so are -1 in padding rows."""
        return ()

    def incomplete(self, batch: Mapping[str, Any]) -> Array | bool:
        """Returns which rows have fewer views than were asked for."""
        return False

    def remedy(self, odd_keys: Collection[str]) -> str | None:
        """Returns what to do about keys that only some samples have."""
        return None


class Rendering:
    """A step that turns views into dicts of arrays."""


def takes_batches(step: Any) -> bool:
    """Returns whether `step` is called with batches. A subclass that overrides `map` is not."""
    if isinstance(step, RandomMap):
        return type(step).random_map is RandomBatchMap.random_map
    return isinstance(step, Map) and type(step).map is BatchMap.map


class _RandomFunction(RandomMap):
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __repr__(self) -> str:
        return repr(self.function)

    def random_map(self, sample: Any, rng: np.random.Generator) -> Any:
        return self.function(sample, rng)


def is_random_function(step: Any) -> bool:
    """Returns whether `step` is a function of `(sample, rng)`: one that cannot be called without a second argument."""
    if isinstance(step, Map | RandomMap | MapWithIndex):
        return False
    try:
        parameters = inspect.signature(step).parameters.values()
    except (ValueError, TypeError):  # Some built-in functions have no signature.
        return False
    return sum(each.default is each.empty and each.kind < each.VAR_POSITIONAL for each in parameters) == 2


def with_inner_steps(steps: Sequence[Step]) -> Iterator[Step]:
    """Yields `steps`, and those that any of them runs as `Chain`s."""
    for step in steps:
        yield step
        for chain in step.chains if isinstance(step, Nesting) else ():
            yield from with_inner_steps(chain.steps)


class Nesting(RandomBatchMap):
    """A step that runs lists of other steps."""

    @functools.cached_property
    def chains(self) -> list[Chain]:
        return [Chain(steps) for steps in self._lists()]

    def _lists(self) -> Sequence[Sequence[Step]]:
        raise NotImplementedError


class _MovesPictures(BatchMap):
    __wrapped__: Callable[[Any], Any]

    def __init__(self, function: Callable[[Any], Any]) -> None:
        functools.update_wrapper(self, function)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.__wrapped__(*arguments, **options)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self.__wrapped__.__get__(instance, owner)

    def map_batch(self, batch: Batch) -> Batch:
        return batch.each(lambda sample: _alone([self], drawn(sample, _is_no_image), [()]))


def _is_no_image(plan: Undrawn) -> bool:
    return not plan.is_image


def only_moves_pictures(function: _Function) -> _Function:
    """Decorates a function on rendered samples that may rename or drop their images, but never reads their pixels.

    Decoding can then wait until after the function, and write straight into the batch. The function receives
    placeholder objects in place of the image arrays.
    """
    return cast(_Function, _MovesPictures(function))


class Chain:
    """A sequence of steps, as a function of a batch. Consecutive steps that take samples run row by row."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps = tuple(_RandomFunction(cast(Any, step)) if is_random_function(step) else step for step in steps)
        renders = (any(isinstance(inner, Rendering) for inner in with_inner_steps([step])) for step in steps)
        self._render_at = next(itertools.compress(itertools.count(), renders), len(steps))
        self._stages = list[tuple[bool, list[int]]]()
        for is_batched, run in itertools.groupby(range(len(steps)), lambda number: takes_batches(steps[number])):
            numbers = list(run)
            self._stages += [(True, [number]) for number in numbers] if is_batched else [(False, numbers)]

    @property
    def is_random(self) -> bool:
        return any(isinstance(step, RandomMap) for step in self.steps)

    def __call__(self, batch: Batch, draws: _Draws, positions: Sequence[int]) -> Batch:
        token = after_render.set(after_render.get())
        try:
            for is_batched, numbers in self._stages:
                if numbers[0] > self._render_at:
                    after_render.set(True)
                if is_batched:
                    batch = self._together(numbers[0], batch, draws)
                else:
                    batch = self._adapted(numbers, batch, draws, positions)
        finally:
            after_render.reset(token)
        return batch

    def within(self, batch: Batch, rngs: Generators) -> Batch:
        """Runs the steps inside another step, all of them on its generators."""
        states: dict[int, list[Any]] = {}

        def draws(number: int) -> Generators:
            if number in states:
                for rng, state in zip(rngs, states[number], strict=True):
                    rng.bit_generator.state = state
            else:
                states[number] = [rng.bit_generator.state for rng in rngs]
            return rngs

        return self(batch, draws, [0] * batch.rows)

    def _together(self, number: int, batch: Batch, draws: _Draws) -> Batch:
        step: Any = self.steps[number]
        is_random = isinstance(step, RandomMap)

        def call(rows: Batch, rngs: Any) -> Batch:
            return _checked(step.random_map_batch(rows, rngs) if is_random else step.map_batch(rows), rows.rows, step)

        try:
            return call(batch, is_random and draws(number))
        except Irregular:
            if batch.rows == 1:
                raise
        rngs = draws(number) if is_random else [None] * batch.rows
        return batch.each(lambda sample, rng: call(Batch([sample]), [rng]).samples(draw=False)[0], rngs)

    def _adapted(self, numbers: list[int], batch: Batch, draws: _Draws, positions: Sequence[int]) -> Batch:
        functions: list[Callable[..., Any]] = []
        arguments: list[Any] = []
        for number in numbers:
            if isinstance(step := self.steps[number], RandomMap):
                functions.append(step.random_map)
                arguments.append(zip(draws(number)))
            elif isinstance(step, MapWithIndex) and not isinstance(step, Map):
                functions.append(functools.partial(_with_index, step))
                arguments.append(zip(positions))
            else:
                functions.append(step.map if isinstance(step, Map) else step)
                arguments.append([()] * batch.rows)
        return batch.each(lambda sample, *more: _alone(functions, drawn(sample), more), *arguments)


def _with_index(step: MapWithIndex, sample: Any, position: int) -> Any:
    return step.map_with_index(position, sample)


def _alone(functions: Sequence[Callable[..., Any]], sample: Any, arguments: Sequence[tuple[Any, ...]]) -> Any:
    """The adapter: applies functions of a sample to one."""
    given = _arrays_in(sample, [])  # The list keeps them alive, and so their ids their own.
    for function, more in zip(functions, arguments, strict=True):
        if (sample := function(sample, *more)) is None:  # Grain would drop the element, and later rows would shift.
            raise TypeError(
                f"The step {getattr(function, '__self__', function)!r} returned None. It must return the sample."
            )
    return owned(sample, set(map(id, given))) if _arrays_in(sample, []) else sample


def _arrays_in(value: Any, found: list[Array]) -> list[Array]:
    for item in value.fields.values() if type(value) is View else value.values() if type(value) is dict else [value]:
        if type(item) is np.ndarray:
            found.append(item)
        elif type(item) is dict:
            _arrays_in(item, found)
    return found


def owned(value: Any, given: Collection[int] = ()) -> Any:
    """Copies the arrays in a step's result, except those `given` by id, since it may reuse them for the next row."""
    if type(value) is np.ndarray:
        return value.copy(order="K") if value.flags.writeable and id(value) not in given else value
    if type(value) is dict:
        return {name: owned(item, given) for name, item in value.items()}
    if type(value) is View:
        copies = {name: owned(item, given) for name, item in value.fields.items() if type(item) in (np.ndarray, dict)}
        return View.of(value.fields | copies, value.known_size)
    return value


def _checked(result: Any, rows: int, step: Any) -> Batch:
    if not isinstance(result, Mapping):
        raise TypeError(f"The step {step!r} returned a {type(result).__name__}. It must return a vg.Batch or a dict.")
    batch = result if isinstance(result, Batch) else Batch.of(result, rows)
    if batch.rows != rows:
        raise ValueError(f"The step {step!r} returned {batch.rows} rows for {rows}.")
    return batch
