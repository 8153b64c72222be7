"""Opens a generated file of COCO's size, and one a tenth of it, beside pycocotools. It needs 1 GB of scratch space."""

import argparse
import contextlib
import io
import json
import os
import pickle
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import PIL.Image

PICTURES, OBJECTS, CLASSES, HEIGHT, WIDTH, FILE = 118_000, 860_000, 80, 480, 640, "annotations/instances_train2017.json"


def polygons(rng, count):
    """Like COCO's: about 27 points with two decimals, and a tenth of the objects in two parts."""
    for _ in range(count):
        angles = np.sort(rng.uniform(0, 2 * np.pi, 3 + int(rng.gamma(2, 12.5))))
        points = np.stack([np.cos(angles), np.sin(angles)], 1) * rng.uniform(5, 120, 2) + rng.uniform(120, 360, 2)
        (left, top), (width, height) = points.min(0).round(2), np.ptp(points, axis=0).round(2)
        parts = np.array_split(points.round(2), 1 + (len(points) > 5 and rng.random() < 0.1))
        shape = {"segmentation": [part.ravel().tolist() for part in parts], "area": width * height * 0.7, "iscrowd": 0}
        yield json.dumps(shape | {"bbox": [left, top, width, height]}, separators=(",", ":"))[:-1]


def generate(folder, pictures):
    rng, names = np.random.default_rng(0), [f"{number:012d}.jpg" for number in range(pictures)]
    (folder / "train2017").mkdir(parents=True), (folder / "annotations").mkdir()
    for number, name in enumerate(names):
        if number % 10_000:
            os.link(folder / "train2017" / names[number - number % 10_000], folder / "train2017" / name)
        else:
            PIL.Image.new("RGB", (WIDTH, HEIGHT)).save(folder / "train2017" / name)
    rest = {"height": HEIGHT, "width": WIDTH, "license": 1, "date_captured": "2013-11-14 11:18:45"}
    url = "http://images.cocodataset.org/train2017/"
    images = [{"id": number, "file_name": name, "coco_url": url + name} | rest for number, name in enumerate(names)]
    count, shapes = pictures * OBJECTS // PICTURES, list(polygons(rng, 5000))
    with (folder / FILE).open("w") as file:
        file.write(f'{{"images":{json.dumps(images)},"annotations":[')
        for number, (picture, label) in enumerate(rng.integers(0, [pictures, CLASSES], (count, 2)).tolist()):
            ids = f'"image_id":{picture},"category_id":{label + 1},"id":{number}'
            file.write(f"{',' * bool(number)}{shapes[number % len(shapes)]},{ids}}}")
        file.write(f'],"categories":{json.dumps([{"id": n + 1, "name": f"class {n}"} for n in range(CLASSES)])}}}')
    return count


def megabytes(kind):
    return int(re.search(rf"{kind}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def measure(what, folder):
    """Prints the seconds, and the memory that was added to what the imports take."""
    import pycocotools.coco

    from viewgrain.grain_sources import opening
    from viewgrain.grain_sources.layouts import registry

    registry.built_in()
    kind = "RssAnon" if what == "worker" else "VmHWM"
    before, start = megabytes(kind), time.perf_counter()
    if what == "pycocotools":
        with contextlib.redirect_stdout(io.StringIO()):
            pycocotools.coco.COCO(folder / FILE)
    elif what == "worker":
        source = pickle.loads((folder.parent / "source").read_bytes())
        assert sum(len(source[index]["instances"]) for index in range(0, len(source), 10))
    else:
        source = opening.open(folder)
    print(json.dumps([time.perf_counter() - start, megabytes(kind) - before]))
    if what == "open":
        (folder.parent / "source").write_bytes(pickle.dumps(source))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pictures", type=int, nargs="+", default=[PICTURES // 10, PICTURES])
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        return measure(arguments.measure[0], Path(arguments.measure[1]))
    print(
        "| Pictures | Objects | JSON, MB | pycocotools, s | Its peak, MB | First open, s | Its peak, MB "
        "| Cached open, s | Pickle, MB | A worker's private memory, MB |\n" + "|---" * 10 + "|"
    )
    for pictures in arguments.pictures:
        with tempfile.TemporaryDirectory() as scratch:
            objects = generate(folder := Path(scratch, "coco"), pictures)
            time.sleep(0.1)  # A file that has only just changed is never taken to be the cached one.
            variables = os.environ | {"VIEWGRAIN_CACHE": f"{scratch}/cache"}
            theirs, first, cached, worker = (
                json.loads(
                    subprocess.check_output([sys.executable, __file__, "--measure", what, folder], env=variables)
                )
                for what in ("pycocotools", "open", "open", "worker")
            )
            size, pickled = (path.stat().st_size / 1e6 for path in (folder / FILE, Path(scratch, "source")))
        print(
            f"| {pictures:,} | {objects:,} | {size:,.0f} | {theirs[0]:.1f} | {theirs[1]:,.0f} | {first[0]:.1f} "
            f"| {first[1]:,.0f} | {cached[0]:.2f} | {pickled:.1f} | {worker[1]:,.0f} |",
            flush=True,
        )
    return None


if __name__ == "__main__":
    main()
