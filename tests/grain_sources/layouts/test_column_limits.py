"""Damage, limits, memory and text in the containers of columns."""

import contextlib
import io
import json
import shutil
import struct
import tracemalloc
import zipfile

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import viewgrain as vg
from examples import write_hdf5, write_lmdb, write_tar, write_zip
from support import ROOT, encode, texture, warnings_of
from viewgrain.grain_sources.records import npy_rows, row_groups

PNG = encode(texture(60, 90))


def npy(header, version=1):
    return (
        b"\x93NUMPY"
        + bytes([version, 0])
        + struct.pack("<H" if version == 1 else "<I", len(header))
        + header
        + bytes(64)
    )


def claiming(shape, descr="<f4"):
    return npy(repr({"descr": descr, "fortran_order": False, "shape": shape}).encode())


BAD_ARRAYS = {
    "huge": claiming((2**30, 4)),
    "negative": claiming((-1, 4)),
    "empty rows": claiming((2**60, 0)),
    "empty items": claiming((2**60,), "V0"),
    "nested": npy(b"(" * 4000 + b")" * 4000),
    "signs": npy(b"-" * 9000 + b"1"),
    "unclosed": npy(b"{'descr': '''"),
    "no characters": claiming((1,), "<U1")[:-64] + b"\xff" * 4,
    "long header": b"\x93NUMPY\2\0\xff\xff\xff\xf0" + bytes(64),
}


@pytest.mark.parametrize("name", BAD_ARRAYS)
def test_a_bad_header_allocates_nothing(tmp_path, name):
    (tmp_path / "a.npy").write_bytes(data := BAD_ARRAYS[name])
    paths = [
        tmp_path / "a.npy",
        write_zip(tmp_path / "a.npz", {"x.npy": data}),
        write_zip(tmp_path / "b.npz", {"x.npy": data}, zipfile.ZIP_STORED),
    ]
    tracemalloc.start()
    try:
        for path in (*paths, write_tar(tmp_path / "a.tar", {"0.npy": data, "0.cls": b"1"})):
            with pytest.raises(vg.DataError, match="truncated or damaged"):
                vg.open(path)[0]
        assert tracemalloc.get_traced_memory()[1] < 2**26
    finally:
        tracemalloc.stop()


@pytest.mark.filterwarnings("ignore:Stored array in format")
@pytest.mark.parametrize(
    "array", [np.arange(6, dtype=">i2").reshape(2, 3).T, np.ones(2, [("高さ", "f4")]), np.array("é"), np.ones((0, 4))]
)
def test_sound_arrays_equal_numpys(array):
    np.save(file := io.BytesIO(), array)
    np.testing.assert_array_equal(npy_rows.npy(file.getvalue(), "a"), array, strict=True)


def test_a_compressed_arrow_buffer_that_claims_a_terabyte(tmp_path):
    pyarrow.feather.write_feather(pa.table({"v": np.zeros(12345, np.int64)}), path := tmp_path / "a.arrow", "lz4")
    assert row_groups.cost(vg.open(path)).total_bytes == pytest.approx(8 * 12345, rel=0.01)
    path.write_bytes(path.read_bytes().replace(struct.pack("<q", 8 * 12345), struct.pack("<q", 2**40)))
    with pytest.raises(vg.DataError, match="claims to hold 1,099,511,627,776"):
        vg.open(path)[0]


def test_nested_features_and_groups(tmp_path):
    pq.write_table(pa.table({"a": [1]}, metadata={"huggingface": "[" * 100_000}), tmp_path / "a.parquet")
    with pytest.raises(vg.DataError, match="its features"):
        vg.open(tmp_path / "a.parquet")
    with h5py.File(tmp_path / "deep.h5", "w") as file:
        file["/".join("g" * 200)] = np.arange(3)
    with pytest.raises(vg.DataError, match="over 64 deep"):
        vg.open(tmp_path / "deep.h5")
    with h5py.File(tmp_path / "loop.h5", "w") as file:
        file["g/values"] = np.arange(3)
        file["g/up"], file["g/z"], file["soft"] = file["/"], file["g/values"], h5py.SoftLink("/soft")
    assert dict(vg.open(tmp_path / "loop.h5")[2]) == {"g/values": 2}
    with pytest.raises(vg.DataError):
        vg.open(tmp_path / "loop.h5", columns={"a": "soft"})


def test_damaged_statistics_in_a_footer_end_no_process(tmp_path):
    pq.write_table(pa.table({"v": [[1.0, None]] * 4}), path := tmp_path / "a.parquet")
    data = path.read_bytes()
    for at in range(len(data) - 8 - struct.unpack("<I", data[-8:-4])[0], data.index(b"ARROW:schema")):
        (damaged := tmp_path / f"{at}.parquet").write_bytes(data[:at] + bytes([data[at] ^ 2]) + data[at + 1 :])
        with contextlib.suppress(vg.DataError):
            vg.open(damaged)[0]


