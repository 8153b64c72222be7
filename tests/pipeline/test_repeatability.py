"""Steps that give another sample the second time, or in a worker."""

import dataclasses
import itertools
import random
import sys
import threading
import time

import grain
import jax.numpy as jnp
import numpy as np
import pytest

import viewgrain as vg
from support import take
from viewgrain.pipeline.loading import pickling, progress, repeatability
from viewgrain.pipeline.loading.loader import Loader
from viewgrain.processes import machine

STEPS = """
import numpy as np, viewgrain as vg
SCALE = 1

def plain(i):
    return {"inputs": {"x": np.float32(i), "none": np.float32("nan")}}

def scaled(i):
    if i == 0:
        raise vg.DataError("record 0", "it is bad", "Replace it.")
    return {"inputs": {"x": np.float32(i * SCALE), "none": np.float32("nan")}}
"""


@pytest.fixture(autouse=True)
def _nothing_said_yet(monkeypatch):
    monkeypatch.setattr(progress, "_warned", set())


@pytest.fixture
def steps(tmp_path, monkeypatch):
    """A module whose global is set at start-up."""
    (tmp_path / "users_steps.py").write_text(STEPS)
    monkeypatch.syspath_prepend(tmp_path)
    module = __import__("users_steps")
    module.SCALE = 3
    yield module
    del sys.modules["users_steps"]


@pytest.mark.slow
def test_a_setting_that_workers_miss_means_threads(steps, monkeypatch, caplog):
    monkeypatch.setattr(machine, "usable_cores", lambda: 2)
    monkeypatch.setattr(machine, "usable_memory", lambda: 2**36)
    monkeypatch.setattr(Loader, "holds_the_gil", lambda *_: True)
    plain, scaled = (grain.MapDataset.range(2**50).map(step) for step in (steps.plain, steps.scaled))
    ds = vg.mix([plain, scaled], [3, 1])
    for _ in range(2):
        (batch,) = take(vg.batches(ds, 64, on_error="replace"), 1)
        rows = [row for row in range(64) if row != list(ds.locate(np.arange(64))[0]).index(1)]
        assert batch["inputs"]["x"][rows].tolist() == [ds[row]["inputs"]["x"] for row in rows]
    (message,) = [message for message in caplog.messages if "bad record" not in message]
    assert all(words in message for words in ("in threads", "'inputs/x' differs", "argparse", "Pass the value"))


@pytest.mark.slow
def test_workers_that_were_asked_for_go_on_after_the_warning(steps, caplog):
    def add_noise(sample):
        return sample | {"a_noise": random.random()}

    ds = grain.MapDataset.range(1, 5).map(steps.scaled).map(add_noise)
    assert [batch["inputs"]["x"].tolist() for batch in take(vg.batches(ds, 2, workers=1))] == [[1, 2], [3, 4]]
    noise, setting = caplog.messages
    assert "not repeatable: 'a_noise'" in noise
    assert "as asked, although 'inputs/x' differs" in setting


@dataclasses.dataclass
class Counting:
    calls: int = 0

    def __call__(self, i):
        self.calls += 1
        return self.calls


@pytest.mark.parametrize(
    "step",
    [
        lambda i: np.random.rand(),  # noqa: NPY002
        lambda i: np.random.default_rng().random(3),
        lambda i: random.random() < 0.5,
        lambda i: float(time.perf_counter_ns()),
        Counting(),
    ],
    ids=["np.random", "no seed", "a coin", "time", "a counter"],
)
def test_a_step_that_is_not_repeatable_is_reported_once(step, caplog):
    random.seed(1)
    for _ in range(3):
        take(vg.batches(vg.stream(range(4), [step], train=False), 2))
    (message,) = caplog.messages
    assert "not repeatable: 'data'" in message
    assert "RandomMap" in message


