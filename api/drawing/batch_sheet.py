"""`vg.show` for samples and batches, which are dicts of arrays."""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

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
from viewgrain.drawing.legend import Legend
from viewgrain.drawing.objects_sheet import slot_colours
from viewgrain.drawing.sheet import Panel, SheetRow
from viewgrain.grain_sources.source import spread

MOST_SAMPLES = 24
_SIDE, _COLUMNS, _MOST_SETS, _MOST_LABELS, _LONGEST_CAPTION = 144, 8, 4, 100, 24
_NAMED_SIDE, _NAMED_COLUMNS = 294, 4  # Names need room.
_OF_AN_OBJECT = "boxes", "labels", "scores", "is_instance", "is_crowd", "masks", "keypoints"


class Classes(NamedTuple):
    names: Sequence[str] = ()
    in_mask: bool = False
    """Whether `mask` is known to hold them."""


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


def rows(value: Mapping[str, Any], classes: Classes | None = None) -> list[SheetRow]:
    """Draws one sample, or evenly spaced rows of a batch. The last row is among them, since padding comes last."""
    value, classes = _on_host(value), classes or Classes()
    if not (count := rows_in(value)):
        return of_samples({0: value}, classes)
    return of_samples({row: _row(value, row) for row in spread(count, room_for(_row(value, 0)))}, classes)


def room_for(sample: Mapping[str, Any]) -> int:
    """Returns how many samples like this one make a sheet."""
    lengths = [len(layer.frames) for _, part in _parts(_on_host(sample)) for layer in _layers(part).values()]
    has_more = len(lengths) > 1 or _object_prefixes(_on_host(sample))
    return _MOST_SETS if max(lengths, default=1) > 1 else _COLUMNS if has_more else MOST_SAMPLES


def of_samples(samples: Mapping[int, Mapping[str, Any]], classes: Classes) -> list[SheetRow]:
    """Gives each sample a column, with a row for each key. A sample of several views or frames gets rows of its own."""
    samples = {number: _on_host(sample) for number, sample in samples.items()}
    legend, has_classes = Legend(classes.names), classes.in_mask or _seem_to_have_classes(list(samples.values()))
    is_named = has_classes or any(map(_object_prefixes, samples.values()))
    side, across = (_NAMED_SIDE, _NAMED_COLUMNS) if is_named else (_SIDE, _COLUMNS)
    drawn = {number: list(_panels(sample, side, legend, has_classes)) for number, sample in samples.items()}
    if not any(drawn.values()):
        keys = textwrap.shorten(", ".join(map(str, next(iter(samples.values())))), 120, placeholder=" ...")
        raise ValueError(f"There is nothing to draw, since no array has the shape of a picture. There are: {keys}")
    titles = {number: _title(number, sample, classes.names) for number, sample in samples.items()}
    if any(len(panels) > 1 for keys in drawn.values() for panels in keys):
        return [row for number, keys in drawn.items() for row in _packed(titles[number], keys)] + legend.rows()
    columns = [_column(titles[number], keys) for number, keys in drawn.items() if keys]
    blocks = (itertools.zip_longest(*columns[start : start + across]) for start in range(0, len(columns), across))
    return [*([panel for panel in line if panel] for block in blocks for line in block), *legend.rows()]


def _object_prefixes(sample: Mapping[str, Any]) -> list[str]:
    """Returns what comes before `boxes` and `labels` in the keys of each set of objects on `image`."""

    def has_objects(prefix: str) -> bool:
        if not isinstance(labels := sample.get(f"{prefix}labels"), np.ndarray):
            return False
        return (
            labels.dtype.kind in "iu" and labels.ndim > 0 and np.shape(sample[f"{prefix}boxes"]) == (*labels.shape, 4)
        )

    prefixes = (key.removesuffix("boxes") for key in map(str, sample) if key.endswith("boxes") and "image" in sample)
    return list(filter(has_objects, prefixes))


def _layers(sample: Mapping[str, Any]) -> dict[str, Layer]:
    """Returns the layers, except for what is drawn on `image`, or shows in it."""
    taken = {prefix + name for prefix in _object_prefixes(sample) for name in (*_OF_AN_OBJECT, "pixel_mask")}
    return layers({key: value for key, value in sample.items() if key not in taken})


def _seem_to_have_classes(samples: Sequence[Mapping[str, Any]]) -> bool:
    """Returns whether each is a picture with a `mask` of integers, which are no soft edges or mere foreground."""
    if not all(layers(each).keys() == {"image", "mask"} and each["mask"].ndim == 2 for each in samples):
        return False
    values = [np.unique(each["mask"]) for each in samples]
    is_few = all(each.dtype.kind in "iu" and len(each) <= _MOST_LABELS for each in values)
    return is_few and set(np.concatenate(values).tolist()) - {0} not in (set(), {1}, {255})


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


