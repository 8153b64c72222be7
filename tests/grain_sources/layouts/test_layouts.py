import json
import pickle

import numpy as np
import pytest

import viewgrain as vg
from examples import (
    COUNT,
    IN_ANY_STORE,
    IN_ONE_CONTAINER,
    LABELLED,
    LABELS,
    LATENTS,
    PIXELS,
    PNGS,
    STORES,
    UNLABELLED,
    class_folders,
    families,
    latent_keys,
    packed,
    splits,
    write_hdf5,
    write_lmdb,
    write_tar,
    write_zip,
)
from support import FORMATS, ROOT, assert_same, encode, read_files, real, render, samples, texture, write_files


def check_everywhere(source, layout, expected, folder):
    assert source.layout == layout
    labels = [sample["label"] for sample in expected] if np.ndim(expected[0].get("label", [])) == 0 else None
    copies = [vg.convert(source, folder / name, name, shard_size=5, workers=0) for name in (*FORMATS, "tfds")]
    for copy in (source, pickle.loads(pickle.dumps(source)), *copies):
        assert_same(samples(copy), expected)
        assert (None if copy.labels is None else copy.labels.tolist()) == labels
        assert (copy.splits, copy.class_names, copy.fingerprint) == (
            source.splits,
            source.class_names,
            source.fingerprint,
        )
        assert copy.name(COUNT - 1) == source.name(COUNT - 1)


@pytest.mark.slow
@pytest.mark.parametrize("store", STORES)
@pytest.mark.parametrize("dataset", IN_ANY_STORE)
def test_every_layout_from_every_store_through_every_format(dataset, store, tmp_path):
    layout, files, expected, options = IN_ANY_STORE[dataset]
    source = vg.open(STORES[store](tmp_path / "data", files), **options)
    check_everywhere(source, layout, expected, tmp_path)
    assert source.fingerprint == vg.open(write_files(tmp_path / "plain", files), **options).fingerprint


@pytest.mark.parametrize("dataset", IN_ONE_CONTAINER)
def test_every_database_through_every_format(dataset, tmp_path):
    layout, write, expected = IN_ONE_CONTAINER[dataset]
    path = write(tmp_path / "data")
    before = read_files(tmp_path)
    source = vg.open(path)
    samples(source)
    assert read_files(tmp_path) == before
    check_everywhere(source, layout, expected, tmp_path)


def test_splits_share_their_labels(tmp_path):
    files, expected = splits()
    write_files(tmp_path / "data", files | {"test/0.png": PNGS[0], "devkit/notes.txt": "words"})
    vg.convert(tmp_path / "data", tmp_path / "converted", workers=0)
    for path in (tmp_path / "data", tmp_path / "converted"):
        assert vg.open(path).splits == {"test": [range(1)], "train": [range(1, 10)], "val": [range(10, 13)]}
        assert_same(samples(vg.open(path, split="val")), expected[9:])
        assert_same(samples(vg.open(path, split=["val", "train"])), expected[9:] + expected[:9])
        assert_same(samples(vg.open(path, split="test")), UNLABELLED[:1])
        assert vg.open(path, split="test").labels is None
        with pytest.raises(vg.DataError, match=r"no split 'dev'.*'train'"):
            vg.open(path, split="dev")


def test_a_folder_of_unknowns_in_one_split_is_no_class(tmp_path):
    names = ["train/cat/images/0.png", "train/zebra/images/0.png", "val/images/0.png", "test/unknown/0.png"]
    source = vg.open(write_files(tmp_path, dict.fromkeys(names, PNGS[0]) | {"meta/a.txt": "x", "devkit/b.txt": "x"}))
    assert (source.class_names, source.labels.tolist()) == (("cat", "zebra"), [-1, 0, 1, -1])


def test_splits_and_wrappers_under_other_names(tmp_path):
    files, expected = class_folders()
    both = {f"{top}/{name}": data for top in ("training_set", "test_set") for name, data in files.items()}
    assert_same(samples(vg.open(write_files(tmp_path / "a", both), split="training")), expected)
    beside = {f"images/{name}": data for name, data in files.items()} | {"classes.txt": "a\nb\nc"}
    assert_same(samples(vg.open(write_files(tmp_path / "b", beside))), expected)


