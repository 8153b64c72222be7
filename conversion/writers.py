"""Writes one shard of records in each container format. The same records always give the same bytes."""

from __future__ import annotations

import itertools
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable

import lmdb
import numpy as np

from viewgrain.grain_sources.records.array_record_file import array_record_module

_LMDB_TRANSACTION_BYTES = 2**24


def _write_array_record(path: str, records: Iterable[bytes]) -> None:
    # Pictures are compressed already, and groups of one keep random access cheap.
    writer = array_record_module().ArrayRecordWriter(path, "group_size:1,uncompressed,max_parallelism:1")
    for record in records:
        _raising_os_error(writer.write, record)
    _raising_os_error(writer.close)


def _raising_os_error(action: Callable[..., object], *arguments: object) -> None:
    try:
        action(*arguments)
    except RuntimeError as error:
        raise OSError(str(error)) from None


def _write_lmdb(path: str, records: Iterable[bytes]) -> None:
    numbered = ((number.to_bytes(8), record) for number, record in enumerate(records))
    try:
        # The map is only address space: the file grows as it is written.
        with lmdb.open(path, map_size=2**38, subdir=False, lock=False, sync=False, lib_version=0) as environment:
            for first in numbered:
                with environment.begin(write=True) as transaction:
                    written = 0
                    for key, record in itertools.chain([first], numbered):
                        transaction.put(key, record, append=True)
                        written += len(record)
                        if written > _LMDB_TRANSACTION_BYTES:
                            break
            size = (environment.info()["last_pgno"] + 1) * environment.stat()["psize"]
    except lmdb.Error as error:
        raise OSError(str(error)) from None
    if os.path.getsize(path) < size:  # Free pages at the end are not written, which would look like truncation.
        os.truncate(path, size)


def _write_hdf5(path: str, records: Iterable[bytes]) -> None:
    """Contiguous storage needs its size up front, so the records pass through a temporary file."""
    import h5py

    with tempfile.TemporaryFile(dir=os.path.dirname(path)) as spool:
        offsets = np.cumsum([0, *map(spool.write, records)], dtype="<i8")
        # h5py only lays the file out. It does not survive a full disk in the middle of a write.
        try:
            with h5py.File(path, "w", locking=False) as file:
                starts = []
                for name, dtype, length in (("offsets", "<i8", len(offsets)), ("records", "u1", offsets[-1])):
                    storage = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
                    storage.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
                    column = file.create_dataset(
                        name, (length,), dtype, dcpl=storage, fill_time="never", track_times=False
                    )
                    starts.append(column.id.get_offset() or 0)  # Without records there is none.
        except RuntimeError as error:
            raise OSError(str(error)) from None
        with open(path, "r+b") as output:
            output.seek(starts[0])
            output.write(offsets.tobytes())
            output.seek(starts[1])
            spool.seek(0)
            shutil.copyfileobj(spool, output)


WRITERS = {
    "arrayrecord": (_write_array_record, "array_record"),
    "lmdb": (_write_lmdb, "lmdb"),
    "hdf5": (_write_hdf5, "h5"),
    "tfds": (_write_array_record, "array_record"),
}
