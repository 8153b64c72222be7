"""On `stored/movi`, which tensorflow-datasets wrote from flying balls: see benchmarks/write_movi.py."""

import contextlib
import functools
import itertools
import json
import pickle
import shutil
import struct
import subprocess
import sys

import imagecodecs
import numpy as np
import pytest
from matplotlib.colors import hsv_to_rgb
from object_data import frames
from tensorflow_datasets.proto import tf_example_pb2

import servers
import viewgrain as vg
from examples import write_array_record
from support import FORMATS, ROOT, assert_same, render, samples, take, warnings_of, write_files
from viewgrain import transforms as T
from viewgrain.commands import cli
from viewgrain.core.errors import Undecodable
from viewgrain.grain_sources.records import tf_example
from viewgrain.grain_sources.records.converted import ConvertedSource
from viewgrain.grain_sources.records.packed_rows import PackedRows

MOVI = ROOT / "tests/stored/movi"
FOLDER = MOVI / "movi_e/1.0.0"
TRAIN, VALIDATION = (f"movi_e-{split}.tfrecord-00000-of-00001" for split in ("train", "validation"))
LENGTH, HEIGHT, WIDTH = 12, 18, 24


def examples():
    found = []
    for data in ((FOLDER / name).read_bytes() for name in (TRAIN, VALIDATION)):
        while data:
            (length,) = struct.unpack_from("<Q", data)
            found.append(tf_example_pb2.Example.FromString(data[12 : 12 + length]))
            data = data[16 + length :]
    return found


@functools.cache
def stored(number):
    """By protobuf and libpng alone."""
    features = examples()[number].features.feature.items()
    values = {key: list(getattr(each, each.WhichOneof("kind")).value) for key, each in features}
    for key in ("video", "segmentations", "depth", "normal", "object_coordinates"):
        values[key] = list(map(imagecodecs.png_decode, values[key]))
    values = {key: np.array(value) for key, value in values.items()}
    for key in ("depth", "forward_flow", "backward_flow"):
        low, high = values[f"metadata/{key}_range"]
        values[key] = values[key].reshape(LENGTH, HEIGHT, WIDTH, -1) / 65535 * (high - low) + low
    return values


def with_features(path, **changes):
    """A shard whose second video has other values, or None for none."""
    first, second, _ = examples()
    for key, values in changes.items():
        feature = second.features.feature[key := key.replace("__", "/")]
        own = getattr(feature, feature.WhichOneof("kind")).value
        own[:] = values(list(own)) if callable(values) else values or []
        if values is None:
            del second.features.feature[key]
    return write_files(path, {TRAIN: frames(each.SerializeToString() for each in (first, second))})


@pytest.fixture(scope="module")
def source():
    return vg.open(MOVI)


def test_what_is_stored_comes_back(source, caplog):
    assert warnings_of(caplog, MOVI) == []
    assert (source.layout, source.background_slots) == ("movi", 1)
    assert source.splits == {"train": [range(2)], "validation": [range(2, 3)]}
    for number, sample in enumerate(samples(source)):
        raw = stored(number)
        count = raw["metadata/num_instances"].item()
        for ours, theirs in (("image", "video"), ("mask", "segmentations"), ("normal", "normal")):
            np.testing.assert_array_equal(sample[ours], raw[theirs], strict=True)
        np.testing.assert_allclose(sample["distance"], raw["depth"][..., 0], rtol=1e-6)
        np.testing.assert_allclose(sample["forward_flow"], raw["forward_flow"][..., ::-1], atol=1e-5)
        np.testing.assert_allclose(sample["backward_flow"], -raw["backward_flow"][..., ::-1], atol=1e-5)
        np.testing.assert_allclose(sample["K"], [[[26.25, 0, 12], [0, 26.25, 9], [0, 0, 1]]] * LENGTH)
        assert sample["visibility"].tolist() == [1] * (count + 1) + [0] * (23 - count)
        assert sample["category"].tolist() == [0, *raw["instances/category"], *[0] * (23 - count)]
        assert sample["instances/asset_id"] == raw["instances/asset_id"].tolist()
        assert sample["image_id"] == number


