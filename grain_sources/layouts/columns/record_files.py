"""One HDF5 file, `.npz`, pickled dict or `torch.save` file for each record, as NYU Depth and Hypersim are published.

The shapes in a few files tell them from shards of columns. A record is read as a table of one row.
"""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.channels import Channels, content_of, orders
from viewgrain.core.codecs import is_encoded_picture
from viewgrain.core.errors import DataError
from viewgrain.core.limits import MAX_MEMBER_BYTES
from viewgrain.core.names import Role, is_map, role
from viewgrain.core.view import View
from viewgrain.grain_sources.catalog import NAMES, Catalog, spans_of
from viewgrain.grain_sources.files.file import File, too_large
from viewgrain.grain_sources.files.index_cache import pack_text, unpack_text
from viewgrain.grain_sources.files.window import Window
from viewgrain.grain_sources.layouts import values
from viewgrain.grain_sources.layouts.columns.columns import InMemory, Options, Rows, chosen, picture_and_label
from viewgrain.grain_sources.layouts.layout import Layout
from viewgrain.grain_sources.layouts.pictures.folders import are_shards
from viewgrain.grain_sources.layouts.splits import mentioned_splits
from viewgrain.grain_sources.layouts.text import is_paperwork
from viewgrain.grain_sources.records import hdf5_file, matlab, npy_rows, torch_file
from viewgrain.grain_sources.source import Source, spread
from viewgrain.grain_sources.stores import hashes
from viewgrain.grain_sources.stores.store import FilesStore, Store

_HDF5, _TORCH = (".h5", ".hdf5", ".hdf", ".mat"), (".pt", ".pth")
_ENDINGS = (*_HDF5, *_TORCH, ".npz", ".pkl", ".pickle")
_FIELD_FILE = re.compile(r"(.*\d)[._-]([a-z][^/\d.]*)\.\w+", re.IGNORECASE)  # Such as `frame.0007.depth.hdf5`.
_LABELS = "label", "cls", "class", "target", "y"
_PROBES, _MOST_PICTURES, _MOST_ASPECT = 4, 8, 4


def detect(store: Store) -> bool:
    sample = store.names.sample()
    return store.kind != "lmdb" and any(n.lower().endswith(_ENDINGS) for n in sample) and "starts" in _index(store)


def open(store: Store, *, columns: Mapping[str, str] | None = None, channels: Channels = None) -> Source:
    """Takes these options of `vg.open`.

    Args:
        columns: `{field: array}` to read, if not all, or if the choice of `image` and `label` is wrong.
        channels: "first" or "last", if the shape of the stored pictures or latents does not show it.
    """
    if not store.names.ending_with(_ENDINGS).any():
        raise DataError(store.path, f"it has no file that ends in {', '.join(_ENDINGS)}", "Leave layout= out.")
    return _Records(store, Options(columns, channels, store.encoding)).with_channels(channels)


def open_all(
    paths: Sequence[File],
    *,
    columns: Mapping[str, str] | None = None,
    channels: Channels = None,
    encoding: str | None = None,
) -> Source | None:
    """Opens files that were given one by one, unless they hold columns."""
    if not all(path.lower().endswith(_ENDINGS) for path in paths) or not paths[0].is_file():
        return None
    store = FilesStore(paths)
    store.encoding = encoding
    return open(store, columns=columns, channels=channels) if detect(store) else None


def _index(store: Store, is_asked_for: bool = False) -> Any:
    def build() -> dict[str, Array]:
        members = np.flatnonzero(store.names.ending_with(_ENDINGS))
        return _records(store, members, is_asked_for) | {"files": members[spread(len(members), _PROBES)]}

    return store.cached_from_files(f"files as records {is_asked_for}", build)


def _records(store: Store, members: Array, is_asked_for: bool) -> dict[str, Array]:
    """Returns the index of the files at `members`, or nothing if they are not records."""
    some = [name.lower() for name in store.names.spaced(256) if not is_paperwork(name)]
    if not is_asked_for and 2 * sum(name.endswith(_ENDINGS) for name in some) < len(some):
        return {}
    by_field = _by_field(store, members)
    if by_field and (is_asked_for or _are_records(store, by_field, by_field=True)):
        # Files of another kind may lie beside them, as Hypersim's cameras do.
        grouped = np.concatenate(by_field)
        if not _are_records(store, np.setdiff1d(members, grouped)[:, None]):
            return _table(store, grouped, np.cumsum([0, *map(len, by_field)]), by_field=True)
    is_fit = is_asked_for or _are_records(store, members[:, None])
    return _table(store, members, np.arange(len(members) + 1), by_field=False) if is_fit else {}