@pytest.mark.parametrize("store", ["folder", "tar"])
def test_names_that_only_look_special(tmp_path, store):
    names = [f"{c}/im{i}_jpg.rf.{c[0]}{i}{h}.png" for c in ("car", "license_plate") for i in (0, 1) for h in "xy"]
    assert vg.open(STORES[store](tmp_path / "a", dict.fromkeys(names, PNGS[0]))).labels.tolist() == [0] * 4 + [1] * 4
    assert len(vg.open(STORES[store](tmp_path / "b", {name.partition("/")[2]: PNGS[0] for name in names}))) == 8
    captioned = {f"{name}/0.{kind}": PNGS[0] for name in "ab" for kind in ("png", "txt")}
    assert vg.open(STORES[store](tmp_path / "c", captioned)).layout == "class_folders"
    assert len(vg.open(STORES[store](tmp_path / "d", {"license_0.png": PNGS[0], "license_0.cls": "1"}))) == 1


def test_imagenets_archive_for_each_class(tmp_path):
    files, expected = class_folders()
    for number, folder in enumerate("abc"):
        write_tar(
            tmp_path / f"n{number:08d}.tar", {name[2:]: data for name, data in files.items() if name[0] == folder}
        )
    assert_same(samples(vg.open(tmp_path)), expected)


def test_lmdb_metadata_and_litter_are_no_samples(tmp_path):
    assert_same(samples(vg.open(write_lmdb(tmp_path / "a", families() | {"classes": "cat dog"}))), LABELLED)
    assert len(vg.open(write_lmdb(tmp_path / "b", {"cat": PNGS[0], "dog": PNGS[1], "classes": "cat dog"}))) == 2
    files, expected = class_folders()
    files |= {".ipynb_checkpoints/0.png": PNGS[0], "a/._00.png": "x"}
    windows = {"../data/train\\" + name.replace("/", "\\"): data for name, data in files.items()}
    assert_same(samples(vg.open(write_lmdb(tmp_path / "c", windows))), expected)


def test_options_need_fit_only_the_chosen_split(tmp_path):
    write_lmdb(tmp_path / "train", latent_keys(12, LABELS[:6] * 2))
    write_lmdb(tmp_path / "val", latent_keys())
    assert len(vg.open(tmp_path, split="train", stored_flips=True)) == 6


def test_a_class_may_be_called_train(tmp_path):
    source = vg.open(write_files(tmp_path, {"bus/0.png": PNGS[0], "train/0.png": PNGS[1]}))
    assert (source.class_names, source.splits) == (("bus", "train"), {})


def test_lone_folders_are_classes_or_wrappers(tmp_path):
    assert vg.open(write_files(tmp_path / "one", {"cat/0.png": PNGS[0]})).class_names == ("cat",)
    nested = write_files(tmp_path / "two", {"README.md": "words", "x/cat/0.png": PNGS[0], "x/dog/0.png": PNGS[1]})
    assert vg.open(nested).class_names == ("cat", "dog")
    assert vg.open(nested, root="").class_names == ("x",)
    assert vg.open(nested, root="x/dog").layout == "pictures"
    assert vg.open(nested, layout="pictures").labels is None


def test_class_folders_spread_over_archives_are_one_tree(tmp_path):
    files, expected = class_folders()
    for part, names in enumerate(np.split(np.array(list(files)), [3, 10])):
        write_zip(tmp_path / f"part{2 - part}.zip", {name: files[name] for name in names})
    for path in (tmp_path, tmp_path / "*.zip", tmp_path / "part{0..2}.zip", list(tmp_path.iterdir())):
        assert_same(samples(vg.open(path)), expected)


@pytest.mark.parametrize("container", ["h5", "zip", "tar", "lmdb"])
def test_surfs_parts_join_in_numeric_order(tmp_path, container):
    for i in range(COUNT):
        path, name = tmp_path / f"part{i}.{container}", "00000/img00000000.png"
        if container == "h5":
            write_hdf5(path, {"images": PIXELS[i : i + 1], "labels": LABELS[i : i + 1]})
        elif container == "lmdb":
            write_lmdb(path, {f"{i:08d}": pickle.dumps((PNGS[i], LABELS[i]))}, subdir=False)
        else:
            STORES[container](path, {name: PNGS[i], "dataset.json": json.dumps({"labels": [[name, LABELS[i]]]})})
    for path in (tmp_path, tmp_path / "part*"):
        assert_same(samples(vg.open(path)), LABELLED)


def test_several_datasets_in_a_folder_are_not_mixed(tmp_path):
    write_hdf5(tmp_path / "part0.h5", {"images": PIXELS})
    write_zip(tmp_path / "part0.zip", packed(PNGS))
    with pytest.raises(vg.DataError, match=r"several datasets: part0\.h5, part0\.zip"):
        vg.open(tmp_path)
    with pytest.raises(vg.DataError, match="no file matches"):
        vg.open(tmp_path / "*.tar")


