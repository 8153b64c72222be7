"""Geometry stays true through mirrors, selections, conversion, precomputing and the column path."""

import json

import numpy as np
import pytest
from object_data import scenes, write_port_file

import rooms
import viewgrain as vg
from support import FORMATS, encode, real, render, take, texture, write_files
from viewgrain import transforms as T

H, W = 24, 36
PIXELS, HEAT = texture(H, W), np.arange(H * W, dtype=np.float32).reshape(H, W) + 1


def flipped(source):
    return take(vg.batches(vg.stream(source, [T.Flip(), T.Render()], train=False), 2), 1)[0]


def test_columns_of_pictures_leave_nothing_behind():
    plain = vg.View(image=vg.Image(encode(PIXELS)), label=1)
    assert flipped([plain.replace(t={"box": vg.Boxes([0, 0, 5, 5])})] * 2)["t"]["box"][1].tolist() == [W - 5, 0, W, 5]
    for name, value in (("heat", HEAT), ("latent", np.ones(3)), ("xmin", 3)):
        with pytest.raises(ValueError, match=name):
            flipped([plain.replace({name: value})] * 2)
    with pytest.raises(ValueError, match="x1"):
        flipped([plain.replace(x1=1, y1=2, x2=9, y2=8)] * 2)


def test_xflip_refuses_only_a_field_that_is_used(tmp_path):
    source = vg.open({"image": np.stack([PIXELS] * 2), "heat": np.stack([HEAT] * 2)}, xflip=True)
    assert len(take(vg.batches(vg.recipes.diffusion(source, 8), 4), 1)) == 1
    for use in (lambda: render(source[2]), lambda: vg.convert(source, tmp_path, workers=0)):
        with pytest.raises(ValueError, match="heat"):
            use()


def test_undistort_refuses_an_untyped_map():
    camera = vg.Camera([[30, 0, 18], [0, 30, 12], [0, 0, 1]], distortion=[-0.1])
    with pytest.raises(ValueError, match="heat"):
        T.Undistort().map(vg.View(image=vg.Image(PIXELS), camera=camera, heat=HEAT))


@pytest.mark.parametrize("format", [*FORMATS, "tfds"])
@pytest.mark.parametrize("given", [list, iter])
def test_a_dataset_converted_from_plain_arrays(tmp_path, format, given):
    batch = flipped(vg.convert(given([{"image": PIXELS, "depth": HEAT}] * 2), tmp_path, format, workers=0))
    np.testing.assert_array_equal(batch["depth"][0], HEAT[:, ::-1])
    np.testing.assert_array_equal(batch["image"][0], PIXELS[:, ::-1])


def test_boxes_in_a_metadata_file(tmp_path):
    row = {"file_name": "a.png", "objects": {"bbox": [[2, 3, 4, 5]]}, "box_xyxy": [2, 3, 6, 8]}
    view = vg.open(write_files(tmp_path, {"a.png": encode(PIXELS), "metadata.jsonl": json.dumps(row).encode()}))[0]
    assert render(view, T.Select(["image", "box_xyxy"]), T.Flip())["box_xyxy"].tolist() == [W - 6, 3, W - 2, 8]
    with pytest.raises(ValueError, match="objects/bbox"):
        take(vg.batches(vg.stream([view], [T.Flip(), T.Render()]), 1, workers=0), 1)
    with pytest.raises(ValueError, match="objects/bbox"):
        np.asarray(T.Flip().map(view)["objects"]["bbox"])


def test_precomputed_results_stay_with_their_picture(tmp_path):
    ds = vg.stream([vg.View(image=vg.Image(PIXELS))] * 2, [T.Render()], train=False)
    results = {"code": np.ones((2, 2, 3, 5)), "depth": np.stack([-HEAT] * 2)}
    stored = vg.precompute(ds, lambda _: results, tmp_path, 2, keep="image", progress=False)
    assert render(stored[0], T.Resize(8))["code"].tolist() == stored[0]["code"].tolist() == results["code"][0].tolist()
    with pytest.raises(ValueError, match="'code' was computed"):
        flipped(stored)
    sample = render(stored[0], T.Select(["image", "depth"]), T.Flip())
    np.testing.assert_array_equal(sample["depth"], -HEAT[:, ::-1])


def precomputed(path, ds=None, keep="image", **shapes):
    ds = ds or vg.stream([vg.View(image=vg.Image(PIXELS))] * 2, [T.Render()], train=False)
    results = {name: np.ones((2, *shape)) for name, shape in shapes.items()}
    return vg.precompute(ds, lambda _: results, path, 2, keep=keep, progress=False)


def test_only_results_with_spatial_axes_block_a_crop(tmp_path):
    free, bound = (
        {"caption": (8,), "words": (77, 12)},
        {"patches": (24, 7), "cls": (25, 7), "grid": (6, 9), "latent": (8,)},
    )
    stored = precomputed(tmp_path, **free, **bound)
    assert vg.recipes.classification(stored, 8, keep=list(free))[0]["words"].shape == (77, 12)
    for name in bound:
        with pytest.raises(ValueError, match=f"'{name}' was computed"):
            vg.recipes.classification(stored, 8, keep=name)[0]


