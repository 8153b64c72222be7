"""Small copies of well-known downloads whose tables label, describe or divide the pictures."""

import json

import numpy as np
import pytest

import viewgrain as vg
from examples import PNGS
from support import encode, write_files
from viewgrain.grain_sources.layouts.annotations import table as table_reader

MASK = encode(np.pad(np.full((6, 9), 255, np.uint8), ((2, 6), (5, 8))))


def pictures(*patterns, count=4):
    return {pattern.format(i): PNGS[i] for pattern in patterns for i in range(count)}


def table(header, pattern, *columns):
    rows = (pattern.format(*cells, i=i) for i, cells in enumerate(zip(*columns or ["...."], strict=True)))
    return "\n".join([*filter(None, [header]), *rows]) + "\n"


def classes(source):
    """Returns each record's class, by name if it has one."""
    labels = [view.get("label") for view in source]
    return [source.class_names[x] if source.class_names and x is not None else x for x in labels]


def divided(source):
    labels = classes(source)
    return {name: [labels[i] for span in spans for i in span] for name, spans in source.splits.items()}


NONE = [None] * 4
PETS = pictures("cat/c{}.png", "dog/d{}.png", count=2)
TREES = {
    "butterflies": (
        pictures("train/Image_{}.png", "test/Image_{}.png")
        | {"Training_set.csv": table("filename,label", "Image_{i}.png,{}", "baab")}
        | {"Testing_set.csv": table("filename", "Image_{i}.png")},
        {"train": list("baab"), "test": NONE},
    ),
    "dog breeds": (
        pictures("train/a{}f.png", "test/b{}e.png")
        | {"labels.csv": table("id,breed", "a{i}f,{}", "baab")}
        | {"sample_submission.csv": table("id,breed", "b{i}e,{}", "abab"), "blank.csv": table("id,y", "b{i}e,a")},
        {"train": list("baab"), "test": NONE},
    ),
    "APTOS": (
        pictures("train_images/{}e4.png", "test_images/c{}d.png")
        | {"train.csv": table("id_code,diagnosis", "{i}e4,{}", "2042"), "test.csv": table("id_code", "c{i}d")},
        {"train": [2, 0, 4, 2], "test": NONE},
    ),
    "cassava": (
        pictures("train_images/100001{}.png")
        | {"test_images/7.png": PNGS[0], "train.csv": table("image_id,label", "100001{i}.png,{}", "3130")}
        | {"sample_submission.csv": "image_id,label\n7.png,4\n"},
        {"train": [3, 1, 3, 0], "test": [None]},
    ),
    "CIFAR-10": (
        pictures("train/{}.png", "test/{}.png") | {"trainLabels.csv": table("id,label", "{i},{}", "baab")},
        {"train": list("baab"), "test": NONE},
    ),
    "GTSRB": (
        pictures("Train/10/a_{}.png", "Train/2/b_{}.png", "Test/0000{}.png", count=2)
        | {
            "Train.csv": table(
                "Width,ClassId,Path", "3{i},{0},Train/{0}/{1}.png", (10, 10, 2, 2), ("a_0", "a_1", "b_0", "b_1")
            )
        }
        | {"Test.csv": table("Width,ClassId,Path", "3{i},{},Test/0000{i}.png", (2, 10))},
        {"Train": [10, 2, 10, 2], "Test": [2, 10]},
    ),
    "ImageNet": (
        pictures(*(f"ILSVRC/Data/CLS-LOC/{x}_{{}}.png" for x in ("train/n01/n01", "train/n02/n02", "val/v")), count=2)
        | {"LOC_train_solution.csv": "ImageId,PredictionString\nn01_0,n01 1 2 3 4\nn02_1,n02 1 2 3 5\n"}
        | {"LOC_val_solution.csv": "ImageId,PredictionString\nv_0,n02 1 2 3 4 n02 5 6 7 8 \nv_1,n01 1 2 3 5\n"}
        | {"LOC_synset_mapping.txt": "n01 tench, Tinca tinca\nn02 goldfish\n"},
        {"train": ["n01", "n02", "n01", "n02"], "val": ["n02", "n01"]},
    ),
    "Tiny ImageNet": (
        pictures("train/n01/images/n01_{}.png", "train/n02/images/n02_{}.png", "val/images/val_{}.png", count=2)
        | {"train/n01/n01_boxes.txt": table("", "n01_{i}.png\t0\t1\t2\t{}", "34"), "wnids.txt": "n01\nn02\n"}
        | {"val/val_annotations.txt": table("", "val_{i}.png\t{}\t0\t3\t4\t6", ("n02", "n01"))},
        {"train": ["n01", "n01", "n02", "n02"], "val": ["n02", "n01"]},
    ),
    "CUB": (
        {f"CUB/images/{name}": data for name, data in PETS.items()}
        | {"CUB/images.txt": table("", "{} {}", "1234", PETS), "attributes.txt": "1 has_bill_shape::curved\n"}
        | {"CUB/train_test_split.txt": "1 0\n2 1\n3 1\n4 1\n", "CUB/image_class_labels.txt": "1 1\n2 1\n3 2\n4 2\n"},
        {"train": ["cat", "dog", "dog"], "test": ["cat"]},
    ),
    "lists with a prefix": (
        PETS
        | {"lists/pets_train.txt": "cat/c0.png 0\ndog/d0.png 1\ndog/d1.png 1", "lists/pets_val.txt": "cat/c1.png 0"},
        {"train": ["cat", "dog", "dog"], "val": ["cat"]},
    ),
    "lists from before a conversion": (
        PETS | {"train.txt": "cat/c0.jpg\ndog/d0.jpg\ndog/d1.jpg", "val.txt": "cat/c1.jpg"},
        {"train": ["cat", "dog", "dog"], "val": ["cat"]},
    ),
    "names with spaces": (
        pictures("a cat/my {}.png", "a dog/my {}.png", count=2)
        | {"train.txt": "a cat/my 0\na dog/my 0\na dog/my 1", "test.txt": "a cat/my 1.png"},
        {"train": ["a cat", "a dog", "a dog"], "test": ["a cat"]},
    ),
    "a column of flags for the split": (
        PETS | {"files.csv": table("path,size,is_valid", "{},7{i},{}", PETS, (False, True, False, False))},
        {"train": ["cat", "dog", "dog"], "val": ["cat"]},
    ),
    "one folder, and one numbering": (
        pictures("images/p{}.png", count=6)
        | {
            "labels_train.txt": "p0.png Boeing 707\np1.png A300\np2.png A300",
            "labels_val.txt": "p3.png DC-3\np4.png A300",
        }
        | {"test.txt": "p5.png"},
        {"train": ["Boeing 707", "A300", "A300"], "val": ["DC-3", "A300"], "test": [None]},
    ),
    "tables in a folder": (
        pictures("train/{}.png", "val/{}.png")
        | {"meta/train.txt": table("", "{i}.png {}", "0110"), "meta/val.txt": table("", "{i}.png {}", "1112")},
        {"train": [0, 1, 1, 0], "val": [1, 1, 1, 2]},
    ),
    "validation inside train/": (
        pictures("train/p{}.png", "test/p{}.png")
        | {"train.csv": "file,label\np0.png,a\np1.png,b\n", "val.csv": "file,label\ntrain/p2.png,a\ntrain/p3.png,c\n"},
        {"train": ["a", "b"], "val": ["a", "c"], "test": NONE},
    ),
    "a column inside train/": (
        pictures("train/p{}.png", "test/p{}.png")
        | {
            "train/metadata.csv": table(
                "file_name,label,split", "p{i}.png,{},{}", "abab", ("train", "val", "train", "")
            )
        },
        {"train": ["a", "a", "b"], "val": ["b"], "test": NONE},
    ),
    "a column among namesakes": (
        pictures("train/p{}.png", "test/p{}.png", count=2)
        | {"all.csv": "file,label,data set\np0.png,a,train\np1.png,b,train\np0.png,b,test\np1.png,c,test\n"},
        {"train": ["a", "b"], "test": ["b", "c"]},
    ),
    "a split of another name": (
        pictures("p{}.png") | {"x.csv": table("file,label,split", "p{i}.png,{},{}", "abab", ("train", "gallery") * 2)},
        {"train": ["a", "a"], "gallery": ["b", "b"]},
    ),
    "a column inside train/, beside classes": (
        {f"{split}/{name}": data for name, data in PETS.items() for split in ("train", "test")}
        | {"train/info.csv": table("file,split", "{},{}", PETS, ("val", "train", "train", "train"))},
        {"train": ["cat", "dog", "dog"], "val": ["cat"], "test": ["cat", "cat", "dog", "dog"]},
    ),
    "a column that holds out most of train/": (
        {f"{split}/{name}": data for name, data in PETS.items() for split in ("train", "test")}
        | {"train/info.csv": table("file,split", "{},{}", PETS, ("val", "val", "val", "train"))},
        {"train": ["dog"], "val": ["cat", "cat", "dog"], "test": ["cat", "cat", "dog", "dog"]},
    ),
    "a split of one class": (
        pictures("train/a{}.png", "val/b{}.png")
        | {"train.csv": table("id,label", "a{i},{}", "abab"), "val.csv": table("id,label", "b{i},b")},
        {"train": list("abab"), "val": list("bbbb")},
    ),
    "Places365": (
        pictures("data_256/a/abbey/{}.png", "data_256/b/bar/{}.png", "val_256/val_{}.png", count=1)
        | {"places365_train_standard.txt": "/a/abbey/0.png 0\n/b/bar/0.png 1\n"}
        | {"val_256/val_1.png": PNGS[1], "places365_val.txt": "val_0.png 1\nval_1.png 0\n"}
        | {"test_256/test_0.png": PNGS[2], "places365_test.txt": "test_0.png"},
        {"train": [0, 1], "val": [1, 0], "test": [None]},
    ),
    "rows that train.csv has too": (
        pictures("images/p{}.png") | {"train.csv": table("id,label", "p{i},{}", "abab"), "val.csv": "id,label\np3,b"},
        {"train": list("aba"), "val": ["b"]},
    ),
    "DomainNet": (
        {f"{domain}/{name}": data for name, data in PETS.items() for domain in ("clipart", "real")}
        | {
            f"{domain}_{split}.txt": f"{domain}/cat/c{i}.png 0\n{domain}/dog/d{i}.png 1\n"
            for domain in ("clipart", "real")
            for i, split in enumerate(("train", "test"))
        },
        {"train": [0, 1, 0, 1], "test": [0, 1, 0, 1]},
    ),
    "Waterbirds, of which under half is for training": (
        pictures("cat/c{}.png", count=5)
        | {"dog/d0.png": PNGS[0], "metadata.csv": table("img_filename,split", "cat/c{i}.png,{}", "00122")},
        {"train": ["cat", "cat"], "val": ["cat"], "test": ["cat", "cat"]},
    ),
    "In-shop": (
        PETS | {"list_eval_partition.txt": table("4\nimage_name status", "{} {}", PETS, ("train", "query") * 2)},
        {"train": ["cat", "dog"], "query": ["cat", "dog"]},
    ),
    "a list with a suffix holds out pictures of train/": (
        {f"{split}/{name}": data for name, data in PETS.items() for split in ("train", "test")}
        | {"val_list.txt": "train/dog/d1.png"},
        {"train": ["cat", "cat", "dog"], "val": ["dog"], "test": ["cat", "cat", "dog", "dog"]},
    ),
    "labels for trainval, and lists that divide it": (
        pictures("images/p{}.png")
        | {"trainval.txt": table("", "p{i}.png {}", "0112"), "train.txt": "p0\np1\np2", "val.txt": "p3"},
        {"trainval": [0, 1, 1, 2], "train": [0, 1, 1], "val": [2]},
    ),
    "a table that was cut from the training set": (
        pictures("images/p{}.png")
        | {"train.csv": table("id,label,set", "p{i},{},train", "aba"), "val.csv": "id,label,set\np3,b,train"},
        {"train": list("aba"), "val": ["b"]},
    ),
    "metadata at the top": (
        pictures("train/p{}.png", "test/p{}.png")
        | {"metadata.csv": table("file_name,label", "train/p{i}.png,{}", "baab")},
        {"train": list("baab"), "test": NONE},
    ),
}


