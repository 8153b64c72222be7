import pickle
import re

import h5py
import numpy as np
import PIL.Image
import pytest
from object_data import CATER, numbered, scenes, write_port_file, write_records

import viewgrain as vg
from support import ROOT, assert_same, difference, take
from viewgrain.conversion.samples.sprites import write_sprites
from viewgrain.core.codecs.zstd import Zstd
from viewgrain.drawing import objects_sheet, show
from viewgrain.grain_sources.records import tf_example
from viewgrain.grain_sources.records.hdf5_rows import Rows
from viewgrain.recipes import objects

SPRITES, CLEVR = "multi_dsprites_colored_on_grayscale", "clevr_with_masks_train"
RECORDS = scenes(SPRITES, 10)


def indexed(records):
    return [record | {"index": np.int64(number)} for number, record in enumerate(numbered(records))]


@pytest.fixture(scope="module")
def containers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("objects")
    vg.convert(write_records(folder / "packed", SPRITES, RECORDS), folder / "converted")
    write_port_file(folder / "port", RECORDS)
    write_records(folder / "plain", SPRITES, RECORDS, "plain")
    return folder


@pytest.fixture(params=["port", "converted", "plain"])
def path(containers, request):
    return containers / request.param


@pytest.fixture(scope="module")
def sprites(tmp_path_factory):
    write_sprites(path := tmp_path_factory.mktemp("sprites") / "sprites.hdf5", 12)
    return vg.open(path)


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    records = scenes(CATER, 1)
    return vg.open(write_port_file(tmp_path_factory.mktemp("clips") / "x", records)), records[0]


def test_stored_values_label_maps_and_channels_first(path):
    source = vg.open(path)
    assert_same(list(objects(source, train=False)), indexed(RECORDS))
    first = [r | {k: np.moveaxis(r[k], -1, -3) for k in ("image", "mask")} for r in RECORDS]
    assert_same(list(objects(source, train=False, channels_first=True)), indexed(first))
    labelled = [f | {"mask": np.uint8(r["mask"][..., 0].argmax(0))} for f, r in zip(first, RECORDS, strict=True)]
    assert_same(list(objects(source, train=False, channels_first=True, label_map=True)), indexed(labelled))


@pytest.mark.parametrize("options", [{}, {"label_map": True, "channels_first": True}, {"features": ["x", "mask"]}])
def test_the_batched_path_is_taken_and_equals_the_rows(path, options, monkeypatch):
    ds = objects(vg.open(path, split="test", ttv=(2, 7, 0)), seed=3, **options)
    by_rows = take(vg.batches(ds[:12], 4))
    monkeypatch.setattr("viewgrain.pipeline.order.stream.read_some", lambda *_: pytest.fail("Rows were read singly."))
    assert_same(take(vg.batches(ds, 4), 3), by_rows)


def test_the_batched_path_equals_the_rows_after_lossy_conversion(containers, tmp_path):
    ds = objects(vg.convert(containers / "port", tmp_path, max_side=40, quality=80))
    assert_same(take(vg.batches(ds, 4), 1), take(vg.batches(ds[:4], 4)))


def test_a_saved_state_carries_over_between_containers(containers):
    port, converted = (objects(vg.open(containers / name), flip=True) for name in ("port", "converted"))
    first, second = iter(vg.batches(converted, 4)), iter(vg.batches(pickle.loads(pickle.dumps(port)), 4))
    next(first)
    second.set_state(first.get_state())
    assert_same([next(second)], [next(first)])
    first.close()
    second.close()


def test_features_that_are_not_selected_are_not_decoded(path, monkeypatch):
    source = vg.open(path)
    ds = objects(source, features="x", max_objects=2, train=False)
    for owner, name in ((Zstd, "decode"), (Rows, "take"), (tf_example, "bytes_each")):
        monkeypatch.delattr(owner, name)
    (batch,) = take(vg.batches(ds, 4))
    assert set(batch) == {"x", "image_id", "index", "valid"}
    assert batch["image_id"].tolist() == [0, 1, 5, 6]
    np.testing.assert_array_equal(batch["x"][2], RECORDS[5]["x"])


