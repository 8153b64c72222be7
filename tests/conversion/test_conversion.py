import json
import pickle
import shutil

import grain
import h5py
import lmdb
import numpy as np
import PIL.Image
import pytest
from array_record.python.array_record_module import ArrayRecordReader

import viewgrain as vg
from support import FORMATS, assert_same, encode, every_kind_of_field, read_files, render, samples, texture, write_files
from viewgrain import transforms as T
from viewgrain.grain_sources import ArrayRecordSource, HDF5Source, LMDBSource

each_format = pytest.mark.parametrize("format", FORMATS)


def convert(source, destination, format="arrayrecord", **options):
    return vg.convert(source, destination, format, **{"shard_size": 5, "workers": 0} | options)


def first_shard(folder):
    return min(folder.glob("shard-*"))


@each_format
def test_conversion_keeps_bytes_names_and_labels(pictures, tmp_path, format):
    source, converted = vg.open(pictures), convert(pictures, tmp_path / "out", format)
    kind = {"arrayrecord": ArrayRecordSource, "lmdb": LMDBSource, "hdf5": HDF5Source}[format]
    assert isinstance(converted, kind)
    assert {converted.name(i): converted[i]["image"].data for i in range(23)} == read_files(pictures)
    assert (converted.class_names, converted.fingerprint) == (source.class_names, source.fingerprint)
    np.testing.assert_array_equal(converted.labels, source.labels)
    for copy in (converted, pickle.loads(pickle.dumps(converted)), kind(tmp_path / "out")):
        assert_same(samples(copy), samples(source))


@each_format
def test_the_containers_own_library_reads_a_shard(pictures, tmp_path, format):
    convert(pictures, tmp_path, format)
    path = str(first_shard(tmp_path))
    if format == "arrayrecord":
        record = ArrayRecordReader(path).read([1])[0]
    elif format == "lmdb":
        with lmdb.open(path, subdir=False, readonly=True, lock=False) as environment, environment.begin() as reading:
            record = reading.get((1).to_bytes(8))
    else:
        with h5py.File(path) as file:
            record = file["records"][slice(*file["offsets"][1:3])].tobytes()
    assert (pictures / "ant/03.jpeg").read_bytes() in record


@each_format
def test_every_kind_of_field_survives(tmp_path, format):
    views = every_kind_of_field()
    converted = convert(views, tmp_path, format)
    for steps in ([], [T.RandomResizedCrop(12)]):
        assert_same([render(view, *steps) for view in converted], [render(view, *steps) for view in views])
    assert converted[0]["raw"] == b"ends in\0"


@pytest.mark.parametrize("format", ["arrayrecord", "tfds"])
def test_awkward_plain_values_survive(tmp_path, format):
    record = {"json": {"$": "image", "big": [2**70]}, "words": [b"a", b"\xff"]}
    assert dict(convert([record], tmp_path, format)[0]) == record


@pytest.mark.parametrize("options", [{}, {"codec": "zstd"}, {"format": "tfds"}])
def test_a_mirrored_source_keeps_its_files_and_batches(tmp_path, options):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    files = {"0.jpg": encode(texture(30, 45), "JPEG", exif=exif), "1.png": encode(texture(30, 45, channels=4))}
    source = vg.open(write_files(tmp_path / "data", files), xflip=True)
    converted = convert(source, tmp_path / "out", **options)
    assert converted[2]["image"].data == files["0.jpg"]
    for recipe in (vg.recipes.diffusion, vg.recipes.classification):
        assert_same(*(list(recipe(each, 16, train=False)) for each in (converted, source)))


def test_a_transformed_grain_dataset_converts_as_it_is_seen(tmp_path):
    cropped = grain.MapDataset.source(every_kind_of_field()).map(T.CenterCrop((9, 14)))
    assert_same(samples(convert(cropped, tmp_path)), samples(cropped))


