"""What layouts made of picture files share."""

from __future__ import annotations

import functools

from viewgrain.core.arrays import Array
from viewgrain.core.image import Image
from viewgrain.core.view import View
from viewgrain.grain_sources.index_cache import Index, unpack_text
from viewgrain.grain_sources.source import Source, label_field
from viewgrain.grain_sources.stores.store import Store

EXTENSIONS = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".gif")


def is_picture(name: str) -> bool:
    return name.lower().endswith(EXTENSIONS)


class PictureFiles(Source):
    """One picture a record. The index has `members`, and optionally `labels` and `class_names`."""

    def __init__(self, store: Store, index: Index) -> None:
        self._store, self._index = store, index
        if "class_names" in index:
            self.class_names = tuple(unpack_text(index["class_names"]))

    def __len__(self) -> int:
        return len(self._index["members"])

    def name(self, index: int) -> str:
        return self._store.names[int(self._index["members"][index])]

    @property
    def labels(self) -> Array | None:
        return self._index.get("labels")

    def read(self, index: int) -> View:
        load = functools.partial(self._store.read_at, int(self._index["members"][index]))
        labels = self.labels
        return View(
            image=Image(load, origin=self._store.where(self.name(index))),
            **({} if labels is None else label_field(labels[index])),
        )
