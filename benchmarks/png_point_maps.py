"""Point maps of 3 views at 512x384, from frames in TUM RGB-D's layout: 640x480 PNGs of colour and depth."""

import functools
import random
from pathlib import Path

import numpy as np
import point_maps
from common import Target, opencv_batches
from point_maps import BATCH, HEIGHT, NEAR, WIDTH

VIEWS, GENERATED, UNITS = 3, 4, 5000
K = np.array([[525, 0, 320], [0, 525, 240], [0, 0, 1.0]])
check, comparable = functools.partial(point_maps.check, views=VIEWS), point_maps.comparable


def recipe(source):
    import viewgrain as vg

    return vg.recipes.point_maps(source, (HEIGHT, WIDTH), VIEWS)


def viewgrain(folder):
    import viewgrain as vg

    yield from vg.batches(recipe(vg.open(folder)), BATCH)


class PlainFrames:
    """The steps of `PlainPointMaps` on one sequence. Each picture has the depth and the pose nearest in time."""

    def __init__(self, folder):
        from scipy.spatial.transform import Rotation

        scene = next(Path(folder).rglob("groundtruth.txt")).parent
        track, depths, self.frames = np.loadtxt(scene / "groundtruth.txt"), sorted(scene.glob("depth/*.png")), []
        depth_times = np.array([float(path.stem) for path in depths])
        for image in sorted(scene.glob("rgb/*.png")):
            time, pose = float(image.stem), np.eye(4)
            row = track[abs(track[:, 0] - time).argmin()]
            pose[:3, 3], pose[:3, :3] = row[1:4], Rotation.from_quat(row[4:]).as_matrix()
            self.frames.append((image, depths[abs(depth_times - time).argmin()], pose))

    def __len__(self):
        return len(self.frames)

    def __getitem__(self, index):
        near = self.frames[max(index - NEAR, 0) : index] + self.frames[index + 1 : index + 1 + NEAR]
        frames = self.frames[index], *random.sample(near, VIEWS - 1)
        views = [(*point_maps.cropped(image, depth, UNITS, K.copy()), pose) for image, depth, pose in frames]
        return point_maps.with_points(views)


LOADERS = {
    "viewgrain": (viewgrain, "viewgrain"),
    "torch, the plain way, a worker a core": (lambda folder: opencv_batches(PlainFrames(folder), BATCH), "torch"),
}
TARGETS = [Target("viewgrain", "torch", release=(1.7, 2.5))]


def generate(folder):
    import rooms
    from support import encode, write_files

    poses, rng, files = rooms.path(GENERATED), np.random.default_rng(0), {}
    for time, pose in enumerate(poses):
        image, depth = point_maps.sensed(K, pose, (480, 640), time, rng)
        files |= {f"rgb/{time}.png": encode(image), f"depth/{time}.png": rooms.png16(depth, UNITS)}
    for kind in ("rgb", "depth"):
        files[f"{kind}.txt"] = "".join(f"{time} {kind}/{time}.png\n" for time in range(GENERATED))
    files["groundtruth.txt"] = rooms.text([t, *rooms.position_and_quaternion(pose)] for t, pose in enumerate(poses))
    write_files(folder / "rgbd_dataset_freiburg1_room", files)
