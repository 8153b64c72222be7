"""The classification recipe over a user's own ArrayRecord of dicts, against the same photos converted."""

import argparse
import itertools
import pickle
import random
import time
from pathlib import Path
from statistics import median

import msgpack
import photos
import report
from array_record.python.array_record_module import ArrayRecordWriter
from compare import PEERS, data_of, scratch_folder

import viewgrain as vg
from viewgrain.grain_sources import ArrayRecordSource

RECORDS, TURN, AIM = 18 * photos.BATCH, 24 * photos.BATCH, 0.9
# How a dict is packed, the writer's options, and `decode`. By default the writer compresses with zstd.
FILES = {
    "Pickle": (pickle.dumps, "", None),
    "MessagePack": (msgpack.packb, "", None),
    "`decode=pickle.loads`": (pickle.dumps, "", pickle.loads),
    "Pickle, uncompressed": (pickle.dumps, "group_size:1,uncompressed", None),
}


def sources(folder, scratch):
    files = itertools.islice(itertools.cycle(photos.labelled(folder)), RECORDS)
    records = [{"image": Path(file).read_bytes(), "label": label} for file, label in files]
    found = {}
    for number, (name, (pack, options, decode)) in enumerate(FILES.items()):
        writer = ArrayRecordWriter(path := str(scratch / f"{number}.array_record"), options)
        for record in records:
            writer.write(pack(record))
        writer.close()
        found[name] = ArrayRecordSource(path, decode)
    return {"Converted": vg.convert(found["Pickle"], scratch / "converted")} | found


def turn(source, seed):
    """Items a second, and this process's CPU seconds an item. A finite pass leaves no work ahead for the next turn."""
    ds = vg.recipes.classification(source, seed=seed)[:TURN]
    start, cpu = time.perf_counter(), time.process_time()
    assert sum(len(batch["image"]) for batch in vg.batches(ds, photos.BATCH, shard=(0, 1))) == TURN
    return TURN / (time.perf_counter() - start), (time.process_time() - cpu) / TURN


def rows(opened, rounds):
    orders = (random.Random(seed).sample(list(opened), len(opened)) for seed in range(rounds + 1))
    turns = [{name: turn(opened[name], seed) for name in order} for seed, order in enumerate(orders)][1:]
    for name in opened:
        rates, seconds = zip(*(each[name] for each in turns), strict=True)
        ratios = [each[name][0] / each["Converted"][0] for each in turns]
        judged = f"{median(ratios):.2f}", report.spread(ratios, 2), "yes" if median(ratios) >= AIM else "no"
        yield (
            name,
            f"{median(rates):,.0f}",
            f"{median(seconds) * 1e3:.3f}",
            *([""] * 3 if name == "Converted" else judged),
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="as for compare.py")
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    titles = "Records", "Items/s", "CPU ms an item", "Against converted", "Range by round", "Within 10%"
    with scratch_folder(PEERS) as scratch:
        folder, _ = data_of(["photos"], arguments.data, scratch)["photos"]
        print(report.table(titles, rows(sources(folder, scratch), arguments.rounds)))


if __name__ == "__main__":
    main()
