"""BOP's imagewise and WebDataset forms, against the folder form that they are repacked from."""

import gzip
import io
import itertools
import json
import pickle
import random
import shutil
import tarfile
import zipfile

import lmdb
import numpy as np
import PIL.Image
import pytest

import viewgrain as vg
from servers import opened, serving
from support import assert_same, encode, read_files, real, render, take, texture, warnings_of, write_files
from viewgrain.commands.cli import main


def runs_of(mask):
    pixels = np.append(False, mask.T.ravel() > 0)
    return np.diff([0, *np.flatnonzero(pixels[1:] != pixels[:-1]), mask.size]).tolist()


def as_text(runs):
    """COCO's packing."""
    text = ""
    for place, run in enumerate(runs):
        number = run - runs[place - 2] if place > 2 else run
        while not -16 <= number < 16:
            text, number = text + chr(48 + 32 + (number & 31)), number >> 5
        text += chr(48 + (number & 31))
    return text


def imagewise(split, digits=6, counts=list):
    """The files of a split's folder form, named by key."""
    files = {}
    for scene in sorted(split.glob("0*")):
        for kind, file in ((kind, scene / f"scene_{kind}.json") for kind in ("camera", "gt", "gt_info")):
            for image, entry in json.loads(file.read_text()).items() if file.exists() else ():
                files[int(scene.name), int(image), f"{kind}.json"] = json.dumps(entry).encode()
        for file in (file for kind in ("rgb", "gray", "depth") for file in scene.glob(f"{kind}/*")):
            files[int(scene.name), int(file.stem), file.parent.name + file.suffix] = file.read_bytes()
        for kind in ("mask", "mask_visib"):
            for image, group in itertools.groupby(sorted(scene.glob(f"{kind}/*")), lambda file: int(file.stem[:6])):
                masks = {str(int(file.stem[7:])): np.asarray(PIL.Image.open(file)) for file in group}
                entries = {i: {"counts": counts(runs_of(mask)), "size": mask.shape} for i, mask in masks.items()}
                files[int(scene.name), image, f"{kind}.json"] = json.dumps(entries, sort_keys=True).encode()
    return {f"{scene:0{digits}}_{image:0{digits}}.{kind}": data for (scene, image, kind), data in sorted(files.items())}


def write_tar(path, files):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(data), 0.5  # As WebDataset's writer does, which makes PAX headers.
            archive.addfile(member, io.BytesIO(data))
    return path


def write_zip(path, files):
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return path


def write_shards(folder, files, count=3, name="shard-{:06d}.tar"):
    by_key = {key: list(names) for key, names in itertools.groupby(sorted(files), lambda name: name.split(".")[0])}
    keys = random.Random(1).sample(list(by_key), len(by_key))
    for number in range(count):
        write_tar(folder / name.format(number), {n: files[n] for key in keys[number::count] for n in by_key[key]})
    if name.startswith("shard"):
        (folder / "key_to_shard.json").write_text(json.dumps({key: i % count for i, key in enumerate(keys)}))
    return folder


def repacked(folders, target, **forms):
    """A copy in which the named splits are written by these functions."""
    shutil.copytree(folders, target, ignore=lambda folder, _: forms if folder == str(folders) else ())
    for split, write in forms.items():
        write(target / split, imagewise(folders / split))
    return target


def records(source):
    return [{name: value for name, value in render(view).items() if name != "mesh"} for view in source]


def batches(source):
    return take(vg.batches(vg.recipes.pose(source, "lmo", size=32, shortest_edge=0), 6, threads=0), 2)


def assert_alike(source, expected):
    assert (source.fingerprint, source.splits) == (expected.fingerprint, expected.splits)
    assert_same(records(source), records(expected))
    assert np.array_equal(source[0]["mesh"].vertices, expected[0]["mesh"].vertices)


