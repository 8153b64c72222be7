"""Contact sheets."""

from __future__ import annotations

from collections.abc import Sequence

import PIL.Image
import PIL.ImageDraw
import PIL.ImageFont

from viewgrain.core.arrays import Array
from viewgrain.core.errors import plain_text

_GAP, _CAPTION_HEIGHT = 6, 18


def contact_sheet(pictures: Sequence[Array], captions: Sequence[str], columns: int = 8) -> PIL.Image.Image:
    """Equal-sized RGB pictures in a grid, each above its caption."""
    height, width = pictures[0].shape[:2]
    cell_width, cell_height = width + _GAP, height + _CAPTION_HEIGHT + _GAP
    rows = -(-len(pictures) // columns)
    sheet = PIL.Image.new("RGB", (columns * cell_width + _GAP, rows * cell_height + _GAP), "white")
    font = PIL.ImageFont.load_default(12)
    for number, (picture, caption) in enumerate(zip(pictures, captions, strict=True)):
        cell = PIL.Image.new("RGB", (width, height + _CAPTION_HEIGHT), "white")  # It clips a long caption.
        cell.paste(PIL.Image.fromarray(picture))
        PIL.ImageDraw.Draw(cell).text((0, height + 2), plain_text(caption), fill="black", font=font)
        sheet.paste(cell, (_GAP + number % columns * cell_width, _GAP + number // columns * cell_height))
    return sheet
