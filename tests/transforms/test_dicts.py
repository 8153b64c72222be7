"""Dicts of files, arrays and Pillow images, as users have them."""

import functools
import io
import pickle
import re

import grain
import jax
import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest

import viewgrain as vg
from examples import write_array_record
from support import assert_same, decoded, encode, render, take, texture
from viewgrain import transforms as T

PIXELS = texture(30, 44)
LABELS = texture(30, 44, 1)[..., 0] // 32
CROP = T.Crop((20, 30), top=3, left=5)


def window(array):
    return array[3:23, 5:35]


def saved(path, picture, **options):
    PIL.Image.fromarray(picture).save(path, **options) if isinstance(picture, np.ndarray) else picture.save(
        path, **options
    )
    return path


FORMS = {
    "bytes": lambda array, path: encode(array),
    "buffer": lambda array, path: memoryview(encode(array)),
    "file in an array": lambda array, path: np.frombuffer(encode(array), np.uint8),
    "path": lambda array, path: saved(path, array),
    "text": lambda array, path: str(saved(path, array)),
    "array": lambda array, path: array,
    "channels first": lambda array, path: array.transpose(2, 0, 1) if array.ndim == 3 else array,
    "pillow": lambda array, path: PIL.Image.fromarray(array),
    "unread pillow": lambda array, path: PIL.Image.open(io.BytesIO(encode(array))),
    "undecoded": lambda array, path: {"bytes": encode(array), "path": None},
    "field": lambda array, path: (vg.Image if array.ndim == 3 else vg.Mask)(array),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_crop(form, tmp_path):
    image, mask = (FORMS[form](array, tmp_path / f"{array.ndim}.png") for array in (PIXELS, LABELS))
    named = T.AsView(image="jpg", mask="parts", label="cls").map({"jpg": image, "parts": mask, "cls": 2, "id": "a.png"})
    expected = {"image": window(PIXELS), "mask": window(LABELS), "label": 2, "id": "a.png"}
    assert_same([render(named, CROP)], [expected])
    assert_same([render({"image": image, "label": 2}, CROP)], [{"image": window(PIXELS), "label": 2}])
    np.testing.assert_array_equal(T.Render().map({"image": image})["image"], PIXELS)
    if form != "file in an array":
        assert_same([render({"image": image, "mask": mask, "label": 2, "id": "a.png"}, CROP)], [expected])


@pytest.mark.parametrize(
    "step",
    [
        *(T.RandomResizedCrop(16), T.RandomFlip(1), T.Flip(), T.Pad(2), T.RandomAffine(20), T.AdmCrop(8)),
        *(T.TorchvisionCrop(8), T.ColorJitter(0.5), T.RandAugment(), T.Composite(9), T.RandomComposite()),
        *(T.Undistort(), T.EnsureDepth(), T.NearestImage(), T.BoxFromMask(), T.ForegroundCrop(8), T.MirrorWorld(1)),
        *(T.BucketCrop([(8, 12)]), T.EachView([T.Resize(8)])),
    ],
    ids=lambda step: type(step).__name__,
)
def test_a_transform_takes_a_dict_as_it_takes_the_view(step):
    record = {"image": encode(PIXELS), "mask": PIL.Image.fromarray(LABELS)}
    assert_same([render(record, step)], [render(vg.View(image=vg.Image(PIXELS), mask=vg.Mask(LABELS)), step)])


def test_as_view_types_depth_boxes_and_lists_of_keys():
    depth = np.arange(30 * 44, dtype=np.float32).reshape(30, 44)
    record = {"image": PIXELS, "z": PIL.Image.fromarray(depth), "a": LABELS, "b": LABELS + 1, "where": [[5, 3, 15, 13]]}
    sample = render(record, T.AsView(depth="z", mask=["a", "b"], boxes="where"), CROP)
    assert sorted(sample) == ["a", "b", "boxes", "depth", "image"]
    assert sample["boxes"].tolist() == [[0, 0, 10, 10]]
    np.testing.assert_array_equal(sample["depth"], window(depth))
    np.testing.assert_array_equal(sample["b"], window(LABELS) + 1)


@pytest.mark.parametrize("image", [PIXELS, PIL.Image.fromarray(PIXELS)], ids=["array", "pillow"])
def test_as_source_keeps_a_mask_with_its_picture(image):
    view = vg.grain_sources.as_source([{"image": image, "mask": LABELS}])[0]
    assert_same([render(view, CROP)], [{"image": window(PIXELS), "mask": window(LABELS)}])


@pytest.mark.parametrize("xflip", [False, True])
def test_as_view_corrects_what_a_source_typed_by_name(xflip, tmp_path):
    exif, depth = PIL.Image.Exif(), LABELS.astype(np.uint16) * 1000
    exif[0x0112] = 3
    record = {"image": encode(PIXELS, exif=exif), "gt": encode(LABELS), "z": encode(depth)}
    source = vg.open(write_array_record(tmp_path / "a.array_record", [pickle.dumps(record)]), xflip=xflip)
    expected = {"image": PIXELS, "mask": LABELS, "depth": depth.astype(np.float32)}
    expected = {key: window(array[:, :: -1 if xflip else 1]) for key, array in expected.items()}
    assert_same([render(source[-1], T.AsView(mask="gt", depth="z"), CROP)], [expected])


def test_as_view_takes_the_key_that_a_source_renamed(tmp_path):
    record = pickle.dumps({"jpg": encode(PIXELS), "seg": encode(LABELS)})
    view = vg.open(write_array_record(tmp_path / "a.array_record", [record]))[0]
    expected = {"image": window(PIXELS), "mask": window(LABELS)}
    assert_same([render(view, T.AsView(image="jpg", mask="seg"), CROP)], [expected])


def test_as_view_takes_channels_first_and_nested_keys():
    flow = texture(30, 44, 2, channels=2).astype(np.float32)
    record = {"image": PIXELS, "a": LABELS[None], "b": flow[None, ..., 0], "c": flow.transpose(2, 0, 1)}
    record |= {"objects": {"bbox": [[5, 3, 15, 13]], "id": [7]}}
    sample = render(record, T.AsView(mask="a", depth="b", flow="c", boxes="objects/bbox"), CROP)
    assert (sample["boxes"].tolist(), list(sample["objects"]), len(record["objects"])) == ([[0, 0, 10, 10]], ["id"], 2)
    np.testing.assert_array_equal(sample["mask"], [window(LABELS)])
    for key, array in {"depth": flow[..., 0], "flow": flow}.items():
        np.testing.assert_array_equal(sample[key], window(array))


def test_other_pictures_follow_in_any_form(tmp_path):
    record = {"image": PIXELS, "mask": jax.numpy.asarray(LABELS), "annotation": {"bytes": encode(LABELS), "path": None}}
    record |= {"condition": {"bytes": None, "path": str(saved(tmp_path / "a.png", PIXELS))}}
    expected = {"image": PIXELS, "mask": LABELS, "annotation": LABELS, "condition": PIXELS}
    assert_same([render(record, CROP)], [{key: window(array) for key, array in expected.items()}])
    clips = {"image": [tmp_path / "a.png"] * 2, "mask": [saved(tmp_path / "b.png", LABELS)] * 2}
    np.testing.assert_array_equal(render(clips, CROP)["mask"], [window(LABELS)] * 2)


def test_precompute_crops_a_kept_mask_or_refuses(tmp_path):
    def stored(record, steps, keep):
        ds = vg.stream([record], [*steps, CROP, T.Render("image")], train=False)
        return vg.precompute(ds, lambda batch: batch["valid"], tmp_path / keep, 1, keep=keep, progress=False)

    np.testing.assert_array_equal(
        stored({"image": PIXELS, "mask": LABELS}, [], "mask")[0]["mask"].whole(), window(LABELS)
    )
    with pytest.raises(ValueError, match="keep='seg'"):
        stored({"jpg": PIXELS, "seg": LABELS}, [T.AsView(image="jpg", mask="seg")], "seg")


class Opening:
    """A source that decodes for itself, as other libraries' do."""

    def __init__(self, files, noise=0):
        self.files, self.noise = files, noise

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        picture = PIL.Image.open(io.BytesIO(self.files[index])).convert("RGB")
        return {"image": picture, "noise": self.noise * np.random.default_rng().random()}


def test_a_picture_that_the_source_cannot_decode_is_a_bad_record():
    ds = vg.recipes.diffusion(Opening([encode(PIXELS), b"junk", encode(PIXELS)[:900]]), [(8, 8), (8, 12)], train=False)
    with pytest.raises(vg.DataError, match="record 1: Pillow cannot"):
        vg.batches(ds, 3)
    assert take(vg.batches(ds, 3, on_error="replace"))[0]["valid"].tolist() == [True, False, False]


@pytest.mark.parametrize("make", [Opening, lambda files: [Opening(files)[index] for index in range(2)]])
def test_a_state_is_refused_on_other_pictures(make):
    def iterator(source):
        return iter(vg.batches(vg.recipes.classification(source, 8), 2))

    files = [encode(PIXELS), encode(PIXELS[::-1])]
    state = iterator(make(files)).get_state()
    iterator(make(files)).set_state(state)
    with pytest.raises(ValueError, match="data was"):
        iterator(make(files[::-1])).set_state(state)
    iterator(Opening(files, noise=1)).set_state(iterator(Opening(files, noise=1)).get_state())


def test_check_finds_a_mask_that_does_not_fit_and_a_missing_picture(capsys):
    good = [{"image": PIXELS, "mask": LABELS}] * 6
    assert not vg.check([*good, {"image": PIXELS, "mask": LABELS.T}, {"image": None, "mask": LABELS}])
    assert re.findall(r"^record (\d)", capsys.readouterr().out, re.MULTILINE) == ["6", "7"]
    assert not vg.check([{"image": PIXELS, "mask": LABELS.T}])


def test_frames_are_a_clip():
    frames = [texture(30, 44, seed) for seed in range(3)]
    for image in (np.stack(frames), list(map(encode, frames))):
        np.testing.assert_array_equal(render({"image": image}, CROP)["image"], list(map(window, frames)))


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "CMYK", "I;16"])
def test_a_pillow_image_looks_like_its_file(mode):
    picture = PIL.Image.fromarray(texture(30, 44, channels=4))
    picture = PIL.Image.fromarray(PIXELS[..., 0] * np.uint16(257)) if mode == "I;16" else picture.convert(mode)
    np.testing.assert_array_equal(decoded(picture), decoded(encode(picture, "TIFF" if mode == "CMYK" else "PNG")))


