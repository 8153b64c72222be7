"""pixelSplat's chunks, and the container that torch.save writes."""

import json
import zipfile

import numpy as np
import pytest

import rooms
import torch_files
import viewgrain as vg
from examples import write_tar, write_zip
from support import ROOT, assert_same, difference, real, render, samples, take, write_files
from viewgrain.grain_sources.files.local import LocalFile
from viewgrain.grain_sources.files.window import Window
from viewgrain.grain_sources.records import torch_file


def small(count=12):
    return rooms.film(30.0, 32.0, 19.0, 13.0, (24, 40), count)


def chunks(count=3):
    names = {f"{'test' if i == 0 else 'train'}/{i:06d}.torch": i for i in range(count)}
    return {
        name: torch_files.saved([rooms.chunk_scene(f"k{i}{j}", small()) for j in range(2)]) for name, i in names.items()
    }


def test_a_chunk_that_torch_itself_wrote():
    """benchmarks/chunks.py wrote it. Its second scene's tensors are slices of shared storages, one transposed."""
    source, shot = vg.open(ROOT / "tests/stored/000000.torch"), small(3)
    assert (source.layout, source.group_names, len(source)) == ("pixelsplat", ("own", "shared"), 6)
    for i, sample in enumerate(samples(source)):
        np.testing.assert_allclose(sample["K"], shot.K, atol=1e-5)
        np.testing.assert_allclose(sample["world_from_camera"], shot.poses[i % 3], atol=1e-6)
        assert difference(sample["image"], shot.images[i % 3]).max() <= 1
    assert source.catalog.column("timestamps").tolist() == [2**33 + 33367 * i for i in range(3)] * 2


def test_real_files_of_torch():
    for path in real("torch_zip").glob("*.pt"):
        value = torch_file.load(window := Window(LocalFile(path), 0, path.stat().st_size, str(path)))
        for tensor in value.values() if isinstance(value, dict) else [value]:
            assert np.isfinite(array := tensor.read(window)).all()
        if path.name == "objv_eval_pose.pt":
            assert (array.shape, array.dtype, array[0, 3]) == ((40, 25), np.float32, pytest.approx(1.7213, abs=1e-4))


def test_only_the_chosen_pictures_are_read(tmp_path, monkeypatch):
    files = {"train/000000.torch": torch_files.saved([rooms.chunk_scene(key) for key in "abcde"])}
    counts, read = [], LocalFile.read
    stores = write_files(tmp_path / "folder", files), write_tar(tmp_path / "a.tar", files)
    for path in (*stores, write_zip(tmp_path / "a.zip", files, zipfile.ZIP_STORED)):
        source = vg.open(path)
        with monkeypatch.context() as patch:
            patch.setattr(LocalFile, "read", lambda file, at, count: counts.append(count) or read(file, at, count))
            render(source[20])
        assert 0 <= sum(counts) - len(rooms.film().pictures("JPEG")[2]) < 1000
        counts.clear()


def test_splits_shards_an_index_and_conversion(tmp_path, caplog):
    listed = {"train/index.json": json.dumps({"k10": "000001.torch", "gone": "000007.torch"})}
    root = write_files(tmp_path / "re10k", chunks() | listed)
    source = vg.open(root)
    assert "1 chunk(s) in train/index.json are absent" in caplog.text
    assert (source.splits, source.name(13)) == ({"test": [range(24)], "train": [range(24, 72)]}, "k01/000001")
    assert vg.open(f"{root}/*/*.torch").fingerprint == source.fingerprint
    assert len(np.unique(source.catalog.shards(np.arange(72)))) == 3
    index = {"k00": None, "k01": {"context": [0, 9], "target": [4, 9]}}
    (row,) = vg.recipes.view_sets(vg.open(root, split="test"), (24, 40), 2, 2, index=index, train=False)
    np.testing.assert_allclose(row["target"]["world_from_camera"], small().poses[[4, 9]], atol=1e-6)
    converted = vg.convert(root, tmp_path / "out", workers=0)
    ds = [vg.recipes.view_sets(each, 16, 2, 2, gap=(3, 6), angle=40) for each in (source, converted)]
    assert_same(*(take(vg.batches(each, 4, workers=0), 2) for each in ds))


def test_chunks_in_a_compressed_archive_are_read_with_a_warning(tmp_path, caplog):
    source = vg.open(write_zip(tmp_path / "re10k.zip", chunks(5)))
    assert "a picture may cost a whole chunk" in caplog.text
    assert_same(samples(source[::7]), samples(vg.open(write_files(tmp_path / "plain", chunks(5)))[::7]))


def test_a_bad_camera_is_left_out_and_the_others_keep_their_numbers(tmp_path, caplog):
    scene = rooms.chunk_scene("k", small())
    scene["cameras"][1, 9], scene["cameras"][2, 6:] = np.nan, 0
    source = vg.open(write_files(tmp_path, {"0.torch": torch_files.saved([scene])}))
    assert source.catalog.column("frames").tolist() == [0, *range(3, 12)]
    np.testing.assert_allclose(source[1]["camera"].world_from_camera, small().poses[3], atol=1e-6)
    assert "2 view(s) are left out" in caplog.text


@pytest.mark.parametrize("call", [b"cos\nmkdir\n(V%s\ntR", b"cbuiltins\nopen\n(V%s\nVw\ntR", b"(V%s\nios\nmkdir\n"])
def test_any_other_global_is_refused_and_nothing_runs(tmp_path, call):
    scene = rooms.chunk_scene("k", small()) | {"url": torch_files.Raw(call % str(tmp_path / "ran").encode())}
    with pytest.raises(vg.DataError, match=r"0\.torch: the pickle refers to (os\.mkdir|builtins\.open)"):
        vg.open(write_files(tmp_path / "data", {"0.torch": torch_files.saved([scene])}))
    assert not (tmp_path / "ran").exists()


def test_bad_chunks_are_named(tmp_path):
    scene = rooms.chunk_scene("k", small())
    good = torch_files.saved([scene])
    with zipfile.ZipFile(write_files(tmp_path, {"good": good}) / "good") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    short = write_zip(tmp_path / "short", members | {"archive/data/3": b"\xff"}, zipfile.ZIP_STORED).read_bytes()
    cases = {
        "truncated": good[:-100],
        "before 1.6": b"\x80\x02\x8a\n",
        "Git LFS": b"version https://git-lfs.github.com/spec/v1",
        "beyond its storage": short,
        "not a list of scenes": torch_files.saved({"weight": np.zeros(3)}),
        "for each of 12 cameras": torch_files.saved([scene | {"images": scene["images"][1:]}]),
        "HalfStorage": torch_files.saved([scene | {"cameras": scene["cameras"].astype(np.float16)}]),
        "compressed": torch_files.saved([scene], compression=zipfile.ZIP_DEFLATED),
        "larger than the file": torch_files.saved([torch_files.Raw(b"Nr\xff\xff\xff\x7f")]),
    }
    for cause, data in cases.items():
        with pytest.raises(vg.DataError, match=rf"0\.torch: .*{cause}"):
            vg.open(write_files(tmp_path / "data", {"0.torch": data}))
    at = good.index(scene["images"][4].tobytes()) + 700
    source = vg.open(write_files(tmp_path / "data", {"0.torch": good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :]}))
    render(source[3])
    with pytest.raises(vg.DataError, match="fails its checksum"):
        render(source[4])