def edit(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


@pytest.fixture(scope="module")
def folders(poses, tmp_path_factory):
    """Both splits have the keys 1_0, 1_3 and 1_6, and the rendered one a second scene."""
    root = shutil.copytree(poses, tmp_path_factory.mktemp("data") / "toy")
    (root / "train").rename(root / "train_pbr")
    shutil.copytree(root / "test/000001", root / "train_pbr/000010")
    (root / "train_pbr/000001").rename(root / "train_pbr/000002")
    shutil.copytree(root / "test/000001", root / "train_pbr/000001")
    edit(root / "train_pbr/000001/scene_gt.json", lambda images: images["0"][0].update(obj_id=5))
    targets = [{"scene_id": 1, "im_id": 3, "obj_id": 2, "inst_count": 1}]
    return write_files(root, {"camera.json": "{}", "test_targets_bop19.json": json.dumps(targets)})


@pytest.fixture(scope="module")
def sharded(folders, tmp_path_factory):
    return repacked(folders, tmp_path_factory.mktemp("data") / "toy", train_pbr=write_shards, test=write_shards)


@pytest.fixture(scope="module")
def loose(folders):
    return imagewise(folders / "test")


@pytest.fixture
def home(folders, tmp_path):
    """A dataset with models, and no split yet."""
    return shutil.copytree(folders / "models", tmp_path / "toy/models").parent


@pytest.mark.slow
def test_tudl_as_shards_gives_the_batches_of_its_folders(poses, tmp_path, caplog):
    root = shutil.copytree(real("bop_tudl/tudl"), tmp_path / "tudl", copy_function=shutil.copyfile)
    (split,) = (path.name for path in root.glob("train*"))
    # The second split's three objects get numbers that TUD-L has not.
    shutil.copytree(poses / "train", root / "val")
    edit(
        root / "val/000001/scene_gt.json", lambda d: [e.update(obj_id=e["obj_id"] + 10) for v in d.values() for e in v]
    )
    for number in (1, 2, 5):
        shutil.copy(poses / f"models/obj_{number:06d}.ply", root / f"models/obj_{number + 10:06d}.ply")
    web = repacked(root, tmp_path / "web", **{split: write_shards, "val": write_shards})
    for name in (split, "val"):
        source, expected = vg.open(web, split=name), vg.open(root, split=name)
        assert (source.fingerprint, len(source)) == (expected.fingerprint, len(expected))
        assert_same(batches(source), batches(expected))
    assert caplog.text.count("1,766 instance(s)") == 2
    assert "not read" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    "forms",
    [{"train_pbr": write_shards, "test": write_files}, {"train_pbr": write_shards}, {"train_pbr": write_files}],
)
def test_each_split_may_have_its_own_form(folders, tmp_path, caplog, forms):
    root = write_files(repacked(folders, tmp_path / "toy", **forms), {"gso_models.json": "[]"})
    assert_alike(vg.open(root), vg.open(folders))
    assert vg.open(tmp_path, split="test").fingerprint == vg.open(folders, split="test").fingerprint
    assert not [message for message in caplog.messages if "too few pixels" not in message]


@pytest.mark.parametrize(
    "options",
    [
        {"split": ["train_pbr", "test"], "objects": [5, 2], "min_visibility": 0.7},
        {"image_list": ["2/9", 3], "image_types": {"test": "syn"}, "min_area": 0},
        {"targets": True, "models": "models"},
        {"detections": {"1/6": [{"obj_id": 2, "bbox_est": [9, 6, 80, 70]}]}},
    ],
)
def test_the_options_are_the_folder_forms(folders, sharded, options):
    assert_alike(vg.open(sharded, **options), vg.open(folders, **options))


@pytest.mark.parametrize("path", ["train_pbr", "train_pbr/*.tar", "train_pbr/shard-{000000..000002}.tar"])
def test_a_split_opens_by_itself(folders, sharded, path):
    source, expected = vg.open(sharded / path), vg.open(folders, split="train_pbr")
    assert source.fingerprint == expected.fingerprint
    assert_same(batches(source), batches(expected))


