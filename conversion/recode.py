"""Shrinks and re-encodes records on their way into a shard. By default it only checks that they decode."""

from __future__ import annotations

import io
from dataclasses import dataclass
from typing import Any

import cv2
import imagecodecs
import numpy as np
import PIL.Image

from viewgrain.core.arrays import BLACK, WHITE, Array
from viewgrain.core.codecs.jpeg import Jpeg
from viewgrain.core.codecs.zstd import Zstd
from viewgrain.core.fields.clip import Clip
from viewgrain.core.fields.image import Image
from viewgrain.core.fields.raster import Raster
from viewgrain.core.nesting import each_typed
from viewgrain.core.view import View
from viewgrain.core.warp import Warp

_SHRUNK_JPEG_QUALITY = 95
_TILE_WIDTH = 48


@dataclass(frozen=True)
class Recode:
    max_side: int | None = None
    quality: int | None = None
    codec: str | None = None

    def __post_init__(self) -> None:
        if self.max_side is not None and self.max_side < 1:
            raise ValueError(f"max_side must be at least 1; got {self.max_side}.")
        if self.quality is not None and not 1 <= self.quality <= 100:
            raise ValueError(f"quality must be from 1 to 100; got {self.quality}.")
        if self.codec not in (None, "zstd"):
            raise ValueError(f"codec must be 'zstd' or None; got {self.codec!r}.")

    @property
    def is_lossless(self) -> bool:
        return self.max_side is None and self.quality is None

    def apply(self, view: View) -> View:
        """Returns the view to store, which is `view` itself if nothing changes."""
        view.verify()
        stored = view
        if self.max_side and view.main_raster and max(view.size) > self.max_side:
            height, width = (max(1, round(side * self.max_side / max(view.size))) for side in view.size)
            stored = view.warped(Warp.resize(view.size, (height, width)))
        fields = {name: each_typed(field, self._field) for name, field in stored.fields.items()}
        return view if all(fields[name] is field for name, field in view.fields.items()) else View.of(fields)

    def _field(self, field: Any) -> Any:
        if isinstance(field, Clip):
            return field.mapped(self._field).held()
        if isinstance(field, Raster) and field.is_only_mirrored:  # A mirror is stored as a flag.
            plain = field.replace(pending=None)
            recoded = self._field(plain)
            return field if recoded is plain else recoded.replace(pending=field.pending)
        if isinstance(field, Image):
            return self._image(field)
        if not isinstance(field, Raster) or not (field.pending or self.codec or field.is_unpacked):
            return field
        values = field.samples() if field.pending is None else field.unscaled().whole()
        return field.holding(Zstd.encode(values) if values.ndim <= 3 and values.size else values)

    def _image(self, image: Image) -> Image:
        was_jpeg = isinstance(image.picture(), Jpeg)
        if image.pending is None and self.quality is None:
            # A JPEG is kept: as raw pixels it is ten times the size, and large ones decode at reduced scale.
            if self.codec is None or was_jpeg:
                return image
            return image.holding(Zstd.encode(image.samples(), image.picture().orientation))

        pixels = _rendered(image, has_alpha=not was_jpeg and image.samples().shape[2:] in ((2,), (4,)))
        quality = self.quality or (_SHRUNK_JPEG_QUALITY if was_jpeg and self.max_side else None)
        if quality is None or pixels.shape[2] == 4:
            return image.holding(Zstd.encode(pixels) if self.codec else bytes(imagecodecs.png_encode(pixels)))
        data = _jpeg(pixels, quality)
        gains_nothing = was_jpeg and image.pending is None and len(data) >= len(image.data)
        return image if gains_nothing else image.holding(data)


def _jpeg(pixels: Array, quality: int) -> bytes:
    """Encodes a JPEG with restart markers that cut it into a grid, so that a crop decodes only its own tiles."""
    subsampling, block = ("4:4:4", 8) if quality > 90 else ("4:2:0", 16)
    across = -(-pixels.shape[1] // block)
    divisors = (count for count in range(1, across + 1) if across % count == 0)
    interval = min(divisors, key=lambda count: abs(count * block - _TILE_WIDTH))
    file = io.BytesIO()
    PIL.Image.fromarray(pixels).save(
        file, "JPEG", quality=quality, subsampling=subsampling, restart_marker_blocks=interval
    )
    return file.getvalue()


def _rendered(image: Image, has_alpha: bool) -> Array:
    """Returns the picture with its pending warp applied: RGB, or RGBA if any of it is transparent."""
    if not has_alpha:
        return image.whole()
    # Over black it is premultiplied, and over white it is lighter by exactly its transparency.
    dark, light = (image.replace(background=colour).whole() for colour in (BLACK, WHITE))
    alpha = 255 - cv2.subtract(light, dark)[..., 1]
    return dark if alpha.min() == 255 else cv2.cvtColor(np.dstack([dark, alpha]), cv2.COLOR_mRGBA2RGBA)
