"""The imagewise form's mask files: `{"<instance>": COCO RLE}` for all the instances of an image."""

from __future__ import annotations

import re
from collections.abc import Callable

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.codecs.rle import decode_rle
from viewgrain.core.errors import DataError
from viewgrain.core.fields.image import Image
from viewgrain.core.text import decode_text, parse_json

# COCO's RLE strings have no quotes or braces, so this finds each entry, and only the wanted one is parsed.
_ENTRY = re.compile(r'"(\d{1,9})"\s*:\s*(?=\{)', re.ASCII)
_REMEDY = "Copy or write it again."


def mask(read: Callable[[], bytes], where: str, place: int, count: int, image: Image) -> Array:
    """Decodes the mask of instance `place` of `count`, as 0 or 255."""
    text = decode_text(data := read(), where)
    starts = {int(match[1]): match.end() for match in _ENTRY.finditer(text)}
    # If one is missing, the others may have been renumbered, so none can be trusted.
    if missing := set(range(count)) - starts.keys():
        parse_json(data, where)
        raise DataError(where, f"it has no mask for instance {min(missing)} of the {count} in gt.json", _REMEDY)
    rle = parse_json(text[starts[place] : text.find("}", starts[place]) + 1 or None].encode(), where)
    try:
        is_set = decode_rle(rle)
    except (KeyError, TypeError, ValueError) as error:
        detail = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise DataError(where, f"the mask of instance {place} is not COCO RLE ({detail})", _REMEDY) from None
    if is_set.shape != image.size:
        cause = f"the mask of instance {place} has the size {list(is_set.shape)}, and its picture {list(image.size)}"
        raise DataError(where, cause, "Write it again, with the picture's height and width.")
    return is_set * np.uint8(255)
