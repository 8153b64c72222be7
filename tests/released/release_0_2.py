"""The streams that release 0.2 (commit e11c1f8) recorded, and the calls with which it stored data."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import grain
import ml_dtypes
import numpy as np

import viewgrain as vg
from released import release_0_1
from released.harness import IMAGENET, SIGNED, UNIT, Release, evaluation, training
from released.release_0_1 import PAIR, SETS, VIEW, doubled_label, every_eighth_pixel, with_noise
from support import ROOT
from viewgrain import recipes
from viewgrain import transforms as T

STORED = ROOT / "tests/stored/release_0_2"
DATA = STORED / "data"
DETECTIONS = {"objects": [1, 5], "detections": release_0_1.DATA / "detections.json"}
# Colour and geometric augmentations run in OpenCV, whose versions round differently, and they magnify that.
AUGMENTED = 4


def path_of(name):
    """This release's data, or else the earlier one's."""
    if name == "movi":
        return ROOT / "tests/stored/movi/movi_e"
    return DATA / name if (DATA / name).exists() else release_0_1.DATA / name


def opened(name, **options):
    return vg.open(path_of(name), **options)


def photos(**options):
    return opened("photos", split="train", **options)


def classification(source=None, size=12, normalize=None, **options):
    return recipes.classification(source or photos(), size, normalize, **options)


def multi_crop(normalize=None, **options):
    return recipes.multi_crop(photos(), 12, normalize, **{"local_size": 8} | options)


def diffusion(name="thumbnails", **options):
    return recipes.diffusion(opened(name, **options), 6, seed=2)


def latents(name="latents", **options):
    return recipes.latents(opened(name), **options)


def multiview(source=None, **options):
    return recipes.multiview(source or opened("renders", scenes=2), 6, 8, sr_size=7, **options)


def view_sets(source=None, context=2, target=1, **options):
    return recipes.view_sets(source or opened("rooms"), (6, 8), context, target, **options)


def point_maps(source=None, size=(6, 8), views=2, **options):
    return recipes.point_maps(source or opened("rooms"), size, views, **options)


def rays(source=None, **options):
    return recipes.rays(source or opened("rooms"), 8, **options)


def pose(source=None, preset="lm", **options):
    small = {"size": 12, "output_size": 6, "points": 4, "regions": 4}
    return recipes.pose(source or opened("poses", split="train"), preset, **small | options)


def detected(name="poses", **options):
    return pose(opened(name, **options), train=False)


def movi(name="movi", split="train", size=(6, 8), **options):
    return recipes.objects(opened(name, split=split), size, **options)


def clips(**options):
    features = ["image", "mask", "depth", "forward_flow", "backward_flow", "camera", "boxes", "object_positions"]
    return movi(**{"frames": 2, "label_map": True, "features": features} | options)


def mixture(**options):
    return vg.mix([classification(), classification(opened("photos/val"), seed=2)], [2, 1], seed=5, **options)


def stream(steps, source=None, **options):
    return vg.stream(source or photos(), steps, **options)


def labelled(label):
    source = photos()
    return source[source.labels == label]


# A state holds the names of these functions and classes, and their settings.
def tokens(text):
    return {"ids": list(text.encode().ljust(12, b"\0"))}


def scaled(factor, values):
    return values * np.float32(factor)


@dataclasses.dataclass(frozen=True)
class RandomInvert(grain.transforms.RandomMap):
    probability: float = 0.1

    def random_map(self, sample, rng):
        return sample | {"image": 255 - sample["image"]} if rng.random() < self.probability else sample


class Shift(grain.transforms.Map):
    def __init__(self, mean, gain):
        self.mean, self.gain = mean, gain

    def map(self, sample):
        return sample | {"image": (sample["image"] - np.float32(self.mean)) * np.float32(self.gain)}


def moments_of(batch):
    """Picks values and does no arithmetic that could round otherwise on another processor."""
    small = batch["image"][:, ::2, ::2]
    return {"moments": np.concatenate([small, -small], axis=-1)}


def half_moments_of(batch):
    return {"moments": moments_of(batch)["moments"].astype(ml_dtypes.bfloat16)}


def first_row_of(batch):
    return batch["image"][:, 0]


def nested_corners_of(batch):
    return {"corners": {"first": batch["image"][:, 0, 0], "last": batch["image"][:, -1, -1].astype(np.int32)}}


class Precomputed(NamedTuple):
    name: str
    selection: Mapping[str, object]
    function: Callable
    options: Mapping[str, object]

    def source(self):
        return opened(self.name, **self.selection)

    def crops(self):
        return recipes.diffusion(self.source(), 8, train=False)

    def write(self, folder):
        return vg.precompute(self.crops(), self.function, folder, 2, workers=0, progress=False, **self.options)


PRECOMPUTED = {
    "precomputed_arrayrecord": Precomputed(
        "thumbnails", {"split": "train", "xflip": True}, half_moments_of, {"keep": "image"}
    ),
    "precomputed_hdf5": Precomputed("thumbnails", {}, moments_of, {"format": "hdf5", "shard_size": 4}),
    "precomputed_lmdb": Precomputed("thumbnails/train", {}, first_row_of, {"format": "lmdb", "keep": "image"}),
    "precomputed_captions": Precomputed("captions.tar", {}, nested_corners_of, {"format": "hdf5", "keep": "txt"}),
}

# name: (the original, the format, the options of `vg.open`, the other options)
CONVERTED = {
    "thumbnails_arrayrecord": ("thumbnails", "arrayrecord", {"split": "train"}, {}),
    "thumbnails_tfds": ("thumbnails", "tfds", {"split": "val"}, {}),
    "thumbnails_hdf5": ("thumbnails", "hdf5", {}, {"shard_size": 5}),
    "thumbnails_zstd": ("thumbnails", "lmdb", {}, {"codec": "zstd"}),
    "thumbnails_limit": ("thumbnails", "hdf5", {}, {"limit": 5}),
    "thumbnails_shrunk": ("thumbnails", "hdf5", {"split": "train"}, {"max_side": 16, "quality": 90}),
    "captions_converted": ("captions.tar", "hdf5", {}, {}),
    "wai_converted": ("wai", "hdf5", {}, {"codec": "zstd"}),
    "mvsnet_converted": ("mvsnet", "hdf5", {}, {}),
    "colmap_converted": ("colmap", "lmdb", {}, {}),
    "llff_converted": ("llff", "hdf5", {}, {}),
    "movi_converted": ("movi", "hdf5", {"split": "validation"}, {}),
    "tetrominoes_hdf5": ("tetrominoes.hdf5", "hdf5", {"split": "train", "ttv": (3, 3, 2)}, {}),
    "poses_hdf5": ("poses", "hdf5", {"split": "test", "objects": [1]}, {}),
    "detections_hdf5": ("poses", "hdf5", DETECTIONS, {}),
}

INDEX = {"hall": {"context": [0, 2], "target": [1]}, "study": {"context": [1, 3], "target": [2]}, "none": None}
CROPS = {"global_crops": AUGMENTED, "local_crops": AUGMENTED}
SMALL = T.Resize((6, 8)), T.Render()

CASES = {
    "classification": training(classification, 3, 3, image=1),
    "classification_unsplit": training(lambda: classification(opened("photos/train"), seed=3), image=1),
    "classification_eval": evaluation(lambda: classification(opened("photos", split="val"), train=False), 2, image=1),
    "classification_deit": training(lambda: classification(size=16, augment="deit"), 6, image=AUGMENTED),
    "classification_deit_lanczos": training(
        lambda: classification(None, 12, "imagenet", augment="deit", interpolation="lanczos"),
        image=AUGMENTED * IMAGENET,
    ),
    "classification_big_vision": training(lambda: classification(size=16, augment="big_vision"), 6, image=AUGMENTED),
    "classification_own_augment": training(
        lambda: classification(augment=[T.ColorJitter(0.4, 0.4), T.RandomGrayscale(0.5), T.RandomErasing(0.5)]),
        image=AUGMENTED,
    ),
    "classification_bicubic": training(lambda: classification(interpolation="bicubic"), image=1),
    "classification_lanczos_eval": evaluation(
        lambda: classification(interpolation="lanczos", crop_fraction=0.7, train=False), image=1
    ),
    "classification_torchvision_eval": evaluation(
        lambda: classification(reference="torchvision", interpolation="bicubic", crop_fraction=0.95, train=False), 5
    ),
    "classification_grey_bfloat16": training(
        lambda: classification(None, 12, "[0,1]", grayscale=True, dtype="bfloat16", channels_first=True),
        image_bfloat16=UNIT,
    ),
    "classification_captions": training(
        lambda: classification(opened("captions.tar"), keep="txt", steps=[T.Apply(tokens, "txt")]), image=1
    ),
    "multi_crop": training(lambda: multi_crop(local_crops=2), 2, **CROPS),
    "multi_crop_simclr": training(
        lambda: multi_crop("[0,1]", form="simclr", channels_first=True, seed=1), 2, global_crops=AUGMENTED * UNIT
    ),
    "multi_crop_eval": evaluation(
        lambda: multi_crop(local_crops=1, global_scale=(0.5, 1), local_scale=(0.1, 0.5), train=False), 2, **CROPS
    ),
    "diffusion": training(lambda: diffusion(split="train", xflip=True), 4),
    "diffusion_eval": evaluation(lambda: recipes.diffusion(photos(), 6, train=False, channels_first=True), 5),
    "latents": training(latents),
    "latents_steps": training(lambda: latents(steps=[T.SampleMoments(scale=0.5), T.DropLabel(0.5, null_label=9)])),
    "latents_precomputed": training(lambda: latents("precomputed_lmdb", keep="image")),
    "latents_precomputed_mirrors": training(
        lambda: recipes.latents(opened("precomputed_arrayrecord", xflip=True), keep="image", channels_first=True), 4
    ),
    "latents_precomputed_eval": evaluation(
        lambda: recipes.latents(opened("precomputed_hdf5", split="val"), train=False), 2
    ),
    "latents_precomputed_captions": training(
        lambda: latents("precomputed_captions", keep="txt", steps=[T.Apply(tokens, "txt")])
    ),
    "multiview": training(lambda: multiview(novel_view=True), 2, **PAIR),
    "multiview_lanczos_depth": training(lambda: multiview(lanczos=True, lanczos_depth=True), 2, **VIEW),
    "multiview_encoder_alpha": training(
        lambda: multiview(encoder_preprocess=every_eighth_pixel, encoder_alpha=True, background=None),
        2,
        **VIEW | {"img_to_encoder": 1},
    ),
    "view_sets": training(view_sets, 2, **SETS),
    "view_sets_covisibility": training(lambda: view_sets(covisibility=0.4), **SETS),
    "view_sets_covisibility_matrix": training(lambda: view_sets(opened("wai"), covisibility=0.25), **SETS),
    "view_sets_pair_list": training(lambda: view_sets(opened("mvsnet"), covisibility=0.25), **SETS),
    "view_sets_baseline_fov": training(lambda: view_sets(baseline=(0.3, 1), fov=100, scale="baseline"), **SETS),
    "view_sets_widening": training(lambda: view_sets(gap=(5, 7), initial_gap=2, widen_steps=4), 2, 3, **SETS).at(1),
    "view_sets_usable_only": training(lambda: view_sets(gap=(5, 6), usable_only=True), **SETS),
    "view_sets_usable_only_eval": evaluation(
        lambda: view_sets(gap=(6, 6), usable_only=True, depth=False, train=False), 3, **SETS
    ),
    "view_sets_by_scene": training(lambda: view_sets(by_scene=True, mirror=True, relative=True), **SETS),
    "view_sets_by_scene_eval": evaluation(lambda: view_sets(by_scene=True, train=False), 1, **SETS),
    "view_sets_index_eval": evaluation(lambda: view_sets(index=INDEX, train=False), 1, **SETS),
    "view_sets_holdout": training(lambda: view_sets(opened("rooms", holdout=4, split="train")), 2, **SETS),
    "view_sets_mix": training(
        lambda: vg.mix(
            [view_sets(opened(name), depth="always", mask=False) for name in ("wai", "colmap")], [1, 1], tag="from"
        ),
        **SETS,
    ),
    "view_sets_converted": training(lambda: view_sets(opened("wai_converted"), covisibility=0.25), 2, **SETS),
    "point_maps": training(lambda: point_maps(views=3), 2, image=1),
    "point_maps_lists": training(lambda: point_maps(None, [(6, 8), (4, 8)], [2, 4]), 1, 4, image=1),
    "point_maps_lists_eval": evaluation(lambda: point_maps(None, [(6, 8), (4, 8)], [2, 3], train=False), 1, 4, image=1),
    "point_maps_pictures": training(lambda: point_maps(views=[2, 3], pictures=6, covisibility=0.5), 1, image=1),
    "point_maps_shared_jitter": training(lambda: point_maps(jitter="shared", gap=(1, 3)), 2, image=AUGMENTED),
    "point_maps_separate_jitter": training(
        lambda: point_maps(jitter="separate", normalize="[-1,1]", channels_first=True), 2, image=AUGMENTED * SIGNED
    ),
    "point_maps_mirror_by_scene": training(lambda: point_maps(mirror=True, by_scene=True, seed=1), image=1),
    "point_maps_pair_list": training(lambda: point_maps(opened("mvsnet")), 2, image=1),
    "point_maps_pair_list_converted": training(lambda: point_maps(opened("mvsnet_converted")), 2, image=1),
    "point_maps_without_depth": training(lambda: point_maps(opened("colmap")), 2, image=1),
    "point_maps_mix": training(
        lambda: vg.mix([point_maps(opened(name), views=[2, 4]) for name in ("rooms", "mvsnet")], [1, 1], tag="from"),
        1,
        image=1,
    ),
    "rays": training(rays),
    "rays_bounds": training(lambda: rays(opened("renders", scenes=2), near=0.5, far=4, background=(0, 90, 0), seed=1)),
    "rays_points": training(lambda: rays(opened("colmap", cache="decoded"))),
    "rays_points_converted": training(lambda: rays(opened("colmap_converted"))),
    "rays_llff": training(lambda: rays(opened("llff", split="train"))),
    "rays_llff_converted_eval": evaluation(
        lambda: rays(opened("llff_converted", split="test"), size=(6, 8), train=False), 1, colours=UNIT
    ),
    "pose": training(pose, roi_img=UNIT),
    "pose_ycbv": training(lambda: pose(preset="ycbv", backgrounds=photos(), repeat_threshold=2), roi_img=UNIT),
    "pose_converted_eval": evaluation(
        lambda: pose(opened("poses_hdf5"), train=False, targets=True), 1, 1, roi_img=UNIT
    ),
    "pose_detections": evaluation(lambda: detected(**DETECTIONS), 2, roi_img=UNIT),
    "pose_detections_top_k": evaluation(lambda: detected(**DETECTIONS, top_k=1), 1, roi_img=UNIT),
    "pose_detections_converted": evaluation(lambda: detected("detections_hdf5"), 2, roi_img=UNIT),
    # Release 0.1 stored these boxes a pixel too large.
    "pose_detections_converted_by_0_1": evaluation(lambda: detected("detections_converted"), 2, roi_img=UNIT),
    "objects": training(lambda: recipes.objects(opened("tetrominoes_hdf5"), 8, flip=True), 2, image=1),
    "objects_movi": training(lambda: movi(frames=2, size=None), 1),
    "objects_movi_cropped": training(lambda: clips(crop=(12, 16), random_crop=True, flip=True), 2, image=1),
    "objects_movi_frame_step": training(lambda: clips(frame_step=3, features=["image", "mask", "boxes"]), 2, image=1),
    "objects_movi_eval": evaluation(lambda: clips(train=False, channels_first=True), 1, image=1),
    "objects_movi_converted": training(lambda: clips(name="movi_converted", split="validation"), 1, image=1),
    "objects_savi": training(lambda: movi(preset="savi"), 1, video=UNIT, flow=UNIT),
    "objects_savi_plus_plus": training(lambda: movi(preset="savi++", frames=2, seed=1), 2, video=UNIT, flow=UNIT),
    "objects_savi_eval": evaluation(
        lambda: movi(preset="savi", size=4, train=False, channels_first=True), 1, video=UNIT, flow=UNIT
    ),
    "repeated_augmentation": training(lambda: vg.repeated_augmentation(classification(size=8), 5), 5, image=1),
    "repeated_augmentation_of_shard_local": training(
        lambda: vg.repeated_augmentation(vg.shard_local(latents("latents_converted"), 4), 4, repeats=2), 4, 3
    ),
    "repeat_factors": training(
        lambda: stream(SMALL, source := photos(first=7), order=vg.repeat_factors(source, 0.9)), 6, image=1
    ),
    "shard_local": training(lambda: vg.shard_local(diffusion("thumbnails_hdf5", split="train"), 4), 4, 3),
    "mix_tag": training(lambda: mixture(tag="dataset"), 4, image=1),
    "mix_tag_blocks_map": training(lambda: mixture(block=2, tag="dataset").map(doubled_label), 2, 4, image=1),
    "epochs": training(latents, 4, 3).at(4, epochs=2.5),
    "microbatches": training(latents, 4).at(7, microbatches=2),
    "second_of_two_hosts": training(latents, 4).at(7, shard=(1, 2)),
    "split_slice": training(lambda: diffusion(split="train[:60%]")),
    "split_slices": training(lambda: diffusion(split=["train[6:]", "train[:2]"])),
    "subset_slice": training(lambda: classification(photos()[2:7], 8), image=1),
    "subset_indices": training(lambda: classification(photos()[[8, 0, 3, 3]], 8), image=1),
    "subset_mask": training(lambda: classification(labelled(1), 8), image=1),
    "holdout_eval": evaluation(
        lambda: rays(opened("rooms", holdout=4, split="test"), size=4, train=False), 2, colours=UNIT
    ),
    "stream_order": training(lambda: stream(SMALL, order=[0, 0, 4, 7], seed=2), image=1),
    "stream_own_dataclass": training(lambda: stream([*SMALL, RandomInvert(0.5), RandomInvert(0.5)]), 4, image=1),
    "stream_own_class": training(lambda: stream([*SMALL, Shift([120, 110, 100], 0.5)]), image=0.5),
    "stream_own_functions": training(
        lambda: stream([*SMALL, T.Apply(functools.partial(scaled, 2), "label"), lambda sample: sample]), image=1
    ),
    "stream_padded": training(
        lambda: stream([T.Resize(8), T.Pad(2), T.RandomCrop(8), T.RandomFlip(direction="vertical"), T.Render()]),
        image=1,
    ),
    "grain_random_map": training(lambda: latents().random_map(with_noise, seed=6)),
    "grain_slice_eval": evaluation(lambda: latents(train=False)[1::2]),
    "grain_source": evaluation(lambda: grain.MapDataset.source(opened("latents")).map(T.Render())),
    "converted_arrayrecord": training(lambda: diffusion("thumbnails_arrayrecord")),
    "converted_tfds": training(lambda: diffusion("thumbnails_tfds")),
    "converted_zstd": training(lambda: diffusion("thumbnails_zstd", split="train")),
    "converted_limit": training(lambda: diffusion("thumbnails_limit", split="train")),
    "converted_shrunk": training(lambda: diffusion("thumbnails_shrunk")),
    # These meet the defaults that were corrected after the release.
    "blended_splits": training(lambda: classification(opened("photos"), 8), 6, image=1),
    "blended_splits_eval": evaluation(lambda: classification(opened("photos"), 8, train=False), 6, image=1),
    "blended_llff_holdout": training(lambda: rays(opened("llff")), 5),
    "distorted_view_sets": training(lambda: view_sets(opened("renders", scenes=["shed"])), 2, **SETS),
    "distorted_point_maps": training(lambda: point_maps(opened("renders", scenes=["shed"]), gap=3), 2, image=1),
    "bilinear_deit_eval": evaluation(lambda: classification(augment="deit", train=False), image=1),
    "padded_view_sets": training(lambda: view_sets(gap=(5, 6)), **SETS),
    "unmasked_point_maps": training(lambda: point_maps(opened("wai", mask="mask")), 2, image=1),
}
RELEASE = Release(STORED, CASES)