@pytest.mark.parametrize(("files", "expected"), TREES.values(), ids=TREES)
def test_each_split_gets_its_own_labels(tmp_path, files, expected):
    root = write_files(tmp_path / "data", files)
    assert divided(vg.open(root)) == divided(vg.open(root)) == expected
    for split, labels in expected.items():
        assert classes(vg.open(root, split=split)) == labels


@pytest.mark.parametrize("form", ["Kaggle", "original"])
def test_celebas_partition(tmp_path, form):
    attributes = ("1,-1", "1,1", "-1,-1", "-1,1", "1,1")
    files = {
        "list_attr_celeba.csv": table("image_id,Bald,Male", "00000{i}.png,{}", attributes),
        "list_bbox_celeba.csv": table("image_id,x_1,y_1", "00000{i}.png,9{i},{}", "23234"),
        "list_eval_partition.csv": table("image_id,partition", "00000{i}.png,{}", "00012"),
    }
    if form == "original":
        files = {
            "Anno/list_attr_celeba.txt": "5\nBald Male\n" + table("", "00000{i}.png {}", attributes).replace(",", "  "),
            "Eval/list_eval_partition.txt": table("", "00000{i}.png {}", "00012"),
        }
    source = vg.open(write_files(tmp_path / "data", files | pictures("img/img_align/00000{}.png", count=5)))
    assert source.splits == {"train": [range(3)], "val": [range(3, 4)], "test": [range(4, 5)]}
    assert (source.class_names, source[3]["label"].tolist()) == (("Bald", "Male"), [0, 1])