def recipe_sample(source, position=0, **options):
    return vg.recipes.objects(source, label_map=True, **options)[position]


def world_points(sample):
    pixels = np.dstack(np.mgrid[tuple(map(slice, sample["depth"].shape[1:]))][::-1]) + 0.5
    cameras = list(map(vg.Camera, sample["K"], sample["world_from_camera"]))
    return pixels, cameras, np.stack([c.unproject(pixels, d) for c, d in zip(cameras, sample["depth"], strict=True)])


@pytest.mark.parametrize("position", range(3))
def test_depth_and_cameras_put_each_pixel_on_its_ball_or_the_floor(source, position):
    sample = recipe_sample(source, position, train=False)
    points, slots = world_points(sample)[2], sample["mask"]
    centres = sample["object_positions"][np.arange(LENGTH)[:, None, None], slots]
    distances = np.linalg.norm(points - centres, axis=-1)
    assert 0.05 < (slots > 0).mean() < 0.9
    np.testing.assert_allclose(distances[slots > 0], sample["scale"][slots][slots > 0], atol=2e-3)
    assert np.minimum(abs(points[..., 2]), abs(distances - 30))[slots == 0].max() < 2e-3


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({}, 2e-3),
        ({"crop": (13, 17), "random_crop": True, "flip": True}, 2e-3),
        ({"size": (54, 120), "flip": True}, 0.8),
    ],
)
def test_both_flows_follow_the_known_motion(source, options, tolerance):
    """After a resize a pixel has the values of the nearest stored one, which hides the true motion a little."""
    mirrored = set()
    for position in range(6):
        sample = recipe_sample(source, position, frames=4, **options)
        (pixels, cameras, points), positions = world_points(sample), sample["object_positions"]
        mirrored.add(bool(sample["K"][0, 0, 0] < 0))
        for name, time, other in (("forward_flow", 1, 2), ("backward_flow", 2, 1)):
            moved = points[time] + (positions[other] - positions[time])[sample["mask"][time]]
            expected = cameras[other].project(moved) - pixels
            assert abs(sample[name][time] - expected).max() < tolerance
            assert np.median(abs(sample[name][time] - expected)) < 0.1 * np.median(abs(expected))
    assert len(mirrored) == 1 + ("flip" in options)


def test_boxes_and_planes_are_by_slot(source):
    sample, labels = (vg.recipes.objects(source, (36, 72), flip=True, label_map=each)[1] for each in (False, True))
    assert sample["mask"].shape == (LENGTH, 24, 36, 72, 1)
    np.testing.assert_array_equal(T.LabelMap().map(sample)["mask"], labels["mask"], strict=True)
    assert np.unique(sample["mask"]).tolist() == [0, 255]
    assert (sample["boxes"][:, 0, 2:] == sample["boxes"][:, 0, :2]).all()
    for time, slot in itertools.product(range(LENGTH), range(1, 24)):
        (rows, columns, _), (x0, y0, x1, y1) = sample["mask"][time, slot].nonzero(), sample["boxes"][time, slot]
        assert len(rows) == 6 * sample["visible_pixels"][time, slot]
        if len(rows):
            np.testing.assert_allclose(
                (x0, y0, x1, y1), (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1), atol=1e-4
            )
        else:
            assert (x0, y0) == (x1, y1)
    assert sample["visible_pixels"][[0, -1], 1].astype(bool).tolist() == [True, False]