def _panels(sample: Mapping[str, Any], side: int, legend: Legend, has_classes: bool) -> Iterator[list[Panel]]:
    """Yields the panels of each key."""
    for prefix, part in _parts(sample):
        found = _layers(part)
        for name, layer in found.items():
            count = len(layer.frames)
            chosen, valid = spread(count, _COLUMNS), np.ravel(part.get("valid", True))
            valid = np.any(sample.get("valid", True)) & np.resize(valid if len(valid) == count else True, count)
            image, is_classes = found.get("image"), has_classes and name == "mask" and layer.frames.dtype.kind in "iu"
            if is_classes and image and len(image.frames) == count:
                pictures = [_classes(image.frames[i], layer.frames[i], side, legend) for i in chosen]
            else:
                pictures = _coloured(layer, chosen, image, side)
            if name == "image":  # Only `Render`'s own picture is sure to share its pixels with boxes and points.
                pictures = [_marked(each, part, layer, i, legend) for i, each in zip(chosen, pictures, strict=True)]
            captions = [f"{prefix}{name} {i}" if count > 1 else f"{prefix}{name}" for i in chosen]
            yield [
                Panel(picture, caption) if valid[i] else Panel(picture // 4 + 170, "not valid", marks.PALETTE[0])
                for i, picture, caption in zip(chosen, pictures, captions, strict=True)
            ]


def _classes(image: Array, mask: Array, side: int, legend: Legend) -> Array:
    picture = _fitted(as_rgb(image), side)
    ignored = np.iinfo(mask.dtype).max if mask.dtype.kind == "u" else -1 if mask.min() < 0 else 255
    return legend.classes(picture, _spanning(mask[..., 0], picture), ignored)


def _spanning(values: Array, picture: Array) -> Array:
    """Resizes the last two axes to the picture's size, by nearest neighbour."""
    y, x = (((np.arange(n) + 0.5) * m / n).astype(int) for n, m in zip(picture.shape, values.shape[-2:], strict=False))
    return values[..., y[:, None], x]


def _coloured(layer: Layer, chosen: list[int], image: Layer | None, side: int) -> list[Array]:
    frames = layer.frames[chosen]
    if layer.role in (None, Role.LATENT):
        return [_fitted(each, side) for each in as_rgb(frames, layer.role is None)]
    frames = np.nan_to_num(frames.astype(np.float32), posinf=0, neginf=0)
    if layer.role is Role.FLOW:
        flows = [_fitted(each, side) * (side / max(each.shape[:2])) for each in frames]
        return [panel.picture for panel in flow_panels(flows, "")[:-1]]
    if layer.role is Role.DEPTH:
        near, far = marks.depth_limits(list(frames[..., 0]))
        return [_fitted(marks.depth_colours(each, near, far), side) for each in frames[..., 0]]
    is_soft = (frames % 1).any() or len(np.unique(frames)) > _MOST_LABELS
    tints = as_rgb(frames) if is_soft else slot_colours(frames[..., 0].clip(0), 1)
    if image is not None and image.frames.shape[:3] == layer.frames.shape[:3]:  # This shows whether they line up.
        tints = (0.6 * tints + 0.4 * as_rgb(image.frames[chosen])).astype(np.uint8)
    return [_fitted(each, side) for each in tints]


def _fitted(picture: Array, side: int) -> Array:
    scale = side / max(picture.shape[:2])
    size = [max(1, round(length * scale)) for length in picture.shape[1::-1]]
    return cv2.resize(picture, size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_NEAREST_EXACT)


def _marked(picture: Array, sample: Mapping[str, Any], image: Layer, frame: int, legend: Legend) -> Array:
    """Draws the objects, boxes and points of one frame."""
    count, scale = len(image.frames), np.divide(picture.shape[1::-1], image.frames.shape[2:0:-1])
    for prefix in _object_prefixes(sample):
        own = {name: sample[prefix + name] for name in _OF_AN_OBJECT if _is_array(sample.get(prefix + name))}
        if own["labels"].ndim == 1 or own["labels"].shape[:-1] == (count,):
            sample = {key: value for key, value in sample.items() if key not in [prefix + name for name in own]}
            own = own if own["labels"].ndim == 1 else _row(own, frame)
            picture = legend.objects(picture, _shown(own, picture, scale))

    def named(said: Role, width: int) -> list[Array]:
        arrays = (value for name, value in sample.items() if role(name) is said and isinstance(value, np.ndarray))
        fitting = (each for each in arrays if each.shape[-1:] == (width,) and count in (1, len(each)))
        return [(each if count == 1 else each[frame]).astype(float) * np.resize(scale, width) for each in fitting]

    boxes = [each[has_area(each)] for each in named(Role.BOXES, 4)]
    return marks.overlay(picture, [], boxes, named(Role.POINTS, 2))


def _shown(objects: Mapping[str, Array], picture: Array, scale: Array) -> dict[str, Array]:
    """Returns the objects that are no padding, on the picture. Beside `scores`, the ground truth's flags are stale."""
    stale = ("is_instance", "is_crowd") if "scores" in objects else ()
    objects = {k: v for k, v in objects.items() if k not in stale and v.shape[:1] == objects["labels"].shape}
    rows = (objects["labels"] >= 0) & (objects.get("scores", objects.get("is_instance", np.True_)) > 0)
    shown = {"labels": objects["labels"][rows], "boxes": objects["boxes"][rows].astype(float) * np.tile(scale, 2)}
    shown |= {name: objects[name][rows].astype(float) for name in ("scores", "is_crowd") if name in objects}
    if np.ndim(masks := objects.get("masks", 0)) == 3:
        small = _spanning(np.asarray(masks), picture)[rows]
        shown["masks"] = small > (0.5 if 0 <= small.min(initial=0) <= small.max(initial=0) <= 1 else 0)
    if np.shape(points := objects.get("keypoints", 0))[2:] in ((2,), (3,)):
        points = np.nan_to_num(np.asarray(points)[rows].astype(float))
        visibility = points[..., 2:] if points.shape[-1] == 3 else np.full_like(points[..., :1], 2)
        shown["keypoints"] = np.concatenate([points[..., :2] * scale, visibility], axis=-1)
    return shown
