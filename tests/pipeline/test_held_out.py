"""Where no split is named, training sees no held-out record, and evaluation no training record."""

import gzip
import json

import grain
import numpy as np
import object_data
import pytest

import rooms
import viewgrain as vg
from examples import write_hdf5, write_tar, write_zip
from support import assert_same, encode, real, take, texture, write_files
from viewgrain import transforms as T
from viewgrain.grain_sources import Source
from viewgrain.grain_sources.layouts.objects import multi_object

PNGS = [encode(texture(12, 20, seed)) for seed in range(18)]
SPLITS = ["test", "train", "train", "val", "train", "train"] * 3
IN_FOLDERS = {f"{split}/{'ab'[i % 2]}/{i:02}.png": PNGS[i] for i, split in enumerate(SPLITS)}
FLAT = {f"images/{'ab'[i % 2]}/{i:02}.png": png for i, png in enumerate(PNGS)}
JGZ = "apple/frame_annotations.jgz"
TRAINING = {i for i, split in enumerate(SPLITS) if split == "train"}


def listed(**lists):
    return FLAT | {
        f"meta/{name}.txt": "\n".join(f"{'ab'[i % 2]}/{i:02}" for i, split in enumerate(SPLITS) if split in splits)
        for name, splits in lists.items()
    }


def shards(root):
    for split in dict.fromkeys(SPLITS):
        write_tar(root / f"{split}-0.tar", {f"{i}.png": PNGS[i] for i in range(18) if SPLITS[i] == split})
    return root


def columns(root):
    def rows(split):
        return np.stack([texture(12, 20, i) for i in range(18) if SPLITS[i] == split])

    return write_hdf5(root / "a.h5", {f"x_{split}": rows(split) for split in dict.fromkeys(SPLITS)})


FORMS = {
    "folders": lambda root: write_files(root, IN_FOLDERS),
    "zip": lambda root: write_zip(root / "a.zip", IN_FOLDERS),
    "lists": lambda root: write_files(root, listed(train=["train"], val=["val"], test=["test"])),
    "lists with trainval": lambda root: write_files(root, listed(train=["train"], trainval=["train", "val"])),
    "a held-out list alone": lambda root: write_files(root, listed(test=["val", "test"])),
    "a training list alone": lambda root: write_files(root, listed(train=["train"])),
    "a list with labels": lambda root: write_files(
        root, FLAT | {"meta/test.txt": "\n".join(f"{i:02} 1 1" for i in range(18) if i not in TRAINING)}
    ),
    "trainval and testset": lambda root: write_files(
        root, {f"{'trainval' if i in TRAINING else 'testset'}/{'ab'[i % 2]}/{i}.png": PNGS[i] for i in range(18)}
    ),
    "shards": shards,
    "columns": columns,
    "converted": lambda root: vg.convert(write_files(root / "a", IN_FOLDERS), root / "b", workers=0).folder,
}


def shown(images):
    return {next(i for i in range(18) if np.array_equal(image, texture(12, 20, i))) for image in images}


def drawn(ds, count=60):
    return [int(ds[position]["index"]) for position in range(count)]


@pytest.mark.parametrize("form", FORMS)
def test_training_draws_the_training_records_and_evaluation_is_refused(form, tmp_path, caplog):
    source = vg.open(path := FORMS[form](tmp_path))
    caplog.clear()
    batches = vg.batches(vg.stream(source, [T.Render()]).map(dict), 12, workers=0, epochs=1)
    (batch,) = take(batches)
    assert shown(batch["image"]) == TRAINING
    assert shown(T.Render().map(source[index])["image"] for index in batch["index"]) == TRAINING
    assert ["12 of 18 records" in message for message in caplog.messages] == [True]

    one_pass = vg.stream(source, [T.Render()], train=False)
    for ds in (one_pass, one_pass.map(dict)[:4], vg.mix([one_pass.repeat()], [1])):
        with pytest.raises(ValueError, match=f"{next(iter(source.splits))}.*split='all'"):
            vg.batches(ds, 6)
    for train in (True, False):
        caplog.clear()
        (batch,) = take(vg.batches(vg.stream(vg.open(path, split="all"), [T.Render()], train=train), 18), 1)
        assert (shown(batch["image"]), caplog.text.count("Training draws")) == (set(range(18)), 0)


