"""Sources made from other sources: joins, subsets, and records doubled by mirroring."""

from __future__ import annotations

import bisect
import copy
import functools
import itertools
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import xxhash

from viewgrain.core.arrays import Array
from viewgrain.core.fields.camera import Camera
from viewgrain.core.fields.clip import first_of
from viewgrain.core.view import View
from viewgrain.core.warp import Warp
from viewgrain.grain_sources.catalog import Catalog, renumbering
from viewgrain.grain_sources.source import CatalogSource, Source, label_of


class _Runs:
    """A sequence of record indices, stored compactly as runs of consecutive ones."""

    def __init__(self, starts: npt.ArrayLike, lengths: npt.ArrayLike) -> None:
        self._firsts = np.cumsum(np.append(0, lengths), dtype=np.int64)
        self._shifts = np.asarray(starts, np.int64) - self._firsts[:-1]

    @classmethod
    def of(cls, numbers: Array) -> _Runs:
        firsts = np.flatnonzero(np.diff(numbers, prepend=-2) != 1)
        return cls(numbers[firsts], np.diff(firsts, append=len(numbers)))

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def at(self, places: Any) -> Any:
        """Returns the record indices at these positions in the sequence."""
        return places + self._shifts[self._firsts.searchsorted(places, "right") - 1]

    def whole(self) -> Array:
        return np.asarray(self.at(np.arange(len(self))))


class Selection(CatalogSource):
    """Chosen rows of several sources joined end to end. Row numbers past the last part stand for mirror images.

    A selection of a selection is flattened, so a read maps its index only once. The catalog and the fingerprint still
    follow the chain of parents step by step, because saved iterator states hold the fingerprint.
    """

    def __init__(self, parts: Sequence[CatalogSource], split_names: Sequence[str | None]) -> None:
        self._parts, self._split_names = tuple(parts), tuple(split_names)
        self._starts = list(itertools.accumulate(map(len, parts), initial=0))
        self._length = self._starts[-1]
        self._rows: _Runs | None = None
        self._parent: CatalogSource | None = None
        self._kept: _Runs | None = None  # Indices in the parent. None means all records and their mirror images.
        self._has_mirrors = False
        self._label_maps: Sequence[Array | None] = [None] * len(parts)

    @property
    def repr_name(self) -> str:
        return "Joined" if self._parent is None else "Doubled" if self._kept is None else "Subset"

    @property
    def stores_mirrors(self) -> bool:  # type: ignore[override]
        return self._parent is None

    def describe(self) -> Catalog:
        if self._parent is None:
            has_labels = any("labels" in part.catalog.columns for part in self._parts)
            return Catalog.concat(
                [_as_part(p, n, has_labels) for p, n in zip(self._parts, self._split_names, strict=True)]
            )
        catalog = self._parent.catalog
        return catalog.doubled() if self._kept is None else catalog.take(len(self), self._kept.at)

    @functools.cached_property
    def fingerprint(self) -> str:
        if self._parent is None:
            return super().fingerprint
        change = b"mirrored" if self._kept is None else self._kept.whole().astype("<i8").tobytes()
        return fingerprint_after(self._parent, change)

    def __len__(self) -> int:
        return self._length

    def _locate(self, index: int) -> tuple[int, int, int]:
        """Returns a record's part number, its index in that part, and 1 if it is mirrored or else 0."""
        mirrored, index = divmod(index if self._rows is None else int(self._rows.at(index)), self._starts[-1])
        number = bisect.bisect_right(self._starts, index) - 1
        return number, index - self._starts[number], mirrored

    def read(self, index: int) -> View:
        number, inner, mirrored = self._locate(index)
        part, table = self._parts[number], self._label_maps[number]
        if mirrored:
            view = part.read(len(part) + inner) if part.stores_mirrors else _mirror_image(part.read(inner))
        else:
            view = part.read(inner)
        return view if table is None or label_of(view) < 0 else view.replace(label=table[label_of(view)])

    def name(self, index: int) -> str:
        number, inner, mirrored = self._locate(range(len(self))[index])
        split = self._split_names[number]
        return (f"{split}/" if split else "") + self._parts[number].name(inner) + " (mirrored)" * mirrored

    def read_rows(self, indices: Array) -> dict[str, Any] | None:
        mirrored, rows = np.divmod(indices if self._rows is None else self._rows.at(indices), self._starts[-1])
        number = bisect.bisect_right(self._starts, rows.min()) - 1
        part, is_in_one = self._parts[number], rows.max() < self._starts[number + 1]
        if is_in_one and self._label_maps[number] is None and (part.stores_mirrors or not mirrored.any()):
            return part.read_rows(rows - self._starts[number] + mirrored * len(part))
        return super().read_rows(indices)

    def only(self, fields: Collection[str]) -> CatalogSource:
        parts = tuple(part.only(fields) for part in self._parts)
        if parts == self._parts or self._has_mirrors:  # Mirroring needs the image field.
            return self
        narrow = copy.copy(self)
        narrow._parts = parts
        return narrow


