"""What a geometric step does with fields that are nested, untyped or added later."""

import collections
import pickle
import types

import grain
import jax.numpy as jnp
import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest

import viewgrain as vg
from support import FORMATS, assert_same, encode, render, samples, take, texture
from viewgrain import transforms as T
from viewgrain.core.serialising import deserialise, serialise
from viewgrain.drawing import show
from viewgrain.transforms import pose

H, W = 24, 36
PIXELS = texture(H, W)
HEAT = np.arange(H * W, dtype=np.float32).reshape(H, W)
STEPS = [
    T.Resize(16),
    T.CenterCrop(16),
    T.RandomResizedCrop(16),
    T.Pad(2),
    T.Flip(),
    T.RandomFlip(1e-9),
    T.AdmCrop(16),
    T.TorchvisionCrop(16),
    T.MultiCrop({"crops": [[T.RandomCrop(16)]]}),
    T.RandAugment(),
    T.MirrorWorld(1),
    pose.ResizeFrame(12),
]


def view(**fields):
    return vg.View(image=vg.Image(PIXELS), **fields)


def name_of(step):
    return type(step).__name__


@pytest.mark.parametrize("step", STEPS, ids=name_of)
@pytest.mark.parametrize("field", [{"heat": HEAT}, {"bbox": [3, 4, 10, 12]}, {"meta": {"heat": [HEAT]}}], ids=list)
def test_every_step_refuses_what_it_would_leave_behind(step, field):
    with pytest.raises(ValueError, match=f"'{next(iter(field))}.*Select|'{next(iter(field))}.*drop"):
        render(view(**field), step)
    render(view(**field, vector=np.ones(7), matrix=np.eye(4), note={"tags": ["a"]}), T.Select("image"), step)
    render(view(vector=np.ones(7), matrix=np.eye(4), note={"tags": ["a"]}), step)