@pytest.fixture
def folders(tmp_path):
    return write_files(tmp_path / "data", IN_FOLDERS)


def test_the_stream_is_that_of_the_training_split(folders):
    unnamed, named = (vg.open(folders, split=split, xflip=True) for split in (None, "train"))
    batches = [take(vg.batches(vg.recipes.classification(each, 8), 8), 4) for each in (unnamed, named)]
    for source, each in zip((unnamed, named), batches, strict=True):
        for batch in each:
            batch["index"] = [source.name(index) for index in batch["index"]]
    assert_same(*batches)


def test_every_order_leaves_held_out_records_out(folders, tmp_path):
    source = vg.convert(folders, tmp_path / "out", shard_size=2, workers=0)
    plain, training = vg.stream(source, []), set(source.splits["train"][0])
    for ds in (
        vg.shard_local(plain, 4, lanes=2),
        vg.repeated_augmentation(plain, 4, 2),
        vg.repeated_augmentation(vg.shard_local(plain, 4), 4, 2),
        vg.stream(source, [], order=vg.repeat_factors(source, 0.9)),
        vg.stream(source, [], order=np.arange(18).repeat(2)),
    ):
        assert set(drawn(ds, 200)) == training
    with pytest.raises(ValueError, match="Every chosen record is held out"):
        vg.stream(source, [], order=[0, 1])
    assert take(vg.batches(vg.stream(source, [T.Render()], train=False, order=[1, 0]), 2))[0]["valid"].all()


def test_a_replacement_is_a_training_record(folders):
    for name in ("train/b/01.png", "train/a/02.png", "train/a/04.png"):
        (folders / name).write_bytes(PNGS[0][:60])
    batches = take(vg.batches(vg.stream(vg.open(folders), [T.Render()]), 12, on_error="replace"), 10)
    assert set().union(*(shown(batch["image"]) for batch in batches)) == TRAINING - {1, 2, 4}


def test_subsets_keep_the_rule_and_a_named_split_lifts_it(folders):
    source = vg.open(folders)
    for part in (source[source.labels == 1], vg.open(folders, split="[:90%]"), vg.open(folders, cache="encoded")):
        assert {part.name(index).split("/")[0] for index in drawn(vg.stream(part, []))} == {"train"}
    for split, names in (
        (["train", "val"], {"train", "val"}),
        ("val", {"val"}),
        ("ALL[:50%]", {"test", "train"}),
    ):
        part = vg.open(folders, split=split)[1:]
        assert {part.name(index).split("/")[0] for index in drawn(vg.stream(part, []))} == names


def test_a_subset_of_one_kind_is_no_way_around(folders):
    source = vg.open(folders)
    for part in (vg.open(folders, first=2), source[:9][:3], vg.open(folders, split="[:10%]", xflip=True)):
        with pytest.raises(ValueError, match=r"Every chosen record is held out.*'test'"):
            vg.stream(part, [])
        assert take(vg.batches(vg.stream(part, [T.Render()], train=False), 2))
    assert set(drawn(vg.stream(source[3:9], []))) == set(range(6))
    with pytest.raises(ValueError, match="evaluate on training records"):
        vg.batches(vg.stream(source[3:9], [], train=False), 2)


