"""Tells which of the text files beside a dataset's records only describe the dataset."""

from __future__ import annotations

import re

from viewgrain.grain_sources.stores.lmdb import METADATA_KEYS

_PAPERWORK = re.compile(
    r"(readme|licen[cs]e|copying|citation|credits)((\.\w+)?\.(txt|md|rst|cff|html|pdf))?", re.IGNORECASE
)


def is_paperwork(name: str) -> bool:
    """Returns whether a file or key only describes the dataset, like a README or a licence."""
    return name in METADATA_KEYS or _PAPERWORK.fullmatch(name) is not None
