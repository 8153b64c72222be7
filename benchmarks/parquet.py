"""One pass after another over photos in Hugging Face's Parquet: the shortest edge to 256, the centre 224, as uint8."""

import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import photos
from common import CORES, Target, prepared

SIZE, BATCH = photos.SIZE, photos.BATCH
FILES, ROWS_A_FILE, ROWS_A_GROUP = 4, 1024, 100
generate, check, comparable = photos.generate, photos.check, photos.comparable


def write(folder, path):
    """As `datasets` writes pictures. A pass reads each row group again, since they are too many to be kept."""
    import pyarrow
    import pyarrow.parquet

    files = photos.labelled(folder)
    names = [str(label) for label in range(files[-1][1] + 1)]
    features = {"image": {"_type": "Image"}, "label": {"_type": "ClassLabel", "names": names}}
    image = pyarrow.struct({"bytes": pyarrow.binary(), "path": pyarrow.string()})
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    schema = pyarrow.schema({"image": image, "label": pyarrow.int64()}, metadata)
    (path / "data").mkdir(parents=True)
    for number in range(FILES):
        chosen = (files[row % len(files)] for row in range(number * ROWS_A_FILE, (number + 1) * ROWS_A_FILE))
        rows = [{"image": {"bytes": Path(file).read_bytes()}, "label": label} for file, label in chosen]
        name = path / f"data/train-{number:05d}-of-{FILES:05d}.parquet"
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows, schema), name, ROWS_A_GROUP)


def written(folder):
    """By another process, whose memory is not the loader's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return prepared("parquet", lambda path: pool.submit(write, folder, path).result())


def viewgrain(folder):
    import viewgrain as vg

    batches = vg.batches(vg.recipes.classification(vg.open(written(folder)), train=False), BATCH)
    while True:
        yield from (batch["image"] for batch in batches)


def datasets_loader(folder, streaming):
    """Without streaming it reads a copy in Arrow, and the time to write that is not counted."""
    os.environ.update(HF_HUB_OFFLINE="1", HF_HOME=str(Path(os.environ["BENCH_SCRATCH"], "huggingface")))
    import datasets
    import torch
    from torchvision.transforms import v2

    crop = v2.Compose([v2.RGB(), v2.Resize(256), v2.CenterCrop(SIZE), v2.PILToTensor()])

    def collate(rows):
        return torch.stack([crop(row["image"]) for row in rows])

    dataset = datasets.load_dataset(str(written(folder)), split="train", streaming=streaming)
    loader = torch.utils.data.DataLoader(dataset, BATCH, num_workers=CORES, collate_fn=collate, persistent_workers=True)
    while True:
        yield from loader


LOADERS = {
    "viewgrain": (viewgrain, "viewgrain"),
    "datasets, from its Arrow copy, a worker a core": (lambda folder: datasets_loader(folder, False), "datasets"),
    "datasets, streaming, a worker a core": (lambda folder: datasets_loader(folder, True), "datasets"),
}
SLOWER = ["datasets, streaming, a worker a core"]
TARGETS = [Target("viewgrain", "datasets", 2, 2)]
