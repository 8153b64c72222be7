"""Masks are matched to pictures by the structure of a tree, in the forms that public datasets have."""

import hashlib
import pickle
import re

import numpy as np
import PIL.Image
import pytest

import viewgrain as vg
from support import encode, render, take, texture, warnings_of, write_files
from viewgrain import transforms as T
from viewgrain.grain_sources.layouts import masks as mask_files
from viewgrain.grain_sources.layouts.pictures import pairs

FORMATS = {"png": "PNG", "gif": "GIF", "tif": "TIFF", "bmp": "BMP", "jpg": "JPEG"}


def photo(number):
    return texture(14, 22, number)


def mask(number, kind=0):
    return np.uint8(255) * (photo(number)[..., kind] > np.median(photo(number)[..., kind]))


def tree(picture, *masks, numbers=range(1, 5)):
    """Fills each pattern with a number `i`, and with two hashes of it."""
    files = {}
    for i in numbers:
        ids = {"i": i, "id": hashlib.md5(b"%d" % i).hexdigest(), "other": hashlib.md5(b"x%d" % i).hexdigest()}
        for pattern, pixels in [(picture, photo(i)), *((each, mask(i, k)) for k, each in enumerate(masks))]:
            files[pattern.format(**ids)] = encode(pixels, FORMATS[pattern[-3:]])
    return files


def assert_paired(source, numbers=range(1, 5), kind=0):
    served = {render(view)["image"].tobytes(): render(view)["mask"] > 0 for view in source}
    assert len(source) == len(numbers)
    for i in numbers:
        np.testing.assert_array_equal(served[photo(i).tobytes()], mask(i, kind) > 0)


@pytest.mark.parametrize(
    "patterns",
    [
        ("images/img_{i:03}.png", "vessels/ves_{i}.png"),
        ("img{i:03}.png", "lbl{i:03}.png"),
        ("volume-3_{i}.png", "segmentation-3_{i}.png"),
        ("images/{i:02}_test.png", "expert/{i:02}_manual_1.png"),
        ("IMD{i:03}/IMD{i:03}_Dermoscopic_Image/IMD{i:03}.bmp", "IMD{i:03}/IMD{i:03}_lesion/IMD{i:03}_lesion.bmp"),
        ("1. Original Images/IDRiD_{i:02}.png", "2. Groundtruths/1. Microaneurysms/IDRiD_{i:02}_MA.tif"),
        ("{id}/image.png", "{id}/mask.png"),
        ("{id}/images/{id}.png", "{id}/masks/{other}.png"),
        ("test/crack/{i:03}.png", "ground_truth/crack/{i:03}_mask.png"),
    ],
)
def test_words_that_only_one_side_has_do_not_matter(tmp_path, caplog, patterns):
    source = vg.open(write_files(tmp_path / "data", tree(*patterns)))
    assert_paired(source)
    assert (source.class_names, caplog.messages) == ((), [])


@pytest.mark.parametrize(
    "patterns",
    [
        ("images_ready_SPLIT/{i}.png", "annotations_ready_SPLIT/{i}.png"),
        ("Task1-2_SPLIT_Input/ISIC_{i}.png", "Task1_SPLIT_GroundTruth/ISIC_{i}_segmentation.png"),
        ("SPLIT/images/{i:02}_SPLIT.tif", "SPLIT/1st_manual/{i:02}_manual1.gif"),
    ],
)
def test_a_splits_word_in_a_folders_name_is_no_class(tmp_path, caplog, patterns):
    files = tree(*(each.replace("SPLIT", "training") for each in patterns))
    files |= tree(*(each.replace("SPLIT", "test") for each in patterns), numbers=range(5, 8))
    root = write_files(tmp_path / "data", files)
    assert_paired(vg.open(root, split="train"))
    assert_paired(vg.open(root, split="test"), range(5, 8))
    assert (vg.open(root).class_names, caplog.messages) == ((), [])


def test_one_sequence_called_train_is_no_split(tmp_path):
    files = {}
    for name in ("bear", "camel", "train"):
        files |= tree(f"JPEGImages/480p/{name}/{{i}}.png", f"Annotations/480p/{name}/{{i}}.png")
    source = vg.open(write_files(tmp_path / "data", files))
    assert (len(source), source.splits) == (12, {})


