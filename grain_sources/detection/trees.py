"""Reads one tree of files: passes its wrapper folders, divides it into splits, and gives each part to a layout."""

from __future__ import annotations

import contextlib
import functools
import itertools
import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.core.splits import for_training, is_wanted
from viewgrain.grain_sources.catalog import each_row
from viewgrain.grain_sources.detection import choice, split_folders
from viewgrain.grain_sources.detection.ledger import Ledger, Reading
from viewgrain.grain_sources.detection.request import Request, UnfitOptions
from viewgrain.grain_sources.detection.wrapping import copy_inside, only_folder_of_pictures, top_folders, unwrapped
from viewgrain.grain_sources.diagnostics import Diagnostics
from viewgrain.grain_sources.layouts import registry
from viewgrain.grain_sources.layouts.annotations import split_lists
from viewgrain.grain_sources.layouts.layout import Evidence
from viewgrain.grain_sources.layouts.splits import is_split_folder, mentioned_splits
from viewgrain.grain_sources.layouts.text import is_paperwork
from viewgrain.grain_sources.records import containers, other_formats
from viewgrain.grain_sources.selection import joined
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.stores.store import Store

ASKED = "it was asked for"


class NothingFits(DataError):
    """No layout detects a tree."""


@dataclass(frozen=True)
class Trees:
    request: Request
    ledger: Ledger

    def open(self, whole: Store) -> Source:
        """Reads a container's files. Where the records are files, lists such as `val.txt` may give their splits."""
        start, log = start_of(self.request, whole), self.ledger.trees[whole.top]
        if self.request.root is not None:
            self._pass_over(whole, start, "outside root=")
        source = self.read(start)
        *_, last = log.readings.values()
        if source.catalog.is_foreign or source.group_names or last.source.name(0) not in last.store.names:
            return source
        splits, lists = split_lists.read(whole, source, lambda: self.ledger.used(whole.top))
        log.claims.append(lambda: {"": whole.in_top(lists)})
        return source.amended(splits=splits) if splits else source

    def _pass_over(self, store: Store, kept: Store, reason: str) -> None:
        """Gives the reason why no file of `store` is read, but for those in its folder `kept`."""

        def files() -> dict[str, Array]:
            return {reason: np.setdiff1d(store.every_file()[""], kept.every_file()[""], assume_unique=True)}

        self.ledger.trees[store.top].claims.append(files)

    def read(self, store: Store, outer: str | None = None) -> Source:
        if not any(store.names):
            raise DataError(store.path, "it is empty", "Check the path.")
        request = self.request
        if request.root is None and (copy := copy_inside(store)):
            self._pass_over(store, copy, "a second copy of the dataset")
            return self.read(unwrapped(request, copy), outer)
        matches = request.matches(store)
        if request.root != "" and (splits := self._splits(store, matches, outer)):
            return self._read_splits(store, splits)
        if request.root is None and not matches and (request.asked is None or request.asked.is_for_any_tree):
            if inner := self._picture_folder(store):
                return self.read(inner, outer)
            if not outer and (splits := split_folders.around_splits(request, store)):
                return self._read_splits(store, splits)
        if not (matches or request.asked):
            matches = choice.strongest((each for each in request.candidates if each.is_for_any_tree), store)
        layout, _, sign = choice.only(matches, store) if matches else (request.asked, None, ASKED)
        if layout is None or layout.detect is None:
            raise _unread(store, request.layout)
        source = request.call(layout.open, store, layout.name).amended(layout=layout.name)
        if not len(source):
            raise DataError(store.path, f"it has no records in the layout {layout.name}", "Check the path and layout=.")
        self.ledger.reasons.append(ASKED if layout is request.asked else sign)
        self.ledger.trees[store.top].readings[store] = Reading(store, layout, source)
        if layout.is_for_any_tree and not outer:
            self.ledger.doubts += split_folders.doubts_of_classes(source.class_names)
        if store.handle is None:
            return source
        handles = functools.partial(each_row, store.handle)
        return source.amended(columns={"handles": handles}, diagnostics=Diagnostics(checks=(store.damage,)))

    def _splits(self, store: Store, matches: Sequence[choice.Match], outer: str | None) -> dict[str, str]:
        """Returns the folders to read one by one, unless a layout accounts for the whole tree on as good evidence."""
        request = self.request
        whole = max((each.evidence for each in matches if not each.layout.splits_come_first), default=None)
        if whole and whole >= Evidence.DECLARED:
            return {}
        splits = split_folders.found(request, store, outer)
        if (matches or request.wants_classes) and len(splits) == 1 and not is_split_folder(*splits):
            return {}  # A word in a lone folder's name counts only where the folder would become a class unasked.
        if (option := request.asked and registry.IMPLIED_BY.get(request.asked.name)) in request.options:
            # The option speaks of the whole tree, unless it names a file that the splits have for themselves.
            file = str(request.options[str(option)])
            is_own = any(file in unwrapped(request, store.under(folder)).names for folder in splits)
            return splits if is_own and not store.holding(file) else {}
        if not whole or any(request.matches(store.under(each), whole) for each in splits):
            return splits
        # A layout of the whole tree would not know `our485/` for the training split.
        are_unnamed = not for_training(splits.values())
        return splits if are_unnamed and all(request.matches(store.under(each)) for each in splits) else {}

    def _picture_folder(self, store: Store) -> Store | None:
        """Returns the only folder that holds pictures, unless the requested layout can read it as well from here."""
        request = self.request
        if not (folder := only_folder_of_pictures(request, store)):
            return None
        inner = unwrapped(request, store.under(folder))
        if request.asked and not (
            (request.wants_classes and top_folders(inner)) or split_folders.found(request, inner)
        ):
            return None
        self.ledger.reasons.append(f"only {folder!r} holds pictures")
        return inner

    def _read_splits(self, store: Store, splits: Mapping[str, str]) -> Source:
        stores = {folder: unwrapped(self.request, store.under(folder)) for folder in splits}
        self.ledger.reasons.append("its top folders are splits")
        plain, parts, unfit = replace(self.request, layout=self.request.plain.name), {}, 0

        def read(folder: str, request: Request) -> Source:
            ledger = replace(self.ledger, reasons=[]) if request.layout != self.request.layout else self.ledger
            return Trees(request, ledger).read(stores[folder], mentioned_splits(folder))

        for folder, each in stores.items():
            request = plain if self.request.wants_classes and not top_folders(each) else self.request
            try:
                parts[folder] = read(folder, request)
            except UnfitOptions:  # The options may be meant for another split.
                if (unfit := unfit + 1) == len(stores):
                    raise
                parts[folder] = read(folder, replace(request, options={}))
        classes = max(parts.values(), key=lambda part: len(part.class_names)).class_names
        for folder, part in parts.items():
            # `test/unknown/` and `seg_test/seg_test/` hold pictures whose class is not known from their place.
            lone = part.class_names[0] if len(part.class_names) == 1 else None
            if lone and (lone not in classes if len(classes) > 1 else mentioned_splits(lone) == splits[folder]):
                parts[folder] = read(folder, replace(plain, options={}))
        for split, folders in split_folders.merged(splits).items():  # Each of them is a split as well.
            for folder in (each for each in folders if not parts[each].splits):
                spans = [range(len(parts[folder]))]
                parts[folder] = parts[folder].amended(splits={split: spans, folder: spans})
            doubt = f"The folders {folders} are all read as the split {split!r}. split= opens one."
            self.ledger.doubts += [doubt] * is_wanted(split, self.request.wanted_splits)
        return self.joined(list(parts.values()), list(splits.values()), store.path)

    def checked(self, parts: Sequence[Source], where: str) -> Sequence[Source]:
        """Returns parts in a form in which they can be joined, or raises."""
        for layout in self.request.layouts.values() if len(parts) > 1 else ():
            if layout.check_parts and any(part.layout == layout.name for part in parts):
                parts = layout.check_parts(parts, where) or parts
        return parts

    def joined(self, parts: Sequence[Source], splits: Sequence[str | None], where: str) -> Source:
        with contextlib.suppress(DataError):  # Splits need not be alike, since split= can choose one.
            parts = self.checked(parts, where) if len(set(splits)) > 1 else parts
        return joined(parts, splits)


