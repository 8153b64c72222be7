"""The files that give a layout away, found in one cached pass, so that detection stays quick on millions of names."""

from __future__ import annotations

import re

from viewgrain.core.arrays import Array
from viewgrain.grain_sources.files.index_cache import pack_text, unpack_text
from viewgrain.grain_sources.layouts.images.pictures import is_paperwork
from viewgrain.grain_sources.stores.store import Store

PATTERNS = {
    "table": re.compile(r"[^/]*\.(txt|csv|tsv)", re.IGNORECASE),
    "intrinsics": re.compile(r"(.*/)?intrinsics\.txt"),
    "pose": re.compile(r"(.*/)?pose/[^/]+\.txt"),
    "transforms": re.compile(r"(.*/)?transforms(?:_(\w+))?\.json"),
    "view folder": re.compile(r"(.*/)?(\d{5})/\2\.json"),
    "colmap": re.compile(r"(.*/)?cameras\.(bin|txt)"),
    "clip": re.compile(r"(.*/)?([^/]+)\.txt"),
}
_KEPT = 9


def found(store: Store, kind: str) -> list[str]:
    """The first few names of that kind."""

    def build() -> dict[str, Array]:
        names: dict[str, list[str]] = {kind: [] for kind in PATTERNS}
        for name in store.names:
            if name[-4:].lower() in (".txt", ".csv", ".tsv", "json", ".bin") and not is_paperwork(name):
                for kind, pattern in PATTERNS.items():
                    if len(names[kind]) < _KEPT and pattern.fullmatch(name):
                        names[kind].append(name)
        return {"names": pack_text(names)}

    names: list[str] = unpack_text(store._cached("markers", build)["names"])[kind]
    return names


def matching(store: Store, kind: str) -> list[re.Match[str]]:
    """Every name of that kind. The first group is its folder, with the slash, or None at the top."""
    return list(filter(None, map(PATTERNS[kind].fullmatch, store.names)))
