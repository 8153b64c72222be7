"""The account of a dataset's files: whether `vg.open` read each, skipped it for a reason, or cannot explain it."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.core.fields.depth import Depth
from viewgrain.core.splits import is_wanted
from viewgrain.grain_sources.detection import leftovers, strays
from viewgrain.grain_sources.files import index_cache
from viewgrain.grain_sources.files.index_cache import Index, pack_text, unpack_text
from viewgrain.grain_sources.files.session import current_session
from viewgrain.grain_sources.layouts.layout import Layout
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.stores.store import Store

_USUAL_DEPTH_UNITS = (1, 0.001)


class Reading(NamedTuple):
    """A store, the layout that read it, and the resulting source."""

    store: Store
    layout: Layout
    source: Source


@dataclasses.dataclass
class Ledger:
    """A log of what one call of `vg.open` has read so far, from which the account is built."""

    readings: list[Reading] = dataclasses.field(default_factory=list)
    claims: list[tuple[Store, Callable[[], Mapping[str, Array]]]] = dataclasses.field(default_factory=list)
    """The files that detection itself read or skipped, in the form of a catalog's `files`."""
    doubts: list[str] = dataclasses.field(default_factory=list)
    containers: int = 0
    reasons: dict[str, None] = dataclasses.field(default_factory=dict)

    def settle(
        self, source: Source, request: str, splits: Sequence[str] | None, fitting: Callable[[Store], list[str]]
    ) -> dict[str, Any]:
        """Returns the account, which is cached until the `request` or any index behind the source changes."""
        account: dict[str, Any] = {"used": 0, "irrelevant": [], "unexplained": [], "doubts": [], "depth": None}
        if self.readings or self.claims:
            session = current_session()
            indexes = [each.digest for each in (session.found.values() if session else ()) if isinstance(each, Index)]
            stamp = xxhash.xxh3_64_hexdigest(" ".join([*sorted(indexes), str(len(source))]).encode())
            index = index_cache.cached(
                f"account {request}", stamp, lambda: {"text": pack_text(self._build(source, splits, fitting))}
            )
            account = unpack_text(index["text"])
        is_known = all(reading.source.catalog.files for reading in self.readings)
        used = account["used"] if self.claims else account["used"] + self.containers
        layouts = sorted({reading.layout.name for reading in self.readings}) or [source.layout]
        return account | {"layouts": layouts, "reason": "; ".join(self.reasons), "used": used if is_known else None}

    def _build(
        self, source: Source, splits: Sequence[str] | None, fitting: Callable[[Store], list[str]]
    ) -> dict[str, Any]:
        tally, trees = leftovers.Tally(), dict[int, _Tree]()
        for store, files in self.claims:
            trees.setdefault(id(store.top), _Tree(store.top)).claims.append(files())
        for reading in self.readings:
            trees.setdefault(id(reading.store.top), _Tree(reading.store.top)).readings.append(reading)
        layouts = list({reading.layout.name: reading.layout for reading in self.readings}.values())
        for tree in trees.values():
            tree.count(tally, fitting, layouts)
        doubts = dict.fromkeys(doubt for reading in self.readings for doubt in reading.source.catalog.doubts)
        # A layout that does not list its files may run the user's code, so its records are not sampled here.
        lists_its_files = bool(self.readings) and all(reading.source.catalog.files for reading in self.readings)
        if lists_its_files and not doubts and all(reading.layout.name in strays.LAYOUTS for reading in self.readings):
            doubts = dict.fromkeys([*strays.doubts([(r.store, r.source) for r in self.readings]), *self.doubts])
        return tally.as_json() | {
            "doubts": [*list(doubts)[:4], *(_unlabelled_splits(source, splits) if lists_its_files else ())],
            "depth": _eight_bit_depth(self.readings[0].source) if lists_its_files else None,
        }


@dataclasses.dataclass
class _Tree:
    """The claims and readings within one top-level store."""

    store: Store
    claims: list[Mapping[str, Array]] = dataclasses.field(default_factory=list)
    readings: list[Reading] = dataclasses.field(default_factory=list)

    def count(self, tally: leftovers.Tally, fitting: Callable[[Store], list[str]], layouts: Sequence[Layout]) -> None:
        names, listings = self.store.names, [reading.source.catalog.files for reading in self.readings]
        claims = [*self.claims, *(files() for files in listings if files)]
        if not all(listings):
            return
        is_left = np.ones(len(names), bool)
        for files in claims:
            is_left[files.get("", [])] = False
        is_used = ~is_left
        tally.used += int(is_used.sum())

        def pass_over(reason: str, positions: Array) -> None:
            left = np.unique(positions[is_left[positions]])
            tally.pass_over(self.store, reason, left)
            is_left[left] = False

        for reason, positions in (item for files in claims for item in files.items() if item[0]):
            pass_over(reason, positions)
        # A layout's `passes_over` also applies to a folder that only holds the archives that it read.
        for store, layout in [each[:2] for each in self.readings] or [(self.store, each) for each in layouts]:
            for reason, pattern in layout.passes_over.items():
                start, fits = store.in_top([0]).item(), re.compile(pattern).fullmatch
                left = np.flatnonzero(is_left[start : start + len(store.names)]).tolist()
                pass_over(reason, store.in_top([position for position in left if fits(store.names[position])]))
        if is_left.any():
            context = leftovers.Context(
                self.store,
                is_used,
                sum(len(reading.source) for reading in self.readings),
                any("poses" in reading.source.catalog.columns for reading in self.readings),
                self.readings[0].layout.name if self.readings else None,
                lambda: fitting(self.readings[0].store) if self.readings else [],
            )
            tally.classify(np.flatnonzero(is_left), context)


def _unlabelled_splits(source: Source, wanted: Sequence[str] | None) -> Iterable[str]:
    """Yields a warning if a wanted split has no labels while another has them."""
    labelled = {}
    for name, spans in source.splits.items():
        with contextlib.suppress(DataError, IndexError):
            labelled[name] = any("label" in source.read(i) for i in (spans[0].start, spans[-1].stop - 1))
    bare = [name for name, has_labels in labelled.items() if not has_labels and is_wanted(name, wanted)]
    if bare and any(labelled.values()):
        others = [name for name, has_labels in labelled.items() if has_labels]
        yield f"The split(s) {bare} have no labels, though {others} have. split= chooses."


def _eight_bit_depth(source: Source) -> str | None:
    """Returns a warning if the first record's depth has 8 bits and no scale of its own."""
    with contextlib.suppress(DataError):
        for depth in source.read(0).fields.values():
            if isinstance(depth, Depth) and depth.scale in _USUAL_DEPTH_UNITS and depth.samples().itemsize == 1:
                return (
                    f"Depth such as {depth.origin.rpartition('/')[2]!r} is an 8-bit picture with no unit, so it is not "
                    f"millimetres. A level is read as {depth.scale:g}, and depth_scale= multiplies that."
                )
    return None


def concerns(account: Mapping[str, Any]) -> list[str]:
    """Returns the sentences that warn the user of doubts and of unread files."""
    unread = [
        f"{each['count']:,} {each['kind']} are not read, such as {each['example']!r}: {each['remedy']}"
        for each in account["unexplained"]
        if each["remedy"]
    ]
    return [*account["doubts"], *unread]
