"""`vg.check` and `vg.show` in a script."""

import re

import cv2
import datasets
import grain
import jax
import numpy as np
import PIL.Image
import pytest

import viewgrain as vg
from support import ROOT, encode, take, texture, write_files
from viewgrain import transforms as T
from viewgrain.commands.cli import main
from viewgrain.drawing.layers import layers

SIDE = 144  # A picture of this size is drawn as it is.


def place_of(picture, sheet, tolerance=0):
    """Returns the (x, y) at which the sheet shows the picture inside its frame, or None."""
    sheet, inner = np.asarray(sheet), np.ascontiguousarray(picture[1:-1, 1:-1])
    x, y = cv2.minMaxLoc(cv2.matchTemplate(sheet, inner, cv2.TM_SQDIFF))[2]
    shown = sheet[y : y + inner.shape[0], x : x + inner.shape[1]]
    return (x - 1, y - 1) if abs(shown.astype(int) - inner).max() <= tolerance else None


def records(count=6):
    return [{"image": encode(texture(96, SIDE, i)), "label": i % 2} for i in range(count)]


def test_check_prints_what_the_command_prints(scenes, capsys):
    assert main(["check", str(scenes), "-o", "scenes=1"]) == 0
    printed = capsys.readouterr().out
    assert "Geometry: good" in printed
    assert vg.check(vg.open(scenes, scenes=1)) is True
    assert capsys.readouterr().out == printed


@pytest.mark.parametrize("wrap", [list, grain.MapDataset.source], ids=["list", "grain"])
def test_check_lists_records_that_cannot_be_typed_or_decoded(wrap, tmp_path, capsys):
    given = records(20)
    assert vg.check(wrap(given))
    assert capsys.readouterr().out == "All 20 records are good.\n"
    given[1]["image"] = given[1]["image"][:300]
    given[3]["image"] = str(tmp_path / "absent.png")
    given[4]["image"] = np.zeros((9, 9, 7), np.uint8)
    given[7]["image"] = None
    given[8] = "a caption"
    given[9]["boxes_xyxy"] = [[9, 9, 2, 2]]
    assert vg.check(wrap(given)) is False
    printed = capsys.readouterr().out
    assert re.findall(r"^record (\d+)\b", printed, re.MULTILINE) == ["1", "3", "4", "7", "8", "9"], printed
    assert "6 of 20 records are bad" in printed


@pytest.mark.slow
def test_check_and_show_take_a_hugging_face_dataset(tmp_path, capsys):
    pictures = [texture(100, 200, i) for i in range(4)]
    write_files(tmp_path, {f"{i}.png": data for i, data in enumerate([*map(encode, pictures), b"no picture"])})
    dataset = datasets.Dataset.from_dict({"img": [str(tmp_path / f"{i}.png") for i in range(5)]})
    dataset = dataset.cast_column("img", datasets.Image())
    assert not vg.check(dataset)
    assert re.fullmatch(r"record 4: it cannot be read .*\n1 of 5 records are bad.\n", capsys.readouterr().out)
    assert place_of(pictures[2], vg.show(dataset))


def test_check_does_not_call_pictures_good_that_it_never_decoded(capsys):
    vg.check([{"jpg": record["image"]} for record in records()])
    assert re.search(r"'jpg' has no type.*AsView.*\n.*may be misread", capsys.readouterr().out)
    with pytest.raises(ValueError, match="endless"):
        vg.check(vg.recipes.classification(records()))


def test_show_draws_records_however_they_are_held(tmp_path):
    pictures = [texture(100, 200, i) for i in range(3)]
    given = [{"image": encode(each)} for each in pictures]
    vg.convert(given, tmp_path, workers=0)
    held = [
        tmp_path,
        vg.open(tmp_path),
        given,
        given[1],
        [{"image": each} for each in pictures],
        grain.MapDataset.source(given).repeat(),
        vg.View(image=vg.Image(pictures[1])),
        PIL.Image.fromarray(pictures[1]),
    ]
    assert [number for number, each in enumerate(held) if not place_of(pictures[1], vg.show(each))] == []


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("statistics", ["imagenet", "clip", "[-1,1]", "[0,1]"])
def test_normalisation_is_undone(statistics, dtype):
    steps = [T.Render(), T.Normalize(statistics, dtype=dtype), T.ChannelsFirst()]
    (batch,) = take(vg.batches(vg.stream(records(2), steps, train=False), 2, workers=0))
    for shown in (batch, jax.device_put(batch), batch["image"], batch["image"][1], {"image": batch["image"][1]}):
        assert place_of(texture(96, SIDE, 1), vg.show(shown), tolerance=int(dtype == "bfloat16"))


