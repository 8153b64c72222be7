"""Pascal VOC's photos, in `JPEGImages/`, without its annotations: GDR-Net's pool of backgrounds."""

from __future__ import annotations

import numpy as np

from viewgrain.core.errors import DataError
from viewgrain.grain_sources.catalog import spans_of
from viewgrain.grain_sources.files.index_cache import Index
from viewgrain.grain_sources.files.names import is_picture
from viewgrain.grain_sources.layouts.layout import Layout
from viewgrain.grain_sources.layouts.pictures import pictures
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.stores.store import Store

_PHOTOS, _LISTS = "JPEGImages", "ImageSets/Main"


def detect(store: Store) -> bool:
    """DAVIS has the same folders, but its frames lie further down."""
    some = store.names.under(_PHOTOS).spaced(8)
    return bool(store.names.starting_with("ImageSets/")) and any("/" not in name for name in some)


def open(store: Store, *, image_set: str | None = None) -> Source:
    """Takes this option of `vg.open`.

    Args:
        image_set: A list in `ImageSets/Main`, such as "diningtable_trainval". A class's list gives its positives.
    """
    photos = store.under(_PHOTOS)
    if image_set is None:
        return pictures.open(photos).amended(splits=_splits(store, photos))
    name = f"{_LISTS}/{image_set.removesuffix('.txt')}.txt"
    if name not in store.names:
        raise DataError(store.where(name), "there is no such list", "Check image_set=.")
    members = sorted(set(map(photos.position, _listed(store, name))))
    files = {"": photos.in_top(members), "not chosen by image_set=": np.arange(len(store.top.names))}
    return pictures.PictureFiles(photos, Index({"members": np.array(members, np.uint32)})).amended(files=files.copy)


def _listed(store: Store, name: str) -> set[str]:
    rows = filter(None, map(str.split, store.text(name).splitlines()))
    return {f"{row[0]}.jpg" for row in rows if row[1:] in ([], ["1"])}


def _splits(store: Store, photos: Store) -> dict[str, list[range]]:
    files = {split: f"{_LISTS}/{split}.txt" for split in ("train", "val", "trainval", "test")}
    lists = {split: _listed(store, file) for split, file in files.items() if file in store.names}
    names = list(filter(is_picture, photos.names))
    spans = {split: spans_of(np.array([name in listed for name in names], bool)) for split, listed in lists.items()}
    return {split: each for split, each in spans.items() if each}


LAYOUT = Layout(
    "voc", detect, open, sign="it has JPEGImages/ and ImageSets/", passes_over={"lists for image_set=": "ImageSets/.*"}
)
