"""The files that give a layout away, found in one cached pass, so that detection stays quick on millions of names."""

from __future__ import annotations

import json
import re

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.grain_sources.files.index_cache import pack_text, unpack_text
from viewgrain.grain_sources.layouts.images.pictures import is_paperwork
from viewgrain.grain_sources.stores.store import Store

_KEPT = 9
_markers: list[Marker] = []


class Marker:
    """Names that fit `pattern` and have one of `extensions`."""

    def __init__(self, pattern: str, *extensions: str) -> None:
        self._pattern, self._extensions = re.compile(pattern), extensions
        _markers.append(self)

    def first(self, store: Store) -> list[str]:
        """The first few such names."""
        markers = {marker._pattern.pattern: marker for marker in _markers}
        extensions = tuple({extension for marker in _markers for extension in marker._extensions})

        def build() -> dict[str, Array]:
            names: dict[str, list[str]] = {key: [] for key in sorted(markers)}
            for name in map(store.names.__getitem__, np.flatnonzero(store.names.ending_with(extensions)).tolist()):
                if not is_paperwork(name):
                    for key, marker in markers.items():
                        if len(names[key]) < _KEPT and marker._pattern.fullmatch(name):
                            names[key].append(name)
            return {"names": pack_text(names)}

        index = store.cached("markers", build, repr(sorted(markers)))
        return list(unpack_text(index["names"])[self._pattern.pattern])

    def every(self, store: Store) -> list[re.Match[str]]:
        return list(filter(None, map(self._pattern.fullmatch, store.names)))


def is_json(text: bytes) -> bool:
    """A marker that is not counts as found, so that its dataset does not pass for plain pictures."""
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
