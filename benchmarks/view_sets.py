"""Sets of 2 context and 4 target views with depth, 256x256, from 512x512 renders in G-Objaverse's layout."""

import random

import numpy as np
import pairs
from common import Target, opencv_batches

SIZE, BATCH = 256, 8
COUNTS = {"context": 2, "target": 4}
SHAPES = {"image": (SIZE, SIZE, 3), "depth": (SIZE, SIZE), "K": (3, 3), "world_from_camera": (4, 4)}
generate = pairs.generate


def recipe(source):
    import viewgrain as vg

    return vg.recipes.view_sets(source, SIZE, *COUNTS.values())


def viewgrain(folder):
    import viewgrain as vg

    for batch in vg.batches(recipe(vg.open(folder)), BATCH):
        yield {f"{part} {key}": batch[part][key] for part in COUNTS for key in SHAPES}


class PlainSets(pairs.PlainPairs):
    """Each step is written the obvious way."""

    def __getitem__(self, index):
        first = self.views[index]
        others = random.sample([view for view in self.siblings[first] if view != first], sum(COUNTS.values()) - 1)
        views = [self.load(path) for path in (first, *others)]
        parts = {"context": views[: COUNTS["context"]], "target": views[COUNTS["context"] :]}
        return {f"{part} {key}": np.stack([view[key] for view in parts[part]]) for part in parts for key in SHAPES}

    def load(self, path):
        import cv2

        picture, depth, pose, focal = pairs.read_view(path)
        small = cv2.resize(picture, (SIZE, SIZE), interpolation=cv2.INTER_AREA).astype(np.float32)
        alpha = small[..., 3:] / 255
        return {
            "image": np.rint(small[..., :3] * alpha + 255 * (1 - alpha)).astype(np.uint8),
            "depth": cv2.resize(depth, (SIZE, SIZE), interpolation=cv2.INTER_NEAREST),
            "K": np.float32([[focal * SIZE, 0, SIZE / 2], [0, focal * SIZE, SIZE / 2], [0, 0, 1]]),
            "world_from_camera": pose.astype(np.float32),
        }


LOADERS = {
    "viewgrain": (viewgrain, "viewgrain"),
    "torch, the plain way, a worker a core": (lambda folder: opencv_batches(PlainSets(folder), BATCH), "torch"),
}
TARGETS = [Target("viewgrain", "torch", release=(1.4, 2))]


def check(batch):
    for part, count in COUNTS.items():
        for key, shape in SHAPES.items():
            array, dtype = np.asarray(batch[f"{part} {key}"]), np.uint8 if key == "image" else np.float32
            assert (array.dtype, array.shape) == (dtype, (BATCH, count, *shape)), key


def comparable(batch):
    image, depth, K = (np.concatenate(np.asarray(batch[f"target {key}"])) for key in ("image", "depth", "K"))
    return {"image": image[:, ::4], "depth": depth[:, ::4, :, None], "K": K.reshape(-1, 9)}
