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
) -> grain.MapDataset[Any]:
    """Gives `img`, `img_sr`, `img_to_encoder`, `c` and `index`; with depth also `depth`, `depth_mask`,
    `depth_mask_sr` and `bbox`. Pictures are stretched to squares, and lens distortion is removed.

    `img` and `img_sr` are in [-1, 1]. `c` is the 25-vector. `bbox` is the mask's first row, first column,
    last row and last column, or four times -1 if it is empty.

    Args:
        source: Views with `image` and `camera`.
        size: The side of `img`, `depth` and `depth_mask`.
        encoder_size: The side of `img_to_encoder`.
        novel_view: Adds another view of the same object, drawn afresh each epoch, under keys with `nv_`.
        sr_size: The side of `img_sr` and `depth_mask_sr`.
        encoder_normalize: The statistics of `img_to_encoder`.
        encoder_preprocess: Makes `img_to_encoder` from the full-size RGB uint8 picture instead.
        background: The colour behind transparent pixels. None ignores alpha, as LN3Diff does.
        depth: False leaves depth unread.
        lanczos: Resizes colour by OpenCV's Lanczos with no antialiasing, for checkpoints trained on that.
        allow_same: Lets the novel view be the input view.
        reference_view: For evaluation: the input is this view of each object, and each record is a novel view.
        train: Endless and shuffled; or one pass in order.
        seed: Decides the order and the partners.
        channels_first: Gives pictures as (3, side, side).
    """
    sizes = {"img": size, "img_sr": sr_size} | ({} if encoder_preprocess else {"img_to_encoder": encoder_size})
    resized: dict[str, tuple[str, int]] = {} if lanczos else {key: ("image", side) for key, side in sizes.items()}
    resized["camera"] = "camera", 1  # On a canvas of one pixel, K is normalised.
    with_depth = depth and any("depth" in source[(len(source) - 1) * i // 7] for i in range(8 if len(source) else 0))
    if with_depth:
        resized |= {"depth": ("depth", size), "depth_sr": ("depth", sr_size)}
    whole = ["image"] if lanczos or encoder_preprocess else []

    steps: list[Any] = [T.Composite(background), T.Undistort(), T.Render(["index", *whole], resized=resized)]
    if with_depth:
        steps.insert(0, _require_depth)
    if lanczos:
        steps += [T.Apply(functools.partial(_lanczos, side=side), "image", to=key) for key, side in sizes.items()]
    if encoder_preprocess:
        steps.append(T.Apply(encoder_preprocess, "image", to="img_to_encoder"))
    if channels_first:
        steps.append(T.ChannelsFirst(list(sizes)))
    axis: Literal[-1, -3] = -3 if channels_first else -1
    steps.append(T.Normalize("[-1,1]", fields=["img", "img_sr"], channel_axis=axis))
    if not encoder_preprocess:
        steps.append(T.Normalize(encoder_normalize, fields="img_to_encoder", channel_axis=axis))
    steps.append(_ln3diff_keys)
    if novel_view or reference_view is not None:
        steps = [T.PairViews(source, allow_same=allow_same, reference=reference_view), T.EachView(steps), T.MergePair()]
    return vg.stream(source, steps, train=train, seed=seed)


def _require_depth(view: vg.View) -> vg.View:
    if "depth" not in view:
        raise vg.DataError(
            view["image"].origin or f"record {view['index']}",
            "it has no depth, as other views do",
            "Pass depth=False.",
        )
    return view


def _lanczos(picture: npt.NDArray[Any], side: int) -> npt.NDArray[Any]:
    return cv2.resize(picture, (side, side), interpolation=cv2.INTER_LANCZOS4)


@T.only_moves_pictures
def _ln3diff_keys(view: Mapping[str, Any]) -> dict[str, Any]:
    keys = {name: view[name] for name in ("img", "img_sr", "img_to_encoder", "index")}
    keys["c"] = T.pack_camera(view["K"], view["world_from_camera"], 1)
    if "depth" in view:
        mask = view["depth"] > 0
        rows, columns = np.flatnonzero(mask.any(axis=1)), np.flatnonzero(mask.any(axis=0))
        box = [rows[0], columns[0], rows[-1], columns[-1]] if len(rows) else [-1] * 4
        keys |= {
            "depth": view["depth"],
            "depth_mask": mask,
            "depth_mask_sr": view["depth_sr"] > 0,
            "bbox": np.array(box, np.float32),
        }
    return keys


def camera_vectors(source: Any) -> npt.NDArray[Any]:
    """The 25-vector of every record, as (N, 25): a path to render for evaluation. No picture is decoded."""
    vectors = []
    for index in range(len(source)):
        view = source[index]
        camera = view.fields["camera"]  # As stored, so that the picture need not be read for its size.
        vectors.append(T.pack_camera(camera.K, camera.world_from_camera, camera.size or view.size))
    return np.array(vectors, np.float32)
