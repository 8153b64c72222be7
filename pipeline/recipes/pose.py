"""Regions of interest and 6D-pose targets, with GDR-Net's keys."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import grain
import numpy as np

import viewgrain as vg
from viewgrain import transforms as T
from viewgrain.pipeline.recipes import probing
from viewgrain.pipeline.recipes.tail import kept, tail
from viewgrain.transforms import pose as P


class _Preset(NamedTuple):
    colour: str
    colour_probability: float
    truncate: bool
    min_visibility: float


_PRESETS = {
    "lm": _Preset("lm", 0, False, 0),
    "lmo": _Preset("aae", 0.8, True, 0),
    "ycbv": _Preset("aae", 0.8, True, 0.2),
}
_IMAGE_TYPES = ("real", "syn", "syn_pbr", "syn_blender")
_RECORD_KEYS = ("index", "scene_id", "im_id", "obj_id", "inst_id", "img_type", "score", "time")
_BOX_KEYS = ("im_H", "im_W", "bbox", "bbox_center")
_ROI_KEYS = ("roi_img", "roi_coord_2d", "roi_extent", "roi_wh", "roi_cam", "cam", "scale", "resize_ratio")
_TARGET_KEYS = (
    *("roi_xyz", "roi_xyz_bin", "roi_region", "roi_mask_obj", "roi_mask_visib", "roi_mask_trunc", "roi_cam_out"),
    *("roi_points", "sym_info", "sym_trans", "sym_count", "ego_rot", "trans", "trans_ratio"),
)


def pose(
    source: Any,
    preset: Literal["lm", "lmo", "ycbv"] = "lm",
    *,
    size: int = 256,
    output_size: int = 64,
    shortest_edge: int | Sequence[int] = 480,
    longest_edge: int = 640,
    zoom: Literal["uniform", "roi10d", "none"] = "uniform",
    pad: float = 1.5,
    backgrounds: Any = None,
    background_probability: float = 0.5,
    truncate: bool | None = None,
    colour: str | Sequence[Mapping[str, Any]] | None = None,
    colour_probability: float | None = None,
    xyz: Literal["mesh", "files", "depth"] = "mesh",
    smooth: bool = False,
    bins: int | None = None,
    regions: int = 64,
    rotation: str = "allo_rot6d",
    points: int = 3000,
    repeat_threshold: float = 0.0,
    targets: bool | None = None,
    normalize: str | tuple[Any, Any] | None = "[0,1]",
    bgr: bool = False,
    train: bool = True,
    seed: int = 0,
    channels_first: bool = False,
    dtype: Any = None,
    keep: str | Sequence[str] = (),
    steps: Sequence[Any] = (),
) -> grain.MapDataset[Any]:
    """Returns a dataset of GDR-Net's inputs and targets, with one element for each object instance or detection.

    Lengths are in metres. docs/pose.md lists the keys. Casting rays at meshes needs the extra `pose`.

    >>> source = vg.open(vg.sample_data("poses"))
    >>> sample = vg.recipes.pose(source)[0]
    >>> sample["roi_img"].shape, sample["roi_xyz"].shape, sample["allo_rot6d"].shape
    ((256, 256, 3), (64, 64, 3), (6,))

    Args:
        source: A BOP dataset.
        preset: One of GDR-Net's published configurations. "lmo" adds truncation and colour augmentation to "lm", and
            "ycbv" also leaves out training instances that are at most 20% visible.
        size: The height and width of `roi_img`.
        output_size: The height and width of the other maps.
        shortest_edge: The frame is first resized to this shortest edge; 0 leaves it alone. From a list, training draws
            one at random, and evaluation takes the largest.
        longest_edge: Limits the longest edge in that resize.
        zoom: How training jitters the box: GDR-Net's `DZI_TYPE`.
        pad: The crop's side, as a multiple of the box's longer side.
        backgrounds: A source of images to put behind the object.
        background_probability: The chance of replacing the background of an image that has one of its own.
        truncate: Also hides part of the object when the background is replaced. The default is the preset's.
        colour: The `ops` of `AugmentColour`. The default is the preset's.
        colour_probability: The chance of colour augmentation. The default is the preset's, or 0.8 with `colour`.
        xyz: Where object coordinates come from: rays cast at the mesh, GDR-Net's `xyz_crop` files, or the depth image.
        smooth: Median-filters the object coordinates along the object's outline.
        bins: Adds `roi_xyz_bin`, with this many classes and one more for the background.
        regions: The number of surface regions in `roi_region`. Under 2 leaves that key out.
        rotation: The encoding of the rotation target, which is also its key.
        points: The number of model points in `roi_points`, limited by the smallest mesh's vertex count.
        repeat_threshold: The threshold of repeat-factor sampling. 0 turns it off.
        targets: Whether to compute the targets. The default is `train`.
        normalize: The statistics for `roi_img`, in that image's channel order. None keeps uint8.
        bgr: Gives `roi_img` as BGR, which GDR-Net's checkpoints expect.
        train: True gives an endless, shuffled, augmented stream. False gives one pass in order, cropped at the
            visible boxes or the detections.
        seed: Seeds the order and the augmentation.
        channels_first: Gives maps as (channels, height, width).
        dtype: "bfloat16" or "float16" instead of float32, for `roi_img`.
        keep: Other fields to give, such as `depth`. Typed ones are cut to the RoI, in the pixels of `roi_img`.
        steps: More transforms for the finished sample. They run last, except for `channels_first`.
    """
    names = kept(keep, taken=[*_BOX_KEYS, *_ROI_KEYS, *_TARGET_KEYS, rotation, "roi_cls", "bbox_est"])
    settings, meshes = _PRESETS[preset], _meshes(source)
    is_annotated = any(isinstance(view, Mapping) and "rotation" in view for view in probing.samples(source))
    targets = train if targets is None else targets
    if not is_annotated and (train or targets):
        raise ValueError("Detections have no poses to train on. Pass train=False, or open the split without them.")
    if truncate and backgrounds is None:
        raise ValueError("truncate=True needs backgrounds=, to show in place of what it hides.")

    if colour_probability is None:
        colour_probability = settings.colour_probability if colour is None else 0.8
    # These refuse unknown words, in evaluation too.
    colouring = P.AugmentColour(settings.colour if colour is None else colour, colour_probability)
    posing = P.PoseTargets(rotation)
    resizing = P.ResizeFrame(shortest_edge if train else int(np.max(shortest_edge)), longest_edge)
    chain: list[Any] = [resizing, T.Undistort()]
    if train:
        zooming = P.DynamicZoom(zoom, pad=pad, mask="xyz" if xyz == "files" else "mask")
        augmenting: list[Any] = []
        if backgrounds is not None:
            truncate = settings.truncate if truncate is None else truncate
            augmenting.append(P.ReplaceBackground(backgrounds, background_probability, truncate=truncate))
        augmenting += [colouring] if colour_probability else []
        chain += [*augmenting, zooming] if colouring.needs_the_frame else [zooming, *augmenting]
    else:
        chain.append(P.DynamicZoom("none", pad=pad, box="box_visib" if is_annotated else "box"))
    chain += [P.CropRoi(size, bgr=bgr, keep=names), P.CoordinateMap(output_size)]

    vertices = [len(mesh.vertices) for mesh in meshes]  # Loads them, so a missing mesh fails now and not mid-run.
    if targets:
        chain += [P.ObjectCoordinates(output_size, kind=xyz, smooth=smooth), P.RoiMasks()]
        chain += [P.Regions(regions)] if regions > 1 else []
        points = min(points, *vertices)
        symmetries = max(len(mesh.symmetries) for mesh in meshes)
        chain += [P.NormalizeXyz(bins=bins), P.ModelData(points=points, symmetries=symmetries), posing]
    else:
        chain.append(P.ModelData())
    optional = *_RECORD_KEYS, *_BOX_KEYS, *_TARGET_KEYS, rotation, "rotation", "roi_fields"
    chain += [T.Select([*_ROI_KEYS, "label"], optional=optional), _GdrNetNames()]
    maps = ["roi_xyz", *["roi_xyz_bin"] * bool(bins)] if targets else []
    chain += tail(["roi_img"], normalize, dtype, steps, channels_first, maps=["roi_coord_2d", *maps])
    order = _order(source, repeat_threshold, settings.min_visibility) if train else None
    return vg.stream(source, chain, train=train, seed=seed, order=order)


def _meshes(source: Any) -> list[P.Mesh]:
    """Returns each object's mesh, from the first of its records that can be read and has one."""
    if isinstance(source, str) or not any(map(_mesh_of, probing.samples(source))):
        raise ValueError("The pose recipe needs a BOP dataset, opened with vg.open.")
    labels = vg.grain_sources.as_source(source).catalog.column("labels")
    alike: Iterable[Iterable[int]] = ([record] for record in range(len(source)))
    if labels is not None:
        alike = (np.flatnonzero(labels == label) for label in np.unique(labels))
    found = (_first_mesh(source, records) for records in alike)
    return list({id(mesh): mesh for mesh in found if mesh is not None}.values())


