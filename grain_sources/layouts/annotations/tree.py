"""A store's pictures, with what their folders say of them and the tables that have been read."""

from __future__ import annotations

import functools
import posixpath
import re
from collections.abc import Mapping

from viewgrain.core.errors import DataError
from viewgrain.grain_sources.files.index_cache import unpack_text
from viewgrain.grain_sources.layouts.annotations import label_table, listing, split_lists
from viewgrain.grain_sources.layouts.annotations.cells import Label
from viewgrain.grain_sources.layouts.annotations.finder import Finder, meaning
from viewgrain.grain_sources.layouts.annotations.label_table import Column, Contents, is_metadata
from viewgrain.grain_sources.layouts.annotations.listing import Listing
from viewgrain.grain_sources.layouts.pictures import folders
from viewgrain.grain_sources.layouts.pictures.pictures import picture_members
from viewgrain.grain_sources.layouts.splits import is_split_folder, mentioned_splits
from viewgrain.grain_sources.source import spread
from viewgrain.grain_sources.stores.store import Store

_PATH_AND_NUMBERS = re.compile(r"([^\s,;]+/)[^\s,;/]+[-\d.,; \t]*[\r\n]")


class Tree:
    """The pictures are numbered by their place in `names`. Only `sample` is cheap among millions."""

    def __init__(self, store: Store, column: Column) -> None:
        self.store, self.column, self.members = store, column, picture_members(store)
        self.sample = [store.names[self.members.item(i)] for i in spread(len(self.members), split_lists.SAMPLE)]
        self.listings: dict[str, Listing] = {}
        top, inside = posixpath.basename(store.top.path), store.path.removeprefix(store.top.path)
        is_named = is_split_folder(top) or store.kind != "directory"
        self.split = mentioned_splits(inside) or (mentioned_splits(top) if is_named else None)
        """The split that the store itself is, by its name."""
        if not self.sample:
            raise DataError(store.path, "it has no pictures", "Check the path.")

    @functools.cached_property
    def names(self) -> list[str]:
        return list(map(self.store.names.__getitem__, self.members.tolist()))

    @functools.cached_property
    def finder(self) -> Finder:
        return Finder(self.names)

    @functools.cached_property
    def lists(self) -> list[Listing]:
        return split_lists.chosen(self.store, self.listed, self.sample, len(self.members))

    @functools.cached_property
    def classes(self) -> dict[int, str]:
        """Each picture's class by its folder: in the whole tree, or else in the splits that have class folders."""
        top = posixpath.commonpath([posixpath.dirname(self.names[0]), posixpath.dirname(self.names[-1])])
        classes: dict[int, str] = {}
        for split in [] if self.finder.is_one_folder else [None, *map(meaning, set(self.finder.splits) - {None})]:
            names = [self.names[i].removeprefix(f"{top}/") for i in self.finder.of_split(split)]
            if len(classes) < len(self.names) and not folders.are_shards(names) and (index := folders.labels(names)):
                found = map(unpack_text(index["class_names"]).__getitem__, index["labels"].tolist())
                classes |= zip(self.finder.of_split(split), found, strict=True)
        return classes

    def has_classes(self, listed: Listing) -> bool:
        """Returns whether a table's pictures are in class folders. Those that no two splits share may be patients."""
        pairs = {(name, self.finder.splits[i]) for i, name in self.classes.items()}
        are_shared = len({split for _, split in pairs}) < 2 or len(dict(pairs)) < len(pairs)
        return any(map(self.classes.__contains__, listed.found)) and (are_shared or is_metadata(listed))

    def repeats_folders(self, labels: Mapping[int, Label]) -> bool:
        """Returns whether these labels are only the names or the numbers of their pictures' class folders."""
        numbers = {name: number for number, name in enumerate(sorted(set(self.classes.values())))}
        pairs = {(label, self.classes.get(i, "")) for i, label in labels.items()}
        return all(str(x) == name for x, name in pairs) or all(x == numbers.get(name, -1) for x, name in pairs)

    def may_describe(self, file: str) -> bool:
        """Returns whether a file is worth parsing. A list of paths in class folders, with numbers at most, is not."""
        data, classes = self.store.read(file), set(map(folders.class_of, self.sample)) - {None}
        first = _PATH_AND_NUMBERS.match(data[:1024].decode("latin-1"))
        is_list = (
            first and len(classes) > 1 and folders.class_of(first[1]) in classes and not folders.are_shards([first[1]])
        )
        return not is_list and listing.mentions(data, self.sample)

    def listed(self, file: str) -> Listing:
        if file not in self.listings:
            data, where = self.store.read(file), self.store.where(file)
            self.listings[file] = listing.read(file, data, where, self.store.encoding, self.finder, self.column)
        return self.listings[file]

    def contents(self, listed: Listing, is_chosen: bool = False) -> Contents:
        has_classes = not is_chosen and self.has_classes(listed)
        try:
            return label_table.read(listed, self.column, set(self.classes.values()), has_classes)
        except DataError as error:
            raise listed.error or error from None
