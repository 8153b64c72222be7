"""Tables of captions, of other columns, and of 0 and 1 for each class."""

import json

import numpy as np
import pytest

import viewgrain as vg
from datasets import PNGS
from support import encode, render, texture, write_files

PICTURES = {f"{i}.png": PNGS[i] for i in range(3)}
ROWS = [
    {"file_name": "2.png", "text": 'two; a "cat",\nasleep', "score": 0.5, "year": 1999, "code": "007"},
    {"file_name": "0.png", "text": "12", "score": 2, "year": -3, "code": "010"},
    {"file_name": "1.png", "text": "café; x", "score": 1e-3, "year": 0, "code": "9"},
]
CSV = 'file_name,text,score,year,code\n2.png,"two; a ""cat"",\nasleep",0.5,1999,007\n'
CSV += "0.png,12,2,-3,010\n1.png,café; x,1e-3,0,9\n"
TABLES = {
    "csv": ("metadata.csv", CSV),
    "from Excel": ("metadata.csv", ("\ufeff" + CSV.replace("\n", "\r\n") + ",,,,\r\n").encode()),
    "UTF-16": ("metadata.csv", CSV.encode("utf-16")),
    "jsonl": ("metadata.jsonl", "\n".join(map(json.dumps, ROWS)) + "\n\n"),
}


def fields(source):
    return [{name: value for name, value in view.items() if name != "image"} for view in source]


@pytest.mark.parametrize(("name", "table"), TABLES.values(), ids=TABLES)
def test_the_columns_of_metadata_are_fields(tmp_path, caplog, name, table):
    source = vg.open(write_files(tmp_path / "data", PICTURES | {name: table}))
    expected = [{key: ROWS[row][key] for key in list(ROWS[row])[1:]} for row in (1, 2, 0)]
    assert fields(source) == fields(vg.convert(source, tmp_path / "out", workers=0)) == expected
    assert [view["image"].data for view in source] == PNGS[:3]
    assert (type(source[0]["score"]), source.labels, caplog.messages) == (float, None, [])


def test_metadata_in_each_split_with_a_label_and_a_second_picture(tmp_path, caplog):
    mask, files = texture(14, 22)[..., 0], {}
    for split, labels in {"train": ["owl", "jay", "owl"], "test": ["owl"] * 3}.items():
        rows = [
            {"file_name": f"{i}.png", "label": label, "mask_file_name": "m/a.png"} for i, label in enumerate(labels)
        ]
        own = PICTURES | {"m/a.png": encode(mask), "metadata.jsonl": "\n".join(map(json.dumps, rows))}
        files |= {f"{split}/{name}": data for name, data in own.items()}
    source = vg.open(write_files(tmp_path / "data", files), split=["train", "test"])
    assert (source.class_names, source.labels.tolist(), caplog.messages) == (("jay", "owl"), [1, 0, 1, 1, 1, 1], [])
    assert np.array_equal(render(source[0])["mask"], mask)


def test_labels_and_fingerprints_stay_when_metadata_adds_fields(tmp_path):
    classes = {"b/0.png": PNGS[0], "b-c/1.png": PNGS[1], "b/2.png": PNGS[2]}
    plain = vg.open(write_files(tmp_path / "a", classes))
    table = "file_name,text\n" + "".join(f"{name},{name}\n" for name in classes)
    source = vg.open(write_files(tmp_path / "b", classes | {"metadata.csv": table}))
    assert (source.fingerprint, [view["text"] for view in source]) == (
        plain.fingerprint,
        ["b/0.png", "b/2.png", "b-c/1.png"],
    )
    source = vg.open(
        write_files(tmp_path / "c", PICTURES | {"metadata.csv": "file_name,bird\n0.png,owl\n1.png,jay\n2.png,owl"})
    )
    assert fields(source)[1] == {"label": 0, "bird": "jay"}


@pytest.mark.parametrize(
    "table",
    [
        "image,caption\n0.png,cat\n1.png,dog\n1.png,a dog\n",
        "0.png\ta cat, asleep\n1.png\ta dog runs\n1.png\ta dog sits\n",
    ],
)
def test_free_text_in_any_table_is_no_class_and_a_picture_may_have_several(tmp_path, table):
    source = vg.open(write_files(tmp_path / "data", PICTURES | {"captions.txt": table}))
    assert (source.labels, [source.name(i) for i in range(len(source))]) == (None, ["0.png", "1.png", "1.png"])
    assert "a dog" in next(iter(fields(source)[2].values()))


@pytest.mark.parametrize(
    ("name", "table", "words"),
    [
        ("metadata.csv", "file_name,text\n0.png,a cat, asleep\n", "line 2: it has 3 cell"),
        ("metadata.csv", 'file_name,text\n0.png,"a cat\n1.png,a dog\n', "line 2: a quotation mark is never closed"),
        ("metadata.csv", "file_name,text,text\n0.png,a,b\n", "two columns"),
        ("metadata.csv", "file_name,label\n0.png,1\n1.png,\n", "line 3: '' is not a label"),
        ("metadata.csv", "file_name,text\n7.jpg,a\n", "none of its pictures is here"),
        ("metadata.jsonl", '{"file_name": "0.png"}\n{"file_name": "1.p', "line 2: it is not a JSON object"),
        ("metadata.jsonl", '{"file_name": "0.png"}\n{"text": "a"}', "line 2: it has no file_name"),
    ],
)
def test_bad_metadata_names_its_line(tmp_path, name, table, words):
    with pytest.raises(vg.DataError, match=words):
        vg.open(write_files(tmp_path / "data", PICTURES | {name: table}))


def test_a_column_for_each_class_gives_the_class_or_a_vector(tmp_path):
    table = "image,MEL,NV,BCC\n1.png,0.0,0.0,1.0\n0.png,0.0,1.0,0.0\n2.png,0.0,1.0,0.0\n"
    source = vg.open(write_files(tmp_path / "a", PICTURES | {"truth.csv": table}))
    assert (source.class_names, source.labels.tolist()) == (("MEL", "NV", "BCC"), [1, 2, 1])
    source = vg.open(write_files(tmp_path / "b", PICTURES | {"truth.csv": table.replace("2.png,0.0", "2.png,1")}))
    assert [view["label"].tolist() for view in source] == [[0, 1, 0], [0, 0, 1], [1, 1, 0]]
    assert vg.open(tmp_path / "b", label_column="BCC").labels.tolist() == [0, 1, 0]


def test_a_label_file_outside_the_dataset(tmp_path, caplog):
    root = write_files(tmp_path / "data", PICTURES)
    for labels in ([4, 5, 4], [1, 1, 0]):
        (tmp_path / "labels.csv").write_text("".join(f"{i}.png,{label}\n" for i, label in enumerate(labels)))
        for given in (tmp_path / "labels.csv", str(tmp_path / "labels.csv")):
            assert vg.open(root, label_file=given).labels.tolist() == labels
    assert vg.open(root, label_file=(tmp_path / "labels.csv").rename(root / "l.csv")).labels.tolist() == [1, 1, 0]
    assert not caplog.messages
    with pytest.raises(vg.DataError, match="in the dataset, or outside it"):
        vg.open(root, label_file=tmp_path / "labels.csv")
