"""Steps on rendered arrays: normalisation, grey, one-hot labels and the channel order."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, TypeAlias, TypeVar

import cv2
import numpy as np
import numpy.typing as npt
import PIL.Image

from viewgrain.core import memory
from viewgrain.core.arrays import Array, is_float
from viewgrain.core.batch import Batch
from viewgrain.core.errors import DataError
from viewgrain.core.fields.field import Field
from viewgrain.core.undrawn import Computed, Irregular, Levelled, Planar, Undrawn, colour_axis, derived, drawn
from viewgrain.transforms.arguments import array_field, as_integer, as_names, batch_field, settle, updated
from viewgrain.transforms.steps import BatchMap, owned

Statistics: TypeAlias = str | tuple[float | Sequence[float], float | Sequence[float]]
_MeanAndStd: TypeAlias = tuple[tuple[float, ...], tuple[float, ...]]
_Images = TypeVar("_Images")

_PRESETS: dict[str, _MeanAndStd] = {
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "clip": ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)),
    "[-1,1]": ((0.5,), (0.5,)),
    "[0,1]": ((0.0,), (1.0,)),
}


def mean_and_std(statistics: Statistics) -> _MeanAndStd:
    try:
        if isinstance(statistics, str):
            return _PRESETS[statistics.replace(" ", "").lower()]
        mean, std = (tuple(float(x) for x in np.atleast_1d(part)) for part in statistics)
    except (KeyError, TypeError, ValueError):
        raise ValueError(f"Normalise by one of {list(_PRESETS)} or (mean, std); got {statistics!r}.") from None
    if not all(x > 0 for x in std) or len({len(mean), len(std)} - {1}) > 1:
        raise ValueError(f"mean and std need one value or one per channel, and std above 0; got {statistics!r}.")
    return mean, std


def _float_name(dtype: npt.DTypeLike) -> str:
    with contextlib.suppress(TypeError):
        if is_float(np.dtype(dtype)) and np.dtype(dtype).itemsize <= 4:
            return str(np.dtype(dtype).name)
    raise ValueError(f"dtype must be 'float32', 'bfloat16' or 'float16'; got {dtype!r}.")


def normalize(
    images: _Images, statistics: Statistics = "imagenet", *, channel_axis: int = -1, dtype: npt.DTypeLike = "float32"
) -> _Images:
    """Maps pixel values x from 0..255 to `(x / 255 - mean) / std`, in NumPy or inside `jax.jit`.

    Inside the training step this is nearly free, and the batch is copied to the device as uint8.

    Args:
        images: A NumPy or JAX array (..., H, W, C).
        statistics: "imagenet", "clip", "[-1,1]", "[0,1]", or (mean, std) on the scale of 0 to 1. Each of the two is
            one number, or one per channel.
        channel_axis: The axis of the channels: -3 for channels first.
        dtype: "float32", "bfloat16" or "float16". The result is computed in float32, and then rounded to this.

    >>> import numpy as np
    >>> images = np.array([[[0, 0, 0], [255, 255, 255]]], np.uint8)
    >>> vg.transforms.normalize(images, "[-1,1]").tolist()
    [[[-1.0, -1.0, -1.0], [1.0, 1.0, 1.0]]]
    """
    pixels: Any = images
    mean, std = np.broadcast_arrays(*mean_and_std(statistics))
    if len(mean) not in (1, pixels.shape[channel_axis]):
        raise ValueError(
            f"The statistics have {len(mean)} channels, but axis {channel_axis} of {pixels.shape} does not."
        )
    shape = (-1,) + (1,) * (pixels.ndim - 1 - channel_axis % pixels.ndim)
    # In this form "[-1,1]" is x / 127.5 - 1 to the last bit, as diffusion models expect.
    divisor, offset = (x.astype(np.float32).reshape(shape) for x in (255 * std, mean / std))
    result: _Images = (pixels.astype(np.float32) / divisor - offset).astype(_float_name(dtype), copy=False)
    return result


def to_levels(values: Array, statistics: Statistics) -> Array:
    """Inverts `normalize` on channels-last `values`, rounding and clipping to uint8."""
    mean, std = (np.array(each, np.float32) for each in mean_and_std(statistics))
    if values.shape[-1] == 1:
        mean, std = mean.mean(), std.mean()
    return np.asarray(np.rint(values * (255 * std) + 255 * mean).clip(0, 255), np.uint8)


@functools.lru_cache
def _kernel_table(statistics: Statistics) -> Array | None:
    """Returns `normalize` as a look-up table (3, 256), or None if the statistics do not fit three channels."""
    if not set(map(len, statistics)) <= {1, 3}:  # type: ignore[arg-type]
        return None
    return np.ascontiguousarray(normalize(np.tile(np.arange(256)[:, None], 3), statistics).T)


@functools.lru_cache
def _opencv_table(statistics: Statistics, dtype: str) -> Array:
    """Returns `normalize` as a table (1, 256, 3) for `cv2.LUT`, viewed as integers so that any float dtype works."""
    table = normalize(np.tile(np.arange(256)[:, None], (1, 1, 3)), statistics, dtype=dtype)
    return table.view(f"i{table.itemsize}")


def _look_up(table: Array, pixels: Array, target: Array) -> None:
    pixels, integers = pixels.reshape(-1, *pixels.shape[-2:]), target.view(table.dtype)
    if target.flags.c_contiguous:
        cv2.LUT(pixels, table, integers.reshape(pixels.shape))
    else:
        memory.copy(cv2.LUT(pixels, table).reshape(target.shape), integers)


@dataclass(frozen=True)
class Normalize(BatchMap):
    """Maps the rendered pixel values x of each of `fields` from 0..255 to `(x / 255 - mean) / std`.

    The function `normalize` does the same inside `jax.jit`, which lets the batch stay uint8 until it is on the device.

    Attributes:
        statistics: "imagenet", "clip", "[-1,1]", "[0,1]", or (mean, std) on the scale of 0 to 1. Each of the two is
            one number, or one per channel.
        fields: The name or names of the arrays to normalise, each (..., H, W, C).
        channel_axis: -1, or -3 after `ChannelsFirst`.
        dtype: "float32", "bfloat16" or "float16".

    >>> from viewgrain import transforms as T
    >>> ds = vg.stream(vg.open(vg.sample_data("photos")), [T.Resize(32), T.Render(), T.Normalize("[-1,1]")])
    >>> image = ds[0]["image"]
    >>> image.shape, image.dtype.name, bool(abs(image).max() <= 1)
    ((32, 32, 3), 'float32', True)
    """

    statistics: Statistics = "imagenet"
    _: KW_ONLY
    fields: str | Sequence[str] = ("image",)
    channel_axis: Literal[-1, -3] = -1
    dtype: npt.DTypeLike = "float32"

    def __post_init__(self) -> None:
        settle(
            self, statistics=mean_and_std(self.statistics), fields=as_names(self.fields), dtype=_float_name(self.dtype)
        )

    def map_batch(self, batch: Batch) -> Batch:
        return batch.replace({name: self._normalized(batch_field(batch, name, self)) for name in self.fields})

    def _normalized(self, value: Array | Undrawn) -> Array | Undrawn:
        levels = _kernel_table(self.statistics)
        if value.ndim <= -self.channel_axis:  # It has no such axis beside the rows, which this reports.
            normalize(np.asarray(value)[0, ...], self.statistics, channel_axis=self.channel_axis)
        if value.ndim > 3 and all(value.shape) and levels is not None and colour_axis(value) == self.channel_axis:
            if self.dtype == "float32":
                return Levelled(value, levels)
            if self.channel_axis == -1:  # A look-up is several times faster than the arithmetic.
                look_up = functools.partial(_look_up, _opencv_table(self.statistics, str(self.dtype)))
                return derived(value, value.ndim - 3, value.shape[-3:], self.dtype, look_up)
        return normalize(np.asarray(value), self.statistics, channel_axis=self.channel_axis, dtype=self.dtype)


@dataclass(frozen=True)
class Grayscale(BatchMap):
    """Converts each of `fields` from uint8 RGB (..., H, W, 3) to grey (..., H, W, 1), as Pillow's mode "L" does."""

    fields: str | Sequence[str] = ("image",)

    def __post_init__(self) -> None:
        settle(self, fields=as_names(self.fields))

    def map_batch(self, batch: Batch) -> Batch:
        return batch.replace(
            {name: self._grey(name, np.asarray(batch_field(batch, name, self))) for name in self.fields}
        )

    def _grey(self, name: str, pixels: Array) -> Array:
        if pixels.dtype != np.uint8 or pixels.ndim < 4 or pixels.shape[-1] != 3:
            found = f"{pixels.dtype} {pixels.shape[1:]}"
            raise TypeError(f"Grayscale needs {name!r} as uint8 (..., H, W, 3), not {found}.")
        picture = PIL.Image.fromarray(pixels.reshape(-1, *pixels.shape[-2:]))
        return np.array(picture.convert("L")).reshape(*pixels.shape[:-1], 1)


