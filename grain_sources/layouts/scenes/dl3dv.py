"""DL3DV as downloaded: `<hash>/transforms.json`, with full-resolution intrinsics, and a folder such as `images_8/`."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator

from viewgrain.core.fields.camera import SWAP_AXES
from viewgrain.grain_sources.files.names import natural_order
from viewgrain.grain_sources.layouts.markers import Marker
from viewgrain.grain_sources.layouts.scenes.downloads import in_place
from viewgrain.grain_sources.layouts.scenes.frames import Frame, Scenes
from viewgrain.grain_sources.layouts.scenes.pictures_folder import largest_folder, plain
from viewgrain.grain_sources.layouts.scenes.poses import is_orthonormal
from viewgrain.grain_sources.layouts.scenes.reader import Reader
from viewgrain.grain_sources.layouts.scenes.signs import RECONSTRUCTED, posed
from viewgrain.grain_sources.layouts.scenes.split_folders import scenes_and_splits
from viewgrain.grain_sources.layouts.scenes.transforms_json import frame_numbers, lens_of, matrix_of
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.stores.store import Store
from viewgrain.grain_sources.stores.union import UnionStore

_CAMERAS = Marker(r"(.*/)?transforms\.json", "orms.json")
_SCENE = re.compile(r"(?:^|[/ ])([0-9a-f]{64})(?:\.zip)?(?:/|: )(nerfstudio/)?transforms\.json$")
_FARTHEST = 1000


def detect(store: Store) -> bool:
    return any(_SCENE.search(store.where(name)) for name in _CAMERAS.first(store))


def open(store: Store, *, images: str | None = None) -> Source:
    """Takes these options of `vg.open`.

    Args:
        images: The resolution, as its folder: `images_8` is 480x270, and `images_4` 960x540. By default each
            scene's largest.
    """
    return Scenes(store, _frames, poses_as=("world_from_camera", "opengl"), images=images)


def _frames(reader: Reader, images: str | None) -> Iterator[Frame]:
    files = {match[1] or "": _SCENE.search(reader.store.where(match[0])) for match in reader.matching(_CAMERAS)}
    benchmark = {scene[1] for scene in files.values() if scene and scene[2]}
    in_split_folders = scenes_and_splits([scene[:-1] for scene in files])
    # Scenes in separate archives keep the order that they would have if each were opened by itself.
    for scene in sorted(files, key=natural_order) if isinstance(reader.store, UnionStore) else files:
        identity = files[scene]
        if identity and identity[2]:
            reader.pass_over("the benchmark's other form", f"{scene.removesuffix('nerfstudio/')}gaussian_splat/")
        # A benchmark scene appears again among the others. That copy gets no split, so it is never trained on.
        split = "test" if identity and identity[2] else None if identity and identity[1] in benchmark else "train"
        pictures = largest_folder(reader.store, scene, images)
        with reader.blaming(name := f"{scene}transforms.json"):
            document = reader.json(name)
            numbers = frame_numbers(document["frames"])
            for entry in document["frames"]:
                image = pictures + posixpath.basename(plain("", entry["file_path"]))
                pose = matrix_of(entry["transform_matrix"], image) * SWAP_AXES
                if not (abs(pose).max() <= _FARTHEST and is_orthonormal(pose[:3, :3], 0.01)):
                    reader.leave_out(f"their pose is not finite, not rigid, or over {_FARTHEST:,} away", image)
                    continue
                # `Scenes` sorts by the first split, so giving this as the second keeps the scenes in their order.
                splits = ("", split) if split and scene[:-1] not in in_split_folders else None
                lens, number = lens_of(document | entry), numbers[entry["file_path"]]
                yield Frame(scene[:-1], image, pose, lens, split=splits, number=number)


LAYOUT = posed(
    "dl3dv",
    detect,
    open,
    "it has a transforms.json in a folder named by a hash",
    gather=in_place(detect),
    refines=("transforms_json", "colmap", *RECONSTRUCTED),
)