@pytest.mark.parametrize(
    "fields",
    [
        {"x": HEAT[None]},
        {"x": HEAT[..., None]},
        {"x": np.zeros((2, 3, H, W, 1))},
        {"x": HEAT.ravel()},
        {"x": HEAT.tolist()},
        {"x": jnp.asarray(HEAT)},
        {"x": PIL.Image.fromarray(PIXELS)},
        {"x": vg.Clip(HEAT[None], np.asarray)},
        {"depth": HEAT[::2, ::2]},
        {"mask": encode(PIXELS[..., 0])},
        {"frames": [encode(PIXELS)]},
        {"xmin": 3},
        {"disp": HEAT[::2, ::2]},
        {"normal": np.ones((H // 2, W // 2, 3))},
        {"label": HEAT[::2, ::2]},
        {"mask": HEAT[::2, ::4]},
        {"mask_logits": np.ones((3, H // 3, W // 3))},
        {"depth_latent": np.ones((4, 3, 3))},
        {"x1": 1, "y1": 2, "x2": 9, "y2": 8},
        {"objects/xmin": [1], "objects/ymin": [2], "objects/xmax": [9], "objects/ymax": [8]},
        {"keypoints": np.ones((17, 3))},
        {"face_landmarks": [1, 2] * 5},
        {"landmarks/nose_x": 7},
        {"K": np.eye(3)},
        {"camera_intrinsics": [30, 30, 18, 12]},
    ],
)
def test_the_forms_of_untyped_geometry(fields):
    with pytest.raises(ValueError, match=f"The field '{next(iter(fields))}"):
        T.Flip().map(view(**fields))
    with pytest.raises(ValueError, match=next(iter(fields))):
        render(view(**fields), T.RandAugment())


@pytest.mark.parametrize("step", [step for step in STEPS if name_of(step) != "RandomFlip"], ids=name_of)
@pytest.mark.parametrize(
    "box",
    [
        {"bbox": [1, 2, 9, 8]},
        {"xmin": 1, "ymin": 2, "xmax": 9, "ymax": 8},
        {"left": 1, "top": 2, "right": 9, "bottom": 8},
    ],
    ids=list,
)
def test_boxes_in_metadata_are_refused_only_when_they_are_used(step, box):
    metadata = render(view(json={"caption": "a cat", "width": 5, "objects": [box]}), step)["json"]
    assert (metadata["caption"], metadata["width"]) == ("a cat", 5)
    for name, value in metadata["objects"][0].items():
        for use in (np.asarray, list, float, serialise, lambda v: v == 1, lambda v: 2 * v):
            with pytest.raises(ValueError, match=f"'json/objects/{name}'.*keep="):
                use(value)


def test_what_only_looks_like_geometry_passes():
    fields = {"attention_mask": np.ones((8, 77)), "box_count": 4, "bbox_scores": np.ones(4), "x": 0.5}
    fields |= {"bboxes_3d": np.ones((2, 8, 3)), "labels": np.ones((6, 9)), "boxes": np.zeros((0, 4))}
    fields |= {"x0": np.ones(3), "x1": 1, "y1": 2, "left": 1, "landmark_id": 7, "keypoints_3d": np.ones((17, 3))}
    fields |= {"flow_rate": np.ones((10, 6)), "tokens": np.ones((512, 768)), "text_latent": np.ones(8), "k": 3}
    fields |= {f"room/{axis}{end}": 1 for axis in "xyz" for end in ("min", "max")}
    assert render(view(**fields), T.Flip()).keys() == {"image", *fields}
    for size, shape in (((24, 32), 768), ((32, 32), (77, 77)), ((612, 612), (77, 77))):
        tokens = vg.View(image=vg.Image(texture(*size)), attention_mask=np.ones(shape))
        assert render(tokens, T.Flip())["attention_mask"].all()
    assert render(vg.View(image=vg.Image(texture(32, 32)), code=np.ones(1024)), T.Flip())["code"].shape == (1024,)
    np.testing.assert_array_equal(render(view(heat=HEAT), T.Resize((H, W)), T.Pad(0), T.RandomFlip(0))["heat"], HEAT)


@pytest.mark.parametrize("name", ["moments", "latent"])
def test_a_latent_allows_a_resize_and_nothing_else(name):
    both = view(**{name: np.ones((3, 4, 8))})
    assert render(both, T.Resize(8))["image"].shape == (8, 8, 3)
    for step in (each for each in STEPS if name_of(each) not in ("Resize", "ResizeFrame")):
        with pytest.raises(ValueError, match=name):
            render(both, step)


def test_shrinking_in_conversion_refuses_and_show_does_not(tmp_path):
    with pytest.raises(ValueError, match="heat"):
        vg.convert([view(heat=HEAT)], tmp_path, max_side=12, workers=0)
    assert show.sheet(vg.grain_sources.as_source([view(heat=HEAT)])).width


def nested():
    masks = [vg.Mask(HEAT), vg.Mask(HEAT + 1)]
    return view(target={"boxes": vg.Boxes([[0, 0, 10, 10]]), "count": 1, "more": {"masks": masks}})


def test_nested_fields_follow_and_batch():
    (batch,) = take(vg.batches(vg.stream([nested()] * 2, [T.Flip().map, T.Render()]), 2), 1)
    assert batch["target"]["boxes"].tolist() == [[[W - 10, 0, W, 10]]] * 2
    np.testing.assert_array_equal(batch["target"]["more"]["masks"][0], [HEAT[:, ::-1], HEAT[:, ::-1] + 1])
    pair = collections.namedtuple("Pair", "picture number")(vg.Image(PIXELS), 3)
    np.testing.assert_array_equal(render(vg.View(pair=pair), T.Flip())["pair"][0], PIXELS[:, ::-1])


@pytest.mark.parametrize("nest", [vg.View, types.MappingProxyType])
def test_any_mapping_is_a_nest(nest, tmp_path):
    record = view(target=nest({"boxes": vg.Boxes([[0, 0, 10, 10]])}))
    for each in (record, vg.convert([record], tmp_path, workers=0)[0]):
        assert render(each, T.Flip())["target"]["boxes"].tolist() == [[W - 10, 0, W, 10]]


@pytest.mark.parametrize("format", [*FORMATS, "tfds"])
def test_nested_fields_convert(tmp_path, format):
    small = vg.convert([nested()], tmp_path, format, max_side=W // 2, workers=0)
    assert_same(samples(vg.open(tmp_path, cache="decoded")), [render(nested(), T.Resize((H // 2, W // 2)))])
    assert small[0]["target"]["boxes"].xyxy.tolist() == [[0, 0, 5, 5]]


def test_nested_fields_stack_in_a_set():
    stacked = T.StackViews().map({"context": [render(nested()), None]})["context"]
    assert stacked["target"]["more"]["masks"].shape == (2, 2, H, W)


def test_nested_fields_are_verified_sampled_and_checked():
    with pytest.raises(vg.DataError, match="same frame"):
        view(target=[vg.Mask(np.ones((W, H)))]).verify()
    with pytest.raises(ValueError, match="allow_posed"):
        T.Flip().map(view(rig={"camera": vg.Camera(np.eye(3))}))
    video = vg.View(image=vg.Clip([PIXELS] * 4), target={"step": vg.Clip(np.arange(4), np.asarray), "id": 7})
    assert render(video, T.SampleClip(2, step=2, start=1))["target"]["step"].tolist() == [1, 3]


def test_reversed_boxes_are_refused_unless_they_were_stored():
    with pytest.raises(ValueError, match=r"\[20.0, 5.0, 8.0, 9.0\] has its corners reversed"):
        vg.Boxes([[0, 0, 1, 1], [20, 5, 8, 9]])
    for padding in ([], [[0, 0, 0, 0]], [[-1] * 4], [[np.nan] * 4]):
        assert len(render(view(boxes=vg.Boxes(padding)), T.Flip())["boxes"]) == len(padding)
    stored = serialise({"$": "boxes", "xyxy": np.array([20.0, 5, 8, 9])})
    assert deserialise(stored).xyxy.tolist() == [20, 5, 8, 9]


def turned(orientation):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    return encode(PIXELS, exif=exif)


POINT = vg.Points([[1, 2]])


@pytest.mark.parametrize(
    "add",
    [
        lambda v: v.replace(p=POINT),
        lambda v: v.amended(p=POINT).replace(q=POINT),
        lambda v: v.replace(nest={"p": POINT}),
        lambda v: vg.View(v, p=POINT),
        lambda v: vg.View({**v, "p": POINT}),
        lambda v: vg.View(v.fields, p=POINT),
        lambda v: vg.View(image=v["image"], p=POINT),
        lambda v: v.replace(p=POINT).replace(image=vg.Image(turned(6))),
        lambda v: pickle.loads(pickle.dumps(v)).replace(p=POINT),
    ],
)
def test_adding_a_field_turns_nothing(add, tmp_path):
    (tmp_path / "a.png").write_bytes(turned(6))
    for upright in (vg.View(image=vg.Image(turned(6))), vg.open(tmp_path)[0]):
        np.testing.assert_array_equal(render(add(upright))["image"], np.rot90(PIXELS, -1))


def test_annotations_that_come_with_a_picture_describe_its_stored_pixels():
    image = vg.Image(turned(6))
    assert vg.View(image=image).size == (W, H)
    for stored in (
        vg.View(image=image, p=POINT),
        vg.View(image=image, t=[POINT]),
        view().replace(image=image, p=POINT),
    ):
        np.testing.assert_array_equal(render(stored.replace(other=vg.Image(turned(6))))["other"], PIXELS)
        np.testing.assert_array_equal(render(stored)["image"], PIXELS)


def test_an_exact_crop_keeps_a_mask_on_an_upright_picture():
    upright = np.rot90(PIXELS, -1)
    sample = render(vg.View(image=vg.Image(turned(6))).replace(mask=vg.Mask(upright)), T.AdmCrop(H))
    np.testing.assert_array_equal(sample["image"], upright[6:30])
    np.testing.assert_array_equal(sample["mask"], upright[6:30])


@pytest.mark.parametrize("sample", [view(label=1), dict(view()), {"input": view()}, {"video": vg.Clip([PIXELS])}])
def test_grain_cannot_batch_a_view(sample):
    ds = grain.MapDataset.source([sample] * 2)
    loader = grain.DataLoader(
        data_source=[sample] * 2,
        sampler=grain.samplers.SequentialSampler(2, grain.sharding.NoSharding()),
        operations=[grain.transforms.Batch(2)],
    )
    for batches in (ds.batch(2), ds.to_iter_dataset().batch(2), loader):
        with pytest.raises(TypeError, match="Render"):
            next(iter(batches))
