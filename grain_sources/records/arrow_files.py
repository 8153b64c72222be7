"""Parquet and Arrow files as numbered row groups, read by offset. Layouts decide what the columns mean."""

from __future__ import annotations

import abc
import contextlib
import re
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.core.limits import MAX_MEMBER_BYTES, MAX_UNPACKED_ARRAY_BYTES
from viewgrain.grain_sources.files import index_cache
from viewgrain.grain_sources.files.file import Cursor, File, truncated
from viewgrain.grain_sources.files.handles import Handle
from viewgrain.grain_sources.files.retries import is_storage_failure
from viewgrain.grain_sources.files.window import Window
from viewgrain.grain_sources.records import other_formats

_PARQUET, _ARROW_FILE, _CONTINUATION = b"PAR1", b"ARROW1\0\0", b"\xff" * 4
_SCHEMA, _DICTIONARY, _BATCH = 1, 2, 3
_MOST_COMPRESSION = 2**16  # Beyond what LZ4 or Zstandard can reach.
_NOTABLE_EXPANSION = 1.5  # Saved states depend on the estimate, so it must not follow small changes in pyarrow.


def pyarrow() -> Any:
    try:
        import pyarrow.parquet
    except ImportError:
        raise ImportError("Parquet and Arrow files need pyarrow. Install viewgrain's extra `arrow`.") from None
    return pyarrow


def has_signature(head: bytes) -> bool:
    """Returns whether `head` starts a Parquet or Arrow file, or an Arrow stream.

    A stream has no magic number, but starts with a short message whose length is a multiple of 8.
    """
    is_stream = head.startswith(_CONTINUATION) and len(head) > 12 and not head[4] % 8 and head[9:12] == bytes(3)
    return is_stream or head.startswith((_PARQUET, _ARROW_FILE))


def opened(file: File, constants: Mapping[str, Any]) -> GroupedFile:
    """Opens a file. `constants` are further columns, which have one value in all its rows."""
    if not has_signature(head := file.head(512)):
        what, remedy = other_formats.recognised(file, head) or ("neither Parquet nor Arrow", "Download it again.")
        raise DataError(file, f"it is {what}", remedy)
    return (_Parquet if head.startswith(_PARQUET) else _Ipc)(file, constants)


