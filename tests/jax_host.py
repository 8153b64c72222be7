"""One host of a real two-process JAX job on loopback. It saves the global batches that it assembles."""

import sys

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import viewgrain as vg


def main(address, rank, folder, output):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address,
        2,
        int(rank),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
        initialization_timeout=120,
    )
    devices = np.array(jax.devices())
    shardings = {
        "data parallel": NamedSharding(Mesh(devices, ("data",)), P("data")),
        "reversed": NamedSharding(Mesh(devices[::-1], ("data",)), P("data")),
        "interleaved": NamedSharding(Mesh(devices[[0, 2, 1, 3]], ("data",)), P("data")),
        "model across hosts": NamedSharding(Mesh(devices.reshape(2, 2), ("model", "data")), P("data", "model")),
    }
    ds = vg.recipes.classification(vg.open(folder), size=24)
    saved = {"local": next(iter(vg.batches(ds, 8, start_step=2)))["image"]}
    for name, sharding in shardings.items():
        batch = next(iter(vg.batches(ds, 8, sharding=sharding, start_step=2)))
        gather = jax.jit(lambda x: x, out_shardings=NamedSharding(sharding.mesh, P()))
        saved[name] = np.asarray(gather(batch["image"]))
    np.savez(output, **saved)
    multihost_utils.sync_global_devices("done")
    jax.distributed.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
