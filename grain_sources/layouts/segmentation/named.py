"""What the benchmarks share: pictures and masks whose names have a fixed form, wherever they lie."""

from __future__ import annotations

import re
from collections.abc import Mapping

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.fields.mask import Mask
from viewgrain.core.view import View
from viewgrain.grain_sources.catalog import Catalog
from viewgrain.grain_sources.files.index_cache import pack_text
from viewgrain.grain_sources.layouts.pictures import folders
from viewgrain.grain_sources.layouts.pictures.pictures import PictureFiles, beside, incomplete
from viewgrain.grain_sources.layouts.splits import split_in
from viewgrain.grain_sources.stores.store import Store

ABSENT = -1


def by_key(store: Store, pattern: str) -> dict[str, int]:
    """Returns the position of each file whose path ends as `pattern` does, by the text of its first group."""
    search = re.compile(rf"(?:^|/){pattern}$").search
    return {match[1]: position for position, name in enumerate(store.names) if (match := search(name))}


def paired(store: Store, pictures: Mapping[str, int], masks: Mapping[str, int]) -> dict[str, Array]:
    """Returns the index for `NamedMasks`. A picture without a mask is left out, unless its whole split has none."""
    keys = sorted(pictures, key=pictures.__getitem__)
    members = np.array([pictures[key] for key in keys], np.uint32)
    found = np.array([masks.get(key, ABSENT) for key in keys], np.int64)
    splits = np.array([split_of(store.names[member]) for member in members.tolist()], object)
    masked = set(splits[found != ABSENT])
    kept = (found != ABSENT) | np.array([split not in masked for split in splits], bool)
    warning = f"{np.count_nonzero(~kept):,} picture(s) are left out because they have no mask, such as {{!r}}."
    return {
        "members": members[kept],
        "masks": found[kept],
        "also_read": found[found != ABSENT].astype(np.uint32),
        "left_out": members[~kept],
        "warnings": pack_text([warning.format(store.names[member]) for member in members[~kept][:1].tolist()]),
        **incomplete(members[~kept], int(kept.sum()), "mask"),
        **folders.splits(splits[kept]),
    }


def split_of(name: str) -> str | None:
    """Returns the innermost folder that starts with a split's word, such as `val` or `train_extra`."""
    inner = name.split("/")[-2::-1]
    return next((folder for folder in inner if folder.lower().startswith(split_in(folder) or "/")), None)


class NamedMasks(PictureFiles):
    """Pictures with a mask of classes. A subclass defines `mask`."""

    def describe(self) -> Catalog:
        columns = {"has_mask": self._index["masks"] != ABSENT}
        return super().describe().amended(about={"class_masks": True}, columns=columns)

    def read(self, index: int) -> View:
        view = super().read(index)
        if (member := self._index["masks"].item(index)) == ABSENT:
            return view
        mask = self.mask(member, self.store.where(self.store.names[member]))
        return View.of({"image": beside(view["image"], mask), "mask": mask})

    def mask(self, member: int, where: str) -> Mask:
        raise NotImplementedError
