"""PLY files, through trimesh."""

from __future__ import annotations

import io
import re
import struct

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError

_SIZED = {"int8": "b", "uint8": "B", "int16": "h", "uint16": "H", "int32": "i", "uint32": "I", "float32": "f"}
_CODES = dict(zip(("char", "uchar", "short", "ushort", "int", "uint", "float"), _SIZED.values(), strict=True))
_CODES |= _SIZED | {"double": "d", "float64": "d"}


def surface(data: bytes, where: str) -> tuple[Array, Array]:
    """Returns the float64 vertices and int32 triangles of a PLY file."""
    if data.startswith(b"ply") and b"end_header" in data and not re.search(rb"element face +0*[1-9]", data):
        raise DataError(where, "it is a point cloud, with no faces", "Give a mesh of the object.")
    try:
        try:
            return _loaded(data)
        except (ValueError, IndexError):  # In a binary file, trimesh takes every face to be as long as the first.
            if b"format binary" not in data[:64]:
                raise
            return _loaded(_triangulated(data))
    except ImportError:
        raise ImportError("Meshes need trimesh. Install viewgrain's extra `pose`.") from None
    except Exception as error:  # noqa: BLE001 (trimesh documents no closed set.)
        raise DataError(where, f"it is not a whole PLY mesh ({error!r})", "Download it again.") from None


def _loaded(data: bytes) -> tuple[Array, Array]:
    from trimesh.exchange.ply import load_ply
    from trimesh.geometry import triangulate_quads

    loaded = load_ply(io.BytesIO(data), fix_texture=False, skip_materials=True)
    vertices, declared = np.asarray(loaded["vertices"], np.float64), loaded["metadata"]["_ply_raw"]
    polygons, rows = loaded.get("faces", ()), declared["face"]["data"]
    # trimesh silently accepts a truncated text file.
    if len(vertices) != declared["vertex"]["length"] or len(polygons) < declared["face"]["length"]:
        raise ValueError("it is cut short")
    lists = [rows[name] for name in rows.dtype.names if rows[name].dtype.names] if hasattr(rows, "dtype") else []
    if any(np.ptp(column["f0"]) for column in lists):
        raise ValueError("its faces differ in length")
    faces = np.asarray(triangulate_quads(polygons), np.int32)
    if not (np.isfinite(vertices).all() and 0 <= faces.min() <= faces.max() < len(vertices)):
        raise ValueError("a vertex is not finite, or a face's vertex index is out of range")
    return vertices, faces


def _triangulated(data: bytes) -> bytes:
    """Rewrites a binary PLY, whose faces must follow its vertices, with each face split into a fan of triangles."""
    end = data.index(b"\n", data.index(b"end_header")) + 1
    top, vertices, faces = re.split(r"(?m)^(?=element )", data[:end].decode("latin-1"))[:3]
    order = "<" if "little" in top else ">"
    vertex = struct.Struct(order + "".join(_CODES[kind] for kind in re.findall(r"(?m)^property (\w+)", vertices)))
    properties = re.findall(r"(?m)^property (?:list (\w+) )?(\w+) (\w+)", faces)
    start = at = end + vertex.size * int(vertices.split()[2])
    triangles = []
    for _ in range(int(faces.split()[2])):
        for count_kind, kind, name in properties:
            count = 1
            if count_kind:
                (count,) = struct.unpack_from(order + _CODES[count_kind], data, at)
                at += struct.calcsize(_CODES[count_kind])
            values = struct.unpack_from(f"{order}{count}{_CODES[kind]}", data, at)
            at += count * struct.calcsize(_CODES[kind])
            if name.startswith("vertex_ind"):
                triangles += [struct.pack(f"{order}B3i", 3, values[0], *values[i : i + 2]) for i in range(1, count - 1)]
    faces = f"element face {len(triangles)}\nproperty list uchar int vertex_indices\nend_header\n"
    return (top + vertices + faces).encode("latin-1") + data[end:start] + b"".join(triangles)
