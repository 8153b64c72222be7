"""`vg.show` and `viewgrain show`: chooses the contact sheet, and draws those of pictures and posed scenes."""

from __future__ import annotations

import contextlib
import itertools
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import grain
import numpy as np
import PIL.Image

from viewgrain import inputs
from viewgrain.checks import overlaps
from viewgrain.checks.annotations import class_mask
from viewgrain.checks.records import Strict
from viewgrain.core.arrays import BLACK, Array, Colour
from viewgrain.core.errors import DataError
from viewgrain.core.fields.boxes import Boxes
from viewgrain.core.fields.camera import Camera
from viewgrain.core.fields.depth import Depth
from viewgrain.core.fields.field import Field
from viewgrain.core.fields.flow import Flow
from viewgrain.core.fields.image import Image
from viewgrain.core.fields.instances import Instances
from viewgrain.core.fields.mask import Mask
from viewgrain.core.groups import Groups
from viewgrain.core.limits import ENDLESS
from viewgrain.core.splits import catalog_of
from viewgrain.core.view import View
from viewgrain.drawing import batch_sheet, clips_sheet, marks, objects_sheet, pose_sheet
from viewgrain.drawing.legend import Legend
from viewgrain.drawing.sheet import GAP, Panel, SheetRow, contact_sheet, fitted, of_good, verified
from viewgrain.grain_sources.source import Source, label_of, spread
from viewgrain.meshes.mesh import Mesh
from viewgrain.pipeline.batches import dataset_of
from viewgrain.pipeline.order import graph
from viewgrain.pipeline.order.usual import Usual

_SIDE, _COLUMNS, _PLAIN_ROWS, _SCENES = 200, 6, 4, 2
_LARGE_SIDE = (_COLUMNS * (_SIDE + GAP)) // 4 - GAP


def show(source: Any, **options: Any) -> PIL.Image.Image:
    """Returns a contact sheet of a dataset or a batch, as a Pillow image for a notebook to display or a script to save.

    A source is drawn as by `viewgrain show`. In samples and batches, the pictures, masks, depth, flow and latents are
    found by their names and shapes. Normalisation is undone, and rows that are not `valid` are faded and marked.
    Objects and class masks get their names and a legend. Of predictions, those whose `scores` are above 0 are drawn.

    >>> source = vg.open(vg.sample_data("photos"))
    >>> vg.show(source).mode
    'RGB'
    >>> batch = next(iter(vg.batches(vg.recipes.classification(source, 64, "imagenet"), 8)))
    >>> vg.show(batch).mode
    'RGB'

    Args:
        source: A path, a source, or any sequence of views or dicts; a recipe's dataset or the result of `vg.batches`,
            of which it draws the start; or one record, sample or batch.
        **options: Options of `vg.open`, for a path or a source. A sample or batch takes `class_names` alone.
    """
    if options.keys() == {"class_names"} and batch_sheet.fits(source):
        return contact_sheet(
            batch_sheet.rows(source, batch_sheet.Classes(tuple(options["class_names"]), "label" not in source))
        )
    if options or inputs.is_path(source) or isinstance(source, Source):
        return sheet(inputs.opened(source, options))
    if isinstance(source, grain.IterDataset):
        return _of_the_first(source)
    if isinstance(source, Iterator):
        raise TypeError("Drawing an iterator would use up a batch. Pass next(iterator), or its dataset.")
    if isinstance(source, Image | PIL.Image.Image | bytes) or hasattr(source, "dtype"):
        source = {"image": source}
    if isinstance(source, Mapping):
        return contact_sheet(batch_sheet.rows(source)) if batch_sheet.fits(source) else show([source])
    if isinstance(source, grain.MapDataset | list | tuple) and len(source):
        return _of_elements(source)
    return sheet(inputs.opened(source, {}))


def _of_the_first(batches: grain.IterDataset[Any]) -> PIL.Image.Image:
    with contextlib.closing(batches.__iter__()) as iterator:
        first: Any = next(iterator, [])
    if batch_sheet.fits(first):
        return contact_sheet(batch_sheet.rows(first, _classes_of(dataset_of(batches))))
    return show(first)


