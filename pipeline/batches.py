"""A dataset as this host's part of a resumable sequence of global batches."""

from __future__ import annotations

import atexit
import functools
import operator
import weakref
from collections.abc import Mapping
from typing import Any, Literal

import grain
from jax.sharding import Sharding

from viewgrain.pipeline import hosts, parallel
from viewgrain.pipeline.collate import Batch
from viewgrain.pipeline.fingerprint import fingerprint
from viewgrain.pipeline.loader import Loader

_STATE_VERSION = 1
_BATCHES_ON_DEVICE = 2


def batches(
    ds: grain.MapDataset[Any],
    global_batch_size: int,
    *,
    sharding: Sharding | None = None,
    shard: tuple[int, int] | None = None,
    start_step: int = 0,
    threads: int | None = None,
    workers: int | None = None,
    on_error: Literal["raise", "replace"] = "raise",
) -> grain.IterDataset[Batch]:
    """Batches `ds` so that row r at step n is element `n * global_batch_size + r`, on any topology.

    Only this host's rows are loaded. A batch is a dict of arrays with fixed shapes, of 32 bits at most.
    Its `valid` is false on the rows that pad the last batch of a finite dataset. The iterator's
    `get_state()` is plain JSON, and `set_state()` takes it on any number of hosts, workers and threads.

    Args:
        ds: A recipe's result, a `vg.stream`, or any `grain.MapDataset`. An element that is not a dict
            becomes the field `data`.
        global_batch_size: The rows of all hosts together.
        sharding: Gives global `jax.Array`s, prefetched to the devices. An array with fewer axes than the
            sharding names takes its leading ones.
        shard: Without `sharding`, batches are NumPy arrays: the contiguous block (index, count) of the
            rows. The default is this JAX process's.
        start_step: The first step. Starting late costs nothing.
        threads: Loading threads in each process; 0 loads in the caller's. The default suits the machine.
        workers: Worker processes; 0 for none. The default suits the machine.
        on_error: "raise" stops at a bad record. "replace" logs it and takes another, chosen by the seed
            and position alone; in a finite dataset its row is marked invalid instead.
    """
    if not isinstance(ds, grain.MapDataset):
        raise TypeError(
            f"Expected a grain.MapDataset, not a {type(ds).__name__}. Pass a source through a recipe or vg.stream."
        )
    batch_size = _at_least(1, "global_batch_size", global_batch_size)
    if sharding is not None and shard is not None:
        raise ValueError("Give sharding or shard, not both: the sharding decides this host's rows.")
    if on_error not in ("raise", "replace"):
        raise ValueError(f"on_error must be 'raise' or 'replace'; got {on_error!r}.")
    rows = hosts.rows_of_block(batch_size, shard) if sharding is None else hosts.rows_of_sharding(batch_size, sharding)
    return _Batches(
        Loader(ds, batch_size, rows, replace=on_error == "replace"),
        sharding,
        _at_least(0, "start_step", start_step),
        None if workers is None else _at_least(0, "workers", workers),
        None if threads is None else _at_least(0, "threads", threads),
    )


def _at_least(least: int, name: str, value: Any) -> int:
    if not hasattr(value, "__index__") or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}; got {value!r}.")
    return operator.index(value)


class _Batches(grain.IterDataset[Batch]):
    def __init__(
        self,
        loader: Loader,
        sharding: Sharding | None,
        start_step: int,
        workers: int | None,
        threads: int | None,
    ) -> None:
        super().__init__()
        self.loader, self.sharding, self.start_step = loader, sharding, start_step
        self.workers, self.threads = workers, threads

    @functools.cached_property
    def fingerprint(self) -> dict[str, Any]:
        return fingerprint(self.loader.dataset, self.loader.batch_size)

    def __iter__(self) -> _Iterator:
        return _Iterator(self)

    def __str__(self) -> str:
        return f"Batches(global_batch_size={self.loader.batch_size})"


class _Run(grain.DatasetIterator[Batch]):
    """The batches from one step on, in the form that Grain's prefetch thread takes."""

    def __init__(self, batches: _Batches, step: int) -> None:
        super().__init__()
        self._batches = batches
        self._loaded = parallel.run(batches.loader, step, batches.workers, batches.threads)

    def __next__(self) -> Batch:
        batch = next(self._loaded)
        sharding, loader = self._batches.sharding, self._batches.loader
        loader.report(batch)
        return batch if sharding is None else hosts.to_devices(batch, loader.batch_size, sharding)

    def get_state(self) -> dict[str, Any]:
        return {}

    def set_state(self, state: dict[str, Any]) -> None:
        raise ValueError("A run cannot be moved. Start another.")

    def close(self) -> None:
        if not self._loaded.gi_running:  # type: ignore[attr-defined]
            self._loaded.close()


class _Iterator(grain.DatasetIterator[Batch]):
    def __init__(self, batches: _Batches) -> None:
        super().__init__()
        self._batches, self._step = batches, batches.start_step
        self._run: grain.DatasetIterator[Batch] | None = None
        _iterators.add(self)

    def _running(self) -> grain.DatasetIterator[Batch]:
        self._assert_not_closed()
        if self._run is None:
            self._run = _Run(self._batches, self._step)
            if self._batches.sharding is not None and self._batches.threads != 0:
                self._run = grain.experimental.ThreadPrefetchDatasetIterator(self._run, _BATCHES_ON_DEVICE)
        return self._run

    def __next__(self) -> Batch:
        try:
            batch = next(self._running())
        except BaseException:
            # Grain would skip what failed. A new run starts at the same step, so nothing is lost.
            self._stop()
            raise
        self._step += 1
        return batch

    def start_prefetch(self) -> None:
        self._running().start_prefetch()

    def get_state(self) -> dict[str, Any]:
        return {"version": _STATE_VERSION, "step": self._step, "fingerprint": dict(self._batches.fingerprint)}

    def set_state(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping) or not {"version", "step", "fingerprint"} <= state.keys():
            raise ValueError("This is not the state of a vg.batches iterator. Pass what get_state() gave.")
        if state["version"] > _STATE_VERSION:
            raise ValueError(f"The state has version {state['version']}, which needs a newer viewgrain.")
        step, saved, present = (
            _at_least(0, "step", state["step"]),
            state["fingerprint"],
            self._batches.fingerprint,
        )
        changes = [f"{key} was {saved.get(key)} and is {now}" for key, now in present.items() if saved.get(key) != now]
        if changes:
            raise ValueError(
                f"The state is of another stream: {'; '.join(changes)}. "
                f"To go on regardless, pass start_step={step} to vg.batches."
            )
        self._stop()
        self._step = step

    def _stop(self) -> None:
        run, self._run = self._run, None
        if run is not None:
            run.close()

    def close(self) -> None:
        self._closed = True
        self._stop()

    def __str__(self) -> str:
        return f"BatchesIterator(step={self._step})"


_iterators: weakref.WeakSet[_Iterator] = weakref.WeakSet()


@atexit.register
def _close_iterators() -> None:
    """Grain's iterators print errors if they are still open when the interpreter takes modules apart."""
    for iterator in list(_iterators):
        iterator.close()
