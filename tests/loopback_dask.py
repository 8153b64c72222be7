"""Runs Dask's scheduler or a worker, or a conversion on them, with no way to reach anything but loopback."""

import asyncio
import sys
from pathlib import Path

import distributed
from distributed.comm import inproc

import viewgrain as vg
from support import Gated


def only_loopback(event, arguments):
    if event in ("socket.connect", "socket.bind") and isinstance(arguments[1], tuple):
        assert arguments[1][0] == "127.0.0.1", arguments[1]


async def serve(role, address_file):
    if role == "scheduler":
        server = await distributed.Scheduler(host="127.0.0.1", port=0, dashboard=False, dashboard_address="127.0.0.1:0")
        Path(f"{address_file}.new").write_text(server.address)
        Path(f"{address_file}.new").rename(address_file)
    else:
        server = await distributed.Worker(
            Path(address_file).read_text(),
            nthreads=1,
            host="127.0.0.1",
            dashboard=False,
            dashboard_address="127.0.0.1:0",
        )
    await server.finished()


if __name__ == "__main__":
    sys.addaudithook(only_loopback)
    inproc.global_manager._ip = "127.0.0.1"  # Dask would find it by aiming a socket at a public address.
    role, address_file, *paths = sys.argv[1:]
    if role == "convert":
        address = Path(address_file).read_text()
        with distributed.Client(address) as client:
            client.wait_for_workers(2, timeout=120)
        vg.convert(Gated(Path(paths[0])), paths[1], shard_size=4, scheduler=address)
    else:
        asyncio.run(serve(role, address_file))