def test_savis_keys(source):
    for preset in ("savi", "savi++"):
        sample, raw = vg.recipes.objects(source, preset=preset, train=False)[2], stored(2)
        boxes = np.zeros((LENGTH, 23, 4), np.float32)
        owners = [k for k, count in enumerate(raw["instances/bboxes/ragged_row_lengths_0"]) for _ in range(count)]
        times = raw["instances/bbox_frames/ragged_flat_values"]
        boxes[times, owners] = raw["instances/bboxes/ragged_flat_values"].reshape(-1, 4)
        down, right = np.moveaxis(raw["backward_flow"], -1, 0)
        saturation = np.minimum(1, 50 * np.hypot(down, right) / np.hypot(HEIGHT, WIDTH))
        colours = hsv_to_rgb(np.stack([(np.arctan2(right, down) / np.pi + 1) / 2, saturation, saturation**0], -1))
        expected = {
            "video": (np.float32(raw["video"] / 255), 1e-7),
            "segmentations": (np.int32(raw["segmentations"]), 0),
            "boxes": (boxes, 1e-6),
            "flow": (np.float32(colours), 1.1 / 255),
            "depth": (np.float32(np.log1p(raw["depth"]) if "+" in preset else raw["depth"]), 1e-5),
            "padding_mask": (np.ones((LENGTH, HEIGHT, WIDTH), np.uint8), 0),
        }
        assert sample.keys() == {*expected, "index", "image_id"}
        for key, (values, tolerance) in expected.items():
            np.testing.assert_allclose(sample[key], values, 0, tolerance, err_msg=key, strict=True)


def test_savis_video_takes_other_statistics_and_more_fields(source):
    usual = vg.recipes.objects(source, preset="savi", train=False)[0]
    sample = vg.recipes.objects(source, preset="savi", train=False, normalize="[-1,1]", dtype="float16", keep="mass")[0]
    assert (sample.keys() - usual.keys(), sample["video"].dtype) == ({"mass"}, np.float16)
    np.testing.assert_allclose(sample["video"], 2 * usual["video"] - 1, atol=1e-3)


@pytest.mark.slow
def test_savis_training_clips(source):
    ds = vg.recipes.objects(source, 32, preset="savi++", features=["boxes", "flow", "camera"], channels_first=True)
    (batch,) = take(vg.batches(ds, 24), 1)
    assert batch.keys() == {"boxes", "flow", "K", "world_from_camera", "frame", "image_id", "index", "valid"}
    assert (batch["flow"].shape, set(batch["frame"][:, 0])) == ((24, 6, 3, 32, 32), {0, 6})
    kept_area = 26.25**2 * 32 * 32 / (batch["K"][:, :, 0, 0] * batch["K"][:, :, 1, 1]) / (HEIGHT * WIDTH)
    assert 0.749 < kept_area.min() < 0.85 < kept_area.max() < 1.001
    assert not np.ptp(batch["K"], axis=1).any()
    with pytest.raises(ValueError, match="needs MOVi"):
        vg.recipes.objects([vg.View(image=vg.Image(stored(0)["video"][0]))], preset="savi")


def test_choosing_by_the_number_of_objects_and_making_room(source, tmp_path):
    counts = [stored(number)["metadata/num_instances"].item() for number in range(3)]
    chosen = vg.recipes.objects(source, features="boxes", min_objects=4, max_objects=10, train=False)
    assert [sample["image_id"] for sample in chosen] == [counts.index(7)]
    few, whole = render(vg.open(MOVI, max_instances=4)[2]), render(source[2])
    assert whole["mask"].max() > 4
    np.testing.assert_array_equal(few["mask"], np.where(whole["mask"] <= 4, whole["mask"], 0))
    np.testing.assert_array_equal(few["boxes"], whole["boxes"][:, :5])
    assert vg.open(MOVI, max_instances=4).fingerprint != source.fingerprint
    shutil.copy(FOLDER / VALIDATION, tmp_path / VALIDATION.replace("_e", "_a"))
    with pytest.raises(vg.DataError, match=r"11 objects, and there is room for 10.*max_instances"):
        vg.open(tmp_path)[0]


def training_batches(source, **options):
    return take(vg.batches(vg.recipes.objects(source, (16, 20), frames=3, flip=True), 4, **options), 2)


@pytest.mark.slow
@pytest.mark.parametrize("format", [*FORMATS, "tfds"])
def test_conversion_loses_nothing(source, tmp_path, format):
    converted = pickle.loads(pickle.dumps(vg.convert(MOVI, tmp_path, format, workers=0, shard_size=5)))
    assert (converted.fingerprint, converted.splits, converted.name(2)) == (
        source.fingerprint,
        source.splits,
        source.name(2),
    )
    assert_same(samples(converted), samples(source))
    assert_same(training_batches(converted), training_batches(source))