def test_splits_below_the_classes(tmp_path):
    files = tree("cat/train/{i}.png") | tree("dog/train/d{i}.png") | tree("dog/test/e{i}.png", numbers=[7])
    test = vg.open(write_files(tmp_path / "data", files), split="test")
    assert (test.name(0), test.labels.tolist(), test.class_names) == ("dog/test/e7.png", [1], ("cat", "dog"))


def test_each_choice_that_the_warning_lists_reads_its_masks(tmp_path, caplog):
    kinds = "mask/{i:02}_training_mask.gif", "1st_manual/{i:02}_manual1.gif", "2nd_manual/{i:02}_manual2.gif"
    root = write_files(tmp_path / "data", tree("images/{i:02}_training.tif", *kinds))
    (warning,) = warnings_of(caplog, root)
    choices = re.findall("masks='(.*?)'", warning)
    assert choices == ["mask", "1st_manual", "2nd_manual"]
    for kind, choice in enumerate(choices):
        assert not warnings_of(caplog, root, masks=choice)
        assert_paired(vg.open(root, masks=choice), kind=kind)
    assert_paired(vg.open(root, masks=root / "2nd_manual"), kind=2)


@pytest.mark.parametrize(
    ("patterns", "choices"),
    [
        (("raw/img_{i:03}.png", "alice/a_{i:03}.png", "bob/b{i}.png"), ["alice", "bob"]),
        (("Image_{i:02}L.png", "Image_{i:02}L_1stHO.png", "Image_{i:02}L_2ndHO.png"), ["1stHO", "2ndHO"]),
        (("701_StillsRaw_full/0001TP_{i:06}.png", "Approved_full/0001TP_{i:06}_L.png"), ["Approved_full"]),
        (("images/{i}.png", "1st/{i}_manual_1.png", "2nd/{i}_manual_2.png"), ["1st", "2nd"]),
    ],
)
def test_where_no_name_tells_the_masks_the_user_chooses(tmp_path, patterns, choices):
    root = write_files(tmp_path / "data", tree(*patterns))
    with pytest.raises(vg.DataError, match=" or ".join(f"masks={each!r}" for each in choices)):
        vg.open(root)
    for kind, choice in enumerate(choices):
        assert_paired(vg.open(root, masks=choice), kind=kind)


def test_masks_names_a_folder_of_anything(tmp_path):
    files = tree("images/{i}.png")
    for rater in (1, 2):
        files |= {f"rater_{rater}/{i}.png": encode(photo(10 * rater + i)) for i in range(1, 5)}
    root = write_files(tmp_path / "data", files)
    assert vg.open(root).layout == "class_folders"
    sample = render(vg.open(root, masks="rater_2")[2])
    np.testing.assert_array_equal([sample["image"], sample["mask"]], [photo(3), photo(23)])
    with pytest.raises(vg.DataError, match="no file with 'rater_3' in its path was matched"):
        vg.open(root, masks="rater_3")


@pytest.mark.parametrize(
    "patterns",
    [
        ("{id}/images/{id}.png", "{id}/masks/a{other}.png", "{id}/masks/b{other}.png"),
        ("{id}/images/{id}.png", "{id}/nuclei/a{other}.png", "{id}/nuclei/b{other}.png"),
        ("{i}/images/{i}.png", "{i}/masks/{i}_1.png", "{i}/masks/{i}_2.png"),
        ("images/{i}.png", "masks/{i}/a.png", "masks/{i}/b.png"),
        ("images/{i}.png", "masks/{i}_1.png", "masks/{i}_2.png"),
    ],
)
def test_a_mask_for_each_object_gives_a_stack(tmp_path, caplog, patterns):
    source = vg.open(write_files(tmp_path / "data", tree(*patterns) | tree(*patterns[:2], numbers=[5])))
    assert (len(source), source.class_names, caplog.messages) == (5, (), [])
    for each in (source, vg.convert(source, tmp_path / "out", workers=0)):
        served = {render(view)["image"].tobytes(): render(view, T.Flip())["masks"][..., ::-1] for view in each}
        np.testing.assert_array_equal(served[photo(2).tobytes()], [mask(2, 0), mask(2, 1)])
        np.testing.assert_array_equal(served[photo(5).tobytes()], [mask(5, 0)])
    assert vg.recipes.classification(source, 8)[0]["image"].shape == (8, 8, 3)


