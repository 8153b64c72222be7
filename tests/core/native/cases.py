"""Random pictures, JPEG files and damage. Run as a script, it writes seeds for the fuzzer into a folder."""

import io
import sys
import zlib
from pathlib import Path
from unittest import mock

import numpy as np
import PIL.Image
import PIL.ImageFile

SAMPLINGS = ["grey", "4:4:4", "4:2:2", "4:2:0"]


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def side(rng, most):
    """Often tiny, and often near a multiple of the blocks' and the vectors' widths."""
    near_a_multiple = 16 * rng.integers(1, 5) + rng.integers(-1, 2)
    return int(min(most, pick(rng, rng.integers(1, 6), near_a_multiple, *rng.integers(1, most + 1, 2))))


def picture(rng, height, width, channels):
    """Smooth blobs under grain; or noise, stripes or flat areas, which make long codes, overshoot and empty blocks."""
    shape = height, width, channels
    kind = pick(rng, "blobs", "blobs", "blobs", "noise", "extremes", "stripes", "flat")
    if kind == "noise":
        return rng.integers(0, 256, shape, np.uint8)
    if kind == "extremes":
        return rng.integers(0, 2, shape, np.uint8) * np.uint8(255)
    if kind == "stripes":
        tile = rng.integers(0, 2, (pick(rng, 1, 2, 8, 16), pick(rng, 1, 2, 8, 16), channels), np.uint8) * np.uint8(255)
        return np.tile(tile, (height, width, 1))[:height, :width]
    coarse = rng.integers(0, 256, (channels, height // 12 + 2, width // 12 + 2), np.uint8)
    filter = PIL.Image.Resampling.NEAREST if kind == "flat" else PIL.Image.Resampling.BICUBIC
    blobs = np.dstack([PIL.Image.fromarray(plane).resize((width, height), filter) for plane in coarse])
    grain = 0 if kind == "flat" else pick(rng, 2, 10, 40)
    return np.clip(blobs + rng.integers(-grain, grain + 1, shape), 0, 255).astype(np.uint8)


def encode(pixels, sampling, **options):
    file = io.BytesIO()
    image = PIL.Image.fromarray(pixels[..., 0] if sampling == "grey" else pixels)
    with mock.patch.object(PIL.ImageFile, "MAXBLOCK", 1 << 20):  # Pillow's own guess is too small for noise.
        image.save(file, "JPEG", **options, **({} if sampling == "grey" else {"subsampling": sampling}))
    return file.getvalue()


def jpeg(rng, sampling, most):
    """A sound file, and its height and width."""
    size = side(rng, most), side(rng, most)
    tables = rng.integers(1, pick(rng, 3, 30, 256, 700), (rng.integers(1, 4), 64)).tolist()
    quality = pick(rng, {"quality": int(rng.integers(1, 101))}, {"quality": pick(rng, 90, 100)}, {"qtables": tables})
    restarts = pick(rng, {}, {}, {"restart_marker_blocks": int(rng.integers(1, 12))}, {"restart_marker_rows": 1})
    return encode(picture(rng, *size, 3), sampling, optimize=pick(rng, False, True), **quality, **restarts), size


def scan_start(data):
    at = 2
    while True:
        marker, at = data[at + 1], at + 2 + int.from_bytes(data[at + 2 : at + 4])
        if marker == 0xDA:
            return at


DAMAGES = ["flipped bits", "zeros", "noise", "truncation", "removal", "insertion", "marker", "header"]


def damaged(rng, data, damage):
    data, start = bytearray(data), scan_start(data)
    at, length = int(rng.integers(start, len(data))), int(rng.integers(1, pick(rng, 4, 70, 200, 5000)))
    length = min(length, len(data) - at)
    match damage:
        case "flipped bits":
            for place in rng.integers(start, len(data), rng.integers(1, 4)):
                data[place] ^= 1 << int(rng.integers(8))
        case "zeros":
            data[at : at + length] = bytes(length)
        case "noise":
            data[at : at + length] = rng.bytes(length).replace(b"\xff", b"\xfe")
        case "truncation":
            del data[pick(rng, at, rng.integers(start), len(data) - rng.integers(1, 5)) :]
        case "removal":
            del data[at : at + length]
        case "insertion":
            data[at:at] = rng.bytes(rng.integers(1, 10))
        case "marker":
            data[at : at + pick(rng, 0, 2)] = 0xFF, pick(rng, 0x00, 0xFF, 0xD9, 0xDA, rng.integers(0xD0, 0xD8))
        case "header":
            for place in rng.integers(0, start, rng.integers(1, 3)):
                data[place] = pick(rng, 0, 255, rng.integers(256), data[place] ^ 1 << int(rng.integers(8)))
    return bytes(data)


def write_seeds(folder):
    job_bytes = 16  # As in fuzz.c.
    for name in ("jpeg", "rasters"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    for number in range(200):
        data, _ = jpeg(rng, SAMPLINGS[number % 4], most=40)
        (folder / f"jpeg/seed-{number}").write_bytes(rng.bytes(job_bytes) + data)
        words = [rng.geometric(rng.choice([0.9, 0.3, 0.02]), rng.integers(1, 9)).astype(np.uint8) for _ in range(300)]
        text = np.concatenate([words[n] for n in rng.zipf(1.2, 2048) % 300])[:2048]
        writer = zlib.compressobj(6, 8, -15, int(rng.integers(1, 9)), number % 5)
        stream = writer.compress(text) + writer.flush() + zlib.adler32(text).to_bytes(4)
        # The first bytes choose check_inflating, a length of 2,048 and how much of that is wanted.
        (folder / f"rasters/seed-{number}").write_bytes(bytes([0, 255, 255, *[[0], [1, 200]][number % 2]]) + stream)


if __name__ == "__main__":
    write_seeds(Path(sys.argv[1]))
