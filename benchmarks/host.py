"""How loading scales over this machine's cores, and how long a training step waits for it: `make bench-host`."""

import argparse
import collections
import contextlib
import importlib
import itertools
import json
import os
import sys
import time
from pathlib import Path
from statistics import median

import numpy as np
import photos
import report
import runner
from common import CORES
from compare import Loader, data_of, scratch_folder

import viewgrain as vg

WORKLOADS = ["photos", "pairs", "pose", "point_maps", "latents"]
TURNS, STEPS_AHEAD = 3, 2
# Workers may take over from threads after some seconds, and many take longer to start.
SHORT_SETTLING_SECONDS, SETTLING_SECONDS = 1, 6 if CORES <= 4 else 15
CPU_BATCH, ACCELERATOR_BATCH = 2, 128


def child(name, folder, options):
    replies, workload = runner.open_replies(), importlib.import_module(name)
    source, load, _ = vg.open(folder), vg.batches, vg.recipes  # viewgrain imports its parts on first use.
    start = time.perf_counter()
    batches = iter(load(workload.recipe(source), workload.BATCH, **json.loads(options)))
    next(batches)
    runner.serve(batches, time.perf_counter() - start, replies)


def started(name, folder, cores, scratch, **options):
    """A fresh process, which inherits this one's affinity."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:cores])
    loader = Loader([sys.executable, __file__, "--child", name, folder, json.dumps(options)], scratch / "log.txt")
    os.sched_setaffinity(0, allowed)
    return contextlib.closing(loader)


def scaling(name, folder, scratch, arguments):
    with started(name, folder, CORES, scratch, workers=0) as loader:
        loader.start()  # Builds the index, and warms the page cache.
    one_core = None
    for cores in sorted({CORES, *(2**power for power in range(CORES.bit_length()))}):
        print(f"{name}: {cores} of {CORES} cores", file=sys.stderr)
        with started(name, folder, cores, scratch, workers=0) as loader:
            first_in_threads = loader.start()
        with started(name, folder, cores, scratch) as loader:
            first = loader.start()
            loader.turn(arguments.settle if cores > 1 else SHORT_SETTLING_SECONDS, 1)
            rates = [loader.turn(arguments.seconds, cores)[0] for _ in range(TURNS)]
            processes = loader.sum_over_tree(lambda _: 1)
        one_core = one_core or median(rates)
        yield (
            str(cores),
            f"{median(rates):,.0f}",
            report.spread(rates),
            f"{median(rates) / one_core:.2f}",
            str(processes),
            f"{loader.peak / 1e6:,.0f}",
            f"{first:.2f}",
            f"{first_in_threads:.2f}",
        )


def training(folder, arguments):
    """Dispatch is asynchronous, so time in `next` need not be the devices' loss. Whole runs are compared instead."""
    import jax
    import vit

    devices, mesh = jax.devices(), jax.sharding.Mesh(np.array(jax.devices()), ("data",))
    size = len(devices) * (arguments.batch or (CPU_BATCH if devices[0].platform == "cpu" else ACCELERATOR_BATCH))
    weights = jax.device_put(vit.initial(), jax.NamedSharding(mesh, jax.P()))

    def loading(**options):
        ds, sharding = photos.recipe(vg.open(folder)), jax.NamedSharding(mesh, jax.P("data"))
        return contextlib.closing(iter(vg.batches(ds, size, sharding=sharding, **options)))

    def seconds_a_step(batches, seconds):
        nonlocal weights
        start, losses, steps = time.perf_counter(), collections.deque(), 0
        while time.perf_counter() - start < seconds:
            batch = next(batches)
            weights, loss = vit.step(weights, batch["image"], batch["label"])
            losses.append(loss)
            steps += 1
            if len(losses) > STEPS_AHEAD:
                losses.popleft().block_until_ready()
        jax.block_until_ready(weights)
        return (time.perf_counter() - start) / steps

    with loading(workers=0) as batches:
        resident = itertools.repeat(next(batches))
    for _ in range(2):  # The first compiles.
        seconds_a_step(resident, SHORT_SETTLING_SECONDS)
    # No loader lives during a resident run: it would take cores, and get ahead.
    before = seconds_a_step(resident, arguments.training_seconds / 2)
    with loading() as batches:
        seconds_a_step(batches, arguments.settle)
        fed = seconds_a_step(batches, arguments.training_seconds)
    after = seconds_a_step(resident, arguments.training_seconds / 2)
    return {
        "Devices": f"{len(devices)} x {devices[0].device_kind}",
        "Global batch": str(size),
        "Resident, ms a step: before; after": f"{before * 1e3:,.1f}; {after * 1e3:,.1f}",
        "Fed, ms a step": f"{fed * 1e3:,.1f}",
        "Fed, photos/s": f"{size / fed:,.0f}",
        "Waits for input": f"{1 - (before + after) / 2 / fed:.1%}",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="as for compare.py")
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=WORKLOADS, help="none: only training")
    parser.add_argument("--seconds", type=float, default=1.5, help="timed seconds a turn")
    parser.add_argument("--settle", type=float, default=SETTLING_SECONDS, help="seconds before the timing")
    parser.add_argument("--training-seconds", type=float, default=15, help="0 leaves training out")
    parser.add_argument("--batch", type=int, help="photos for each device in training")
    arguments = parser.parse_args()
    if min(arguments.seconds, arguments.settle) <= 0:
        parser.error("--seconds and --settle must be positive")
    titles = "Cores", "Items/s", "Range", "Speed-up", "Processes", "Peak MB", "First batch, s", "With `workers=0`"
    print(f"{report.machine()}.")
    with scratch_folder() as scratch:
        data = data_of([*arguments.workloads, "photos"], arguments.data, scratch)
        for name in arguments.workloads:
            folder, origin = data[name]
            table = report.table(titles, scaling(name, folder, scratch, arguments))
            print(f"\n### {report.heading(name)}\n\nOn {origin}.\n\n{table}", flush=True)
        if arguments.training_seconds > 0:
            folder, origin = data["photos"]
            row = training(folder, arguments)
            print(f"\n### Training ViT-S/16\n\nOn {origin}.\n\n{report.table(row, [row.values()])}")


if __name__ == "__main__":
    child(*sys.argv[2:]) if sys.argv[1:2] == ["--child"] else main()
