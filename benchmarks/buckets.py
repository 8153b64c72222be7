"""Loaders of photos in aspect buckets: a bicubic resize to cover the nearest shape, and a random crop.

Images are float32 in [-1, 1] with channels first. Our padding rows are loaded, and not counted.
"""

import math
import random

import numpy as np
import photos
from adm import pillow_picture
from common import CORES, Target

SHAPES = [(160, 384), (192, 320), (224, 288), (256, 256), (288, 224), (320, 192), (384, 160)]
BATCH = 32
IS_NEW = True
generate, comparable = photos.generate, photos.comparable


def viewgrain(folder):
    import viewgrain as vg

    ds = vg.recipes.diffusion(vg.open(folder), SHAPES, channels_first=True)
    return (batch["image"][: batch["valid"].sum()] for batch in vg.batches(ds, BATCH))


class Photos:
    def __init__(self, folder):
        from PIL import Image

        self.files, self.shapes = photos.files_in(folder), []
        for file in self.files:
            with Image.open(file) as picture:
                ratio = picture.height / picture.width
            self.shapes.append(min(SHAPES, key=lambda shape: abs(math.log(shape[0] / shape[1] / ratio))))

    def __getitem__(self, index):
        from PIL import Image

        picture, (height, width) = pillow_picture(self.files[index]), self.shapes[index]
        size, scale = (picture.height, picture.width), max(height / picture.height, width / picture.width)
        picture = picture.resize([round(side * scale) for side in picture.size], Image.BICUBIC)
        top, left = random.randint(0, picture.height - height), random.randint(0, picture.width - width)
        picture = picture.crop((left, top, left + width, top + height))
        planes = np.ascontiguousarray(np.asarray(picture).transpose(2, 0, 1), np.float32)
        planes /= 127.5
        planes -= 1
        return planes, np.array(size), np.array((top, left))

    def batches(self):
        """Endless epochs, in which a bucket's last batch is short."""
        buckets = [[index for index, own in enumerate(self.shapes) if own == shape] for shape in SHAPES]
        while True:
            shuffled = (random.sample(bucket, len(bucket)) for bucket in buckets)
            epoch = [bucket[at : at + BATCH] for bucket in shuffled for at in range(0, len(bucket), BATCH)]
            yield from random.sample(epoch, len(epoch))


def torch_loader(folder):
    import torch

    dataset = Photos(folder)
    loader = torch.utils.data.DataLoader(dataset, batch_sampler=dataset.batches(), num_workers=CORES)
    return (images for images, _, _ in loader)


LOADERS = {"viewgrain": (viewgrain, "viewgrain"), "torch with Pillow, a worker a core": (torch_loader, "torch")}
TARGETS = [Target("viewgrain", "torch", 3)]


def check(images):
    assert (images.dtype, images.shape[1], images.shape[2:] in SHAPES) == (np.float32, 3, True)
    assert -1 <= images.min() < 0 < images.max() <= 1
