"""Resident memory while 20,000 photos go to sharded JAX batches with default settings."""

import sys

import jax
import numpy as np
import psutil
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import viewgrain as vg

BATCH, SAMPLES, READINGS = 64, 20_000, 5


def resident_megabytes():
    process = psutil.Process()
    return sum(each.memory_info().rss for each in [process, *process.children(recursive=True)]) / 1e6


def main(folder):
    sharding = NamedSharding(Mesh(np.array(jax.devices()), ("data",)), PartitionSpec("data"))
    batches = iter(vg.batches(vg.recipes.classification(vg.open(folder)), BATCH, sharding=sharding))
    steps = -(-SAMPLES // BATCH // READINGS)
    print("| Samples | Resident MB, median | Peak |\n|---|---|---|")
    for part in range(1, READINGS + 1):
        readings = [resident_megabytes() for _ in zip(range(steps), batches, strict=False)]
        print(f"| {part * steps * BATCH:,} | {np.median(readings):.0f} | {max(readings):.0f} |")


if __name__ == "__main__":
    main(sys.argv[1])
