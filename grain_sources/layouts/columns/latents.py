"""MaskDiT's latent LMDB: `z-<i>` holds float32 moments, channels first, and `y-<i>` the label."""

from __future__ import annotations

import os
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from viewgrain.core import memory
from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.core.undrawn import Computed, Undrawn
from viewgrain.core.view import View
from viewgrain.grain_sources.catalog import Catalog
from viewgrain.grain_sources.files import paths
from viewgrain.grain_sources.layouts import values
from viewgrain.grain_sources.layouts.columns import numbered_keys
from viewgrain.grain_sources.layouts.columns.numbered_keys import ABSENT
from viewgrain.grain_sources.layouts.layout import Evidence, Layout
from viewgrain.grain_sources.source import Source, spread
from viewgrain.grain_sources.stores.lmdb import DATA_FILE, LmdbStore
from viewgrain.grain_sources.stores.store import Store

_CACHED_BYTES = 2**22
_PROBES = 5


def detect(store: Store) -> bool:
    return "z-0" in store.names or ("z-1" in store.names and "y-0" in store.names)


def open(
    store: Store,
    *,
    shape: Sequence[int] | None = None,
    features: str | os.PathLike[str] | None = None,
    stored_flips: bool = False,
) -> Source:
    """Takes these options of `vg.open`.

    Args:
        shape: (channels, height, width) as stored. By default 8 channels on a square.
        features: The path of the matching LMDB of `feat-<i>`, or of the folder of its splits.
        stored_flips: The second half holds the mirrors of the first. They are then served only with `xflip`.
    """
    moments = _Family(store, "z")
    moments.shape = values.latent_shape(moments.usual_size(), shape, store.where("z-0"))
    fields = {"moments": moments}
    labels = moments.index["labels"]
    if features is not None:
        same_split = (path := paths.given(features)).child(os.path.basename(store.path))
        beside = LmdbStore(same_split if same_split.child(DATA_FILE).is_file() else path)
        fields["feature"] = feature = _Family(beside, "feat")
        feature.shape = (feature.usual_size() // 4,)
        if not _agree(feature.index["labels"][: len(labels)], labels):
            raise DataError(beside.path, f"its labels are not those of {store.path}", "Give the matching features.")
    if stored_flips and not _agree(labels[: len(labels) // 2], labels[len(labels) // 2 :]):
        raise DataError(store.path, "its halves differ in labels, so it holds no flips", "Leave stored_flips out.")
    return _Latents(fields, stored_flips)


def _agree(one: Array, other: Array) -> bool:
    """Compares two lists of labels wherever both have one."""
    return len(one) == len(other) and bool(((one == other) | (np.minimum(one, other) < 0)).all())


class _Family:
    """The float32 values under `<prefix>-<i>`, and the labels beside them."""

    shape: tuple[int, ...]

    def __init__(self, store: Store, prefix: str) -> None:
        self.store, self._pattern = store, f"{prefix}-#"
        self.index = store.cached(f"latents {prefix}", self._build)

    def _build(self) -> dict[str, Array]:
        store = self.store
        found = numbered_keys.families(store) or {}
        if not {self._pattern, "y-#"} <= found.keys():
            raise DataError(store.path, f"its keys are not {self._pattern} and y-#", "Check the path.")
        if numbered_keys.stated_count(store) is None:
            raise DataError(store.path, "it has no length key, so its writing was interrupted", "Write it again.")
        table = numbered_keys.aligned(store, found)
        labels, has_label = np.full(len(table["y-#"]), -1, np.int32), table["y-#"] != ABSENT
        errors: list[DataError] = []
        for row, k in zip(np.flatnonzero(has_label).tolist(), found["y-#"][1].tolist(), strict=True):
            try:
                labels[row] = values.integer(store.read_at(k), store.where(store.names[k]))
            except DataError as error:
                has_label[row], errors = False, errors or [error]
        if 2 * has_label.sum() < len(labels):
            raise errors[0]
        return {"members": table[self._pattern], "labels": labels, "has_label": has_label}

    def usual_size(self) -> int:
        members = self.index["members"][self.index["members"] != ABSENT]
        return statistics.mode(len(self.store.read_at(members.item(i))) for i in spread(len(members), _PROBES))

    def rows(self, indices: Array) -> Undrawn:
        """Plans these rows, channels last."""
        shape = len(indices), *self.shape[1:], self.shape[0]
        return Computed(shape, "<f4", self._fill, self.index["members"][indices])

    def _fill(self, members: Array, target: Array) -> None:
        if (planes := np.moveaxis(target, -1, 1)).flags.c_contiguous:
            self._read(members, planes)
            return
        # A few rows at a time, so that they are still in the processor's cache when their channels are moved.
        stored = np.empty((min(len(members), max(1, _CACHED_BYTES // planes[0].nbytes)), *self.shape), "<f4")
        for start in range(0, len(members), len(stored)):
            self._read(some := members[start : start + len(stored)], stored[: len(some)])
            memory.copy(np.moveaxis(stored[: len(some)], 1, -1), target[start : start + len(some)])

    def _read(self, members: Array, planes: Array) -> None:
        if not self.store.read_rows(members, planes.reshape(len(members), -1).view(np.uint8)):
            odd = next(k for k in members.tolist() if len(self.store.read_at(k)) != planes[0].nbytes)
            raise DataError(
                self.store.where(self.store.names[odd]), f"it is not float32 of shape {self.shape}", "Write it again."
            )


class _Latents(Source):
    def __init__(self, fields: dict[str, _Family], stored_flips: bool) -> None:
        self._fields, self.stores_mirrors = fields, stored_flips
        is_whole = fields["moments"].index["has_label"]
        for family in fields.values():
            is_whole = is_whole & (family.index["members"][: len(is_whole)] != ABSENT)
        self._lacking = np.flatnonzero(~is_whole)

    @property
    def _all_labels(self) -> Array:
        return self._fields["moments"].index["labels"]

    def __len__(self) -> int:
        return len(self._all_labels) // (2 if self.stores_mirrors else 1)

    def describe(self) -> Catalog:
        return Catalog(
            len(self), columns={"labels": self._all_labels[: len(self)]}, files=self._fields["moments"].store.every_file
        )

    def read_rows(self, indices: Array) -> dict[str, Any] | None:
        if len(self._lacking) and np.isin(indices, self._lacking).any():
            return None
        return {name: family.rows(indices) for name, family in self._fields.items()} | {
            "label": self._all_labels[indices]
        }

    def read(self, index: int) -> View:
        families = {name: each for name, each in self._fields.items() if each.index["members"].item(index) != ABSENT}
        fields = {name: np.asarray(family.rows(np.array([index])))[0] for name, family in families.items()}
        has_label = self._fields["moments"].index["has_label"][index]
        return View(fields | ({"label": self._all_labels[index]} if has_label else {}))


LAYOUT = Layout("latents", detect, open, sign="it has the key z-0", evidence=Evidence.DECLARED)
