"""One HDF5 file, `.npz`, pickled dict or `torch.save` file for each sample."""

import io
import pickle

import h5py
import numpy as np
import pytest

import servers
import torch_files
import viewgrain as vg
from examples import write_tar, write_zip
from support import assert_same, encode, real, render, samples, texture, warnings_of, write_files

PICTURES = [texture(24, 36, seed) for seed in range(9)]
DEPTHS = [picture[..., 0] + np.float32(1) for picture in PICTURES]


def hdf5(arrays, **attributes):
    with h5py.File(buffer := io.BytesIO(), "w") as file:
        file.update(arrays)
        file.attrs.update(attributes)
    return buffer.getvalue()


def npz(arrays):
    np.savez_compressed(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


WRITERS = {"h5": hdf5, "npz": npz, "pkl": pickle.dumps, "pt": torch_files.saved}


def nyu(number):
    return {"rgb": np.ascontiguousarray(PICTURES[number].transpose(2, 0, 1)), "depth": DEPTHS[number]}


def expected(numbers):
    return [{"image": PICTURES[n], "depth": DEPTHS[n]} for n in numbers]


@pytest.mark.parametrize("kind", WRITERS)
def test_a_folder_an_archive_a_pattern_and_a_lone_file(tmp_path, caplog, kind):
    files = {f"{n:05}.{kind}": WRITERS[kind](nyu(n)) for n in range(5)}
    folder = write_files(tmp_path / "set", files | {"README.md": "Rooms"})
    wrapped = {f"set/{name}": data for name, data in files.items()}
    for path in (
        folder,
        folder / f"*.{kind}",
        write_zip(tmp_path / "a.zip", wrapped),
        write_tar(tmp_path / "a.tar", files),
    ):
        source = pickle.loads(pickle.dumps(vg.open(path)))
        assert (source.layout, source.name(2), caplog.messages) == ("record_files", f"00002.{kind}", [])
        assert_same(samples(source), expected(range(5)))
    assert_same(samples(vg.open(folder / f"00003.{kind}")), expected([3]))
    flipped = render(source[1], vg.transforms.Flip())
    np.testing.assert_array_equal(flipped["depth"], DEPTHS[1][:, ::-1])


def test_splits_and_classes(tmp_path):
    names = ["train/bath/1", "train/bath/2", "train/hall/1", "val/bath/7", "val/hall/8"]
    folder = write_files(tmp_path / "a", {f"{name}.h5": hdf5({"rgb": PICTURES[n]}) for n, name in enumerate(names)})
    for source in (vg.open(folder), vg.open(folder / "*/*/*.h5")):
        assert (source.splits, source.class_names) == ({"train": [range(3)], "val": [range(3, 5)]}, ("bath", "hall"))
        assert source.labels.tolist() == [view["label"] for view in source] == [0, 0, 1, 0, 1]
    assert vg.open(folder, classes=False).labels is None
    names = "test_1", "train_1", "x"
    named = write_files(tmp_path / "b", {f"{name}.h5": hdf5(nyu(n)) for n, name in enumerate(names)})
    assert_same(samples(vg.open(named, split="train")), expected([1]))


def test_the_scenes_of_depth_maps_are_no_classes(tmp_path, caplog):
    names = ["train/basement_0001a/00001", "train/cafe_0001b/00001", "val/official/00001"]
    source = vg.open(write_files(tmp_path, {f"{name}.h5": hdf5(nyu(n)) for n, name in enumerate(names)}))
    assert (source.class_names, list(source.splits), caplog.messages) == ((), ["train", "val"], [])
    assert_same(samples(source), expected(range(3)))
    assert vg.open(tmp_path / "train", classes=True).labels.tolist() == [0, 1]


def test_a_files_own_label_beats_its_folder(tmp_path):
    files = {f"{'ab'[n % 2]}/{n}.h5": hdf5({"image": np.void(encode(PICTURES[n]))}, label=n + 5) for n in range(3)}
    source = vg.open(write_files(tmp_path, files))
    assert_same(samples(source), [{"image": PICTURES[n], "label": np.int32(n + 5)} for n in (0, 2, 1)])
    assert source.class_names == ()


def test_a_pickled_dict_keeps_every_value(tmp_path):
    moments = np.random.default_rng(0).random((3, 8, 16, 24), np.float32)
    records = [{"moments": moments[n], "y": n, "meta": {"text": "größe", "tags": ["a", "b"]}} for n in range(3)]
    source = vg.open(write_files(tmp_path, {f"{n}.pkl": pickle.dumps(each) for n, each in enumerate(records)}))
    view = source[2]
    np.testing.assert_array_equal(view["moments"], moments[2].transpose(1, 2, 0))
    assert (view["label"], view["meta/text"], list(view["meta/tags"])) == (2, "größe", ["a", "b"])


def test_a_file_for_each_field_as_hypersim_has_them(tmp_path, caplog):
    files = {"_detail/camera_positions.hdf5": hdf5({"dataset": np.ones((100, 3))})}
    for n in range(3):
        files[f"images/cam_00_final/frame.{n:04}.color.hdf5"] = hdf5({"dataset": PICTURES[n]})
        files[f"images/cam_00_geometry/frame.{n:04}.depth.hdf5"] = hdf5({"dataset": DEPTHS[n]})
    (warning,) = warnings_of(caplog, write_files(tmp_path, files))
    assert "camera_positions" in warning
    assert_same(samples(vg.open(tmp_path)), expected(range(3)))


def test_the_real_hypersim_frame():
    (path,) = real("hypersim").rglob("*depth_meters.hdf5")
    with h5py.File(path) as file:
        for source in (vg.open(real("hypersim")), vg.open(path)):
            (view,) = source
            np.testing.assert_array_equal(render(view)["depth_meters"], np.nan_to_num(file["dataset"][:]))


def test_opening_reads_few_files_and_damage_costs_one_record(tmp_path, monkeypatch):
    files = {f"{n:03}.h5": hdf5(nyu(n % 9)) for n in range(100)}
    write_files(tmp_path, files | {"000.h5": files["000.h5"][:900]})
    opened, File = [], h5py.File
    monkeypatch.setattr(h5py, "File", lambda *given: opened.append(given) or File(*given))
    source = vg.open(tmp_path)
    assert (len(source), len(opened) < 25) == (100, True)
    with pytest.raises(vg.DataError, match=r"000\.h5.*truncated"):
        source[0]
    assert_same([render(source[1])], expected([1]))


def test_chosen_arrays_and_a_remote_folder(root, web, cache):
    write_files(root, {f"set/{n}.h5": hdf5(nyu(n) | {"other": PICTURES[8 - n]}) for n in range(2)})
    source = servers.opened(web, "http", "set", columns={"image": "other"})
    assert_same(samples(source), [{"image": PICTURES[8]}, {"image": PICTURES[7]}])
    with pytest.raises(vg.DataError, match="no column 'nope'"):
        vg.open(root / "set", columns={"image": "nope"})


def test_planes_of_unknown_names_are_samples_if_their_widths_differ(tmp_path):
    files = {f"{n}.h5": hdf5({"density": DEPTHS[n][:, n:]}) for n in range(3)}
    assert [view["density"].shape for view in vg.open(write_files(tmp_path, files))] == [(24, 36), (24, 35), (24, 34)]


@pytest.mark.parametrize("array", [PICTURES[0] / 255, PICTURES[0][..., 0]], ids=["floats", "grey"])
def test_one_picture_under_no_telling_name(tmp_path, array):
    assert len(vg.open(write_files(tmp_path, {f"{n}.h5": hdf5({"dataset": array}) for n in range(3)}))) == 3


VOLUME = np.stack(DEPTHS)


@pytest.mark.parametrize("arrays", [{"density": DEPTHS[0]}, {"image": VOLUME, "label": VOLUME > 99}])
def test_a_plane_or_volume_never_gives_its_rows_without_a_word(tmp_path, caplog, arrays):
    name = next(iter(arrays))
    (warning,) = warnings_of(caplog, write_files(tmp_path, {f"case{n}.h5": hdf5(arrays) for n in range(3)}))
    assert "layout='record_files'" in warning
    caplog.clear()
    np.testing.assert_array_equal([view[name] for view in vg.open(tmp_path, "record_files")], [arrays[name]] * 3)
    for options in ({"layout": "hdf5_columns"}, {"columns": {name: name}}):
        assert len(vg.open(tmp_path, **options)) == 3 * len(arrays[name])
    assert not caplog.messages


def test_volumes_of_different_sizes_are_samples(tmp_path):
    files = {f"patient{n}.h5": hdf5({"image": VOLUME[n:, n:], "label": VOLUME[n:, n:] > 99}) for n in range(3)}
    np.testing.assert_array_equal(vg.open(write_files(tmp_path, files))[2]["image"], VOLUME[2:, 2:])


def test_files_beside_pictures_or_labels_are_no_records_of_their_own(tmp_path):
    beside = {f"{n}.pkl": pickle.dumps({"label": n, "depth": DEPTHS[n]}) for n in range(3)}
    for ending, data in (("png", encode(PICTURES[0])), ("cls", b"1")):
        shard = write_tar(tmp_path / f"{ending}.tar", beside | {f"{n}.{ending}": data for n in range(3)})
        assert vg.open(shard).layout == "webdataset"


def test_an_array_that_every_shard_leaves_out_gives_one_warning(tmp_path, caplog):
    files = {f"{n}.h5": hdf5({"images": np.stack(PICTURES[: 5 + n]), "mean": np.zeros(3)}) for n in range(3)}
    (warning,) = warnings_of(caplog, write_files(tmp_path, files))
    assert warning.endswith("mean.")


SHARDS = {
    "vectors": {"features": DEPTHS[0]},
    "pictures": {"images": np.stack(PICTURES[:3])},
    "three grey pictures": {"image": np.stack(PICTURES[:3])[..., 0], "label": np.arange(3)},
    "a plural": {"images": np.stack(PICTURES[:3])[..., 0]},
    "point clouds": {
        "data": np.ones((40, 64, 3), "f4"),
        "label": np.ones((40, 1), "u1"),
        "seg": np.ones((40, 64), "u1"),
    },
    "tokens": {"features": np.ones((40, 77, 8), "f4"), "mask": np.ones((40, 77), bool)},
    "flat pictures": {"image": np.ones((500, 784), "u1"), "label": np.arange(500)},
    "depth maps": {"depth": np.stack(DEPTHS[:3])},
    "latents": {"moments": np.ones((5, 8, 16, 16), "f4")},
    "a mean": {"x": np.stack(PICTURES)[..., 0], "mean_image": DEPTHS[0]},
}


@pytest.mark.parametrize("name", SHARDS)
def test_shards_of_columns_are_no_samples(tmp_path, caplog, name):
    source = vg.open(write_files(tmp_path, {f"{n}.h5": hdf5(SHARDS[name]) for n in range(2)}))
    assert (source.layout, len(source)) == ("hdf5_columns", 2 * len(next(iter(SHARDS[name].values()))))
    assert ("may be one sample" in caplog.text) == (name in ("depth maps", "a mean"))


def test_what_is_not_one_sample_a_file(tmp_path):
    batch = pickle.dumps({"data": np.ones((50, 3072), "u1"), "labels": [1] * 50})
    with pytest.raises(vg.DataError):
        vg.open(write_files(tmp_path / "cifar", {"1.pkl": batch, "2.pkl": batch}))
    groups = hdf5({f"{n}/{name}": array for n in range(3) for name, array in nyu(n).items()})
    with pytest.raises(vg.DataError, match="a dataset for each picture"):
        vg.open(write_files(tmp_path, {"groups.h5": groups}) / "groups.h5")
    apart = {"rgb/1.h5": hdf5({"rgb": PICTURES[0]}), "depth/1.h5": hdf5({"depth": DEPTHS[0]})}
    with pytest.raises(vg.DataError, match="no array in common"):
        vg.open(write_files(tmp_path / "apart", apart))
    vectors = write_files(tmp_path / "vectors", {f"{n}.npz": npz({"feature": np.arange(5.0) + n}) for n in range(3)})
    assert [view["feature"][0] for view in vg.open(vectors, layout="record_files")] == [0, 1, 2]
