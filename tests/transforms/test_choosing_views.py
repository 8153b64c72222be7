"""The limits on a set of views, usable rows, and mirrored worlds."""

import collections
import json

import numpy as np
import pytest

import rooms
import viewgrain as vg
from support import assert_same, real, take, texture, write_files
from viewgrain import transforms as T
from viewgrain.core.fields.depth import Depth
from viewgrain.grain_sources import Catalog, Source

PIXELS = texture(6, 8)


class Clips(Source):
    """Cameras along x, `steps` apart in each clip. Every fifth has a wide lens."""

    def __init__(self, lengths, steps=None):
        self.clip, self.frame = np.repeat(range(len(lengths)), lengths), np.concatenate([*map(np.arange, lengths)])
        self.poses = np.tile(np.eye(4), (len(self.clip), 1, 1))
        self.poses[:, 0, 3] = self.frame * np.array(steps or [0.1] * len(lengths))[self.clip]

    def __len__(self):
        return len(self.clip)

    def describe(self):
        return Catalog(len(self), columns={"groups": self.clip, "poses": self.poses[:, :3].reshape(-1, 12)})

    def read(self, index):
        focal = 3 if self.frame[index] % 5 == 0 else 4.01  # 106 and 89.9 degrees.
        return vg.View(
            image=vg.Image(PIXELS), camera=vg.Camera([[focal, 0, 4], [0, focal, 3], [0, 0, 1]], self.poses[index])
        )


def rows(source, context, target, count=64, **options):
    (batch,) = take(vg.batches(vg.recipes.view_sets(source, (6, 8), context, target, **options), count, workers=0), 1)
    return batch


def test_waste_is_shown_and_can_be_avoided(caplog):
    source = Clips([70])
    ds = vg.recipes.view_sets(source, 6, 2, 3, gap=(45, 45), usable_only=False)
    assert "About 29% of the rows will have no target" in caplog.text
    iterator = iter(vg.batches(ds, 70, workers=0))
    plain = next(iterator)
    assert (plain["valid"].all(), (~plain["target"]["valid"].any(axis=1)).sum()) == (True, 20)
    assert iterator.stats()["incomplete_rows"] == 20
    caplog.clear()
    usable = rows(source, 2, 3, 70, gap=(45, 45))
    assert (usable["valid"].all(), usable["target"]["valid"].all(), caplog.text) == (True, True, "")
    assert (abs(np.diff(usable["context"]["index"])) == 45).all()
    assert np.array_equal(usable["index"], usable["context"]["index"][:, 0])
    kept = plain["target"]["valid"].all(axis=1)
    assert np.array_equal(usable["target"]["index"][kept], plain["target"]["index"][kept])
    assert rows(source, 2, 3, 70, gap=(45, 45), train=False)["valid"].tolist() == [
        not 25 <= frame < 45 for frame in range(70)
    ]
    with pytest.raises(ValueError, match="Widen the limits"):
        rows(source, 2, 3, gap=(70, 80))


@pytest.mark.slow
def test_many_short_scenes_do_not_use_up_the_starts():
    batch = rows(Clips([1] * 5000 + [150]), 2, 2, 200, usable_only=True, by_scene=True)
    assert (batch["target"]["index"] >= 5000).all()


@pytest.mark.parametrize(
    ("lengths", "options", "room"),
    [
        ([1, 4, 5], {}, 5),
        ([1], {}, 1),
        ([9, 2], {"gap": 2}, 3),
        ([20], {"gap": 9, "initial_gap": (2, 4), "widen_steps": 9}, 5),
        ([20], {"gap": (5, 5), "covisibility": 0.1}, 3),
    ],
)
def test_limits_that_leave_no_room_for_a_set_are_refused(lengths, options, room):
    with pytest.raises(ValueError, match=f"room for only {room} of a set's 8 views.*usable_only=False"):
        vg.recipes.view_sets(Clips(lengths), 6, 2, 6, **options)
    if "initial_gap" not in options:
        assert not vg.recipes.view_sets(Clips(lengths), 6, 2, 6, train=False, **options)[0]["valid"]
    batch = rows(Clips(lengths), 2, 6, 1, usable_only=False, **options)
    assert (batch["valid"].all(), batch["target"]["valid"].all()) == (True, False)


