"""What every opened dataset offers."""

from __future__ import annotations

import abc
import functools
import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.core.fields.camera import Camera
from viewgrain.core.fields.raster import Raster
from viewgrain.core.serialising import content
from viewgrain.core.view import View
from viewgrain.core.warp import Warp

_FINGERPRINT_SAMPLES = 8


class Source(abc.ABC):
    """A Grain source of `View`s: picklable without handles, and safe in threads and processes.

    Attributes:
        layout: The name of the layout or container that it was read as.
        class_names: The name of each label, if the dataset has them.
        group_names: The name of each object or scene, if the dataset has them.
    """

    layout: str = "custom"
    class_names: tuple[str, ...] = ()
    group_names: tuple[str, ...] = ()
    _stored_as = ("world_from_camera", "opencv")  # How the files give poses, before the layout converted them.
    _depth_as = ("z", 1.0)  # The options `depth_kind` and `depth_scale`, as given.
    _notes: tuple[str, ...] = ()  # Advice for `viewgrain info`.
    _paths: tuple[str, ...] = ()  # What `vg.open` was given, so that conversion never writes inside it.
    _about: Mapping[str, Any] = {}  # Facts about the whole dataset, as JSON. Conversion keeps them.

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def read(self, index: int) -> View:
        """The record at `index`, which is within range. Callers use `source[index]`."""

    def __getitem__(self, index: int) -> View:
        index, length = operator.index(index), len(self)
        if not -length <= index < length:
            raise IndexError(f"Record {index} is out of range for {length} records.")
        return self.read(index % length)

    def __iter__(self) -> Iterator[View]:
        return map(self.read, range(len(self)))

    def name(self, index: int) -> str:
        """What the record is called in the original dataset. Conversion keeps it."""
        return str(index)

    @functools.cached_property
    def labels(self) -> Array | None:
        """Each record's integer label (-1 where it has none), or None if there are no such labels.

        No pixel is decoded. Where labels are stored inside the records, the first use reads them all.
        """
        listed = self._listed_labels()
        if listed is not None or all(label_of(self.read(i)) < 0 for i in spread(len(self), 2)):
            return listed
        return np.fromiter(map(label_of, self), np.int32, len(self))

    def _listed_labels(self) -> Array | None:
        """The labels, if they can be had without reading every record."""
        return None

    @property
    def groups(self) -> Array | None:
        """Each record's object or scene number, without reading pixels."""
        return None

    @property
    def background_slots(self) -> int | None:
        """In a multi-object dataset, how many of a mask's first planes are background."""
        return self._about.get("background_slots")

    def _column(self, name: str) -> Array | None:
        """Each record's number in its scene ("frames"), pose's top three rows ("poses") or count of "objects"."""
        return None

    def _poses(self, indices: Array) -> Array:
        """The top three rows of these records' `world_from_camera`."""
        listed = self._column("poses")
        if listed is not None:
            return np.asarray(listed[indices]).reshape(-1, 3, 4)
        return np.array([self.read(index).fields["camera"].world_from_camera[:3] for index in indices.tolist()])

    @property
    def splits(self) -> Mapping[str, Sequence[range]]:
        """The records of each split."""
        return {}

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest of the length, labels, groups and a few whole records, whatever their path or container."""
        digest = xxhash.xxh3_64(str(len(self)).encode())
        for column in (self._listed_labels(), self.groups):
            digest.update(b"" if column is None else column.astype("<i8").tobytes())
        if (poses := self._column("poses")) is not None:
            digest.update(poses.astype("<f4").tobytes())
        for index in spread(len(self), _FINGERPRINT_SAMPLES):
            try:
                digest.update(content(self.read(index)))
            except (DataError, TypeError):  # A bad record is reported where a batch needs it.
                digest.update(b"unreadable")
        return digest.hexdigest()

    def _columns(self, indices: Array) -> dict[str, Array] | None:
        """The batched path: the fields of these records, stacked. None unless they are all plain arrays."""
        if not self._is_plain:
            return None
        views = [self.read(index).fields for index in indices.tolist()]
        try:
            columns = {name: np.stack([view[name] for view in views], casting="no") for name in views[0]}
        except (KeyError, ValueError, TypeError):
            return None
        return columns if all(len(view) == len(columns) for view in views) else None

    @functools.cached_property
    def _is_plain(self) -> bool:
        values = self.read(0).fields.values()
        return all(isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf" for value in values)

    def _shard_of(self, indices: Array) -> Array:
        """For each record a number, from 0, that it shares with the others of its file or part."""
        return np.zeros_like(indices)

    def _only(self, fields: Collection[str]) -> Source:
        """The same records, for a reader that needs only `fields`. The others may be missing."""
        return self

    def _mirrored(self, index: int) -> View:
        """The record with left and right swapped."""
        view = self.read(index)
        if any(isinstance(field, Camera) for field in view.fields.values()):
            raise ValueError("xflip=True would mirror views that have a camera. Leave it out.")
        if not any(isinstance(field, Raster) for field in view.values()):
            raise ValueError(
                "xflip=True needs pictures: a mirrored latent is not the latent of the mirrored picture. "
                "If the second half of a latent LMDB holds the mirrors, pass stored_flips=True."
            )
        return view.warped(Warp.mirror(view.size))

    def _mirror_columns(self, indices: Array, mirrored: Array) -> dict[str, Array] | None:
        """`_columns`, with the rows where `mirrored` is 1 swapped left for right."""
        return None

    def _for_storage(self, indices: Array | None = None) -> Source | None:
        """What conversion writes in place of these records (None is all), where they share their pixels.

        Its `_about["layout"]` names the layout whose `restore` turns it back.
        """
        return None

    def _tables(self) -> Mapping[str, bytes]:
        """Files that conversion keeps beside the records, by names of letters, digits and `_`."""
        return {}

    def _damaged_files(self) -> Iterator[DataError]:
        """Reads whole the files that have a recorded checksum, and reports those that fail it."""
        return iter(())

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "labels"}  # Often a large copy.

    def __repr__(self) -> str:
        return f"{type(self).__name__}(layout={self.layout!r}, records={len(self)}, data={self.fingerprint!r})"


def spread(length: int, count: int) -> list[int]:
    """At most `count` evenly spaced record numbers, the first and last among them."""
    return sorted({(length - 1) * i // (count - 1) for i in range(count)}) if length else []


class _Adapted(Source):
    def __init__(self, items: Any) -> None:
        self._items = items

    def __len__(self) -> int:
        return len(self._items)

    def read(self, index: int) -> View:
        item = self._items[index]
        if not isinstance(item, Mapping):
            raise TypeError(f"Record {index} is a {type(item).__name__}; it must be a vg.View or a dict.")
        return item if isinstance(item, View) else View(item)


def as_source(items: Any) -> Source:
    """Any sequence of views or dicts, as a `Source`."""
    if not (hasattr(items, "__len__") and hasattr(items, "__getitem__")):
        raise TypeError(f"A source needs len() and [i]; got a {type(items).__name__}.")
    return items if isinstance(items, Source) else _Adapted(items)


def label_of(view: View) -> int:
    """A view's entry in `Source.labels`."""
    label = view.fields.get("label")
    return int(label) if isinstance(label, int | np.integer) and 0 <= label < 2**31 else -1


def label_field(label: Any) -> dict[str, Any]:
    """A view's `label` from an entry of `Source.labels`."""
    return {"label": label if type(label) is np.int32 else np.int32(label)} if int(label) >= 0 else {}