def test_a_pillow_palette_gives_its_indices_and_an_orientation_is_applied(tmp_path):
    palette = PIL.Image.fromarray(LABELS).convert("P")
    palette.putpalette(list(range(255, 0, -5)))
    np.testing.assert_array_equal(vg.Mask(palette).whole(), LABELS)
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    with PIL.Image.open(path := saved(tmp_path / "turned.png", PIXELS, exif=exif)) as picture:
        fields = [vg.Image(each) for each in (picture, PIL.ImageOps.exif_transpose(picture), path)]
    for field in fields:
        np.testing.assert_array_equal(render(vg.View(image=field))["image"], np.rot90(PIXELS, -1))


def test_a_bad_path_or_pillow_image_is_a_bad_record(tmp_path):
    cut = PIL.Image.open(io.BytesIO(encode(PIXELS)[:900]))
    records = [
        {"image": image}
        for image in (PIXELS, tmp_path / "lost.jpg", tmp_path, cut, "http://127.0.0.1:0/a.jpg", "x" * 9000)
    ]
    ds = vg.recipes.classification(records, 8, train=False)
    for index, message in enumerate(
        ["lost.jpg: it cannot be read", "not a picture file", "record 3", "local", r"^.{9,500}$"], 1
    ):
        with pytest.raises(vg.DataError, match=message):
            ds[index]
    assert take(vg.batches(ds, 6, on_error="replace"))[0]["valid"].tolist() == [True] + [False] * 5


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: CROP.map({"jpg": encode(PIXELS)}), r"AsView\(image="),
        (lambda: vg.recipes.classification([{"img": PIXELS}])[0], r"AsView\(image="),
        (lambda: T.AsView(image="jpg").map({"png": PIXELS}), "no field 'jpg'"),
        (lambda: T.AsView(image="jpg").map({"jpg": PIXELS, "image": PIXELS}), "overwrite"),
        (lambda: T.AsView(image="a", mask="a"), "twice"),
        (lambda: CROP.map({"image": PIXELS, "bbox": [1, 2, 3, 4]}), "'bbox' has no type"),
        (lambda: CROP.map({"image": PIXELS, "normals": PIXELS / 255}), "'normals' has no type"),
        (lambda: T.AsView(boxes="b").map({"image": PIXELS, "b": [[0.1, 0.2, 0.5, 0.6]]}), "fractions"),
        (lambda: CROP.map((PIXELS, 3)), "not a tuple"),
        (lambda: T.Normalize().map({"image": encode(PIXELS)}), "Render"),
        (lambda: vg.stream([{"image": PIXELS}], [T.Render(), CROP])[0], "before Render"),
    ],
)
def test_mistakes_name_their_remedy(mistake, message):
    with pytest.raises((TypeError, ValueError, KeyError), match=message):
        mistake()