def test_webdataset_keys_may_repeat_across_shards_whose_names_give_splits(tmp_path):
    for name, i in (("x-train-10.tar", 1), ("x-train-9.tar", 0), ("x-val-0.tar", 2)):
        write_tar(tmp_path / name, {"0.cls": str(LABELS[i]), "0.png": PNGS[i]})
    write_files(tmp_path, {"preview.png": PNGS[5], "0_stats.json": "{}"})
    assert_same(samples(vg.open(tmp_path)), LABELLED[:3])
    assert_same(samples(vg.open(tmp_path, split="val")), LABELLED[2:3])


def test_webdataset_fields(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(3.0))
    mask = (PIXELS[0][..., 0] > 128).astype(np.uint8)
    files = {"a.input.PNG": PNGS[0], "a.seg.png": encode(mask), "a.txt": "é", "a.json": '{"k": 1}', "a.bin": b"\0"}
    (view,) = vg.open(write_tar(tmp_path / "x.tar", files | {"a.npy": (tmp_path / "x.npy").read_bytes()}))
    assert (view["txt"], view["json"], view["bin"], view["npy"].tolist()) == ("é", {"k": 1}, b"\0", [0, 1, 2])
    assert_same([vg.transforms.Render(["image", "seg"]).map(view)], [{"image": PIXELS[0], "seg": mask}])


def test_dotted_names_do_not_make_a_webdataset(tmp_path):
    assert len(vg.open(write_files(tmp_path / "a", {f"cat.{i}.png": PNGS[i] for i in range(3)}))) == 3


def test_raw_members(tmp_path, caplog):
    square = [texture(10, 10, i) for i in range(COUNT)]
    square[0].reshape(-1)[:3] = 0xFF, 0xD8, 0xFF  # Pixels that imitate a JPEG signature.
    source = vg.open(write_zip(tmp_path / "square.zip", packed([p.tobytes() for p in square], shape=300)))
    np.testing.assert_array_equal([sample["image"] for sample in samples(source)], square)
    assert "10x10" in caplog.text
    oblong = write_tar(tmp_path / "oblong.tar", packed([p.tobytes() for p in PIXELS]))
    with pytest.raises(vg.DataError, match=r"924 raw bytes.*shape="):
        vg.open(oblong)
    with pytest.raises(vg.DataError, match=r"img00000000\.JPEG: 924 bytes"):
        render(vg.open(oblong, shape=(14, 21))[0])
    with pytest.raises(vg.DataError, match="none of JPEG"):
        render(vg.open(oblong, raw=False)[0])


def test_dataset_json_as_people_write_it(tmp_path):
    listing = '{"labels": [["d\\\\\\u00e9.png", "300"], ["./d/z.png", 2.0], ["d/gone.png", 1]]}'
    files = {"d/e\u0301.png": PNGS[0], "d/z.png": PNGS[1], "dataset.json": b"\xef\xbb\xbf" + listing.encode()}
    assert vg.open(write_files(tmp_path, files)).labels.tolist() == [300, 2]
    write_files(tmp_path, {"dataset.json": listing.replace("300", "301")})
    assert vg.open(tmp_path).labels.tolist() == [301, 2]


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        ('[["x/a.png", 1]]}', r"no label for a\.png"),
        ('[["a.png", 1], ["b.png", -1]]}', "neither"),
        ('[["a.png", [1]], ["b.png", [1, 2]]]}', "neither"),
        ('[["a.png", 1], ["a.png", 2], ["b.png", 1]]}', "two labels"),
        ('[["a.png", 1], ["b.p', "not valid JSON"),
    ],
)
def test_a_bad_dataset_json_is_explained(tmp_path, labels, cause):
    with pytest.raises(vg.DataError, match=rf"dataset\.json: .*{cause}"):
        vg.open(write_files(tmp_path, {"a.png": PNGS[0], "b.png": PNGS[1], "dataset.json": '{"labels": ' + labels}))


