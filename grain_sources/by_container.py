"""A source class for each container, for programs that know what their files are."""

from __future__ import annotations

import copy
import functools
from collections.abc import Collection
from typing import Any, ClassVar

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.grain_sources import opening
from viewgrain.grain_sources.files import paths
from viewgrain.grain_sources.files.file import File
from viewgrain.grain_sources.files.paths import Paths
from viewgrain.grain_sources.files.session import Session
from viewgrain.grain_sources.layouts.columns.decoded import Decode
from viewgrain.grain_sources.records import containers, manifest
from viewgrain.grain_sources.records.converted import CONVERTED, open_converted
from viewgrain.grain_sources.source import Source, is_from_outside, spread
from viewgrain.grain_sources.stores.store import FolderStore
from viewgrain.grain_sources.wrappers import Rewritten

_TITLES = {
    "arrayrecord": "ArrayRecord",
    "lmdb": "LMDB",
    "hdf5": "HDF5",
    "tfrecord": "TFRecord",
    "arrow": "Parquet or Arrow",
    "numpy": "NumPy",
}
_PARTS_CHECKED = 4


class _OfContainer(Rewritten):
    container: ClassVar[str]

    def __init__(self, path: Paths, decode: Decode | None = None, **options: Any) -> None:
        source: Paths | Source = path
        with Session(options.get("storage_options")):
            files = paths.expand(path)
            for file in (files[number] for number in spread(len(files), _PARTS_CHECKED)):
                self._check(file, decode)
            if len(files) == 1 and containers.kind_of(files[0]) == "converted":
                source = open_converted(files[0]).amended(inputs=(paths.given(files[0]),))
        options |= {} if decode is None else {"decode": decode}
        super().__init__(opening.open(source, **options))
        self.stores_mirrors = self.inner.stores_mirrors

    def _check(self, path: File, decode: Decode | None) -> None:
        title, (found, is_converted) = _TITLES[self.container], _container_of(path)
        if found == "directory":
            remedy = "Give the files by name or by a pattern, or use vg.open."
            raise DataError(path, f"it is a folder that is not made up of {title} files", remedy)
        if found != self.container:
            raise DataError(path, f"it is {_TITLES.get(found, found.upper())}, not {title}", "Use vg.open.")
        if is_converted and decode is not None:
            raise ValueError(f"{path} was written by vg.convert, so its records are views already. Leave decode= out.")

    def __getattr__(self, name: str) -> Any:
        """Forwards what only some sources have, such as a converted dataset's `table`."""
        if name.startswith("_") or name == "inner":
            raise AttributeError(name)
        return getattr(self.inner, name)

    # A subclass may override `read`, which these shortcuts would pass by.
    @functools.cached_property
    def fingerprint(self) -> str:
        return super(Rewritten, self).fingerprint if is_from_outside(self) else self.inner.fingerprint

    def read_rows(self, indices: Array) -> dict[str, Any] | None:
        return super().read_rows(indices) if is_from_outside(self) else self.inner.read_rows(indices)

    def only(self, fields: Collection[str]) -> Source:
        if is_from_outside(self) or (inner := self.inner.only(fields)) is self.inner:
            return self
        narrow = copy.copy(self)
        narrow.inner = inner
        return narrow


def _container_of(path: File) -> tuple[str, bool]:
    """Returns the container of the records at `path`, and whether `vg.convert` wrote them."""
    kind = containers.kind_of(path)
    if kind == "converted":
        return ("arrayrecord" if (listed := manifest.read(path).container) == "tfds" else listed), True
    if kind == "tfds":
        return ("arrayrecord" if any(".array_record-" in name for name in path.children()) else "tfrecord"), False
    if kind == "directory" and (inner := containers.inside(folder := FolderStore(path))):
        return _container_of(path.at(folder.where(inner[0])))
    return kind, False


class ArrayRecordSource(_OfContainer):
    """A Grain source over anyone's ArrayRecord files, or over a dataset that `vg.convert` wrote in that format.

    Records that are pictures, `tf.Example`s, or pickled or MessagePack dicts are recognised, as by `vg.open`.

    >>> import json, tempfile
    >>> from array_record.python.array_record_module import ArrayRecordWriter
    >>> path = f"{tempfile.mkdtemp()}/mine.array_record"
    >>> writer = ArrayRecordWriter(path, "group_size:1")
    >>> writer.write(b'{"caption": "a cat"}')
    >>> writer.close()
    >>> vg.grain_sources.ArrayRecordSource(path, decode=json.loads)[0]["caption"]
    'a cat'

    Args:
        path: A file, a list of shards, a pattern or a folder, on a disk or at a URL.
        decode: A function from one record's bytes to a dict or a `vg.View`. Nothing is then detected. If it raises,
            the record is a bad one.
        **options: Those of `vg.open`, such as `split` or `storage_options`.
    """

    container = "arrayrecord"


class LMDBSource(_OfContainer):
    """A Grain source over anyone's LMDB, or over a dataset that `vg.convert` wrote in that format.

    Args:
        path: A database's folder or file, or several as a list, a pattern or their folder, on a disk or at a URL.
        decode: A function from one value's bytes to a dict or a `vg.View`. Every key is then a record, except for
            `length`, `__len__`, `__keys__` and the like. If it raises, the record is a bad one.
        **options: Those of `vg.open`, such as `split` or `storage_options`.
    """

    container = "lmdb"


class HDF5Source(_OfContainer):
    """A Grain source over anyone's HDF5 files, or over a dataset that `vg.convert` wrote in that format.

    Args:
        path: A file, a list of shards, a pattern or a folder, on a disk or at a URL.
        decode: A function from one row of the file's column of variable-length bytes to a dict or a `vg.View`. The
            other columns become further fields. If it raises, the record is a bad one.
        **options: Those of `vg.open`, such as `columns` or `storage_options`.
    """

    container = "hdf5"


for _kind in (ArrayRecordSource, LMDBSource, HDF5Source):  # What `vg.convert` returns is an instance too.
    _kind.register(CONVERTED[_kind.container])
