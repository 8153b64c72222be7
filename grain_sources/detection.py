"""From paths to a source: the container, then wrapping folders and splits, then the layout."""

from __future__ import annotations

import inspect
import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from viewgrain.core.errors import DataError
from viewgrain.grain_sources import containers
from viewgrain.grain_sources.combine import Joined
from viewgrain.grain_sources.layouts.pictures import is_paperwork
from viewgrain.grain_sources.layouts.registry import FALLBACKS, LAYOUTS
from viewgrain.grain_sources.records.array_record_items import ArrayRecordItems
from viewgrain.grain_sources.records.converted import open_converted
from viewgrain.grain_sources.records.hdf5_columns import open_hdf5
from viewgrain.grain_sources.records.tfds import open_tfds
from viewgrain.grain_sources.source import Source, as_source
from viewgrain.grain_sources.splits import is_split_folder, split_in
from viewgrain.grain_sources.stores import compressed_tar
from viewgrain.grain_sources.stores.directory import DirectoryStore
from viewgrain.grain_sources.stores.lmdb import DATA_FILE, LmdbStore
from viewgrain.grain_sources.stores.store import Store
from viewgrain.grain_sources.stores.tar import TarStore
from viewgrain.grain_sources.stores.union import UnionStore
from viewgrain.grain_sources.stores.zip import ZipStore

_STORES: dict[str, Callable[[str], Store]] = {
    "directory": DirectoryStore,
    "zip": ZipStore,
    "tar": TarStore,
    "compressed tar": compressed_tar.unpack,
    "lmdb": LmdbStore,
}
_RECORDS: dict[str, Callable[..., Source]] = {
    "converted": open_converted,
    "hdf5": open_hdf5,
    "arrayrecord": ArrayRecordItems,
    "tfds": open_tfds,
}
_RECORD_LAYOUTS = ("arrayrecord", "lmdb", "hdf5", "tfds", "hdf5_columns", "arrayrecord_items")


