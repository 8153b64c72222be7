"""Turns stored values into fields, where only their names and contents tell their types."""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from viewgrain.core import codecs
from viewgrain.core.arrays import Array
from viewgrain.core.channels import Channels, channels_last
from viewgrain.core.codecs import is_encoded_picture
from viewgrain.core.errors import DataError, Undecodable, warn
from viewgrain.core.fields.camera import NORMALISED, Camera
from viewgrain.core.fields.clip import first_of
from viewgrain.core.fields.image import Image
from viewgrain.core.fields.raster import Raster, RasterData
from viewgrain.core.inference import raster_type as raster_type
from viewgrain.core.names import IMAGE_WORDS as IMAGE_WORDS
from viewgrain.core.names import words as words
from viewgrain.grain_sources.catalog import NAMES, Catalog
from viewgrain.grain_sources.files.index_cache import Index
from viewgrain.grain_sources.files.session import current_session
from viewgrain.grain_sources.records import message_pack, pickles
from viewgrain.grain_sources.records.npy_rows import npy as npy
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.stores import hashes
from viewgrain.grain_sources.stores.store import Store

LABEL_WORDS = frozenset(("label", "labels", "y", "cls", "class", "classes", "target", "targets", "category"))
_LATENT_CHANNELS = 8
_LOADERS = {"pickle": pickles.load, "msgpack": message_pack.load}


class Typing(Source):
    """A source that types its records' arrays with `typed_view`, but not those that `only` has ruled out."""

    wanted: frozenset[str] | None = None

    def only(self, fields: Collection[str]) -> Source:
        narrow = copy.copy(self)
        narrow.wanted = frozenset(fields)
        return narrow


class GroupedFiles(Typing):
    """Records of one or more files each. The index has their positions as `members`, which `starts` divides."""

    def __init__(self, store: Store, index: Index) -> None:
        self._store, self._index = store, index

    def __len__(self) -> int:
        return len(self._index["starts"]) - 1

    def _members(self, index: int) -> list[int]:
        start, stop = self._index["starts"][index : index + 2]
        return list(self._index["members"][start:stop].tolist())

    def name(self, index: int) -> str:
        return self._store.names[self._members(range(len(self))[index])[0]]

    def describe(self) -> Catalog:
        store, index, members, starts = self._store, self._index, self._index["members"], self._index["starts"]
        names = hashes.column(store, index, NAMES, len(self), lambda r: hashes.of_names(store, members[starts[r]]))
        return Catalog(len(self), columns={NAMES: names}, files=lambda: {"": store.in_top(members)})


def closest(candidates: Sequence[str], usual: frozenset[str]) -> list[str]:
    """Returns the candidates that have a `usual` word and the fewest other words, so `labels` beats `fine_labels`."""
    extra = {name: len(words(name.rpartition("/")[2]) - usual) for name in candidates if words(name) & usual}
    return [name for name, count in extra.items() if count == min(extra.values())]


def sole(field: str, candidates: Sequence[str], where: str) -> str | None:
    """Returns the column that becomes `field`, if there is only one candidate. It warns if there are several."""
    if len(candidates) > 1:
        warn_once(where, f"any of {', '.join(candidates)} could be the {field}, so none is. Choose with columns=.")
    return candidates[0] if len(candidates) == 1 else None


def warn_once(where: str, warning: str) -> None:
    """Warns, unless this call of `vg.open` has said the same of another shard."""
    if not (session := current_session()) or session.found.setdefault(warning, where) is where:
        warn(where, warning)


def raster(name: str, data: RasterData, where: str) -> Raster:
    return raster_type(name)(data, origin=where)


def with_main_image(fields: dict[str, Any]) -> dict[str, Any]:
    """Renames a record's only picture to `image`, as the recipes expect."""
    pictures = [name for name, value in fields.items() if isinstance(first_of(value), Image)]
    if "image" in fields or len(pictures) != 1:
        return fields
    return {"image" if name == pictures[0] else name: value for name, value in fields.items()}


