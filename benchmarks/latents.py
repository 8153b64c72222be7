"""Loaders of MaskDiT's latent LMDB: 32 kB of float32 moments a record, and a label: a number, or one-hot."""

import math

import numpy as np
from common import CORES, Target, floor, torch_batches

BATCH, CLASSES, GENERATED = 256, 1000, 16_384


def recipe(source, channels_first=True):
    import viewgrain as vg

    return vg.recipes.latents(source, channels_first=channels_first)


def viewgrain(folder, channels_first):
    import viewgrain as vg

    for batch in vg.batches(recipe(vg.open(folder), channels_first), BATCH):
        yield {"moments": batch["moments"], "label": batch["label"]}


def viewgrain_one_hot(folder):
    """As docs/migration.md has it."""
    import viewgrain as vg
    from viewgrain import transforms as T

    for batch in vg.batches(recipe(vg.open(folder)).map(T.OneHot(CLASSES)), BATCH):
        yield {"moments": batch["moments"], "label": batch["label"]}


class PlainLatents:
    """MaskDiT's steps, with one transaction for good, and without its one-hot label."""

    def __init__(self, folder):
        import lmdb

        self.transaction = lmdb.open(folder, readonly=True, lock=False, readahead=False).begin()

    def __len__(self):
        return int(self.transaction.get(b"length"))

    def __getitem__(self, index):
        moments = np.frombuffer(self.transaction.get(b"z-%d" % index), np.float32)
        side = math.isqrt(len(moments) // 8)
        return {"moments": moments.reshape(8, side, side).copy(), "label": int(self.transaction.get(b"y-%d" % index))}


def torch_one_hot(folder, workers):
    """The labels of a whole batch are spread at once, which is faster than MaskDiT's vector for each record."""
    import torch

    for batch in torch_batches(PlainLatents(folder), BATCH, workers):
        one_hot = np.zeros((BATCH, CLASSES), np.float32)
        one_hot[np.arange(BATCH), batch["label"].numpy()] = 1
        yield batch | {"label": torch.from_numpy(one_hot)}


def bare(folder):
    import lmdb

    transaction = lmdb.open(folder, readonly=True, lock=False, readahead=False).begin(buffers=True)
    keys = [b"z-%d" % index for index in range(int(bytes(transaction.get(b"length"))))]
    return floor(lambda chosen: b"".join(map(transaction.get, chosen)), keys, BATCH)


LOADERS = {
    "viewgrain, channels first": (lambda folder: viewgrain(folder, True), "viewgrain"),
    "viewgrain, channels last": (lambda folder: viewgrain(folder, False), "viewgrain"),
    "torch, no workers": (lambda folder: torch_batches(PlainLatents(folder), BATCH, 0), "torch"),
    "torch, a worker a core": (lambda folder: torch_batches(PlainLatents(folder), BATCH, CORES), "torch"),
    "viewgrain, one-hot": (viewgrain_one_hot, "viewgrain"),
    "torch, one-hot, no workers": (lambda folder: torch_one_hot(folder, 0), "torch"),
    "torch, one-hot, a worker a core": (lambda folder: torch_one_hot(folder, CORES), "torch"),
    "floor": (bare, "lmdb"),
}
SLOWER = ["torch, a worker a core", "torch, one-hot, a worker a core"] if CORES <= 2 else []
TARGETS = [
    Target("viewgrain, channels first", "torch(?!, one-hot)", 2.5, 4, "floor"),
    Target("viewgrain, channels last", "torch(?!, one-hot)", floor="floor", release=(1.4, 2)),
    Target("viewgrain, one-hot", "torch, one-hot", 2, 4, "floor"),
]


def check(batch):
    moments, labels = np.asarray(batch["moments"]), np.asarray(batch["label"])
    assert (moments.dtype, moments.ndim, len(moments), len(labels)) == (np.float32, 4, BATCH, BATCH)
    if labels.ndim > 1:
        np.testing.assert_array_equal(labels, np.eye(CLASSES, dtype=np.float32)[labels.argmax(axis=1)], strict=True)


def comparable(batch):
    moments, labels = np.asarray(batch["moments"]), np.asarray(batch["label"])
    return {
        "moments": moments if moments.shape[-1] == 8 else np.moveaxis(moments, 1, -1),
        "label": (labels if labels.ndim == 1 else labels.argmax(axis=1))[:, None],
    }


def generate(folder):
    import lmdb

    rng, offsets = np.random.default_rng(0), -np.arange(8, dtype=np.float32)[:, None, None]
    with lmdb.open(str(folder), map_size=2**32) as environment, environment.begin(write=True) as writing:
        for index in range(GENERATED):
            writing.put(b"z-%d" % index, (rng.random((8, 32, 32), np.float32) + offsets).tobytes())
            writing.put(b"y-%d" % index, b"%d" % (index % CLASSES))
        writing.put(b"length", b"%d" % GENERATED)
