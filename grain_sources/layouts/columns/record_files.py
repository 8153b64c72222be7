"""One HDF5 file, `.npz`, pickled dict or `torch.save` file for each record, as NYU Depth and Hypersim are published.

The shapes in a few files tell them from shards of columns. A record is read as a table of one row.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.channels import Channels, content_of, orders
from viewgrain.core.codecs import is_encoded_picture
from viewgrain.core.errors import DataError, warn
from viewgrain.core.limits import MAX_MEMBER_BYTES
from viewgrain.core.names import Role, is_map, role, words
from viewgrain.core.splits import as_ranges
from viewgrain.core.view import View
from viewgrain.grain_sources.catalog import Catalog
from viewgrain.grain_sources.files.file import File, too_large
from viewgrain.grain_sources.files.index_cache import Index, unpack_text
from viewgrain.grain_sources.files.names import PICTURES
from viewgrain.grain_sources.files.window import Window
from viewgrain.grain_sources.layouts import values
from viewgrain.grain_sources.layouts.columns.columns import InMemory, Options, Rows, chosen, picture_and_label
from viewgrain.grain_sources.layouts.layout import Layout
from viewgrain.grain_sources.layouts.pictures import folders
from viewgrain.grain_sources.layouts.splits import mentioned_splits
from viewgrain.grain_sources.layouts.text import is_paperwork
from viewgrain.grain_sources.records import hdf5_file, matlab, npy_rows, torch_file
from viewgrain.grain_sources.source import Source, spread
from viewgrain.grain_sources.stores.store import FilesStore, Store

_HDF5, _TORCH = (".h5", ".hdf5", ".hdf", ".mat"), (".pt", ".pth")
_ENDINGS = (*_HDF5, *_TORCH, ".npz", ".pkl", ".pickle")
_FIELD_FILE = re.compile(r"(.*\d)[._-]([a-z][^/\d.]*)\.\w+", re.IGNORECASE)  # Such as `frame.0007.depth.hdf5`.
_LABELS = "label", "cls", "class", "target", "y"
_PROBES, _MOST_PICTURES, _MOST_ASPECT, _MOST_CHANNELS = 4, 8, 4, 4


def detect(store: Store) -> bool:
    some = store.names.spaced(32) if store.kind != "lmdb" else ()
    return any(name.lower().endswith(_ENDINGS) for name in some) and "starts" in _index(store)


def open(
    store: Store, *, columns: Mapping[str, str] | None = None, channels: Channels = None, classes: bool | None = None
) -> Source:
    """Takes these options of `vg.open`.

    Args:
        columns: `{field: array}` to read, if not all, or if the choice of `image` and `label` is wrong.
        channels: "first" or "last", if the shape of the stored pictures or latents does not show it.
        classes: Whether folders are the classes of unlabelled files. By default not if those hold masks or depth.
    """
    if not store.names.ending_with(_ENDINGS).any():
        raise DataError(store.path, f"it has no file that ends in {', '.join(_ENDINGS)}", "Leave layout= out.")
    return _Records(store, Options(columns, channels, store.encoding), classes)


def open_all(
    paths: Sequence[File],
    *,
    columns: Mapping[str, str] | None = None,
    channels: Channels = None,
    classes: bool | None = None,
    encoding: str | None = None,
) -> Source | None:
    """Opens files that were given one by one, unless they hold columns."""
    if not all(path.lower().endswith(_ENDINGS) for path in paths) or not paths[0].is_file():
        return None
    if detect(store := FilesStore(paths).in_encoding(encoding)):
        return open(store, columns=columns, channels=channels, classes=classes)
    if "unclear" in _index(store) and not columns and len(set(map(mentioned_splits, store.names))) < len(paths):
        doubt = "each row of these files is read as a record, though each file may be one sample"
        warn(paths[0], f"{doubt}. If so, give their folder with layout='record_files'. If not, pass columns=.")
    return None


def _index(store: Store, is_asked_for: bool = False) -> Index:
    """Returns the records' files, as `members` and `starts`. Unless they are asked for, only if they hold samples."""

    def build() -> dict[str, Array]:
        members = np.flatnonzero(store.names.ending_with(_ENDINGS))
        index = {"files": members[spread(len(members), _PROBES)]}
        if not (is_asked_for or _are_most(store, members)):
            return index
        by_field = _by_field(store, members)
        if by_field and (is_asked_for or _are_samples(store, by_field, by_field=True)):
            grouped, starts = np.concatenate(by_field), np.cumsum([0, *map(len, by_field)])
            if not _are_samples(store, np.setdiff1d(members, grouped)[:, None]):  # Such as Hypersim's cameras.
                return index | _records(store, grouped, starts) | {"by_field": np.ones(1, bool)}
        if verdict := is_asked_for or _are_samples(store, members[:, None]):
            return index | _records(store, members, np.arange(len(members) + 1))
        return index | ({"unclear": np.ones(1, bool)} if verdict is None else {})

    return store.cached_from_files(f"a file for each record {is_asked_for}", build)


