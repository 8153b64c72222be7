"""Splits from lists of pictures, such as Food-101's `meta/train.txt`."""

from __future__ import annotations

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.errors import warn
from viewgrain.grain_sources.catalog import spans_of
from viewgrain.grain_sources.files.index_cache import pack_text, unpack_text
from viewgrain.grain_sources.files.names import is_picture
from viewgrain.grain_sources.layouts.markers import Marker
from viewgrain.grain_sources.layouts.pictures import roles
from viewgrain.grain_sources.layouts.text import decode_text
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.stores.store import Store

_LISTS = Marker(r"([^/]+/){0,2}(train|trainval|val|valid|validation|test)\.txt", ".txt")


def read(store: Store, source: Source) -> tuple[dict[str, list[range]], list[int]]:
    """Returns the splits, and the positions in `store` of the lists that define them."""
    if not (files := _LISTS.first(store)):
        return {}, []
    index = store.cached_from_files(
        "split lists", lambda: _build(store, source, files), f"{source.layout} {len(source)}"
    )
    for warning in unpack_text(index["warnings"]):
        warn(store.path, warning)
    splits = {name: [range(*span) for span in spans] for name, spans in unpack_text(index["splits"]).items()}
    return splits, index["used"].tolist()


def _spellings(name: str) -> list[str]:
    """Returns the ways in which a list may name a picture: `a/b/7.jpg` gives `a/b/7`, `b/7` and `7`."""
    parts = (name.rpartition(".")[0] if is_picture(name) else name).replace("\\", "/").split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _build(store: Store, source: Source, files: list[str]) -> dict[str, Array]:
    records: dict[str, int | None] = {}
    for index in range(len(source)):
        for spelling in _spellings(source.name(index)):
            records[spelling] = None if spelling in records else index

    def record_of(line: str) -> int | None:
        return next((records[each] for each in _spellings(line) if each in records), None)

    splits, used, warnings, names = {}, [], [], list(map(roles.stem, files))
    for file, name in zip(files, names, strict=True):
        lines = list(filter(None, map(str.strip, decode_text(store.read(file)).splitlines())))
        found = list(map(record_of, lines))
        # The labels after the names are not read, so such a list gives a split but stays unexplained.
        has_labels = 2 * found.count(None) >= len(lines)
        found = [record_of(line.split()[0]) for line in lines] if has_labels else found
        listed = [index for index in found if index is not None]
        if 2 * len(listed) > len(lines) and names.count(name) == 1:
            splits[name] = [(span.start, span.stop) for span in spans_of(np.isin(np.arange(len(source)), listed))]
            used += [] if has_labels else [store.position(file)]
            if None in found:
                example = lines[found.index(None)]
                warnings.append(f"{found.count(None):,} line(s) of {file} match no single record, such as {example!r}.")
    positions = np.array(list(map(store.position, files)))
    return {
        "splits": pack_text(splits),
        "warnings": pack_text(warnings),
        "used": np.array(used, np.int64),
        "files": positions,
    }