def test_shards_open_singly_or_as_a_list_of_several_splits(folders, sharded, caplog):
    homes = json.loads((sharded / "train_pbr/key_to_shard.json").read_text())
    inside = [key.replace("_", "/") for key in homes if homes[key] == 1]
    assert_alike(vg.open(sharded / "train_pbr/shard-000001.tar"), vg.open(folders / "train_pbr", image_list=inside))
    assert_alike(vg.open(sorted(sharded.glob("*/*.tar"), reverse=True)), vg.open(folders))
    assert vg.open(sharded / "*/*.tar", split="test").fingerprint == vg.open(folders, split="test").fingerprint
    assert not [message for message in caplog.messages if "too few pixels" not in message]


def test_shards_may_be_named_for_their_splits_or_wrap_their_files(folders, home, loose):
    write_shards(home, imagewise(folders / "train_pbr", digits=1, counts=as_text), name="train_pbr-{}.tar")
    write_tar(home / "test-000.tar", {f"data/{name}": data for name, data in loose.items()})
    assert_alike(vg.open(home), vg.open(folders))
    assert vg.open(home / "*.tar").fingerprint == vg.open(folders).fingerprint


def test_models_are_found_after_many_loose_files(folders, home, loose):
    write_files(home, {f"{scene}{name}": data for scene in range(4) for name, data in loose.items()})
    assert np.array_equal(vg.open(home)[0]["mesh"].vertices, vg.open(folders)[0]["mesh"].vertices)


def test_a_stray_archive_is_not_listed_and_may_be_broken(folders, tmp_path):
    root = shutil.copytree(folders, tmp_path / "toy")
    (root / "backup-1.tar").symlink_to("absent")
    write_tar(root / "backup-2.tar", {"../refused if listed": b""})
    assert vg.open(root).fingerprint == vg.open(folders).fingerprint


def write_lmdb(path, files):
    with lmdb.open(str(path), map_size=2**24) as database, database.begin(write=True) as transaction:
        for name, data in files.items():
            transaction.put(name.encode(), data)
    return path


@pytest.mark.slow
@pytest.mark.parametrize(
    ("write", "name", "prefix"),
    [
        (write_zip, "test.zip", ""),
        (write_zip, "toy_test.zip", "test/"),
        (write_zip, "test/all.zip", ""),
        (write_tar, "test.tar", "./"),
        (write_lmdb, "test.lmdb", ""),
    ],
)
def test_imagewise_files_open_in_any_container(folders, home, loose, caplog, write, name, prefix):
    path = write(home / name, {prefix + name: data for name, data in loose.items()})
    assert_alike(vg.open(path), vg.open(folders, split="test"))
    assert_same(batches(vg.open(home)), batches(vg.open(path)))
    assert "not read" not in caplog.text


def test_archives_of_two_splits_and_of_the_models_open_together(folders, sharded, loose, tmp_path):
    models = {f"models/{name}": data for name, data in read_files(folders / "models").items()}
    archives = [write_zip(tmp_path / "toy_models.zip", models), write_zip(tmp_path / "test.zip", loose)]
    assert_alike(vg.open([*archives, sharded / "train_pbr/*.tar"]), vg.open(folders))


def test_two_datasets_are_not_taken_for_one(sharded, home, loose):
    other = write_tar(home / "test/shard-7.tar", {f"7{name}": data for name, data in loose.items()})
    with pytest.raises(vg.DataError, match="Give one dataset's archives"):
        vg.open([sharded / "test/*.tar", other])