def start_of(request: Request, whole: Store) -> Store:
    """Returns the folder of a container in which the dataset starts."""
    if request.root is None:
        return unwrapped(request, whole)
    root = posixpath.normpath(request.root).strip("/")
    if root in ("", "."):
        return whole
    if not (start := whole.under(root)).names:
        raise DataError(whole.path, f"it has no folder {root!r}", f"Its first are {top_folders(whole)[:8]}.")
    return start


def _unread(store: Store, asked: str | None) -> DataError:
    """Returns the error for a tree that no layout reads, naming its format if that is known."""
    if asked:
        return DataError(store.path, f"it holds nothing that the layout {asked} reads", "Leave layout= out.")
    cause = "no known layout fits what is here"
    for_values = "Pass decode=, a function from a value's bytes to a dict." if store.kind == "lmdb" else None
    for name in [name for name in store.names.spaced(3) if not (is_paperwork(name) or name.endswith("/"))][:5]:
        head = store.origin.at(store.where(name)).head(512) if store.kind == "directory" else store.read(name)[:512]
        if other := other_formats.recognised(name, head):
            return NothingFits(store.path, f"{cause}: {name} is {other[0]}", for_values or other[1])
    packed = (name for name in itertools.islice(store.names, 1000) if containers.kind_by_name(name))
    if store.kind in ("zip", "tar") and (inner := next(packed, None)):
        return NothingFits(store.path, f"{cause}: {inner} is packed inside it", "Extract it.")
    found = ", ".join(itertools.islice(store.names.children(), 4))
    return NothingFits(store.path, f"{cause}: {found}", for_values or "Check the path, or pass layout=.")
