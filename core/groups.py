"""Groups of records that show the same object or scene."""

from __future__ import annotations

import collections
import contextlib
import functools
import re
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError, met_in
from viewgrain.core.fields.camera import Camera
from viewgrain.core.splits import catalog_of, training_records

_ARCHIVE = re.compile(r"(.+)\.(zip|tgz|tar(\.\w+)?)")
_shared: weakref.WeakValueDictionary[int, Groups] = weakref.WeakValueDictionary()


class Groups:
    """An index from group numbers to records. It is built from a source's `groups`, without reading any record."""

    def __init__(self, source: Any, groups: Array | None = None, among: Array | None = None) -> None:
        """`among` says which records count as members. The default is all."""
        groups = getattr(source, "groups", None) if groups is None else groups
        if groups is None:
            raise ValueError(
                "This source does not say which views belong together. For an LN3Diff LMDB, open it with "
                "views_per_object=; for views of your own, use vg.scenes or give the source a `groups` array."
            )
        self.source, self.of, self._among = source, np.asarray(groups), among
        self._catalog = catalog_of(source)
        # Most sources are sorted by scene already, which saves each process a table of millions of views.
        self._order = None if (self.of[:-1] <= self.of[1:]).all() else np.argsort(self.of, kind="stable")
        if among is not None:
            self._order = np.flatnonzero(among) if self._order is None else self._order[among[self._order]]
        self._sorted = self.of if self._order is None else self.of[self._order]

    @staticmethod
    def shared(source: Any) -> Groups:
        """Returns one instance for all steps on a source, or a new one if the source's groups can change."""
        if not catalog_of(source) or "groups" in vars(source):
            return Groups(source)
        return _shared.get(id(source)) or _shared.setdefault(id(source), Groups(source))

    def __reduce__(self) -> tuple[Any, ...]:
        return Groups, (self.source, None, self._among)

    @functools.cached_property
    def _training(self) -> Groups | None:
        among = training_records(self.source)
        return None if among is None else Groups(self.source, self.of, among)

    @property
    def for_training(self) -> Groups:
        """These groups without their held-out records, if the user named no split."""
        return self if self._training is None else self._training

    def around(self, record: int) -> Groups:
        """Returns the groups from which `record` takes its partners. A training record gets no held-out one."""
        training = self.for_training
        return training if training._among is None or training._among[record] else self

    @property
    def size(self) -> int:
        """The number of members in all groups."""
        return len(self._sorted)

    def numbered(self, places: Array) -> Array:
        """Returns the records at these places among all members, in the order of the source."""
        return places if self._among is None else self._members_in_order[places]

    @functools.cached_property
    def _members_in_order(self) -> Array:
        return np.sort(np.asarray(self._order))

    @functools.cached_property
    def numbers(self) -> Array:
        return np.append(self._sorted[:1], self._sorted[1:][self._sorted[1:] != self._sorted[:-1]])

    @property
    def sizes(self) -> Array:
        """The number of members of each group in `numbers`."""
        return np.diff(self._sorted.searchsorted(self.numbers), append=self.size)

    def members(self, group: int) -> Array:
        """Returns the indices of a group's records, in ascending order."""
        key = self._sorted.dtype.type(group)  # Otherwise NumPy would cast the whole array to the key's type.
        start, stop = self._sorted.searchsorted(key), self._sorted.searchsorted(key, "right")
        return np.arange(start, stop) if self._order is None else self._order[start:stop]

    def drawn(self, groups: Array, shares: Array) -> Array:
        """Returns one record of each of `groups`: member `floor(share * count)`, for shares in [0, 1)."""
        keys = groups.astype(self._sorted.dtype)
        starts, stops = self._sorted.searchsorted(keys), self._sorted.searchsorted(keys, "right")
        places = starts + (shares * (stops - starts)).astype(np.int64)
        return np.asarray(places if self._order is None else self._order[places])

    @property
    def lists_poses(self) -> bool:
        """Whether the catalog has the poses, so that `poses` reads no record."""
        return self._catalog is not None and "poses" in self._catalog.columns

    @property
    def kinds_of_arrays(self) -> set[str]:
        """The names of the catalog's `group_arrays`."""
        return set(self._catalog.group_arrays if self._catalog else ())

    def column(self, name: str, records: Array | None) -> Array | None:
        """Returns a column of the source's catalog for these records, or None if there is no such column."""
        values: Array | None = self._catalog and self._catalog.column(name, records)
        return values

    def array(self, name: str, group: int) -> Array | None:
        """Returns a group's entry in one of the catalog's `group_arrays`, or None."""
        values: Array | None = self._catalog and self._catalog.group_array(name, group)
        return values

    def matrix(self, name: str, group: int) -> Any:
        """Like `array`, but a large matrix stays in its file, and is indexed by one row or one column at a time."""
        return self._catalog.group_arrays[name](int(group)) if name in self.kinds_of_arrays else None

    def frames(self, members: Array) -> Array:
        """Returns the frame numbers of one group's `members`. Leaving views out does not renumber the others."""
        listed = self.column("frames", members)
        return np.arange(len(members)) if listed is None else np.asarray(listed)

    def places(self) -> Array:
        """Returns each record's rank within its group, ordered by frame number."""
        order = np.lexsort((self.frames(np.arange(len(self.of))), self.of))
        return np.asarray((np.arange(len(order)) - self._sorted.searchsorted(self._sorted))[np.argsort(order)])

    def poses(self, records: Array) -> Array:
        """Returns the top three rows of each record's `world_from_camera`, as (N, 3, 4). A bad record's are NaN."""
        if (listed := self.column("poses", records)) is not None:
            return np.asarray(listed).reshape(-1, 3, 4)
        poses = np.full((len(records), 3, 4), np.nan)
        for pose, record in zip(poses, records.tolist(), strict=True):
            with contextlib.suppress(DataError):  # It is reported where the record itself is needed.
                pose[:] = self.camera(self.source[record], record).world_from_camera[:3]
        return poses

    def name(self, record: int) -> str:
        return str(self.source.name(record)) if hasattr(self.source, "name") else f"record {record}"

    def camera(self, view: Any, record: int) -> Camera:
        """Returns a record's camera as it is held, or raises a `DataError` that names the record."""
        camera = getattr(view, "fields", view).get("camera") if isinstance(view, Mapping) else None
        if not isinstance(camera, Camera):
            raise met_in(record, DataError(self.name(record), "it has no vg.Camera", "Add one, or leave it out."))
        return camera

    @functools.cached_property
    def _by_name(self) -> dict[str, int]:
        names = getattr(self.source, "group_names", ())
        present = {names[number] if names else str(number): number for number in self.numbers.tolist()}
        parents = {name: name.split("/")[-2] for name in present if "/" in name}
        counts = collections.Counter(parents.values())
        by_parent = {parent: present[name] for name, parent in parents.items() if counts[parent] == 1}
        by_end = {name.rpartition("/")[2]: number for name, number in reversed(present.items())}
        by_stem = {match[1]: number for name, number in by_end.items() if (match := _ARCHIVE.fullmatch(name))}
        return by_stem | by_parent | by_end | present

    def named(self, name: str) -> int | None:
        """Returns the number of the group called `name`, or None.

        `name` is the group's full name, its last path component with or without an archive's ending, or its parent
        folder if no other group is in that. A group without a name is called by its number.
        """
        return self._by_name.get(str(name))
