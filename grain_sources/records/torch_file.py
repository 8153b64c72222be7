"""Reads `torch.save` files in place, without torch. Each is a ZIP with one pickle and a member per storage."""

from __future__ import annotations

import functools
import math
import zipfile
from dataclasses import dataclass
from typing import Any, NamedTuple

import imagecodecs
import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError, Undecodable
from viewgrain.core.limits import MAX_MEMBER_BYTES
from viewgrain.grain_sources.files.file import streamed, too_large, truncated
from viewgrain.grain_sources.files.window import Window
from viewgrain.grain_sources.records import other_formats, pickles
from viewgrain.grain_sources.stores.zip import LISTING_ERRORS, USUAL_HEADER_BYTES, data_start

_INTEGERS = {"Byte": "u1", "Char": "i1", "Short": "i2", "Int": "i4", "Long": "i8"}
_DTYPES = _INTEGERS | {"Bool": "b1", "Float": "f4", "Double": "f8"}
_UNCHECKED = 0
_SAVE_AGAIN = "Save it again with torch.save, from plain values and tensors of integers, float32 or float64."


class Extent(NamedTuple):
    """A byte range of one ZIP member."""

    header: int
    """The offset of the member's local header in the file."""
    skip: int
    size: int
    crc: int
    """0 means unchecked: the range is only part of a member, or torch was told to write no CRC."""

    def read(self, file: Window) -> bytes:
        read = file.around(self.header, USUAL_HEADER_BYTES + (0 if self.skip else self.size))
        if (start := data_start(read, self.header)) is None:
            raise truncated(file.where)
        data = read(start + self.skip, self.size)
        if self.crc != _UNCHECKED and imagecodecs.deflate_crc32(data) != self.crc:
            raise truncated(file.where, "a tensor fails its checksum")
        return data


@dataclass(frozen=True)
class Tensor:
    """A tensor whose values stay in the file until `read`. Strides count elements."""

    extent: Extent
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def read(self, file: Window) -> Array:
        size = np.dtype(self.dtype).itemsize
        return np.ndarray(self.shape, self.dtype, self.extent.read(file), 0, [size * each for each in self.strides])

    def __setstate__(self, state: Any) -> None:
        raise ValueError("it changes a tensor that is already built")


def load(file: Window) -> Any:
    """Returns the saved value, with a `Tensor` in place of each tensor."""
    members = _members(file)
    top = next((name.removesuffix("data.pkl") for name in members if name.partition("/")[2] == "data.pkl"), None)
    if top is None:
        raise DataError(file.where, "it is a ZIP, but has no data.pkl", _SAVE_AGAIN)
    order = ">" if f"{top}byteorder" in members and members[f"{top}byteorder"].read(file) == b"big" else "<"

    def storage(identity: Any) -> tuple[Extent, str]:
        _, dtype, key, *_ = identity
        return members[f"{top}data/{key}"], order + dtype()

    names: dict[str, Any] = {f"torch.{name}Storage": functools.partial(str, code) for name, code in _DTYPES.items()}
    names |= {"torch._utils._rebuild_tensor_v2": _tensor, "torch.Size": tuple, "pickle.persistent_id": storage}
    try:
        return pickles.load(members[f"{top}data.pkl"].read(file), names)
    except Undecodable as error:
        raise DataError(file.where, str(error), _SAVE_AGAIN) from None


def _members(file: Window) -> dict[str, Extent]:
    head = file.read(0, min(file.size, 512))
    if head.startswith(b"\x80"):
        raise DataError(file.where, "it is in the format of torch before 1.6", "Load it and save it again.")
    if not head.startswith(b"PK") and (other := other_formats.recognised("", head)):
        raise DataError(file.where, f"it is {other[0]}", other[1])
    try:
        with streamed(file) as stream, zipfile.ZipFile(stream) as archive:
            listed = archive.infolist()
    except LISTING_ERRORS as error:
        raise truncated(file.where, str(error)) from None
    if any(info.compress_type != zipfile.ZIP_STORED for info in listed):
        raise DataError(file.where, "its members are compressed, as torch's never are", _SAVE_AGAIN)
    if (largest := max((info.file_size for info in listed), default=0)) > MAX_MEMBER_BYTES:
        raise too_large(file.where, largest)
    if not all(0 <= info.header_offset <= file.size - info.file_size for info in listed):
        raise truncated(file.where, "a member lies outside it")
    return {info.filename: Extent(info.header_offset, 0, info.file_size, info.CRC) for info in listed}


def _tensor(storage: tuple[Extent, str], offset: int, shape: Any, strides: Any, *_: Any) -> Tensor:
    whole, dtype = storage
    if type(whole) is not Extent or any(type(number) is not int or number < 0 for number in (offset, *shape, *strides)):
        raise ValueError("a tensor has no storage, or no whole numbers for its shape")
    width = int(dtype[2:])
    reach = 1 + sum((side - 1) * stride for side, stride in zip(shape, strides, strict=True)) if all(shape) else 0
    if (offset + reach) * width > whole.size:
        raise ValueError("a tensor reaches beyond its storage")
    if math.prod(shape) * width > MAX_MEMBER_BYTES:
        raise Undecodable(f"a tensor holds over {MAX_MEMBER_BYTES:,} bytes, which is the limit")
    is_whole = reach * width == whole.size
    extent = whole if is_whole else Extent(whole.header, offset * width, reach * width, _UNCHECKED)
    return Tensor(extent, dtype, tuple(shape), tuple(strides))
