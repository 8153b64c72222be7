"""Keeps `len()` and `stats()` working when Grain's `map`, `batch` and the like are applied to batches."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import grain

from viewgrain.core import grain_internals
from viewgrain.pipeline import hosts


def _chained(name: str, doc: str) -> Callable[..., Any]:
    @functools.wraps(method := getattr(grain.IterDataset, name))
    def chained(self: Any, *arguments: Any, **options: Any) -> Any:
        return _Chained(method(self, *arguments, **options), self._count)

    chained.__doc__ = doc
    return chained


class Chainable(grain.IterDataset[Any]):
    """The result of `vg.batches`, or of mapping or stacking it."""

    _count: int | None
    """The number of elements, or None if they are endless."""

    map = _chained("map", "Applies `transform(batch)` to each batch, in the thread that calls `next`.")
    random_map = _chained(
        "random_map", "Applies `transform(batch, rng)` to each batch. Pass `seed=`, or call `.seed()` first."
    )
    map_with_index = _chained(
        "map_with_index", "Applies `transform(index, batch)` to each batch. The index counts from 0, not `start_step`."
    )
    seed = _chained("seed", "Sets the default seed of later `random_map` calls. The batches themselves do not change.")

    def batch(
        self, batch_size: int, *, drop_remainder: bool = False, batch_fn: Callable[[Sequence[Any]], Any] | None = None
    ) -> Any:
        """Stacks `batch_size` consecutive batches along a new first axis. Arrays on devices stay there.

        Args:
            batch_size: The number of batches in each stack.
            drop_remainder: Leave out a last stack that is shorter.
            batch_fn: Combines a sequence of batches, in place of stacking.
        """
        stacks = grain.IterDataset.batch(
            self, batch_size, drop_remainder=drop_remainder, batch_fn=batch_fn or hosts.stack
        )
        spare = 0 if drop_remainder else batch_size - 1
        return _Chained(stacks, None if self._count is None else (self._count + spare) // batch_size)

    def __len__(self) -> int:
        """Returns the number of batches from `start_step` on. Raises TypeError if they are endless."""
        if self._count is None:
            raise TypeError("These batches are endless. Pass epochs= to vg.batches, or use its steps_per_epoch.")
        return self._count

    def __bool__(self) -> bool:
        return True


class _Chained(Chainable):
    """Takes the place of one of Grain's datasets. It is no node above it, since Grain derives seeds from depth."""

    def __init__(self, dataset: grain.IterDataset[Any], count: int | None) -> None:
        super().__init__(dataset.parents)
        self._dataset, self._count = dataset, count
        grain_internals.stand_in_for(self, dataset)

    def __iter__(self) -> grain.DatasetIterator[Any]:
        iterator: Any = iter(self._dataset)
        iterator.stats = next(
            each.stats for each in grain_internals.iterators_behind(iterator) if hasattr(each, "stats")
        )
        return iterator  # type: ignore[no-any-return]

    def __str__(self) -> str:
        return str(self._dataset)

    def __repr__(self) -> str:
        return f"<{type(self._dataset).__name__} of {self.parents[0]!r}>"
