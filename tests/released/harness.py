"""Runs a case, and writes and reads its recording. The releases run this too, so it uses only their names."""

import contextlib
import itertools
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

import viewgrain as vg

# One grey level after each normalisation. ImageNet's is that of the channel with the finest steps.
UNIT, SIGNED, IMAGENET = 1 / 255, 2 / 255, 1 / 255 / 0.229
LATE_STEP = 10**6 + 3


class Case(NamedTuple):
    """One batch is taken, then the state, then the other batches."""

    make: Callable
    batch_size: int
    batch_count: int
    start_step: int
    resampled: Mapping[str, float]  # The keys of pictures that need not be exact, and one grey level in each.
    options: Mapping[str, object]  # For `vg.batches`.

    def at(self, start_step, **options):
        return self._replace(start_step=start_step, options=options)


def training(make, batch_size=3, batch_count=2, **resampled):
    return Case(make, batch_size, batch_count, LATE_STEP, resampled, {})


def evaluation(make, batch_size=3, batch_count=2, **resampled):
    return Case(make, batch_size, batch_count, 0, resampled, {})


def flattened(batch):
    arrays = {}
    for key, value in batch.items():
        inner = flattened(value) if isinstance(value, Mapping) else {"": value}
        arrays |= {f"{key}.{name}".rstrip("."): np.array(array) for name, array in inner.items()}
    # NumPy's files have no bfloat16, so the key says it.
    halves = [key for key, array in arrays.items() if array.dtype.name == "bfloat16"]
    return {f"{key}_bfloat16": arrays.pop(key).astype(np.float32) for key in halves} | arrays


def first_batch_and_state(case):
    batches = vg.batches(case.make(), case.batch_size, start_step=case.start_step, threads=0, workers=0, **case.options)
    with contextlib.closing(iter(batches)) as iterator:
        return flattened(next(iterator)), iterator.get_state()


def batches_after(case, state):
    with contextlib.closing(iter(vg.batches(case.make(), case.batch_size, workers=0, **case.options))) as iterator:
        iterator.set_state(state)
        return [flattened(batch) for batch in itertools.islice(iterator, case.batch_count - 1)]


class Release(NamedTuple):
    """A case's file has the batches' arrays stacked by key. If their shapes differ, batch n's is `key@n`."""

    folder: Path
    cases: Mapping[str, Case]

    def states(self):
        return json.loads((self.folder / "states.json").read_text())

    def batches(self, name):
        batches = [{} for _ in range(self.cases[name].batch_count)]
        with np.load(self.folder / f"batches/{name}.npz") as stored:
            for entry, arrays in stored.items():
                key, _, number = entry.partition("@")
                for batch, array in [(batches[int(number)], arrays)] if number else zip(batches, arrays, strict=True):
                    batch[key] = array
        return batches

    def record(self):
        (self.folder / "batches").mkdir(parents=True, exist_ok=True)
        states = self.states() if (self.folder / "states.json").exists() else {}
        for name, case in self.cases.items():
            if name in states:
                continue
            first, states[name] = first_batch_and_state(case)
            batches, entries = [first, *batches_after(case, states[name])], {}
            assert len(batches) == case.batch_count, name
            for key in first:
                arrays = [batch[key] for batch in batches]
                if len({array.shape for array in arrays}) == 1:
                    entries[key] = np.stack(arrays, casting="no")
                else:
                    entries |= {f"{key}@{number}": array for number, array in enumerate(arrays)}
            np.savez_compressed(self.folder / f"batches/{name}.npz", **entries)
            (self.folder / "states.json").write_text(json.dumps(states, indent=1) + "\n")