@dataclass(frozen=True)
class Apply(BatchMap):
    """Applies your own function to one field. A typed field, such as an `Image`, must be rendered first.

    Attributes:
        function: Takes the field's value and returns the new one. Numbers reach it as an array. Text, bytes, dicts
            and lists of those reach it as they are.
        field: The name of the field to read.
        to: The key to store the result under. By default the result replaces the field.
    """

    function: Callable[[Any], Any]
    field: str
    _: KW_ONLY
    to: str | None = None

    def map_batch(self, batch: Batch) -> Batch:
        return batch.each(self._applied)

    def _applied(self, sample: Mapping[str, Any]) -> Mapping[str, Any]:
        (value,) = drawn([sample.get(self.field)])
        if self.field not in sample or isinstance(value, Field) or not _is_opaque(value):
            value = array_field({self.field: value} if self.field in sample else sample, self.field, self)
        kept = {self.field: value} if isinstance(sample[self.field], Undrawn) else {}
        return updated(sample, kept | {self.to or self.field: owned(self.function(value))})


def _is_opaque(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_is_opaque, value))
    return value is None or isinstance(value, str | bytes | Mapping)


@dataclass(frozen=True)
class OneHot(BatchMap):
    """Replaces the integer `field` with float32 one-hot vectors (..., classes). A label out of range is an error."""

    classes: int
    _: KW_ONLY
    field: str = "label"

    def __post_init__(self) -> None:
        settle(self, classes=as_integer(self.classes, 1, "a positive number of classes"))

    def map_batch(self, batch: Batch) -> Batch:
        labels = np.asarray(batch_field(batch, self.field, self))
        if labels.dtype.kind not in "iu" or ((labels < 0) | (labels >= self.classes)).any():
            if batch.rows > 1:
                raise Irregular(f"Some sample's {self.field!r} is no class.")
            record = f"record {batch['index'][0]}" if "index" in batch else "a sample"
            raise DataError(
                f"{record} ({self.field})",
                f"{labels[0]} is not an integer from 0 to {self.classes - 1}",
                "Give OneHot the dataset's number of classes.",
            )
        vectors = Computed((*labels.shape, self.classes), np.float32, _one_hot, labels, any_strides=False)
        return batch.replace({self.field: vectors})


def _one_hot(labels: Array, vectors: Array) -> None:
    vectors.fill(0)
    vectors.reshape(labels.size, vectors.shape[-1])[np.arange(labels.size), labels.ravel()] = 1


@dataclass(frozen=True)
class ChannelsFirst(BatchMap):
    """Transposes rendered arrays from (..., H, W, C) to a contiguous (..., C, H, W).

    Attributes:
        fields: The name or names of the arrays to transpose.
        optional: More names, which are transposed if the sample has them and they have at least three axes.
    """

    fields: str | Sequence[str] = ("image",)
    _: KW_ONLY
    optional: str | Sequence[str] = ()

    def __post_init__(self) -> None:
        settle(self, fields=as_names(self.fields), optional=as_names(self.optional))

    def map_batch(self, batch: Batch) -> Batch:
        columns = {name: batch_field(batch, name, self) for name in self.fields}
        for name, column in columns.items():
            if column.ndim < 4:
                raise ValueError(f"ChannelsFirst needs (..., H, W, C), but {name!r} has shape {column.shape[1:]}.")
        for name in self.optional:
            if name in batch and getattr(column := batch.held(name), "ndim", 0) > 3:
                columns[name] = column
        return batch.replace({name: Planar(column) for name, column in columns.items()})
