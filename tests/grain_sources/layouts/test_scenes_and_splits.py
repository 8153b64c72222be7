"""Which folders are splits, and which are scenes that only have such a name."""

import posixpath

import pytest
from test_posed_layouts import CENTRED, SCENES, F, shapenet, text, transforms

import rooms
import torch_files
import viewgrain as vg
from examples import write_zip
from support import write_files

ONE_SCENE = {name: files for name, (_, files, *_) in SCENES.items() if name not in ("NeRF", "RealEstate10K")}
NERF_PLUS_PLUS = shapenet(depth=False) | {f"intrinsics/{i * 7:06d}.txt": text(CENTRED) for i in range(3)}


def opened(root, folders, files=None, **options):
    files = files or transforms(fl_x=F)
    return vg.open(write_files(root, {f"{f}/{name}": data for f in folders for name, data in files.items()}), **options)


def folders_by_split(source, depth=2):
    def folders(spans):
        return " ".join(sorted({source.name(i).rsplit("/", depth)[0] for span in spans for i in span}))

    return {split: folders(spans) for split, spans in source.splits.items()}


@pytest.mark.parametrize(
    "folders",
    [
        "train truck",
        "tandt/train tandt/truck db/playroom",
        "Barn Train Truck",
        "test truck",
        "barn test train truck",
        "train/colmap truck/colmap",
        "test/colmap truck/colmap",
        "barn/colmap test/colmap train/colmap truck/colmap",
        "train/day train/night truck/day truck/night",
        "train_station/colmap truck/colmap",
        "speed speed_test",
        "car/a car/b chair/c train/d train/e",
        "train",
        "test",
    ],
)
def test_scenes(tmp_path, folders):
    source = opened(tmp_path, folders.split())
    assert (source.splits, source.group_names) == ({}, tuple(sorted(folders.split(), key=lambda name: f"{name}/")))
    for folder in folders.split():
        assert vg.open(source, scenes=[folder]).name(0) == f"{folder}/images/0.png"


@pytest.mark.parametrize(
    ("splits", "others", "scenes"),
    [
        ({"train": "train", "test": "test"}, "", 1),
        ({"train": "train/a", "val": "val/b"}, "", 2),
        ({"test": "test/a"}, "", 1),
        ({"train": "train/a train/b"}, "extra/c", 3),
        ({"test": "test/a test/b"}, "c d e", 5),
        ({"test": "test/a"}, "b c", 3),
        ({"test": "scans_test/b"}, "scans/a", 2),
        ({"train": "lego_train", "test": "lego_test"}, "", 2),
        ({"train": "train/test train/truck", "test": "test/train"}, "", 3),
        ({"train": "a/train b/train", "test": "b/test"}, "", 2),
        ({"train": "train/train truck/train", "test": "train/test truck/test"}, "", 2),
        ({"train": "tat_intermediate_Train/train", "test": "tat_intermediate_Train/test"}, "", 1),
        ({"train": "tat_M60/train tat_training_Truck/train", "test": "tat_M60/test tat_training_Truck/test"}, "", 2),
        ({"train": "train/a/train", "test": "test/b/test test/b/train train/a/test"}, "", 2),
        ({"train": "cars_train/a", "train_val": "cars_train_val/a", "train_test": "cars_train_test/a"}, "", 3),
    ],
)
def test_splits(tmp_path, splits, others, scenes):
    folders = " ".join([*splits.values(), others]).split()
    source = opened(tmp_path, folders)
    inside = posixpath.commonpath(folders) + "/" if folders[0].startswith("tat_inter") else ""
    assert folders_by_split(source) == {split: own.replace(inside, "") for split, own in splits.items()}
    assert len(source.group_names) == scenes


@pytest.mark.parametrize("name", ONE_SCENE)
def test_a_scene_called_train_is_trained_on_with_the_others(tmp_path, name):
    source = opened(tmp_path, ["train", "truck"], ONE_SCENE[name])
    assert (source.splits, source.group_names) == ({}, ("train", "truck"))
    assert vg.open(tmp_path / "train").group_names == ("train",)


