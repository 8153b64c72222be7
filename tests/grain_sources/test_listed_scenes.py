import functools

import numpy as np
import pytest

import rooms
import viewgrain as vg
from support import assert_same, samples, take, write_files

FILM = rooms.film(115.0, 119.0, 77.0, 62.5, (120, 160), 10)


@pytest.fixture(scope="module")
def views(tmp_path_factory):
    """Dicts, with a path for the picture and an array for the depth."""
    root = write_files(tmp_path_factory.mktemp("room"), {f"{i}.png": data for i, data in enumerate(FILM.pictures())})
    return [
        {"image": root / f"{i}.png", "depth": FILM.depths[i], "camera": vg.Camera(FILM.K, pose)}
        for i, pose in enumerate(FILM.poses)
    ]


@pytest.fixture
def source(views):
    return vg.scenes({"hall": views, "study": iter(views[:4])})


def test_the_catalog_is_built_without_reading_and_files_are_not_hoarded(views):
    reads = []

    def read(number):
        reads.append(number)
        return views[number]["image"].read_bytes()

    lazy = [view | {"image": vg.Image(functools.partial(read, i))} for i, view in enumerate(views)]
    sized = vg.Camera(FILM.K, FILM.poses[9], size=(120, 160))
    source = vg.scenes([lazy[:3], [vg.View(image=lazy[9]["image"], camera=sized), lazy[4]]])
    assert (source.groups.tolist(), source.catalog.column("frames").tolist()) == ([0, 0, 0, 1, 1], [0, 1, 2, 0, 1])
    np.testing.assert_array_equal(source.catalog.column("poses").reshape(-1, 3, 4), FILM.poses[[0, 1, 2, 9, 4], :3])
    assert reads == []
    for _ in range(2):
        np.testing.assert_array_equal(samples(source[3:4])[0]["image"], FILM.images[9])
    assert reads == [9, 9]


@pytest.mark.parametrize("limit", [{"gap": (2, 3)}, {"angle": 14}, {"covisibility": 0.5}], ids=str)
def test_view_sets_stay_within_a_scene_and_their_limit(source, limit):
    (batch,) = take(vg.batches(vg.recipes.view_sets(source, (120, 160), 2, 1, **limit), 8, workers=0), 1)
    records = np.hstack([batch["context"]["index"], batch["target"]["index"]])
    assert (np.ptp(records // 10, axis=1) == 0).all()
    np.testing.assert_array_equal(batch["target"]["image"], np.array(FILM.images)[records[:, 2:] % 10])
    if "gap" in limit:
        assert set(abs(records[:, 0] - records[:, 1]).tolist()) <= {2, 3}
    if "angle" in limit:
        first, second = FILM.poses[records[:, :2].T % 10][..., :3, 2]
        assert (first * second).sum(axis=-1).min() > np.cos(np.radians(14))


def test_points_and_rays_meet_the_room(source):
    maps = vg.recipes.point_maps(source, (60, 80), views=2, train=False)[3]
    points = (maps["points"] / maps["scale"]) @ FILM.poses[3, :3, :3].T + FILM.poses[3, :3, 3]
    assert np.median(rooms.off_the_surfaces(points)) < 0.02
    rays = vg.recipes.rays(source, 64, train=False)[12]
    np.testing.assert_allclose(rays["origins"][5, 7], FILM.poses[2, :3, 3], atol=1e-6)
    np.testing.assert_allclose(rays["colours"] * 255, FILM.images[2], atol=1e-3)
    pair = vg.recipes.multiview(source, novel_view=True, train=False)[11]
    assert pair["nv_index"] in (10, 12, 13)


def test_open_holds_views_out_and_chooses_scenes(source):
    test = vg.open(source, split="test", holdout=8)
    assert [test.name(i) for i in range(len(test))] == ["hall/0", "hall/8", "study/0"]
    assert len(vg.open(source, scenes="study")) == 4


def test_check_names_a_mistake_that_open_then_corrects(views, capsys):
    source = vg.scenes([[v | {"camera": vg.Camera(FILM.K, v["camera"].world_from_camera @ rooms.GL)} for v in views]])
    assert not vg.check(source)
    assert "axes='opengl'" in capsys.readouterr().out
    assert vg.check(source, axes="opengl")
    assert "Geometry: good" in capsys.readouterr().out
    assert (np.asarray(vg.show(source)) == (230, 25, 75)).all(axis=-1).sum() > 50  # The first camera's frustum.


def test_conversion_keeps_the_scenes(source, tmp_path):
    converted = vg.convert(source, tmp_path, workers=0)
    assert (converted.group_names, converted.fingerprint) == (("hall", "study"), source.fingerprint)
    np.testing.assert_array_equal(converted.catalog.column("poses"), source.catalog.column("poses"))
    assert_same(samples(converted), samples(source))


def test_every_lens_enters_the_fingerprint(views):
    for number in range(len(views)):
        other = views[number] | {"camera": vg.Camera(FILM.K * [[2], [2], [1]], FILM.poses[number])}
        assert vg.scenes([[*views[:number], other, *views[number + 1 :]]]).fingerprint != vg.scenes([views]).fingerprint


@pytest.mark.slow
def test_workers_give_the_same_batches(source):
    ds = vg.recipes.view_sets(source, 32, 2, 1)
    assert_same(take(vg.batches(ds, 4, workers=1), 2), take(vg.batches(ds, 4, workers=0), 2))


def test_mistakes_are_named(views):
    transposed = views[0] | {"camera": vg.Camera(FILM.K, FILM.poses[0].T)}
    flat = views[0] | {"camera": vg.Camera(FILM.K, np.diag([1, 1, 0, 1]))}
    for given, error, words in [
        (views, TypeError, r"pass \[views\]"),
        ("folder", TypeError, "got a str"),
        ([], ValueError, "at least one scene"),
        ({"a": views, "b": []}, vg.DataError, "scene b: it has no views"),
        ([[views[0], {"image": views[1]["image"], "K": FILM.K}]], vg.DataError, "scene 0, view 1: it has no vg.Camera"),
        ([[views[0]["image"]]], vg.DataError, "Give a vg.View or a dict"),
        ([[transposed]], vg.DataError, "Transpose"),
        ([[flat]], vg.DataError, "no inverse"),
    ]:
        with pytest.raises(error, match=words):
            vg.scenes(given)
