"""Several crops of each photo, for self-supervised learning."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import grain

import viewgrain as vg
from viewgrain import transforms as T
from viewgrain.pipeline.recipes.tail import kept, tail


def multi_crop(
    source: Any,
    size: int | tuple[int, int] = 224,
    normalize: str | tuple[Any, Any] | None = None,
    *,
    form: Literal["dino", "simclr"] = "dino",
    global_scale: tuple[float, float] | None = None,
    local_crops: int | None = None,
    local_size: int | tuple[int, int] = 96,
    local_scale: tuple[float, float] = (0.05, 0.4),
    train: bool = True,
    seed: int = 0,
    channels_first: bool = False,
    dtype: Any = None,
    keep: str | Sequence[str] = (),
    steps: Sequence[Any] = (),
) -> grain.MapDataset[Any]:
    """Returns a dataset of augmented crops of each image, for DINO or SimCLR. An image is decoded once for all.

    The keys are `global_crops` (2, size, size, 3), `local_crops` (n, local_size, local_size, 3) unless n is 0,
    `index`, and `label` if the source has labels. Arguments that are not listed here are as in `classification`,
    except that `train=False` still augments.

    >>> sample = vg.recipes.multi_crop(vg.open(vg.sample_data("photos")))[0]
    >>> sample["global_crops"].shape, sample["local_crops"].shape
    ((2, 224, 224, 3), (8, 96, 96, 3))

    Args:
        form: The paper whose crops, colour jitter and blur to use.
        global_scale: The range of a global crop's share of the image's area. The default is (0.4, 1) for DINO, and
            (0.08, 1) for SimCLR.
        local_crops: The number of local crops. The default is 8 for DINO, and 0 for SimCLR.
        local_size: A local crop's (height, width), or one number for a square.
        local_scale: The range of a local crop's share of the image's area.
        keep: Other fields to give. A typed one, such as `mask`, follows each crop, as `global_crops_mask` and
            `local_crops_mask`.
    """
    is_dino = form == "dino"
    strengths = (0.4, 0.4, 0.2, 0.1) if is_dino else (0.8, 0.8, 0.8, 0.2)

    def crop(side: Any, scale: tuple[float, float], blurred: float) -> list[Any]:
        return [
            T.RandomResizedCrop(side, scale=scale, interpolation="bicubic"),
            T.RandomFlip(),
            T.ColorJitter(*strengths, probability=0.8),
            T.RandomGrayscale(0.2),
            T.GaussianBlur(probability=blurred),
        ]

    if is_dino:
        scale = global_scale or (0.4, 1.0)
        crops = {"global_crops": [crop(size, scale, 1.0), [*crop(size, scale, 0.1), T.Solarize(probability=0.2)]]}
    else:
        crops = {"global_crops": [crop(size, global_scale or (0.08, 1.0), 0.5)] * 2}
    if count := (8 * is_dino if local_crops is None else local_crops):
        crops["local_crops"] = [crop(local_size, local_scale, 0.5)] * count

    names = kept(keep)
    chain: list[Any] = [T.Select(["image", "index", *names], optional=["label"]), T.MultiCrop(crops, keep=names)]
    chain += [T.Render(), *tail(list(crops), normalize, dtype, steps, channels_first)]
    return vg.stream(source, chain, train=train, seed=seed)
