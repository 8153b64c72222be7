"""Files in the format of `torch.save`, written without torch. The benchmarks have torch read them."""

import io
import pickle
import struct
import zipfile

import numpy as np

STORAGES = {"uint8": "Byte", "int64": "Long", "float32": "Float", "float64": "Double", "float16": "Half"}


class Raw(bytes):
    """Opcodes that go into the pickle as they are."""


def saved(value, top="archive", compression=zipfile.ZIP_STORED):
    storages, names = [], {}

    def named(module, name):
        if name in names:
            return b"h%c" % names[name]
        names[name] = len(names)
        return f"c{module}\n{name}\n".encode() + b"q%c" % names[name]

    def opcodes(item):
        if isinstance(item, Raw):
            return item
        if isinstance(item, np.ndarray):
            start = named("torch._utils", "_rebuild_tensor_v2") + b"((" + opcodes("storage")
            kind, key = named("torch", f"{STORAGES[item.dtype.name]}Storage"), opcodes(str(len(storages)))
            storages.append(array := np.ascontiguousarray(item))
            layout = b"".join(map(opcodes, (0, array.shape, tuple(s // array.itemsize for s in array.strides), False)))
            hooks = named("collections", "OrderedDict") + b")R"
            return start + kind + key + opcodes("cpu") + opcodes(array.size) + b"tQ" + layout + hooks + b"tR"
        if isinstance(item, dict):
            return b"}(" + b"".join(opcodes(key) + opcodes(inner) for key, inner in item.items()) + b"u"
        if isinstance(item, list):
            return b"](" + b"".join(map(opcodes, item)) + b"e"
        if isinstance(item, tuple):
            return b"(" + b"".join(map(opcodes, item)) + b"t"
        if isinstance(item, str):
            return b"X" + struct.pack("<I", len(item.encode())) + item.encode()
        return pickle.dumps(item, 2)[2:-1]

    members = {"data.pkl": b"\x80\x02" + opcodes(value) + b"."}
    members |= {f"data/{key}": array.tobytes() for key, array in enumerate(storages)} | {"version": b"3\n"}
    with zipfile.ZipFile(file := io.BytesIO(), "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(f"{top}/{name}", data)
    return file.getvalue()


def scene(key, pictures, intrinsics, camera_from_world):
    """An entry of a chunk. `intrinsics` are fx, fy, cx and cy, divided by the width and height."""
    cameras = [[*intrinsics, 0, 0, *np.ravel(pose[:3])] for pose in camera_from_world]
    return {
        "url": "https://example.invalid/clip",
        "timestamps": 33367 * np.arange(len(pictures), dtype=np.int64) + 2**33,
        "cameras": np.array(cameras, np.float32),
        "images": [np.frombuffer(picture, np.uint8) for picture in pictures],
        "key": key,
    }
