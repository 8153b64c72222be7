"""The manual's oriented boxes. Their oracle is a rectangle painted into a mask, which follows by other code."""

import re
import subprocess
import sys

import cv2
import numpy as np
import pytest

import viewgrain as vg
from support import ROOT, assert_same, render, samples, take, texture
from viewgrain import transforms as T

EXAMPLE = (
    "import numpy as np\nimport viewgrain as vg\n"
    + re.search(r"class OrientedBoxes.*?\n\n\n", (ROOT / "docs/extending.md").read_text(), re.DOTALL)[0]
)
exec(EXAMPLE, MANUAL := {"__name__": "a_notebook"})
OrientedBoxes = MANUAL["OrientedBoxes"]


def harbour(angle=25.0, **more):
    corners = cv2.boxPoints(((190, 105), (70, 24), angle))[[1, 2, 3, 0]].astype(float)
    y, x = np.mgrid[:240, :320] + 0.5
    turned = (x - 190 + 1j * (y - 105)) * np.exp(-1j * np.radians(angle))
    painted = (abs(turned.real) < 35) & (abs(turned.imag) < 12)
    assert np.linalg.norm(corners[1] - corners[0]) == pytest.approx(70, abs=1e-3)
    return vg.View(image=vg.Image(texture(240, 320)), mask=vg.Mask(painted), ships=OrientedBoxes(corners), **more)


def assert_fits(box, mask):
    """The mask's centroid is the box's centre, and its second moments give the sides and the angle."""
    points = np.argwhere(mask)[:, ::-1] + 0.5
    variances, axes = np.linalg.eigh(np.cov(points.T))
    np.testing.assert_allclose(box[:2], points.mean(axis=0), atol=0.4)
    np.testing.assert_allclose(box[2:4], np.sqrt(12 * variances[::-1]), rtol=0.04)
    assert abs(axes[:, 1] @ [np.cos(box[4]), np.sin(box[4])]) > np.cos(np.radians(1.5))


@pytest.mark.parametrize(
    "steps",
    [
        [T.CenterCrop((150, 220))],
        [T.Resize((360, 480))],
        [T.Flip(allow_posed=True)],
        [T.RandomAffine((40, 40))],
        [T.Undistort()],
        [T.Undistort(), T.Flip(allow_posed=True), T.RandomAffine((-70, -70)), T.CenterCrop((200, 260))],
    ],
    ids=lambda steps: "-".join(type(step).__name__ for step in steps),
)
def test_it_follows_the_pixels(steps):
    camera = vg.Camera([[200, 0, 160], [0, 200, 120], [0, 0, 1]], distortion=[0.25])
    sample = render(view := harbour(camera=camera), *steps)
    assert_fits(sample["ships"][0], sample["mask"])
    assert abs(sample["ships"] - render(view)["ships"]).max() > 1
    assert (sample["ships"].dtype, sample["ships_inside"].tolist()) == (np.float32, [True])


def test_it_is_told_the_size_of_each_canvas():
    assert render(harbour(), T.CenterCrop((200, 40)))["ships_inside"].tolist() == [False]


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_recipe_keeps_it(workers):
    views = [harbour(angle) for angle in (10, 50, 80)]
    ds = vg.recipes.classification(views, 224, train=False, keep=["ships", "mask"])
    (batch,) = take(vg.batches(ds, 3, workers=workers))
    for box, mask in zip(batch["ships"][:, 0], batch["mask"], strict=True):
        assert_fits(box, mask)


@pytest.mark.parametrize("format", ["arrayrecord", "tfds"])
def test_conversion_and_fingerprints_keep_it(tmp_path, format):
    views = [harbour(10), harbour(50)]
    converted = vg.convert(views, tmp_path, format, workers=0)
    assert type(converted[1]["ships"]) is OrientedBoxes
    assert_same(samples(converted), samples(views))
    same, other = views[:], [views[0], views[1].replace(ships=views[0]["ships"])]
    prints = [vg.grain_sources.as_source(each).fingerprint for each in (same, other)]
    assert prints[0] == converted.fingerprint != prints[1]


@pytest.mark.slow
def test_workers_read_a_class_of_the_script_and_other_programs_are_told_to_import_it(tmp_path):
    script = """
view = vg.View(image=vg.Image(np.zeros((6, 8, 3), np.uint8)), ships=OrientedBoxes([[1, 1], [4, 1], [4, 3], [1, 3]]))
vg.convert(iter([view] * 4), "flat", workers=2, shard_size=2)
vg.convert([view.replace(ships={"all": view["ships"]})], "nested", workers=0)
ds = vg.stream(vg.open("flat"), [vg.transforms.Flip(), vg.transforms.Render()], train=False)
print([batch["ships"][0, 0, :4].tolist() for batch in vg.batches(ds, 2, workers=1)])
"""
    script = EXAMPLE.replace("example.", "script.") + script
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout == f"{[[5.5, 2.0, 3.0, 2.0]] * 2}\n", result.stderr
    with pytest.raises(vg.DataError, match=r"'script\.oriented_boxes', whose class has not been imported"):
        vg.open(tmp_path / "flat")
    with pytest.raises(vg.DataError, match="has not been imported"):
        vg.open(tmp_path / "nested")[0]


@pytest.mark.parametrize("member", ["KIND", "moved", "arrays", "to_stored"])
def test_a_missing_member_is_named(member):
    members = {name: vars(OrientedBoxes)[name] for name in ("moved", "arrays", "to_stored")} | {"KIND": "test.partial"}
    del members[member]
    with pytest.raises(TypeError, match=rf"Partial must define {member}(\(.*\))?\. "):
        type("Partial", (vg.Field,), members)()


def test_a_kind_cannot_be_mistaken_for_another():
    with pytest.raises(TypeError, match="with a dot"):
        type("Mine", (vg.Field,), {"KIND": "boxes", "__module__": __name__})
    with pytest.raises(TypeError, match="OrientedBoxes has already"):
        type("Mine", (vg.Field,), {"KIND": OrientedBoxes.KIND})
    with pytest.raises(TypeError, match="Child must define KIND"):
        type("Child", (OrientedBoxes,), {})(np.ones((4, 2)))


def test_members_that_return_the_wrong_thing_are_refused(tmp_path):
    class Careless(OrientedBoxes):
        KIND = "test.careless"

        def moved(self, move, size):
            return move(self.corners)

        def to_stored(self):
            return {"points": self.corners}

    view = harbour().replace(ships=Careless(np.ones((4, 2))))
    with pytest.raises(TypeError, match="moved must return a new field"):
        T.Flip().map(view)
    with pytest.raises(TypeError, match="to_stored must return"):
        vg.convert([view], tmp_path / "out", workers=0)


def test_show_marks_its_positions():
    corners = np.array([[40, 20], [120, 40], [110, 80], [30, 60]])
    view = vg.View(image=vg.Image(np.zeros((100, 200, 3), np.uint8)), ships=OrientedBoxes(corners))
    is_marked = (np.asarray(vg.show([view])) == (230, 25, 75)).all(axis=-1)
    centres = cv2.connectedComponentsWithStats(is_marked.view(np.uint8))[3][1:]
    np.testing.assert_allclose(centres - centres[0], corners[[0, 1, 3, 2]] - corners[0], atol=0.6)