def test_grain_between_the_source_and_the_stream_is_no_way_around(folders, tmp_path):
    source = vg.open(folders)
    plain = grain.MapDataset.source(source)
    for number, wrapped in enumerate([plain.map(vg.View), vg.stream(source, [T.Select("image")], train=False)[::-1]]):
        assert shown(take(vg.batches(vg.stream(wrapped, [T.Render()]), 24), 1)[0]["image"]) == TRAINING
        with pytest.raises(ValueError, match="split='all'"):
            vg.batches(vg.stream(wrapped, [T.Render()], train=False), 2)
        folder = tmp_path / str(number)
        stored = vg.precompute(wrapped.map(T.Render()), lambda batch: batch["image"], folder, 4, progress=False)
        assert shown(stored[index]["latent"] for index in drawn(vg.stream(stored, []))) == TRAINING
    for use in (lambda: vg.stream(plain.shuffle(0), []), lambda: vg.batches(plain.shuffle(0).repeat(), 2)):
        with pytest.raises(ValueError, match="mix training and held-out"):
            use()


def test_holdout_makes_splits_that_nobody_has_named_and_keeps_the_official_ones(scenes):
    part = vg.open(vg.open(scenes, holdout=2, split="train"), holdout=3)
    assert set(drawn(vg.stream(part, []))) == {index for index in range(18) if index % 3}
    again = vg.open(vg.open(scenes, holdout=2), holdout=3)
    assert set(drawn(vg.stream(again, []))) == {index for index in range(36) if index % 2 and index % 3}


def test_a_damaged_first_file_does_not_stop_xflip(folders):
    (folders / "test/a/00.png").write_bytes(b"no picture")
    assert len(vg.open(folders, xflip=True)) == 36


def test_convert_and_precompute_take_everything_and_keep_the_splits(folders, tmp_path):
    ds = vg.recipes.classification(vg.open(folders), 8, train=False)
    stored = vg.precompute(ds, lambda batch: batch["image"][:, 0], tmp_path / "out", 4, progress=False)
    assert len(stored) == 18
    assert {stored.name(index).split("/")[0] for index in drawn(vg.recipes.latents(stored))} == {"train"}


def test_a_converted_stream_keeps_the_splits(folders, tmp_path):
    ds = vg.stream(vg.open(folders), [], train=False)
    converted = vg.convert(ds.map(dict)[::-1], tmp_path / "out", workers=0)
    assert len(converted) == 18
    assert shown(take(vg.batches(vg.stream(converted, [T.Render()]), 24), 1)[0]["image"]) == TRAINING
    with pytest.raises(ValueError, match="mix training and held-out"):
        vg.convert(ds.shuffle(0), tmp_path / "shuffled", workers=0)


def test_a_source_of_ones_own():
    class Own(Source):
        def __init__(self):
            self.splits = {"train": [range(0, 9, 2)], "val": [range(1, 9, 2)]}

        def __len__(self):
            return 9

        def read(self, index):
            return vg.View(x=index)

    assert set(drawn(vg.stream(Own(), []))) == {0, 2, 4, 6, 8}
    assert set(drawn(vg.stream(vg.open(Own(), split="all"), []))) == set(range(9))
    assert [view["x"] for view in vg.open(Own(), split="val")] == [1, 3, 5, 7]
    assert len(vg.open({"x": np.zeros((5, 2))}, split="all")) == 5


@pytest.mark.parametrize("names", [("training", "validation"), ("Train", "Valid"), ("train2017", "val2017")])
def test_a_split_is_found_by_its_usual_name(tmp_path, names):
    files = {f"{names[i % 3 == 0]}/{'ab'[i % 2]}/{i}.png": PNGS[i] for i in range(9)}
    root = write_files(tmp_path, files)
    assert [len(vg.open(root, split=split)) for split in ("train", "val", "train[:50%]+val")] == [6, 3, 6]
    assert len(set(drawn(vg.stream(vg.open(root), [])))) == 6
    with pytest.raises(vg.DataError, match=f"no split 'trian'.*{names[0]}.*{names[1]}"):
        vg.open(root, split="trian")


def partners(ds, count=150):
    for position in range(count):
        sample = ds[position]
        views = [*sample["context"], *sample["target"]] if "context" in sample else [sample["input"], sample["novel"]]
        yield from (int(view["index"]) for view in views if view is not None)


