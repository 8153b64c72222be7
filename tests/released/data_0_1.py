"""Writes the data in tests/stored/release_0_1. It runs only with that release."""

import itertools
import json

import h5py
import lmdb
import numpy as np
import PIL.Image

import viewgrain as vg
from released.release_0_1 import DATA
from support import encode, write_files


def detailed(height, width, seed, channels=3):
    """Detail at every scale, as a photo has."""
    rng, picture = np.random.default_rng(seed), np.full((height, width, channels), 128.0)
    for cell in (1, 3, 9, 27, 81):
        shape = height // cell + 2, width // cell + 2
        layer = rng.normal(0, 9 + cell**0.5 * 2, (*shape, 1)) + rng.normal(0, 3 * cell**0.5, (*shape, channels))
        for channel in range(channels):
            plane = PIL.Image.fromarray(layer[..., channel].astype(np.float32))
            picture[..., channel] += plane.resize((width, height), PIL.Image.Resampling.BICUBIC)
    return picture.clip(0, 255).astype(np.uint8)


def cut_out(height, width, seed):
    """RGBA that is opaque in the middle, fades outward, and is empty in the corners."""
    y, x = np.meshgrid(np.linspace(-1.1, 1.3, height), np.linspace(-1.4, 1.2, width), indexing="ij")
    alpha = (1.1 - np.hypot(x, y)) * 900 + detailed(height, width, seed + 100, 1)[..., 0] - 128
    return np.dstack([detailed(height, width, seed), alpha.clip(0, 255).astype(np.uint8)])


def write_photos(folder):
    def jpeg(height, width, seed, **options):
        return encode(detailed(height, width, seed), "JPEG", **{"quality": 85} | options)

    turned = PIL.Image.Exif()
    turned[0x0112] = 6
    files = {
        "train/ant/444.jpg": jpeg(53, 75, 0, subsampling="4:4:4"),
        "train/ant/422.jpg": jpeg(83, 61, 1, subsampling="4:2:2"),
        "train/ant/420.jpg": jpeg(67, 99, 2, subsampling="4:2:0"),
        "train/bee/grey.jpg": encode(detailed(59, 44, 3)[..., 0], "JPEG"),
        "train/bee/progressive.jpg": jpeg(70, 105, 4, progressive=True),
        "train/bee/turned.jpg": jpeg(50, 86, 5, exif=turned),
        "train/cat/large.jpg": jpeg(333, 470, 6, quality=70),
        "train/cat/restarts.jpg": jpeg(90, 131, 7, restart_marker_blocks=3, optimize=True),
        "train/cat/rgba.png": encode(cut_out(45, 62, 8)),
        "val/ant/rgb.png": encode(detailed(47, 33, 9)),
        "val/cat/large_444.jpg": jpeg(230, 161, 10, subsampling="4:4:4", quality=70),
        "val/cat/small.jpg": jpeg(19, 27, 11),
    }
    write_files(folder, files)


def write_latents(folder):
    moments = np.random.default_rng(0).normal(size=(10, 8, 3, 3)).astype("<f4")
    with lmdb.open(str(folder), lock=False, lib_version=0) as database, database.begin(write=True) as writing:
        for number, record in enumerate(moments):
            writing.put(b"z-%d" % number, record.tobytes())
            writing.put(b"y-%d" % number, b"%d" % (number * 7 % 5))
        writing.put(b"length", b"%d" % len(moments))


def write_renders(folder):
    """Three scenes in nerfstudio's layout, one of them through a distorting lens."""
    height, width, seeds = 30, 44, itertools.count(20)
    for scene, views, lens in (("garden", 6, {}), ("kitchen", 5, {}), ("shed", 4, {"k1": 0.08, "p1": 0.01})):
        frames, files = [], {}
        for view, seed in zip(range(views), seeds, strict=False):
            rgba, angle = cut_out(height, width, seed), 0.6 * view + 0.01 * seed
            millimetres = (1500 + 4 * detailed(height, width, seed, 1)[..., 0].astype(np.uint16)) * (rgba[..., 3] > 127)
            files |= {f"images/{view}.png": encode(rgba), f"depth/{view}.png": encode(millimetres)}
            sin, cos = round(np.sin(angle), 8), round(np.cos(angle), 8)
            matrix = [[cos, 0, sin, 2 * sin], [0, 1, 0, 0.125 * view], [-sin, 0, cos, 2 * cos], [0, 0, 0, 1]]
            paths = {"file_path": f"images/{view}.png", "depth_file_path": f"depth/{view}.png"}
            frames.append(paths | {"transform_matrix": matrix})
        camera = {"w": width, "h": height, "fl_x": 50, "fl_y": 52, "cx": 21.25, "cy": 15.5} | lens
        write_files(folder / scene, files | {"transforms.json": json.dumps(camera | {"frames": frames})})


