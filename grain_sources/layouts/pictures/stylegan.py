"""Pictures with a `dataset.json` of labels: StyleGAN's folders and ZIPs, and SURF's ZIPs and TARs, raw or encoded."""

from __future__ import annotations

import functools
import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.codecs import is_encoded_picture
from viewgrain.core.errors import DataError, warn
from viewgrain.core.fields.raster import RasterData
from viewgrain.core.view import View
from viewgrain.grain_sources.catalog import Catalog
from viewgrain.grain_sources.files.index_cache import Index, pack_text
from viewgrain.grain_sources.layouts.layout import Evidence, Fit, Layout
from viewgrain.grain_sources.layouts.pictures.pictures import PictureFiles, has_pictures, picture_members, unlabelled
from viewgrain.grain_sources.layouts.values import camera_from_vector
from viewgrain.grain_sources.source import Source, spread
from viewgrain.grain_sources.stores.store import Store

_LABEL_FILE = "dataset.json"
_NUMBERED = re.compile(r"\d{5}/img\d{8}\.\w+")


def detect(store: Store) -> bool | Fit:
    if _LABEL_FILE in store.names and _may_have_labels(store):
        return has_pictures(store)
    is_numbered = any(map(_NUMBERED.fullmatch, store.names.sample(8)))
    return is_numbered and Fit(Evidence.STRUCTURE, "it has StyleGAN's numbered names")


def _may_have_labels(store: Store) -> bool:
    """A damaged file counts, so that it is reported. Other tools write one too: nnU-Net's labels name no files."""
    try:
        if re.search(rb'"labels"\s*:\s*\{\s*"[^".]*"', data := store.read(_LABEL_FILE)):
            return False
        return b'"labels"' in data or "labels" in store.json(_LABEL_FILE)
    except (DataError, TypeError):
        return True


def open(store: Store, *, raw: bool | None = None, shape: Sequence[int] | None = None) -> Source:
    """Takes these options of `vg.open`.

    Args:
        raw: Whether the files hold bare uint8 pixels. By default this is detected from their content.
        shape: The (height, width[, channels]) of raw files. By default they are taken to be square RGB.
    """
    index = labelled(store, "stylegan", lambda: picture_members(store))
    if raw is False or (raw is None and shape is None and not _looks_raw(store, index["members"])):
        vectors = index.get("vectors")
        rows = () if vectors is None else vectors.reshape(len(index["members"]), -1)
        is_posed = next((camera_from_vector(row) for row in rows if not np.isnan(row[0])), None)
        return (_PosedFiles if is_posed else PictureFiles)(store, index)
    if shape is None:
        size = len(store.read_at(index["members"].item(0)))
        shape = (math.isqrt(size // 3),) * 2
        if 3 * math.prod(shape) != size:
            raise DataError(store.path, f"its members are {size:,} raw bytes each", "Pass shape=(height, width, 3).")
        warn(store.path, f"raw members are taken to be {shape[0]}x{shape[0]} RGB. Pass shape= to say otherwise.")
    return _RawFiles(store, index, (*shape, 3)[:3])


def labelled(store: Store, key: str, members: Callable[[], Array]) -> Index:
    """Returns an index for `PictureFiles` of these files, with their labels from `dataset.json`."""
    read = np.array([store.position(_LABEL_FILE)] if _LABEL_FILE in store.names else [], np.uint32)
    return store.cached_from_files(
        f"{key} labels", lambda: _build(store, members()) | {"also_read": read, "files": read}
    )


def _looks_raw(store: Store, members: Array) -> bool:
    files = [store.read_at(members.item(i)) for i in spread(len(members), 3)]
    return len({len(file) for file in files}) == 1 and len(files[0]) > 0 and not any(map(is_encoded_picture, files))


class _PosedFiles(PictureFiles):
    """EG3D's variant, in which each label is a camera and each picture shows a different subject."""

    def describe(self) -> Catalog:
        return super().describe().amended(columns={"groups": lambda rows: rows.astype(np.int32)})

    def read(self, index: int) -> View:
        view = super().read(index)
        if "label" not in view:
            return view
        camera = camera_from_vector(view["label"])
        if camera is None:
            where = self.store.where(_LABEL_FILE)
            raise DataError(where, f"the label of {self.name(index)} is not a camera like the others", "Correct it.")
        return view.replace(image=view["image"].as_stored(), camera=camera)


class _RawFiles(PictureFiles):
    def __init__(self, store: Store, index: Index, shape: tuple[int, ...]) -> None:
        super().__init__(store, index)
        self._shape = shape

    def picture(self, member: int) -> RasterData:
        return functools.partial(self._pixels, member)

    def _pixels(self, member: int) -> Array:
        data = self.store.read_at(member)
        if len(data) != math.prod(self._shape):
            raise DataError(
                self.store.where(self.store.names[member]),
                f"{len(data):,} bytes are not raw pixels of shape {self._shape}",
                "Pass the right shape=.",
            )
        return np.frombuffer(data, np.uint8).reshape(self._shape)


def _plain(name: str) -> str:
    """Normalises a path, since Windows uses backslashes and macOS decomposes accents."""
    return unicodedata.normalize("NFC", name.replace("\\", "/").removeprefix("./"))


def _build(store: Store, members: Array) -> dict[str, Array]:
    where, content = store.where(_LABEL_FILE), store.json(_LABEL_FILE) if _LABEL_FILE in store.names else {"labels": []}
    try:
        entries = content["labels"]
        by_name: dict[str, Any] = {}
        for name, label in entries.items() if isinstance(entries, dict) else entries or ():
            if by_name.setdefault(_plain(name), label) != label:
                raise ValueError(f"it gives {name} two labels")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DataError(where, f"it cannot be read ({error})", 'Expected {"labels": [[name, label], ...]}.') from None
    if not by_name:
        return {"members": members}
    names = [_plain(store.names[member]) for member in members.tolist()]
    labels = list(map(by_name.get, names))
    is_known = np.array([label is not None for label in labels], bool)
    if 2 * is_known.sum() < len(labels):  # It was written for other files.
        name = names[is_known.argmin()]
        raise DataError(where, f"it has no label for {name}, nor for most others", "Check the names in it.")
    absent = len(by_name.keys() - names)
    warnings = [f"{absent} picture(s) listed in {_LABEL_FILE} are absent, and are left out."] * (absent > 0)
    warnings += unlabelled(store, members[~is_known], _LABEL_FILE)
    return {"members": members, "warnings": pack_text(warnings)} | _label_arrays(labels, is_known, where)


def _label_arrays(labels: list[Any], is_known: Array, where: str) -> dict[str, Array]:
    try:  # This also reads numbers that were stored as strings.
        values = np.array([label for label in labels if label is not None], np.float64)
    except (ValueError, TypeError, OverflowError):
        values = np.array(np.nan)
    are_classes = values.ndim == 1 and ((values >= 0) & (values < 2**31) & (values == np.floor(values))).all()
    if not are_classes and (values.ndim < 2 or not np.isfinite(values).all()):
        raise DataError(where, "the labels are neither class numbers from 0 nor lists of one length", "Correct them.")
    every = np.full((len(labels), *values.shape[1:]), -1 if are_classes else np.nan)
    every[is_known] = values
    if are_classes:
        return {"labels": every.astype(np.int32)}
    return {"vectors": every.astype(np.float32).ravel()} if values.size else {}


LAYOUT = Layout(
    "stylegan",
    detect,
    open,
    sign="it has dataset.json",
    evidence=Evidence.DECLARED,
    refines=("label_file", "srn", "shapenet"),
)
