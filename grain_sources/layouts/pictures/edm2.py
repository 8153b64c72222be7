"""EDM2's and REPA's latents: StyleGAN's layout, with `.npy` files of means and standard deviations."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Collection
from typing import Any

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.channels import channels_last
from viewgrain.core.errors import DataError
from viewgrain.core.fields.image import Image
from viewgrain.core.view import View
from viewgrain.grain_sources.catalog import Catalog
from viewgrain.grain_sources.files.index_cache import Index
from viewgrain.grain_sources.files.names import PICTURES
from viewgrain.grain_sources.layouts import values
from viewgrain.grain_sources.layouts.layout import Evidence, Layout
from viewgrain.grain_sources.layouts.pictures import stylegan
from viewgrain.grain_sources.layouts.pictures.pictures import PictureFiles, has_pictures
from viewgrain.grain_sources.source import Source, probed
from viewgrain.grain_sources.stores.store import Store

_LATENT = re.compile(r"(\d+/)?img-mean-std-\d+\.npy")
_NUMBER = re.compile(r"(\d+)\.\w+$")
_PICTURES = "images"
_LEAST_DEVIATION = 1e-19  # Its square is still a float32, so the log-variance is finite.


def _holds_latents(store: Store) -> bool:
    names = store.names[:4]
    if any(map(_LATENT.fullmatch, names)):
        return True
    return "dataset.json" in store.names and any(n.endswith(".npy") for n in names) and not has_pictures(store)


def _latents(store: Store) -> Store | None:
    """Returns the store of the latents, or None. REPA keeps them in a folder beside that of the pictures."""
    if _holds_latents(store):
        return store
    children = list(itertools.islice(store.names.children(), 8)) if store.names.starting_with(f"{_PICTURES}/") else []
    folders = (store.under(name[:-1]) for name in children if name.endswith("/") and name[:-1] != _PICTURES)
    return next(filter(_holds_latents, folders), None)


def detect(store: Store) -> bool:
    return _latents(store) is not None


def open(store: Store) -> Source:
    latents = _latents(store) or store
    index = stylegan.labelled(latents, "edm2", lambda: np.flatnonzero(latents.names.ending_with([".npy"])))
    source = _Latents(latents, index)
    if latents is not store:
        source.pictures = pictures = store.under(_PICTURES)
        source.paired = store.cached("edm2 pictures", lambda: _paired(pictures, latents, index["members"]))
    if len(source):
        next(probed(source))  # Fails at once if these arrays are not latents.
    return source


def _paired(pictures: Store, latents: Store, members: Array) -> dict[str, Array]:
    def number(name: str) -> int | str:
        return int(match[1]) if (match := _NUMBER.search(name)) else name.rpartition(".")[0]

    by_number: dict[int | str, int | None] = {}
    for member in np.flatnonzero(pictures.names.ending_with((*PICTURES, ".npy"))).tolist():
        key = number(pictures.names[member])
        by_number[key] = None if key in by_number else member
    found = []
    for name in map(latents.names.__getitem__, members.tolist()):
        if (picture := by_number.get(number(name))) is None:
            cause = "no picture, or more than one, has its number"
            raise DataError(latents.where(name), cause, "Restore the picture, or open the latents' folder by itself.")
        found.append(picture)
    return {"members": np.array(found, np.uint32)}


class _Latents(PictureFiles):
    pictures: Store | None = None
    paired: Index

    def describe(self) -> Catalog:
        catalog, pictures = super().describe(), self.pictures
        if pictures is None:
            return catalog
        read = [(self.store, self._index["members"]), (pictures, self.paired["members"])]
        read += [(store, np.array(store.names.starting_with("dataset.json"))) for store, _ in read]
        return catalog.amended(files=lambda: {"": np.concatenate([store.in_top(members) for store, members in read])})

    def only(self, fields: Collection[str]) -> Source:
        if self.pictures is None or "image" in fields:
            return self
        narrow = self.amended()
        narrow.pictures = None
        return narrow

    def read(self, index: int) -> View:
        fields: dict[str, Any] = dict(super().read(index).fields)
        del fields["image"]
        name = self.name(index)
        means, deviations = _halves(values.npy(self.store.read(name), self.store.where(name)), self.store.where(name))
        fields["moments"] = np.concatenate([means, 2 * np.log(np.maximum(deviations, _LEAST_DEVIATION))], axis=-1)
        if self.pictures is not None:
            member = self.paired["members"].item(index)
            where = self.pictures.where(self.pictures.names[member])
            fields["image"] = Image(functools.partial(_picture, self.pictures, member, where), origin=where)
        return View.of(fields)


def _halves(stored: Array, where: str) -> list[Array]:
    """Returns the means and the deviations, channels last. Their axis is one whose second half is never negative."""
    stored = stored[0] if stored.shape[:-3] == (1,) else stored
    if stored.ndim == 3 and stored.dtype.kind == "f":
        # EDM2 writes channels first. The last axis goes first if the other two are the sides of a square.
        for axis in (-1, 0) if stored.shape[0] == stored.shape[1] != stored.shape[2] else (0, -1):
            moments = np.moveaxis(stored.astype(np.float32), axis, -1)
            if moments.shape[2] % 2 == 0 and not (moments[..., moments.shape[2] // 2 :] < 0).any():
                return np.split(moments, 2, axis=-1)
    cause = f"its {stored.dtype} {stored.shape} are not means and then standard deviations, on the first or last axis"
    raise DataError(where, cause, "Read it in a layout of your own, with vg.register_layout.")


def _picture(store: Store, member: int, where: str) -> Any:
    return channels_last("image", values.file_or_array(store, member), where)


LAYOUT = Layout(
    "edm2",
    detect,
    open,
    sign="it has .npy files in StyleGAN's layout",
    splits_come_first=True,
    evidence=Evidence.DECLARED,
    refines=("stylegan", "label_file"),
)
