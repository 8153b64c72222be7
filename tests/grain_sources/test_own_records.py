"""Anyone's ArrayRecord, LMDB and HDF5 files: dicts that are recognised, and bytes for `decode=`."""

import datetime
import json
import pickle
import struct
import tracemalloc

import cloudpickle
import flax.serialization
import grain
import h5py
import msgpack
import numpy as np
import pytest
from array_record.python.array_record_module import ArrayRecordReader, ArrayRecordWriter

import servers
import viewgrain as vg
from examples import COUNT, LABELS, PIXELS, PNGS, write_array_record, write_hdf5, write_lmdb, write_zip
from support import real, render
from viewgrain import transforms as T
from viewgrain.core.errors import Undecodable
from viewgrain.grain_sources import ArrayRecordSource, HDF5Source, LMDBSource
from viewgrain.grain_sources.records import flat_pickles, message_pack, tfrecord
from viewgrain.grain_sources.records.array_record_file import ArrayRecordFile

DICTS = [{"image": png, "label": label} for png, label in zip(PNGS, LABELS, strict=True)]
PICKLES = list(map(pickle.dumps, DICTS))
OWN = [struct.pack("<H", label) + png for png, label in zip(PNGS, LABELS, strict=True)]
DEPTH = np.arange(14 * 22, dtype=np.float32).reshape(14, 22)


def own(data):
    return {"image": data[2:], "label": int.from_bytes(data[:2], "little")}


def as_msgpack_numpy(array):
    """What `msgpack_numpy.encode` returns."""
    if isinstance(array, np.generic):
        return {b"nd": False, b"type": array.dtype.str, b"data": array.tobytes()}
    return {b"nd": True, b"type": array.dtype.str, b"kind": b"", b"shape": array.shape, b"data": array.tobytes()}


def with_bytes_keys(record):
    return {name.encode(): value for name, value in record.items()}


def write_tfrecord(path, records):
    path.write_bytes(b"".join(map(tfrecord.framed, records)))
    return path


def keyed(key, **more):
    return lambda path, records: write_lmdb(path, {key(i): data for i, data in enumerate(records)} | more)


PACKINGS = {
    "pickle": pickle.dumps,
    "pickle with bytes keys": lambda record: pickle.dumps(with_bytes_keys(record)),
    "msgpack-numpy": lambda record: msgpack.packb(with_bytes_keys(record), default=as_msgpack_numpy),
    "old msgpack": lambda record: msgpack.packb(record, default=as_msgpack_numpy, use_bin_type=False),
    "Flax": flax.serialization.msgpack_serialize,
}
LMDBS = {
    "numbered LMDB": keyed(str, __len__=msgpack.packb(COUNT), __keys__=msgpack.packb([])),
    "named LMDB": keyed(lambda i: f"n{i // 2}/photo {i}.JPEG", length=str(COUNT), classes="a b"),
    "LMDB by class": keyed(lambda i: f"{'cat' if i < 6 else 'dog'}_{i % 6}"),
    "binary LMDB": keyed(lambda i: (40 + 2 * i).to_bytes(8)),
}
WRITERS = {"ArrayRecord": write_array_record, "TFRecord": write_tfrecord, **LMDBS}


def assert_whole(source):
    assert [view["label"] for view in source] == LABELS
    assert {type(view["label"]) for view in source} == {np.int32}
    np.testing.assert_array_equal([render(view)["image"] for view in source], PIXELS)


@pytest.mark.parametrize("writer", WRITERS.values(), ids=WRITERS)
def test_dicts_are_read_alike_in_every_container_and_packing(tmp_path, writer):
    for name, pack in PACKINGS.items():
        records = [pack(each | {"depth": DEPTH, "weight": np.float32(0.5), "text": "é"}) for each in DICTS]
        assert_whole(source := vg.open(writer(tmp_path / name, records)))
        assert (source[3]["text"], source[3]["weight"], source.catalog.is_foreign) == ("é", 0.5, False)
        np.testing.assert_array_equal(render(source[3], T.RandomFlip(1))["depth"].squeeze(), DEPTH[:, ::-1])


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_a_flat_dict_is_read_as_the_unpickler_reads_it(protocol):
    values = [0, 255, 65535, -(2**31), 0.1, None, True, False, b"", b"u.", PNGS[0] * 200, "é", "long" * 99]
    data = pickle.dumps(record := {f"key {i}": value for i, value in enumerate(values)}, protocol)
    assert repr(flat_pickles.load(data)) == repr(record)
    for other in (record | {"list": [1]}, record | {"again": values[-1]}, record | {"large": 2**40}):
        assert flat_pickles.load(pickle.dumps(other, protocol)) is None
    assert flat_pickles.load(data[:1000] + data[-2:]) is None


