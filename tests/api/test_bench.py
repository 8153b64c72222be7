import os
import re
import signal
import time

import pytest

import viewgrain as vg
from viewgrain import transforms as T
from viewgrain.commands import bench
from viewgrain.core import native
from viewgrain.core.warp import Warp


@pytest.mark.slow
def test_the_report_names_the_stages_and_the_slowest(scenes, capsys):
    bench.run(vg.open(scenes), None, 4, 0.3)
    report = capsys.readouterr().out
    assert report.startswith("multiview: 36 records, batches of 4")
    stages = {name: float(ms) for name, ms in re.findall(r"  (\w+) +([\d.]+) ms", report)}
    assert stages.pop("total") == pytest.approx(sum(stages.values()), abs=0.01)
    assert list(stages) == ["read", "decode", "transform", "batch"]
    assert stages[re.search(r"slowest stage is (\w+)\. \w", report)[1]] == max(stages.values())
    assert re.search(r"[1-9][\d,]* samples/s", report)
    with pytest.raises(ValueError, match=r"no recipe 'camera_vectors'.*classification"):
        bench.run(vg.open(scenes), "camera_vectors", None, 1)


@pytest.mark.parametrize("stage", ["read", "decode", "transform"])
def test_a_stall_is_charged_to_its_stage(pictures, stage, monkeypatch):
    """The clock moves only during the stall, so the machine's load plays no part."""
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def stalling(function):
        def stalled(*arguments, **options):
            clock[0] += 0.25
            if callable(signal.getsignal(signal.SIGALRM)):
                signal.raise_signal(signal.SIGALRM)
            return function(*arguments, **options)

        return stalled

    source = vg.open(pictures)
    ds = vg.stream(source, [T.Resize(8), T.Render()], order=[0])  # A PNG, which is read inside Resize.
    module, name = {
        "read": (os, "fstat"),
        "decode": (native.library, "vg_run"),
        "transform": (Warp, "resize"),
    }[stage]
    monkeypatch.setattr(module, name, stalling(getattr(module, name)))
    # A clock that never moves would otherwise keep the profile going for ever.
    stages, _ = bench.time_by_stage(vg.stream([0] * 20, [lambda _: ds[0]], train=False), 2, 1)
    assert stages.pop(stage) >= 0.25
    assert not any(stages.values())
