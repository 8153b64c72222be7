"""Loaders of COCO with large-scale jitter: uint8 pictures of 1024x1024, boxes, and a mask of that size for each object.

Ours pads to 100 objects, which is 105 MB of masks a picture. One peer does too, and the other keeps a list of each
picture's own objects, as torch's models take them.
"""

import json
from pathlib import Path

import numpy as np
from common import CORES, Target

SIZE, BATCH, SLOTS = 1024, 4, 100
IS_NEW = True
SUMMARISED_BATCHES = 48  # The batches are small.


def viewgrain(folder, **options):
    import viewgrain as vg

    ds = vg.recipes.detection(vg.open(folder, split="train"), SIZE, masks=True, **options)
    return iter(vg.batches(ds, BATCH))


def _padded(samples):
    import torch

    shapes = {"masks": (SIZE, SIZE), "boxes": (4,), "labels": ()}
    batch = {"image": torch.stack([image for image, _ in samples])}
    for key, shape in shapes.items():
        batch[key] = torch.empty((len(samples), SLOTS, *shape), dtype=samples[0][1][key].dtype)
        for row, (_, target) in enumerate(samples):
            batch[key][row, : len(target[key])], batch[key][row, len(target[key]) :] = target[key], 0
    return batch


def _listed(samples):
    import torch

    lists = {key: [target[key] for _, target in samples] for key in ("masks", "boxes", "labels")}
    return {"image": torch.stack([image for image, _ in samples])} | lists


def torch_loader(folder, collate):
    """The recipe of torchvision's references, on tensors. The main process pads, which spares the workers' copies."""
    import torch
    from pycocotools.coco import COCO
    from torchvision import io, tv_tensors
    from torchvision.transforms import v2

    coco, photos = COCO(Path(folder, "annotations/instances_train2017.json")), Path(folder, "train2017")
    entries = [entry for entry in coco.imgs.values() if (photos / entry["file_name"]).exists()]
    jitter = v2.ScaleJitter((SIZE, SIZE), (0.1, 2.0), antialias=True)
    flip, sanitise = v2.RandomHorizontalFlip(), v2.SanitizeBoundingBoxes()

    class Objects:
        def __len__(self):
            return len(entries)

        def __getitem__(self, index):
            entry = entries[index]
            image, size = io.decode_image(photos / entry["file_name"], "RGB"), (entry["height"], entry["width"])
            objects = [each for each in coco.imgToAnns[entry["id"]] if not each["iscrowd"]]
            boxes = torch.tensor([each["bbox"] for each in objects]).reshape(-1, 4)
            boxes[:, 2:] += boxes[:, :2]
            masks = np.array([coco.annToMask(each) for each in objects], np.uint8).reshape(-1, *size)
            target = {
                "boxes": tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=size),
                "masks": tv_tensors.Mask(masks),
                "labels": torch.tensor([each["category_id"] for each in objects]),
            }
            image, target = jitter(tv_tensors.Image(image), target)
            height, width = (min(side, SIZE) for side in image.shape[1:])
            image, target = sanitise(*flip(*v2.RandomCrop((height, width))(image, target)))
            pad = v2.Pad((0, 0, SIZE - width, SIZE - height), {tv_tensors.Image: 128, "others": 0})
            return pad(image, target)

    torch.manual_seed(0)
    sampler = torch.utils.data.RandomSampler(Objects(), num_samples=10**9)
    loader = torch.utils.data.DataLoader(Objects(), BATCH, sampler=sampler, num_workers=CORES, collate_fn=list)
    return map(collate, loader)


LOADERS = {
    "viewgrain": (viewgrain, "viewgrain"),
    "torchvision v2, lists of objects": (lambda folder: torch_loader(folder, _listed), "torchvision"),
    "torchvision v2, padded": (lambda folder: torch_loader(folder, _padded), "torchvision"),
}
TARGETS = [Target("viewgrain", "torchvision v2, padded", 4, 8), Target("viewgrain", "torchvision v2, lists", 4, 8)]


def _channels_last(images):
    images = np.asarray(images)
    return images if images.shape[-1] == 3 else images.transpose(0, 2, 3, 1)


def comparable(batch):
    covered = np.array([np.asarray(masks)[:, ::4, ::4].any(axis=0) for masks in batch["masks"]])
    return {"image": _channels_last(batch["image"])[:, ::4, ::4], "masks": covered[..., None]}


def check(batch):
    images = _channels_last(batch["image"])
    assert (images.dtype, images.shape) == (np.uint8, (BATCH, SIZE, SIZE, 3))
    assert {tuple(masks.shape[1:]) for masks in batch["masks"]} == {(SIZE, SIZE)}


def generate(folder):
    """Pictures of COCO's usual size, each with seven objects of 24 corners on average."""
    import photos
    from PIL import Image

    rng, pictures, annotations = np.random.default_rng(0), [], []
    photos.generate(folder / "train2017", 100)
    for number, file in enumerate(photos.files_in(folder / "train2017")):
        with Image.open(file) as picture:
            picture.convert("RGB").resize((640, 480)).save(folder / f"train2017/{number}.jpg", quality=95)
        file.unlink()
        pictures.append({"id": number, "file_name": f"{number}.jpg", "width": 640, "height": 480})
        for _ in range(rng.geometric(1 / 7) % SLOTS):
            angles, radius = np.sort(rng.uniform(0, 2 * np.pi, 24)), np.exp(rng.uniform(2, 5.3))
            spokes = np.stack([np.cos(angles), np.sin(angles)], 1) * radius * rng.uniform(0.6, 1, (24, 1))
            ring = (rng.uniform(0, (640, 480)) + spokes).clip(0, (640, 480)).round(2)
            box, ids = [*ring.min(axis=0), *np.ptp(ring, axis=0)], {"image_id": number, "category_id": 1}
            annotations.append(
                ids | {"id": len(annotations), "iscrowd": 0, "bbox": box, "segmentation": [ring.ravel().tolist()]}
            )
    (folder / "annotations").mkdir()
    whole = {"images": pictures, "annotations": annotations, "categories": [{"id": 1, "name": "shape"}]}
    (folder / "annotations/instances_train2017.json").write_text(json.dumps(whole))
