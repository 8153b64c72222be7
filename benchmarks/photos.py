"""Loaders for class folders of photos.

Every loader does the same work: an antialiased random resized crop to 224, a random flip, uint8 batches.
Each imports its own libraries, because the peers live in another environment.
"""

import math
import os
import warnings
from pathlib import Path

import numpy as np

SIZE, BATCH = 224, 64
CORES = len(os.sched_getaffinity(0))


def viewgrain(folder):
    import viewgrain as vg

    return (batch["image"] for batch in vg.batches(vg.recipes.classification(vg.open(folder)), BATCH))


def torch_loader(folder, workers, tensors):
    import torch
    from torchvision import datasets, io
    from torchvision.transforms import v2

    warnings.filterwarnings("ignore", "This DataLoader will create")
    steps = [v2.RandomResizedCrop(SIZE, antialias=True), v2.RandomHorizontalFlip()]
    if tensors:
        dataset = datasets.ImageFolder(folder, v2.Compose(steps), loader=lambda path: io.decode_image(path, "RGB"))
    else:
        dataset = datasets.ImageFolder(folder, v2.Compose([*steps, v2.PILToTensor()]))
    # One long epoch, so that the workers never wait at the end of a short one.
    sampler = torch.utils.data.RandomSampler(dataset, num_samples=10**8)
    return (images for images, _ in torch.utils.data.DataLoader(dataset, BATCH, sampler=sampler, num_workers=workers))


def grain_pillow(folder, batch_first):
    import grain
    from PIL import Image

    def crop_box(width, height, rng):
        for _ in range(10):
            area, ratio = width * height * rng.uniform(0.08, 1), math.exp(rng.uniform(-1, 1) * math.log(4 / 3))
            w, h = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if 0 < w <= width and 0 < h <= height:
                x, y = rng.integers(width - w + 1), rng.integers(height - h + 1)
                return x, y, x + w, y + h
        return 0, 0, width, height

    def load(item, rng):
        with Image.open(item[0]) as file:
            picture = file.convert("RGB").resize((SIZE, SIZE), Image.BILINEAR, box=crop_box(*file.size, rng))
        if rng.random() < 0.5:
            picture = picture.transpose(Image.FLIP_LEFT_RIGHT)
        return {"image": np.asarray(picture), "label": item[1]}

    classes = sorted(path for path in Path(folder).iterdir() if path.is_dir())
    items = [(str(file), label) for label, path in enumerate(classes) for file in sorted(path.iterdir())]
    dataset = grain.MapDataset.source(items).seed(0).shuffle().repeat().random_map(load)
    batches = dataset.batch(BATCH).to_iter_dataset() if batch_first else dataset.to_iter_dataset().batch(BATCH)
    return (batch["image"] for batch in batches)


LOADERS = {
    "viewgrain": (viewgrain, "viewgrain"),
    "torch, v2 on tensors, a worker a core": (lambda folder: torch_loader(folder, CORES, True), "torchvision"),
    "torch, v2 on tensors, two workers a core": (lambda folder: torch_loader(folder, 2 * CORES, True), "torchvision"),
    "torch, v2 on Pillow, a worker a core": (lambda folder: torch_loader(folder, CORES, False), "torchvision"),
    "Grain with Pillow, defaults, a thread a sample": (lambda folder: grain_pillow(folder, False), "grain"),
    "Grain with Pillow, defaults, a thread a batch": (lambda folder: grain_pillow(folder, True), "grain"),
}


def check(images):
    assert images.dtype == np.uint8
    assert images.shape in ((BATCH, SIZE, SIZE, 3), (BATCH, 3, SIZE, SIZE))
