"""Photos from a server with 30 ms of latency and 5% failed requests, against the same files on the disk.

    python benchmarks/remote.py [PHOTOS]

The server is another process on the same cores, and every setting is the default.
"""

import argparse
import contextlib
import multiprocessing
import os
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

import servers

NAMES = ("folder", "photos.tar", "converted")


def serve(root, addresses):
    server = servers.Web(root, latency=0.03, failures=0.05)
    addresses.put(server.url)
    server.serve_forever()


def rate(source, batch, seconds):
    import viewgrain as vg

    with contextlib.closing(iter(vg.batches(vg.recipes.classification(source), batch))) as batches:
        for _ in range(10):  # Past the workers' start and the first wave.
            next(batches)
        start, count = time.perf_counter(), 0
        while time.perf_counter() - start < seconds:
            count += len(next(batches)["image"])
        return count / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", nargs="?", help="class folders of JPEGs (default: generated ones)")
    parser.add_argument("--only", choices=NAMES, nargs="+", default=NAMES)
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        os.environ.update(servers.OFFLINE, VIEWGRAIN_CACHE=f"{scratch}/cache")
        import viewgrain as vg
        from support import encode, texture, write_files

        root = Path(scratch, "served")
        if arguments.photos:
            shutil.copytree(arguments.photos, root / "folder")
        else:
            photos = {f"{i % 8}/{i}.jpg": encode(texture(375, 500, i), "JPEG", quality=92) for i in range(256)}
            write_files(root / "folder", photos)
        shutil.make_archive(root / "photos", "tar", root / "folder")
        vg.convert(root / "folder", root / "converted", workers=0)

        context = multiprocessing.get_context("spawn")
        addresses = context.Queue()
        server = context.Process(target=serve, args=(root, addresses), daemon=True)
        server.start()
        url = addresses.get()
        places = {
            "local": (root, None),
            "http": (url, None),
            "gs": ("gs://bucket", {"endpoint_url": url, "token": "anon"}),
            "s3": ("s3://bucket", servers.s3_options(url)),
        }
        print(f"{'':12}" + "".join(f"{place:>16}" for place in places) + "   (photos a second, and share of local)")
        for name in arguments.only:
            sources = [vg.open(f"{top}/{name}", storage_options=options) for top, options in places.values()]
            rounds = [[rate(s, arguments.batch, arguments.seconds) for s in sources] for _ in range(arguments.rounds)]
            rates = list(map(statistics.median, zip(*rounds, strict=True)))
            print(f"{name:12}" + "".join(f"{each:9.0f} ({each / rates[0]:.2f})" for each in rates), flush=True)
        server.terminate()


if __name__ == "__main__":
    main()
