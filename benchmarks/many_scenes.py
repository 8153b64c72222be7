"""Time and memory to open pixelSplat's chunks, up to RealEstate10K's 70,000 scenes of 140 frames.

The pictures are tiny and the chunks are links to one file, so the disk's speed plays no part.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import chunks


def peak_megabytes():
    return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def measure(folder):
    from viewgrain.grain_sources import opening

    start = time.perf_counter()
    source = opening.open(folder, split="train")
    opened, memory = time.perf_counter() - start, peak_megabytes()

    import viewgrain as vg

    make, batches = vg.recipes.view_sets, vg.batches
    start = time.perf_counter()
    iterator = iter(batches(make(source, 8, 2, 4, gap=(25, 45), by_scene=True, usable_only=True), 16, workers=0))
    next(iterator)
    iterator.get_state()
    print(json.dumps([len(source), opened, memory, time.perf_counter() - start]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenes", type=int, nargs="+", default=[7_000, 70_000])
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        return measure(arguments.measure)
    print("| Scenes | Views | First open, s | Its peak, MB | Cached open, s | Its peak, MB | Batch and state, s |")
    print("|---" * 7 + "|")
    for scenes in arguments.scenes:
        with tempfile.TemporaryDirectory() as scratch:
            chunks.generate(folder := Path(scratch, "re10k"), scenes // chunks.SCENES_A_CHUNK, size=(9, 16))
            time.sleep(0.1)  # A file that has only just changed is never taken to be the cached one.
            command, variables = (
                [sys.executable, __file__, "--measure", folder],
                {"VIEWGRAIN_CACHE": f"{scratch}/cache"},
            )
            first, cached = (json.loads(subprocess.check_output(command, env=os.environ | variables)) for _ in range(2))
        figures = f"{first[1]:.0f} | {first[2]:,.0f} | {cached[1]:.2f} | {cached[2]:,.0f} | {cached[3]:.1f}"
        print(f"| {scenes:,} | {first[0]:,} | {figures} |", flush=True)
    return None


if __name__ == "__main__":
    main()
