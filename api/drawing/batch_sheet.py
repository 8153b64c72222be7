"""`vg.show` for samples and batches, which are dicts of arrays."""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import cv2
import jax
import numpy as np
import PIL.Image

from viewgrain.core.arrays import Array
from viewgrain.core.fields.boxes import has_area
from viewgrain.core.fields.field import Field
from viewgrain.core.names import Role, role
from viewgrain.core.records import is_file
from viewgrain.core.view import View
from viewgrain.drawing import marks
from viewgrain.drawing.clips_sheet import flow_panels
from viewgrain.drawing.layers import Layer, as_rgb, layers
from viewgrain.drawing.objects_sheet import slot_colours
from viewgrain.drawing.sheet import Panel, SheetRow, in_rows
from viewgrain.grain_sources.source import spread

MOST_SAMPLES = 24
_SIDE, _COLUMNS, _MOST_SETS, _MOST_LABELS, _LONGEST_CAPTION = 144, 8, 4, 100, 24


def fits(value: Any) -> bool:
    """Returns whether `value` is a sample or a batch, and not a record that is still to be typed or rendered."""
    if not isinstance(value, Mapping) or isinstance(value, View):
        return False
    leaves = jax.tree.leaves(dict(value))
    is_record = is_file(value.get("image")) or any(isinstance(each, Field | View | PIL.Image.Image) for each in leaves)
    return not is_record and any(_is_array(leaf) and leaf.ndim > 1 for leaf in leaves)


def rows_in(value: Mapping[str, Any]) -> int:
    """Returns the number of rows in a batch, or 0 for one sample."""
    leaves = jax.tree.leaves(dict(value), lambda each: isinstance(each, list | tuple))
    shapes = [(len(leaf),) if isinstance(leaf, list | tuple) else np.shape(leaf) for leaf in leaves]
    if not all(shapes) or len({shape[0] for shape in shapes}) != 1:
        return 0
    is_one_picture = any(len(shape) == 3 and {shape[0], shape[2]} & {1, 3, 4} for shape in shapes)
    has_rows = min(map(len, shapes)) == 1 or (max(map(len, shapes)) > 2 and not is_one_picture)
    return int(shapes[0][0]) * has_rows


def rows(value: Mapping[str, Any], class_names: Sequence[str] = ()) -> list[SheetRow]:
    """Draws one sample, or evenly spaced rows of a batch. The last row is among them, since padding comes last."""
    value = _on_host(value)
    if not (count := rows_in(value)):
        return of_samples({0: value}, class_names)
    return of_samples({row: _row(value, row) for row in spread(count, room_for(_row(value, 0)))}, class_names)


def room_for(sample: Mapping[str, Any]) -> int:
    """Returns how many samples like this one make a sheet."""
    lengths = [len(layer.frames) for _, part in _parts(_on_host(sample)) for layer in layers(part).values()]
    return _MOST_SETS if max(lengths, default=1) > 1 else _COLUMNS if len(lengths) > 1 else MOST_SAMPLES


def of_samples(samples: Mapping[int, Mapping[str, Any]], class_names: Sequence[str]) -> list[SheetRow]:
    """Gives each sample a column, with a row for each key. A sample of several views or frames gets rows of its own."""
    samples = {number: _on_host(sample) for number, sample in samples.items()}
    drawn = {number: list(_panels(sample)) for number, sample in samples.items()}
    if not any(drawn.values()):
        keys = textwrap.shorten(", ".join(map(str, next(iter(samples.values())))), 120, placeholder=" ...")
        raise ValueError(f"There is nothing to draw, since no array has the shape of a picture. There are: {keys}")
    titles = {number: _title(number, sample, class_names) for number, sample in samples.items()}
    if any(len(panels) > 1 for keys in drawn.values() for panels in keys):
        return [row for number, keys in drawn.items() for row in _packed(titles[number], keys)]
    columns = [_column(titles[number], keys) for number, keys in drawn.items() if keys]
    lines = ([panel for panel in line if panel] for line in itertools.zip_longest(*columns))
    return [row for line in lines for row in in_rows(line, _COLUMNS)]


def _is_array(value: Any) -> bool:
    return hasattr(value, "dtype") and hasattr(value, "__array__")


def _on_host(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _on_host(item) for key, item in value.items()}
    if isinstance(value, jax.Array) and not (value.is_fully_addressable or value.is_fully_replicated):
        raise ValueError("Other hosts hold part of this batch. Show its dataset, or gather it with process_allgather.")
    return np.asarray(value) if _is_array(value) and not isinstance(value, str) else value


def _row(batch: Any, row: int) -> Any:
    if isinstance(batch, Mapping):
        return {key: _row(item, row) for key, item in batch.items()}
    return None if batch is None else batch[row]


