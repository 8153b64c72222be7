"""Steps that give another sample the second time, or in a worker."""

import dataclasses
import os
import random
import sys
import time

import grain
import jax.numpy as jnp
import numpy as np
import pytest

import viewgrain as vg
from support import settled, take
from viewgrain import transforms as T
from viewgrain.commands import bench, cli
from viewgrain.pipeline.loading import progress, trial
from viewgrain.pipeline.loading.loader import Loader

STEPS = """
import numpy as np, viewgrain as vg
SCALE = 1

def plain(i):
    return {"inputs": {"x": np.float32(i), "none": np.float32("nan")}}

def recipe(source):
    return vg.stream(range(1, 9), [scaled])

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
def test_a_setting_that_workers_miss_means_threads(steps, large_host, caplog):
    plain, scaled = (grain.MapDataset.range(2**50).map(step) for step in (steps.plain, steps.scaled))
    ds = vg.mix([plain, scaled], [3, 1])
    for _ in range(2):
        batch = settled(vg.batches(ds, 64, on_error="replace"), 12)[-1]
        assert batch["inputs"]["x"].tolist() == [ds[11 * 64 + row]["inputs"]["x"] for row in range(64)]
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
def test_bench_reports_a_step_that_is_not_repeatable(step):
    random.seed(1)
    report = bench.repeatability(vg.stream(range(4), [step], train=False), 2)
    assert "not repeatable: 'data'" in report
    assert "RandomMap" in report


@pytest.mark.slow
def test_an_unrepeatable_step_keeps_its_workers(large_host, caplog):
    ds = grain.MapDataset.range(10**6).map(lambda i: {"noise": random.random(), "pid": i and os.getpid()})
    assert os.getpid() not in settled(vg.batches(ds, 2), 24)[-1]["pid"]
    assert ["not repeatable: 'noise'" in message for message in caplog.messages] == [True]


def test_bench_reports_a_step_that_mixes_rows():
    class Reversing(T.BatchMap):
        def map_batch(self, batch):
            return {"x": batch["index"][::-1]}

    assert "mixes rows: 'x'" in bench.repeatability(vg.stream([{}] * 4, [Reversing()], train=False), 2)


@pytest.mark.slow
def test_bench_checks_a_recipe_of_the_users(steps, pictures, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for steps.SCALE, verdict in (
        (1, "the same each time"),
        (3, "'inputs/x' differs between this process and a worker"),
    ):
        assert not cli.main(["bench", str(pictures), "--recipe", "users_steps:recipe", "--seconds", "0.1"])
        assert verdict in capsys.readouterr().out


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
    rows = [trial.row_of(loader, *trial.probes(loader, 0)) for loader in loaders]
    assert (not trial.differing_paths(*rows)) == is_same


@pytest.mark.slow
def test_a_sample_that_fails_only_in_a_worker_means_threads(large_host, caplog):
    parent = os.getpid()
    ds = grain.MapDataset.range(10**6).map(lambda i: i // (os.getpid() == parent))
    assert settled(vg.batches(ds, 2), 24)[-1]["data"].tolist() == [46, 47]
    assert "a worker failed: ZeroDivisionError" in caplog.text


def test_threads_run_no_check_that_changes_the_data_or_the_global_generator():
    def lower(sample):
        sample["x"] -= 1
        return sample

    ds = vg.stream([{"x": np.array([10])} for _ in range(2000)], [lower], train=False)
    assert take(vg.batches(ds, 4, threads=1), 1)[0]["x"].ravel().tolist() == [9] * 4

    np.random.seed(0)  # noqa: NPY002
    noisy = vg.stream(range(2), [lambda _: np.random.rand()], train=False)  # noqa: NPY002
    drawn = take(vg.batches(noisy, 2, threads=1))[0]["data"]
    np.testing.assert_array_equal(drawn, np.random.RandomState(0).rand(2).astype(np.float32))
