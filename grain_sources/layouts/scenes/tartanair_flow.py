"""TartanAir's flow to the next frame: v1's `flow/*.npy` for the left camera, and v2's `flow_<camera>/*.png`."""

from __future__ import annotations

import functools
import itertools
import re

import numpy as np
import xxhash

from viewgrain.core.arrays import Array
from viewgrain.core.fields.flow import Flow
from viewgrain.core.fields.mask import Mask
from viewgrain.core.fields.raster import Raster
from viewgrain.core.view import View
from viewgrain.grain_sources.catalog import Catalog
from viewgrain.grain_sources.files.index_cache import Index
from viewgrain.grain_sources.layouts import values
from viewgrain.grain_sources.layouts.markers import Marker
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.stores.store import Store
from viewgrain.grain_sources.wrappers import Rewritten

_FLOWS = Marker(r"(.*/)?flow(_\w+)?/\d{6}_\d{6}_flow\.(npy|png)", "flow.npy", "flow.png")
_PICTURE = re.compile(r"(.*/)?image_(\w+)/(\d{6})_[^/]*")
_ABSENT = -1
_ZERO, _LEVELS_A_PIXEL = 32768, 64


def with_flow(scenes: Source, store: Store) -> Source:
    if not _FLOWS.first(store):
        return scenes
    numbers = [scenes.catalog.column(name) for name in ("groups", "frames")]
    views = repr(scenes.group_names).encode() + np.array(numbers).tobytes()
    index = store.cached(
        f"tartanair joined flow {xxhash.xxh3_64_hexdigest(views)}", lambda: {"members": _members(scenes, store)}
    )
    members = index["members"].reshape(-1, 2)
    return scenes if (members[:, 0] == _ABSENT).all() else _WithFlow(scenes, store, index)


def _members(scenes: Source, store: Store) -> Array:
    """Returns the store positions of each view's flow file and v1's mask file, flattened."""
    members = np.full((len(scenes), 2), _ABSENT, np.int32)
    matches = [_PICTURE.fullmatch(scenes.name(index)) for index in range(len(scenes))]
    frames = [match.groups("") for match in matches if match]
    assert len(frames) == len(scenes)
    for index, ((folder, camera, number), following) in enumerate(itertools.pairwise(frames)):
        if following != (folder, camera, f"{int(number) + 1:06d}"):  # The frame that the flow ends in is missing.
            continue
        pair = f"{number}_{following[2]}"
        names = [f"{folder}flow/{pair}_{kind}.npy" for kind in ("flow", "mask")]
        names = names if camera == "left" else [f"{folder}flow_{camera}/{pair}_flow.png"]
        for place, position in enumerate(map(store.names.find, names)):
            members[index, place] = _ABSENT if position is None else position
    members[members[:, 0] == _ABSENT] = _ABSENT
    return members.ravel()


class _WithFlow(Rewritten):
    """Adds flow. A view with none, such as a trajectory's last, gets zeros marked invalid so that it still batches."""

    fingerprint = Source.fingerprint

    def __init__(self, scenes: Source, store: Store, index: Index) -> None:
        super().__init__(scenes)
        self._store, self._index = store, index

    def describe(self) -> Catalog:
        catalog, members = self.inner.catalog, self._index["members"]

        def files() -> dict[str, Array]:
            listed = dict(catalog.files()) if catalog.files else {}
            return listed | {"": np.append(listed[""], self._store.in_top(members[members != _ABSENT]))}

        return catalog.amended(files=files, columns={"has_flow": members[::2] != _ABSENT})

    def read(self, index: int) -> View:
        view, (flow, mask) = self.inner.read(index), self._index["members"][2 * index : 2 * index + 2].tolist()
        image = view.fields["image"]
        if flow == _ABSENT:
            origin = image.origin
            vectors = functools.partial(_filled, image, np.zeros(2, np.float32))
            valid = functools.partial(_filled, image, np.array(False))
        else:
            stored = self._stored(flow).decoded_once()
            origin, vectors = stored.origin, functools.partial(_vectors, stored)
            valid = functools.partial(_valid, stored if mask == _ABSENT else self._stored(mask))
        return view.amended(
            flow=Flow(vectors, origin=origin).unpacked(), flow_valid=Mask(valid, origin=origin).unpacked()
        )

    def _stored(self, member: int) -> Mask:
        where = self._store.where(self._store.names[member])
        return Mask(functools.partial(values.file_or_array, self._store, member), origin=where)


def _filled(image: Raster, value: Array) -> Array:
    return np.full((*image.size, *value.shape), value)


def _vectors(stored: Raster) -> Array:
    samples = stored.samples()
    if samples.dtype.kind == "f":
        return samples
    if samples.dtype != np.uint16 or samples.shape[2:] != (3,):
        raise stored.error("it is neither floats nor a 16-bit colour PNG, as TartanAir's flow is", "Download it again.")
    return np.asarray((samples[..., :0:-1].astype(np.float32) - _ZERO) / _LEVELS_A_PIXEL)  # x is blue, and y green.


def _valid(stored: Raster) -> Array:
    """Returns where flow is valid: where v1's mask or v2's red channel is 0, or everywhere for v1 without a mask."""
    samples = stored.samples()
    if samples.shape[2:] == (2,):
        return np.ones(samples.shape[:2], bool)
    return np.asarray(np.atleast_3d(samples)[..., 0] == 0)
