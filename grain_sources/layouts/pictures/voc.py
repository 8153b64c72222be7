"""Pascal VOC's photos, in `JPEGImages/`, without its annotations: GDR-Net's pool of backgrounds."""

from __future__ import annotations

import numpy as np

from viewgrain.core.errors import DataError
from viewgrain.grain_sources.files.index_cache import Index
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
        return pictures.open(photos)
    name = f"{_LISTS}/{image_set.removesuffix('.txt')}.txt"
    if name not in store.names:
        raise DataError(store.where(name), "there is no such list", "Check image_set=.")
    rows = filter(None, map(str.split, store.text(name).splitlines()))
    members = sorted({photos.position(f"{row[0]}.jpg") for row in rows if row[1:] in ([], ["1"])})
    files = {"": photos.in_top(members), "not chosen by image_set=": np.arange(len(store.top.names))}
    return pictures.PictureFiles(photos, Index({"members": np.array(members, np.uint32)})).amended(files=files.copy)


LAYOUT = Layout(
    "voc", detect, open, sign="it has JPEGImages/ and ImageSets/", passes_over={"lists for image_set=": "ImageSets/.*"}
)
