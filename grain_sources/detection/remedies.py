"""Finds a layout or an option that reads files which went unread, by trying it."""

from __future__ import annotations

import contextlib
import contextvars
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
from viewgrain.grain_sources.detection.parts import Parts
from viewgrain.grain_sources.detection.request import Request
from viewgrain.grain_sources.detection.trees import start_of
from viewgrain.grain_sources.files.file import File
from viewgrain.grain_sources.files.names import PICTURES
from viewgrain.grain_sources.files.session import current_session
from viewgrain.grain_sources.layouts import registry
from viewgrain.grain_sources.source import Source, spread
from viewgrain.grain_sources.stores.store import Store

# A trial costs as much as an open, so a larger dataset gets fewer, and a very large one none.
_MOST_TRIALS, _MOST_FILES_TRIED = 8, 50_000
_EXAMPLES, _RECORDS_READ = 8, 3
_NO_FILES = np.zeros(0, np.int64)

AT_ANY_SIZE = contextvars.ContextVar("remedies at any size", default=False)
"""Whether a large dataset gets every trial too. The commands that examine a dataset set it."""


class _Trial(NamedTuple):
    arguments: str
    source: Source
    used: Mapping[str, Array]
    """The positions of the files that it read, by the path of their store."""
    fields: set[str]


class Remedies:
    """Opens `paths` in other ways than `request` did. The containers in `ledger` are not opened again."""

    def __init__(self, request: Request, paths: Sequence[File], ledger: Ledger) -> None:
        self._request, self._paths, self._ledger = request, paths, ledger
        self._in_use = {reading.layout.name for reading in ledger.readings}
        files = sum(len(store.names) for store in ledger.opened.values())
        self._most = _MOST_TRIALS if AT_ANY_SIZE.get() else min(_MOST_TRIALS, _MOST_FILES_TRIED // max(files, 1))
        self.are_rationed = self._most < _MOST_TRIALS

    def to_open(self) -> str | None:
        """Returns how to open a dataset that no layout detects, if any offer does."""
        *_, store = self._ledger.opened.values()  # Any folder that holds archives comes before them.
        trials = (trial for trial in self._trials(store, np.arange(len(store.names))) if _are_alike(trial.source))
        return next((f"{trial.arguments} reads it, as {len(trial.source):,} record(s)." for trial in trials), None)

    def to_read(self, source: Source, unread: Mapping[str, Mapping[Store, Array]]) -> dict[str, dict[str, str]]:
        """Maps each kind of `unread` files that can be read as well to the `remedy`, and an `example` that it reads."""
        found: dict[str, dict[str, str]] = {}
        # Shards are alike, so the offers for one serve for all.
        store = next((each for files in unread.values() for each in files if self._ledger.trees[each].readings), None)
        if store is None or self._ledger.containers:  # Those would be opened, or even unpacked, once more.
            return found
        of_records = *PICTURES, posixpath.splitext(source.name(0))[1] or PICTURES[0]
        for trial in self._trials(store, np.concatenate([files.get(store, _NO_FILES) for files in unread.values()])):
            lost = _among({each: self._ledger.used(each) for each in self._ledger.stores()}, trial, invert=True)
            if any(each.names.ending_with(of_records, lost[each]).any() for each in lost) or not _keeps(trial, source):
                continue
            for kind, files in unread.items():
                if kind not in found and (read := _among(files, trial)):
                    share = "them" if _count(read) == _count(files) else f"{_count(read):,} of them"
                    share += f", in place of {_count(lost):,} such as {_first(lost)!r}" if lost else ""
                    found[kind] = {"example": _first(read), "remedy": f"{trial.arguments} reads {share}."}
            if len(found) == len(unread):
                break
        return found

    def _trials(self, store: Store, unread: Array) -> Iterator[_Trial]:
        """Yields the offers that open, and whose sampled records are sound."""
        request = self._request
        for changes in itertools.islice(self._offers(store, unread), self._most):
            arguments = ", ".join(f"{name}={value!r}" for name, value in changes.items())
            options = {"layout": request.layout, **request.options, **changes}
            other = replace(request, layout=options.pop("layout"), options=options)
            try:
                with _only_trying():
                    source = Parts(other, ledger := Ledger(self._ledger.opened)).open(self._paths)
                    for index in spread(len(source), _RECORDS_READ):
                        source[index].verify()
                    used = {each.path: ledger.used(each) for each in ledger.stores()}
                    trial = _Trial(arguments, source, used, _fields(source))
            except Exception:  # noqa: BLE001 (A reading that nobody asked for must not stop the one that works.)
                continue
            yield trial

    def _offers(self, store: Store, unread: Array) -> Iterator[dict[str, Any]]:
        """Yields changes to the arguments of `vg.open`: what the layouts in use offer, then what others do."""
        request, in_use, tree = self._request, self._in_use, start_of(self._request, store)
        names, seen = _examples(tree, unread - tree.in_top([0])), []
        for layout in sorted(request.layouts.values(), key=lambda each: each.name not in in_use):
            offers = [offer for name in names for offer in layout.offers(tree, name)] if layout.offers else []
            if not (layout.name in in_use or layout.is_for_any_tree or {} in offers):
                with contextlib.suppress(DataError), _only_trying():
                    offers += [{}] * bool(choice.match(layout, tree))
            for offer in offers:
                is_implied = not request.layout and registry.IMPLIED_BY.get(layout.name) in offer
                changes = dict(offer) if layout.name in in_use or is_implied else {"layout": layout.name, **offer}
                if changes and changes not in seen:
                    seen.append(changes)
                    yield changes


def _among(files: Mapping[Store, Array], trial: _Trial, invert: bool = False) -> dict[Store, Array]:
    """Returns those of `files` that a trial read, or those that it did not. A store with none is left out."""
    kept = {s: files[s][np.isin(files[s], trial.used.get(s.path, _NO_FILES), invert=invert)] for s in files}
    return {store: positions for store, positions in kept.items() if len(positions)}


def _count(files: Mapping[Store, Array]) -> int:
    return sum(map(len, files.values()))


def _first(files: Mapping[Store, Array]) -> str:
    return next(store.names[int(positions[0])] for store, positions in files.items())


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


def _are_alike(source: Source) -> bool:
    """Returns whether a few records' arrays agree in their axes, unlike latents and labels in a folder each."""
    views = (source.read(index).fields.items() for index in spread(len(source), _RECORDS_READ))
    axes = {(name, value.ndim) for view in views for name, value in view if isinstance(value, np.ndarray)}
    return len(dict(axes)) == len(axes)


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
