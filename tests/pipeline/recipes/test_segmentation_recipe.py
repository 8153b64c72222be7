import gc
import json
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import PIL.Image
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import viewgrain as vg
from support import assert_same, encode, real, take, texture, write_files
from viewgrain import transforms as T
from viewgrain.grain_sources import Catalog, Source
from viewgrain.recipes import segmentation

SIZES = [(50, 75), (20, 90), (61, 32), (32, 48), (17, 23), (50, 75)]
COLOURS = np.array([[200, 30, 30], [30, 200, 30], [30, 30, 200], [220, 220, 40]], np.uint8)


def classes_of(size, seed=0):
    return (texture(*size, seed, 1)[..., 0] // 32 % 4).astype(np.uint8)


def records(sizes=SIZES, stored=encode):
    return [{"image": encode(texture(*s, n)), "mask": stored(classes_of(s, n))} for n, s in enumerate(sizes)]


def blocks(size, seed=0):
    """A mask of large blocks, and a picture that shows it."""
    mask = np.kron(np.random.default_rng(seed).integers(0, 4, (size[0] // 20, size[1] // 20)), np.ones((20, 20), int))
    return {"image": COLOURS[mask], "mask": mask}


def one_hot(batches):
    return (batch | {"logits": batch["mask"][..., None] == np.arange(4)} for batch in batches)


def windows(source, size=(32, 48), **options):
    return segmentation(source, size, **{"train": False, "base_size": None} | options)


def loaded(ds, rows=4, **options):
    return take(vg.batches(ds, rows, workers=0, **options))


def test_training_keeps_the_mask_on_the_picture_and_pads_after_the_colours():
    source = [blocks((60, 100), seed) for seed in range(3)]
    plain, changed = (take(vg.batches(segmentation(source, 48, **o), 40), 1)[0] for o in ({"augment": ()}, {}))
    assert sorted(plain) == ["image", "index", "mask", "valid"]
    assert (plain["mask"].dtype, plain["mask"].shape) == (np.uint8, (40, 48, 48))
    np.testing.assert_array_equal(plain["mask"], changed["mask"])
    padding = plain["mask"] == 255
    assert 5 < padding[:, -1, -1].sum() < 25  # A third of the scales are below 1.
    assert not padding[:, 0, 0].any()
    for batch in (plain, changed):
        assert (batch["image"][padding] == (124, 116, 104)).all()
    shown = abs(plain["image"][..., None, :].astype(int) - COLOURS).sum(-1).argmin(-1)
    assert (shown == plain["mask"])[~padding].mean() > 0.99
    assert (plain["image"] != changed["image"]).any(axis=(1, 2, 3)).sum() > 33


@pytest.mark.parametrize("normalize", ["imagenet", "[-1,1]", "[0,1]", ((0.2, 0.4, 0.9), 0.25)])
@pytest.mark.parametrize("train", [True, False])
def test_padding_is_the_level_nearest_to_zero(normalize, train):
    sample = segmentation(records([(17, 23)]), 64, base_size=None, train=train, normalize=normalize)[0]
    half_a_level = 0.5001 / 255 / np.array(T.Normalize(normalize).statistics[1])
    assert (sample["mask"][46:] == 255).all()
    assert (abs(sample["image"][46:]) <= half_a_level).all()


@pytest.mark.parametrize(
    ("size", "stored", "options", "fitted"),
    [
        (512, (300, 400), {}, (512, 683)),
        (512, (1000, 100), {}, (2048, 205)),
        ((512, 1024), (256, 512), {}, (1024, 2048)),
        (64, (30, 40), {"base_size": (90, 200)}, (90, 120)),
        (64, (30, 40), {"base_size": None}, (30, 40)),
    ],
)
def test_training_and_evaluation_share_the_published_scale(size, stored, options, fitted):
    source = [{"image": np.zeros((*stored, 3), np.uint8), "mask": np.ones(stored, np.uint8)}]
    source[0]["ends"] = vg.Points([[0, 0], stored[::-1]])
    assert tuple(segmentation(source, size, train=False, **options)[0]["resized_size"]) == fitted
    ds = segmentation(source, size, augment=(), keep="ends", **options)
    factors = np.array([np.diff(ds[n]["ends"], axis=0)[0] / fitted[::-1] for n in range(40)])
    assert 0.49 < factors[:, 1].min() < 0.7 < 1.8 < factors[:, 1].max() < 2.01
    assert 10 < (factors[:, 0] < 0).sum() < 30
    ds = segmentation(source, size, scale=(1, 1), flip=False, keep="ends", **options)
    assert {tuple(np.diff(ds[n]["ends"], axis=0)[0, ::-1].round()) for n in range(6)} == {fitted}


def masks_of(masks):
    source = [{"image": texture(40, 60), "mask": mask} for mask in masks]
    return [sample["mask"] for sample in windows(source, (44, 60))]


DISC = np.hypot(*np.indices((40, 60)) - 20) < 13
WHITE = DISC.astype(np.uint8) * 255


@pytest.mark.parametrize(
    "mask",
    [
        *(DISC, WHITE, DISC.astype(np.int64), DISC.astype(np.float32), WHITE[..., None], WHITE[None], encode(WHITE)),
        *(encode(np.dstack([WHITE] * 3)), encode(PIL.Image.fromarray(DISC)), encode(WHITE, "JPEG", quality=90)),
    ],
    ids=["bool", "0 and 255", "int64", "floats", "one channel", "torch's", "PNG", "grey RGB", "one bit", "JPEG"],
)
def test_black_and_white_masks_give_two_classes(mask):
    blank, found = masks_of([np.zeros((40, 60), np.uint8), mask])
    np.testing.assert_array_equal(found[:40], DISC.astype(np.uint8), strict=True)
    assert (found[40:] == 255).all()
    assert not blank[:40].any()


def test_a_rare_foreground_is_found_among_blank_masks():
    source = [{"image": texture(40, 60), "mask": WHITE * (number == 5)} for number in range(100)]
    np.testing.assert_array_equal(windows(source, (40, 60))[5]["mask"], DISC)


def test_255_stays_ignored_beside_classes_or_where_the_mask_says_so():
    outlined = np.where(DISC, 1, np.roll(WHITE, 2)).astype(np.uint8)
    for masks in ([WHITE, outlined], [WHITE, DISC * np.uint8(7)], [vg.Mask(WHITE, fill=255)]):
        np.testing.assert_array_equal(masks_of(masks)[0][:40], WHITE)
    np.testing.assert_array_equal(masks_of([np.where(DISC, -100, 0), DISC * 3])[0][:40], WHITE, strict=True)


@pytest.mark.parametrize(("levels", "warns"), [((0, 100, 255), True), ((0, 38, 75), True), ((0, 15, 255), False)])
def test_grey_levels_are_pointed_out(levels, warns, caplog):
    masks_of([np.uint8(levels)[classes_of((40, 60)) % 3]])
    assert ("If they are grey levels" in caplog.text) == warns


@pytest.mark.parametrize("levels", [(0, 128, 255), (0, 127, 255), (0, 85, 170, 255)])
def test_white_among_even_grey_levels_is_not_taken_for_ignored(levels, tmp_path):
    classes = (np.indices((40, 60)).sum(axis=0) // 7 % len(levels)).astype(np.uint8)
    files = {f"images/{n}.jpg": encode(texture(40, 60), "JPEG") for n in range(2)}
    write_files(tmp_path, files | {f"masks/{n}.png": encode(np.uint8(levels)[classes]) for n in range(2)})
    with pytest.raises(ValueError, match="White may be a class or ignored"):
        segmentation(vg.open(tmp_path), 32)
    named = vg.open(tmp_path, class_table={f"level {level}": level for level in levels})
    np.testing.assert_array_equal(segmentation(named, None, train=False)[0]["mask"], classes)


def test_over_255_classes_are_ignored_as_65535():
    many = np.where(DISC, 700, 255).astype(np.uint16)
    for mask in (many, many.astype(np.int64), vg.Mask(many, fill=65535)):
        (found,) = masks_of([mask])
        np.testing.assert_array_equal(found, np.pad(many, ((0, 4), (0, 0)), constant_values=65535), strict=True)


@pytest.mark.parametrize(
    ("usual", "odd", "message"), [(WHITE, DISC * 7, "more than 0 and 255"), (DISC * 7, DISC * 700, "it holds 700")]
)
def test_a_mask_that_the_survey_missed_is_not_misread(usual, odd, message):
    ds = windows([{"image": texture(40, 60), "mask": odd if n == 5 else usual} for n in range(200)], (40, 60))
    with pytest.raises(vg.DataError, match=message):
        ds[5]


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"mask": encode(COLOURS[classes_of((40, 60))])}, vg.DataError, "class_dict.csv"),
        ({"mask": DISC * 0.5}, vg.DataError, "fractions"),
        ({"instances": vg.Instances([[1, 1, 5, 5]], [0])}, ValueError, r"detection\(source, masks=True\)"),
        ({"label": 1}, ValueError, r"needs a `mask`.*'label'"),
    ],
)
def test_what_holds_no_classes_is_refused_at_once(fields, error, message):
    with pytest.raises(error, match=message):
        segmentation([{"image": texture(40, 60)} | fields], 32)


def test_whole_pictures_are_only_for_evaluation():
    with pytest.raises(ValueError, match="needs train=False"):
        segmentation(records(), None)


class Partly(Source):
    """Only the odd records have a mask, and the last four are held out."""

    def __len__(self):
        return 12

    def read(self, index):
        mask = {"mask": vg.Mask(np.full((20, 30 + index), index, np.uint8), fill=255)} if index % 2 else {}
        return vg.View(image=vg.Image(texture(20, 30 + index)), **mask)

    def describe(self):
        splits = {"train": [range(8)], "val": [range(8, 12)]}
        return Catalog(12, columns={"has_mask": np.arange(12) % 2 == 1}, splits=splits)


def test_only_records_with_a_mask_are_used_and_held_out_ones_stay_so(caplog):
    (batch,) = take(vg.batches(segmentation(Partly(), 16), 16), 1)
    assert "uses the 6 of 12 records" in caplog.text
    assert sorted(batch["index"]) == sorted([1, 3, 5, 7] * 4)
    np.testing.assert_array_equal(batch["mask"][:, 0, 0], batch["index"])
    for size in (16, None):
        with pytest.raises(ValueError, match="evaluate on training records"):
            vg.batches(windows(Partly(), size), 4)
    ds = windows(Partly()[8:], 16)
    assert [(each["index"], each["mask"].max()) for each in vg.stitch(one_hot(loaded(ds)), ds)] == [(1, 9), (3, 11)]
    assert [batch["index"].tolist() for batch in loaded(windows(Partly()[8:], None), 1)] == [[1], [3]]


def test_a_split_without_masks_can_be_predicted_but_not_trained_on():
    bare = Partly()[8::2]
    outputs = (batch | {"logits": batch["image"]} for batch in loaded(windows(bare, 16)))
    for index, picture in zip((8, 10), vg.stitch(outputs), strict=True):
        np.testing.assert_array_equal(picture["logits"], texture(20, 30 + index))
    assert [batch["image"].shape[1] for batch in loaded(windows(bare, None, base_size=(400, 40)), 1)] == [40, 40]
    with pytest.raises(ValueError, match="None of the source's 2 records has its mask"):
        segmentation(bare, 16)


def test_shapes_stay_fixed_if_an_augmentation_enlarges_the_canvas():
    ds = segmentation(records(), (24, 32), augment=[T.Rotate(30, expand=True)])
    assert {ds[position]["mask"].shape for position in range(8)} == {(24, 32)}


@pytest.mark.parametrize("base_size", ["auto", (400, 40)])
def test_whole_pictures_come_once_in_batches_of_one_size(base_size):
    seen = []
    for batch in loaded(windows(records(), None, base_size=base_size), 2):
        assert sorted(batch) == ["image", "index", "mask", "valid"]
        for index, image, mask in zip(*(batch[key][batch["valid"]] for key in ("index", "image", "mask")), strict=True):
            np.testing.assert_array_equal(mask, classes_of(size := SIZES[index], index))
            fitted = size if base_size == "auto" else [round(side * 40 / min(size)) for side in size]
            expected = PIL.Image.fromarray(texture(*size, index)).resize(fitted[::-1], PIL.Image.BILINEAR)
            assert abs(image - np.asarray(expected, int)).max() <= 1
            seen.append(index)
    assert sorted(seen) == list(range(6))


def test_the_windows_are_mmsegmentations():
    source = [{"image": np.zeros((1024, 2048, 3), np.uint8), "mask": vg.Mask(np.zeros((1024, 2048), "u1"), fill=255)}]
    ds = segmentation(source, (512, 1024), train=False)
    assert [each["window"][:2].tolist() for each in ds] == [[y, x] for y in (0, 341, 512) for x in (0, 682, 1024)]
    ds = windows(records([(50, 75)]), stride=(32, 20))
    assert [each["window"][:2].tolist() for each in ds] == [[y, x] for y in (0, 18) for x in (0, 20, 27)]
    np.testing.assert_array_equal(ds[5]["image"], texture(50, 75)[18:, 27:])


@pytest.mark.parametrize("options", [{}, {"microbatches": 2}, {"sharding": True}])
def test_stitching_the_truth_gives_it_back(options):
    if "sharding" in options:
        options = {"sharding": NamedSharding(jax.make_mesh((2,), ("rows",)), PartitionSpec("rows"))}
    ds = windows(records())
    pictures = list(vg.stitch(one_hot(loaded(ds, **options)), ds))
    assert [each["index"] for each in pictures] == list(range(6))
    for index, picture in enumerate(pictures):
        truth = classes_of(SIZES[index], index)
        np.testing.assert_array_equal(picture["logits"], np.eye(4, dtype=np.float32)[truth], strict=True)
        np.testing.assert_array_equal(picture["mask"], truth, strict=True)


def test_small_logits_at_the_training_scale_are_averaged_then_resized():
    def bilinear(values, size):
        return np.asarray(jax.image.resize(values, (*size, 130), "bilinear", antialias=False))

    (batch,) = loaded(segmentation(records([(50, 80)]), 32, train=False), 3)
    logits = jnp.asarray(np.random.default_rng(0).normal(size=(3, 8, 8, 130)), jnp.bfloat16)
    sums, counts = np.zeros((32, 51, 130), np.float32), np.zeros((32, 51, 1), np.float32)
    for row, left in enumerate([0, 19]):
        sums[:, left : left + 32] += bilinear(logits[row].astype("float32"), (32, 32))
        counts[:, left : left + 32] += 1
    (picture,) = vg.stitch([batch | {"logits": logits}])
    assert sorted(picture) == ["index", "logits"]
    np.testing.assert_allclose(picture["logits"], bilinear(sums / counts, (50, 80)), atol=1e-4)


def test_the_windows_are_the_same_on_any_number_of_hosts_and_after_resuming():
    whole = loaded(windows(records()))
    halves = [loaded(windows(records()), shard=(host, 2)) for host in range(2)]
    assert_same(
        [jax.tree.map(lambda *parts: np.concatenate(parts), *step) for step in zip(*halves, strict=True)], whole
    )
    first, second = (iter(vg.batches(windows(records()), 4)) for _ in range(2))
    next(first)
    second.set_state(json.loads(json.dumps(first.get_state())))
    first.close()
    assert_same(list(second), whole[1:])
    with pytest.raises(ValueError, match=r"Record 0 is incomplete: only 2 of its 4 windows.*sharding="):
        list(vg.stitch(one_hot(halves[0])))


def test_only_unfinished_pictures_are_held():
    batches = loaded(windows(records([(50, 75)] * 30)))
    gc.collect()
    tracemalloc.start()
    try:
        count = sum(1 for _ in vg.stitch(batch | {"logits": np.ones((4, 32, 48, 20), "f")} for batch in batches))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count == 30
    assert peak < 10 * 50 * 75 * 20 * 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda batch: [batch | {"logits": batch["logits"].transpose(0, 3, 1, 2)}], "classes last"),
        (lambda batch: [batch | {"logits": batch["mask"]}], r"\(2, h, w, classes\)"),
        (lambda batch: [{"logits": batch["logits"], "index": batch["index"]}], "lacks .'window'"),
        (lambda batch: batch, "sequence of batches"),
        (lambda batch: [batch, batch], "came twice"),
    ],
)
def test_stitching_refuses_what_it_would_misread(change, message):
    with pytest.raises(ValueError, match=message):
        list(vg.stitch(change(next(one_hot(loaded(windows(records()), 2))))))


