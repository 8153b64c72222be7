import gzip
import pickle
import sys
import tracemalloc
import zlib

import numpy as np
import pytest
from object_data import PACK, frames, header
from tensorflow_datasets.proto import tf_example_pb2

import viewgrain as vg
from support import assert_same, encode, real, samples, texture
from viewgrain.grain_sources.files.local import LocalFile
from viewgrain.grain_sources.records import tf_example, tfrecord

WORKED = bytes.fromhex(
    "2b00000000000000 861bc34b 0a29 0a14 0a05696d616765 120b 0a09 0a0100 0a017f 0a01ff"
    "0a11 0a0178 120c 120a 0a08 0000003f 0000803f 2b77cf11"
)
PAYLOADS = [np.random.default_rng(i).bytes(300 + 40_000 * (i % 3)) for i in range(6)]


def written(tmp_path, data, name="data"):
    (tmp_path / name).write_bytes(data)
    return str(tmp_path / name)


def test_the_worked_record(tmp_path):
    (record,) = tfrecord.stream(LocalFile(written(tmp_path, WORKED)))
    features = tf_example.parse_lazily(record, "x")
    assert (tf_example.bytes_each(features["image"]).tolist(), features["x"].tolist()) == ([0, 127, 255], [0.5, 1])
    assert tfrecord.framed(record) == WORKED


def test_unpacked_floats_and_strings_that_only_look_like_single_bytes():
    record = bytes.fromhex("0a13 0a11 0a0178 120c 120a 0d0000003f 0d0000803f")
    assert tf_example.parse_lazily(record, "x")["x"].tolist() == [0.5, 1]
    assert tf_example.bytes_each(b"\x0a\x04\x00\x0a\x01\x00") is None


@pytest.mark.parametrize("compression", PACK)
def test_any_tfrecord_converts_by_its_content(tmp_path, compression):
    path = written(tmp_path, PACK[compression](frames(PAYLOADS)))
    assert [view["data"] for view in vg.convert(path, tmp_path / "out", workers=0)] == PAYLOADS
    assert {file.suffix for file in (tmp_path / "out").iterdir()} == {".json", ".array_record", ".npy"}
    if compression != "plain":
        with pytest.raises(vg.DataError, match="viewgrain convert"):
            vg.open(path)


@pytest.mark.parametrize("length", [0, 0x8B1F, 0x9C78])
def test_a_plain_file_may_start_like_a_compressed_one(tmp_path, length):
    assert vg.open(written(tmp_path, frames([bytes(length), b"x"])))[0]["data"] == bytes(length)


def test_joined_gzip_members_may_divide_a_record(tmp_path):
    data = frames(PAYLOADS)
    joined = gzip.compress(data[:5]) + gzip.compress(b"") + gzip.compress(data[5:999]) + gzip.compress(data[999:])
    assert list(tfrecord.stream(LocalFile(written(tmp_path, joined + bytes(9))))) == PAYLOADS


def test_plain_shards_open_in_place_and_are_scanned_once(tmp_path, monkeypatch):
    pictures = [texture(20, 30, i) for i in range(4)]
    records = []
    for number, picture in enumerate(pictures):
        example = tf_example_pb2.Example()
        example.features.feature["image/encoded"].bytes_list.value.append(encode(picture))
        example.features.feature["image/class/label"].int64_list.value.append(300 + number)
        example.features.feature["row"].bytes_list.value.extend(bytes([value]) for value in picture[0].flat)
        records.append(example.SerializeToString())
    written(tmp_path, frames(records[:3]), "train-00000-of-00001")
    written(tmp_path, frames(records[3:]), "validation-00000-of-00001")
    expected = [{"image": p, "label": np.int32(300 + i), "row": p[0].ravel()} for i, p in enumerate(pictures)]
    monkeypatch.setattr("viewgrain.grain_sources.files.local.time.time", lambda: 0)  # The files count as settled.
    assert_same(samples(pickle.loads(pickle.dumps(vg.open(tmp_path)))), expected)
    monkeypatch.delattr(tfrecord.TfRecordFile, "_scan")
    assert_same(samples(vg.open(tmp_path, split="validation")), expected[3:])


def _flipped(data, at):
    return data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :]


GOOD, THIRD = frames(PAYLOADS[:2]), frames(PAYLOADS[2:3])
DAMAGE = {
    "length": (_flipped(THIRD, 5), "length fails its checksum"),
    "payload": (_flipped(THIRD, 500), "record fails its checksum"),
    "checksum": (_flipped(THIRD, len(THIRD) - 1), "record fails its checksum"),
    "cut header": (THIRD[:7], "after 2 whole records"),
    "cut payload": (THIRD[:999], "after 2 whole records"),
    "cut checksum": (THIRD[:-1], "after 2 whole records"),
    "absurd length": (header(2**62) + THIRD, "claims 4,611"),
    "large length": (header(2**30) + THIRD, "after 2 whole records"),
}


@pytest.mark.parametrize("compression", PACK)
@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_names_its_record_in_little_memory(tmp_path, compression, damage):
    path, convert = written(tmp_path, PACK[compression](GOOD + DAMAGE[damage][0])), vg.convert
    tracemalloc.start()
    try:
        with pytest.raises(vg.DataError, match=f"record 2: .*{DAMAGE[damage][1]}"):
            convert(path, tmp_path / "out", workers=0)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("pack", [gzip.compress, zlib.compress])
def test_no_cut_or_flip_of_the_compressed_stream_passes(tmp_path, pack):
    payloads = [b"record %d " % i * 9 for i in range(4)]
    data = pack(frames(payloads))
    for at in range(10, len(data)):
        with pytest.raises(vg.DataError, match=r"record \d: .*cut short"):
            list(tfrecord.stream(LocalFile(written(tmp_path, data[:at]))))
        try:
            outcome = list(tfrecord.stream(LocalFile(written(tmp_path, _flipped(data, at)))))
        except vg.DataError as error:
            outcome = error.where
        assert outcome == payloads or ": record " in outcome  # Some bits only pad.


def test_a_stream_is_never_whole_in_memory(tmp_path):
    path = written(tmp_path, gzip.compress(frames([bytes(2**18)]) * 256, 1))
    tracemalloc.start()
    try:
        assert sum(map(len, tfrecord.stream(LocalFile(path)))) == 2**26
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


def test_the_real_morris_sequence():
    source = vg.open(real("grain_testdata") / "morris_sequence_first_5.tfrecord")
    assert [view["data"] for view in source] == [b"1", b"1 1", b"2 1", b"1 2 1 1", b"1 1 1 2 2 1"]


@pytest.mark.parametrize("has_tfds", [True, False])
def test_the_real_bridge_episodes_convert(tmp_path, monkeypatch, has_tfds):
    data = next(real("tfds_bridge").rglob("*.tfrecord-*")).read_bytes()
    stored = tf_example_pb2.Example.FromString(data[12 : 12 + int.from_bytes(data[:8], "little")]).features.feature
    if not has_tfds:
        monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    source = vg.convert(real("tfds_bridge"), tmp_path, workers=0)
    assert (source.splits, set(source[0])) == ({"train": [range(25)]}, set(stored))
    assert source[0]["steps/observation/image_0"] == list(stored["steps/observation/image_0"].bytes_list.value)
    actions = np.float32(stored["steps/action"].float_list.value)
    np.testing.assert_array_equal(
        source[0]["steps/action"], actions.reshape(-1, 7) if has_tfds else actions, strict=True
    )
