"""Posed datasets as their tools really leave them."""

import json

import numpy as np
import pytest
from test_posed_layouts import INVERSES, OPENGL, PNGS, POSES, F, H, W, colmap, shapenet, transforms

import viewgrain as vg
from support import encode, render, texture, warnings_of, write_files


def shown(source):
    return [PNGS.index(view["image"].data) for view in source]


def test_test_frames_and_a_view_in_two_splits(tmp_path):
    frames = [{"file_path": f"images/{i}.png", "transform_matrix": OPENGL[i].tolist()} for i in range(3)]
    held_out = json.dumps({"fl_x": F, "frames": frames[::2], "test_frames": frames[1:2]})
    root = write_files(tmp_path / "a", transforms() | {"transforms.json": held_out})
    assert [shown(vg.open(root, split=split)) for split in (None, "train", "test")] == [[0, 2, 1], [0, 2], [1]]
    np.testing.assert_allclose(vg.open(root, split="test")[0]["camera"].world_from_camera, POSES[1])

    lists = {"train": [0, 2], "val": [1], "test": [1]}
    lists = {f"{split}_filenames": [f"images/{i}.png" for i in views] for split, views in lists.items()}
    root = write_files(tmp_path / "b", transforms(fl_x=F, **lists))
    for path in (root, vg.convert(root, tmp_path / "out", workers=0).folder):
        assert [shown(vg.open(path, split=split)) for split in (None, "val", "test")] == [[0, 2, 1], [1], [1]]


def test_pictures_and_masks_in_other_folders(tmp_path):
    listing = transforms(path="{}.JPG", frame=lambda i: {"mask_path": f"{i}.png"}, fl_x=F)["transforms.json"]
    files = {"dslr/nerfstudio/transforms.json": listing} | {f"dslr/resized/{i}.JPG": PNGS[i] for i in range(3)}
    masks = {f"dslr/anon_masks/{i}.png": encode(texture(H, W, i)[..., 0]) for i in range(3)}
    root = write_files(tmp_path / "scene", files | masks)
    with pytest.raises(vg.DataError, match=r"Pass images= .*resized"):
        vg.open(root)
    for images in ("resized", "../resized", "dslr/resized/", root / "dslr/resized"):
        assert shown(source := vg.open(root, images=images)) == [0, 1, 2]
    assert np.array_equal(render(source[2])["mask"], texture(H, W, 2)[..., 0])
    write_files(root, {name.replace("anon", "other"): data for name, data in masks.items()})
    with pytest.raises(vg.DataError, match="Choose with masks="):
        vg.open(root, images="resized")
    assert "other_masks" in vg.open(root, images="resized", masks="other_masks")[0]["mask"].origin
    with pytest.raises(vg.DataError, match="no folder 'absent'"):
        vg.open(root, images="absent")


def test_a_frames_angle_wins_over_the_files_focal_length(tmp_path):
    files = transforms(frame=lambda i: {"camera_angle_x": np.pi / 2} if i else {}, fl_x=F, fl_y=F + 2)
    source = vg.open(write_files(tmp_path / "data", files))
    np.testing.assert_allclose([np.diag(source[i]["camera"].K)[:2] for i in (0, 1)], [[F, F + 2], [W / 2, W / 2]])


def moved(files, **folders):
    for old, new in folders.items():
        files = {name.replace(old, new): data for name, data in files.items()}
    return files


def test_the_undistorters_copy_is_left_out(tmp_path, caplog):
    dense = moved(
        colmap(True, (1, "PINHOLE"), (F, F, 1, 1)), **{"images/": "dense/images/", "sparse/0": "dense/sparse"}
    )
    root = write_files(tmp_path / "data", colmap(True) | dense)
    (warning,) = warnings_of(caplog, root)
    assert "dense/sparse (3 views) is an undistorted copy" in warning
    assert [vg.open(root).name(i) for i in range(3)] == [f"images/my shot {i}.png" for i in range(3)]
    assert (len(vg.open(root)), vg.open(root, model="dense/sparse")[0]["camera"].distortion) == (3, None)


def test_a_stub_gives_way_to_the_full_model(tmp_path, caplog):
    stub = colmap(False)
    stub["sparse/0/images.txt"] = "\n".join(stub["sparse/0/images.txt"].splitlines()[:3])
    root = write_files(tmp_path / "data", moved(colmap(False), **{"sparse/0": "sparse/1"}) | stub)
    assert shown(vg.open(root)) == [0, 1, 2]
    assert "sparse/0 (1 views) is a second model of the pictures of sparse/1 (3 views)" in caplog.text
    assert "2 picture(s) are not read" in warnings_of(caplog, root, model="sparse/0")[0]


