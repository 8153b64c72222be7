"""LN3Diff's LMDBs: a key for each field (`<i>-raw_img`, `<i>-c`, `<i>-depth`), gzipped or not; or pickled records.

Their boxes are not read: nothing says at what size they were measured, so the recipe takes them from the mask.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import imagecodecs
import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.core.fields.depth import Depth
from viewgrain.core.fields.image import Image
from viewgrain.core.limits import MAX_MEMBER_BYTES
from viewgrain.core.view import View
from viewgrain.grain_sources.catalog import Catalog
from viewgrain.grain_sources.layouts import values
from viewgrain.grain_sources.layouts.columns import numbered_keys
from viewgrain.grain_sources.layouts.layout import Evidence, Layout
from viewgrain.grain_sources.layouts.values import camera_from_vector
from viewgrain.grain_sources.records import pickles
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.stores.store import Store

_GZIP = b"\x1f\x8b"


def detect(store: Store) -> bool:
    if "0-raw_img" in store.names and "0-c" in store.names:
        return True
    first = store.read("0") if store.kind == "lmdb" and "0" in store.names else b""
    return pickles.looks_pickled(first) and b"raw_img" in first


def open(store: Store, *, views_per_object: int | None = None) -> Source:
    """Takes these options of `vg.open`.

    Args:
        views_per_object: How many consecutive records show one object. Pairing views needs it, and the database does
            not store it. The ShapeNet renders have 50.
    """
    source = _Views(store, views_per_object)
    if views_per_object is not None and (views_per_object < 1 or len(source) % views_per_object):
        raise DataError(
            store.path, f"its {len(source):,} views are no multiple of {views_per_object}", "Check views_per_object=."
        )
    return source


class _Views(Source):
    def __init__(self, store: Store, views_per_object: int | None) -> None:
        self._store, self._views_per_object = store, views_per_object
        self._index = store.cached("ln3diff", self._build)
        self._pickled = "#" in self._index
        # Decided once: a float payload can begin with any bytes.
        self._gzipped = not self._pickled and store.read("0-raw_img").startswith(_GZIP)

    def _build(self) -> dict[str, Array]:
        found = numbered_keys.families(self._store)
        if not found:
            raise DataError(self._store.path, "it has keys that are not numbered", "Check the path.")
        numbered_keys.require_alike(self._store, found)
        return {pattern: members for pattern, (_, members) in found.items()}

    def __len__(self) -> int:
        return len(self._index["#" if self._pickled else "#-c"])

    def describe(self) -> Catalog:
        count = self._views_per_object
        columns = {"groups": lambda rows: rows.astype(np.int32) // count} if count else {}
        return Catalog(len(self), columns=columns, files=self._store.every_file)

    def _where(self, pattern: str, index: int) -> str:
        return self._store.where(self._store.names[int(self._index[pattern][index])])

    def _value(self, pattern: str, index: int) -> bytes:
        data = self._store.read_at(int(self._index[pattern][index]))
        try:
            size = min(int.from_bytes(data[-4:], "little"), MAX_MEMBER_BYTES)
            return bytes(imagecodecs.gzip_decode(data, out=size)) if self._gzipped else data
        except (RuntimeError, ValueError) as error:
            raise DataError(
                self._where(pattern, index), f"it is corrupt ({error})", "Copy the database again."
            ) from None

    def _depth(self, index: int, image: Image) -> Array:
        data, (height, width) = self._value("#-depth", index), image.size
        if len(data) != 4 * height * width:
            raise DataError(self._where("#-depth", index), f"it is not float32 of {width}x{height}", "Write it again.")
        return np.frombuffer(data, "<f4").reshape(height, width)

    def read(self, index: int) -> View:
        fields: dict[str, Any] = {}
        if self._pickled:
            where = self._where("#", index)
            record = values.unpickled(self._value("#", index), where)
            if not isinstance(record, dict) or getattr(record.get("raw_img"), "ndim", 0) != 3:
                raise DataError(where, "it is not a dict with the array raw_img", "Write it again.")
            vector, fields["image"] = np.ravel(record.get("c", ())), Image(record["raw_img"], origin=where)
            if getattr(record.get("depth"), "ndim", 0) >= 2:
                fields["depth"] = Depth(record["depth"], origin=where)
        else:
            where, data = self._where("#-c", index), self._value("#-c", index)
            vector = np.frombuffer(data, "<f4", len(data) // 4)
            picture = functools.partial(self._value, "#-raw_img", index)
            fields["image"] = image = Image(picture, exif=False, origin=self._where("#-raw_img", index))
            if "#-depth" in self._index:
                fields["depth"] = Depth(
                    functools.partial(self._depth, index, image), origin=self._where("#-depth", index)
                )
        camera = camera_from_vector(vector)
        if camera is None:
            raise DataError(
                where, f"its {math.prod(vector.shape)} numbers are not a finite pose and K", "Write it again."
            )
        return View(fields, camera=camera)


LAYOUT = Layout("ln3diff", detect, open, sign="its records have raw_img", evidence=Evidence.DECLARED)
