"""Loaders of 6D-pose training samples from a BOP dataset, with GDR-Net's keys and its LM settings.

viewgrain casts its rays for each sample. The peer reads maps, masks and farthest points that `preprocess` made
beforehand, outside the timing.
"""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
from common import Target, converted, floor, opencv_batches, prepared

SIZE, OUTPUT, REGIONS, BATCH = 256, 64, 64, 24


def opened(folder, convert):
    import viewgrain as vg

    return converted(folder, "pose", codec="zstd") if convert else vg.open(folder)


def recipe(source):
    import viewgrain as vg

    return vg.recipes.pose(source, bgr=True, channels_first=True)


def viewgrain(folder, convert):
    import viewgrain as vg

    yield from vg.batches(recipe(opened(folder, convert)), BATCH)


def preprocess(folder, target):
    """What GDR-Net does once, with OpenGL."""
    import viewgrain as vg

    records, objects = [], {}
    target.mkdir()
    for number, view in enumerate(vg.open(folder)):
        (height, width), mesh, K = view.size, view["mesh"], view["camera"].K
        xyz = mesh.cast(K, view["rotation"], view["translation"], np.arange(width) + 0.5, np.arange(height) + 0.5)[1]
        rows, columns = np.nonzero(xyz.any(axis=2))
        x0, y0, x1, y1 = box = [int(edge) for edge in (columns.min(), rows.min(), columns.max(), rows.max())]
        crop = {"xyxy": box, "xyz_crop": xyz[y0 : y1 + 1, x0 : x1 + 1].astype(np.float16)}
        (target / f"{number}-xyz.pkl").write_bytes(pickle.dumps(crop))
        visible = vg.transforms.Render("mask_visib").map(view)["mask_visib"].T.ravel() > 0
        runs = np.diff([0, *np.flatnonzero(np.diff(visible, prepend=False)), visible.size])
        pose = {name: np.array(view[name], np.float32) for name in ("rotation", "translation")}
        records.append(pose | {"file": view["image"].origin, "K": K.copy(), "runs": runs, "label": int(view["label"])})
        objects[int(view["label"])] = mesh.extent.copy(), mesh.farthest_points(REGIONS).copy(), mesh.points(3000).copy()
    (target / "records.pkl").write_bytes(pickle.dumps((records, objects)))


class PlainRois:
    """GDR-Net's full-frame steps, each written the obvious way, with no augmentation but the zoom."""

    def __init__(self, folder):
        command = [os.environ["BENCH_PYTHON"], __file__, folder]  # The peer's environment has no viewgrain.
        self.folder = prepared("pose-maps", lambda target: subprocess.run([*command, target], check=True))
        self.records, self.objects = pickle.loads((self.folder / "records.pkl").read_bytes())

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        import cv2
        from scipy.spatial.distance import cdist

        def cropped(array, side, interpolation):
            k = side / scale
            matrix = np.array([[k, 0, side / 2 - k * centre[0]], [0, k, side / 2 - k * centre[1]]])
            return cv2.warpAffine(array, matrix, (side, side), flags=interpolation)

        record, rng = self.records[index], np.random.default_rng()
        extent, farthest, points = self.objects[record["label"]]
        image = cv2.imread(record["file"])
        height, width = image.shape[:2]
        ramps = np.meshgrid(np.linspace(0, 1, width, dtype=np.float32), np.linspace(0, 1, height, dtype=np.float32))
        stored, xyz = pickle.loads((self.folder / f"{index}-xyz.pkl").read_bytes()), np.zeros(image.shape, np.float32)
        x0, y0, x1, y1 = stored["xyxy"]
        xyz[y0 : y1 + 1, x0 : x1 + 1] = stored["xyz_crop"]
        whole = ((xyz[..., 0] != 0) | (xyz[..., 1] != 0) | (xyz[..., 2] != 0)).astype(np.float32)
        visible = np.repeat(np.arange(len(record["runs"]), dtype=np.uint8) % 2, record["runs"]).reshape(width, height).T
        visible = visible.astype(np.float32) * whole

        sides = np.maximum([x1 - x0, y1 - y0], 1)
        centre = np.array([x0 + x1, y0 + y1]) / 2 + sides * rng.uniform(-0.25, 0.25, 2)
        scale = min(sides.max() * rng.uniform(0.75, 1.25) * 1.5, max(height, width))
        roi_xyz = cropped(xyz, OUTPUT, cv2.INTER_NEAREST)
        regions = cdist(roi_xyz.reshape(-1, 3), farthest).argmin(axis=1).reshape(OUTPUT, OUTPUT) + 1
        rotation, translation = record["rotation"], record["translation"]
        axis, centroid = np.cross((0, 0, 1), translation), (record["K"] @ translation)[:2] / translation[2]
        turn = cv2.Rodrigues(axis / np.linalg.norm(axis) * np.arccos(translation[2] / np.linalg.norm(translation)))[0]
        return {
            "roi_img": cropped(image, SIZE, cv2.INTER_LINEAR).transpose(2, 0, 1).astype(np.float32) / 255,
            "roi_coord_2d": cropped(np.stack(ramps, axis=-1), OUTPUT, cv2.INTER_LINEAR).transpose(2, 0, 1),
            "roi_mask_obj": cropped(whole, OUTPUT, cv2.INTER_NEAREST),
            "roi_mask_visib": cropped(visible, OUTPUT, cv2.INTER_NEAREST),
            "roi_mask_trunc": cropped(visible, OUTPUT, cv2.INTER_NEAREST),
            "roi_xyz": (roi_xyz / extent + 0.5).transpose(2, 0, 1),
            "roi_region": (regions * roi_xyz.any(axis=2)).astype(np.int32),
            "roi_cls": record["label"],
            "roi_extent": extent,
            "roi_points": points,
            "ego_rot": rotation,
            "allo_rot6d": (turn.T @ rotation)[:, :2].T.ravel().astype(np.float32),
            "trans": translation,
            "trans_ratio": np.float32([*(centroid - centre) / sides, translation[2] * scale / OUTPUT]),
            "cam": record["K"].astype(np.float32),
            "bbox": np.array(stored["xyxy"]),
            "bbox_center": centre.astype(np.float32),
            "roi_wh": sides.astype(np.float32),
            "scale": scale,
            "resize_ratio": OUTPUT / scale,
        }


