import contextlib
import itertools
import mmap
import os
import signal
import subprocess
import sys
import threading
import time
import types

import cv2
import grain
import nbclient
import nbformat
import numpy as np
import psutil
import pytest

import viewgrain as vg
from support import settled, take, write_files
from viewgrain.pipeline.loading import gauge, parallel, shared_memory, workers
from viewgrain.processes import machine


def filled(size):
    """Element i is an array of i, with the process that made it."""
    return grain.MapDataset.range(2**50).map(lambda i: {"x": np.full(size(i), i, np.int32), "pid": os.getpid()})


def assert_is_step(batch, step):
    assert (batch["x"] == 2 * step + np.arange(2)[:, None]).all()


def ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.slow
def test_a_killed_worker_is_replaced_and_no_batch_is_lost_repeated_or_overwritten(caplog):
    # The third batch outgrows its slot and its pipe, so a worker may be killed in the middle of a message.
    iterator = iter(vg.batches(filled(lambda i: 300_000 if i // 2 % 3 == 2 else 20_000), 2, workers=2, threads=2))
    kept = [next(iterator) for _ in range(4)]
    os.kill(kept[0]["pid"][0], signal.SIGKILL)
    for step in range(4, 60):
        assert_is_step(batch := next(iterator), step)
        kept += [batch] * (step % 2 == 0 or step > 30)
    first, last = ({int(pid) for batch in some for pid in batch["pid"]} for some in (kept[:4], kept[-9:]))
    assert (len(last), first - last) == (2, {kept[0]["pid"][0]})
    processes = list(map(psutil.Process, last))
    assert iterator.stats()["worker_restarts"] == caplog.text.count("signal 9") == 1
    del iterator
    assert all(map(ended, processes))
    for batch, step in zip(kept, [*range(4), *range(4, 31, 2), *range(31, 60)], strict=True):
        assert_is_step(batch, step)
    assert kept[0]["x"].flags.writeable


@pytest.mark.slow
def test_restarts_are_bounded(tmp_path):
    def crash(i):
        (tmp_path / str(os.getpid())).touch()
        return os._exit(3) if i == 4 and os.getpid() != parent else i

    parent = os.getpid()
    iterator = iter(vg.batches(grain.MapDataset.range(9).map(crash), 2, workers=1, threads=1))
    assert [next(iterator)["data"].tolist() for _ in range(2)] == [[0, 1], [2, 3]]
    with pytest.raises(RuntimeError, match=r"exited \(3\) before it gave step 2.*restarted 3 times"):
        next(iterator)
    assert len({path.name for path in tmp_path.iterdir()} - {str(parent)}) == 4
    assert iterator.get_state()["step"] == 2


@pytest.mark.slow
def test_a_workers_error_arrives_with_its_traceback():
    def halve(i):
        return 1 // (2 - i)

    with pytest.raises(ZeroDivisionError) as caught:
        take(vg.batches(grain.MapDataset.range(4).map(halve), 2, workers=1))
    assert "in halve" in str(caught.value.__cause__)


def test_a_dataset_that_does_not_pickle_gets_threads_unless_workers_were_asked_for(large_host, caplog):
    lock = threading.Lock()
    ds = filled(lambda i: 10).map(lambda sample: lock.locked() or sample)
    assert makers(ds) == {os.getpid()}
    assert "does not pickle" in caplog.text
    with pytest.raises(TypeError, match="workers=0"):
        take(vg.batches(ds, 2, workers=1), 1)


def makers(ds, **options):
    """The processes that make the later batches, once workers have had their chance."""
    batches = settled(vg.batches(ds, 2, **options), 24)
    for step, batch in enumerate(batches):
        assert_is_step(batch, step)
    assert set(batches[0]["pid"][1:]) == {os.getpid()}
    return {int(batch["pid"][1]) for batch in batches[-6:]}


def workers_alive():
    return [child for child in psutil.Process().children() if "run_worker" in " ".join(child.cmdline())]


@pytest.mark.slow
def test_threads_give_the_first_batches_and_workers_take_over(large_host, caplog):
    # The first sample is the same everywhere, as it must be for workers to be kept.
    ds = grain.MapDataset.range(2**50).map(lambda i: {"x": np.full(20_000, i), "pid": i and os.getpid()})
    assert len(makers(ds) - {os.getpid()}) == 2
    assert (caplog.text, workers_alive()) == ("", [])


def test_threads_stay_where_workers_would_not_help(large_host, monkeypatch):
    ds = filled(lambda i: 10)
    monkeypatch.setattr(parallel, "Workers", lambda *_: pytest.fail("Workers were started."))
    assert makers(ds, workers=0) == makers(ds[:60]) == {os.getpid()}
    monkeypatch.setattr(machine, "usable_cores", lambda: 4)
    assert makers(ds) == {os.getpid()}


@pytest.mark.parametrize(
    ("spells", "is_queue"),
    [
        ([(0.9, 1.3)] * 4, True),
        ([(0.9, 1.3)] * 3 + [(0.9, 1.9), (0.9, 1.3)], False),
        ([(0.9, 1.9)] * 9, False),  # The cores are busy.
        ([(0.9, 0.3)] * 9, False),  # The threads wait for storage.
        ([(0.01, 1.3)] * 9, False),  # The input keeps up.
    ],
)
def test_the_gauge_needs_a_waiting_loop_and_idle_cores(spells, is_queue, monkeypatch):
    now = {"perf_counter": 0.0, "process_time": 0.0}
    monkeypatch.setattr(gauge, "time", types.SimpleNamespace(**{name: lambda name=name: now[name] for name in now}))
    monkeypatch.setattr(gauge, "_SPELLS", 4)
    two_cores, verdicts = gauge.Gauge(2), []
    for waiting, busy in spells:
        now.update(perf_counter=now["perf_counter"] + 1, process_time=now["process_time"] + busy)
        verdicts.append(two_cores.shows_a_queue(now["perf_counter"] - waiting))
    assert verdicts == [False] * (len(spells) - 1) + [is_queue]


@pytest.mark.slow
def test_on_few_cores_workers_take_over_once_the_gauge_asks(monkeypatch, caplog):
    verdicts = itertools.chain([False] * 5, itertools.repeat(True))
    monkeypatch.setattr(machine, "usable_cores", lambda: 2)
    monkeypatch.setattr(gauge.Gauge, "shows_a_queue", lambda *_: next(verdicts))
    ds = grain.MapDataset.range(2**50).map(lambda i: {"x": i, "pid": i % 2 and os.getpid()})
    with contextlib.closing(iter(vg.batches(ds, 2))) as batches:
        for step, batch in enumerate(batches):
            assert batch["x"].tolist() == [2 * step, 2 * step + 1]
            if batch["pid"][1] != os.getpid():
                break
            assert not caplog.text
            time.sleep(0.01)
    assert (step > 5, workers_alive()) == (True, [])


@pytest.mark.slow
def test_threads_go_on_if_a_worker_cannot_import_a_step(large_host, monkeypatch, caplog):
    module = sys.modules["made_by_hand"] = type(sys)("made_by_hand")
    exec("def same(sample): return sample", vars(module))
    ds = filled(lambda i: 10).map(module.same)
    assert makers(ds) == {os.getpid()}
    assert workers_alive() == []
    monkeypatch.setattr(parallel, "Workers", lambda *_: pytest.fail("Workers were started again."))
    assert makers(ds) == {os.getpid()}
    assert len(caplog.records) == caplog.text.count("No module named 'made_by_hand'") == 1


def test_threads_go_on_if_workers_cannot_start(large_host, monkeypatch, caplog, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "no python"))
    assert makers(filled(lambda i: 10)) == {os.getpid()}
    assert "could not be started" in caplog.text


@pytest.mark.slow
def test_closing_ends_workers_that_are_still_starting(large_host, caplog):
    iterator = iter(vg.batches(filled(lambda i: 10), 2))
    next(iterator)
    while not workers_alive():
        time.sleep(0.01)
    iterator.close()
    assert (workers_alive(), caplog.text) == ([], "")


@pytest.mark.slow
def test_workers_share_each_large_batch_and_few_are_in_flight(monkeypatch):
    begun, begin = [], workers.Workers._begin
    monkeypatch.setattr(workers.Workers, "_begin", lambda *given: begun.append(given[1]) or begin(*given))
    iterator = iter(vg.batches(filled(lambda i: 2**17), 16, workers=2, threads=4))
    for step in range(5):
        batch = next(iterator)
        assert (batch["x"] == 16 * step + np.arange(16)[:, None]).all()
        assert len(set(batch["pid"])) == 2
        assert len(begun) - (step + 1) == 4
    iterator.close()


@pytest.mark.slow
def test_processes_with_a_shard_divide_the_machine():
    script = "import sys, grain, viewgrain as vg\n"
    script += (
        "print((batches := vg.batches(grain.MapDataset.range(99), 11, shard=(4, 11)))._sharers(), flush=True); input()"
    )
    batches = vg.batches(grain.MapDataset.range(99), 11, shard=(0, 11))
    assert batches._sharers() == 1
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        assert (int(other.stdout.readline()), batches._sharers()) == (2, 2)
        other.kill()
    assert batches._sharers() == 1


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It counts the threads in /proc.")
def test_libraries_start_no_threads_of_their_own_in_workers(monkeypatch, tmp_path):
    def native_threads():
        np.ones((300, 300)) @ np.ones((300, 300))
        cv2.resize(np.ones((900, 900), np.float32), (2000, 2000))
        return len(os.listdir("/proc/self/task")) - threading.active_count()

    class Records:
        def __len__(self):
            return 1

        def __getitem__(self, index):
            return {"native": native_threads(), "pid": os.getpid()}

    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "8")
    environment = dict(os.environ)
    (batch,) = take(vg.batches(grain.MapDataset.source(Records()), 1, workers=1))
    record = vg.convert(Records(), tmp_path / "out", workers=1)[0]
    assert os.getpid() not in (batch["pid"], record["pid"])
    assert (batch["native"], record["native"]) == (0, 0)
    assert os.environ == environment


@pytest.mark.skipif(not hasattr(mmap, "MADV_REMOVE"), reason="Pages are not given back here.")
def test_closing_works_where_pages_cannot_be_given_back(monkeypatch):
    monkeypatch.setattr(mmap, "MADV_REMOVE", 12345)  # The kernel refuses it, as gVisor does the real one.
    arena, theirs = shared_memory.Arena(3), np.arange(2**14)
    form = ((("x",), (), theirs.dtype),)
    arena.make_room(theirs.nbytes)
    arena.take()
    memory = shared_memory.Mapped(arena.file.fileno())(slot := arena.take())
    shared_memory.laid_out(memory, form, len(theirs))["x",][:] = theirs
    ours = arena.unpack(slot, form, len(theirs))["x",]
    arena.close()
    assert arena.file.closed
    assert (ours == theirs).all()


def test_data_too_large_to_copy_to_workers_gets_threads(large_host, monkeypatch, caplog):
    monkeypatch.setattr(machine, "usable_memory", lambda: 2**24)
    assert settled(vg.batches(grain.MapDataset.source(np.arange(2**18)), 2), 1)[0]["data"].tolist() == [0, 1]
    assert "it holds over 1,048,576 bytes" in caplog.text


STUCK = """
import os, signal, time, grain, jax, numpy as np, viewgrain as vg
signal.signal(signal.SIGINT, signal.default_int_handler)
ds = grain.MapDataset.range(99).map(lambda i: time.sleep(999 * (i > 1)) or {"x": np.ones(10**5), "pid": os.getpid()})
for batch in vg.batches(ds, 2, workers=1, sharding=jax.sharding.SingleDeviceSharding(jax.devices()[0])):
    print(batch["pid"][0], flush=True)
"""


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_ending_the_parent_leaves_no_process_and_no_shared_memory(number):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with psutil.Popen([sys.executable, "-c", STUCK], process_group=0, **pipes) as parent:
        try:
            worker = psutil.Process(int(parent.stdout.readline()))
            assert parent.children(recursive=True) == [worker]
            if sys.platform == "linux":  # Memory with no name cannot be left behind, nor fill a small /dev/shm.
                paths = {part.path.split()[0] for process in (parent, worker) for part in process.memory_maps()}
                assert {path for path in paths if path.startswith(("/dev/shm", "/memfd:v"))} == {"/memfd:viewgrain"}
            (os.killpg if number == signal.SIGINT else os.kill)(parent.pid, number)
            errors = parent.communicate(timeout=120)[1]  # The worker holds the same pipes.
        finally:
            if parent.poll() is None:
                parent.kill()
    assert errors.count("Traceback") == (number == signal.SIGINT)
    deadline = time.monotonic() + 60
    while not ended(worker):
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.slow
def test_workers_run_a_transform_that_a_notebook_defines(tmp_path):
    cells = [
        "import dataclasses, os, grain, viewgrain as vg",
        "@dataclasses.dataclass(frozen=True)\nclass Add(grain.transforms.Map):\n"
        "    def map(self, i): return {'x': i + AMOUNT, 'pid': os.getpid()}",
        "AMOUNT = 10\nbatches = list(vg.batches(vg.stream(range(4), [Add()], train=False), 2, workers=1))",
        "[(batch['x'].tolist(), int(batch['pid'][0]) != os.getpid()) for batch in batches]",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    nbclient.NotebookClient(notebook, timeout=240, startup_timeout=240).execute(cwd=tmp_path)
    assert notebook.cells[-1].outputs[0]["data"]["text/plain"] == "[([10, 11], True), ([12, 13], True)]"


@pytest.mark.parametrize(
    ("given", "cores", "facts", "plan"),
    [
        ((None, None), 1, {}, (0, 1, 1)),
        ((None, None), 2, {}, (2, 1, 1)),
        ((0, None), 2, {}, (0, 2, 1)),
        ((None, None), 4, {}, (4, 1, 2)),
        ((0, None), 4, {}, (0, 4, 2)),
        ((None, None), 7, {}, (4, 2, 4)),
        ((None, None), 240, {}, (120, 2, 120)),
        ((None, None), 240, {"workers_fit": 40}, (40, 6, 120)),
        ((None, None), 240, {"workers_fit": 1}, (0, 8, 4)),
        ((None, None), 96, {"samples": 4096}, (0, 8, 4)),
        ((None, None), 96, {"rereads": True}, (12, 8, 48)),
        ((None, 8), 96, {}, (12, 8, 48)),
        ((None, 0), 96, {}, (0, 0, 1)),
        ((0, None), 96, {}, (0, 8, 4)),
        ((16, None), 96, {}, (16, 6, 48)),
        ((0, None), 2, {"remote_rows": 32}, (0, 8, 1)),
        ((None, None), 8, {"remote_rows": 256}, (4, 4, 4)),
        ((0, None), 2, {"remote_rows": 1}, (0, 32, 1)),
        ((0, 1), 2, {"remote_rows": 1}, (0, 1, 1)),
    ],
)
def test_the_default_split_fits_the_machine(given, cores, facts, plan):
    assert parallel.choose(*given, cores=cores, **facts) == plan


@pytest.mark.parametrize(
    ("groups", "files", "cores", "memory"),
    [
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, 64, None),
        ("0::/", {"cpu.max": "250000 100000", "memory.max": "4096"}, 3, 4096),
        ("0::/", {"cpu.max": "9000000 100000"}, 64, None),
        ("0::/job/task", {"job/cpu.max": "8 1", "job/task/cpu.max": "12 1", "job/memory.max": "512"}, 8, 512),
        (
            "3:memory:/docker/a\n2:cpu,cpuacct:/docker/a",
            {"cpu/cpu.cfs_quota_us": "600\n", "cpu/cpu.cfs_period_us": "100\n", "memory/memory.limit_in_bytes": "99"},
            6,
            99,
        ),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 64, None),
    ],
)
def test_affinity_and_container_limits_are_respected(tmp_path, monkeypatch, groups, files, cores, memory):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)), raising=False)
    write_files(tmp_path, {"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{name}": files[name] for name in files})
    assert machine.usable_cores(tmp_path) == cores
    assert machine.usable_memory(tmp_path) == (memory or psutil.virtual_memory().total)
