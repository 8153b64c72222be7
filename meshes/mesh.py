"""An object's surface and symmetries, and rays cast at it on the CPU."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import cv2
import numpy as np
import numpy.typing as npt

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.meshes.ply import surface

_Result = TypeVar("_Result")

_METRES = 0.001
_SYMMETRY_STEPS = math.ceil(math.pi / 0.01)
_MISSED = 1e30
_lock = threading.RLock()


class Mesh:
    """A BOP object model. The file is read on first use, and all results are in metres.

    Args:
        ply: The bytes of a PLY file in millimetres, or a function that returns them.
        info: Its entry in `models_info.json`, for the symmetries.
        origin: Where it comes from, for error messages.
    """

    def __init__(self, ply: bytes | Callable[[], bytes], info: Mapping[str, Any] | None = None, *, origin: str = ""):
        self._ply, self.info, self.origin = ply, dict(info or {}), origin or "a mesh in memory"
        self._kept: dict[object, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_kept": {}}

    def __repr__(self) -> str:
        return f"Mesh({self.origin!r})"

    def once(self, key: object, make: Callable[[], _Result]) -> _Result:
        """Returns `make()`, computed once per key and cached. Arrays in the result are made read-only."""
        if key not in self._kept:
            with _lock:
                if key not in self._kept:
                    self._kept[key] = made = make()
                    for array in made if isinstance(made, tuple) else [made]:
                        if isinstance(array, np.ndarray):
                            array.flags.writeable = False
        result: _Result = self._kept[key]
        return result

    @property
    def vertices(self) -> Array:
        """float32 (V, 3), in the file's order."""
        return self.once("surface", self._parse)[0]

    @property
    def faces(self) -> Array:
        """int32 (F, 3): the vertex indices of each triangle."""
        return self.once("surface", self._parse)[1]

    @property
    def extent(self) -> Array:
        """float32 (3,): the side lengths of the bounding box."""
        return self.once("extent", lambda: np.asarray(np.ptp(self.vertices, axis=0)))

    def _parse(self) -> tuple[Array, Array]:
        vertices, faces = surface(self._ply() if callable(self._ply) else self._ply, self.origin)
        return (vertices * _METRES).astype(np.float32), faces

    def farthest_points(self, count: int) -> Array:
        """Returns (count, 3) vertices by farthest-point sampling, starting from the centre of the bounding box."""
        return self.once(("farthest", count), lambda: self.vertices[farthest_indices(self.vertices, count)])

    def points(self, count: int) -> Array:
        """Returns (count, 3) random vertices, the same in every process. A mesh with fewer vertices repeats some."""

        def choose() -> Array:
            keys = np.random.Generator(np.random.PCG64(0)).random(len(self.vertices))
            return self.vertices[np.resize(np.argsort(keys, kind="stable"), count)]

        return self.once(("points", count), choose)

    @property
    def symmetries(self) -> Array:
        """(S, 4, 4) symmetry transforms, with the identity first. A continuous symmetry is sampled at 315 angles."""
        return self.once("symmetries", self._list_symmetries)

    def _list_symmetries(self) -> Array:
        try:
            discrete = [np.reshape(matrix, (4, 4)) for matrix in self.info.get("symmetries_discrete", ())]
            continuous = self.info.get("symmetries_continuous", ())
            turns = [_rotations_about(**listed) for listed in continuous] or [np.eye(4)[None]]
            every = (np.concatenate(turns) @ np.array([np.eye(4), *discrete])[:, None]).reshape(-1, 4, 4)
            if not np.isfinite(every).all():
                raise ValueError("one is not finite")
        except (TypeError, ValueError) as error:
            raise DataError(self.origin, f"its symmetries are damaged ({error})", "Correct models_info.json.") from None
        every[:, :3, 3] *= _METRES
        return np.asarray(every)

    @property
    def corners(self) -> Array:
        """(3, 8): the corners of the bounding box."""

        def make() -> Array:
            sides = np.stack([self.vertices.min(axis=0), self.vertices.max(axis=0)], axis=1)
            return np.array(np.meshgrid(*sides), np.float64).reshape(3, 8)

        return self.once("corners", make)

    def depths(self, origin: Array, rays: Array) -> Array:
        """Returns the z-depth at which each ray hits the mesh, or 0 for a miss.

        `origin` and the float32 `rays` (3, N) are in the object's frame, and each ray has z = 1 in the camera's.
        """
        origins = np.ndarray(rays.T.shape, np.float32, origin, strides=(0, 4))
        found: Array = self.once("scene", self._build_scene).run(origins, rays.T, query="DISTANCE")
        found[found > _MISSED] = 0
        return found

    def cast(
        self, K: npt.ArrayLike, rotation: npt.ArrayLike, translation: npt.ArrayLike, x: npt.ArrayLike, y: npt.ArrayLike
    ) -> tuple[Array, Array]:
        """Casts a grid of rays from a pinhole camera at the mesh, which is posed by `rotation @ point + translation`.

        Args:
            x: The (W,) positions of the grid's columns. The first pixel's centre is at 0.5.
            y: The (H,) positions of its rows.

        Returns:
            The z-depth (H, W) and the point in the object's frame (H, W, 3), both 0 where a ray misses.
        """
        K, rotation, translation, x, y = (np.asarray(a, np.float64)[None] for a in (K, rotation, translation, x, y))
        depth, xyz = Seen.of([self], K, rotation, translation).cast(x, y)
        return depth[0], np.ascontiguousarray(xyz[0])

    def _build_scene(self) -> Any:
        try:
            from embreex import mesh_construction, rtcore_scene
        except ImportError:
            raise ImportError(
                "Casting rays at a mesh needs Embree. Install viewgrain's extra `pose`. On ARM Linux, where Embree "
                "has no wheel, use a dataset with stored masks, and xyz='files' or 'depth'."
            ) from None
        scene = rtcore_scene.EmbreeScene(robust=True)
        mesh_construction.TriangleMesh(scene, self.vertices.copy(), self.faces.copy())
        ray = np.ones((1, 3), np.float32)
        scene.run(ray, ray)  # The first ray builds the BVH, which two threads must not do at once.
        return scene


