"""The metadata of a source: what is known without reading its records."""

from __future__ import annotations

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any, NoReturn, TypeAlias, cast

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.splits import Facts, Splits, roles_in
from viewgrain.grain_sources.diagnostics import Diagnostics, combined

Column: TypeAlias = Array | Callable[[Array], Array | None]

OF_STORAGE = ("shards", "handles", "row_groups")
"""The columns that describe how the records are stored. Conversion does not copy them."""
NAMES, DETAILS = "name_hashes", "detail_hashes"
"""Columns of uint64 for the fingerprint: each record's name, and whatever else the index holds, such as its lens."""
KEYS = "record_keys"
"""The column in which conversion keeps `record_keys`, where they cannot be derived."""
SIZES = "canvas_sizes"
"""The column behind `Source.sizes`. A wrapper that changes any canvas must not pass it on, and a user's never does."""
ANNOTATED = ("has_instances", "has_mask")
"""Columns of bool, for a dataset in which only some records have objects, or masks."""

_IDS = "category_ids"
ID_TABLES = "category_id_tables"
"""If joined parts give a class different ids: each part's ids in `about`, and a column of each record's part."""


@dataclasses.dataclass(frozen=True, eq=False)
class Catalog(Facts):
    """A source's metadata: what is known without reading its records. Subsets, joins and conversion keep it.

    Attributes:
        length: The number of records.
        layout: The name of the layout or container that the source was read as.
        class_names: The name of each label.
        group_names: The name of each group, which is an object or a scene.
        columns: Per-record values by name. Each column is an array, or a function that takes an array of record indices
            and returns their values, or None if they are unknown. The package uses `labels`, `groups`, `frames` (the
            frame number within the scene), `poses` (12 numbers: the top three rows of `world_from_camera`),
            `depth_range` (near and far, or NaN) and `shards` (a number shared by the records of one file).
        splits: The ranges of record indices in each split.
        split_was_named: Whether the user chose the records with `split=`. If not, training leaves out held-out ones.
        roles_in_whole: For a subset, a function that says which of its records the whole has for training.
        about: Facts about the whole dataset, as JSON values. Joins keep these right: `category_ids` and `is_thing`,
            which have a value for each class; `class_masks`, true if `mask` holds labels; and `class_fields`, the names
            of other fields that do.
        files: A function that returns which files the layout uses, as positions from `store.in_top`. The key "" holds
            the files that it reads, and any other key is the reason for skipping those under it. `vg.open` warns about
            the remaining files.
        diagnostics: What the layout has to say to `vg.open`, `viewgrain info` and `viewgrain check`.
        account: `vg.open`'s summary of which files were read or skipped, as JSON values.
        poses_as: The direction and axes of the poses in the files, before the layout converted them.
        corrections: The `vg.open` options that corrected poses or depth, with one entry for each time any were applied.
        stored_form: A function that returns the source that conversion writes in place of the records. It takes the
            source being converted, and that source's record indices in this catalog (None for all). The layout's
            `restore` undoes it when the converted dataset is opened.
        tables: A function that returns extra files for conversion to store beside the records, by name. A name consists
            of letters, digits and `_`.
        inputs: The paths given to `vg.open`.
        is_foreign: Whether reading runs code from outside the package.
        slow_columns: The columns that take a pass over the data to read, which the fingerprint therefore leaves out.
        group_arrays: Per-group arrays by name, each as a function that takes a group number and returns an array or
            None. The package uses `covisibility` (a square matrix indexed by frame number), `pairs` (rows of two frame
            numbers and a score) and `points` (rows of x, y, z, red, green and blue).
    """

    length: int
    _: KW_ONLY
    layout: str = "custom"
    class_names: tuple[str, ...] = ()
    group_names: tuple[str, ...] = ()
    columns: Mapping[str, Column] = dataclasses.field(default_factory=dict)
    splits: Splits = dataclasses.field(default_factory=dict)
    split_was_named: bool = False
    roles_in_whole: Callable[[], Array | None] | None = None
    about: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    files: Callable[[], Mapping[str, Array]] | None = None
    diagnostics: Diagnostics = Diagnostics()  # noqa: RUF009
    account: Mapping[str, Any] | None = None
    poses_as: tuple[str, str] = ("world_from_camera", "opencv")
    corrections: tuple[Mapping[str, Any], ...] = ()
    stored_form: Callable[[Any, Array | None], Any] | None = None
    tables: Callable[[], Mapping[str, bytes]] = dict
    inputs: tuple[Any, ...] = ()
    is_foreign: bool = False
    slow_columns: frozenset[str] = frozenset()
    group_arrays: Mapping[str, Callable[[int], Any]] = dataclasses.field(default_factory=dict)

    @property
    def is_remote(self) -> bool:
        """Whether any of the records come from a bucket or a web server."""
        return not all(path.is_local for path in self.inputs)

    def group_array(self, name: str, group: int) -> Array | None:
        """Returns one group's array from `group_arrays[name]`, or None if there is none."""
        found = self.group_arrays[name](int(group)) if name in self.group_arrays else None
        return None if found is None else np.asarray(found)

    def column(self, name: str, rows: Array | None = None) -> Array | None:
        """Returns a column's values for the records at `rows` (by default all), or None if they are unknown."""
        column = self.columns.get(name)
        if callable(column):
            return column(np.arange(self.length) if rows is None else rows)
        return column if column is None or rows is None else column[rows]

    def shards(self, rows: Array) -> Array:
        """Returns the shard number of each record at `rows`. Without a `shards` column, all are in shard 0."""
        shards = self.column("shards", rows)
        return np.zeros_like(rows) if shards is None else shards

    def amended(self, **changes: Any) -> Catalog:
        """Returns a copy with these attributes replaced, except that it keeps its `columns` and `diagnostics`."""
        changes["columns"] = {**self.columns, **changes.get("columns", {})}
        if "splits" in changes:  # Nobody has chosen among new splits yet.
            changes = {"split_was_named": False, "roles_in_whole": None} | changes
        changes["diagnostics"] = combined([self.diagnostics, changes.get("diagnostics", Diagnostics())])
        return dataclasses.replace(self, **changes)

    def take(self, length: int, origin: Callable[[Array], Array]) -> Catalog:
        """Returns the catalog of a subset of `length` records. No column is read until it is used.

        `origin` maps an array of indices in the subset to their indices in this catalog.
        """

        def column(name: str, rows: Array) -> Array | None:
            return _unless_unlabelled(name, self.column(name, origin(rows)))

        def splits() -> Iterator[tuple[str, list[range]]]:
            kept = origin(np.arange(length if self.splits else 0))
            for name, spans in self.splits.items():
                starts, stops = np.sort([span.start for span in spans]), np.sort([span.stop for span in spans])
                if inside := spans_of(starts.searchsorted(kept, "right") > stops.searchsorted(kept, "right")):
                    yield name, inside

        def roles() -> Array | None:
            whole = self.roles_in_whole() if self.roles_in_whole else None
            whole = roles_in(self.splits, self.length) if whole is None else whole
            return None if whole is None else whole[origin(np.arange(length))]

        form = self.stored_form
        taken = dataclasses.replace(
            self,
            length=length,
            columns={name: functools.partial(column, name) for name in self.columns},
            splits=_LazySplits(splits),
            roles_in_whole=roles,
            stored_form=form
            and (lambda source, rows: form(source, origin(np.arange(length) if rows is None else rows))),
        )
        return _with_own_ids(taken)

    def doubled(self) -> Catalog:
        """Returns the catalog of all records followed by their mirror images, which get new group numbers."""

        def groups(rows: Array) -> Array | None:
            own = self.column("groups")
            return None if own is None else np.concatenate([own, own + own.max() + 1])[rows]

        twice = self.take(2 * self.length, lambda rows: rows % self.length)
        return twice.amended(
            split_was_named=self.split_was_named,
            roles_in_whole=twice.roles_in_whole,
            group_names=(),
            group_arrays={},
            columns={"groups": groups} if "groups" in self.columns else {},
            splits={
                name: [range(span.start + shift, span.stop + shift) for shift in (0, self.length) for span in spans]
                for name, spans in self.splits.items()
            },
        )

    @staticmethod
    def concat(parts: Sequence[Catalog]) -> Catalog:
        """Returns the catalog of `parts` joined end to end.

        Each part keeps groups of its own. If the parts have different class names, the labels are renumbered to index
        the sorted union of the names.
        """
        first, starts = parts[0], np.cumsum([0, *(part.length for part in parts)])
        class_names = common_names(parts)
        parts, of_classes = _with_common_classes(parts, class_names)

        @functools.cache
        def first_groups() -> list[int]:
            counts = (len(p.group_names) or int(np.max(cast(Array, p.column("groups")), initial=-1)) + 1 for p in parts)
            return list(itertools.accumulate(counts, initial=0))

        def of_part(name: str, number: int, rows: Array) -> Array | None:
            part = parts[number]
            if name == "shards":
                return np.asarray(part.shards(rows) * len(parts) + number)
            if (values := part.column(name, rows)) is None:
                return np.full((len(rows), 2), np.nan) if name == "depth_range" else None
            if name == "labels" and (table := renumbering(part.class_names, class_names)) is not None:
                return np.asarray(table[values])
            return values + first_groups()[number] if name == "groups" else values

        def column(name: str, rows: Array) -> Array | None:
            numbers = starts.searchsorted(rows, "right") - 1
            order, pieces = np.argsort(numbers, kind="stable"), []
            present, edges = np.unique(numbers[order], return_index=True)
            for number, chosen in zip(present.tolist(), np.split(order, edges[1:]), strict=False):
                if (piece := of_part(name, number, rows[chosen] - starts[number])) is None:
                    return None
                pieces.append(piece)
            return _unless_unlabelled(name, np.concatenate(pieces)[np.argsort(order)]) if pieces else None

        def group_array(name: str, group: int) -> Any:
            number = bisect.bisect_right(first_groups(), group) - 1
            read = parts[number].group_arrays.get(name)  # A matrix that is read by rows stays unread.
            return read and read(group - first_groups()[number])

        splits: dict[str, list[range]] = {}
        for part, start in zip(parts, starts.tolist(), strict=False):
            for name, span in ((name, span) for name, spans in part.splits.items() for span in spans):
                known = splits.setdefault(name, [])
                begin = known.pop().start if known and known[-1].stop == start + span.start else start + span.start
                known.append(range(begin, start + span.stop))
        forms = {part.stored_form for part in parts}
        shared = [name for name in parts[0].columns if all(name in part.columns for part in parts)]
        shared += ["depth_range"] * any("depth_range" in part.columns for part in parts)
        about = {k: v for k, v in parts[0].about.items() if all(part.about.get(k) == v for part in parts)}
        joined = Catalog(
            int(starts[-1]),
            layout=max(parts, key=lambda part: part.length).layout,
            class_names=class_names,
            group_names=tuple(n for p in parts for n in p.group_names) if all(p.group_names for p in parts) else (),
            columns={name: functools.partial(column, name) for name in (*shared, "shards")},
            group_arrays={name: functools.partial(group_array, name) for part in parts for name in part.group_arrays},
            splits=splits,
            about=about | of_classes,
            diagnostics=combined(part.diagnostics for part in parts),
            poses_as=first.poses_as,
            stored_form=first.stored_form if len(forms) == 1 else _refuse_joined if len(forms - {None}) > 1 else None,
            inputs=tuple(path for part in parts for path in part.inputs),
            is_foreign=any(part.is_foreign for part in parts),
            slow_columns=frozenset().union(*(part.slow_columns for part in parts)),
        )
        return _with_own_ids(joined)


