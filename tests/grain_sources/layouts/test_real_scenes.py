"""Values that were measured on other people's files, independently of this package."""

import json
import re
import shutil

import cv2
import numpy as np
import pytest

import rooms
import viewgrain as vg
from support import encode, real, render, write_files
from viewgrain.checks import cameras, overlaps


def position(view):
    return view["camera"].world_from_camera[:3, 3]


def epipolar_error(source, a, b):
    """The median, in the stored pictures' pixels, by OpenCV's own lines."""
    first, second = (overlaps.shot(source[i], 2000) for i in (a, b))
    here, there = overlaps.matches(first, second)
    relative = second.camera.camera_from_world @ first.camera.world_from_camera
    F = np.linalg.inv(second.camera.K).T @ overlaps.essential(relative) @ np.linalg.inv(first.camera.K)
    lines = cv2.computeCorrespondEpilines(here[:, None], 1, F)[:, 0]
    return np.median(abs((lines[:, :2] * there).sum(axis=1) + lines[:, 2]))


def depth_error(source, a, b):
    """The median, in percent, with the second view's depth read bilinearly."""
    first, second = (overlaps.shot(source[i]) for i in (a, b))
    rows, columns = (each[::23] for each in np.nonzero(first.depth))
    points = first.camera.unproject(np.stack([columns, rows], 1) + 0.5, first.depth[rows, columns])
    places = second.camera.project(points).astype(np.float32)[None] - 0.5
    depth = np.where(second.depth > 0, second.depth, np.nan)
    seen = cv2.remap(depth, places, None, cv2.INTER_LINEAR, borderValue=np.nan)[0]
    return 100 * np.nanmedian(
        abs(seen / (points @ second.camera.camera_from_world[2, :3] + second.camera.camera_from_world[2, 3]) - 1)
    )


@pytest.fixture(scope="module")
def apple(tmp_path_factory):
    """The real pictures and cameras, with the annotations that the download would have."""
    folder, stored = real("co3d_cameras/apple"), dict(np.load(real("co3d_cameras/apple/gt_cameras.npz")))
    root, frames = tmp_path_factory.mktemp("co3d"), []
    for i, path in enumerate(sorted(folder.glob("*.jpg"))[:3]):
        write_files(root, {(name := f"apple/s/images/{path.name}"): path.read_bytes()})
        viewpoint = dict(
            zip(("R", "T", "focal_length"), (stored[k][i].tolist() for k in ("gtR", "gtT", "gtFL")), strict=True)
        )
        viewpoint |= {"principal_point": [0, 0], "intrinsics_format": "ndc_isotropic"}
        frames.append(
            {
                "sequence_name": "s",
                "frame_number": i,
                "image": {"path": name, "size": [1896, 1066]},
                "viewpoint": viewpoint,
            }
        )
    return write_files(root, {"apple/frame_annotations.jgz": rooms.jgz(frames)})


@pytest.mark.slow
def test_co3d(apple):
    source = vg.open(apple)
    assert source[0]["camera"].K[0, 0] == pytest.approx(1874.63, abs=0.01)
    np.testing.assert_allclose(position(source[0]), (4.26378, 4.49355, -23.53617), atol=1e-4)
    assert epipolar_error(source, 0, 1) < 0.75


