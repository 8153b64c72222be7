"""What limits a large host: the share of a sample's time that holds the GIL, and the parent's cost in worker mode."""

import argparse
import ctypes
import importlib
import os
import signal
import subprocess
import time
from pathlib import Path

import jax
import report
from compare import DEFAULT_WORKLOADS, PEERS, data_of, scratch_folder
from runner import timed

import viewgrain as vg

WORKLOADS = [name for name in DEFAULT_WORKLOADS if hasattr(importlib.import_module(name), "recipe")]
SECONDS, LOOKS_A_SECOND, SETTLING_BATCHES = 2, 2000, 16
# A handler in Python would run only with the GIL. This one runs wherever the timer finds the thread.
SAMPLER = """
#include <signal.h>
int PyGILState_Check(void);
long counts[2];
static void look(int number) { counts[PyGILState_Check()]++; }
void install(void) { signal(SIGALRM, look); }
"""


def datasets(workload, folder):
    opened = getattr(workload, "opened", lambda folder, _: vg.open(folder))
    yield "", workload.recipe(source := opened(folder, False))
    if "viewgrain, views by gap" in workload.LOADERS:
        yield ", views by gap", workload.recipe(source, by_gap=True)
    if hasattr(workload, "opened"):
        yield ", converted", workload.recipe(opened(folder, True))


def install_sampler(library):
    """Its counts of looks without and with the GIL."""
    command = [os.environ.get("CC", "cc"), "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(command, input=SAMPLER, text=True, check=True)
    sampler = ctypes.CDLL(library)
    sampler.install()
    return (ctypes.c_long * 2).in_dll(sampler, "counts")


def gil_share(batches, counts):
    """`batches` must load in the main thread, which is where Linux delivers the timer's signal."""
    timed(batches, SECONDS / 4)
    counts[:] = 0, 0
    signal.setitimer(signal.ITIMER_REAL, 1 / LOOKS_A_SECOND, 1 / LOOKS_A_SECOND)
    timed(batches, SECONDS)
    signal.setitimer(signal.ITIMER_REAL, 0)
    return counts[1] / sum(counts)


def parent_seconds(batches):
    """The CPU time of this process for each item that workers make."""
    for _ in range(SETTLING_BATCHES):  # Until every slot of the shared memory has been used.
        next(batches)
    start, cpu = time.perf_counter(), time.process_time()
    rate = timed(batches, SECONDS / 2)
    busy = (time.process_time() - cpu) / (time.perf_counter() - start)
    batches.close()
    return busy / rate


def rows(names, data, scratch):
    counts = install_sampler(str(scratch / "sampler.so"))
    sharding = jax.NamedSharding(jax.make_mesh((1,), ("data",)), jax.P("data"))
    for name, (folder, _) in data_of(names, data, scratch).items():
        workload = importlib.import_module(name)
        for variant, ds in datasets(workload, folder):
            batch = workload.BATCH
            share = gil_share(iter(vg.batches(ds, batch, threads=0, workers=0)), counts)
            seconds = parent_seconds(iter(vg.batches(ds, batch, workers=2, threads=1, sharding=sharding)))
            yield name + variant, f"{share:.0%}", str(batch), f"{batch * seconds * 1e3:.2f}", f"{1 / seconds:,.0f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="as for compare.py")
    parser.add_argument("--environments", type=Path, default=PEERS, help="as for compare.py; a peer generates MOVi")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    arguments = parser.parse_args()
    titles = "Workload", "Holds the GIL", "Batch", "Main process's ms a sharded batch", "Predicted ceiling, items/s"
    with scratch_folder(arguments.environments) as scratch:
        print(report.table(titles, rows(arguments.workloads, arguments.data, scratch)))


if __name__ == "__main__":
    main()