def damaged():
    """Record 1 has no known size, and record 2, the only one of its size, lacks its lower rows."""
    source = records()
    source[1]["image"] = b"\x89PNG\r\n\x1a\n"
    source[2]["image"] = source[2]["image"][:-300]
    return source


@pytest.mark.parametrize("size", [(32, 48), None])
def test_bad_records_raise_or_are_left_out(size):
    ds = windows(damaged(), size)
    with pytest.raises(vg.DataError, match="PNG"):
        loaded(ds)
    batches = loaded(ds, on_error="replace")
    if size:
        assert [each["index"] for each in vg.stitch(one_hot(batches), ds)] == [0, 3, 4, 5]
    else:
        assert sorted(index for batch in batches for index in batch["index"][batch["valid"]]) == [0, 3, 4, 5]


@pytest.mark.parametrize("row", [0, 1, 3])
def test_a_picture_that_loses_a_window_to_a_bad_record_is_left_out(row, caplog):
    first, *others = one_hot(loaded(windows(records())))
    first["valid"] = np.arange(4) != row
    assert [each["index"] for each in vg.stitch([first, *others])] == [1, 2, 3, 4, 5]
    assert "record 0: only 3 of its 4 windows" in caplog.text


def test_ade20k_is_scored_on_its_stored_pixels():
    folder = real("ade20k/ADEChallengeData2016")
    ds = segmentation(vg.open(folder, split="val"), train=False)
    batches = (batch | {"logits": batch["mask"][..., None] == np.arange(20)} for batch in loaded(ds, 2))
    for picture, file in zip(vg.stitch(batches, ds), sorted(folder.glob("annotations/*/*")), strict=True):
        truth = np.asarray(PIL.Image.open(file)) - np.uint8(1)
        np.testing.assert_array_equal(picture["mask"], truth, strict=True)
        assert (picture["logits"].argmax(-1) == truth)[truth < 20].mean() > 0.999