def is_pixels(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.shape[2:] in ((1,), (3,), (4,))


def integer(data: bytes, where: str) -> np.int32:
    try:
        return np.int32(int(data))
    except (ValueError, OverflowError):
        raise DataError(where, f"{data[:20]!r} is not a whole number", "Correct the label.") from None


def narrowed(name: str, value: Any) -> Any:
    """Casts an integer `label` to int32, as in every other layout, and returns other values unchanged."""
    is_label = name == "label" and isinstance(value, int | np.integer) and abs(int(value)) < 2**31
    return np.int32(value) if is_label else value


def unpickled(data: bytes, where: str) -> Any:
    return unpacked(data, "pickle", where)


def unpacked(data: bytes, packing: str, where: str, remedy: str = "") -> Any:
    """Returns the value in a "pickle" or in "msgpack"."""
    try:
        return _LOADERS[packing](data)
    except Undecodable as error:
        raise DataError(where, str(error), f"Write the record again from arrays and plain values{remedy}.") from None


def packing_of(records: Sequence[bytes]) -> str | None:
    """Returns "pickle" or "msgpack", if at least half of these hold a dict of named fields or a (picture, label) pair.

    MessagePack has no signature, and short runs of other bytes often parse as some value. So no other value counts.
    """

    def fits(data: bytes, packing: str) -> bool:
        with contextlib.suppress(Undecodable):
            if isinstance(value := _LOADERS[packing](data), dict):
                return any(isinstance(key, str | bytes) and _is_word(_name(key)) for key in value)
            if isinstance(value, list | tuple) and len(value) == 2:
                return isinstance(first := value[0], np.ndarray) or (type(first) is bytes and is_encoded_picture(first))
        return False

    return next((p for p in _LOADERS if 2 * sum(fits(data, p) for data in records) >= len(records) > 0), None)


def refuse_beside_decode(channels: Channels) -> None:
    if channels is not None:
        raise ValueError("channels= does not apply to what decode= returns. Put the channels last there.")


def as_fields(value: Any) -> dict[str, Any]:
    """Names the parts of a stored dict, (picture, label) pair or single value."""
    if isinstance(value, list | tuple) and len(value) == 2:
        return {"data": value[0], "label": value[1]}
    return {_name(key): item for key, item in value.items()} if isinstance(value, dict) else {"data": value}


def _name(key: Any) -> str:
    return key.decode(errors="replace") if isinstance(key, bytes) else str(key)


def _is_word(name: str) -> bool:
    return name.isprintable() and "\ufffd" not in name and bool(name)


def packed_fields(data: bytes, packing: str, where: str, channels: Channels) -> dict[str, Any]:
    """Returns the fields of a record that is a "pickle" or "msgpack", in whatever container."""
    fields = as_fields(unpacked(data, packing, where, ", or read it with decode="))
    for name, item in fields.items():
        fields[name] = channels_last("" if name == "data" else name, item, where, channels)
    if "label" in fields and isinstance(pixels := fields.get("data"), np.ndarray) and pixels.dtype == np.uint8:
        if pixels.ndim == 1 and is_encoded_picture(pixels.tobytes()):
            fields["data"] = pixels.tobytes()
        elif pixels.ndim == 2:
            fields["data"] = pixels[..., None]
    for name, item in fields.items():
        header = _header(item) if isinstance(item, bytes) else None
        if header or is_pixels(item) or (isinstance(item, bytes) and "label" in fields and name == "data"):
            fields[name] = raster(name, item, where)
            fields[name].stored.parsed = header  # Parsing it again would cost more than unpickling.
        elif name == "label" and isinstance(item, int | np.integer):
            fields[name] = integer(str(int(item)).encode(), where)
    return with_main_image(fields)


def _header(data: bytes) -> codecs.Picture | None:
    try:
        return codecs.parse(data)
    except Undecodable:
        return None


def file_or_array(store: Store, member: int) -> bytes | Array:
    """Returns the data for a raster: the bytes of a picture file, or the array in a `.npy` file."""
    data = store.read_at(member)
    return npy(data, store.where(store.names[member])) if data.startswith(b"\x93NUMPY") else data


def latent_shape(size: int, shape: Sequence[int] | None, where: str) -> tuple[int, ...]:
    """Returns the (channels, height, width) of float32 moments that take `size` bytes."""
    side = math.isqrt(size // (4 * _LATENT_CHANNELS))
    shape = tuple(shape or (_LATENT_CHANNELS, side, side))
    if len(shape) != 3 or 4 * math.prod(shape) != size or not size:
        raise DataError(where, f"{size:,} bytes are not float32 moments of shape {shape}", "Pass shape=(C, H, W).")
    return shape


def camera_from_vector(vector: Array) -> Camera | None:
    """Parses EG3D's and LN3Diff's 25 numbers, a 4x4 pose and a normalised 3x3 K. Returns None for any others."""
    if vector.shape != (25,) or not np.isfinite(vector).all():
        return None
    pose, K = vector[:16].reshape(4, 4), vector[16:].reshape(3, 3)
    is_camera = abs(pose[3] - (0, 0, 0, 1)).max() < 1e-4 and abs(K[2] - (0, 0, 1)).max() < 1e-4 and K[0, 0] * K[1, 1]
    return Camera(K, pose, NORMALISED) if is_camera else None
