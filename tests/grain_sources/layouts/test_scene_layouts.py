"""The layouts of feed-forward 3D, on a generated room. test_real_scenes.py has the real files."""

import contextlib
import gzip
import json
import pickle
import re
import struct

import numpy as np
import pytest

import rooms
import viewgrain as vg
from examples import STORES, write_zip
from rooms import COUNT, HASH, LAYOUTS, files_of
from support import FORMATS, assert_same, difference, encode, render, samples, write_files
from viewgrain.checks import cameras, records


def opened(tmp_path, files, **options):
    return vg.open(write_files(tmp_path / "data", files), **options)


def splits_of(source):
    return {name: [i for span in spans for i in span] for name, spans in source.splits.items()}


def without(files, pattern):
    return {name: data for name, data in files.items() if not re.search(pattern, name)}


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_gives_the_room_from_every_store(tmp_path, caplog, name):
    layout, _, film, has_depth = LAYOUTS[name]
    source, shot = opened(tmp_path, files_of(name)), film()
    assert (source.layout, len(source), len(source.group_names), caplog.messages) == (layout, COUNT, 1, [])
    assert source.catalog.account["unexplained"] == []
    for i, sample in enumerate(expected := samples(source)):
        np.testing.assert_allclose(sample["K"], shot.K, atol=1e-3)
        np.testing.assert_allclose(sample["world_from_camera"], shot.poses[i], atol=3e-4 if name == "TUM" else 1e-5)
        assert difference(sample["image"], shot.images[i]).mean() < 5
        assert ("depth" in sample) == has_depth
        if has_depth:
            assert np.median(abs(sample["depth"] / shot.depths[i] - 1)) < 0.002
            assert sample["depth"][:2].any() != (layout in ("co3d", "seven_scenes", "tartanair"))
    for store in ("wrapped zip", "tar", "lmdb"):
        other = pickle.loads(pickle.dumps(vg.open(STORES[store](tmp_path / store, files_of(name)))))
        assert (other.layout, other.fingerprint) == (layout, source.fingerprint)
        assert_same([render(other[-1])], expected[-1:])
    assert caplog.messages == []


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in LAYOUTS if "," not in name])
def test_check_passes_and_names_a_planted_mistake(tmp_path, capsys, name):
    root = write_files(tmp_path, files_of(name))
    source = vg.open(root)
    assert records.report(source)
    assert "Geometry: good" in capsys.readouterr().out
    poses, axes = source.catalog.poses_as
    inverse = "_from_".join(poses.split("_from_")[::-1])
    for wrong, remedy in (({"poses": inverse}, poses), ({"axes": "opencv" if axes == "opengl" else "opengl"}, axes)):
        assert not cameras.report(vg.open(root, view_step=2, **wrong))
        assert re.findall(r"-o ([^ )]+)", capsys.readouterr().out) == [f"{next(iter(wrong))}={remedy}"]


@pytest.mark.slow
def test_a_mistake_in_the_files_is_undone_in_the_layouts_own_axes(tmp_path, capsys):
    shot, files = rooms.centred(160.0), files_of("TartanAir v1")
    for poses, options in (
        (np.linalg.inv(shot.poses[:, :, [2, 0, 1, 3]]), {"poses": "camera_from_world"}),
        (shot.poses, {"axes": "opencv"}),
        (shot.poses * [-1, -1, 1, 1], {"axes": "LUF"}),
    ):
        track = {"office/Easy/P000/pose_left.txt": rooms.text(map(rooms.position_and_quaternion, poses))}
        assert not cameras.report(opened(tmp_path, files | track))
        assert dict(re.findall(r"-o (\w+)=(\w+)", capsys.readouterr().out)) == options
        np.testing.assert_allclose(
            vg.open(tmp_path, **options)[3]["camera"].world_from_camera, shot.poses[3], atol=1e-9
        )
    with pytest.raises(ValueError, match="right-handed"):
        vg.open(tmp_path, axes="RUF")


