"""From paths to a source: the container, then wrapping folders and splits, then the layout."""

from __future__ import annotations

import inspect
import itertools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from viewgrain.core.errors import DataError
from viewgrain.grain_sources.combine import Joined
from viewgrain.grain_sources.layouts import markers, side_files
from viewgrain.grain_sources.layouts.images.hdf5_columns import open_hdf5
from viewgrain.grain_sources.layouts.images.items import ArrayRecordItems, TfRecordItems
from viewgrain.grain_sources.layouts.images.pictures import is_paperwork, is_picture, warn
from viewgrain.grain_sources.layouts.images.tfds import open_tfds
from viewgrain.grain_sources.layouts.objects import multi_object
from viewgrain.grain_sources.layouts.registry import FALLBACKS, LAYOUTS, REGISTERED_BY_USER
from viewgrain.grain_sources.layouts.splits import is_split_folder, split_in
from viewgrain.grain_sources.records import containers, spool
from viewgrain.grain_sources.records.converted import open_converted
from viewgrain.grain_sources.source import Source, as_source
from viewgrain.grain_sources.stores import compressed_tar
from viewgrain.grain_sources.stores.lmdb import LmdbStore
from viewgrain.grain_sources.stores.store import Store
from viewgrain.grain_sources.stores.tar import TarStore
from viewgrain.grain_sources.stores.union import UnionStore
from viewgrain.grain_sources.stores.zip import ZipStore

_STORES: dict[str, Callable[[str], Store]] = {
    "directory": containers.folder_store,
    "zip": ZipStore,
    "tar": TarStore,
    "compressed tar": compressed_tar.unpack,
    "lmdb": LmdbStore,
}
_RECORDS: dict[str, Callable[..., Source]] = {
    "converted": open_converted,
    "hdf5": open_hdf5,
    "arrayrecord": ArrayRecordItems,
    "tfrecord": TfRecordItems,
    "tfds": open_tfds,
}
_RECORD_LAYOUTS = (
    *("arrayrecord", "lmdb", "hdf5", "tfds"),
    *("hdf5_columns", "arrayrecord_items", "tfrecord_items", multi_object.LAYOUT),
)
_MOST_SPLITS = 32


