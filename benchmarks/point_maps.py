"""Point maps of 4 views at 512x384, from frames in ScanNet's layout: 1296x968 JPEGs and 640x480 depth."""

import os
import random
import sys
from pathlib import Path

import numpy as np
from common import Target, opencv_batches

sys.path.append(str(Path(__file__).parents[1] / "tests"))

HEIGHT, WIDTH, VIEWS, BATCH = 384, 512, 4, 4
# So many views that few of those whose covisibility has been worked out come again.
SCENES, FRAMES, NEAR = 400, 48, 6


def recipe(source, by_gap=False):
    import viewgrain as vg

    return vg.recipes.point_maps(source, (HEIGHT, WIDTH), VIEWS, **{"gap": (VIEWS, 2 * NEAR)} if by_gap else {})


def viewgrain(folder, by_gap=False):
    import viewgrain as vg

    yield from vg.batches(recipe(vg.open(folder), by_gap), BATCH)


class PlainPointMaps:
    """DUSt3R's steps, each written the obvious way. It takes views from the nearby frames, which costs it nothing."""

    def __init__(self, folder):
        self.scenes = sorted(Path(folder).iterdir())

    def __len__(self):
        return len(self.scenes) * FRAMES

    def __getitem__(self, index):
        scene, first = self.scenes[index // FRAMES], index % FRAMES
        near = [frame for frame in range(FRAMES) if 0 < abs(frame - first) <= NEAR]
        K = np.loadtxt(scene / "intrinsic/intrinsic_color.txt")[:3, :3] + [[0, 0, 0.5], [0, 0, 0.5], [0, 0, 0]]
        frames = first, *random.sample(near, VIEWS - 1)
        files = [(scene / f"color/{n}.jpg", scene / f"depth/{n}.png", scene / f"pose/{n}.txt") for n in frames]
        return with_points([(*cropped(image, depth, 1000, K.copy()), np.loadtxt(pose)) for image, depth, pose in files])


def cropped(image_path, depth_path, units, K):
    import cv2
    import PIL.Image

    image = PIL.Image.open(image_path).convert("RGB")
    depth = cv2.imread(str(depth_path), cv2.IMREAD_UNCHANGED).astype(np.float32) / units
    cx, cy = K[:2, 2].round().astype(int)
    x, y = min(cx, image.width - cx), min(cy, image.height - cy)
    extra = random.randrange(16)
    factor = max((WIDTH + extra) / (2 * x), (HEIGHT + extra) / (2 * y))
    size = round(2 * x * factor), round(2 * y * factor)
    left, top = (size[0] - WIDTH) // 2, (size[1] - HEIGHT) // 2
    rows, columns = (
        np.rint(np.array([c - m, c + m]) * n / side).astype(int)
        for c, m, n, side in ((cy, y, 480, image.height), (cx, x, 640, image.width))
    )
    depth = cv2.resize(depth[slice(*rows), slice(*columns)], size, interpolation=cv2.INTER_NEAREST)
    image = image.crop((cx - x, cy - y, cx + x, cy + y)).resize(size, PIL.Image.LANCZOS)
    image = image.crop((left, top, left + WIDTH, top + HEIGHT))
    K[:2, 2] -= cx - x, cy - y
    K[:2] *= factor
    K[:2, 2] -= left, top
    return np.asarray(image), depth[top:, left:][:HEIGHT, :WIDTH], K.astype(np.float32)


def with_points(views):
    image, depth, K, poses = map(np.stack, zip(*views, strict=True))
    poses = (np.linalg.inv(poses[0]) @ poses).astype(np.float32)
    v, u = np.mgrid[:HEIGHT, :WIDTH].astype(np.float32) + 0.5
    points = []
    for z, ((fx, _, cx), (_, fy, cy), _), pose in zip(depth, K, poses, strict=True):
        points.append(np.stack([(u - cx) * z / fx, (v - cy) * z / fy, z], axis=-1) @ pose[:3, :3].T + pose[:3, 3])
    mask = depth > 0
    points = np.stack(points) * mask[..., None]
    scale = mask.sum(dtype=np.float32) / np.linalg.norm(points, axis=-1).sum()
    poses[:, :3, 3] *= scale
    lengths = {"depth": depth * scale, "points": points * scale, "world_from_camera": poses}
    return {"image": image, "K": K, "point_mask": mask} | lengths


LOADERS = {
    "viewgrain": (viewgrain, "viewgrain"),
    "viewgrain, views by gap": (lambda folder: viewgrain(folder, True), "viewgrain"),
    "torch, the plain way, a worker a core": (lambda folder: opencv_batches(PlainPointMaps(folder), BATCH), "torch"),
}
TARGETS = [Target(ours, "torch", 3, 3, release=(1.7, 2.5)) for ours in ("viewgrain", "viewgrain, views by gap")]


def check(batch, views=VIEWS):
    shapes = {"image": (HEIGHT, WIDTH, 3), "depth": (HEIGHT, WIDTH), "K": (3, 3), "world_from_camera": (4, 4)}
    for key, shape in (shapes | {"points": shapes["image"], "point_mask": shapes["depth"]}).items():
        array, dtype = np.asarray(batch[key]), {"image": np.uint8, "point_mask": bool}.get(key, np.float32)
        assert (array.dtype, array.shape) == (dtype, (BATCH, views, *shape)), key


def comparable(batch):
    image, points = (np.asarray(batch[key]).reshape(-1, HEIGHT, WIDTH, 3)[:, ::4] for key in ("image", "points"))
    return {"image": image, "distance": np.linalg.norm(points, axis=-1).reshape(-1, 1)}


def sensed(K, pose, size, frame, rng):
    """A room's picture and its 640x480 depth, with a sensor's grain, noise and holes."""
    import rooms
    from support import texture

    image = 0.7 * rooms.cast(K, pose, size)[0] + rng.integers(0, 16, (*size, 1))
    depth = rooms.cast(K * [[640 / size[1]], [480 / size[0]], [1]], pose, (480, 640))[1]
    return image.astype(np.uint8), (depth + rng.normal(0, 0.001, depth.shape)) * (texture(480, 640, frame)[..., 0] > 55)


def generate(folder):
    """The scenes' files are links to the first's."""
    import rooms
    from support import encode, write_files

    K, rng, files = np.array([[1170, 0, 647], [0, 1170, 490], [0, 0, 1.0]]), np.random.default_rng(0), {}
    for frame, pose in enumerate(rooms.path(FRAMES, 360 / FRAMES)):
        image, depth = sensed(K, pose, (968, 1296), frame, rng)
        files[f"color/{frame}.jpg"] = encode(image, "JPEG", quality=85)
        files |= {f"depth/{frame}.png": rooms.png16(depth, 1000), f"pose/{frame}.txt": rooms.text(pose)}
    files["intrinsic/intrinsic_color.txt"] = rooms.text(np.pad(rooms.from_zero(K), (0, 1)) + np.diag([0, 0, 0, 1]))
    first = write_files(folder / "scene0000_00", files)
    for scene, name in ((folder / f"scene{number:04d}_00", name) for number in range(1, SCENES) for name in files):
        (scene / name).parent.mkdir(parents=True, exist_ok=True)
        os.link(first / name, scene / name)
