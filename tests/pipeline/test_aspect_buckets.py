import collections
import json
import math

import grain
import jax
import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest

import viewgrain as vg
from support import assert_same, difference, encode, real, take, texture, write_files
from viewgrain import transforms as T
from viewgrain.commands.cli import main

SHAPES = [(16, 32), (24, 24), (32, 16), (8, 64)]
# Wide, square and tall pictures, and one panorama.
SIZES = [(40 + i, 83 + i) for i in range(13)] + [(50 + i, 56) for i in range(8)] + [(90, 41 + i) for i in range(5)]
SIZES = [[*SIZES, (20, 150)][i * 10 % 27] for i in range(27)]


def nearest(size, shapes=SHAPES):
    return min(shapes, key=lambda shape: abs(math.log(shape[1] / shape[0] / (size[1] / size[0]))))


def files():
    pictures = {f"{i:02}.png": encode(texture(*size, i)) for i, size in enumerate(SIZES)}
    return pictures | {f"{i:02}.txt": f"picture {i}" for i in range(len(SIZES))}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("captioned"), files())


def recipe(source, **options):
    return vg.recipes.diffusion(source, SHAPES, **options)


def seen(batches):
    return [index for batch in batches for index in batch["index"][batch["valid"]].tolist()]


def on_hosts(ds, size, hosts, count=None, **options):
    parts = [take(vg.batches(ds, size, shard=(host, hosts), **options), count) for host in range(hosts)]
    return [jax.tree.map(lambda *rows: np.concatenate(rows), *step) for step in zip(*parts, strict=True)]


@pytest.mark.parametrize("train", [True, False])
def test_an_epoch_has_each_picture_once_in_its_nearest_shape(folder, train):
    batches = vg.batches(recipe(vg.open(folder), train=train), 4, epochs=1)
    assert len(batches) == batches.steps_per_epoch == 4 + 2 + 2 + 1
    epoch = take(batches)
    assert sorted(seen(epoch)) == list(range(27))
    for batch in epoch:
        real_rows = batch["index"][batch["valid"]]
        assert {nearest(SIZES[index]) for index in real_rows} == {batch["image"].shape[1:3]}
        assert batch["original_size"][batch["valid"]].tolist() == [list(SIZES[index]) for index in real_rows]
        assert (batch["index"][~batch["valid"]] == -1).all()
        np.testing.assert_array_equal(batch["image"], batch["image"][np.arange(4) % len(real_rows)])


def test_epochs_differ_and_may_be_fractions(folder):
    ds = recipe(vg.open(folder))
    batches = take(vg.batches(ds, 4), 27)
    epochs = [seen(batches[start : start + 9]) for start in (0, 9, 18)]
    assert [sorted(epoch) for epoch in epochs] == [list(range(27))] * 3
    assert (
        len({tuple(epoch) for epoch in [*epochs, seen(take(vg.batches(recipe(vg.open(folder), seed=1), 4), 9))]}) == 4
    )
    part = take(vg.batches(ds, 4, epochs=4 / 3))
    assert sorted(seen(part)) == sorted(int(ds[position]["index"]) for position in range(36))
    assert all(batch["valid"].any() for batch in part)