def _parts(sample: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Yields the sample and each dict inside it, with the path to it."""
    yield prefix, sample
    for key, item in sample.items():
        if isinstance(item, Mapping):
            yield from _parts(item, f"{prefix}{key}/")


def _title(number: int, sample: Mapping[str, Any], class_names: Sequence[str]) -> str:
    said = [] if np.any(sample.get("valid", True)) else ["not valid"]
    if (label := np.asarray(sample.get("label"))).ndim < 2 and label.dtype.kind in "iuf" and label.size:
        best = int(label.argmax()) if label.ndim and label.dtype.kind == "f" else label.tolist()  # One-hot, or mixed.
        is_named = isinstance(best, int) and 0 <= best < len(class_names)
        said.append(class_names[best] if is_named else f"label {best}")
    said += [value for value in sample.values() if isinstance(value, str)][:1]
    return f"{number}: {', '.join(said)}".removesuffix(": ")


def _column(title: str, keys: Sequence[Sequence[Panel]]) -> list[Panel]:
    first, *others = (panels[0] for panels in keys)
    caption = f"{first.caption} {title}" if others and "not valid" not in title else title
    return [first._replace(caption=caption[:_LONGEST_CAPTION]), *others]


def _packed(title: str, keys: Sequence[Sequence[Panel]]) -> list[SheetRow]:
    """Puts several keys in one row if they all fit."""
    packed: list[list[Panel]] = [[]]
    for panels in keys:
        if len(packed[-1]) + len(panels) > _COLUMNS + 2:
            packed.append([])
        packed[-1] += panels
    return [f"Row {title}", *packed]


def _panels(sample: Mapping[str, Any]) -> Iterator[list[Panel]]:
    """Yields the panels of each key."""
    for prefix, part in _parts(sample):
        found = layers(part)
        for name, layer in found.items():
            count = len(layer.frames)
            chosen, valid = spread(count, _COLUMNS), np.ravel(part.get("valid", True))
            valid = np.any(sample.get("valid", True)) & np.resize(valid if len(valid) == count else True, count)
            pictures = _coloured(layer, chosen, found.get("image"))
            if name == "image":  # Only `Render`'s own picture is sure to share its pixels with boxes and points.
                pictures = [_marked(each, part, layer, i) for i, each in zip(chosen, pictures, strict=True)]
            captions = [f"{prefix}{name} {i}" if count > 1 else f"{prefix}{name}" for i in chosen]
            yield [
                Panel(picture, caption) if valid[i] else Panel(picture // 4 + 170, "not valid", marks.PALETTE[0])
                for i, picture, caption in zip(chosen, pictures, captions, strict=True)
            ]


def _coloured(layer: Layer, chosen: list[int], image: Layer | None) -> list[Array]:
    frames = layer.frames[chosen]
    if layer.role in (None, Role.LATENT):
        return [_fitted(each) for each in as_rgb(frames, layer.role is None)]
    frames = np.nan_to_num(frames.astype(np.float32), posinf=0, neginf=0)
    if layer.role is Role.FLOW:
        flows = [_fitted(each) * (_SIDE / max(each.shape[:2])) for each in frames]
        return [panel.picture for panel in flow_panels(flows, "")[:-1]]
    if layer.role is Role.DEPTH:
        near, far = marks.depth_limits(list(frames[..., 0]))
        return [_fitted(marks.depth_colours(each, near, far)) for each in frames[..., 0]]
    is_soft = (frames % 1).any() or len(np.unique(frames)) > _MOST_LABELS
    tints = as_rgb(frames) if is_soft else slot_colours(frames[..., 0].clip(0), 1)
    if image is not None and image.frames.shape[:3] == layer.frames.shape[:3]:  # This shows whether they line up.
        tints = (0.6 * tints + 0.4 * as_rgb(image.frames[chosen])).astype(np.uint8)
    return [_fitted(each) for each in tints]


def _fitted(picture: Array) -> Array:
    scale = _SIDE / max(picture.shape[:2])
    size = [max(1, round(side * scale)) for side in picture.shape[1::-1]]
    return cv2.resize(picture, size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_NEAREST_EXACT)


def _marked(picture: Array, sample: Mapping[str, Any], image: Layer, frame: int) -> Array:
    """Draws the boxes and points of one frame."""
    count, scale = len(image.frames), np.divide(picture.shape[1::-1], image.frames.shape[2:0:-1])

    def named(said: Role, width: int) -> list[Array]:
        arrays = (value for name, value in sample.items() if role(name) is said and isinstance(value, np.ndarray))
        fitting = (each for each in arrays if each.shape[-1:] == (width,) and count in (1, len(each)))
        return [(each if count == 1 else each[frame]).astype(float) * np.resize(scale, width) for each in fitting]

    boxes = [each[has_area(each)] for each in named(Role.BOXES, 4)]
    return marks.overlay(picture, [], boxes, named(Role.POINTS, 2))