def test_check_allows_for_a_sensors_noise(tmp_path, capsys):
    files, rng = dict(files_of("Replica")), np.random.default_rng(0)
    for i, depth in enumerate(rooms.film().depths):
        drift = 1 + 0.014 * (-1) ** (i // 3)
        files[f"room0/results/depth{i:06d}.png"] = rooms.png16(depth * rng.normal(drift, 0.005, depth.shape), 6553.5)
    assert cameras.report(opened(tmp_path, files))
    assert float(re.search(r"([\d.]+)% of", capsys.readouterr().out)[1]) > 2
    assert not cameras.report(vg.open(tmp_path, poses="camera_from_world"))


def test_check_compares_neighbours_in_a_long_video(tmp_path):
    """The camera turns right round, so far frames are as near to the best angle as close ones."""
    source = opened(tmp_path, rooms.scannet(shot=rooms.film(40.0, 40.0, 32.0, 24.0, (48, 64), 120, 3.0)))
    assert max(b - a for a, b in cameras.overlaps.overlapping(source)[0]) <= 8


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_damaged_camera_file_gives_views_or_a_data_error(tmp_path, name):
    files, rng = files_of(name), np.random.default_rng(0)
    root = write_files(tmp_path, files)
    described = [file for file in files if re.search(r"\.(txt|json|jgz|npz|torch)$|bounds|000\.npy", file)]
    for file in {re.sub(r"\d", "", file): file for file in described}.values():
        data = (root / file).read_bytes()
        reach, changed = min(len(data), 1500), []
        for at in rng.integers(reach, size=3):
            changed.append(data[:at] + bytes([rng.choice(list(b"x-9 ,\0"))]) + data[at + 1 :])
        for damaged in (b"", data[: len(data) // 2], b"[]", b"{}", *changed):
            (root / file).write_bytes(damaged)
            with contextlib.suppress(vg.DataError):
                source = vg.open(root)
                assert source.layout == LAYOUTS[name][0] or damaged in (b"[]", b"{}"), (file, damaged[:40])
                render(source[0])
                source.catalog.group_array("pairs", 0)
        (root / file).write_bytes(data)


def test_co3d_splits_quality_and_hidden_targets(tmp_path, caplog):
    files = files_of("CO3D") | rooms.co3d(sequence="7_8_9")
    frames = [
        f
        for s in ("12_34_56", "7_8_9")
        for f in json.loads(gzip.decompress(rooms.co3d(sequence=s)["apple/frame_annotations.jgz"]))
    ]
    frames[-1]["meta"]["frame_type"], frames[-2]["viewpoint"], frames[-3]["depth"] = "test_unseen", None, None
    lists = {
        "train": [["7_8_9", n, "wrong.jpg"] for n in (3, 4)],
        "val": [["12_34_56", 1, ""]],
        "test": [["12_34_56", 1, ""]],
    }
    scores = [
        {"sequence_name": "12_34_56", "viewpoint_quality_score": 0.5},
        {"sequence_name": "7_8_9", "viewpoint_quality_score": 1.2},
    ]
    files |= {
        "apple/frame_annotations.jgz": rooms.jgz(frames),
        "apple/sequence_annotations.jgz": rooms.jgz(scores),
        "apple/set_lists/set_lists_fewview_train.json": json.dumps(lists),
        "apple/set_lists/set_lists_manyview_dev_0.json": json.dumps({"train": [["12_34_56", 5, ""]]}),
    }
    source = opened(tmp_path, files)
    assert (len(source), source.group_names) == (10, ("12_34_56", "7_8_9"))
    assert "1 view(s) are left out because they are hidden test targets" in caplog.text
    root = tmp_path / "data"

    def names(path=root, **options):
        return [
            name[-24:].lstrip("/")
            for source in [vg.open(path, **options)]
            for name in map(source.name, range(len(source)))
        ]

    assert names(split="train") == ["9/images/frame000004.jpg", "9/images/frame000005.jpg"]
    assert names(split="val") == names(split="test") == ["6/images/frame000002.jpg"]
    assert names(split="train", subset="manyview_dev_0") == ["6/images/frame000006.jpg"]
    assert names(root / "apple") == names()
    assert (len(names(hidden_targets=True)), len(names(min_quality=0.5))) == (11, 4)
    with pytest.raises(vg.DataError, match="manyview_dev_0"):
        vg.open(root, subset="fewview")
    assert render(vg.open(root, depth_masks=False)[0])["depth"][:2].all()
    assert np.array_equal(render(source[0])["mask"], rooms.film().images[0][..., 0])


def test_co3ds_worked_values(tmp_path):
    viewpoint = {"R": np.eye(3).tolist(), "T": [0, 0, 0], "intrinsics_format": "ndc_isotropic"}
    frame = {
        "sequence_name": "s",
        "frame_number": 0,
        "image": {"path": "c/s/images/a.png", "size": [640, 479]},
        "depth": {"path": "c/s/depths/a.png", "scale_adjustment": 0.5, "mask_path": None},
        "viewpoint": viewpoint | {"focal_length": [2.3000135] * 2, "principal_point": [-0.00208768] * 2},
    }
    bits = np.resize(np.uint16([15360, 18688, 0, 0x7C00, 0x7E00]), (640, 479))
    files = {"c/s/images/a.png": encode(bits.astype(np.uint8)), "c/s/depths/a.png": encode(bits)}
    sample = render(opened(tmp_path, files | {"c/frame_annotations.jgz": rooms.jgz([frame])})[0])
    np.testing.assert_allclose(sample["K"], [[550.853, 0, 240], [0, 550.853, 320.5], [0, 0, 1]], atol=1e-3)
    assert sample["depth"][0, :5].tolist() == [0.5, 5, 0, 0, 0]


@pytest.mark.parametrize(("name", "second"), [("CO3D", "depth|mask"), ("TartanAir v1", "depth_")])
def test_a_download_in_several_archives_is_one_tree(tmp_path, name, second):
    files, folder = files_of(name), tmp_path / "zips"
    folder.mkdir()
    write_zip(folder / "a.zip", without(files, second))
    write_zip(folder / "b.zip", {file: data for file, data in files.items() if re.search(f"{second}|pose_", file)})
    assert_same(samples(vg.open(folder)), samples(opened(tmp_path, files)))


def zipped(root, archives):
    for name, files in archives.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        write_zip(root / name, files)
    return root


@pytest.mark.slow
def test_scenes_in_an_archive_each_open_as_if_extracted(tmp_path, caplog, capsys):
    other, bare = "f" * 64, "e" * 64
    archives = {f"2K/{name}.zip": rooms.dl3dv(name) for name in (HASH, other)}
    archives[f"1K/{bare}.zip"] = without(rooms.dl3dv(bare), "json")
    archives[f"10K/{HASH}.zip"] = {name.partition("/")[2]: data for name, data in rooms.dl3dv("x/nerfstudio").items()}
    source = vg.open(zipped(tmp_path / "dl3dv", archives))
    assert source.group_names == (f"2K/{HASH}", f"2K/{other}", f"10K/{HASH}/nerfstudio")
    assert splits_of(source) == {"train": list(range(6, 12)), "test": list(range(12, 18))}
    assert "6 picture(s) are not read" in caplog.text

    files, inverses = rooms.seven_scenes("seq-01"), rooms.centred(292.5).inverses
    inverted = {f"seq-01/frame-{i:06d}.pose.txt": rooms.text(inverses[i]) for i in range(COUNT)}
    root = zipped(tmp_path / "7", {"chess/seq-01.zip": files | inverted, "fire/seq-01.zip": files})
    source = vg.open(write_files(root, {"chess/TrainSplit.txt": "sequence1", "fire/TestSplit.txt": "sequence1"}))
    assert (source.group_names, list(source.splits)) == (("chess/seq-01", "fire/seq-01"), ["train", "test"])
    assert not cameras.report(source.amended(group_names=("twin", "twin")))
    assert re.findall(r"twin: (\w+)", capsys.readouterr().out) == ["wrong", "good"]


def test_tartanairs_depth_archives_may_all_come_first(tmp_path):
    archives, files = {}, files_of("TartanAir v2")
    for camera in (f"{rig}cam_{side}" for rig in "lr" for side in ("front", "back", "left", "right", "top")):
        own = {name.replace("lcam_front", camera): data for name, data in without(files, "0000[1-5]").items()}
        archives |= {f"depth_{camera}.zip": without(own, "image_|pose_"), f"image_{camera}.zip": without(own, "depth_")}
    source = vg.open(zipped(tmp_path, archives))
    assert (len(source.group_names), all("depth" in view for view in source)) == (10, True)
    with pytest.raises(vg.DataError, match="no camera 'left'"):
        vg.open(tmp_path, cameras="left")


def test_other_datasets_are_not_taken_for_these(tmp_path):
    picture = rooms.film().pictures()[0]
    classes = {f"{name}/{i}.png": picture for name in "ab" for i in range(3)}
    boxes = {
        f"{i:03d}.{kind}": data
        for i in range(3)
        for kind, data in (("png", picture), ("npy", rooms.npy(np.ones((3, 4)))))
    }
    trees = boxes, classes | {"runs/1000.torch": b"PK"}, classes | {"cams/0_cam.txt": "notes"}
    assert [opened(tmp_path / str(n), files).layout for n, files in enumerate(trees)] == [
        "webdataset",
        *["class_folders"] * 2,
    ]


def test_dl3dvs_resolutions_bad_poses_and_benchmark(tmp_path, caplog):
    poses, other = rooms.film().poses.copy(), "f" * 64
    poses[1, 0, 0], poses[2, :3, :3], poses[3, 2, 3] = np.nan, 1.1 * np.eye(3), 1001
    files = files_of("DL3DV") | rooms.dl3dv(f"2K/{other}", poses) | rooms.dl3dv(f"benchmark/{HASH}/nerfstudio")
    large = encode(rooms.film().images[0].repeat(2, 0).repeat(2, 1))
    files |= {f"1K/{HASH}/images_4/frame_{i + 1:05d}.png": large for i in range(COUNT)}
    source = opened(tmp_path, files)
    assert "3 view(s) are left out because their pose is not finite, not rigid" in caplog.text
    assert splits_of(source) == {"train": [6, 7, 8], "test": list(range(9, 15))}
    assert source.catalog.column("frames")[6:9].tolist() == [0, 4, 5]
    for options, factor in (({}, 2), ({"images": "images_8"}, 1), ({"images": "images_4"}, 2)):
        assert vg.open(tmp_path / "data", **options)[0]["camera"].K[0, 0] == pytest.approx(230 * factor)
    assert len(vg.open(tmp_path / "data", split="test", scenes=[HASH])) == COUNT
    scene = tmp_path / "data/1K" / HASH
    assert_same(samples(vg.open(scene)), samples(vg.open(scene, "transforms_json")))
    assert vg.open(scene).layout == "dl3dv"


def test_seven_scenes_get_the_colour_camera_and_other_sequences_their_own(tmp_path):
    shot, files = (
        rooms.film(585.0, 585.0, 320.0, 240.0, (480, 640), 1),
        {"other/camera-intrinsics.txt": "570 0 320 0 570 240 0 0 1"},
    )
    for stem in ("chess/frame-000000", "other/frame-000000"):
        files |= {f"{stem}.color.png": shot.pictures()[0], f"{stem}.depth.png": rooms.png16(shot.depths[0], 1000)}
        files[f"{stem}.pose.txt"] = rooms.text(shot.poses[0])
    chess, other = samples(opened(tmp_path, files))
    colour_pose = shot.poses[0] @ np.array([[1, 0, 0, 0.026], *np.eye(4)[1:]])
    np.testing.assert_allclose(chess["world_from_camera"], colour_pose, atol=1e-6)
    errors = abs(chess["depth"] - rooms.cast(chess["K"], colour_pose, (480, 640))[1])[chess["depth"] > 0]
    assert (chess["K"][0, 0], len(errors) > 240_000, np.percentile(errors, 98) < 0.01) == (525, True, True)
    np.testing.assert_allclose(other["depth"], shot.depths[0], atol=1e-3)
    assert other["K"][0, 0] == 570


def test_scannets_lost_frames_lists_and_resized_colour(tmp_path, caplog):
    files = files_of("ScanNet") | rooms.scannet("scans/scene0001_00")
    files |= {"scans/scene0001_00/pose/9.txt": "-inf -inf -inf -inf\n" * 4, "scannetv2_val.txt": "scene0001_00\r\n"}
    files["scannetv1_val.txt"] = "scene0000_00"
    source = opened(
        tmp_path, without(files, "0001_00/depth/10") | {"scannetv2_train.txt": "scene0000_00\nscene0002_00"}
    )
    assert splits_of(source) == {"train": list(range(6)), "val": list(range(6, 11))}
    assert source.catalog.column("frames")[6:].tolist() == [8, 10, 11, 12, 13]
    assert ["depth" in view for view in source[6:]] == [True, False, True, True, True]
    assert "1 view(s) are left out" in caplog.text
    assert "1 depth map(s) or mask(s) are absent" in caplog.text
    for height, width in ((120, 159), (60, 80)):
        small = encode(np.zeros((height, width, 3), np.uint8), "JPEG")
        resized = {name: small if "color/" in name else data for name, data in files_of("ScanNet").items()}
        K = opened(tmp_path / str(width), resized)[0]["camera"].K
        np.testing.assert_allclose(K, rooms.film().K * [[width / 320], [height / 240], [1]])


@pytest.mark.slow
def test_mvsnets_lists_lights_and_ranges(tmp_path):
    lists = {"training_list.txt": "57f8d9bb\n", "validation_list.txt": "5b7a\n", "all_list.txt": "57f8d9bb\n5b7a"}
    source = opened(tmp_path / "b", files_of("BlendedMVS") | rooms.blended("5b7a") | lists, masked=True)
    assert splits_of(source) == {"train": list(range(6)), "val": list(range(6, 12))}
    assert source.name(0).endswith("00000000_masked.jpg")
    assert source.catalog.group_array("pairs", 1).tolist()[:3] == [[0, 1, 2.5], [1, 2, 2.5], [2, 1, 2.5]]
    source = opened(tmp_path, files_of("DTU") | rooms.dtu(24) | rooms.dtu(3) | rooms.dtu(25), lights=[0, 3])
    assert {name: source.group_names[source.groups[rows[-1]]] for name, rows in splits_of(source).items()} == {
        "train": "scan2_light3",
        "val": "scan3_light3",
        "test": "scan24_light3",
    }
    shot, rests = rooms.film(), ["", "425 2.5", "425 2.5 3", "425 2.5 192 935", "1.5 40", "0 0"]
    cams = {f"57f8d9bb/cams/{i:08d}_cam.txt": rooms.cam(shot.inverses[i], shot.K, rests[i]) for i in range(COUNT)}
    ranges = opened(tmp_path / "r", files_of("BlendedMVS") | cams).catalog.column("depth_range")
    np.testing.assert_equal(ranges, [[np.nan] * 2, [425, 902.5], [425, 430], [425, 935], [1.5, 40], [np.nan] * 2])


def test_pictures_that_cannot_be_paired_are_refused(tmp_path):
    with pytest.raises(vg.DataError, match="6 poses, and images_4/ has 5 pictures"):
        opened(tmp_path / "llff", without(files_of("LLFF"), "image002"))
    source = opened(tmp_path / "idr", without(files_of("IDR"), "000002"))
    np.testing.assert_allclose(source[2]["camera"].world_from_camera, rooms.film().poses[3], atol=1e-9)
    assert np.array_equal(render(source[2])["mask"], 255 * (rooms.film().images[3][..., 0] > 127))
    renamed = {name.replace("image/", "image/v"): data for name, data in without(files_of("IDR"), "000002").items()}
    with pytest.raises(vg.DataError, match="do not say which is whose"):
        opened(tmp_path / "renamed", renamed)
    extrinsics = rooms.npz(**{f"world_mat_{i}": inverse for i, inverse in enumerate(rooms.film().inverses)})
    with pytest.raises(vg.DataError, match="K in pixels"):
        opened(tmp_path / "nmr", files_of("IDR") | {"scan65/cameras.npz": extrinsics})


def test_idrs_stored_world(tmp_path):
    source = opened(tmp_path, files_of("IDR"), unit_sphere=False)
    pose = rooms.film().poses[0]
    np.testing.assert_allclose(source[0]["camera"].world_from_camera[:3, 3], 50 * pose[:3, 3] + [7, -3, 600])
    assert source.catalog.column("depth_range")[0, 1] == pytest.approx(50 * (1 - pose[:3, 3] @ pose[:3, 2]))


def test_tums_times_and_intrinsics(tmp_path, caplog):
    files = dict(files_of("TUM"))
    track, depths = (f"rgbd_dataset_freiburg2_desk/{name}.txt" for name in ("groundtruth", "depth"))
    files[track] = "\n".join(line for i, line in enumerate(files[track].splitlines()) if i not in (1, 6))
    files[depths] = files[depths].replace("1305031233.512000 ", "1305031233.521000 ")
    source = opened(tmp_path, files, intrinsics="calibrated")
    assert source.catalog.column("frames").tolist() == [1, 3, 5]
    assert "2 view(s) are left out because they are outside the track, or in a gap" in caplog.text
    assert source[0]["camera"].K[0].tolist() == pytest.approx([520.9 / 2, 0, 325.6 / 2])
    assert source[0]["camera"].distortion[4] == 0.9172
    assert opened(tmp_path / "other", rooms.tum("bonn"), intrinsics=(1, 2, 3, 4))[0]["camera"].K[1].tolist() == [
        0,
        2,
        4.5,
    ]
    assert "guess" not in caplog.text
    vg.open(tmp_path / "other")
    assert "f = 525 is a guess" in caplog.text


def test_splits_and_cameras_of_the_others(tmp_path, caplog):
    lists = {"chess/TrainSplit.txt": "sequence10\r\n", "chess/TestSplit.txt": "sequence1\r\n"}
    source = opened(tmp_path / "7", files_of("7-Scenes") | rooms.seven_scenes("chess/seq-10") | lists, split="train")
    assert source.name(0) == "seq-10/frame-000000.color.png"
    both = files_of("TartanAir v1") | rooms.tartanair("right")
    assert opened(tmp_path / "t", both).group_names == ("P000", "right")
    assert len(vg.open(tmp_path / "t", cameras="right")) == COUNT
    write_files(tmp_path / "r", files_of("Replica"))
    assert vg.open(tmp_path / "r/room0")[0]["camera"].K[0, 2] == 154
    source = opened(tmp_path / "w", files_of("WAI"), depth="pred_depth")
    assert np.median(render(source[0])["depth"] / rooms.film().depths[0]) == pytest.approx(2, 1e-3)
    with pytest.raises(vg.DataError, match="pred_depth/mvs"):
        vg.open(tmp_path / "w", depth="sensor")
    assert caplog.messages == []
    listed = {"views_release/valid_paths.json": json.dumps(["000a", *map(str, range(98)), "000b"])}
    files = files_of("Zero123") | rooms.zero123("views_release/000b") | listed | {"views_release/000b/004.npy": b""}
    assert splits_of(opened(tmp_path / "z", files)) == {"train": list(range(6)), "val": list(range(6, 11))}
    assert "1 view(s) are left out" in caplog.text


def colmap_with_points(binary):
    shot, points = rooms.centred(230.0), np.array([[0.5, 1.6, 2, 9, 99, 199], [-1e6, 2, 3.25, 0, 255, 7]])
    poses = [np.roll(rooms.position_and_quaternion(inverse), -3)[[3, 0, 1, 2, 4, 5, 6]] for inverse in shot.inverses]
    files = {f"images/{i}.png": picture for i, picture in enumerate(shot.pictures())}
    if not binary:
        lines = [f"{i} {rooms.text([pose])[:-1]} 1 {i}.png\n\n" for i, pose in enumerate(poses)]
        listed = "# points\n" + "".join(f"7 {rooms.text([point])[:-1]} 0.5 1 2\n" for point in points)
        camera = "1 PINHOLE 320 240 230 230 160 120"
        return points, files | {"cameras.txt": camera, "images.txt": "".join(lines), "points3D.txt": listed}
    shots = [struct.pack("<I7dI", i, *pose, 1) + b"%d.png\0" % i + bytes(8) for i, pose in enumerate(poses)]
    listed = [
        struct.pack("<Q3d3BdQ", 7, *p[:3], *map(int, p[3:]), 0.5, n) + bytes(8 * n) for n, p in enumerate(points, 1)
    ]
    return points, files | {
        "cameras.bin": struct.pack("<QIIQQ4d", 1, 1, 1, 320, 240, 230, 230, 160, 120),
        "images.bin": struct.pack("<Q", COUNT) + b"".join(shots),
        "points3D.bin": struct.pack("<Q", 2) + b"".join(listed),
    }


@pytest.mark.slow
@pytest.mark.parametrize("binary", [False, True])
def test_colmaps_points_and_llffs_ranges_beside_a_model(tmp_path, caplog, capsys, binary):
    points, files = colmap_with_points(binary)
    source = opened(tmp_path, files | {"poses_bounds.npy": files_of("LLFF")["fern/poses_bounds.npy"]})
    assert (source.layout, splits_of(source)) == ("colmap", {"train": [1, 2, 3, 4, 5], "test": [0]})
    assert source.catalog.column("depth_range")[2].tolist() == [1.2, 6]
    np.testing.assert_array_equal(source.catalog.group_array("points", 0), points)
    name = f"points3D.{'bin' if binary else 'txt'}"
    damaged = opened(tmp_path / "damaged", files | {name: files[name][:-35]})
    assert not records.report(damaged)
    assert name in capsys.readouterr().out
    assert vg.convert(damaged, tmp_path / "out", workers=0).catalog.group_array("points", 0) is None
    assert "its points are not converted" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("format", [*FORMATS, "tfds"])
def test_joins_subsets_and_conversion_keep_what_scenes_have(tmp_path, format):
    points, model = colmap_with_points(True)
    parts = {
        "a": files_of("CO3D"),
        "b": files_of("WAI"),
        "c": model,
        "d": files_of("BlendedMVS"),
        "e": files_of("7-Scenes"),
    }
    source = vg.open([write_files(tmp_path / name, files) for name, files in parts.items()], view_step=2)
    if format == "tfds":  # Its records must be alike.
        source = vg.open(tmp_path / "d", view_step=2)
    converted = vg.convert(source, tmp_path / "out", format, workers=0)
    assert_same(samples(converted), samples(source))
    if format != "tfds":
        found = [
            {k for k in ("covisibility", "points", "pairs") if converted.catalog.group_array(k, g) is not None}
            for g in range(5)
        ]
        assert found == [set(), {"covisibility"}, {"points"}, {"pairs"}, set()]
        np.testing.assert_array_equal(converted.catalog.group_array("covisibility", 1), rooms.COVISIBILITY)
        np.testing.assert_array_equal(converted.catalog.group_array("points", 2), points)
        assert isinstance(converted[0]["depth"].data, bytes)
    assert len(converted.catalog.group_array("pairs", converted.groups[-1 if format == "tfds" else 9])) == COUNT
    assert converted.catalog.column("depth_range")[-1 if format == "tfds" else 9].tolist() == [1.5, 5.32]
    assert converted.catalog.column("frames")[:3].tolist() == [0, 2, 4]


def test_a_conversion_with_unpacked_depth_extends(tmp_path):
    root = write_files(tmp_path / "data", files_of("TartanAir v2"))
    vg.convert(root, tmp_path / "out", limit=2, workers=0)
    assert_same(samples(vg.convert(root, tmp_path / "out", workers=0)), samples(vg.open(root)))


def test_every_eighth_view_is_held_out(tmp_path):
    shot = rooms.film(20.0, 20.0, 16.0, 12.0, (24, 32), 50)
    root = write_files(tmp_path / "data", rooms.scannet("a", shot) | rooms.scannet("b", shot, first=3))
    with pytest.raises(vg.DataError, match="holdout=8"):
        vg.open(root, split="test")
    source = vg.open(root, holdout=8)
    assert splits_of(source)["test"] == [*range(0, 50, 8), *range(50, 100, 8)]
    assert (len(vg.open(root, holdout=8, split="train")), source.fingerprint) == (86, vg.open(root).fingerprint)
    converted = vg.convert(source, tmp_path / "out", workers=0)
    assert (splits_of(converted), len(converted.manifest.shards)) == (splits_of(source), 1)
    assert len(opened(tmp_path / "llff", files_of("LLFF"), split="test")) == 1
