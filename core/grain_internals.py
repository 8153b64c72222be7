"""Everything that we take from Grain beyond its public interface. `tests/core/test_grain_internals.py` checks each.

Conversion need not import Grain, so this module does not either: whoever holds a dataset has imported it.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

# The attributes that determine the elements of Grain's own datasets.
_SETTINGS = (
    *("_seed", "_seed_rng_seed", "_num_epochs", "_reseed_each_epoch"),
    *("_start", "_stop", "_step", "start", "stop", "step", "_map_fn", "_filter_fn", "_batch_size"),
)


class Kinds(NamedTuple):
    """The classes of Grain's datasets. In those that are `elementwise`, element p is made from the parent's."""

    mapped: Any
    repeated: Any
    sliced: Any
    mixed: Any
    elementwise: frozenset[Any]


@functools.cache
def kinds() -> Kinds:
    one = (datasets := sys.modules["grain"].MapDataset).range(1)
    elementwise = frozenset(
        map(type, (one.map(int), one.seed(0), one.map_with_index(max), one.random_map(max, seed=0)))
    )
    return Kinds(type(one.map(int)), type(one.repeat()), type(one[:1]), type(datasets.mix([one, one])), elementwise)


def source_of(dataset: Any) -> Any:
    """Returns what `MapDataset.source` reads, or None for any other dataset."""
    return vars(dataset).get("_source")


def function_of(mapped: Any) -> Any:
    return vars(mapped).get("_map_fn")


def start_and_step(sliced: Any) -> tuple[int, int]:
    return vars(sliced)["_start"], vars(sliced)["_step"]


def selected(mixed: Any, position: int) -> tuple[int, int]:
    """Returns the number of the parent that gives this element, and the position in it."""
    number, inner = vars(mixed)["_selection_map"][position]
    return number, inner


def proportions(mixed: Any) -> tuple[int, ...]:
    return tuple(vars(vars(mixed)["_selection_map"])["_proportions"])


def repeats_for_ever(dataset: Any) -> bool:
    return "Repeat" in type(dataset).__name__ and vars(dataset).get("_num_epochs") is None


def settings(dataset: Any) -> dict[str, Any]:
    own = vars(dataset)
    found = {name.lstrip("_"): own[name] for name in _SETTINGS if own.get(name) is not None}
    return found | {"random_seed": vars(own["_rng_pool"]).get("_seed")} if "_rng_pool" in own else found


def seed_later_operations(dataset: Any, seed: int) -> None:
    """Has the effect of `dataset.seed(seed)`, in place."""
    vars(dataset)["_seed_rng_seed"] = seed


def stand_in_for(wrapper: Any, dataset: Any) -> None:
    """Makes later operations on `wrapper`, which has the parents of `dataset`, derive the same seeds."""
    vars(wrapper)["_seed_rng_seed"] = vars(dataset)["_seed_rng_seed"]


def iterators_behind(iterator: Any) -> Iterator[Any]:
    yield iterator
    for parent in vars(iterator)["_parents"]:
        yield from iterators_behind(parent)