def test_the_partners_of_a_training_view_are_training_views(scenes):
    source = vg.open(scenes, holdout=3)
    training = {index for index in range(36) if index % 3}
    redrawn = T.SampleViews(source, 2, 0, gap=(10, 11), fewest=2, redraw=True)
    for step in (T.PairViews(source), T.SampleViews(source, 2, 2), T.SampleViews(source, 2, 1, gap=4)):
        assert set(partners(vg.stream(source, [step]))) == training
    assert set(partners(vg.stream(source, [redrawn]))) == {1, 11, 13, 23, 25, 35}
    assert set(drawn(vg.stream(source, [], order=vg.by_scene(source)), 300)) == training
    everything = vg.open(scenes, holdout=3, split="all")
    assert set(partners(vg.stream(everything, [T.PairViews(everything)]))) == set(range(36))


def test_a_redrawn_set_comes_from_no_held_out_scene(tmp_path):
    files = rooms.scannet("scans/a") | rooms.scannet("scans/b", rooms.film(count=1)) | rooms.scannet("scans/c")
    source = vg.open(write_files(tmp_path, files | {"scannetv2_train.txt": "a\nb", "scannetv2_val.txt": "c"}))
    ds = vg.stream(source, [T.SampleViews(source, 2, 0, fewest=2, redraw=True)])
    assert {source.name(index).split("/")[1] for index in partners(ds, 70)} == {"a"}


def test_real_llff_keeps_every_eighth_view_out():
    source = vg.open(real("llff"))
    assert set(drawn(vg.stream(source, []), len(source))) == {index for index in range(len(source)) if index % 8}


def test_bop(poses):
    source = vg.open(poses)
    for options in ({}, {"preset": "ycbv", "repeat_threshold": 2}):
        ds = vg.recipes.pose(source, size=8, output_size=8, **options)
        assert {source.name(index).split("/")[0] for index in drawn(ds, 30)} == {"train"}
    with pytest.raises(ValueError, match=r"'test'.*'train'"):
        vg.batches(vg.recipes.pose(source, train=False), 2)
    assert [len(vg.open(poses, split=split)) for split in ("all", "training")] == [len(source), 16]


def test_multi_object_counts(tmp_path, monkeypatch):
    path = object_data.write_port_file(tmp_path / "tetrominoes.hdf5", object_data.scenes("tetrominoes_train", 12))

    def trained_on(path, **options):
        ds = vg.recipes.objects(vg.open(path, **options))
        return {int(ds[position]["image_id"]) for position in range(24)}

    assert (trained_on(path), trained_on(path, ttv=(5, 2, 3))) == (set(range(12)), set(range(5)))
    monkeypatch.setattr(multi_object, "_USUAL_COUNTS", (7, 2, 2))
    vg.convert(path, converted := tmp_path / "out", workers=0)
    for each in (path, converted):
        assert (trained_on(each), trained_on(each, split="all")) == (set(range(7)), set(range(12)))
        assert trained_on(each, ttv=(4, 1, 1)) == set(range(4))
        assert trained_on(vg.open(each), split="test", ttv=(4, 1, 1)) == {4}
        with pytest.raises(ValueError, match=r"'train'.*'test'.*'val'"):
            vg.batches(vg.recipes.objects(vg.open(each), train=False), 2)


def test_a_split_that_shares_records_with_training_is_not_served(tmp_path):
    root = write_files(tmp_path / "lists", listed(train=["train", "val"], val=["val"], test=["test"]))
    with pytest.raises(vg.DataError, match=r"'val' is not held out: 3 of its 3 .*also in 'train'"):
        vg.open(root, split="val[:2]")
    assert len(vg.open(root, split="test")) == 3

    root = write_files(tmp_path / "trainval", listed(trainval=["train", "val"], val=["val"], test=["val", "test"]))
    with pytest.raises(vg.DataError, match="also in 'trainval'"):
        vg.open(root, split="test")
    assert len(vg.open(root, split="val")) == 3

    def cameras(views):
        frames = [{"file_path": f"{i}.png", "transform_matrix": rooms.path()[i].tolist()} for i in views]
        return json.dumps({"camera_angle_x": 0.7, "frames": frames})

    files = {"transforms_train.json": cameras([0, 1, 2]), "transforms_test.json": cameras([3, 2])}
    root = write_files(tmp_path / "nerf", files | {f"{i}.png": PNGS[i] for i in range(4)})
    for path in (root, vg.convert(root, tmp_path / "out", workers=0).folder):
        with pytest.raises(vg.DataError, match=r"1 of its 2 records, such as '2\.png'"):
            vg.open(path, split="test")