def _with_common_classes(parts: Sequence[Catalog], names: tuple[str, ...]) -> tuple[list[Catalog], dict[str, Any]]:
    """Takes what `about` says of each class out of the parts, and returns it for the classes `names` of their join."""

    def aligned(part: Catalog, values: Sequence[Any]) -> list[Any]:
        if part.class_names == names:
            return list(values)
        by_name = dict(zip(part.class_names, values, strict=False))
        return list(map(by_name.get, names))

    named, about = [part for part in parts if part.class_names], dict[str, Any]()
    if fields := sorted({field for part in parts for field in part.about.get("class_fields", ())}):
        about["class_fields"] = fields
    has_things = named and all("is_thing" in part.about for part in named)
    if has_things and (things := _agreed([aligned(part, part.about["is_thing"]) for part in named])):
        about["is_thing"] = things
    # Classes of one name become one class, which then has no id of its own.
    has_ids = all(
        part.about.keys() & {_IDS, ID_TABLES} and (part.class_names == names or _are_distinct(part.class_names))
        for part in named
    )
    tables, places = list[list[Any]](), list[Column]()
    for part in parts if named and has_ids else ():
        own = part.about.get(ID_TABLES) or [part.about.get(_IDS, [])]
        places.append(functools.partial(_table_numbers, part, len(tables)))
        tables += [aligned(part, ids) for ids in own]
    if ids := _agreed_ids(tables):
        about[_IDS], places = ids, []
    elif tables:
        about[ID_TABLES] = tables
    bare = []
    for part, place in itertools.zip_longest(parts, places):
        rest = {key: value for key, value in part.about.items() if key not in (_IDS, ID_TABLES, "is_thing")}
        columns = {k: v for k, v in part.columns.items() if k != ID_TABLES} | ({ID_TABLES: place} if place else {})
        bare.append(dataclasses.replace(part, about=rest, columns=columns))
    return bare, about


