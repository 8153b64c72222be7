"""What one host pays for its first batch, among up to 256 hosts over 100 million records, at early and late steps."""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from scale import CLASSES, PICTURE

import viewgrain as vg

SHARDS, SHARD_RECORDS, ROWS, ROUNDS = 1000, 100_000, 64, 3
HOSTS, STEPS = (1, 16, 256), (0, 10**9)


class Pictures:
    def __len__(self):
        return SHARD_RECORDS

    def __getitem__(self, index):
        return vg.View(image=vg.Image(PICTURE), label=np.int32(index % CLASSES))


def write(folder):
    """A real ArrayRecord dataset, whose shards are links to one file."""
    vg.convert(Pictures(), folder, shard_size=SHARD_RECORDS)
    manifest = json.loads((folder / "manifest.json").read_text())
    (shard,) = manifest["shards"]
    shards = [shard | {"file": f"shard-{number:05d}.array_record"} for number in range(SHARDS)]
    for each in shards:
        os.link(folder / shard["file"], folder / each["file"])
    manifest |= {"records": SHARDS * SHARD_RECORDS, "shards": shards, "columns": {}}
    (folder / "manifest.json").write_text(json.dumps(manifest))


def first_batch(folder, host, hosts, step):
    ds = vg.recipes.classification(vg.open(folder))
    return next(iter(vg.batches(ds, ROWS * hosts, shard=(host, hosts), start_step=step)))


def measure(folder, hosts, step):
    """In a fresh process, as the last of the hosts."""
    assert all(getattr(vg, name) for name in ("open", "recipes", "batches"))  # Imports are not the question.
    start = time.perf_counter()
    first_batch(folder, int(hosts) - 1, int(hosts), int(step))
    print(json.dumps([time.perf_counter() - start, psutil.Process().memory_info().rss / 1e6]))


def main():
    with tempfile.TemporaryDirectory() as scratch:
        write(folder := Path(scratch, "data"))
        readings = {case: [] for case in itertools.product(HOSTS, STEPS)}
        for _, case in itertools.product(range(ROUNDS), readings):
            command = [sys.executable, __file__, folder, *map(str, case)]
            readings[case].append(json.loads(subprocess.check_output(command)))
    medians = {case: np.median(values, axis=0) for case, values in readings.items()}
    print(f"{SHARDS * SHARD_RECORDS:,} records, {ROWS} rows a host, medians of {ROUNDS} fresh processes.\n")
    print("| Hosts | Step | Open and first batch, s | Resident MB | Both, against the first row |\n" + "|---" * 5 + "|")
    for (hosts, step), (seconds, megabytes) in medians.items():
        ratios = medians[hosts, step] / medians[HOSTS[0], STEPS[0]]
        print(f"| {hosts} | {step:,} | {seconds:.2f} | {megabytes:.0f} | {ratios[0]:.2f}; {ratios[1]:.2f} |")


if __name__ == "__main__":
    measure(*sys.argv[1:]) if sys.argv[1:] else main()