def test_as_view_lets_a_rendered_sample_be_cropped():
    ds = vg.stream([{"image": PIXELS}], [T.Render(), T.AsView(), CROP, T.Render()])
    np.testing.assert_array_equal(ds[0]["image"], window(PIXELS))


def test_conversion_stores_the_files_that_a_record_names(tmp_path):
    path = saved(tmp_path / "a.png", PIXELS)
    stored = vg.convert([{"image": str(path), "mask": PIL.Image.fromarray(LABELS)}], tmp_path / "out", workers=0)
    path.unlink()
    assert_same([render(stored[0], CROP)], [{"image": window(PIXELS), "mask": window(LABELS)}])


def noisy(sample, rng, key="noise"):
    return sample | {key: rng.random()}


def noise(ds, key="noise", **options):
    return np.concatenate([batch[key] for batch in take(vg.batches(ds, 4, **options), 2)]).tolist()


def test_a_function_of_a_sample_and_a_generator_is_a_random_step():
    def ds(*steps, seed=0):
        return vg.stream([{"x": 1}], steps, seed=seed)

    draws = noise(ds(noisy))
    assert len(set(draws)) == 8
    assert draws == [np.float32(ds(noisy)[position]["noise"]) for position in range(8)]
    assert draws[2:4] == noise(ds(noisy), shard=(1, 2))[:2]
    assert draws == noise(ds(dict, lambda sample, rng: noisy(sample, rng, "other"), noisy))
    assert not set(draws) & set(noise(ds(noisy, seed=1)))
    assert not set(draws) & set(noise(ds(noisy, functools.partial(noisy, key="second")), "second"))
    assert ds(lambda sample, factor=3: {"x": sample["x"] * factor})[0]["x"] == 3


def test_a_random_function_runs_inside_other_steps():
    views = {"context": [{"x": 1}, {"x": 2}]}
    for shared in (False, True):
        first, second = T.EachView([noisy], shared=shared).random_map(views, np.random.default_rng(0))["context"]
        assert (first["noise"] == second["noise"]) == shared


def test_random_map_on_a_recipe_uses_its_seed():
    def ds(seed):
        return vg.recipes.classification([{"image": PIXELS}], 8, seed=seed)

    draws = noise(ds(1).random_map(noisy))
    assert len(set(draws)) == 8
    assert draws == noise(ds(1).random_map(noisy), threads=0)
    assert not set(draws) & set(noise(ds(2).random_map(noisy)))
    assert not set(noise(ds(1).map(dict).random_map(noisy))) & set(noise(ds(2).map(dict).random_map(noisy)))
    plain = grain.MapDataset.source([{}]).repeat()
    assert noise(ds(1).seed(5).random_map(noisy)) == noise(plain.seed(5).random_map(noisy))
