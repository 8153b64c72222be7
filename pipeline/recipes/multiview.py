"""Posed views and novel-view pairs, with LN3Diff's keys."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import grain
import numpy as np
import numpy.typing as npt

import viewgrain as vg
from viewgrain import transforms as T
from viewgrain.pipeline.recipes import probing
from viewgrain.pipeline.recipes.tail import kept, tail

_PICTURES = "img", "img_sr", "img_to_encoder"
_OWN_KEYS = *_PICTURES, "c", "depth_mask", "depth_mask_sr", "bbox"


def multiview(
    source: Any,
    size: int | tuple[int, int] = 64,
    encoder_size: int | tuple[int, int] = 224,
    novel_view: bool = False,
    *,
    sr_size: int | tuple[int, int] = 128,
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
    normalize: str | tuple[Any, Any] | None = "[-1,1]",
    dtype: Any = None,
    keep: str | Sequence[str] = (),
    steps: Sequence[Any] = (),
) -> grain.MapDataset[Any]:
    """Returns a dataset of posed views, or pairs of views, with LN3Diff's keys.

    The keys are `img` and `img_sr` in [-1, 1], `img_to_encoder`, `index`, and the camera `c` as 25 numbers: the 4x4
    camera-to-world matrix, then the normalised 3x3 intrinsics. With depth there are also `depth`, `depth_mask`,
    `depth_mask_sr` and `bbox`. `bbox` is the mask's first row, first column, last row and last column, or all -1 for
    an empty mask. Images are undistorted, and stretched to each size: (height, width), or one number for a square.

    >>> source = vg.open(vg.sample_data("renders"))
    >>> pair = vg.recipes.multiview(source, size=64, novel_view=True)[0]
    >>> pair["img"].shape, pair["nv_depth"].shape, pair["nv_c"].shape
    ((64, 64, 3), (64, 64), (25,))

    Args:
        source: A source whose records have an `image` and a `camera`.
        size: The size of `img`, `depth` and `depth_mask`.
        encoder_size: The size of `img_to_encoder`.
        novel_view: Adds another view of the same object, drawn anew each epoch, under keys that start with `nv_`.
        sr_size: The size of `img_sr` and `depth_mask_sr`.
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
        normalize: As in `classification`, for `img` and `img_sr`. None keeps uint8.
        dtype: "bfloat16" or "float16" instead of float32, for the normalised images.
        keep: Other fields to give, for the novel view too. Typed ones are in the pixels of `img`.
        steps: More transforms for the finished view or pair. They run last, except for `channels_first`.
    """
    if encoder_alpha and (encoder_preprocess is None or background is not None):
        raise ValueError("encoder_alpha=True needs encoder_preprocess, and background=None to keep the colours.")
    sizes = {"img": size, "img_sr": sr_size} | ({} if encoder_preprocess else {"img_to_encoder": encoder_size})
    resized: dict[str, tuple[str, Any]] = {} if lanczos else {key: ("image", side) for key, side in sizes.items()}
    resized["camera"] = "camera", 1  # On a canvas of one pixel, K is normalised.
    with_depth = depth and any(isinstance(view, Mapping) and "depth" in view for view in probing.samples(source))
    whole = ["image"] if lanczos or encoder_preprocess else []
    if with_depth and lanczos_depth:
        whole.append("depth")
    elif with_depth:
        resized |= {"depth": ("depth", size), "depth_sr": ("depth", sr_size)}

    names = kept(keep, taken=[*_OWN_KEYS, *["alpha"] * encoder_alpha])
    chain: list[Any] = [T.Select(["image", "camera", "index", *names], optional="depth"), T.Composite(background)]
    chain += [_require_depth] * with_depth
    if encoder_alpha:
        chain.append(T.MaskFrom("opacity", to="alpha"))
        whole.append("alpha")
    render = T.Render(["index", *whole], resized=resized)
    if others := [name for name in names if name != "depth" or not with_depth]:
        render = _RenderBoth(others, own=render, resize=T.Resize(size))
    chain += [T.Undistort(), render]
    if "depth" in whole:
        chain += [T.Apply(_lanczos(sr_size), "depth", to="depth_sr"), T.Apply(_lanczos(size), "depth")]
    if lanczos:
        chain += [T.Apply(_lanczos(side), "image", to=key) for key, side in sizes.items()]
    if encoder_alpha:
        chain.append(_with_alpha)
    if encoder_preprocess:
        chain.append(T.Apply(encoder_preprocess, "image", to="img_to_encoder"))
    else:
        chain.append(T.Normalize(encoder_normalize, fields="img_to_encoder", dtype=dtype or "float32"))
    chain.append(_Ln3diffKeys())
    if is_pair := novel_view or reference_view is not None:
        chain = [T.PairViews(source, allow_same=allow_same, reference=reference_view), T.EachView(chain), T.MergePair()]
    prefixes = ["", "nv_"] if is_pair else [""]
    pictures = [prefix + key for prefix in prefixes for key in ("img", "img_sr")]
    maps = [] if encoder_preprocess else [prefix + "img_to_encoder" for prefix in prefixes]
    chain += tail(pictures, normalize, dtype, steps, channels_first, maps=maps)
    return vg.stream(source, chain, train=train, seed=seed)


@dataclass(frozen=True, kw_only=True)
class _RenderBoth(T.Render):
    """Adds `fields`, resized, to the recipe's `own` outputs, as the dict `kept`.

    It is a `Render`, since that is where `EachView` looks for flow that does not join a pair.
    """

    own: T.Render
    resize: T.Resize

    def map_batch(self, batch: vg.Batch) -> vg.Batch:
        batch.sizes()  # The views remember their canvas, which the kept fields may not show.
        others = self.resize.map_batch(T.Select(self.fields or ()).map_batch(batch))
        return self.own.map_batch(batch).replace(kept=super().map_batch(others))


def _require_depth(view: vg.View) -> vg.View:
    if not isinstance(view.get("depth"), vg.Depth):
        raise vg.DataError(
            getattr(view.get("image"), "origin", "") or f"record {view['index']}",
            "it has no depth, as other views do" if "depth" not in view else "its depth is not a vg.Depth",
            "Pass depth=False.",
        )
    return view


def _lanczos(size: Any) -> Callable[[npt.NDArray[Any]], Any]:
    return functools.partial(_resized, T.Resize(size).sides)


def _resized(size: tuple[int, int], picture: npt.NDArray[Any]) -> npt.NDArray[Any]:
    return cv2.resize(picture, size[::-1], interpolation=cv2.INTER_LANCZOS4)


def _with_alpha(sample: Mapping[str, Any]) -> dict[str, Any]:
    return {**sample, "image": np.dstack([sample["image"], sample["alpha"]])}


class _Ln3diffKeys(T.BatchMap):
    def map_batch(self, batch: vg.Batch) -> dict[str, Any]:
        keys = {name: batch.held(name) for name in (*_PICTURES, "index")}
        if "kept" in batch:
            others = batch.held("kept")
            keys |= {name: others.held(name) for name in others}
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
        view = T.AsView().map(view) if type(view) is dict else view
        # As stored, so that the picture need not be read for its size.
        if not isinstance(camera := getattr(view, "fields", {}).get("camera"), vg.Camera):
            name = source.name(index) if hasattr(source, "name") else f"record {index}"
            raise vg.DataError(name, "it has no vg.Camera", "Add one, or leave it out.")
        if camera.distortion is not None:  # `multiview` zooms.
            view = T.Undistort().map(vg.View(camera=view["camera"].replace(size=view.size)))
            camera = view["camera"]
        vectors.append(T.pack_camera(camera.K, camera.world_from_camera, camera.size or view.size))
    return np.array(vectors, np.float32)
