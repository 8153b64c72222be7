"""viewgrain and its peers in turn on the same files and cores. Run it on an idle Linux machine: `make bench`.

A workload is a module with `LOADERS`, `TARGETS`, `check`, `generate` and perhaps `comparable` and `SLOWER`:
see `photos.py`.
Each loader whose name starts with "viewgrain" also runs on the last release, unless the workload sets `IS_NEW`.
"""

import argparse
import contextlib
import importlib
import json
import multiprocessing
import os
import re
import select
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import environments
import numpy as np
import psutil
import report
from common import CORES, contenders
from environments import Absent

HERE, PEERS = Path(__file__).parent, ".venv-peers"
# Each workload's data, under the data folder.
FOLDERS = {
    "photos": "photos",
    "adm": "photos",
    "buckets": "photos",
    "deit": "photos",
    "dino": "photos",
    "parquet": "photos",
    "detection": "coco",
    "segmentation": "ade20k/ADEChallengeData2016",
    "pairs": "gobjaverse",
    "view_sets": "gobjaverse",
    "chunks": "chunks",
    "point_maps": "scannet",
    "png_point_maps": "tum_rgbd",
    "pose": "bop_lmo",
    "latents": "latents",
    "objects": "multi_dsprites.hdf5",
    "movi": "movi",
    "containers": "photos",
}
DEFAULT_WORKLOADS = [name for name in FOLDERS if name != "containers"]
ENVIRONMENTS = {"nvidia-dali-cuda120": "dali", "tensorflow-cpu": "tensorflow", "ffcv": "ffcv"}
WARM_UP_SECONDS, PATIENCE_SECONDS = 0.25, 600
# Loaders draw their own samples, so outputs agree in distribution. The first two are in standard deviations.
MEAN_TOLERANCE, STD_TOLERANCE, DETAIL_TOLERANCE = 0.15, 0.15, 1.6
QUIET = {"NO_GCE_CHECK": "true", "TF_CPP_MIN_LOG_LEVEL": "2", "JAX_PLATFORMS": "cpu"}


class Loader:
    """A loader's process tree. Between its turns it is stopped, so it neither works ahead nor disturbs others."""

    def __init__(self, command, log, is_release=False):
        self.peak, self._log, variables = 0, log, os.environ | QUIET
        if is_release:  # It shares neither code, indexes nor conversions with us.
            variables |= {"BENCH_RELEASE": "1", "VIEWGRAIN_CACHE": f"{variables['BENCH_SCRATCH']}/release-cache"}
            variables.pop("PYTHONPATH", None)
        with open(log, "w") as errors:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                env=variables,
                process_group=0,
            )

    def start(self):
        facts = self._reply()
        self._signal(signal.SIGSTOP)
        return facts

    def turn(self, seconds, cores=CORES):
        """Items a second, and CPU seconds an item. Reading memory takes time, so it is done only around the timing."""
        self._signal(signal.SIGCONT)
        self._ask(WARM_UP_SECONDS)
        while not select.select([self._process.stdout], [], [], 0.1)[0]:
            self._note_memory()
        self._reply()
        cpu, start = self._cpu_seconds(), os.times().elapsed
        self._ask(seconds, cores)  # Workers deliver in bursts, so a turn has as many batches from each.
        rate = self._reply()
        busy_cores = (self._cpu_seconds() - cpu) / (os.times().elapsed - start)
        self._signal(signal.SIGSTOP)
        self._note_memory()
        return rate, busy_cores / rate

    def close(self):
        self._signal(signal.SIGKILL)
        self._process.wait()

    def _signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def _ask(self, *request):
        print(json.dumps(request), file=self._process.stdin, flush=True)

    def _reply(self):
        for _ in range(PATIENCE_SECONDS):
            if select.select([self._process.stdout], [], [], 1)[0]:
                if line := self._process.stdout.readline():
                    return json.loads(line)
                break
            if self._process.poll() is not None:  # Its workers may still hold the pipe open.
                break
        raise Absent(f"it failed ({environments.last_error(self._log.read_text())})")

    def sum_over_tree(self, measure):
        root, total = psutil.Process(self._process.pid), 0
        for process in (root, *root.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError, FileNotFoundError):  # It has ended.
                total += measure(process)
        return total

    def _cpu_seconds(self):
        return self.sum_over_tree(lambda process: sum(process.cpu_times()[:4]))

    def _note_memory(self):
        self.peak = max(self.peak, self.sum_over_tree(process_memory))


