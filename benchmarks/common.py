"""What the workloads share. It runs in every peer's environment, so it imports only the standard library."""

import itertools
import multiprocessing
import os
import random
import shutil
import time
from pathlib import Path
from typing import NamedTuple

CORES = len(os.sched_getaffinity(0))
preparing_seconds = 0.0


class Target(NamedTuple):
    """A row of the table of ratios."""

    ours: str
    against: str  # A pattern for the start of the peers' names. The fastest of them counts.
    at_least: float | None = None
    aim: float | None = None
    floor: str | None = None
    release: tuple[float, float] = (1, 1.3)  # The least and the aim against the release.


def released(ours):
    return ours.replace("viewgrain", "release", 1)


def contenders(workload):
    """The workload's loaders. Each of ours is followed by the same call, to be run on the release."""
    loaders = {}
    for title, loader in workload.LOADERS.items():
        was_released = title.startswith("viewgrain") and not getattr(workload, "IS_NEW", False)
        loaders |= dict.fromkeys([title, released(title)] if was_released else [title], loader)
    return loaders


def prepared(name, write):
    """A path in this run's scratch folder, written by `write(path)` once. That is not counted as start-up time."""
    global preparing_seconds
    path, start = Path(os.environ["BENCH_SCRATCH"], name), time.perf_counter()
    done = path.with_name(f"{name}.done")
    if not done.exists():
        shutil.rmtree(path, ignore_errors=True)
        write(path)
        done.touch()
    preparing_seconds += time.perf_counter() - start
    return path


def converted(folder, name, **options):
    """The release converts for itself."""
    import viewgrain as vg

    name += "-by-the-release" if "BENCH_RELEASE" in os.environ else "-converted"
    return vg.open(prepared(name, lambda path: vg.convert(folder, path, **options)))


def floor(load, items, batch):
    """Calls `load` on random `items` in a process a core, and throws the results away."""
    reading, writing = os.pipe()

    def work(seed):
        rng = random.Random(seed)
        for _ in itertools.count():
            load(rng.choices(items, k=batch))
            os.write(writing, b".")

    for seed in range(CORES):
        multiprocessing.get_context("fork").Process(target=work, args=(seed,), daemon=True).start()
    os.close(writing)
    while os.read(reading, 1):
        yield range(batch)


def converted_floor(source, decode, batch):
    """The floor of an ArrayRecord dataset: `decode` gets each record's fields."""
    import msgpack
    from array_record.python.array_record_module import ArrayRecordReader

    options = "readahead_buffer_size:0,max_parallelism:0"
    readers = [ArrayRecordReader(source.folder.child(shard.file), options) for shard in source.manifest.shards]

    def load(records):
        for reader, index in records:
            decode(msgpack.unpackb(memoryview(reader.read([index])[0])[8:])[1])

    return floor(load, [(reader, index) for reader in readers for index in range(reader.num_records())], batch)


def torch_batches(dataset, batch, workers):
    import warnings

    import torch

    warnings.filterwarnings("ignore", "This DataLoader will create")
    # One long epoch, so that the workers never wait at the end of a short one.
    sampler = torch.utils.data.RandomSampler(dataset, num_samples=10**9)
    yield from torch.utils.data.DataLoader(dataset, batch, sampler=sampler, num_workers=workers)


def opencv_batches(dataset, batch):
    import cv2

    cv2.setNumThreads(0)  # The workers fill the cores already.
    return torch_batches(dataset, batch, CORES)
