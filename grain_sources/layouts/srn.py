"""ShapeNet-SRN and its relatives, such as NSVF: `rgb/`, `pose/` and `intrinsics.txt` for each object."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator

from viewgrain.grain_sources.layouts import markers, shapenet
from viewgrain.grain_sources.layouts.scenes import Frame, Lens, Reader, Scenes, inverted
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.stores.store import Store

_NSVF_SPLITS = {"0_": "train", "1_": "val", "2_": "test"}


def detect(store: Store) -> bool:
    folders = (name.removesuffix("intrinsics.txt") for name in markers.found(store, "intrinsics"))
    return any(shapenet.has_pictures(store, folder) for folder in folders)


def open(store: Store, *, depth_channel: str | None = None) -> Source:
    """Takes these options of `vg.open`.

    Args:
        depth_channel: The EXR channel, where there is depth as in the ShapeNet renders.
    """
    is_inverted = _intrinsics(Reader(store), markers.found(store, "intrinsics")[0])[1]
    source = Scenes(store, "srn", _frames, ("camera_from_world" if is_inverted else "world_from_camera", "opencv"))
    source._depth_channel = depth_channel or shapenet.original_channel(source)
    return source


def _frames(reader: Reader) -> Iterator[Frame]:
    for match in sorted(markers.matching(reader.store, "intrinsics"), key=lambda match: (match[1] or "")[:-1]):
        lens, is_inverted = _intrinsics(reader, match[0])
        frames = list(shapenet.object_frames(reader, match[1] or "", lens))
        splits = [_NSVF_SPLITS.get(posixpath.basename(frame.image)[:2]) for frame in frames]
        for frame, split in zip(frames, splits, strict=True):
            pose = inverted(frame.world_from_camera) if is_inverted else frame.world_from_camera
            yield frame._replace(world_from_camera=pose, split=split if all(splits) else None)


def _intrinsics(reader: Reader, name: str) -> tuple[Lens, bool]:
    """The lens, and whether the poses are `camera_from_world`."""
    lines = [reader.numbers(name, line) for line in reader.lines(name) if line]
    counts = list(map(len, lines))
    if counts in ([4] * 4, [3] * 3, [16], [9]):  # NSVF's captured scenes have a plain matrix.
        numbers = [number for line in lines for number in line]
        side = 4 if len(numbers) == 16 else 3
        return Lens(numbers[0], numbers[side + 1], numbers[2], numbers[side + 2], None), False
    size = next((line for line in reversed(lines[3:5]) if len(line) == 2), None)
    if size is None or counts[0] not in (3, 4) or not all(1 <= side < 2**31 for side in size):
        raise reader.error(name, "it needs `f cx cy` on line 1, and `height width` on line 4 or 5")
    focal, cx, cy = lines[0][:3]
    return Lens(focal, focal, cx, cy, (int(size[0]), int(size[1]))), counts[4:5] == [1] and lines[4][0] != 0
