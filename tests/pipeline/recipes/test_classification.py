import jax
import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import viewgrain as vg
from support import FORMATS, assert_same, difference, real, take


@pytest.fixture(params=["generated", "photos"])
def folder(request, pictures):
    return pictures if request.param == "generated" else real(request.param)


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
