"""What limits a large host: the share of a sample's time that holds the GIL, and the parent's cost in worker mode."""

import argparse
import importlib
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
from common import converted
from compare import data_of

import viewgrain as vg

RECIPES = {
    "photos": vg.recipes.classification,
    "pairs": lambda source: vg.recipes.multiview(source, 128, 224, True, channels_first=True),
    "pose": lambda source: vg.recipes.pose(source, bgr=True, channels_first=True),
    "latents": lambda source: vg.recipes.latents(source, channels_first=True),
    "objects": lambda source: vg.recipes.objects(source, channels_first=True),
}
SECONDS, SAMPLES_A_SECOND = 8, 500


def gil_share(ds, batch, scratch):
    """py-spy looks at this process at random times, while it loads in one thread."""
    batches, counts = iter(vg.batches(ds, batch, threads=0, workers=0)), []
    next(batches)
    for only in (["--gil"], ["--idle"]):
        command = [Path(sys.executable).with_name("py-spy"), "record", "-p", os.getpid(), "-o", scratch / "stacks"]
        command += ["-d", SECONDS, "-r", SAMPLES_A_SECOND, "-f", "raw", "--nonblocking", *only]
        with subprocess.Popen(map(str, command), stdout=subprocess.PIPE, text=True) as spy:
            while spy.poll() is None:
                next(batches)
            assert spy.returncode == 0, "py-spy needs the right to read this process."
            # A look fails when the stack changes under it, which is to say while Python runs.
            failed = int(re.search(r"Errors: (\d+)", spy.stdout.read())[1])
        stacks = (scratch / "stacks").read_text().splitlines()
        counts.append(failed + sum(int(line.rsplit(" ", 1)[1]) for line in stacks if "gil_share" in line))
    return counts[0] / counts[1]


def parent_seconds(ds, batch, sharding):
    """The CPU time of this process for each batch that workers make."""
    batches = iter(vg.batches(ds, batch, workers=2, threads=1, sharding=sharding))
    for _ in range(24):  # Until every slot of the shared memory has been used.
        next(batches)
    start, cpu, count = time.perf_counter(), time.process_time(), 0
    while time.perf_counter() - start < SECONDS / 4:
        next(batches)
        count += 1
    seconds = (time.process_time() - cpu) / count
    batches.close()
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="as for compare.py")
    parser.add_argument("--workloads", nargs="+", choices=list(RECIPES), default=list(RECIPES))
    arguments = parser.parse_args()
    sharding = jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("data",)), jax.P("data"))
    titles = "Workload", "Holds the GIL", "Batch", "Parent's ms a batch: NumPy; sharded", "Predicted ceiling, items/s"
    print("|", " | ".join(titles), "|\n" + "|---" * len(titles) + "|")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(BENCH_SCRATCH=scratch, VIEWGRAIN_CACHE=f"{scratch}/cache")
        for name in arguments.workloads:
            folder, batch = data_of([name], arguments.data, Path(scratch))[name][0], importlib.import_module(name).BATCH
            sources = {name: vg.open(folder)}
            if name in ("pairs", "pose"):
                sources[f"{name}, converted"] = converted(folder, name, codec="zstd")
            for title, source in sources.items():
                ds = RECIPES[name](source)
                share = gil_share(ds, batch, Path(scratch))
                plain, sharded = (parent_seconds(ds, batch, each) for each in (None, sharding))
                cells = (
                    title,
                    f"{share:.0%}",
                    batch,
                    f"{plain * 1e3:.2f}; {sharded * 1e3:.2f}",
                    f"{batch / sharded:,.0f}",
                )
                print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
