"""Loaders for mmsegmentation's recipe on ADE20K: uint8 pictures and masks of 512x512.

Each rescales, redraws the crop while one class fills it, flips, changes the colours and pads. The peers change the
colours with torchvision's nearest operations.
"""

import random
from pathlib import Path

import numpy as np
from common import CORES, Target, prepared, torch_batches

SIZE, BASE, BATCH, IGNORED, MEAN = 512, (2048, 512), 16, 255, (124, 116, 104)
LEAST_PAIRS = 200
IS_NEW = True
SUMMARISED_BATCHES = 64  # Brightness varies widely between samples.


def pairs_in(folder):
    masks = sorted(Path(folder).glob("annotations/*/*.png"))
    return [(Path(folder, "images", mask.parent.name, f"{mask.stem}.jpg"), mask) for mask in masks]


def training_set(folder):
    """The benchmark's folder itself, or the few pairs of a sample of it, repeated."""

    def write(path):
        for number in range(LEAST_PAIRS):
            for kind, file in zip(("images", "annotations"), pairs[number % len(pairs)], strict=True):
                (path / kind / "training").mkdir(parents=True, exist_ok=True)
                (path / kind / f"training/ADE_train_{number:08d}{file.suffix}").write_bytes(file.read_bytes())
        (path / "objectInfo150.txt").write_bytes(Path(folder, "objectInfo150.txt").read_bytes())

    return prepared("segmentation", write) if len(pairs := pairs_in(folder)) < LEAST_PAIRS else Path(folder)


def viewgrain(folder):
    import viewgrain as vg

    return iter(vg.batches(vg.recipes.segmentation(vg.open(training_set(folder), split="train"), SIZE), BATCH))


class Pairs:
    """With `tensors` the pictures are decoded and changed by torch, and otherwise by Pillow."""

    def __init__(self, folder, tensors):
        self.pairs = [pair for pair in pairs_in(training_set(folder)) if pair[1].parent.name == "training"]
        self.tensors = tensors

    def __len__(self):
        return len(self.pairs)

    def __getitem__(self, index):
        from PIL import Image
        from torchvision import io
        from torchvision.transforms import InterpolationMode
        from torchvision.transforms.v2 import functional as F

        photo, labels = self.pairs[index]
        image = io.decode_image(photo, "RGB") if self.tensors else Image.open(photo).convert("RGB")
        mask = io.decode_image(labels) - 1  # 0 wraps around to 255.
        factor = random.uniform(0.5, 2) * min(BASE[0] / max(mask.shape[1:]), BASE[1] / min(mask.shape[1:]))
        size = [round(side * factor) for side in mask.shape[1:]]
        image, mask = F.resize(image, size, antialias=True), F.resize(mask, size, InterpolationMode.NEAREST_EXACT)
        box = balanced_box(mask)
        image, mask = F.crop(image, *box), F.crop(mask, *box)
        if random.random() < 0.5:
            image, mask = F.horizontal_flip(image), F.horizontal_flip(mask)
        image, margins = distorted(image), [0, 0, SIZE - box[3], SIZE - box[2]]
        image = image if self.tensors else F.pil_to_tensor(image)
        if any(margins):
            image, mask = F.pad(image, margins, list(MEAN)), F.pad(mask, margins, IGNORED)
        return {"image": image, "mask": mask[0]}


def balanced_box(mask):
    """`bincount` is several times faster than mmsegmentation's `unique`."""
    (_, rows, columns), height, width = mask.shape, min(mask.shape[1], SIZE), min(mask.shape[2], SIZE)
    for redraws in range(10, -1, -1):
        top, left = random.randint(0, rows - height), random.randint(0, columns - width)
        if not redraws or (rows, columns) == (height, width):
            break
        areas = mask[0, top : top + height, left : left + width].flatten().bincount(minlength=256)[:IGNORED]
        if areas.max() < 0.75 * areas.sum():
            break
    return top, left, height, width


def distorted(image):
    from torchvision.transforms.v2 import functional as F

    changes = [(F.adjust_brightness, 0.75, 1.25), (F.adjust_saturation, 0.5, 1.5), (F.adjust_hue, -0.1, 0.1)]
    changes.insert(random.choice([1, 3]), (F.adjust_brightness, 0.5, 1.5))  # mmsegmentation's contrast.
    for change, low, high in changes:
        if random.random() < 0.5:
            image = change(image, random.uniform(low, high))
    return image


def torch_loader(folder, tensors):
    return torch_batches(Pairs(folder, tensors), BATCH, CORES)


LOADERS = {
    "viewgrain": (viewgrain, "viewgrain"),
    "torchvision v2, tensors": (lambda folder: torch_loader(folder, True), "torchvision"),
    "torchvision v2, Pillow": (lambda folder: torch_loader(folder, False), "torchvision"),
}
TARGETS = [Target("viewgrain", "torchvision v2", 3, 5)]


def _channels_last(images):
    images = np.asarray(images)
    return images if images.shape[-1] == 3 else images.transpose(0, 2, 3, 1)


def comparable(batch):
    return {"image": _channels_last(batch["image"])[:, ::4], "mask": np.asarray(batch["mask"])[:, ::4, :, None]}


def check(batch):
    images, masks = _channels_last(batch["image"]), np.asarray(batch["mask"])
    assert (images.dtype, images.shape) == (np.uint8, (BATCH, SIZE, SIZE, 3))
    assert (masks.dtype, masks.shape) == (np.uint8, (BATCH, SIZE, SIZE))
    assert masks[masks != IGNORED].max() < 150


def generate(folder):
    """Pictures of ADE20K's usual size, whose masks have about ten regions."""
    import cv2
    import photos

    rng = np.random.default_rng(0)
    photos.generate(folder / "photos", 20)
    for kind in ("images", "annotations"):
        (folder / kind / "training").mkdir(parents=True)
    for number, file in enumerate(photos.files_in(folder / "photos")):
        cv2.imwrite(f"{folder}/images/training/{number}.jpg", cv2.resize(cv2.imread(str(file)), (683, 512)))
        regions = cv2.resize(rng.normal(size=(3, 4, 10)), (683, 512), interpolation=cv2.INTER_CUBIC).argmax(axis=-1)
        cv2.imwrite(f"{folder}/annotations/training/{number}.png", rng.integers(0, 151, 10, np.uint8)[regions])
    names = "".join(f"{number}\tclass {number}\n" for number in range(1, 151))
    (folder / "objectInfo150.txt").write_text(f"Idx\tName\n{names}")
