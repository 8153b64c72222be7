"""`viewgrain bench`: measures a recipe's throughput on a dataset, profiles its stages, and suggests a remedy."""

from __future__ import annotations

import collections
import contextlib
import importlib
import math
import os
import signal
import sys
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any

import numpy as np

import viewgrain as vg
from viewgrain.core import native
from viewgrain.pipeline.loading import pickling, trial
from viewgrain.pipeline.loading.loader import Loader
from viewgrain.pipeline.loading.workers import Workers
from viewgrain.pipeline.order.usual import Usual
from viewgrain.processes import machine

_BATCH_SIZE = 64
_TICK = 0.0005
_STAGES = ("read", "decode", "transform", "batch")
# The innermost frame in one of these modules names the stage.
_MODULES = {
    "viewgrain.core.codecs": "decode",
    "viewgrain.grain_sources": "read",
    "viewgrain.transforms": "transform",
    "viewgrain.pipeline.recipes": "transform",
    "viewgrain.pipeline.order": "transform",
    "viewgrain.pipeline.loading": "batch",
}
# The kernels decode and resample in this one call.
_DECODING = native.run.__code__
_ADVICE = {
    "read": "Pack the data into a few large files on a local disk, with 'viewgrain convert PATH DEST'.",
    "decode": "Run 'viewgrain convert PATH DEST' with --codec zstd for PNG and EXR (lossless), "
    "or with --max-side and --quality for JPEG (lossy).",
    "transform": "Ask for fewer or smaller outputs, normalise inside the training step, "
    "or shrink large pictures once with 'viewgrain convert PATH DEST --max-side N'.",
    "batch": "Use a larger batch, and keep arrays in their smallest dtype until the training step.",
}
_WAITING = "Most of that is waiting for storage, so more threads will help too: pass threads= to vg.batches."
_RECIPE_OF_FIELD = {"mesh": "pose", "camera": "multiview", "moments": "latents", "instances": "detection"}
_ARGUMENTS = {"view_sets": {"size": 256, "context": 2, "target": 2}, "point_maps": {"size": 224, "views": 2}}


def run(source: Any, recipe: str | None, batch_size: int | None, seconds: float) -> None:
    """Profiles the stages in one thread for a third of `seconds`, then measures throughput with default settings."""
    if not seconds > 0:
        raise ValueError(f"--seconds must be positive; got {seconds}.")
    recipe = recipe or _recipe_for(source)
    ds = _recipe(recipe)(source, **_ARGUMENTS.get(recipe, {}))
    batch_size = _BATCH_SIZE if batch_size is None else batch_size

    stages, busy = time_by_stage(ds, batch_size, seconds / 3)
    total, slowest = sum(stages.values()), max(_STAGES, key=stages.__getitem__)
    print(f"{recipe}: {len(source):,} records, batches of {batch_size}\n\nOne thread, for each sample:")
    for stage in _STAGES:
        print(f"  {stage:<10}{stages[stage] * 1e3:9.3f} ms {stages[stage] / total:5.0%}")
    print(f"  {'total':<10}{total * 1e3:9.3f} ms\n", flush=True)

    first, rate = _rate(ds, batch_size, seconds * 2 / 3)
    print(f"Default settings on {machine.usable_cores()} cores: {rate:,.0f} samples/s; first batch in {first:.2f} s.")
    waiting = f" {_WAITING}" if slowest == "read" and busy < 0.5 else ""
    print(f"The slowest stage is {slowest}. {_ADVICE[slowest]}{waiting}")
    if ":" in recipe:
        print(repeatability(ds, batch_size))


def _recipe(name: str) -> Any:
    module, is_own, function = name.partition(":")
    if is_own:
        sys.path.insert(0, os.getcwd())
        try:
            return getattr(importlib.import_module(module), function)
        except (ImportError, AttributeError) as error:
            raise ValueError(f"The recipe {name!r} could not be imported: {error}.") from None
    known = [each for each in vg.recipes.__all__ if "train" in getattr(vg.recipes, each).__annotations__]
    if name not in known:
        raise ValueError(f"There is no recipe {name!r}. Choose one of {', '.join(known)}, or MODULE:FUNCTION.")
    return getattr(vg.recipes, name)


