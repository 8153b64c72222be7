"""Opening accounts for every file, and says when a tree may be something else."""

import gzip
import json
import os
import pickle
import re

import numpy as np
import pytest

import viewgrain as vg
from examples import JPEGS, PIXELS, PNGS, STORES, class_folders, write_lmdb, write_tar
from support import encode, real, render, texture, viewgrain, warnings_of, write_files
from viewgrain.grain_sources import Catalog, Source
from viewgrain.grain_sources.detection import account
from viewgrain.grain_sources.files.index_cache import Index
from viewgrain.grain_sources.files.names import Names, pack_names

PETS = {f"{name}/{name}{i}.png": PNGS[3 * k + i] for k, name in enumerate(["cat", "dog"]) for i in range(3)}
FLAT = {f"photo_{name}.jpg": JPEGS[i] for i, name in enumerate("abc")}
DEEP = encode(texture(14, 22)[..., 0].astype(np.uint16) * 99)


def under(folder, files):
    return {f"{folder}/{name}": data for name, data in files.items()}


def counts(entries):
    return {entry["kind"]: entry["count"] for entry in entries}


def test_endings_agree_with_python():
    names = sorted(["a.JPG", "b", "png", "x/.png", "é.jpeg", "long/name.safetensors", "z.", "z/jpg", "z/a.jpg.txt"])
    packed, endings = Names(Index(pack_names([name.encode() for name in names]))), (".jpg", ".png", ".safetensors")
    for part in (packed, packed[::2], packed.under("z"), packed[:0]):
        assert part.ending_with(endings).tolist() == [name.lower().endswith(endings) for name in part]


@pytest.mark.parametrize("store", ["folder", "wrapped zip", "tar"])
def test_every_file_is_used_or_irrelevant_or_unexplained(tmp_path, caplog, store):
    files = PETS | {
        "README.md": "Pets",
        "cat/notes.txt": "Taken in May.",
        "dog/dog0.xml": "<a/>",
        "dog/dog1.xml": "<a/>",
    }
    files |= {
        "loose.png": PNGS[7],
        "cat/features.npy": "x",
        "dog/poses.txt": "1\n" * 6,
        "cat/old.heic": "x",
        "dog/a.xyz": "x",
    }
    path = STORES[store](tmp_path / "data", files)
    for _ in range(2):
        caplog.clear()
        found = vg.open(path).catalog.account
        (warning,) = caplog.messages
        assert "3 annotation file(s) are not read, such as" in warning
        assert all(name in warning for name in ("dog0.xml", "loose.png", "features.npy", "old.heic"))
        assert "a.xyz" not in warning
    assert counts(found["irrelevant"]) == {"documents, code and logs": 1, "text that names no picture": 1}
    assert sorted(counts(found["unexplained"]).values()) == [1, 1, 1, 1, 3]
    assert (found["used"], found["reason"]) == (6, "most of its pictures lie in folders")
    caplog.clear()
    assert vg.open(path, layout="class_folders").catalog.account["unexplained"] == found["unexplained"]
    assert not caplog.messages


def test_a_cached_open_does_not_count_again_until_a_file_appears(tmp_path, caplog, monkeypatch):
    root, builds, build = write_files(tmp_path / "data", PETS), [], account._built
    monkeypatch.setattr(account, "_built", lambda *arguments: builds.append(1) or build(*arguments))
    monkeypatch.setattr("time.time", lambda: 2.0**33)  # So that no time stamp is too fresh to trust.
    assert not warnings_of(caplog, root) + warnings_of(caplog, root)
    assert len(builds) == 1
    write_files(root, {"cat/new/boxes.json": "{}"})
    assert "boxes.json" in warnings_of(caplog, root)[0]