def _table_numbers(part: Catalog, first: int, rows: Array) -> Array:
    own = part.column(ID_TABLES, rows)
    return np.full(len(rows), first) if own is None else own + first


def _are_distinct(values: Sequence[Any]) -> bool:
    return len(set(values)) == len(values)


def _agreed(tables: Sequence[Sequence[Any]]) -> list[Any] | None:
    """Returns the value of each class, unless two tables give it different ones. None stands for no value."""
    values = [set(each) - {None} for each in zip(*tables, strict=True)]
    return [next(iter(each), None) for each in values] if all(len(each) < 2 for each in values) else None


def _agreed_ids(tables: Sequence[Sequence[Any]]) -> list[Any] | None:
    """A class that no table has gets an unused id, so that a prediction of it is not scored as another."""
    if not (ids := _agreed(tables)) or not _are_distinct([each for each in ids if each is not None]):
        return None
    unused = itertools.count(1 + max((each for each in ids if isinstance(each, int)), default=0))
    return [next(unused) if each is None else each for each in ids]


def _with_own_ids(catalog: Catalog) -> Catalog:
    """Gives records from parts that differ in their category ids those of their own parts, if these agree."""
    if ID_TABLES not in catalog.about or (numbers := catalog.column(ID_TABLES)) is None:
        return catalog
    ids = _agreed_ids([catalog.about[ID_TABLES][number] for number in np.unique(numbers).tolist()])
    about = {key: value for key, value in catalog.about.items() if key != _IDS}
    return dataclasses.replace(catalog, about=about | ({_IDS: ids} if ids else {}))


