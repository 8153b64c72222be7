"""Shows that facebook/detr-resnet-50 finds the same objects through viewgrain as through its own processor.

    python benchmarks/detr.py DATA/coco

The model runs in the peers' torch environment, and is downloaded by name. Our predictions go through
`write_coco_results`, so the comparison is in the original pictures' pixels.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

MODEL = "facebook/detr-resnet-50"
# An object that one side is sure of must be found by the other. Near a threshold, any rounding decides.
SURE, FOUND, LEAST_IOU = 0.9, 0.5, 0.8


def predict(scratch):
    """Runs in torch's environment, on our batches and on the files."""
    import torch
    from PIL import Image
    from transformers import AutoImageProcessor, DetrForObjectDetection

    model, processor = DetrForObjectDetection.from_pretrained(MODEL).eval(), AutoImageProcessor.from_pretrained(MODEL)
    torch.set_grad_enabled(False)
    for number, file in enumerate(json.loads((scratch / "files.json").read_text())):
        batch, picture = np.load(scratch / f"{number}.npz"), Image.open(file).convert("RGB")
        height, width = batch["pixel_mask"][0].sum(axis=0).max(), batch["pixel_mask"][0].sum(axis=1).max()
        pixels = torch.from_numpy(batch["image"])
        runs = {
            "processor": (processor(picture, return_tensors="pt"), picture.size[::-1]),
            "unpadded": ({"pixel_values": pixels[..., :height, :width]}, (height, width)),
            "padded": ({"pixel_values": pixels, "pixel_mask": torch.from_numpy(batch["pixel_mask"])}, (height, width)),
        }
        for name, (inputs, size) in runs.items():
            (found,) = processor.post_process_object_detection(model(**inputs), FOUND, [size])
            np.savez(scratch / f"{number}-{name}.npz", **{key: value.numpy()[None] for key, value in found.items()})


def best_overlaps(these, those):
    """For each sure object of `these`, its best IoU with one of the same picture and class among `those`."""
    from pycocotools import mask

    for one in (each for each in these if each["score"] >= SURE):
        alike = [o["bbox"] for o in those if (o["image_id"], o["category_id"]) == (one["image_id"], one["category_id"])]
        yield mask.iou([one["bbox"]], alike, [0] * len(alike)).max() if alike else 0


def main(folder, peers, scratch):
    import environments

    import viewgrain as vg

    source = vg.open(folder, split="all")
    ds = vg.recipes.detection(source, preset="detr", train=False, normalize="imagenet", channels_first=True)
    batches, classes = list(vg.batches(ds, 1)), {id: n for n, id in enumerate(source.catalog.about["category_ids"])}
    for number, batch in enumerate(batches):
        np.savez(scratch / f"{number}.npz", image=batch["image"], pixel_mask=batch["pixel_mask"])
    (scratch / "files.json").write_text(json.dumps([record["image"].origin for record in source]))
    subprocess.run([environments.python_of("torch", peers), __file__, "--predict", scratch], check=True)

    theirs, is_same = [], True
    for number, record in enumerate(source):
        found = np.load(scratch / f"{number}-processor.npz")
        for (x0, y0, x1, y1), label, score in zip(*(found[k][0] for k in ("boxes", "labels", "scores")), strict=True):
            (x0, x1), (y0, y1) = np.clip([x0, x1], 0, record.size[1]), np.clip([y0, y1], 0, record.size[0])
            box = [x0, y0, x1 - x0, y1 - y0]
            theirs.append({"image_id": record["image_id"], "category_id": label, "bbox": box, "score": score})
    for name in ("unpadded", "padded"):
        predictions = [dict(np.load(scratch / f"{number}-{name}.npz")) for number in range(len(source))]
        for each in predictions:
            each["labels"] = np.array([[classes[label] for label in each["labels"][0]]], int)
        vg.write_coco_results(scratch / "results.json", source, map(dict.__or__, batches, predictions))
        ours = json.loads((scratch / "results.json").read_text())
        overlaps = np.array([*best_overlaps(theirs, ours), *best_overlaps(ours, theirs)])
        print(
            f"{name}: {(overlaps >= LEAST_IOU).sum()} of the {len(overlaps)} objects that either side is sure of are "
            f"found by the other, at a median IoU of {np.median(overlaps):.3f}, in {len(source)} pictures."
        )
        is_same &= name == "padded" or (overlaps >= LEAST_IOU).mean() >= 0.95
    return not is_same


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="COCO, or a part of it")
    parser.add_argument("--environments", type=Path, default=".venv-peers", help="where the peers are installed")
    parser.add_argument("--predict", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(
            predict(arguments.folder)
            if arguments.predict
            else main(arguments.folder, arguments.environments, Path(scratch))
        )
