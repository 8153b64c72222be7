import shutil

import cv2
import numpy as np
import pytest

import rooms
import viewgrain as vg
from support import assert_same, real, render, samples, take, warnings_of, write_files
from viewgrain import transforms as T

CROP, MIRROR = T.Crop((300, 400), top=330, left=150), T.Flip(allow_posed=True)
GEOMETRY = {
    "as stored": [],
    "a crop": [CROP],
    "a resize": [T.Resize((224, 280))],
    "a mirror": [MIRROR],
    "all three": [CROP, T.Resize((512, 333)), MIRROR],
}


def predicted(first, second):
    """From the depth and the cameras of two rendered views."""
    one, other = (vg.Camera(sample["K"], sample["world_from_camera"]) for sample in (first, second))
    pixels = np.dstack(np.mgrid[tuple(map(slice, first["depth"].shape))][::-1]) + 0.5
    return other.project(one.unproject(pixels, np.where(first["depth"] > 0, first["depth"], 1e4))) - pixels


def error(source, steps):
    first, second = (render(source[number], *steps) for number in (0, 1))
    expected = predicted(first, second)
    assert np.median(np.linalg.norm(expected, axis=-1)) > 1
    return np.median(np.linalg.norm(first["flow"] - expected, axis=-1)[first["depth"] > 0])


@pytest.mark.slow
@pytest.mark.parametrize("steps", GEOMETRY.values(), ids=GEOMETRY)
def test_the_real_flow_is_what_depth_and_poses_predict(steps):
    assert error(vg.open(real("tartanair/v2")), steps) < 0.05


def test_real_flow_is_not_valid_where_it_leaves_the_picture():
    sample = render(vg.open(real("tartanair/v2"))[0])
    ends = np.dstack(np.mgrid[:640, :640][::-1]) + 0.5 + sample["flow"]
    leaves = ((ends < -1) | (ends > 641)).any(axis=-1)
    assert (leaves.sum() > 1000, sample["flow_valid"][leaves].any(), sample["flow_valid"].mean() > 0.9) == (1, 0, 1)


@pytest.fixture(scope="module", params=["left", "lcam_front"])
def download(request, tmp_path_factory):
    """Its first view has flow, of which the top rows are hidden."""
    root = write_files(tmp_path_factory.mktemp("tartanair"), rooms.tartanair(request.param, "P000"))
    flow = predicted(*samples(vg.open(root, first=2))).astype(np.float32)
    hidden = np.zeros(flow.shape[:2], np.uint8)
    hidden[:9] = 100
    files = {"flow/000000_000001_flow.npy": rooms.npy(flow), "flow/000000_000001_mask.npy": rooms.npy(hidden)}
    if request.param != "left":
        png = cv2.imencode(".png", np.dstack([np.rint(flow * 64 + 32768), hidden]).astype(np.uint16))[1]
        files = {"flow_lcam_front/000000_000001_flow.png": png.tobytes()}
    return write_files(root / "P000", files)


@pytest.mark.slow
def test_both_versions(download, caplog):
    source = vg.open(download)
    assert error(source, []) < 0.01
    assert error(source, [T.RandomCrop((201, 260)), MIRROR]) < 0.01
    assert warnings_of(caplog, download) == warnings_of(caplog, download, flow=False) == []
    assert "flow" not in vg.open(download, flow=False)[0]
    assert np.flatnonzero(source.catalog.column("has_flow")).tolist() == [0]
    (batch,) = take(vg.batches(vg.stream(source, [T.Render()], train=False), 2), 1)
    assert batch["flow_valid"][0].all(axis=1).tolist() == [False] * 9 + [True] * (source[0].size[0] - 9)
    assert not batch["flow_valid"][1].any()
    assert not batch["flow"][1].any()


def test_it_converts(download, tmp_path):
    source = vg.open(download, first=2)
    converted = vg.convert(source, tmp_path, workers=0)
    assert_same(samples(converted), samples(source))
    assert converted.catalog.column("has_flow").tolist() == [True, False]


def test_flow_to_a_missing_frame_is_not_served(download, tmp_path):
    shutil.copytree(download, tmp_path / "P000")
    next(tmp_path.rglob("image_*/000001_*")).unlink()
    assert "flow" not in vg.open(tmp_path / "P000")[0]
