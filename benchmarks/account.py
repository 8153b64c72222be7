"""What the account of files adds to a first open and to a cached one, each in a fresh process."""

import argparse
import json
import logging
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import scale

import viewgrain as vg
from viewgrain.grain_sources.detection import account


def beside(path, files, endings):
    """Half the files are pictures, and each has one more with its stem."""
    for number, name in enumerate(scale.names(files // 2)):
        targets = [Path(path, pattern.format(name.removesuffix(".png"))) for pattern in endings]
        if number % (files // 2 // scale.CLASSES) == 0:
            firsts = targets
            for first in firsts:
                first.parent.mkdir(parents=True, exist_ok=True)
                first.write_bytes(scale.PICTURE if first.suffix == ".png" else b"<annotation/>")
        else:
            for first, target in zip(firsts, targets, strict=True):
                os.link(first, target)


TREES = {name: scale.WRITERS[name] for name in ("folder", "zip", "tar", "lmdb")} | {
    "unread-xml": lambda path, files: beside(path, files, ["{}.png", "{}.xml"]),
    "pairs": lambda path, files: beside(path, files, ["images/{}.png", "masks/{}.png"]),
}


def measure(path):
    spent, settle, open_dataset = [], account._cached, vg.open

    def timed(*arguments):
        start = time.perf_counter()
        found = settle(*arguments)
        spent.append(time.perf_counter() - start)
        return found

    account._cached = timed
    logging.disable(logging.WARNING)
    start = time.perf_counter()
    found = open_dataset(path).catalog.account
    opening = time.perf_counter() - start
    print(json.dumps([found["used"] + sum(each["count"] for each in found["unexplained"]), opening, sum(spent)]))


def row(tree, files, scratch):
    os.environ["VIEWGRAIN_CACHE"], path = f"{scratch}/cache", f"{scratch}/data"
    TREES[tree](path, files)
    os.sync()
    time.sleep(0.1)  # A file changed this instant is indexed again.
    runs = (json.loads(subprocess.check_output([sys.executable, __file__, "--measure", path])) for _ in range(2))
    (counted, first, account), (_, cached, cached_account) = runs
    assert counted == files
    return f"| {tree} | {first:.1f} | {account / first:.1%} | {cached * 1000:.0f} | {cached_account * 1000:.1f} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trees", nargs="+", default=list(TREES), choices=list(TREES))
    parser.add_argument("--files", type=int, default=1_300_000, help="a multiple of 2,000")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        measure(arguments.measure)
        return
    print("| Tree | First open, s | The account's share | Cached open, ms | The account, ms |\n" + "|---" * 5 + "|")
    for tree in arguments.trees:
        with tempfile.TemporaryDirectory() as scratch:
            print(row(tree, arguments.files, scratch), flush=True)


if __name__ == "__main__":
    main()
