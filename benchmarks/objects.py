"""Loaders of a Multi-dSprites-shaped HDF5 file, as the datasets' PyTorch port writes it: every feature, shuffled."""

import os

import numpy as np
from common import Target, floor, torch_batches

BATCH, GENERATED = 64, 20_000


def recipe(source):
    import viewgrain as vg

    return vg.recipes.objects(source, channels_first=True)


def viewgrain(path):
    import viewgrain as vg

    yield from vg.batches(recipe(vg.open(path)), BATCH)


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


def bare(path):
    """Reads and inflates the chunks of the pictures and masks."""
    import h5py
    import imagecodecs

    with h5py.File(path) as file:
        images, masks = [], []
        file["image"].id.chunk_iter(images.append)
        file["mask"].id.chunk_iter(masks.append)
        output = memoryview(bytearray(file["mask"][0].nbytes))
    descriptor = os.open(path, os.O_RDONLY)

    def load(records):
        for record in records:
            for chunk in record:
                imagecodecs.deflate_decode(os.pread(descriptor, chunk.size, chunk.byte_offset), out=output)

    return floor(load, list(zip(images, masks, strict=True)), BATCH)


LOADERS = {
    "viewgrain": (viewgrain, "viewgrain"),
    "torch over h5py, two workers": (lambda path: torch_batches(H5pyRows(path), BATCH, 2), "torch"),
    "floor": (bare, "imagecodecs"),
}
TARGETS = [Target("viewgrain", "torch", 8, 12, "floor")]


def check(batch):
    image, mask = np.asarray(batch["image"]), np.asarray(batch["mask"])
    assert (image.dtype, image.shape, mask.dtype, mask.shape[2:]) == (
        np.uint8,
        (BATCH, 3, 64, 64),
        np.uint8,
        (1, 64, 64),
    )


def comparable(batch):
    planes = {"image": np.asarray(batch["image"]), "mask": np.asarray(batch["mask"])[:, :, 0]}
    return {key: np.moveaxis(array, 1, -1) for key, array in planes.items()} | {"x": np.asarray(batch["x"])}


def generate(path):
    from viewgrain.conversion.samples.sprites import write_sprites

    write_sprites(path, GENERATED)
