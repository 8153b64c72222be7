"""Tables of captions, of other columns, and of 0 and 1 for each class."""

import json
import pickle

import numpy as np
import pytest

import viewgrain as vg
from examples import PNGS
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


def test_labels_stay_when_metadata_adds_fields(tmp_path):
    classes = {"b/0.png": PNGS[0], "b-c/1.png": PNGS[1], "b/2.png": PNGS[2]}
    plain = vg.open(write_files(tmp_path / "a", classes))
    table = "file_name,text\n" + "".join(f"{name},{name}\n" for name in classes)
    source = vg.open(write_files(tmp_path / "b", classes | {"metadata.csv": table}))
    assert (source.labels.tolist(), [view["text"] for view in source]) == (
        plain.labels.tolist(),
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
        ("metadata.csv", "file_name,label\n0.png,1\n1.png,1\n2.png,0\n3.png,x\n", "line 5: 'x' is not a label"),
        ("metadata.csv", "file_name,text\n7.jpg,a\n", "match no single picture, such as '7.jpg'.* like '0.png'"),
        ("metadata.jsonl", '{"file_name": "0.png"}\n{"file_name": "1.p', "line 2: it is not valid JSON"),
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


def table_of(tmp_path, text, name="truth.csv", **options):
    pictures = {f"{i}.png": PNGS[i % 3] for i in range(text.strip().count("\n"))}
    return vg.open(write_files(tmp_path / "data", pictures | {name: text}), **options)


def labelled(tmp_path, cells):
    return table_of(tmp_path, "image,label\n" + "".join(f"{i}.png,{cell}\n" for i, cell in enumerate(cells)))


def test_an_accent_stored_in_two_ways_is_one_class(tmp_path, caplog):
    source = labelled(tmp_path, ["gr\u00fcn", "blau", "gru\u0308n"])
    assert (source.class_names, source.labels.tolist(), caplog.messages) == (("blau", "gr\u00fcn"), [1, 0, 1], [])


@pytest.mark.parametrize("other", ["Barn owl", "barn owl.", "barn_owl", "barn\xa0owl", "\uff42arn owl", "barn owl\0"])
def test_a_class_typed_in_two_ways_is_pointed_out(tmp_path, caplog, other):
    assert len(labelled(tmp_path, ["barn owl", "jay", other]).class_names) == 3
    assert "two classes" in caplog.text
    assert repr(other) in caplog.text


def test_digits_and_both_cases_among_the_names_of_characters(tmp_path, caplog):
    source = labelled(tmp_path, "a7ABbC")
    assert (source.class_names, source.labels.tolist()) == (tuple("7ABCab"), [4, 0, 1, 2, 5, 3])
    assert not caplog.messages


def test_the_odd_cell_among_names_is_blamed(tmp_path):
    with pytest.raises(vg.DataError, match="line 3: '3'"):
        labelled(tmp_path, ["owl", "3", "jay"])


@pytest.mark.parametrize(("yes", "no"), [("1", "-1"), ("TRUE", "FALSE"), ("1.000e+00", "0.000e+00")])
def test_other_spellings_of_flags_beside_a_remark(tmp_path, yes, no):
    source = table_of(
        tmp_path, f"image,Bald,Young,Remarks\n0.png,{yes},{yes},seen\n1.png,{no},{yes},\n2.png,{no},{no},"
    )
    assert [(view["label"].tolist(), view.get("Remarks")) for view in source] == [
        ([1, 1], "seen"),
        ([0, 1], None),
        ([0, 0], None),
    ]


@pytest.mark.parametrize("cell", ["", "n/a", "-1", "3"])
def test_a_cell_that_is_no_flag_is_named(tmp_path, cell):
    with pytest.raises(vg.DataError, match=f"line 4: '{cell}' under 'NV'"):
        table_of(tmp_path, f"image,MEL,NV\n0.png,1,0\n1.png,0,1\n2.png,1,{cell}\n")


@pytest.mark.parametrize(("name", "key"), [("truth.csv", "image"), ("metadata.csv", "file_name")])
def test_flags_among_other_columns_are_chosen_by_a_list(tmp_path, name, key):
    table = f"{key},Age,Edema,Fracture\n0.png,61,1,0\n1.png,35,0,1\n2.png,48,0,1\n"
    source = table_of(tmp_path, table, name, label_column=["fracture", "Edema"])
    assert (source.class_names, source.labels.tolist()) == (("Fracture", "Edema"), [1, 0, 0])
    assert [view["label"].tolist() for view in vg.open(tmp_path / "data", label_column=["Edema"])] == [[1], [0], [0]]
    with pytest.raises(vg.DataError, match=r"its columns are .*'Fracture'"):
        vg.open(tmp_path / "data", label_column=["Mass"])


def test_gaps_in_metadata_keep_the_columns_type(tmp_path, caplog):
    rows = [{"file_name": "0.png", "score": 2, "text": "a"}, {"file_name": " 1.png "}]
    tables = {
        "metadata.csv": "file_name,score,text\n0.png,2,a\n1.png,n/a,",
        "metadata.jsonl": "\n".join(map(json.dumps, rows)),
    }
    for name, table in tables.items():
        source = vg.open(write_files(tmp_path / name, {"0.png": PNGS[0], "1.png": PNGS[1], name: table}))
        np.testing.assert_equal(fields(source), [{"score": 2.0, "text": "a"}, {"score": np.nan}])
    assert not caplog.messages


@pytest.mark.parametrize(
    ("cells", "is_doubted"),
    [
        (["7", "1,500", "2,200", "9"], True),
        (["7", "0,25", "1,5", "9"], True),
        (["7", "1.500", "2.200", "9"], True),
        (["7", "about 3", "8", "9"], True),
        (["7", "\uff13", "8", "9"], True),
        (["7", "1.500", "0.250", "9"], False),
        (["7", "007", "8", "9"], False),
        (["7", "7b", "8a", "9c"], False),
        (["2020-01-02", "2021.03.04", "1,2,3,4", "10 20"], False),
    ],
)
def test_numbers_in_metadata_that_are_not_read_as_meant_are_pointed_out(tmp_path, caplog, cells, is_doubted):
    rows = "".join(f"{i}.png;a;{cell}\n" for i, cell in enumerate(cells))
    table_of(tmp_path, f"file_name;text;width\n{rows}", "metadata.csv")
    assert len(caplog.messages) == is_doubted
    assert (f"Line 3 of metadata.csv has {cells[1]!r} under 'width'" in caplog.text) == is_doubted


def test_vectors_mean_the_same_classes_in_every_split(tmp_path):
    tables = {
        "train": "file,owl,ant,jay\na.png,1,1,0\nb.png,0,0,1",
        "val": "file,owl,jay\na.png,1,1\nb.png,1,0",
        "test": "file,jay,ant\na.png,1,0\nb.png,0,1",
    }
    for split, table in tables.items():
        write_files(tmp_path / "data" / split, {"a.png": PNGS[0], "b.png": PNGS[1], "_classes.csv": table})
    source = vg.open(tmp_path / "data", split=list(tables))
    expected = [[1, 0, 1], [0, 1, 0], [0, 1, 1], [0, 0, 1], [0, 1, 0], [1, 0, 0]]
    for each in (source, pickle.loads(pickle.dumps(source))):
        assert (each.class_names, each.labels) == (("ant", "jay", "owl"), None)
        assert [view["label"].tolist() for view in each] == expected


def test_celebas_list_of_attributes(tmp_path):
    source = vg.open(
        write_files(tmp_path / "data", PICTURES | {"attr.txt": "3\nBald Male \n0.png -1  1\n1.png  1  1\n2.png -1 -1"})
    )
    assert source.class_names == ("Bald", "Male")
    assert [view["label"].tolist() for view in source] == [[0, 1], [1, 1], [0, 0]]


@pytest.mark.parametrize("classes", [("cat", "dog"), ("normal", "photo"), ("001", "002")])
def test_class_folders_win_over_a_lone_column_with_no_labels_title(tmp_path, classes):
    files = {f"{name}/p{i}.png": PNGS[i] for name in classes for i in range(2)}
    table = "file_name,width\n" + "".join(f"{name},{224 + i % 2}\n" for i, name in enumerate(files))
    source = vg.open(write_files(tmp_path / "data", files | {"metadata.csv": table}))
    assert (source.class_names, source.labels.tolist(), source[1]["width"]) == (classes, [0, 0, 1, 1], 225)


def test_the_row_of_an_absent_picture_is_not_given_to_its_namesake(tmp_path, caplog):
    files = {"train/0.png": PNGS[0], "metadata.csv": "file_name,text\ntest/0.png,gone\ntrain/0.png,here\n"}
    assert [view["text"] for view in vg.open(write_files(tmp_path / "data", files))] == ["here"]
    assert "match no single picture, such as 'test/0.png'" in caplog.text