@pytest.mark.parametrize("value", [object(), np.array([None])])
def test_what_cannot_be_stored_is_refused(tmp_path, value):
    with pytest.raises(TypeError, match=r"Record 0: .*cannot be stored"):
        convert([{"field": value}], tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.parametrize("format", [*FORMATS, "tfds"])
def test_the_output_is_the_same_for_any_worker_count(pictures, tmp_path, format):
    for workers in (0, 2):
        convert(pictures, tmp_path / str(workers), format, workers=workers)
    assert len(read_files(tmp_path / "0")) >= 7
    assert read_files(tmp_path / "0") == read_files(tmp_path / "2")


@pytest.fixture
def damaged(pictures, tmp_path):
    """Record 17, in the fourth shard, is truncated."""
    root = shutil.copytree(pictures, tmp_path / "damaged")
    (root / "cat/05.png").write_bytes((pictures / "cat/05.png").read_bytes()[:2000])
    return root


@pytest.mark.slow
@each_format
@pytest.mark.parametrize("workers", [0, 2])
def test_a_failure_leaves_no_dataset_and_harms_none(pictures, damaged, tmp_path, format, workers):
    convert(pictures, tmp_path / "old", format)
    before = read_files(tmp_path / "old")
    for name in ("new", "old"):
        with pytest.raises(vg.DataError, match=r"cat/05\.png.*truncated"):
            convert(damaged, tmp_path / name, format, workers=workers, overwrite=True)
    with pytest.raises(vg.DataError, match="did not finish"):
        vg.open(tmp_path / "new")
    assert read_files(tmp_path / "old") == before


def test_a_second_run_keeps_finished_shards_unless_they_or_their_input_changed(pictures, damaged, tmp_path):
    with pytest.raises(vg.DataError):
        convert(damaged, tmp_path / "out")
    shards = sorted((tmp_path / "out").rglob("shard-*.array_record"))
    stamps = [shard.stat().st_mtime_ns for shard in shards]
    shutil.copy(pictures / "cat/05.png", damaged / "cat")
    shutil.copy(pictures / "cat/05.png", damaged / "ant/21.jpeg")
    shards[2].write_bytes(b"spoilt")

    assert_same(samples(convert(damaged, tmp_path / "out")), samples(vg.open(damaged)))
    after = [shard.stat().st_mtime_ns for shard in sorted((tmp_path / "out").glob("shard-*"))]
    assert [old == new for old, new in zip(stamps, after, strict=False)] == [True, False, False]
    assert not (tmp_path / "out/.unfinished").exists()


def test_nothing_is_overwritten_unasked(pictures, tmp_path):
    convert(pictures, tmp_path / "out")
    with pytest.raises(vg.DataError, match="overwrite"):
        convert(pictures, tmp_path / "out")
    write_files(tmp_path, {"mine/thesis.tex": "words", "file": "words"})
    for name in ("mine", "file"):
        with pytest.raises(vg.DataError, match="not a converted dataset"):
            convert(pictures, tmp_path / name, overwrite=True)
    for source in (pictures, vg.open(pictures)):
        with pytest.raises(ValueError, match="inside"):
            convert(source, pictures / "converted")


def test_overwriting_replaces_only_the_dataset_even_from_itself(pictures, tmp_path):
    convert(pictures, tmp_path)
    (tmp_path / "notes.txt").write_text("words")
    converted = convert(tmp_path, tmp_path, "hdf5", overwrite=True, shard_size=100)
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".h5", ".json", *[".npy"] * 3, ".txt"]
    assert_same(samples(converted), samples(vg.open(pictures)))


@each_format
def test_damage_to_a_shard_is_reported(pictures, tmp_path, format):
    convert(pictures, tmp_path, format)
    shard = first_shard(tmp_path)
    data = bytearray(shard.read_bytes())
    data[data.index((pictures / "ant/03.jpeg").read_bytes()[900:920])] ^= 1
    shard.write_bytes(data)
    with pytest.raises(vg.DataError, match=f"{shard.name}: record 1: .*checksum"):
        vg.open(tmp_path)[1]
    shard.write_bytes(data[:-1])
    with pytest.raises(vg.DataError, match=f"{shard.name}: .*truncated"):
        vg.open(tmp_path)
    shard.unlink()
    with pytest.raises(vg.DataError, match=f"{shard.name}: no such file"):
        vg.open(tmp_path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m: json.dumps(m | {"version": 2}), "version 2.*Upgrade"),
        (lambda m: json.dumps(m | {"records": 22}), "counts disagree"),
        (lambda m: json.dumps(m | {"shards": None}), "damaged"),
        (lambda m: json.dumps(m).replace('"shard-', '"../shard-'), "not a file in its folder"),
        (lambda m: json.dumps(m)[:200], "damaged"),
        (lambda m: "", "damaged"),
    ],
)
def test_a_bad_or_newer_manifest_is_refused(pictures, tmp_path, change, cause):
    convert(pictures, tmp_path)
    manifest = tmp_path / "manifest.json"
    manifest.write_text(change(json.loads(manifest.read_text())))
    with pytest.raises(vg.DataError, match=rf"manifest\.json: .*{cause}"):
        vg.open(tmp_path)