def _first_mesh(source: Any, records: Iterable[int]) -> P.Mesh | None:
    for record in records:
        with contextlib.suppress(vg.DataError):  # The batch that needs this record will raise it.
            if mesh := _mesh_of(source[int(record)]):
                return mesh
    return None


def _mesh_of(view: Any) -> P.Mesh | None:
    return mesh if isinstance(view, Mapping) and isinstance(mesh := view.get("mesh"), P.Mesh) else None


def _order(source: Any, repeat_threshold: float, min_visibility: float) -> Any:
    visibility = vg.grain_sources.as_source(source).catalog.column("visibility") if min_visibility else None
    kept = None if visibility is None else visibility > min_visibility
    if repeat_threshold:
        return vg.repeat_factors(source, repeat_threshold, keep=kept)
    return None if kept is None else np.flatnonzero(kept)


class _GdrNetNames(T.BatchMap):
    def map_batch(self, batch: vg.Batch) -> dict[str, Any]:
        keys = {name: batch.held(name) for name in batch if name not in ("label", "rotation")}
        others = keys.pop("roi_fields", ())
        keys |= {name: others.held(name) for name in others}
        types = batch["img_type"] if "img_type" in batch else ["real"] * batch.rows
        keys |= {"roi_cls": batch["label"], "img_type": np.array(list(map(_IMAGE_TYPES.index, types)), np.int32)}
        return keys if "rotation" in batch else keys | {"bbox_est": keys["bbox"]}
