"""viewgrain and its peers in turn on the same photos and cores. Run it on an idle machine: `make bench`."""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

from loaders import CORES, LOADERS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="class folders of photos")
    parser.add_argument("--peers", required=True, help="a Python that has benchmarks/peers.txt installed")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", default="8", help="timed seconds a run")
    arguments = parser.parse_args()

    runs = {name: [] for name in LOADERS}
    for _ in range(arguments.rounds):
        for name, results in runs.items():
            python = sys.executable if name == "viewgrain" else arguments.peers
            command = [python, Path(__file__).with_name("loaders.py"), name, arguments.folder, arguments.seconds]
            results.append(json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout))

    ours = statistics.median(run["rate"] for run in runs["viewgrain"])
    print(f"{CORES} cores, {arguments.rounds} rounds of {arguments.seconds} s\n")
    print("| Loader | Version | Images/s, median | Range | viewgrain's lead |\n|---|---|---|---|---|")
    for name, results in runs.items():
        rates = [run["rate"] for run in results]
        median, spread = statistics.median(rates), f"{min(rates):,.0f} to {max(rates):,.0f}"
        print(f"| {name} | {results[0]['version']} | {median:,.0f} | {spread} | {ours / median:.2f} |")


if __name__ == "__main__":
    main()
