"""Reading, converting and dividing the multi-object datasets."""

import gzip
import json
import pickle

import h5py
import numpy as np
import pytest
from object_data import CATER, SCHEMAS, example, frames, numbered, scenes, write_port_file, write_records
from tensorflow_datasets.proto import tf_example_pb2

import viewgrain as vg
from support import FORMATS, assert_same, read_files, real, render, samples, viewgrain
from viewgrain.grain_sources.layouts.objects import schemas

TETROMINOES = "tetrominoes_train"
TWELVE = scenes(TETROMINOES, 12)


def ids(source):
    return [int(view["image_id"]) for view in source]


@pytest.fixture
def download(tmp_path):
    return write_records(tmp_path / "in/tetrominoes_train.tfrecords", TETROMINOES, TWELVE)


def test_the_real_tetrominoes_equal_protobufs_parse_and_partition_each_picture(tmp_path):
    path = real("multi_object") / "tetrominoes_mini.tfrecords"
    data, expected = gzip.decompress(path.read_bytes()), []
    while data:
        end = 12 + int.from_bytes(data[:8], "little")
        stored, data = tf_example_pb2.Example.FromString(data[12:end]).features.feature, data[end + 4 :]
        flat = {
            name: np.float32(f.float_list.value) if f.float_list.value else np.uint8([*map(ord, f.bytes_list.value)])
            for name, f in stored.items()
        }
        expected.append({name: values.reshape(SCHEMAS[TETROMINOES][name][1]) for name, values in flat.items()})
    found = samples(vg.convert(path, tmp_path))
    assert len(found) == 10
    assert_same(found, numbered(expected))
    for sample in found:
        assert ((sample["mask"] == 255).sum(axis=0) == 1).all()
        assert ((sample["mask"] == 0).sum(axis=0) == 3).all()
        assert np.array_equal(sample["image"].any(axis=-1), sample["mask"][0, ..., 0] == 0)


@pytest.mark.parametrize("stem", SCHEMAS)
def test_every_schema_is_known_by_its_features_in_every_container(tmp_path, stem):
    records = scenes(stem, 2)
    plain = write_records(tmp_path / "plain", stem, records, "plain")
    (tmp_path / "packed").write_bytes(gzip.compress(plain.read_bytes(), 0))
    port = write_port_file(tmp_path / "port", records)
    sources = [vg.open(plain), vg.open(port), vg.convert(tmp_path / "packed", tmp_path / "out", workers=0)]
    for source in sources:
        assert_same(samples(pickle.loads(pickle.dumps(source))), numbered(records))
        assert source.background_slots == (4 if "room" in stem else 1)
    assert len({source.fingerprint for source in sources}) == 1


def test_the_two_transposed_features_by_their_flat_positions():
    sprites = schemas.named_by("multi_dsprites_colored_on_colored.tfrecords")
    flat = np.zeros(64 * 64 * 5, np.uint8)
    flat[337] = 1
    assert np.argwhere(sprites.decode("mask", flat, "")).tolist() == [[2, 1, 3, 0]]
    cater = schemas.named_by("cater_with_masks_test.tfrecords-00007-of-00100")
    assert cater.decode("object_positions", np.arange(1089, dtype=np.float32), "")[2, 1, 0] == 105


def test_a_record_that_does_not_fit_names_its_feature(tmp_path):
    short = TWELVE[1] | {"mask": TWELVE[1]["mask"][:3]}
    with pytest.raises(vg.DataError, match=r"record 1 \(mask\)"):
        vg.convert(write_records(tmp_path / "x", TETROMINOES, [TWELVE[0], short]), tmp_path / "out")
    named = write_records(tmp_path / "tetrominoes_train.tfrecords", TETROMINOES, [short])
    with pytest.raises(vg.DataError, match=r"record 0 \(mask\).*tetrominoes"):
        vg.convert(named, tmp_path / "out")
    assert vg.convert(named, tmp_path / "out", layout="tfrecord_items")[0]["mask"].shape == (3 * 35 * 35,)


@pytest.mark.parametrize("format", [*FORMATS, "tfds"])
@pytest.mark.parametrize("stem", [TETROMINOES, "multi_dsprites_binarized"])
def test_every_format_and_a_mirrored_or_shrunk_copy(tmp_path, format, stem):
    port = write_port_file(tmp_path / "port.hdf5", records := scenes(stem, 2))
    mirrored = [record | {name: record[name][..., ::-1, :] for name in ("image", "mask")} for record in records]
    for record, view in zip(mirrored, vg.open(port), strict=True):
        flipped = render(view, vg.transforms.Flip())
        record |= {name: flipped[name] for name in ("x", "y", "shape", "orientation") if name in record}
    doubled = vg.convert(port, tmp_path / "out", format, xflip=True, codec=None if format == "tfds" else "zstd")
    assert_same(samples(doubled), numbered(records) + numbered(mirrored))
    small = vg.convert(port, tmp_path / "small", format, max_side=16)
    assert_same(samples(small), [render(view, vg.transforms.Resize(16)) for view in vg.open(port)])


