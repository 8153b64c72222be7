"""The sources of Hugging Face's `datasets` and of TFDS, through our loader and through Grain's."""

import datasets
import grain
import numpy as np
import PIL.Image
import pytest
import tensorflow_datasets as tfds
from tensorflow_datasets.core.utils import gcs_utils

import viewgrain as vg
from support import assert_same, encode, take, texture
from viewgrain import transforms as T

pytestmark = pytest.mark.slow

PICTURES = [texture(40 + 3 * i, 70 - 3 * i, i) for i in range(10)]
MASKS = [picture[..., 0] // 32 for picture in PICTURES]
VIEWS = [vg.View(image=vg.Image(PICTURES[i]), mask=vg.Mask(MASKS[i]), label=i % 3) for i in range(10)]
NAMES = T.AsView(image="img", mask="annotation")
STEPS = [T.RandomResizedCrop((16, 24)), T.RandomFlip(), T.Render(["image", "mask", "label"])]


def rows():
    return [{"img": encode(PICTURES[i]), "annotation": encode(MASKS[i]), "label": i % 3} for i in range(10)]


def hugging_face(folder, decode):
    picture = datasets.Image(decode=decode)
    features = datasets.Features(img=picture, annotation=picture, label=datasets.ClassLabel(num_classes=3))
    datasets.Dataset.from_list(rows(), features).save_to_disk(folder)
    return datasets.load_from_disk(folder)


class Mine(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        pictures = {"img": tfds.features.Image(), "annotation": tfds.features.Image(shape=(None, None, 1))}
        features = tfds.features.FeaturesDict(pictures | {"label": tfds.features.ClassLabel(num_classes=3)})
        return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

    def _split_generators(self, manager):
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        yield from enumerate(rows())


def tensorflow_datasets(folder, decode):
    Mine(data_dir=folder, file_format="array_record").download_and_prepare()
    skipped = None if decode else dict.fromkeys(["img", "annotation"], tfds.decode.SkipDecoding())
    return tfds.builder_from_directory(folder / "mine/1.0.0").as_data_source(split="train", decoders=skipped)


@pytest.fixture(
    scope="module",
    params=[(make, decode) for make in (hugging_face, tensorflow_datasets) for decode in (True, False)],
    ids=lambda each: f"{each[0].__name__}-{'decoded' if each[1] else 'files'}",
)
def source(request, tmp_path_factory):
    gcs_utils._is_gcs_disabled = True
    return request.param[0](tmp_path_factory.mktemp("theirs"), request.param[1])


def flat(batches):
    """TFDS gives a decoded mask one channel."""
    return [batch | {"mask": batch["mask"].reshape(batch["image"].shape[:3])} for batch in batches]


def test_recipes_and_streams_give_the_batches_of_the_same_views(source):
    named = grain.MapDataset.source(source).map(NAMES)
    for make in (
        lambda records, first: vg.stream(source if first else records, [*first, *STEPS]),
        lambda records, _: vg.recipes.classification(records, 16, keep="mask"),
        lambda records, _: vg.recipes.diffusion(records, [(16, 24), (24, 16)], keep="mask"),
    ):
        assert_same(flat(take(vg.batches(make(named, [NAMES]), 4), 4)), take(vg.batches(make(VIEWS, []), 4), 4))
    assert vg.check(named)


def test_a_source_that_calls_its_picture_image_needs_nothing(tmp_path):
    theirs = datasets.Dataset.from_dict({"image": list(map(PIL.Image.fromarray, PICTURES)), "label": np.arange(10) % 3})
    expected = take(vg.batches(vg.recipes.classification(VIEWS, 16), 4), 3)
    assert_same(take(vg.batches(vg.recipes.classification(theirs, 16), 4, workers=1), 3), expected)


def in_a_map_dataset(source, first, workers):
    ds = grain.MapDataset.source(source).seed(0).shuffle().apply([*(first or [T.AsView()]), *STEPS]).batch(5)
    return list(ds.to_iter_dataset().mp_prefetch(grain.MultiprocessingOptions(workers)))


def in_a_data_loader(source, first, workers):
    sampler = grain.samplers.IndexSampler(len(source), shuffle=True, num_epochs=1, seed=0)
    operations = [*first, *STEPS, grain.transforms.Batch(10)]
    return list(grain.DataLoader(data_source=source, sampler=sampler, operations=operations, worker_count=workers))


@pytest.mark.parametrize("load", [in_a_map_dataset, in_a_data_loader])
def test_grains_own_loaders(source, load, request):
    workers = int("files" in request.node.name if load is in_a_data_loader else "decoded" in request.node.name)
    assert_same(flat(load(source, [NAMES], workers)), load(VIEWS, [], 0))
