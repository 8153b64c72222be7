"""Several endless datasets as one, drawn by weight."""

from __future__ import annotations

import functools
import math
import operator
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import grain
import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.batch import Batch
from viewgrain.core.limits import ENDLESS
from viewgrain.pipeline.order import randomness
from viewgrain.transforms.steps import BatchMap

# Each round of this many blocks holds every dataset's exact share, shuffled. So the position within a dataset can be
# computed without replaying the earlier draws. Saved states rely on this value.
_ROUND = 1024


def mix(
    datasets: Sequence[grain.MapDataset[Any]],
    weights: Sequence[float],
    seed: int = 0,
    block: int = 1,
    tag: str | None = None,
) -> grain.MapDataset[Any]:
    """Returns an endless dataset that draws from `datasets` in proportion to `weights`.

    One dataset is chosen for each `block` consecutive elements. Each dataset is read in its own order with nothing
    skipped, so each keeps its epochs. Element p of the result depends only on the seeds and p.

    >>> source = vg.open(vg.sample_data("photos"))
    >>> datasets = [vg.recipes.classification(source, size=16, seed=seed) for seed in (0, 1)]
    >>> ds = vg.mix(datasets, [3, 1], tag="dataset")
    >>> tags = next(iter(vg.batches(ds, 1024)))["dataset"].tolist()
    >>> tags.count(0), tags.count(1)
    (768, 256)

    Args:
        datasets: Endless datasets, such as recipes with `train=True`. Those that meet in a batch need the
            same fields and shapes.
        weights: A non-negative number for each dataset. Only their ratios matter.
        seed: Seeds the choice of datasets.
        block: 1 mixes samples. With the global batch size, each batch comes from one dataset.
        tag: A key, such as "dataset", under which each element gets its dataset's index in `datasets`.
    """
    mixture = Mixture(datasets, weights, seed, block)
    return Mixture([ds.map(Tag(tag, n)) for n, ds in enumerate(datasets)], weights, seed, block) if tag else mixture


@dataclass(frozen=True)
class Tag(BatchMap):
    key: str
    number: int

    def map_batch(self, batch: Batch) -> Batch:
        if not all(isinstance(sample, Mapping) for sample in batch.parts[0]) or self.key in batch:
            raise ValueError(f"tag={self.key!r} needs elements that are dicts, and do not have that key yet.")
        return batch.replace({self.key: np.full(batch.rows, self.number, np.int32)})


class Mixture(grain.MapDataset[Any]):
    def __init__(
        self, datasets: Sequence[grain.MapDataset[Any]], weights: Sequence[float], seed: int, block: int
    ) -> None:
        if not isinstance(datasets, Sequence) or not all(isinstance(ds, grain.MapDataset) for ds in datasets):
            raise TypeError("Expected a list of grain.MapDataset. Pass each source through a recipe or vg.stream.")
        if any(len(ds) < ENDLESS for ds in datasets):
            raise ValueError("Only endless datasets mix. Pass train=True to the recipe, or call repeat().")
        numbers = [float(weight) for weight in weights]
        if len(numbers) != len(datasets) or not 0 < sum(numbers) < math.inf or min(numbers) < 0:
            raise ValueError(
                f"Expected a weight of at least 0 for each of the {len(datasets)} datasets, not all 0; got {numbers}."
            )
        self.random_seed, self.block = operator.index(seed), operator.index(block)
        if self.block < 1:
            raise ValueError(f"block must be at least 1; got {block}.")
        super().__init__(tuple(datasets))
        # Rounded, so that (0.1, 0.9) and (1, 9) are the same mixture.
        self.shares = tuple(Fraction(number / math.fsum(numbers)).limit_denominator(10**9) for number in numbers)

    def __len__(self) -> int:
        return sys.maxsize

    def __str__(self) -> str:
        return f"Mixture({', '.join(map(str, self.shares))})"

    def __repr__(self) -> str:
        parts = (f"{float(share):.3g} of {parent!r}" for share, parent in zip(self.shares, self.parents, strict=True))
        return f"<Mixture: {', '.join(parts)}>"

    def __getitem__(self, position: Any) -> Any:
        if isinstance(position, slice):
            return self.slice(position)
        (chosen,), (inner,) = self.locate(np.array([operator.index(position) % len(self)]))
        return self.parents[chosen][int(inner)]

    def locate(self, positions: Array) -> tuple[Array, Array]:
        """Returns, for each position, the index of its dataset and the position within that dataset."""
        blocks, offsets = np.divmod(positions, self.block)
        rounds, slots = np.divmod(blocks, _ROUND)
        chosen, earlier = np.empty_like(positions), np.empty_like(positions)
        for number in np.unique(rounds).tolist():
            rows = rounds == number
            chosen[rows], earlier[rows] = _round(self.shares, self.random_seed, number)[:, slots[rows]]
        return chosen, earlier * self.block + offsets


@functools.lru_cache(maxsize=64)
def _round(shares: tuple[Fraction, ...], seed: int, number: int) -> Array:
    """Returns, for each block of a round, its dataset and the number of earlier blocks from that dataset."""
    before, after = _counts(shares, number * _ROUND), _counts(shares, (number + 1) * _ROUND)
    chosen = np.repeat(np.arange(len(shares)), after - before)
    earlier = np.concatenate([np.arange(*span) for span in zip(before, after, strict=True)])
    slots = randomness.shuffled_many(np.arange(_ROUND), _ROUND, randomness.derived_seed(seed, number, "mix"))
    chosen[slots] = chosen.copy()
    earlier[np.argsort(chosen, kind="stable")] = earlier.copy()
    return np.stack([chosen, earlier])


def _counts(shares: tuple[Fraction, ...], blocks: int) -> Array:
    """Divides `blocks` among the shares so that no count ever decreases as `blocks` grows."""
    counts, rest = [], sum(shares)
    for share in shares:
        counts.append(blocks * share // rest if share else 0)
        blocks, rest = blocks - counts[-1], rest - share
    return np.array(counts, np.int64)
