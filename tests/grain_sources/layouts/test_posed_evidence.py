"""Posed datasets that are incomplete, moved, cropped or damaged give their views or a plain refusal."""

import gzip
import json
import re

import numpy as np
import pytest
from test_posed_layouts import PER_FRAME, PNGS, POSES, SCENES, F, H, W, colmap, shapenet, text, transforms

import rooms
import servers
import viewgrain as vg
from examples import write_zip
from support import encode, render, samples, texture, write_files
from viewgrain.grain_sources.files.window import Window

EVERY = {name: (layout, lambda files=files: files) for name, (layout, files, *_) in SCENES.items()}
EVERY |= {name: (layout, lambda name=name: rooms.files_of(name)) for name, (layout, *_) in rooms.LAYOUTS.items()}


def opened(root, files, **options):
    return vg.open(write_files(root, files), **options)


def without(files, pattern):
    return {name: data for name, data in files.items() if not re.search(pattern, name)}


def shown(source):
    return [PNGS.index(view["image"].data) for view in source]


@pytest.mark.parametrize("name", [name for name in EVERY if "," not in name and name != "chunks"])
def test_no_one_file_is_needed_to_know_the_layout(tmp_path, name):
    layout, files = EVERY[name][0], EVERY[name][1]()
    kinds = {re.sub(r"\d", "", file): file for file in sorted(files, reverse=True)}
    if sum(not file.endswith((".png", ".jpg", ".exr", ".npy")) or "bounds" in file for file in kinds.values()) == 1:
        kinds = without(kinds, r"transforms|meta\.json|bounds|\.npz|\.jgz|cameras/")  # Then there would be no camera.
    for number, first in enumerate(kinds.values()):
        try:
            found = opened(tmp_path / str(number), {file: data for file, data in files.items() if file != first}).layout
        except vg.DataError as error:
            found = layout if first.rpartition("/")[2] in str(error) or "5 pictures" in str(error) else error
        assert found == layout or (layout, found, first) in [("srn", "shapenet", "intrinsics.txt")], first


@pytest.mark.parametrize(
    ("name", "gone", "named"),
    [
        ("ScanNet", "intrinsic/", "intrinsic_color.txt"),
        ("TUM", "groundtruth", "groundtruth.txt"),
        ("Replica", "traj", "traj.txt"),
        ("7-Scenes", "pose", "pose.txt"),
        ("DTU", "Cameras", "Cameras/"),
        ("TartanAir v2", "pose_", "pose_lcam_front.txt"),
        ("G-Objaverse", "json", "00000.json"),
        ("COLMAP binary", "cameras", "cameras.bin"),
    ],
)
def test_missing_camera_files_are_named(tmp_path, name, gone, named):
    with pytest.raises(vg.DataError, match=f"lacks .*{named}"):
        opened(tmp_path, without(EVERY[name][1](), gone))
    assert len(vg.open(tmp_path, "pictures")) >= 3


def test_other_text_of_such_names_is_no_camera(tmp_path):
    classes = {f"{name}/{i}.png": PNGS[i] for name in "ab" for i in range(3)}
    others = {"pose/0.txt": "12 40 1\n" * 17, "traj.txt": "1 2 3\n", "rgb.txt": "4 5 60 70", "transforms.json": "{}"}
    assert opened(tmp_path, classes | others | {"notes.txt": b"caf\xe9"}).layout == "class_folders"


@pytest.mark.parametrize(
    "others",
    [
        {f"{folder}/{i}.txt": text(POSES[i]) for folder in ("pose", "poses", "cams", "calib") for i in range(3)},
        {"traj.txt": text(POSES[0]), "intrinsics.txt": text(np.eye(3))},
        {"points3D.txt": "1 2 3", "sparse/images.txt": "0.png"},
        {"depth.txt": "rgb/0 depth/0"},
    ],
)
def test_one_file_like_a_cameras_does_not_refuse_plain_pairs(tmp_path, others):
    pairs = {f"images/{i}.png": PNGS[i] for i in range(3)}
    pairs |= {f"masks/{i}.png": encode(np.eye(H, W, i, np.uint8)) for i in range(3)}
    assert list(opened(tmp_path, pairs | others)[2]) == ["image", "mask"]


@pytest.mark.parametrize(
    ("picture", "cameras", "named"),
    [
        ("rgb/frame-00000{}.color.png", ["poses/frame-000000.pose.txt", "calibration/0.txt"], "intrinsics.txt"),
        ("rgb/rgb_{}.png", ["traj_w_c.txt"], "traj.txt"),
        ("Cleaned/scan1/clean_00{}_3_r5000.png", ["Calibration/cal18/pos_001.txt"], "Cameras/"),
        ("frames/color/{}.png", ["frames/pose/0.txt"], "intrinsic_color.txt"),
    ],
)
def test_other_published_forms_are_refused_with_advice_that_works(tmp_path, picture, cameras, named):
    with pytest.raises(vg.DataError, match=f"lacks .*{named}") as error:
        opened(tmp_path, {picture.format(i): PNGS[i] for i in range(3)} | dict.fromkeys(cameras, text(POSES[0])))
    assert shown(vg.open(tmp_path, re.search(r"layout='(\w+)'", str(error.value))[1])) == [0, 1, 2]


