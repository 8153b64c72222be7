"""SAVi++'s training batches from MOVi-shaped records: 6 frames of 24, one random crop, and coloured flow."""

import math
import os
import subprocess
from pathlib import Path

import numpy as np
from common import Target, converted

BATCH, FRAMES, SIZE, OBJECTS = 16, 6, 128, 23


def opened(folder, convert):
    import viewgrain as vg

    return converted(folder, "movi", split="train") if convert else vg.open(folder, split="train")


def recipe(source):
    import viewgrain as vg

    return vg.recipes.objects(source, SIZE, preset="savi++")


def viewgrain(folder, convert):
    import viewgrain as vg

    yield from vg.batches(recipe(opened(folder, convert)), BATCH)


def savi_steps(tf, record, frames_of):
    """`frames_of(name, start)` gives a feature's decoded frames."""
    start = FRAMES * tf.random.uniform((), 0, record["metadata"]["num_frames"] // FRAMES, tf.int32)
    video = tf.image.convert_image_dtype(frames_of("video", start), tf.float32)
    corner, sides, _ = tf.image.sample_distorted_bounding_box(
        tf.shape(video)[1:], [[[0, 0, 1, 1]]], min_object_covered=0.75, aspect_ratio_range=(3 / 4, 4 / 3)
    )

    def cropped(frames, method="bilinear"):
        return tf.image.resize(frames[:, corner[0] :, corner[1] :][:, : sides[0], : sides[1]], (SIZE, SIZE), method)

    def values(name):
        low, high = tf.unstack(record["metadata"][f"{name}_range"])
        return cropped(tf.cast(frames_of(name, start), tf.float32) / 65535 * (high - low) + low)

    shape, low, extent = (tf.cast(each[:2], tf.float32) for each in (tf.shape(video)[1:], corner, sides))
    down, right = tf.unstack(values("backward_flow") * SIZE / extent, axis=-1)
    saturation = tf.minimum(tf.sqrt(down**2 + right**2) * 50 / math.hypot(SIZE, SIZE), 1)
    colours = tf.image.hsv_to_rgb(tf.stack([(tf.atan2(right, down) / math.pi + 1) / 2, saturation, saturation**0], -1))
    times, listed = record["instances"]["bbox_frames"], record["instances"]["bboxes"].flat_values
    places = tf.stack([tf.cast(times.flat_values, tf.int32), tf.cast(times.value_rowids(), tf.int32)], axis=1)
    boxes = tf.scatter_nd(places, listed, (record["metadata"]["num_frames"], OBJECTS, 4))[start : start + FRAMES]
    boxes = tf.clip_by_value((boxes * tf.tile(shape, [2]) - tf.tile(low, [2])) / tf.tile(extent, [2]), 0, 1)
    return {
        "video": cropped(video),
        "segmentations": tf.cast(cropped(frames_of("segmentations", start), "nearest")[..., 0], tf.int32),
        "boxes": boxes * tf.cast(tf.reduce_all(boxes[..., 2:] > boxes[..., :2], -1, keepdims=True), tf.float32),
        "flow": tf.image.convert_image_dtype(tf.image.convert_image_dtype(colours, tf.uint8), tf.float32),
        "depth": tf.math.log(1 + values("depth")),
        "padding_mask": tf.ones((FRAMES, SIZE, SIZE), tf.uint8),
    }


def tf_data(folder, tuned):
    """SAVi lets TFDS decode every frame. Tuned, it parses only the features that it needs, and decodes 6 frames."""
    import tensorflow as tf
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.utils import gcs_utils

    gcs_utils._is_gcs_disabled = True
    builder = tfds.builder_from_directory(next(Path(folder).rglob("features.json")).parent)
    pictures, decoders = ("video", "segmentations", "depth") if tuned else (), None
    if tuned:
        wanted = dict.fromkeys((*pictures, "backward_flow", "metadata"), True)
        skipped = {name: tfds.decode.SkipDecoding() for name in pictures}
        decoders = tfds.decode.PartialDecoding(wanted | {"instances": {"bboxes", "bbox_frames"}}, skipped)

    def prepare(record):
        def frames_of(name, start):
            frames = record[name][start : start + FRAMES]
            if name not in pictures:
                return frames
            feature = builder.info.features[name]
            return tf.stack([tf.io.decode_png(frames[t], feature.shape[-1], feature.tf_dtype) for t in range(FRAMES)])

        return savi_steps(tf, record, frames_of)

    settings = tfds.ReadConfig(try_autocache=False)  # The real dataset is far too large for that.
    records = builder.as_dataset(split="train", shuffle_files=True, decoders=decoders, read_config=settings).repeat()
    clips = records.map(prepare, num_parallel_calls=tf.data.AUTOTUNE, deterministic=False).shuffle(4 * BATCH)
    yield from clips.batch(BATCH, drop_remainder=True).prefetch(tf.data.AUTOTUNE).as_numpy_iterator()


LOADERS = {
    "viewgrain": (lambda folder: viewgrain(folder, False), "viewgrain"),
    "viewgrain, converted": (lambda folder: viewgrain(folder, True), "viewgrain"),
    "tf.data, as SAVi has it": (lambda folder: tf_data(folder, False), "tensorflow-cpu"),
    "tf.data, tuned": (lambda folder: tf_data(folder, True), "tensorflow-cpu"),
}
SLOWER = ["tf.data, as SAVi has it"]
TARGETS = [
    Target("viewgrain", "tf.data", 1, release=(1.5, 2.5)),
    Target("viewgrain, converted", "tf.data", 3, release=(1.5, 2.5)),
]


def check(batch):
    pixels = BATCH, FRAMES, SIZE, SIZE
    expected = {
        **{name: ("float32", (*pixels, 1 if name == "depth" else 3)) for name in ("video", "flow", "depth")},
        "segmentations": ("int32", pixels),
        "padding_mask": ("uint8", pixels),
        "boxes": ("float32", (BATCH, FRAMES, OBJECTS, 4)),
    }
    assert {name: (batch[name].dtype.name, batch[name].shape) for name in expected} == expected


def comparable(batch):
    frames = {name: np.asarray(batch[name]) for name in ("video", "flow", "depth", "segmentations")}
    return {name: array.reshape(-1, SIZE, SIZE, array[0, 0, 0, 0].size) for name, array in frames.items()} | {
        "boxes": np.asarray(batch["boxes"])
    }


def generate(folder):
    import environments

    python = environments.python_of("tensorflow", os.environ["BENCH_ENVIRONMENTS"])
    subprocess.run([python, Path(__file__).with_name("write_movi.py"), folder], check=True, capture_output=True)
