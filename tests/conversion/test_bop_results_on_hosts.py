"""Two real JAX processes on loopback write one results file. Run as a script, this is one of them."""

import os
import socket
import subprocess
import sys

import grain
import jax
import numpy as np
import pytest

import viewgrain as vg


def prediction(index):
    ids = {"scene_id": 1, "im_id": index // 3, "obj_id": 5, "index": index, "score": index / 16, "time": index / 4}
    return ids | {"rotation": np.eye(3) * (index + 1), "translation": np.array([0, index, 0.5])}


def predictions(**options):
    return vg.batches(grain.MapDataset.range(11).map(prediction), 4, workers=0, **options)


def host(address, rank):
    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("data",)), jax.sharding.PartitionSpec("data"))
    alone = list(predictions(shard=(0, 1)))
    for name, batches in {
        "own rows": predictions(),
        "global arrays": predictions(sharding=sharding),
        "all rows on both": [batch | {"score": batch["score"] + rank} for batch in alone],
        "no index": [{key: value for key, value in batch.items() if key != "index"} for batch in alone],
        "all rows on one": alone if rank else [],
    }.items():
        assert vg.write_bop_results(f"{name} {rank}.csv", batches) == 11


@pytest.mark.slow
def test_each_host_writes_what_one_alone_would(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    environment["JAX_NUM_CPU_DEVICES"] = "2"
    hosts = [subprocess.Popen([sys.executable, __file__, address, n], cwd=tmp_path, env=environment) for n in "01"]
    try:
        assert [each.wait(240) for each in hosts] == [0, 0]
    finally:
        for each in hosts:
            each.kill()
    written = [path.read_text() for path in tmp_path.glob("*.csv")]
    assert vg.write_bop_results(tmp_path / "alone.csv", predictions()) == 11
    assert written == [(tmp_path / "alone.csv").read_text()] * 10


if __name__ == "__main__":
    host(sys.argv[1], int(sys.argv[2]))
