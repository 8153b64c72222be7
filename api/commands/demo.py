"""`viewgrain demo`: trains a tiny classifier on sharded batches, and draws batches from several recipes."""

from __future__ import annotations

import contextlib
import importlib.util
import itertools
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import viewgrain as vg
from viewgrain.drawing import batch_sheet
from viewgrain.drawing.sheet import SheetRow, contact_sheet
from viewgrain.grain_sources.source import Source
from viewgrain.pipeline.order.usual import Usual

_DEVICES, _BATCH, _SIZE, _PATCH, _WIDTH = 4, 64, 96, 8, 64


def run(source: Source | None, steps: int, picture: str) -> None:
    if steps < 1:
        raise ValueError("--steps must be at least 1.")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", _DEVICES)
    with tempfile.TemporaryDirectory(prefix="viewgrain-demo-") as folder:
        scenes, sprites, poses = source, None, None
        if source is None:
            scenes = vg.open(vg.sample_data("renders", Path(folder, "renders")))
            sprites = vg.open(vg.sample_data("sprites", Path(folder, "sprites")))
            if all(map(importlib.util.find_spec, ("embreex", "trimesh"))):
                poses = vg.open(vg.sample_data("poses", Path(folder, "poses")))
            source = vg.convert(vg.sample_data("photos", Path(folder, "photos")), Path(folder, "converted"))
            print(f"Generated {len(source)} pictures in class folders and converted them to ArrayRecord.")
        if "image" not in (example := Usual(source).example()):
            raise ValueError(f"The demo needs pictures, and this dataset has only {list(example)}.")
        rows: list[SheetRow] = ["A training batch", *_train(source, steps)]
        if scenes is not None and scenes.groups is not None and "camera" in Usual(scenes).example():
            rows += ["Novel-view pairs", *_novel_view_pairs(scenes)]
        if sprites is not None:
            rows += ["Scenes and their objects", *_objects(sprites)]
            if poses is None:
                print("With the extra `pose`, the picture also shows pose targets.")
            else:
                rows += ["Regions of interest for pose", *_regions_of_interest(poses)]
    contact_sheet(rows).save(picture)
    print(f"Saved a picture of the batches as {picture}")


def _first_batch(ds: Any) -> Any:
    with contextlib.closing(vg.batches(ds, 8, workers=0, on_error="replace").__iter__()) as batches:
        return next(batches)


def _drawn(batch: Any, *keys: str) -> list[SheetRow]:
    return batch_sheet.rows({key: batch[key] for key in (*keys, "valid") if key in batch})


def _novel_view_pairs(source: Source) -> list[SheetRow]:
    batch = _first_batch(vg.recipes.multiview(source, size=_SIZE, novel_view=True))
    keys = ", ".join(key for key in batch if not key.startswith("nv_") and key != "valid")
    print(f"Drew novel-view pairs from {len(source):,} posed views: {keys},")
    print("and the same with nv_ for another view of each object.")
    return _drawn(batch, "img", "nv_img", "nv_depth")


def _objects(source: Source) -> list[SheetRow]:
    batch = _first_batch(vg.recipes.objects(source, _SIZE, crop=56, random_crop=True, flip=True, label_map=True))
    print(f"Cropped and flipped {len(source):,} scenes of sprites together with their masks.")
    return batch_sheet.rows(batch)


def _regions_of_interest(source: Source) -> list[SheetRow]:
    batch = _first_batch(vg.recipes.pose(source, size=_SIZE, output_size=_SIZE, normalize=None))
    print(f"Zoomed in on {len(source):,} posed objects, and cast rays at their meshes for the targets.")
    return _drawn(batch, "roi_img", "roi_xyz", "roi_mask_visib")


def _train(source: Source, steps: int) -> list[SheetRow]:
    """Trains the classifier, printing its loss. Returns a picture of part of the first batch."""
    try:
        labels = source.labels
    except vg.DataError:  # They are inside the records, and one of those is bad.
        labels = None
    labelled = labels is not None and labels.min() >= 0
    names = source.class_names if labelled else ("top left", "top right", "bottom left", "bottom right")
    classes = int(labels.max()) + 1 if labels is not None and labelled else len(names)
    task = f"{classes:,} classes" if labelled else "no class labels, so the task is to find the brightest quarter"
    print(f"Training on {len(source):,} records ({task}), in batches of {_BATCH} over {_DEVICES} CPU devices.")

    mesh = Mesh(np.array(jax.devices()), ("data",))
    ds = vg.recipes.classification(source, size=_SIZE)
    if not labelled:
        ds = ds.map(_label_by_brightest_quarter)
    state = jax.device_put(_initial_state(classes), NamedSharding(mesh, PartitionSpec()))
    losses = []
    with contextlib.closing(
        vg.batches(ds, _BATCH, sharding=NamedSharding(mesh, PartitionSpec("data")), on_error="replace").__iter__()
    ) as batches:
        batch = next(batches)
        rows = batch_sheet.rows(batch, batch_sheet.Classes(names))
        jax.block_until_ready(_train_step(state, batch))  # Compiles, outside the timing.

        start = time.perf_counter()
        for step, batch in enumerate(itertools.islice(batches, steps), 1):
            state, loss = _train_step(state, batch)
            losses.append(float(loss))
            if step in (1, steps) or step % max(1, steps // 6) == 0:
                print(f"step {step:4}  loss {np.mean(losses):.3f}")
                losses.clear()
        print(f"{steps * _BATCH / (time.perf_counter() - start):,.0f} images/s, training included.")
    return rows


def _label_by_brightest_quarter(sample: dict[str, Any]) -> dict[str, Any]:
    quarters = sample["image"].reshape(2, _SIZE // 2, 2, -1).sum(axis=(1, 3))
    return sample | {"label": quarters.argmax()}


def _initial_state(classes: int) -> Any:
    rng = np.random.default_rng(0)
    inputs = _PATCH * _PATCH * 3
    weights = {
        "patch": rng.normal(0, inputs**-0.5, (inputs, _WIDTH)).astype(np.float32),
        "bias": np.zeros(_WIDTH, np.float32),
        "output": np.zeros((4 * _WIDTH, classes), np.float32),
    }
    return weights, jax.tree.map(np.ones_like, weights)


def _loss(weights: Any, batch: dict[str, jax.Array]) -> jax.Array:
    """Returns the cross-entropy of a small model: a dense layer on patches, a mean per quarter, and a linear head."""
    side = _SIZE // _PATCH
    patches = vg.transforms.normalize(batch["image"]).reshape(-1, side, _PATCH, side, _PATCH * 3).swapaxes(2, 3)
    hidden = jax.nn.relu(patches.reshape(-1, side, side, _PATCH * _PATCH * 3) @ weights["patch"] + weights["bias"])
    pooled = hidden.reshape(-1, 2, side // 2, 2, side // 2, _WIDTH).mean(axis=(2, 4))
    scores = jax.nn.log_softmax(pooled.reshape(-1, 4 * _WIDTH) @ weights["output"])
    return -jnp.take_along_axis(scores, batch["label"][:, None], axis=1).mean()


@jax.jit
def _train_step(state: Any, batch: dict[str, jax.Array]) -> tuple[Any, jax.Array]:
    """Takes one step of RMSProp."""
    weights, squares = state
    loss, gradients = jax.value_and_grad(_loss)(weights, batch)
    squares = jax.tree.map(lambda s, g: 0.8 * s + 0.2 * g * g, squares, gradients)
    weights = jax.tree.map(lambda w, g, s: w - 0.003 * g / jnp.sqrt(s + 1e-12), weights, gradients, squares)
    return (weights, squares), loss
