"""The streams whose states and batches the release of commit 846ff5c left in tests/stored/release_0_1.

They were recorded by `python tests/released_streams.py`, with that release first on PYTHONPATH. The command writes only
what is absent, so a case can be added. Never record with later code, and never change a case that is recorded.
"""

import contextlib
import itertools
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import h5py
import lmdb
import numpy as np
import PIL.Image

import viewgrain as vg
from support import ROOT, encode, write_files
from viewgrain import recipes
from viewgrain import transforms as T

STORED = ROOT / "tests/stored/release_0_1"
DATA, BATCHES, STATES = STORED / "data", STORED / "batches", STORED / "states.json"
# One grey level after each normalisation. ImageNet's is that of the channel with the finest steps.
UNIT, SIGNED, IMAGENET = 1 / 255, 2 / 255, 1 / 255 / 0.229
LATE_STEP = 10**6 + 3


class Case(NamedTuple):
    """One batch is taken, then the state, then the other batches."""

    make: Callable
    batch_size: int
    batch_count: int
    start_step: int
    resampled: Mapping[str, float]  # The keys of pictures that need not be exact, and one grey level in each.


def training(make, batch_size=3, batch_count=2, **resampled):
    return Case(make, batch_size, batch_count, LATE_STEP, resampled)


def evaluation(make, batch_size=3, batch_count=2, **resampled):
    return Case(make, batch_size, batch_count, 0, resampled)


def opened(name, **options):
    return vg.open(DATA / name, **options)


def classification(name="photos", size=16, seed=1, **options):
    return recipes.classification(opened(name, **options), size, seed=seed)


def diffusion(name="photos", size=12, **options):
    return recipes.diffusion(opened(name, **options), size, seed=2)


def latents(name="latents", **options):
    return recipes.latents(opened(name), **options)


def multiview(source=None, **options):
    return recipes.multiview(source or opened("renders"), 8, 14, sr_size=11, **options)


def posed(**options):
    return recipes.view_sets(opened("renders", **options), (6, 10), 1, 1, seed=3)


def view_sets(name="renders", **options):
    return recipes.view_sets(opened(name), (10, 14), 2, 2, **options)


def pose(preset="lm", name="poses", split="train", **options):
    small = {"size": 24, "output_size": 12, "points": 8, "regions": 8}
    return recipes.pose(opened(name, split=split), preset, **small | options)


def objects(name="tetrominoes.hdf5", **options):
    return recipes.objects(opened(name), **options)


def mixture(**options):
    return vg.mix([classification(), classification("photos_shrunk", seed=2)], [2, 1], seed=5, **options)


def whole_pictures(source):
    return vg.stream(source, [T.RandomCrop((18, 26)), T.RandomFlip(), T.Render()], seed=4)


# A state holds the names of these functions.
def every_eighth_pixel(picture):
    return picture[::8, ::8]


def doubled_label(sample):
    return {**sample, "label": sample["label"] * 2}


def with_noise(sample, rng):
    return {**sample, "noise": rng.random(2, np.float32)}


VIEW = {"img": SIGNED, "img_sr": SIGNED, "img_to_encoder": IMAGENET}
PAIR = VIEW | {f"nv_{key}": level for key, level in VIEW.items()}
SETS = {"context.image": 1, "target.image": 1}
EVALUATION_INDEX = {
    "kitchen": {"context": [0, 4], "target": [1, 3]},
    "shed": {"context": [1, 2], "target": [0]},
}