def test_an_entry_of_an_index_needs_its_context_and_a_target():
    entries = [[1, 4], [2]], [[1, 4], []], [[1], [2, 3]]
    index = {str(scene): {"context": context, "target": target} for scene, (context, target) in enumerate(entries)}
    options = {"index": index, "train": False}
    assert rows(Clips([9] * 3), 2, 2, 3, **options)["valid"].tolist() == [True, False, False]
    assert rows(Clips([9] * 3), 2, 2, 3, usable_only=False, **options)["valid"].all()


def test_unusable_rows_of_an_index_are_not_valid(caplog):
    source = Clips([9] * 6, [0.1, 1e-5, 0.1, 0.1, 0.1, 0.1])
    entries = [[1, 4], [2]], [[1, 4], [2]], [[1, 6], [5]], [[1, 4], [2, 30]], [[30, 31], [2]], [[30], [31]]
    index = {str(scene): {"context": context, "target": target} for scene, (context, target) in enumerate(entries)}
    options = {"index": index, "train": False, "relative": True}
    assert rows(source, 2, 2, 6, **options)["valid"].tolist() == [True] * 3 + [False] * 3
    assert "3 scene(s), such as '3', lack a view" in caplog.text
    batch = rows(source, 2, 2, 6, scale="baseline", fov=100, **options)
    assert (batch["valid"].tolist(), batch["target"]["index"][2].tolist()) == ([True] + [False] * 5, [23, -1])


def test_an_index_brings_no_held_out_view_into_training():
    index = {"0": {"context": [1, 6], "target": [4]}}
    with pytest.raises(ValueError, match="split='all'"):
        rows(vg.open(Clips([9]), holdout=4), 2, 1, index=index)
    assert rows(vg.open(Clips([9]), holdout=4, split="all"), 2, 1, 1, index=index)["valid"].all()


def test_a_still_camera_gives_no_row(caplog):
    source = Clips([20, 20, 3], [1e-7, 0.1, 0.1])
    assert rows(source, 2, 2, gap=(5, 5), scale="baseline", usable_only=False)["scale"].max() == pytest.approx(2e6)
    batch = rows(source, 2, 2, gap=(5, 5), scale="baseline")
    assert "1 of 3 scenes have fewer than 4 views, so training leaves them out" in caplog.text
    np.testing.assert_allclose(batch["scale"], 2, rtol=1e-5)
    assert len(set(batch["index"].tolist())) > 15


@pytest.mark.slow
@pytest.mark.parametrize(("context", "gap"), [(1, None), (3, None), (3, (2, 20))])
def test_limits_on_baseline_and_field_of_view(context, gap):
    batch = rows(Clips([40]), context, 1, gap=gap, baseline=(0.55, 0.95), fov=100)
    views = np.concatenate([batch["context"]["index"], batch["target"]["index"]], axis=1)
    distances = abs(views[:, 1:] - views[:, :1])
    assert (views.min() >= 0, (views % 5 != 0).all(), distances.max()) == (True, True, 9)
    assert set(distances[:, 0].tolist()) == {6, 7, 8, 9}
    assert (rows(Clips([40]), 2, 1, fov=(90, 107))["target"]["index"] % 5 == 0).all()


@pytest.mark.slow
def test_the_gap_widens_with_the_step_in_a_mixture_too():
    ds = vg.recipes.view_sets(Clips([90]), 6, 2, 1, gap=(30, 42), initial_gap=(2, 2), widen_steps=1000)
    for step, expected in ((0, {2}), (250, {9, 10, 11, 12}), (1000, set(range(30, 43))), (10**9, set(range(30, 43)))):
        (batch,) = take(vg.batches(vg.mix([ds, ds], [1, 3]), 128, start_step=step, workers=0), 1)
        assert set(abs(np.diff(batch["context"]["index"])).ravel().tolist()) == expected
    held = rows(Clips([90]), 2, 1, gap=(30, None), initial_gap=(2, None), widen_steps=1000, train=False)
    assert abs(np.diff(held["context"]["index"])).min() >= 30
    assert abs(np.diff(ds[0]["context"]["index"])) >= 30
    with pytest.raises(ValueError, match="widen_steps"):
        vg.recipes.view_sets(Clips([9]), 6, 2, 1, gap=4, initial_gap=2)


