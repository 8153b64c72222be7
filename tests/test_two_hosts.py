import os
import socket
import subprocess
import sys

import numpy as np

import viewgrain as vg
from support import ROOT, take


def test_two_jax_processes_assemble_the_batch_of_one(pictures, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    command = [sys.executable, ROOT / "tests/jax_host.py", address]
    hosts = [subprocess.Popen([*command, str(i), pictures, tmp_path / f"{i}.npz"], env=environment) for i in (0, 1)]
    try:
        assert [host.wait(240) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()

    expected = take(vg.batches(vg.recipes.classification(vg.open(pictures), size=24), 8), 3)[2]["image"]
    for rank in (0, 1):
        saved = dict(np.load(tmp_path / f"{rank}.npz"))
        np.testing.assert_array_equal(saved.pop("local"), expected[4 * rank : 4 * rank + 4])
        assert len(saved) == 4
        for mesh, assembled in saved.items():
            np.testing.assert_array_equal(assembled, expected, mesh)
