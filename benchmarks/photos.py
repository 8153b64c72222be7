"""Loaders for class folders of photos.

Every loader does the same work: a random resized crop to 224, a random flip, uint8 batches. All antialias, but for
one of tf.data's. Each imports its own libraries, because the peers live in other environments.
"""

import math
from pathlib import Path

import numpy as np
from common import CORES, Target, converted, converted_floor, floor, prepared, torch_batches

SIZE, BATCH = 224, 64
MAX_SIDE, QUALITY = 512, 90


def files_in(folder):
    return sorted(Path(folder).glob("*/*"))


def labelled(folder):
    labels = {path: label for label, path in enumerate(sorted(Path(folder).glob("*/")))}
    return [(str(file), labels[file.parent]) for file in files_in(folder)]


def shrunk(folder):
    return converted(folder, "photos", max_side=MAX_SIDE, quality=QUALITY)


def recipe(source):
    import viewgrain as vg

    return vg.recipes.classification(source)


def viewgrain(folder, convert):
    import viewgrain as vg

    source = shrunk(folder) if convert else vg.open(folder)
    return (batch["image"] for batch in vg.batches(recipe(source), BATCH))


def torch_loader(folder, workers, tensors):
    from torchvision import datasets, io
    from torchvision.transforms import v2

    steps = [v2.RandomResizedCrop(SIZE, antialias=True), v2.RandomHorizontalFlip()]
    if tensors:
        dataset = datasets.ImageFolder(folder, v2.Compose(steps), loader=lambda path: io.decode_image(path, "RGB"))
    else:
        dataset = datasets.ImageFolder(folder, v2.Compose([*steps, v2.PILToTensor()]))
    return (images for images, _ in torch_batches(dataset, BATCH, workers))


def grain_pillow(folder, batch_first):
    import grain
    from PIL import Image

    def crop_box(width, height, rng):
        for _ in range(10):
            area, ratio = width * height * rng.uniform(0.08, 1), math.exp(rng.uniform(-1, 1) * math.log(4 / 3))
            w, h = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if 0 < w <= width and 0 < h <= height:
                x, y = rng.integers(width - w + 1), rng.integers(height - h + 1)
                return x, y, x + w, y + h
        return 0, 0, width, height

    def load(item, rng):
        with Image.open(item[0]) as file:
            picture = file.convert("RGB").resize((SIZE, SIZE), Image.BILINEAR, box=crop_box(*file.size, rng))
        if rng.random() < 0.5:
            picture = picture.transpose(Image.FLIP_LEFT_RIGHT)
        return {"image": np.asarray(picture), "label": item[1]}

    dataset = grain.MapDataset.source(labelled(folder)).seed(0).shuffle().repeat().random_map(load)
    if batch_first:
        batches = dataset.batch(BATCH).to_iter_dataset(grain.ReadOptions(CORES, 2 * CORES))
    else:
        batches = dataset.to_iter_dataset().batch(BATCH)
    return (batch["image"] for batch in batches)


def dali(folder):
    from nvidia.dali import fn, pipeline_def, types

    @pipeline_def(batch_size=BATCH, num_threads=CORES, device_id=None, seed=0)
    def steps():
        files, labels = zip(*labelled(folder), strict=True)
        data, labels = fn.readers.file(files=list(files), labels=list(labels), shuffle_after_epoch=True)
        images = fn.decoders.image_random_crop(data, random_area=[0.08, 1.0], random_aspect_ratio=[3 / 4, 4 / 3])
        images = fn.resize(images, size=[SIZE, SIZE], interp_type=types.INTERP_LINEAR, antialias=True)
        return fn.flip(images, horizontal=fn.random.coin_flip()), labels

    pipeline = steps()
    while True:
        yield pipeline.run()[0].as_array()


def tf_data(folder, antialias):
    import tensorflow as tf

    def load(path, label):
        data = tf.io.read_file(path)
        start, size, _ = tf.image.sample_distorted_bounding_box(
            tf.io.extract_jpeg_shape(data),
            tf.zeros([1, 0, 4]),
            min_object_covered=0,
            aspect_ratio_range=(3 / 4, 4 / 3),
            area_range=(0.08, 1),
            max_attempts=10,
            use_image_if_no_bounding_boxes=True,
        )
        image = tf.io.decode_and_crop_jpeg(data, tf.concat([start[:2], size[:2]], 0), channels=3)
        image = tf.cast(tf.image.resize(image, (SIZE, SIZE), antialias=antialias), tf.uint8)
        return tf.image.random_flip_left_right(image), label

    files, labels = map(list, zip(*labelled(folder), strict=True))
    dataset = tf.data.Dataset.from_tensor_slices((files, labels)).shuffle(len(files)).repeat()
    dataset = dataset.map(load, tf.data.AUTOTUNE, deterministic=False).batch(BATCH).prefetch(tf.data.AUTOTUNE)
    return (images for images, _ in dataset)


