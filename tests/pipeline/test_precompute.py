import itertools
import shutil
from concurrent.futures import ThreadPoolExecutor

import grain
import jax
import numpy as np
import PIL.Image
import pytest

import viewgrain as vg
from support import FORMATS, assert_same, encode, read_files, samples, take, texture, write_files
from viewgrain import transforms as T
from viewgrain.conversion import destination


def pooled(batch):
    images = batch["image"]
    return {"moments": images.reshape(len(images), 4, 4, 4, 4, 3).mean(axis=(2, 4))[..., :2].astype("bfloat16")}


def photos(folder, **options):
    return vg.recipes.diffusion(vg.open(folder, **options), 16, train=False)


def precompute(ds, function, folder, batch_size=4, **options):
    return vg.precompute(ds, function, folder, batch_size, **{"progress": False, "shard_size": 8} | options)


def expected_of(ds):
    return np.concatenate([pooled(batch)["moments"][batch["valid"]] for batch in vg.batches(ds, 5)])


@pytest.fixture
def with_splits(pictures, tmp_path):
    for split in ("train", "val"):
        shutil.copytree(pictures, tmp_path / "photos" / split)
    return tmp_path / "photos"


@pytest.mark.parametrize("format", FORMATS)
def test_rows_are_stored_with_what_the_source_knew(with_splits, tmp_path, format):
    source, ds = vg.open(with_splits), photos(with_splits, split="all")
    stored = precompute(photos(with_splits), pooled, tmp_path / "out", format=format)
    np.testing.assert_array_equal([view["moments"] for view in stored], expected_of(ds), strict=True)
    assert [stored.name(i) for i in range(len(stored))] == [source.name(i) for i in range(46)]
    assert (stored.class_names, stored.splits) == (source.class_names, source.splits)
    assert stored.labels.tolist() == source.labels.tolist() == [view["label"] for view in stored]

    assert {int(sample["index"]) for sample in vg.recipes.latents(stored)[:46]} == set(range(23))
    with pytest.raises(ValueError, match="would mix training and held-out"):
        precompute(photos(with_splits).shuffle(0), pooled, tmp_path / "shuffled")

    steps = [T.SampleMoments(), T.DropLabel(1, null_label=3)]
    ds = vg.recipes.latents(vg.open(tmp_path / "out", split="val"), channels_first=True, steps=steps)
    (batch,) = take(vg.batches(ds, 6), 1)
    assert (batch["latent"].shape, batch["label"].tolist()) == ((6, 1, 4, 4), [3] * 6)


def test_a_jitted_encoder_on_several_devices_and_a_progress_bar(pictures, tmp_path, capsys):
    sharding = jax.NamedSharding(jax.make_mesh((4,), ("data",)), jax.P("data"))
    encoder = jax.jit(lambda batch: batch["image"][:, ::4, ::4].astype("bfloat16"))
    stored = vg.precompute(photos(pictures), encoder, tmp_path / "out", 8, sharding=sharding)
    assert "23/23" in capsys.readouterr().err
    (batch,) = vg.batches(vg.recipes.latents(stored, train=False), 23)
    (images,) = vg.batches(photos(pictures), 23)
    np.testing.assert_array_equal(batch["latent"], images["image"][:, ::4, ::4].astype("bfloat16"), strict=True)
    for format in ("lmdb", "tfds"):
        assert_same(samples(vg.convert(stored, tmp_path / format, format, workers=0)), samples(stored))


def test_groups_a_slice_and_a_plain_dataset(scenes, tmp_path):
    source = vg.open(scenes)
    ds = vg.stream(source, [T.Resize(16), T.Render("image")], train=False)[10::5].map(dict)
    stored = precompute(ds, pooled, tmp_path / "views")
    assert (stored.groups.tolist(), stored.group_names) == (source.groups[10::5].tolist(), source.group_names)
    assert stored.name(1) == source.name(15)
    memory = np.empty(4)
    plain = precompute(grain.MapDataset.range(9), lambda b: np.square(b["data"], memory), tmp_path / "squares")
    assert [view["latent"] for view in plain] == [number**2 for number in range(9)]


def test_mirrors_serve_xflip_and_the_picture_stays_beside_its_latent(with_splits, tmp_path):
    ds = vg.recipes.diffusion(vg.open(with_splits, xflip=True), 16, train=False, channels_first=True)
    turned = lambda batch: pooled({"image": batch["image"].transpose(0, 2, 3, 1)})  # noqa: E731
    assert len(precompute(ds, turned, tmp_path / "out", keep="image")) == 46
    vg.convert(tmp_path / "out", tmp_path / "again", "lmdb", workers=0)
    expected = photos(with_splits, split="val", xflip=True)
    for name in ("out", "again"):
        source = vg.open(tmp_path / name, split="val", xflip=True)
        (batch,) = vg.batches(vg.recipes.latents(source, train=False, keep="image"), 46)
        np.testing.assert_array_equal(batch["moments"], expected_of(expected))
        np.testing.assert_array_equal(T.normalize(batch["image"], "[-1,1]"), [each["image"] for each in expected])
    assert "image" not in vg.recipes.latents(source)[0]
    assert len(vg.convert(source, tmp_path / "flat", workers=0)) == 46

    precompute(photos(with_splits), pooled, tmp_path / "plain", keep="image")
    with pytest.raises(ValueError, match="needs stored mirrors"):
        vg.open(tmp_path / "plain", xflip=True)