def test_many_instances_none_and_grey_frames(folders, tmp_path):
    root = shutil.copytree(folders, tmp_path / "toy", ignore=shutil.ignore_patterns("train_pbr", "rgb"))
    scene, order = root / "test/000001", [0, 1, 2, 2, 1, 0, 1, 1, 0, 2, 2, 1]
    for kind in ("gt", "gt_info"):
        edit(
            scene / f"scene_{kind}.json", lambda images: images.update({"0": [images["0"][i] for i in order], "3": []})
        )
    for kind in ("mask", "mask_visib"):
        masks = [(scene / f"{kind}/000000_{i:06d}.png").read_bytes() for i in order]
        write_files(scene, {f"{kind}/000000_{place:06d}.png": data for place, data in enumerate(masks)})
    write_files(scene, {f"gray/{i:06d}.tiff": encode(texture(240, 320, i)[..., 0], "TIFF") for i in (0, 3, 6)})
    write_files(scene, {"mask/000006_000000.png": encode(np.full((240, 320), 255, np.uint8))})
    crop = pickle.dumps({"xyxy": [3, 4, 4, 6], "xyz_crop": np.ones((3, 2, 3), np.float16)})
    web = repacked(root, tmp_path / "web", test=write_shards)
    for each in (root, web):
        write_files(each, {"test/xyz_crop/000001/000006_000001-xyz.pkl": crop})
    source = vg.open(web, min_area=0)
    assert_alike(source, vg.open(root, min_area=0))
    assert [("xyz" in view, view["gt_id"]) for view in source[11:]] == [(False, 11), (False, 0), (True, 1), (False, 2)]


@pytest.mark.slow
@pytest.mark.parametrize("write", [write_shards, write_files])
@pytest.mark.parametrize("absent", [["mask*"], ["scene_gt_info.json", "depth"], ["000003.png"]])
def test_what_is_absent_has_the_same_fall_backs_and_remarks(folders, tmp_path, caplog, absent, write):
    root = shutil.copytree(folders, tmp_path / "toy", ignore=shutil.ignore_patterns("train_pbr", *absent))
    web = repacked(root, tmp_path / "web", test=write)
    assert_alike(vg.open(web), vg.open(root))
    said = [[each.split(": ")[1].split("such as")[0] for each in warnings_of(caplog, path)] for path in (web, root)]
    assert said[0] == said[1] != []


def test_absent_annotations_and_stray_files_are_counted(home, loose, caplog):
    write_shards(home / "test", {name: data for name, data in loose.items() if ".gt" not in name})
    with pytest.raises(vg.DataError, match="Pass detections="):
        vg.open(home)
    assert len(vg.open(home, detections={"1/6": [{"obj_id": 2, "bbox_est": [9, 6, 80, 70]}]})) == 1
    files = {name: data for name, data in loose.items() if name != "000001_000003.gt.json"}
    write_shards(home / "test", files | {"000001_000003.nocs.png": b"", "odd.camera.json": b"{}"})
    assert {int(view["im_id"]) for view in vg.open(home)} == {0, 6}
    assert "1 image(s) of test have no gt.json, such as 000001_000003." in caplog.text
    assert "2 file(s) in shards are of no BOP image" in caplog.text


def test_without_meshes_it_opens_and_says_so(folders, loose, tmp_path, caplog):
    root = write_files(write_shards(tmp_path / "MegaPose-GSO", loose), {"gso_models.json": "[]"})
    (warning,) = warnings_of(caplog, root, min_area=0)
    assert "Objects [1, 2, 5] have no mesh" in warning
    assert_same(batches(vg.open(root, models=folders / "models")), batches(vg.open(folders, split="test")))


@pytest.mark.slow
def test_conversion_pickling_and_commands(folders, sharded, tmp_path, capsys):
    source, expected = vg.open(sharded), vg.open(folders)
    assert_alike(vg.convert(sharded, tmp_path / "out", workers=0), expected)
    assert_alike(pickle.loads(pickle.dumps(source)), expected)
    for command in (["info"], ["check"], ["show", "--picture", str(tmp_path / "seen.png")]):
        assert not main([command[0], str(sharded), *command[1:]])
    assert "bop" in capsys.readouterr().out


def test_compressed_shards_convert(folders, sharded, home, tmp_path):
    write_files(home, {f"test/{p.name}.gz": gzip.compress(p.read_bytes(), 1) for p in sharded.glob("test/*.tar")})
    assert_alike(vg.convert(home, tmp_path / "out", workers=0), vg.open(folders, split="test"))


