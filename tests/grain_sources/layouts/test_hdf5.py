import contextlib
import json
import pickle
import re
import threading

import h5py
import numpy as np
import pytest

import viewgrain as vg
from examples import LABELLED, LABELS, PIXELS, PNGS, write_hdf5
from support import assert_same, real, render, samples, texture, viewgrain

RNG = np.random.default_rng(0)
COLUMNS = {
    "pixels": np.array(PIXELS),
    "flat": np.zeros((12, 900), ">i2") + np.arange(12, dtype=">i2")[:, None],
    "noise": RNG.normal(size=(12, 5, 7)).astype(">f4"),
    "flag": RNG.random(12) > 0.5,
}
STORAGE = {
    "contiguous": {},
    "chunks": {"chunks": True},
    "gzip": {"compression": "gzip"},
    "lzf": {"compression": "lzf"},
    "all filters": {"compression": "gzip", "shuffle": True, "fletcher32": True},
    "lzf and shuffle": {"compression": "lzf", "shuffle": True},
}


@pytest.mark.parametrize("rows_a_chunk", [1, 5])
@pytest.mark.parametrize("storage", STORAGE)
def test_rows_equal_h5pys_and_are_read_while_its_lock_is_held(tmp_path, storage, rows_a_chunk):
    with h5py.File(tmp_path / "x.h5", "w", userblock_size=512) as file:
        for name, values in COLUMNS.items():
            ragged = (rows_a_chunk, *(side if rows_a_chunk == 1 else side // 2 + 1 for side in values.shape[1:]))
            file.create_dataset(
                f"group/{name}", data=values, **STORAGE[storage] and STORAGE[storage] | {"chunks": ragged}
            )
    source, read = pickle.loads(pickle.dumps(vg.open(tmp_path / "x.h5"))), []
    with h5py._objects.phil:
        thread = threading.Thread(target=lambda: read.extend(samples(source)), daemon=True)
        thread.start()
        thread.join(60)
    native = {
        "image" if k == "pixels" else f"group/{k}": v.astype(v.dtype.newbyteorder("=")) for k, v in COLUMNS.items()
    }
    assert_same(read, [{name: values[i] for name, values in native.items()} for i in range(12)])


def test_other_storage_goes_through_h5py_even_while_the_user_has_the_file_open(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("scaled", data=np.arange(12).reshape(3, 4), scaleoffset=0)
        file.create_dataset("sparse", (3, 2), "f4", chunks=(1, 2), fillvalue=7)[1] = 1
        file.create_dataset("unwritten", (3,), "f4", fillvalue=2)
        file["text"] = ["a", "é", ""]
        file["pair"] = np.array([(1, 0.5)] * 3, [("n", "i4"), ("w", "f4")])
    with h5py.File(tmp_path / "x.h5", locking=False):
        view = vg.open(tmp_path / "x.h5")[2]
    values = {name: np.asarray(value).tolist() for name, value in view.items()}
    assert values == {
        "scaled": [8, 9, 10, 11],
        "sparse": [7, 7],
        "unwritten": 2,
        "text": "",
        "pair/n": 1,
        "pair/w": 0.5,
    }


@pytest.mark.parametrize(
    "columns",
    [
        {"a/b/photos": PIXELS, "a/species": np.array(LABELS, ">u2")},
        {"X": np.array(PIXELS).transpose(0, 3, 1, 2), "y": np.array(LABELS)[:, None], "mean": np.zeros(3)},
        {"blobs": PNGS, "targets": LABELS},
        {"files": np.array(PNGS), "label_ids": LABELS},
    ],
)
def test_the_picture_and_label_are_found_under_other_names(tmp_path, columns):
    assert_same(samples(vg.open(write_hdf5(tmp_path / "x.h5", columns))), LABELLED)


@pytest.mark.parametrize("pattern", ["{split}/{name}", "{name}_{split}", "{split}_set_{name}", "{split}{name}"])
def test_splits_by_group_or_name(tmp_path, pattern):
    parts = {"train": slice(9), "test": slice(9, None)}
    columns = {
        pattern.format(split=s, name=n): v[rows] for s, rows in parts.items() for n, v in (("X", PIXELS), ("Y", LABELS))
    }
    assert_same(samples(vg.open(write_hdf5(tmp_path / "x.h5", columns), split="test")), LABELLED[9:])


def test_masks_and_depth_follow_the_picture_and_columns_can_be_chosen(tmp_path):
    red = np.array(PIXELS)[..., 0]
    path = write_hdf5(
        tmp_path / "x.h5", {"rgb": PIXELS, "masks": red, "depth": red / 2, "fine": LABELS, "coarse": [0] * 12}
    )
    out = render(vg.open(path)[3], vg.transforms.RandomCrop(8))
    np.testing.assert_array_equal(out["masks"], out["image"][..., 0])
    np.testing.assert_array_equal(out["depth"], out["masks"] / 2)
    assert "label" not in out
    assert_same(samples(vg.open(path, columns={"image": "/rgb", "label": "fine"})), LABELLED)
    with pytest.raises(vg.DataError, match=r"no column 'nope'.*'rgb'"):
        vg.open(path, columns={"image": "nope"})


@pytest.mark.parametrize(
    ("columns", "label"),
    [
        ({"class_id": LABELS, "year": [2000] * 12}, 999),
        ({"labels": np.float32(LABELS), "width": [22] * 12}, 999),
        ({"fine_labels": LABELS, "coarse_labels": [0] * 12}, None),
        ({"year": [2000] * 12, "class_names": np.array([b"cat", b"dog"] * 6)}, None),
    ],
)
def test_no_other_column_passes_for_the_label(tmp_path, columns, label):
    source = vg.open(write_hdf5(tmp_path / "x.h5", {"images": PIXELS} | columns))
    assert (source[0].get("label"), source.class_names) == (label, ())


def test_files_that_are_not_columns_of_records_are_refused(tmp_path):
    with pytest.raises(vg.DataError, match="a dataset for each picture"):
        vg.open(write_hdf5(tmp_path / "each.hdf", {str(i): PIXELS[i] for i in range(5)}))
    write_hdf5(tmp_path / "train_x.h5", {"x": PIXELS})
    write_hdf5(tmp_path / "train_y.h5", {"y": LABELS})
    with pytest.raises(vg.DataError, match="no field in common"):
        vg.open(tmp_path / "*.h5")


def test_labels_of_another_length_are_an_error(tmp_path):
    with pytest.raises(vg.DataError, match="images has 12, labels has 11"):
        vg.open(write_hdf5(tmp_path / "x.h5", {"images": PIXELS, "labels": LABELS[1:]}))


@pytest.mark.slow
def test_info_points_out_slow_chunks_and_wrapped_labels(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("images", (12, 32, 32, 3), "u1", chunks=(6, 16, 16, 3), compression="gzip")
        file["labels"] = np.array(LABELS).astype(np.uint8)
    slow, wrapped = json.loads(viewgrain("info", tmp_path / "x.h5", "--json").stdout)["notes"]
    assert "images has chunks of (6, 16, 16, 3)" in slow
    assert "uint8" in wrapped


def test_values_in_other_files_are_not_followed(tmp_path):
    (tmp_path / "secret").write_bytes(bytes(8))
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("x", (8,), "u1", external=[(str(tmp_path / "secret"), 0, 8)])
    with pytest.raises(vg.DataError, match="other files"):
        vg.open(tmp_path / "x.h5")


@pytest.mark.slow
@pytest.mark.parametrize(
    "storage", [{"compression": "gzip"}, {"fletcher32": True}, {"compression": "lzf", "fletcher32": True}]
)
def test_a_damaged_chunk_is_a_data_error_unless_h5py_reads_it_too(tmp_path, storage):
    path = write_hdf5(tmp_path / "x.h5", {"images": np.array(PIXELS) // 32}, chunks=(1, 14, 22, 3), **storage)
    with h5py.File(path) as file:
        chunk = file["images"].id.get_chunk_info(4)
    data, rng, right = path.read_bytes(), np.random.default_rng(0), 0
    for _ in range(40):
        damaged = bytearray(data)
        damaged[chunk.byte_offset + rng.integers(chunk.size)] ^= 1 << rng.integers(8)
        path.write_bytes(damaged)
        with contextlib.suppress(vg.DataError):
            row = render(vg.open(path)[4])["image"]
            with h5py.File(path) as file:  # Deflate's Adler-32 misses about one flipped bit in 500 here.
                np.testing.assert_array_equal(row, file["images"][4])
            right += 1
    assert right < 5


def test_the_real_cats_equal_h5py():
    source = vg.open(real("hdf5_cats"))
    with h5py.File(real("hdf5_cats/test_catvnoncat.h5")) as file:
        expected = [
            {"image": x, "label": np.int32(y)} for x, y in zip(file["test_set_x"], file["test_set_y"], strict=True)
        ]
    assert_same(samples(source), expected)
    assert source.class_names == ("non-cat", "cat")


def write_matlab(path, **arrays):
    """Each array has the shape that MATLAB shows."""
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, array in arrays.items():
            kind = "char" if name == "title" else "double"
            file.create_dataset(name, data=array.T, compression="gzip").attrs["MATLAB_class"] = np.bytes_(kind)
    return path


@pytest.mark.parametrize("axis", [-1, 0])
def test_matlabs_arrays_are_upright(tmp_path, caplog, axis):
    depths = np.float32(np.array(PIXELS)[..., 0] + 1.0)
    path = write_matlab(
        tmp_path / "a.mat",
        images=np.moveaxis(np.array(PIXELS), 0, axis),
        depths=np.moveaxis(depths, 0, axis),
        labels=np.array(LABELS, float)[:, None],
        tilt=np.arange(36.0).reshape(12, 3),
        title=np.zeros((1, 12), np.uint16),
    )
    source = pickle.loads(pickle.dumps(vg.open(path)))
    expected = [LABELLED[i] | {"depths": depths[i], "tilt": np.arange(3.0) + 3 * i} for i in range(12)]
    assert_same(samples(source), expected)
    assert any("title" in warning for warning in caplog.messages)


@pytest.mark.parametrize("maxshape", [(12, None, 7), (12, 5, None), (None, 5, 7), (None, None, 7)])
@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_unlimited_axes_and_unwritten_columns_give_what_h5py_gives(tmp_path, libver, maxshape):
    with h5py.File(tmp_path / "a.h5", "w", libver=libver, userblock_size=1024) as file:
        file.create_dataset("noise", data=COLUMNS["noise"], chunks=(1, 2, 3), maxshape=maxshape)
        file.create_dataset("never", (12, 3), "i4", fillvalue=-5)
        file.create_dataset("never_chunked", (12, 3), "i4", fillvalue=-6, chunks=(2, 2))
    source = vg.open(tmp_path / "a.h5")
    with h5py.File(tmp_path / "a.h5") as file:
        for name, column in file.items():
            assert np.array_equal([view[name] for view in source], column[:])


def test_labels_with_axes_of_one_are_no_pictures(tmp_path):
    """PatchCamelyon stores its labels as uint8 of shape (N, 1, 1, 1), in files of their own."""
    columns = {
        "x": np.stack([texture(12, 16, i) for i in range(6)]),
        "y": np.uint8([0, 1, 1, 0, 1, 0]).reshape(6, 1, 1, 1),
    }
    (tmp_path / "apart").mkdir()
    for path, names in (("both.h5", "xy"), ("apart/train_x.h5", "x"), ("apart/train_y.h5", "y")):
        with h5py.File(tmp_path / path, "w") as file:
            file.update({name: columns[name] for name in names})
    assert vg.open(tmp_path / "both.h5").labels.tolist() == [0, 1, 1, 0, 1, 0]
    with pytest.raises(vg.DataError, match="no field in common"):
        vg.open(tmp_path / "apart")


def test_a_fill_value_of_negative_size_does_not_crash(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=np.eye(4), chunks=(1, 4))
    # The message's version, its two times, that the value is defined, and its size.
    message = re.search(rb"\x02\x03[\x00\x02]\x01(\0{4})", data := path.read_bytes())
    path.write_bytes(data[: message.start(1)] + b"\0\0\xf8\xff" + data[message.end(1) :])
    result = viewgrain("info", path)
    assert (result.returncode, "truncated or damaged" in result.stderr) == (1, True)
