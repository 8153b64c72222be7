"""The strongest evidence chooses the layout, split folders are no classes, and a remedy is tried before it is given."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import viewgrain as vg
from examples import JPEGS, PNGS, write_zip
from support import ROOT, encode, texture, warnings_of, write_files
from viewgrain.commands import cli
from viewgrain.core.splits import roles
from viewgrain.grain_sources import Catalog, Source
from viewgrain.grain_sources.detection import remedies
from viewgrain.grain_sources.layouts.layout import Evidence, Fit


class Some(Source):
    """A record for each file with one of `endings`, but for those at `without`."""

    def __init__(self, store, *, endings=".jpg", without=(), field="image", splits=True):
        self.store, self.field, self.has_splits = store, field, splits
        self.members = [k for k, name in enumerate(store.names) if name.endswith(endings) and name not in without]

    def __len__(self):
        return len(self.members)

    def read(self, index):
        return vg.View(**{self.field: vg.Image(self.store.read_at(self.members[index]))})

    def describe(self):
        splits = {"test": [range(1)]} if self.has_splits else {}
        return Catalog(len(self), splits=splits, files=lambda: {"": self.store.in_top(self.members)})


FLAT = {f"photo_{name}.jpg": JPEGS[i] for i, name in enumerate("abc")}


def register(name, fit=True, **hooks):
    vg.register_layout(name, detect=lambda store: fit, open=Some, **hooks)


def test_the_strongest_evidence_wins_and_weaker_layouts_are_not_asked(tmp_path):
    root = write_files(tmp_path / "data", FLAT)
    register("structure", evidence=Evidence.STRUCTURE)
    register("modest", Fit(Evidence.NAMES, "a word"), evidence=Evidence.DECLARED)
    vg.register_layout("costly", detect=lambda store: 1 / 0, open=Some, evidence=Evidence.NAMES)
    assert vg.open(root).layout == "structure"
    register("sure", Fit(Evidence.DECLARED, "a list names them"), evidence=Evidence.DECLARED)
    assert (vg.open(root).layout, vg.open(root).catalog.account["reason"]) == ("sure", "a list names them")


def test_a_tie_is_refused_unless_one_refines_the_other(tmp_path):
    root = write_files(tmp_path / "data", FLAT)
    register("one", evidence=Evidence.DECLARED, sign="it has a")
    register("two", evidence=Evidence.DECLARED, sign="it has b")
    with pytest.raises(vg.DataError, match=r"two \(it has b\) and as one \(it has a\).*layout='two' or layout='one'"):
        vg.open(root)
    assert vg.open(root, layout="one").layout == "one"
    register("one", evidence=Evidence.DECLARED, refines=("two",))
    register("two", evidence=Evidence.DECLARED)
    assert vg.open(root).layout == "one"


def test_the_last_layout_from_outside_beats_a_declaration_and_ties_with_nothing(tmp_path):
    rows = "\n".join(json.dumps({"file_name": name, "text": name}) for name in FLAT)
    root = write_files(tmp_path / "data", FLAT | {"metadata.jsonl": rows})
    register("earlier")
    register("later")
    assert vg.open(root).layout == "later"


def in_folders(*folders):
    return {f"{folder}/{'uvwxyz'[k]}{i}.png": PNGS[2 * k + i] for k, folder in enumerate(folders) for i in range(2)}


SPLITS = [
    (["images_train", "images_test"], {"train": 2, "test": 2}, ()),
    (["traindata", "testdata"], {"train": 2, "test": 2}, ()),
    (["images_train"], {"train": 2}, ()),
    (["train_1", "train_2"], {"train": 4}, ()),
    (["train_images", "test_images", "samples", "figures"], {"train": 2, "test": 2, "samples": 2, "figures": 2}, ()),
    (["images_train/images_train", "images_test/images_test"], {"train": 2, "test": 2}, ()),
    (["Training Data/a", "Training Data/b", "Testing Data/a"], {"training": 4, "testing": 2}, ("a", "b")),
    (["train/a", "train/b", "test_v2/a", "samples"], {"train": 4, "test": 2, "samples": 2}, ("a", "b")),
    (
        ["seg_train/seg_train/a", "seg_train/seg_train/b", "seg_test/seg_test/b", "seg_pred/seg_pred"],
        {"train": 4, "test": 2, "seg_pred": 2},
        ("a", "b"),
    ),
    (["train/beaker", "train/test_tube", "val/test_tube"], {"train": 4, "val": 2}, ("beaker", "test_tube")),
    (["train/car", "train/train", "val/train"], {"train": 4, "val": 2}, ("car", "train")),
    (["train/train/a", "train/train/b", "test/test"], {"train": 4, "test": 2}, ("a", "b")),
    (["train/a", "train/b", "samples"], {"train": 4, "samples": 2}, ("a", "b")),
    (["train", "test_v2", "pred"], {"train": 2, "test": 2, "pred": 2}, ()),
    (["train2017", "unlabeled2017"], {"train2017": 2, "unlabeled2017": 2}, ()),
    (["train/a", "train/b", "holdout/a"], {"train": 4, "holdout": 2}, ("a", "b")),
    (["data_256/a", "data_256/b", "val_256", "test_256"], {"data_256": 4, "val": 2, "test": 2}, ("a", "b")),
    (["data/train/a", "data/train/b", "data/test/a", "samples"], {"train": 4, "test": 2, "samples": 2}, ("a", "b")),
    (["x/x/train/a", "x/x/train/b", "x/x/valid/a", "test/test"], {"train": 4, "valid": 2, "test": 2}, ("a", "b")),
    (["cat/train", "cat/test", "dog/train"], {"train": 4, "test": 2}, ("cat", "dog")),
    (["trainA", "trainB", "testA"], {"train": 4, "trainA": 2, "trainB": 2, "test": 2}, ()),
    (["bus", "extra", "train"], {}, ("bus", "extra", "train")),
    (["beaker", "test_tube"], {}, ("beaker", "test_tube")),
    (["bus", "car", "test_tube", "train"], {}, ("bus", "car", "test_tube", "train")),
    (["steam_train", "toy_train"], {}, ("steam_train", "toy_train")),
    (["contest", "interval", "restrain"], {}, ("contest", "interval", "restrain")),
]


@pytest.mark.parametrize(("folders", "sizes", "classes"), SPLITS, ids=["+".join(each[0]) for each in SPLITS])
def test_a_splits_word_in_a_folders_name(tmp_path, folders, sizes, classes):
    source = vg.open(write_files(tmp_path / "data", in_folders(*folders)))
    assert {name: sum(map(len, spans)) for name, spans in source.splits.items()} == sizes
    assert (source.class_names, len(source)) == (classes, 2 * len(folders))


def test_a_lone_folder_is_a_class_if_classes_are_asked_for(tmp_path):
    assert vg.open(write_files(tmp_path, in_folders("test_tube")), layout="class_folders").class_names == ("test_tube",)


def test_an_archive_of_no_split_does_not_hide_those_of_the_others(tmp_path):
    paths = [write_zip(tmp_path / f"{name}.zip", FLAT) for name in ("extra", "test", "train")]
    assert vg.open(paths).splits == {"test": [range(3, 6)], "train": [range(6, 9)]}


def test_each_domain_of_a_split_opens_by_its_name_also_once_converted(tmp_path, caplog):
    root = write_files(tmp_path / "data", in_folders("testA", "testB", "trainA", "trainB"))
    assert not warnings_of(caplog, root, split="trainB")
    for format in ("arrayrecord", "tfds"):
        vg.convert(root, tmp_path / format, format, workers=0)
    for path in (root, tmp_path / "arrayrecord", tmp_path / "tfds"):
        source = vg.open(path, split="trainB")
        assert [source.name(i).rpartition("/")[2] for i in range(len(source))] == ["x0.png", "x1.png"]
        assert len(vg.open(path, split="train")) == 4


@pytest.mark.parametrize("inner", ["flowers/flowers", "flowers/again", "data/flowers"])
def test_a_copy_of_the_dataset_inside_it_is_read_once(tmp_path, caplog, inner):
    files = in_folders("daisy", "rose")
    twice = {f"{folder}/{name}": files[name] for name in files for folder in ("flowers", inner)}
    source = vg.open(write_files(tmp_path / "data", twice))
    assert (source.class_names, len(source), caplog.messages) == (("daisy", "rose"), 4, [])
    assert [each["count"] for each in source.catalog.account["irrelevant"]] == [4]


def test_other_pictures_of_the_same_names_are_no_copy(tmp_path):
    files = in_folders("daisy", "rose")
    assert len(vg.open(write_files(tmp_path, files | {f"small/{name}": PNGS[9] for name in files}))) == 8


def test_cocos_archives_open_as_they_are_downloaded(tmp_path, caplog):
    for folder in ("train2017", "val2017"):
        write_zip(tmp_path / f"{folder}.zip", in_folders(folder))
    for name in ("annotations_trainval2017", "image_info_test2017"):
        write_zip(tmp_path / f"{name}.zip", {f"annotations/{name}.json": "{}"})
    assert vg.open(tmp_path).splits == {"train2017": [range(2)], "val2017": [range(2, 4)]}
    assert "2 annotation file(s) are not read" in caplog.text


@pytest.mark.parametrize(("trained", "held_out"), [("data", "test"), ("train", "unlabeled")])
def test_one_archive_named_for_a_split_keeps_the_two_apart(tmp_path, trained, held_out):
    paths = [write_zip(tmp_path / f"{name}.zip", {f"a/{name}.png": PNGS[0]}) for name in (trained, held_out)]
    assert roles(vg.open(paths)).tolist() == [True, False]


def test_a_layout_of_the_whole_tree_wins_unless_a_split_has_stronger_evidence(tmp_path):
    root = write_files(
        tmp_path / "data", {f"{split}/{name}": FLAT[name] for split in ("train", "val") for name in FLAT}
    )
    vg.register_layout(
        "whole", detect=lambda store: "val/photo_a.jpg" in store.names, open=Some, evidence=Evidence.NAMES
    )
    assert vg.open(root).layout == "whole"
    rows = "\n".join(json.dumps({"file_name": name, "text": name}) for name in FLAT)
    source = vg.open(write_files(root, {"train/metadata.jsonl": rows, "val/metadata.jsonl": rows}))
    assert (source.layout, list(source.splits)) == ("label_file", ["train", "val"])


BOTH = (".jpg", ".png")
USELESS = {
    "it fails": {"unknown": 1},
    "it does not read them": {"endings": (".jpg", ".gif")},
    "it loses a record and gains two": {"endings": BOTH, "without": ["photo_b.jpg"]},
    "it exchanges the records for as many others": {"endings": BOTH, "without": ["photo_b.jpg", "photo_c.jpg"]},
    "it loses a field": {"endings": BOTH, "field": "other"},
    "it loses a split": {"endings": BOTH, "splits": False},
    "its records do not decode": {"endings": (*BOTH, ".bmp")},
}


def with_offers(tmp_path, *offers):
    register("some", offers=lambda store, name: offers)
    return write_files(tmp_path / "data", FLAT | {"x.png": PNGS[0], "y.png": PNGS[1], "z.bmp": "damaged"})


@pytest.mark.parametrize("offer", USELESS.values(), ids=USELESS)
def test_an_offer_is_no_remedy_if(tmp_path, caplog, offer):
    (warning,) = warnings_of(caplog, with_offers(tmp_path, offer))
    assert "3 picture(s) are not read, such as 'x.png'. To accept" in warning


def test_the_first_offer_that_works_is_the_remedy_and_is_tried_once(tmp_path, caplog, monkeypatch):
    root, opens, describe = with_offers(tmp_path, *USELESS.values(), {"endings": BOTH}), [], Some.describe
    monkeypatch.setattr("time.time", lambda: 2.0**33)  # So that no time stamp is too fresh to trust.

    def noisy(self):
        opens.append(self.members)
        if len(self.members) > 3:
            vg.core.errors.warn("trial", "nobody asked for this reading")
        return describe(self)

    monkeypatch.setattr(Some, "describe", noisy)
    (warning,) = warnings_of(caplog, root)
    assert "such as 'x.png': endings=('.jpg', '.png') reads 2 of them." in warning
    opens.clear()
    assert warnings_of(caplog, root) == [warning]
    assert {len(members) for members in opens} == {3}


def test_a_table_is_offered_only_if_it_keeps_every_picture(tmp_path, caplog):
    files = {f"images/{name}": data for name, data in FLAT.items()}
    rows = ["file,label\n", *(f"{name},{kind}\n" for name, kind in zip(FLAT, ["cat", "dog", "cat"], strict=True))]
    root = write_files(tmp_path / "data", files | {"meta/v1/a_part.csv": "".join(rows[:3])})
    assert "label_file=" not in warnings_of(caplog, root)[0]
    (warning,) = warnings_of(caplog, write_files(root, {"meta/v1/whole.csv": "".join(rows)}))
    assert "label_file='meta/v1/whole.csv' reads 1 of them" in warning
    assert vg.open(root, label_file="meta/v1/whole.csv").labels.tolist() == [0, 1, 0]


def test_a_large_tree_gets_fewer_trials_except_from_the_commands(tmp_path, caplog, capsys, monkeypatch):
    monkeypatch.setattr(remedies, "_MOST_FILES_TRIED", 11)
    (warning,) = warnings_of(caplog, root := with_offers(tmp_path, {"unknown": 1}, {"endings": BOTH}))
    assert "endings" not in warning
    assert "`viewgrain info` tries" in warning
    for command in ("info", "check"):
        cli.main([command, str(root)])
        assert "endings=('.jpg', '.png') reads 2 of them" in capsys.readouterr().out
    assert warnings_of(caplog, root) == [warning]


def test_a_remedy_is_tried_on_all_the_shards(tmp_path, caplog):
    pictures = in_folders("cat", "dog")
    captions = {name.replace("png", "txt"): f"a {name}" for name in pictures}
    paths = [write_zip(tmp_path / f"{number}.zip", pictures | captions) for number in range(2)]
    assert (
        "8 annotation file(s) are not read, such as 'cat/u0.txt': layout='captions' reads them."
        in (warnings_of(caplog, paths)[0])
    )
    write_zip(paths[1], pictures)
    assert "captions" not in warnings_of(caplog, paths)[0]


def test_an_offer_is_tried_where_no_layout_fits(tmp_path):
    root = write_files(tmp_path / "data", {"a.photo": PNGS[0]})
    register("some", False, offers=lambda store, name: [{"endings": ".x"}, {"endings": ".photo"}])
    with pytest.raises(vg.DataError, match=r"no known layout.*layout='some', endings='\.photo' reads it"):
        vg.open(root)


@pytest.mark.parametrize("root", ["b", "./b/", "/b", Path("b")])
def test_root_may_be_any_spelling_of_a_folder(tmp_path, root):
    assert vg.open(write_files(tmp_path, in_folders("a/x", "b/y", "b/z")), root=root).class_names == ("y", "z")


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"root": "c"}, vg.DataError, r"no folder 'c'.*\['a', 'b'\]"),
        ({"root": 3}, TypeError, "root must name a folder"),
        ({"layout": "hdf5_columns"}, vg.DataError, "nothing that the layout hdf5_columns reads. Leave layout= out"),
        ({"label_column": 1}, ValueError, "do not fit class_folders.* They are for label_file"),
    ],
)
def test_a_wrong_option_is_explained(tmp_path, options, error, words):
    with pytest.raises(error, match=words):
        vg.open(write_files(tmp_path, in_folders("a", "b")), **options)


def test_check_fails_depth_that_is_not_in_the_unit_it_is_read_in(tmp_path, capsys):
    depth = {f"depth/{name[:-3]}png": encode(texture(14, 22)[..., 0]) for name in FLAT}
    root = write_files(tmp_path, {f"images/{name}": FLAT[name] for name in FLAT} | depth)
    assert cli.main(["check", str(root)]) == 1
    assert "it is not millimetres" in capsys.readouterr().out
    assert cli.main(["check", str(root), "-o", "depth_scale=0.04"]) == 0


@pytest.mark.parametrize("encoding", ["cp9999", "hex", "", 1252])
def test_an_unknown_encoding_is_refused(tmp_path, encoding):
    with pytest.raises(ValueError, match="encoding must name"):
        vg.open(write_files(tmp_path, FLAT), encoding=encoding)


def test_the_encoding_reaches_gathered_stores_and_openers_that_ask_for_it(tmp_path):
    from viewgrain.grain_sources.stores.store import FolderStore

    paths = [write_zip(tmp_path / f"{name}.zip", FLAT) for name in "ab"]
    folder = write_files(tmp_path / "texts", {"word.txt": "ёж".encode("cp1251")})
    vg.register_layout(
        "words",
        detect=lambda store: "word.txt" in store.names,
        open=lambda store: [{"word": store.text("word.txt")}],
        gather=lambda stores: FolderStore(stores[0].origin.at(str(folder))),
    )
    assert vg.open(paths, encoding="cp1251")[0]["word"] == "ёж"
    register("all", open_all=lambda files, encoding="usual": [{"word": encoding, "x": np.zeros(1)}])
    assert [vg.open(paths, encoding=each)[0]["word"] for each in ("cp1251", None)] == ["cp1251", "usual"]


@pytest.mark.parametrize(
    "damage", [{"slots": 10**15}, {"drops_objects": None}, {"frames_a_video": 1.5}, {"corrections": [{"colour": 1}]}]
)
def test_a_manifest_that_its_layout_cannot_restore_is_damaged(tmp_path, damage):
    folder = shutil.copytree(ROOT / "tests/stored/release_0_2/data/movi_converted", tmp_path / "data")
    manifest = json.loads((folder / "manifest.json").read_text())
    (folder / "manifest.json").write_text(json.dumps(manifest | {"about": manifest["about"] | damage}))
    with pytest.raises(vg.DataError, match="manifest is damaged"):
        vg.open(folder)


def test_the_last_part_of_a_large_zip_is_a_data_error(tmp_path):
    end = b"x" * 20 + b"PK\6\7" + b"\xff" * 16 + b"PK\5\6" + b"\xff" * 16 + bytes(2)
    with pytest.raises(vg.DataError):
        vg.open(write_files(tmp_path, {"last": end}) / "last")


def test_a_table_whose_rows_match_a_picture_and_its_mask_declares_nothing(tmp_path):
    mask = encode(np.pad(np.full((8, 16), 255, np.uint8), 8))
    tree = {
        f"{split}/images/{split}{i}x.png": encode(texture(24, 32, i)) for split in ("train", "test") for i in range(6)
    }
    tree |= {f"train/masks/train{i}x.png": mask for i in range(6)}
    rows = [f"{split}{i}x,{300 + i}" for split in ("train", "test") for i in range(6)]
    source = vg.open(
        write_files(tmp_path / "data", tree | {"depths.csv": "\n".join(["id,z", *rows]).encode()}), split="train"
    )
    assert (source.layout, len(source), sorted(source[0])) == ("pairs", 6, ["image", "mask"])


def test_numbered_folders_of_images_are_no_classes_beside_a_table(tmp_path):
    tree = {f"images_{1 + i // 6:03d}/images/{i}_000.png": encode(texture(24, 32, i)) for i in range(12)}
    rows = [f"{i}_000.png,{('Mass', 'Nodule')[i % 2]},{30 + i}" for i in range(12)]
    root = write_files(tmp_path / "data", tree | {"entries.csv": "\n".join(["Image,Finding,Age", *rows]).encode()})
    source = vg.open(root)
    assert (source.layout, source.class_names) == ("label_file", ())
    assert {source.name(i): source[i]["Age"] for i in range(12)} == {name: 30 + i for i, name in enumerate(tree)}


def test_no_remedy_reads_latents_and_labels_as_records_of_their_own(tmp_path):
    for folder, array in (("features", np.ones((1, 4, 8, 8), np.float32)), ("labels", np.ones(1, int))):
        (tmp_path / "data" / folder).mkdir(parents=True)
        for number in range(4):
            np.save(tmp_path / "data" / folder / f"{number}.npy", array)
    with pytest.raises(vg.DataError, match="NumPy array") as error:
        vg.open(tmp_path / "data")
    assert "webdataset" not in str(error.value)
    with pytest.raises(vg.DataError, match="layout='webdataset' reads it"):
        vg.open(tmp_path / "data" / "features")


def test_masks_among_three_folders_of_numbered_files_are_pointed_out(tmp_path, caplog):
    """ISTD has photos in `A` and `C`, and masks in `B`."""
    tree = {f"{kind}/1-{i}.png": encode(texture(24, 32, i + ord(kind))) for kind in "AC" for i in range(1, 5)}
    tree |= {f"B/1-{i}.png": encode(np.pad(np.full((8, 16), 255, np.uint8), 8)) for i in range(1, 5)}
    assert "may be pairs" in str(warnings_of(caplog, write_files(tmp_path / "data", tree)))