def write_shapenet(folder):
    from viewgrain.conversion.sample_scenes import write_scenes

    write_scenes(folder, objects=2, views=3, size=32)


def write_poses(folder):
    from viewgrain.conversion import sample_poses

    sample_poses.write_poses(folder, frames=3, size=(72, 96), seed=5)
    sample_poses.write_poses(folder, frames=1, size=(72, 96), split="test", seed=1)
    for seed, path in enumerate(sorted(folder.glob("*/*/rgb/*.png"))):
        picture = np.asarray(PIL.Image.open(path)) + (detailed(72, 96, seed) - 128.0) / 2
        path.write_bytes(encode(picture.clip(0, 255).astype(np.uint8)))


def write_objects(path, stem, count):
    """Each slot is a rectangle, and one tile covers the picture, so that large scenes take few bytes."""
    import object_data

    rng, records = np.random.default_rng(0), object_data.scenes(stem, count)
    for number, record in enumerate(records):
        *frames, slots, height, width, _ = record["mask"].shape
        labels = np.zeros((height, width), np.uint8)
        for slot in range(1, slots):
            top, left = rng.integers(height * 3 // 4), rng.integers(width * 3 // 4)
            labels[top : top + height // 4, left : left + width // 3] = slot
        image = np.tile(detailed(7, 11, number), (height, width, 1))[:height, :width] + labels[..., None] * 20
        mask = (labels == np.arange(slots).reshape(-1, 1, 1))[..., None] * np.uint8(255)
        for key, still in (("image", image), ("mask", mask)):
            record[key] = np.stack([np.roll(still, frame, -2) for frame in range(*frames)]) if frames else still
        if "visibility" in record:
            record["visibility"] = np.float32(np.arange(slots) <= number * 4 % (slots - 1) + 1)
    with h5py.File(path, "w") as file:  # Not in the latest format, which older h5py cannot read.
        for key in records[0]:
            rows = np.stack([record[key] for record in records])
            rows = np.moveaxis(rows, -1, -3) if key in ("image", "mask") else rows
            file.create_dataset(key, data=rows, chunks=(1, *rows.shape[1:]), compression="gzip")


def write_detections(path):
    """In BOP's format, in which a width counts the last pixel."""
    boxes = [(1, [26, 34, 39, 21], 0.9), (5, [34.5, 15, 19, 22.25], 0.6), (5, [3, 40, 20, 30], 0.2)]
    image = {"scene_id": 1, "image_id": 0, "time": 0.25}
    path.write_text(json.dumps([image | {"category_id": n, "bbox": box, "score": score} for n, box, score in boxes]))


def converter(name, format, **options):
    return lambda folder: vg.convert(DATA / name, folder, format, workers=0, **options)


WRITERS = {
    "photos": write_photos,
    "latents": write_latents,
    "renders": write_renders,
    "shapenet": write_shapenet,
    "poses": write_poses,
    "tetrominoes.hdf5": lambda path: write_objects(path, "tetrominoes_train", 8),
    "clevr.hdf5": lambda path: write_objects(path, "clevr_with_masks_train", 3),
    "cater.hdf5": lambda path: write_objects(path, "cater_with_masks_train", 1),
    "photos_converted": converter("photos", "hdf5"),
    "photos_shrunk": converter("photos", "arrayrecord", max_side=112, quality=90),
    "latents_converted": converter("latents", "hdf5", shard_size=3),
    "renders_converted": converter("renders", "lmdb", codec="zstd"),
    "poses_converted": converter("poses", "hdf5", codec="zstd"),
    "tetrominoes_converted": converter("tetrominoes.hdf5", "lmdb"),
    "detections.json": write_detections,
    "detections_converted": converter("poses", "hdf5", objects=[1, 5], detections=DATA / "detections.json"),
}
