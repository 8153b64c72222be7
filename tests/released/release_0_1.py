"""The streams that release 0.1 (commit 846ff5c) recorded."""

import numpy as np

import viewgrain as vg
from released.harness import IMAGENET, SIGNED, UNIT, Release, evaluation, training
from support import ROOT
from viewgrain import recipes
from viewgrain import transforms as T

STORED = ROOT / "tests/stored/release_0_1"
DATA = STORED / "data"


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
RELEASE = Release(STORED, CASES)