def _are_most(store: Store, members: Array) -> bool:
    """Returns whether these files make up the tree. Beside as many pictures, they describe those."""
    others = len(store.names) - len(members) - sum(map(is_paperwork, store.names.spaced(64)))
    return bool(others <= len(members) > store.names.ending_with(PICTURES).sum())


def _by_field(store: Store, members: Array) -> list[list[int]]:
    """Groups files of one array each by record, if the end of each name says which field it is."""
    some = (m for m in members[spread(len(members), 32)].tolist() if _FIELD_FILE.fullmatch(store.names[m]))
    if (first := next(some, None)) is None or len(_shapes(store, first)) != 1:
        return []
    found = {member: match for member in members.tolist() if (match := _FIELD_FILE.fullmatch(store.names[member]))}
    # Sibling folders such as `cam_00_colour` and `cam_00_depth` may hold different fields of the same records.
    keys = {member: re.sub(r"[^/\d]+(?=[^/]*/[^/]*$)", "", match[1]) for member, match in found.items()}
    are_distinct = len({(keys[member], match[2]) for member, match in found.items()}) == len(found)
    records: dict[str, list[int]] = {}
    for member, match in found.items():
        records.setdefault(keys[member] if are_distinct else match[1], []).append(member)
    # `1_cat.h5` beside `2_dog.h5` names no field.
    return list(records.values()) if len(records) < len(found) or len({m[2] for m in found.values()}) == 1 else []


def _records(store: Store, members: Array, starts: Array) -> dict[str, Array]:
    """Returns the index of these records, with the splits and classes that their paths give."""
    index = {"members": members.astype(np.uint32), "starts": starts.astype(np.uint32)}
    names = [store.names[member] for member in members[starts[:-1]].tolist()]
    some = [mentioned_splits(names[place]) for place in spread(len(names), 32)]
    # One class among many may be `bullet_train`.
    index |= folders.splits(map(mentioned_splits, names) if 2 * some.count(None) < len(some) else ())
    return index if folders.are_shards(names) else index | folders.labels(names)


def _are_samples(store: Store, records: Sequence[Any] | Array, by_field: bool = False) -> bool | None:
    """Returns whether a few records' files, apart from damaged ones, each hold one sample. None if nothing tells."""
    verdicts, row_shapes = [], set()
    for files in (records[index] for index in spread(len(records), _PROBES)):
        shapes = {_field(store, m, by_field) or name: s for m in files for name, s in _shapes(store, int(m)).items()}
        if shapes:
            main = max(shapes, key=lambda name: shapes[name].size)
            if (verdict := _is_one_sample(shapes, main)) is False:
                return False
            verdicts.append(verdict)
            row_shapes.add(shapes[main].shape[1:])
    # The rows of a column would have one shape in every file.
    return bool(verdicts) and (all(verdicts) or len(row_shapes) > 1 or None)