def test_converting_a_part_and_then_the_rest_with_options(tmp_path):
    options = {"max_instances": 5, "max_depth": 12.0}
    assert len(vg.convert(MOVI, tmp_path / "a", limit=1, workers=0, **options)) == 1
    converted, expected = vg.convert(MOVI, tmp_path / "a", workers=0, **options), vg.open(MOVI, **options)
    assert converted.fingerprint == expected.fingerprint
    assert_same(samples(converted), samples(expected))
    assert 11 < samples(converted)[0]["depth"].max() <= 12
    again = vg.convert(vg.open(tmp_path / "a", split="validation"), tmp_path / "b", "lmdb", workers=0)
    assert_same(samples(again), samples(expected)[2:])
    assert_same(samples(vg.open(tmp_path / "b", max_instances=23)), samples(vg.open(MOVI, max_depth=12.0))[2:])


def test_shrinking_in_conversion_keeps_the_geometry(source, tmp_path):
    small = render(vg.convert(MOVI, tmp_path, max_side=8, workers=0)[0])
    for key, expected in render(source[0], T.Resize((6, 8))).items():
        if isinstance(expected, np.ndarray):
            np.testing.assert_allclose(small[key], expected, atol=1e-4, err_msg=key)


def test_a_converted_clip_reads_only_its_frames(tmp_path, monkeypatch):
    ds, read = vg.recipes.objects(vg.convert(MOVI, tmp_path, workers=0), frames=3), []
    original = ConvertedSource.read
    monkeypatch.setattr(ConvertedSource, "read", lambda s, i: read.append(i) or original(s, i))
    sample = ds[1]
    assert sorted(read) == sorted({LENGTH * sample["index"] + time for time in (0, *sample["frame"])})


@pytest.mark.slow
def test_workers_hosts_and_a_bucket_give_the_same_batches(source):
    expected = training_batches(source)
    assert_same(training_batches(source, workers=1), expected)
    assert_same(training_batches(source, shard=(1, 2)), [{k: v[2:] for k, v in batch.items()} for batch in expected])
    with servers.serving(MOVI) as web:
        assert_same(training_batches(servers.opened(web, "gs", "movi_e/1.0.0")), expected)


def test_a_part_of_the_download_and_other_containers(source, tmp_path, caplog):
    shutil.copytree(FOLDER, folder := tmp_path / "part")
    info = json.loads((folder / "dataset_info.json").read_text())
    info["splits"][0]["shardLengths"] *= 3
    (folder / "dataset_info.json").write_text(json.dumps(info))
    assert "train has 2 records in 1 shards, not 6 in 3" in warnings_of(caplog, folder)[0]
    (other := tmp_path / "other").mkdir()
    shutil.copy(FOLDER / "dataset_info.json", other)
    write_array_record(
        other / TRAIN.replace("tfrecord", "array_record"), [e.SerializeToString() for e in examples()[:2]]
    )
    for path in (folder, FOLDER / TRAIN, f"{FOLDER}/*.tfrecord*", other):
        assert_same(samples(vg.open(path, split="train")), samples(source)[:2])


def test_an_empty_first_shard_is_counted_and_an_archive_is_named(source, tmp_path, caplog):
    shutil.copytree(FOLDER, folder := tmp_path / "movi")
    with pytest.raises(vg.DataError, match=r"packed inside it\. Extract it"):
        vg.open(shutil.make_archive(folder, "zip", folder))
    (folder / TRAIN).rename(folder / "movi_e-train.tfrecord-00001-of-00002")
    (folder / "movi_e-train.tfrecord-00000-of-00002").touch()
    assert "2 shards, not 2 in 1" in warnings_of(caplog, folder)[0]
    assert_same(samples(vg.open(folder)), samples(source))


def test_several_folders_share_their_ids_or_are_refused(tmp_path):
    other = shutil.copytree(FOLDER, tmp_path / "other/1.0.0")
    assert [view["image_id"] for view in vg.open([FOLDER, other])] == list(range(6))
    for paths in ([MOVI, other], [MOVI, other.parent]):
        with pytest.raises(vg.DataError, match="List MOVi's shards"):
            vg.open(paths)


