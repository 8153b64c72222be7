"""The parsers to fuzz. Each has a function that generates valid inputs, and one that reads an input."""

import gzip
import io
import itertools
import json
import pickle
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from typing import NamedTuple

import msgpack
import numpy as np
import OpenEXR
import PIL.Image
import pyarrow.feather
import pyarrow.parquet
import xxhash

import torch_files
import viewgrain as vg
from examples import write_hdf5, write_tar, write_zip
from support import encode, every_kind_of_field, exr, render, texture, write_files
from viewgrain.core import codecs
from viewgrain.core.codecs import rle
from viewgrain.core.codecs.zstd import Zstd
from viewgrain.core.errors import DataError, Undecodable
from viewgrain.grain_sources.files import index_cache
from viewgrain.grain_sources.files.local import LocalFile
from viewgrain.grain_sources.files.window import Window
from viewgrain.grain_sources.layouts.segmentation import class_table
from viewgrain.grain_sources.records import (
    encoding,
    message_pack,
    pickles,
    tf_example,
    tfds_encoding,
    tfrecord,
    torch_file,
)
from viewgrain.grain_sources.records.packed_rows import PackedRows
from viewgrain.grain_sources.stores.tar import TarStore
from viewgrain.grain_sources.stores.zip import ZipStore
from viewgrain.meshes import ply

BLOCK = np.arange(6, dtype=np.float32).reshape(2, 3)
PIXELS = texture(18, 7)
# Larger pictures are within our limit, and would only slow the search.
MOST_PIXELS = 2**20


class Target(NamedTuple):
    """`seeds(folder)` returns inputs for `read(data, folder)`. Both may write in the folder."""

    seeds: Callable
    read: Callable
    refusals: tuple = (DataError, Undecodable)

    def is_read(self, data, folder):
        try:
            self.read(data, folder)
        except self.refusals:
            return False
        return True


def as_file(data, folder, name="input"):
    (folder / name).unlink(missing_ok=True)
    (folder / name).write_bytes(data)
    return LocalFile(folder / name)


def pickle_seeds(folder):
    value = {"a": BLOCK.T, (1, (2.5, None)): [np.int64(3), b"\xff", "é", 2**70], "again": [BLOCK, BLOCK]}
    flat = {"a": b"\xff" * 300, "é": 70000, b"c": 2.5, 4: None}
    return [*(pickle.dumps(value, protocol) for protocol in range(6)), pickle.dumps(flat, 3), pickle.dumps(flat, 5)]


def msgpack_seeds(folder):
    array = {b"nd": True, b"type": "<f4", b"shape": BLOCK.shape, b"data": BLOCK.tobytes()}
    flax = msgpack.ExtType(1, msgpack.packb([BLOCK.shape, "float32", BLOCK.tobytes()]))
    value = {"a": array, b"b": [flax, 2.5, None, b"\xff", "é", {7: msgpack.Timestamp(1)}]}
    return [msgpack.packb(value, use_bin_type=is_new) for is_new in (True, False)]


def torch_seeds(folder):
    whole = torch_files.saved([{"a": BLOCK, "b": [np.arange(3)]}])
    return [whole, zipfile.ZipFile(io.BytesIO(whole)).read("archive/data.pkl")]


def read_torch(data, folder):
    if not data.startswith(b"PK"):  # A bare pickle, which the ZIP's CRC would otherwise shield.
        members = {"a/data.pkl": data, "a/data/0": BLOCK.tobytes(), "a/data/1": bytes(24)}
        data = write_zip(folder / "input", members, zipfile.ZIP_STORED).read_bytes()
    pending = [torch_file.load(file := Window(data, 0, len(data), "input"))]
    for value in pending:
        pending += value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        if isinstance(value, torch_file.Tensor):
            value.read(file)


def tfrecord_seeds(folder):
    plain = b"".join(map(tfrecord.framed, [b"one", b"", b"three" * 9]))
    return [plain, gzip.compress(plain, 0) * 2, zlib.compress(plain)]