def test_small_copies_pair_by_stem_or_by_order_unless_some_are_missing(tmp_path, caplog):
    small = [encode(texture(H // 2, W // 2, i)) for i in range(3)]
    files = colmap(True) | {f"images_2/my shot {i}.jpg": small[i] for i in range(3)}
    files |= {f"images_4/image00{i}.png": small[i] for i in range(3)} | {"images_8/image000.png": small[0]}
    root = write_files(tmp_path / "data", files)
    for images in ("images_2", "images_4"):
        source = vg.open(root, images=images)
        assert [view["image"].data for view in source] == small
        assert source[1]["camera"].K[0, 0] == F / 2
        np.testing.assert_allclose(source[1]["camera"].world_from_camera, POSES[1], atol=1e-9)
    assert not caplog.messages
    with pytest.raises(vg.DataError, match="cannot be paired"):
        vg.open(root, images="images_8")


@pytest.mark.parametrize("binary", [False, True])
def test_colmaps_newer_models(tmp_path, binary):
    def camera(number, name, *parameters):
        root = write_files(
            tmp_path / f"{number} {len(list(tmp_path.iterdir()))}", colmap(binary, (number, name), parameters)
        )
        return vg.open(root)[0]["camera"].replace(world_from_camera=np.eye(4))

    # On an equidistant lens, 45 degrees from the axis is a quarter of pi focal lengths from the centre.
    for lens in (
        camera(14, "SIMPLE_FISHEYE", 20, 30, 22),
        camera(15, "FISHEYE", 20, 24, 30, 22),
        camera(11, "RAD_TAN_THIN_PRISM_FISHEYE", 20, 24, 30, 22, *[0] * 12),
    ):
        np.testing.assert_allclose(lens.project([1, 0, 1]), [15 + 10 * np.pi / 4, 11])
    assert camera(13, "DIVISION", 20, 24, 30, 22, 0).distortion is None
    for number, name, count in ((11, "RAD_TAN_THIN_PRISM_FISHEYE", 16), (12, "SIMPLE_DIVISION", 4), (16, "EUCM", 6)):
        with pytest.raises(vg.DataError, match=f"{name} is not supported. Run COLMAP's image_undistorter"):
            camera(number, name, *[0.5] * count)


@pytest.mark.parametrize("flag", [0, 1])
def test_deepvoxels_says_on_its_sixth_line_which_way_poses_go(tmp_path, flag):
    intrinsics = f"{F} 16 10\n0. 0. 0.\n0.7\n1.\n{H} {W}\n{flag}\n"
    source = vg.open(
        write_files(tmp_path / "data", shapenet(INVERSES if flag else POSES, False) | {"intrinsics.txt": intrinsics})
    )
    np.testing.assert_allclose([view["camera"].world_from_camera for view in source], POSES, atol=1e-5)


@pytest.mark.parametrize(("listed", "stored"), [("\u00e9", "e\u0301"), ("e\u0301", "\u00e9")])
def test_an_accent_that_is_stored_otherwise_than_listed(tmp_path, caplog, listed, stored):
    files = {"transforms.json": transforms(path=listed + "{}.png", fl_x=F)["transforms.json"]}
    source = vg.open(write_files(tmp_path / "a", files | {f"{stored}{i}.png": PNGS[i] for i in range(3)}))
    assert (shown(source), caplog.messages) == ([0, 1, 2], [])


@pytest.mark.parametrize("key", ["fl_y", "cx", "k1", "transform_matrix"])
@pytest.mark.parametrize("value", ["n/a", None])
def test_a_value_that_is_no_number_is_named_with_its_frame(tmp_path, key, value):
    files = transforms(frame=lambda i: {key: value} if i == 1 else {}, fl_x=F)
    with pytest.raises(vg.DataError, match=f"the {key} of .*images/1.png"):
        vg.open(write_files(tmp_path / "a", files))


def test_a_depth_unit_that_is_overridden_need_not_be_a_number(tmp_path):
    files = transforms(
        frame=lambda i: {"depth_path": "depth.png"}, fl_x=F, depth_unit_scale_factor=0.5, integer_depth_scale=None
    )
    depth = texture(H, W)[..., 0].astype(np.uint16) + 300
    source = vg.open(write_files(tmp_path / "a", files | {"depth.png": encode(depth)}))
    assert np.array_equal(render(source[0])["depth"], depth / 2)