def test_depth_is_not_turned_into_z_twice():
    with pytest.raises(ValueError, match="Leave depth_kind out"):
        vg.open(MOVI, depth_kind="ray")


def test_the_features_that_only_a_b_and_f_have(tmp_path):
    example = examples()[1]
    features, count = example.features.feature, int(stored(1)["metadata/num_instances"][0])
    colours = np.arange(3 * count, dtype=np.float32).reshape(count, 3)
    for key in ("instances/asset_id", "instances/category", "background"):
        del features[key]
    features["instances/color"].float_list.value.extend(colours.ravel())
    features["instances/shape_label"].int64_list.value.extend([2] * count)
    features["background_color"].float_list.value.extend([0.25, 0.5, 1])
    features["metadata/motion_blur"].float_list.value.append(1.5)
    view = vg.open(write_files(tmp_path, {TRAIN.replace("_e", "_b"): frames([example.SerializeToString()])}))[0]
    np.testing.assert_array_equal(view["color"], np.pad(colours, ((1, 10 - count), (0, 0))))
    assert view["shape_label"].tolist() == [0] + [2] * count + [0] * (10 - count)
    assert (view["background_color"].tolist(), view["metadata/motion_blur"].tolist()) == ([0.25, 0.5, 1], [1.5])


def test_the_recipes_options_reach_every_key(source):
    def first(**options):
        return vg.recipes.objects(source, train=False, **options)[0]

    np.testing.assert_array_equal(first(functions={"K": np.negative})["K"], -first()["K"])
    np.testing.assert_array_equal(first(preset="savi", features="mass", frames=2)["mass"], first()["mass"])
    turned = first(preset="savi", features=["video", "forward_flow"], channels_first=True)
    np.testing.assert_array_equal(turned["forward_flow"], first()["forward_flow"].transpose(0, 3, 1, 2))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"forward_flow": lambda values: values[:-1]}, r"\(forward_flow\): it has 10,367 numbers"),
        ({"backward_flow": lambda values: [2**16, *values[1:]]}, "does not fit 16 bits"),
        ({"backward_flow": lambda values: [*values[:-1], -1]}, "does not fit 16 bits"),
        ({"depth": lambda files: files[1:]}, r"\(depth\): it is not 12 pictures"),
        ({"video": lambda files: [*files[:5], files[5][:99], *files[6:]]}, r"video 5 \(image\)"),
        ({"metadata__depth_range": [0, np.nan]}, "depth_range is not finite"),
        ({"metadata__forward_flow_range": None}, "it lacks 'metadata/forward_flow_range'"),
        ({"metadata__num_frames": [10**12]}, "num_frames"),
        ({"camera__quaternions": [0] * 48}, "quaternion is zero"),
        ({"camera__positions": None}, "it lacks 'camera/positions'"),
        ({"instances__bbox_frames__ragged_flat_values": lambda values: [-1, *values[1:]]}, "frames that"),
    ],
)
def test_a_record_that_is_not_kubrics_is_named(tmp_path, changes, message):
    source = vg.open(with_features(tmp_path, **changes))
    source[0].verify()
    with pytest.raises(vg.DataError, match=f"record 1.*{message}"):
        source[1].verify()


def test_packed_rows_equal_protobufs_numbers():
    rng = np.random.default_rng(0)
    for shape in ((1, 1), (7, 64), (5, 9, 2), (3, 200)):
        for most in (2**7, 2**14 + 9, 2**16):
            values, example = rng.integers(0, most, shape), tf_example_pb2.Example()
            example.features.feature["x"].int64_list.value.extend(values.ravel().tolist())
            packed = tf_example.bodies(example.SerializeToString(), "")["x"].packed()
            assert [PackedRows(packed, shape)[row].tolist() for row in range(shape[0])] == values.tolist()
    with pytest.raises(Undecodable):
        PackedRows(b"", (1, 1))[0]