def test_shard_local_reads_one_shard_at_a_time(sharded):
    source = vg.open(sharded, split="train_pbr")
    ds = vg.shard_local(vg.stream(source, [vg.transforms.Select(["index"])]), 1, lanes=1, window=1)
    shards = [source[int(ds[step]["index"])]["image"].origin.partition(": ")[0] for step in range(len(source))]
    assert len(list(itertools.groupby(shards))) == len(set(shards)) == 3


@pytest.mark.parametrize("write", [write_shards, write_files])
def test_the_cached_index_follows_a_changed_file(home, loose, write):
    before = vg.open(write(home / "test", loose))
    poses = json.loads(loose["000001_000003.gt.json"])
    poses[0]["cam_t_m2c"] = [1, 2, 600]
    write(home / "test", loose | {"000001_000003.gt.json": json.dumps(poses).encode()})
    assert vg.open(home / "test", image_list=[3])[0]["translation"].tolist() == [0.001, 0.002, 0.6]
    if write is write_shards:
        with pytest.raises(vg.DataError, match="changed since it was opened"):
            records(before)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["http", "s3"])
def test_remote_shards_are_indexed_in_few_requests_and_only_once(folders, sharded, scheme):
    with serving(sharded.parent) as web:
        opened(web, scheme, "toy")
        assert web.asked["toy/train_pbr/shard-000001.tar"] < 6  # It has 12 annotation files.
        web.sent.clear()
        source = opened(web, scheme, "toy")
        assert sum(count for name, count in web.sent.items() if name.endswith("1.tar")) < 10
        assert_alike(source, vg.open(folders))
        assert_alike(opened(web, scheme, "toy/test/shard-{000000..000002}.tar"), vg.open(folders, split="test"))


def test_remote_imagewise_files(folders, home, loose):
    write_files(home / "test", loose)
    write_zip(home / "val.zip", loose)
    with serving(home) as web:
        for name in ("test", "val.zip"):
            assert_same(records(opened(web, "http", name)), records(vg.open(folders, split="test")))


def test_other_webdatasets_and_the_old_reading_stay(sharded, loose, tmp_path):
    plain = vg.open(sharded / "test", layout="webdataset")
    assert (plain.layout, len(plain), "cam_K" in plain[0]["camera"]) == ("webdataset", 3, True)
    assert len(vg.open(sharded, layout="webdataset", split="test")) == 3
    files = {name: data for name, data in loose.items() if "rgb" in name}
    files |= {name: b'{"fov": 50}' for name in loose if "camera" in name}
    for path in (write_shards(tmp_path / "web", files, 1, "part-{}.tar"), tmp_path / "web/*.tar"):
        assert (vg.open(path).layout, len(vg.open(path))) == ("webdataset", 3)


def changed(change):
    def apply(data):
        document = json.loads(data)
        change(document)
        return json.dumps(document).encode()

    return apply


@pytest.mark.parametrize(
    ("kind", "damage", "cause"),
    [
        ("camera", lambda data: data[:-9], "not valid JSON"),
        ("camera", None, "it is absent"),
        ("gt", changed(lambda poses: poses[1]["cam_R_m2c"].pop()), "9 of cam_R_m2c"),
        ("gt_info", changed(list.pop), "each of its 3 instance"),
        ("mask", lambda data: data[:-9], "not valid JSON"),
        ("mask", lambda data: data[:40], "not valid JSON"),
        ("mask_visib", changed(lambda masks: masks.pop("2")), "no mask for instance 2 of the 3"),
        ("mask_visib", changed(lambda masks: masks["1"]["counts"].append(5)), "instance 1 is not COCO RLE"),
        ("mask_visib", changed(lambda masks: masks["1"]["size"].reverse()), r"size \[320, 240\], and its picture"),
    ],
)
def test_damage_is_named(home, loose, kind, damage, cause):
    files, name = dict(loose), f"000001_000000.{kind}.json"
    data = files.pop(name)
    write_shards(home / "test", files | ({name: damage(data)} if damage else {}), count=1)
    with pytest.raises(vg.DataError, match=rf"test/shard-000000\.tar: {name}: .*{cause}"):
        records(vg.open(home, min_area=0))


