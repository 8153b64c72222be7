"""Draws objects and class masks, with a colour for each class, and then the legend of all that it drew."""

from __future__ import annotations

import colorsys
from collections.abc import Mapping, Sequence

import cv2
import numpy as np
import PIL.Image
import PIL.ImageDraw

from viewgrain.core.arrays import BLACK, WHITE, Array, Colour
from viewgrain.core.fields.boxes import has_area
from viewgrain.drawing import marks
from viewgrain.drawing.lettering import lettered
from viewgrain.drawing.sheet import Panel, SheetRow

_WIDTH, _LINE, _TEXT, _LONGEST_NAME, _MOST_LISTED = 1200, 20, 11, 28, 200
_MOST_TAGS, _STRIPE, _DASH = 12, 6, 5
_GOLDEN = (5**0.5 - 1) / 2
_CROWD, _IGNORED = "crowd, or ignored by scores", "ignored pixels"


def colour_of(label: int) -> Colour:
    """Neighbouring classes get distant hues."""
    shade = colorsys.hsv_to_rgb(label * _GOLDEN % 1, (0.9, 0.6, 1.0)[label % 3], (1.0, 0.95, 0.7)[label % 3])
    red, green, blue = (round(255 * level) for level in shade)
    return red, green, blue


class Legend:
    def __init__(self, class_names: Sequence[str] = ()) -> None:
        self._names, self._labels, self._signs = class_names, set[int](), dict[str, Array]()

    def name(self, label: int) -> str:
        name = str(self._names[label]) if 0 <= label < len(self._names) else f"class {label}"
        return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 3]}..."

    def objects(self, picture: Array, objects: Mapping[str, Array]) -> Array:
        """Returns a copy of the picture with the objects on it. Crowds have dashed boxes and striped masks.

        `objects` has `boxes` in its pixels, `labels`, and any `is_crowd`, `scores`, `keypoints` and bool `masks`.
        """
        picture, boxes, labels = picture.copy(), objects["boxes"], objects["labels"].tolist()
        is_crowd, stripes = objects.get("is_crowd", np.zeros(len(boxes), bool)), _stripes(picture.shape)
        shown = np.flatnonzero(has_area(boxes))
        largest_first = shown[np.argsort(-(boxes[shown, 2:] - boxes[shown, :2]).prod(axis=1), kind="stable")].tolist()
        for row in largest_first if "masks" in objects else ():
            mask = objects["masks"][row]
            _tint(picture, mask & stripes if is_crowd[row] else mask, colour_of(labels[row]), 0.45)
            picture[_rim(mask)] = colour_of(labels[row])
        tags = []
        for row in largest_first:
            colour, (x0, y0) = colour_of(labels[row]), boxes[row, :2].tolist()
            _outline(picture, boxes[row], colour, is_dashed=is_crowd[row])
            score = f" {objects['scores'][row]:.2f}" if "scores" in objects else ""
            tags.append((self.name(labels[row]) + " (crowd)" * bool(is_crowd[row]) + score, x0, y0 - _TEXT - 2, colour))
            for x, y, visibility in objects["keypoints"][row] if "keypoints" in objects else ():
                if visibility > 0:
                    marks.dot(picture, np.array([x, y]), BLACK if visibility == 1 else colour, radius=1)
            self._labels.add(labels[row])
        if is_crowd[shown].any():
            self._signs[_CROWD] = sign = np.full((12, 24, 3), 255, np.uint8)
            _outline(sign, np.array([0, 0, 24, 12]), BLACK, is_dashed=True)
        return _tagged(picture, tags)

    def classes(self, picture: Array, mask: Array, ignored: float) -> Array:
        """Returns a copy of the picture, tinted by class. Ignored pixels are striped in black and white."""
        picture, tags = picture.copy(), []
        values, areas = np.unique(mask[mask != ignored], return_counts=True)
        for label in map(int, values[np.argsort(-areas, kind="stable")]):
            _tint(picture, region := mask == label, colour_of(label), 0.6)
            depth = cv2.distanceTransform(np.pad(region, 1).view(np.uint8), cv2.DIST_L2, 3)[1:-1, 1:-1]
            if depth.max() > _TEXT / 2:  # A name would hide a smaller region.
                y, x = np.unravel_index(depth.argmax(), depth.shape)
                text, font = lettered(self.name(label), _TEXT)
                tags.append((self.name(label), x - font.getlength(text) / 2, y - _TEXT / 2, colour_of(label)))
            self._labels.add(label)
        if (is_ignored := mask == ignored).any():
            picture[is_ignored] = _hatching(picture.shape)[is_ignored]
            self._signs[_IGNORED] = _hatching((12, 24, 3))
        return _tagged(picture, tags)

    def rows(self) -> list[SheetRow]:
        """Returns the legend, which is empty if nothing was drawn."""
        entries = [
            (self.name(n) if not 0 <= n < len(self._names) else f"{n} {self.name(n)}", _swatch(colour_of(n)))
            for n in sorted(self._labels)[:_MOST_LISTED]
        ]
        if not (entries := [*entries, *self._signs.items()]):
            return []
        sheet, x, y, right = PIL.Image.new("RGB", (_WIDTH, _LINE * len(entries) + 4), "white"), 4, 4, 0
        for name, sign in entries:
            text, font = lettered(name, 12)
            if x + (length := sign.shape[1] + round(font.getlength(text)) + 18) > _WIDTH and x > 4:
                x, y = 4, y + _LINE
            sheet.paste(PIL.Image.fromarray(sign), (x, y + 2))
            PIL.ImageDraw.Draw(sheet).text((x + sign.shape[1] + 4, y), text, fill="black", font=font)
            right = max(right, x := x + length)
        return [[Panel(np.asarray(sheet)[: y + _LINE, :right])]]