def test_other_floats_are_stretched():
    picture = texture(96, SIDE)
    shown = np.asarray(vg.show({"image": picture * 0.37 - 20}))[7:101, 7 : SIDE + 5]
    assert np.corrcoef(shown.ravel(), picture[1:-1, 1:-1].ravel())[0, 1] > 0.99


def test_datasets_show_their_start_and_padding_is_marked():
    endless = vg.stream(records(), [T.Render()])
    for shown in (endless, endless.batch(3), vg.batches(endless, 2, workers=0)):
        assert place_of(endless[0]["image"], vg.show(shown)) == (6, 6)
    full, padded = take(vg.batches(vg.stream(records(), [T.Render()], train=False), 4, workers=0))
    for batch, count in ((full, 4), (padded, 2)):
        sheet = np.asarray(vg.show(batch)).astype(int)
        are_red = [(sheet[104:, x : x + SIDE] @ [1, -1, 0] > 100).any() for x in range(6, 600, SIDE + 6)]
        assert are_red == [row >= count for row in range(4)]
    with pytest.raises(TypeError, match=r"next\(iterator\)"):
        vg.show(iter([full]))
    with pytest.raises(ValueError, match=r"nothing to draw.*embedding"):
        vg.show({"embedding": np.ones((8, 512))})


def test_boxes_and_masks_lie_on_the_picture():
    mask = np.zeros((48, 72), np.uint8)
    mask[10:30, 40:60] = 1
    sample = {"image": np.zeros((48, 72, 3), np.uint8), "mask": mask, "boxes": np.float32([[40, 10, 60, 30]])}
    sheet = np.asarray(vg.show(sample)).astype(int)
    for top in (6, 6 + 96 + 24):
        y, x = np.nonzero(sheet[top : top + 96, 6 : 6 + SIDE] @ [1, 0, -1] > 40)
        np.testing.assert_allclose([x.min(), y.min(), x.max() + 1, y.max() + 1], [80, 20, 120, 60], atol=1)


def test_pose_records_are_drawn_without_their_source(poses):
    view = vg.open(poses)[0]
    assert vg.show(view).size == vg.show(view.replace(mesh="a path of the user's")).size


def test_every_view_of_a_set_is_drawn(scenes):
    (batch,) = take(vg.batches(vg.recipes.view_sets(vg.open(scenes), SIDE, 2, 1), 2, workers=0), 1)
    sheet = vg.show(batch)
    assert all(place_of(image, sheet) for key in ("context", "target") for image in batch[key]["image"][1])


@pytest.mark.parametrize(
    ("data", "recipe", "options", "drawn"),
    [
        ("pictures", "multi_crop", {"size": 32, "local_size": 16}, "global_crops local_crops"),
        ("pictures", "diffusion", {"size": 32}, "image"),
        ("latents", "latents", {}, "moments"),
        ("scenes", "multiview", {}, "img img_sr img_to_encoder depth depth_mask depth_mask_sr"),
        ("scenes", "point_maps", {"size": (32, 48), "views": 3}, "image points depth point_mask"),
        ("scenes", "rays", {}, "colours"),
        ("movi", "objects", {}, "image mask depth forward_flow backward_flow"),
        ("movi", "objects", {"preset": "savi"}, "video segmentations padding_mask depth flow"),
        ("poses", "pose", {}, "roi_img roi_xyz roi_region roi_mask_obj roi_mask_trunc roi_mask_visib"),
    ],
)
def test_each_recipes_pictures_are_found_and_its_tables_are_not(request, tmp_path, data, recipe, options, drawn):
    paths = {"movi": lambda: ROOT / "tests/stored/movi/movi_e", "latents": lambda: vg.sample_data(data, tmp_path / "a")}
    source = vg.open(paths[data]() if data in paths else request.getfixturevalue(data))
    orders = {} if recipe == "rays" else {"channels_first": True}, {}
    first, last = (getattr(vg.recipes, recipe)(source, **options, **order)[0] for order in orders)
    assert set(layers(first)) == set(layers(last)) == set(drawn.split())
    np.testing.assert_array_equal(np.asarray(vg.show(first)), np.asarray(vg.show(last)))