def _classes_of(dataset: Any) -> batch_sheet.Classes:
    """Returns what the sources behind a dataset agree on."""
    sources = [each.records for each in graph.streams(dataset)] if isinstance(dataset, grain.MapDataset) else []
    names = {tuple(getattr(each, "class_names", ())) for each in sources}
    has_masks = any(catalog and catalog.about.get("class_masks") for catalog in map(catalog_of, sources))
    return batch_sheet.Classes(names.pop() if len(names) == 1 else (), has_masks)


def _of_elements(elements: Any) -> PIL.Image.Image:
    """Draws a list or Grain dataset, whose elements may be records, samples or batches."""
    start = range(min(len(elements), batch_sheet.MOST_SAMPLES))
    first: Any = None
    for number in start:
        with contextlib.suppress(DataError):  # It is reported by the sheet that passes over it.
            first = elements[number]
            break
    if not (batch_sheet.fits(first) and (isinstance(elements, grain.MapDataset) or not _has_plain_pixels(first))):
        return sheet(inputs.opened(elements[: len(start)] if len(elements) >= ENDLESS else elements, {}))
    if batch_sheet.rows_in(first):
        return contact_sheet(batch_sheet.rows(first, _classes_of(elements)))
    samples = of_good(start[: batch_sheet.room_for(first)], elements.__getitem__)
    return contact_sheet(batch_sheet.of_samples(samples, _classes_of(elements)))


def _has_plain_pixels(record: Any) -> bool:
    """In a list, such a dict may be a record, whose `bbox` could be in any convention."""
    return getattr(image := record.get("image"), "dtype", None) == np.uint8 and image.ndim < 4


def sheet(source: Source) -> PIL.Image.Image:
    usual = Usual(source)
    source, first = Strict(source, usual), usual.example()
    if objects_sheet.fits(first):
        return objects_sheet.sheet(source, first)
    if clips_sheet.fits(first):
        return clips_sheet.sheet(source)
    if not isinstance(first.main_raster, Image):
        fields = textwrap.shorten(", ".join(first), 120, placeholder=" ...")
        remedy = "If one is, name it in transforms.AsView."
        raise ValueError(
            f"There is nothing to draw, since no field is typed as a picture. {remedy} There are: {fields}"
        )
    rows: list[SheetRow] = [f"{source.layout}: {len(source):,} records"]
    if isinstance(first.get("mesh"), Mesh) and source.groups is not None:
        return contact_sheet(rows + pose_sheet.rows(source, first))
    legend = Legend(source.class_names)
    sizes = np.zeros(0) if source.groups is None else np.bincount(source.groups)
    if isinstance(first.get("camera"), Camera) and first.get("image") is first.main_raster and (sizes > 1).any():
        groups, numbers = Groups(source), np.flatnonzero(sizes > 1)
        chosen = numbers[spread(len(numbers), _SCENES)].tolist()
        for number, own in of_good(chosen, lambda n: _scene(source, groups, groups.members(n), legend)).items():
            name = source.group_names[number] if source.group_names else f"scene {number}"
            rows += [f"{name}: {sizes[number]} views", *own]
    else:
        is_annotated = class_mask(first, source) or any(isinstance(each, Instances) for each in first.fields.values())
        columns, side = (4, _LARGE_SIDE) if is_annotated else (_COLUMNS, _SIDE)  # Names need room.
        views = list(verified(source, _spread(source, columns * _PLAIN_ROWS)).items())
        for start in range(0, len(views), columns):
            rows += _views(source, dict(views[start : start + columns]), [BLACK] * columns, legend, side)
    return contact_sheet(rows + legend.rows())


