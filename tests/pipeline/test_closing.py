"""Closing, dropping, forking and interrupting an iterator."""

import contextlib
import gc
import os
import signal
import subprocess
import sys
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


@pytest.mark.slow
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


FORKING = """
import os, sys, grain, numpy as np, viewgrain as vg
ds = grain.MapDataset.range(10**6).map(lambda i: np.full(20_000, i))

def child(iterator, batch, parent_has_closed, leave):
    try:
        next(iterator)
    except RuntimeError as error:
        assert "forked" in str(error) and "start_step=1" in str(error)
    else:
        raise AssertionError("There was no error.")
    assert (next(iter(vg.batches(ds, 1, shard=(0, 1), start_step=7, workers=0)))["data"] == 7).all()
    if leave:
        iterator.close()
    else:
        os.read(parent_has_closed, 1)
        assert (batch["data"] == 1000).all()
    sys.exit()

for workers in 0, 1:
    iterator = iter(vg.batches(ds[1000:], 1, shard=(0, 1), threads=2, workers=workers))
    batch, (reading, writing) = next(iterator), os.pipe()
    leaving, staying = (os.fork() or child(iterator, batch, reading, leave) for leave in (True, False))
    del batch
    assert os.waitpid(leaving, 0)[1] == 0
    assert all((next(iterator)["data"] == 1000 + step).all() for step in range(1, 40))
    assert iterator.stats()["worker_restarts"] == 0
    iterator.close()
    os.write(writing, b"!")
    assert os.waitpid(staying, 0)[1] == 0
"""


@pytest.mark.slow
def test_a_fork_gets_an_error_from_next_and_keeps_its_batch():
    result = subprocess.run([sys.executable, "-c", FORKING], capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr


# The user's loop is interrupted in `next` or in its own body. Forks share the imports, which take most of the time.
STUCK = """
import contextlib, os, signal, sys, time, grain, jax, viewgrain as vg
signal.signal(signal.SIGINT, signal.default_int_handler)
vg.batches
for workers, sharded, ending in eval(sys.argv[1]):
    if not (child := os.fork()):
        break
    print("status", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
else:
    sys.exit()

def stick(i):
    if i == 1:
        os.write(1, b"stuck\\n")
        time.sleep(9999)
    return i

sharding = jax.sharding.SingleDeviceSharding(jax.devices()[0]) if sharded else None
batches = vg.batches(grain.MapDataset.range(99).map(stick), 1, workers=workers, threads=2, sharding=sharding)
with contextlib.closing(iter(batches)) if ending == "closing" else contextlib.nullcontext(iter(batches)) as iterator:
    next(iterator)
    os.write(1, b"%d\\n" % os.getpid())
    while ending != "next":
        time.sleep(0.1)  # One long sleep would miss a signal that comes just before it.
    next(iterator)
"""


def test_a_signal_that_does_not_wake_the_main_thread_still_interrupts_next():
    """It may reach another thread, or come just before the wait begins."""
    is_waiting, is_interrupted, was_in_time = threading.Event(), threading.Event(), []

    def stick(i):
        if i == 1 and is_waiting.wait(20):
            time.sleep(0.1)
            signal.pthread_kill(threading.get_ident(), signal.SIGUSR1)
            was_in_time.append(is_interrupted.wait(20))
        return i

    usual = signal.signal(signal.SIGUSR1, lambda *_: is_interrupted.set())
    try:
        with contextlib.closing(iter(vg.batches(grain.MapDataset.range(2).map(stick), 1, workers=0, threads=2))) as it:
            next(it)
            is_waiting.set()
            next(it)
    finally:
        signal.signal(signal.SIGUSR1, usual)
    assert was_in_time == [True]


@pytest.mark.slow
def test_one_ctrl_c_ends_a_program_whose_step_is_stuck():
    """Workers with a sharding are in test_workers.py."""
    cases = [(0, False, "next"), (0, True, "next"), (1, False, "next"), (0, True, "closing"), (0, False, "exit")]
    command = [sys.executable, "-c", STUCK, repr(cases)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, process_group=0) as program:
        watchdog = threading.Timer(240, os.killpg, (program.pid, signal.SIGKILL))
        watchdog.start()
        try:
            for case in cases:
                pid, stuck = sorted(program.stdout.readline() for _ in range(2))
                assert stuck == "stuck\n", case
                os.kill(int(pid), signal.SIGINT)
                assert program.stdout.readline() == f"status {-signal.SIGINT}\n", case
        except BaseException:
            os.killpg(program.pid, signal.SIGKILL)
            raise
        finally:
            watchdog.cancel()
