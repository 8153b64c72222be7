"""Finds the files that identify layouts in one cached pass, so that detection stays quick on millions of names."""

from __future__ import annotations

import itertools
import re
import weakref
from collections.abc import Iterator, Mapping

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.grain_sources.files.index_cache import pack_text, unpack_text
from viewgrain.grain_sources.layouts.text import is_paperwork
from viewgrain.grain_sources.stores.store import Store

_KEPT = 9
_markers: list[Marker] = []
_firsts: weakref.WeakKeyDictionary[Store, dict[str, list[str]]] = weakref.WeakKeyDictionary()


class Marker:
    """The file names that match `pattern` and have one of `endings`. Only an ending's last eight bytes count."""

    def __init__(self, pattern: str, *endings: str) -> None:
        self._pattern, self._endings = re.compile(pattern), endings
        _markers.append(self)

    def first(self, store: Store) -> list[str]:
        """Returns the first few matching names."""
        if self._pattern.pattern not in (known := _firsts.get(store, {})):
            markers = {marker._pattern.pattern: marker for marker in _markers}
            index = store.cached("markers", lambda: _first_of_each(store, markers), repr(sorted(markers)))
            known = _firsts[store] = unpack_text(index["names"])
        return list(known[self._pattern.pattern])

    def every(self, store: Store) -> list[re.Match[str]]:
        return list(self._among(store, np.arange(len(store.names))))

    def _among(self, store: Store, positions: Array) -> Iterator[re.Match[str]]:
        names = map(store.names.__getitem__, positions[store.names.ending_with(self._endings, positions)].tolist())
        return filter(None, map(self._pattern.fullmatch, names))


def _first_of_each(store: Store, markers: Mapping[str, Marker]) -> dict[str, Array]:
    positions = np.flatnonzero(store.names.ending_with({end for each in markers.values() for end in each._endings}))
    names = {}
    for key, marker in sorted(markers.items()):
        found = (match[0] for match in marker._among(store, positions) if not is_paperwork(match[0]))
        names[key] = list(itertools.islice(found, _KEPT))
    return {"names": pack_text(names)}