def test_scenes_in_archives_of_their_own_may_name_their_files_alike(tmp_path):
    for scene, held_out in (("a", 0), ("b", 1)):
        frames = [{"file_path": f"{i}.png", "transform_matrix": rooms.path()[i].tolist()} for i in range(2)]
        cameras = json.dumps({"fl_x": 20, "test_frames": [frames.pop(held_out)], "frames": frames})
        write_zip(tmp_path / f"{scene}.zip", {"transforms.json": cameras, "0.png": PNGS[0], "1.png": PNGS[1]})
    assert len(vg.open(tmp_path, split="test")) == 2


def test_co3ds_default_list_names_the_one_with_held_out_sequences(tmp_path):
    def frames(sequence):
        return [[sequence, i, ""] for i in range(rooms.COUNT)]

    files = rooms.co3d(sequence="a") | rooms.co3d(sequence="b")
    both = [entry for name in "ab" for entry in json.loads(gzip.decompress(rooms.co3d(sequence=name)[JGZ]))]
    lists = {"train": {"train": frames("a"), "test": frames("a")}, "dev": {"train": frames("a"), "test": frames("b")}}
    files |= {f"apple/set_lists/set_lists_fewview_{name}.json": json.dumps(each) for name, each in lists.items()}
    root = write_files(tmp_path, files | {JGZ: rooms.jgz(both)})
    with pytest.raises(vg.DataError, match=r"not held out.*fewview_dev"):
        vg.open(root, split="test")
    assert vg.open(root, split="test", subset="fewview_dev").name(0).split("/")[-3] == "b"


def test_grains_own_endless_dataset_of_only_held_out_records_is_refused(tmp_path):
    root = write_files(tmp_path, IN_FOLDERS)
    first = grain.MapDataset.source(vg.open(root, first=2)).map(T.Render())  # `test` sorts before `train`.
    assert len(take(vg.batches(first, 2))) == 1
    with pytest.raises(ValueError, match="would train on held-out records"):
        vg.batches(first.shuffle(0).repeat(), 2)
    named = grain.MapDataset.source(vg.open(root, split="test", first=2)).map(T.Render())
    assert len(take(vg.batches(named.shuffle(0).repeat(), 2), 3)) == 3


@pytest.mark.parametrize("listed_in", ["val.txt", "train/val.txt", "train/sizes.csv"])
@pytest.mark.parametrize("has_masks", [False, True])
def test_a_list_holds_out_records_of_a_training_folder(tmp_path, listed_in, has_masks):
    folder = ["images"] * 8 if has_masks else list("ab") * 4
    files = {f"{'train' if i < 6 else 'test'}/{folder[i]}/p{i}.png": PNGS[i] for i in range(8)}
    if has_masks:
        files |= {name.replace("images", "masks"): encode(texture(12, 20, 0)[..., 0] // 128) for name in files}
    rows = "file,split\n" + "".join(f"p{i}.png,{'val' if i in (1, 4) else 'train'}\n" for i in range(6))
    root = write_files(tmp_path, files | {listed_in: rows if listed_in.endswith(".csv") else "p1.png\np4.png\n"})

    def numbers(split):
        source = vg.open(root, split=split)
        assert all(("mask" if has_masks else "label") in view for view in source)
        return sorted(int(source.name(i)[-5]) for i in range(len(source)))

    assert list(map(numbers, ["train", "val", "test"])) == [[0, 2, 3, 5], [1, 4], [6, 7]]
