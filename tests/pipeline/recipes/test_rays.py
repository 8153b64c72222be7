import json

import numpy as np
import pytest

import rooms
import viewgrain as vg
from support import assert_same, encode, real, render, take, texture, write_files
from viewgrain import transforms as T


def opened(tmp_path, name, **options):
    return vg.open(write_files(tmp_path, rooms.files_of(name)), **options)


@pytest.mark.parametrize("name", ["LLFF", "BlendedMVS", "Replica"])
def test_rays_hit_the_room_between_near_and_far(tmp_path, name):
    source, shot = opened(tmp_path, name), rooms.LAYOUTS[name][2]()
    (batch,) = take(vg.batches(vg.recipes.rays(source, 500), 6, workers=0), 1)
    assert (batch["origins"].shape, batch["near"].shape, batch["colours"].dtype) == ((6, 500, 3), (6, 500), "float32")
    for row, record in enumerate(batch["index"]):
        (x, y), directions = batch["pixels"][row].T, batch["directions"][row]
        cosines = directions @ shot.poses[record, :3, 2]
        lengths = shot.depths[record][y, x] / cosines
        assert rooms.off_the_surfaces(batch["origins"][row] + directions * lengths[:, None]).max() < 1e-4
        np.testing.assert_allclose(np.linalg.norm(directions, axis=1), 1, atol=1e-6)
        assert np.array_equal(np.rint(255 * batch["colours"][row]), render(source[record])["image"][y, x])
        assert ((batch["near"][row] < lengths) & (lengths < batch["far"][row])).all()
        if name == "LLFF":
            np.testing.assert_allclose(batch["near"][row] * cosines, 1 + record / 10, rtol=1e-5)
    assert (batch["pixels"].min(axis=(0, 1)).tolist(), batch["pixels"].max(axis=(0, 1)).tolist()) == (
        [0, 0],
        [319, 239],
    )
    with pytest.raises(ValueError, match="Give both"):
        vg.recipes.rays(source, near=100)[0]
    cached = vg.recipes.rays(vg.open(tmp_path, cache="decoded"), 500)
    assert_same(take(vg.batches(cached, 6, workers=0), 1), [batch])


def test_evaluation_gives_whole_pictures_through_the_lens():
    shot = rooms.film()
    view = vg.View(image=vg.Image(shot.images[0]), camera=vg.Camera(shot.K, shot.poses[0], distortion=[0.1, 0, 0.01]))
    (row,) = vg.recipes.rays([view], near=2, far=6, size=(30, 40), train=False)
    small = render(view, T.Resize((30, 40)))
    np.testing.assert_allclose(
        row["directions"], T.rays(shot.K / [[8], [8], [1]], shot.poses[0], (30, 40), small["distortion"])[1], atol=1e-5
    )
    np.testing.assert_allclose(row["colours"], small["image"] / 255, atol=1e-6)
    assert (set(row["near"].ravel()), set(row["far"].ravel())) == ({2}, {6})


def test_near_and_far_are_guessed_only_for_cameras_around_an_object(scenes, tmp_path):
    views = [vg.View(image=view["image"], camera=view["camera"]) for view in vg.open(scenes, scenes=1)]
    row = vg.recipes.rays(views, 2000, background=(255, 0, 0))[0]  # They are 1.2 from the object.
    assert (row["near"].min(), row["far"].min()) == (pytest.approx(0.6, abs=0.01), pytest.approx(1.8, abs=0.03))
    assert (row["colours"] == (1, 0, 0)).all(axis=1).mean() > 0.2
    outward = [
        vg.View(
            image=v["image"], camera=v["camera"].replace(world_from_camera=v["camera"].world_from_camera @ rooms.GL)
        )
        for v in views
    ]
    with pytest.raises(ValueError, match="Pass near= and far="):
        vg.recipes.rays(outward)[0]


def test_real_ranges():
    row = vg.recipes.rays(vg.open(real("nerf_synthetic"), split="train"), 4000)[0]
    assert (row["near"].min(), row["far"].min()) == (pytest.approx(2, abs=0.05), pytest.approx(6, abs=0.1))
    source = vg.open(real("colmap"))
    row = vg.recipes.rays(source)[0]
    distances = np.linalg.norm(source.catalog.group_array("points", 0)[:, :3] - row["origins"][0], axis=1)
    assert 0.5 * np.median(distances) < row["near"].min() < np.percentile(distances, 5)
    assert np.percentile(distances, 95) < row["far"].min() < 2 * np.median(distances)


def test_pixels_that_a_mask_says_to_ignore_are_not_drawn(tmp_path):
    usable = texture(6, 10)[..., 0] > 128
    frames = [
        {"file_path": f"{i}.png", "mask_path": f"masks/{i}.png", "transform_matrix": rooms.path()[i].tolist()}
        for i in range(2)
    ]
    files = {"0.png": encode(texture(6, 10)), "1.png": encode(texture(6, 10, 1)), "masks/0.png": encode(usable)}
    files |= {"masks/1.png": encode(usable & False), "transforms.json": json.dumps({"fl_x": 9, "frames": frames})}
    source = vg.open(write_files(tmp_path, files))
    bundle = vg.recipes.rays(source[:1], 2000, near=1, far=2)[0]
    assert 0 < usable.sum() < 60
    assert {(y, x) for x, y in bundle["pixels"].tolist()} == set(map(tuple, np.argwhere(usable).tolist()))
    assert np.array_equal(vg.recipes.rays(source, near=1, far=2, train=False)[0]["mask"], usable)
    with pytest.raises(vg.DataError, match=r"masks/1\.png.*: it marks every pixel"):
        vg.recipes.rays(source[1:], near=1, far=2)[0]
