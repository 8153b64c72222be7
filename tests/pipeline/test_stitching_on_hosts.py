"""Two real JAX processes on loopback stitch windows that they share. Run as a script, this is one of them."""

import os
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest

import viewgrain as vg


def host(address, rank):
    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    masks = [np.random.default_rng(0).integers(0, 4, size, np.uint8) for size in [(20, 45), (9, 12), (31, 17)]]
    source = [{"image": np.dstack([mask] * 3), "mask": mask} for mask in masks]
    ds = vg.recipes.segmentation(source, 16, base_size=None, train=False)
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("data",)), jax.sharding.PartitionSpec("data"))
    predict = jax.jit(lambda image: jax.nn.one_hot(image[..., 0], 4))
    batches = (each | {"logits": predict(each["image"])} for each in vg.batches(ds, 4, sharding=sharding, workers=0))
    for picture, mask in zip(vg.stitch(batches), masks, strict=True):
        np.testing.assert_array_equal(picture["logits"], np.eye(4)[mask])


@pytest.mark.slow
def test_each_host_gets_every_picture():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    environment["JAX_NUM_CPU_DEVICES"] = "2"
    hosts = [subprocess.Popen([sys.executable, __file__, address, rank], env=environment) for rank in "01"]
    try:
        assert [each.wait(240) for each in hosts] == [0, 0]
    finally:
        for each in hosts:
            each.kill()


if __name__ == "__main__":
    host(sys.argv[1], int(sys.argv[2]))