def test_a_caption_is_kept_from_the_source(tmp_path):
    records = [vg.View(image=vg.Image(texture(20, 30, n)), txt=f"picture {n}") for n in range(5)]
    ds = vg.recipes.diffusion(records, 16, train=False)
    assert precompute(ds, pooled, tmp_path / "out", keep="txt")[4]["txt"] == "picture 4"
    tokens = vg.recipes.classification(
        records, 16, train=False, keep="txt", steps=[T.Apply(lambda t: {"n": len(t)}, "txt")]
    )
    assert precompute(tokens, pooled, tmp_path / "tokens", keep="txt")[4]["txt/n"] == 9
    with pytest.raises(KeyError, match="no field 'caption'"):
        precompute(ds, pooled, tmp_path / "other", keep="caption")


def test_bad_records_raise_or_are_left_out(pictures, tmp_path):
    folder = write_files(shutil.copytree(pictures, tmp_path / "photos"), {"bee/04.jpeg": b"\xff\xd8"})
    with pytest.raises(vg.DataError, match=r"04\.jpeg"):
        precompute(photos(folder, xflip=True), pooled, tmp_path / "out")
    stored = precompute(photos(folder, xflip=True), pooled, tmp_path / "out", on_error="skip")
    (folder / "bee/04.jpeg").unlink()
    assert stored.labels.tolist() == vg.open(folder).labels.tolist()
    both = vg.open(tmp_path / "out", xflip=True)
    np.testing.assert_array_equal([view["moments"] for view in both], expected_of(photos(folder, xflip=True)))


class Stop(Exception):
    pass


def counting(calls, stop_at=None):
    def function(batch):
        calls.append(int(batch["index"][0]))
        if calls[-1] == stop_at:
            raise Stop
        return pooled(batch)

    return function


def test_finished_work_is_kept_unless_it_is_damaged_or_anothers(with_splits, tmp_path):
    ds, out, calls = photos(with_splits, split="all"), tmp_path / "out", []
    with pytest.raises(Stop):
        precompute(ds, counting([], 28), out)
    with pytest.raises(vg.DataError, match="did not finish"):
        vg.open(out)
    other = lambda batch: {"moments": -pooled(batch)["moments"]}  # noqa: E731
    with pytest.raises(vg.DataError, match="unfinished work with other"):
        precompute(ds, other, out)
    next(out.glob(".unfinished/shard-00001-*")).write_bytes(b"lost")
    precompute(ds, counting(calls), out)
    assert calls == [0, 20, 44, 8, 12, *range(24, 46, 4)]
    precompute(ds, pooled, tmp_path / "unbroken")
    assert read_files(out) == read_files(tmp_path / "unbroken")

    precompute(ds, counting(calls := []), out)
    assert calls == [0, 20, 44]
    with pytest.raises(vg.DataError, match="already here"):
        precompute(ds, other, out)
    assert precompute(ds, other, out, overwrite=True)[3]["moments"].tolist() == (-expected_of(ds)[3]).tolist()


@pytest.mark.parametrize(
    "function",
    [
        lambda batch, k: batch["label"] * k,
        lambda batch, k: np.pad(batch["label"][:, None] + k, ((0, 0), (0, 76))),
        lambda batch, k: np.stack([batch["image"] * (1 + k / 10), batch["image"] / 9 - 18], -1),
    ],
    ids=["equal at the start", "mostly padding", "beside larger values"],
)
def test_another_function_is_told_apart_and_rounding_is_not(pictures, tmp_path, function):
    precompute(photos(pictures), lambda batch: function(batch, 1), tmp_path / "out")
    with pytest.raises(vg.DataError, match="from other data, settings or results"):
        precompute(photos(pictures), lambda batch: function(batch, 2), tmp_path / "out")

    def rounded(batch):  # As float32 sums differ with their order.
        return function(batch | {"image": np.nextafter(batch["image"], np.float32(9))}, 1)

    assert len(precompute(photos(pictures), rounded, tmp_path / "out")) == 23