def ffcv(folder):
    from ffcv import fields, loader, transforms, writer
    from ffcv.fields.decoders import IntDecoder, RandomResizedCropRGBImageDecoder
    from torchvision.datasets import ImageFolder

    def write(path):
        image = fields.RGBImageField("jpg", max_resolution=MAX_SIDE, jpeg_quality=QUALITY)
        columns = {"image": image, "label": fields.IntField()}
        writer.DatasetWriter(str(path), columns, num_workers=CORES).from_indexed_dataset(ImageFolder(folder))

    count = len(files_in(folder))
    batches = loader.Loader(
        str(prepared("photos.beton", write)),
        BATCH,
        num_workers=CORES,
        order=loader.OrderOption.RANDOM,
        indices=np.arange(max(count, 10**6)) % count,  # One long epoch, as for torch.
        pipelines={
            "image": [RandomResizedCropRGBImageDecoder((SIZE, SIZE)), transforms.RandomHorizontalFlip()],
            "label": [IntDecoder()],
        },
    )
    while True:
        yield from (images for images, _ in batches)


def bare(folder, convert):
    from simplejpeg import decode_jpeg

    def load(files):
        for file in files:
            decode_jpeg(file.read_bytes(), strict=False)

    if convert:
        return converted_floor(shrunk(folder), lambda fields: decode_jpeg(fields["image"]["data"]), BATCH)
    return floor(load, files_in(folder), BATCH)


# A function from the folder to endless batches, and the package whose version and environment go with it.
LOADERS = {
    "viewgrain": (lambda folder: viewgrain(folder, False), "viewgrain"),
    "torch, v2 on tensors, a worker a core": (lambda folder: torch_loader(folder, CORES, True), "torchvision"),
    "torch, v2 on tensors, two workers a core": (lambda folder: torch_loader(folder, 2 * CORES, True), "torchvision"),
    "torch, v2 on Pillow, a worker a core": (lambda folder: torch_loader(folder, CORES, False), "torchvision"),
    "DALI on the CPU": (dali, "nvidia-dali-cuda120"),
    "tf.data, antialiased": (lambda folder: tf_data(folder, True), "tensorflow-cpu"),
    "tf.data, not antialiased": (lambda folder: tf_data(folder, False), "tensorflow-cpu"),
    "Grain with Pillow, defaults": (lambda folder: grain_pillow(folder, False), "grain"),
    "Grain with Pillow, a batch a core": (lambda folder: grain_pillow(folder, True), "grain"),
    "floor": (lambda folder: bare(folder, False), "simplejpeg"),
    "viewgrain, converted": (lambda folder: viewgrain(folder, True), "viewgrain"),
    "FFCV, converted": (ffcv, "ffcv"),
    "floor, converted": (lambda folder: bare(folder, True), "simplejpeg"),
}
# Variants that lose to another of the same peer. They run only with --every-peer.
SLOWER = [
    "torch, v2 on tensors, two workers a core",
    "torch, v2 on Pillow, a worker a core",
    "Grain with Pillow, defaults",
]
TARGETS = [
    Target("viewgrain", "tf.data, not antialiased", 1.25, 1.8, "floor", release=(1.1, 1.4)),
    Target("viewgrain", "torch|DALI|Grain|tf.data, antialiased", 2.2, 3, "floor", release=(1.1, 1.4)),
    Target("viewgrain, converted", "FFCV", 2, 3, "floor, converted"),
]


def check(images):
    assert images.dtype == np.uint8
    assert images.shape in ((BATCH, SIZE, SIZE, 3), (BATCH, 3, SIZE, SIZE))


def comparable(images):
    """Arrays, channels last, whose statistics must agree between loaders."""
    images = np.asarray(images)
    return {"image": (images if images.shape[-1] == 3 else np.moveaxis(images, 1, -1))[:, ::4]}


def generate(folder, count=400):
    """Noise at every scale, with about the size and the bytes of ImageNet's photos."""
    import cv2

    rng = np.random.default_rng(0)
    for number in range(count):
        size = (500, int(rng.integers(330, 460)))[:: rng.choice([1, -1])]
        layers = (
            rng.normal(0, 14, (side, side, 1)) + rng.normal(0, 5, (side, side, 3)) for side in (3, 9, 27, 81, 300)
        )
        picture = sum(cv2.resize(layer.astype(np.float32), size) for layer in layers) + np.float32([100, 115, 130])
        (folder / f"class_{number % 10}").mkdir(parents=True, exist_ok=True)
        path = folder / f"class_{number % 10}/{number}.jpg"
        cv2.imwrite(str(path), picture.clip(0, 255).astype(np.uint8), [cv2.IMWRITE_JPEG_QUALITY, 96])
