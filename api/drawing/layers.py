"""Finds what can be drawn among a sample's arrays, by their names and shapes, and turns it into RGB."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from viewgrain.core import channels
from viewgrain.core.arrays import Array, is_float, is_real
from viewgrain.core.fields.raster import shows_one_frame
from viewgrain.core.following import LEAST_MAP_SIDE
from viewgrain.core.names import Role, role, words
from viewgrain.transforms.values import normalize, to_levels

_STATISTICS = "[0,1]", "[-1,1]", "imagenet", "clip"
_COLOUR_WORDS = frozenset(("color", "colors", "colour", "colours", "rgb"))
_LOOKED_AT, _MOST_SCATTERED_SIDE = 4096, 96


class Layer(NamedTuple):
    """One key's frames, which are its views, crops or times."""

    role: Role | None
    """DEPTH, MASK, FLOW or LATENT, or None for colour."""
    frames: Array
    """(N, H, W, C), with any type for colour, and a label for each pixel of a mask."""


def layers(sample: Mapping[str, Any]) -> dict[str, Layer]:
    """Returns the layers among the arrays at the top level of `sample`, pictures first.

    The largest array that is named as a picture sets the canvas. Others must fit it, since a table of 24 objects in 24
    frames has the shape of a picture too.
    """
    arrays = {str(k): v for k, v in sample.items() if isinstance(v, np.ndarray) and v.ndim > 1 and is_real(v.dtype)}
    named = {name: frames for name, array in arrays.items() if (frames := _picture(name, array)) is not None}
    canvas = max(named.values(), key=np.size, default=None)
    found = {name: Layer(None, f) for name, f in named.items() if f.dtype == np.uint8 or _fits(f, canvas)}
    for name, array in arrays.items():
        if name not in named and (layer := next(_readings(name, array, canvas), None)):
            found[name] = layer
    return dict(sorted(found.items() or _scattered(arrays), key=lambda each: each[1].role is not None))


def _frames(array: Array, counts: tuple[int, ...], may_lack_channels: bool = True) -> Iterator[Array]:
    """Yields each way to read an array as (N, H, W, C), with one of these `counts` of channels."""
    ways = [array, np.moveaxis(array, -3, -1)] if array.ndim > 2 else []
    for way in [*ways, *[array[..., None]] * may_lack_channels]:
        if way.size and way.shape[-1] in counts and min(way.shape[-3:-1]) >= LEAST_MAP_SIDE:
            yield way.reshape(-1, *way.shape[-3:])


def _picture(name: str, array: Array) -> Array | None:
    is_uint8 = array.dtype == np.uint8
    if channels.content_of(name, is_uint8) != "picture":
        return None
    return next(_frames(array, (1, 3, 4), may_lack_channels=is_uint8 or name == "image"), None)


def _fits(frames: Array, canvas: Array | None, may_be_a_stack: bool = False) -> bool:
    if canvas is None:
        return True
    has_its_length = len(frames) % len(canvas) == 0 if may_be_a_stack else len(frames) == len(canvas)
    return has_its_length and shows_one_frame(frames.shape[1:3], canvas.shape[1:3])


def _readings(name: str, array: Array, canvas: Array | None) -> Iterator[Layer]:
    said = role(name)
    if channels.content_of(name) == "latent":
        for order in channels.orders("latent", array.shape)[-1:]:
            last = channels.moved(array) if order == "first" else array
            yield Layer(Role.LATENT, last.reshape(-1, *last.shape[-3:])[..., :3])
    elif said in (Role.DEPTH, Role.FLOW):
        yield from (Layer(said, f) for f in _frames(array, (1 if said is Role.DEPTH else 2,)) if _fits(f, canvas))
    elif said in (Role.MASK, Role.LABELS):
        # Channels of a mask are read as a stack of masks.
        for frames in (*_frames(array, (1,)), *(_frames(np.moveaxis(array, -1, -3), (1,)) if array.ndim > 2 else ())):
            if _fits(frames, canvas, may_be_a_stack=True):
                yield Layer(Role.MASK, frames if canvas is None else _label_maps(frames, len(canvas)))
    if said in (None, Role.FLOW) and (array.dtype == np.uint8 or is_float(array.dtype)):
        yield from (Layer(None, frames) for frames in _frames(array, (3,)) if _fits(frames, canvas))
    if said is None and canvas is not None and array.dtype.kind in "biu":
        yield from (Layer(Role.MASK, frames) for frames in _frames(array, (1,)) if _fits(frames, canvas))


def _label_maps(masks: Array, count: int) -> Array:
    """Merges a mask for each object into one map for each of `count` frames. 0 is the background."""
    if len(masks) == count:
        return masks
    stacks = masks.reshape(count, -1, *masks.shape[1:])
    covered = (stacks > 0).any(axis=1)
    return np.asarray(stacks.argmax(axis=1) if covered.all() else (stacks.argmax(axis=1) + 1) * covered)


def _scattered(arrays: Mapping[str, Array]) -> Iterator[tuple[str, Layer]]:
    """Puts a list of colours, as of rays, at the whole-number positions beside it."""
    for name, colours in arrays.items():
        beside = (xy for xy in arrays.values() if xy.dtype.kind in "iu" and xy.shape == (len(colours), 2))
        if colours.shape[1:] == (3,) and words(name) & _COLOUR_WORDS and (xy := next(beside, None)) is not None:
            side = min(_MOST_SCATTERED_SIDE, 2 * math.isqrt(len(xy)) + 1)
            x, y = (xy.clip(0).astype(int) // math.ceil((xy.max(initial=0) + 1) / side)).T
            picture = np.full((y.max(initial=0) + 1, x.max(initial=0) + 1, 3), 128, np.uint8)
            picture[y, x] = as_rgb(colours)
            yield name, Layer(None, picture[None])


def as_rgb(values: Array, may_be_normalised: bool = True) -> Array:
    """Returns (..., C) as uint8 RGB. Floats go back through the usual statistics that gave them, or are stretched."""
    values = values[..., :3] if values.shape[-1] > 2 else values[..., :1]
    if values.dtype != np.uint8:
        floats = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
        statistics = _statistics(floats, values.dtype) if may_be_normalised else None
        low, high = np.percentile(floats, (0.5, 99.5))
        values = to_levels(floats, statistics or (-low / (high - low + 1e-12), 1 / (high - low + 1e-12)))
    return np.ascontiguousarray(np.broadcast_to(values, (*values.shape[:-1], 3)))


def _statistics(floats: Array, dtype: Any) -> Any:
    """Returns the preset under which most values are whole levels, or failing that, a usual range that holds them."""
    pixels = floats.reshape(-1, floats.shape[-1])
    pixels = np.unique(pixels[:: 1 + len(pixels) // _LOOKED_AT], axis=0)  # A plain background fits many.

    def share(name: str) -> float:
        if name not in _STATISTICS[:2] and pixels.shape[-1] != 3:
            return 0
        again = normalize(to_levels(pixels, name), name, dtype=dtype if dtype.itemsize < 4 else "float32")
        return float(np.mean(abs(again.astype(np.float32) - pixels) < 1e-5))

    if is_float(dtype) and share(best := max(_STATISTICS, key=share)) > 0.6:
        return best
    low, high = floats.min().round(2), floats.max().round(2)
    return "[0,1]" if 0 <= low <= high <= 1 else "[-1,1]" if -1 <= low <= high <= 1 else None
