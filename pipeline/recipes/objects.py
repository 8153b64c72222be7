"""Scenes with a mask for each object: CLEVR, Multi-dSprites, Objects Room, Tetrominoes, CATER and MOVi."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import grain
import numpy as np
import numpy.typing as npt

import viewgrain as vg
from viewgrain import transforms as T
from viewgrain.pipeline.recipes.probing import samples
from viewgrain.pipeline.recipes.tail import kept, tail

_SAVI_PRESETS, _SAVI_FRAMES = ("savi", "savi++"), 6
_FLOWS = "forward_flow", "backward_flow"


def objects(
    source: Any,
    size: int | tuple[int, int] | None = None,
    *,
    preset: Literal["clevr", "savi", "savi++"] | None = None,
    crop: int | Sequence[int] | None = None,
    random_crop: bool = False,
    flip: bool = False,
    antialias: bool | None = None,
    frames: int | None = None,
    frame_step: int = 1,
    label_map: bool = False,
    features: str | Sequence[str] | None = None,
    functions: Mapping[str, Callable[[Any], Any]] | None = None,
    min_objects: int | None = None,
    max_objects: int | None = None,
    train: bool = True,
    seed: int = 0,
    channels_first: bool = False,
    normalize: str | tuple[Any, Any] | None = None,
    dtype: Any = None,
    keep: str | Sequence[str] = (),
    steps: Sequence[Any] = (),
) -> grain.MapDataset[Any]:
    """Returns a dataset of `image` (H, W, C), `mask` (slots, H, W, 1), the stored factors, `image_id` and `index`.

    Images and masks are uint8, and a clip has a leading frame axis. The same crop, resize and flip applies to the
    image, its masks, all frames and the factors that lie in the image plane, which keep their units. The first
    `source.background_slots` slots are background. MOVi also gives `depth`, `forward_flow`, `backward_flow`, `boxes`,
    `K` and `world_from_camera`, which all fit the cropped frames.

    >>> source = vg.open(vg.sample_data("sprites"))
    >>> sample = vg.recipes.objects(source, size=32, flip=True)[0]
    >>> sample["image"].shape, sample["mask"].shape
    ((32, 32, 3), (6, 32, 32, 1))

    Args:
        source: A multi-object dataset, MOVi, or a source whose `image` is a `Clip`.
        size: Resizes to this after the crop.
        preset: "clevr" sets the defaults `crop=192, size=128, antialias=False`. "savi" gives SAVi's keys and
            6-frame training clips, and "savi++" adds that model's random crop and logarithmic depth.
        crop: A side or (height, width) to crop from the centre, or a window (top, left, height, width).
        random_crop: In training, takes `crop` at a random position instead of the centre.
        flip: In training, mirrors half of the samples. A mirrored `K` has a negative focal length.
        antialias: False resizes the image by nearest neighbour, as masks always are.
        frames: Keeps this many frames of a clip, and adds their numbers as `frame`. Training starts them at a random
            frame, and evaluation at the first.
        frame_step: The stride between kept frames. Flow is chained, so that it joins them.
        label_map: Gives `mask` as (H, W), with each pixel's slot number.
        features: The keys to give. The default is all but MOVi's rarely used ones. The others are not decompressed.
        functions: `{key: function}`. Each function gets that key's array of one sample, after all other steps.
        min_objects: Leaves out scenes with fewer objects, not counting the background.
        max_objects: Leaves out scenes with more objects. 6 gives CLEVR6.
        train: True gives an endless, shuffled stream. False gives one pass in order, with nothing random.
        seed: Seeds the order and the augmentation.
        channels_first: Gives `image` as (C, H, W) and `mask` as (slots, 1, H, W).
        normalize: As in `classification`, for `image` or SAVi's `video`. None keeps uint8, or SAVi's 0 to 1.
        dtype: With `normalize`, "bfloat16" or "float16" instead of float32.
        keep: Keys to give as well as `features`, such as MOVi's rarely used ones.
        steps: More transforms for the rendered sample. They run last, except for `channels_first` and `functions`.
    """
    if preset == "clevr":
        crop, size, antialias = 192 if crop is None else crop, 128 if size is None else size, bool(antialias)
    elif preset in _SAVI_PRESETS:
        frames = _SAVI_FRAMES if frames is None and train else frames
    if frames is None and frame_step != 1:
        raise ValueError("frame_step needs frames.")
    described, functions = vg.grain_sources.as_source(source), functions or {}
    # A user's dicts go to the stream as they are, so that their masks and depth are typed by name.
    source = described if isinstance(source, vg.grain_sources.Source) else source
    first, about, is_savi = _typical(source), described.catalog.about, preset in _SAVI_PRESETS
    if is_savi and "slots" not in about:
        raise ValueError(f"preset={preset!r} needs MOVi. For other clips, leave it out.")
    field_of = _chosen_fields(first, features, kept(keep), about.get("usual_features"), is_savi)
    keys = [*field_of, "index", *([] if frames is None else ["frame"])]
    outputs = [output for key in field_of for output in (("K", "world_from_camera") if key == "camera" else (key,))]
    if unknown := [name for name in functions if name not in outputs]:
        raise ValueError(f"functions names {unknown[0]!r}, which is not among {outputs}.")
    pictures = [key for key in ["video" if is_savi else "image"] if key in field_of]
    if normalize is not None and not pictures:
        raise ValueError("normalize needs the pictures among the features.")
    names = list(dict.fromkeys(field_of.values()))
    clips = [name for name in names if isinstance(first[name], vg.Clip)]
    planes = [name for name in ("image", "mask") if name in names]
    for name, kinds in (("image", vg.Image | vg.Mask), ("mask", vg.Mask)):
        if name in clips and not issubclass(first[name].kind, kinds):
            raise ValueError(f"{name!r} is {first[name]}. Make it with vg.Clip(frames, vg.{name.capitalize()}).")
    geometry = _geometry(crop, random_crop, size, flip, train, "camera" in clips)
    # Boxes, cameras and positions are in the picture's pixels, so it stays beside them until they are rendered.
    needs_picture = isinstance(first.get("image"), vg.Clip) or (geometry and not planes and "image" in first)
    helpers = ["image"] if needs_picture else []
    if frame_step > 1 and set(names) & set(_FLOWS):  # Each shows where the other's points are hidden.
        helpers += [name for name in _FLOWS if name in first]
    helpers = [name for name in helpers if name not in names]

    chain: list[Any] = [T.Select([*names, *helpers, "index"])]
    if frames is not None:
        chain.append(T.SampleClip(frames, step=frame_step, start=None if train else 0, aligned=is_savi))
    if "image" in names and antialias is False:
        chain.append(T.NearestImage())
    if preset == "savi++" and train and crop is None:
        chain.append(T.InceptionCrop(size or first.size, scale=(0.75, 1.0), ratio=(3 / 4, 4 / 3)))
        geometry = [step for step in geometry if not isinstance(step, T.Resize)]  # That crop resizes too.
    if geometry and (planes or clips or helpers):
        chain += geometry
    if is_savi:
        chain.append(T.RenderSavi(keys, log_depth=preset == "savi++", as_bytes=normalize is not None))
        maps: list[str] = [key for key in ("flow", "depth") if key in keys]
        others = [key for key in field_of if key not in T.RenderSavi.FIELDS]
    else:
        masking, has_planes = _mask_steps(first["mask"] if "mask" in names else None, about.get("slots"), label_map)
        chain += [T.Render(keys if helpers else None), *masking]
        maps = ["mask"] * has_planes
        others = [name for name in names if name not in ("image", *maps)]
    maps += [name for name in others if channels_first and _is_clip_with_channels(first[name])]
    chain += tail(pictures, normalize, dtype, steps, channels_first, maps=maps)
    chain += [T.Apply(function, name) for name, function in functions.items()]
    order = _with_objects(described, min_objects, max_objects)
    return vg.stream(source, chain, train=train, seed=seed, order=order)


def _typical(source: Any) -> vg.View:
    """Returns a record with the fields and types that most of a few have. An odd one then fails at its own step."""
    views = list(samples(source, 5))
    if not views:
        raise ValueError("The source has no records.")
    forms = [{name: getattr(field, "kind", type(field)) for name, field in view.fields.items()} for view in views]
    best: vg.View = max(zip(views, forms, strict=True), key=lambda pair: (forms.count(pair[1]), len(pair[1])))[0]
    return best


def _chosen_fields(view: vg.View, features: Any, keep: list[str], usual: Any, is_savi: bool) -> dict[str, str]:
    """Maps each output key to the field that it is made from."""
    known = {name: name for name in view}
    if is_savi:
        own = {key: name for key, name in T.RenderSavi.FIELDS.items() if name in view}
        known, usual = {name: name for name in view if name not in T.RenderSavi.FIELDS} | own, list(own)
    keys = [features] if isinstance(features, str) else (usual or known) if features is None else features
    for option, chosen in {"features": keys, "keep": [key for key in keep if key != "index"]}.items():
        if unknown := [key for key in chosen if key not in known]:
            raise ValueError(f"{option} names {unknown[0]!r}, which is not among {list(known)}.")
    return {key: known[key] for key in (*keys, *keep, "image_id") if key in known}


def _mask_steps(mask: Any, slots: int | None, label_map: bool) -> tuple[list[Any], bool]:
    """Returns the steps after `Render`, and whether they give planes. Clips store label maps, and stills planes."""
    if label_map and mask is None:
        raise ValueError("label_map needs the feature 'mask'.")
    has_planes = not (mask is None or isinstance(mask, vg.Clip) or _is_label_map(mask))
    if label_map:
        return [T.LabelMap()] * has_planes, False
    if slots and mask is not None:
        return [T.Apply(functools.partial(_slot_planes, slots), "mask")], True
    return [], has_planes


def _is_label_map(mask: Any) -> bool:
    with contextlib.suppress(vg.DataError):  # It is reported by the batch that needs it.
        return isinstance(mask, vg.Mask) and mask.samples().ndim == 2
    return False


def _is_clip_with_channels(field: Any) -> bool:
    if not isinstance(field, vg.Clip):
        return False
    for frame in field if issubclass(field.kind, vg.Mask) else ():
        with contextlib.suppress(vg.DataError):  # It is reported by the batch that needs it.
            return bool(frame.samples().ndim == 3)
    return issubclass(field.kind, vg.Image | vg.Flow)


def _slot_planes(slots: int, labels: npt.NDArray[Any]) -> npt.NDArray[Any]:
    """Turns label maps (T, H, W) into planes (T, slots, H, W, 1) of 0 and 255."""
    planes = (labels[:, None] == np.arange(slots, dtype=np.uint8)[:, None, None]).view(np.uint8)
    return np.asarray(np.negative(planes, out=planes)[..., None])


def _geometry(crop: Any, random_crop: bool, size: Any, flip: bool, train: bool, is_posed: bool) -> list[Any]:
    steps: list[Any] = []
    if random_crop and (crop is None or np.size(crop) == 4):
        raise ValueError("random_crop needs crop: a side, or (height, width).")
    if np.size(crop) == 4:
        steps.append(T.Crop(crop[2:], top=crop[0], left=crop[1]))
    elif crop is not None:
        steps.append(T.RandomCrop(crop) if random_crop and train else T.CenterCrop(crop))
    if size is not None:
        steps.append(T.Resize(size))
    return [*steps, T.RandomFlip(allow_posed=is_posed)] if flip and train else steps


def _with_objects(source: vg.grain_sources.Source, least: int | None, most: int | None) -> npt.NDArray[Any] | None:
    if least is None and most is None:
        return None
    counts = source.catalog.column("objects")
    if counts is None and "visibility" in _typical(source):
        counts = np.array([_count(source, index) for index in range(len(source))])
    if counts is None:
        raise ValueError("min_objects and max_objects need `visibility`, which this dataset does not have.")
    fits = (counts >= (least or 0)) & (counts <= (np.inf if most is None else most))
    if not fits.any():
        raise ValueError(f"No scene has that many objects: they have from {counts.min()} to {counts.max()}.")
    return np.flatnonzero(fits | (counts < 0))  # A bad record stays, to be reported at its step.


def _count(source: Any, index: int) -> int:
    """Returns the number of objects without the background, or -1 for a bad record."""
    try:
        return int(np.count_nonzero(source[index].get("visibility", 0))) - 1
    except vg.DataError:
        return -1