def test_flickr8ks_captions_and_lists(tmp_path):
    captions = "".join(f"{i}_a.png#{n}\tA dog , number {i}{n} runs .\n" for i in range(3) for n in range(2))
    files = {"Flickr8k.token.txt": captions, "Flickr_8k.trainImages.txt": "0_a.png\n2_a.png\n"}
    files |= {"Flickr_8k.devImages.txt": "1_a.png\n"} | pictures("Flicker8k_Dataset/{}_a.png", count=3)
    source = vg.open(write_files(tmp_path / "data", files), split="dev")
    assert [view["text"] for view in source] == ["A dog , number 10 runs .", "A dog , number 11 runs ."]


def test_a_table_with_no_clear_label_gives_fields_and_patients_are_no_classes(tmp_path, caplog):
    files = pictures("train/patient0{}/study1/view1.png", "valid/patient1{}/study1/view1.png")
    for number, split in enumerate(("train", "valid")):
        row = f"CheXpert-v1.0/{split}/patient{number}{{i}}/study1/view1.png,{{}},6{{i}},{{}}"
        files[f"{split}.csv"] = table("Path,Sex,Age,Edema", row, "FMMF", ("1.0", "", "0.0", "1.0"))
    source = vg.open(write_files(tmp_path / "data", files), split="valid")
    assert (source.labels, source[2]["Age"], source[2]["Sex"], source[3]["Edema"]) == (None, 62, "M", 1)
    assert "label_column=" in caplog.text
    assert classes(vg.open(tmp_path / "data", label_column="Edema")) == [1, None, 0, 1] * 2