def _is_one_sample(arrays: Mapping[str, Array], largest: str) -> bool | None:
    """Tells the arrays of one sample from columns, by their names, shapes and dtypes. None means that nothing tells."""
    main, pictures = arrays[largest], [name for name, array in arrays.items() if _is_one_picture(name, array)]
    if len(pictures) > _MOST_PICTURES or any(re.search(r"(^|/)\d|\d/", name) for name in pictures):
        return False  # An array or a group for each sample.
    # A value for each row shows columns, though three coordinates may lie beside a picture's three channels.
    rows = len(main) if main.ndim else 0
    for name in (name for name, each in arrays.items() if name != largest and each.shape in ((rows,), (rows, 1))):
        if largest not in pictures or rows > _MOST_CHANNELS or (rows > 1 and words(name) & values.LABEL_WORDS):
            return False
    if largest in pictures or any(n.rpartition("/")[2].lower() in _LABELS and not a.ndim for n, a in arrays.items()):
        return True
    # A table may keep the mean of its pictures beside them.
    if main.ndim < 4 and any(content_of(name) and arrays[name].shape != main.shape[1:] for name in pictures):
        return True
    if len(arrays) == 1 and (main.shape[2:] == (3,) or (main.ndim == 2 and main.dtype == np.uint8)):
        # With nothing beside it, this is a picture sooner than a column of point clouds or of flat pictures.
        return bool(_MOST_CHANNELS < max(main.shape[:2]) <= 2 * min(main.shape[:2]))
    columns = {name: each.shape[1:] for name, each in arrays.items() if each.shape[:1] == (rows,)}
    if main.ndim < 2 or largest.endswith("s") or any(orders(content_of(n) or "picture", s) for n, s in columns.items()):
        return False  # Its name is a plural, or the rows are pictures.
    return None if rows <= _MOST_ASPECT * max(main.shape[1:]) else False  # A plane, a volume, or a few rows.


def _is_one_picture(name: str, array: Array) -> bool:
    """Returns whether an array is one picture, map or latent, and not a column of them."""
    shape, is_bytes, said = array.shape, array.dtype == np.uint8, words(name.rpartition("/")[2])
    content = None if said == {"x"} else content_of(name, is_bytes)
    if content == "latent":
        return bool(orders(content, shape)) and (len(shape) == 3 or shape[0] == 1)
    if len(shape) < 2:  # An encoded one.
        return content == "picture" and (is_bytes if shape else array.dtype.kind in "OSV")
    is_plural = any(word.endswith("s") and content_of(word) for word in said - {"pixels"})
    is_plane = role(name) is Role.DEPTH or is_map(name)
    if len(shape) == 2:
        return bool(content or is_plane) and not is_plural and _MOST_CHANNELS < max(shape) <= _MOST_ASPECT * min(shape)
    channels = (2,) if role(name) is Role.FLOW else (1,) if is_plane else (1, 3, 4)
    is_framed = shape[-1] in channels or (shape[0] in channels and not is_plural)
    return len(shape) == 3 and is_framed and sorted(shape)[1] > _MOST_CHANNELS and bool(content or is_plane or is_bytes)


def _field(store: Store, member: int, by_field: bool) -> str | None:
    return match[2] if by_field and (match := _FIELD_FILE.fullmatch(store.names[member])) else None


def _shapes(store: Store, member: int) -> dict[str, Array]:
    """Returns stand-ins with the shapes and dtypes of a file's arrays, or none if it is damaged."""
    name, where = store.names[member].lower(), store.where(store.names[member])
    with contextlib.suppress(DataError):
        if not name.endswith((*_HDF5, ".npz")) or (window := store.window(member)) is None:
            return {key: _row(value)[0, ...] for key, value in _content(store, member).items()}
        if name.endswith(".npz"):
            return {key: _blank(header) for key, (header, _) in npy_rows.headers(window, where).items()}
        with hdf5_file.opened_hdf5(window) as file:
            return {key: _upright(item, _blank(item)) for key, item in _hdf5_items(file, where).items()}
    return {}


def _blank(like: Any) -> Array:
    return np.broadcast_to(np.empty((), like.dtype if like.dtype.kind in "biuf" else object), like.shape)


def _upright(item: Any, array: Any) -> Any:
    if not (hasattr(item, "attrs") and matlab.is_array(item)):
        return array
    return array.reshape(()) if array.size == 1 else array.T


def _hdf5_items(file: Any, where: str) -> dict[str, Any]:
    """Returns the file's datasets and the attributes of its root, which often hold the label."""
    found, elsewhere = hdf5_file.datasets(file, where)
    if elsewhere := elsewhere + [name for name, item in found.items() if item.is_virtual or item.external]:
        raise DataError(where, f"the values of {elsewhere[0]} lie in other files", "Copy them into one with h5repack.")
    attributes = {name: np.asarray(value) for name, value in file.attrs.items() if name.lower() in _LABELS}
    return attributes | {name: item for name, item in found.items() if item.shape is not None}


