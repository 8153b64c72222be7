"""Steps on rendered arrays: normalisation, one-hot labels and the channel order."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np
from grain.transforms import Map

from viewgrain.core import memory
from viewgrain.core.arrays import Array
from viewgrain.core.columns import Rows
from viewgrain.core.drawing import Undrawn, drawn
from viewgrain.core.errors import DataError
from viewgrain.transforms.arguments import array_field, as_names, integers, settle, updated
from viewgrain.transforms.steps import rows_are_undrawn, rows_have_axes

Statistics: TypeAlias = str | tuple[float | Sequence[float], float | Sequence[float]]
_Moments: TypeAlias = tuple[tuple[float, ...], tuple[float, ...]]
_Images = TypeVar("_Images")

_PRESETS: dict[str, _Moments] = {
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "[-1,1]": ((0.5,), (0.5,)),
    "[0,1]": ((0.0,), (1.0,)),
}


def _mean_and_std(statistics: Statistics) -> _Moments:
    try:
        if isinstance(statistics, str):
            return _PRESETS[statistics.replace(" ", "").lower()]
        mean, std = (tuple(float(x) for x in np.atleast_1d(part)) for part in statistics)
    except (KeyError, TypeError, ValueError):
        raise ValueError(f"Normalise by one of {list(_PRESETS)} or (mean, std); got {statistics!r}.") from None
    if not all(x > 0 for x in std) or len({len(mean), len(std)} - {1}) > 1:
        raise ValueError(f"mean and std need one value or one a channel, and std above 0; got {statistics!r}.")
    return mean, std


def normalize(images: _Images, statistics: Statistics = "imagenet", *, channel_axis: int = -1) -> _Images:
    """Maps pixels from 0 to 255 to float32 `(x / 255 - mean) / std`, on the host or inside `jax.jit`.

    Inside the training step this is nearly free, and the batch crosses to the device as uint8.

    Args:
        images: A NumPy or JAX array with any leading axes.
        statistics: "imagenet", "[-1,1]", "[0,1]", or (mean, std) on the scale of 0 to 1.
        channel_axis: Where the channels are: -3 for channels first.
    """
    pixels: Any = images
    mean, std = np.broadcast_arrays(*_mean_and_std(statistics))
    if len(mean) not in (1, pixels.shape[channel_axis]):
        raise ValueError(
            f"The statistics have {len(mean)} channels, but axis {channel_axis} of {pixels.shape} does not."
        )
    shape = (-1,) + (1,) * (pixels.ndim - 1 - channel_axis % pixels.ndim)
    # In this form "[-1,1]" is x / 127.5 - 1 to the last bit, as diffusion models expect.
    divisor, offset = (x.astype(np.float32).reshape(shape) for x in (255 * std, mean / std))
    result: _Images = pixels.astype(np.float32) / divisor - offset
    return result


@functools.lru_cache
def _levels(statistics: Statistics) -> Array | None:
    """What `normalize` makes of each level of red, green and blue. None if the statistics are for other channels."""
    if not set(map(len, statistics)) <= {1, 3}:  # type: ignore[arg-type]
        return None
    return np.ascontiguousarray(normalize(np.tile(np.arange(256)[:, None], 3), statistics).T)


class _OnPictures(Map):
    """A step on each of `fields`. An RGB picture stays or becomes `Undrawn`, to be written straight into a batch."""

    fields: str | Sequence[str]

    def _apply(self, name: str, value: Array | Undrawn) -> Array | Undrawn:
        raise NotImplementedError

    def map(self, sample: Mapping[str, Any]) -> Mapping[str, Any]:
        result: Mapping[str, Any] = drawn(self.deferred(sample))
        return result

    def deferred(self, sample: Mapping[str, Any]) -> Mapping[str, Any]:
        return updated(sample, {name: self._field(sample, name) for name in self.fields})

    def _field(self, sample: Mapping[str, Any], name: str) -> Any:
        value = sample.get(name) if type(sample) is dict else None
        if type(value) is Rows:
            return Rows(self._field({name: row}, name) for row in value)
        if (
            type(value) is np.ndarray
            and (value.dtype, value.shape[2:]) == (np.uint8, (3,))
            and value.size >= memory.SMALL
        ):
            value = Undrawn.of(value)
        return self._apply(name, value if type(value) is Undrawn else array_field(sample, name, self))


@dataclass(frozen=True)
class Normalize(_OnPictures):
    """`normalize` on each of `fields`. After `ChannelsFirst`, pass `channel_axis=-3`."""

    statistics: Statistics = "imagenet"
    _: KW_ONLY
    fields: str | Sequence[str] = ("image",)
    channel_axis: Literal[-1, -3] = -1

    def __post_init__(self) -> None:
        if self.channel_axis not in (-1, -3):
            raise ValueError(f"channel_axis must be -1 or -3; got {self.channel_axis!r}.")
        settle(self, statistics=_mean_and_std(self.statistics), fields=as_names(self.fields))

    def _apply(self, name: str, value: Array | Undrawn) -> Array | Undrawn:
        levels = _levels(self.statistics)
        is_first = self.channel_axis == -3
        if (
            isinstance(value, Undrawn)
            and value.levels is None
            and value.channels_first == is_first
            and levels is not None
        ):
            return value.with_levels(levels)
        return normalize(np.asarray(value), self.statistics, channel_axis=self.channel_axis)

    deferred = _OnPictures.deferred

    def takes_columns(self, columns: Mapping[str, Any]) -> bool:
        return rows_are_undrawn(columns, self.fields) or rows_have_axes(columns, self.fields, -self.channel_axis)


@dataclass(frozen=True)
class Apply(Map):
    """Stores `function(sample[field])` under `to`, by default in the field's place."""

    function: Callable[[Any], Any]
    field: str
    _: KW_ONLY
    to: str | None = None

    def map(self, sample: Mapping[str, Any]) -> Mapping[str, Any]:
        return updated(sample, {self.to or self.field: self.function(array_field(sample, self.field, self))})


