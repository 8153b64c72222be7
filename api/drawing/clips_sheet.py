"""`viewgrain show` for clips: a column for each of a few frames, and a row for each field that has pixels."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import PIL.Image

from viewgrain.core.arrays import Array
from viewgrain.core.fields.boxes import Boxes, has_area
from viewgrain.core.fields.clip import Clip
from viewgrain.core.fields.depth import Depth
from viewgrain.core.fields.flow import Flow, flow_to_rgb
from viewgrain.core.fields.image import Image
from viewgrain.core.fields.mask import Mask
from viewgrain.core.view import View
from viewgrain.drawing import marks
from viewgrain.drawing.objects_sheet import slot_colours
from viewgrain.drawing.sheet import GAP, Panel, SheetRow, contact_sheet, fitted, of_good
from viewgrain.grain_sources.source import Source, spread

_SIDE, _FRAMES, _CLIPS = 180, 6, 2
_KEY_SIDE = 91


def fits(view: View) -> bool:
    return any(isinstance(field, Clip) and issubclass(field.kind, Image) for field in view.fields.values())


def sheet(source: Source) -> PIL.Image.Image:
    rows: list[SheetRow] = [f"{source.layout}: {len(source):,} records"]
    drawn = of_good(spread(len(source), _CLIPS), lambda record: _rows(fitted(source[record], _SIDE)))
    for record, own in drawn.items():
        rows += [f"{record}: {source.name(record)}", *own]
    return contact_sheet(rows)


def _rows(view: View) -> list[Sequence[Panel]]:
    clips = {name: field for name, field in view.fields.items() if isinstance(field, Clip)}
    length = next(len(clip) for clip in clips.values() if issubclass(clip.kind, Image))
    times = spread(length, _FRAMES)

    def chosen(kind: type) -> dict[str, Clip]:
        return {name: c.taken(times) for name, c in clips.items() if issubclass(c.kind, kind) and len(c) == length}

    def rendered(kind: type) -> dict[str, Array]:
        return {name: np.asarray(clip.rendered([(name, None)], view)[0][1]) for name, clip in chosen(kind).items()}

    boxes = chosen(Boxes)  # Not rendered, since frames may differ in how many they have.

    def with_boxes(name: str, pictures: Array) -> list[Panel]:
        drawn = (marks.overlay(each, [], [_with_area(b[i]) for b in boxes.values()]) for i, each in enumerate(pictures))
        return [Panel(picture, " and ".join([name, *boxes])) for picture in drawn]

    pictures = rendered(Image)
    labels = {name: each for name, each in rendered(Mask).items() if each.ndim == 3 and each.dtype.kind in "biu"}
    rows: list[Sequence[Panel]] = [
        [Panel(frame, f"{name}, frame {time}") for frame, time in zip(frames, times, strict=True)]
        for name, frames in pictures.items()
    ]
    rows += [with_boxes(name, slot_colours(each, 1)) for name, each in labels.items()]
    rows += [with_boxes(*next(iter(pictures.items())))] if boxes and not labels else []
    for name, depths in rendered(Depth).items():
        near, far = marks.depth_limits(list(depths))
        panels = [Panel(marks.depth_colours(depth, near, far), name) for depth in depths]
        rows.append([*panels, Panel(marks.depth_scale(near, far, _SIDE + GAP))])
    return rows + [flow_panels(list(flows), name) for name, flows in rendered(Flow).items()]


def _with_area(boxes: Boxes) -> Array:
    return np.asarray(boxes.xyxy[has_area(boxes.xyxy)])


def flow_panels(flows: Sequence[Array], caption: str) -> list[Panel]:
    """Returns a panel for each flow field, all on one colour scale, followed by a legend."""
    if not flows:
        return []
    lengths = np.concatenate([np.linalg.norm(flow, axis=-1).ravel() for flow in flows])
    moving = lengths[np.isfinite(lengths) & (lengths > 0)]
    longest = float(np.percentile(moving, 99)) if len(moving) else 1.0
    outwards = np.dstack(np.meshgrid(*[np.linspace(-1, 1, _KEY_SIDE)] * 2))
    key = Panel(flow_to_rgb(outwards, 1), "its directions")
    return [*(Panel(marks.flow_arrows(flow, longest), caption + ": none" * (not flow.any())) for flow in flows), key]
