"""Multi-object files written by protobuf and h5py, from the published schemas and nothing of ours."""

import gzip
import math
import struct
import zlib

import google_crc32c
import h5py
import numpy as np
from tensorflow_datasets.proto import tf_example_pb2

CATER = "cater_with_masks_train"
PACK = {"plain": bytes, "gzip": lambda data: gzip.compress(data, 1), "zlib": lambda data: zlib.compress(data, 1)}


def _scene(slots, height, width, channels=3, floats=""):
    pixels = {"image": ("each", (height, width, channels)), "mask": ("each", (slots, height, width, 1))}
    return pixels | dict.fromkeys(floats.split(), ("float", (slots,)))


def _sprites(slots, channels):
    scene = _scene(slots, 64, 64, channels, "x y shape orientation scale visibility")
    return scene | {"color": ("float", (slots, channels))}


# Each feature's encoding and decoded shape.
SCHEMAS = {
    "multi_dsprites_binarized": _sprites(4, 1),
    "multi_dsprites_colored_on_grayscale": _sprites(6, 3),
    "multi_dsprites_colored_on_colored": _sprites(5, 3),
    "objects_room_train": _scene(7, 64, 64),
    "objects_room_test_empty_room": _scene(4, 64, 64),
    "objects_room_test_six_objects": _scene(10, 64, 64),
    "objects_room_test_identical_color": _scene(10, 64, 64),
    "clevr_with_masks_train": _scene(11, 240, 320, floats="x y z rotation visibility")
    | {"pixel_coords": ("float", (11, 3))}
    | dict.fromkeys(["size", "material", "shape", "color"], ("each", (11,))),
    "tetrominoes_train": _scene(4, 35, 35, floats="x y shape visibility") | {"color": ("float", (4, 3))},
    CATER: {
        "image": ("blob", (33, 64, 64, 3)),
        "mask": ("blob", (33, 11, 64, 64, 1)),
        "camera_matrix": ("float", (33, 4, 4)),
        "object_positions": ("float", (33, 11, 3)),
    },
}


def scenes(stem, count, seed=0):
    """Decoded records with other values in every position. Record i has i % (M - 1) + 1 objects."""
    rng, records = np.random.default_rng(seed), []
    for number in range(count):
        record = {
            name: rng.permutation(math.prod(shape)).reshape(shape).astype(np.float32) + 0.5
            if encoding == "float"
            else rng.integers(0, 256, shape, np.uint8)
            for name, (encoding, shape) in SCHEMAS[stem].items()
        }
        if "visibility" in record:
            slots = len(record["visibility"])
            record["visibility"] = np.float32(np.arange(slots) <= number % (slots - 1) + 1)
        records.append(record)
    return records


def numbered(records, first=0):
    return [record | {"image_id": np.int32(number)} for number, record in enumerate(records, first)]


def example(stem, record):
    message = tf_example_pb2.Example()
    for name, values in record.items():
        if name == "mask" and stem.startswith("multi_dsprites"):
            values = np.einsum("myxc->yxmc", values)
        if name == "object_positions":
            values = np.einsum("tmk->mtk", values)
        feature, encoding = message.features.feature[name], SCHEMAS[stem][name][0]
        if encoding == "float":
            feature.float_list.value.extend(values.ravel().tolist())
        elif encoding == "blob":
            feature.bytes_list.value.append(values.tobytes())
        else:
            feature.bytes_list.value.extend(values.ravel().view("V1").tolist())
    return message.SerializeToString()


def masked(data):
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15) + (crc % 2**15 << 17) + 0xA282EAD8) % 2**32)


def header(length):
    return struct.pack("<Q", length) + masked(struct.pack("<Q", length))


def frames(payloads):
    return b"".join(header(len(payload)) + payload + masked(payload) for payload in payloads)


def write_records(path, stem, records, compression="gzip"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(PACK[compression](frames(example(stem, record) for record in records)))
    return path


def write_port_file(path, records, length=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w", libver="latest") as file:
        for name in records[0]:
            rows = np.stack([record[name] for record in records])
            rows = np.moveaxis(rows, -1, -3) if name in ("image", "mask") else rows
            shape = (length or len(rows), *rows.shape[1:])
            file.create_dataset(name, shape, rows.dtype, chunks=(1, *shape[1:]), compression="gzip")[: len(rows)] = rows
    return path