@pytest.mark.parametrize("name", ["CO3D", "ScanNet", "BlendedMVS", "7-Scenes", "TartanAir v1", "Zero123", "WAI"])
def test_published_layouts(tmp_path, name):
    make = {
        "CO3D": lambda scene: rooms.co3d(category=scene, sequence=f"1_{len(scene)}"),
        "7-Scenes": lambda scene: rooms.seven_scenes(f"{scene}/seq-01"),
        "TartanAir v1": lambda scene: rooms.tartanair(folder=f"{scene}/Easy/P000"),
    }.get(name, rooms.LAYOUTS[name][1])
    source = vg.open(write_files(tmp_path, make("test") | make("truck")))
    assert (source.splits, len(source.group_names)) == ({}, 2)


@pytest.mark.parametrize(("test_scale", "splits"), [(3, []), (1, ["test", "train"])])
def test_the_cameras_tell_train_and_test_beside_one_scene(tmp_path, test_scale, splits):
    for folder, scale in ("train", 1), ("test", test_scale), ("truck", 2):
        write_files(tmp_path / folder, transforms(fl_x=F, w=32 * scale, h=20 * scale))
    source = vg.open(tmp_path)
    assert (sorted(source.splits), len(source.group_names)) == (splits, 2 if splits else 3)


def test_a_held_out_scene_has_no_training_views(tmp_path):
    files = transforms("transforms_train.json", fl_x=F) | transforms("transforms_val.json", fl_x=F)
    source = opened(tmp_path, ["test/a", "train/b"], files)
    assert folders_by_split(source) == {"train": "train/b", "val": "test/a train/b", "test": "test/a"}
    assert list(vg.open(tmp_path / "test").splits) == ["train", "val"]


def test_chunks_and_dl3dv(tmp_path):
    chunk = {"000000.torch": torch_files.saved([rooms.chunk_scene("test"), rooms.chunk_scene("b")])}
    chunks = opened(tmp_path / "a", ["re_train", "re_train_val"], chunk)
    assert chunks.splits == {"train": [range(12)], "train_val": [range(12, 24)]}
    assert vg.open(tmp_path / "a/re_train").splits == {}
    scenes = vg.open(write_files(tmp_path / "b", rooms.dl3dv(f"test/{'a' * 64}") | rooms.dl3dv(f"train/{'b' * 64}")))
    assert scenes.splits == {"test": [range(6)], "train": [range(6, 12)]}


def test_nerf_plus_plus_with_one_split_left(tmp_path):
    assert opened(tmp_path / "a", ["tat_training_Truck/test"], NERF_PLUS_PLUS).splits == {"test": [range(3)]}
    assert opened(tmp_path / "b", ["test", "truck"], NERF_PLUS_PLUS).splits == {}


def test_archives_of_one_scene_each(tmp_path):
    for name in ("train", "truck"):
        write_zip(tmp_path / f"{name}.zip", transforms(fl_x=F))
    assert (vg.open(tmp_path).splits, len(vg.open(tmp_path, scenes="train"))) == ({}, 3)


def test_a_list_of_two_splits_does_not_override_them(tmp_path):
    lists = {"v2_test.txt": "b", "v2_train.txt": "a", "v2_train_test.txt": "a\nb"}
    source = vg.open(write_files(tmp_path, rooms.blended("a") | rooms.blended("b") | lists))
    assert source.splits == {"train": [range(6)], "test": [range(6, 12)]}


def test_archives_named_like_splits(tmp_path):
    write_zip(tmp_path / "train.zip", transforms(fl_x=F))
    assert vg.open(tmp_path).splits == {}
    for name in ("train_test", "train_val"):
        write_zip(tmp_path / f"{name}.zip", transforms(fl_x=F))
    assert {name: len(spans[0]) for name, spans in vg.open(tmp_path).splits.items()} == dict.fromkeys(
        ["train", "train_test", "train_val"], 3
    )