def test_filtering_by_count_decodes_no_pixel(path, monkeypatch):
    source = vg.open(path, split="test", ttv=(2, 7, 0))
    monkeypatch.delattr(Zstd, "decode")
    monkeypatch.delattr(tf_example, "bytes_each")
    monkeypatch.setattr(Rows, "take", lambda rows, at, take=Rows.take: take(rows, at) if len(rows.shape) < 4 else 1 / 0)
    assert (objects(source, min_objects=3, max_objects=4).order + 2).tolist() == [2, 3, 7, 8]


def test_a_corrupt_chunk_names_its_row_and_spares_the_others(tmp_path):
    path = write_port_file(tmp_path / "x", RECORDS)
    with h5py.File(path) as file:
        offsets = [file[name].id.get_chunk_info(row).byte_offset for name, row in (("mask", 6), ("x", 8))]
    with path.open("r+b") as file:
        for offset in offsets:
            file.seek(offset + 4)
            file.write(b"damage")
    with pytest.raises(vg.DataError, match="mask, row 6"):
        take(vg.batches(objects(vg.open(path), train=False), 5))
    (batch,) = take(vg.batches(objects(vg.open(path), train=False), 10, on_error="replace"))
    assert np.flatnonzero(~batch["valid"]).tolist() == [6, 8]
    assert take(vg.batches(objects(vg.open(path), features="image", train=False), 10))[0]["valid"].all()


def test_functions_get_one_records_array(path):
    ds = objects(vg.open(path), functions={"x": np.sum, "image": lambda image: image[0] / 255}, train=False)
    (batch,) = take(vg.batches(ds, 10))
    np.testing.assert_array_equal(batch["x"], [record["x"].sum() for record in RECORDS])
    np.testing.assert_allclose(batch["image"][3], RECORDS[3]["image"][0] / 255, rtol=1e-6)


def test_each_mask_covers_its_sprites_colour_after_random_geometry(sprites):
    ds = objects(sprites, (45, 70), crop=(50, 36), random_crop=True, flip=True, antialias=False, label_map=True)
    drawn = [ds[position] for position in range(36)]
    for sample in drawn:
        np.testing.assert_array_equal(sample["image"], np.rint(255 * sample["color"])[sample["mask"]])
    assert len({sample["mask"].tobytes() for sample in drawn}) > 30


def test_all_frames_of_a_clip_share_one_draw(clips):
    source, record = clips
    ds, draws = objects(source, crop=(60, 58), random_crop=True, flip=True, frames=4, frame_step=9), set()
    for position in range(12):
        sample = ds[position]
        frames = sample["frame"][0] + np.array([0, 9, 18, 27])
        (draw,) = [
            np.s_[..., top : top + 60, np.arange(left, left + 58)[::direction], :]
            for top, left, direction in np.ndindex(5, 7, 2)
            for direction in [2 * direction - 1]
            if np.array_equal(sample["image"][0, 0], record["image"][frames[0], top, left : left + 58][::direction])
        ]
        expected = {name: values[frames] for name, values in record.items()}
        expected |= {name: expected[name][draw] for name in ("image", "mask")} | {"frame": np.int32(frames)}
        assert_same([sample], indexed([expected]))
        draws.add((frames[0], draw[1].start, draw[2][0] < draw[2][1]))
    assert all(len(set(values)) > 1 for values in zip(*draws, strict=True))
    assert objects(source, frames=3, flip=True, train=False)[0]["frame"].tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match="33 frames"):
        objects(source, frames=4, frame_step=11)[0]


def pillow(planes, size, filter):
    flat = np.moveaxis(planes, -1, -3)
    resized = [PIL.Image.fromarray(plane).resize(size[::-1], filter) for plane in flat.reshape(-1, *flat.shape[-2:])]
    return np.moveaxis(np.reshape(resized, (*flat.shape[:-2], *size)), -3, -1)


def test_resizing_clips_and_grey_pictures_as_pillow_does(clips, tmp_path):
    (grey,) = scenes("multi_dsprites_binarized", 1)
    for source, record in (clips, (vg.open(write_port_file(tmp_path / "x", [grey])), grey)):
        sample = objects(source, (16, 32))[0]
        assert difference(sample["image"], pillow(record["image"], (16, 32), PIL.Image.BILINEAR)).max() <= 1
        np.testing.assert_array_equal(sample["mask"], pillow(record["mask"], (16, 32), PIL.Image.NEAREST))


