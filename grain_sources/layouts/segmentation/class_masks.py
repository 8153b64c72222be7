"""Pictures and masks as in `pairs`, with a table of the classes that the masks' colours or values stand for."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.codecs.jpeg import Jpeg
from viewgrain.core.errors import DataError, Undecodable
from viewgrain.core.fields.mask import Mask
from viewgrain.core.text import decode_text
from viewgrain.grain_sources.catalog import Catalog
from viewgrain.grain_sources.files import paths
from viewgrain.grain_sources.files.index_cache import Index, pack_text, unpack_text
from viewgrain.grain_sources.files.names import is_picture
from viewgrain.grain_sources.layouts import values
from viewgrain.grain_sources.layouts.layout import Evidence, Layout
from viewgrain.grain_sources.layouts.masks import is_grey
from viewgrain.grain_sources.layouts.pictures import pairs, roles
from viewgrain.grain_sources.layouts.segmentation import class_table as tables
from viewgrain.grain_sources.layouts.segmentation.class_table import ClassTable
from viewgrain.grain_sources.layouts.segmentation.matching import Matcher, shown
from viewgrain.grain_sources.layouts.splits import mentioned_splits
from viewgrain.grain_sources.source import Source, spread
from viewgrain.grain_sources.stores.store import Store

_TABLES = (
    *("class_dict.csv", "label_class_dict.csv", "class_dict_seg.csv", "_classes.csv"),
    *("labelmap.txt", "label_colors.txt", "label_colours.txt"),
)
_MOST_ENTRIES, _SAMPLES, _MOST_SAMPLES = 32, 8, 128


def detect(store: Store) -> bool:
    # CVAT writes its table beside Pascal VOC's XML too, and `voc` keeps the objects.
    if not _found(store) or store.names.under("Annotations").spaced(8).ending_with([".xml"]).any():
        return False
    try:
        found = {table for each in _found(store) if (table := _read(*each))}
    except DataError:  # If it is meant for masks, `open` reports it.
        return pairs.detect(store) and "mask" in pairs.matched(store, None, None)
    # Class folders may have a table of numbers too. Colours are for masks, however noisy those look.
    is_for_masks = len(found) == 1 and (found.pop().has_colours or pairs.detect(store))
    return is_for_masks and "mask" in pairs.matched(store, None, None)


def _found(store: Store) -> list[tuple[Store, str]]:
    """Returns the tables of a tree: at its top, else in folders that are splits or have no photos, else above it."""
    if found := [(store, name) for name in _TABLES if name in store.names]:
        return found
    for folder in (each for each in itertools.islice(store.names.children(), _MOST_ENTRIES) if each.endswith("/")):
        if own := [(store, folder + name) for name in _TABLES if folder + name in store.names]:
            has_photos = any(map(is_picture, store.names.under(folder[:-1]).spaced(16)))
            is_ours = mentioned_splits(folder) or roles.part(folder[:-1]).role == roles.MASK or not has_photos
            found += own if is_ours else []
    return found or [(store.top, name) for name in _TABLES if store is not store.top and name in store.top.names]


def _read(store: Store, name: str, may_be_names: bool = False) -> ClassTable | None:
    return tables.parsed(store.text(name), store.where(name), may_be_names)


def offers(store: Store, name: str) -> Iterator[dict[str, Any]]:
    if re.search(r"(class|label|colou?r|palette)[^/]*\.(csv|tsv|txt)$", name, re.IGNORECASE):
        with contextlib.suppress(DataError):
            yield from [{"class_table": name}] if _read(store, name) else []


def open(
    store: Store,
    *,
    class_table: str | os.PathLike[str] | Sequence[Any] | Mapping[str, Any] | None = None,
    unknown_colours: Literal["error", "ignore"] = "error",
    masks: str | None = None,
) -> Source:
    """Takes these options of `vg.open`.

    Args:
        class_table: The classes: a file in the dataset or outside it, a dict of colours or values by name, a list of
            colours, or a list of names for masks of numbers.
        unknown_colours: Whether a colour or value that is not in the table makes a bad record, or ignored pixels.
        masks: The folder of the masks to read, or any text in their paths.
    """
    table, where, own = _chosen(store, class_table)
    if not isinstance(masks, str):  # CVAT's other masks are of objects.
        masks = "SegmentationClass" if store.names.starting_with("SegmentationClass/") else None
    index = pairs.required(store, masks, None)
    if "mask" not in index:
        raise DataError(store.path, "no picture has a single mask for the table to explain", "Pass layout='pairs'.")
    greys = _greys(store, index, table.has_colours)
    by_colour = table.has_colours and not (greys and _are_numbers(*greys, table))
    if not by_colour and greys and greys[0] == {0, 255} and all(row.value != 255 for row in table.rows):
        cause = "the masks hold only 0 and 255, and the table has no 255, so all that they mark would be ignored"
        raise DataError(where, cause, "Pass class_table={'background': 0, 'object': 255}, or layout='pairs'.")
    if clash := table.clash(by_colour):
        raise DataError(where, clash, "Give them one name, or pass layout='pairs' for the masks as they are.")
    arrays = {name: index[name] for name in sorted(index.names - {"labels", "notes"})}
    arrays["class_names"] = pack_text(table.class_names)
    arrays["also_read"] = np.append(index["also_read"], np.array(own, np.int64) - store.in_top([0]))
    return _ClassMasks(store, Index(arrays), Matcher(table, by_colour, unknown_colours == "ignore"))


def _chosen(store: Store, option: Any) -> tuple[ClassTable, str, list[int]]:
    """Returns the table, where it is, and the positions of its files in the top store."""
    if option is None:
        files = _found(store)
    elif not isinstance(option, str | os.PathLike):
        return tables.given(option), "class_table", []
    elif holder := store.holding(name := os.fspath(option)):
        files = [(holder, name)]
    elif not (path := paths.given(name)).is_file():
        raise DataError(store.where(name), "no such file in the dataset, or outside it", "Check class_table=.")
    elif (inside := path.removeprefix(f"{store.top.path}/")) in store.top.names:
        files = [(store.top, inside)]
    elif table := tables.parsed(decode_text(paths.read_file(path), path, store.encoding), path, may_be_names=True):
        return table, str(path), []
    else:
        files = []
    found = {each: table for each in files if (table := _read(*each, may_be_names=option is not None))}
    if len(set(found.values())) != 1:
        cause = "its tables of classes differ" if found else "no table of classes was found"
        remedy = "Pass class_table=, such as a CSV file with the columns name,r,g,b."
        raise DataError(store.path if option is None else os.fspath(option), cause, remedy)
    (holder, name), table = next(iter(found.items()))
    return table, holder.where(name), [each.in_top([each.position(name)]).item() for each, name in found]


def _greys(store: Store, index: Index, as_shown: bool) -> tuple[set[float], bool] | None:
    """Returns the values in a few masks, and whether those are saved as planes. It is None if any is in colour."""

    def build() -> dict[str, Array]:
        members, seen, read, are_planes = np.setdiff1d(index["mask"], index["members"]), set[float](), list[int](), True
        for place in dict.fromkeys([*spread(len(members), _SAMPLES), *spread(len(members), _MOST_SAMPLES)]):
            if len(read) >= _SAMPLES and seen - {0}:  # Blank masks show nothing.
                break
            read.append(member := members.item(place))
            with contextlib.suppress(DataError, Undecodable):
                data = values.file_or_array(store, member)
                if not is_grey(pixels := shown(data) if as_shown else Mask(data).samples()):
                    return {"files": np.array(read), "greys": pack_text(None)}
                are_planes &= pixels.ndim == 2
                is_lossy = isinstance(data, bytes) and data.startswith(Jpeg.SIGNATURE)
                seen.update([-1] if is_lossy else np.unique(np.atleast_3d(pixels)[..., 0]).tolist())
        return {"files": np.array(read), "greys": pack_text([sorted(seen), are_planes])}

    found = unpack_text(store.cached_from_files(f"greys {as_shown} {index.content}", build)["greys"])
    return found and (set(found[0]), found[1])


def _are_numbers(seen: set[float], are_planes: bool, table: ClassTable) -> bool:
    """Returns whether grey masks hold the values or rows of a table of colours, in place of those colours."""
    greys = {row.colour[0] for row in table.rows if row.colour and len(set(row.colour)) == 1}
    if seen <= {0}:
        return are_planes and len(greys) < len(table.rows)
    # A few values may be stray, but the many levels of a smoothed edge are no numbers.
    return 2 * len((seen - greys) & {row.value for row in table.rows}) >= len(seen - greys - {table.fill}) > 0


class _ClassMasks(pairs.Pairs):
    def __init__(self, store: Store, index: Index, matcher: Matcher) -> None:
        super().__init__(store, index)
        self._matcher = matcher

    def describe(self) -> Catalog:
        columns = {"has_mask": np.diff(self._index["mask ends"]) > 0}
        return super().describe().amended(about={"class_masks": True}, columns=columns)

    def mask(self, load: Callable[[], bytes | Array], where: str, is_empty: bool) -> Mask:
        return self._matcher.mask(functools.partial(_blank, load, where) if is_empty else load, where)


def _blank(picture: Callable[[], bytes | Array], where: str) -> Array:
    return np.zeros(Mask(picture, origin=where).size, np.uint8)


LAYOUT = Layout(
    "class_masks",
    detect,
    open,
    sign="its pictures have masks, and a table gives their classes",
    evidence=Evidence.DECLARED,
    refines=("label_file",),
    passes_over={"lists of pictures": "ImageSets/.*"},
    offers=offers,
)