def test_a_mask_without_a_picture_is_not_given_to_another(tmp_path, caplog):
    files = tree("images/cat_{i}.png", "masks/cat_{i}.png")
    files |= {"images/cat_8.png": encode(photo(8)), "masks/cat_9.png": encode(mask(9))}
    assert_paired(vg.open(write_files(tmp_path / "data", files)))
    assert "'images/cat_8.png'" in caplog.text
    assert "'masks/cat_9.png'" in caplog.text


def test_masks_that_match_nothing_are_no_class(tmp_path):
    with pytest.raises(vg.DataError, match="no mask or depth was matched"):
        vg.open(write_files(tmp_path / "data", tree("images/{id}.png", "masks/{other}.png")))


def test_of_two_pictures_for_each_mask_the_second_is_named(tmp_path, caplog):
    files = tree("A/{i}.png", "label/{i}.png") | {f"B/{i}.png": encode(photo(9)) for i in range(1, 5)}
    assert_paired(vg.open(write_files(tmp_path / "data", files)))
    assert "4 picture(s) are not read, such as 'B/1.png'" in caplog.text


def test_names_that_differ_only_in_spelling_keep_their_own_masks(tmp_path):
    files = {}
    for i, stem in enumerate(["a_1", "a_01", "a-1", "a (1)"], 1):
        files |= tree(f"images/{stem}.png", f"masks/{stem}.png", numbers=[i])
    assert_paired(vg.open(write_files(tmp_path / "data", files)))


OTHER_CLASSES = {
    "dark photos": lambda i: photo(i) // 12,
    "drawings of another size": lambda i: mask(i)[1:],
    "drawings": mask,
    "blank pictures": lambda i: 0 * mask(i),
}


@pytest.mark.parametrize("other", OTHER_CLASSES.values(), ids=OTHER_CLASSES)
def test_classes_that_number_their_files_alike_stay_classes(tmp_path, other):
    files = tree("one/{i}.png") | {f"two/{i}.png": encode(other(i)) for i in range(1, 5)}
    assert vg.open(write_files(tmp_path / "data", files)).class_names == ("one", "two")


@pytest.mark.parametrize("patterns", [("cat/{id}.png", "dog/{other}.png"), ("cat/cat.{i}.jpg", "dog/dog.{i}.jpg")])
def test_no_picture_of_ordinary_classes_is_read_to_look_for_masks(tmp_path, monkeypatch, patterns):
    root = write_files(tmp_path / "data", tree(patterns[0]) | tree(patterns[1]))
    store = vg.open(root).store
    monkeypatch.setenv("VIEWGRAIN_CACHE", str(tmp_path / "fresh"))
    monkeypatch.setattr(type(store), "read_at", lambda *_: pytest.fail("A file was read."))
    assert not pairs.detect(store)


def test_depth_that_shares_only_its_number(tmp_path):
    files = tree("kitchen_0002/rgb_{i:05}.png")
    files |= {f"kitchen_0002/sync_depth_{i:05}.png": encode(np.uint16(photo(i)[..., 0]) * 9 + 1) for i in range(1, 5)}
    np.testing.assert_array_equal(render(vg.open(write_files(tmp_path, files))[1])["depth"], photo(2)[..., 0] * 9.0 + 1)


def forms(path, usual, rare, count=100, places=(5, 37, 61)):
    """Returns the masks of a dataset in which a few files differ from the rest."""
    files = {f"images/{i:04}.png": encode(photo(0)) for i in range(count)}
    files |= {f"masks/{i:04}.png": encode(rare if i in places else usual) for i in range(count)}
    source = vg.open(write_files(path, files))
    return render(source[0])["mask"], render(source[places[0]])["mask"]


def with_palette(indices, *colours):
    picture = PIL.Image.fromarray(indices).convert("P")
    picture.putpalette([value for colour in colours for value in colour])
    return picture


