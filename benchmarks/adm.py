"""Loaders of photos for diffusion: ADM's centre crop to 256, as float32 in [-1, 1] with channels first."""

import numpy as np
import photos
from common import CORES, Target, torch_batches

SIZE, BATCH = 256, 32
generate, comparable = photos.generate, photos.comparable


def viewgrain(folder):
    import viewgrain as vg

    ds = vg.recipes.diffusion(vg.open(folder), SIZE, channels_first=True)
    return (batch["image"] for batch in vg.batches(ds, BATCH))


def centre_crop(picture):
    from PIL import Image

    while min(picture.size) >= 2 * SIZE:
        picture = picture.resize([side // 2 for side in picture.size], Image.BOX)
    scale = SIZE / min(picture.size)
    picture = picture.resize([round(side * scale) for side in picture.size], Image.BICUBIC)
    left, top = ((side - SIZE) // 2 for side in picture.size)
    return picture.crop((left, top, left + SIZE, top + SIZE))


def pillow_picture(path):
    from PIL import Image

    with Image.open(path) as picture:
        picture.load()
    return picture if picture.mode == "RGB" else picture.convert("RGB")  # Converting RGB to RGB would copy it.


def scaled_planes(picture):
    """In place, and in the worker: handing over bytes and scaling each batch at once is no faster."""
    planes = np.ascontiguousarray(np.asarray(centre_crop(picture)).transpose(2, 0, 1), np.float32)
    planes /= 127.5
    planes -= 1
    return planes


def torch_loader(folder):
    from torchvision.datasets import ImageFolder

    dataset = ImageFolder(folder, scaled_planes, loader=pillow_picture)
    return (images for images, _ in torch_batches(dataset, BATCH, CORES))


LOADERS = {"viewgrain": (viewgrain, "viewgrain"), "torch with Pillow, a worker a core": (torch_loader, "torch")}
TARGETS = [Target("viewgrain", "torch", 2.5, 3.5)]


def check(images):
    assert (images.dtype, images.shape) == (np.float32, (BATCH, 3, SIZE, SIZE))
    assert -1 <= images.min() < 0 < images.max() <= 1
