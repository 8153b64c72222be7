"""Finds a layout or an option that reads files which went unread, by trying it."""

from __future__ import annotations

import contextlib
import itertools
import logging
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.grain_sources.detection import choice
from viewgrain.grain_sources.detection.ledger import Ledger
from viewgrain.grain_sources.detection.request import Request
from viewgrain.grain_sources.detection.trees import Trees
from viewgrain.grain_sources.files.names import PICTURES
from viewgrain.grain_sources.files.session import current_session
from viewgrain.grain_sources.layouts import registry
from viewgrain.grain_sources.source import Source, spread
from viewgrain.grain_sources.stores.store import Store

# A trial costs as much as an open, so a larger tree gets fewer, and a very large one none.
_MOST_TRIALS, _MOST_FILES_TRIED = 8, 50_000
_EXAMPLES, _RECORDS_READ = 8, 3


class _Trial(NamedTuple):
    arguments: str
    source: Source
    used: Array
    fields: set[str]


def to_open(request: Request, store: Store) -> str | None:
    """Returns how to open a tree that no layout detects, if any offer does."""
    trials = () if request.asked else _trials(request, store, np.arange(len(store.names)), set())
    return next((f"{trial.arguments} reads it." for trial in trials), None)


def to_read(
    request: Request, ledger: Ledger, source: Source, store: Store, unread: Mapping[str, Array]
) -> dict[str, tuple[int, str]]:
    """Maps each kind of `unread` files that can be read as well to the position of one, and to the remedy."""
    found: dict[str, tuple[int, str]] = {}
    used, layouts = next(ledger.explained(store))[1], {reading.layout.name for reading in ledger.readings}
    of_records = *PICTURES, posixpath.splitext(source.name(0))[1] or PICTURES[0]
    for trial in _trials(request, store, np.concatenate(list(unread.values())), layouts):
        lost = np.setdiff1d(used, trial.used, assume_unique=True)
        if store.names.ending_with(of_records, lost).any() or not _keeps(trial, source):
            continue
        for kind, positions in unread.items():
            if kind not in found and len(read := np.intersect1d(positions, trial.used, assume_unique=True)):
                share = "them" if len(read) == len(positions) else f"{len(read):,} of them"
                share += f", in place of {len(lost):,} such as {store.names[lost.item(0)]!r}" if len(lost) else ""
                found[kind] = read.item(0), f"{trial.arguments} reads {share}."
        if len(found) == len(unread):
            break
    return found


def _keeps(trial: _Trial, source: Source) -> bool:
    """Returns whether a trial has all the records, splits, classes and fields that `source` has."""
    sizes, before = ({name: sum(map(len, spans)) for name, spans in s.splits.items()} for s in (trial.source, source))
    if len(trial.source) < len(source) or any(sizes.get(name, 0) < size for name, size in before.items()):
        return False
    with contextlib.suppress(DataError):
        return set(source.class_names) <= set(trial.source.class_names) and _fields(source) <= trial.fields
    return False


def _fields(source: Source) -> set[str]:
    return {name for index in spread(len(source), _RECORDS_READ) for name in source.read(index).fields}


def _trials(request: Request, store: Store, unread: Array, in_use: set[str]) -> Iterator[_Trial]:
    """Yields the offers that open, and whose sampled records are sound."""
    most = min(_MOST_TRIALS, _MOST_FILES_TRIED // len(store.names))
    for changes in itertools.islice(_offers(request, store, unread, in_use), most):
        options = {name: value for name, value in changes.items() if name != "layout"}
        other = replace(request, layout=changes.get("layout", request.layout), options={**request.options, **options})
        try:
            with _only_trying():
                source = Trees(other, ledger := Ledger()).open(store)
                for index in spread(len(source), _RECORDS_READ):
                    source[index].verify()
                arguments = ", ".join(f"{name}={value!r}" for name, value in changes.items())
                trial = _Trial(arguments, source, next(ledger.explained(store))[1], _fields(source))
        except Exception:  # noqa: BLE001 (A reading that nobody asked for must not stop the one that works.)
            continue
        yield trial


def _offers(request: Request, store: Store, unread: Array, in_use: set[str]) -> Iterator[dict[str, Any]]:
    """Yields changes to the arguments of `vg.open`: what the layouts in use offer, then what others do."""
    tree = Trees(request, Ledger()).start_of(store)
    names, seen = _examples(tree, unread - tree.in_top([0])), []
    for layout in sorted(request.layouts.values(), key=lambda each: each.name not in in_use):
        offers = [offer for name in names for offer in layout.offers(tree, name)] if layout.offers else []
        if not (layout.name in in_use or layout.is_for_any_tree or {} in offers):
            with contextlib.suppress(DataError), _only_trying():
                offers += [{}] * bool(choice.match(layout, tree))
        for offer in offers:
            is_chosen = layout.name in in_use or (registry.IMPLIED_BY.get(layout.name) in offer and not request.layout)
            if (changes := {**({} if is_chosen else {"layout": layout.name}), **offer}) and changes not in seen:
                seen.append(changes)
                yield changes


def _examples(tree: Store, positions: Array) -> Sequence[str]:
    """Returns a few of these files: one of each folder and extension, and then others."""
    positions = positions[(positions >= 0) & (positions < len(tree.names))]
    names = [tree.names[at] for at in np.append(positions[:64], positions[:: 1 + len(positions) // 256]).tolist()]
    unlike = {(posixpath.dirname(name), name.rpartition(".")[2]): name for name in names}
    return list(dict.fromkeys([*unlike.values(), *names]))[:_EXAMPLES]


@contextlib.contextmanager
def _only_trying() -> Iterator[None]:
    """Keeps the warnings and the indexes of this call of `vg.open` from being logged and saved."""
    session, logger = current_session(), logging.getLogger("viewgrain")
    assert session

    def is_of_another_call(record: logging.LogRecord) -> bool:
        return current_session() is not session

    session.is_trial = True
    logger.addFilter(is_of_another_call)
    try:
        yield
    finally:
        logger.removeFilter(is_of_another_call)
        session.is_trial = False
