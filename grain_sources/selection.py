"""Sources made from other sources: joins, subsets, and records doubled by mirroring."""

from __future__ import annotations

import bisect
import contextlib
import copy
import functools
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.core.fields.camera import Camera
from viewgrain.core.fields.clip import first_of
from viewgrain.core.fields.instances import Instances
from viewgrain.core.fields.mask import Mask, ignored_among
from viewgrain.core.nesting import typed_in
from viewgrain.core.runs import Runs
from viewgrain.core.view import View, mirror_image
from viewgrain.grain_sources import digests
from viewgrain.grain_sources.catalog import ANNOTATED, NAMES, SIZES, Catalog, renumbering
from viewgrain.grain_sources.source import Source, label_of, probed, sizes_at


class _Joined(Source):
    stores_mirrors = True  # Each part is asked for its own.

    def __init__(self, parts: Sequence[Source], split_names: Sequence[str | None]) -> None:
        self._parts, self._split_names = tuple(parts), tuple(split_names)
        self._starts = list(itertools.accumulate(map(len, parts), initial=0))
        self._label_maps = [renumbering(part.class_names, self.class_names) for part in parts]
        self._ignored = ignored_among(len(self.class_names))

    def describe(self) -> Catalog:
        has_labels = any("labels" in part.catalog.columns for part in self._parts)
        catalogs = [_as_part(p, n, has_labels) for p, n in zip(self._parts, self._split_names, strict=True)]
        return Catalog.concat(_with_annotation_facts(self._parts, catalogs))

    def __len__(self) -> int:
        return self._starts[-1]

    def _locate(self, index: int) -> tuple[int, int]:
        """Returns a record's part number, and its index in that part. Mirror images come after all records."""
        mirrored, index = divmod(index, self._starts[-1])
        number = bisect.bisect_right(self._starts, index) - 1
        return number, index - self._starts[number] + (len(self._parts[number]) if mirrored else 0)

    def read(self, index: int) -> View:
        number, inner = self._locate(index)
        part, table = self._parts[number], self._label_maps[number]
        view = part.read(inner) if index < self._starts[-1] else _mirror_image(part, inner)
        return view if table is None else self._relabelled(view, table, part.catalog.about)

    def _relabelled(self, view: View, table: Array, about: Mapping[str, Any]) -> View:
        def relabelled(objects: Instances) -> Instances:
            if (label := objects.labels.max(initial=0)) >= len(table) - 1:
                cause = f"an object has the label {label}, and its dataset has {len(table) - 1} classes"
                raise DataError(objects.origin or "data in memory", cause, "Correct it, or name its class.")
            return objects.relabelled(table)

        changes = {name: table[view[name]] for name in about.get("class_fields", ()) if name in view}
        if label_of(view) >= 0:
            changes["label"] = table[label_of(view)]
        if about.get("class_masks") and isinstance(mask := view.get("mask"), Mask):
            changes["mask"] = mask.relabelled(table[:-1], self._ignored)
        return view.mapped(Instances, relabelled).amended(**changes)

    def name(self, index: int) -> str:
        number, inner = self._locate(range(len(self))[index])
        split = self._split_names[number]
        return (f"{split}/" if split else "") + self._parts[number].name(inner)

    def read_rows(self, indices: Array) -> dict[str, Any] | None:
        mirrored, rows = np.divmod(indices, len(self))
        number = bisect.bisect_right(self._starts, rows.min()) - 1
        part, is_in_one = self._parts[number], rows.max() < self._starts[number + 1]
        if is_in_one and self._label_maps[number] is None and (part.stores_mirrors or not mirrored.any()):
            return part.read_rows(rows - self._starts[number] + mirrored * len(part))
        return super().read_rows(indices)

    def only(self, fields: Collection[str]) -> Source:
        narrow = copy.copy(self)
        narrow._parts = tuple(part.only(fields) for part in self._parts)
        return self if narrow._parts == self._parts else narrow