def test_pairs_and_stated_channels(tmp_path):
    assert_whole(vg.open(write_array_record(tmp_path / "a", map(msgpack.packb, zip(PNGS, LABELS, strict=True)))))
    path = write_array_record(tmp_path / "b", [pickle.dumps({"image": PIXELS[0][:3, :5].transpose(2, 1, 0)})])
    pixels = render(ArrayRecordSource(path, channels="first")[0])["image"]
    np.testing.assert_array_equal(pixels, PIXELS[0][:3, :5].swapaxes(0, 1))


@pytest.mark.parametrize("data", [b"7", b"\x80", b"\x92\x01\x02", b"\x81\x01\x02", b"\x81\xa1a\x01more", b"", b"N."])
def test_other_bytes_stay_bytes(tmp_path, data):
    assert ArrayRecordSource(write_array_record(tmp_path / "a", [data] * 3))[0]["data"] == data


def test_grains_own_digits_stay_bytes():
    files = sorted(real("grain_testdata").glob("digits*"))
    stored = [data for file in files for data in ArrayRecordReader(str(file)).read_all()]
    assert [view["data"] for view in ArrayRecordSource(files)] == stored


def test_pickles_of_other_classes_run_no_code_unless_decode_does(tmp_path, caplog):
    records = [pickle.dumps(each | {"day": datetime.date(2020, 1, 2)}) for each in DICTS]
    path = write_array_record(tmp_path / "a", records)
    assert vg.open(path)[1]["data"] == records[1]
    assert "decode=pickle.loads" in caplog.text
    assert_whole(ArrayRecordSource(path, decode=pickle.loads))


@pytest.mark.parametrize("pack", [pickle.dumps, msgpack.packb])
def test_one_damaged_dict_is_one_bad_record(tmp_path, pack):
    source = vg.open(write_array_record(tmp_path / "a", [pack(DICTS[0])[:-9], *map(pack, DICTS[1:])]))
    assert source[1]["label"] == LABELS[1]
    with pytest.raises(vg.DataError, match=r"a: record 0: .* is damaged"):
        source[0]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\x91" * 101 + b"\1", "nested"),
        (b"\x91" * 5000 + b"\1", "nested"),
        (b"\xdd\0\1\0\0" * 500 + bytes(2**16), "damaged"),
        (msgpack.packb(as_msgpack_numpy(DEPTH) | {b"shape": [2**40]}), "damaged"),
        (msgpack.packb(as_msgpack_numpy(DEPTH) | {b"type": "|O8"}), "only numbers and text"),
        (msgpack.packb(msgpack.ExtType(9, b"x")), "extension type 9"),
    ],
    ids=range(6),
)
def test_messagepack_is_refused_before_its_claims_are_allocated(data, cause):
    tracemalloc.start()
    try:
        with pytest.raises(Undecodable, match=cause):
            message_pack.load(data)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


def test_every_way_to_name_shards(tmp_path):
    files = [
        write_array_record(tmp_path / f"part{n}.array_record", PICKLES[4 * i :][:4]) for i, n in enumerate((1, 2, 10))
    ]
    for path in (files, list(map(str, files)), tmp_path, tmp_path / "part*"):
        assert_whole(source := ArrayRecordSource(path))
        assert_whole(ArrayRecordSource(path, decode=pickle.loads))
        assert (source.layout, source.fingerprint) == ("arrayrecord_items", vg.open(path).fingerprint)
    assert_whole(copy := pickle.loads(pickle.dumps(source)))
    assert type(copy) is ArrayRecordSource


@pytest.mark.usefixtures("offline", "cache")
def test_shards_in_a_bucket(web, root):
    (root / "mine").mkdir()
    for number in range(2):
        write_array_record(root / f"mine/{number}.array_record", OWN[6 * number :][:6])
    source = ArrayRecordSource("s3://bucket/mine", own, storage_options=servers.s3_options(web.url))
    assert_whole(source)
    assert source.catalog.is_remote


