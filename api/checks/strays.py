"""Pictures of the wrong type: masks and depth that were read as photos, and files that were left as bytes."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from viewgrain.core.codecs import is_encoded_picture
from viewgrain.core.errors import DataError
from viewgrain.core.fields.image import Image
from viewgrain.core.nesting import typed_in
from viewgrain.grain_sources.files.names import is_picture
from viewgrain.grain_sources.source import Source, spread

_SAMPLES, _MOST_DRAWN_LEVELS = 32, 32


def undecoded(fields: Mapping[str, Any]) -> Iterator[str]:
    """Yields a sentence for each picture's file or path in a record that has no typed field."""
    for name, value in () if typed_in(fields.values()) else fields.items():
        is_path = isinstance(value, str | os.PathLike) and is_picture(os.fspath(value))
        if is_path or (isinstance(value, bytes) and is_encoded_picture(value)):
            yield f"{name!r} has no type, so its pictures were not decoded. Name it in transforms.AsView."


def oddities(source: Source) -> Iterator[str]:
    """Yields a sentence if some sampled pictures have few levels or over 8 bits, and others are like photos."""
    is_photo = {}
    # A photo and its mask may alternate.
    for index in {min(first + step, len(source) - 1) for first in spread(len(source), _SAMPLES) for step in (0, 1)}:
        with contextlib.suppress(DataError):
            if isinstance(image := source.read(index).fields.get("image"), Image):
                samples = image.samples()
                is_photo[index] = samples.itemsize == 1 and len(np.unique(samples)) > _MOST_DRAWN_LEVELS
    if any(is_photo.values()) and (others := sorted(index for index in is_photo if not is_photo[index])):
        yield (
            f"{len(others)} of {len(is_photo)} sampled records, such as {source.name(others[0])!r}, have few levels "
            "or over 8 bits, unlike the rest. They may be masks or depth."
        )