def joined(parts: Sequence[Source], split_names: Sequence[str | None]) -> Source:
    """Joins `parts` end to end. A part that has no splits of its own becomes the split given in `split_names`."""
    return _Joined(parts, split_names)


class Selection(Source):
    """Chosen rows of one source. Row numbers past its end stand for mirror images."""

    def __init__(self, whole: Source, rows: Runs, has_mirrors: bool) -> None:
        self._whole, self._rows, self._has_mirrors = whole, rows, has_mirrors
        self._length, self._first_mirror = len(rows), len(whole)

    def describe(self) -> Catalog:
        catalog = self._whole.catalog
        if self._has_mirrors:  # A mirror image has its original's size, so it need not be read.
            catalog = catalog.amended(columns={SIZES: functools.partial(sizes_at, self._whole)}).doubled()
        return catalog.take(len(self), self._rows.__getitem__)

    def record_keys(self, indices: Array) -> Array:
        mirrored, rows = np.divmod(self._rows[indices], self._first_mirror)
        keys = self._whole.record_keys(rows)
        return np.where(mirrored, ~keys, keys)

    @functools.cached_property
    def fingerprint(self) -> str:
        return digests.of_arrays(map(self.record_keys, digests.batches_of_rows(len(self))))

    def __len__(self) -> int:
        return self._length

    def read(self, index: int) -> View:
        row = int(self._rows[index])
        return self._whole.read(row) if row < self._first_mirror else _mirror_image(self._whole, row)

    def name(self, index: int) -> str:
        mirrored, row = divmod(int(self._rows[range(len(self))[index]]), self._first_mirror)
        return self._whole.name(row) + " (mirrored)" * mirrored

    def read_rows(self, indices: Array) -> dict[str, Any] | None:
        rows = self._rows[indices]
        if self._whole.stores_mirrors or rows.max() < self._first_mirror:
            return self._whole.read_rows(rows)
        return super().read_rows(indices)

    def only(self, fields: Collection[str]) -> Source:
        if self._has_mirrors or (whole := self._whole.only(fields)) is self._whole:  # Mirroring needs the image field.
            return self
        narrow = copy.copy(self)
        narrow._whole = whole
        return narrow


def subset(source: Source, kept: Sequence[range] | Array) -> Source:
    """Returns a source of the records in these ranges, or at these indices."""
    if isinstance(kept, np.ndarray):
        is_whole, rows = np.array_equal(kept, np.arange(len(source))), Runs.of(kept)
    else:
        edges = [0, *(edge for span in kept for edge in (span.start, span.stop)), len(source)]
        is_whole, rows = edges[::2] == edges[1::2], Runs.of_spans(kept)
    if is_whole:
        return source
    if isinstance(source, Selection) and not source.is_amended:  # So that a read maps its index only once.
        return Selection(source._whole, Runs.of(source._rows[np.asarray(rows)]), source._has_mirrors)
    return Selection(source, rows, False)


def doubled(source: Source) -> Source:
    """Returns a source of all the records, followed by the mirror image of each."""
    whole, rows = source, np.arange(len(source))
    if isinstance(source, Selection) and not (source.is_amended or source._has_mirrors):
        whole, rows = source._whole, np.asarray(source._rows)
    selection = Selection(whole, Runs.of(np.append(rows, rows + len(whole))), True)
    with contextlib.suppress(DataError):  # A bad record is reported by the batch that needs it.
        selection.read(len(source) + next(probed(source))[0])  # Fails early if these records cannot be mirrored.
    return selection


def _inner(source: object) -> Source | None:
    if isinstance(source, Selection):
        return source._whole
    return vars(source).get("inner") if isinstance(source, Source) else None


def has_mirrors(source: object) -> bool:
    """Returns whether any record of `source` may be a mirror image."""
    return (isinstance(source, Selection) and source._has_mirrors) or bool(
        (inner := _inner(source)) is not None and has_mirrors(inner)
    )