@pytest.mark.parametrize("write", [write_port_file, lambda path, records: write_records(path, TETROMINOES, records)])
def test_each_record_is_compressed(tmp_path, write):
    flat = [record | {name: np.zeros_like(record[name]) for name in ("image", "mask")} for record in TWELVE]
    vg.convert(write(tmp_path / "in", flat), tmp_path / "out", "hdf5")
    assert sum(map(len, read_files(tmp_path / "out").values())) < 12 * 8575 / 5


@pytest.mark.slow
def test_a_limit_and_then_more(download, tmp_path, caplog):
    out = tmp_path / "out"
    assert_same(samples(vg.convert(download, out, limit=5)), numbered(TWELVE[:5]))
    assert "published" not in caplog.text
    before = read_files(out)
    cut = tmp_path / "cut"
    cut.write_bytes(gzip.compress(frames(example(TETROMINOES, record) for record in TWELVE[:8])[:-99]))
    for path, options, cause in (
        (download, {"limit": 13}, "has 12 records, fewer than the limit of 13"),
        (cut, {}, "after 7 whole records"),
        (write_records(tmp_path / "other", TETROMINOES, TWELVE[:4] + TWELVE[5:]), {}, "record 4 is another"),
        (download, {"format": "lmdb"}, "as arrayrecord"),
    ):
        with pytest.raises(vg.DataError, match=cause):
            vg.convert(path, out, **options)
        assert read_files(out) == before
    assert len(vg.convert(download, out, limit=3)) == 5
    assert read_files(out) == before
    assert len(vg.convert(cut, out, limit=7)) == 7
    assert_same(samples(vg.convert(download, out, shard_size=5, workers=2)), numbered(TWELVE))
    assert "published with 1,000,000 records, and 12 are here" in caplog.text


def test_any_dataset_takes_a_limit_and_grows(pictures, tmp_path):
    vg.convert(pictures, tmp_path, limit=3, max_side=40)
    assert len(vg.convert(pictures, tmp_path, max_side=40)) == 23
    with pytest.raises(vg.DataError, match="already here"):
        vg.convert(pictures, tmp_path)
    with pytest.raises(ValueError, match="limit"):
        vg.convert(pictures, tmp_path, limit=0)


@pytest.mark.slow
def test_the_commands(download, tmp_path):
    assert viewgrain("convert", download, tmp_path / "out", "--limit", 4).stdout.startswith("Wrote 4 records")
    facts = json.loads(viewgrain("info", tmp_path / "out", "--json", "--split", "val", "-o", "ttv=[1,1,2]").stdout)
    assert (facts["records"], facts["dataset"], facts["background_slots"]) == (2, "tetrominoes", 1)
    assert facts["fields"]["mask"]["shape"] == [4, 35, 35, 1]
    assert viewgrain("check", tmp_path / "out").stdout == "All 4 records are good.\n"


def test_the_count_rule(download, tmp_path):
    vg.convert(download, tmp_path / "out")
    write_port_file(download.with_name("tetrominoes.hdf5"), TWELVE)
    for path in (tmp_path / "out", download.parent):
        assert len(vg.open(path)) == 12
        parts = [ids(vg.open(path, split=split, ttv=(5, 2, 3))) for split in ("Train", "TEST", ["val", "test"])]
        assert parts == [[0, 1, 2, 3, 4], [5, 6], [7, 8, 9, 5, 6]]
        for options, error, cause in (
            ({"split": "train"}, vg.DataError, "has 12 records.*need 100,000"),
            ({"split": "train", "ttv": (5, 5, 3)}, vg.DataError, "need 13"),
            ({"split": "val", "ttv": (5, 2, 0)}, ValueError, "empty"),
            ({"split": "train", "ttv": (5, -2, 3)}, ValueError, "at least 0"),
            ({"split": "train", "ttv": (5, 2)}, ValueError, "three counts"),
            ({"split": "dev", "ttv": (5, 2, 3)}, vg.DataError, "no split 'dev'"),
        ):
            with pytest.raises(error, match=cause):
                vg.open(path, **options)


def test_the_default_counts(tmp_path):
    with h5py.File(tmp_path / "tetrominoes.hdf5", "w") as file:
        for name, values in TWELVE[0].items():
            shape = (np.moveaxis(values, -1, -3) if name in ("image", "mask") else values).shape
            file.create_dataset(name, (100_001, *shape), values.dtype)  # Takes no room.
    splits = [vg.open(tmp_path, split=split) for split in ("train", "test", "val")]
    assert [(len(part), part[0]["image_id"]) for part in splits] == [(90_000, 0), (5_000, 90_000), (5_000, 95_000)]