def test_a_key_twice_in_a_split_is_refused(home, loose):
    write_shards(home / "test", loose, count=1)
    write_tar(home / "test/shard-000001.tar", {name: data for name, data in loose.items() if "_000003" in name})
    for path in (home, home / "test/*.tar"):
        with pytest.raises(vg.DataError, match=r"000001\.tar: 000001_000003: test already has .*shard-000000\.tar"):
            vg.open(path)
    with pytest.raises(vg.DataError, match="another archive of its split has that file too"):
        vg.open([write_zip(home / f"val/{name}.zip", loose) for name in "ab"])


def test_one_shard_extracted_in_place_is_said_to_hide_the_others(sharded, tmp_path, caplog):
    split = shutil.copytree(sharded, tmp_path / "toy") / "train_pbr"
    with tarfile.open(split / "shard-000000.tar") as shard:
        write_files(split, {member.name: shard.extractfile(member).read() for member in shard})
    for path in (split, split.parent):
        assert any("train_pbr has shards too, but only its 4 loose" in each for each in warnings_of(caplog, path))


def test_a_partial_download_is_counted(sharded, tmp_path, caplog):
    root = shutil.copytree(sharded, tmp_path / "toy")
    shard = root / "train_pbr/shard-000001.tar"
    shard.write_bytes(shard.read_bytes()[:50_000])
    with pytest.raises(vg.DataError, match=r"shard-000001\.tar: the file is truncated"):
        vg.open(root)
    shard.write_bytes(b"")
    assert any("have no image, such as" in m and shard.name in m for m in warnings_of(caplog, root))
    shard.unlink()
    assert len(np.unique(vg.open(root, split="train_pbr").groups)) == 8
    assert "1 of the 3 shard(s) that train_pbr/key_to_shard.json lists are absent, with 4 image(s)" in caplog.text
    (root / "train_pbr/key_to_shard.json").write_text("[1]")
    with pytest.raises(vg.DataError, match=r"key_to_shard\.json: it is not a map"):
        vg.open(root)


@pytest.mark.parametrize("picture_first", [False, True])
def test_a_splits_only_shard_is_named_if_it_is_truncated(folders, loose, tmp_path, picture_first):
    root = shutil.copytree(folders, tmp_path / "toy")
    shard = write_tar(root / "val/shard-000000.tar", dict(sorted(loose.items(), reverse=picture_first)))
    shard.write_bytes(shard.read_bytes()[: shard.stat().st_size // 2])
    for split in ("val", None):
        with pytest.raises(vg.DataError, match=r"val/shard-000000\.tar: the file is truncated"):
            vg.open(root, split=split)
    assert vg.open(root, split="test").fingerprint == vg.open(folders, split="test").fingerprint


def test_another_datasets_truncated_shard_is_no_split(folders, loose, tmp_path):
    root = shutil.copytree(folders, tmp_path / "toy")
    files = {name: b'{"fov": 50}' if name.endswith(".json") else data for name, data in loose.items()}
    shard = write_tar(root / "val/shard-000000.tar", files)
    shard.write_bytes(shard.read_bytes()[: shard.stat().st_size // 2])
    assert vg.open(root).fingerprint == vg.open(folders).fingerprint


def test_a_shard_that_was_never_closed_is_read_with_a_warning(home, loose, caplog):
    shard = write_shards(home / "test", loose, count=1) / "shard-000000.tar"
    count = len(vg.open(home))
    with tarfile.open(shard) as archive:
        last = archive.getmembers()[-1]
    shard.write_bytes(shard.read_bytes()[: last.offset_data + -(-last.size // 512) * 512])
    for _ in range(2):
        caplog.clear()
        assert len(vg.open(home)) == count
        assert "no end mark" in caplog.text
