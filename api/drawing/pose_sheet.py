"""`viewgrain show` on pose data: frames with their projected meshes, and the crops and maps of a few records."""

from __future__ import annotations

from typing import Any

import cv2
import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.view import View
from viewgrain.core.warp import Warp
from viewgrain.drawing import marks
from viewgrain.drawing.sheet import GAP, Panel, SheetRow, of_good, verified
from viewgrain.grain_sources.source import Source, spread
from viewgrain.meshes.silhouettes import Placed
from viewgrain.pipeline.recipes.pose import pose

_COLUMNS, _SIDE, _FRAMES = 8, 144, 3
_FRAME_WIDTH = _COLUMNS * (_SIDE + GAP) // _FRAMES - GAP
_REGION_COLOURS = np.random.default_rng(0).integers(60, 256, (65, 3), np.uint8) * (np.arange(65) > 0)[:, None]


def rows(source: Source, example: View) -> list[SheetRow]:
    groups, is_annotated = source.groups, "rotation" in example
    assert groups is not None
    drawn = of_good(spread(len(source), _FRAMES), lambda at: _frame(source, np.flatnonzero(groups == groups[at])))
    frames = list(drawn.values())
    ds = pose(source, size=_SIDE, output_size=_SIDE // 2, train=False, targets=is_annotated, normalize=None)
    samples: list[Any] = list(of_good(spread(len(source), _COLUMNS), ds.__getitem__).values())
    crops = [
        Panel(s["roi_img"], f"{s['index']}: object {s['obj_id']} in {s['scene_id']}/{s['im_id']}") for s in samples
    ]
    if not is_annotated:
        return ["Frames, with their detections", frames, "Regions of interest", crops]
    maps = [[Panel(_enlarged(picture), caption) for caption, picture in _maps(sample)] for sample in samples]
    return [
        "Frames, with each mesh in its pose",
        frames,
        "Regions of interest and targets",
        crops,
        *zip(*maps, strict=True),
    ]


def _maps(sample: dict[str, Any]) -> list[tuple[str, Array]]:
    whole, visible = sample["roi_mask_obj"][..., None], sample["roi_mask_visib"][..., None]
    return [
        ("object coordinates", sample["roi_xyz"].clip(0, 1) * 255 * whole),
        ("regions", _REGION_COLOURS[sample["roi_region"]]),
        ("visible; hidden in red", 255 * visible + (whole - visible) * marks.PALETTE[0]),
    ]


def _enlarged(picture: Array) -> Array:
    return picture.astype(np.uint8).repeat(2, axis=0).repeat(2, axis=1)


def _frame(source: Source, records: Array) -> Panel:
    views = list(verified(source, records.tolist()).values())
    size = round(views[0].size[0] * _FRAME_WIDTH / views[0].size[1]), _FRAME_WIDTH
    views = [view.warped(Warp.resize(view.size, size)) for view in views]
    picture, caption = views[0]["image"].on_canvas(size), source.name(int(records[0])).rpartition(",")[0]
    if "rotation" not in views[0]:
        return Panel(marks.overlay(picture, [], [view["box"].xyxy for view in views]), caption)
    x, y = np.arange(size[1]) + 0.5, np.arange(size[0]) + 0.5
    for view in sorted(views, key=lambda view: -view["translation"][2]):
        depth = Placed(view["mesh"], view["rotation"], view["translation"]).depth(view["camera"].K, x, y)
        outlines = cv2.findContours((depth > 0).astype(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)[0]
        colour = [min(255, level + 70) for level in marks.PALETTE[view["label"] % len(marks.PALETTE)]]
        cv2.drawContours(picture, outlines, -1, colour, 1, cv2.LINE_AA)
    return Panel(picture, caption)