@pytest.mark.parametrize("train", [True, False])
def test_the_crop_is_pillows_at_the_corner_that_the_row_gives(folder, train):
    ds, corners = recipe(vg.open(folder), train=train, normalize=None), collections.defaultdict(set)
    for batch in take(vg.batches(ds, 4), 27):
        for row in np.flatnonzero(batch["valid"]):
            (height, width), (top, left) = batch["image"].shape[1:3], batch["crop_top_left"][row]
            resized = PIL.ImageOps.cover(PIL.Image.open(folder / f"{batch['index'][row]:02}.png"), (width, height))
            expected = np.asarray(resized)[top : top + height, left : left + width]
            assert difference(batch["image"][row], expected).max() <= 2
            assert train or (top, left) == ((resized.height - height) // 2, (resized.width - width) // 2)
            corners[batch["index"][row]].add((top, left))
    assert train == any(len(each) > 1 for each in corners.values())


def test_a_kept_mask_follows_and_a_turned_picture_goes_by_its_upright_size():
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    grey = texture(40, 90)[..., 0]
    records = [{"image": encode(texture(40, 80), "JPEG", exif=exif)}]
    assert take(vg.batches(recipe(records), 1), 1)[0]["image"].shape == (1, 32, 16, 3)
    ds = vg.recipes.diffusion([{"image": grey, "mask": grey}], [(40, 40), (80, 40)], keep="mask", normalize=None)
    for batch in take(vg.batches(ds, 1), 4):
        left = batch["crop_top_left"][0, 1]
        np.testing.assert_array_equal(batch["mask"][0], grey[:, left : left + 40])
        np.testing.assert_array_equal(batch["image"][0, ..., 0], batch["mask"][0])


def test_among_shapes_of_one_ratio_the_area_decides():
    crop = T.BucketCrop([(512, 512), (256, 256), (384, 768)])
    sizes = [(300, 310), (2000, 2100), (30, 62), (0, 0), (600, 600)]
    assert crop.nearest(sizes).tolist() == [[256, 256], [512, 512], [384, 768], [-1, -1], [512, 512]]


@pytest.mark.parametrize("train", [True, False])
def test_hosts_workers_microbatches_and_a_resume_change_nothing(folder, train):
    ds = recipe(vg.open(folder), train=train).map(lambda sample: sample | {"sum": sample["image"].sum()})
    expected = take(vg.batches(ds, 4, threads=0), 12)
    assert_same(on_hosts(ds, 4, 4, 12), expected)
    assert_same(take(vg.batches(ds, 4, workers=train * 2), 12), expected)
    halves = take(vg.batches(ds, 4, microbatches=2), 12)
    assert_same([jax.tree.map(np.concatenate, batch) for batch in halves], expected)
    first, second = iter(vg.batches(ds, 4)), iter(vg.batches(ds, 4))
    for _ in range(7):
        next(first)
    second.set_state(json.loads(json.dumps(first.get_state())))
    assert_same([next(second), next(second)], expected[7:9])


def test_a_far_step_is_located_at_once(folder):
    assert sorted(seen(take(vg.batches(recipe(vg.open(folder)), 4, start_step=9 * 10**12), 9))) == list(range(27))


def test_a_state_of_other_buckets_is_refused():
    def iterator(buckets):
        return iter(vg.batches(vg.stream([{"x": x} for x in range(6)], [], buckets=buckets), 2))

    with pytest.raises(ValueError, match="buckets was"):
        iterator([0, 0, 0, 1, 1, 1]).set_state(iterator([0, 1, 0, 1, 0, 1]).get_state())


def test_any_stream_can_have_buckets_and_a_rare_one_is_not_odd():
    lengths = [3] * 60 + [5]
    records = [{"tokens": np.arange(length)} for length in lengths]
    batches = take(vg.batches(vg.stream(records, [], buckets=lengths), 8, epochs=1))
    assert collections.Counter(batch["tokens"].shape for batch in batches) == {(8, 3): 8, (8, 5): 1}


def test_held_out_pictures_stay_out(tmp_path):
    names = {f"{'val' if i % 3 else 'train'}/a/{i:02}.png": files()[f"{i:02}.png"] for i in range(12)}
    source = vg.open(write_files(tmp_path, names))
    drawn = seen(take(vg.batches(recipe(source), 2, epochs=2)))
    assert sorted(source.name(index)[-6:] for index in drawn) == [f"{i:02}.png" for i in (0, 0, 3, 3, 6, 6, 9, 9)]


def test_a_finite_slice_is_one_pass(folder):
    assert sorted(seen(take(vg.batches(recipe(vg.open(folder), train=False)[3:20:2], 4)))) == list(range(3, 20, 2))


@pytest.mark.parametrize("train", [True, False])
def test_bad_pictures_are_replaced_in_their_batchs_shape(tmp_path, train):
    panorama, square = (SIZES.index(size) for size in ((20, 150), (50, 56)))
    damaged = {f"{i:02}.png": files()[f"{i:02}.png"][:200] for i in (panorama, square)} | {"00.png": b"no picture"}
    ds = recipe(vg.open(write_files(tmp_path, files() | damaged)), train=train)
    with pytest.raises(vg.DataError, match=r"00\.png"):
        vg.batches(ds, 4)
    batches = on_hosts(ds, 4, 1, epochs=1, on_error="replace")
    assert_same(on_hosts(ds, 4, 4, epochs=1, on_error="replace"), batches)
    assert set(seen(batches)) == set(range(27)) - {0, panorama, square}
    assert len(seen(batches)) == (27 if train else 24)
    for batch in batches:
        shapes = {nearest(SIZES[index]) for index in seen([batch])}
        assert batch["image"].shape[1:3] in (*shapes, (8, 64))
        assert len(shapes) <= 1


@pytest.mark.parametrize(
    "change",
    [
        lambda ds: vg.mix([ds, ds], [1, 1]),
        lambda ds: ds[:20].shuffle(),
        lambda ds: ds[5:],
        lambda ds: vg.repeated_augmentation(ds, 4, 2),
        lambda ds: grain.MapDataset.concatenate([ds[:4], ds[:4]]),
    ],
)
def test_what_would_mix_shapes_is_refused(folder, change):
    with pytest.raises(ValueError, match="Buckets decide"):
        vg.batches(change(recipe(vg.open(folder))), 4)


def test_one_rectangle_is_a_centre_crop(folder):
    sample = vg.recipes.diffusion(vg.open(folder), (20, 30), train=False, normalize=None)[0]
    resized = np.asarray(PIL.ImageOps.cover(PIL.Image.open(folder / "00.png"), (30, 20)))
    left = (resized.shape[1] - 30) // 2
    assert difference(sample["image"], resized[:, left : left + 30]).max() <= 2


def test_mistakes_name_their_remedy(folder):
    for size in ([16, 24, 32], [16, 24]):
        with pytest.raises(ValueError, match="list of"):
            vg.recipes.diffusion(vg.open(folder), size)
    with pytest.raises(ValueError, match="its own 'original_size'"):
        recipe(vg.open(folder), keep="original_size")
    with pytest.raises(TypeError, match=r"vg\.open"):
        recipe(str(folder))
    with pytest.raises(ValueError, match="readable `image`"):
        recipe([{"jpg": files()["00.png"]}])
    assert recipe({"image": np.stack([texture(20, 44)] * 2)})[0]["image"].shape == (16, 32, 3)


def test_real_photos():
    source, shapes = vg.open(real("photos"), split="all"), [(48, 80), (56, 72), (64, 64), (72, 56), (80, 48)]
    batches = take(vg.batches(vg.recipes.diffusion(source, shapes, train=False), 16))
    assert sorted(seen(batches)) == list(range(len(source)))
    for batch in batches:
        for index in seen([batch]):
            with PIL.Image.open(real("photos") / source.name(index)) as picture:
                assert nearest(PIL.ImageOps.exif_transpose(picture).size[::-1], shapes) == batch["image"].shape[1:3]


def pooled(batch):
    rows, height, width, _ = batch["image"].shape
    return {"moments": batch["image"].reshape(rows, height // 8, 8, width // 8, 8, 3).mean(axis=(2, 4))}


def precompute(source, destination, function=pooled, **options):
    options = {"keep": "txt", "progress": False, "shard_size": 8} | options
    return vg.precompute(recipe(source, train=False), function, destination, 4, **options)


def assert_encodes(stored, source):
    ds = recipe(source, train=False)
    assert len(stored) == len(source)
    for index, record in enumerate(stored):
        sample = ds[index]
        np.testing.assert_allclose(record["moments"], pooled({"image": sample["image"][None]})["moments"][0], atol=1e-6)
        assert (record["txt"], stored.name(index)) == (source[index]["txt"], source.name(index))
        assert_same(*([{key: each[key] for key in ("original_size", "crop_top_left")}] for each in (record, sample)))


def test_one_call_encodes_all_buckets_and_latents_serves_them(folder, tmp_path):
    stored = precompute(source := vg.open(folder), tmp_path / "latents")
    assert_encodes(stored, source)
    assert main(["check", str(tmp_path / "latents")]) == 0
    again = vg.convert(stored, tmp_path / "again", "lmdb", workers=0)
    assert_encodes(again, source)
    number = T.Apply(lambda caption: int(caption.split()[1]), "txt")
    second = vg.recipes.latents(stored, train=False)
    second = vg.precompute(second, lambda batch: -batch["moments"], tmp_path / "second", 5, progress=False)
    assert [record["original_size"].tolist() for record in second] == list(map(list, SIZES))
    for each in (stored, again):
        batches = take(vg.batches(vg.recipes.latents(each, keep="txt", steps=[number], dtype="float16"), 3, epochs=1))
        assert sorted(seen(batches)) == list(range(27))
        for batch in batches:
            assert batch["txt"][batch["valid"]].tolist() == seen([batch])
            assert batch["moments"].dtype == np.float16
            assert {nearest(size) for size in batch["original_size"]} == {
                tuple(8 * np.array(batch["moments"].shape[1:3]))
            }


def test_mirrors_are_stored_and_a_bad_picture_takes_its_own_along(tmp_path):
    write_files(tmp_path / "in", files() | {"05.png": files()["05.png"][:200]})
    precompute(vg.open(tmp_path / "in", xflip=True), tmp_path / "out", on_error="skip")
    good = vg.open(vg.open(tmp_path / "in")[np.arange(27) != 5], xflip=True)
    assert_encodes(vg.open(tmp_path / "out", xflip=True), good)
    assert len(vg.open(tmp_path / "out")) == 26


def test_a_stopped_run_resumes_and_a_finished_one_is_recognised(folder, tmp_path):
    shapes = []

    def function(batch, most=100):
        shapes.append(batch["image"].shape)
        if len(shapes) > most:
            raise KeyboardInterrupt
        return pooled(batch)

    with pytest.raises(KeyboardInterrupt):
        precompute(source := vg.open(folder), tmp_path, lambda batch: function(batch, 3 + 5))
    shapes.clear()
    assert_encodes(precompute(source, tmp_path, function), source)
    assert len(shapes) == 3 + 5  # The probes, and all but two shards of two batches.
    assert_encodes(precompute(source, tmp_path), source)
    with pytest.raises(vg.DataError, match="another 'moments'"):
        precompute(source, tmp_path, lambda batch: {"moments": 2 * pooled(batch)["moments"]})


def test_a_caption_that_the_recipe_keeps_as_text_is_stored_unless_a_step_changed_it(folder, tmp_path):
    source, options = vg.open(folder), {"keep": "txt", "progress": False}
    assert_encodes(vg.precompute(recipe(source, train=False, keep="txt"), pooled, tmp_path / "a", 4, **options), source)
    changed = recipe(source, train=False, keep="txt", steps=[T.Apply(str.upper, "txt")])
    with pytest.raises(TypeError, match="only numbers"):
        vg.precompute(changed, pooled, tmp_path / "b", 4, **options)


@pytest.mark.parametrize("rng", [np.random.default_rng(0), jax.random.key(0)], ids=["numpy", "jax"])
def test_dropout_takes_whole_captions(rng):
    embeddings, tokens = np.ones((400, 7, 3), np.float32), np.tile(np.arange(10, 17), (400, 1))
    empty = [1, 2, 0, 0, 0, 0, 0]
    kept = np.asarray(T.drop_labels(embeddings, rng, 0.25)).mean(axis=(1, 2))
    assert set(kept.tolist()) == {0, 1}
    assert 0.68 < kept.mean() < 0.82
    rows = np.asarray(T.drop_labels(tokens, rng, 0.25, null_label=empty)).tolist()
    assert {tuple(row) for row in rows} == {tuple(empty), tuple(range(10, 17))}
    if isinstance(rng, jax.Array):
        assert [row != empty for row in rows] == kept.astype(bool).tolist()
        inside = jax.jit(lambda tokens, null: T.drop_labels(tokens, rng, 0.25, null_label=null))(
            tokens, np.array(empty)
        )
        assert inside.tolist() == rows
    halves = np.asarray(T.drop_labels(embeddings.reshape(2, 200, 7, 3), rng, 0.25, batch_axes=2)).mean(axis=(2, 3))
    assert [set(half) for half in halves.tolist()] == [{0, 1}] * 2


def test_a_step_drops_a_caption_with_its_embedding_and_tokens():
    record = {"caption": "a cat", "embedding": np.ones((7, 3), np.float32), "tokens": np.arange(1, 4)}
    ds = vg.stream([record], [T.DropLabel(0.5, field=list(record), null_label={"tokens": [9, 0, 0]})])
    outcomes = {(s["caption"], float(s["embedding"].mean()), *s["tokens"].tolist()) for s in ds[:40]}
    assert outcomes == {("a cat", 1, 1, 2, 3), ("", 0, 9, 0, 0)}
    several = {"captions": ["a cat", "a dog"], "per_view": np.array(["a", "b"]), "label": 3}
    dropped = vg.stream([several], [T.DropLabel(1, field=list(several), null_label=9)])[0]
    assert (dropped["captions"], dropped["per_view"].tolist(), dropped["label"]) == (["", ""], ["", ""], 9)
    with pytest.raises(ValueError, match="null_label"):
        vg.stream([record], [T.DropLabel(0, field="tokens")])[0]
