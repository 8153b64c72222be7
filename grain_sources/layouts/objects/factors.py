"""Ties the factors that lie in the image plane to the canvas, so that they follow it in their stored units."""

from __future__ import annotations

import contextlib
import functools
import math
from typing import Any

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.core.tied import tied
from viewgrain.core.view import View
from viewgrain.core.warp import Warp
from viewgrain.grain_sources.source import Source, spread

NEEDED = {"tetrominoes": ("shape",), "multi_dsprites": ("visibility",)}
"""The factors that the others need in order to follow."""

# Tetrominoes' shapes by their codes, from 1, as rows of cells.
_PIECES = (
    "#### #/#/#/# ###/#.. #../### ..#/### ###/..# ##/.#/.# .#/.#/## ##/#./#. #./#./## ##./.## .##/##. .#/##/#. "
    "#./##/.# .#./### ###/.#. .#/##/.# #./##/#. ##/##"
)
_CELLS = [np.array([list(row) for row in piece.split("/")]) for piece in _PIECES.split()]
_CELLS_A_SIDE = 7
_MEASURED_SCENES, _LEAST_CORRELATION = 32, 0.9
_NEARLY_WHOLE = 0.85  # Sprites that the edge cuts seem to move less than they do.

Span = tuple[int, float]
"""The axis that a sprite's position runs along, 0 for x, and the share of that side between its values 0 and 1."""
_WHOLE_SIDES: dict[str, Span] = {"x": (0, 1.0), "y": (1, 1.0)}


def following(view: View, dataset: str, spans: dict[str, Span]) -> View:
    """Returns a scene whose factors follow the canvas. Those in the world, such as CLEVR's `x`, need not."""
    fields = view.fields
    rules: dict[str, Any] = {}
    if dataset == "clevr_with_masks":
        rules = {"pixel_coords": (_in_pixels,)}
    elif dataset == "tetrominoes" and "shape" in fields:
        # The published `x` is a piece's top row, and `y` its left column.
        rules = {"x": (_corner, 1, fields["shape"]), "y": (_corner, 0, fields["shape"]), "shape": (_mirrored_shapes,)}
    elif dataset == "multi_dsprites" and "visibility" in fields:
        is_sprite = fields["visibility"] > 0
        is_sprite[0] = False  # The background.
        rules = {name: (_position, span, is_sprite) for name, span in spans.items()}
        rules["orientation"] = _angle, is_sprite
    present = ((name, fields[name], rule) for name, rule in rules.items() if name in fields)
    return view.amended(**{name: tied(stored, functools.partial(*rule, stored)) for name, stored, rule in present})


def as_fractions(xy: Array) -> Array:
    """Ties pairs of numbers that are fractions of the width and height. A pair of zeros is padding."""
    return tied(xy, functools.partial(_fractions, xy))


def _fractions(stored: Array, warp: Warp) -> Array:
    xy = stored.reshape(-1, 2)
    moved = warp.points(xy * warp.source[::-1]) / warp.size[::-1]
    return np.where(xy.any(axis=-1, keepdims=True), moved, 0).reshape(stored.shape)


def _in_pixels(stored: Array, warp: Warp) -> Array:
    moved = np.concatenate([warp.points(stored[:, :2]), stored[:, 2:]], axis=1)
    return np.where(stored.any(axis=1, keepdims=True), moved, 0)


def _cells(code: float) -> Array | None:
    return _CELLS[int(code) - 1] if code in range(1, len(_CELLS) + 1) else None


def _corner(axis: int, shapes: Array, stored: Array, warp: Warp) -> Array:
    """Moves the pieces' least coordinates along `axis`. A mirror makes the far edge the least."""
    scale, shift = (warp.sx, warp.tx) if axis == 0 else (warp.sy, warp.ty)
    edges = stored
    if scale < 0:
        counts = [0 if (cells := _cells(code)) is None else cells.shape[1 - axis] for code in shapes.tolist()]
        edges = stored + np.array(counts) * (warp.source[1 - axis] / _CELLS_A_SIDE)
    return np.where(shapes > 0, edges * scale + shift, stored)


@functools.lru_cache(maxsize=128)
def _mirrored_shape(code: float, across: bool, down: bool) -> float:
    if (cells := _cells(code)) is None:
        return code
    mirrored = cells[:: -1 if down else 1, :: -1 if across else 1]
    return 1 + next(number for number, other in enumerate(_CELLS) if np.array_equal(other, mirrored))


def _mirrored_shapes(stored: Array, warp: Warp) -> Array:
    if warp.sx > 0 and warp.sy > 0:
        return stored
    return np.array([_mirrored_shape(code, warp.sx < 0, warp.sy < 0) for code in stored.tolist()])


def _position(span: Span, is_sprite: Array, stored: Array, warp: Warp) -> Array:
    if warp.only_resizes:
        return stored
    axis, share = span
    scale, shift = (warp.sx, warp.tx) if axis == 0 else (warp.sy, warp.ty)
    zoom, offset = scale * warp.source[1 - axis] / warp.size[1 - axis], shift / warp.size[1 - axis]
    # A value p lies at the fraction 0.5 + (p - 0.5) * share of the side, before and after.
    return np.where(is_sprite, stored * zoom + (0.5 - zoom / 2 + (zoom / 2 + offset - 0.5) / share), stored)


def _angle(is_sprite: Array, stored: Array, warp: Warp) -> Array:
    """At 0 every sprite is its own mirror image from left to right."""
    if warp.sx > 0 and warp.sy > 0:
        return stored
    turned = math.pi * (warp.sy < 0) + (-stored if warp.sx * warp.sy < 0 else stored)
    return np.where(is_sprite, turned % (2 * math.pi), stored)


def measured_spans(source: Source) -> dict[str, Span]:
    """Finds how Multi-dSprites' `x` and `y` lie on the picture, which no document states, from some scenes' masks."""
    rows = []
    for index in spread(len(source), _MEASURED_SCENES):
        with contextlib.suppress(DataError, KeyError):  # A bad record is reported by the batch that needs it.
            view = source.read(index)
            planes = view["mask"].whole()[..., 0]
            # Sprites are drawn in order, so nothing hides the last.
            for slot in np.flatnonzero(planes[1:].any(axis=(1, 2)))[-1:] + 1:
                centre = (np.argwhere(planes[slot]).mean(axis=0) + 0.5) / planes.shape[1:]
                rows.append([*(centre[::-1] - 0.5), view["x"][slot] - 0.5, view["y"][slot] - 0.5])
    spans, table = dict(_WHOLE_SIDES), np.array(rows).reshape(-1, 4)
    for name, stored in zip(spans, table.T[2:], strict=True):
        for axis, seen in enumerate(table.T[:2]):
            lengths = np.linalg.norm(stored) * np.linalg.norm(seen)
            if len(rows) > 3 and abs(stored @ seen) > _LEAST_CORRELATION * lengths:
                side = planes.shape[2 - axis]
                share = round(side * float(np.median(seen[stored != 0] / stored[stored != 0]))) / side
                spans[name] = axis, 1.0 if share > _NEARLY_WHOLE else share
    return spans
