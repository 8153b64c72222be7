"""Pictures with masks, depth, captions or latents beside them."""

import gzip
import io
import json
import pickle

import numpy as np
import PIL.Image
import pytest

import viewgrain as vg
from examples import JPEGS, PIXELS, PNGS, STORES, write_tar
from support import assert_same, encode, pillow_rgb, real, render, samples, take, warnings_of, write_files
from viewgrain import transforms as T

MASKS = [pixels[..., 0] // 52 for pixels in PIXELS]
DEPTHS = [pixels[..., 1].astype(np.uint16) * 20 + 1 for pixels in PIXELS]


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def tree(picture, mask, count=4, first=0):
    numbers = range(first, first + count)
    return {picture.format(i): JPEGS[i] for i in numbers} | {mask.format(i): encode(MASKS[i]) for i in numbers}


def expected(numbers):
    return [{"image": pillow_rgb(JPEGS[i]), "mask": MASKS[i]} for i in numbers]


NAMINGS = [
    ("images/{}.jpg", "masks/{}.png"),
    ("images/{}.jpg", "labels/{}.png"),
    ("images/cat_{}.jpg", "annotations/trimaps/cat_{}.png"),
    ("Images/{}.JPG", "GT/{}.png"),
    ("x{}.jpg", "x{}_mask.png"),
    ("img_{}.jpg", "mask_{}.png"),
    ("{}.jpg", "{}.png"),
    ("{}.jpg", "masks/{}.jpg.png"),
    ("image/00000{}.png", "mask/00{}.png"),
    ("JPEGImages/2007_{}.jpg", "SegmentationClass/2007_{}.png"),
    ("DUTS-TR-Image/a{}.jpg", "DUTS-TR-Mask/a{}.png"),
    ("images/man_with_mask_{}.jpg", "masks/man_with_mask_{}.png"),
    ("images/ISIC_{}.jpg", "ground_truth/ISIC_{}_segmentation.png"),
    ("images/{}.jpg", "labels/{}_L.png"),
    ("train_{}.jpg", "train_{}_anno.png"),
    ("PNGImages/Ped{}.jpg", "PedMasks/Ped{}_mask.png"),
    ("Task1-2_Input/ISIC_{}.jpg", "Task1_GroundTruth/ISIC_{}_segmentation.png"),
    ("images/normal/{}.jpg", "masks/normal/{}.png"),
    ("scene{0}/color/{0}.jpg", "scene{0}/label/{0}.png"),
]


@pytest.mark.parametrize(("picture", "mask"), NAMINGS)
def test_masks_pair_by_stem(tmp_path, caplog, picture, mask):
    assert_same(samples(vg.open(write_files(tmp_path / "data", tree(picture, mask)))), expected(range(4)))
    assert not caplog.messages


@pytest.mark.parametrize("store", ["wrapped zip", "tar", "lmdb"])
def test_pairs_in_any_store_and_converted(tmp_path, store):
    source = vg.open(STORES[store](tmp_path / "data", tree(*NAMINGS[0])))
    for each in (source, vg.convert(source, tmp_path / "out", workers=0)):
        assert_same(samples(each), expected(range(4)))


@pytest.mark.parametrize(
    ("picture", "mask"),
    [
        ("SPLIT/images/{}.jpg", "SPLIT/masks/{}.png"),
        ("images/SPLIT/{}.jpg", "annotations/SPLIT/{}.png"),
        ("SPLIT_images/{}.jpg", "SPLIT_masks/{}.png"),
        ("SPLIT/{}.jpg", "SPLIT_masks/{}_mask.png"),
        ("SPLIT/{}.jpg", "SPLIT_labels/{}_L.png"),
        ("SPLIT/{}.jpg", "masks/{}.png"),
        ("SPLIT/{}.jpg", "SPLITannot/{}.png"),
        ("leftImg8bit/SPLIT/c{0}/c_{0}_leftImg8bit.png", "gtFine/SPLIT/c{0}/c_{0}_gtFine_labelIds.png"),
    ],
)
def test_splits_above_or_below(tmp_path, caplog, picture, mask):
    files = {}
    for split, first in (("train", 0), ("val", 4)):
        files |= tree(picture.replace("SPLIT", split), mask.replace("SPLIT", split), first=first)
    root = write_files(tmp_path / "data", files)
    assert_same(samples(vg.open(root, split="val")), expected(range(4, 8)))
    assert not caplog.messages
    write_files(root, {picture.replace("SPLIT", "test").format(9): JPEGS[9]})
    (warning,) = warnings_of(caplog, root)
    assert "'test' has no mask" in warning
    assert list(vg.open(root, split="test")[0]) == ["image"]


def test_depth_and_masks_together_and_files_without_a_partner(tmp_path, caplog):
    files = tree("rgb/{}.jpg", "seg/{}.png") | {f"depth/{i}.png": encode(DEPTHS[i]) for i in (0, 2)}
    root = write_files(tmp_path / "data", files | {"depth/3.npy": npy(DEPTHS[3]), "seg/8.png": PNGS[0]})
    source = vg.open(root, depth_scale=0.5)
    assert_same(samples(source), [expected([i])[0] | {"depth": np.float32(DEPTHS[i] / 2)} for i in (0, 2, 3)])
    assert (
        "1 picture(s) are left out because no mask or depth file was matched to them, such as 'rgb/1.jpg'"
        in caplog.text
    )
    assert "'seg/8.png'" in caplog.text


def test_of_several_kinds_of_mask_the_labels_are_read_and_the_others_named(tmp_path, caplog):
    files = tree("leftImg8bit/{}_leftImg8bit.png", "gtFine/{}_gtFine_labelIds.png")
    for i in range(4):
        files |= {f"gtFine/{i}_gtFine_color.png": PNGS[i], f"gtFine/{i}_gtFine_instanceIds.png": encode(DEPTHS[i])}
    root = write_files(tmp_path / "data", files)
    assert_same(samples(vg.open(root)), expected(range(4)))
    assert "8 picture(s) are not read" in caplog.text
    assert "masks=" in caplog.text
    assert np.array_equal(render(vg.open(root, masks="instanceIds")[1])["mask"], DEPTHS[1])
    assert np.array_equal(render(vg.open(root, masks="color")[1])["mask"], PIXELS[1])


def test_names_that_differ_by_one_of_the_words_keep_their_own_masks(tmp_path):
    files = {}
    for i, stem in enumerate(["cat", "cat_color", "cat_photo"]):
        files |= {f"images/{stem}.jpg": JPEGS[i], f"masks/{stem}.png": encode(MASKS[i])}
    assert_same(samples(vg.open(write_files(tmp_path / "data", files))), expected(range(3)))


def test_folders_above_both_are_classes_and_those_below_only_when_asked(tmp_path):
    above = tree("benign/{}.jpg", "benign/{}_mask.png", 2) | tree("malign/{}.jpg", "malign/{}_mask.png", 1, 2)
    below = tree("images/jay/{}.jpg", "masks/jay/{}.png", 2) | tree("images/owl/{}.jpg", "masks/owl/{}.png", 1, 2)
    above, below = write_files(tmp_path / "a", above), write_files(tmp_path / "b", below)
    assert vg.open(above).labels.tolist() == vg.open(below, classes=True).labels.tolist() == [0, 0, 1]
    assert vg.open(above, classes=False).labels is vg.open(below).labels is None


def test_normal_is_a_class_unless_its_files_go_with_pictures(tmp_path, caplog):
    files = tree("benign/b {}.jpg", "benign/b {}_mask.png", 2) | tree("normal/{}.jpg", "normal/{}_mask.png", 1, 2)
    source = vg.open(write_files(tmp_path / "a", files))
    assert (source.class_names, source.labels.tolist(), caplog.messages) == (("benign", "normal"), [0, 0, 1], [])
    files = tree("{}.jpg", "{}_mask.png") | {
        f"{i}_{kind}.png": PNGS[i] for i in range(4) for kind in ("normal", "flow")
    }
    assert_same(samples(vg.open(write_files(tmp_path / "b", files))), expected(range(4)))
    assert "8 picture(s) are not read" in caplog.text


def test_the_first_class_of_pairs_may_be_called_photo(tmp_path):
    files = tree("photo/{}.jpg", "photo/{}_mask.png", 2) | tree("sketch/{}.jpg", "sketch/{}_mask.png", 1, 2)
    source = vg.open(write_files(tmp_path / "data", files))
    assert (source.class_names, source.labels.tolist()) == (("photo", "sketch"), [0, 0, 1])


def test_a_preview_beside_a_mask_or_depth_is_not_read(tmp_path):
    files = tree(*NAMINGS[0], 2)
    for i in range(2):
        files |= {f"masks/{i}.jpg": JPEGS[i], f"depth/{i}.jpg": JPEGS[i], f"depth/{i}.png": encode(DEPTHS[i])}
    both = [each | {"depth": np.float32(DEPTHS[i])} for i, each in enumerate(expected(range(2)))]
    assert_same(samples(vg.open(write_files(tmp_path / "data", files))), both)


def test_classes_stay_beside_one_mask_or_a_class_called_mask(tmp_path):
    pets = {f"{name}/{name}{i}.jpg": JPEGS[i] for name in ("cat", "dog") for i in range(3)}
    worn = {f"{name}/{i}.jpg": JPEGS[3 * k + i] for k, name in enumerate(["mask", "photo"]) for i in range(3)}
    assert (
        vg.open(write_files(tmp_path / "a", pets | {"cat/masks/cat1.png": encode(MASKS[1])})).layout == "class_folders"
    )
    assert vg.open(write_files(tmp_path / "b", worn)).class_names == ("mask", "photo")
    assert vg.open(tmp_path / "b", layout="pairs")[1]["mask"].origin.endswith("mask/1.jpg")


def test_masks_that_are_saved_again_in_place_are_looked_at_again(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("time.time", lambda: 2.0**33)  # So that no time stamp is too fresh to trust.
    root = write_files(tmp_path / "data", tree(*NAMINGS[0]) | {f"depth/{i}.png": encode(MASKS[i]) for i in range(4)})
    assert "8-bit" in warnings_of(caplog, root)[0]
    coloured = [pixels // 128 * 128 for pixels in PIXELS]
    for i in range(4):
        write_files(root, {f"masks/{i}.png": encode(coloured[i]), f"depth/{i}.png": encode(DEPTHS[i])})
    assert not warnings_of(caplog, root)
    assert np.array_equal(render(vg.open(root)[2])["mask"], coloured[2])


def test_black_and_white_masks_batch_however_each_was_saved(tmp_path):
    masks = [np.uint8(255) * (mask > 2) for mask in MASKS[:4]]
    saved = [
        encode(PIL.Image.fromarray(mask).convert(mode))
        for mask, mode in zip(masks, ["RGB", "L", "RGBA", "LA"], strict=True)
    ]
    frames = [
        {"file_path": f"{i}.png", "mask_path": f"m/{i}.png", "transform_matrix": np.eye(4).tolist()} for i in range(4)
    ]
    for number, (pattern, more) in enumerate(
        [
            ("masks/{}.png", {}),
            ("{}.mask.png", {}),
            ("m/{}.png", {"transforms.json": json.dumps({"fl_x": 9, "frames": frames})}),
        ]
    ):
        files = {f"{i}.png": PNGS[i] for i in range(4)} | {pattern.format(i): saved[i] for i in range(4)}
        source = vg.open(write_files(tmp_path / str(number), files | more))
        (batch,) = take(vg.batches(vg.stream(source, [T.Render()], train=False), 4, workers=0))
        np.testing.assert_array_equal(batch["mask"], np.stack(masks), strict=True)


def test_coloured_masks_stay_so_even_where_one_is_black(tmp_path):
    black = np.zeros_like(PIXELS[0])
    files = tree(*NAMINGS[0], 3) | {
        "masks/0.png": encode(black),
        "masks/1.png": PNGS[1],
        "masks/2.png": encode(black[..., 0]),
    }
    masks = [sample["mask"] for sample in samples(vg.open(write_files(tmp_path / "data", files)))]
    assert np.array_equal(masks, [black, PIXELS[1], black])


def test_pad_fills_masks_with_a_value_of_their_own():
    view = vg.View(image=vg.Image(PIXELS[0]), mask=vg.Mask(MASKS[0]), depth=vg.Depth(DEPTHS[0]))
    sample = render(view, T.Pad((1, 2, 3, 4), fill=9, mask_fill=255), T.Flip(), T.Pad(1), T.Pad(2, mask_fill=7))
    inner = np.pad(MASKS[0], ((1, 2), (3, 4)), constant_values=255)[:, ::-1]
    np.testing.assert_array_equal(sample["mask"], np.pad(np.pad(inner, 1), 2, constant_values=7), strict=True)
    assert np.count_nonzero(sample["depth"]) == DEPTHS[0].size
    with pytest.raises(ValueError, match="mask_fill=-1 does not fit a mask of uint8"):
        render(view, T.Pad(1, mask_fill=-1))


def test_depth_of_nearly_the_pictures_shape_spans_it():
    depth, picture = (
        np.arange(10**5, 10**5 + 480 * 640, dtype=np.float32).reshape(480, 640),
        np.zeros((968, 1296, 3), np.uint8),
    )
    assert np.array_equal(
        render(vg.View(image=vg.Image(picture), depth=vg.Depth(depth)), T.Resize((480, 640)))["depth"], depth
    )
    with pytest.raises(vg.DataError, match="same frame"):
        render(vg.View(image=vg.Image(picture), depth=vg.Depth(depth[:470])))


def test_eight_bit_depth_is_not_taken_for_millimetres_without_a_word(tmp_path, caplog):
    frames = [{"file_path": "images/0", "depth_path": "depth/0.png", "transform_matrix": np.eye(4).tolist()}]
    files = {"images/0.png": PNGS[0], "depth/0.png": encode(PIL.Image.fromarray(MASKS[0]).convert("RGBA"))}
    for name, more in {"a": {}, "b": {"transforms.json": json.dumps({"fl_x": 9, "frames": frames})}}.items():
        root = write_files(tmp_path / name, files | more)
        assert "8-bit" in warnings_of(caplog, root)[0]
        assert not warnings_of(caplog, root, depth_scale=20)
    write_files(root, {"transforms.json": json.dumps({"fl_x": 9, "integer_depth_scale": 0.02, "frames": frames})})
    assert not warnings_of(caplog, root)


def test_real_pairs():
    root = real("idr_dtu/dtu_scan65")
    mask = render(vg.open(root, "pairs")[1])["mask"]
    assert np.array_equal(mask, np.asarray(PIL.Image.open(root / "mask/001.png"))[..., 0])
    depth = render(vg.open(real("tartanair/v1"), "pairs")[1])["depth"]
    assert np.array_equal(depth, np.load(real("tartanair/v1/depth_left/000005_left_depth.npy")))


def img2dataset():
    files = {}
    for i in range(6):
        key = f"{i // 3:05d}/{i // 3:05d}{i % 3:04d}"
        files |= {f"{key}.jpg": JPEGS[i], f"{key}.txt": f"café {i}", f"{key}.json": json.dumps({"n": i})}
    return files | {f"0000{i}{ending}": "{}" for i in range(2) for ending in (".parquet", "_stats.json")}


@pytest.mark.parametrize("layout", [None, "webdataset"])
def test_numbered_shards_are_captioned_records_without_labels(tmp_path, caplog, layout):
    source = vg.open(write_files(tmp_path / "data", img2dataset()), layout)
    assert [(set(view), view["txt"], view["json"], view["image"].data) for view in source] == [
        ({"image", "txt", "json"}, f"café {i}", {"n": i}, JPEGS[i]) for i in range(6)
    ]
    assert (caplog.messages, source.catalog.account["unexplained"]) == ([], [])


def test_numbered_shards_without_captions_are_no_classes_either(tmp_path):
    ffhq = {"00000/00000.png": PNGS[0], "00000/00999.png": PNGS[1], "01000/01000.png": PNGS[2]}
    for name, files in {"a": {n: d for n, d in img2dataset().items() if n.endswith("jpg")}, "b": ffhq}.items():
        assert vg.open(write_files(tmp_path / name, files)).layout == "pictures"


def test_numbered_classes_with_side_files_stay_classes(tmp_path):
    files = {
        f"00{k}/p{k}{i}.{end}": data for k in (1, 2) for i in (0, 1) for end, data in (("jpg", JPEGS[i]), ("txt", "a"))
    }
    root = write_files(tmp_path / "data", files)
    assert vg.open(root).labels.tolist() == vg.open(root, layout="captions").labels.tolist() == [0, 0, 1, 1]


def test_a_flat_folder_names_a_missing_caption_and_passes_over_a_list_of_classes(tmp_path, caplog):
    files = {f"a{i}.jpg": JPEGS[i] for i in range(4)} | {f"a{i}.txt": "a" for i in range(3)} | {"classes.txt": "cat"}
    assert [view["image"].data for view in vg.open(write_files(tmp_path / "data", files))] == JPEGS[:4]
    assert "1 record(s) have no .txt file, as others do, such as 'a3'" in caplog.text


def test_captions_in_a_folder_of_their_own_and_one_that_is_missing(tmp_path, caplog):
    files = {f"images/v1.{i}.png": PNGS[i] for i in range(3)}
    files |= {"captions/v1.0.txt": "\ufeffé\r\n", "captions/v1.2.txt": "naïve".encode("cp1252")}
    source = vg.open(write_files(tmp_path / "data", files), encoding="cp1252")
    assert [view.get("txt") for view in pickle.loads(pickle.dumps(source))] == ["é", None, "naïve"]
    (warning,) = caplog.messages
    assert "images/v1.1.png" in warning
    with pytest.raises(vg.DataError, match=r"v1\.2\.txt.*encoding="):
        vg.open(tmp_path / "data")[2]


def test_webdataset_members_of_one_name_and_gzipped_ones(tmp_path):
    files = {}
    for i in range(2):
        files |= {f"{i}.left.jpg": JPEGS[i], f"{i}.left.json": f"[{i}]", f"{i}.right.png.gz": gzip.compress(PNGS[i])}
        files |= {f"{i}.pose.npy.gz": gzip.compress(npy(DEPTHS[i])), f"{i}.json.gz": gzip.compress(b'{"a": 1}')}
    view = vg.open(write_tar(tmp_path / "a.tar", files))[1]
    assert (view["left"].data, view["left.json"], view["right"].data, view["json"]) == (
        JPEGS[1],
        [1],
        PNGS[1],
        {"a": 1},
    )
    assert np.array_equal(view["pose"], DEPTHS[1])
    with pytest.raises(vg.DataError, match=r"0\.json\.gz: it cannot be decompressed"):
        vg.open(write_tar(tmp_path / "b.tar", files | {"0.json.gz": files["0.json.gz"][:-9]}))[0]


STORED = np.random.default_rng(0).uniform(0.1, 2, (4, 8, 3, 5)).astype(np.float32)


def edm2(folder="", stored=STORED):
    files = {f"00000/img-mean-std-{i:08d}.npy": npy(array) for i, array in enumerate(stored)}
    files["dataset.json"] = json.dumps({"labels": [[name, 7 - i] for i, name in enumerate(files)]})
    return {folder + name: data for name, data in files.items()}


@pytest.mark.parametrize("store", ["folder", "zip"])
def test_edm2s_deviations_become_log_variances(tmp_path, caplog, store):
    source = vg.open(STORES[store](tmp_path / "data", edm2()))
    (batch,) = take(vg.batches(vg.recipes.latents(source, train=False, channels_first=True), 4, workers=0))
    noise = np.float32(np.random.default_rng(1).normal(size=(4, 4, 3, 5)))
    drawn = T.sample_moments(batch["moments"], noise, scale=1, channel_axis=-3)
    np.testing.assert_allclose(drawn, STORED[:, :4] + STORED[:, 4:] * noise, atol=1e-5)
    assert (batch["label"].tolist(), caplog.messages) == ([7, 6, 5, 4], [])


def test_repa_keeps_each_picture_beside_its_latent(tmp_path, caplog):
    files = (
        edm2("vae-sd/") | {f"images/00000/img{i:08d}.png": PNGS[i] for i in range(4)} | {"images/dataset.json": "{}"}
    )
    source = vg.open(write_files(tmp_path / "data", files))
    assert (source[2]["image"].data, source[2]["label"], caplog.messages) == (PNGS[2], 5, [])
    assert np.array_equal(source[2]["moments"][..., :4], STORED[2, :4].transpose(1, 2, 0))
    assert take(vg.batches(vg.recipes.latents(source, train=False), 4))[0]["moments"].shape == (4, 3, 5, 8)


def test_arrays_that_are_no_deviations_are_refused_and_a_zero_is_finite(tmp_path):
    with pytest.raises(vg.DataError, match="not means and then standard deviations"):
        vg.open(write_files(tmp_path / "a", edm2(stored=np.log(STORED))))
    assert np.isfinite(vg.open(write_files(tmp_path / "b", edm2(stored=0 * STORED)))[0]["moments"]).all()


@pytest.mark.parametrize("shape", [(8, 4, 6), (8, 4, 4), (8, 8, 8), (4, 6, 6)])
@pytest.mark.parametrize("axis", [0, -1])
def test_the_axis_of_the_moments_is_found_from_their_values(tmp_path, shape, axis):
    means, deviations = np.split(np.random.default_rng(0).normal(size=shape).astype(np.float32), 2)
    stored = np.moveaxis(np.concatenate([means, abs(deviations)]), 0, axis)
    moments = vg.open(write_files(tmp_path / "data", edm2(stored=[stored])))[0]["moments"]
    np.testing.assert_allclose(moments, np.concatenate([means, np.log(deviations**2)]).transpose(1, 2, 0), atol=1e-5)