CASES = {
    # Twenty-four rows span a whole epoch, so they hold every photo.
    "classification": training(lambda: classification(size=24), 4, 6, image=1),
    "classification_large": training(lambda: classification(size=56), 2, image=1),
    "classification_eval": evaluation(lambda: recipes.classification(opened("photos"), 24, train=False), 5, 3, image=1),
    "classification_imagenet": training(
        lambda: recipes.classification(opened("photos"), 16, "imagenet", seed=7), image=IMAGENET
    ),
    "classification_channels_first": training(
        lambda: recipes.classification(opened("photos"), 16, channels_first=True), image=1
    ),
    "classification_normalized_channels_first_eval": evaluation(
        lambda: recipes.classification(opened("photos"), 16, "[0,1]", train=False, channels_first=True), image=UNIT
    ),
    "classification_converted": training(lambda: classification("photos_converted"), image=1),
    "classification_shrunk": training(lambda: classification("photos_shrunk", 24), 4, 3, image=1),
    "diffusion": training(diffusion),
    "diffusion_channels_first_eval": evaluation(
        lambda: recipes.diffusion(opened("photos"), 20, train=False, channels_first=True), 5, 3
    ),
    "diffusion_shrunk": training(lambda: diffusion("photos_shrunk")),
    "unresampled": training(lambda: whole_pictures(opened("photos")), 4, 6),
    "unresampled_shrunk": training(lambda: whole_pictures(opened("photos_shrunk")), 4, 3),
    "latents": training(latents),
    "latents_channels_first_eval": evaluation(lambda: latents(train=False, channels_first=True), 4, 3),
    "latents_converted": training(lambda: latents("latents_converted", seed=1, channels_first=True)),
    "multiview": training(multiview, **VIEW),
    "multiview_pairs": training(lambda: multiview(novel_view=True, seed=1, channels_first=True), 2, **PAIR),
    "multiview_pairs_allow_same": training(
        lambda: multiview(novel_view=True, allow_same=True, depth=False, background=(10, 120, 40)), 2, **PAIR
    ),
    "multiview_lanczos": training(lambda: multiview(lanczos=True, background=None), 2, **VIEW),
    "multiview_encoder_normalize": training(
        lambda: multiview(encoder_normalize="[0,1]"), 2, **VIEW | {"img_to_encoder": UNIT}
    ),
    "multiview_encoder_preprocess": training(
        lambda: multiview(encoder_preprocess=every_eighth_pixel), 2, **VIEW | {"img_to_encoder": 1}
    ),
    "multiview_reference_eval": evaluation(lambda: multiview(reference_view=2, train=False), 2, **PAIR),
    "multiview_shapenet": training(lambda: multiview(opened("shapenet"), novel_view=True), 2, **PAIR),
    "multiview_converted": training(lambda: multiview(opened("renders_converted"), novel_view=True), 2, **PAIR),
    "view_sets": training(view_sets, 2, **SETS),
    "view_sets_gap": training(lambda: view_sets(gap=(1, 3), crop="shared", scale="baseline", relative=True), 2, **SETS),
    "view_sets_angle": training(
        lambda: view_sets(angle=100, crop="independent", scale="distance", normalize="[-1,1]", channels_first=True),
        2,
        **dict.fromkeys(SETS, SIGNED),
    ),
    "view_sets_eval": evaluation(lambda: view_sets(train=False, depth=False, background=(0, 0, 0)), 2, **SETS),
    "view_sets_index_eval": evaluation(lambda: view_sets(index=EVALUATION_INDEX, train=False), 1, **SETS),
    "view_sets_converted": training(lambda: view_sets("renders_converted", gap=2), 2, **SETS),
    "pose_lm": training(pose, roi_img=UNIT),
    "pose_lm_backgrounds": training(
        lambda: pose(backgrounds=opened("photos"), background_probability=1, shortest_edge=0), roi_img=UNIT
    ),
    "pose_lmo": training(lambda: pose("lmo", backgrounds=opened("photos")), 4, roi_img=UNIT),
    "pose_ycbv": training(
        lambda: pose("ycbv", backgrounds=opened("photos"), shortest_edge=(60, 120), repeat_threshold=2, seed=1),
        4,
        roi_img=UNIT,
    ),
    "pose_channels_first": training(
        lambda: pose(normalize="imagenet", bgr=True, channels_first=True, bins=16, zoom="roi10d"), roi_img=IMAGENET
    ),
    "pose_from_depth": training(lambda: pose(xyz="depth", smooth=True, rotation="ego_quat", normalize=None), roi_img=1),
    "pose_eval": evaluation(lambda: pose(split="test", train=False), 2, roi_img=UNIT),
    "pose_converted": training(lambda: pose("lmo", "poses_converted", backgrounds=opened("photos")), roi_img=UNIT),
    "objects": training(objects, 2),
    "objects_channels_first_eval": evaluation(lambda: objects(train=False, channels_first=True, label_map=True), 5),
    "objects_resized": training(
        lambda: objects(size=(12, 16), crop=(24, 30), random_crop=True, flip=True, min_objects=2), image=1
    ),
    "objects_clevr": training(lambda: objects("clevr.hdf5", preset="clevr", max_objects=6), 1),
    "objects_clevr_eval": evaluation(
        lambda: objects("clevr.hdf5", preset="clevr", train=False, channels_first=True, features=["image", "mask"]), 1
    ),
    "objects_clips": training(lambda: objects("cater.hdf5", frames=2, frame_step=3, crop=(4, 8, 12, 20)), 2),
    "objects_converted": training(lambda: objects("tetrominoes_converted", seed=1, channels_first=True), 2),
    "mix": training(mixture, 4, image=1),
    "mix_blocks": training(lambda: mixture(block=2), 2, 5, image=1),
    "mix_latents": training(lambda: vg.mix([latents(), latents("latents_converted", seed=1)], [0.3, 0.7]), 4),
    "shard_local": training(lambda: vg.shard_local(latents("latents_converted"), 4), 4, 3),
    "shard_local_lanes": training(lambda: vg.shard_local(latents("latents_converted"), 4, lanes=2, window=1), 4, 3),
    "map_one_hot": training(lambda: latents(channels_first=True).map(T.OneHot(10))),
    "map_one_hot_eval": evaluation(lambda: latents(train=False).map(T.OneHot(10)), 4, 3),
    "map_function": training(lambda: latents().map(doubled_label)),
    "map_pictures": training(lambda: classification().map(T.Normalize("[-1,1]")).map(T.ChannelsFirst()), image=SIGNED),
    "random_map_transform": training(lambda: latents().random_map(T.SampleMoments(), seed=3)),
    "random_map_function": training(lambda: latents().seed(4).random_map(with_noise)),
    "random_map_then_map": training(
        lambda: latents().random_map(T.DropLabel(0.5, null_label=9), seed=3).map(T.OneHot(10))
    ),
    "mix_map_one_hot": training(lambda: mixture().map(T.OneHot(3)), image=1),
    "mix_map_function": training(lambda: mixture(block=3).map(doubled_label), image=1),
    "mix_random_map": training(lambda: mixture().random_map(with_noise, seed=6), image=1),
    "mix_of_maps": training(
        lambda: vg.mix([latents().map(T.OneHot(10)), latents(seed=1).map(T.OneHot(10))], [1, 1]), 4
    ),
    "open_split": training(lambda: diffusion(split="val")),
    "open_splits": training(lambda: diffusion(split=["val", "train"])),
    "open_split_converted": training(lambda: diffusion("photos_converted", split="train")),
    "open_ttv": training(lambda: recipes.objects(opened("tetrominoes.hdf5", split="test", ttv=(3, 3, 2)), crop=8)),
    "open_ttv_converted": training(
        lambda: recipes.objects(opened("tetrominoes_converted", split="val", ttv=(3, 3, 2)), crop=8)
    ),
    "open_first": training(lambda: diffusion(first=5)),
    "open_max_size": training(lambda: diffusion(max_size=5, max_size_seed=3)),
    "open_xflip": training(lambda: diffusion(xflip=True), 4, 3),
    "open_xflip_resampled": training(lambda: classification(xflip=True, max_size=7), 4, image=1),
    "open_xflip_latents": training(lambda: recipes.latents(opened("latents", stored_flips=True, xflip=True, first=4))),
    "open_cache_encoded": training(lambda: classification(cache="encoded"), image=1),
    "open_cache_decoded": training(lambda: classification(cache="decoded"), image=1),
    "open_cache_latents": training(lambda: recipes.latents(opened("latents", cache="decoded"))),
    "open_everything": training(lambda: diffusion(split="train", first=8, max_size=5, xflip=True, cache="decoded")),
    "open_poses": training(lambda: posed(poses="camera_from_world"), 2, **SETS),
    "open_axes": training(lambda: posed(axes="opencv"), 2, **SETS),
    "open_depth_kind": training(lambda: posed(depth_kind="ray"), 2, **SETS),
    "open_depth_scale": training(lambda: posed(depth_scale=2.5), 2, **SETS),
    "open_depth_range": training(lambda: posed(min_depth=1.9005, max_depth=2.1005), 2, **SETS),
    "open_scene_count": training(lambda: posed(scenes=2), **SETS),
    "open_scene_names": training(lambda: posed(scenes=["shed", "garden"]), **SETS),
    "open_view_step": training(lambda: posed(view_step=2), **SETS),
    "open_spaced_views": training(lambda: posed(spaced_views=3), **SETS),
    "open_posed_converted": training(
        lambda: multiview(opened("renders_converted", axes="opengl", depth_scale=0.5, scenes=2, view_step=2)), 2, **VIEW
    ),
}


