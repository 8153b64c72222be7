"""One scene written in every format, each by that format's own conventions, must read back the same."""

import contextlib
import gzip
import io
import json
import pickle
import struct
import time

import cv2
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import viewgrain as vg
from examples import STORES, write_lmdb, write_zip
from support import (
    FORMATS,
    assert_same,
    encode,
    exr,
    exr_channel,
    read_files,
    real,
    render,
    samples,
    take,
    texture,
    write_files,
)
from viewgrain import transforms as T

H, W, F = 20, 32, 40.0
PIXELS = [texture(H, W, i) for i in range(3)]
PNGS = [encode(pixels) for pixels in PIXELS]
DEPTHS = [1 + pixels[..., 0].astype(np.float32) for pixels in PIXELS]
POSES = np.tile(np.eye(4), (3, 1, 1))
POSES[:, :3] = np.concatenate([Rotation.random(3, 0).as_matrix(), np.arange(9.0).reshape(3, 3, 1)], axis=2)
INVERSES, OPENGL = np.linalg.inv(POSES), POSES @ np.diag([1, -1, -1, 1])
CENTRED = [[F, 0, W / 2], [0, F, H / 2], [0, 0, 1]]
OFF_CENTRE = [[F, 0, 15], [0, F + 2, 11], [0, 0, 1]]
SHAPENET_K = [[525 / 512 * W, 0, W / 2], [0, 525 / 512 * H, H / 2], [0, 0, 1]]


def text(*numbers):
    return " ".join(str(number) for number in np.concatenate([np.ravel(n) for n in numbers]))


def shapenet(poses=POSES, depth=True):
    files = {f"rgb/{i * 7:06d}.png": PNGS[i] for i in range(3)} | {
        f"pose/{i * 7:06d}.txt": text(poses[i]) for i in range(3)
    }
    planes = [{"R": DEPTHS[i] * 0, "G": DEPTHS[i] * 0, "B": DEPTHS[i]} for i in range(3)]
    return files | {f"rgb/{i * 7:06d}_depth0001.exr": exr(planes[i]) for i in range(3) if depth}


def transforms(name="transforms.json", path="./images/{}.png", frame=lambda i: {}, **top):
    frames = [{"file_path": path.format(i), "transform_matrix": OPENGL[i].tolist()} | frame(i) for i in range(3)]
    return {f"images/{i}.png": PNGS[i] for i in range(3)} | {name: json.dumps(top | {"frames": frames})}


def gobjaverse():
    files = {}
    for i in range(3):
        camera = dict(zip(("x", "y", "z", "origin"), POSES[i, :3].T.tolist(), strict=True))
        camera |= {"x_fov": 2 * np.arctan(W / 2 / F), "y_fov": 2 * np.arctan(H / 2 / F)}
        stem, normal = f"campos_512_v4/{i * 2:05d}/{i * 2:05d}", dict.fromkeys("RGB", DEPTHS[i] * 0)
        files |= {f"{stem}.png": PNGS[i], f"{stem}_albedo.png": PNGS[0], f"{stem}.json": json.dumps(camera)}
        files[f"{stem}_nd.exr"] = exr(normal | {"A": DEPTHS[i]})
    return files


def colmap(binary, model=(4, "OPENCV"), parameters=(2 * F, 2 * F + 4, 30, 22, 0.1, 0, 0, 0.01)):
    """The camera is for pictures of twice the size."""
    poses = [[*Rotation.from_matrix(m[:3, :3]).as_quat(scalar_first=True), *m[:3, 3]] for m in INVERSES]
    files = {f"images/my shot {i}.png": PNGS[i] for i in range(3)}
    if not binary:
        lines = [
            f"{9 - i} {text(poses[i])} 7 my shot {i}.png\n{'1.5 2.5 -1' * i if i < 2 else ''}\n" for i in (2, 0, 1)
        ]
        camera = f"# Camera list\n7 {model[1]} {2 * W} {2 * H} {text(parameters)}\n"
        return files | {"sparse/0/cameras.txt": camera, "sparse/0/images.txt": "# Image list\n" + "".join(lines)}
    shots = [
        struct.pack("<I7dI", 9 - i, *poses[i], 7) + b"my shot %d.png\0" % i + struct.pack("<Q", i) + bytes(24 * i)
        for i in (2, 0, 1)
    ]
    camera = struct.pack(f"<QIIQQ{len(parameters)}d", 1, 7, model[0], 2 * W, 2 * H, *parameters)
    return files | {"sparse/0/cameras.bin": camera, "sparse/0/images.bin": struct.pack("<Q", 3) + b"".join(shots)}