def repeatability(ds: Any, batch_size: int) -> str:
    """Says whether a sample is the same each time, in any batch, and in a worker."""
    loader = Loader(ds, batch_size, np.arange(batch_size), replace=False)
    probes = trial.probes(loader, 0)
    alone = [trial.row_of(loader, share) for share in probes]
    for share, row in zip(probes, alone, strict=True):
        if paths := trial.unrepeatable_paths(loader, share, row):
            return trial.not_repeatable(paths)
    with contextlib.closing(vg.batches(ds, batch_size, shard=(0, 1), threads=0, workers=0).__iter__()) as iterator:
        together = trial.rows_in(next(iterator), probes)
    if paths := set().union(*map(trial.differing_paths, alone, together)):
        return (
            f"A step mixes rows: {trial.first_of(paths)!r} differs between a sample by itself and in a batch, so "
            "batches will change with the threads, workers and hosts. Mix rows in the training step instead."
        )
    try:
        with contextlib.closing(Workers(loader, pickling.pickled(loader, math.inf), 1, 1, 1)) as workers:
            difference = trial.difference(loader, probes, alone, [built.rows or {} for built in workers.tried(probes)])
    except pickling.Unpicklable as error:
        difference = f"the dataset does not pickle: {error}."
    if difference:
        return f"Workers cannot be used, since {difference}"
    return "A sample is the same each time, by itself and in a batch, and in a worker."


def _recipe_for(source: Any) -> str:
    if source.background_slots is not None:
        return "objects"
    record = Usual(source).example()
    other = "segmentation" if source.catalog.about.get("class_masks") else "classification"
    return next((recipe for field, recipe in _RECIPE_OF_FIELD.items() if field in record), other)


def time_by_stage(ds: Any, batch_size: int, seconds: float) -> tuple[dict[str, float], float]:
    """Returns the seconds per sample in each stage, and the ratio of CPU time to elapsed time."""
    with contextlib.closing(vg.batches(ds, batch_size, shard=(0, 1), threads=0, workers=0).__iter__()) as iterator:
        next(iterator)  # Files open and caches fill.
        start, cpu_start, count = time.perf_counter(), time.process_time(), 0
        with _sampling() as ticks:
            while not ticks or time.perf_counter() - start < seconds:
                next(iterator)
                count += batch_size
        elapsed, cpu = time.perf_counter() - start, time.process_time() - cpu_start
    return {stage: ticks[stage] / ticks.total() * elapsed / count for stage in _STAGES}, cpu / elapsed


@contextlib.contextmanager
def _sampling() -> Iterator[collections.Counter[str]]:
    """Counts timer ticks by stage. Reading and decoding are lazy and run inside transforms, so they are sampled."""
    ticks: collections.Counter[str] = collections.Counter()
    start, counted = time.perf_counter(), 0

    def on_tick(number: int, frame: FrameType | None) -> None:
        nonlocal counted
        # A long call into C delays the handler, so it is charged with every tick since the last one.
        before, counted = counted, int((time.perf_counter() - start) / _TICK)
        if counted > before:
            ticks[_stage_of(frame)] += counted - before

    handler = signal.signal(signal.SIGALRM, on_tick)
    signal.siginterrupt(signal.SIGALRM, False)
    signal.setitimer(signal.ITIMER_REAL, _TICK, _TICK)
    try:
        yield ticks
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)


def _stage_of(frame: FrameType | None) -> str:
    while frame is not None:
        module = ".".join(frame.f_globals.get("__name__", "").split(".", 3)[:3])
        stage = "decode" if frame.f_code is _DECODING else _MODULES.get(module)
        if stage := stage or _MODULES.get(module.rpartition(".")[0]):
            return stage
        frame = frame.f_back
    return "batch"


def _rate(ds: Any, batch_size: int, seconds: float) -> tuple[float, float]:
    """Returns the seconds to the first batch, and the samples per second after every thread has delivered a batch."""
    start = time.perf_counter()
    # Start far from the profiled steps, so that a large dataset is not read from the page cache.
    with contextlib.closing(vg.batches(ds, batch_size, shard=(0, 1), start_step=10**6).__iter__()) as iterator:
        next(iterator)
        first = time.perf_counter() - start
        threads = machine.usable_cores()
        for _ in range(threads - 1):
            next(iterator)
        start, count = time.perf_counter(), 0
        while not count or time.perf_counter() - start < seconds:
            for _ in range(threads):  # Threads finish together, so only whole rounds are timed.
                next(iterator)
            count += threads * batch_size
        return first, count / (time.perf_counter() - start)
