"""Fixtures and comparisons that the tests share."""

import contextlib
import io
import itertools
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import OpenEXR
import PIL.Image
import pytest

import viewgrain as vg
from viewgrain.transforms import Render

ROOT = Path(__file__).resolve().parents[1]
FORMATS = ["arrayrecord", "lmdb", "hdf5"]


def real(name):
    """A path in the optional folder of other people's data."""
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"the real data is absent: {name}")
    return path


def texture(height, width, seed=0, channels=3):
    """Smooth blobs under fine grain, so that both a shift and aliasing show."""
    rng = np.random.default_rng(seed)
    planes = [
        PIL.Image.fromarray(rng.integers(30, 226, (height // 8 + 2, width // 8 + 2), np.uint8)).resize((width, height))
        for _ in range(channels)
    ]
    return (np.stack(planes, -1) + rng.integers(-20, 21, (height, width, 1))).clip(0, 255).astype(np.uint8)


def encode(picture, format="PNG", **options):
    buffer = io.BytesIO()
    (PIL.Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture).save(buffer, format, **options)
    return buffer.getvalue()


def exr(channels, **header):
    stream = io.BytesIO()
    OpenEXR.File(header, {name: np.ascontiguousarray(plane) for name, plane in channels.items()}).write(stream)
    return stream.getvalue()


def exr_channel(data, name):
    return OpenEXR.File(io.BytesIO(data), separate_channels=True).channels()[name].pixels


def pillow_rgb(data):
    with PIL.Image.open(io.BytesIO(data)) as picture:
        return np.asarray(picture.convert("RGB"))


def write_files(root, files):
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return root


def read_files(root):
    return {str(path.relative_to(root)): path.read_bytes() for path in sorted(root.rglob("*")) if path.is_file()}


def write_class_folders(root, count=23):
    files = {}
    for i in range(count):
        format = "PNG" if i % 5 == 0 else "JPEG"
        name = f"{['ant', 'bee', 'cat'][i % 3]}/{i:02d}.{format.lower()}"
        files[name] = encode(texture(70 + 9 * i, 190 - 4 * i, seed=i), format)
    return write_files(root, files)


def every_kind_of_field(count=3):
    return [
        vg.View(
            image=vg.Image(encode(texture(20, 30, i, channels=4)), background=(1, 2, 3)),
            pixels=vg.Image(texture(20, 30, i)),
            depth=vg.Depth(encode(texture(20, 30, i)[..., 0].astype(np.uint16) * 99), scale=0.001),
            mask=vg.Mask(texture(10, 15, i)[..., 0] > 128),
            camera=vg.Camera(np.diag([50, 60 + i, 1]), np.diag([1, -1, -1, 1]), size=(40, 60)),
            boxes=vg.Boxes([[1, 2, 3.5, 4]] * i),
            points=vg.Points([[1.25, i]]),
            label=np.int32(300 + i),
            weight=np.float64(0.1),
            halves=np.arange(6, dtype=np.float16).reshape(2, 3) + i,
            count=i,
            caption="naïve",
            raw=b"ends in\0",
        )
        for i in range(count)
    ]


class Gated:
    """Forty records. While the file `gate` exists, whichever process reads record 21 signs in and waits."""

    def __init__(self, gate):
        self.gate = gate

    def __len__(self):
        return 40

    def __getitem__(self, index):
        if index == 21 and self.gate.exists():
            self.gate.with_name(f"waiting-{os.getpid()}").touch()
            while self.gate.exists():
                time.sleep(0.02)
        return vg.View(image=vg.Image(encode(texture(20, 30, index))), label=index)


def render(view, *steps, seed=0):
    rng = np.random.default_rng(seed)
    for step in steps:
        view = step.random_map(view, rng) if hasattr(step, "random_map") else step.map(view)
    return Render().map(view)


def decoded(data, *steps, **options):
    return render(vg.View(image=vg.Image(data, **options)), *steps)["image"]


def samples(source):
    return [render(view) for view in source]


def warnings_of(caplog, path, **options):
    caplog.clear()
    vg.open(path, **options)
    return list(caplog.messages)


def take(batches, count=None):
    with contextlib.closing(iter(batches)) as iterator:
        return list(itertools.islice(iterator, count))


def assert_same(actual, expected):
    """Two lists of dicts are equal in keys, dtypes, shapes and values."""
    assert len(actual) == len(expected) > 0
    for one, other in zip(actual, expected, strict=True):
        assert one.keys() == other.keys()
        for key in one:
            if isinstance(one[key], dict):
                assert_same([one[key]], [other[key]])
                continue
            np.testing.assert_array_equal(np.asarray(one[key]), np.asarray(other[key]), key, strict=True)


def difference(one, other):
    assert one.shape == other.shape
    return np.abs(one.astype(float) - other)


def viewgrain(*arguments, **options):
    command = [sys.executable, "-m", "viewgrain", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def complaints(result):
    """A process's standard error, less the line that importing Grain prints beside an older JAX."""
    return [line for line in result.stderr.splitlines() if "Grain multiprocess worker profiling requires" not in line]


def pillow_resize(picture, size, filter):
    """Pillow's own resize. Before version 13 it always went along x first, so there the new order is spelled out."""
    is_old = int(PIL.__version__.split(".")[0]) < 13
    if is_old and picture.height - size[1] > max(0, 2 * (picture.width - size[0])):
        picture = picture.resize((picture.width, size[1]), filter)
    return picture.resize(size, filter)


def settled(batches, count):
    """The first batches. After the very first, it waits until default workers are ready or have been given up."""
    with contextlib.closing(iter(batches)) as iterator:
        first = next(iterator)
        if starting := getattr(iterator._run._loading, "starting", None):
            starting.join()
        return [first, *itertools.islice(iterator, count - 1)]
