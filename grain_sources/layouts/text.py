"""The text files beside a dataset's records: decoding them, and telling which only describe the dataset."""

from __future__ import annotations

import codecs
import contextlib
import re

from viewgrain.grain_sources.stores.lmdb import METADATA_KEYS

_PAPERWORK = re.compile(
    r"(readme|licen[cs]e|copying|citation|credits)((\.\w+)?\.(txt|md|rst|cff|html|pdf))?", re.IGNORECASE
)


def is_paperwork(name: str) -> bool:
    """Returns whether a file or key only describes the dataset, like a README or a licence."""
    return name in METADATA_KEYS or _PAPERWORK.fullmatch(name) is not None


def decode_text(data: bytes) -> str:
    """Decodes UTF-8, or what Windows tools save: UTF-16 with a byte order mark, or code page 1252."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    with contextlib.suppress(UnicodeDecodeError):
        return data.decode("utf-8-sig")
    return data.decode("cp1252", errors="replace")