def test_what_a_test_table_has_left_is_no_label(tmp_path, caplog):
    files = pictures("train/a{}f.png", "test/b{}f.png")
    files["train.csv"] = table("Id,Eyes,Score", "a{i}f,{},{}", "0101", (63, 42, 42, 15))
    root = write_files(tmp_path / "data", files | {"test.csv": table("Id,Eyes", "b{i}f,{}", "0110")})
    assert classes(vg.open(root)) == NONE * 2
    assert "label_column=" in caplog.text
    assert divided(vg.open(root, label_column="Score")) == {"train": [63, 42, 42, 15], "test": NONE}


def test_labelled_folds_are_not_merged(tmp_path, caplog):
    files = pictures("images/p{}.png") | {"labels.csv": table("id,label", "p{i},{}", "abab")}
    halves = ("id,label\np0,a\np1,b", "id,label\np2,a\np3,b")
    files |= {f"{split}_subset{k}.csv": halves[k ^ i] for k in (0, 1) for i, split in enumerate(("train", "test"))}
    source = vg.open(write_files(tmp_path / "data", files))
    assert (source.splits, classes(source)) == ({}, list("abab"))
    assert "4 annotation file(s) are not read" in caplog.text


@pytest.mark.parametrize("tree", ["butterflies", "GTSRB", "CUB", "a column inside train/", "a column among namesakes"])
def test_no_table_is_parsed_twice(tmp_path, monkeypatch, tree):
    parsed, read = [], table_reader.read
    monkeypatch.setattr(table_reader, "read", lambda text, *rest: parsed.append(rest[0]) or read(text, *rest))
    vg.open(write_files(tmp_path / "data", TREES[tree][0]))
    assert 0 < len(parsed) == len(set(parsed))


