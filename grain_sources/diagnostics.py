"""What a layout has to say about a dataset, as opposed to the facts about its records."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple

from viewgrain.core.errors import DataError


class Diagnostics(NamedTuple):
    doubts: tuple[str, ...] = ()
    """Signs that the layout was detected wrongly. `vg.open` warns about them unless `layout=` is given."""
    notes: tuple[str, ...] = ()
    """Advice that `viewgrain info` prints."""
    checks: tuple[Callable[[], Iterable[DataError]], ...] = ()
    """Functions for `viewgrain check`. Each reads whole files and yields an error for each damaged one."""


def combined(parts: Iterable[Diagnostics]) -> Diagnostics:
    """Returns all the checks, and the first four distinct doubts and notes, since each shard may have its own."""
    kinds = zip(Diagnostics(), *parts, strict=True)
    doubts, notes, checks = (tuple(dict.fromkeys(itertools.chain(*kind))) for kind in kinds)
    return Diagnostics(doubts[:4], notes[:4], checks)
