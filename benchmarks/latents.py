"""Loaders of MaskDiT's latent LMDB: 32 kB of float32 moments a record, and a label."""

import math

import numpy as np
from common import CORES, floor, torch_batches

BATCH, GENERATED = 256, 16_384


def viewgrain(folder, channels_first):
    import viewgrain as vg

    for batch in vg.batches(vg.recipes.latents(vg.open(folder), channels_first=channels_first), BATCH):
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


def bare(folder):
    import lmdb

    transaction = lmdb.open(folder, readonly=True, lock=False, readahead=False).begin(buffers=True)
    keys = [b"z-%d" % index for index in range(int(bytes(transaction.get(b"length"))))]
    return floor(lambda chosen: b"".join(map(transaction.get, chosen)), keys, BATCH)


LOADERS = {
    "viewgrain, channels first": (lambda folder: viewgrain(folder, True), "viewgrain"),
    "viewgrain, channels last": (lambda folder: viewgrain(folder, False), "viewgrain"),
    "torch, no workers": (lambda folder: torch_batches(PlainLatents(folder), BATCH, 0), "torch"),
    "torch, one worker": (lambda folder: torch_batches(PlainLatents(folder), BATCH, 1), "torch"),
    "torch, a worker a core": (lambda folder: torch_batches(PlainLatents(folder), BATCH, CORES), "torch"),
    "floor": (bare, "lmdb"),
}
TARGETS = [("viewgrain, channels first", "torch", 3, "floor"), ("viewgrain, channels last", "torch", None, "floor")]


def check(batch):
    moments = np.asarray(batch["moments"])
    assert (moments.dtype, moments.ndim, len(moments), len(batch["label"])) == (np.float32, 4, BATCH, BATCH)


def comparable(batch):
    moments = np.asarray(batch["moments"])
    return {
        "moments": moments if moments.shape[-1] == 8 else np.moveaxis(moments, 1, -1),
        "label": np.asarray(batch["label"])[:, None],
    }


def generate(folder):
    import lmdb

    rng, offsets = np.random.default_rng(0), -np.arange(8, dtype=np.float32)[:, None, None]
    with lmdb.open(str(folder), map_size=2**32) as environment, environment.begin(write=True) as writing:
        for index in range(GENERATED):
            writing.put(b"z-%d" % index, (rng.random((8, 32, 32), np.float32) + offsets).tobytes())
            writing.put(b"y-%d" % index, b"%d" % (index % 1000))
        writing.put(b"length", b"%d" % GENERATED)
