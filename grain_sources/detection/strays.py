"""Warns of masks and depth that a layout has read as photos."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from viewgrain.core.errors import DataError
from viewgrain.core.fields.image import Image
from viewgrain.grain_sources.files.names import is_picture
from viewgrain.grain_sources.layouts import masks
from viewgrain.grain_sources.layouts.pictures import roles
from viewgrain.grain_sources.layouts.pictures.doubts import pictures_called
from viewgrain.grain_sources.layouts.pictures.pairing import PARTNERS
from viewgrain.grain_sources.source import Source, spread
from viewgrain.grain_sources.stores.store import Store

LAYOUTS = ("pictures", "class_folders", "captions", "label_file", "webdataset")
"""The layouts that would read a mask as a record of its own."""
_MOST_PARTS, _MOST_NAMES, _MOST_READ = 16, 128, 3
_WITH_SUFFIX = re.compile(r"(.+)[-_.][^-_./]+")


class _Record(NamedTuple):
    source: Source
    number: int
    role: str | None
    name: str


def doubts(parts: Sequence[tuple[Store, Source]]) -> Iterator[str]:
    """Yields a warning if sampled records are named like masks or depth, and their pixels confirm it.

    Names are checked first, so that no picture of an ordinary dataset is read.
    """
    parts = [parts[i] for i in spread(len(parts), _MOST_PARTS)]
    suspects, others = list[_Record](), list[_Record]()
    for store, source in parts:
        above = store.path.removeprefix(store.top.path).lstrip(": /")
        firsts = spread(len(source), _MOST_NAMES // 2 // len(parts))
        for index in sorted({*firsts, *(first + 1 for first in firsts[:-1])}):
            name = source.name(index)
            bare = name.rpartition(".")[0] if is_picture(name) else name
            role = roles.of_file(f"{above}/{bare}.")
            is_suspect = role in PARTNERS or _extends_another(store, bare)
            (suspects if is_suspect else others).append(_Record(source, index, role, f"{above}/{name}".lstrip("/")))
    if not (suspects and others):
        return
    for suspect in (suspects[i] for i in spread(len(suspects), _MOST_READ)):
        # If the other pictures look drawn too, this one proves nothing.
        if _is_no_photo(suspect) and not _is_no_photo(others[len(others) // 2]._replace(role=suspect.role)):
            yield (
                f"Records such as {suspect.name!r} look like masks or depth, not like photos. "
                "Named as images/7.jpg and masks/7.png, they are read as pairs; root= opens one folder."
            )
            return


def _extends_another(store: Store, bare: str) -> bool:
    match = _WITH_SUFFIX.fullmatch(bare)
    return bool(match and pictures_called(store, match[1]))


def _is_no_photo(record: _Record) -> bool:
    with contextlib.suppress(DataError):
        if isinstance(image := record.source[record.number].fields.get("image"), Image):
            values = masks.decoded(image.data)
            is_depth = values.itemsize > 1 or (record.role == roles.DEPTH and masks.is_grey(values))
            return is_depth or masks.looks_drawn(values)
    return False
