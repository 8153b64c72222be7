"""Loaders for a Multi-dSprites-shaped HDF5 file, as the datasets' PyTorch port writes it.

Both give shuffled batches of every feature. `python benchmarks/objects.py FILE` writes such a file if there is
none, and prints the floor. Each loader imports its own libraries, because the peers live in another environment.
"""

import os
import sys
import time
import warnings
from pathlib import Path

import numpy as np

BATCH, RECORDS = 64, 20_000
CORES = len(os.sched_getaffinity(0))


def viewgrain(path):
    import viewgrain as vg
    from viewgrain.pipeline.recipes.objects import objects

    return (batch["image"] for batch in vg.batches(objects(vg.open(path)), BATCH))


class H5pyRows:
    """What the port's dataset does, but with each column looked up only once."""

    def __init__(self, path):
        import h5py

        self._path, self._columns = path, None
        with h5py.File(path) as file:
            self._length = len(file["image"])

    def __len__(self):
        return self._length

    def __getitem__(self, index):
        if self._columns is None:
            import h5py

            self._columns = dict(h5py.File(self._path))
        return {name: column[index] for name, column in self._columns.items()} | {"image_id": index}


def torch_loader(path):
    import torch

    warnings.filterwarnings("ignore", "This DataLoader will create")
    dataset = H5pyRows(path)
    # One long epoch, so that the workers never wait at the end of a short one.
    sampler = torch.utils.data.RandomSampler(dataset, num_samples=10**8)
    return (batch["image"] for batch in torch.utils.data.DataLoader(dataset, BATCH, sampler=sampler, num_workers=2))


LOADERS = {"viewgrain": (viewgrain, "viewgrain"), "torch over h5py, two workers": (torch_loader, "torch")}


def check(images):
    assert images.dtype == np.uint8
    assert images.shape in ((BATCH, 64, 64, 3), (BATCH, 3, 64, 64))


def floor(path, features=None, records=5_000):
    """Records a second on one core, for only the read and the inflate of each chunk of these features."""
    import h5py
    import imagecodecs

    with h5py.File(path) as file:
        columns = []
        for name in features or file:
            chunks = []
            file[name].id.chunk_iter(chunks.append)
            columns.append([(chunk.size, chunk.byte_offset) for chunk in chunks])
        output = memoryview(bytearray(file["mask"][0].nbytes))
    rows = np.random.default_rng(0).integers(len(columns[0]), size=records)
    chunks = [column[row] for row in rows for column in columns]
    with open(path, "rb") as file:
        descriptor, start = file.fileno(), time.thread_time()
        for size, offset in chunks:
            imagecodecs.deflate_decode(os.pread(descriptor, size, offset), out=output)
        return records / (time.thread_time() - start)


def main(path):
    if not path.exists():
        from viewgrain.conversion.sample_sprites import write_sprites

        write_sprites(path, RECORDS)
    print("| Bare read and inflate of | Records/s on one core |\n|---|---|")
    for title, features in (("every feature", None), ("image and mask", ["image", "mask"])):
        print(f"| {title} | {floor(path, features):,.0f} |")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