def test_a_damaged_example_has_bodies_or_is_a_data_error():
    example, rng, parsed = tf_example_pb2.Example(), np.random.default_rng(0), 0
    example.features.feature["a"].int64_list.value.extend(range(120, 200))
    example.features.feature["b"].bytes_list.value.append(b"text")
    for _ in range(500):
        damaged = bytearray(example.SerializeToString())
        damaged[rng.integers(-20, 20)] = rng.integers(256)
        with contextlib.suppress(vg.DataError):
            for body in tf_example.bodies(bytes(damaged), "x").values():
                body.values(), body.packed()
            parsed += 1
    assert 0 < parsed < 500


@pytest.mark.slow
def test_neither_tensorflow_nor_tfds_is_imported():
    code = "import sys, viewgrain as vg; vg.open(sys.argv[1])[0].verify(); print(*sys.modules)"
    assert "tensorflow" not in subprocess.check_output([sys.executable, "-c", code, MOVI], text=True)


def old_style(feature):
    """A feature as TFDS wrote it before 4.5."""
    kind, content = feature["pythonClassName"], {"encoding_format": "png", "ffmpeg_extra_args": []}
    return {"type": kind, "content": content | {"shape": list(map(int, feature["video"]["shape"]["dimensions"]))}}


def test_any_tfds_folder_with_a_video(tmp_path):
    view, raw = vg.open(MOVI, layout="tfds")[1], stored(1)
    with pytest.raises(ValueError, match="backward_flow"):  # Kubric's levels are not vectors yet.
        T.Flip().map(view)
    with pytest.raises(ValueError, match=r"'instances/bbox.*rows of several lengths"):
        render(view)
    clips = render(view, T.Select(["image", "segmentations", "normal"]), T.SampleClip(2, start=3), T.Flip())
    for ours, theirs in (("image", "video"), ("segmentations", "segmentations"), ("normal", "normal")):
        np.testing.assert_array_equal(clips[ours], raw[theirs][3:5, :, ::-1], strict=True)

    shutil.copytree(FOLDER, tmp_path, dirs_exist_ok=True)
    videos = [tf_example_pb2.Example(features={"feature": {"video": e.features.feature["video"]}}) for e in examples()]
    (tmp_path / TRAIN).write_bytes(frames(video.SerializeToString() for video in videos[:2]))
    features = json.loads((FOLDER / "features.json").read_text())
    content = {"video": old_style(features["featuresDict"]["features"]["video"])}
    (tmp_path / "features.json").write_text(json.dumps({"type": features["pythonClassName"], "content": content}))
    np.testing.assert_array_equal(render(vg.open(tmp_path, layout="tfds", clips=True)[1])["image"], raw["video"])


def test_the_commands(tmp_path, capsys):
    for command in (["info"], ["check"], ["show", "--picture", str(tmp_path / "sheet.png")]):
        assert not cli.main([*command, str(MOVI)])
    printed = capsys.readouterr().out
    assert "forward_flow: clip of flow, 12 x 18 x 24" in printed
    assert "All 3 records are good" in printed
    assert imagecodecs.imread(tmp_path / "sheet.png").shape[0] > 10 * 135


@pytest.mark.parametrize("is_converted", [False, True])
def test_image_positions_follow_as_the_cameras_do(source, is_converted, tmp_path):
    source = vg.convert(MOVI, tmp_path, workers=0) if is_converted else source
    sample = vg.recipes.objects(source, (20, 30), crop=(12, 14), random_crop=True, flip=True, frames=2)
    for each in (sample[number] for number in range(6)):
        camera, used = vg.Camera(each["K"][1], each["world_from_camera"][1]), each["visibility"] > 0
        used[0] = False
        expected = camera.project(each["object_positions"][1]) / (30, 20) * used[:, None]
        np.testing.assert_allclose(each["image_positions"][1], expected, atol=1e-4)


def test_a_bad_first_video_is_bad_only_at_its_step(tmp_path):
    _, second, third = videos = examples()
    del videos[0].features.feature["camera/focal_length"]
    shard = write_files(tmp_path, {TRAIN: frames(each.SerializeToString() for each in (videos[0], second, third))})
    ds = vg.recipes.objects(vg.open(shard), preset="savi++", train=False, max_objects=20)
    assert ds[1]["video"].shape == (LENGTH, HEIGHT, WIDTH, 3)
    with pytest.raises(vg.DataError, match="record 0"):
        ds[0]
