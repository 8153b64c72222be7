"""A store's pictures, with what their folders say of them and the tables that have been read."""

from __future__ import annotations

import collections
import functools
import posixpath
import re
from collections.abc import Mapping, Sequence

from viewgrain.core.errors import DataError
from viewgrain.grain_sources.files.index_cache import unpack_text
from viewgrain.grain_sources.layouts.annotations import label_table, listing
from viewgrain.grain_sources.layouts.annotations.cells import Label
from viewgrain.grain_sources.layouts.annotations.finder import Finder, meaning
from viewgrain.grain_sources.layouts.annotations.label_table import Column, Contents, is_metadata
from viewgrain.grain_sources.layouts.annotations.listing import Listing
from viewgrain.grain_sources.layouts.annotations.table import NUMBER
from viewgrain.grain_sources.layouts.pictures import folders
from viewgrain.grain_sources.layouts.pictures.pictures import picture_members
from viewgrain.grain_sources.layouts.splits import is_split_folder, mentioned_splits, split_in
from viewgrain.grain_sources.source import spread
from viewgrain.grain_sources.stores.store import Store


def _only_class(cells: Sequence[str], may_be_number: bool) -> str | None:
    """Returns the class folder of a row's path, if the other cells repeat it, or are numbers that are no labels."""
    path = next((cell for cell in cells if "/" in cell), "")
    others = set(cells) - {path, name := folders.class_of(path)}
    return None if others and (may_be_number or not all(map(NUMBER.fullmatch, others))) else name


class Tree:
    """The pictures are numbered by their place in `names`. Only `sample` is cheap among millions."""

    def __init__(self, store: Store, column: Column) -> None:
        self.store, self.column, self.members = store, column, picture_members(store)
        self.sample = [store.names[self.members.item(i)] for i in spread(len(self.members), listing.SAMPLE)]
        self.listings: dict[str, Listing] = {}
        if not self.sample:
            raise DataError(store.path, "it has no pictures", "Check the path.")

    @functools.cached_property
    def names(self) -> list[str]:
        return list(map(self.store.names.__getitem__, self.members.tolist()))

    @functools.cached_property
    def finder(self) -> Finder:
        parents = [name.rpartition("/")[0] for name in self.names]
        distinct = sorted(set(parents))
        meanings = dict(zip(distinct, folders.meanings([f"{folder}/" for folder in distinct]), strict=True))
        splits = [meanings[parent][0] for parent in parents]
        is_a_class = set(splits) == {"train", None} and 2 * splits.count(None) > len(splits)
        return Finder(self.names, [None] * len(splits) if is_a_class else splits)

    def splits(self) -> dict[str, set[int]]:
        """Returns each split's pictures by their folders. The store itself may be a split, by its name."""
        top, inside = posixpath.basename(self.store.top.path), self.store.path.removeprefix(self.store.top.path)
        is_named = is_split_folder(top) or self.store.kind != "directory"
        own = mentioned_splits(inside) or (mentioned_splits(top) if is_named else None)
        splits = collections.defaultdict(set)
        for i, split in enumerate(self.finder.splits):
            splits[split or own].add(i)
        return {name: pictures for name, pictures in splits.items() if name}

    @functools.cached_property
    def is_one_folder(self) -> bool:
        return len({name.rpartition("/")[0] for name in self.names}) == 1

    @functools.cached_property
    def classes(self) -> dict[int, str]:
        """Each picture's class by its folder: in the whole tree, or else in the splits that have class folders."""
        top = posixpath.commonpath([posixpath.dirname(self.names[0]), posixpath.dirname(self.names[-1])])
        classes: dict[int, str] = {}
        for split in [] if self.is_one_folder else [None, *map(meaning, set(self.finder.splits) - {None})]:
            names = [self.names[i].removeprefix(f"{top}/") for i in self.finder.of_split(split)]
            if len(classes) < len(self.names) and not folders.are_shards(names) and (index := folders.labels(names)):
                known = unpack_text(index["class_names"])
                if 2 * sum(map(bool, map(split_in, known))) <= len(known):  # Not `train_images` and `test_images`.
                    found = map(known.__getitem__, index["labels"].tolist())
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
        """Returns whether a file is worth parsing. A list of paths in class folders, with nothing more, is not."""
        lines = (data := self.store.read(file)).splitlines() or [b""]
        texts = [lines[i].decode("latin-1").strip() for i in spread(len(lines), listing.SAMPLE)]
        first, *rows = (re.split("[,;\t]" if re.search("[,;\t]", text) else " +", text) for text in texts)
        has_label = any(listing.plain(cell.strip('"')) in listing.LABEL_TITLES for cell in first)
        classes = {_only_class(row, has_label or self.column is not None) for row in rows}
        is_list = len(classes) > 1 and classes <= set(map(folders.class_of, self.sample)) - {None}
        return (not is_list or folders.are_shards(self.sample)) and listing.mentions(data, self.sample)

    def listed(self, file: str) -> Listing:
        if file not in self.listings:
            data, where = self.store.read(file), self.store.where(file)
            self.listings[file] = listing.read(file, data, where, self.store.encoding, self.finder, self.column)
        return self.listings[file]

    def contents(self, listed: Listing, is_chosen: bool = False) -> Contents:
        # The folder of all a table's pictures, such as `data_256/`, is no class of theirs.
        is_spread = is_metadata(listed) or len({self.classes.get(i) for i in listed.found if i is not None}) > 1
        has_classes = not is_chosen and is_spread and self.has_classes(listed)
        try:
            return label_table.read(listed, self.column, set(self.classes.values()), has_classes)
        except DataError as error:
            raise listed.table.damage or error from None