def joined(parts: Sequence[CatalogSource], split_names: Sequence[str | None]) -> CatalogSource:
    """Joins `parts` end to end. A part that has no splits of its own becomes the split given in `split_names`."""
    selection = Selection(parts, split_names)
    selection._label_maps = [renumbering(part.class_names, selection.class_names) for part in parts]
    return selection


def subset(source: CatalogSource, kept: Sequence[range] | Array) -> CatalogSource:
    """Returns a source of the records in these ranges, or at these indices."""
    if isinstance(kept, np.ndarray):
        return _selected(source, _Runs.of(kept))
    if list(kept) == [range(len(source))]:
        return source
    return _selected(source, _Runs([span.start for span in kept], list(map(len, kept))))


def doubled(source: CatalogSource) -> CatalogSource:
    """Returns a source of all the records, followed by the mirror image of each."""
    selection = _selected(source, None)
    selection._has_mirrors = True
    selection.read(len(source))  # Fails early if these records cannot be mirrored.
    return selection


def has_mirrors(source: object) -> bool:
    """Returns whether any record of `source` may be a mirror image."""
    if isinstance(source, Selection):
        return source._has_mirrors or any(map(has_mirrors, source._parts))
    return isinstance(source, CatalogSource) and has_mirrors(vars(source).get("inner"))


def originals(source: CatalogSource, numbers: Array) -> CatalogSource | None:
    """Returns the source as it was before mirroring.

    Returns None unless the second half of the records at `numbers` are the mirror images of the first half.
    """
    if not isinstance(source, Selection):
        return originals(vars(source)["inner"], numbers) if has_mirrors(source) else None
    if not source._has_mirrors and len(source._parts) == 1 and source._rows is not None:  # A subset of a wrapper.
        return originals(source._parts[0], source._rows.at(numbers))
    rows, half = numbers if source._rows is None else source._rows.at(numbers), len(numbers) // 2
    if not (source._has_mirrors and np.array_equal(rows[:half] + source._starts[-1], rows[half:])):
        return None
    while isinstance(source, Selection) and source._has_mirrors and source._parent is not None:
        source = source._parent
    return source


def _selected(source: CatalogSource, kept: _Runs | None) -> Selection:
    """Returns the `kept` records of `source`. If `kept` is None, returns all of them and then their mirror images."""
    selection, earlier = Selection([source], [None]), None
    if isinstance(source, Selection) and (kept is not None or not source._has_mirrors):
        selection, earlier = Selection(source._parts, source._split_names), source._rows
        selection._label_maps, selection._has_mirrors = source._label_maps, source._has_mirrors
    if earlier is None:
        selection._rows = kept
    elif kept is None:
        selection._rows = _Runs.of(np.append(earlier.whole(), earlier.whole() + selection._length))
    else:
        selection._rows = _Runs.of(earlier.at(kept.whole()))
    selection._parent, selection._kept = source, kept
    selection._length = 2 * len(source) if kept is None else len(kept)
    return selection


def _as_part(part: CatalogSource, split: str | None, others_have_labels: bool) -> Catalog:
    """Returns a part's catalog for joining: with its split, and labels of -1 if only other parts have labels."""
    catalog = part.catalog

    def labels(rows: Array) -> Array | None:
        listed = catalog.column("labels", rows)
        return np.full(len(rows), -1, np.int32) if listed is None and label_of(part.read(0)) < 0 else listed

    splits = catalog.splits or ({split: [range(len(part))]} if split else {})
    return catalog.amended(splits=splits, columns={"labels": labels} if others_have_labels else {})


def _mirror_image(view: View) -> View:
    if any(isinstance(first_of(field), Camera) for field in view.fields.values()):
        raise ValueError("xflip=True would mirror views that have a camera. Leave it out.")
    if view.main_raster is None or "moments" in view or "latent" in view:
        raise ValueError(
            "xflip=True needs pictures alone: a mirrored latent is not the latent of the mirrored picture. "
            "If the second half of a latent LMDB holds the mirrors, pass stored_flips=True."
        )
    return view.warped(Warp.mirror(view.size))


def fingerprint_after(source: Source, change: bytes) -> str:
    """Returns the fingerprint of a source that is derived from `source` by `change`."""
    return xxhash.xxh3_64_hexdigest(source.fingerprint.encode() + change)
