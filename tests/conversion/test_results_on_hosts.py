"""Two real JAX processes on loopback write one results file. Run as a script, this is one of them."""

import functools
import os
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import grain
import jax
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import viewgrain as vg
from viewgrain.conversion import coco_results, results_file


def prediction(index):
    ids = {"scene_id": 1, "im_id": index // 3, "obj_id": 5, "index": index, "score": index / 16, "time": index / 4}
    return ids | {"rotation": np.eye(3) * (index + 1), "translation": np.array([0, index, 0.5])}


def predictions(**options):
    return vg.batches(grain.MapDataset.range(11).map(prediction), 4, workers=0, **options)


@functools.cache
def photos():
    def record(index):
        triangle = [[index, 2, 30, 4, 12, 20]]
        objects = vg.Instances([[index, 2, 30, 20]] * 2, [index, 0], masks=[triangle] * 2)
        image = np.random.default_rng(index).integers(0, 256, (24, 32 + index, 3), np.uint8)
        return vg.View(image=vg.Image(image), instances=objects, image_id=2**40 + index)

    return list(map(record, range(11)))


def detections(**options):
    ds = vg.recipes.detection(photos(), 48, max_instances=4, masks=True, train=False)
    return (batch | {"scores": batch["is_instance"]} for batch in vg.batches(ds, 8, workers=0, **options))


def host(address, rank):
    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    sharding = jax.NamedSharding(Mesh(jax.devices(), ("data",)), P("data"))
    alone = list(predictions(shard=(0, 1)))
    for name, batches in {
        "own rows": predictions(),
        "global arrays": predictions(sharding=sharding),
        "all rows on both": [batch | {"score": batch["score"] + rank} for batch in alone],
        "no index": [{key: value for key, value in batch.items() if key != "index"} for batch in alone],
        "all rows on one": alone if rank else [],
    }.items():
        assert vg.write_bop_results(f"{name} {rank}.csv", batches) == 11

    crossed = Mesh(np.reshape(jax.devices(), (2, 2)), ("model", "data"))
    by_row = jax.NamedSharding(crossed, P("data"))
    for name, options in {
        "own rows": {},
        "global arrays": {"sharding": sharding},
        "microbatches": {"sharding": sharding, "microbatches": 2},
        "model across hosts": {"sharding": by_row},
        "masks cut between hosts": {"sharding": {"image": by_row, "masks": by_row.update(spec=P("data", "model"))}},
        "masks cut within hosts": {"sharding": {"index": by_row, "masks": by_row.update(spec=P("model", "data"))}},
    }.items():
        with (
            mock.patch.object(coco_results, "encode_rle", wraps=coco_results.encode_rle) as encode,
            mock.patch.object(results_file, "_replace", wraps=results_file._replace) as replace,
            mock.patch.object(results_file, "_BYTES_AT_ONCE", 1000),
            jax.transfer_guard("disallow"),
        ):
            assert vg.write_coco_results(f"{name}.json", photos(), detections(**options)) == 22
        assert 8 <= encode.call_count <= 14
        assert replace.call_count == 1 - rank
        Path(f"{name} seen by {rank}.json").write_text(Path(f"{name}.json").read_text())

    spoilt = (
        batch | {"scores": np.where(batch["index"][:, None] == 5, np.nan, batch["scores"])} for batch in detections()
    )
    with pytest.raises(ValueError, match="scores of record 5 are not finite"):
        vg.write_coco_results("own rows.json", photos(), spoilt)
    with pytest.raises((OSError, ValueError), match="No such file"):
        vg.write_bop_results("absent/results.csv", alone)


@pytest.mark.slow
def test_two_hosts_write_what_one_alone_would(tmp_path):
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
    poses, objects = ([path.read_text() for path in tmp_path.glob(pattern)] for pattern in ("*.csv", "*.json"))
    assert vg.write_bop_results(tmp_path / "alone.csv", predictions()) == 11
    assert poses == [(tmp_path / "alone.csv").read_text()] * 10
    assert vg.write_coco_results(tmp_path / "alone.json", photos(), detections()) == 22
    assert objects == [(tmp_path / "alone.json").read_text()] * 18
    assert not list(tmp_path.glob("*.tmp"))


if __name__ == "__main__":
    host(sys.argv[1], int(sys.argv[2]))