def test_scenes_come_equally_often():
    source = Clips([3, 60, 9])[[*range(1, 72), 0]]
    ds = vg.stream(source, [], order=vg.by_scene(source), seed=3)
    records = np.array([ds[position]["index"] for position in range(900)])
    assert (np.sort(source.groups[records].reshape(-1, 3)) == [0, 1, 2]).all()
    assert all(70 < count < 130 for count in map(collections.Counter(records.tolist()).get, (0, 1, 71)))
    assert rows(source, 1, 1, 3, by_scene=True, train=False)["index"].tolist() == [0, 2, 62]
    assert np.bincount(source.groups[rows(source, 1, 1, 30, by_scene=True)["index"]]).tolist() == [10] * 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "families"), [("WAI", [{0, 2, 4}, {1, 3, 5}]), ("BlendedMVS", [{0, 1, 2}, {3, 4, 5}])]
)
def test_a_stored_matrix_or_pair_list_is_walked(tmp_path, name, families):
    root = write_files(tmp_path / "data", rooms.files_of(name))
    for source in (vg.open(root), vg.convert(root, tmp_path / "out", workers=0)):
        batch = rows(source, 2, 1, 12, covisibility=0.25)
        views = np.concatenate([batch["context"]["index"], batch["target"]["index"]], axis=1)
        assert all(set(row) in families for row in views.tolist())
        assert (abs(views[:, 1] - views[:, 0]) == np.diff(sorted(families[0]))[0]).all()
    assert set(rows(vg.open(root)[1:], 3, 0, 12, covisibility=0.25)["context"]["index"].ravel() + 1) == families[1]


@pytest.fixture(scope="module")
def panorama(tmp_path_factory):
    """A camera that turns right round in 36 frames."""
    shot = rooms.film(60.0, 60.0, 40.0, 30.0, (60, 80), 36, 10.0)
    return write_files(tmp_path_factory.mktemp("panorama"), rooms.scannet(shot=shot, first=0)), shot


def true_covisibility(shot):
    """From all pixels and the room's own depth."""
    pixels, shares = np.dstack(np.mgrid[:60, :80][::-1]) + 0.5, np.zeros((36, 36))
    cameras = [vg.Camera(shot.K, pose) for pose in shot.poses]
    for i, camera in enumerate(cameras):
        points = camera.unproject(pixels, shot.depths[i]).reshape(-1, 3)
        for j, other in enumerate(cameras):
            (x, y), z = other.project(points).T, (points - shot.poses[j, :3, 3]) @ shot.poses[j, :3, 2]
            inside = (z > 0) & (x >= 0) & (x < 80) & (y >= 0) & (y < 60)
            shares[i, j] = (
                abs(shot.depths[j][y[inside].astype(int), x[inside].astype(int)] / z[inside] - 1) < 0.05
            ).sum()
    return (shares + shares.T) / 2 / len(points)


@pytest.mark.slow
def test_covisibility_is_computed_from_depth_alike_on_every_host(panorama, monkeypatch):
    (root, shot), options = panorama, {"covisibility": 0.4, "depth": False}
    shares, batch = true_covisibility(shot), rows(vg.open(root), 3, 2, 72, **options)
    for context, target in zip(batch["context"]["index"], batch["target"]["index"], strict=True):
        assert len({*context, *target}) == 5
        links = [shares[context[1], context[0]], shares[context[2], context[:2]].max()]
        assert min(*links, *shares[np.ix_(target, context)].max(axis=1)) > 0.33
    firsts = shares[tuple(batch["context"]["index"][:, :2].T)]
    assert (firsts.min() < 0.5, firsts.max() > 0.7, (shares < 0.33).mean() > 0.6) == (True, True, True)
    cold = [vg.recipes.view_sets(vg.open(root), (6, 8), 3, 2, **options)[position] for position in (71, 5)]
    assert [row["target"]["index"].tolist() for row in cold] == batch["target"]["index"][[71, 5]].tolist()

    decoded, render = [], Depth.render
    monkeypatch.setattr(Depth, "render", lambda depth, *sizes: decoded.append(depth.origin) or render(depth, *sizes))
    rows(vg.open(root), 2, 0, 1, **options)
    assert 2 <= len(set(decoded)) <= 36 / 4