def _by_field(store: Store, members: Array) -> list[list[int]]:
    """Groups files of one array each by record, if the end of each name says which field it is."""
    some = (m for m in members[spread(len(members), 32)].tolist() if _FIELD_FILE.fullmatch(store.names[m]))
    if (first := next(some, None)) is None or len(_shapes(store, first)) != 1:
        return []
    found = [(match[1], match[2], m) for m in members.tolist() if (match := _FIELD_FILE.fullmatch(store.names[m]))]
    # Sibling folders such as `cam_00_colour` and `cam_00_depth` may hold different fields of the same records.
    keys = [re.sub(r"[^/\d]+(?=[^/]*/[^/]*$)", "", stem) for stem, _, _ in found]
    if len({(key, field) for key, (_, field, _) in zip(keys, found, strict=True)}) < len(found):
        keys = [stem for stem, _, _ in found]
    records: dict[str, list[int]] = {}
    for key, (_, _, member) in zip(keys, found, strict=True):
        records.setdefault(key, []).append(member)
    # `1_cat.h5` beside `2_dog.h5` names no field.
    return list(records.values()) if len(records) < len(found) or len({each[1] for each in found}) == 1 else []


def _table(store: Store, members: Array, starts: Array, by_field: bool) -> dict[str, Array]:
    """Returns the index. Top folders are classes, and a split's word in every path is a split."""
    index = {"members": members.astype(np.uint32), "starts": starts.astype(np.uint32), "by_field": np.array([by_field])}
    names = [store.names[member] for member in members[starts[:-1]].tolist()]
    if len(splits := list(itertools.takewhile(bool, map(mentioned_splits, names)))) == len(names):
        index |= _numbered("splits", splits)
    folders = [name.partition("/")[0] for name in names if "/" in name]
    are_splits = "splits" in index and all(map(mentioned_splits, set(folders)))
    if len(folders) == len(names) and len(set(folders)) > 1 and not are_splits and not are_shards(names):
        index |= _numbered("labels", folders)
    return index


def _numbered(column: str, texts: Sequence[Any]) -> dict[str, Array]:
    numbers = {text: number for number, text in enumerate(sorted(set(texts)))}
    return {
        column: np.array([numbers[text] for text in texts], np.int32),
        f"names of {column}": pack_text(list(numbers)),
    }


def _are_records(store: Store, records: Sequence[Any] | Array, by_field: bool = False) -> bool:
    """Returns whether a few records' files, apart from damaged ones, each hold one sample."""
    verdicts, row_shapes = [], set()
    for files in (records[index] for index in spread(len(records), _PROBES)):
        shapes = {_field(store, m, by_field) or name: s for m in files for name, s in _shapes(store, int(m)).items()}
        if shapes:
            verdicts.append(_is_one_sample(shapes))
            row_shapes.add(_largest(shapes).shape[1:])
            if verdicts[-1] is False or (verdicts[-1] is None and _largest(shapes).ndim != 2):
                return False
    # A plane under an unknown name may be a column of vectors, but those would have one length in every file.
    return bool(verdicts) and (all(verdicts) or (len(row_shapes) > 1 and len(set(map(len, row_shapes))) == 1))


def _largest(arrays: Mapping[str, Array]) -> Array:
    return max(arrays.values(), key=lambda array: array.size)


def _is_one_sample(arrays: Mapping[str, Array]) -> bool | None:
    """Tells the arrays of one sample from columns, by their names, shapes and dtypes. None means that nothing tells."""
    main = _largest(arrays)
    pictures = [name for name, array in arrays.items() if _is_one_picture(name, array)]
    lengths = {name: len(a) for name, a in arrays.items() if a is not main and a.ndim and a.shape[1:] in ((), (1,))}
    if len(pictures) > _MOST_PICTURES or any(re.search(r"(^|/)\d|\d/", name) for name in pictures):
        return False  # An array or a group for each sample.
    if main.ndim and len(main) in lengths.values():
        # A value for each row shows columns, though three coordinates may lie beside a picture's three channels.
        is_labelled = any(n == len(main) > 1 and values.words(name) & values.LABEL_WORDS for name, n in lengths.items())
        if is_labelled or len(main) > 4 or not any(arrays[name] is main for name in pictures):
            return False
    if any(name.rpartition("/")[2].lower() in _LABELS and not array.ndim for name, array in arrays.items()):
        return True
    if len(arrays) == 1 and (main.shape[2:] == (3,) or (main.ndim == 2 and main.dtype == np.uint8)):
        # With nothing beside it, this is a picture sooner than a column of point clouds or of flat pictures.
        return bool(pictures) or 4 < max(main.shape[:2]) <= 2 * min(main.shape[:2])
    has_planes = main.ndim == 3 and len(main) == 3 and any(each.shape == main.shape[1:] for each in arrays.values())
    if has_planes or any(arrays[name] is main for name in pictures):
        return True
    # A table may keep the mean of its pictures beside them.
    return (main.ndim < 4 and any(content_of(n) and arrays[n].shape != main.shape[1:] for n in pictures)) or None