def test_a_large_kind_is_counted_whole(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("viewgrain.grain_sources.detection.unread._MOST_EXAMINED", 100)
    root = write_files(tmp_path / "data", PETS | {f"cat/{i}.xml": "" for i in range(333)})
    assert "333 annotation file(s)" in warnings_of(caplog, root)[0]


CLEAN = {
    "classes": PETS,
    "classes that count alike": {f"{name}/{i}.png": PNGS[4 * k + i] for k, name in enumerate("xyz") for i in range(4)},
    "digits": {f"{k}/{k}_{i}.png": PNGS[3 * k + i] for k in range(3) for i in range(3)},
    "signs": {f"0000{k}/00000_0000{i}.png": PNGS[3 * k + i] for k in range(3) for i in range(3)},
    "face masks": {
        f"{name}/{name[0]}{i}.png": PNGS[3 * k + i] for k, name in enumerate(["mask", "no_mask"]) for i in range(3)
    },
    "photos named for masks": {"with_mask/mask_a.png": PNGS[0], "bare/b.png": PNGS[1], "bare/b_2.png": PNGS[2]},
    "paperwork": PETS | {"LICENSE": "", "cat/README.txt": "", "get.sh": "", "classes.txt": "cat\ndog\n"},
}


@pytest.mark.parametrize("files", CLEAN.values(), ids=CLEAN)
def test_clean_class_folders_give_no_warning(tmp_path, caplog, files):
    source = vg.open(write_files(tmp_path / "data", files))
    assert source.class_names == tuple(sorted({name.partition("/")[0] for name in files if "/" in name}))
    assert not caplog.messages


def sides(one, other, stems=("0", "1", "2"), second=PNGS[3:], ending="png"):
    files = {f"{one}/{stem}.png": PNGS[i] for i, stem in enumerate(stems)}
    return files | {f"{other}/{stem}.{ending}": second[i] for i, stem in enumerate(stems)}


def with_strays(pattern, data, photos="{}/photo{}.jpg", folders=("one", "two")):
    places = [(folder, 3 * k + i) for k, folder in enumerate(folders) for i in range(3)]
    return {photos.format(*at): JPEGS[at[1]] for at in places} | {pattern.format(*at): data for at in places}


DRAWN = encode(np.uint8(255) * (texture(14, 22)[..., 0] > 128))
SUSPECTS = {
    "a split or a vehicle": (with_strays("{}/more{}.png", PNGS[0], folders=["train", "query"]), "may be a split"),
    "two domains": (under("trainA", FLAT) | under("trainB", FLAT) | under("testA", FLAT), "all read as the split"),
    "annotations with no extension": (PETS | {"cat/cat0": "<a/>"}, "1 annotation file(s)"),
    "left and right": (sides("left", "right"), "share their stems"),
    "a photo as the truth": (sides("input", "gt"), "share their stems"),
    "stems that are no count": (sides("one", "two", ["oslo", "rome", "bern"]), "such as 'bern'"),
    "another format": (sides("one", "two", second=JPEGS[3:], ending="jpg"), "share their stems"),
    "the same view, darker": (sides("one", "two", second=[encode(p // 2) for p in PIXELS]), "share their stems"),
    "two of three folders": (sides("a", "b") | {"c/7.png": PNGS[0]}, "share their stems"),
    "16 bits": (PETS | {"far/9.png": DEEP}, "'far/9.png' has 16 bits"),
    "three folders of ids": (sides("a", "b", ["71", "95"]) | sides("b", "c", ["71", "95"]), "share their stems"),
    "no extension": (PETS | {"cat/download": JPEGS[0]}, "without a picture's extension"),
    "an archive beside": (PETS | {"more.zip": "PK"}, "'more.zip'"),
}


@pytest.mark.parametrize(("files", "words"), SUSPECTS.values(), ids=SUSPECTS)
def test_a_fallback_says_what_it_saw_unless_it_is_asked_for(tmp_path, caplog, files, words):
    root = write_files(tmp_path / "data", files)
    (warning,) = warnings_of(caplog, root)
    assert words in warning
    assert not warnings_of(caplog, root, layout=vg.open(root).layout)


STRAYS = {
    "sync_depth": with_strays("{}/sync_depth_{}.png", DEEP),
    "1stHO": with_strays("{}/photo{}_1stHO.png", DRAWN),
}


@pytest.mark.parametrize("example", STRAYS)
def test_check_and_not_open_looks_at_pixels(tmp_path, capsys, monkeypatch, example):
    from viewgrain.checks.records import report

    with monkeypatch.context() as patch:
        patch.delattr("viewgrain.core.codecs.png.Png.decode")
        source = vg.open(write_files(tmp_path / "data", STRAYS[example]), layout="class_folders")
    assert report(source)
    assert re.search(f"6 of 12 sampled records, such as .*{example}.* may be masks or depth", capsys.readouterr().out)


@pytest.mark.parametrize("store", ["folder", "wrapped zip"])
def test_classes_one_level_down_with_their_split_lists(tmp_path, caplog, store):
    lists = {"train.txt": "cat/cat0\ncat/cat2\ndog/dog1\n", "test.txt": "dog/dog0\r\ncat/cat1\r\n", "test.json": "{}"}
    path = STORES[store](tmp_path / "food", under("images", PETS) | under("meta", lists | {"classes.txt": "cat\ndog"}))
    source = vg.open(path)
    assert (source.class_names, source.labels.tolist()) == (("cat", "dog"), [0, 0, 0, 1, 1, 1])
    test = pickle.loads(pickle.dumps(vg.open(path, split="test")))
    assert [test.name(i) for i in range(len(test))] == ["cat/cat1.png", "dog/dog0.png"]
    assert not caplog.messages
    assert vg.open(path, layout="class_folders").fingerprint == source.fingerprint


UNREAD = {
    "COCO": (under("images", FLAT) | {"annotations/instances.json": '{"images": []}'}, "annotations/instances.json"),
    "COCO with splits": (under("train2017", FLAT) | {"annotations/train.json": "{}"}, "annotations/train.json"),
    "a lone JSON": (under("images", FLAT) | {"coco.json": "{}"}, "coco.json"),
    "CVAT": (under("images", FLAT) | {"annotations.xml": "<annotations/>"}, "annotations.xml"),
    "KITTI": (under("images", FLAT) | {"label_2/photo_a.txt": "Car 0 0 -1.5 587 173 614 200"}, "label_2/photo_a.txt"),
}


@pytest.mark.parametrize(("files", "example"), UNREAD.values(), ids=UNREAD)
def test_annotations_that_are_not_read_are_named_and_make_no_class(tmp_path, caplog, files, example):
    source = vg.open(write_files(tmp_path / "data", files))
    assert (len(source), source.labels, list(source[0])) == (3, None, ["image"])
    (warning,) = caplog.messages
    assert example in warning


def test_a_split_without_labels_is_named(tmp_path, caplog):
    root = write_files(tmp_path / "data", under("train", PETS) | under("test", FLAT))
    (warning,) = warnings_of(caplog, root)
    assert "['test'] have no labels" in warning
    assert not warnings_of(caplog, root, split="train") + warnings_of(caplog, root, layout="class_folders")


def test_the_options_that_a_warning_offers_read_the_files(tmp_path, caplog):
    root = write_files(tmp_path / "b", PETS | {name.replace("png", "txt"): f"a {name}" for name in PETS})
    assert "layout='captions'" in warnings_of(caplog, root)[0]
    assert not warnings_of(caplog, root, layout="captions")
    assert [vg.open(root, layout="captions")[4][key] for key in ("txt", "label")] == ["a dog/dog1.png", 1]


def test_an_option_may_be_for_one_split_as_in_tiny_imagenet(tmp_path):
    table = "".join(
        f"photo_{name}.jpg\t0\t7\t{label}\t4\n" for name, label in zip("abc", ["dog", "dog", "cat"], strict=True)
    )
    root = write_files(tmp_path / "data", under("train", PETS) | under("val/images", FLAT) | {"val/notes.txt": table})
    with pytest.raises(vg.DataError, match="Pass label_column="):
        vg.open(root)
    assert vg.open(root, label_column=3).labels.tolist() == [0, 0, 0, 1, 1, 1, 1, 1, 0]
    with pytest.raises(ValueError, match="do not fit"):
        vg.open(root, label_colum=1)


def test_lines_of_a_split_list_that_match_nothing_are_counted(tmp_path, caplog):
    assert len(vg.open(write_files(tmp_path / "data", PETS | {"train.txt": "cat0\nowl\ndog1"}), split="train")) == 2
    assert "1 line(s) of train.txt match no single picture, such as 'owl'" in caplog.text


def test_files_beside_shards_and_outside_the_root_are_counted(tmp_path, caplog):
    root = write_files(tmp_path / "data", {"00000.parquet": "PAR1", "00000_stats.json": "{}"})
    write_tar(root / "00000.tar", {"a.png": PNGS[0], "a.txt": "a", "b.png": PNGS[1], "b.txt": "b"})
    found = vg.open(root).catalog.account
    assert (found["used"], sum(counts(found["irrelevant"]).values()), caplog.messages) == (5, 2, [])
    assert "labels.csv" in warnings_of(caplog, write_files(root, {"labels.csv": "a,1"}))[0]
    root = write_files(tmp_path / "two", under("a", PETS) | under("b", FLAT))
    assert counts(vg.open(root, root="a").catalog.account["irrelevant"]) == {"outside root=": 3}


def test_a_layout_from_outside_may_list_its_files(tmp_path, caplog):
    class First(Source):
        def __init__(self, store):
            self.store = store

        def __len__(self):
            return 1

        def read(self, index):
            return vg.View()

        def describe(self):
            return Catalog(1, files=lambda: {"": self.store.in_top([0])})

    root = write_files(tmp_path / "data", FLAT)
    vg.register_layout("silent", detect=lambda store: True, open=lambda store: [vg.View()])
    assert (vg.open(root).catalog.account["used"], caplog.messages) == (None, [])
    vg.register_layout("first", detect=lambda store: True, open=First, passes_over={"spare": r".*_c\.jpg"})
    assert "1 picture(s) are not read, such as 'photo_b.jpg'" in warnings_of(caplog, root)[0]


MARKERS = ["transforms.json", "transforms_train.json", "dataset.json", "metadata.jsonl", "00000/00000.json"]


@pytest.mark.parametrize("name", MARKERS)
@pytest.mark.parametrize("content", [b"", b'{"camera_angle_x": 0.6, "fra', bytes(range(128, 256)) + b"}"])
def test_a_marker_that_cannot_be_parsed_is_an_error(tmp_path, name, content):
    with pytest.raises(vg.DataError, match=name):
        vg.open(write_files(tmp_path / "data", {"00000/00000.png": PNGS[0], "00001/00001.png": PNGS[1], name: content}))


@pytest.mark.parametrize(
    ("files", "name"),
    [
        ({"metadata.csv": ""}, "metadata.csv"),
        ({"sparse/0/cameras.txt": "", "sparse/0/images.txt": ""}, "images.txt"),
        ({"sparse/0/cameras.bin": "", "sparse/0/images.bin": ""}, "images.bin"),
        ({"clip.txt": "https://example.invalid/v\n", "clip/45979267.png": PNGS[0]}, "clip.txt"),
    ],
)
def test_so_is_an_empty_table_or_camera_file(tmp_path, files, name):
    with pytest.raises(vg.DataError, match=name):
        vg.open(write_files(tmp_path / "data", files | {"images/0.png": PNGS[0]}))


SOUND = {
    "data_batch_1": (pickle.dumps({"data": [1]}), "pickle"),
    "images-idx3-ubyte.gz": (gzip.compress(b"\0\0\x08\x03" + bytes(99)), "MNIST"),
    "a.mat": (b"MATLAB 5.0 MAT-file".ljust(128), "-v7.3"),
    "a.rar": (b"Rar!\x1a\x07", "RAR"),
    "a.mp4": (b"\0\0\0\x18ftypmp42", "video"),
    "a.unknown": (b"anything", "is not a ZIP|no known layout"),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_file_of_another_format_is_named_and_not_called_damaged(tmp_path, name):
    write_files(tmp_path / "data", {name: SOUND[name][0]})
    for path in (tmp_path / "data", tmp_path / "data" / name):
        with pytest.raises(vg.DataError, match=SOUND[name][1]) as caught:
            vg.open(path)
        assert "again" not in caught.value.remedy


def test_a_pointer_or_a_page_in_an_archives_place_is_named(tmp_path):
    for content, words in ((b"version https://git-lfs", "git lfs pull"), (b"<!DOCTYPE html>", "web page")):
        with pytest.raises(vg.DataError, match=words):
            vg.open(write_files(tmp_path, {"data.zip": content}) / "data.zip")
    with pytest.raises(vg.DataError, match="HEIC"):
        render(vg.View(image=vg.Image(b"\0\0\0\x18ftypheic" + bytes(40))))


@pytest.mark.parametrize("key", ["{:08d}", "{:08d}_cat/a.jpg"])
@pytest.mark.parametrize("datum", [b"\x08\x03\x10\x02\x18\x02\x22\x0c" + bytes(12), b"\x22\x90\x05" + JPEGS[0]])
def test_caffes_lmdb_is_refused_by_name(tmp_path, key, datum):
    path = write_lmdb(tmp_path / "data", {key.format(i): datum + b"\x28\x01" for i in range(3)})
    with pytest.raises(vg.DataError, match="Caffe's Datum"):
        vg.open(path)
    if key == "{:08d}":
        assert vg.open(path, layout="numbered_keys")[1]["data"].startswith(datum)


def test_jfif_jpe_and_avif_are_pictures(tmp_path, caplog):
    files = {"a/0.jfif": JPEGS[0], "a/1.JPE": JPEGS[1], "b/2.avif": encode(PIXELS[2], "AVIF", quality=100)}
    source = vg.open(write_files(tmp_path / "data", files))
    assert (source.labels.tolist(), caplog.messages) == ([0, 0, 1], [])
    assert all(np.abs(render(source[i])["image"].astype(int) - PIXELS[i]).mean() < 12 for i in range(3))


@pytest.mark.slow
def test_info_and_check_show_the_account(tmp_path):
    root = write_files(tmp_path / "data", class_folders()[0] | {"README": "", "a/\x1b[2Jboxes.xml": ""})
    info, check = viewgrain("info", root).stdout, viewgrain("check", root).stdout
    for text in (
        "because  most of its pictures lie in folders",
        "12 used",
        "1 passed over",
        "1 unexplained annotation",
    ):
        assert text in info
    assert json.loads(viewgrain("info", root, "--json").stdout)["account"]["used"] == 12
    assert "boxes.xml" in check
    assert "good" not in check
    assert "\x1b" not in info + check


@pytest.mark.parametrize(
    ("labels", "words"),
    [([3, 1, 2, 0], "one class a record"), ([5, 5, 5, 5], "same class"), ([90001, 90001, 7, 7], "may be ids")],
)
def test_check_remarks_on_labels(tmp_path, capsys, labels, words):
    from viewgrain.checks.records import report

    table = "file,label\n" + "".join(f"p{i}.png,{label}\n" for i, label in enumerate(labels))
    assert report(vg.open(write_files(tmp_path / "a", {f"p{i}.png": PNGS[i] for i in range(4)} | {"l.csv": table})))
    assert words in capsys.readouterr().out
    assert report(vg.open(write_files(tmp_path / "b", PETS)))
    assert capsys.readouterr().out == "All 6 records are good.\n"


@pytest.mark.parametrize(
    "name",
    [
        *("photos", "photos_5_per_class", "pngsuite", "exif_orientation", "bop_lmo", "bop_tudl", "gobjaverse"),
        *("srn_layout", "nerf_synthetic", "ngp_fox", "colmap", "llff", "eg3d_panohead/testdata_img", "zero123"),
        *("tum_rgbd", "mvsnet/scan1001", "idr_dtu", "seven_scenes", "tartanair"),
    ],
)
def test_real_datasets_leave_nothing_unexplained(name):
    found = vg.open(real(name)).catalog.account
    assert (found["unexplained"], found["doubts"], found["depth"]) == ([], [], None)
    files = sum(not file.startswith(".") for _, _, files in os.walk(real(name)) for file in files)
    assert found["used"] + sum(counts(found["irrelevant"]).values()) == files


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("co3d_cameras/apple", "gt_cameras.npz"),
        ("blender_exr", "layout='pairs'"),
    ],
)
def test_real_datasets_of_no_known_layout_say_what_is_not_read(caplog, name, words):
    (warning,) = warnings_of(caplog, real(name))
    assert words in warning
