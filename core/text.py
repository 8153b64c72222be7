"""Text and JSON from a user's files."""

from __future__ import annotations

import json
from typing import Any

from viewgrain.core.decompressing import decompressed
from viewgrain.core.errors import DataError
from viewgrain.core.limits import MAX_JSON_BYTES


def decode_text(data: bytes, where: str, encoding: str | None = None) -> str:
    """Decodes UTF-8, or UTF-16 as Windows saves it. A short file does not show its code page, so none is guessed.

    `encoding` is for the files that are not Unicode, since one dataset often has both kinds.
    """
    codec = json.detect_encoding(data)
    try:
        # Bytes below 128 are valid UTF-8 whatever they stand for, as in ISO-2022-JP.
        return data.decode(encoding if encoding and codec == "utf-8" and not _is_beyond_ascii(data) else codec)
    except UnicodeError as error:
        remedy = "Pass encoding= with the name of its code page, such as 'cp1252', or save it as UTF-8."
        raise DataError(where, f"it is not {encoding or 'Unicode'} text ({error})", remedy) from None


def _is_beyond_ascii(data: bytes) -> bool:
    """Returns whether `data` is valid UTF-8 with more than ASCII in it, as text in a code page hardly ever is."""
    try:
        return not data.decode().isascii()
    except UnicodeError:
        return False


def parse_json(data: bytes, where: str, encoding: str | None = None, **options: Any) -> Any:
    """Parses JSON, which may be gzipped. `options` are those of `json.loads`."""
    data = decompressed(data, where) if data.startswith(b"\x1f\x8b") else data
    if len(data) > MAX_JSON_BYTES:
        raise DataError(where, f"it holds over {MAX_JSON_BYTES:,} bytes, the limit for JSON", "Divide it.")
    try:
        return json.loads(decode_text(data, where, encoding), **options)
    except (ValueError, RecursionError) as error:
        raise DataError(where, f"it is not valid JSON ({error})", "Correct it, or copy it again.") from None
