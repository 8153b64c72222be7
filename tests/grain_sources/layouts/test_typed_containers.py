"""Depth, masks, flow and boxes follow a flip from every container, and a cut-out gives its alpha."""

import io
import json
import pickle

import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.parquet
import pytest
import tensorflow_datasets as tfds
from object_data import frames

import viewgrain as vg
from examples import write_array_record, write_hdf5, write_lmdb, write_tar
from support import encode, real, render, take, texture, write_files
from viewgrain import transforms as T
from viewgrain.grain_sources.records import tf_example

H, W = 24, 36
PIXELS, PNG = texture(H, W), encode(texture(H, W))
DEPTH = np.arange(H * W, dtype=np.float32).reshape(H, W) + 1
MASK, FLOW = (texture(H, W, 1)[..., 0] // 64).astype(np.int32), np.dstack([DEPTH, -DEPTH / 2])
# Each field as stored, and as it must be after a flip.
FIELDS = {
    "depth": (DEPTH, DEPTH[:, ::-1]),
    "half_depth": (DEPTH[::2, ::2, None], DEPTH[::2, ::2].repeat(2, 0).repeat(2, 1)[:, ::-1]),
    "first_depth": (DEPTH[None], DEPTH[:, ::-1]),
    "segmentation": (MASK, MASK[:, ::-1]),
    "colour_mask": (PIXELS, PIXELS[:, ::-1]),
    "masks": (np.stack([MASK, MASK + 1]), np.stack([MASK, MASK + 1])[..., ::-1]),
    "slot_masks": (np.stack([MASK] * 2)[..., None], np.stack([MASK] * 2)[..., ::-1, None]),
    "flow": (FLOW, FLOW[:, ::-1] * (-1, 1)),
    "backward_flow": (FLOW.transpose(2, 0, 1), FLOW[:, ::-1] * (-1, 1)),
    "boxes_xyxy": (np.float32([[2, 3, 10, 12]]), [[W - 10, 3, W - 2, 12]]),
    "attention_mask": (np.ones(77, np.int32), np.ones(77)),
}
STORED = {name: np.ascontiguousarray(stored) for name, (stored, _) in FIELDS.items()}


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def parquet(path, fields):
    columns = {name: [getattr(value, "tolist", lambda v=value: v)()] for name, value in fields.items()}
    pyarrow.parquet.write_table(pa.table({"image": [PNG]} | columns), path / "a.parquet")
    return path / "a.parquet"


def prepared(path, features, example, **written_as):
    record = tfds.features.FeaturesDict(features | written_as).serialize_example(example)
    features = tfds.features.FeaturesDict(features)
    (folder := path / "toy/1.0.0").mkdir(parents=True)
    write_array_record(folder / "toy-train.array_record-00000-of-00001", [record])
    infos = [tfds.core.SplitInfo(name="train", shard_lengths=[1], num_bytes=0)]
    tfds.folder_dataset.write_metadata(data_dir=folder, features=features, split_infos=infos, check_data=False)
    return folder


def tensors(path, fields):
    features = {name: tfds.features.Tensor(shape=a.shape, dtype=a.dtype) for name, a in fields.items()}
    return prepared(path, features | {"image": tfds.features.Image()}, fields | {"image": PNG})


def rows(fields):
    return {name: np.stack([array] * 2) for name, array in (fields | {"image": PIXELS}).items()}


CONTAINERS = {
    "parquet": parquet,
    "tfds": tensors,
    "hdf5": lambda path, fields: write_hdf5(path / "a.h5", rows(fields)),
    "dict": lambda _, fields: rows(fields),
    "webdataset": lambda path, fields: write_tar(
        path / "a.tar", {"0.png": PNG, "0.cls": "1"} | {f"0.{name}.npy": npy(array) for name, array in fields.items()}
    ),
    "pickles": lambda path, fields: write_lmdb(path / "db", {"0": pickle.dumps(fields | {"image": PNG})}),
    "families": lambda path, fields: write_lmdb(
        path / "db", {"image-0": PNG} | {f"{name}-0": npy(array) for name, array in fields.items()}
    ),
}


@pytest.mark.parametrize("write", CONTAINERS.values(), ids=CONTAINERS)
def test_arrays_follow_a_flip(tmp_path, write):
    view = vg.open(write(tmp_path, STORED))[0]
    assert [type(view[name]) for name in ("depth", "segmentation", "flow")] == [vg.Depth, vg.Mask, vg.Flow]
    sample = render(view, T.Flip())
    for name, (_, flipped) in (FIELDS | {"image": (PIXELS, PIXELS[:, ::-1])}).items():
        assert sample[name].shape == np.shape(flipped), name
        np.testing.assert_array_equal(sample[name], flipped, name)


@pytest.mark.parametrize("write", list(CONTAINERS.values())[:-1], ids=list(CONTAINERS)[:-1])
@pytest.mark.parametrize("field", [{"bbox": np.float32([[2, 3, 10, 12]])}, {"heat": DEPTH}], ids=list)
def test_what_has_no_known_reading_is_refused_only_if_it_is_kept(tmp_path, write, field):
    source, (name,) = vg.open(write(tmp_path, field)), field
    assert vg.recipes.classification(source, 8)[0]["image"].shape == (8, 8, 3)
    with pytest.raises(ValueError, match=name):
        vg.recipes.classification(source, 8, keep=name)[0]


@pytest.mark.parametrize("write", list(CONTAINERS.values())[:-1], ids=list(CONTAINERS)[:-1])
def test_a_name_alone_changes_no_values(tmp_path, write):
    rng = np.random.default_rng(0)
    shapes = {"depth_latent": (12, 18, 4), "attention_mask": (14, 21), "text_mask": (H * W,), "patch_mask": (6, 9)}
    shapes |= {"seg_features": (5, 6, 9), "mask_logits": (12, 18, 5), "depth": (H, W), "depth_residual": (H, W)}
    fields = {name: rng.uniform(-1, 1, shape).astype(np.float32) for name, shape in shapes.items()}
    view = vg.open(write(tmp_path, fields | {"sensor_depth": np.where(DEPTH > 9, DEPTH, -1)}))[0]
    sample = render(view)
    for name, stored in fields.items():
        np.testing.assert_array_equal(sample[name], stored, name)
    np.testing.assert_array_equal(sample["sensor_depth"], DEPTH * (DEPTH > 9))
    np.testing.assert_array_equal(
        render(view, T.Select(["image", "depth"]), T.Flip())["depth"], fields["depth"][:, ::-1]
    )


def test_columns_of_maps_need_no_picture():
    sample = render(vg.open({"depth": np.stack([DEPTH] * 2), "mask": np.stack([MASK] * 2)})[0], T.Flip())
    np.testing.assert_array_equal([sample["depth"], sample["mask"]], [DEPTH[:, ::-1], MASK[:, ::-1]])


@pytest.mark.parametrize("name", ["semantic", "panoptic"])
def test_pictures_of_labels_are_not_blended(tmp_path, name):
    view = vg.open(parquet(tmp_path, {name: encode(np.uint8(MASK > 1) * 5)}))[0]
    assert np.unique(render(view, T.Resize(10))[name]).tolist() == [0, 5]


def test_a_caption_is_taken_from_metadata_that_has_boxes(tmp_path):
    metadata = json.dumps({"caption": "a cat", "face_bboxes": [[0.1, 0.1, 0.3, 0.3]]}).encode()
    shard = write_tar(tmp_path / "a.tar", {"0.png": PNG, "0.json": metadata})
    for source in (vg.open(shard), vg.open(shard, xflip=True)):
        ds = vg.recipes.classification(source, 8, keep="json", steps=[T.Apply(lambda j: len(j["caption"]), "json")])
        assert take(vg.batches(ds, 2, workers=0), 1)[0]["json"].tolist() == [5, 5]
    with pytest.raises(ValueError, match="json/face_bboxes"):
        vg.convert(shard, tmp_path / "out", max_side=8, workers=0)


def test_an_unlabelled_record_of_tfds_has_no_label(tmp_path):
    features = {"image": tfds.features.Image(), "label": tfds.features.ClassLabel(num_classes=2)}
    for label, keys in ((-1, ["image"]), (0, ["image", "label"])):
        (folder := tmp_path / str(label)).mkdir()
        assert sorted(vg.open(prepared(folder, features, {"image": PNG, "label": label}))[0]) == keys


def test_the_numbers_of_a_sequence_are_sampled_with_its_frames(tmp_path):
    f = tfds.features
    features = {"frames": f.Sequence({"rgb": f.Image(), "angle": np.float32}), "tags": f.Sequence({"id": np.int32})}
    example = {"frames": [{"rgb": PNG, "angle": t} for t in range(3)], "tags": [{"id": t} for t in range(3)]}
    sample = render(vg.open(prepared(tmp_path, features, example))[0], T.SampleClip(2, step=2))
    assert (sample["frames/angle"].tolist(), sample["tags/id"].tolist()) == ([0, 2], [0, 1, 2])


def test_the_declared_features_of_tfds(tmp_path):
    f = tfds.features
    features = {
        "image": f.Image(),
        "box": f.BBoxFeature(),
        "pixels": f.BBoxFeature(bbox_format="XYWH"),
        "objects": f.Sequence({"bbox": f.BBoxFeature(), "cover": f.LabeledImage(labels=None)}),
        "nobody": f.Sequence(f.BBoxFeature()),
        "truth": {"depth": f.Image(shape=(H, W, 1), dtype=np.float32)},
    }
    box, cover = f.BBox(ymin=0.25, xmin=0.5, ymax=0.5, xmax=0.75), encode(MASK.astype(np.uint8))
    example = {"image": PNG, "box": box, "pixels": np.float32([2, 3, 4, 5]), "nobody": []}
    example |= {
        "objects": [{"bbox": box, "cover": cover}] * 2,
        "truth": {"depth": encode(DEPTH[..., None].view(np.uint8))},
    }
    # TFDS needs TensorFlow to write a float picture, which it stores as the PNG of its bytes.
    folder = prepared(tmp_path, features, example, truth={"depth": f.Image(shape=(H, W, 4))})
    sample = render(vg.open(folder)[0], T.Flip())
    assert (sample["box"].tolist(), sample["objects/bbox"].tolist()) == ([9, 6, 18, 12], [[9, 6, 18, 12]] * 2)
    assert (sample["pixels"].tolist(), sample["nobody"].shape) == ([W - 6, 3, W - 2, 8], (0, 4))
    np.testing.assert_array_equal(sample["objects/cover"], [MASK[:, ::-1]] * 2)
    np.testing.assert_array_equal(sample["truth/depth"], DEPTH[:, ::-1])


def test_flat_features_and_corners_in_examples(tmp_path):
    def example(xmax):
        corners = {"xmin": [0.5], "ymin": [0.25], "xmax": [xmax], "ymax": [0.5]}
        features = {f"image/object/bbox/{name}": np.float32(value) for name, value in corners.items()}
        return tf_example.serialise(features | {"image/encoded": PNG, "depth": DEPTH})

    source = vg.open(write_files(tmp_path, {"a.tfrecord": frames([example(0.75), example(0.25)])}) / "a.tfrecord")
    sample = render(source[0], T.Flip())
    assert sample["image/object/bbox"].tolist() == [[9, 6, 18, 12]]
    np.testing.assert_array_equal(sample["depth"], DEPTH[:, ::-1])
    with pytest.raises(vg.DataError, match=r"record 1.*reversed"):
        source[1]
    assert vg.recipes.classification(source, 8, train=False)[1]["image"].shape == (8, 8, 3)


def test_arrow_tensors_structs_and_lists_of_files(tmp_path):
    files = [{"bytes": encode(MASK.astype(np.uint8)), "path": None}] * 2
    columns = {
        "image": [PNG],
        "depth": pa.FixedShapeTensorArray.from_numpy_ndarray(np.stack([DEPTH])),
        "masks": [files],
    }
    columns["target"] = [{"mask": MASK.tolist(), "box": {"xmin": 2, "ymin": 3, "xmax": 10, "ymax": 12}}]
    pyarrow.parquet.write_table(pa.table(columns), tmp_path / "a.parquet")
    sample = render(vg.open(tmp_path / "a.parquet")[0], T.Flip())
    for name, expected in {"depth": DEPTH, "masks": np.stack([MASK] * 2), "target/mask": MASK}.items():
        np.testing.assert_array_equal(sample[name], expected[..., ::-1], name)
    assert sample["target/box"].tolist() == [[W - 10, 3, W - 2, 12]]


ALPHA = np.uint8(255 * (np.hypot(*(np.indices((H, W)) - 11)) < 9))
OPAQUE, RED, GREEN = np.full((H, W), 255, np.uint8), (200, 0, 0), (0, 200, 0)


def rgba(colours, alpha):
    return np.dstack([np.broadcast_to(colours, (H, W, 3)), alpha]).astype(np.uint8)


@pytest.mark.parametrize("colours", [PIXELS, PIXELS * (ALPHA[..., None] > 0), (0, 0, 0), (255, 255, 255)])
def test_a_cut_out_gives_its_alpha(tmp_path, colours):
    file = encode(rgba(colours, ALPHA))
    folder = write_files(tmp_path / "pairs", {"images/0.png": PNG, "masks/0.png": file})
    shard = write_tar(tmp_path / "a.tar", {"0.png": PNG, "0.mask.png": file, "0.cls": "1"})
    views = [vg.open(path)[0] for path in (folder, shard, parquet(tmp_path, {"mask": file}))]
    for view in (*views, vg.View(mask=vg.Mask(file)), vg.convert(views[2:], tmp_path / "out", codec="zstd")[0]):
        np.testing.assert_array_equal(render(view)["mask"], ALPHA, strict=True)


def test_blank_and_full_masks_among_cut_outs(tmp_path):
    masks = [rgba(PIXELS, ALPHA), rgba((255, 255, 255), 0 * ALPHA)]
    files = {f"{i}.mask.png": encode(mask) for i, mask in enumerate([*masks, rgba(PIXELS, OPAQUE)])}
    source = vg.open(write_tar(tmp_path / "a.tar", files | {f"{i}.png": PNG for i in range(3)}))
    np.testing.assert_array_equal([render(view)["mask"] for view in source], [ALPHA, 0 * ALPHA, OPAQUE])


def test_other_files_with_alpha_keep_their_colours(tmp_path):
    two = np.where((np.arange(W) < 11)[:, None], RED, GREEN)
    for mask in (rgba(two, OPAQUE), rgba(two, ALPHA)):
        np.testing.assert_array_equal(render(vg.View(mask=vg.Mask(encode(mask))))["mask"], mask)
    np.testing.assert_array_equal(render(vg.View(mask=vg.Mask(rgba(PIXELS, ALPHA))))["mask"], rgba(PIXELS, ALPHA))
    masks = [rgba(two, ALPHA), rgba(RED * (ALPHA[..., None] > 0), ALPHA)]
    files = {f"masks/{i}.png": encode(mask) for i, mask in enumerate(masks)} | {f"images/{i}.png": PNG for i in (0, 1)}
    source = vg.open(write_files(tmp_path, files))
    np.testing.assert_array_equal([render(view)["mask"] for view in source], np.stack(masks)[..., :3])


@pytest.mark.parametrize("name", ["gobjaverse", "nerf_synthetic", "zero123"])
def test_real_renders_as_cut_outs(name):
    file = min(real(name).rglob("*.png"))
    alpha = np.asarray(PIL.Image.open(file).getchannel("A"))
    np.testing.assert_array_equal(render(vg.View(mask=vg.Mask(file.read_bytes())))["mask"], alpha)