def realestate():
    lines = [f"{1000 * i + 900} {text([F / W, (F + 2) / H, 15 / W, 11 / H, 0, 0], INVERSES[i, :3])}" for i in range(3)]
    return {"cameras/0c11.txt": "\n".join(["https://example.invalid/v", *lines])} | {
        f"frames/0c11/{1000 * i + 900}.png": PNGS[i] for i in range(3)
    }


def npy(array):
    np.save(stream := io.BytesIO(), array)
    return stream.getvalue()


LENS = [0.1, 0, 0, 0.01, 0, 0, 0, 0, 0]
PER_FRAME = {"fl_x": F, "fl_y": F + 2, "cx": 15, "cy": 11, "w": W, "h": H}
# name: (layout, files, K, distortion, has depth)
SCENES = {
    "ShapeNet": ("shapenet", shapenet(), SHAPENET_K, None, True),
    "SRN": (
        "srn",
        shapenet(depth=False) | {"intrinsics.txt": f"{2 * F} {W} {H} 0.\n0. 0. 0.\n1.\n{2 * H} {2 * W}\n"},
        CENTRED,
        None,
        False,
    ),
    "SRN, inverted": (
        "srn",
        shapenet(INVERSES, False) | {"intrinsics.txt": f"{F} 16 10 0\n0 0 0\n1\n{H} {W}\n1"},
        CENTRED,
        None,
        False,
    ),
    "NSVF": (
        "srn",
        shapenet(depth=False) | {"intrinsics.txt": f"{F} 16 10 0\n0 0 0\n0.\n1.\n{H} {W}"},
        CENTRED,
        None,
        False,
    ),
    "NSVF, matrix": (
        "srn",
        shapenet(depth=False) | {"intrinsics.txt": "\n".join(map(text, np.pad(OFF_CENTRE, (0, 1))))},
        OFF_CENTRE,
        None,
        False,
    ),
    "NeRF": (
        "transforms_json",
        transforms("transforms_train.json", "./images/{}", camera_angle_x=2 * np.arctan(W / 2 / F)),
        CENTRED,
        None,
        False,
    ),
    "Instant-NGP": (
        "transforms_json",
        transforms(
            path="images\\{}.png", **{k: 2.0 * v for k, v in PER_FRAME.items()}, k1=0.1, p2=0.01, camera_angle_x=1
        ),
        OFF_CENTRE,
        LENS,
        False,
    ),
    "nerfstudio": (
        "transforms_json",
        transforms(
            frame=lambda i: PER_FRAME | {"depth_file_path": f"depths/{i}.{'npy' if i else 'png'}"},
            camera_model="OPENCV_FISHEYE",
            k4=0.2,
        )
        | {"depths/0.png": encode((DEPTHS[0] * 100).astype(np.uint16))}
        | {f"depths/{i}.npy": npy((DEPTHS[i] * 100).astype(np.uint16)) for i in (1, 2)},
        OFF_CENTRE,
        [0, 0, 0, 0, 0, 0.2, 0, 0, 1],
        0.1,
    ),
    "G-Objaverse": ("gobjaverse", gobjaverse(), CENTRED, None, True),
    "COLMAP binary": ("colmap", colmap(True), OFF_CENTRE, LENS, False),
    "COLMAP text": ("colmap", colmap(False), OFF_CENTRE, LENS, False),
    "COLMAP fisheye": ("colmap", colmap(True, (8, ""), (2 * F, W, H, 0.3)), CENTRED, [0.3, *[0] * 7, 1], False),
    "RealEstate10K": ("realestate10k", realestate(), OFF_CENTRE, None, False),
}


