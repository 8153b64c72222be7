"""DeiT's recipe on the host: a bicubic crop, a flip, RandAugment, normalising to float32 and random erasing."""

import numpy as np
import photos
from common import CORES, Target, torch_batches

SIZE, BATCH = 224, 64
generate, comparable = photos.generate, photos.comparable


def viewgrain(folder):
    import viewgrain as vg

    ds = vg.recipes.classification(vg.open(folder), SIZE, "imagenet", augment="deit", channels_first=True)
    return (batch["image"] for batch in vg.batches(ds, BATCH))


def timm_loader(folder):
    from timm import data

    options = {"auto_augment": "rand-m9-mstd0.5-inc1", "interpolation": "bicubic", "re_prob": 0.25, "re_mode": "pixel"}
    dataset = data.ImageDataset(str(folder), transform=data.create_transform(SIZE, is_training=True, **options))
    return (images for images, _ in torch_batches(dataset, BATCH, CORES))


LOADERS = {"viewgrain": (viewgrain, "viewgrain"), "timm, a worker a core": (timm_loader, "timm")}
TARGETS = [Target("viewgrain", "timm", 3, 3)]


def check(images):
    assert (images.dtype, images.shape) == (np.float32, (BATCH, 3, SIZE, SIZE))
