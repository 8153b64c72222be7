"""Finds the streams behind a dataset, looking through mixtures and Grain's `map`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import grain
import numpy as np

from viewgrain.core import grain_internals
from viewgrain.core.arrays import Array
from viewgrain.core.limits import ENDLESS
from viewgrain.grain_sources import tracing
from viewgrain.pipeline.order.mixture import Mixture
from viewgrain.pipeline.order.stream import Stream
from viewgrain.transforms.steps import Step

_MAPPED, _REPEATED, _SLICED, _GRAIN_MIXTURE, _ELEMENTWISE = grain_internals.kinds()


def epoch_length(dataset: Any) -> int | None:
    """Returns the number of elements in one pass over the records, or None if it is unknown, as for a mixture."""
    while type(dataset) in _ELEMENTWISE or (type(dataset) is _REPEATED and len(dataset) >= ENDLESS):
        dataset = dataset.parents[0]
    if isinstance(dataset, Stream):
        return dataset.epoch_length
    return len(dataset) if len(dataset) < ENDLESS else None


def behind_maps(dataset: Any) -> Any:
    """Returns the dataset that `dataset` maps element by element, or else `dataset`."""
    while type(dataset) in _ELEMENTWISE:
        dataset = dataset.parents[0]
    return dataset


def origin(dataset: Any) -> tuple[Stream, Array] | None:
    """Returns the stream behind a finite dataset's maps and slices, if any, and the record at each position."""
    stream, positions = tracing.behind_slices(dataset)
    if not isinstance(stream, Stream):
        return None
    return stream, stream.record_numbers(np.arange(positions.start, positions.stop, positions.step))


def streams(dataset: Any) -> Iterator[Stream]:
    """Yields every stream that `dataset` is made from."""
    if isinstance(dataset, Stream):
        yield dataset
    for parent in dataset.parents:
        yield from streams(parent)


def steps_of(dataset: Any) -> tuple[Step, ...]:
    """Returns the steps of the first stream behind `dataset`, and the maps that follow it."""
    plain = with_maps_as_steps(dataset)
    return plain.steps if isinstance(plain, Stream) else steps_of(plain.parents[0]) if plain.parents else ()


def with_maps_as_steps(dataset: Any) -> Any:
    """Returns a dataset with the same elements, in which each `.map` after a stream is one more step of the stream.

    It is only for loading. Fingerprints and the replacements for bad records use the dataset as it was given.
    """
    if isinstance(dataset, Mixture):
        return _with_parents(dataset, [with_maps_as_steps(parent) for parent in dataset.parents])
    if type(dataset) is _MAPPED and (function := grain_internals.function_of(dataset)):
        parent = with_maps_as_steps(dataset.parents[0])
        transform: Any = getattr(function, "__self__", None)
        is_map = isinstance(transform, grain.transforms.Map) and not isinstance(transform, grain.transforms.RandomMap)
        if all(isinstance(leaf, Stream) for leaf in leaves(parent)):
            return _followed_by(parent, transform if is_map and function == transform.map else function)
    return dataset


def _followed_by(dataset: Any, step: Step) -> Any:
    if isinstance(dataset, Mixture):
        return _with_parents(dataset, [_followed_by(parent, step) for parent in dataset.parents])
    return dataset.followed_by(step) if isinstance(dataset, Stream) else dataset  # Any other has weight 0.


def _with_parents(mixture: Mixture, parents: list[Any]) -> Mixture:
    other = Mixture(parents, [1] * len(parents), mixture.random_seed, mixture.block)
    other.shares = mixture.shares
    return other


def parts(dataset: Any, rows: Array, positions: Array) -> Iterator[tuple[Any, Array, Array]]:
    """Yields the datasets behind a mixture, each with the rows that it fills and its own positions for them."""
    if not isinstance(dataset, Mixture):
        yield dataset, rows, positions
        return
    chosen, inner = dataset.locate(positions)
    for number in np.unique(chosen).tolist():
        yield from parts(dataset.parents[number], rows[chosen == number], inner[chosen == number])


def dataset_at(dataset: Any, position: int) -> Any:
    """Returns the part of a mixture that gives the element at `position`, even behind maps, or else `dataset`."""
    found = dataset
    while True:
        kind, number = type(dataset), 0
        if kind is Mixture:
            number, position = (int(each[0]) for each in dataset.locate(np.array([position])))
        elif kind is _GRAIN_MIXTURE and len(dataset) >= ENDLESS:
            number, position = grain_internals.selected(dataset, position)
        elif kind is _SLICED:
            start, step = grain_internals.start_and_step(dataset)
            position = start + step * (position % len(dataset))
        elif kind is _REPEATED:
            position %= len(dataset.parents[0])
        elif kind not in _ELEMENTWISE:
            return found
        dataset = dataset.parents[number]
        found = dataset if kind in (Mixture, _GRAIN_MIXTURE) else found


def leaves(dataset: Any) -> Iterator[Any]:
    """Yields the datasets that a mixture draws from, or else the dataset itself."""
    if not isinstance(dataset, Mixture):
        yield dataset
        return
    for parent, share in zip(dataset.parents, dataset.shares, strict=True):
        if share:
            yield from leaves(parent)
