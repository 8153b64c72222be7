"""A dataset opens with one record's label, caption or mask missing or odd, and that record alone is bad."""

import json
import logging
from pathlib import Path

import numpy as np
import PIL.Image
import pyarrow.parquet
import pytest

import viewgrain as vg
from examples import write_lmdb, write_tar
from support import encode, render, take, texture, write_files
from viewgrain import transforms as T
from viewgrain.checks.records import report
from viewgrain.drawing.show import sheet

N = 12
PHOTOS = {f"p{i:02}.png": encode(texture(20, 30, i)) for i in range(N)}
LABELS = [i % 3 for i in range(N)]
MASK = np.pad(np.full((8, 14), 255, np.uint8), ((2, 10), (5, 11)))


def photos(source, **options):
    return vg.recipes.classification(source, 8, train=False, **options)


def assert_only_bad(source, odd, capsys, recipe=photos, words="lacks 'label'"):
    batches = take(vg.batches(recipe(source), 4, workers=0, on_error="replace"))
    assert np.flatnonzero(~np.concatenate([batch["valid"] for batch in batches])).tolist() == [odd]
    with pytest.raises(vg.DataError, match=words):
        take(vg.batches(recipe(source), 4, workers=0))
    assert not report(source)
    said = capsys.readouterr().out
    assert f"record {odd}: " in said
    assert f"1 of {N} records are bad" in said


def but(values, odd, value):
    return [value if i == odd else each for i, each in enumerate(values)]


def csv(key="file_name", **columns):
    return "\n".join(",".join(map(str, row)) for row in [(key, *columns), *zip(PHOTOS, *columns.values(), strict=True)])


def jsonl(**columns):
    rows = zip(PHOTOS, *columns.values(), strict=True)
    return "\n".join(json.dumps(dict(zip(["file_name", *columns], row, strict=True))) for row in rows)


def parquet(path, count=N, **columns):
    images = {"image": list(PHOTOS.values())[:count]}
    pyarrow.parquet.write_table(pyarrow.table(images | columns), path, row_group_size=5)
    return path


def listing(labels):
    return json.dumps({"labels": [pair for pair in zip(PHOTOS, labels, strict=True) if pair[1] is not None]})


NAMES = ["abc"[label] for label in LABELS]


@pytest.mark.parametrize(
    ("name", "text", "odd"),
    [
        ("labels.csv", csv("image", label=but(LABELS, 0, "")), 0),
        ("labels.csv", csv("image", label=but(NAMES, 4, "")), 4),
        ("labels.csv", csv("image", label=but(NAMES, 4, 7)), 4),
        ("metadata.csv", csv(label=but(LABELS, 4, "")), 4),
        ("metadata.csv", csv(label=but(LABELS, 4, "unknown")), 4),
        ("metadata.jsonl", jsonl(label=but(LABELS, 4, None)), 4),
        ("metadata.jsonl", jsonl(label=but(NAMES, 0, None)), 0),
        ("dataset.json", listing(but(LABELS, 0, None)), 0),
    ],
    ids=range(8),
)
def test_a_table_that_lacks_one_label(tmp_path, capsys, caplog, name, text, odd):
    source = vg.open(write_files(tmp_path, PHOTOS | {name: text}))
    assert source.labels.tolist() == but(LABELS, odd, -1)
    assert f"1 picture(s) have no label in {name}, such as 'p{odd:02}.png'" in caplog.text
    assert_only_bad(source, odd, capsys)


def test_a_blank_label_that_only_its_line_places_is_refused(tmp_path):
    table = "label,size\n" + "\n".join(f"{label},1.5" for label in but(LABELS, 4, ""))
    with pytest.raises(vg.DataError, match="line 6: '' is not a label"):
        vg.open(write_files(tmp_path, PHOTOS | {"labels.csv": table}))


def test_a_missing_vector_or_camera(tmp_path, capsys):
    cameras = [[*np.eye(4).ravel(), i + 1, 0, 0.5, 0, 1, 0.5, 0, 0, 1] for i in range(N)]
    source = vg.open(write_files(tmp_path / "posed", PHOTOS | {"dataset.json": listing(but(cameras, 0, None))}))
    assert (list(source[0]), source[3]["label"][16], "camera" in source[3]) == (["image"], 4, True)

    files = {f"{split}/{name}": data for name, data in PHOTOS.items() for split in ("train", "val")}
    files |= {"train/metadata.csv": csv(a=[1] * N, b=[1] * N), "val/metadata.csv": csv(label=but("ab" * 6, 4, ""))}
    source = vg.open(write_files(tmp_path / "vectors", files), split="val")
    assert source[5]["label"].tolist() == [0, 1]
    assert_only_bad(source, 4, capsys)


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("y-5", None, "lacks 'label'"),
        ("y-0", "cat", "lacks 'label'"),
        ("z-0", None, "lacks 'moments'"),
        ("z-0", bytes(128), "z-0: it is not float32"),
    ],
)
def test_an_odd_key_among_latents(tmp_path, capsys, key, value, words):
    keys = {f"z-{i}": np.full((8, 4, 4), i, "f4").tobytes() for i in range(N)} | {"length": str(N)}
    keys |= {f"y-{i}": str(label) for i, label in enumerate(LABELS)} | {key: value}
    source = vg.open(write_lmdb(tmp_path / "db", {k: v for k, v in keys.items() if v is not None}))
    assert [(source[i]["moments"].max(), source[i]["label"]) for i in (4, 7)] == [(4, 1), (7, 1)]
    assert_only_bad(source, int(key[2:]), capsys, lambda each: vg.recipes.latents(each, train=False), words)


