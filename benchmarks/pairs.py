"""Loaders of novel-view pairs with depth from 512x512 renders in G-Objaverse's layout, with LN3Diff's keys.

Each yields its batches' `nv_img`, having made all the other keys too.
"""

import json
import os
import random
import tempfile
from pathlib import Path

import numpy as np

SIZE, ENCODER_SIZE, BATCH = 128, 224, 16
CORES = len(os.sched_getaffinity(0))
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def viewgrain(folder, convert):
    import viewgrain as vg

    with tempfile.TemporaryDirectory() as scratch:
        source = vg.convert(folder, scratch, codec="zstd") if convert else vg.open(folder)
        for batch in vg.batches(vg.recipes.multiview(source, SIZE, ENCODER_SIZE, True, channels_first=True), BATCH):
            yield batch["nv_img"]


class PlainPairs:
    """LN3Diff's steps, each written the obvious way. Like its LMDB loader, it returns depth at the small size."""

    def __init__(self, folder):
        self.views = sorted(Path(folder).rglob("[0-9]*.json"))
        self.siblings = {view: [v for v in self.views if v.parent.parent == view.parent.parent] for view in self.views}

    def __len__(self):
        return len(self.views)

    def __getitem__(self, index):
        novel = self.load(random.choice(self.siblings[self.views[index]]))
        return self.load(self.views[index]) | {f"nv_{key}": value for key, value in novel.items()}

    def load(self, path):
        import cv2
        import OpenEXR
        from PIL import Image

        def resized(array, side):
            return cv2.resize(array, (side, side), interpolation=cv2.INTER_LANCZOS4)

        def colour(side):
            return resized(picture, side)[..., :3].astype(np.float32)

        picture = np.asarray(Image.open(path.with_suffix(".png")))
        planes = OpenEXR.File(str(path.with_name(f"{path.stem}_nd.exr")), separate_channels=True).channels()
        depth = np.nan_to_num(planes["A"].pixels.astype(np.float32), posinf=0, neginf=0)
        camera, pose = json.loads(path.read_text()), np.eye(4)
        pose[:3] = np.transpose([camera[key] for key in ("x", "y", "z", "origin")])
        focal, small = 0.5 / np.tan(camera["x_fov"] / 2), resized(depth, SIZE)
        rows, columns = np.nonzero(small > 0)
        return {
            "img_to_encoder": ((colour(ENCODER_SIZE) / 255 - MEAN) / STD).transpose(2, 0, 1),
            "img": (colour(SIZE) / 127.5 - 1).transpose(2, 0, 1),
            "img_sr": (colour(128) / 127.5 - 1).transpose(2, 0, 1),
            "c": np.float32([*pose.ravel(), focal, 0, 0.5, 0, focal, 0.5, 0, 0, 1]),
            "depth": small,
            "depth_mask": small > 0,
            "depth_mask_sr": resized(depth, 128) > 0,
            "bbox": np.float32([rows.min(), columns.min(), rows.max(), columns.max()]),
        }


def torch_loader(folder):
    import cv2
    import torch

    cv2.setNumThreads(0)  # The workers fill the cores already.
    dataset = PlainPairs(folder)
    sampler = torch.utils.data.RandomSampler(dataset, num_samples=10**8)
    return (
        batch["nv_img"] for batch in torch.utils.data.DataLoader(dataset, BATCH, sampler=sampler, num_workers=CORES)
    )


LOADERS = {
    "viewgrain": (lambda folder: viewgrain(folder, False), "viewgrain"),
    "viewgrain, converted with zstd": (lambda folder: viewgrain(folder, True), "viewgrain"),
    "torch, the plain way, a worker a core": (torch_loader, "torch"),
}


def check(images):
    assert (images.dtype, images.shape) == (np.float32, (BATCH, 3, SIZE, SIZE))
