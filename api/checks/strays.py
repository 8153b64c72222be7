"""Masks and depth that were read as photos, which only their pixels give away."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import numpy as np

from viewgrain.core.errors import DataError
from viewgrain.core.fields.image import Image
from viewgrain.grain_sources.source import Source, spread

_SAMPLES, _MOST_DRAWN_LEVELS = 32, 32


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
