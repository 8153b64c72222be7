"""Posed views and novel-view pairs, with LN3Diff's keys."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal

import cv2
import grain
import numpy as np
import numpy.typing as npt

import viewgrain as vg
from viewgrain import transforms as T
from viewgrain.pipeline.recipes import probing


def multiview(
    source: Any,
    size: int = 64,
    encoder_size: int = 224,
    novel_view: bool = False,
    *,
    sr_size: int = 128,
    encoder_normalize: str | tuple[Any, Any] = "imagenet",
    encoder_preprocess: Callable[[npt.NDArray[Any]], Any] | None = None,
    background: tuple[int, int, int] | None = (255, 255, 255),
    depth: bool = True,
    lanczos: bool = False,
    allow_same: bool = False,
    reference_view: int | None = None,
    train: bool = True,
    seed: int = 0,
    channels_first: bool = False,
    lanczos_depth: bool = False,
    encoder_alpha: bool = False,
) -> grain.MapDataset[Any]:
    """Returns a dataset of posed views, or pairs of views, with LN3Diff's keys.

    The keys are `img` and `img_sr` in [-1, 1], `img_to_encoder`, `index`, and the camera `c` as 25 numbers: the 4x4
    camera-to-world matrix, then the normalised 3x3 intrinsics. With depth there are also `depth`, `depth_mask`,
    `depth_mask_sr` and `bbox`. `bbox` is the mask's first row, first column, last row and last column, or all -1 for
    an empty mask. Images are undistorted, and stretched to squares.

    >>> source = vg.open(vg.sample_data("renders"))
    >>> pair = vg.recipes.multiview(source, size=64, novel_view=True)[0]
    >>> pair["img"].shape, pair["nv_depth"].shape, pair["nv_c"].shape
    ((64, 64, 3), (64, 64), (25,))

    Args:
        source: A source whose records have an `image` and a `camera`.
        size: The height and width of `img`, `depth` and `depth_mask`.
        encoder_size: The height and width of `img_to_encoder`.
        novel_view: Adds another view of the same object, drawn anew each epoch, under keys that start with `nv_`.
        sr_size: The height and width of `img_sr` and `depth_mask_sr`.
        encoder_normalize: The statistics that normalise `img_to_encoder`.
        encoder_preprocess: A function that makes `img_to_encoder` from the full-size uint8 RGB image. It replaces
            `encoder_size` and `encoder_normalize`.
        background: The colour behind transparent pixels. None ignores alpha, as LN3Diff does.
        depth: False skips reading depth.
        lanczos: Resizes colour as LN3Diff does, by OpenCV's Lanczos filter without antialiasing. Use it for checkpoints
            that were trained on such images.
        allow_same: Allows the novel view to be the input view.
        reference_view: For evaluation. The input is this view of each object, and each record is its novel view.
        train: True gives an endless, shuffled stream. False gives one pass in order.
        seed: Seeds the order and the choice of novel views.
        channels_first: Gives images as (3, height, width).
        lanczos_depth: Resizes depth as LN3Diff does, by that same filter. It rings along outlines, so the masks and
            `bbox` grow, and `depth` has values that no surface has, even negative ones.
        encoder_alpha: Gives `encoder_preprocess` the RGBA image, as LN3Diff does. It needs `background=None`.
    """
    if encoder_alpha and (encoder_preprocess is None or background is not None):
        raise ValueError("encoder_alpha=True needs encoder_preprocess, and background=None to keep the colours.")
    sizes = {"img": size, "img_sr": sr_size} | ({} if encoder_preprocess else {"img_to_encoder": encoder_size})
    resized: dict[str, tuple[str, int]] = {} if lanczos else {key: ("image", side) for key, side in sizes.items()}
    resized["camera"] = "camera", 1  # On a canvas of one pixel, K is normalised.
    with_depth = depth and any(isinstance(view, Mapping) and "depth" in view for view in probing.samples(source))
    whole = ["image"] if lanczos or encoder_preprocess else []
    if with_depth and lanczos_depth:
        whole.append("depth")
    elif with_depth:
        resized |= {"depth": ("depth", size), "depth_sr": ("depth", sr_size)}

    steps: list[Any] = [T.Select(["image", "camera", "index"], optional="depth"), *[_require_depth] * with_depth]
    if encoder_alpha:
        steps.append(T.MaskFrom("opacity", to="alpha"))
        whole.append("alpha")
    steps += [T.Composite(background), T.Undistort(), T.Render(["index", *whole], resized=resized)]
    if "depth" in whole:
        steps.append(T.Apply(functools.partial(_lanczos, side=sr_size), "depth", to="depth_sr"))
        steps.append(T.Apply(functools.partial(_lanczos, side=size), "depth"))
    if lanczos:
        steps += [T.Apply(functools.partial(_lanczos, side=side), "image", to=key) for key, side in sizes.items()]
    if encoder_alpha:
        steps.append(_with_alpha)
    if encoder_preprocess:
        steps.append(T.Apply(encoder_preprocess, "image", to="img_to_encoder"))
    if channels_first:
        steps.append(T.ChannelsFirst(list(sizes)))
    axis: Literal[-1, -3] = -3 if channels_first else -1
    steps.append(T.Normalize("[-1,1]", fields=["img", "img_sr"], channel_axis=axis))
    if not encoder_preprocess:
        steps.append(T.Normalize(encoder_normalize, fields="img_to_encoder", channel_axis=axis))
    steps.append(_Ln3diffKeys())
    if novel_view or reference_view is not None:
        steps = [T.PairViews(source, allow_same=allow_same, reference=reference_view), T.EachView(steps), T.MergePair()]
    return vg.stream(source, steps, train=train, seed=seed)


def _require_depth(view: vg.View) -> vg.View:
    if not isinstance(view.get("depth"), vg.Depth):
        raise vg.DataError(
            getattr(view.get("image"), "origin", "") or f"record {view['index']}",
            "it has no depth, as other views do" if "depth" not in view else "its depth is not a vg.Depth",
            "Pass depth=False.",
        )
    return view


def _lanczos(picture: npt.NDArray[Any], side: int) -> npt.NDArray[Any]:
    return cv2.resize(picture, (side, side), interpolation=cv2.INTER_LANCZOS4)


def _with_alpha(sample: Mapping[str, Any]) -> dict[str, Any]:
    return {**sample, "image": np.dstack([sample["image"], sample["alpha"]])}


class _Ln3diffKeys(T.BatchMap):
    def map_batch(self, batch: vg.Batch) -> dict[str, Any]:
        keys = {name: batch.held(name) for name in ("img", "img_sr", "img_to_encoder", "index")}
        keys["c"] = T.pack_camera(batch["K"], batch["world_from_camera"], 1)
        if "depth" not in batch:
            return keys
        depth, larger = batch.held("depth"), batch.held("depth_sr")
        return keys | {
            "depth": depth,
            "depth_mask": batch.derived("depth", depth.shape[1:], bool, _is_positive),
            "depth_mask_sr": batch.derived("depth_sr", larger.shape[1:], bool, _is_positive),
            "bbox": batch.derived("depth", (4,), np.float32, _bounding_box),
        }


def _is_positive(depth: npt.NDArray[Any], out: npt.NDArray[Any]) -> None:
    np.greater(depth, 0, out=out)


def _bounding_box(depth: npt.NDArray[Any], out: npt.NDArray[Any]) -> None:
    mask: Any = depth > 0
    lines = mask.any(axis=-1), mask.any(axis=-2)
    firsts = [each.argmax(axis=-1) for each in lines]
    lasts = [each.shape[-1] - 1 - each[..., ::-1].argmax(axis=-1) for each in lines]
    out[...] = np.where(lines[0].any(axis=-1, keepdims=True), np.stack([*firsts, *lasts], axis=-1), -1)


def camera_vectors(source: Any) -> npt.NDArray[Any]:
    """Returns every record's camera as the 25 numbers of `multiview`'s `c`, without decoding an image.

    Use it as a camera path to render for evaluation.

    >>> vg.recipes.camera_vectors(vg.open(vg.sample_data("renders"), scenes=1, spaced_views=4)).shape
    (4, 25)
    """
    vectors = []
    for index in range(len(source)):
        view = source[index]
        # As stored, so that the picture need not be read for its size.
        if not isinstance(camera := getattr(view, "fields", {}).get("camera"), vg.Camera):
            name = source.name(index) if hasattr(source, "name") else f"record {index}"
            raise vg.DataError(name, "it has no vg.Camera", "Add one, or leave it out.")
        if camera.distortion is not None:  # `multiview` zooms.
            view = T.Undistort().map(vg.View(camera=view["camera"].replace(size=view.size)))
            camera = view["camera"]
        vectors.append(T.pack_camera(camera.K, camera.world_from_camera, camera.size or view.size))
    return np.array(vectors, np.float32)