@dataclass(frozen=True)
class Detector:
    """The arguments of `vg.open` that decide how a container is read."""

    layout: str | None
    options: Mapping[str, Any]
    root: str | None = None
    wanted_splits: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if self.layout not in (None, *LAYOUTS, *_RECORD_LAYOUTS):
            raise ValueError(f"layout must be one of {[*LAYOUTS, *_RECORD_LAYOUTS]}; got {self.layout!r}.")

    def open(self, paths: Sequence[str], top: str | None = None) -> Source:
        """`paths` as one source. Their names below `top` may tell their splits."""
        may_be_scenes = self.layout in (None, multi_object.LAYOUT) and "columns" not in self.options
        if may_be_scenes and self.root is None and (schemas := multi_object.recognised(paths)):
            return self._call(lambda _: multi_object.open_files(schemas, self.wanted_splits), "", multi_object.LAYOUT)
        parts = spool.each(self._container, paths)
        stores = [part for part in parts if isinstance(part, Store)]
        for layout in LAYOUTS.values() if len(stores) == len(parts) > 1 else ():
            if layout.gather and (tree := layout.gather(stores)):
                return self._read(tree)
        top = top or (os.path.commonpath(paths) if len(paths) > 1 else paths[0])
        splits = [split_in(os.path.relpath(path, top)) for path in paths]
        splits = splits if all(splits) else [None] * len(paths)
        sources, names = [], []
        for split, run in itertools.groupby(zip(splits, parts, strict=True), lambda pair: pair[0]):
            group = [part for _, part in run]
            try:
                opened = [self._contents(part) for part in self._as_one_tree(group)]
            except DataError:
                # Other splits are opened only to number the classes, and the options may not fit them.
                if split is None or self.wanted_splits is None or split in self.wanted_splits:
                    raise
                continue
            _require_alike(opened, paths[0])
            sources += opened
            names += [split] * len(opened)
        if not sources:
            raise DataError(
                top, f"it has no split {self.wanted_splits}", f"Choose from {sorted(set(map(str, splits)))}."
            )
        return sources[0] if names == [None] else Joined(sources, names)

    def _container(self, path: str) -> Source | Store:
        kind = containers.kind_of(path)
        if kind in _RECORDS:
            if kind == "converted" and (name := (stored := open_converted(path))._about.get("layout")):
                if name not in LAYOUTS or (restore := LAYOUTS[name].restore) is None:
                    raise DataError(path, f"it was converted from an unknown layout, {name!r}", "Upgrade viewgrain.")
                source = self._resolved(name, None)._call(restore, stored, name)
            else:
                source = self._call(_RECORDS[kind], path, f"{kind} datasets")
            if self.layout not in (None, source.layout) or self.root is not None:
                raise ValueError(f"{path} is read as {source.layout}, which takes no other layout and no root.")
            return multi_object.restored(source) if multi_object.LAYOUT in source._about else source
        return _STORES[kind](path)

    def _as_one_tree(self, parts: list[Source | Store]) -> Sequence[Source | Store]:
        """Class folders spread over several archives are numbered and ordered as if extracted together."""
        stores = [part for part in parts if isinstance(part, Store) and part._kind in ("zip", "tar") and part.names]
        if len(parts) < 2 or len(stores) < len(parts) or self._marked(stores[0]):
            return parts
        if not _folders(stores[0]):  # ImageNet ships an archive for each class.
            stems = [os.path.basename(store.path).partition(".")[0] for store in stores]
            by_class = self.layout == "class_folders" or all(re.fullmatch(r"n\d{8}", stem) for stem in stems)
            return [UnionStore(stores, stems)] if by_class else parts
        if self._marked(self._unwrapped(stores[0])):
            return parts
        union = UnionStore(stores)
        return parts if union.has_clashes else [union]

    def _contents(self, part: Source | Store) -> Source:
        if isinstance(part, Source):
            return part
        if self.root is not None:
            return self._read(part._under(self.root.rstrip("/")) if self.root else part)
        if part._kind == "directory" and not self._is_users(part) and (inner := containers.inside(part)):
            return self.open(inner, part.path)
        return self._read(self._unwrapped(part))

    def _is_users(self, store: Store) -> bool:
        """A layout from outside may well keep archives or HDF5 files among its own."""
        return self.layout in REGISTERED_BY_USER or any(LAYOUTS[name].detect(store) for name in REGISTERED_BY_USER)

    def _marked(self, store: Store) -> str | None:
        """The layout that some file or naming scheme at this level gives away."""
        names = [self.layout] if self.layout in LAYOUTS else LAYOUTS
        return next((name for name in names if name and name not in FALLBACKS and LAYOUTS[name].detect(store)), None)

    def _unwrapped(self, store: Store, at_top: bool = True) -> Store:
        """Looks through lone folders, such as the one that an archive wraps around a dataset."""
        is_wrapper = at_top and store._kind in ("zip", "tar")
        while True:
            children = [child for child in itertools.islice(store.names.children(), 64) if not is_paperwork(child)]
            folders = [child[:-1] for child in children if child.endswith("/")]
            if len(folders) != 1 or is_split_folder(folders[0]) or any(map(is_picture, children)):
                return store
            if len(children) > 1 and self._marked(store):  # The files beside the folder describe it.
                return store
            inner = store._under(folders[0])
            # A lone folder of pictures is a class, unless it is the top of an archive.
            is_class = not (_folders(inner) or self._marked(inner))
            if is_class and (not is_wrapper or len(children) > 1 or self.layout == "class_folders"):
                return store
            store, is_wrapper = inner, False

    def _read(self, store: Store) -> Source:
        if not any(store.names):
            raise DataError(store.path, "it is empty", "Check the path.")
        layout = self._marked(store)
        if layout in (None, "webdataset") and self.root is None and (splits := self._split_folders(store)):
            return self._read_splits(store, splits)
        layout = layout or self.layout or next((name for name in FALLBACKS if LAYOUTS[name].detect(store)), None)
        if layout not in LAYOUTS or layout is None:
            found = ", ".join(itertools.islice(store.names.children(), 4))
            remedy = "Check the path, or pass layout=."
            if any(name.lower().endswith(".exr") for name in itertools.islice(store.names, 1000)):
                remedy = "An EXR may be colour or depth: say which in a layout of your own, with vg.register_layout."
            raise DataError(store.path, f"no known layout fits what is here: {found}", remedy)
        source = self._resolved(layout, store)._call(LAYOUTS[layout].open, store, layout)
        if not len(source):
            raise DataError(store.path, f"it has no records in the layout {layout}", "Check the path and layout=.")
        source.layout = layout
        return source

    def _resolved(self, layout: str, store: Store | None) -> Detector:
        return replace(self, options=side_files.resolved(self.options, layout, store, self.wanted_splits))

    def _split_folders(self, store: Store) -> dict[str, str]:
        """Each folder's split, if the top level is divided into splits."""
        folders = _folders(store)
        if len(folders) > _MOST_SPLITS or not any(map(split_in, folders)):
            return {}
        folders = [f for f in folders if LAYOUTS["pictures"].detect(store._under(f)) or self._marked(store._under(f))]
        plain, words = list(filter(is_split_folder, folders)), list(map(split_in, folders))
        # One class among others may be called `train`, or `test_tube`.
        if len(plain) == len(folders) or (len(plain) > 1 and 2 * len(plain) > len(folders)):
            return {folder: folder for folder in folders}
        return dict(zip(folders, map(str, words), strict=True)) if all(words) and len(set(words)) > 1 else {}

    def _read_splits(self, store: Store, splits: Mapping[str, str]) -> Source:
        stores = [self._unwrapped(store._under(folder), at_top=False) for folder in splits]
        parts = list(map(self._read, stores))
        classes = max(parts, key=lambda part: len(part.class_names)).class_names
        for i, part in enumerate(parts):
            # `test/unknown/` and `val/images/` hold pictures whose class is not known from their place.
            if len(classes) > 1 and len(part.class_names) == 1 and part.class_names[0] not in classes:
                warn(stores[i].path, f"{part.class_names[0]!r} is no class of the other splits, so it has no labels.")
                parts[i] = replace(self, layout="pictures")._read(stores[i])
        if tables := [name for name in markers.found(store, "table") if not name.lower().endswith(".txt")]:
            warn(store.path, f"{tables[0]} is not read. If it holds the labels, pass label_file={tables[0]!r}.")
        return Joined(parts, list(splits.values()))

    def _call(self, opener: Callable[..., Any], subject: str | Store | Source, what: str) -> Source:
        try:
            inspect.signature(opener).bind(subject, **self.options)
        except TypeError:
            given, own = (
                [name for name in names if not name.startswith("_")]
                for names in (self.options, list(inspect.signature(opener).parameters)[1:])
            )
            raise ValueError(f"The options {given} do not fit {what}. Its own are: {own or 'none'}.") from None
        return as_source(opener(subject, **self.options))


def _require_alike(parts: Sequence[Source], where: str) -> None:
    """Pictures in one HDF5 file and their labels in another are columns side by side, not parts end to end."""
    fields = [set(part.read(0)) for part in parts[:2] if len(part) and part.layout == "hdf5_columns"]
    if len(fields) == 2 and not fields[0] & fields[1]:
        cause = f"it and the next file have no field in common: {sorted(fields[0])} and {sorted(fields[1])}"
        raise DataError(where, cause, "Open each by itself, or copy the columns into one file.")


def _folders(store: Store) -> list[str]:
    """The top-level folders, as far as the first few thousand entries tell."""
    return [child[:-1] for child in itertools.islice(store.names.children(), 2000) if child.endswith("/")]