def _swatch(colour: Colour) -> Array:
    return np.full((12, 12, 3), colour, np.uint8)


def _stripes(shape: tuple[int, ...]) -> Array:
    return np.asarray(np.add.outer(np.arange(shape[0]), np.arange(shape[1])) % _STRIPE < _STRIPE // 2)


def _hatching(shape: tuple[int, ...]) -> Array:
    return np.where(_stripes(shape)[..., None], np.uint8(235), np.full(3, 40, np.uint8))


def _tint(picture: Array, region: Array, colour: Colour, strength: float) -> None:
    picture[region] = (1 - strength) * picture[region] + strength * np.array(colour)


def _rim(region: Array) -> Array:
    return np.asarray(region & (cv2.erode(region.astype(np.uint8), np.ones((3, 3))) == 0))


def _outline(picture: Array, box: Array, colour: Colour, is_dashed: bool) -> None:
    """Paints the outermost pixels inside a box, so that one at the picture's edge shows too."""
    x0, y0, x1, y1 = np.rint(box.clip(0, picture.shape[1::-1] * 2)).astype(int).tolist()
    inside = picture[y0 : max(y1, y0 + 1), x0 : max(x1, x0 + 1)]
    for edge in (inside[0], inside[-1], inside[:, 0], inside[:, -1]) if inside.size else ():
        edge[np.arange(len(edge)) % (2 * _DASH) < _DASH if is_dashed else slice(None)] = colour


def _tagged(picture: Array, tags: Sequence[tuple[str, float, float, Colour]]) -> Array:
    """Writes the first few names, except those that would cover another."""
    sheet, taken = PIL.Image.fromarray(picture), list[Array]()
    for name, x, y, colour in tags:
        text, font = lettered(name, _TEXT)
        size = np.array([font.getlength(text) + 3, _TEXT + 2])
        corner = np.maximum(np.minimum((x, y), sheet.size - size), 0).round()
        box = np.concatenate([corner, corner + size])
        if len(taken) < _MOST_TAGS and not any((box[:2] < b[2:]).all() and (b[:2] < box[2:]).all() for b in taken):
            taken.append(box)
            PIL.ImageDraw.Draw(sheet).rectangle((box - (0, 0, 1, 1)).tolist(), fill=colour)
            ink = BLACK if np.dot(colour, (0.3, 0.6, 0.1)) > 125 else WHITE
            PIL.ImageDraw.Draw(sheet).text((corner[0] + 1, corner[1] - 1), text, fill=ink, font=font)
    return np.array(sheet)
