"""Pascal VOC's `ImageSets`: the lists of stems that give its splits."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.core.splits import for_evaluation, overlaps_by_name
from viewgrain.grain_sources.layouts.annotations.finder import Finder
from viewgrain.grain_sources.layouts.markers import Marker
from viewgrain.grain_sources.layouts.pictures import folders
from viewgrain.grain_sources.layouts.splits import is_split_folder
from viewgrain.grain_sources.stores.store import Store

_LISTS = Marker(r"(.*/|)ImageSets/(?:(Main|Segmentation)/)?([^/]+)\.txt", ".txt")


class Lists:
    """The lists beside the pictures `names`. Each year's folder has its own."""

    def __init__(self, store: Store, names: Sequence[str], masks: bool) -> None:
        self._store, self._names, self.doubts, self.read = store, names, list[str](), list[int]()
        self.notes = list[str]()
        self._files = [(match[0], match[1], match[2] or "Main", match[3]) for match in _LISTS.every(store)]
        self._kinds = ("Segmentation", "Main") if masks else ("Main", "Segmentation")
        self._finder = functools.cache(self._finder_under)

    def _finder_under(self, root: str) -> tuple[Finder, Array]:
        rows = np.flatnonzero([name.startswith(root) for name in self._names])
        return Finder([self._names[row] for row in rows.tolist()], [None] * len(rows)), rows

    def _inside(self, file: str, root: str) -> Array:
        """Returns which pictures a list names. A class's list marks its own with 1."""
        (finder, rows), inside, lost = self._finder(root), np.zeros(len(self._names), bool), list[str]()
        self.read.append(self._store.position(file))
        for line in filter(None, map(str.strip, self._store.text(file).splitlines())):
            flagged = None if finder.is_name(line) else re.fullmatch(r"(.*\S)\s+(-1|0|1)", line)
            if flagged and flagged[2] != "1":
                continue
            cells = (flagged[1],) if flagged else (line, line.split()[0])  # Some lists add the mask's path.
            if (found := next((i for i in map(finder.find, cells) if i is not None), None)) is None:
                lost.append(line)
            else:
                inside[rows[found]] = True
        self.doubts += [finder.unmatched(file, lost, None)] if lost and len(rows) and not self.doubts else []
        return inside

    def chosen(self, name: str) -> Array:
        for kind in self._kinds:
            if found := [self._inside(file, root) for file, root, *own in self._files if own == [kind, name]]:
                return np.asarray(np.any(found, axis=0))
        where = self._store.where(f"ImageSets/{self._kinds[0]}/{name}.txt")
        raise DataError(where, "there is no such list", "Check image_set=.")

    def splits(self) -> dict[str, Array]:
        """Returns each split's pictures. Those of a folder without lists go by their own folders."""
        splits, nothing = dict[str, Array](), np.zeros(len(self._names), bool)
        files, is_free = [each for each in self._files if is_split_folder(each[3])], ~nothing
        for root in dict.fromkeys(root for _, root, _, _ in files):
            kinds = ({name: file for file, *place, name in files if place == [root, kind]} for kind in self._kinds)
            first, *others = filter(None, kinds)
            own = {name: self._inside(file, root) for name, file in first.items()}
            for other in others if self._kinds[0] == "Main" else ():
                self.notes = ["The splits are those of ImageSets/Main. masks=True gives those of Segmentation."]
                for name in for_evaluation(other):
                    self._hold_out(own, name, other[name], root)
            splits |= {name: splits.get(name, nothing) | inside for name, inside in own.items()}
            is_free[self._finder(root)[1]] = False
        by_folder = np.array([split for split, _ in folders.meanings(self._names)], object)
        for name in filter(None, dict.fromkeys(by_folder[is_free])):
            splits[name] = splits.get(name, nothing) | (is_free & (by_folder == name))
        return splits

    def _hold_out(self, splits: dict[str, Array], name: str, file: str, root: str) -> None:
        """Keeps the pictures of a held-out list of Segmentation out of training, where Main's lists would not."""
        inside, held_out = self._inside(file, root), for_evaluation(splits)
        if (inside & ~np.any([np.zeros_like(inside), *map(splits.__getitem__, held_out)], axis=0)).any():
            for other in (each for each in list(splits) if each not in held_out and not overlaps_by_name(each, name)):
                if count := (splits[other] & inside).sum():
                    splits[other] = splits[other] & ~inside
                    self.doubts.append(
                        f"{other!r} lacks {count:,} picture(s) that {file} holds out. image_set={other!r} has them all."
                    )
            splits[f"segmentation_{name}"] = inside
