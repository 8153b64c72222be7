"""Finds which views of a scene see the same surfaces, from a stored matrix or pair list, or else from depth."""

from __future__ import annotations

import collections
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache, cachedmethod

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.core.fields.camera import Camera
from viewgrain.core.fields.depth import Depth
from viewgrain.core.groups import Groups
from viewgrain.core.native.rasters import overlaps
from viewgrain.core.numbering import is_watched
from viewgrain.core.view import View
from viewgrain.transforms.draws import permutation

# The next five constants decide which views are drawn, so saved states rely on them.
# Depth is downsampled to a square grid, and every n-th pixel along each side of it is reprojected.
_GRID, _POINT_STEP = 64, 4
_DEPTH_TOLERANCE = 0.1  # Relative.
# Depth is compared with at most this many candidates, whose estimated overlap is above this part of the threshold.
_MOST_COMPARED, _LEEWAY = 16, 0.8

_CACHED_VIEWS, _CACHED_TABLES, _POSES_AT_ONCE = 2048, 8, 32
_SAMPLED = slice(_POINT_STEP // 2, None, _POINT_STEP)
_FIRST_CELLS, _MOST_CELLS = 16, 128


_caches: weakref.WeakKeyDictionary[Groups, tuple[LRUCache[int, Any], LRUCache[int, Any]]] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


class _CoarseView(NamedTuple):
    """A view's depth downsampled to the grid, the camera for that grid, and a subsample of its world points (N, 3)."""

    depth: Array
    camera: Camera
    points: Array

    @classmethod
    def of(cls, view: View) -> _CoarseView | None:
        depth, camera = view.fields.get("depth"), view.fields.get("camera")
        if not (isinstance(depth, Depth) and isinstance(camera, Camera)):
            return None
        camera = camera.replace(size=camera.size or view.size).at((_GRID, _GRID))
        grid = depth.render(depth.size, [(_GRID, _GRID)])[0]
        some, pose = grid[_SAMPLED, _SAMPLED].ravel(), camera.world_from_camera
        rays = _rays(camera.K.tobytes(), None if camera.distortion is None else camera.distortion.tobytes())
        return cls(grid, camera, (rays * some[:, None])[some != 0] @ pose[:3, :3].T + pose[:3, 3])

    def fraction_seen_by(self, other: _CoarseView) -> float:
        """Returns the fraction of this view's points that land in `other` and agree with its depth."""
        camera, poses = other.camera, other.camera.world_from_camera[None, :3]
        ((_, agreeing, _),) = overlaps(
            self.points, poses, camera.K, camera.distortion, _GRID, other.depth, _DEPTH_TOLERANCE
        )
        return agreeing / max(len(self.points), 1)


@functools.lru_cache(maxsize=_CACHED_TABLES)  # A scene's views mostly have one lens.
def _rays(K: bytes, distortion: bytes | None) -> Array:
    """Returns the points (N, 3) at depth 1 of the sampled pixels, in the camera's frame."""
    camera = Camera(np.frombuffer(K).reshape(3, 3), distortion=distortion and np.frombuffer(distortion))
    centres = np.arange(_GRID)[_SAMPLED] + 0.5
    return camera.unproject(np.stack(np.meshgrid(centres, centres), axis=-1).reshape(-1, 2), 1)


class Links:
    """The covisibility graph of one scene, computed on demand.

    Two views are linked if their overlap, averaged over both directions, is above `threshold`. A view's place is its
    index in `members`, the scene's record numbers. `read` returns a record's view, whose depth must decode only once.
    """

    def __init__(self, groups: Groups, members: Array, threshold: float, read: Callable[[int], View]) -> None:
        self._groups, self._members, self._threshold, self._read = groups, members, threshold, read
        self._coarse_views, self._known_tables = _caches.get(groups) or _caches.setdefault(
            groups, (LRUCache(_CACHED_VIEWS), LRUCache(_CACHED_TABLES))
        )
        self._matrix, self._pairs = self._tables(groups.of.item(members[0]))

    @cachedmethod(lambda self: self._known_tables, lock=lambda self: _lock)
    def _tables(self, group: int) -> tuple[Any, Array | None]:
        """Returns the scene's stored covisibility matrix and pair list, either of which may be None."""
        matrix = self._groups.matrix("covisibility", group)
        if matrix is not None and not (matrix.ndim == 2 and matrix.shape[1] == matrix.shape[0] > self._frames.max()):
            where = f"the covisibility of the scene of {self._groups.source.name(self._members.item(0))}"
            raise DataError(where, f"its shape is {matrix.shape}, not a row and a column for each view", "Remove it.")
        return matrix, self._groups.array("pairs", group)

    @functools.cached_property
    def _frames(self) -> Array:
        return self._groups.frames(self._members)

    def _coarse(self, place: int) -> _CoarseView | None:
        record = self._members.item(place)
        if is_watched():  # Another record may be standing in for this one, and must not be cached as it.
            return _CoarseView.of(self._read(record))
        return self._cached_coarse(record)

    @cachedmethod(lambda self: self._coarse_views, lock=lambda self: _lock)
    def _cached_coarse(self, record: int) -> _CoarseView | None:
        return _CoarseView.of(self._read(record))

    def neighbours(self, place: int, candidates: Array) -> Iterator[int]:
        """Yields the `candidates` that are linked to the view at `place`, in order. Depth is read lazily."""
        own, others = self._frames[place], self._frames[candidates]
        if self._matrix is not None:
            yield from self._by_matrix(own, others, candidates)
        elif self._pairs is not None:
            listed = self._pairs[(self._pairs[:, :2] == own).any(axis=1), :2]
            yield from candidates[np.isin(others, listed)].tolist()
        elif (coarse := self._coarse(place)) is None:  # With no overlap data, every view counts as linked.
            yield from candidates.tolist()
        else:
            compared = itertools.islice(self._plausible(coarse, candidates), _MOST_COMPARED)
            yield from (other for other in compared if self._is_linked(coarse, self._coarse(other)))

    def _by_matrix(self, own: int, others: Array, candidates: Array) -> Iterator[int]:
        """Reads the view's row, and of its column, whose cells lie apart in a file, only as much as is consumed."""
        row, start = self._matrix[own, :].astype(float), 0
        count = len(others) if isinstance(self._matrix, np.ndarray) else _FIRST_CELLS
        while start < len(others):
            some = slice(start, start + count)
            shares = (row[others[some]] + self._matrix[others[some], own]) / 2
            yield from candidates[some][shares > self._threshold * row[own]].tolist()
            start, count = some.stop, min(2 * count, _MOST_CELLS)

    def _is_linked(self, coarse: _CoarseView, other: _CoarseView | None) -> bool:
        if other is None:
            return False
        return (coarse.fraction_seen_by(other) + other.fraction_seen_by(coarse)) / 2 > self._threshold

    def _plausible(self, coarse: _CoarseView, candidates: Array) -> Iterator[int]:
        """Yields the candidates that could be linked to `coarse`, judging by their poses alone.

        It assumes that they have the same lens and that nothing is occluded. The overlap in the other direction is
        estimated as the bounding box of the projected points.
        """
        for start in range(0, len(candidates) if coarse.points.size else 0, _POSES_AT_ONCE):
            some = candidates[start : start + _POSES_AT_ONCE]
            poses, camera = self._groups.poses(self._members[some]), coarse.camera
            found = overlaps(coarse.points, poses, camera.K, camera.distortion, _GRID)
            for place, (inside, _, area) in zip(some.tolist(), found, strict=True):
                if inside and (inside / len(coarse.points) + area / _GRID**2) / 2 > _LEEWAY * self._threshold:
                    yield place


def walk(
    links: Links, start: int, allowed: Array, context: int, target: int, rng: np.random.Generator
) -> list[list[int]]:
    """Returns the places of up to `context` context views and up to `target` targets, among those `allowed`.

    The context is a random depth-first walk from `start`, so each view is linked to an earlier one. Each target is
    linked to a context view.
    """
    is_free, visited, targets = allowed.copy(), [start], list[int]()

    def neighbours(place: int) -> Iterator[int]:
        order = permutation(len(is_free), rng)
        return (other for other in links.neighbours(place, order[is_free[order]]) if is_free[other])

    path = [neighbours(start)] if context > 1 else []
    while path and len(visited) < context:
        if (place := next(path[-1], None)) is None:
            path.pop()
            continue
        is_free[place] = False
        visited.append(place)
        path += [neighbours(place)] if len(visited) < context else []
    sources = collections.deque(map(neighbours, visited if target else []))
    while sources and len(targets) < target:
        if (place := next(source := sources.popleft(), None)) is not None:
            is_free[place] = False
            targets.append(place)
            sources.append(source)
    if target and not targets and len(visited) > 1:  # With too few views, reserve one as a target.
        targets.append(visited.pop())
    return [visited, targets]