def test_a_result_stays_tied_when_it_is_stored_again(tmp_path):
    first = precomputed(tmp_path / "first", z=(2, 3, 5))
    for again in (
        precomputed(tmp_path / "second", vg.recipes.latents(first, keep="image", train=False), ["image", "z"], w=(5,)),
        vg.convert(list(first), tmp_path / "list", workers=0),
        vg.convert(list(first), tmp_path / "tfds", "tfds", workers=0),
        vg.convert(vg.stream(first, [T.Select(["image", "z"])], train=False), tmp_path / "stream", workers=0),
    ):
        assert render(again[0], T.Resize(8))["z"].shape == (2, 3, 5)
        with pytest.raises(ValueError, match="'z' was computed"):
            flipped(again)


def test_factors_that_were_stored_without_their_rule_are_refused(tmp_path):
    sprites = vg.open(vg.sample_data("sprites", tmp_path / "sprites"))
    stored = vg.convert([sprites[0]], tmp_path / "out", workers=0)[0]
    np.testing.assert_array_equal(render(stored)["x"], sprites[0]["x"], strict=False)
    for step in (T.Flip(), T.RandomFlip(1e-9), T.Resize(8)):
        with pytest.raises(ValueError, match="'x' was stored without"):
            render(stored, T.Select(["image", "x"]), step)


def test_flow_is_blank_where_a_selection_leaves_its_frame_out(tmp_path):
    root = write_files(tmp_path, rooms.tartanair("left", "P000"))
    ones = rooms.npy(np.ones((*vg.open(root)[0].size, 2), np.float32))
    write_files(root / "P000", {f"flow/{i:06}_{i + 1:06}_flow.npy": ones for i in range(2)})
    assert render(vg.open(root)[0])["flow_valid"].all()
    for source in (vg.open(root, view_step=2), vg.open(root, spaced_views=1), vg.open(root)[::2]):
        sample = render(source[0])
        assert not any(map(np.any, (sample["flow"], sample["flow_valid"], source.catalog.column("has_flow"))))
        with pytest.raises(ValueError, match="flow_valid"):
            render(source[0], T.Select(["image", "flow"]))


def pieces(sample):
    """Each piece's top row, left column and cells, from its mask."""
    for plane in sample["mask"][1:, ..., 0]:
        rows, columns = np.nonzero(plane)
        cells = plane[rows.min() : rows.max() : 5, columns.min() : columns.max() : 5]
        yield rows.min(), columns.min(), (cells.shape, cells.tobytes())


def test_real_tetrominoes_keep_their_corners_and_shapes(tmp_path):
    source, codes = vg.convert(real("multi_object"), tmp_path, workers=0), {}
    for steps in ([], [T.Flip()], [T.Flip(direction="vertical")], [T.Pad((3, 0, 7, 1)), T.Flip()]):
        for sample in (render(view, *steps) for view in source):
            for slot, (top, left, cells) in enumerate(pieces(sample), 1):
                assert (sample["x"][slot], sample["y"][slot]) == (top, left)
                assert codes.setdefault(cells, sample["shape"][slot]) == sample["shape"][slot]
            assert sample["x"][0] == sample["y"][0] == 0
    assert len(codes) == len(set(codes.values()))


def test_generated_tetrominoes_and_clevr(tmp_path):
    piece = scenes("tetrominoes_train", 1)[0] | {"shape": np.float32([0, 6, 2, 0]), "y": np.float32([0, 0, 22, 0])}
    ds = vg.recipes.objects(vg.open(write_port_file(tmp_path / "t.hdf5", [piece]), xflip=True), 70, train=False)
    assert (ds[1]["y"].tolist(), ds[1]["shape"].tolist()) == ([0, 40, 16, 0], [0, 3, 2, 0])
    scene = scenes("clevr_with_masks_train", 1)[0]
    scene["pixel_coords"][:2] = [[0, 0, 0], [160, 72, 9]]
    clevr = vg.open(write_port_file(tmp_path / "c.hdf5", [scene]))
    sample = vg.recipes.objects(clevr, preset="clevr", features=["pixel_coords", "x"])[0]
    assert (sample["pixel_coords"][:2].tolist(), sample["x"].tolist()) == ([[0, 0, 0], [64, 32, 9]], list(scene["x"]))


def test_sprites_stay_under_their_positions(tmp_path):
    source = vg.open(vg.sample_data("sprites", tmp_path / "sprites"))
    for view in source[:8]:
        slot = int(view["visibility"].sum()) - 1
        sample = render(view, T.Pad((0, 20, 30, 0)), T.Flip())
        centre = np.argwhere(sample["mask"][slot, ..., 0]).mean(axis=0)[::-1] + 0.5
        # The sample data draws a sprite 12 + 40 x pixels along a side of 64.
        expected = (12 + 40 * np.array([sample["x"][slot], sample["y"][slot]])) / 64 * (94, 84)
        assert abs(centre - expected).max() < 3
        assert np.isclose(np.sin(sample["orientation"][slot]), -np.sin(view["orientation"][slot]), atol=1e-5)
        assert sample["x"][0] == sample["orientation"][0] == 0


def test_recipes_drop_an_untyped_map_that_they_never_give():
    camera = vg.Camera([[30, 0, 18], [0, 30, 12], [0, 0, 1]], distortion=[-0.1])
    views = type("Views", (list,), {"groups": [0]})([vg.View(image=vg.Image(PIXELS), camera=camera, heat=HEAT)])
    assert vg.recipes.multiview(views, 8)[0]["img"].shape == (8, 8, 3)
    assert len(vg.recipes.rays(views, size=8, near=1, far=2)[0]["colours"])
