"""Small datasets in every layout, written as their original tools write them, with the samples they must give."""

import io
import json
import pickle
import tarfile
import zipfile

import h5py
import lmdb
import numpy as np
from array_record.python.array_record_module import ArrayRecordWriter

from support import encode, pillow_rgb, texture, write_files

COUNT = 12
PIXELS = [texture(14, 22, seed) for seed in range(COUNT)]
PNGS = [encode(pixels) for pixels in PIXELS]
LABELS = [999, 3, 256, 0, 7, 7, 300, 1, 12, 255, 2, 40]
LABELLED = [{"image": pixels, "label": np.int32(label)} for pixels, label in zip(PIXELS, LABELS, strict=True)]
UNLABELLED = [{"image": pixels} for pixels in PIXELS]
MOMENTS = np.random.default_rng(0).normal(size=(COUNT, 8, 4, 4)).astype(np.float32)
LATENTS = [{"moments": MOMENTS[i].transpose(1, 2, 0), "label": np.int32(LABELS[i])} for i in range(COUNT)]


def as_bytes(data):
    return data.encode() if isinstance(data, str) else data


def write_zip(path, files, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return path


def write_tar(path, files, mode="w", format=tarfile.PAX_FORMAT):
    """A value of (type, target) makes a link or a folder."""
    with tarfile.open(path, mode, format=format) as archive:
        for name, data in files.items():
            info = tarfile.TarInfo(name)
            if isinstance(data, tuple):
                info.type, info.linkname = data
                data = b""
            info.size = len(as_bytes(data))
            archive.addfile(info, io.BytesIO(as_bytes(data)))
    return path


def write_lmdb(path, files, subdir=True):
    path.parent.mkdir(parents=True, exist_ok=True)
    with lmdb.open(str(path), map_size=2**28, subdir=subdir) as environment, environment.begin(write=True) as writing:
        for key, data in files.items():
            writing.put(as_bytes(key), as_bytes(data))
    return path


def write_hdf5(path, columns, **storage):
    with h5py.File(path, "w") as file:
        for name, values in columns.items():
            if isinstance(values, list) and isinstance(values[0], bytes):
                column = file.create_dataset(name, (len(values),), h5py.vlen_dtype("u1"))
                for i, data in enumerate(values):
                    column[i] = np.frombuffer(data, np.uint8)
            else:
                file.create_dataset(name, data=values, **storage)
    return path


def write_array_record(path, records):
    writer = ArrayRecordWriter(str(path), "group_size:1")
    for record in records:
        writer.write(record)
    writer.close()
    return path


def wrapped(files, folder):
    return {f"{folder}/{name}": data for name, data in reversed(files.items())}


STORES = {
    "folder": write_files,
    "zip": write_zip,
    "tar": write_tar,
    "wrapped zip": lambda path, files: write_zip(path, wrapped(files, "données")),
    "wrapped tar": lambda path, files: write_tar(path, wrapped(files, "./download")),
    "lmdb": write_lmdb,
}


def packed(members, labels=LABELS, **extra):
    names = [f"{i // 5:05d}/img{i:08d}.JPEG" for i in range(COUNT)]
    listing = json.dumps({"labels": list(zip(names, labels, strict=True))[::-1]} | extra)
    return dict(zip(names, members, strict=True)) | {"dataset.json": listing}


def class_folders():
    files = {f"{'abc'[i // 4]}/{i:02d}.png": PNGS[i] for i in range(COUNT)}
    return files, [{"image": PIXELS[i], "label": np.int32(i // 4)} for i in range(COUNT)]


def splits():
    """`val` lacks the first class, and must not be numbered from 0."""
    files, samples = class_folders()
    return {f"{'train' if i < 9 else 'val'}/{name}": files[name] for i, name in enumerate(files)}, samples


def latent_keys(count=COUNT, labels=LABELS):
    keys = {f"z-{i}": MOMENTS[i].tobytes() for i in range(count)} | {f"y-{i}": str(labels[i]) for i in range(count)}
    return keys | {"length": str(count)}


JPEGS = [encode(pixels, "JPEG") for pixels in PIXELS]
VECTORS = np.linspace(-1, 1, COUNT * 3, dtype=np.float32).reshape(COUNT, 3)

# name: (layout, files, samples, options). These sit in any store.
IN_ANY_STORE = {
    "class folders": ("class_folders", *class_folders(), {}),
    "splits": ("class_folders", *splits(), {}),
    "flat": (
        "pictures",
        {f"{i:02d}.jpg": JPEGS[i] for i in range(COUNT)},
        [{"image": pillow_rgb(j)} for j in JPEGS],
        {},
    ),
    "StyleGAN classes": ("stylegan", packed(PNGS), LABELLED, {}),
    "StyleGAN vectors": (
        "stylegan",
        packed(PNGS, VECTORS.astype(str).tolist()),
        [{"image": PIXELS[i], "label": VECTORS[i]} for i in range(COUNT)],
        {},
    ),
    "StyleGAN without labels": ("stylegan", packed(PNGS) | {"dataset.json": '{"labels": null}'}, UNLABELLED, {}),
    "SURF raw": ("stylegan", packed([p.tobytes() for p in PIXELS], shape=924), LABELLED, {"shape": (14, 22, 3)}),
    "numbered": (
        "label_file",
        {f"{i}.png": PNGS[i] for i in range(COUNT)} | {"labels.csv": "".join(f"{n} x\n" for n in LABELS)},
        LABELLED,
        {},
    ),
    "WebDataset": (
        "webdataset",
        {
            f"v1.0/{i:02d}.{kind}": data[i]
            for kind, data in (("png", PNGS), ("cls", list(map(str, LABELS))))
            for i in range(COUNT)
        },
        LABELLED,
        {},
    ),
    "latent shard": (
        "webdataset",
        {f"{i:07d}.latent": pickle.dumps(MOMENTS[i]) for i in range(COUNT)}
        | {f"{i:07d}.cls": str(LABELS[i]) for i in range(COUNT)},
        LATENTS,
        {},
    ),
}


def surf_lmdb(path, pictures):
    return write_lmdb(
        path, {f"{i + 5:08d}": pickle.dumps((pictures[i], np.int64(LABELS[i]))) for i in range(COUNT)}, False
    )


def families():
    keys = {f"image-{i + 1:09d}": PNGS[i] for i in range(COUNT)} | {"num-samples": str(COUNT)}
    return keys | {f"label-{i + 1:09d}": str(LABELS[i]) for i in range(COUNT)}


# name: (layout, writer, samples). Each of these has one container.
IN_ONE_CONTAINER = {
    "path-keyed LMDB": (
        "class_folders",
        lambda path: write_lmdb(path, wrapped(class_folders()[0], "../datasets/train")),
        class_folders()[1],
    ),
    "absolute path-keyed LMDB": (
        "class_folders",
        lambda path: write_lmdb(path, wrapped(class_folders()[0], "/data/imagenet")),
        class_folders()[1],
    ),
    "latent LMDB": ("latents", lambda path: write_lmdb(path / "train", latent_keys()).parent, LATENTS),
    "SURF raw LMDB": ("numbered_keys", lambda path: surf_lmdb(path, PIXELS), LABELLED),
    "SURF encoded LMDB": ("numbered_keys", lambda path: surf_lmdb(path, PNGS), LABELLED),
    "key families": ("numbered_keys", lambda path: write_lmdb(path, families()), LABELLED),
    "unpadded keys": (
        "numbered_keys",
        lambda path: write_lmdb(
            path,
            {str(i + 1): PNGS[i] for i in range(COUNT)}
            | {"__len__": pickle.dumps(COUNT), "__keys__": pickle.dumps([])},
        ),
        UNLABELLED,
    ),
    "pictures by name": (
        "pictures",
        lambda path: write_lmdb(
            path, {f"{'cat' if i < 6 else 'dog'}_{i % 6 * 3}": PNGS[i] for i in range(COUNT)} | {"length": "12"}
        ),
        UNLABELLED,
    ),
    "SURF raw HDF5": ("hdf5_columns", lambda path: write_hdf5(path, {"images": PIXELS, "labels": LABELS}), LABELLED),
    "SURF encoded HDF5": ("hdf5_columns", lambda path: write_hdf5(path, {"images": PNGS, "labels": LABELS}), LABELLED),
    "ArrayRecord of pictures": ("arrayrecord_items", lambda path: write_array_record(path, PNGS), UNLABELLED),
}
