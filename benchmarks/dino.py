"""DINO's two global and eight local crops of each photo, as uint8."""

import numpy as np
import photos
from common import CORES, Target, torch_batches

BATCH = 32
generate = photos.generate


def viewgrain(folder):
    import viewgrain as vg

    return iter(vg.batches(vg.recipes.multi_crop(vg.open(folder)), BATCH))


def torchvision_crops(tensors):
    """The steps of each crop: on tensors, or on Pillow pictures with Pillow's blur, as DINO has them."""
    import random

    from PIL import ImageFilter
    from torchvision.transforms import InterpolationMode, v2

    def pillow_blur(picture):
        return picture.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2)))

    def crop(size, scale, blurred, solarized=0):
        return v2.Compose(
            [
                v2.RandomResizedCrop(size, scale, interpolation=InterpolationMode.BICUBIC),
                v2.RandomHorizontalFlip(),
                v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
                v2.RandomGrayscale(0.2),
                v2.RandomApply([v2.GaussianBlur(9) if tensors else pillow_blur], blurred),
                *([v2.RandomSolarize(128, solarized)] if solarized else []),
                *([] if tensors else [v2.PILToTensor()]),
            ]
        )

    large = [crop(224, (0.4, 1), 1), crop(224, (0.4, 1), 0.1, 0.2)]
    return {"global_crops": large, "local_crops": [crop(96, (0.05, 0.4), 0.5)] * 8}


def torch_loader(folder, tensors):
    import torch
    from torchvision import datasets, io

    crops = torchvision_crops(tensors)

    def transform(picture):
        return {name: torch.stack([steps(picture) for steps in each]) for name, each in crops.items()}

    options = {"loader": lambda path: io.decode_image(path, "RGB")} if tensors else {}
    return (batch for batch, _ in torch_batches(datasets.ImageFolder(folder, transform, **options), BATCH, CORES))


LOADERS = {
    "viewgrain": (viewgrain, "viewgrain"),
    "torchvision on Pillow, a worker a core": (lambda folder: torch_loader(folder, False), "torchvision"),
    "torchvision on tensors, a worker a core": (lambda folder: torch_loader(folder, True), "torchvision"),
}
SLOWER = ["torchvision on tensors, a worker a core"]
TARGETS = [Target("viewgrain", "torchvision", 3, 3)]


def check(batch):
    for name, count, side in (("global_crops", 2, 224), ("local_crops", 8, 96)):
        crops = np.asarray(batch[name])
        assert crops.dtype == np.uint8
        assert crops.shape in ((BATCH, count, side, side, 3), (BATCH, count, 3, side, side))


def comparable(batch):
    stacks = {name: np.asarray(batch[name]) for name in ("global_crops", "local_crops")}
    return {name: photos.comparable(crops.reshape(-1, *crops.shape[2:]))["image"] for name, crops in stacks.items()}