@dataclass(frozen=True)
class Detector:
    """The arguments of `vg.open` that decide how a container is read."""

    layout: str | None
    options: Mapping[str, Any]
    root: str | None = None

    def __post_init__(self) -> None:
        if self.layout not in (None, *LAYOUTS, *_RECORD_LAYOUTS):
            raise ValueError(f"layout must be one of {[*LAYOUTS, *_RECORD_LAYOUTS]}; got {self.layout!r}.")

    def open(self, paths: Sequence[str], top: str | None = None) -> Source:
        """`paths` as one source. Their names below `top` may tell their splits."""
        parts = list(map(self._container, paths))
        top = top or (os.path.commonpath(paths) if len(paths) > 1 else paths[0])
        splits = [split_in(os.path.relpath(path, top)) for path in paths]
        splits = splits if all(splits) else [None] * len(paths)
        sources, names = [], []
        for split, run in itertools.groupby(zip(splits, parts, strict=True), lambda pair: pair[0]):
            group = [part for _, part in run]
            opened = [self._contents(part) for part in self._as_one_tree(group)]
            sources += opened
            names += [split] * len(opened)
        return sources[0] if names == [None] else Joined(sources, names)

    def _container(self, path: str) -> Source | Store:
        kind = containers.kind_of(path)
        if kind in _RECORDS:
            source = self._call(_RECORDS[kind], path, f"{kind} datasets")
            if self.layout not in (None, source.layout) or self.root is not None:
                raise ValueError(f"{path} is read as {source.layout}, which takes no other layout and no root.")
            return source
        return _STORES[kind](path)

    def _as_one_tree(self, parts: list[Source | Store]) -> Sequence[Source | Store]:
        """Class folders spread over several archives are numbered and ordered as if extracted together."""
        stores = [part for part in parts if isinstance(part, Store) and part._kind in ("zip", "tar") and part.names]
        if len(parts) < 2 or len(stores) < len(parts) or self._marked(stores[0]) or not _folders(stores[0]):
            return parts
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
        outside = [n for n, layout in LAYOUTS.items() if not layout.detect.__module__.startswith("viewgrain.")]
        return self.layout in outside or any(LAYOUTS[name].detect(store) for name in outside)

    def _marked(self, store: Store) -> str | None:
        """The layout that some file or naming scheme at this level gives away."""
        names = [self.layout] if self.layout in LAYOUTS else LAYOUTS
        return next((name for name in names if name and name not in FALLBACKS and LAYOUTS[name].detect(store)), None)

    def _unwrapped(self, store: Store, at_top: bool = True) -> Store:
        """Looks through lone folders, such as the one that an archive wraps around a dataset."""
        is_wrapper = at_top and store._kind in ("zip", "tar")
        while True:
            children = [child for child in itertools.islice(store.names.children(), 16) if not is_paperwork(child)]
            if len(children) != 1 or not children[0].endswith("/") or is_split_folder(children[0][:-1]):
                return store
            inner = store._under(children[0][:-1])
            # A lone folder of pictures is a class, unless it is the top of an archive.
            is_class = not (_folders(inner) or self._marked(inner))
            if is_class and (not is_wrapper or self.layout == "class_folders"):
                return store
            store, is_wrapper = inner, False

    def _read(self, store: Store) -> Source:
        if not any(store.names):
            raise DataError(store.path, "it is empty", "Check the path.")
        folders = _folders(store)
        splits = list(filter(is_split_folder, folders))
        # One class among others may be called `train`.
        has_splits = splits and (len(splits) == len(folders) or (len(splits) > 1 and 2 * len(splits) > len(folders)))
        layout = self._marked(store)
        if has_splits and layout in (None, "webdataset") and self.root is None:
            return self._read_splits(store, folders)
        layout = layout or self.layout or next((name for name in FALLBACKS if LAYOUTS[name].detect(store)), None)
        if layout not in LAYOUTS or layout is None:
            found = ", ".join(itertools.islice(store.names.children(), 4))
            raise DataError(
                store.path, f"no known layout fits what is here: {found}", "Check the path, or pass layout=."
            )
        source = self._with_stores_opened(store)._call(LAYOUTS[layout].open, store, layout)
        if not len(source):
            raise DataError(store.path, f"it has no records in the layout {layout}", "Check the path and layout=.")
        source.layout = layout
        return source

    def _read_splits(self, store: Store, folders: Sequence[str]) -> Source:
        parts = {folder: store._under(folder) for folder in folders}
        parts = {
            folder: part for folder, part in parts.items() if self._marked(part) or LAYOUTS["pictures"].detect(part)
        }
        if not parts:
            raise DataError(store.path, f"its folders {', '.join(folders)} hold no known layout", "Check the path.")
        return Joined([self._read(self._unwrapped(part, at_top=False)) for part in parts.values()], list(parts))

    def _with_stores_opened(self, store: Store) -> Detector:
        """Layouts never touch the file system, so the LMDB that `features` names is opened here."""
        path = self.options.get("features")
        if not isinstance(path, str | os.PathLike) or store._kind != "lmdb":
            return self
        path = os.path.abspath(os.path.expanduser(path))
        same_split = os.path.join(path, os.path.basename(store.path))
        features = LmdbStore(same_split if os.path.isfile(os.path.join(same_split, DATA_FILE)) else path)
        return replace(self, options={**self.options, "features": features})

    def _call(self, opener: Callable[..., Any], subject: str | Store, what: str) -> Source:
        try:
            inspect.signature(opener).bind(subject, **self.options)
        except TypeError:
            own = list(inspect.signature(opener).parameters)[1:]
            raise ValueError(
                f"The options {list(self.options)} do not fit {what}. Its own are: {own or 'none'}."
            ) from None
        return as_source(opener(subject, **self.options))


def _folders(store: Store) -> list[str]:
    """The top-level folders, as far as the first few thousand entries tell."""
    return [child[:-1] for child in itertools.islice(store.names.children(), 2000) if child.endswith("/")]