@pytest.mark.parametrize("store", ["folder", "wrapped zip", "tar"])
@pytest.mark.parametrize("objects", [1, 2])
@pytest.mark.parametrize("name", SCENES)
def test_every_layout_gives_the_one_convention(tmp_path, name, objects, store):
    layout, files, K, distortion, depth = SCENES[name]
    if objects > 1:
        files = {f"{scene}/{file}": data for scene in ("a", "b") for file, data in files.items()}
    source = vg.open(STORES[store](tmp_path / "data", files))
    assert (source.layout, source.groups.tolist()) == (layout, [0, 0, 0, 1, 1, 1][: 3 * objects])
    for i, sample in enumerate(samples(source)):
        np.testing.assert_array_equal(sample["image"], PIXELS[i % 3])
        np.testing.assert_allclose(sample["world_from_camera"], POSES[i % 3], atol=1e-5)
        np.testing.assert_allclose(sample["K"], K, rtol=1e-6)
        np.testing.assert_allclose(source[i]["camera"].K, K)
        np.testing.assert_allclose(sample.get("distortion", 0), distortion or 0)
        np.testing.assert_allclose(sample.get("depth", 0), DEPTHS[i % 3] * depth, rtol=1e-6)
    for format in ("lmdb", "tfds") if store == "folder" else ():
        converted = vg.convert(pickle.loads(pickle.dumps(source)), tmp_path / format, format)
        assert_same(samples(converted), samples(source))
        assert converted.group_names == source.group_names


def legacy_lmdb(path, scenes, variant):
    """As LN3Diff's writer does it, from the files themselves."""
    keys, pictures = {}, sorted(scenes.glob("*/rgb/*.png"))
    for i, picture in enumerate(pictures):
        pose = np.loadtxt(picture.parent.with_name("pose") / f"{picture.stem}.txt", np.float32)
        c = np.concatenate([pose, [1.025390625, 0, 0.5, 0, 1.025390625, 0.5, 0, 0, 1]])
        depth = np.nan_to_num(
            exr_channel(picture.with_name(f"{picture.stem}_depth0001.exr").read_bytes(), "B"), posinf=0
        )
        pixels, box = render(vg.View(image=vg.Image(picture.read_bytes())))["image"], np.zeros(4, np.float32)
        if variant == "pickled":
            keys[str(i)] = pickle.dumps({"raw_img": pixels, "c": c, "depth": depth, "bbox": box})
            continue
        fields = {
            "raw_img": encode(pixels),
            "c": c.astype(np.float32).tobytes(),
            "depth": depth.tobytes(),
            "bbox": box.tobytes(),
        }
        keys |= {f"{i}-{name}": gzip.compress(data) if variant == "gzip" else data for name, data in fields.items()}
    return write_lmdb(path, keys if variant == "pickled" else keys | {"length": str(len(pictures))})


@pytest.mark.slow
def test_every_form_of_one_dataset_gives_equal_batches(scenes, tmp_path):
    def batches(source):
        return take(vg.batches(vg.recipes.multiview(source, 24, 32, novel_view=True, sr_size=48), 8, workers=0), 6)

    expected = batches(vg.open(scenes))
    sources = [vg.open(write_zip(tmp_path / "x.zip", read_files(scenes)))]
    sources += [
        vg.open(legacy_lmdb(tmp_path / v, scenes, v), views_per_object=12) for v in ("gzip", "plain", "pickled")
    ]
    sources += [vg.convert(scenes, tmp_path / format, format) for format in FORMATS]
    sources += [vg.convert(scenes, tmp_path / "zstd", codec="zstd"), vg.convert(sources[1], tmp_path / "from legacy")]
    for source in sources:
        assert_same(batches(source), expected)
    with pytest.raises(ValueError, match="views_per_object"):
        batches(vg.open(tmp_path / "plain"))
    with pytest.raises(vg.DataError, match="36 views are no multiple of 50"):
        vg.open(tmp_path / "plain", views_per_object=50)


def test_the_list_file_orders_and_limits_the_objects(tmp_path, caplog):
    files = {
        f"{root}/{o}/{name}": data
        for root in ("car_train", "car_test")
        for o in "abc"
        for name, data in shapenet().items()
    }
    write_files(tmp_path, files | {"car_train_list.txt": "\ufeffc\r\n\r\ngone\r\na"})
    assert vg.open(tmp_path / "car_train").group_names == ("c", "a")
    assert "'gone'" in caplog.text
    assert vg.open(tmp_path / "car_train", scenes=1).name(0).startswith("c/")
    assert vg.open(tmp_path / "car_test").group_names == vg.open(tmp_path / "car_train", object_list=False).group_names
    assert vg.open(tmp_path).splits == {"test": [range(9)], "train": [range(9, 18)]}
    packed = {name: data for name, data in read_files(tmp_path).items() if name.startswith("car_train")}
    assert vg.open(write_zip(tmp_path / "cars.zip", packed)).group_names == ("car_train/c", "car_train/a")


