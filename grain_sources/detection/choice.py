"""Chooses among layouts by their evidence."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from viewgrain.core.errors import DataError
from viewgrain.grain_sources.layouts.layout import Evidence, Fit, Layout
from viewgrain.grain_sources.stores.store import Store


class Match(NamedTuple):
    layout: Layout
    evidence: Evidence
    sign: str


def match(layout: Layout, store: Store) -> Match | None:
    if not (fit := layout.detect and layout.detect(store)):
        return None
    return Match(layout, *fit) if isinstance(fit, Fit) else Match(layout, layout.evidence, layout.sign)


def strongest(layouts: Iterable[Layout], store: Store) -> list[Match]:
    """Returns the matches with the strongest evidence. A layout that could not equal it is not asked."""
    best: list[Match] = []
    for layout in sorted(layouts, key=lambda each: -each.evidence):
        if best and (layout.evidence < best[0].evidence or best[0].evidence in _IN_ORDER):
            break
        if (found := match(layout, store)) and (not best or found.evidence >= best[0].evidence):
            best = [*(each for each in best if each.evidence == found.evidence), found]
    refined = {name for each in best for name in each.layout.refines}
    return [each for each in best if each.layout.name not in refined] or best


def only(matches: list[Match], store: Store) -> Match:
    """Returns the one match, and refuses a tie."""
    if len(matches) > 1:
        cause = " and as ".join(f"{each.layout.name} ({each.sign})" for each in matches)
        choices = " or ".join(f"layout={each.layout.name!r}" for each in matches)
        raise DataError(store.path, f"it can be read as {cause}", f"Pass {choices}.")
    return matches[0]


_IN_ORDER = (Evidence.ANY_TREE, Evidence.REGISTERED)
"""With such evidence, the first layout that fits wins."""