@pytest.mark.parametrize("field", ["label", "image"])
def test_a_missing_numbered_key(tmp_path, capsys, field):
    keys = {f"image-{i:03}": data for i, data in enumerate(PHOTOS.values())}
    keys |= {f"label-{i:03}": str(label) for i, label in enumerate(LABELS)}
    del keys[f"{field}-005"]
    source = vg.open(write_lmdb(tmp_path / "db", keys))
    assert (source[7]["image"].data, source[7]["label"]) == (PHOTOS["p07.png"], LABELS[7])
    assert_only_bad(source, 5, capsys, words=f"lacks '{field}'")


def test_an_empty_cell_of_text_is_an_absent_field_in_every_table(tmp_path, capsys):
    blank, null = ({"txt": but(["a cat"] * N, 4, empty), "label": LABELS} for empty in ("", None))
    for path in (
        write_files(tmp_path / "a", PHOTOS | {"metadata.csv": csv(**blank)}),
        write_files(tmp_path / "b", PHOTOS | {"metadata.jsonl": jsonl(**null)}),
        parquet(tmp_path / "c.parquet", **null),
    ):
        steps = [T.Apply(len, "txt")]
        assert_only_bad(vg.open(path), 4, capsys, lambda s, t=steps: photos(s, keep="txt", steps=t), "lacks 'txt'")


def test_a_caption_or_a_listed_mask_whose_file_is_absent(tmp_path, capsys):
    files = {f"images/{name}": data for name, data in PHOTOS.items()}
    files |= {f"captions/p{i:02}.txt": "a cat" for i in range(N) if i != 4}
    source, steps = vg.open(write_files(tmp_path / "a", files)), [T.Apply(len, "txt")]
    assert_only_bad(source, 4, capsys, lambda each: photos(each, keep="txt", steps=steps), "lacks 'txt'")

    files = PHOTOS | {f"m/{i}.png": encode(MASK) for i in range(N) if i != 4}
    files["metadata.csv"] = csv(mask_file_name=[f"m/{i}.png" for i in range(N)])
    source = vg.open(write_files(tmp_path / "b", files))
    assert_only_bad(source, 4, capsys, lambda each: photos(each, keep="mask"), "lacks 'mask'")


def test_masks_in_parquet_take_one_form(tmp_path):
    photo, white = texture(20, 30), np.full((20, 30, 3), 255, np.uint8)
    saved = [np.dstack([MASK] * 3), np.dstack([white, 0 * MASK]), np.dstack([photo, white[..., 0]]), MASK]
    masks = [encode(each) for each in [*saved, *[np.dstack([photo, MASK])] * 8]]
    served = [render(view)["mask"] for view in vg.open(parquet(tmp_path / "a.parquet", mask=masks))]
    np.testing.assert_array_equal(served, [MASK, 0 * MASK, white[..., 0], *[MASK] * 9])

    colours = np.dstack([MASK, 255 - MASK, MASK])
    source = vg.open(parquet(tmp_path / "b.parquet", mask=but([encode(colours)] * N, 0, encode(MASK))))
    np.testing.assert_array_equal(render(source[1])["mask"], colours)
    np.testing.assert_array_equal(render(source[0])["mask"], np.dstack([MASK] * 3))


@pytest.mark.parametrize(("odd", "usual"), [(["cat"], LABELS), ([1], NAMES)])
def test_a_parquet_shard_with_another_kind_of_label(tmp_path, capsys, caplog, odd, usual):
    parquet(tmp_path / "0.parquet", 1, label=odd)
    parquet(tmp_path / "1.parquet", N - 1, label=usual[1:])
    source = vg.open(tmp_path)
    assert source.labels.tolist() == but(LABELS, 0, -1)
    assert "0.parquet: its labels are" in caplog.text
    assert_only_bad(source, 0, capsys)


def test_a_webdataset_record_is_bad_only_for_what_the_steps_need(tmp_path, capsys):
    files = PHOTOS | {f"p{i:02}.cls": "1" for i in range(N) if i != 4}
    source = vg.open(write_tar(tmp_path / "a.tar", files))
    assert_only_bad(source, 4, capsys, words="p04.*lacks 'label'")
    for first in T.Select("image"), lambda view: view.replace(label=view.get("label", 0)):
        assert len(take(vg.batches(vg.stream(source, [first, T.Render()]), 4, workers=0), 6)) == 6