def test_held_out_shards_and_keys_stay_held_out(tmp_path):
    (tmp_path / "shards").mkdir()
    write_array_record(tmp_path / "shards/train.array_record", OWN[:9])
    write_array_record(tmp_path / "shards/val.array_record", OWN[9:])
    keyed(lambda i: f"{'train' if i < 9 else 'val'}/{i}")(tmp_path / "lmdb", OWN)
    for kind, path in ((ArrayRecordSource, "shards"), (LMDBSource, "lmdb")):
        assert kind(tmp_path / path, own).splits == {"train": [range(9)], "val": [range(9, 12)]}
        assert kind(tmp_path / path, own, split="val").labels.tolist() == LABELS[9:]


@pytest.mark.parametrize("options", ["", "group_size:5,brotli", "group_size:65536"])
def test_a_group_is_decompressed_once(tmp_path, monkeypatch, options):
    writer = ArrayRecordWriter(str(tmp_path / "a"), options)
    list(map(writer.write, PICKLES)), writer.close()
    source, read, original = ArrayRecordSource(tmp_path / "a"), [], ArrayRecordFile.read_many
    monkeypatch.setattr(ArrayRecordFile, "read_many", lambda s, many, i: read.append(many) or original(s, many, i))
    assert [source[i]["label"] for i in range(COUNT)[::-1]] == LABELS[::-1]
    assert sorted(i for many in read for i in many) == list(range(COUNT))
    assert len(read) == {"": 12, "group_size:5,brotli": 3, "group_size:65536": 1}[options]


def test_large_groups_give_a_warning(tmp_path, caplog):
    writer = ArrayRecordWriter(str(tmp_path / "a"), "group_size:64,uncompressed")
    list(map(writer.write, [bytes(2**15)] * 64)), writer.close()
    vg.open(tmp_path / "a")
    assert "group_size:64" in caplog.text


def write_column(path, records):
    return write_hdf5(path, {"blobs": records})


DECODABLE = {
    "ArrayRecord": (ArrayRecordSource, write_array_record),
    "TFRecord": (vg.open, write_tfrecord),
    "HDF5": (HDF5Source, write_column),
    **{name: (LMDBSource, writer) for name, writer in LMDBS.items()},
}


@pytest.mark.parametrize(("kind", "writer"), DECODABLE.values(), ids=DECODABLE)
def test_decode(tmp_path, kind, writer):
    assert_whole(source := kind(path := writer(tmp_path / "mine", OWN), decode=own))
    assert source.catalog.is_foreign
    same = kind(path, decode=lambda data: vg.View(image=vg.Image(data[2:]), label=np.int32(own(data)["label"])))
    assert_whole(cloudpickle.loads(cloudpickle.dumps(same)))
    assert same.fingerprint == source.fingerprint != kind(path, decode=lambda d: own(d) | {"label": 1}).fingerprint

    fragile = kind(path, decode=lambda data: own(data) | {"share": 1 / own(data)["label"]})
    with pytest.raises(vg.DataError, match=r"mine: .+: decode raised ZeroDivisionError") as caught:
        fragile[3]
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_decode_gets_the_stored_bytes_whatever_they_look_like(tmp_path):
    for kind, writer in ((ArrayRecordSource, write_array_record), (LMDBSource, keyed(lambda i: f"image-{i}"))):
        path = writer(tmp_path / kind.__name__, PNGS)
        assert "image" in kind(path)[0]
        assert [dict(view) for view in kind(path, lambda data: {"raw": data})] == [{"raw": png} for png in PNGS]


def test_no_key_is_lost(tmp_path):
    for number, keys in enumerate((["cat", "dog", "more/a/1", "more/b/2"], [b"\0\1/.a.bcd", b"\0\2\\", b"\0\2]"])):
        source = LMDBSource(write_lmdb(tmp_path / str(number), dict(zip(keys, OWN, strict=False))), own)
        assert source.labels.tolist() == LABELS[: len(keys)]


def test_families_of_different_dicts_are_the_fields_of_one_record(tmp_path):
    keys = {f"{name}-{i}": msgpack.packb({name[0]: i}) for name in ("pose", "meta") for i in range(3)}
    assert dict(LMDBSource(write_lmdb(tmp_path / "a", keys))[2]) == {"pose": {"p": 2}, "meta": {"m": 2}}


def test_the_length_key_is_checked(tmp_path):
    records = list(map(msgpack.packb, DICTS * 5))[:49]  # As MessagePack, 49 is the text "1".
    assert len(LMDBSource(keyed(str, __len__=msgpack.packb(49))(tmp_path / "a", records))) == 49
    with pytest.raises(vg.DataError, match="claims 13 records and has 12"):
        LMDBSource(keyed(lambda i: f"a/b{i}", length="13")(tmp_path / "b", OWN), own)