def test_a_scan_keeps_its_split_when_its_frames_are_in_a_folder(tmp_path):
    K = np.eye(4)
    K[:2, 2] = (W - 1) / 2, (H - 1) / 2
    scan = {"color/0.png": PNGS[0], "pose/0.txt": text(POSES[0]), "intrinsic/intrinsic_color.txt": text(K)}
    files = {f"scans/scene000{i}_00/frames/{name}": data for i in range(2) for name, data in scan.items()}
    files |= {"scannetv2_train.txt": "scene0000_00", "scannetv2_val.txt": "scene0001_00"}
    source = opened(tmp_path, files, split="train")
    assert (len(source), "scene0000_00" in source.name(0)) == (1, True)


@pytest.mark.parametrize("name", ["ScanNet", "Replica", "7-Scenes"])
def test_tums_lists_lose_to_a_layout_with_its_own_intrinsics(tmp_path, name):
    lists = {file: data for file, data in rooms.files_of("TUM").items() if file.endswith(".txt")}
    assert opened(tmp_path, EVERY[name][1]() | lists).layout == EVERY[name][0]


def test_a_download_whose_beginning_is_gone(tmp_path):
    renders = {f"a/{i + 7:03d}.png": encode(texture(H, H, i)) for i in range(3)}
    renders |= {f"a/{i + 7:03d}.npy": rooms.npy(POSES[i, :3]) for i in range(3)}
    frames = {f"frame-{i:06d}.pose.txt": text(POSES[0]) for i in range(30)} | {
        "frame-000029.color.png": encode(texture(24, 32))
    }
    objects = {f"a/pose/{i}.txt": text(POSES[0]) for i in range(12)} | {f"b/{n}": d for n, d in shapenet().items()}
    layouts = [opened(tmp_path / str(n), files).layout for n, files in enumerate([renders, frames, objects])]
    assert layouts == ["zero123", "seven_scenes", "shapenet"]


def test_nsvf_without_its_intrinsics_gets_no_assumed_ones(tmp_path):
    with pytest.raises(vg.DataError, match=r"intrinsics\.txt: no such file"):
        opened(tmp_path, shapenet(depth=False) | {"bbox.txt": "-1 -1 -1 1 1 1 0.1"})
    listed = transforms(fl_x=F, path="rgb/00000{}.png")["transforms.json"]
    assert opened(tmp_path / "b", shapenet(depth=False) | {"transforms.json": listed})[0]["camera"].K[0, 0] == F


def test_scannets_other_exports(tmp_path, caplog):
    shot, files = rooms.film(), without(rooms.files_of("ScanNet"), "extrinsic")
    ready = {name.replace("intrinsic/intrinsic_", "intrinsics_"): data for name, data in files.items()}
    K = text(np.pad(rooms.from_zero(shot.K), (0, 1)))
    info = f"m_colorWidth = 320\nm_colorHeight = 240\nm_depthShift = 4000\nm_calibrationColorIntrinsic = {K} \n"
    stream = {"_info.txt": info, "frame-000009.pose.txt": "-1.#INF " * 16, "frame-000009.color.jpg": PNGS[0]}
    for i, picture in enumerate(shot.pictures("JPEG")):
        stream |= {f"frame-{i:06d}.color.jpg": picture, f"frame-{i:06d}.pose.txt": rooms.text(shot.poses[i])}
        stream[f"frame-{i:06d}.depth.pgm"] = b"P5\n320 240\n65535\n" + (shot.depths[i] * 4000).astype(">u2").tobytes()
    for number, each in enumerate([ready, stream]):
        sample = samples(opened(tmp_path / str(number), each))[-1]
        np.testing.assert_allclose(sample["K"], shot.K, atol=1e-3)
        np.testing.assert_allclose(sample["world_from_camera"], shot.poses[-1], atol=1e-5)
        assert np.median(abs(sample["depth"] / shot.depths[-1] - 1)) < 0.002
        assert ("1 view(s) are left out because their pose" in caplog.text, bool(caplog.text)) == (number, number)


def test_scannets_colour_at_the_size_of_its_depth(tmp_path):
    files = {"color/0.jpg": encode(texture(480, 640), "JPEG"), "pose/0.txt": text(POSES[0])}
    K = np.diag([1170.0, 1160, 1, 1])
    K[:2, 2] = 647.5, 483.5
    camera = opened(tmp_path, files | {"intrinsic/intrinsic_color.txt": text(K)})[0]["camera"]
    np.testing.assert_allclose(camera.K[:2], [[1170 * 640 / 1296, 0, 320], [0, 1160 * 480 / 968, 240]])