def bare(folder, convert):
    """Decodes the whole frame. No ray is cast, and no output is made."""
    import imagecodecs

    from viewgrain.core import codecs

    if convert:
        files = [view["image"].data for view in opened(folder, True)]
        return floor(lambda chosen: [codecs.parse(data).decode() for data in chosen], files, BATCH)
    paths = [Path(view["image"].origin) for view in opened(folder, False)]
    decode = imagecodecs.png_decode if paths[0].suffix == ".png" else imagecodecs.jpeg8_decode
    return floor(lambda chosen: [decode(path.read_bytes()) for path in chosen], paths, BATCH)


LOADERS = {
    "viewgrain": (lambda folder: viewgrain(folder, False), "viewgrain"),
    "viewgrain, converted": (lambda folder: viewgrain(folder, True), "viewgrain"),
    "torch, the plain way, a worker a core": (lambda folder: opencv_batches(PlainRois(folder), BATCH), "torch"),
    "floor": (lambda folder: bare(folder, False), "imagecodecs"),
    "floor, converted": (lambda folder: bare(folder, True), "imagecodecs"),
}
TARGETS = [
    Target("viewgrain", "torch", 3, 4, "floor", release=(1.6, 2.5)),
    Target("viewgrain, converted", "torch", 6, 10, "floor, converted", release=(1.6, 2.5)),
]
MAPS = {"roi_img": (3, SIZE, SIZE), "roi_xyz": (3, OUTPUT, OUTPUT), "roi_coord_2d": (2, OUTPUT, OUTPUT)}


def check(batch):
    for key, shape in (MAPS | {"roi_mask_visib": (OUTPUT, OUTPUT), "allo_rot6d": (6,), "trans_ratio": (3,)}).items():
        assert (np.asarray(batch[key]).dtype, batch[key].shape) == (np.float32, (BATCH, *shape)), key


def comparable(batch):
    maps = {key: np.moveaxis(np.asarray(batch[key]), 1, -1) for key in ("roi_img", "roi_xyz")}
    return maps | {key: np.asarray(batch[key])[..., None] for key in ("roi_mask_visib", "roi_region")}


def generate(folder):
    from viewgrain.conversion.samples.poses import write_poses

    write_poses(folder, frames=12, size=(480, 640))


if __name__ == "__main__":
    preprocess(*map(Path, sys.argv[1:]))