def _is_one_picture(name: str, array: Any) -> bool:
    """Returns whether an array is one picture, map or latent, and not a column of them."""
    shape, said = array.shape, values.words(name.rpartition("/")[2])
    content = None if said == {"x"} else content_of(name, array.dtype == np.uint8)
    if content == "latent":
        return bool(orders(content, shape)) and (len(shape) == 3 or shape[0] == 1)
    if len(shape) < 2:  # An encoded one.
        return content == "picture" and (array.dtype == np.uint8 if shape else array.dtype.kind in "OSV")
    is_plural = any(word.endswith("s") and content_of(word) for word in said) and "pixels" not in said
    is_plane = role(name) is Role.DEPTH or is_map(name)
    channels = (2,) if role(name) is Role.FLOW else (1,) if is_plane else (1, 3, 4)
    if len(shape) == 2:
        return bool(content or is_plane) and not is_plural and 4 < max(shape) <= _MOST_ASPECT * min(shape)
    is_framed = shape[-1] in channels or (shape[0] in channels and not is_plural)
    return (
        len(shape) == 3 and is_framed and sorted(shape)[1] > 4 and bool(content or is_plane or array.dtype == np.uint8)
    )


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


class _Records(values.Typing):
    def __init__(self, store: Store, options: Options) -> None:
        self._store, self._options, self._index = store, options, _index(store, not detect(store))
        probes: dict[int, dict[str, Rows]] = {}
        for index in spread(len(self), _PROBES):
            with contextlib.suppress(DataError):  # It is reported where a batch needs it.
                probes[index] = self._columns(index)
        first, *_ = probes = probes or {0: self._columns(0)}
        if (odd := next((i for i in probes if not probes[i].keys() & probes[first].keys()), None)) is not None:
            cause = f"it has no array in common with {self.name(first)}"
            raise DataError(
                store.where(self.name(odd)), cause, "Give the files of one kind, by their folder or a pattern."
            )
        fullest = max(probes.values(), key=len)
        image, label = (None, None) if options.columns else picture_and_label(store.path, fullest)
        label = label if label and values.words(label) & values.LABEL_WORDS else None
        self._renamed = {name: field for name, field in ((image, "image"), (label, "label")) if field not in fullest}
        self._has_classes = "labels" in self._index and "label" not in (options.columns or self._fields(fullest))
        chosen(store.path, fullest, options.columns or self._fields(fullest), options)  # Refuses what none could read.

    def __len__(self) -> int:
        return len(self._index["starts"]) - 1

    def _members(self, index: int) -> list[int]:
        start, stop = self._index["starts"][index : index + 2]
        return list(self._index["members"][start:stop].tolist())

    def name(self, index: int) -> str:
        return self._store.names[self._members(range(len(self))[index])[0]]

    def describe(self) -> Catalog:
        store, index = self._store, self._index
        names = hashes.column(
            store, index, NAMES, len(self), lambda rows: hashes.of_names(store, index["members"][index["starts"][rows]])
        )
        splits = enumerate(unpack_text(index["names of splits"]) if "splits" in index else ())
        return Catalog(
            len(self),
            class_names=tuple(unpack_text(index["names of labels"])) if self._has_classes else (),
            columns={NAMES: names} | (index.some("labels") if self._has_classes else {}),
            splits={name: spans_of(index["splits"] == number) for number, name in splits},
            files=lambda: {"": store.in_top(index["members"])},
        )

    def _columns(self, index: int) -> dict[str, Rows]:
        found: dict[str, Rows] = {}
        for member in self._members(index):
            field = _field(self._store, member, self._index["by_field"].item())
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
    holds_shards=detect,
    offers=lambda store, name: [{}] if name.lower().endswith(_ENDINGS) else [],
)
