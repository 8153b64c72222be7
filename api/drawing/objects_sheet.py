"""`viewgrain show` for scenes with a mask for each object."""

from __future__ import annotations

import cv2
import numpy as np
import PIL.Image

from viewgrain.core.arrays import Array
from viewgrain.core.fields.stack import Stack
from viewgrain.core.view import View
from viewgrain.drawing.marks import PALETTE
from viewgrain.drawing.sheet import Panel, SheetRow, contact_sheet, verified
from viewgrain.grain_sources.source import Source, spread

_HEIGHT, _ROWS, _FRAMES = 105, 6, 3
_COLOURS = np.array([*PALETTE, (255, 215, 0), (240, 50, 230), (150, 90, 40), (170, 230, 110)], np.uint8)


def fits(view: View) -> bool:
    return isinstance(view.get("mask"), Stack) and "image" in view


def slot_colours(labels: Array, background_slots: int) -> Array:
    """Colours a map of slot numbers: greys for background slots, and a colour for each object."""
    slots = labels.astype(int)
    greys = (60 + 150 * slots // background_slots)[..., None]
    colours = _COLOURS[(slots - background_slots) % len(_COLOURS)]
    return np.asarray(np.where(slots[..., None] < background_slots, greys, colours), np.uint8)


def sheet(source: Source, example: View) -> PIL.Image.Image:
    """Draws a row for each of a few scenes, or frames of clips: the picture, its slots, and then each mask."""
    rows: list[SheetRow] = [f"{source.catalog.about.get('multi_object', source.layout)}: {len(source):,} records"]
    is_clip = len(example["mask"].shape) == 5
    for record, view in verified(source, spread(len(source), _ROWS // _FRAMES if is_clip else _ROWS)).items():
        image, mask = (view[name].on_canvas(view.size) for name in ("image", "mask"))
        background = source.background_slots or 1
        if is_clip:
            rows += [_row(image[t], mask[t], f"{record}, frame {t}", background) for t in spread(len(image), _FRAMES)]
        else:
            rows.append(_row(image, mask, f"record {record}", background))
    return contact_sheet(rows)


def _row(image: Array, mask: Array, caption: str, background_slots: int) -> list[Panel]:
    image = np.broadcast_to(image, (*image.shape[:2], 3))
    panels = [(image, caption), (slot_colours(mask[..., 0].argmax(axis=0), background_slots), "slots")]
    for slot, plane in enumerate(mask):
        colour = slot_colours(np.array(slot), background_slots)
        kind = "empty" if not plane.any() else "background" if slot < background_slots else "object"
        panels.append((np.where(plane > 0, colour, np.uint8(255)), f"{slot}: {kind}"))
    size = round(_HEIGHT * image.shape[1] / image.shape[0]), _HEIGHT
    return [Panel(cv2.resize(each, size, interpolation=cv2.INTER_NEAREST_EXACT), text) for each, text in panels]