def test_ham10000s_parts_are_no_classes(tmp_path):
    files = pictures("HAM10000_images_part_1/ISIC_1{}.png", "HAM10000_images_part_2/ISIC_2{}.png", count=2)
    rows = table("lesion_id,image_id,dx,sex", "HAM_{i},ISIC_{},{},{}", (10, 11, 20, 21), "abba", "mmfm")
    root = write_files(tmp_path / "data", files | {"HAM10000_metadata.csv": rows})
    assert (vg.open(root).labels, vg.open(root)[1]["dx"]) == (None, "b")
    assert classes(vg.open(root, label_column="dx")) == list("abba")


def test_a_table_of_labels_beats_folders_twins_and_text_files(tmp_path):
    twins = {"a.jpg": PNGS[0], "a.png": MASK, "b.jpg": PNGS[1], "b.png": MASK}
    captioned = pictures("p{}.png") | {f"p{i}.txt": "a note" for i in range(4)}
    for number, (files, names) in enumerate([(PETS, PETS), (twins, twins), (captioned, pictures("p{}.png"))]):
        root = write_files(tmp_path / str(number), files | {"x.csv": table("file,label", "{},{}", names, "uvvu")})
        source = vg.open(root)
        assert dict(zip(map(source.name, range(4)), classes(source), strict=True)) == dict(
            zip(names, "uvvu", strict=True)
        )


MUTE = {
    "bare.txt": ("", "{}"),
    "sizes.csv": ("file,width,height", "{},2{i},14"),
    "bytes.csv": ("file,bytes", "{},30{i}"),
    "boxes.txt": ("", "{0} 1 2 3 {i}\n{0} 2 3 4 5"),
    "objects.csv": ("file,class,xmin", "{0},ear,{i}\n{0},tail,2"),
    "runs.csv": ("file,rle", "{},1 3 10 5 2{i} 4"),
    "guess.csv": ("file,label", "{},0"),
    "metadata.csv": ("file_name,width,height", "{},2{i},14"),
}


@pytest.mark.parametrize("name", MUTE)
def test_a_table_that_says_nothing_takes_no_labels_or_masks(tmp_path, name):
    source = vg.open(write_files(tmp_path / "classes", PETS | {name: table(*MUTE[name], PETS)}))
    assert classes(source) == ["cat", "cat", "dog", "dog"]
    photos = pictures("images/p{}.png")
    files = photos | {f"masks/p{i}.png": MASK for i in range(4)} | {name: table(*MUTE[name], photos)}
    assert ["mask" in view for view in vg.open(write_files(tmp_path / "pairs", files))] == [True] * 4


def test_oxford_pets_keep_their_masks_and_get_their_splits(tmp_path):
    files = pictures("images/pug_{}.jpg") | {f"annotations/trimaps/pug_{i}.png": MASK for i in range(4)}
    files["annotations/list.txt"] = "#Image CLASS-ID SPECIES BREED ID\n#ID: 1:37\n" + table("", "pug_{i} 26 2 16")
    files |= {"annotations/trainval.txt": table("", "pug_{} 26 2 16", "012"), "annotations/test.txt": "pug_3 26 2 16"}
    source = vg.open(write_files(tmp_path / "data", files))
    assert ("mask" in source[0], source.splits) == (True, {"trainval": [range(3)], "test": [range(3, 4)]})


