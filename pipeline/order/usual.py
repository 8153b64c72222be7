"""What the records of a source usually hold, and how one record differs. Each split and bucket is taken by itself."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError, met_in
from viewgrain.core.fields.field import Field
from viewgrain.core.fields.mask import Mask
from viewgrain.core.fields.raster import Raster
from viewgrain.core.runs import Runs
from viewgrain.core.splits import catalog_of
from viewgrain.core.view import View
from viewgrain.grain_sources.catalog import spans_of
from viewgrain.grain_sources.files.retries import retrying
from viewgrain.grain_sources.source import Source
from viewgrain.pipeline.order.buckets import COLUMN, Buckets

# A record that is like the first few peers is taken as usual, so good data costs no more reads than that.
_FIRST_PEERS, _PEERS = 4, 32
# A field that fewer records have makes a mixed source, in which neither kind of record is odd.
_USUAL_SHARE = 0.6
_GOLDEN_STEP = (5**0.5 - 1) / 2
_DEEPEST, _NEAR = 3, 4096
_NARROWER = {"float64": "float32", "int64": "int32", "uint64": "uint32"}  # A batch cannot tell them apart.

Path = tuple[Any, ...]
"""The keys that lead to a field, through nested dicts. The record itself has none."""


class _Kind(NamedTuple):
    type: str
    shape: tuple[int | str, ...] | None = None


_ABSENT, _NONE = _Kind("absent"), _Kind("None")
_Kinds = dict[Path, _Kind]


class Oddity(NamedTuple):
    """A field in which a record differs from others."""

    path: Path
    own: _Kind
    usual: _Kind

    @property
    def is_of_type(self) -> bool:
        return not {self.own, self.usual} & {_ABSENT, _NONE}

    @property
    def is_of_length(self) -> bool:
        """Whether it is empty, or differs in the first axis alone."""
        own, usual = self.own.shape or (), self.usual.shape or ()
        return 0 in own or (self.own.type == self.usual.type and own[1:] == usual[1:])

    def __str__(self) -> str:
        name = repr("/".join(map(str, self.path)))
        if self.own == _ABSENT:
            return f"it lacks {name}, which other records have"
        if self.usual == _ABSENT:
            return f"it has {name}, which other records lack"
        own, usual = self.own.type, self.usual.type
        if own == usual:
            own, usual = (f"of shape {kind.shape}".replace("'", "") for kind in (self.own, self.usual))
        return f"{f'its {name}' if self.path else 'it'} is {own}, and in other records {usual}"


class _Peers:
    """The kinds of the fields of a few records."""

    def __init__(self, kinds: dict[int, _Kinds]) -> None:
        self._count = len(kinds)
        self._kinds = collections.Counter(item for each in kinds.values() for item in each.items())
        self._types = collections.Counter((path, kind.type) for path, kind in self._kinds.elements())
        self._held = collections.Counter(path for path, kind in self._kinds.elements() if kind != _NONE)
        commonest_last = sorted(self._kinds, key=lambda item: (self._types[item[0], item[1].type], self._kinds[item]))
        self.usual: _Kinds = {path: kind for path, kind in commonest_last if kind != _NONE and self._is_usual(path)}
        self.ranked = sorted(kinds.items(), key=lambda peer: -len(self.usual.items() & peer[1].items()))
        """Each record's number and kinds, the most usual first."""

    def _is_usual(self, path: Path) -> bool:
        return self._held[path] >= _USUAL_SHARE * self._count

    def nearly_all(self, count: int) -> bool:
        return self._count > 2 and count >= self._count - max(1, self._count // 16)

    def nearly_all_agree(self, oddity: Oddity) -> bool:
        return self.nearly_all(self._types[oddity.path, oddity.usual.type])

    def oddities(self, own: _Kinds, other: _Kinds, has_failed: bool) -> list[Oddity]:
        """Returns the outermost fields in which `own` differs from `other`, where `own` is the odd one."""
        found: list[Oddity] = []
        for path in other | own if own != other else ():
            oddity = Oddity(path, own.get(path, _ABSENT), other.get(path, _ABSENT))
            is_outermost = not path or own.get(path[:-1], _ABSENT) == other.get(path[:-1], _ABSENT) != _ABSENT
            if oddity.own != oddity.usual and is_outermost and self._is_odd(oddity, has_failed):
                found.append(oddity)
        return found

    def _is_odd(self, oddity: Oddity, has_failed: bool) -> bool:
        path, own, usual = oddity
        if usual in (_ABSENT, _NONE):
            return self.nearly_all(self._count - self._held[path])
        if own in (_ABSENT, _NONE):
            return has_failed or self._is_usual(path)
        if own.type == usual.type:
            return self.nearly_all(self._kinds[path, usual])
        return self._types[path, usual.type] + has_failed > self._types[path, own.type]


class Usual:
    """Compares a record with a few others of its split, which are read when first needed.

    Those are fixed by the source, so every host and worker reaches the same verdict. `among` narrows them to these
    record numbers. If `fields` is given, no others are compared.
    """

    def __init__(
        self,
        source: Any,
        fields: Collection[str] | None = None,
        among: Array | None = None,
        peers: int = _PEERS,
        buckets: Buckets | None = None,
    ) -> None:
        self.source, self._fields, self._among, self._most, self._buckets = source, fields, among, peers, buckets
        self._numbers: dict[int, list[int]] = {}
        self._firsts: dict[int, list[int]] = {}
        self._read: dict[int, _Kinds | None] = {}
        self._found: dict[int, _Peers] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Usual, (self.source, self._fields, self._among, self._most, self._buckets)

    def contrasts(self, record: int, sample: Any, has_failed: bool) -> list[tuple[int, list[Oddity]]]:
        """Returns the records beside which this one is odd, the most usual first, each with the fields that differ.

        If the steps have failed on it, it is also odd for lacking what only some records have.
        """
        own, split = _kinds_of(sample, self._fields), self._split(record)
        if not has_failed and all(self._kinds(peer) == own for peer in self._first_peers(record, split, own)):
            return []
        peers = self._peers(split)
        return [(number, odd) for number, kinds in peers.ranked if (odd := peers.oddities(own, kinds, has_failed))]

    def faults(self, record: int, sample: Any) -> list[Oddity]:
        """Returns the usual fields that a record lacks or holds in another type, whatever steps might take it.

        Annotations vary in length, and free-form dicts in their keys. So the first axis does not count, and other
        axes and nested fields count only if nearly all records agree.
        """
        peers, own = self._peers(self._split(record)), _kinds_of(sample, self._fields)
        return [
            oddity
            for oddity in peers.oddities(own, peers.usual, has_failed=False)
            if oddity.usual != _ABSENT and not oddity.is_of_length
            if len(oddity.path) < 2 or peers.nearly_all_agree(oddity)
        ]

    def example(self) -> Any:
        """Returns a usual record of the first record's split. Raises if none can be read."""
        ranked = self._peers(self._split(0)).ranked
        return self.source[ranked[0][0] if ranked else 0]

    def error(self, record: int, sample: Any, oddities: list[Oddity]) -> DataError:
        name = self.source.name(record) if isinstance(self.source, Source) else str(record)
        origin = next((f.origin for f in _fields_of(sample).values() if isinstance(f, Raster) and f.origin), "")
        where = origin if name != str(record) and name in origin else f"{origin}{origin and ', '}record {name}"
        remedy = "Correct or remove the record, or use steps that leave that field out or fill it in."
        return met_in(record, DataError(where, "; ".join(map(str, oddities)), remedy))

    @functools.cached_property
    def _splits(self) -> Array | None:
        """A number for each record's split and bucket, or None if there are none."""
        catalog, buckets = catalog_of(self.source), self._buckets
        if buckets is None and catalog and (stored := catalog.column(COLUMN)) is not None:
            buckets = Buckets(stored, len(self.source))
        if not (splits := self.source.splits if isinstance(self.source, Source) else None):
            return buckets.numbers if buckets else None
        numbers = np.zeros(len(self.source), np.min_scalar_type(len(splits)))
        # Where splits overlap, the smaller says more.
        for number, spans in enumerate(sorted(splits.values(), key=lambda spans: -sum(map(len, spans))), 1):
            for span in spans:
                numbers[span.start : span.stop : span.step] = number
        return Buckets(np.stack([numbers, buckets.numbers], axis=1), len(numbers)).numbers if buckets else numbers

    def _split(self, record: int) -> int:
        return 0 if self._splits is None else int(self._splits[record])

    def _peer_numbers(self, split: int) -> list[int]:
        if split not in self._numbers:
            members: Any = range(len(self.source)) if self._among is None else self._among
            if self._splits is not None:
                is_inside = self._splits == split
                members = Runs.of_spans(spans_of(is_inside)) if self._among is None else members[is_inside[members]]
            self._numbers[split] = [int(members[place]) for place in scattered(len(members), self._most)]
        return self._numbers[split]

    def _first_peers(self, record: int, split: int, own: _Kinds) -> list[int]:
        """Where one record costs a whole row group or download, they come from the one that `record` has paid for."""
        if split not in self._firsts:
            numbers = self._peer_numbers(split)
            columns = catalog.columns if (catalog := catalog_of(self.source)) else {}
            if "row_groups" in columns or ("handles" in columns and self.source.catalog.is_remote):
                near = np.arange(start := max(0, record - _NEAR), min(len(self.source), record + _NEAR))
                shards = self.source.catalog.shards(near)
                near = near[shards == shards[record - start]]
                # A whole shard may lack the labels that its source lists, which only a record elsewhere can show.
                lacks = "labels" in columns and ("label",) not in own and "label" in (self._fields or ["label"])
                numbers = [*numbers[:lacks], *near[scattered(len(near), _PEERS)].tolist()]
            self._firsts[split] = numbers[:_FIRST_PEERS]
        return self._firsts[split]

    def _kinds(self, record: int) -> _Kinds | None:
        if record not in self._read:
            kinds = None
            with contextlib.suppress(Exception):  # It is raised by the batch that needs this record.
                kinds = _kinds_of(retrying(self.source.__getitem__, record), self._fields)
            self._read[record] = kinds
        return self._read[record]

    def _peers(self, split: int) -> _Peers:
        if split not in self._found:
            self._found[split] = _Peers({n: kinds for n in self._peer_numbers(split) if (kinds := self._kinds(n))})
        return self._found[split]


def scattered(length: int, count: int) -> list[int]:
    """Returns about `count` places below `length`, with both ends. No period in the data matches their spacing."""
    places = [int((0.5 + step * _GOLDEN_STEP) % 1 * length) for step in range(count - 2)]
    return list(dict.fromkeys([*places, *(range(length) if length <= count else (0, length - 1))])) if length else []


def with_oddity(other: Any, odd: Any, path: Path) -> Any:
    """Returns the record `other` with the field at `path` as the record `odd` has it, or lacks it."""
    if not path:
        return odd
    fields, (key, *rest) = dict(_fields_of(other)), path
    if key in _fields_of(odd):
        fields[key] = with_oddity(fields.get(key), _fields_of(odd)[key], tuple(rest))
    else:
        del fields[key]
    return View.of(fields) if isinstance(other, View) else fields


def _fields_of(value: Any) -> Mapping[Any, Any]:
    return value.fields if isinstance(value, View) else value if isinstance(value, Mapping) else {}


def _kinds_of(sample: Any, fields: Collection[str] | None) -> _Kinds:
    def walk(path: Path, value: Any) -> Iterator[tuple[Path, _Kind]]:
        yield path, _kind(value)
        for key, inner in _fields_of(value).items() if len(path) < _DEEPEST else ():
            if path or fields is None or key in fields:
                yield from walk((*path, key), inner)

    return dict(walk((), sample))


def _kind(value: Any) -> _Kind:
    if value is None:
        return _NONE
    if isinstance(value, str | bytes):
        return _Kind("text" if isinstance(value, str) else "bytes")
    if isinstance(value, Mask):  # Unlike other rasters, it reaches a batch with the dtype and channels of its file.
        with contextlib.suppress(DataError):
            labels = value.samples()
            return _Kind(f"a {labels.ndim}-D vg.Mask of {_dtype_name(labels)}", ("H", "W", *labels.shape[2:]))
    if isinstance(value, Field | View):
        return _Kind(f"a vg.{'View' if isinstance(value, View) else type(value).__name__}")
    if isinstance(value, list | tuple):
        return _Kind("a list", (len(value),))
    if isinstance(value, bool | int | float | np.generic | np.ndarray):
        array = np.asarray(value)
        name = _dtype_name(array)
        return _Kind(f"a {array.ndim}-D array of {name}", array.shape) if array.ndim else _Kind(name)
    return _Kind("a dict" if isinstance(value, Mapping) else f"a {type(value).__name__}")


def _dtype_name(array: Array) -> str:
    return {"U": "text", "S": "bytes"}.get(array.dtype.kind) or _NARROWER.get(array.dtype.name, array.dtype.name)
