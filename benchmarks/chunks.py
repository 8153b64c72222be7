"""Sets of 2 context and 4 target views, 256x256, from pixelSplat's chunks of 640x360 JPEGs.

Run by itself where torch is, it writes the chunk in tests/stored/.
"""

import io
import os
import random
import sys
from pathlib import Path

import numpy as np
from common import CORES, Target

TESTS = Path(__file__).parents[1] / "tests"
sys.path.append(str(TESTS))

SIZE, CONTEXT, TARGET, GAP, BATCH = 256, 2, 4, (25, 45), 8
SHAPES = {"image": (3, SIZE, SIZE), "K": (3, 3), "world_from_camera": (4, 4)}
# As in RealEstate10K, a chunk has about 100 MB, in clips of about 140 frames.
CHUNKS, SCENES_A_CHUNK, FRAMES = 8, 16, 140


def recipe(source):
    import viewgrain as vg

    return vg.recipes.view_sets(
        source, SIZE, CONTEXT, TARGET, gap=GAP, scale="baseline", normalize="[0,1]", channels_first=True
    )


def viewgrain(folder):
    import viewgrain as vg

    yield from map(flat, vg.batches(recipe(vg.open(folder)), BATCH))


def flat(batch):
    return {f"{part} {key}": batch[part][key] for part in ("context", "target") for key in SHAPES}


def torch_loader(folder):
    """pixelSplat's way: each worker loads whole chunks in a random order, and takes one set from each scene."""
    import PIL.Image
    import torch

    def views(scene, chosen, poses):
        pictures = (PIL.Image.open(io.BytesIO(scene["images"][i].numpy().tobytes())) for i in chosen)
        width = round(640 * SIZE / 360)
        left = (width - SIZE) // 2
        crops = [np.asarray(each.resize((width, SIZE), PIL.Image.LANCZOS))[:, left : left + SIZE] for each in pictures]
        K = torch.eye(3).repeat(len(chosen), 1, 1)
        K[:, (0, 1, 0, 1), (0, 1, 2, 2)] = scene["cameras"][chosen, :4] * torch.tensor([width, SIZE, width, SIZE])
        K[:, 0, 2] -= left
        image = torch.from_numpy(np.stack(crops)).permute(0, 3, 1, 2) / 255
        return {"image": image, "K": K, "world_from_camera": poses[chosen]}

    class Sets(torch.utils.data.IterableDataset):
        def __iter__(self):
            while True:
                chunk = torch.load(random.choice(sorted(Path(folder).rglob("*.torch"))))
                for scene in random.sample(chunk, len(chunk)):
                    poses = torch.eye(4).repeat(len(scene["images"]), 1, 1)
                    poses[:, :3] = scene["cameras"][:, 6:].reshape(-1, 3, 4)
                    poses, gap = poses.inverse(), random.randint(*GAP)
                    first = random.randrange(len(poses) - gap)
                    poses[:, :3, 3] /= (poses[first, :3, 3] - poses[first + gap, :3, 3]).norm()
                    between = random.sample(range(first + 1, first + gap), TARGET)
                    yield {"context": views(scene, [first, first + gap], poses), "target": views(scene, between, poses)}

    return map(flat, torch.utils.data.DataLoader(Sets(), BATCH, num_workers=CORES))


LOADERS = {
    "viewgrain": (viewgrain, "viewgrain"),
    "torch, whole chunks, a worker a core": (torch_loader, "torch"),
}
TARGETS = [Target("viewgrain", "torch", 3, 3)]


def check(batch):
    for part, count in (("context", CONTEXT), ("target", TARGET)):
        for key, shape in SHAPES.items():
            array = np.asarray(batch[f"{part} {key}"])
            assert (array.dtype, array.shape) == (np.float32, (BATCH, count, *shape)), key


def comparable(batch):
    image, K = (np.asarray(batch[f"target {key}"]) for key in ("image", "K"))
    return {"image": np.moveaxis(image.reshape(-1, 3, SIZE, SIZE), 1, -1), "K": K.reshape(-1, 9)}


def generate(folder, chunks=CHUNKS, frames=FRAMES, size=(360, 640)):
    """The chunks are links to one file."""
    import rooms
    import torch_files
    from support import encode

    shot, rng = rooms.film(0.5 * size[1], 0.5 * size[1], size[1] / 2, size[0] / 2, size, 10), np.random.default_rng(0)
    pictures = [
        encode((0.7 * image + rng.integers(0, 24, (*size, 1))).astype(np.uint8), "JPEG") for image in shot.images
    ]
    inverses = np.linalg.inv(rooms.path(frames, 0.2))
    inverses[:, 2, 3] -= 0.02 * np.arange(frames)
    scenes = [
        torch_files.scene(f"{n:016x}", [pictures[i % 10] for i in range(frames)], (0.5, 8 / 9, 0.5, 0.5), inverses)
        for n in range(SCENES_A_CHUNK)
    ]
    (first := folder / "train/000000.torch").parent.mkdir(parents=True)
    first.write_bytes(torch_files.saved(scenes))
    for number in range(1, chunks):
        os.link(first, first.with_name(f"{number:06d}.torch"))


def write_the_tests_chunk():
    import torch

    import rooms
    import torch_files

    shot = rooms.film(30.0, 32.0, 19.0, 13.0, (24, 40), 3)
    scene = torch_files.scene("own", shot.pictures(), (30 / 40, 32 / 24, 19 / 40, 13 / 24), shot.inverses)
    own = scene | {key: torch.tensor(scene[key]) for key in ("cameras", "timestamps")}
    own["images"] = [torch.tensor(picture) for picture in scene["images"]]
    shared = own | {"key": "shared", "cameras": torch.cat([own["cameras"] * 0, own["cameras"]]).T.contiguous().T[3:]}
    shared["images"] = list(torch.cat(own["images"]).split([len(picture) for picture in own["images"]]))
    torch.save([own, shared], TESTS / "stored/000000.torch")


if __name__ == "__main__":
    write_the_tests_chunk()
