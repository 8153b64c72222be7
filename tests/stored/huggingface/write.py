"""Writes the files beside it with the library `datasets` 5.2, which the tests' environment does not have."""

import io
from pathlib import Path

import datasets
import numpy as np
import PIL.Image

HERE = Path(__file__).parent
FEATURES = datasets.Features(
    img=datasets.Image(),
    species=datasets.ClassLabel(names=["owl", "ant", "bee"]),
    caption=datasets.Value("string"),
    grid=datasets.Array2D((2, 3), "float32"),
    objects={"bbox": datasets.List(datasets.List(datasets.Value("float32"), length=4))},
    annotation=datasets.Image(),
)


def encoded(pixels):
    PIL.Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return {"bytes": file.getvalue(), "path": None}


def row(number, split):
    pixels = np.random.default_rng(number).integers(0, 256, (6, 9, 3), np.uint8)
    return {
        "img": encoded(pixels),
        "species": -1 if split == "test" else number % 3,
        "caption": f"größe {number}",
        "grid": np.arange(6).reshape(2, 3) + number,
        "objects": {"bbox": [[number, 1, 2, 3]] * (number % 3)},
        "annotation": encoded(pixels[..., 0] % 4),
    }


if __name__ == "__main__":
    spans = {"train": range(10), "extra": range(10, 13), "test": range(13, 15)}
    splits = {name: datasets.Dataset.from_list([row(n, name) for n in span], FEATURES) for name, span in spans.items()}
    datasets.DatasetDict(splits).save_to_disk(HERE / "saved", num_shards={"train": 2, "extra": 1, "test": 1})
    for name, split in splits.items():
        count = 2 if name == "train" else 1
        for number in range(count):
            split.shard(count, number).to_parquet(HERE / f"hub/data/{name}-{number:05d}-of-{count:05d}.parquet", 2)
