"""The same photos in each container, with a warm and a cold page cache. `compare.py` runs it."""

import itertools
import json
import multiprocessing
import os
import shutil
import sys
import tarfile
import time
import zipfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import photos
import psutil

import viewgrain as vg

RECORDS = 18 * photos.BATCH
CONTAINERS = {
    "folder": "folder",
    "ZIP": "photos.zip",
    "TAR": "photos.tar",
    "ArrayRecord": "arrayrecord",
    "LMDB": "lmdb",
    "HDF5": "hdf5",
}
generate = photos.generate


def write(source, root):
    folder = root / "folder"
    for number, file in enumerate(itertools.islice(itertools.cycle(photos.files_in(source)), RECORDS)):
        (folder / file.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, folder / file.parent.name / f"{number}{file.suffix}")
    with zipfile.ZipFile(root / "photos.zip", "w") as zipped, tarfile.open(root / "photos.tar", "w") as tarred:
        for file in photos.files_in(folder):
            zipped.write(file, file.relative_to(folder))
            tarred.add(file, file.relative_to(folder))
    for format in ("arrayrecord", "lmdb", "hdf5"):
        vg.convert(folder, root / format, format)
    for name in CONTAINERS.values():
        vg.open(root / name)  # Builds the index.


def files_of(path):
    return [file for file in (path, *path.rglob("*")) if file.is_file()]


def evict(path):
    for file in files_of(path):
        with open(file, "rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read(source):
    """One thread fetches every record's bytes, in random order."""
    for index in np.random.default_rng(0).permutation(RECORDS).tolist():
        assert source[index]["image"].data


def recipe(source):
    epoch = vg.recipes.classification(source)[:RECORDS]
    assert sum(len(batch["image"]) for batch in vg.batches(epoch, photos.BATCH, shard=(0, 1))) == RECORDS


def cold_then_warm(epoch, path):
    evict(path)
    source, rates, before = vg.open(path), [], psutil.Process().io_counters().read_bytes
    for _ in range(2):
        start = time.perf_counter()
        epoch(source)
        rates.append(RECORDS / (time.perf_counter() - start))
    return *rates, psutil.Process().io_counters().read_bytes - before


def in_a_new_process(function, *arguments):
    """Pages that a process has mapped, as LMDB's are, cannot be evicted."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def main(source, rounds):
    root = Path(os.environ["BENCH_SCRATCH"], "containers")
    assert vg.recipes.classification  # Imported once, before any fork.
    assert vg.batches
    in_a_new_process(write, source, root)
    os.sync()  # Only clean pages can be evicted.
    rows = {name: {"bytes": sum(f.stat().st_size for f in files_of(root / CONTAINERS[name]))} for name in CONTAINERS}
    for _, epoch, (name, row) in itertools.product(range(int(rounds)), (read, recipe), rows.items()):
        measured = in_a_new_process(cold_then_warm, epoch, root / CONTAINERS[name])
        for key, value in zip((f"{epoch.__name__} cold", f"{epoch.__name__} warm", "fetched"), measured, strict=True):
            row.setdefault(key, []).append(value)
    print(json.dumps(rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