def test_the_program_does_not_see_the_check():
    counting, seen, method = Counting(), [], Counting.__call__
    ds = vg.stream(range(4), [lambda i: seen.append(i) or i, counting], train=False)
    assert [batch["data"].tolist() for batch in take(vg.batches(ds, 2, threads=1))] == [[1, 2], [3, 4]]
    assert (seen, counting.calls, Counting.__call__) == ([0, 1, 2, 3], 4, method)


def test_what_is_not_checked(pictures, scenes, poses, caplog):
    lock, count = threading.Lock(), itertools.count()
    assert pickling.copy_of_user_code(vg.stream(range(4), [lambda i: lock.locked()])) is None
    assert pickling.copy_of_user_code(vg.recipes.classification(vg.open(pictures))) is None
    assert pickling.copy_of_user_code(vg.recipes.multiview(vg.open(scenes), novel_view=True)) is None
    assert pickling.copy_of_user_code(vg.recipes.pose(vg.open(poses, split="train"))) is None
    take(vg.batches(vg.stream(range(4), [lambda i: next(count)]), 2, threads=0), 1)
    assert "repeatable" not in caplog.text


RAMP = np.linspace(-1, 1, 1000, dtype=np.float32)
LEVELS = np.arange(1000).astype(np.uint8)


@pytest.mark.parametrize(
    ("ours", "theirs", "is_same"),
    [
        (RAMP, RAMP + np.float32(2e-7), True),
        (RAMP, RAMP.astype(float), True),
        (RAMP.astype(jnp.bfloat16), (RAMP * 1.004).astype(jnp.bfloat16), True),
        ([np.nan, np.inf, 1.0], [np.nan, np.inf, 1.0000001], True),
        (LEVELS, LEVELS - (LEVELS == 7), True),
        (RAMP, RAMP * (255 / 256), False),
        (RAMP * 1e-9, RAMP * 2e-9, False),
        (RAMP.astype(jnp.bfloat16), (RAMP * 2).astype(jnp.bfloat16), False),
        (RAMP, RAMP[1:], False),
        (RAMP, RAMP.astype(np.float16), False),
        ([np.inf, 1.0], [np.inf, 2.0], False),
        (np.nan, 1.0, False),
        (LEVELS, LEVELS | 1, False),
        (7, 8, False),
        (True, False, False),
        ({"a": 1}, {"a": 1, "b": 2}, False),
    ],
)
def test_rounding_is_no_difference(ours, theirs, is_same):
    loaders = [Loader(grain.MapDataset.source([value]), 1, np.arange(1), replace=False) for value in (ours, theirs)]
    samples = [repeatability.first_samples(loader, 0)[0] for loader in loaders]
    assert (repeatability.difference(loaders[0].dataset, *samples) is None) == is_same


def test_a_sample_that_fails_only_in_a_worker_is_a_difference():
    loaders = [
        Loader(grain.MapDataset.range(1).map(step), 1, np.arange(1), replace=False) for step in (int, lambda i: 1 // i)
    ]
    ours, theirs = (repeatability.first_samples(loader, 0)[0] for loader in loaders)
    assert "fails in a worker (ZeroDivisionError" in repeatability.difference(loaders[0].dataset, ours, theirs)
    assert repeatability.difference(loaders[1].dataset, theirs, theirs) is None


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_the_checks_change_neither_the_data_nor_the_global_generator(workers, caplog):
    def lower(sample):
        sample["x"] -= 1
        return sample

    ds = vg.stream([{"x": np.array([10])} for _ in range(2000)], [lower], train=False)
    assert take(vg.batches(ds, 4, workers=workers, threads=1), 1)[0]["x"].ravel().tolist() == [9] * 4
    assert "not repeatable" not in caplog.text
    np.random.seed(0)  # noqa: NPY002
    noisy = vg.stream(range(2), [lambda _: np.random.rand()], train=False)  # noqa: NPY002
    drawn = take(vg.batches(noisy, 2, threads=1))[0]["data"]
    np.testing.assert_array_equal(drawn, np.random.RandomState(0).rand(2).astype(np.float32))