def test_uneven_objects_and_bad_views_are_counted(tmp_path, caplog):
    files = {f"{o}/{name}": data for o in "abc" for name, data in shapenet(depth=False).items()}
    files["a/pose/000000.txt"] = "\r\n".join(map(text, POSES[0])) + "\n\n"
    files["b/pose/000000.txt"] = files["c/pose/000014.txt"] = "-inf " * 16
    del files["c/rgb/000000.png"]
    source = vg.open(write_files(tmp_path, files | {"a/rgb/notes.txt": "words"}))
    assert source.groups.tolist() == [0, 0, 0, 1, 1, 2]
    np.testing.assert_allclose(source[0]["camera"].world_from_camera, POSES[0], atol=1e-6)
    assert "1 view(s) are left out because their picture is absent" in caplog.text
    assert "2 view(s) are left out because their pose" in caplog.text


def test_intrinsics_above_the_objects_or_for_each_view(tmp_path):
    objects = {f"{o}/{name}": data for o in "ab" for name, data in shapenet().items()}
    shared = vg.open(write_files(tmp_path / "a", objects | {"intrinsics.txt": text(OFF_CENTRE)}), object_list=["b"])
    np.testing.assert_allclose(shared[2]["camera"].K, OFF_CENTRE)
    with pytest.raises(vg.DataError, match=r"b/intrinsics\.txt: no such file"):
        vg.open(write_files(tmp_path / "b", objects | {"a/intrinsics.txt": text(OFF_CENTRE)}))
    files = shapenet() | {f"intrinsics/{i * 7:06d}.txt": text(np.diag([F + i, F, 1, 1])) for i in range(3)}
    plus = vg.open(
        write_files(tmp_path / "c", {f"{s}/{n}": data for s in ("train", "test") for n, data in files.items()})
    )
    assert (plus[5]["camera"].K[0, 0], len(plus.group_names), sorted(plus.splits)) == (F + 2, 1, ["test", "train"])


def test_nerfstudios_other_spellings(tmp_path, caplog):
    files = transforms(**PER_FRAME, distortion_params=[0.1, 0, 0, 0, 0, 0.01])
    files = {"a/" + name.replace("images/", "images_4/"): data for name, data in files.items()}
    source = vg.open(write_files(tmp_path, files | {f"b/{name}": data for name, data in colmap(True).items()}))
    assert source[0]["camera"].distortion.tolist() == LENS
    assert "3 picture(s) are not read, such as 'b/images/my shot 0.png'" in caplog.text
    assert "layout='colmap'" not in caplog.text  # That would lose the other scene.


def test_views_are_known_by_the_numbers_in_their_names(tmp_path):
    source = vg.open(write_files(tmp_path, shapenet()))
    sample = vg.recipes.multiview(source, reference_view=14, train=False)[0]
    np.testing.assert_allclose(sample["c"][:16], POSES[2].ravel(), atol=1e-6)


def test_the_real_outline_does_not_float(tmp_path):
    stored, source = vg.open(real("gobjaverse"), near_plane=False), vg.open(real("gobjaverse"))
    assert stored.group_names == ("10120",)
    for index in (0, 7, 20):
        before, after = render(stored[index])["depth"], render(source[index])["depth"]
        alpha = stored[index]["image"].alpha()
        np.testing.assert_array_equal(after > 0, alpha >= 128)
        np.testing.assert_array_equal(after[alpha == 255], before[alpha == 255])
        # No point of the outline is in front of the solid pixels around it.
        around = cv2.erode(np.where(alpha == 255, before, 9), np.ones((9, 9)))
        floating = [((depth > 0) & (depth < 0.97 * around) & (around < 9)).sum() for depth in (before, after)]
        assert (floating[0] > 900, floating[1] < 10) == (True, True), floating
    converted = vg.convert(source[:1], tmp_path, workers=0)
    assert_same([render(converted[0], T.Resize(100))], [render(source[0], T.Resize(100))])