def test_a_close_view_is_linked_to_a_wide_one_from_both_sides():
    source = vg.open(real("tartanair/v1"))  # One sees 97% of the other's surfaces, which sees 25% of its.
    assert rows(source, 1, 1, 2, covisibility=0.5, train=False)["target"]["index"].tolist() == [[1], [0]]


@pytest.mark.slow
def test_real_frames_that_share_little_are_not_linked():
    batch = rows(vg.open(real("seven_scenes")), 2, 0, 48, covisibility=0.6)
    pairs = {tuple(sorted(pair)) for pair in batch["context"]["index"].tolist()}
    assert {(0, 1), (3, 4)} <= pairs
    assert not pairs & {(0, 5), (1, 5), (2, 5)}


def test_covisibility_that_nothing_can_tell_is_warned_of(caplog):
    assert rows(Clips([9]), 2, 1, covisibility=0.25)["target"]["valid"].all()
    assert "does nothing" in caplog.text


@pytest.mark.parametrize("distortion", [None, [0.1, -0.02, 0.01, 0.03], {"k1": 0.1, "fisheye": 1}])
def test_a_mirrored_world_is_seen_by_a_real_camera(distortion):
    shot = rooms.film()
    camera = vg.Camera(shot.K + np.diag([2, 0], 1), shot.poses[1], distortion=distortion)
    view = vg.View(image=vg.Image(shot.images[1]), camera=camera)
    mirrored = T.MirrorWorld(1).random_map({"context": [view, None]}, np.random.default_rng(0))["context"][0]
    points, seen = camera.unproject([[20, 30], [300, 200]], [2, 3]), mirrored["camera"]
    np.testing.assert_allclose(seen.project(points * [-1, 1, 1]), [[300, 30], [20, 200]], atol=1e-6)
    assert (seen.K[0, 0], seen.K[0, 2], np.linalg.det(seen.world_from_camera)) == (230, 166, pytest.approx(1))
    assert np.array_equal(T.Render().map(mirrored)["image"], shot.images[1][:, ::-1])


@pytest.mark.slow
def test_mirroring_leaves_the_other_draws_alone(tmp_path):
    source = vg.open(write_files(tmp_path, rooms.files_of("Replica")))
    plain, mirrored = (rows(source, 2, 1, 32, mirror=wanted)["target"] for wanted in (False, True))
    assert np.array_equal(plain["index"], mirrored["index"])
    flipped = (plain["world_from_camera"] != mirrored["world_from_camera"]).any(axis=(1, 2, 3))
    assert 8 < flipped.sum() < 24
    assert abs(mirrored["image"][flipped].astype(int) - plain["image"][flipped, :, :, ::-1]).max() <= 1
    assert_same([rows(source, 2, 1, 6, mirror=True, train=False)], [rows(source, 2, 1, 6, train=False)])


def test_sets_with_and_without_depth_share_a_batch(tmp_path):
    sources = [vg.open(write_files(tmp_path / name, rooms.files_of(name))) for name in ("CO3D", "chunks")]
    with pytest.raises(ValueError, match="depth='always' and mask=False"):
        take(vg.batches(vg.mix([vg.recipes.view_sets(s, 16, 2, 1) for s in sources], [1, 1]), 16, workers=0), 1)
    sets = [vg.recipes.view_sets(source, 16, 2, 1, depth="always", mask=False) for source in sources]
    iterator = iter(vg.batches(vg.mix(sets, [1, 1], tag="dataset"), 16, workers=0))
    batch = next(iterator)
    assert set(batch["dataset"].tolist()) == {0, 1}
    assert np.array_equal(batch["target"]["depth"].any(axis=(1, 2, 3)), batch["dataset"] == 0)
    assert "dataset" in json.dumps(iterator.get_state())
