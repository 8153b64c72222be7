"""Whether timm's ResNet-18 sees the same through `reference="torchvision"` as through its own preprocessing.

    python benchmarks/checkpoint.py PHOTOS

It downloads the weights from Hugging Face, and fails unless every crop and every top-1 class is equal.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

MODEL = "resnet18.a1_in1k"


def ours(folder, settings, scratch):
    import viewgrain as vg

    source = vg.open(folder)
    size, statistics = settings["input_size"][-1], (settings["mean"], settings["std"])
    options = {"train": False, "crop_fraction": settings["crop_pct"], "interpolation": settings["interpolation"]}
    for name, reference in (("exact", "torchvision"), ("fast", None)):
        ds = vg.recipes.classification(source, size, statistics, reference=reference, channels_first=True, **options)
        np.save(scratch / f"{name}.npy", np.concatenate([b["image"][b["valid"]] for b in vg.batches(ds, 32)]))
    (scratch / "files.json").write_text(json.dumps([str(folder / source.name(i)) for i in range(len(source))]))


def theirs(scratch):
    import PIL.Image
    import timm
    import torch

    model = timm.create_model(MODEL, pretrained=True).eval()
    settings = timm.data.resolve_model_data_config(model)
    if not (scratch / "files.json").exists():
        return print(json.dumps(settings))
    transform, files = timm.data.create_transform(**settings), json.loads((scratch / "files.json").read_text())
    own = torch.stack([transform(PIL.Image.open(file).convert("RGB")) for file in files])
    level, agrees = torch.tensor(settings["std"])[:, None, None] * 255, {}

    def classes(images):
        with torch.inference_mode():
            return torch.cat([model(batch).argmax(1) for batch in images.split(32)])

    expected = classes(own)
    for name, title in (("exact", 'reference="torchvision"'), ("fast", "reference=None")):
        images = torch.from_numpy(np.load(scratch / f"{name}.npy"))
        equal = int((((images - own).abs() * level).flatten(1).amax(1) < 0.01).sum())
        same = int((classes(images) == expected).sum())
        print(f"{title}: of {len(files)} photos, {equal} crops are equal, and {same} have the same top-1 class.")
        agrees[name] = equal == same == len(files)
    return not agrees["exact"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--environments", default=".venv-peers")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.inside:
        return theirs(arguments.folder)

    import environments

    with tempfile.TemporaryDirectory() as scratch:
        command = [environments.python_of("torch", arguments.environments), __file__, scratch, "--inside"]
        ours(arguments.folder, json.loads(subprocess.check_output(command)), Path(scratch))
        return subprocess.run(command).returncode


if __name__ == "__main__":
    sys.exit(main())