def test_notes_on_a_few_pictures_are_not_the_dataset(tmp_path):
    files = pictures("train/p{}.png", "test/q{}.png", count=12) | {"bad.csv": "file,why\np0.png,dark\np1.png,cut\n"}
    assert len(vg.open(write_files(tmp_path / "a", files))) == 24
    captions = table("file,caption", "{},a pet", list(PETS)[:3])
    assert len(vg.open(write_files(tmp_path / "c", PETS | {"x.csv": captions}))) == 4
    cats = PETS | {"cat/c2.png": PNGS[2], "cats.txt": table("", "cat/c{i}.png {}", "112")}
    assert vg.open(write_files(tmp_path / "d", cats)).class_names == ("cat", "dog")
    scored = pictures("train/p{}.png", "test/q{}.png") | {"eval_scores.csv": table("file,p", "p{i}.png,0.{i}")}
    assert list(vg.open(write_files(tmp_path / "e", scored)).splits) == ["test", "train"]
    assert not vg.open(write_files(tmp_path / "b", PETS | {"test_failures.txt": "cat/c0.png\n"})).splits


def test_a_row_of_one_split_is_not_given_to_anothers_namesake(tmp_path, caplog):
    files = pictures("train/p{}.png") | pictures("test/p{}.png", count=2)
    source = vg.open(write_files(tmp_path / "data", files | {"test.csv": table("id,label", "p{i},{}", "abab")}))
    assert divided(source) == {"test": ["a", "b"], "train": NONE}
    assert (
        "2 line(s) of test.csv match no single picture, such as 'p2'. The pictures are named like 'test/p0"
        in caplog.text
    )


WORDS = {"cp1251": ("кошка", "пёс"), "shift_jis": ("表", "猫"), "cp1252": ("café", "crème")}


@pytest.mark.parametrize("encoding", WORDS)
@pytest.mark.parametrize("name", ["labels.txt", "train.csv", "metadata.csv", "metadata.jsonl", "../outside.csv"])
def test_a_table_in_a_code_page_is_refused_and_then_read(tmp_path, encoding, name):
    words = WORDS[encoding] * 2
    names = [f"train/{word}{i}.png" if name == "labels.txt" else f"train/p{i}.png" for i, word in enumerate(words)]
    text = table("file_name,label", "{},{}", names, words)
    if name.endswith("jsonl"):
        rows = ({"file_name": name, "label": word} for name, word in zip(names, words, strict=True))
        text = "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    root = write_files(tmp_path / "data", dict(zip(names, PNGS, strict=False)) | pictures("test/q{}.png"))
    (root / name).write_bytes(text.encode(encoding))
    options = {"label_file": tmp_path / "outside.csv"} if ".." in name else {}
    for _ in range(2):  # The index that was cached with `encoding=` does not serve an open without it.
        with pytest.raises(vg.DataError, match="encoding="):
            vg.open(root, **options)
        assert sorted(classes(vg.open(root, split="train", encoding=encoding, **options))) == sorted(words)


@pytest.mark.parametrize("other", ["utf-8", "utf-8-sig", "utf-16"])
def test_unicode_files_stay_whole_beside_one_in_a_code_page(tmp_path, other):
    text = table("file,label", "p{i}.png,{}", WORDS["cp1251"] * 2)
    files = pictures("train/p{}.png", "val/p{}.png") | {
        "train.csv": text.encode("cp1251"),
        "val.csv": text.encode(other),
    }
    source = vg.open(write_files(tmp_path / "data", files | {"notes.txt": b"caf\xe9"}), encoding="cp1251")
    assert classes(source) == list(WORDS["cp1251"] * 4)


def test_deep_nesting_is_a_data_error(tmp_path):
    line = '{"file_name": "p0.png", "x": ' + "[" * 200_000 + "]" * 200_000 + "}"
    with pytest.raises(vg.DataError, match="line 1: it is not valid JSON"):
        vg.open(write_files(tmp_path / "data", pictures("p{}.png") | {"metadata.jsonl": line}))