class Seen(NamedTuple):
    """N posed meshes, each before its own pinhole camera.

    Attributes:
        origins: float32 (N, 3): the cameras' positions in the objects' frames.
        backs: (N, 3, 3): the matrices from a pixel (x, y, 1) to its ray in those frames.
        boxes: (N, 4): (x0, y0, x1, y1) around each silhouette.
        nearest: (N,): a lower bound on each object's depth.
    """

    meshes: Sequence[Mesh]
    origins: Array
    backs: Array
    boxes: Array
    nearest: Array

    @classmethod
    def of(cls, meshes: Sequence[Mesh], K: Array, rotations: Array, translations: Array) -> Seen:
        forward, shifts = K @ rotations, K @ translations[:, :, None]
        corners = forward @ np.array([mesh.corners for mesh in meshes]) + shifts
        nearest, farthest = corners[:, 2].min(axis=1), corners[:, 2].max(axis=1)
        pixels = corners[:, :2] / np.where(nearest[:, None, None] > 0, corners[:, 2:], 1)
        boxes = np.concatenate([pixels.min(axis=2), pixels.max(axis=2)], axis=1)
        boxes[nearest <= 0] = -np.inf, -np.inf, np.inf, np.inf
        boxes[farthest <= 0] = 0
        # Annotated rotations are not quite orthonormal, so a transpose is wrong.
        backs = np.array([cv2.invert(matrix)[1] for matrix in forward])
        return cls(meshes, (backs @ -shifts)[..., 0].astype(np.float32), backs, boxes, nearest)

    def windows(self, x: Array, y: Array) -> list[tuple[slice, slice] | None]:
        """Returns the rows and columns of each grid, (N, H) by (N, W), that its object may cover."""
        spans = []
        for positions, low, high in ((y, 1, 3), (x, 0, 2)):
            is_inside = (self.boxes[:, low, None] <= positions) & (positions <= self.boxes[:, high, None])
            before = (~np.logical_or.accumulate(is_inside, axis=1)).sum(axis=1)
            spans += [before.tolist(), np.logical_or.accumulate(is_inside[:, ::-1], axis=1).sum(axis=1).tolist()]
        return [(slice(a, b), slice(c, d)) if a < b and c < d else None for a, b, c, d in zip(*spans, strict=True)]

    def steps(self, x: Array, y: Array) -> tuple[Array, Array]:
        """Returns float32 (N, 3, W) and (N, 3, H). A pixel's ray is its column's plus its row's."""
        across, down = self.backs[:, :, :1] * x[:, None], self.backs[:, :, 1:2] * y[:, None] + self.backs[:, :, 2:]
        return across.astype(np.float32), down.astype(np.float32)

    def cast(self, x: Array, y: Array) -> tuple[Array, Array]:
        """Like `Mesh.cast` for each. The points' planes are contiguous, since NumPy is slow over an axis of three."""
        across, down = self.steps(x, y)
        rays, depth = across[:, :, None] + down[..., None], np.zeros((len(x), y.shape[1], x.shape[1]), np.float32)
        for row, window in enumerate(self.windows(x, y)):
            if window:
                own = rays[row, :, *window]
                depth[row, *window] = (
                    self.meshes[row].depths(self.origins[row], own.reshape(3, -1)).reshape(own.shape[1:])
                )
        rays *= depth[:, None]
        rays += self.origins[:, :, None, None] * (depth > 0).astype(np.float32)[:, None]
        return depth, np.moveaxis(rays, 1, -1)


def _rotations_about(axis: list[float], offset: list[float]) -> Array:
    with np.errstate(all="ignore"):
        cross = np.cross(np.eye(3), np.divide(axis, np.linalg.norm(axis)))
    angles = (2 * np.pi * np.arange(_SYMMETRY_STEPS) / _SYMMETRY_STEPS)[:, None, None]
    turns = np.tile(np.eye(4), (_SYMMETRY_STEPS, 1, 1))
    turns[:, :3, :3] += np.sin(angles) * cross + (1 - np.cos(angles)) * cross @ cross
    turns[:, :3, 3] = offset - turns[:, :3, :3] @ offset
    return turns


def farthest_indices(vertices: Array, count: int) -> list[int]:
    def distances(point: Array) -> Array:
        return np.asarray(np.square(axes - point[:, None]).sum(axis=0))

    axes = np.ascontiguousarray(vertices.T)
    scores, chosen = distances((axes.min(axis=1) + axes.max(axis=1)) / 2), list[int]()
    for _ in range(count):
        chosen.append(int(scores.argmax()))
        np.minimum(scores, distances(vertices[chosen[-1]]), out=scores)
        scores[chosen[-1]] = -1
    return chosen
