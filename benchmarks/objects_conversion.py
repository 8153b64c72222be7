"""`viewgrain convert` of CLEVR-shaped records, against only inflating them and recompressing their pixels."""

import argparse
import gzip
import resource
import shutil
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
import psutil
from tensorflow_datasets.proto import tf_example_pb2

from viewgrain.grain_sources.records.tfrecord import framed

DISTINCT = 16  # Far more than a compressor's window holds, so repeating them gains nothing.
CODECS = {
    "zstd 3, as here": lambda pixels: imagecodecs.zstd_encode(pixels, level=3),
    "deflate 4, as in the port": lambda pixels: zlib.compress(pixels, 4),
}


def scene(rng):
    """Shaded discs on a grey ground, with enough noise to compress to about the published 105 kB."""
    labels = np.zeros((240, 320), np.uint8)
    for slot in range(1, rng.integers(4, 12)):
        cv2.circle(labels, rng.integers(50, (270, 190)).tolist(), int(rng.integers(12, 36)), slot, -1)
    colours = np.concatenate([[[115] * 3], rng.uniform(30, 220, (10, 3))])
    light = cv2.resize(rng.uniform(0.8, 1.1, (4, 5)), (320, 240), interpolation=cv2.INTER_CUBIC)
    image = (colours[labels] * light[..., None] + rng.normal(0, 0.7, (240, 320, 3))).clip(0, 255).astype(np.uint8)
    return image, (labels == np.arange(11)[:, None, None]) * np.uint8(255)


def record(image, mask, rng):
    example = tf_example_pb2.Example()
    codes = {name: rng.integers(1, 3, 11, np.uint8) for name in ("size", "material", "shape", "color")}
    for name, values in ({"image": image, "mask": mask} | codes).items():
        example.features.feature[name].bytes_list.value.extend(values.ravel().view("V1").tolist())
    for name in ("x", "y", "z", "rotation", "visibility", "pixel_coords"):
        example.features.feature[name].float_list.value.extend(rng.random(33 if name == "pixel_coords" else 11))
    return framed(example.SerializeToString())


def bare(path, scenes, records):
    """Seconds to inflate the file, plus those to compress every record's pixels, for each codec."""
    start = time.perf_counter()
    with gzip.open(path) as stream:
        while stream.read(2**20):
            pass
    inflating, seconds = time.perf_counter() - start, {}
    planes = [array.tobytes() for each in scenes for array in each] * (records // DISTINCT)
    for name, compress in CODECS.items():
        start = time.perf_counter()
        for pixels in planes:
            compress(pixels)
        seconds[name] = inflating + time.perf_counter() - start
    return seconds


def convert(path, destination):
    """The whole command's seconds, those of CPU, and the peak of all its processes' resident bytes."""
    start, peak, before = time.perf_counter(), 0, resource.getrusage(resource.RUSAGE_CHILDREN)
    command = psutil.Popen(
        [sys.executable, "-m", "viewgrain", "convert", path, destination],
        stderr=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
    )
    while command.poll() is None:
        try:
            peak = max(peak, sum(each.memory_info().rss for each in [command, *command.children(recursive=True)]))
        except psutil.NoSuchProcess:
            continue
        time.sleep(0.05)
    assert command.returncode == 0
    seconds, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    shutil.rmtree(destination)
    return seconds, sum(after[:2]) - sum(before[:2]), peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=2048)
    records = parser.parse_args().records // DISTINCT * DISTINCT
    rng = np.random.default_rng(0)
    scenes = [scene(rng) for _ in range(DISTINCT)]
    member = gzip.compress(b"".join(record(*each, rng) for each in scenes), 6)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "clevr_with_masks_train.tfrecords")
        path.write_bytes(member * (records // DISTINCT))
        floors, (seconds, cpu, peak) = bare(path, scenes, records), convert(path, Path(folder, "out"))
    print(
        f"{records:,} records of {len(member) / DISTINCT / 1e3:.0f} kB: {seconds:.1f} s, {cpu:.1f} s of CPU, ", end=""
    )
    print(f"{peak / 1e6:.0f} MB at most\n\n| Bare inflate, then | Seconds | Conversion over that |\n|---|---|---|")
    for name, floor in floors.items():
        print(f"| {name} | {floor:.1f} | {seconds / floor:.2f} |")


if __name__ == "__main__":
    main()
