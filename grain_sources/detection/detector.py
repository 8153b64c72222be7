"""Turns paths into a source, by finding the container, then wrapping folders and splits, and then the layout."""

from __future__ import annotations

import functools
import inspect
import itertools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from viewgrain.core.errors import DataError
from viewgrain.core.splits import is_wanted
from viewgrain.grain_sources.catalog import each_row
from viewgrain.grain_sources.corrections import Corrections
from viewgrain.grain_sources.detection import choice
from viewgrain.grain_sources.detection.account import Ledger, Reading
from viewgrain.grain_sources.detection.trees import (
    MOST_FOLDERS,
    first_children,
    merged_splits,
    nothing_fits,
    only_folder_of_pictures,
    outside,
    top_folders,
)
from viewgrain.grain_sources.files.file import File
from viewgrain.grain_sources.files.names import is_picture
from viewgrain.grain_sources.layouts import registry
from viewgrain.grain_sources.layouts.annotations import split_lists
from viewgrain.grain_sources.layouts.layout import Evidence, Layout
from viewgrain.grain_sources.layouts.pictures.pictures import PictureFiles, with_common_vectors
from viewgrain.grain_sources.layouts.registry import built_in, owner
from viewgrain.grain_sources.layouts.splits import is_split_folder, mentioned_splits, split_in
from viewgrain.grain_sources.records import containers, spool
from viewgrain.grain_sources.records.converted import CONVERTED, ConvertedSource, open_converted
from viewgrain.grain_sources.selection import joined
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.stores.store import Store
from viewgrain.grain_sources.stores.union import UnionStore
from viewgrain.grain_sources.wrappers import as_source


class UnfitOptions(ValueError):
    """The layout that reads the files does not take the given options."""


