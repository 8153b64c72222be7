"""The peak memory and the rate of `vg.precompute` on many small records, in all of its processes together."""

import argparse
import contextlib
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from compare import process_memory


def run(folder):
    import jax

    import viewgrain as vg

    weights = np.random.default_rng(0).normal(size=(4 * 4 * 3, 8)).astype(np.float32)

    @jax.jit
    def encode(batch):
        patches = batch["image"].reshape(-1, 8, 4, 8, 4, 3).swapaxes(2, 3).reshape(-1, 8, 8, 48)
        return {"moments": (patches @ weights).astype("bfloat16")}

    ds = vg.recipes.diffusion(vg.open(folder / "source"), 32, train=False)
    start = time.perf_counter()
    stored = vg.precompute(ds, encode, folder / "latents", 256, progress=False)
    print(f"{len(stored):,} records at {len(stored) / (time.perf_counter() - start):,.0f} a second.")


def write_source(folder, count):
    folder.mkdir()
    rng = np.random.default_rng(0)
    images = np.lib.format.open_memmap(folder / "images.npy", "w+", np.uint8, (count, 32, 32, 3))
    for part in np.array_split(images, 100):
        part[:] = rng.integers(0, 256, part.shape, np.uint8)
    images.flush()
    np.save(folder / "labels.npy", rng.integers(0, 10, count))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=200_000)
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.inside:
        return run(arguments.inside)
    with tempfile.TemporaryDirectory() as scratch:
        write_source(Path(scratch, "source"), arguments.records)
        environment = os.environ | {"JAX_PLATFORMS": "cpu", "VIEWGRAIN_CACHE": f"{scratch}/cache"}
        child, readings = psutil.Popen([sys.executable, __file__, "--inside", scratch], env=environment), []
        while child.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess, OSError):
                readings.append(sum(map(process_memory, (child, *child.children(recursive=True)))))
            time.sleep(0.1)
    peaks = ", ".join(f"{max(fifth) / 1e6:,.0f}" for fifth in np.array_split(readings, 5))
    print(f"The peak in each fifth of the run, in MB: {peaks}.")
    return child.returncode


if __name__ == "__main__":
    sys.exit(main())
