"""ScanNet's exported frames: `color/<n>.jpg`, `depth/<n>.png`, `pose/<n>.txt` and `intrinsic/`.

The ready-made `frames_25k` has `intrinsics_color.txt` and `intrinsics_depth.txt` in place of that folder.
"""

from __future__ import annotations

import posixpath
from collections.abc import Iterator, Sequence

import numpy as np

from viewgrain.core.arrays import Array, Size
from viewgrain.core.fields.raster import shows_one_frame
from viewgrain.grain_sources.files.names import natural_order
from viewgrain.grain_sources.layouts.scenes.downloads import listed_splits, own_name
from viewgrain.grain_sources.layouts.scenes.frames import MILLIMETRE, Frame, Lens, Scenes, lens_from_opencv
from viewgrain.grain_sources.layouts.scenes.pictures_folder import outward
from viewgrain.grain_sources.layouts.scenes.poses import NO_POSE
from viewgrain.grain_sources.layouts.scenes.reader import Reader
from viewgrain.grain_sources.layouts.scenes.signs import CameraFiles, posed
from viewgrain.grain_sources.layouts.scenes.sizes import is_scaling
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.stores.store import Store

_INTRINSICS = CameraFiles(r"(.*?/)??(?:intrinsics?/)?intrinsics?_(?:color|depth)\.txt", "color.txt", "depth.txt")
_DEPTH_SIZE = (480, 640)


def detect(store: Store) -> bool:
    return any(store.names.starting_with(f"{match[1] or ''}color/") for match in _INTRINSICS.some(store))


def open(store: Store) -> Source:
    return Scenes(store, _frames)


def _frames(reader: Reader) -> Iterator[Frame]:
    splits = listed_splits(reader)
    for scene, matches in reader.by_folder(_INTRINSICS).items():
        if not (pictures := sorted(reader.pictures(f"{scene}color/"), key=natural_order)):
            reader.warnings.append(f"{scene}color/ has no pictures.")
            continue
        lens = _lens(reader, scene, [match[0] for match in matches], pictures[0])
        # Frames may be exported to a folder inside the scan's, such as `scene0000_00/frames/`.
        split = next(filter(None, (splits.get(own_name(reader.store, each)) for each in outward(scene))), None)
        for image in pictures:
            stem = posixpath.splitext(posixpath.basename(image))[0]
            pose = reader.matrix(name) if (name := f"{scene}pose/{stem}.txt") in reader.store.names else NO_POSE
            depth = reader.optional(f"{scene}depth/{stem}.png", image)
            number = int(stem) if stem.isdecimal() else None
            yield Frame(scene[:-1], image, pose, lens, depth, split=split, depth_scale=MILLIMETRE, number=number)


def _lens(reader: Reader, scene: str, names: Sequence[str], picture: str) -> Lens:
    """Picks K and its image size by the principal point, since colour may be resized and no file gives K's size."""
    size = own = reader.header(picture).size
    matrices = {name: reader.matrix(name) for name in names}
    name = min(matrices, key=lambda each: abs(2 * matrices[each][0, 2] - size[1]))
    if not _is_centred(matrices[name], size):
        name, depths = max(matrices), reader.pictures(f"{scene}depth/")[:1]
        sizes = (*(reader.header(depth).size for depth in depths), _DEPTH_SIZE, (968, 1296))
        if not (fitting := [each for each in sizes if _is_centred(matrices[name], each)]):
            raise reader.error(name, f"its principal point is far from the centre of {picture}")
        size = fitting[0]
    K = matrices[name]
    lens = lens_from_opencv((K[0, 0], K[1, 1], K[0, 2], K[1, 2]), size)
    if is_scaling(size, own) or not shows_one_frame(size, own):
        return lens
    y, x = np.divide(own, size).tolist()  # ScanNet's exporter stretches 1296x968 to the shape of its depth.
    return Lens(x * lens.fx, y * lens.fy, x * lens.cx, y * lens.cy, own)


def _is_centred(K: Array, size: Size) -> bool:
    return bool((abs((2 * K[:2, 2] + 1) / size[::-1] - 1) < 0.05).all())


LAYOUT = posed(
    "scannet",
    detect,
    open,
    "it has color/ beside its intrinsics",
    refines=("tum_rgbd",),
    passes_over={"the sensor's stream and its description": r".*\.sens|(.*/)?scene\d+_\d+\.txt"},
)
