"""Closing, dropping, forking and interrupting an iterator."""

import gc
import threading
import time

import cv2
import grain
import jax
import pytest

import viewgrain as vg

DEVICE = jax.sharding.SingleDeviceSharding(jax.devices()[0])


def threads_since(before):
    return [thread for thread in threading.enumerate() if thread not in before and thread.name == "viewgrain"]


@pytest.mark.parametrize("sharding", [None, DEVICE], ids=["host", "device"])
@pytest.mark.parametrize("ending", ["close", "drop", "restore"])
def test_no_step_runs_once_an_iterator_has_ended(ending, sharding):
    before, entered, running, seen = threading.enumerate(), threading.Event(), set(), []

    def slow(i):
        seen.append(i)
        if i >= 500:
            running.add(i)
            entered.set()
            time.sleep(0.1)
            running.remove(i)
        return i

    iterator = iter(vg.batches(grain.MapDataset.range(10**6).map(slow), 500, threads=2, workers=0, sharding=sharding))
    next(iterator)
    entered.wait()
    if ending == "close":
        iterator.close()
    elif ending == "restore":
        iterator.set_state(iterator.get_state())
    else:
        del iterator
    assert (running, threads_since(before)) == (set(), [])
    assert 999 not in seen  # The batch in progress was left unfinished.


def test_the_collector_may_drop_an_iterator_on_its_own_thread():
    before, unreachable, lock, collected = threading.enumerate(), threading.Event(), threading.Lock(), []

    def collect(i):
        if i:
            unreachable.wait()
            with lock:  # The other thread needs it, so waiting for that one would be a deadlock.
                collected.append(gc.collect())
        return i

    cycle = [iter(vg.batches(grain.MapDataset.range(10**6).map(collect), 1, threads=2, workers=0, sharding=DEVICE))]
    cycle.append(cycle)
    next(cycle[0])
    threads = threads_since(before)
    gc.disable()
    try:
        del cycle
        unreachable.set()
        for thread in threads:
            thread.join(60)
    finally:
        gc.enable()
    assert (len(threads), threads_since(before)) == (3, [])
    assert any(collected)


def test_loading_leaves_opencvs_threads_alone(pictures, monkeypatch):
    """Changing their number under a thread that is inside OpenCV kills the process."""
    calls = []
    monkeypatch.setattr(cv2, "setNumThreads", calls.append)
    ds = vg.recipes.diffusion(vg.open(pictures), 32)
    for _ in range(20):
        next(iter(vg.batches(ds, 4, workers=0)))
    assert calls == []
