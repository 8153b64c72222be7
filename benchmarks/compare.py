"""viewgrain and its peers in turn on the same files and cores. Run it on an idle machine: `make bench`."""

import argparse
import json
import statistics
import subprocess
import sys
import time
from importlib.metadata import version

import numpy as np
import pairs
import photos

WORKLOADS = {"photos": photos, "pairs": pairs}
WARM_UP_SECONDS = 3


def measure(workload, name, folder, seconds):
    make, package = workload.LOADERS[name]
    batches = make(folder)
    workload.check(np.asarray(next(batches)))
    for duration in (WARM_UP_SECONDS, seconds):  # Only the second round counts; the first drains any head start.
        start, count = time.perf_counter(), 0
        while time.perf_counter() - start < duration:
            count += len(next(batches))
        rate = count / (time.perf_counter() - start)
    batches.close()
    return {"rate": rate, "version": f"{package} {version(package)}"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=list(WORKLOADS))
    parser.add_argument("folder")
    parser.add_argument("--peers", help="a Python that has benchmarks/peers.txt installed")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=8, help="timed seconds a run")
    parser.add_argument("--only", help="run this one loader here, and print its rate as JSON")
    arguments = parser.parse_args()
    workload = WORKLOADS[arguments.workload]
    if arguments.only:
        print(json.dumps(measure(workload, arguments.only, arguments.folder, arguments.seconds)))
        return
    if not arguments.peers:
        parser.error("--peers is needed")

    runs = {name: [] for name in workload.LOADERS}
    ours = [name for name in runs if name.startswith("viewgrain")]
    for _ in range(arguments.rounds):
        for name, results in runs.items():
            command = [sys.executable if name in ours else arguments.peers, *sys.argv, "--only", name]
            results.append(json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout))

    rates = {name: [run["rate"] for run in results] for name, results in runs.items()}
    medians = {name: statistics.median(values) for name, values in rates.items()}
    print(f"{workload.CORES} cores, {arguments.rounds} rounds of {arguments.seconds:g} s\n")
    print("| Loader | Version | Items/s, median | Range | viewgrain's lead |\n|---|---|---|---|---|")
    for name, values in rates.items():
        leads = "" if name in ours else "; ".join(f"{medians[our] / medians[name]:.2f}" for our in ours)
        spread = f"{min(values):,.0f} to {max(values):,.0f}"
        print(f"| {name} | {runs[name][0]['version']} | {medians[name]:,.0f} | {spread} | {leads} |")


if __name__ == "__main__":
    main()
