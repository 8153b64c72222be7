"""Reads what `vg.precompute` wrote: a converted dataset whose second half may hold results for mirrored pictures."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.inference import with_results
from viewgrain.core.nesting import typed_in
from viewgrain.core.tied import tied
from viewgrain.core.view import View
from viewgrain.core.warp import Warp
from viewgrain.grain_sources.catalog import Catalog
from viewgrain.grain_sources.diagnostics import Diagnostics
from viewgrain.grain_sources.layouts.layout import Layout
from viewgrain.grain_sources.records.converted import ConvertedSource, as_written
from viewgrain.grain_sources.selection import doubled, has_mirrors, subset
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.wrappers import Rewritten

NAME = "precomputed"
"""The key in `about` that lists the fields."""
MIRRORS, MADE_BY = "second_half_is_mirrored", "made_by"
_ORDER = "order"


def order_table(order: Array) -> dict[str, bytes]:
    """Returns the table for records that were stored bucket by bucket. `order` lists them as the source had them."""
    return {_ORDER: order.astype("<i8").tobytes()}


class _Precomputed(Rewritten):
    # Even without stored mirrors, records are never flipped here: the picture would then not match its latent.
    stores_mirrors = True

    def __init__(self, inner: ConvertedSource) -> None:
        stored: Source = as_written(inner)
        if _ORDER in inner.manifest.tables:
            stored = subset(stored, np.frombuffer(inner.table(_ORDER), "<i8"))
        super().__init__(stored)
        self._length = len(inner) // (2 if inner.catalog.about.get(MIRRORS) else 1)
        self._results, self._folder = tuple(inner.catalog.about.get(NAME, ())), inner.folder

    def __len__(self) -> int:
        return self._length

    def describe(self) -> Catalog:
        stored = self.inner.catalog
        about = {key: value for key, value in stored.about.items() if key not in (MIRRORS, MADE_BY)}
        if len(self) == len(self.inner):
            return stored.amended(about=about)
        notes = ("It also holds the mirrored records, which xflip=True serves.",)
        half = stored.take(len(self), lambda rows: rows).amended(diagnostics=Diagnostics(notes=notes))
        return dataclasses.replace(half, about=about, stored_form=_with_its_mirrors)

    def read(self, index: int) -> View:
        if index >= len(self.inner):
            raise ValueError("xflip=True needs stored mirrors. Run vg.precompute on a source opened with xflip=True.")
        view = self.inner.read(index)
        if not typed_in(view.fields.values()):  # Without a canvas nothing can be cropped.
            return view
        view = with_results(view, self._results, f"{self._folder}: record {index}")
        if type(K := view.fields.get("K")) is np.ndarray and K.shape == (3, 3):  # A camera was kept as plain arrays.
            return view.amended(K=tied(K, functools.partial(_moved_intrinsics, K)))
        return view

    def name(self, index: int) -> str:
        return self.inner.name(range(len(self))[index])


def _moved_intrinsics(K: Array, warp: Warp) -> Array:
    return np.asarray(warp.matrix() @ K)


def _with_its_mirrors(source: Source, rows: Array | None) -> Any:
    """Returns the source with its mirrored half, so that conversion keeps both."""
    if has_mirrors(source):
        return source
    return doubled(source).amended(about={**source.catalog.about, MIRRORS: True}, group_names=source.group_names)


LAYOUT = Layout(NAME, restore=_Precomputed)