def test_a_clip_of_a_clip_keeps_the_stored_frame_numbers(clips):
    (source, record), T = clips, vg.transforms
    sample = vg.stream(source, [T.SampleClip(6, start=5, step=2), T.SampleClip(2, start=1), T.Render()], train=False)[0]
    assert sample["frame"].tolist() == [7, 9]
    np.testing.assert_array_equal(sample["image"], record["image"][[7, 9]])


def test_padding_leaves_masks_empty(sprites):
    mask = vg.stream(sprites, [vg.transforms.Pad((1, 2, 3, 4)), vg.transforms.Render()], train=False)[0]["mask"]
    np.testing.assert_array_equal(
        mask, np.pad(objects(sprites, train=False)[0]["mask"], [(0, 0), (1, 2), (3, 4), (0, 0)])
    )


def test_the_clevr_preset_and_another_window(tmp_path):
    (record,) = scenes(CLEVR, 1)
    source = vg.open(write_port_file(tmp_path / "clevr_with_masks.hdf5", [record]))
    for options, top in (({}, 24), ({"crop": (29, 64, 192, 192)}, 29)):
        sample = objects(source, preset="clevr", **options)[0]
        for name in ("image", "mask"):
            expected = pillow(record[name][..., top : top + 192, 64:256, :], (128, 128), PIL.Image.NEAREST)
            np.testing.assert_array_equal(sample[name], expected, strict=True)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"features": ["colour"]}, "'colour'"),
        ({"features": "x", "functions": {"y": abs}}, "'y'"),
        ({"features": "x", "label_map": True}, "needs the feature"),
        ({"random_crop": True}, "needs crop"),
        ({"crop": (10, 0, 60, 60)}, "outside"),
        ({"frames": 2}, "needs clips"),
        ({"frames": 2, "features": "mask"}, "needs clips"),
        ({"frame_step": 2}, "needs frames"),
        ({"preset": "iodine"}, "'clevr'"),
        ({"min_objects": 9}, "No scene"),
    ],
)
def test_bad_options(sprites, options, cause):
    with pytest.raises(ValueError, match=cause):
        objects(sprites, **options)[0]


def test_counts_need_visibility(clips):
    with pytest.raises(ValueError, match="visibility"):
        objects(clips[0], max_objects=6)


def test_the_sheet_has_a_colour_for_each_object(sprites, clips, pictures):
    assert objects_sheet.fits(sprites[0])
    assert not objects_sheet.fits(vg.open(pictures)[0])
    for source, count in ((sprites, 2), (clips[0], 10)):
        drawn = {colour for _, colour in show.sheet(source).getcolors(2**24)}
        assert set(map(tuple, objects_sheet.slot_colours(np.arange(1, count + 1), 1).tolist())) <= drawn


def test_the_manuals_example(tmp_path, monkeypatch):
    write_records(tmp_path / "clevr/clevr_with_masks_train.tfrecords", CLEVR, scenes(CLEVR, 1))
    vg.convert(tmp_path / "clevr", tmp_path / "clevr-ar")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("viewgrain.grain_sources.layouts.objects.multi_object._USUAL_COUNTS", (1, 0, 0))
    monkeypatch.setattr(vg.recipes, "objects", objects, raising=False)
    (code,) = re.findall(r"```py\n(.*?)```", (ROOT / "docs/objects.md").read_text(), re.DOTALL)
    exec(code, namespace := {})
    assert namespace["batch"]["mask"].shape == (32, 11, 128, 128, 1)


def test_a_mask_that_would_not_follow_the_picture_is_refused(tmp_path):
    write_port_file(path := tmp_path / "more.hdf5", RECORDS)
    with h5py.File(path, "a") as file:
        file["mine"] = np.zeros(len(RECORDS))
    with pytest.raises(ValueError, match="'mask' has no type"):
        objects(vg.open(path), crop=20)[0]


def test_an_odd_first_record_does_not_shape_the_recipe():
    whole = vg.View(image=vg.Clip(np.ones((2, 6, 8, 3), np.uint8)), mask=vg.Clip(np.ones((2, 6, 8), np.uint8), vg.Mask))
    ds = objects([vg.View(image=whole["image"]), whole, whole], 4, train=False, channels_first=True)
    assert ds[1]["mask"].shape == (2, 4, 4)
    with pytest.raises((vg.DataError, KeyError), match="mask"):
        ds[0]