def test_a_failure_of_decode_is_a_bad_record(tmp_path):
    source = ArrayRecordSource(write_array_record(tmp_path / "a", [*PICKLES[:5], b"?", *PICKLES[6:]]), pickle.loads)
    ds = vg.recipes.classification(source, 8, train=False)
    with pytest.raises(vg.DataError, match="a: record 5: decode raised"):
        list(vg.batches(ds, 4))
    batches = list(vg.batches(ds, 4, on_error="replace"))
    assert [int(i) for batch in batches for i in batch["index"][batch["valid"]]] == [*range(5), *range(6, 12)]


def test_hdf5_columns_beside_the_bytes(tmp_path):
    path = write_hdf5(tmp_path / "a.h5", {"blobs": OWN, "labels": LABELS})
    with h5py.File(path, "a") as file:
        file["notes"] = [json.dumps({"n": i}) for i in range(COUNT)]
    assert_whole(source := HDF5Source(path, lambda data: {"image": data[2:]}))
    assert source[2]["notes"] == '{"n": 2}'
    assert dict(HDF5Source(path, json.loads, columns={"data": "notes", "y": "labels"})[2]) == {"n": 2, "y": LABELS[2]}
    with pytest.raises(vg.DataError, match=r"any of left, right.*columns="):
        HDF5Source(write_hdf5(tmp_path / "b.h5", {"left": OWN, "right": OWN}), own)
    with pytest.raises(vg.DataError, match="needs a column of variable-length bytes"):
        HDF5Source(write_hdf5(tmp_path / "c.h5", {"images": PIXELS}), own)
    assert_whole(HDF5Source(write_hdf5(tmp_path / "d.h5", {"images": PIXELS, "labels": LABELS})))


def test_refusals(tmp_path, pictures):
    records, database = write_array_record(tmp_path / "a", OWN), LMDBS["binary LMDB"](tmp_path / "in/b", OWN)
    converted = tmp_path / "converted"
    vg.convert(pictures, converted, "lmdb", limit=2, workers=0)
    for kind, path, cause in (
        (LMDBSource, records, "it is ArrayRecord, not LMDB"),
        (HDF5Source, database.parent, "it is LMDB, not HDF5"),
        (ArrayRecordSource, converted, "it is LMDB, not ArrayRecord"),
        (ArrayRecordSource, write_zip(tmp_path / "c", {"a.png": PNGS[0]}), "it is ZIP, not ArrayRecord"),
        (ArrayRecordSource, pictures, "not made up of ArrayRecord files"),
        (LMDBSource, database, "Pass decode="),
        (lambda path: vg.open(path, decode=own), pictures, "decode= is for"),
        (lambda path: ArrayRecordSource(path, len)[0], records, "record 0: decode returned a int"),
    ):
        with pytest.raises(vg.DataError, match=cause):
            kind(path)
    with pytest.raises(ValueError, match="Leave decode= out"):
        LMDBSource(converted, own)
    with pytest.raises(TypeError, match="decode must be a function"):
        ArrayRecordSource(records, "pickle")


def test_a_subclasss_read_is_never_passed_by(tmp_path):
    class Doubled(HDF5Source):
        def read(self, index):
            return vg.View(x=2 * super().read(index)["x"])

    source = Doubled(write_hdf5(tmp_path / "a.h5", {"x": np.arange(8.0)}))
    (batch,) = vg.batches(vg.stream(source, [T.Select("x"), T.Render()], train=False), 8)
    assert (batch["x"].tolist(), source.catalog.is_foreign) == (list(range(0, 16, 2)), True)
    assert source.fingerprint != HDF5Source(tmp_path / "a.h5").fingerprint


@pytest.mark.slow
def test_a_lambda_reaches_our_workers_and_grains(tmp_path):
    source = ArrayRecordSource(write_array_record(tmp_path / "a", PICKLES), decode=lambda data: pickle.loads(data))
    ours = vg.batches(vg.stream(source, [T.Render()], train=False), 4, workers=1)
    grains = grain.DataLoader(
        data_source=source,
        sampler=grain.samplers.IndexSampler(COUNT, num_epochs=1),
        operations=[T.Render(), grain.transforms.Batch(4)],
        worker_count=1,
    )
    for batches in (ours, grains):
        np.testing.assert_array_equal(np.concatenate([np.array(batch["image"]) for batch in batches]), PIXELS)