def _spread(source: Source, count: int) -> list[int]:
    """Returns records from all over the source. If only some have a mask, half of the places are for those."""
    has_mask = source.catalog.column("has_mask")
    if has_mask is None or has_mask.all():
        return spread(len(source), count)
    masked, others = np.flatnonzero(has_mask), np.flatnonzero(~has_mask)
    chosen = masked[spread(len(masked), count // 2)].tolist()
    return [*chosen, *others[spread(len(others), count - len(chosen))].tolist()]


def _arrays(view: View, kind: type[Depth | Flow | Mask]) -> list[Array]:
    return [field.on_canvas(view.size) for field in view.values() if isinstance(field, kind)]


def _positions(field: Any, view: View) -> list[Array]:
    """Returns the positions that points, or a user's own field, would move."""
    found: list[Array] = []

    def note(xy: Any) -> Array:
        found.append(np.asarray(xy, float))
        return found[-1]

    if isinstance(field, Field) and type(field).moved is not Field.moved:
        field.moved(note, view.size)
    return found


def _caption(source: Source, record: int, view: View) -> str:
    label = label_of(view)
    if label < 0:
        return f"{record}: {source.name(record)}"
    return f"{record}: {source.class_names[label] if label < len(source.class_names) else f'label {label}'}"


def _objects(objects: Instances, view: View) -> dict[str, Array]:
    arrays = {"boxes": objects.boxes, "labels": objects.labels, "is_crowd": objects.is_crowd}
    arrays |= {} if objects.keypoints is None else {"keypoints": objects.keypoints}
    return arrays | ({"masks": objects.drawn_masks(view.size)} if objects.has_masks else {})


def _views(
    source: Source, views: Mapping[int, View], colours: Sequence[Colour], legend: Legend, side: int = _SIDE
) -> list[SheetRow]:
    """Returns a row of pictures with their objects, followed by rows for any masks and boxes, depth, and flow."""
    pictures, overlays, depths, flows = [], [], [], []
    for record, colour in zip(views, colours, strict=False):
        view = fitted(views[record], side)
        image = cast(Image, view.main_raster).on_canvas(view.size)
        marked = image
        for objects in (field for field in view.fields.values() if isinstance(field, Instances)):
            marked = legend.objects(marked, _objects(objects, view))
        pictures.append(Panel(marked, _caption(source, record, view), colour))
        if (mask := class_mask(view, source)) and (classes := mask.on_canvas(view.size)).ndim == 2:
            overlays.append(Panel(legend.classes(image, classes, mask.fill), f"classes of {record}"))
            view = View.of({name: field for name, field in view.fields.items() if field is not mask}, view.size)
        depths += _arrays(view, Depth)[:1]
        flows += _arrays(view, Flow)[:1]
        masks, boxes = _arrays(view, Mask), [field.xyxy for field in view.values() if isinstance(field, Boxes)]
        points = {name: found for name, field in view.fields.items() if (found := _positions(field, view))}
        caption = " and ".join(n for n, field in view.fields.items() if isinstance(field, Mask | Boxes) or n in points)
        if not caption and isinstance(view.get("depth"), Depth) and 0 < (present := depths[-1] > 0).mean() < 1:
            rows, columns = np.nonzero(present)
            masks, boxes = [present], [np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])]
            caption = "mask and box, from depth"
        if caption:
            overlays.append(Panel(marks.overlay(image, masks, boxes, list(itertools.chain(*points.values()))), caption))
    inner = [depth[overlaps.inner(depth)] for depth in depths]
    near, far = marks.depth_limits(depths)
    ranges = [f"depth {d.min():.3g} to {d.max():.3g}" if len(d) else "little or no depth" for d in inner]
    return [
        pictures,
        overlays,
        [Panel(marks.depth_colours(d, near, far), r) for d, r in zip(depths, ranges, strict=True)],
        [Panel(marks.depth_scale(near, far, 2 * _SIDE + GAP), "depth")] if any(map(len, inner)) else [],
        clips_sheet.flow_panels(flows, "flow"),
    ]


def _scene(source: Source, groups: Groups, members: Array, legend: Legend) -> list[SheetRow]:
    places = {members.item(i * len(members) // _COLUMNS): i * len(members) // _COLUMNS for i in range(_COLUMNS)}
    views = verified(source, places)
    records = list(views)
    shots = {places[record]: overlaps.shot(fitted(view, _SIDE)) for record, view in views.items()}
    partner = overlaps.partner(groups, records[0])
    assert partner is not None
    other, second = next(iter(verified(source, [partner, *records[1:2], records[0]]).items()))
    left, right = marks.epipolar(*(overlaps.shot(fitted(view, _LARGE_SIDE)) for view in (views[records[0]], second)))
    poses, size = groups.poses(members), (_LARGE_SIDE, _LARGE_SIDE)
    points = groups.array("points", groups.of[records[0]])
    landing = ", and where depth puts them" if shots[places[records[0]]].depth is not None else ""
    panels = [
        Panel(marks.frusta(poses, shots, size, 20, points), "cameras, from the side"),
        Panel(marks.frusta(poses, shots, size, 90, points), "cameras, from above"),
        Panel(left, f"points in {records[0]}"),
        Panel(right, f"their lines in {other}{landing}"),
    ]
    return [*_views(source, views, marks.PALETTE, legend), panels]
