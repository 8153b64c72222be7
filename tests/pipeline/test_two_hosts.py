import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
from jax_host import bucketed, encode_photos, run_example

import viewgrain as vg
from support import ROOT, read_files, take


@contextlib.contextmanager
def two_hosts(job, folder):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    environment |= {"COORDINATOR": address, "HOSTS": "2", "JAX_NUM_CPU_DEVICES": "2"}
    command = [sys.executable, ROOT / "tests/jax_host.py", job]
    hosts = [subprocess.Popen(command, cwd=folder, env=environment | {"RANK": rank}) for rank in "01"]
    try:
        yield hosts
    finally:
        for host in hosts:
            host.kill()
            host.wait()


@pytest.fixture(scope="module")
def seen(pictures, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hosts")
    shutil.copytree(pictures, folder / "photos")
    with two_hosts("meshes", folder) as hosts:
        assert [host.wait(240) for host in hosts] == [0, 0]
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1)]


@pytest.mark.slow
def test_two_jax_processes_assemble_the_batch_of_one_from_their_own_rows(pictures, seen):
    batch = take(vg.batches(vg.recipes.classification(vg.open(pictures), size=24), 8), 3)[2]
    expected = {key: value.tolist() for key, value in batch.items()}
    assert seen[0]["local"] + seen[1]["local"] == expected["image"]
    rows = {
        "data parallel": [[0, 1, 2, 3], [4, 5, 6, 7]],
        "reversed": [[4, 5, 6, 7], [0, 1, 2, 3]],
        "interleaved": [[0, 1, 4, 5], [2, 3, 6, 7]],
    } | dict.fromkeys(["model across hosts", "height across hosts", "by key"], [list(range(8))] * 2)
    for rank, host in enumerate(seen):
        assert host["meshes"] == {mesh: {"rows": rows[mesh][rank], "batch": expected} for mesh in rows}
        assert host["microbatches"] == [batch["index"].reshape(2, 4).tolist()] * 2


@pytest.mark.slow
def test_two_jax_processes_give_the_bucketed_batches_of_one(pictures, seen):
    runs = (vg.batches(bucketed(vg.open(pictures), train), 4, epochs=1 + train) for train in (True, False))
    expected = [{key: value.tolist() for key, value in batch.items()} for run in runs for batch in run]
    assert {np.shape(batch["image"])[1:3] for batch in expected} == {(8, 16), (12, 12), (16, 8)}
    assert seen[0]["buckets"] == seen[1]["buckets"] == expected


@pytest.mark.slow
def test_evaluation_with_fewer_records_than_hosts(seen):
    assert seen[0]["evaluation"] == seen[1]["evaluation"] == [[True, False, False, False]]


@pytest.mark.slow
def test_hosts_that_differ_all_fail_and_say_how(seen):
    assert seen[0]["refusals"] == seen[1]["refusals"]
    seed, data, step, same = seen[0]["refusals"]
    assert "seed is 0 on host 0 and 1 on host 1." in seed
    assert "records is 23" in data
    assert "step is 0 on host 0 and 5 on host 1." in step
    assert same is None


@pytest.mark.slow
def test_processes_on_one_machine_share_its_cores(seen):
    assert [host["sharers"] for host in seen] == [2, 2]


@pytest.mark.slow
def test_the_example_is_killed_on_two_hosts_and_goes_on_unbroken_on_one(pictures, scenes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(scenes, "renders")
    shutil.copytree(pictures, "photos")
    (tmp_path / "photos/bee/04.jpeg").write_bytes((pictures / "bee/04.jpeg").read_bytes()[:300])
    unbroken, resumed = [], []
    expected = run_example(lambda batch: unbroken.append(batch["image"]))
    shutil.rmtree("checkpoints")

    with two_hosts("example", tmp_path) as hosts:
        deadline = time.monotonic() + 240
        while not all(map(os.path.exists, ["0.waiting", "1.waiting", "checkpoints/5"])):
            assert time.monotonic() < deadline
            assert [host.poll() for host in hosts] == [None, None]
            time.sleep(0.1)
    actual = run_example(lambda batch: resumed.append(batch["image"]))

    for rank in (0, 1):
        np.testing.assert_array_equal(np.load(f"{rank}.npy"), unbroken[:8])
    np.testing.assert_array_equal(resumed, unbroken[5:])
    np.testing.assert_allclose(actual["params"]["w"], expected["params"]["w"], atol=1e-6)
    assert actual["iterator"].stats()["bad_records"] == expected["iterator"].stats()["bad_records"] == 1


@pytest.mark.slow
def test_precompute_on_two_hosts_survives_a_kill_and_writes_what_one_writes(pictures, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(pictures, "photos")
    with two_hosts("precompute", tmp_path) as hosts:
        deadline = time.monotonic() + 240
        while not all(map(os.path.exists, ["1.waiting", "both/.unfinished/shard-00005.json"])):
            assert time.monotonic() < deadline
            assert [host.poll() for host in hosts] == [None, None]
            time.sleep(0.1)
        hosts[1].kill()
        hosts[1].wait()
        assert not os.path.exists("both/manifest.json")
        # JAX lets no process join a running job, so this one takes the dead one's place by number.
        calls = []
        assert len(encode_photos("both", calls.append, shard=(1, 2))) == 23
        assert hosts[0].wait(240) == 0
    assert 3 < len(calls) <= 3 + 5
    encode_photos("one", lambda _: None)
    assert read_files(tmp_path / "both") == read_files(tmp_path / "one")