def process_memory(process):
    """Shared pages count once, and mapped files, such as libraries and databases, not at all."""
    text = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
    return 1024 * sum(map(int, re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", text)))


def differences(summary, reference):
    """The arrays in which a loader's output is not distributed like ours."""

    def agree(theirs, ours):
        mean, std = np.array(ours["mean"]), np.array(ours["std"])
        scale = std + 1e-3 * abs(mean) + 1e-6
        return (
            len(theirs["mean"]) == len(mean)
            and (abs(theirs["mean"] - mean) <= MEAN_TOLERANCE * scale).all()
            and (abs(theirs["std"] - std) <= STD_TOLERANCE * scale).all()
            and ours["detail"] / DETAIL_TOLERANCE <= theirs["detail"] <= ours["detail"] * DETAIL_TOLERANCE
        )

    return [name for name, ours in reference.items() if name not in summary or not agree(summary[name], ours)]


def python_for(title, package, root):
    if title.startswith(("viewgrain", "floor")):
        return sys.executable
    return environments.python_of(
        "release" if title.startswith("release") else ENVIRONMENTS.get(package, "torch"), root
    )


def compare(name, folder, arguments, result, save):
    workload, running, reference = importlib.import_module(name), {}, None
    rows = result["loaders"] = {}
    result["targets"] = workload.TARGETS
    with contextlib.ExitStack() as stack:
        for number, (title, (_, package)) in enumerate(contenders(workload).items()):
            if arguments.loaders and not re.search(arguments.loaders, title):
                continue
            if title in getattr(workload, "SLOWER", ()) and not arguments.every_peer:
                continue
            print(f"{name}: starting {title}", file=sys.stderr)
            try:
                command = [python_for(title, package, arguments.environments), HERE / "runner.py", name, title, folder]
                loader = Loader(command, arguments.out / f"logs/{name}-{number}.txt", title.startswith("release"))
                stack.callback(loader.close)
                rows[title], running[title] = loader.start() | {"rates": [], "cpu": []}, loader
                if title.startswith("release"):
                    rows[title]["version"] += f" at {environments.RELEASE[:7]}"
            except Absent as reason:
                rows[title] = {"absent": str(reason)}
            if "summary" in rows[title]:
                reference = reference or rows[title]["summary"]
                rows[title]["differs"] = differences(rows[title]["summary"], reference)
        for number in range(arguments.rounds):
            print(f"{name}: round {number + 1}", file=sys.stderr)
            for title, loader in list(running.items())[:: -1 if number % 2 else 1]:  # So that drift favours nobody.
                try:
                    rate, cpu = loader.turn(arguments.seconds)
                except Absent as reason:
                    rows[title] = {"absent": str(reason)}
                    running.pop(title).close()
                    continue
                rows[title]["rates"].append(rate)
                rows[title]["cpu"].append(cpu)
                rows[title]["peak"] = loader.peak
            save()


@contextlib.contextmanager
def scratch_folder(peers=PEERS):
    """A folder for all that a run writes, which the processes that it starts are told of."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(BENCH_SCRATCH=scratch, VIEWGRAIN_CACHE=f"{scratch}/cache")
        os.environ.update(BENCH_ENVIRONMENTS=str(peers), BENCH_PYTHON=sys.executable)
        yield Path(scratch)


def generate(name, folder):
    try:
        importlib.import_module(name).generate(folder)
    except Absent as reason:
        print(f"{name} is left out: a peer writes its data, and {reason}.", file=sys.stderr)


def data_of(names, data, scratch):
    """Each workload's folder, and a word on where it comes from. What `data` lacks is generated, on all cores."""
    given = {name for name in names if data and (data / FOLDERS[name]).exists()}
    folders = {name: (data if name in given else scratch / "generated") / FOLDERS[name] for name in names}
    writers = {folder: name for name, folder in reversed(folders.items()) if name not in given}
    (scratch / "generated").mkdir(exist_ok=True)
    with ProcessPoolExecutor(min(CORES, len(FOLDERS)), multiprocessing.get_context("spawn")) as pool:
        list(pool.map(generate, writers.values(), writers))
    origins = {name: f"`{FOLDERS[name]}`" if name in given else "generated data" for name in names}
    return {name: (folder, origins[name]) for name, folder in folders.items() if folder.exists()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    folders = ", ".join(dict.fromkeys(FOLDERS.values()))
    parser.add_argument("--data", type=Path, help=f"a folder that holds any of {folders}; the rest is generated")
    parser.add_argument("--workloads", nargs="+", choices=list(FOLDERS), default=DEFAULT_WORKLOADS)
    parser.add_argument("--loaders", help="run only those whose name matches this regular expression")
    parser.add_argument("--every-peer", action="store_true", help="also run the peers' slower variants")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.5, help="timed seconds a turn")
    parser.add_argument("--environments", type=Path, default=PEERS, help="where the peers are installed")
    parser.add_argument("--out", type=Path, default="bench-results", help="gets results.md, .json and .png")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or arguments.seconds <= 0:
        parser.error("--rounds and --seconds must be positive")
    (arguments.out / "logs").mkdir(parents=True, exist_ok=True)
    results = {"machine": report.machine(), "rounds": arguments.rounds, "seconds": arguments.seconds, "workloads": {}}

    def save():
        (arguments.out / "results.json").write_text(json.dumps(results, indent=1))
        (arguments.out / "results.md").write_text(report.markdown(results))

    os.environ.update(QUIET)
    with scratch_folder(arguments.environments) as scratch:
        for name, (folder, origin) in data_of(arguments.workloads, arguments.data, scratch).items():
            result = results["workloads"][name] = {"data": origin}
            if name == "containers":
                print("containers", file=sys.stderr)
                command = [sys.executable, HERE / "containers.py", folder, str(arguments.rounds)]
                result["containers"] = json.loads(subprocess.check_output(command))
            else:
                compare(name, folder, arguments, result, save)
            save()
    if results["workloads"]:
        report.plot(results, arguments.out / "results.png")
    print(report.markdown(results))
    return report.has_faults(results)


if __name__ == "__main__":
    sys.exit(main())