WHITE, LABELS = mask(1), photo(1)[..., 0] % 3
ONES, GREY = WHITE // 255, np.dstack([WHITE] * 3)
COLOURS = np.uint8([(0, 0, 0), (128, 0, 0), (0, 128, 0)])
# The usual file and the rare one, then what each must give.
MIXTURES = {
    "colour among empty": (0 * GREY, COLOURS[LABELS], 0 * GREY, COLOURS[LABELS]),
    "colour among grey RGB": (GREY, COLOURS[LABELS], GREY, COLOURS[LABELS]),
    "colour among grey": (WHITE, COLOURS[LABELS], GREY, COLOURS[LABELS]),
    "grey among empty RGB": (0 * GREY, GREY, 0 * WHITE, WHITE),
    "16 bits": (LABELS, np.uint16(LABELS) * 300, np.uint16(LABELS), np.uint16(LABELS) * 300),
    "8 bits": (np.uint16(LABELS) * 300, LABELS, np.uint16(LABELS) * 300, np.uint16(LABELS)),
    "1 bit among white": (WHITE, PIL.Image.fromarray(WHITE > 0), WHITE, WHITE),
    "1 bit among labels": (LABELS, PIL.Image.fromarray(WHITE > 0), LABELS, ONES),
    "palette among labels": (LABELS, with_palette(LABELS, *COLOURS), LABELS, LABELS),
    "palette among white": (WHITE, with_palette(1 - ONES, (255,) * 3, (0,) * 3), WHITE, WHITE),
    "palette among colours": (COLOURS[LABELS], with_palette(LABELS, *COLOURS), COLOURS[LABELS], COLOURS[LABELS]),
    "opaque RGBA": (LABELS, np.dstack([LABELS] * 3 + [WHITE | 255]), LABELS, LABELS),
    "one label on a clear ground": (LABELS, np.dstack([2 * ONES] * 3 + [WHITE]), LABELS, 2 * ONES),
    "a cut-out": (WHITE, np.dstack([0 * GREY, WHITE]), WHITE, WHITE),
}


@pytest.mark.parametrize("mixture", MIXTURES.values(), ids=MIXTURES)
def test_masks_take_one_form_that_loses_nothing(tmp_path, mixture):
    for served, expected in zip(forms(tmp_path, *mixture[:2]), mixture[2:], strict=True):
        np.testing.assert_array_equal(served, expected, strict=True)


UNSEEN = {
    "colour among empty": MIXTURES["colour among empty"],
    "colour among grey": (WHITE, COLOURS[LABELS], WHITE, np.asarray(PIL.Image.fromarray(COLOURS[LABELS]).convert("L"))),
    "small values in 16 bits": (LABELS, np.uint16(LABELS), LABELS, LABELS),
    "white in 16 bits": (WHITE, np.uint16(WHITE) * 257, WHITE, WHITE),
    "large values": (LABELS, np.uint16(LABELS) * 300, LABELS, np.uint16(LABELS) * 300),
    "1 bit among white": MIXTURES["1 bit among white"],
}


@pytest.mark.parametrize("mixture", UNSEEN.values(), ids=UNSEEN)
def test_a_mask_that_the_survey_missed_keeps_its_values_apart(tmp_path, monkeypatch, mixture):
    monkeypatch.setitem(pairs._SURVEYS, True, (8, 0))
    for served, expected in zip(forms(tmp_path, *mixture[:2]), mixture[2:], strict=True):
        np.testing.assert_array_equal(served, expected, strict=True)


@pytest.mark.parametrize(("shape", "is_doubted"), [((20, 15), False), ((14, 22), True), ((28, 44), True)])
def test_two_numbered_classes_are_doubted_only_if_namesakes_have_one_shape(tmp_path, caplog, shape, is_doubted):
    files = tree("Cat/{i}.png") | {f"Dog/{i}.png": encode(texture(*shape, 9 + i)) for i in range(1, 5)}
    assert vg.open(write_files(tmp_path / "data", files)).class_names == ("Cat", "Dog")
    assert ("share their stems" in caplog.text) == is_doubted


def test_sketches_on_white_are_a_class_beside_their_photos(tmp_path, caplog):
    lines = {
        f"sketch/s{i}.png": encode(np.uint8(255) * (photo(i)[..., 0] > photo(i)[..., 0].min())) for i in range(1, 5)
    }
    source = vg.open(write_files(tmp_path / "a", tree("photo/p{i}.png") | lines))
    assert (source.class_names, caplog.messages) == (("photo", "sketch"), [])
    assert vg.open(write_files(tmp_path / "b", tree("images/p{i}.png") | lines)).layout == "pairs"


def test_a_raters_number_is_no_picture(tmp_path, caplog):
    assert_paired(vg.open(write_files(tmp_path / "data", tree("images/{i}.png", "gt1/{i}_1.png", "gt2/{i}_2.png"))))
    assert "masks='gt1' or masks='gt2'" in caplog.text


def test_masks_in_many_folders_before_that_of_the_images(tmp_path):
    files = tree("images/{i}.png")
    for organ in ("aorta", "bone", "colon", "duct", "eye", "fat", "gland", "heart"):
        files |= tree("images/{i}.png", f"{organ}/{organ}_{{i}}.png")
    with pytest.raises(vg.DataError, match="masks='aorta' or masks='bone'"):
        vg.open(write_files(tmp_path / "data", files))