def test_depth_that_was_blended_with_the_background_is_restored(tmp_path):
    alpha, stem = np.resize(np.uint8([255, 0, 204, 51, 255]), (H, W)), "campos_512_v4/00000/00000"
    files = {
        f"{stem}.png": encode(np.dstack([PIXELS[0], alpha])),
        f"{stem}_nd.exr": exr({"A": DEPTHS[0] * alpha / 255}),
    }
    sample = render(vg.open(write_files(tmp_path, gobjaverse() | files))[0])
    np.testing.assert_allclose(sample["depth"], DEPTHS[0] * (alpha > 127), rtol=1e-6)
    np.testing.assert_array_equal(sample["image"], render(vg.View(image=vg.Image(files[f"{stem}.png"])))["image"])


def test_an_edited_pose_is_read_again(tmp_path):
    write_files(tmp_path, shapenet())
    time.sleep(0.05)
    vg.open(tmp_path)
    (tmp_path / "pose/000000.txt").write_text(text(POSES[1]))
    np.testing.assert_allclose(vg.open(tmp_path)[0]["camera"].world_from_camera, POSES[1], atol=1e-6)


def test_splits_of_nerf_and_nerfstudio_and_nsvf(tmp_path):
    nerf = transforms("transforms_test.json", fl_x=F) | transforms("transforms_train.json", fl_x=F)
    assert vg.open(write_files(tmp_path / "a", nerf)).splits == {"train": [range(3)], "test": [range(3, 6)]}
    studio = transforms(fl_x=F, train_filenames=["images/0.png", "images/2.png"], val_filenames=["./images/1.png"])
    assert vg.open(write_files(tmp_path / "b", studio), split="val").name(0) == "images/1.png"
    nsvf = {name.replace("/00000", "/0_").replace("/00001", "/2_"): data for name, data in SCENES["NSVF"][1].items()}
    assert vg.open(write_files(tmp_path / "c", nsvf)).splits == {"train": [range(2)], "test": [range(2, 3)]}


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (shapenet() | {"pose/000007.txt": "1 " * 15}, r"pose/000007\.txt: it has 15 numbers where 16"),
        (shapenet() | {"pose/000007.txt": text(POSES[1].T)}, r"000007\.txt: .*transposed"),
        (shapenet() | {"rgb/000000_depth0001.exr": exr({"B": DEPTHS[0]})[:400]}, r"000000_depth0001\.exr.*corrupt"),
        (shapenet() | {"intrinsics.txt": "131"}, r"intrinsics\.txt: it needs"),
        (transforms(), r"transforms\.json: it lacks 'fl_x or camera_angle_x'"),
        (transforms(fl_x=F, camera_model="EQUIRECTANGULAR"), "EQUIRECTANGULAR is not supported"),
        (transforms(fl_x=F, latlong=True), "latlong is not supported"),
        (transforms(fl_x=F, frame=lambda i: {"transform_matrix": POSES[1].T.tolist()}), "transposed"),
        (transforms(fl_x=F, w=H, h=W), r"0\.png.*32x20, but its camera is for 20x32"),
        (transforms(fl_x=F, frame=lambda i: {"mask_path": "gone.png"}), r"gone\.png: no such file in the dataset"),
        (colmap(False, (7, "FOV")), "FOV is not supported"),
        ({"cameras/0c11.txt": realestate()["cameras/0c11.txt"]}, "Extract each clip's frames"),
    ],
)
def test_bad_camera_files_are_named(tmp_path, files, cause):
    with pytest.raises(vg.DataError, match=cause):
        samples(vg.open(write_files(tmp_path, files)))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["COLMAP binary", "COLMAP text", "Instant-NGP", "RealEstate10K", "SRN", "G-Objaverse"])
def test_damaged_camera_files_give_views_or_a_data_error(tmp_path, name):
    files, rng, opened = SCENES[name][1], np.random.default_rng(0), 0
    targets = [file for file in files if file.endswith((".bin", ".txt", ".json"))]
    for _ in range(120):
        target = targets[rng.integers(len(targets))]
        data = bytearray(files[target].encode() if isinstance(files[target], str) else files[target])
        data[rng.integers(len(data))] = rng.integers(256)
        cut = data[: rng.integers(len(data))] if rng.random() < 0.3 else data
        with contextlib.suppress(vg.DataError):
            opened += len(samples(vg.open(write_zip(tmp_path / "x.zip", files | {target: bytes(cut)})))) > 0
    assert 0 < opened < 120