def originals(source: Source, numbers: Array) -> Source | None:
    """Returns the source whose records were mirrored.

    Returns None unless the second half of the records at `numbers` are the mirror images of the first half.
    """
    if (inner := _inner(source)) is None or not has_mirrors(source):
        return None
    rows, half = source._rows[numbers] if isinstance(source, Selection) else numbers, len(numbers) // 2
    if not (isinstance(source, Selection) and source._has_mirrors):
        return originals(inner, rows)
    return inner if np.array_equal(rows[:half] + len(inner), rows[half:]) else None


def _as_part(part: Source, split: str | None, others_have_labels: bool) -> Catalog:
    """Returns a part's catalog for joining: with its split, and labels of -1 if only other parts have labels."""
    catalog = part.catalog

    def labels(rows: Array) -> Array | None:
        listed = catalog.column("labels", rows)
        has_none = listed is None and all(label_of(view) < 0 for _, view in probed(part))
        return np.full(len(rows), -1, np.int32) if has_none else listed

    def names(rows: Array) -> Array | None:
        """The split is part of the name, since each split may number its files afresh."""
        listed = catalog.column(NAMES, rows)
        return None if listed is None else listed ^ digests.of_texts([split or ""])

    columns = {"labels": labels} if others_have_labels else {}
    if catalog.splits or not split:
        return catalog.amended(columns=columns)
    columns |= {NAMES: names} if NAMES in catalog.columns else {}
    return catalog.amended(columns=columns, splits={split: [range(len(part))]})


def _with_annotation_facts(parts: Sequence[Source], catalogs: Sequence[Catalog]) -> Sequence[Catalog]:
    """Tells from a few records what only other parts state: whether a part has objects, and masks of classes."""
    columns = {name for name in ANNOTATED for catalog in catalogs if name in catalog.columns}
    has_class_masks = [bool(catalog.about.get("class_masks")) for catalog in catalogs]
    if not columns and len(set(has_class_masks)) < 2:
        return catalogs
    amended = []
    for part, catalog, has_classes in zip(parts, catalogs, has_class_masks, strict=True):
        views: list[View] = []
        if (unknown := columns - catalog.columns.keys()) or (any(has_class_masks) and not has_classes):
            with contextlib.suppress(DataError):
                views = [view for _, view in probed(part)]
        objects = [view["instances"] for view in views if isinstance(view.get("instances"), Instances)]
        has_mask = has_classes or any("mask" in view for view in views)
        has = {"has_instances": bool(objects), "has_mask": has_mask or any(each.has_masks for each in objects)}
        own = {name: np.broadcast_to(has[name], len(part)) for name in unknown}
        about = {**catalog.about, "class_masks": True} if any(has_class_masks) and not has_mask else catalog.about
        amended.append(catalog.amended(columns=own, about=about))
    return amended


def _mirror_image(source: Source, index: int) -> View:
    """Returns the mirror image of record `index - len(source)`."""
    if source.stores_mirrors:
        return source.read(index)
    view = source.read(index - len(source))
    if any(isinstance(first_of(field), Camera) for field in typed_in(view.fields.values())):
        raise ValueError("xflip=True would mirror views that have a camera. Leave it out.")
    if view.main_raster is None and any(other.main_raster for _, other in probed(source)):
        return view  # It lacks the picture that the others have, and the steps will say so.
    if view.main_raster is None or "moments" in view or "latent" in view:
        raise ValueError(
            "xflip=True needs pictures alone: a mirrored latent is not the latent of the mirrored picture. "
            "If the second half of a latent LMDB holds the mirrors, pass stored_flips=True."
        )
    return mirror_image(view)


def fingerprint_after(source: Source, change: bytes) -> str:
    """Returns the fingerprint of a source whose records are those of `source` after `change`."""
    return xxhash.xxh3_64_hexdigest(source.fingerprint.encode() + change)
