"""One host of a real two-process JAX job on loopback. It saves what it sees in the current folder."""

import json
import os
import re
import sys
import time
from pathlib import Path
from unittest import mock

import grain
import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import viewgrain as vg
from viewgrain.pipeline.batches import BatchIterator

PAGE = Path(__file__).parents[1] / "docs/multi_host.md"


def whole(batch):
    return multihost_utils.process_allgather(batch, tiled=True)


def refusal(action):
    try:
        action()
    except ValueError as error:
        return str(error)


def join(rank):
    address = os.environ["COORDINATOR"]
    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )


def bucketed(source, train):
    return vg.recipes.diffusion(source, [(8, 16), (12, 12), (16, 8)], normalize=None, train=train)


def meshes(rank):
    join(rank)
    devices = np.array(jax.devices())
    crossed = Mesh(devices.reshape(2, 2), ("model", "data"))
    shardings = {
        "data parallel": NamedSharding(Mesh(devices, ("data",)), P("data")),
        "reversed": NamedSharding(Mesh(devices[::-1], ("data",)), P("data")),
        "interleaved": NamedSharding(Mesh(devices[[0, 2, 1, 3]], ("data",)), P("data")),
        "model across hosts": NamedSharding(crossed, P("data")),
        "height across hosts": NamedSharding(crossed, P("data", "model")),
        "by key": {"image": NamedSharding(crossed, P("model", "data")), "label": NamedSharding(crossed, P())},
    }
    source = vg.open("photos")
    ds = vg.recipes.classification(source, size=24)
    seen = {"local": next(iter(vg.batches(ds, 8, start_step=2)))["image"].tolist(), "meshes": {}}
    for name, sharding in shardings.items():
        read = []
        watched = grain.MapDataset.range(24).map(lambda position, read=read: read.append(position) or ds[position])
        (batch,) = vg.batches(watched, 8, sharding=sharding, start_step=2)
        arrays = {key: value.tolist() for key, value in whole(batch).items()}
        seen["meshes"][name] = {"rows": [position - 16 for position in read], "batch": arrays}

    one_record = vg.recipes.classification([source[5]], size=24, train=False)
    evaluation = vg.batches(one_record, 4, sharding=shardings["reversed"])
    seen["evaluation"] = [whole(batch)["valid"].tolist() for batch in evaluation]

    cut = vg.batches(ds, 8, sharding=shardings["interleaved"], microbatches=2, start_step=2)
    stacked = vg.batches(ds, 4, sharding=shardings["reversed"], start_step=4).batch(2)
    seen["microbatches"] = [whole(next(iter(each)))["index"].tolist() for each in (cut, stacked)]

    seen["buckets"] = [
        {key: value.tolist() for key, value in whole(batch).items()}
        for train in (True, False)
        for batch in vg.batches(bucketed(source, train), 4, sharding=shardings["interleaved"], epochs=1 + train)
    ]

    with jax.set_mesh(jax.make_mesh((4,), ("data",))), jax.transfer_guard("disallow"):
        iterator = iter(batches := vg.batches(ds, 8))
        next(iter(vg.batches(ds, 8, sharding=shardings["data parallel"], microbatches=2).batch(2)))
    seen["sharers"] = batches._sharers()
    own_seed = vg.recipes.classification(source, size=24, seed=rank)
    seen["refusals"] = [
        refusal(lambda: vg.batches(own_seed, 8, sharding=shardings["reversed"])),
        refusal(lambda: vg.batches(vg.recipes.classification(vg.open("photos", first=23 - rank), size=24), 8)),
        refusal(lambda: iterator.set_state(iterator.get_state() | {"step": 5 * rank})),
        refusal(lambda: iterator.set_state(iterator.get_state())),
    ]
    if rank:  # Neither may wait for the other host.
        next(iter(vg.batches(own_seed, 8, shard=(0, 1))))
        next(iter(vg.batches(own_seed, 8, sharding=jax.sharding.SingleDeviceSharding(jax.local_devices()[0]))))
    Path(f"{rank}.json").write_text(json.dumps(seen))
    multihost_utils.sync_global_devices("done")
    jax.distributed.shutdown()


def run_example(after_batch):
    """Runs the page's example as it stands, and gives its variables."""
    deliver = BatchIterator.__next__

    def watched(iterator):
        after_batch(whole(batch := deliver(iterator)))
        return batch

    variables = {}
    with mock.patch.object(BatchIterator, "__next__", watched):
        exec(re.search(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1], variables)
    variables["iterator"].close()
    return variables


def example(rank):
    """Stands still at its eighth batch, to be killed."""
    seen = []

    def after_batch(batch):
        seen.append(batch["image"])
        if len(seen) == 8:
            np.save(f"{rank}.npy", seen)
            Path(f"{rank}.waiting").touch()
            time.sleep(600)

    run_example(after_batch)


def encode_photos(destination, before_batch, **options):
    encoder = jax.jit(lambda images: {"moments": (images[:, ::4, ::4] * 3).astype("bfloat16")})

    def function(batch):
        before_batch(batch["index"][0])
        return encoder(batch["image"])

    ds = vg.recipes.diffusion(vg.open("photos", xflip=True), 16, train=False)
    return vg.precompute(ds, function, destination, 4, shard_size=4, progress=False, **options)


def precompute(rank):
    """Of 12 shards, the second host finishes two of its own, and stands still to be killed."""

    def before_batch(index):
        if index == 36:
            Path(f"{rank}.waiting").touch()
            time.sleep(600)

    join(rank)
    jax.devices()
    encode_photos("both", before_batch)
    os._exit(0)  # JAX's own exit waits for the other host.


if __name__ == "__main__":
    {"meshes": meshes, "example": example, "precompute": precompute}[sys.argv[1]](int(os.environ["RANK"]))