@pytest.mark.slow
def test_mvsnet(tmp_path):
    source = vg.open(real("mvsnet/scan1001"))
    np.testing.assert_allclose(position(source[1]), (-96.2495, -1.5461, -292.0209), atol=1e-3)
    assert epipolar_error(source, 1, 2) < 0.5
    assert source.catalog.group_array("pairs", 0)[:2].tolist() == [[0, 1, 10], [0, 2, 9]]
    dtu, estimated = (
        vg.Depth(real(f"mvsnet/pfm/{name}.pfm").read_bytes()).lengths() for name in ("depth_map_0000", "00000000")
    )
    assert (dtu.shape, dtu[64, 80]) == ((128, 160), pytest.approx(649.656, abs=1e-3))
    first, second = (overlaps.shot(source[i], 2000) for i in (0, 1))
    here, there = overlaps.matches(first, second)
    projections = (shot.camera.K @ shot.camera.camera_from_world[:3] for shot in (first, second))
    points = cv2.triangulatePoints(*projections, here.T, there.T)
    columns, rows = np.minimum(here // 4, (399, 295)).astype(int).T
    assert (
        np.median(abs(estimated[rows, columns] / (first.camera.camera_from_world[2] @ (points / points[3])) - 1)) < 0.02
    )


def test_llff():
    source, model = vg.open(real("llff"), "llff"), vg.open(real("llff"))
    np.testing.assert_allclose(source.catalog.column("poses"), model.catalog.column("poses"), atol=1e-12)
    np.testing.assert_allclose(source[0]["camera"].world_from_camera[:3, 2], (0.40690, 0.15236, 0.90068), atol=1e-5)
    assert epipolar_error(source, 0, 2) < 0.6
    assert [span.start for span in source.splits["test"]] == list(range(0, 71, 8))
    assert source.splits == model.splits
    with pytest.raises(vg.DataError, match="71 poses, and images_8/ has 29"):
        vg.open(real("llff"), "llff", images="images_8")
    points, camera = model.catalog.group_array("points", 0)[:, :3], model[5]["camera"]
    near, far = model.catalog.column("depth_range")[5]
    assert near < np.median((points - position(model[5])) @ camera.world_from_camera[:3, 2]) < far


@pytest.mark.slow
def test_idr():
    source = vg.open(real("idr_dtu"))
    np.testing.assert_allclose(
        source[0]["camera"].K[:2].ravel(), (2892.330, 0, 823.705, 0, 2883.175, 619.571), atol=2e-3
    )
    np.testing.assert_allclose(position(source[0]), (0.92683, 0.16836, -2.55249), atol=1e-5)
    assert epipolar_error(source, 0, 1) < 0.9
    assert render(source[0])["mask"].shape == (1200, 1600)


def test_tum():
    source = vg.open(real("tum_rgbd"))
    np.testing.assert_allclose(position(source[0]), (1.29943, 0.68809, 1.57389), atol=1e-5)
    assert depth_error(source, 0, 1) == pytest.approx(1.07, abs=0.1)
    assert depth_error(vg.open(real("tum_rgbd"), intrinsics=(517.3, 516.5, 318.6, 255.3)), 0, 1) == pytest.approx(
        1.31, abs=0.1
    )


@pytest.mark.slow
def test_a_sensor_within_its_tolerance_is_not_corrected(capsys):
    assert all(cameras.report(vg.open(real("tum_rgbd"), view_step=step)) for step in (1, 2, 3))
    assert "do not test the unit of depth" in capsys.readouterr().out
    assert not cameras.report(vg.open(real("seven_scenes"), depth_scale=5))
    assert "-o depth_scale=1.0" in capsys.readouterr().out


def test_seven_scenes():
    stored, registered = vg.open(real("seven_scenes"), register=False), vg.open(real("seven_scenes"))
    assert depth_error(stored, 3, 4) == pytest.approx(0.40, abs=0.05)
    wider = [view.replace(camera=view["camera"].replace(K=registered[0]["camera"].K)) for view in stored]
    assert [epipolar_error(each, 3, 4) for each in (stored, wider)] == pytest.approx([6.1, 1.7], abs=0.2)
    assert epipolar_error(registered, 3, 4) < 3
    assert render(stored[5])["depth"].max() < 5

    def contrast_at_the_edges_of_depth(view):
        image, depth = (render(view)[key] for key in ("image", "depth"))
        near, far = cv2.erode(depth, np.ones((3, 3))), cv2.dilate(depth, np.ones((3, 3)))
        return abs(cv2.Sobel(cv2.GaussianBlur(image.mean(-1), (0, 0), 2), -1, 1, 0))[
            (near > 0) & (far - near > 0.1)
        ].mean()

    assert contrast_at_the_edges_of_depth(registered[3]) > 1.5 * contrast_at_the_edges_of_depth(stored[3])


def test_replica(tmp_path):
    shutil.copy(real("replica/office0/traj.txt"), tmp_path)
    picture = encode(np.zeros((68, 120, 3), np.uint8), "JPEG")
    source = vg.open(write_files(tmp_path, {f"results/frame{i:06d}.jpg": picture for i in range(300)}))
    poses = source.catalog.column("poses").reshape(300, 3, 4)
    assert (abs(poses[:, 2, 0]).max() < 1e-9, poses[:, 2, 1].max() < 0) == (True, True)
    np.testing.assert_allclose(source[0]["camera"].K[:2], [[60, 0, 60], [0, 60, 34]])


def test_tartanair():
    first, second = vg.open(real("tartanair/v1")), vg.open(real("tartanair/v2"))
    np.testing.assert_allclose(first[0]["camera"].world_from_camera[:3, 2], (-0.69990, -0.54071, 0.46667), atol=1e-5)
    assert depth_error(first, 0, 1) < 0.025
    stored = cv2.imread(str(real("tartanair/v2/P000/flow_lcam_front/000000_000001_flow.png")), cv2.IMREAD_UNCHANGED)
    depth, pixels = render(second[0])["depth"], np.dstack(np.mgrid[:640, :640][::-1]) + 0.5
    flow = second[1]["camera"].project(second[0]["camera"].unproject(pixels, depth)) - pixels
    assert np.median(abs(flow - (stored[..., :2] - 32768.0) / 64)[depth > 0]) < 0.006
    assert (depth.max() < 10_000, (depth == 0).mean() > 0.2) == (True, True)


def test_zero123():
    source = vg.open(real("zero123"))
    np.testing.assert_allclose(position(source[0]), (-1.32012, -0.63195, 0.90741), atol=1e-5)
    assert epipolar_error(source, 0, 3) < 0.3
    assert np.array_equal(source[0]["npy"], np.load(real("zero123/elephant/000.npy")))


def test_pixelsplats_index(tmp_path):
    path = real("pixelsplat_index/evaluation_index_acid.json")
    index = json.loads(path.read_text())
    assert (len(index), list(index.values()).count(None)) == (1848, 253)
    keys = [key for key, entry in index.items() if entry and set(entry["target"]) & set(entry["context"])][:2]
    shot = rooms.film(8.0, 8.0, 4.0, 3.0, (6, 8), 1 + max(max(index[key]["context"]) for key in keys))
    scenes = [rooms.chunk_scene(key, shot) for key in (*keys, next(key for key in index if index[key] is None))]
    source = vg.open(write_files(tmp_path, {"test/000000.torch": rooms.torch_files.saved(scenes)}))
    for key, row in zip(keys, vg.recipes.view_sets(source, 6, 2, 3, index=path, train=False), strict=True):
        np.testing.assert_allclose(row["target"]["world_from_camera"], shot.poses[index[key]["target"]], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["co3d", "mvsnet", "llff", "idr_dtu", "tum_rgbd", "seven_scenes", "tartanair/v1", "tartanair/v2", "zero123"]
)
def test_check_passes_each_and_names_an_inversion_and_a_swap(request, capsys, monkeypatch, name):
    found, match = {}, overlaps.matches

    def remembered(*shots):  # The poses play no part in matching, which takes most of the time.
        key = b"".join(shot.image[::40].tobytes() for shot in shots)
        return found[key] if key in found else found.setdefault(key, match(*shots))

    monkeypatch.setattr(overlaps, "matches", remembered)
    path = request.getfixturevalue("apple") if name == "co3d" else real(name)
    options = {"layout": "llff", "first": 10} if name == "llff" else {}
    source = vg.open(path, **options)
    assert cameras.report(source)
    assert "Geometry: good" in capsys.readouterr().out
    poses, axes = source.catalog.poses_as
    inverse = "_from_".join(poses.split("_from_")[::-1])
    for wrong, remedy in (({"poses": inverse}, poses), ({"axes": "opencv" if axes == "opengl" else "opengl"}, axes)):
        assert not cameras.report(vg.open(path, **options, **wrong))
        assert re.findall(r"-o ([^ )]+)", capsys.readouterr().out) == [f"{next(iter(wrong))}={remedy}"]
