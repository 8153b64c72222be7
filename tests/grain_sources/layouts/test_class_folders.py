import os
import pickle
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import viewgrain as vg
from support import assert_same, encode, pillow_rgb, read_files, real, render, samples, texture, write_files

PNG = encode(texture(6, 9))


def names(source):
    return [source.name(i) for i in range(len(source))]


def test_records_are_the_files_in_order(pictures):
    source, files = vg.open(pictures), read_files(pictures)
    assert (source.layout, source.class_names) == ("class_folders", ("ant", "bee", "cat"))
    assert names(source) == sorted(files)
    assert source.labels.tolist() == [0] * 8 + [1] * 8 + [2] * 7
    expected = [{"image": pillow_rgb(files[n]), "label": label} for n, label in zip(files, source.labels, strict=True)]
    assert_same(samples(source), expected)
    assert_same([render(source[-1])], expected[-1:])
    with pytest.raises(IndexError):
        source[23]


def test_the_order_is_torchvisions_not_the_bytes(tmp_path):
    expected = ["a/10.PNG", "a/2.JPEG", "a/z.png", "a/deep/0.png", "a-b/0.png", "é/0.png"]
    source = vg.open(write_files(tmp_path, dict.fromkeys(expected, PNG)))
    assert names(source) == expected
    assert source.labels.tolist() == [0, 0, 0, 0, 1, 2]


def test_litter_is_ignored_and_does_not_shift_labels(tmp_path):
    litter = [
        "__MACOSX/b/._0.png",
        ".ipynb_checkpoints/0.png",
        "b/._0.png",
        "b/.DS_Store",
        "b/Thumbs.db",
        "b/notes.txt",
    ]
    source = vg.open(write_files(tmp_path, dict.fromkeys(["b/0.png", "c/0.png", *litter], PNG)))
    assert (names(source), source.labels.tolist()) == (["b/0.png", "c/0.png"], [0, 1])


def test_empty_classes_and_loose_pictures_are_reported(tmp_path, caplog):
    write_files(tmp_path, dict.fromkeys(["a/0.png", "c/0.png", "cover.png"], PNG))
    (tmp_path / "b").mkdir()
    assert vg.open(tmp_path).labels.tolist() == [0, 2]
    assert "'b'" in caplog.text
    assert "'cover.png'" in caplog.text


def test_linked_folders_are_followed_but_not_in_circles(pictures, tmp_path):
    for name in ("ant", "bee"):
        (tmp_path / name).symlink_to(pictures / name)
    shutil.copytree(pictures / "cat", tmp_path / "cat")
    (tmp_path / "cat" / "loop").symlink_to(tmp_path)
    assert_same(samples(vg.open(tmp_path)), samples(vg.open(pictures)))


def test_a_source_pickles_runs_in_threads_and_has_a_portable_repr(pictures, tmp_path):
    source = vg.open(pictures)
    with ThreadPoolExecutor(8) as pool:
        copy = pickle.loads(pickle.dumps(source))
        assert_same(list(pool.map(lambda i: render(copy[i]), range(23))), samples(source))
    moved = shutil.copytree(pictures, tmp_path / "moved")
    assert repr(vg.open(moved)) == repr(source)
    (moved / source.name(0)).write_bytes(PNG)
    assert repr(vg.open(moved)) != repr(source)


def test_the_index_is_cached_elsewhere_and_rebuilt_when_stale_or_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("VIEWGRAIN_CACHE", str(tmp_path / "cache"))
    root = write_files(tmp_path / "data", {"a/0.png": PNG, "b/deep/0.png": PNG})
    time.sleep(0.05)  # A folder changed this instant is not trusted.
    vg.open(root)
    with monkeypatch.context() as patch:
        patch.delattr(os, "scandir")
        assert len(vg.open(root)) == 2
    assert list(read_files(root)) == ["a/0.png", "b/deep/0.png"]

    (root / "b/deep/1.png").write_bytes(PNG)
    time.sleep(0.05)
    assert len(vg.open(root)) == 3
    for damage in (lambda data: data[:-9], lambda data: data.replace(b"deep", b"peed"), lambda data: b""):
        for file in (tmp_path / "cache").iterdir():
            file.write_bytes(damage(file.read_bytes()))
        assert names(vg.open(root)) == ["a/0.png", "b/deep/0.png", "b/deep/1.png"]


def test_an_unwritable_cache_only_costs_time(pictures, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("VIEWGRAIN_CACHE", str(tmp_path / "file" / "cache"))
    assert len(vg.open(pictures)) == 23


def test_bad_paths_name_the_cause(tmp_path):
    with pytest.raises(vg.DataError, match="nowhere: no such file"):
        vg.open(tmp_path / "nowhere")
    with pytest.raises(vg.DataError, match="is empty"):
        vg.open(tmp_path)
    with pytest.raises(vg.DataError, match=r"notes\.txt"):
        vg.open(write_files(tmp_path, {"notes.txt": "words"}))


def test_a_bad_or_vanished_picture_is_named(tmp_path):
    source = vg.open(write_files(tmp_path, {"a/bad\x1b.jpg": b"words", "b/gone.png": PNG}))
    (tmp_path / "b/gone.png").unlink()
    with pytest.raises(vg.DataError, match=r"a/bad\\x1b\.jpg \(image\): the content is none of JPEG"):
        render(source[0])
    with pytest.raises(vg.DataError, match=r"b/gone\.png: no such file") as raised:
        render(source[1])
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)


def test_a_users_own_layout(tmp_path):
    def open_numbers(store, scale=1):
        return [{"value": scale * int(line)} for line in store.read("numbers.list").split()]

    vg.register_layout("numbers", detect=lambda store: "numbers.list" in store.names, open=open_numbers)
    source = vg.open(write_files(tmp_path, {"numbers.list": "3 4"}), scale=10)
    assert (source.layout, [view["value"] for view in source]) == ("numbers", [30, 40])


@pytest.mark.parametrize(("folder", "records", "classes"), [("photos", 400, 400), ("photos_5_per_class", 30, 6)])
def test_real_counts(folder, records, classes):
    source = vg.open(real(folder))
    assert (len(source), len(source.class_names), len(np.unique(source.labels))) == (records, classes, classes)