def test_depth_options(tmp_path):
    clipped = render(vg.open(write_files(tmp_path, shapenet()), depth_scale=0.5, min_depth=40, max_depth=80)[0])[
        "depth"
    ]
    np.testing.assert_array_equal(clipped, np.where(abs(DEPTHS[0] - 120) <= 40, DEPTHS[0] / 2, 0))
    view = vg.open(tmp_path, depth_kind="ray")[0]
    point = view["camera"].unproject([30.5, 2.5], render(view)["depth"][2, 30])
    assert np.linalg.norm(point - POSES[0, :3, 3]) == pytest.approx(DEPTHS[0][2, 30], rel=1e-5)


@pytest.mark.parametrize(
    ("folder", "layout", "records"),
    [
        ("gobjaverse", "gobjaverse", 30),
        ("srn_layout", "srn", 100),
        ("nerf_synthetic", "transforms_json", 5),
        ("ngp_fox", "transforms_json", 6),
        ("colmap", "colmap", 23),
        ("eg3d_panohead/testdata_img.zip", "stylegan", 2),
    ],
)
def test_real_scenes_go_through_both_recipes(folder, layout, records):
    source = vg.open(real(folder))
    assert (source.layout, len(source)) == (layout, records)
    assert take(vg.batches(vg.recipes.multiview(source, novel_view=True), 2, threads=0), 1)[0]["nv_c"].shape == (2, 25)
    assert vg.recipes.view_sets(source, (32, 48), 2, 3, usable_only=False)[0]["target"]["image"].shape == (3, 32, 48, 3)


def test_real_cameras_have_their_published_values(tmp_path):
    assert vg.open(real("nerf_synthetic"))[0]["camera"].K[0, 0] == pytest.approx(1111.1110312)
    for view in vg.open(real("srn_layout")):
        pose = view["camera"].world_from_camera
        np.testing.assert_allclose(pose[:3, 3], -1.2 * pose[:3, 2], atol=1e-4)
    faces = vg.open(real("eg3d_panohead/testdata_img"))
    np.testing.assert_allclose(vg.recipes.camera_vectors(faces)[1], faces[1]["label"])

    clips = {path.name: path.read_text() for path in real("realestate10k").glob("*.txt")}
    frames = {
        f"{name[:-4]}/{line.split()[0]}.png": PNGS[0] for name, clip in clips.items() for line in clip.splitlines()[1:]
    }
    source = vg.open(write_files(tmp_path, clips | frames))
    first = np.array(clips[min(clips)].splitlines()[1].split(), float)
    assert (len(source), len(source.group_names)) == (112, 7)
    np.testing.assert_allclose(source[0]["camera"].camera_from_world[:3].ravel(), first[7:], atol=1e-9)


def test_real_colmap_points_project_onto_their_observations():
    model, source = real("colmap/dense/0/sparse"), vg.open(real("colmap"))
    points, stream = {}, io.BytesIO((model / "points3D.bin").read_bytes())

    def unpack(layout):
        return struct.unpack(layout, stream.read(struct.calcsize(layout)))

    for _ in range(*unpack("<Q")):
        number, *xyz, track = unpack("<Q3d11xQ")
        points[number] = xyz
        stream.read(8 * track)
    stream, views = (
        io.BytesIO((model / "images.bin").read_bytes()),
        {source.name(i)[-12:]: source[i] for i in range(23)},
    )
    errors = {"whole": [], "cropped": []}
    for _ in range(*unpack("<Q")):
        name, count = unpack("<64x12sxQ")
        seen = np.frombuffer(stream.read(24 * count), [("xy", "<2f8"), ("point", "<i8")])
        seen = seen[seen["point"] >= 0]
        view = views[name.decode()].replace(seen=vg.Points(seen["xy"]))
        for key, steps in (("whole", []), ("cropped", [T.RandomCrop((400, 500))])):
            out = render(view, *steps, seed=count)
            local = (np.array([points[i] for i in seen["point"]]) - out["world_from_camera"][:3, 3]) @ out[
                "world_from_camera"
            ][:3, :3]
            errors[key] += np.linalg.norm((local / local[:, 2:]) @ out["K"][:2].T - out["seen"], axis=1).tolist()
    print("COLMAP median pixels:", {key: round(float(np.median(values)), 3) for key, values in errors.items()})
    assert max(map(np.median, errors.values())) < 0.4