def _content(store: Store, member: int) -> dict[str, Any]:
    name, data = store.names[member].lower(), store.read_at(member)
    window = Window(data, 0, len(data), where := store.where(store.names[member]))
    if name.endswith(".npz"):
        return npy_rows.npz(data, where)
    if name.endswith(_HDF5):
        with hdf5_file.opened_hdf5(window) as file:
            items = _hdf5_items(file, where)
            if (size := sum(item.nbytes for item in items.values())) > MAX_MEMBER_BYTES:
                raise too_large(where, size)
            return {key: _upright(item, item[()]) for key, item in items.items()}
    value = torch_file.load(window) if name.endswith(_TORCH) else values.unpickled(data, where)
    return dict(_flat(values.as_fields(value), "", window))


def _flat(fields: Mapping[Any, Any], prefix: str, window: Window) -> Iterator[tuple[str, Any]]:
    def read(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(read, value))
        return value.read(window) if isinstance(value, torch_file.Tensor) else value

    for name, value in fields.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{name}/", window)
        elif value is not None:
            yield f"{prefix}{name}", read(value)


def _row(value: Any) -> Array:
    """Returns a column whose only row is `value`."""
    if isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim == 1:
        value = value.tobytes() if is_encoded_picture(value.tobytes()) else value
    if not isinstance(value, bytes | str):
        with contextlib.suppress(ValueError, OverflowError):  # It is ragged.
            array = np.asarray(value)
            return array.astype(array.dtype.newbyteorder("="), copy=False)[None]
    return np.fromiter([value], object, 1)


class _Records(values.GroupedFiles):
    def __init__(self, store: Store, options: Options, classes: bool | None) -> None:
        super().__init__(store, _index(store, not detect(store)))
        self._options, probes = options, dict[int, dict[str, Rows]]()
        for index in spread(len(self), _PROBES):
            with contextlib.suppress(DataError):  # It is reported where a batch needs it.
                probes[index] = self._columns(index)
        fullest = max(probes.values(), key=len) if probes else self._columns(0)
        if odd := next((self.name(index) for index, each in probes.items() if not each.keys() & fullest.keys()), None):
            cause = f"it has no array in common with other files, which have {list(fullest)[:6]}"
            raise DataError(store.where(odd), cause, "Give the files of one kind, by their folder or a pattern.")
        image, label = (None, None) if options.columns else picture_and_label(store.path, fullest)
        label = label if label and words(label) & values.LABEL_WORDS else None
        self._renamed = {name: field for name, field in ((image, "image"), (label, "label")) if field not in fullest}
        fields = options.columns or self._fields(fullest)
        chosen(store.path, fullest, fields, options)  # Refuses what none could read.
        if classes is None:  # Where the files hold what is to be learnt, their folders are scenes or patients.
            classes = not any(values.raster_type(name).KIND != "image" for name in fields)
        self._has_classes = classes and "labels" in self._index and "label" not in fields

    def describe(self) -> Catalog:
        index = self._index
        catalog = super().describe().amended(splits=as_ranges(unpack_text(index["splits"])))
        if not self._has_classes:
            return catalog
        return catalog.amended(class_names=tuple(unpack_text(index["class_names"])), columns=index.some("labels"))

    def _columns(self, index: int) -> dict[str, Rows]:
        found: dict[str, Rows] = {}
        for member in self._members(index):
            field = _field(self._store, member, "by_field" in self._index)
            for name, value in (content := _content(self._store, member)).items():
                name = name if not field else field if len(content) == 1 else f"{field}/{name}"
                found[name] = InMemory(name, _row(value))
        if not found:
            raise DataError(self._store.where(self.name(index)), "it has no arrays", "Remove it.")
        return found

    def _fields(self, found: Mapping[str, Rows]) -> dict[str, str]:
        return {self._renamed.get(name, name): name for name in found}

    def read(self, index: int) -> View:
        found = self._columns(index)
        fields = {field: name for field, name in (self._options.columns or {}).items() if name in found}
        table = chosen(self._store.where(self.name(index)), found, fields or self._fields(found), self._options)
        view = table.read(0)
        return view.amended(label=self._index["labels"][index]) if self._has_classes else view


LAYOUT = Layout(
    "record_files",
    detect,
    open,
    sign="each of its files holds the arrays of one sample",
    open_all=open_all,
    splits_come_first=True,
    refines=("arrays",),
    holds_shards=detect,
    offers=lambda store, name: [{}] if name.lower().endswith(_ENDINGS) else [],
)