class GroupedFile(abc.ABC):
    """A file whose rows come in groups.

    Attributes:
        starts: The first row of each group, and then the number of rows.
        sizes: The bytes of each group's encoded values. See `expansion`.
    """

    is_mapped = False
    """Whether the file is memory-mapped, so that reading a row does not load its whole group."""
    reads_by_column: bool

    def __init__(self, file: File, constants: Mapping[str, Any]) -> None:
        self.file = file
        with self.reporting():
            self._index = index_cache.cached(f"arrow {file}", file.stamp, self._scan)
        self.starts, self.sizes = np.cumsum(np.append(0, self._index["rows"])), self._index["sizes"]
        if min(each.min(initial=0) for each in (self._index["rows"], self.sizes, self.starts)) < 0:
            raise truncated(file, "it claims a negative size")
        self.constants = {name: value for name, value in constants.items() if name not in self._stored_schema().names}

    @abc.abstractmethod
    def _scan(self) -> dict[str, Array]: ...

    @abc.abstractmethod
    def _read(self, group: int, columns: Sequence[str]) -> Any: ...

    @property
    def packed_schema(self) -> bytes:
        return self._index["schema"].tobytes()

    def _stored_schema(self) -> Any:
        with self.reporting():
            return pyarrow().ipc.read_schema(pyarrow().py_buffer(self.packed_schema))

    def schema(self) -> Any:
        schema = self._stored_schema()
        for name, value in self.constants.items():
            schema = schema.append(pyarrow().field(name, pyarrow().scalar(value).type))
        return schema

    def read(self, group: int, columns: Sequence[str]) -> Any:
        """Returns these columns of a row group as a table, validated because a bad offset would crash the process."""
        self._require_room(place := f"row group {group}: ", self.sizes.item(group))
        with self.reporting(place):
            table = self._read(group, [name for name in columns if name not in self.constants])
            table.validate(full=True)
        if table.num_rows != self._index["rows"][group]:
            raise truncated(self.file, f"row group {group} has lost rows")
        for name in self.constants.keys() & columns:
            table = table.append_column(name, pyarrow().repeat(self.constants[name], table.num_rows))
        return table

    def expansion(self, columns: Sequence[str]) -> float:
        """Returns how many times its size a group takes once these columns are decoded, going by the middle one.

        No header says so: a picture that repeats is stored once, and a run of equal numbers takes a few bytes.
        """

        def measured() -> dict[str, Array]:
            group = self.starts.searchsorted(self.starts[-1] // 2, "right").item() - 1
            ratio = self.read(group, columns).get_total_buffer_size() / max(1, self.sizes.item(group))
            return {"": np.array([ratio if ratio > _NOTABLE_EXPANSION else 1.0])}

        with contextlib.suppress(DataError):  # It is reported where a batch needs that group.
            return float(index_cache.cached(f"expansion {columns} {self.file}", self.file.stamp, measured)[""].item())
        return 1.0

    def _require_room(self, place: str, size: int) -> None:
        if size > MAX_UNPACKED_ARRAY_BYTES and not self.is_mapped:
            cause = f"{place}it claims {size:,} bytes, and the limit is {MAX_UNPACKED_ARRAY_BYTES:,}"
            raise DataError(self.file, cause, "Download it again, or write it with smaller row groups.")

    @contextlib.contextmanager
    def reporting(self, place: str = "") -> Iterator[None]:
        try:
            yield
        except (pyarrow().ArrowException, OSError, ValueError, KeyError, OverflowError, struct.error) as error:
            if isinstance(error, MemoryError):  # Parquet's pages state their own sizes, which only pyarrow sees.
                self._require_room(place, max(map(int, re.findall(r"\d+", str(error))), default=0))
            if is_storage_failure(error) or isinstance(error, MemoryError):
                raise
            raise truncated(self.file, place + str(error).strip().partition("\n")[0][:120]) from None


class _UnbufferedCursor(Cursor):
    """A cursor with no read-ahead or buffer. Parquet asks for whole columns, so those would only add a copy."""

    def __init__(self, file: File) -> None:
        super().__init__(file)
        self._read = file.read

    def read(self, size: int = -1) -> bytes:
        return self.next_bytes(self._size if size < 0 else size)


class _Parquet(GroupedFile):
    reads_by_column = True

    def __init__(self, file: File, constants: Mapping[str, Any]) -> None:
        self._footer = Handle(_footer, file)
        super().__init__(file, constants)

    def _scan(self) -> dict[str, Array]:
        footer = self._footer.get()
        # `group.column` is never called: on a damaged footer it aborts the process.
        groups = [footer.row_group(number) for number in range(footer.num_row_groups)]
        with _reader(self.file, footer) as reader:
            schema = reader.schema_arrow
        return {
            "rows": np.array([group.num_rows for group in groups], np.int64),
            "sizes": np.array([group.total_byte_size for group in groups], np.int64),
            "schema": np.frombuffer(schema.serialize(), np.uint8),
        }

    def _read(self, group: int, columns: Sequence[str]) -> Any:
        with _reader(self.file, self._footer.get()) as reader:
            # Columns are chosen by index, since the reader takes a dot in a name for a struct's field.
            paths = enumerate(reader.reader.column_paths)
            leaves = [number for number, path in paths if path[0] in columns]
            return reader.reader.read_row_group(group, column_indices=leaves, use_threads=False)


@contextlib.contextmanager
def _reader(file: File, footer: Any) -> Iterator[Any]:
    """Yields a new Parquet reader. Each read needs its own, since threads cannot share one."""
    cursor = _UnbufferedCursor(file)
    try:
        yield pyarrow().parquet.ParquetFile(cursor, metadata=footer, pre_buffer=False, page_checksum_verification=True)
    finally:
        cursor.raise_failure()


def _footer(file: File) -> Any:
    with _reader(file, None) as reader:
        return reader.metadata


class _Ipc(GroupedFile):
    """An Arrow IPC stream or file. The headers are parsed here, since pyarrow lists batches only by reading them."""

    def __init__(self, file: File, constants: Mapping[str, Any]) -> None:
        super().__init__(file, constants)
        self.is_mapped = self.reads_by_column = file.is_local and not self._index["is_compressed"].item()
        self._memory = Handle(type(file).mapped, file)

    def _scan(self) -> dict[str, Array]:
        file, batches, heads, is_compressed = self.file, [], list[tuple[int, int]](), False
        at = len(_ARROW_FILE) if file.head(8) == _ARROW_FILE else 0
        while header := _header(file.read, at):
            kind, end = header.number(1, "B"), at + 8 + len(header.data) + header.number(3, "Q")
            if kind == _BATCH:
                batch = header.table(2)
                is_compressed |= batch.has(3)
                batches.append((batch.number(0, "I"), end - at, at, len(heads)))
            elif kind in (_SCHEMA, _DICTIONARY):
                heads.append((at, end - at))
            at = end
        rows, sizes, offsets, heads_before = np.array(batches, np.int64).reshape(-1, 4).T
        return {
            "rows": rows,
            "sizes": sizes,
            "offsets": offsets,
            "heads_before": heads_before,
            "heads": np.array(heads, np.int64).ravel(),
            "is_compressed": np.array([is_compressed]),
            "schema": np.frombuffer(file.read(*heads[0]) if heads else b"", np.uint8),
        }

    def _read(self, group: int, columns: Sequence[str]) -> Any:
        arrow, start, size = pyarrow(), self._index["offsets"].item(group), self.sizes.item(group)
        message = self._memory.get()[start : start + size] if self.is_mapped else self.file.read(start, size)
        spans = self._index["heads"].reshape(-1, 2)[1 : self._index["heads_before"].item(group)].tolist()
        messages = [*(self.file.read(*span) for span in spans), message]
        if self._index["is_compressed"].item():
            windows = (Window(bytes(each), 0, len(each), self.file) for each in messages)
            self._require_room(f"row group {group}: ", sum(_unpacked_size(window.read, 0) for window in windows))
        if spans:  # A dictionary-encoded column needs the dictionary messages before its batch.
            batch = arrow.ipc.open_stream(b"".join([self.packed_schema, *messages])).read_next_batch()
        else:
            batch = arrow.ipc.read_record_batch(arrow.py_buffer(message), self._stored_schema())
        return arrow.Table.from_batches([batch]).select(columns)


def _header(read: Callable[[int, int], bytes], at: int) -> _FlatTable | None:
    """Returns the header of the message at `at`, or None at the end of the stream."""
    mark, length = struct.unpack("<4sI", read(at, 8))
    if mark != _CONTINUATION or length > MAX_MEMBER_BYTES:
        raise ValueError("a message does not start as Arrow's do")
    return _FlatTable(read(at + 8, length)) if length else None


def _unpacked_size(read: Callable[[int, int], bytes], at: int) -> int:
    """Returns the bytes that a compressed batch's buffers claim to hold, or 0 for a plain batch."""
    if not (header := _header(read, at)):
        return 0
    batch = header.table(2) if header.number(1, "B") == _BATCH else header.table(2).table(1)
    body, total = at + 8 + len(header.data), 0
    for offset, length in batch.pairs(2) if batch.has(3) else ():
        if (size := struct.unpack("<q", read(body + offset, 8))[0] if length else 0) > _MOST_COMPRESSION * length:
            raise ValueError(f"a buffer of {length:,} bytes claims to hold {size:,}")
        total += max(size, 0)
    return total


class _FlatTable:
    """A FlatBuffers table, whose fields are accessed by number."""

    def __init__(self, data: bytes, pointer: int = 0) -> None:
        self.data, self._start = data, pointer + struct.unpack_from("<I", data, pointer)[0]
        self._vtable = self._start - struct.unpack_from("<i", data, self._start)[0]

    def _field_offset(self, field: int) -> int:
        is_listed = 4 + 2 * field < struct.unpack_from("<H", self.data, self._vtable)[0]
        return int(struct.unpack_from("<H", self.data, self._vtable + 4 + 2 * field)[0]) if is_listed else 0

    def has(self, field: int) -> bool:
        return bool(self._field_offset(field))

    def number(self, field: int, format: str) -> int:
        place = self._field_offset(field)
        return int(struct.unpack_from(f"<{format}", self.data, self._start + place)[0]) if place else 0

    def table(self, field: int) -> _FlatTable:
        return _FlatTable(self.data, self._start + self._field_offset(field))

    def pairs(self, field: int) -> Iterator[tuple[int, int]]:
        start = self._start + self._field_offset(field) + self.number(field, "I") + 4
        count = struct.unpack_from("<I", self.data, start - 4)[0] if self.has(field) else 0
        return struct.iter_unpack("<QQ", self.data[start : start + 16 * count])
