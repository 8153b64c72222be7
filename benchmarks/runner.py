"""One loader in its own process and environment. `compare.py` starts it, and gives it its turns."""

import importlib
import json
import os
import sys
import time
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path

import common
import numpy as np

SUMMARISED_BATCHES = 12
# tf.data tunes itself, and our workers may take over from threads after some seconds.
SETTLING_SECONDS, LONG_SETTLING_SECONDS = 2, 6
DRAINING_SECONDS = 0.3


def summary(workload, batches):
    """The mean and deviation of each array's channels, and its mean step between neighbours along a row."""
    comparable = getattr(workload, "comparable", lambda batch: {"output": np.asarray(batch).reshape(-1, 1)})
    parts = {}
    for _ in range(getattr(workload, "SUMMARISED_BATCHES", SUMMARISED_BATCHES)):
        for name, array in comparable(next(batches)).items():
            array = np.asarray(array, np.float32)
            channels = np.ascontiguousarray(array.reshape(-1, array.shape[-1]).T)
            detail = abs(np.diff(array, axis=2)).mean() if array.ndim == 4 else 0
            parts.setdefault(name, []).append((channels.mean(axis=1), (channels**2).mean(axis=1), detail))
    result = {}
    for name, rows in parts.items():
        mean, square, detail = (np.mean(column, axis=0, dtype=np.float64) for column in zip(*rows, strict=True))
        result[name] = {"mean": mean.tolist(), "std": np.sqrt(abs(square - mean**2)).tolist(), "detail": float(detail)}
    return result


def timed(batches, seconds, multiple=1):
    """Items a second, over a number of batches that is a multiple of `multiple`."""
    start, items = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds:
        for _ in range(multiple):
            batch = next(batches)
            items += len(next(iter(batch.values())) if isinstance(batch, Mapping) else batch)
    return items / elapsed


def open_replies():
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Libraries print.
    return replies


def serve(batches, facts, replies):
    print(json.dumps(facts), file=replies)
    for line in sys.stdin:
        print(json.dumps(timed(batches, *json.loads(line))), file=replies)


def main(workload_name, name, folder):
    replies = open_replies()
    start = time.perf_counter()
    workload = importlib.import_module(workload_name)
    make, package = common.contenders(workload)[name]
    batches = make(folder)
    first = next(batches)
    facts = {"first": time.perf_counter() - start - common.preparing_seconds}
    if name.startswith("release"):
        origin = Path(sys.modules["viewgrain"].__file__)
        assert origin.is_relative_to(sys.prefix), f"{origin} was imported in place of the release."
    if not name.startswith("floor"):
        workload.check(first if isinstance(first, Mapping) else np.asarray(first))
        start = time.perf_counter()
        facts["summary"] = summary(workload, batches)
        if name.startswith(("tf.data", "viewgrain")):
            timed(batches, LONG_SETTLING_SECONDS)
        else:  # The summary counts as settling, but what was loaded ahead meanwhile must be used up.
            timed(batches, max(SETTLING_SECONDS - (time.perf_counter() - start), DRAINING_SECONDS))
    del first
    serve(batches, facts | {"version": f"{package} {version(package)}"}, replies)


if __name__ == "__main__":
    main(*sys.argv[1:])
