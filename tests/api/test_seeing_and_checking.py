"""Mistakes are planted in the files, and the option that the checker names must then make it pass."""

import contextlib
import io
import json
import re
import shutil
import subprocess

import numpy as np
import OpenEXR
import PIL.Image
import pytest

import rooms
import viewgrain as vg
from support import exr, real
from viewgrain.checks import cameras, overlaps, poses
from viewgrain.commands.cli import main
from viewgrain.conversion.samples.scenes import write_scenes
from viewgrain.drawing import marks

SWAP = np.diag([1, -1, -1, 1])
MISTAKES = {
    "inverted": (np.linalg.inv, None, "poses are inverted", ["poses=camera_from_world"]),
    "opengl": (lambda pose: pose @ SWAP, None, "OpenGL axes", ["axes=opengl"]),
    "both": (lambda pose: np.linalg.inv(pose @ SWAP), None, "inverted and", ["poses=camera_from_world", "axes=opengl"]),
    "ray length": (None, lambda depth, rays: depth * rays, "ray length", ["depth_kind=ray"]),
    "millimetres": (None, lambda depth, rays: depth * 1000, "another unit", ["depth_scale=0.001"]),
    "opengl and centimetres": (
        lambda pose: pose @ SWAP,
        lambda depth, rays: depth * 100,
        "unit",
        ["axes=opengl", "depth_scale=0.01"],
    ),
}


