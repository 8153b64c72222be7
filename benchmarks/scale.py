"""Index size, open time and the cost of a sample as datasets grow. The largest TAR needs 14 GB of scratch space."""

import argparse
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
import zipfile
from pathlib import Path

import lmdb
import numpy as np
import PIL.Image

import viewgrain as vg

CLASSES, SAMPLES, SMALL = 1000, 5000, 13_000
BUFFER = io.BytesIO()
PIL.Image.fromarray(np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)).save(BUFFER, "PNG")
PICTURE = BUFFER.getvalue()  # Tiny, so that finding a record is as large a share of its cost as it can be.


def names(count):
    return (f"n{i * CLASSES // count:08d}/n{i:014d}.png" for i in range(count))


def write_folder(path, count):
    for number, name in enumerate(names(count)):
        if number % (count // CLASSES) == 0:
            first = f"{path}/{name}"
            os.makedirs(os.path.dirname(first))
            Path(first).write_bytes(PICTURE)
        else:
            os.link(first, f"{path}/{name}")


def write_zip(path, count):
    with zipfile.ZipFile(path, "w") as archive:
        for name in names(count):
            archive.writestr(zipfile.ZipInfo(name), PICTURE)


def write_tar(path, count):
    info = tarfile.TarInfo()
    info.size = len(PICTURE)
    content = PICTURE.ljust(tarfile.BLOCKSIZE, b"\0")
    with open(path, "wb") as file:
        for info.name in names(count):
            file.write(info.tobuf(tarfile.USTAR_FORMAT) + content)
        file.write(bytes(2 * tarfile.BLOCKSIZE))


def write_lmdb(path, count):
    with lmdb.open(path, map_size=2**36) as environment, environment.begin(write=True) as writing:
        writing.cursor().putmulti(((name.encode(), PICTURE) for name in names(count)), append=True)


class Generated:
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return {"data": PICTURE, "label": index % CLASSES}


WRITERS = {
    "folder": write_folder,
    "zip": write_zip,
    "tar": write_tar,
    "lmdb": write_lmdb,
    "converted": lambda path, count: vg.convert(Generated(count), path),
}


def measure(path, small):
    """In a fresh process, as a training job would start. Samples alternate with those of the small dataset."""
    open_dataset, render = vg.open, vg.transforms.Render()
    start = time.perf_counter()
    source = open_dataset(path)
    assert source.fingerprint
    opening = time.perf_counter() - start

    def cost(dataset, seed):
        # Twice, to time the second with a warm page cache: the disk's speed is not the question here.
        for _ in range(2):
            start = time.process_time()
            for index in np.random.default_rng(seed).integers(len(dataset), size=SAMPLES).tolist():
                render.map(dataset[index])
        return (time.process_time() - start) / SAMPLES

    baseline = open_dataset(small)
    costs = np.array([[cost(source, seed), cost(baseline, seed)] for seed in range(15)])
    print(json.dumps([len(source), opening, np.median(costs[:, 0]), np.median(costs[:, 0] / costs[:, 1])]))


def row(store, count, scratch):
    os.environ["VIEWGRAIN_CACHE"], path, small = f"{scratch}/cache", f"{scratch}/data", f"{scratch}/small"
    WRITERS[store](small, SMALL)
    WRITERS[store](path, count)
    time.sleep(0.1)  # A file changed this instant is indexed again.
    start = time.perf_counter()
    assert vg.open(path).fingerprint
    first = time.perf_counter() - start
    index = [*Path(scratch).glob("cache/*"), *Path(path).glob("labels-*"), *Path(path).glob("manifest.json")]
    size = sum(file.stat().st_size for file in index) / count - len(next(names(1))) * (store != "converted")
    os.sync()
    measured = subprocess.check_output([sys.executable, __file__, "--measure", path, small])
    records, cached, sample, growth = json.loads(measured)
    assert records == count
    return f"| {store} | {count:,} | {size:.0f} | {first:.1f} | {cached:.2f} | {sample * 1e6:.0f} | {growth:.2f} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stores", nargs="+", default=list(WRITERS), choices=list(WRITERS))
    parser.add_argument("--records", nargs="+", type=int, default=[1_300_000, 13_000_000])
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        measure(*arguments.measure)
        return
    titles = ["Store", "Records", "Index bytes a record, less its name", "First open, s", "Cached open, s"]
    print("|", " | ".join([*titles, "Sample, µs", f"Against {SMALL:,} records"]), "|\n" + "|---" * 7 + "|")
    for count in arguments.records:
        for store in arguments.stores:
            with tempfile.TemporaryDirectory() as scratch:
                print(row(store, count, scratch), flush=True)


if __name__ == "__main__":
    main()
