"""Runs timm, torchvision and big_vision on one picture, and keeps the numbers that the augmentations' tests expect.

    python benchmarks/references.py FOLDER

FOLDER holds the package `big_vision`, and `tensorflow_addons.image`, whose rotate, translate and transform it calls.
"""

import argparse
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

TESTS = Path(__file__).parents[1] / "tests"
sys.path.append(str(TESTS))
import augment_measures as measures  # noqa: E402

DRAWS = 6000


def distinct(draw):
    """Each result of an operation at a fixed magnitude: two, if it has a random sign."""
    return np.unique([np.asarray(draw())[measures.KEPT] for _ in range(24)], axis=0)


def spread(draw, picture):
    return measures.quantiles([measures.of_pixels(draw(), picture) for _ in range(DRAWS)])


def from_torch(picture):
    import dino
    import PIL.Image
    import timm.data
    import torch
    from timm.data import auto_augment, random_erasing
    from torchvision import transforms

    random.seed(0), np.random.seed(0), torch.manual_seed(0)  # noqa: NPY002
    image, F = PIL.Image.fromarray(picture), transforms.functional
    options = {"interpolation": PIL.Image.BICUBIC, "img_mean": (124, 116, 104)}
    for name in auto_augment.rand_augment_choices("", increasing=True):
        for magnitude in (3, 9):
            op = auto_augment.AugmentOp(name, 1, magnitude, options)
            title = name.removesuffix("Increasing").removesuffix("Rel")
            yield f"timm/{title}/{magnitude}", distinct(lambda op=op: op(image))
    for name, amounts in {"brightness": (0.6, 1.4), "contrast": (0.6, 1.4), "saturation": (0.3, 1.8)}.items():
        for amount in amounts:
            yield f"jitter/{name}/{amount}", np.asarray(getattr(F, f"adjust_{name}")(image, amount))[measures.KEPT]
    for amount in (-0.1, 0.3):
        yield f"jitter/hue/{amount}", np.asarray(F.adjust_hue(image, amount))[measures.KEPT]
    for sigma in (0.1, 0.7, 2.0):
        yield f"blur/{sigma}", np.asarray(F.gaussian_blur(image, 23, sigma))[measures.KEPT]

    for name, step in {
        "RandAugment": auto_augment.rand_augment_transform("rand-m9-mstd0.5-inc1", dict(options)),
        "ColorJitter": transforms.ColorJitter(0.4, 0.4, 0.2, 0.1),
        "RandomGrayscale": transforms.RandomGrayscale(0.2),
        "GaussianBlur": transforms.GaussianBlur(13),
        "Solarize": transforms.RandomSolarize(128, 0.2),
    }.items():
        yield f"spread/{name}", spread(lambda step=step: step(image), picture)
    for name, crops in dino.torchvision_crops(tensors=False).items():
        for number, crop in enumerate(crops[:2] if name == "global_crops" else crops[:1]):
            yield f"spread/{name}/{number}", spread(lambda crop=crop: crop(image).permute(1, 2, 0), 128)

    erase = random_erasing.RandomErasing(0.75, mode="const", device="cpu")
    erased = (erase(torch.ones(1, *picture.shape[:2]))[0].numpy() == 0 for _ in range(DRAWS))
    yield "spread/RandomErasing", measures.quantiles(list(map(measures.of_changed_box, erased)))
    for name, alphas in {"mixup": (0.8, 0), "cutmix": (0, 1)}.items():
        mix, rows = timm.data.Mixup(*alphas, label_smoothing=0.1, num_classes=4), []
        for _ in range(DRAWS):
            images, labels = mix(torch.arange(2.0).reshape(2, 1, 1, 1).repeat(1, 1, 30, 44), torch.tensor([3, 1]))
            box = measures.of_changed_box(images[0, 0].numpy() == 1) if name == "cutmix" else ()
            rows.append([100 * images[0].mean(), *(100 * labels[0]), *box[:3]])
        yield f"spread/{name}", measures.quantiles(rows)


def from_tensorflow(picture):
    import tensorflow as tf
    from big_vision.pp import autoaugment

    tf.random.set_seed(0)
    image, constants = tf.constant(picture), autoaugment.HParams(cutout_const=40, translate_const=100)

    def run(name, magnitude):
        function, _, arguments = autoaugment._parse_policy_info(name, 1, float(magnitude), [128] * 3, constants)
        return function(image, *arguments)

    for name in autoaugment.NAME_TO_FUNC.keys() - {"Cutout"}:
        for magnitude in (3, 10, 15):
            yield f"big_vision/{name}/{magnitude}", distinct(tf.function(lambda a=(name, magnitude): run(*a)))
    cut = tf.function(lambda: run("Cutout", 10))
    boxes = [measures.of_changed_box((cut().numpy() != picture).any(axis=-1)) for _ in range(DRAWS)]
    yield "spread/Cutout", measures.quantiles(boxes)
    whole = tf.function(lambda: autoaugment.distort_image_with_randaugment(image, 2, 10), autograph=False)
    yield "spread/big_vision", spread(whole, picture)
    options = {"area_range": (0.05, 1), "min_object_covered": 0, "use_image_if_no_bounding_boxes": True}
    box = tf.function(lambda: tf.image.sample_distorted_bounding_box(picture.shape, tf.zeros([0, 0, 4]), **options))
    boxes = [measures.of_box(*start.numpy()[:2], *size.numpy()[:2]) for start, size, _ in (box() for _ in range(DRAWS))]
    yield "spread/InceptionCrop", measures.quantiles(boxes)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--environments", default=".venv-peers")
    parser.add_argument("--inside", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.inside:
        sys.path.insert(0, arguments.folder)
        sys.path.remove(str(TESTS))  # It has a module called `datasets`.
        environment, file = arguments.inside
        known = dict(np.load(file))
        np.savez_compressed(file, **known, **dict(globals()[f"from_{environment}"](known["picture"])))
        return

    import environments

    from support import texture

    with tempfile.TemporaryDirectory() as scratch:
        np.savez(file := Path(scratch, "references.npz"), picture=texture(120, 150, seed=5))
        for environment in ("tensorflow", "torch"):
            python = environments.python_of(environment, arguments.environments)
            subprocess.run([python, __file__, arguments.folder, "--inside", environment, file], check=True)
        (TESTS / "stored/references.npz").write_bytes(file.read_bytes())


if __name__ == "__main__":
    main()