def viewgrain(*arguments):
    """In this process, since a new one takes longer to start than to check. test_cli.py starts real ones."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = main(list(map(str, arguments)))
    return subprocess.CompletedProcess(arguments, status, output.getvalue())


def plant(root, change_pose, change_depth, focal):
    for path in root.rglob("pose/*.txt") if change_pose else ():
        np.savetxt(path, change_pose(np.loadtxt(path).reshape(4, 4)))
    for path in root.rglob("*.json") if change_pose else ():
        camera, pose, keys = json.loads(path.read_text()), np.eye(4), ("x", "y", "z", "origin")
        pose[:3] = np.transpose([camera[key] for key in keys])
        path.write_text(json.dumps(camera | dict(zip(keys, change_pose(pose)[:3].T.tolist(), strict=True))))
    for path in [*root.rglob("*_nd.exr"), *root.rglob("*_depth0001.exr")] if change_depth else ():
        name = "A" if path.name.endswith("nd.exr") else "B"
        depth = OpenEXR.File(str(path), separate_channels=True).channels()[name].pixels.astype(np.float32)
        plane = ((np.arange(len(depth)) + 0.5) / len(depth) - 0.5) / focal
        path.write_bytes(
            exr({name: change_depth(depth, np.sqrt(1 + plane**2 + plane[:, None] ** 2)).astype(np.float32)})
        )


def check_names_and_mends(root, words, options):
    result = viewgrain("check", root)
    assert (result.returncode, words in result.stdout) == (1, True), result.stdout
    assert re.findall(r"-o ([^ )]+)", result.stdout) == options
    mended = viewgrain("check", root, *(part for option in options for part in ("-o", option)))
    assert (mended.returncode, "Geometry: good" in mended.stdout) == (0, True), mended.stdout


@pytest.fixture(scope="module")
def detailed(tmp_path_factory):
    write_scenes(folder := tmp_path_factory.mktemp("detailed"), objects=1, views=24, size=320)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("data", ["generated", "gobjaverse"])
@pytest.mark.parametrize("mistake", MISTAKES)
def test_each_planted_mistake_is_named_by_depth(detailed, tmp_path, mistake, data):
    source, focal = (detailed, 525 / 512) if data == "generated" else (real(data), 1.3889)
    root = shutil.copytree(source, tmp_path / "data", copy_function=shutil.copyfile)
    plant(root, *MISTAKES[mistake][:2], focal)
    check_names_and_mends(root, *MISTAKES[mistake][2:])


@pytest.mark.slow
@pytest.mark.parametrize("mistake", ["inverted", "opengl", "both"])
def test_pose_mistakes_are_named_by_features(detailed, tmp_path, mistake):
    root = shutil.copytree(detailed, tmp_path / "data", ignore=shutil.ignore_patterns("*.exr"))
    plant(root, *MISTAKES[mistake][:2], None)
    check_names_and_mends(root, *MISTAKES[mistake][2:])


@pytest.mark.slow
def test_a_wrong_focal_length_or_a_needless_option_is_named(detailed, tmp_path):
    root = shutil.copytree(detailed, tmp_path / "data")
    assert "-o depth_kind=z" in viewgrain("check", root, "-o", "depth_kind=ray").stdout
    (root / "intrinsics.txt").write_text(f"{525 / 0.75} 256 256 0\n0 0 0\n1\n512 512")
    result = viewgrain("check", root)
    assert result.returncode == 1
    assert float(re.search(r"at (\S+) times the focal", result.stdout)[1]) == pytest.approx(0.75, abs=0.01)


@pytest.mark.slow
def test_one_wrong_scene_is_named(scenes, tmp_path):
    root = shutil.copytree(scenes, tmp_path / "data")
    assert viewgrain("check", root).returncode == 0
    plant(root / "object_1", *MISTAKES["opengl"][:2], None)
    result = viewgrain("check", root)
    assert (result.returncode, re.findall(r"object_(\d): wrong", result.stdout)) == (1, ["1"])


@pytest.mark.slow
def test_sparse_depth_and_distant_views_pass(detailed, tmp_path):
    assert "Geometry: good" in viewgrain("check", detailed, "-o", "view_step=6").stdout
    root, rng = shutil.copytree(detailed, tmp_path / "data"), np.random.default_rng(0)
    plant(root, None, lambda depth, rays: np.where(rng.random(depth.shape) < 0.05, depth, 0), 1)
    assert "Geometry: good" in viewgrain("check", root).stdout


@pytest.mark.slow
def test_it_says_when_it_cannot_tell(detailed, tmp_path):
    root = shutil.copytree(detailed, tmp_path / "data")
    rng = np.random.default_rng(0)
    plant(root, lambda pose: pose + np.pad(rng.normal(0, 0.3, (3, 1)), ((0, 1), (3, 0))), None, None)
    result = viewgrain("check", root)
    assert (result.returncode, "Cannot tell why" in result.stdout) == (1, True)
    result = viewgrain("check", root, "-o", "first=1")
    assert (result.returncode, "Geometry: cannot tell" in result.stdout) == (0, True)


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["gobjaverse", "colmap", "ngp_fox", "nerf_synthetic"])
def test_real_scenes_pass(folder):
    result = viewgrain("check", real(folder))
    assert (result.returncode, "Geometry: good" in result.stdout) == (0, True)


@pytest.mark.slow
def test_show_draws_scenes_and_plain_pictures(scenes, pictures, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    heights = []
    for path in (scenes, pictures):
        assert viewgrain("show", path).returncode == 0
        sheet = np.asarray(PIL.Image.open(tmp_path / "viewgrain-show.png"))
        heights.append(len(sheet))
        has_highlight = (sheet == (230, 25, 75)).all(axis=-1).sum() > 50
        assert (sheet.std() > 20, has_highlight) == (True, path == scenes)
    assert heights[0] > heights[1]


def test_an_epipolar_line_passes_through_the_true_point(scenes):
    first, second = (overlaps.shot(vg.open(scenes)[i]) for i in (0, 1))
    blank = second._replace(image=np.zeros_like(second.image))
    left, lines = marks.epipolar(first._replace(image=first.image // 2), blank)
    _, without_depth = marks.epipolar(first._replace(depth=None), blank)
    y, x = np.argwhere((left == marks.PALETTE[0]).all(axis=-1)).mean(axis=0)
    point = first.camera.unproject([x + 0.5, y + 0.5], first.depth[round(y), round(x)])
    column, row = second.camera.project(point).astype(int)
    assert lines[row, column].any()
    assert 0 < without_depth.any(axis=-1).mean() < 0.3


def test_outliers_do_not_set_the_depth_scale():
    depth = np.tile(np.linspace(2, 4, 100, dtype=np.float32), (100, 1))
    depth[:15], depth[50:54] = 9000, 0.001
    assert marks.depth_limits([depth]) == (pytest.approx(2, abs=0.05), pytest.approx(4, abs=0.05))


def test_the_scenes_points_are_drawn_to_the_scale_of_the_bar(scenes):
    """From above, two points 0.5 apart. A stray one does not move the frame."""
    source, colour = vg.open(scenes, scenes=1), (255, 0, 255)
    listed = np.array([[0.25, 0, 0, *colour], [-0.25, 0, 0, *colour]] * 20 + [[1e5, 0, 0, *colour]])
    shots = {0: overlaps.shot(source[0])._replace(depth=None)}
    picture = marks.frusta(source.catalog.column("poses").reshape(-1, 3, 4), shots, (300, 300), 90, listed)
    dots, bar = (
        np.argwhere((picture == colour).all(axis=-1)),
        np.flatnonzero(picture[288:292, 100:].min(axis=(0, 2)) < 150),
    )
    assert np.linalg.norm(dots[-1] - dots[0]) == pytest.approx(np.ptp(bar), abs=4)


@pytest.mark.parametrize(("name", "commands"), [("depth", ["check", "show"]), ("image", ["check"])])
def test_a_plain_array_is_not_taken_for_a_raster_of_its_name(scenes, tmp_path, name, commands):
    posed = vg.open(scenes, scenes=1)
    records = vg.grain_sources.as_source([view.replace({name: np.ones((4, 4), np.float32)}) for view in posed])
    vg.convert(records.amended(columns={"groups": posed.groups}), tmp_path / "data", workers=0)
    assert vg.open(tmp_path / "data").groups is not None
    for command in commands:
        options = ["--picture", tmp_path / "sheet.png"] if command == "show" else []
        assert viewgrain(command, tmp_path / "data", *options).returncode == 0


def checked(capsys, shot, views, focal=1.0, pose=lambda pose: pose):
    K = shot.K * [[focal, 1, 1], [1, focal, 1], [1, 1, 1]]
    fields = ((vg.Image(shot.images[i]), vg.Depth(shot.depths[i]), vg.Camera(K, pose(shot.poses[i]))) for i in views)
    source = vg.grain_sources.as_source([vg.View(image=a, depth=b, camera=c) for a, b, c in fields])
    passed = cameras.report(source.amended(columns={"groups": np.zeros(len(views), np.int32)}))
    return passed, capsys.readouterr().out


def test_one_pair_names_a_convention_and_never_a_focal_length(capsys):
    passed, said = checked(capsys, rooms.film(), [0, 3], focal=2)
    assert (passed, "too little evidence" in said, "focal" in said) == (True, True, False)
    passed, said = checked(capsys, rooms.film(), range(6), focal=2)
    assert (passed, float(re.search(r"at (\S+) times", said)[1])) == (False, pytest.approx(0.5, abs=0.01))
    passed, said = checked(capsys, rooms.film(), [0, 3], pose=np.linalg.inv)
    assert (passed, "-o poses=camera_from_world" in said) == (False, True)


def test_views_that_would_fit_any_convention_are_not_called_good(capsys):
    passed, said = checked(capsys, rooms.film(), [2, 2])
    assert (passed, "cannot tell" in said) == (True, True), said
    assert "good" in checked(capsys, rooms.film(), [0, 3])[1]


@pytest.mark.parametrize("views", [[0, 4], [0, 2, 5], [1, 3, 5, 7]])
def test_views_that_look_apart_are_not_called_wrong(capsys, views):
    passed, said = checked(capsys, rooms.film(120.0, 120.0, 80.0, 60.0, (120, 160), 8, 45.0), views)
    assert (passed, "cannot tell" in said) == (True, True), said


@pytest.mark.slow
def test_one_instance_is_too_little_to_fault_an_object(capsys):
    assert poses.report(vg.open(real("bop_tudl"), depth_scale=1.07)[:1])
    assert "too little evidence" in capsys.readouterr().out
    assert not poses.report(vg.open(real("bop_tudl"), depth_scale=1.07)[:3])
    assert float(re.search(r"pass depth_scale=([\d.]*\d)", capsys.readouterr().out)[1]) == pytest.approx(1, abs=0.01)