def common_names(parts: Iterable[Catalog]) -> tuple[str, ...]:
    """Returns the class names that the parts agree on, or else the sorted union of their names."""
    namings = {part.class_names for part in parts} - {()}
    return next(iter(namings), ()) if len(namings) < 2 else tuple(sorted(set().union(*namings)))


@functools.lru_cache(maxsize=64)
def renumbering(names: tuple[str, ...], union: tuple[str, ...]) -> Array | None:
    """Returns a lookup table from labels in `names` to labels in `union`, or None if no label changes.

    The table ends with -1, so that the label -1 (unlabelled) maps to itself.
    """
    if names in ((), union):
        return None
    number = {name: i for i, name in enumerate(union)}
    return np.array([*map(number.get, names), -1], np.int32)


def spans_of(is_inside: Array) -> list[range]:
    """Returns the runs of True in a boolean array, as ranges."""
    edges = np.flatnonzero(np.diff(is_inside, prepend=False, append=False))
    return [range(*pair) for pair in edges.reshape(-1, 2).tolist()]


def splits_of(names: Iterable[str | None]) -> dict[str, list[range]]:
    """Returns the ranges of each split, given each record's split or None."""
    found = np.array(list(names), object)
    return {name: spans_of(found == name) for name in dict.fromkeys(found) if name}


def each_row(value: object, rows: Array) -> Array:
    """Returns `value` for every row. With `value` bound, this is a constant column."""
    return np.full(len(rows), value, object)


def _unless_unlabelled(name: str, values: Array | None) -> Array | None:
    return None if name == "labels" and values is not None and not (values >= 0).any() else values


def _refuse_joined(source: Any, rows: Array | None) -> NoReturn:
    raise ValueError("These datasets each have tables of their own, so they convert one at a time.")


class _LazySplits(Mapping[str, Sequence[range]]):
    """Splits that are computed on first use."""

    def __init__(self, items: Callable[[], Iterable[tuple[str, Sequence[range]]]]) -> None:
        self._made = functools.cache(lambda: dict(items()))

    def __getitem__(self, name: str) -> Sequence[range]:
        return self._made()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._made())

    def __len__(self) -> int:
        return len(self._made())