@pytest.mark.parametrize("cell", [PNG.ljust(80_000), np.zeros(10_000, np.int64)], ids=["pictures", "numbers"])
def test_the_cache_and_its_estimate_count_decoded_bytes(tmp_path, monkeypatch, cell):
    pq.write_table(pa.table({"values": [cell] * 400}), tmp_path / "a.parquet", 20)
    monkeypatch.setenv(row_groups.VARIABLE, "8000000")
    row_groups.cache.clear()
    source, before = vg.open(tmp_path / "a.parquet"), pa.total_allocated_bytes()
    for index in range(0, 400, 20):
        source[index]
    assert 3e6 < pa.total_allocated_bytes() - before < 12e6
    assert row_groups.cost(source).total_bytes == pytest.approx(32e6, rel=0.05)


def test_saved_datasets_list_their_files(tmp_path, caplog):
    saved = shutil.copytree(ROOT / "tests/stored/huggingface/saved", tmp_path / "saved")
    splits, shard = vg.open(saved).splits, saved / "test/data-00000-of-00001.arrow"
    shutil.copytree(saved / "test", saved / "stale")
    for name in ("data-00000-of-00001.arrow", "cache-0a.arrow"):
        shutil.copy(shard, saved / "train" / name)
    assert vg.open(saved).splits == splits
    assert not any("not read" in warning for warning in caplog.messages)
    assert len(vg.open(saved / "train")) == len(vg.open(saved, split="train"))
    shard.rename(saved / "test/cache-1b.arrow")
    with pytest.raises(vg.DataError, match=r"test/data-00000-of-00001.arrow: state.json lists"):
        vg.open(saved)
    (saved / "test/state.json").write_text(json.dumps({"_data_files": [{"filename": "cache-1b.arrow"}]}))
    assert vg.open(saved).splits == splits
    shutil.rmtree(saved / "extra")
    with pytest.raises(vg.DataError, match=r"extra/state\.json"):
        vg.open(saved)


@pytest.mark.parametrize(
    "pattern", ["{}.parquet", "{}-00000-of-00001.parquet", "{}/0.parquet", "coco-{}.arrow", "{}_000.parquet"]
)
@pytest.mark.parametrize("tests", [("test_2014", "test_2017"), ("test_seen", "test_unseen"), ("test_v1", "test_v2")])
def test_splits_stay_apart(tmp_path, pattern, tests):
    for number, split in enumerate(("train", *tests)):
        (path := tmp_path / pattern.format(split)).parent.mkdir(exist_ok=True)
        pq.write_table(pa.table({"number": [number]}), path)
    assert [view["number"] for view in vg.open(tmp_path, split=tests[1])] == [2]
    with pytest.raises((vg.DataError, ValueError), match=tests[0]):
        vg.open(tmp_path, split="test")


def test_partition_folders_are_columns(tmp_path):
    table = {
        "image": [PNG] * 4,
        "label": ["owl", "a/b", "owl", None],
        "year": [7, 7, 9, 9],
        "split": ["train"] * 3 + ["test"],
    }
    pq.write_to_dataset(pa.table(table), tmp_path, partition_cols=["split", "label", "year"])
    source = vg.open(tmp_path)
    assert (source.class_names, source.labels.tolist()) == (("a/b", "owl"), [-1, 0, 1, 1])
    assert [(view["label"], view["year"]) for view in vg.open(tmp_path, split="train")] == [(0, 7), (1, 7), (1, 9)]


def test_a_partition_with_one_value(tmp_path):
    pq.write_to_dataset(pa.table({"a": [1, 2], "kind": ["cat"] * 2, "b": [3, 4]}), tmp_path, ["kind", "b"])
    assert dict(vg.open(tmp_path)[1]) == {"a": 2, "kind": "cat", "b": 4}


WORD = "кошка"
TEXTS = {
    "txt": lambda path, data: write_tar(path / "a.tar", {"0.png": PNG, "0.cls": b"1", "0.txt": data}),
    "json": lambda path, data: write_tar(path / "a.tar", {"0.png": PNG, "0.cls": b"1", "0.json": b'"%b"' % data}),
    "label": lambda path, data: write_lmdb(path / "a", {"image-1": PNG, "label-1": data}),
    "caption": lambda path, data: write_hdf5(path / "a.h5", {"caption": np.array([data] * 2), "n": [1, 2]}),
    "title": lambda path, data: np.savez(path / "a", title=np.array([data] * 2)) or path / "a.npz",
}


@pytest.mark.parametrize("field", TEXTS)
def test_text_is_never_garbled(tmp_path, field):
    (tmp_path / "utf").mkdir()
    assert vg.open(TEXTS[field](tmp_path / "utf", WORD.encode()))[0][field] == WORD
    path = TEXTS[field](tmp_path, WORD.encode("cp1251"))
    with pytest.raises(vg.DataError, match="encoding="):
        vg.open(path)[0]
    assert vg.open(path, encoding="cp1251")[0][field] == WORD


def test_no_array_is_dropped_without_a_warning(tmp_path, caplog):
    pictures = np.stack([texture(6, 9)] * 5)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update({"images": pictures, "mean": np.zeros(3), "far": h5py.ExternalLink("b.h5", "x")})
    np.savez(tmp_path / "a", x_train=pictures, x_test=pictures, palette=np.zeros((7, 3)))
    assert [text.rpartition(": ")[2] for text in warnings_of(caplog, tmp_path / "a.h5")] == ["far.", "mean."]
    assert "palette" in warnings_of(caplog, tmp_path / "a.npz")[0]