def test_the_kept_picture_is_what_the_function_was_given_or_an_error(pictures, tmp_path, caplog):
    def spoiling(batch):
        batch["image"] *= 0
        return batch["label"]

    plain = vg.recipes.classification(vg.open(pictures, xflip=True), 16, train=False)
    ds = plain.map(T.Normalize("imagenet")).map(T.ChannelsFirst())
    stored = precompute(ds, spoiling, tmp_path / "out", keep="image")
    sample = vg.recipes.latents(stored, train=False, keep="image", channels_first=True)[5]
    np.testing.assert_array_equal(sample["image"], plain[5]["image"].transpose(2, 0, 1), strict=True)
    with pytest.raises(ValueError, match="cannot recover"):
        precompute(ds.map(T.Apply(np.square, "image")), spoiling, tmp_path / "other", keep="image")
    precompute(plain.shuffle(0), spoiling, tmp_path / "shuffled")
    assert "will not carry over" in caplog.text
    with pytest.raises(ValueError, match="pictures alone"):
        vg.open(tmp_path / "out/shard-*", xflip=True)


def test_a_part_of_a_mirrored_source_keeps_its_mirrors(pictures, tmp_path):
    both = vg.open(pictures, xflip=True, cache="encoded")
    precompute(ds := vg.recipes.diffusion(both[both.labels == 1], 16, train=False), pooled, tmp_path / "out")
    np.testing.assert_array_equal([view["moments"] for view in vg.open(tmp_path / "out", xflip=True)], expected_of(ds))


def test_a_stop_while_publishing_loses_nothing(pictures, tmp_path, monkeypatch):
    def flush(path):
        if path.is_dir():
            raise Stop

    with monkeypatch.context() as patch, pytest.raises(Stop):  # noqa: PT012
        patch.setattr(destination, "flush", flush)
        precompute(photos(pictures), pooled, tmp_path / "out")
    assert len(precompute(photos(pictures), counting(calls := []), tmp_path / "out")) == 23
    assert calls == [0, 8, 20]


def test_more_hosts_than_shards(pictures, tmp_path):
    with ThreadPoolExecutor(5) as pool:
        runs = [pool.submit(precompute, photos(pictures), pooled, tmp_path / "all", shard=(n, 5)) for n in range(5)]
    assert [len(run.result()) for run in runs] == [23] * 5
    precompute(photos(pictures), pooled, tmp_path / "one")
    assert read_files(tmp_path / "one").items() <= read_files(tmp_path / "all").items()


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda batch: batch["image"].mean(), {}, r"array of 4 rows.*float32 \(\)"),
        (lambda batch: (batch["image"],) * 4, {}, "tuple"),
        (lambda batch: None, {}, "NoneType"),
        (pooled, {"overwrite": True, "shard": (0, 2)}, "Several hosts"),
        (pooled, {"format": "tfds"}, "format must be"),
    ],
)
def test_mistakes_leave_nothing_behind(pictures, tmp_path, function, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        precompute(photos(pictures), function, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_any_iterable_converts(tmp_path):
    records = [{"image": vg.Image(encode(texture(20, 30, n), "JPEG")), "label": n % 2} for n in range(5)]
    for split in ("train", "val"):
        vg.convert(iter(records), tmp_path / "data" / split, class_names=["no", "yes"], split=split, workers=0)
    source = vg.open(tmp_path / "data", split="val")
    assert (source.class_names, source.labels.tolist()) == (("no", "yes"), [0, 1, 0, 1, 0])
    assert_same(samples(source), samples(map(vg.View, records)))
    assert len(vg.convert(itertools.cycle(records), tmp_path / "some", limit=7, shard_size=4, workers=1)) == 7
    assert len(vg.convert(grain.MapDataset.source(records).to_iter_dataset(), tmp_path / "grain", workers=0)) == 5
    with pytest.raises(ValueError, match="the label 1, and class_names has 1"):
        vg.convert(iter(records), tmp_path / "bad", class_names=["one"], workers=0)
    pixels = texture(20, 30)
    foreign = (
        {"image": each, "label": jax.numpy.int32(1)} for each in (pixels, encode(pixels), PIL.Image.fromarray(pixels))
    )
    source = vg.convert(foreign, tmp_path / "foreign", workers=0)
    assert all(isinstance(view["image"], vg.Image) for view in source)
    assert_same(samples(source), [{"image": pixels, "label": np.int32(1)}] * 3)
    data = bytearray(records[0]["image"].data)
    with pytest.raises(vg.DataError, match="record 0"):
        vg.convert(iter([{"image": vg.Image(data[:-200])}]), tmp_path / "cut", workers=0)


def test_what_is_endless_is_refused_at_once(pictures, tmp_path):
    ds, finite = vg.recipes.classification(vg.open(pictures)), grain.MapDataset.range(3).to_iter_dataset()
    endless = [
        ds,
        ds[5:],
        ds.to_iter_dataset().map(dict),
        vg.batches(ds, 2),
        itertools.repeat({}),
        itertools.cycle([{}]),
    ]
    for each in [*endless, iter(ds), iter(vg.batches(ds, 2).map(dict)), grain.experimental.RepeatIterDataset(finite)]:
        with pytest.raises(ValueError, match="endless"):
            vg.convert(each, tmp_path / "out")
    with pytest.raises(ValueError, match="endless"):
        precompute(ds, pooled, tmp_path / "out")
    assert not (tmp_path / "out").exists()
