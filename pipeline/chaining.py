"""Keeps what batches know of themselves when Grain's `map`, `batch` and the like follow them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import grain

from viewgrain.pipeline import hosts


def _chained(name: str) -> Callable[..., Any]:
    @functools.wraps(method := getattr(grain.IterDataset, name))
    def chained(self: Any, *arguments: Any, **options: Any) -> Any:
        return _followed(method(self, *arguments, **options), self._count)

    return chained


class Chainable(grain.IterDataset[Any]):
    """Batches, or what follows them one for one or in groups."""

    _count: int | None
    """How many elements it gives. None is endless."""

    map, random_map, map_with_index, seed = map(_chained, ("map", "random_map", "map_with_index", "seed"))

    def batch(
        self, batch_size: int, *, drop_remainder: bool = False, batch_fn: Callable[[Sequence[Any]], Any] | None = None
    ) -> Any:
        """Stacks so many batches along a new first axis. They stay on their devices."""
        stacks = grain.IterDataset.batch(
            self, batch_size, drop_remainder=drop_remainder, batch_fn=batch_fn or hosts.stack
        )
        spare = 0 if drop_remainder else batch_size - 1
        return _followed(stacks, None if self._count is None else (self._count + spare) // batch_size)

    def __len__(self) -> int:
        if self._count is None:
            raise TypeError("These batches are endless. Pass epochs= to vg.batches, or use its steps_per_epoch.")
        return self._count

    def __bool__(self) -> bool:
        return True


def _followed(dataset: Any, count: int | None) -> Any:
    """Its class is changed in place. A wrapper would be one more node, and Grain derives seeds from their depth."""
    dataset.__class__, dataset._count = _with_stats(dataset.__class__), count
    return dataset


def _empty(kind: Any) -> Any:
    return object.__new__(_with_stats(kind))


@functools.cache
def _with_stats(kind: Any) -> type:
    def iterate(self: Any) -> Any:
        iterator = source = kind.__iter__(self)
        while not hasattr(source, "stats"):
            (source,) = vars(source)["_parents"]
        iterator.stats = source.stats
        return iterator

    def describe(self: Any) -> str:
        return f"<{kind.__name__} of {self.parents[0]!r}>"

    def reduce(self: Any) -> tuple[Any, ...]:
        return _empty, (kind,), vars(self)

    members = {"__iter__": iterate, "__repr__": describe, "__reduce__": reduce}
    return type(kind)(kind.__name__, (Chainable, kind), members)  # type: ignore[no-any-return]