def test_a_converted_part_is_not_divided_again(download, tmp_path):
    vg.convert(download, tmp_path / "val", split="val", ttv=(5, 2, 3))
    assert ids(vg.open(tmp_path / "val", split="val")) == [7, 8, 9]
    vg.convert(download, tmp_path / "some", max_size=5)
    for name, cause in (("val", "converted from the splits"), ("some", "not the dataset's first")):
        with pytest.raises(vg.DataError, match=cause):
            vg.open(tmp_path / name, split="train", ttv=(1, 1, 1))


def test_objects_rooms_test_files_are_splits(tmp_path):
    records = {stem: scenes(stem, 3, seed) for seed, stem in enumerate(SCHEMAS) if "room" in stem}
    for stem, each in records.items():
        write_records(tmp_path / f"in/{stem}.tfrecords", stem, each)
        write_port_file(tmp_path / f"port/{stem.removesuffix('_train')}.hdf5", each)
    vg.convert(tmp_path / "in", tmp_path / "out", workers=0)
    for path in (tmp_path / "out", tmp_path / "port"):
        for split in ("empty_room", "six_objects", "identical_color"):
            assert_same(samples(vg.open(path, split=split)), numbered(records[f"objects_room_test_{split}"]))
        assert_same(samples(vg.open(path, split="val", ttv=(1, 1, 1))), numbered(records["objects_room_train"])[2:])
        with pytest.raises(vg.DataError, match="has 3 records"):
            vg.open(path, split="val", ttv=(2, 1, 1))


def test_two_variants_are_not_one_dataset(tmp_path):
    for stem in ("multi_dsprites_binarized", "multi_dsprites_colored_on_colored"):
        write_records(tmp_path / f"{stem}.tfrecords", stem, scenes(stem, 1), "plain")
    with pytest.raises(vg.DataError, match="several datasets"):
        vg.open(tmp_path)


def test_cater_keeps_its_official_split(tmp_path):
    records = scenes(CATER, 5)
    for split, shard, rows in (("train", 0, slice(2)), ("train", 1, slice(2, 3)), ("test", 0, slice(3, 5))):
        path = tmp_path / f"in/cater_with_masks_{split}.tfrecords-{shard:05d}-of-00100"
        write_records(path, CATER, records[rows], "zlib")
    out = tmp_path / "out"
    assert_same(samples(vg.convert(tmp_path / "in", out, workers=0)), numbered(records))
    assert [ids(vg.open(out, split=split)) for split in ("train", "test")] == [[0, 1, 2], [3, 4]]
    assert [ids(vg.open(out, split=split, ttv=(1, 1, 2))) for split in ("train", "test", "val")] == [[0], [3], [1, 2]]
    for options, cause in (({"split": "val"}, "from train"), ({"split": "train", "ttv": (4, 1, 0)}, "3 official")):
        with pytest.raises(vg.DataError, match=cause):
            vg.open(out, **options)
    (tmp_path / "in/cater_with_masks_train.tfrecords-00001-of-00100").write_bytes(path.read_bytes()[:-9])
    alone = vg.convert(tmp_path / "in", tmp_path / "test", split="test", workers=0)
    assert_same(samples(alone), numbered(records[3:], 39_364))


def test_a_gap_between_shards_is_refused(tmp_path):
    for shard in (0, 2):
        write_records(
            tmp_path / f"cater_with_masks_train.tfrecords-{shard:05d}-of-00100", CATER, scenes(CATER, 1), "plain"
        )
    with pytest.raises(vg.DataError, match="shard 1 is missing"):
        vg.open(tmp_path)


def test_the_ports_cater_file_divides_at_the_published_count(tmp_path):
    with h5py.File(tmp_path / "cater_with_masks.hdf5", "w") as file:
        for name, (encoding, shape) in SCHEMAS[CATER].items():
            shape = (*shape[:-3], shape[-1], 64, 64) if encoding == "blob" else shape
            file.create_dataset(name, (56_464, *shape), "u1" if encoding == "blob" else "f4")
    test = vg.open(tmp_path, split="test")
    assert (len(vg.open(tmp_path, split="train")), len(test), test[0]["image_id"]) == (39_364, 17_100, 39_364)


def test_rows_that_the_port_never_wrote_are_an_error(tmp_path):
    with pytest.raises(vg.DataError, match="first 12 of its 20 rows"):
        vg.open(write_port_file(tmp_path / "tetrominoes.hdf5", TWELVE, 20))