def test_beside_depth_unnamed_masks_are_only_offered(tmp_path, caplog):
    files = tree("rgb/{i}.png", "edges/{i}.png", "parts/{i}.png")
    files |= {f"depth/{i}.png": encode(np.uint16(photo(i)[..., 0]) * 9) for i in range(1, 5)}
    root = write_files(tmp_path / "data", files)
    assert list(vg.open(root)[0]) == ["image", "depth"]
    assert "masks='edges' or masks='parts'" in caplog.text
    assert_paired(vg.open(root, masks="parts"), kind=1)


def test_samples_without_defects_get_empty_masks_and_unannotated_ones_do_not(tmp_path, caplog):
    files = tree("test/crack/{i:03}.png", "ground_truth/crack/{i:03}_mask.png") | tree("train/good/{i:03}.png")
    files |= tree("test/good/{i:03}.png", numbers=[2]) | tree("test/unseen/{i:03}.png", numbers=[2])
    test = vg.open(write_files(tmp_path / "data", files), split="test")
    (batch,) = take(vg.batches(vg.stream(test, [T.Render()], train=False), 5, workers=0))
    np.testing.assert_array_equal(batch["mask"], np.stack([*map(mask, range(1, 5)), 0 * WHITE]), strict=True)
    assert [test.class_names[label] for label in batch["label"]] == [*["crack"] * 4, "good"]
    assert "'test/good/002.png' get empty masks" in caplog.text
    assert "no mask file was matched to them, such as 'test/unseen/002.png'" in caplog.text


def test_one_wide_mask_among_many_decides_the_form_and_only_when_a_mask_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr("time.time", lambda: 2.0**33)  # So that no time stamp is too fresh to trust.
    surveys, survey = [], mask_files.survey
    monkeypatch.setattr(mask_files, "survey", lambda *given: surveys.append(given) or survey(*given))
    usual, rare = forms(tmp_path / "data", LABELS, np.uint16(LABELS) * 300, count=1100, places=[2])
    np.testing.assert_array_equal([usual, rare], np.uint16([LABELS, np.uint16(LABELS) * 300]), strict=True)
    assert usual.dtype == np.uint16
    assert render(pickle.loads(pickle.dumps(vg.open(tmp_path / "data")))[0])["mask"].dtype == np.uint16
    assert len(vg.open(write_files(tmp_path / "other", tree("images/{i}.png", "masks/{i}.png")))) == 4
    assert len(surveys) == 1


def test_depth_goes_with_the_photo_and_not_with_another_map_of_the_same_frame_number(tmp_path):
    files = {f"r_{i}{end}.png": encode(texture(12, 20, i)) for i in range(4) for end in ("", "_normal_0001")}
    files |= {f"r_{i}_depth_0001.png": encode(np.full((12, 20), 1000 + i, np.uint16)) for i in range(4)}
    source = vg.open(write_files(tmp_path, files))
    assert [source.name(i) for i in range(len(source))] == [f"r_{i}.png" for i in range(4)]
    assert [vg.transforms.Render().map(view)["depth"].max() for view in source] == [1000, 1001, 1002, 1003]


def test_datasets_side_by_side_are_not_classes_without_a_word(tmp_path, caplog):
    places = [f"{top}/{split}/{kind}" for top in ("large", "small") for split in ("Training", "Test") for kind in "ab"]
    vg.open(write_files(tmp_path, {f"{place}/p{i}.png": encode(texture(12, 20, i)) for i, place in enumerate(places)}))
    assert "'large/Test/a', give no labels. root= opens one folder" in caplog.text
    assert vg.open(tmp_path, root="small").class_names == ("a", "b")


def test_colours_of_one_brightness_are_not_merged_among_grey_masks():
    mask = np.zeros((12, 20, 3), np.uint8)
    mask[:4], mask[8:] = (255, 0, 0), (0, 130, 0)  # Both are 76 in ITU-R 601.
    with pytest.raises(vg.DataError, match="two of its colours are the same grey"):
        mask_files.conformed(lambda: encode(mask), mask_files.Form(), "7.png")
    mask[8:] = 0, 255, 0
    assert mask_files.conformed(lambda: encode(mask), mask_files.Form(), "7.png")[::4, 0].tolist() == [76, 0, 150]
