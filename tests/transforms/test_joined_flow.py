"""Flow joins the frames that it is served with."""

import numpy as np
import pytest

import viewgrain as vg
from support import ROOT, render, texture
from viewgrain import transforms as T

H, W, LENGTH = 40, 60, 7
CENTRES = np.dstack(np.mgrid[:H, :W][::-1]) + 0.5


def seen_at(points, start, end):
    """The camera zooms about (20, 10), and pans ever faster."""
    return (points - (20, 10) - start**2 / 10) * 1.02 ** (end - start) + (20, 10) + end**2 / 10


def video():
    flows = {
        name: vg.Clip(np.stack([seen_at(CENTRES, t, t + sign) - CENTRES for t in range(LENGTH)]), vg.Flow)
        for name, sign in (("flow", 1), ("backward_flow", -1))
    }
    return vg.View(image=vg.Clip([texture(H, W)] * LENGTH), **flows)


@pytest.mark.parametrize("step", [2, 3])
def test_a_stride_chains_the_flow(step):
    sample = render(video(), T.SampleClip(2, step=step, start=1), T.Flip())
    for name, place, start, end in (("flow", 0, 1, 1 + step), ("backward_flow", 1, 1 + step, 1)):
        expected = (seen_at(CENTRES, start, end) - CENTRES)[:, ::-1] * (-1, 1)
        np.testing.assert_allclose(sample[name][place][6:-6, 6:-6], expected[6:-6, 6:-6], atol=0.03)


def test_a_point_that_is_hidden_does_not_move_with_what_hides_it():
    forward, backward = np.zeros((2, 3, H, W, 2))
    for time in range(3):
        forward[time, :, 10 * time : 10 * time + 10, 0], backward[time, :, 10 * time : 10 * time + 10, 0] = 10, -10
    flows = vg.View(forward_flow=vg.Clip(forward, vg.Flow), backward_flow=vg.Clip(backward, vg.Flow))
    assert render(flows, T.SampleClip(2, step=2))["forward_flow"][0, 0, :, 0].tolist() == [20] * 10 + [0] * 50


def test_other_fields_about_flow_take_no_stride():
    masked = video().replace(flow_valid=vg.Clip(np.ones((LENGTH, H, W), bool), vg.Mask))
    assert render(masked, T.SampleClip(2))["flow_valid"].all()
    with pytest.raises(ValueError, match="flow_valid"):
        render(masked, T.SampleClip(2, step=2))


def test_the_flow_of_movi_takes_each_point_to_where_the_cameras_see_it():
    source = vg.open(ROOT / "tests/stored/movi")
    sample = vg.recipes.objects(source, frames=2, frame_step=3, train=False, label_map=True)[1]
    first, second = (vg.Camera(K, pose) for K, pose in zip(sample["K"], sample["world_from_camera"], strict=True))
    pixels = np.dstack(np.mgrid[:18, :24][::-1]) + 0.5
    moves = np.diff(sample["object_positions"], axis=0)[0][sample["mask"][0]]
    expected = second.project(first.unproject(pixels, sample["depth"][0]) + moves) - pixels
    assert np.median(np.linalg.norm(sample["forward_flow"][0] - expected, axis=-1)) < 0.02
    assert np.median(np.linalg.norm(expected, axis=-1)) > 0.2
    alone = vg.recipes.objects(source, frames=2, frame_step=3, train=False, features="forward_flow")[1]
    assert alone.keys() == {"forward_flow", "image_id", "index", "frame"}
    np.testing.assert_array_equal(alone["forward_flow"], sample["forward_flow"])


def frame(index=None, **fields):
    numbered = {} if index is None else {"index": index}
    return vg.View(image=vg.Image(texture(H, W)), flow=vg.Flow(np.ones((H, W, 2))), **numbered, **fields)


def each(views, *steps, **options):
    return T.EachView(steps, **options).random_map({"views": views}, np.random.default_rng(0))["views"]


@pytest.mark.parametrize("second", [frame(), T.Select("image").map(frame())])
def test_views_that_flow_joins_share_their_crop(second):
    pair, crop = [frame(), second], T.RandomCrop(20)
    with pytest.raises(ValueError, match=r"'flow'.*shared=True"):
        each(pair, crop, T.Render())
    assert each(pair, crop, T.Render(), shared=True)[0].keys() == {"image", "flow"}
    assert each(pair, T.CenterCrop(20), T.ColorJitter(0.4), T.Render())[0]["flow"].all()
    for steps in ([T.Select("image"), crop, T.Render()], [crop, T.Render("image")]):
        assert each(pair, *steps)[0].keys() == {"image"}


def test_a_gap_in_a_set():
    with pytest.raises(ValueError, match=r"'flow'.*\[3, 5\]"):
        each([frame(3), frame(5)], T.Render())
    valid = {"flow_valid": vg.Mask(np.ones((H, W), bool))}
    for numbers, expected in (([3, 4, 5], [1, 1, 1]), ([3, 4, 7], [1, 0, 0]), ([4, 3], [0, 0])):
        views = each([frame(number, **valid) for number in numbers], T.Render())
        assert [v["flow"].max() for v in views] == [v["flow_valid"].max() for v in views] == expected
    for steps in ([T.Select(["image", "flow"]), T.Render()], [T.Resize(8), T.Render("flow")]):
        assert each([frame(3, **valid), frame(4, **valid)], *steps)[0]["flow"].all()
        with pytest.raises(ValueError, match="'flow_valid'"):
            each([frame(3, **valid), frame(5, **valid)], *steps)