@pytest.mark.parametrize("size", [(33, 50), (34, 51), (33, 51), (13, 20), (804, 1212)])
def test_a_rounded_scaling_keeps_its_camera(tmp_path, size):
    files = transforms(fl_x=F, w=303, h=201) | {f"images/{i}.png": encode(texture(*size)) for i in range(3)}
    assert opened(tmp_path, files)[1]["camera"].K[0, 0] == pytest.approx(F * size[1] / 303)


def test_a_cropped_picture_costs_its_record_and_cropped_ones_the_dataset(tmp_path):
    cropped = encode(texture(H - 3, W))
    source = opened(tmp_path, transforms(**PER_FRAME) | {"images/1.png": cropped})
    for steps in [], [vg.transforms.Resize(8)]:
        with pytest.raises(vg.DataError, match=r"1\.png.*32x17, but its camera is for 32x20"):
            render(source[1], *steps)
    stretched = source[0].replace(image=vg.Image(cropped))
    assert render(stretched)["K"][1, 1] == pytest.approx((F + 2) * 17 / 20)
    write_files(tmp_path, {f"crops/{i}.png": cropped for i in range(3)})
    with pytest.raises(vg.DataError, match=r"crops/0\.png: it is 32x17"):
        vg.open(tmp_path, images="crops")


def test_only_folders_that_fit_are_advised(tmp_path):
    files = {name.replace("images/", "photos/"): data for name, data in colmap(True).items()}
    with pytest.raises(vg.DataError, match=r"one of \['photos'\]"):
        opened(tmp_path, files | {f"crops/my shot {i}.png": encode(texture(H - 3, W)) for i in range(3)})


@pytest.mark.parametrize(
    ("path", "file"),
    [
        ("./lego/images/{}", "transforms.json"),
        ("/home/someone/run/images/{}.png", "transforms.json"),
        ("D:\\run\\{}.png", "images/transforms.json"),
        ("images/{}.png", "meta/transforms.json"),
    ],
)
def test_paths_from_another_folder(tmp_path, path, file):
    assert shown(opened(tmp_path, transforms(file, path, fl_x=F))) == [0, 1, 2]


def test_moved_paths_in_other_layouts(tmp_path):
    tum = {n: d.replace(" rgb/", " /data/desk/rgb/") if "rgb.txt" in n else d for n, d in rooms.files_of("TUM").items()}
    wai = dict(rooms.files_of("WAI"))
    wai["office/scene_meta.json"] = wai["office/scene_meta.json"].replace('"images/', '"office/images/')
    model = colmap(False)
    model["sparse/0/images.txt"] = model["sparse/0/images.txt"].replace("my shot", "/old/images/my shot")
    assert [len(opened(tmp_path / str(n), files)) for n, files in enumerate([tum, wai, model])] == [6, 6, 3]


def test_two_paths_never_lead_to_one_picture(tmp_path, caplog):
    paths = ["/left/images/0.png", "/right/images/0.png", "/left/images/2.png"]
    assert shown(opened(tmp_path, transforms(frame=lambda i: {"file_path": paths[i]}, fl_x=F))) == [2]


def test_a_picture_under_another_name_is_not_called_absent(tmp_path, caplog):
    files = transforms(fl_x=F)
    assert shown(opened(tmp_path, without(files, "1.png") | {"images/1.jpg": PNGS[1]})) == [0, 2]
    assert ("not matched" in caplog.text, "'images/1.jpg'" in caplog.text, "absent" in caplog.text) == (1, 1, 0)


def co3d_with(change):
    files = dict(rooms.files_of("CO3D"))
    frames = json.loads(gzip.decompress(files["apple/frame_annotations.jgz"]))
    frames[1]["image" if "size" in change else "viewpoint"] |= change
    return files | {"apple/frame_annotations.jgz": rooms.jgz(frames)}


def llff_with(column, value):
    files = dict(rooms.files_of("LLFF"))
    rows = np.frombuffer(files["fern/poses_bounds.npy"][-6 * 17 * 8 :]).reshape(6, 17).copy()
    rows[1, column] = value
    return files | {"fern/poses_bounds.npy": rooms.npy(rows)}