def read_tfrecord(data, folder):
    list(tfrecord.stream(file := as_file(data, folder)))
    if not tfrecord.is_compressed(file):
        records = tfrecord.TfRecordFile(file)
        list(map(records.read, range(len(records))))


def read_example(data, folder):
    for body in tf_example.bodies(data, "input").values():
        body.values(), body.packed()
    for value in tf_example.parse_lazily(data, "input").values():
        if isinstance(value, bytes):
            tf_example.bytes_each(value), tf_example.one_blob(value), tf_example.strings(value, "input")


def read_packed_rows(data, folder):
    count = sum(byte < 128 for byte in data)
    rows = PackedRows(data, (3, max(count // 3, 1)))
    return [rows[number] for number in range(3)]


def read_record(data, folder):
    encoding.unpack(xxhash.xxh3_64_digest(data) + data, "input")


def read_tfds_record(data, folder):
    """Gives the inner record a right checksum, so that changes to it are parsed."""
    features = {k: v[0] if isinstance(v, list) and v else v for k, v in tf_example.parse(data, "input").items()}
    if isinstance(inner := features.get(tfds_encoding.FEATURE), bytes):
        data = data.replace(inner, xxhash.xxh3_64_digest(inner[8:]) + inner[8:]) if len(inner) > 8 else data
    tfds_encoding.unpack(data, "input")


MEMBERS = {"a/0.txt": b"zero" * 9, "é" * 60 + "/1": b"1"}


def zip_seeds(folder):
    methods = zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA
    return [write_zip(folder / "seed", MEMBERS, method).read_bytes() for method in methods]


def tar_seeds(folder):
    members = MEMBERS | {"b": (tarfile.SYMTYPE, "a"), "c": (tarfile.LNKTYPE, "a/0.txt")}
    formats = tarfile.PAX_FORMAT, tarfile.GNU_FORMAT
    return [write_tar(folder / "seed", members, format=format).read_bytes()[:6144] for format in formats]


def read_store(store):
    for position, name in enumerate(store.names):
        if not name.endswith("/"):
            store.window(position), store.read(name)


def read_tar(data, folder):
    """Gives each header a right checksum, so that changes to it are parsed."""
    data = bytearray(data)
    for at in (at for at in range(0, len(data) - 511, 512) if data.startswith(b"ustar", at + 257)):
        data[at + 148 : at + 156] = b"%06o\0 " % tarfile.calc_chksums(data[at : at + 512])[0]
    read_store(TarStore(as_file(data, folder)))


def index_seeds(folder):
    return [index_cache.cached("fuzz", "", lambda: {"numbers": np.arange(3)}).file.read_bytes()]


def read_index(data, folder):
    index_cache.cached("fuzz", "", lambda: {"numbers": np.arange(3)}).file.write_bytes(data)
    assert index_cache.cached("fuzz", "", lambda: {"numbers": np.arange(3)})["numbers"].tolist() == [0, 1, 2]


def turned():
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    return exif


def jpeg_seeds(folder):
    options = {"exif": turned()}, {"progressive": True}, {"restart_marker_blocks": 1}
    cmyk = PIL.Image.fromarray(PIXELS).convert("CMYK")
    return [*(encode(PIXELS, "JPEG", **each) for each in options), encode(PIXELS[..., 0], "JPEG"), encode(cmyk, "JPEG")]


def png_seeds(folder):
    pictures = (
        PIXELS,
        PIXELS[..., 0].astype(np.uint16) * 99,
        PIXELS[..., 0] > 99,
        np.pad(PIXELS, [(3, 3), (3, 3), (0, 0)]),
    )
    return [*map(encode, pictures), encode(PIL.Image.fromarray(PIXELS).quantize(5), exif=turned())]


def read_png(data, folder):
    """Gives each chunk a right CRC, and pads the file to the size from which windows are decoded."""
    data, at = bytearray(data), 8
    while (end := at + 8 + int.from_bytes(data[at : at + 4])) + 4 <= len(data):
        data[end : end + 4], at = zlib.crc32(data[at + 4 : end]).to_bytes(4), end + 4
    read_picture(bytes(data) + bytes(8192), folder)


def exr_seeds(folder):
    plane = np.arange(18 * 40, dtype=np.float32).reshape(18, 40) // 99
    colour = {name: plane.astype(np.float16) for name in "RGBZ"}
    return [exr(each, compression=OpenEXR.ZIP_COMPRESSION) for each in ({"Y": plane}, colour)]


def pillow_seeds(folder):
    files = [encode(PIXELS, format) for format in ("BMP", "WEBP", "PPM", "GIF", "AVIF")]
    files.append(b"Pf\n3 2\n-1.0\n" + BLOCK.tobytes())
    return [*files, encode(PIXELS, "TIFF", exif=turned()), encode(PIXELS, "TIFF", compression="tiff_lzw")]


def read_picture(data, folder):
    picture = codecs.parse(data)
    height, width = picture.size
    if height * width <= MOST_PIXELS:
        picture.decode_region((width // 3, height // 3, width // 2 + 1, height // 2 + 1))
        assert picture.decode().shape[:2] == picture.decode_labels().shape[:2] == picture.size
        if picture.decode().ndim == 2 or isinstance(picture, codecs.Exr):
            picture.decode_plane(None, (0, 0, width, height))


def read_rle(data, folder):
    rle.decode_rle({"size": [7, 18], "counts": data})


def ply_seeds(folder):
    header = "ply\nformat {} 1.0\nelement vertex 4\n" + "".join(f"property float {axis}\n" for axis in "xyz")
    header += "element face 2\nproperty list uchar int vertex_indices\nend_header\n"
    text = header.format("ascii") + "0 0 0\n1 0 0\n0 1 0\n0 0 1\n3 0 1 2\n3 0 1 3\n"
    body = struct.pack("<12fB3iB4i", *itertools.islice(itertools.cycle([0, 1, 2, 5, 3]), 12), 3, 0, 1, 2, 4, 0, 1, 2, 3)
    return [text.encode(), header.format("binary_little_endian").encode() + body]


def colmap_files():
    shots = [
        struct.pack("<I7dI", i, 1, 0, 0, 0, i, 0, 1, 7) + b"%d.png\0" % i + struct.pack("<Q24x", 1) for i in (0, 1)
    ]
    return {
        "cameras.bin": struct.pack("<QIIQQ5d", 1, 7, 3, 7, 18, 20, 3.5, 9, 0.1, 0),
        "images.bin": struct.pack("<Q", 2) + b"".join(shots),
        "points3D.bin": struct.pack("<QQ3d3BdQ8x", 1, 7, 1, 2, 3, 9, 99, 199, 0.5, 1),
    }


def read_colmap(data, folder):
    """The first byte says which of the model's files the rest replaces."""
    files = colmap_files()
    files[list(files)[sum(data[:1]) % 3]] = data[1:]
    source = vg.open(write_files(folder / "scene", files | {f"images/{i}.png": encode(PIXELS) for i in (0, 1)}))
    list(map(render, source)), source.catalog.group_array("points", 0)


def hdf5_seeds(folder):
    storages = (
        {},
        {"chunks": (1, 2), "compression": "gzip", "shuffle": True},
        {"compression": "lzf", "fletcher32": True},
    )
    return [write_hdf5(folder / "seed", {"x": BLOCK}, **storage).read_bytes() for storage in storages]


def written(write, *arguments, **options):
    write(buffer := io.BytesIO(), *arguments, **options)
    return buffer.getvalue()


def table():
    classes = pyarrow.array(list("abab")).dictionary_encode()
    return pyarrow.table({"image": [encode(PIXELS)] * 4, "label": [0, 1, 1, 0], "v": [[1.0, 2.0]] * 4, "c": classes})


def parquet_seeds(folder):
    return [
        written(lambda f, c: pyarrow.parquet.write_table(table(), f, 2, compression=c), c) for c in ("none", "zstd")
    ]


def arrow_seeds(folder):
    kinds = "uncompressed", "lz4"
    return [written(lambda f, c: pyarrow.feather.write_feather(table(), f, c, chunksize=2), c) for c in kinds]


def npz_seeds(folder):
    return [written(save, x=BLOCK, y=BLOCK[:, 0]) for save in (np.savez, np.savez_compressed)]


def opening(name):
    def read(data, folder):
        source = vg.open(as_file(data, folder, name))
        source[0], source[-1]

    return read


TABLES = {
    "labels.csv": 'Title\nid;label;note\np0;cat;"a\nb"\np1;dog;\n',
    "train.txt": "3\nBald Male\np0.png 1 -1\np1.png 1 1\n",
    "labels.txt": "1\n0 tench, Tinca\n",
    "split.tsv": "1\t0\n0\t1\n",
    "metadata.csv": "file_name,text,score,split,mask_file_name\np0.png,a cat,1.5,train,p1.png\np1.png,,2,test,\n",
    "metadata.jsonl": '{"file_name": "p0.png", "label": 1, "x": {"y": [1]}}\n{"file_name": "p1.png", "z": 0.5}',
}


def read_table(data, folder):
    """The first byte chooses the table's name, and whether the pictures are in one folder, splits or classes."""
    tree, name = divmod(data[0] % (3 * len(TABLES)) if data else 0, len(TABLES))
    root = folder / f"{tree}-{name}"
    if not root.exists():
        folders = (("", ""), ("train/", "test/"), ("cat/", "dog/"))[tree]
        write_files(root, {f"{each}p{i}.png": encode(PIXELS) for i, each in enumerate(folders)})
    as_file(data[1:], root, list(TABLES)[name])
    list(vg.open(root))


def table_seeds(_):
    return [b"%c" % i + text.encode() for i, text in enumerate([*TABLES.values()] * 3)]


def coco_seeds(_):
    box = {"id": 1, "image_id": 7, "category_id": 3, "bbox": [1, 2, 4, 9]}
    kinds = (
        [box | {"segmentation": [[1, 2, 5, 2, 3, 11.5]], "keypoints": [2, 3, 2, 0, 0, 0]}],
        [box | {"segmentation": rle.encode_rle(PIXELS[..., 0] > 99), "bbox": [], "iscrowd": 1}],
        [{"image_id": 7, "file_name": "p.png", "segments_info": [box]}],
        [{"image_id": 7, "caption": " é"}],
    )
    images = [{"id": 7, "file_name": "a\\p.png", "height": 18, "width": 7, "neg_category_ids": [3]}]
    categories = [{"id": 3, "name": "x", "isthing": 1, "keypoints": ["left", "right"]}]
    return [json.dumps({"images": images, "annotations": each, "categories": categories}).encode() for each in kinds]


def read_coco(data, folder):
    if not (root := folder / "coco").exists():
        write_files(root, dict.fromkeys(("images/p.png", "val/p.png"), encode(PIXELS)))
    as_file(data, root, "val.json")
    for view in vg.open(root, "coco", images="images"):
        view.verify()


YOLO_FILES = {
    "labels/a.txt": "0 .5 .5 .2 .3\n1 0 0 1 0 .5 1\n",
    "labels/b.txt": "1 .5 .5 .5 .5 .4 .4 2 .6 .6 1\n",
    "data.yaml": "path: x\ntrain: [images]\nval: a.txt\nnames: {0: &a no, 1: *a}\nkpt_shape: []\nflip_idx: [1, 0]\n",
    "obj.data": "train = data/images\nnames = data/obj.names\n",
}
VOC_FILES = {
    "Annotations/a.xml": '<?xml version="1.0" encoding="gbk"?><annotation><size><width>7</width><height>18</height>'
    "</size><object><name>cat</name><difficult>1</difficult><bndbox><xmin>1</xmin><ymin>2.5</ymin><xmax>6</xmax>"
    "<ymax>9</ymax></bndbox></object></annotation>",
    "ImageSets/Main/train.txt": "a\nb  1\n",
}


def annotations(layout, files, beside):
    """The first byte chooses which of `files` the rest is."""

    def read(data, folder):
        number = sum(data[:1]) % len(files)
        if not (root := folder / f"{layout}{number}").exists():
            write_files(root, beside | {list(files)[number]: ""})
        as_file(data[1:], root, list(files)[number])
        list(map(render, vg.open(root, layout)))

    return Target(lambda _: [b"%c" % i + text.encode() for i, text in enumerate(files.values())], read)


TARGETS = {
    "coco": Target(coco_seeds, read_coco),
    "pickle": Target(pickle_seeds, lambda data, _: pickles.load(data)),
    "msgpack": Target(msgpack_seeds, lambda data, _: message_pack.load(data)),
    "torch": Target(torch_seeds, read_torch),
    "tfrecord": Target(tfrecord_seeds, read_tfrecord),
    "example": Target(lambda _: [tf_example.serialise({"a": b"x", "b": BLOCK, "c": np.arange(99, 199)})], read_example),
    "packed_rows": Target(lambda _: [b"\x01\xff\x01\xff\xff\x03" * 30], read_packed_rows),
    "record": Target(lambda _: [encoding.pack(every_kind_of_field(2)[1], "x")[8:]], read_record),
    "tfds_record": Target(lambda _: [tfds_encoding.pack(every_kind_of_field(2)[1], "x")[0]], read_tfds_record),
    "zip": Target(zip_seeds, lambda data, folder: read_store(ZipStore(as_file(data, folder)))),
    "tar": Target(tar_seeds, read_tar),
    "index": Target(index_seeds, read_index),
    "jpeg": Target(jpeg_seeds, read_picture),
    "png": Target(png_seeds, read_png),
    "exr": Target(exr_seeds, read_picture),
    "zstd": Target(lambda _: [Zstd.encode(PIXELS), Zstd.encode(np.eye(150, dtype=np.float32))], read_picture),
    "flo": Target(lambda _: [b"PIEH" + struct.pack("<II", 3, 1) + BLOCK.tobytes()], read_picture),
    "pillow": Target(pillow_seeds, read_picture),
    "rle": Target(lambda _: [rle.encode_rle(PIXELS[..., 0].T > 99)["counts"].encode()], read_rle, (ValueError,)),
    "colmap": Target(lambda _: [b"%c" % i + data for i, data in enumerate(colmap_files().values())], read_colmap),
    "hdf5": Target(hdf5_seeds, opening("input.h5")),
    "table": Target(table_seeds, read_table),
    "yolo": annotations(
        "yolo", YOLO_FILES, {f"images/{s}.png": encode(PIXELS) for s in "ab"} | {"labels/a.txt": "", "a.txt": "b.png"}
    ),
    "voc": annotations(
        "voc", VOC_FILES, {f"{each}/a.png": encode(PIXELS[..., 0]) for each in ("JPEGImages", "SegmentationClass")}
    ),
    "class_table": Target(
        lambda _: [b"name,r,g,b\nsky,1,2,3\nvoid,0,0,0", b"# x\nsky:1,2,3::", b"1 2 3\tsky", b"id,class\n0,a\n4,b"],
        lambda data, _: class_table.parsed(data.decode("latin-1"), "input"),
    ),
    "npy": Target(lambda _: [written(np.save, a) for a in (BLOCK, BLOCK.T, np.array(["é"]))], opening("input.npy")),
    "npz": Target(npz_seeds, opening("input.npz")),
    "parquet": Target(parquet_seeds, opening("input.parquet")),
    "arrow": Target(arrow_seeds, opening("input.arrow")),
    "ply": Target(ply_seeds, lambda data, _: ply.surface(data, "input")),
}