def test_key_families_with_text_labels_or_several_resolutions(tmp_path):
    source = vg.open(write_lmdb(tmp_path / "words", families() | {"label-000000002": "naïve"}))
    assert ([source[i]["label"] for i in (0, 1)], source.labels) == (["999", "naïve"], None)
    keys = {
        f"{name}-{i:05d}": encode(texture(side, side, i)) for name, side in (("lr", 8), ("hr", 16)) for i in range(2)
    }
    source = vg.open(write_lmdb(tmp_path / "sizes", keys | {"length": "2"}))
    np.testing.assert_array_equal(render(source[1])["image"], texture(16, 16, 1))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({k.replace("label-000000012", "label-000000000"): v for k, v in families().items()}, "no key for number 0"),
        ({k: v for k, v in families().items() if k <= "label-000000004"}, "label-# has no key for number 5"),
        (families() | {"num-samples": "13"}, "claims 13 records and has 12"),
        ({k: v for k, v in latent_keys().items() if k != "length"}, "interrupted"),
        ({k: "cat" if k[0] == "y" else v for k, v in latent_keys().items()}, "y-0: b'cat' is not a whole number"),
        ({k: bytes(100) if k[0] == "z" else v for k, v in latent_keys().items()}, "100 bytes are not float32 moments"),
        (latent_keys() | {"z-7": bytes(2048)}, r"z-7: it is not float32 of shape \(8, 4, 4\)"),
        ({}, "empty"),
    ],
)
def test_an_inconsistent_lmdb_is_explained(tmp_path, keys, cause):
    with pytest.raises(vg.DataError, match=cause):
        samples(vg.open(write_lmdb(tmp_path / "db", keys)))


def test_latent_features_and_shape(tmp_path):
    features = np.arange(COUNT * 5, dtype=np.float32).reshape(COUNT, 5)
    keys = {k: v for k, v in latent_keys().items() if k[0] != "z"} | {
        f"feat-{i}": features[i].tobytes() for i in range(COUNT)
    }
    write_lmdb(tmp_path / "latents/train", latent_keys())
    write_lmdb(tmp_path / "features/train", keys)
    expected = [sample | {"feature": feature} for sample, feature in zip(LATENTS, features, strict=True)]
    assert_same(samples(vg.open(tmp_path / "latents", split="train", features=tmp_path / "features")), expected)
    assert_same(samples(vg.open(tmp_path / "latents/train", features=tmp_path / "features/train")), expected)
    assert vg.open(tmp_path / "latents", shape=(4, 8, 4))[0]["moments"].shape == (8, 4, 4)
    with pytest.raises(vg.DataError, match="nowhere"):
        vg.open(tmp_path / "latents", features=tmp_path / "nowhere")
    with pytest.raises(vg.DataError, match="labels are not those"):
        vg.open(tmp_path / "latents", features=write_lmdb(tmp_path / "other", keys | {"y-4": "8"}))


def test_an_option_that_does_not_apply_is_refused(pictures, tmp_path):
    with pytest.raises(ValueError, match=r"\['shape'\] do not fit class_folders"):
        vg.open(pictures, shape=(1, 2))
    with pytest.raises(ValueError, match="read as hdf5_columns"):
        vg.open(write_hdf5(tmp_path / "x.h5", {"images": PIXELS}), layout="stylegan")


@pytest.mark.parametrize("part", ["", "movi_e/1.0.0", "movi_e/1.0.0/*.tfrecord-*"])
def test_a_mistyped_option_is_reported_against_the_layout_that_reads_the_files(part):
    with pytest.raises(ValueError, match=r"\['max_instance'\] do not fit movi\. Its own are: \['max_instances'\]"):
        vg.open(ROOT / "tests/stored/movi" / part, max_instance=3)


def test_a_mistyped_option_is_reported_against_the_layout_that_was_asked_for():
    with pytest.raises(ValueError, match=r"do not fit tfds datasets\. Its own are: \['clips', 'channels'\]"):
        vg.open(ROOT / "tests/stored/movi", layout="tfds", clip=True)


@pytest.mark.parametrize(
    ("path", "layout", "records"),
    [
        ("pngsuite", "pictures", 161),
        ("exif_orientation", "pictures", 9),
        ("jpeg_cmyk", "pictures", 1),
        ("eg3d_panohead/testdata_img.zip", "stylegan", 2),
        ("eg3d_panohead/testdata_img", "stylegan", 2),
        ("lmdb_basicsr/gt.lmdb", "pictures", 2),
        ("lmdb_basicsr/lq.lmdb", "pictures", 2),
        ("hdf5_cats", "hdf5_columns", 50),
        ("webdataset/image1.tar", "pictures", 4),
        ("grain_testdata", "arrayrecord_items", 10),
        ("tfds_c4", "tfds", 200),
    ],
)
def test_real_datasets_open_and_convert(tmp_path, path, layout, records):
    source = vg.open(real(path))
    assert (source.layout, len(source)) == (layout, records)
    assert_same(samples(vg.convert(source, tmp_path, codec="zstd", workers=0)), samples(source))


def test_real_webdataset_shards(tmp_path):
    assert len(vg.open(real("webdataset") / "*.tar")) == 8
    digits = vg.convert(real("webdataset/sample.tgz"), tmp_path)
    assert (len(digits), render(digits[0])["image"].shape) == (90, (28, 28, 3))
    assert set(digits.labels) == set(range(10))