@dataclass(frozen=True)
class OneHot(Map):
    """Replaces the integer `field` with a float32 one-hot vector of length `classes`."""

    classes: int
    _: KW_ONLY
    field: str = "label"

    def __post_init__(self) -> None:
        settle(self, classes=integers(self.classes, 1, 1, "a positive number of classes")[0])

    def map(self, sample: Mapping[str, Any]) -> Mapping[str, Any]:
        label = array_field(sample, self.field, self)
        if label.dtype.kind not in "iu" or ((label < 0) | (label >= self.classes)).any():
            record = f"record {sample['index']}" if "index" in sample else "a sample"
            raise DataError(
                f"{record} ({self.field})",
                f"{label} is not an integer from 0 to {self.classes - 1}",
                "Give OneHot the dataset's number of classes.",
            )
        vectors = memory.empty((*label.shape, self.classes), np.float32)
        vectors.fill(0)
        vectors.reshape(-1, self.classes)[np.arange(label.size), label.ravel()] = 1
        return updated(sample, {self.field: vectors})

    deferred = map

    def takes_columns(self, columns: Mapping[str, Any]) -> bool:
        return rows_have_axes(columns, [self.field], 0)


@dataclass(frozen=True)
class ChannelsFirst(_OnPictures):
    """Turns each of `fields` from (..., H, W, C) to a contiguous (..., C, H, W)."""

    fields: str | Sequence[str] = ("image",)

    def __post_init__(self) -> None:
        settle(self, fields=as_names(self.fields))

    def _apply(self, name: str, value: Array | Undrawn) -> Array | Undrawn:
        if isinstance(value, Undrawn) and not value.channels_first:
            return value.with_channels_first()
        array = np.asarray(value)
        if array.ndim < 3:
            raise ValueError(f"ChannelsFirst needs (..., H, W, C), but {name!r} has shape {array.shape}.")
        return memory.contiguous(array.swapaxes(-1, -2).swapaxes(-2, -3))

    deferred = _OnPictures.deferred

    def takes_columns(self, columns: Mapping[str, Any]) -> bool:
        return rows_are_undrawn(columns, self.fields) or rows_have_axes(columns, self.fields, 3)
