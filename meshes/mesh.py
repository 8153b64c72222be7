"""An object's surface and symmetries, and rays cast at it on the CPU."""

from __future__ import annotations

import math
import operator
import threading
from collections.abc import Callable, Mapping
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


class Outline(NamedTuple):
    """A 2D box that contains an object's silhouette, and a lower bound on the object's depth."""

    x0: float
    y0: float
    x1: float
    y1: float
    nearest: float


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

    def outline(self, K: Array, rotation: Array, translation: Array) -> Outline:
        def corners() -> Array:
            sides = np.stack([self.vertices.min(axis=0), self.vertices.max(axis=0)], axis=1)
            return np.array(np.meshgrid(*sides), np.float64).reshape(3, 8)

        x, y, z = (K @ (rotation @ self.once("corners", corners) + translation[:, None])).tolist()
        if (nearest := min(z)) <= 0:
            reach = math.inf if max(z) > 0 else 0
            return Outline(-reach, -reach, reach, reach, nearest)
        columns, rows = list(map(operator.truediv, x, z)), list(map(operator.truediv, y, z))
        return Outline(min(columns), min(rows), max(columns), max(rows), nearest)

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
        K, rotation, translation, x, y = (np.asarray(a, np.float64) for a in (K, rotation, translation, x, y))
        depth, xyz = np.zeros((len(y), len(x)), np.float32), np.zeros((len(y), len(x), 3), np.float32)
        x0, y0, x1, y1, _ = self.outline(K, rotation, translation)
        columns, rows = _span((x0 <= x) & (x <= x1)), _span((y0 <= y) & (y <= y1))
        if columns and rows:
            # The xyz axis comes first, since NumPy is slow over a last axis of three.
            origin, back = camera_in_object_frame(K, rotation, translation)
            across, down = back[:, :1] * x[columns], back[:, 1:2] * y[rows] + back[:, 2:]
            rays = across.astype(np.float32)[:, None] + down.astype(np.float32)[:, :, None]
            depth[rows, columns] = found = self.depths(origin, rays.reshape(3, -1)).reshape(rays.shape[1:])
            rays *= found
            rays += origin[:, None, None] * (found > 0)
            for axis in range(3):
                xyz[rows, columns, axis] = rays[axis]
        return depth, xyz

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


def camera_in_object_frame(K: Array, rotation: Array, translation: Array) -> tuple[Array, Array]:
    """Returns the camera's position and the matrix from a pixel (x, y, 1) to its ray, both in the object's frame."""
    back = cv2.invert(K @ rotation)[1]  # Annotated rotations are not quite orthonormal, so a transpose is wrong.
    return (back @ (K @ -translation)).astype(np.float32), back


def _span(wanted: Array) -> slice | None:
    places = wanted.nonzero()[0]
    return slice(places[0], places[-1] + 1) if len(places) else None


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
