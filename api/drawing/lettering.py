"""Fonts for names from a dataset, which may be in any script. Pillow's own has little more than ASCII."""

from __future__ import annotations

import contextlib
import functools
import subprocess
from collections.abc import Iterator
from typing import Any

import PIL.ImageFont

from viewgrain.core.errors import plain_text

_WIDE_FONTS = "DejaVuSans.ttf", "Arial Unicode.ttf"
_IN_NO_FONT = "\U0010fffd"


@functools.lru_cache(maxsize=1024)
def lettered(text: str, size: int) -> tuple[str, Any]:
    """Returns the text on one line, and a font that has its characters. If the machine has none, they are escaped."""
    text = plain_text(text)
    unusual = sorted(character for character in set(text) if not character.isascii())
    for font in _fonts(size, unusual):
        if all(_glyph(font, character) != _glyph(font, _IN_NO_FONT) for character in unusual):
            return text, font
    return text.encode("ascii", "backslashreplace").decode(), _font(None, size)


def _fonts(size: int, characters: list[str]) -> Iterator[Any]:
    yield from filter(None, (_font(name, size) for name in (None, *_WIDE_FONTS)))
    pattern = ":charset=" + " ".join(f"{ord(character):x}" for character in characters)
    try:
        file = subprocess.run(["fc-match", "--format=%{file}", pattern], capture_output=True, timeout=20).stdout
    except (OSError, subprocess.TimeoutExpired):  # There is no fontconfig.
        return
    yield from filter(None, [_font(file, size)])


@functools.cache
def _font(name: str | bytes | None, size: int) -> Any:
    with contextlib.suppress(OSError):
        return PIL.ImageFont.load_default(size) if name is None else PIL.ImageFont.truetype(name, size)
    return None


def _glyph(font: Any, character: str) -> bytes:
    return bytes(font.getmask(character))
