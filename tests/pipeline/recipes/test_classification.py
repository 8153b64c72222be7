import collections
import functools
import tarfile

import jax
import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import viewgrain as vg
from support import FORMATS, assert_same, difference, encode, pillow_resize, real, take, texture, write_files
from viewgrain import transforms as T


@pytest.fixture(params=["generated", "photos"])
def folder(request, pictures):
    return pictures if request.param == "generated" else real(request.param)


@pytest.mark.slow
def test_evaluation_matches_pillow(folder):
    source = vg.open(folder)
    differences = []
    for index, sample in enumerate(vg.recipes.classification(source, train=False)):
        picture = PIL.ImageOps.exif_transpose(PIL.Image.open(folder / source.name(index))).convert("RGB")
        width, height = (round(side * 256 / min(picture.size)) for side in picture.size)
        left, top = (width - 224) // 2, (height - 224) // 2
        expected = picture.resize((width, height), PIL.Image.BILINEAR).crop((left, top, left + 224, top + 224))
        differences.append(difference(sample["image"], np.asarray(expected)).mean())
    print(f"Grey levels from Pillow: mean {np.mean(differences):.3f}, worst picture {max(differences):.3f}")
    assert np.mean(differences) < 0.3  # The promise is 0.7.
    assert max(differences) < 0.7


@pytest.mark.slow
def test_all_containers_feed_a_jitted_step_the_same_batches(folder, tmp_path):
    sharding = NamedSharding(Mesh(np.array(jax.devices()), ("data",)), PartitionSpec("data"))
    sources = [vg.open(folder), *(vg.convert(folder, tmp_path / name, name, workers=0) for name in FORMATS)]
    runs = [vg.batches(vg.recipes.classification(source), 64, sharding=sharding) for source in sources]
    expected = take(runs[0], 7)
    for run in runs[1:]:
        assert_same(take(run, 7), expected)
        assert iter(run).get_state() == iter(runs[0]).get_state()
    step = jax.jit(lambda batch: vg.transforms.normalize(batch["image"], "[0,1]").mean())
    assert step(expected[0]) == pytest.approx(np.mean(np.asarray(expected[0]["image"])) / 255, rel=1e-3)


def test_options(pictures):
    source = vg.open(pictures)
    plain = vg.recipes.classification(source, 32)[5]
    changed = vg.recipes.classification(source, 32, "[-1,1]", channels_first=True)[5]
    assert sorted(plain) == ["image", "index", "label"]
    assert plain["label"] == source.labels[plain["index"]]
    np.testing.assert_array_equal(
        changed["image"], plain["image"].transpose(2, 0, 1) / np.float32(127.5) - 1, strict=True
    )


def torchvisions(path, size, edge, filter):
    """Its `Resize` rounds the longer side down, and its `CenterCrop` rounds halves to even."""
    picture = PIL.Image.open(path).convert("RGB")
    width, height = (int(edge * side / min(picture.size)) for side in picture.size)
    left, top = round((width - size) / 2), round((height - size) / 2)
    resized = pillow_resize(picture, (width, height), PIL.Image.Resampling[filter.upper()])
    return np.asarray(resized.crop((left, top, left + size, top + size)))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Palette images")
@pytest.mark.parametrize(
    ("name", "size", "edge", "filter"),
    [
        ("generated", 48, 50, "bicubic"),
        ("generated", 384, 450, "lanczos"),
        ("photos_5_per_class", 224, 256, "bilinear"),
        ("exif_orientation", 224, 235, "bicubic"),
        ("jpeg_cmyk", 224, 232, "bilinear"),
        ("pngsuite", 16, 18, "bicubic"),
    ],
)
def test_the_reference_crop_is_exact(pictures, name, size, edge, filter):
    folder = pictures if name == "generated" else real(name)
    source = vg.open(folder, layout="pictures")
    options = {"crop_fraction": size / edge, "interpolation": filter, "reference": "torchvision"}
    for index, sample in enumerate(vg.recipes.classification(source, size, train=False, **options)):
        if not PIL.Image.open(path := folder / source.name(index)).mode.startswith("I"):  # Pillow clips 16-bit grey.
            np.testing.assert_array_equal(sample["image"], torchvisions(path, size, edge, filter), path.name)


def test_the_reference_crop_neither_turns_nor_decodes_smaller(tmp_path):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    write_files(tmp_path, {"a.jpg": encode(texture(400, 610), "JPEG", exif=exif)})
    ds = vg.recipes.classification(vg.open(tmp_path), 32, train=False, crop_fraction=0.95, reference="torchvision")
    np.testing.assert_array_equal(ds[0]["image"], torchvisions(tmp_path / "a.jpg", 32, 33, "bilinear"))