@pytest.mark.parametrize(
    ("make", "views"),
    [
        *[(lambda v=v: co3d_with({"focal_length": [v, 2]}), 5) for v in (0, np.nan, None, 1e300)],
        (lambda: co3d_with({"R": np.zeros((3, 3)).tolist()}), 5),
        (lambda: co3d_with({"T": [1e39, 0, 0]}), 5),
        (lambda: co3d_with({"size": [0, 0]}), 5),
        (lambda: llff_with(4, np.nan), 5),
        *[
            (lambda bad=bad: transforms(frame=lambda i: bad if i == 1 else {}, **PER_FRAME), 2)
            for bad in ({"fl_x": 0}, {"cy": np.nan}, {"w": 0}, {"camera_angle_x": 0})
        ],
    ],
)
def test_an_impossible_camera_costs_its_view(tmp_path, caplog, make, views):
    assert len(samples(opened(tmp_path, make()))) == views
    assert "1 view(s) are left out" in caplog.text


def test_decimal_commas_and_code_pages_are_refused(tmp_path):
    shot, name = rooms.film(), "57f8d9bb/cams/00000000_cam.txt"
    camera = f"extrinsic\n{rooms.text(shot.inverses[0])}\nintrinsic\n230,5 0 154\n0 238 125\n0 0 1\n"
    with pytest.raises(vg.DataError, match="decimal commas, in '230,5 0 154'"):
        opened(tmp_path / "a", rooms.files_of("BlendedMVS") | {name: camera})
    commas = shapenet() | {"pose/000000.txt": rooms.text(POSES[1]).replace(" ", ",").encode("utf-16")}
    np.testing.assert_allclose(opened(tmp_path / "b", commas)[0]["camera"].world_from_camera, POSES[1], atol=1e-6)
    files = {name.replace("my shot", "кадр"): data for name, data in colmap(False).items()}
    files["sparse/0/images.txt"] = files["sparse/0/images.txt"].replace("my shot", "кадр").encode("cp1251")
    with pytest.raises(vg.DataError, match="encoding="):
        opened(tmp_path / "c", files)
    assert shown(vg.open(tmp_path / "c", encoding="cp1251")) == [0, 1, 2]


def test_a_large_covisibility_matrix_is_read_in_parts(tmp_path, monkeypatch):
    count, rng = 300, np.random.default_rng(0)
    matrix = (rng.random((count, count)) ** 4 / 2 + np.eye(count)).astype(np.float32)
    frames = [{"file_path": f"images/{i}.png", "transform_matrix": POSES[i % 3].tolist()} for i in range(count)]
    files = {f"images/{i}.png": PNGS[0] for i in range(count)}
    files["scene_meta.json"] = json.dumps(PER_FRAME | {"frames": frames})
    name = f"covisibility/v0/pairwise_covisibility--{count}x{count}.npy"
    source = opened(tmp_path / "a", files | {name: rooms.npy(matrix)})
    in_memory = source.amended(group_arrays={"covisibility": lambda group: matrix})
    sizes, read = [], Window.read
    monkeypatch.setattr(Window, "read", lambda self, at, size: sizes.append(size) or read(self, at, size))

    def drawn(source):
        sets = vg.recipes.view_sets(source, 8, 3, 1, covisibility=0.25, train=False)
        sizes.clear()
        return [[*sets[i]["context"]["index"], *sets[i]["target"]["index"]] for i in range(5)]

    expected = drawn(in_memory)
    assert all((matrix[a, b] + matrix[b, a]) / 2 > 0.25 * matrix[a, a] for a, b, *_ in expected)
    for each in source, vg.convert(source, tmp_path / "out", workers=0):
        assert drawn(each) == expected
        assert 0 < sum(sizes) < matrix.nbytes / 4
        np.testing.assert_array_equal(each.catalog.group_array("covisibility", 0), matrix)
    with servers.serving(tmp_path) as web:
        for folder in "a", "out":
            assert drawn(servers.opened(web, "http", folder)) == expected
            assert (sizes.count(matrix.itemsize), sizes.count(matrix.nbytes)) == (0, 1)
            assert drawn(servers.opened(web, "http", folder)) == expected
            assert matrix.nbytes not in sizes
        monkeypatch.setenv("VIEWGRAIN_CACHE", str(tmp_path / "small"))
        monkeypatch.setenv("VIEWGRAIN_CACHE_SIZE", "1K")
        assert drawn(servers.opened(web, "http", "a")) == expected
        assert sizes.count(matrix.itemsize) > 50


def test_camera_arrays_that_claim_more_than_they_hold(tmp_path):
    huge = rooms.npy(np.ones((6, 17))).replace(b"(6, 17), }          ", b"(60000000000, 17), }")
    assert b"60000000000" in huge
    with pytest.raises(vg.DataError, match=r"poses_bounds\.npy"):
        opened(tmp_path / "llff", rooms.files_of("LLFF") | {"fern/poses_bounds.npy": huge})
    archive = write_zip(tmp_path / "cameras.zip", {"world_mat_0.npy": huge}).read_bytes()
    with pytest.raises(vg.DataError, match=r"cameras_sphere\.npz"):
        opened(tmp_path / "idr", rooms.files_of("IDR") | {"scan65/cameras_sphere.npz": archive})