def flattened(batch):
    arrays = {}
    for key, value in batch.items():
        inner = flattened(value) if isinstance(value, Mapping) else {"": value}
        arrays |= {f"{key}.{name}".rstrip("."): np.array(array) for name, array in inner.items()}
    return arrays


def first_batch_and_state(case):
    batches = vg.batches(case.make(), case.batch_size, start_step=case.start_step, threads=0, workers=0)
    with contextlib.closing(iter(batches)) as iterator:
        return flattened(next(iterator)), iterator.get_state()


def batches_after(case, state):
    with contextlib.closing(iter(vg.batches(case.make(), case.batch_size, workers=0))) as iterator:
        iterator.set_state(state)
        return [flattened(batch) for batch in itertools.islice(iterator, case.batch_count - 1)]


# All that follows runs only when recording, so only with the release.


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
}


def record():
    if ROOT in Path(vg.__file__).resolve().parents:
        raise SystemExit("This is the working tree's viewgrain. Put the release first on PYTHONPATH.")
    BATCHES.mkdir(parents=True, exist_ok=True)
    for name, write in WRITERS.items():
        if not (DATA / name).exists():
            write(DATA / name)
    states = json.loads(STATES.read_text()) if STATES.exists() else {}
    for name, case in CASES.items():
        if name not in states:
            first, states[name] = first_batch_and_state(case)
            batches = [first, *batches_after(case, states[name])]
            stacked = {key: np.stack([batch[key] for batch in batches], casting="no") for key in first}
            np.savez_compressed(BATCHES / f"{name}.npz", **stacked)
            STATES.write_text(json.dumps(states, indent=1) + "\n")


if __name__ == "__main__":
    record()
