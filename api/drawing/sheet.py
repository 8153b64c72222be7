"""Contact sheets: rows of captioned pictures."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import PIL.Image
import PIL.ImageDraw

from viewgrain.core.arrays import Array, Colour
from viewgrain.core.errors import DataError
from viewgrain.core.nesting import typed_in
from viewgrain.core.view import View
from viewgrain.core.warp import Warp
from viewgrain.drawing.lettering import lettered
from viewgrain.grain_sources.source import Source

_Result = TypeVar("_Result")
GAP = 6
_CAPTION_HEIGHT, _HEADING_HEIGHT = 18, 28


class Panel(NamedTuple):
    picture: Array
    caption: str = ""
    colour: Colour = (0, 0, 0)


SheetRow = str | Sequence[Panel]
"""A heading, or panels side by side."""


def of_good(records: Iterable[int], action: Callable[[int], _Result]) -> dict[int, _Result]:
    """Returns each record's result, and passes over bad records with a warning. Raises if all are bad."""
    results, errors = {}, []
    for record in records:
        try:
            results[record] = action(record)
        except DataError as error:
            errors.append(error)
    if errors and not results:
        raise errors[0]
    for each in errors:
        logging.getLogger("viewgrain").warning("Not drawn: %s", each)
    return results


def verified(source: Source, records: Iterable[int]) -> dict[int, View]:
    """Returns those of the records that decode."""

    def read(record: int) -> View:
        (view := source[record]).verify()
        return view

    return of_good(records, read)


def fitted(view: View, side: int) -> View:
    """Returns the view with its typed fields resized so that the longer side is `side`. No others are drawn."""
    height, width = (max(1, round(length * side / max(view.size))) for length in view.size)
    drawable = {name: field for name, field in view.fields.items() if typed_in([field])}
    resized = View.of(drawable).warped(Warp.resize(view.size, (height, width)))
    return resized.amended(**{name: field for name, field in view.fields.items() if name not in drawable})


def in_rows(panels: Sequence[Panel], columns: int = 8) -> list[Sequence[Panel]]:
    return [panels[start : start + columns] for start in range(0, len(panels), columns)]


def contact_sheet(rows: Sequence[SheetRow]) -> PIL.Image.Image:
    """Stacks the rows into one picture, skipping empty ones."""
    strips = [_heading(row) if isinstance(row, str) else _strip(row) for row in rows if row]
    width = max(strip.width for strip in strips) + GAP
    sheet, top = PIL.Image.new("RGB", (width, sum(strip.height + GAP for strip in strips) + GAP), "white"), GAP
    for strip in strips:
        sheet.paste(strip, (GAP, top))
        top += strip.height + GAP
    return sheet


def _heading(text: str) -> PIL.Image.Image:
    text, font = lettered(text[:120], 16)
    strip = PIL.Image.new("RGB", (int(font.getlength(text)) + GAP, _HEADING_HEIGHT), "white")
    PIL.ImageDraw.Draw(strip).text((0, 8), text, fill="black", font=font)
    return strip


def _strip(panels: Sequence[Panel]) -> PIL.Image.Image:
    height = max(panel.picture.shape[0] for panel in panels)
    width = sum(panel.picture.shape[1] + GAP for panel in panels)
    strip, left = PIL.Image.new("RGB", (width, height + _CAPTION_HEIGHT), "white"), 0
    for picture, caption, colour in panels:
        strip.paste(PIL.Image.fromarray(picture), (left, height - picture.shape[0]))
        frame = left, height - picture.shape[0], left + picture.shape[1] - 1, height - 1
        PIL.ImageDraw.Draw(strip).rectangle(frame, outline=(215, 215, 215))
        caption, font = lettered(caption[-200:], 12)
        while font.getlength(caption) > picture.shape[1] and len(caption) > 4:  # Keep the end of a name.
            caption = "..." + caption[4:]
        PIL.ImageDraw.Draw(strip).text((left, height + 2), caption, fill=colour, font=font)
        left += picture.shape[1] + GAP
    return strip