@dataclass(frozen=True)
class Detector:
    """Finds and runs the layout for some paths, under the arguments of one call of `vg.open`."""

    added: Mapping[str, Layout]
    layout: str | None
    options: Mapping[str, Any]
    root: str | None = None
    wanted_splits: Sequence[str] | None = None
    encoding: str | None = None
    ledger: Ledger = field(default_factory=Ledger)

    def __post_init__(self) -> None:
        if self.layout not in (None, *self.layouts, *CONVERTED):
            raise ValueError(f"layout must be one of {list({**self.layouts, **CONVERTED})}; got {self.layout!r}.")

    @property
    def layouts(self) -> dict[str, Layout]:
        return registry.layouts(self.added)

    def open(self, paths: Sequence[File]) -> tuple[Source, dict[str, Any]]:
        """Returns `paths` as one source, with the account of their files."""
        fresh = replace(self, ledger=Ledger())
        source = fresh._open(paths)
        request = f"{paths[0]} {len(paths)} {self.layout} {list(self.added)} {self.root} {self.wanted_splits}"
        options = {name: value for name, value in self.options.items() if isinstance(value, str | int | float)}
        return source, fresh.ledger.settle(source, f"{request} {options}", self.wanted_splits, self._fitting)

    def _fitting(self, store: Store) -> list[str]:
        return [each.name for each in self.layouts.values() if not each.is_fallback and _fits(each, store)]

    def _chose(self, layout: Layout) -> None:
        self.ledger.reasons["it was asked for" if self.layout == layout.name else layout.sign] = None

    def _open(self, paths: Sequence[File], top: str | None = None) -> Source:
        """Opens `paths` as one source. The part of each path below `top` may name its split."""
        skipped = []
        for layout in self._candidates() if self.root is None else ():
            if layout.open_all is None:
                continue
            if (arguments := self._arguments(layout.open_all)) is None:
                skipped.append(layout)
            elif (source := layout.open_all(paths, **arguments)) is not None:
                self._chose(layout)
                self.ledger.containers += len(paths)
                return as_source(source).amended(layout=layout.name)
        try:
            return self._open_each(paths, top)
        except UnfitOptions:
            # The user needs the options of the layout that would have read these files, not of the one after it.
            for layout in skipped:
                if layout.open_all and _own_options(layout.open_all) and self._accepts(layout.open_all, paths[0]):
                    raise self._unfit(layout.open_all, layout.name) from None
            raise

    def _accepts(self, open_all: Callable[..., Any], path: File) -> bool:
        """Returns whether a layout's `open_all` takes this path when it is given no options."""
        arguments = replace(self, options={})._arguments(open_all)
        try:
            return arguments is not None and open_all([path], **arguments) is not None
        except DataError:
            return False

    def _open_each(self, paths: Sequence[File], top: str | None) -> Source:
        """Opens each path as a container of its own, and joins the results."""
        parts = spool.each(self._container, paths)
        stores = [part for part in parts if isinstance(part, Store)]
        self.ledger.containers += len(parts) - len(stores)
        for layout in self._candidates() if len(stores) == len(parts) > 1 else ():
            if layout.gather and (tree := layout.gather(stores)):
                return self._read(tree)
        top = top or (os.path.commonpath(paths) if len(paths) > 1 else paths[0])
        splits = [mentioned_splits(os.path.relpath(path, top)) for path in paths]
        splits = splits if all(splits) else [None] * len(paths)
        sources, names = [], []
        for split, run in itertools.groupby(zip(splits, parts, strict=True), lambda pair: pair[0]):
            group = [part for _, part in run]
            try:
                opened = [self._contents(part) for part in self._as_one_tree(group)]
            except DataError:
                # Other splits are opened only to number the classes, and the options may not fit them.
                if split is None or is_wanted(split, self.wanted_splits):
                    raise
                continue
            for layout in self.layouts.values() if len(opened) > 1 else ():
                if layout.check_parts and any(part.layout == layout.name for part in opened):
                    layout.check_parts(opened, paths[0])
            sources += opened
            names += [split] * len(opened)
        if not sources:
            raise DataError(
                top, f"it has no split {self.wanted_splits}", f"Choose from {sorted(set(map(str, splits)))}."
            )
        # A lone archive of one scene is named after that scene, even if it is called `train`.
        is_one_scene = len(paths) == len(stores) == 1 and len(sources[0].group_names) == 1
        return sources[0] if names == [None] or is_one_scene else joined(with_common_vectors(sources), names)

    def _candidates(self) -> list[Layout]:
        return [layout for layout in self.layouts.values() if self.layout in (None, layout.name)]

    def _container(self, path: File) -> Source | Store:
        kind = containers.kind_of(path)
        if kind in containers.STORES:
            store = containers.STORES[kind](path)
            store.encoding = self.encoding
            return store
        if kind == "converted":
            source = self._restored(open_converted(path))
            self.ledger.reasons["it has the manifest of vg.convert"] = None
        else:
            known = (*self._candidates(), *built_in().values())
            layout = next(each for each in known if each.container == kind)
            source = self._call(layout.open, path, f"{kind} datasets").amended(layout=layout.name)
            self._chose(layout)
        if self.layout not in (None, source.layout) or self.root is not None:
            raise ValueError(f"{path} is read as {source.layout}, which takes no other layout and no root.")
        return source

    def _restored(self, stored: ConvertedSource) -> Source:
        """Passes a converted dataset through its layout's `restore`, and reapplies its corrections."""
        about = stored.manifest.about
        if (layout := owner(about, self.layouts)) is None or layout.restore is None:
            if "layout" in about:
                cause = f"it was converted from an unknown layout, {about['layout']!r}"
                raise DataError(stored.folder, cause, "Upgrade viewgrain, or register that layout.")
            return self._call(lambda source: source, stored, "converted datasets")
        source = self._call(layout.restore, stored, layout.name).amended(layout=stored.layout)
        for corrections in about.get("corrections", ()):
            source = Corrections(**corrections).applied_to(source)
        return source

    def _wants_classes(self) -> bool:
        return any(layout.folders_are_classes and layout.name == self.layout for layout in self.layouts.values())

    def _as_one_tree(self, parts: list[Source | Store]) -> Sequence[Source | Store]:
        """Merges archives of class folders, so that classes are numbered and ordered as if extracted together."""
        stores = [part for part in parts if isinstance(part, Store) and part.kind in ("zip", "tar") and part.names]
        if len(parts) < 2 or len(stores) < len(parts) or self._specific_layout(stores[0]):
            return parts
        if not top_folders(stores[0]):  # ImageNet ships an archive for each class.
            stems = [os.path.basename(store.path).partition(".")[0] for store in stores]
            by_class = self._wants_classes() or all(re.fullmatch(r"n\d{8}", stem) for stem in stems)
            return [UnionStore(stores, stems)] if by_class else parts
        if self._specific_layout(self._unwrapped(stores[0])):
            return parts
        union = UnionStore(stores)
        return parts if union.has_clashes else [union]

    def _contents(self, part: Source | Store) -> Source:
        if not isinstance(part, Store):
            return part
        if self.root is not None:
            self.ledger.claims.append((part, functools.partial(outside, part, self.root.rstrip("/"))))
            return self._with_listed_splits(part, part.under(self.root.rstrip("/")) if self.root else part)
        if part.kind == "directory" and not self._holds_containers(part) and (inner := containers.inside(part)):
            self.ledger.claims.append((part, functools.partial(containers.files, part, inner)))
            return self._open([part.origin.at(part.where(name)) for name in inner], part.path)
        return self._with_listed_splits(part, self._unwrapped(part))

    def _with_listed_splits(self, whole: Store, store: Store) -> Source:
        """Reads `store`, and gives pictures that have no splits those of any lists in `whole`, such as `train.txt`."""
        source = self._read(store)
        if isinstance(source, PictureFiles) and not source.splits:
            splits, lists = split_lists.read(whole, source)
            self.ledger.claims.append((whole, lambda: {"": whole.in_top(lists)}))
            return source.amended(splits=splits) if splits else source
        return source

    def _holds_containers(self, store: Store) -> bool:
        holding = (layout for layout in self.layouts.values() if layout.holds_containers)
        if any(layout.name == self.layout or _fits(layout, store) for layout in holding):
            return True
        return any(each.holds_shards(self._unwrapped(store)) for each in self._candidates() if each.holds_shards)

    def _specific_layout(self, store: Store) -> Layout | None:
        return next((each.layout for each in self._matches(store)), None)

    def _matches(self, store: Store) -> list[choice.Match]:
        return choice.strongest((each for each in self._candidates() if not each.is_fallback), store)

    def _unwrapped(self, store: Store, at_top: bool = True) -> Store:
        """Descends through lone folders, such as the one that an archive wraps around a dataset."""
        is_wrapper = at_top and store.kind in ("zip", "tar")
        while True:
            children, folders = first_children(store)
            if len(folders) != 1 or is_split_folder(folders[0]) or any(map(is_picture, children)):
                return store
            if len(children) > 1 and self._specific_layout(store):  # The files beside the folder describe it.
                return store
            inner = store.under(folders[0])
            # A lone folder of pictures is a class, unless it is the top of an archive.
            is_class = not (top_folders(inner) or self._specific_layout(inner))
            if is_class and (not is_wrapper or len(children) > 1 or self._wants_classes()):
                return store
            store, is_wrapper = inner, False

    @property
    def _plain_layout(self) -> Layout:
        """The last fallback layout, which reads a tree's files and gives its folders no meaning."""
        return self.layouts[next(each.name for each in reversed(built_in().values()) if each.is_fallback)]

    def _read(self, store: Store) -> Source:
        if not any(store.names):
            raise DataError(store.path, "it is empty", "Check the path.")
        matches = self._matches(store)
        may_descend = self.root is None and not self._is_described(store)
        whole = max((each.evidence for each in matches if not each.layout.splits_come_first), default=0)
        if whole < Evidence.DECLARED and may_descend and (splits := self._split_folders(store)):
            inner = (each for folder in splits for each in self._matches(store.under(folder)))
            if not whole or any(each.evidence > whole for each in inner):
                return self._read_splits(store, splits)
        layout = choice.only(matches, store).layout if matches else None
        if layout is None and may_descend and (inner := self._picture_folder(store)):
            return self._read(inner)
        fallbacks = (each for each in self._candidates() if self.layout or (each.is_fallback and _fits(each, store)))
        layout = layout or next(fallbacks, None)
        if layout is None or layout.detect is None:
            raise nothing_fits(store)
        source = self._call(layout.open, store, layout.name).amended(layout=layout.name)
        if not len(source):
            raise DataError(store.path, f"it has no records in the layout {layout.name}", "Check the path and layout=.")
        self._chose(layout)
        self.ledger.readings.append(Reading(store, layout, source))
        if store.handle is None:
            return source
        return source.amended(columns={"handles": functools.partial(each_row, store.handle)}, checks=[store.damage])

    def _picture_folder(self, store: Store) -> Store | None:
        """Returns the only folder that holds pictures, unless the requested layout can read it as well from here."""
        if not (any(each.is_fallback for each in self._candidates()) and (folder := only_folder_of_pictures(store))):
            return None
        inner = self._unwrapped(store.under(folder), at_top=False)
        if self.layout and not ((self._wants_classes() and top_folders(inner)) or self._split_folders(inner)):
            return None
        self.ledger.reasons[f"only {folder!r} holds pictures"] = None
        return inner

    def _is_described(self, store: Store) -> bool:
        """Returns whether an option such as `label_file` names one file for the whole store, not one in each split."""
        files = (
            str(self.options[key]) for each in self._candidates() if (key := each.implied_by or "") in self.options
        )
        return any(
            store.holding(file) or os.path.isabs(file) or "://" in file or os.path.isfile(file) for file in files
        )

    def _split_folders(self, store: Store) -> dict[str, str]:
        """Maps each top-level folder to its split. The result is empty unless those folders are splits."""
        folders = top_folders(store)
        if len(folders) > MOST_FOLDERS or not any(split_in(each) or is_split_folder(each) for each in folders):
            return {}
        folders = [
            f for f in folders if _fits(self._plain_layout, store.under(f)) or self._specific_layout(store.under(f))
        ]
        plain, words = list(filter(is_split_folder, folders)), list(map(mentioned_splits, folders))
        # One class among others may be called `train`, or `test_tube`.
        if len(plain) == len(folders) or (len(plain) > 1 and 2 * len(plain) > len(folders)):
            return {folder: folder for folder in folders}
        return dict(zip(folders, map(str, words), strict=True)) if all(words) and len(set(words)) > 1 else {}

    def _read_splits(self, store: Store, splits: Mapping[str, str]) -> Source:
        stores = {folder: self._unwrapped(store.under(folder), at_top=False) for folder in splits}
        self.ledger.reasons["its top folders are splits"] = None
        plain = replace(self, layout=self._plain_layout.name, options={}, ledger=replace(self.ledger, reasons={}))
        parts, unfit = {}, 0
        for folder, each in stores.items():
            reader = replace(plain, options=self.options) if self._wants_classes() and not top_folders(each) else self
            try:
                parts[folder] = reader._read(each)
            except UnfitOptions:  # The options may be meant for another split, as in Tiny ImageNet.
                if (unfit := unfit + 1) == len(stores):
                    raise
                parts[folder] = replace(reader, options={})._read(each)
        classes = max(parts.values(), key=lambda part: len(part.class_names)).class_names
        for folder, part in parts.items():
            # `test/unknown/` and `val/images/` hold pictures whose class is not known from their place.
            if len(classes) > 1 and len(part.class_names) == 1 and part.class_names[0] not in classes:
                self.ledger.readings[:] = [each for each in self.ledger.readings if each.store is not stores[folder]]
                parts[folder] = plain._read(stores[folder])
        self.ledger.doubts += merged_splits(splits)
        return joined(with_common_vectors(list(parts.values())), list(splits.values()))

    def _arguments(self, opener: Callable[..., Any]) -> dict[str, Any] | None:
        """Returns the keyword arguments for `opener`, or None if it does not accept the options."""
        signature = inspect.signature(opener)
        splits = {"wanted_splits": self.wanted_splits} if "wanted_splits" in signature.parameters else {}
        try:
            signature.bind(None, **self.options, **splits)
        except TypeError:
            return None
        return {**self.options, **splits}

    def _call(self, opener: Any, subject: object, what: str) -> Source:
        if (arguments := self._arguments(opener)) is None:
            raise self._unfit(opener, what)
        return as_source(opener(subject, **arguments))

    def _unfit(self, opener: Callable[..., Any], what: str) -> UnfitOptions:
        own = _own_options(opener) or "none"
        return UnfitOptions(f"The options {list(self.options)} do not fit {what}. Its own are: {own}.")


def _own_options(opener: Callable[..., Any]) -> list[str]:
    return [name for name in list(inspect.signature(opener).parameters)[1:] if name != "wanted_splits"]


def _fits(layout: Layout, store: Store) -> bool:
    return layout.detect is not None and bool(layout.detect(store))
