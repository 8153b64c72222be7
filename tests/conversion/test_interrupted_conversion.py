"""Real processes: killed half-way, and kept off the accelerator."""

import contextlib
import os
import subprocess
import sys
import time

import jax
import psutil
import pytest

import viewgrain as vg
from support import FORMATS, ROOT, Gated, read_files, viewgrain
from viewgrain.processes.accelerator import cpu_only


def wait_for(condition):
    deadline = time.monotonic() + 180
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


@contextlib.contextmanager
def running(*arguments):
    paths = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    with subprocess.Popen([sys.executable, *map(str, arguments)], env=os.environ | {"PYTHONPATH": paths}) as process:
        try:
            yield process
        finally:
            process.kill()


def unbroken(tmp_path):
    vg.convert(Gated(tmp_path / "no gate"), tmp_path / "unbroken", shard_size=4, workers=0)
    return read_files(tmp_path / "unbroken")


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
def test_a_killed_conversion_leaves_no_process_and_resumes(tmp_path):
    gate, out = tmp_path / "gate", tmp_path / "out"
    gate.touch()
    script = tmp_path / "convert.py"  # With no __main__ guard, as users write them.
    script.write_text(f"""
import pathlib, support, viewgrain as vg
vg.convert(support.Gated(pathlib.Path({str(gate)!r})), {str(out)!r}, shard_size=4, workers=2)
""")
    with running(script) as process:
        wait_for(lambda: len(list(out.glob("*/shard-*.json"))) == 9)
        with pytest.raises(vg.DataError, match="another conversion"):
            vg.convert(Gated(gate), out)
        workers = psutil.Process(process.pid).children()
        process.kill()
    wait_for(lambda: all(map(is_gone, workers)))
    with pytest.raises(vg.DataError, match="did not finish"):
        vg.open(out)

    finished = {path.name: path.stat().st_mtime_ns for path in out.rglob("*.array_record")}
    gate.unlink()
    vg.convert(Gated(gate), out, shard_size=4, workers=0)
    assert len(finished) == 9
    assert finished.items() < {path.name: path.stat().st_mtime_ns for path in out.iterdir()}.items()
    assert read_files(out) == unbroken(tmp_path)


@pytest.mark.slow
def test_a_dask_cluster_survives_a_killed_worker(tmp_path):
    gate, address, script = tmp_path / "gate", tmp_path / "address", ROOT / "tests/loopback_dask.py"
    gate.touch()
    with contextlib.ExitStack() as stack:
        stack.enter_context(running(script, "scheduler", address))
        wait_for(address.exists)
        workers = {p.pid: p for p in (stack.enter_context(running(script, "worker", address)) for _ in range(2))}
        conversion = stack.enter_context(running(script, "convert", address, gate, tmp_path / "out"))
        waiting = wait_for(lambda: list(tmp_path.glob("waiting-*")) or conversion.poll())[0]
        workers[int(waiting.name.removeprefix("waiting-"))].kill()
        gate.unlink()
        assert conversion.wait(180) == 0
    assert read_files(tmp_path / "out") == unbroken(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
def test_a_full_disk_keeps_the_finished_shards(tmp_path, format):
    vg.convert([{"data": bytes(size)} for size in (10, 20, 900_000)], tmp_path / "in")
    arguments = (
        "convert",
        tmp_path / "in",
        tmp_path / "out",
        "--format",
        format,
        "--shard-size",
        1,
        "--workers",
        0,
        "--quiet",
    )
    limited = ["bash", "-c", 'ulimit -f 400; exec "$@"', "-", sys.executable, "-m", "viewgrain", *map(str, arguments)]
    failed = subprocess.run(limited, capture_output=True, text=True, timeout=300)
    assert (failed.returncode, failed.stderr.count("\n")) == (1, 1)
    assert "finished shards are kept" in failed.stderr
    finished = {path.name: path.stat().st_mtime_ns for path in (tmp_path / "out").rglob("shard-*-*")}
    assert viewgrain(*arguments).returncode == 0
    assert len(finished) == 2
    assert finished.items() < {path.name: path.stat().st_mtime_ns for path in (tmp_path / "out").iterdir()}.items()
    assert [len(view["data"]) for view in vg.open(tmp_path / "out")] == [10, 20, 900_000]


USES_JAX = """
import sys
import loopback_dask
from distributed.comm import inproc
import viewgrain as vg

class UsesJax:
    def __len__(self):
        return 4
    def __getitem__(self, index):
        return {"asked for": self.asked_for}
    def __setstate__(self, state):
        import jax
        self.asked_for = jax.config.jax_platforms

source = UsesJax()
source.asked_for = "not in a worker"
sys.addaudithook(loopback_dask.only_loopback)
inproc.global_manager._ip = "127.0.0.1"
options = {"scheduler": open(sys.argv[2]).read()} if sys.argv[2:] else {"workers": 1}
vg.convert(source, sys.argv[1], shard_size=2, **options)
"""


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["processes", "dask"])
def test_jax_is_asked_for_the_cpu_before_the_source_is_unpickled(tmp_path, monkeypatch, engine):
    monkeypatch.delenv("JAX_PLATFORMS")
    address = [tmp_path / "address"] if engine == "dask" else []
    with contextlib.ExitStack() as stack:
        for role in ("scheduler", "worker") if address else ():
            stack.enter_context(running(ROOT / "tests/loopback_dask.py", role, *address))
            wait_for(address[0].exists)
        assert stack.enter_context(running("-c", USES_JAX, tmp_path / "out", *address)).wait(180) == 0
    assert [record["asked for"] for record in vg.open(tmp_path / "out")] == ["cpu"] * 4


def test_a_borrowed_worker_gets_its_settings_back(monkeypatch):
    jax.devices()
    monkeypatch.delenv("JAX_PLATFORMS")
    jax.config.update("jax_platforms", "cuda")
    try:
        first, second = cpu_only(), cpu_only()
        first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
        assert (os.environ["JAX_PLATFORMS"], jax.config.jax_platforms) == ("cpu", "cpu")
        second.__exit__(None, None, None)
        assert (os.environ.get("JAX_PLATFORMS"), jax.config.jax_platforms) == (None, "cuda")
    finally:
        jax.config.update("jax_platforms", "cpu")