@pytest.mark.parametrize("filter", ["bicubic", "lanczos"])
def test_the_resizing_steps_take_a_filter(pictures, filter):
    source = vg.open(pictures)
    originals = [PIL.Image.open(pictures / source.name(index)) for index in range(len(source))]
    for step in (T.Resize, T.ResizeShortestEdge, T.ResizeToCover):
        ds = vg.stream(source, [step(64, interpolation=filter), T.Crop(64, top=0, left=0), T.Render()], train=False)
        (batch,) = vg.batches(ds, len(source))
        for image, original, view in zip(batch["image"], originals, source, strict=True):
            resized = original.resize(step(64).map(view).size[::-1], PIL.Image.Resampling[filter.upper()])
            assert difference(image, np.asarray(resized)[:64, :64]).mean() < 0.3
    plain, sharp = (vg.recipes.classification(source, 64, interpolation=each)[0] for each in ("bilinear", filter))
    assert 0.3 < difference(plain["image"], sharp["image"]).mean() < 8


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", np.float16])
def test_clips_statistics_in_a_narrow_dtype(pictures, dtype):
    source = vg.open(pictures)
    (levels,) = take(vg.batches(vg.recipes.classification(source, 128), 8), 1)
    mean, std = np.array([[0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]])
    ds = vg.recipes.classification(source, 128, "clip", dtype=dtype, channels_first=True)
    (batch,) = take(vg.batches(ds, 8, workers=int(dtype == "bfloat16")), 1)
    assert batch["image"].dtype == dtype
    images = batch["image"].transpose(0, 2, 3, 1)
    np.testing.assert_allclose(images.astype(float), (levels["image"] / 255 - mean) / std, rtol=2**-8, atol=1e-6)
    np.testing.assert_array_equal(T.normalize(levels["image"], "clip", dtype=dtype), images, strict=True)


def test_grey_output(pictures):
    colour, grey = (vg.recipes.classification(vg.open(pictures), 40, grayscale=each)[3] for each in (False, True))
    expected = np.asarray(PIL.Image.fromarray(colour["image"]).convert("L"))[..., None]
    np.testing.assert_array_equal(grey["image"], expected, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe",
    [
        functools.partial(vg.recipes.classification, augment="deit", normalize="imagenet", channels_first=True),
        functools.partial(vg.recipes.classification, augment="deit", normalize="[0,1]", grayscale=True),
        functools.partial(vg.recipes.classification, augment="big_vision"),
        functools.partial(vg.recipes.classification, augment=[T.ColorJitter(0.4), T.RandomErasing()]),
        functools.partial(vg.recipes.multi_crop, local_size=16, normalize="imagenet", channels_first=True),
        functools.partial(vg.recipes.multi_crop, form="simclr"),
    ],
)
def test_augmented_batches_depend_on_the_seed_and_position_alone(pictures, recipe):
    ds = recipe(vg.open(pictures), 112)
    (whole,) = take(vg.batches(ds, 12, start_step=5), 1)
    (half,) = take(vg.batches(recipe(vg.open(pictures), 112), 12, shard=(1, 2), start_step=5, threads=0), 1)
    assert_same([half], [{key: values[6:] for key, values in whole.items()}])
    key = "image" if "image" in whole else "global_crops"
    np.testing.assert_array_equal(whole[key], [ds[position][key] for position in range(60, 72)])
    assert not np.array_equal(ds[0][key], vg.recipes.classification(vg.open(pictures), 112)[0]["image"])


def test_evaluation_is_not_augmented(pictures):
    evaluation = functools.partial(vg.recipes.classification, vg.open(pictures), 32, train=False)
    assert_same(list(evaluation(augment="big_vision")), list(evaluation()))


@pytest.mark.parametrize("reference", [None, "torchvision"])
@pytest.mark.parametrize("given", [None, "bilinear", "lanczos"])
def test_deit_evaluates_with_its_own_filter_unless_told_otherwise(given, reference):
    pixels, options = texture(80, 120), {"interpolation": given} if given else {}
    source = [vg.View(image=vg.Image(pixels))]
    ds = vg.recipes.classification(source, 28, train=False, augment="deit", reference=reference, **options)
    resized = PIL.Image.fromarray(pixels).resize((48, 32), PIL.Image.Resampling[(given or "bicubic").upper()])
    assert difference(ds[0]["image"], np.asarray(resized)[2:30, 10:38]).max() <= 1


@pytest.mark.parametrize(
    ("given", "crop", "moves"), [(None, "bicubic", "bicubic"), ("bilinear",) * 3, ("lanczos", "lanczos", "bicubic")]
)
def test_deit_trains_with_the_filter_that_it_is_given(pictures, given, crop, moves):
    steps = [T.RandomResizedCrop(32, interpolation=crop), T.RandomFlip()]
    steps += [T.RandAugment(fill=(124, 116, 104), interpolation=moves), T.Render(), T.RandomErasing(0.25)]
    source = vg.open(pictures)
    ds, by_hand = vg.recipes.classification(source, 32, augment="deit", interpolation=given), vg.stream(source, steps)
    assert_same([ds[position] for position in range(16)], [by_hand[position] for position in range(16)])


def test_captions_reach_a_tokenizer(tmp_path):
    with tarfile.open(tmp_path / "shard-000.tar", "w") as archive:
        for name, data in {"0.jpg": encode(texture(40, 60), "JPEG"), "0.txt": "é cat", "0.json": '{"w": 6}'}.items():
            archive.add(write_files(tmp_path / "files", {name: data}) / name, name)

    def tokenize(text):
        ids = list(text.encode()[:8].ljust(8, b"\0"))
        return collections.UserDict(input_ids=ids, attention_mask=[int(each > 0) for each in ids])

    steps = [T.Apply(tokenize, "txt"), T.Apply(lambda facts: facts["w"], "json")]
    ds = vg.recipes.classification(vg.open(tmp_path / "shard-000.tar"), 16, keep=["txt", "json"], steps=steps)
    (batch,) = take(vg.batches(ds, 2), 1)
    assert batch["txt"]["input_ids"].tolist() == [[195, 169, 32, 99, 97, 116, 0, 0]] * 2
    assert batch["json"].tolist() == [6, 6]


@pytest.mark.parametrize(
    "options", [{"reference": "timm"}, {"augment": "dino"}, {"dtype": "bfloat16"}, {"crop_fraction": 256}]
)
def test_bad_options_are_named(pictures, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        vg.recipes.classification(vg.open(pictures), **options)
