"""Cityscapes, with the 19 classes of its benchmark."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.core.fields.instances import Instances
from viewgrain.core.fields.mask import Mask
from viewgrain.core.view import View
from viewgrain.grain_sources.catalog import Catalog
from viewgrain.grain_sources.files.index_cache import Index, pack_text
from viewgrain.grain_sources.layouts.layout import Layout
from viewgrain.grain_sources.layouts.segmentation import named
from viewgrain.grain_sources.layouts.segmentation.matching import runs
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.stores.store import Store
from viewgrain.grain_sources.stores.union import UnionStore

_CLASSES = {
    7: "road", 8: "sidewalk", 11: "building", 12: "wall", 13: "fence", 17: "pole", 19: "traffic light",
    20: "traffic sign", 21: "vegetation", 22: "terrain", 23: "sky", 24: "person", 25: "rider", 26: "car",
    27: "truck", 28: "bus", 31: "train", 32: "motorcycle", 33: "bicycle",
}  # fmt: skip
_FILL, _FIRST_THING, _PER_LABEL = 255, 24, 1000
_TABLE = np.array([list(_CLASSES).index(label) if label in _CLASSES else _FILL for label in range(34)], np.uint8)
_FRAME = r"([^_/]+_\d+_\d+)"  # Other datasets have these endings, with labels of their own.
_ANY_FILE = re.compile(rf"(?:^|/){_FRAME}_(leftImg8bit|gtFine|gtCoarse)[_.]")


def _has_its_names(store: Store) -> bool:
    return any(map(_ANY_FILE.search, store.names.spaced(64)))


def detect(store: Store) -> bool:
    return _has_its_names(store) and bool(len(_index(store, False)["also_read"]))


def gather(stores: Sequence[Store]) -> Store | None:
    """The photos and the annotations are downloaded as separate archives."""
    if sum(map(_has_its_names, stores)) < 2 or (union := UnionStore(stores)).has_clashes:
        return None
    return union if detect(union) else None


def open(store: Store, *, coarse: bool = False, instances: bool = False) -> Source:
    """Takes these options of `vg.open`.

    Args:
        coarse: Whether to read `gtCoarse` even if `gtFine` is there.
        instances: Whether to give the people and vehicles as `instances` too. Reading a record then decodes a file.
    """
    if not len((index := _index(store, bool(coarse)))["also_read"]):
        kind = "Coarse" if coarse else "Fine"
        cause = f"no <frame>_leftImg8bit.png has a <frame>_gt{kind}_labelIds.png"
        raise DataError(store.path, cause, f"Open the downloads of leftImg8bit and gt{kind} together.")
    return _Cityscapes(store, index, bool(instances))


def _index(store: Store, coarse: bool) -> Index:
    def build() -> dict[str, Array]:
        pictures = named.by_key(store, rf"{_FRAME}_leftImg8bit\.(?:png|jpg)")
        for kind in ["Coarse"] if coarse else ["Fine", "Coarse"]:
            masks = named.by_key(store, rf"{_FRAME}_gt{kind}_labelTrainIds\.png")
            if masks := masks | named.by_key(store, rf"{_FRAME}_gt{kind}_labelIds\.png"):
                break
        # The published masks of the test split mark only the car's own bonnet and the borders.
        hidden = {key for key in masks if key in pictures and named.split_of(store.names[pictures[key]]) == "test"}
        notes = ["The split 'test' has no masks, since its labels are not public."] * bool(hidden)
        index = named.paired(store, pictures, {key: masks[key] for key in masks.keys() - hidden})
        return index | {"class_names": pack_text(list(_CLASSES.values())), "notes": pack_text(notes)}

    return store.cached(f"cityscapes {coarse}", build)


class _Cityscapes(named.NamedMasks):
    def __init__(self, store: Store, index: Index, instances: bool) -> None:
        super().__init__(store, index)
        self._instances = instances

    def describe(self) -> Catalog:
        catalog = super().describe()
        return catalog.amended(columns={"has_instances": catalog.columns["has_mask"]}) if self._instances else catalog

    def mask(self, member: int, where: str) -> Mask:
        table = _TABLE if where.endswith("_labelIds.png") else None
        return Mask(self.picture(member), fill=_FILL, table=table, origin=where)

    def read(self, index: int) -> View:
        view = super().read(index)
        if not (self._instances and "mask" in view):
            return view
        name = self.store.names[self._index["masks"].item(index)].rpartition("_")[0] + "_instanceIds.png"
        ids = Mask(self.picture(self.store.position(name)), origin=self.store.where(name))
        return View.of({**view.fields, "instances": _objects(ids)})


def _objects(segments: Mask) -> Instances:
    """An object's id is 1000 times its label plus a number, and a crowd's is the bare label."""
    ids = segments.samples()
    if ids.ndim != 2 or ids.dtype.kind not in "iu":
        raise segments.error(f"it is {ids.dtype} {ids.shape}, and not one plane of ids", "Restore it.")
    padded = np.pad(ids, ((0, 0), (0, 1)))  # No object's run then continues on the next row.
    starts, lengths = runs(padded)
    (y, x), values = np.divmod(starts, padded.shape[1]), padded.ravel()[starts]
    labels = {each: each // _PER_LABEL or each for each in np.unique(values).tolist()}
    labels = {each: label for each, label in labels.items() if label >= _FIRST_THING and label in _CLASSES}
    owns = (values == each for each in labels)
    boxes = [[x[own].min(), y[own].min(), (x + lengths)[own].max(), y[own].max() + 1] for own in owns]
    return Instances(
        boxes,
        _TABLE[list(labels.values())],
        masks=list(labels),
        segments=segments,
        is_crowd=[each < _PER_LABEL for each in labels],
        origin=segments.origin,
    )


LAYOUT = Layout(
    "cityscapes",
    detect,
    open,
    sign="its pictures and masks have Cityscapes' names",
    gather=gather,
    passes_over={"other forms of the annotations": r".*_gt(Fine|Coarse)_\w+\.(png|json)"},
)