def test_no_other_picture_stands_in_for_a_missing_image(tmp_path, capsys):
    files = PHOTOS | {f"p{i:02}.edges.png": PHOTOS["p00.png"] for i in range(N)}
    del files["p04.png"]
    source = vg.open(write_tar(tmp_path / "a.tar", files), layout="webdataset")
    assert_only_bad(source, 4, capsys, words="lacks 'image'")


def test_check_finds_a_latent_of_another_shape_but_not_a_longer_list(capsys):
    views = [vg.View(moments=np.ones((4, 4, 8)), points=np.ones((1 + (i == 2), 2))) for i in range(N)]
    views[5] = views[5].replace(moments=np.ones((8, 8, 8)))
    source = vg.open(vg.grain_sources.wrappers.as_source(views))
    assert_only_bad(source, 5, capsys, lambda each: vg.recipes.latents(each, train=False), r"shape \(8, 8, 8\)")


def test_check_names_the_pictures_that_are_left_out(tmp_path, capsys):
    pairs = {f"train/images/{name}": data for name, data in PHOTOS.items()} | {"test/images/a.png": PHOTOS["p00.png"]}
    pairs |= {f"train/masks/{name}": encode(MASK) for name in PHOTOS if name != "p04.png"}
    table = csv("image", label=LABELS).replace("p04.png,1\n", "")
    for name, files in {"pairs": pairs, "table": PHOTOS | {"labels.csv": table}}.items():
        assert not report(vg.open(write_files(tmp_path / name, files)))
        said = capsys.readouterr().out
        assert "p04.png: it has no " in said
        assert "1 picture(s) are left out" in said
    assert report(vg.open(write_files(tmp_path / "one split", PHOTOS | {"train.csv": table})))
    few = {name: data for name, data in pairs.items() if "masks" not in name or name < "train/masks/p03"}
    assert report(vg.open(write_files(tmp_path / "few", few)))


@pytest.mark.parametrize("kind", ["photos", "renders", "poses"])
def test_a_sheet_passes_over_a_bad_record(tmp_path, caplog, kind):
    if kind == "poses":
        pytest.importorskip("embreex")
    path = vg.sample_data(kind, tmp_path / kind)
    Path(vg.open(path)[0]["image"].origin).write_bytes(b"no picture")
    with caplog.at_level(logging.WARNING):
        assert isinstance(sheet(vg.open(path)), PIL.Image.Image)
    assert "Not drawn" in caplog.text


def test_a_sheet_does_not_go_by_the_first_record(tmp_path):
    files = PHOTOS | {f"p{i:02}.cls": "1" for i in range(N)}
    whole = sheet(vg.open(write_tar(tmp_path / "a.tar", files)))
    del files["p00.png"]
    assert sheet(vg.open(write_tar(tmp_path / "b.tar", files))).size == whole.size


SPLITS = ["Test" if i % 4 == 1 else "train" for i in range(N)]


def test_a_column_of_split_words_gives_the_splits(tmp_path):
    (tmp_path / "shards").mkdir()
    parquet(tmp_path / "shards/0.parquet", 1, partition=SPLITS[:1])
    parquet(tmp_path / "shards/1.parquet", N - 1, partition=but(SPLITS, 2, None)[1:])
    for path in (
        write_files(tmp_path / "a", PHOTOS | {"metadata.csv": csv(label=LABELS, split=but(SPLITS, 2, ""))}),
        write_files(tmp_path / "b", PHOTOS | {"metadata.jsonl": jsonl(label=LABELS, subset=but(SPLITS, 2, None))}),
        write_files(tmp_path / "c", PHOTOS | {"labels.csv": csv("image", label=LABELS, Set=but(SPLITS, 2, ""))}),
        tmp_path / "shards",
    ):
        source = vg.open(path)
        assert [i for span in source.splits["test"] for i in span] == [1, 5, 9]
        batches = take(vg.batches(vg.recipes.classification(source, 8), 8, workers=0), 2)
        assert {i for batch in batches for i in batch["index"].tolist()} == set(range(N)) - {1, 2, 5, 9}


def test_a_column_only_holds_records_out_of_a_split_and_needs_split_words(tmp_path):
    files = PHOTOS | {"metadata.csv": csv(label=LABELS, split=SPLITS)}
    folders = {f"{split}/{name}": data for name, data in files.items() for split in ("train", "val")}
    splits = vg.open(write_files(tmp_path / "a", folders)).splits
    assert (splits["val"], splits["test"]) == ([range(N, 2 * N)], [range(i, i + 1) for i in (1, 5, 9)])
    assert [i for span in splits["train"] for i in span] == [i for i in range(N) if i % 4 != 1]
    assert vg.open(parquet(tmp_path / "val.parquet", split=SPLITS)).splits == {"val": [range(N)]}
    words = but(SPLITS, 3, "bus")
    assert not vg.open(write_files(tmp_path / "b", PHOTOS | {"metadata.csv": csv(label=LABELS, set=words)})).splits
    assert not vg.open(parquet(tmp_path / "c.parquet", set=words)).splits
