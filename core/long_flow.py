"""Flow where the frame that it ends in is left out: chained to a later frame, or blanked."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.fields.clip import Clip
from viewgrain.core.fields.flow import Flow
from viewgrain.core.fields.mask import Mask
from viewgrain.core.names import words
from viewgrain.core.view import View

_BACKWARD = frozenset(("backward", "backwards", "back", "bwd", "bw", "previous", "prev", "past"))
# A point is hidden if the opposite flow misses its start by more than this many pixels, and this share of its motion.
_MOST_MISS, _MOST_SHARE = 0.5, 0.1


def direction(name: str) -> int:
    """Returns -1 if the name of a flow says that it points to the previous frame, and otherwise 1."""
    return -1 if words(name) & _BACKWARD else 1


def chained(flow: Clip, sign: int, opposite: Clip | None, times: Sequence[int], step: int) -> Clip:
    """Returns the flow from each of `times` to the frame `sign * step` later.

    Each pixel is followed through the frames between. One that leaves the picture or the video, or that the `opposite`
    flow shows to be hidden, keeps its last speed.
    """
    frames = [flow[time] for time in times]
    ahead = functools.partial(_vectors, flow)
    behind = None if opposite is None else functools.partial(_vectors, opposite)
    paths = ([t for t in range(time, time + sign * step, sign) if 0 <= t < len(flow)] for time in times)
    sums = (functools.partial(_followed, ahead, behind, path, step) for path in paths)
    return Clip([f.holding(each, f.pending) for f, each in zip(frames, sums, strict=True)], Flow, origin=flow.origin)


def blanked(view: View, name: str) -> View:
    """Returns the view with zeros for the flow `name`, and its mask `<name>_valid` false everywhere."""
    size, origin = view.size, view.fields[name].origin
    flow = Flow(functools.partial(np.zeros, (*size, 2), np.float32), origin=origin)
    valid = Mask(functools.partial(np.zeros, size, bool), origin=origin)
    return view.amended(**{name: flow.unpacked().replace(is_blank=True), f"{name}_valid": valid.unpacked()})


def _vectors(clip: Clip, time: int) -> Array:
    vectors: Array = clip[time].samples()
    return vectors


def _followed(
    ahead: Callable[[int], Array], behind: Callable[[int], Array] | None, path: list[int], step: int
) -> Array:
    speed = ahead(path[0])
    height, width = speed.shape[:2]
    starts = np.indices((height, width), np.float32)[::-1].transpose(1, 2, 0) + np.float32(0.5)
    total, is_seen = speed.copy(), np.ones((height, width), bool)
    for time in path[1:]:
        x, y = np.moveaxis(starts + total, -1, 0)
        is_seen &= (x >= 0) & (x < width) & (y >= 0) & (y < height)
        under = np.where(is_seen, y, 0).astype(np.intp), np.where(is_seen, x, 0).astype(np.intp)
        if behind and (back := behind(time)).shape == speed.shape:
            miss = np.linalg.norm(speed + back[under], axis=-1)
            is_seen &= miss <= _MOST_MISS + _MOST_SHARE * np.linalg.norm(speed, axis=-1)
        speed = np.where(is_seen[..., None], ahead(time)[under], speed)
        total += speed
    return np.asarray(total + (step - len(path)) * speed)
