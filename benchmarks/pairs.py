"""Loaders of novel-view pairs with depth from 512x512 renders in G-Objaverse's layout, with LN3Diff's keys."""

import io
import json
import random
from pathlib import Path

import numpy as np
from common import Target, converted, converted_floor, floor, opencv_batches

SIZE, ENCODER_SIZE, BATCH = 128, 224, 16
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def views_in(folder):
    return sorted(Path(folder).rglob("[0-9]*.json"))


def opened(folder, convert):
    import viewgrain as vg

    return converted(folder, "pairs", codec="zstd") if convert else vg.open(folder)


def recipe(source):
    import viewgrain as vg

    return vg.recipes.multiview(source, SIZE, ENCODER_SIZE, True, channels_first=True)


def viewgrain(folder, convert):
    import viewgrain as vg

    yield from vg.batches(recipe(opened(folder, convert)), BATCH)


def read_view(path):
    """RGBA, depth, the pose, and the focal length in widths."""
    import OpenEXR
    from PIL import Image

    picture = np.asarray(Image.open(path.with_suffix(".png")))
    planes = OpenEXR.File(str(path.with_name(f"{path.stem}_nd.exr")), separate_channels=True).channels()
    depth = np.nan_to_num(planes["A"].pixels.astype(np.float32), posinf=0, neginf=0)
    camera, pose = json.loads(path.read_text()), np.eye(4)
    pose[:3] = np.transpose([camera[key] for key in ("x", "y", "z", "origin")])
    return picture, depth, pose, 0.5 / np.tan(camera["x_fov"] / 2)


class PlainPairs:
    """LN3Diff's steps, each written the obvious way. Like its LMDB loader, it returns depth at the small size."""

    def __init__(self, folder):
        self.views = views_in(folder)
        self.siblings = {view: [v for v in self.views if v.parent.parent == view.parent.parent] for view in self.views}

    def __len__(self):
        return len(self.views)

    def __getitem__(self, index):
        novel = self.load(random.choice(self.siblings[self.views[index]]))
        return self.load(self.views[index]) | {f"nv_{key}": value for key, value in novel.items()}

    def load(self, path):
        import cv2

        def resized(array, side):
            return cv2.resize(array, (side, side), interpolation=cv2.INTER_LANCZOS4)

        def colour(side):
            return resized(picture, side)[..., :3].astype(np.float32)

        picture, depth, pose, focal = read_view(path)
        small = resized(depth, SIZE)
        rows, columns = np.nonzero(small > 0)
        return {
            "img_to_encoder": ((colour(ENCODER_SIZE) / 255 - MEAN) / STD).transpose(2, 0, 1),
            "img": (colour(SIZE) / 127.5 - 1).transpose(2, 0, 1),
            "img_sr": (colour(128) / 127.5 - 1).transpose(2, 0, 1),
            "c": np.float32([*pose.ravel(), focal, 0, 0.5, 0, focal, 0.5, 0, 0, 1]),
            "depth": small,
            "depth_mask": small > 0,
            "depth_mask_sr": resized(depth, 128) > 0,
            "bbox": np.float32([rows.min(), columns.min(), rows.max(), columns.max()]),
        }


def bare(folder, convert):
    import imagecodecs
    import OpenEXR

    from viewgrain.core import codecs

    def load(views):
        for path in views:
            imagecodecs.png_decode(path.with_suffix(".png").read_bytes())
            OpenEXR.File(io.BytesIO(path.with_name(f"{path.stem}_nd.exr").read_bytes()), separate_channels=True)

    def unzip(fields):
        for name in ("image", "depth"):
            picture = codecs.parse(fields[name]["data"])
            picture.decode_region((0, 0, *picture.size[::-1]))

    if convert:
        batches = converted_floor(opened(folder, True), unzip, 2 * BATCH)
    else:
        batches = floor(load, views_in(folder), 2 * BATCH)
    return (range(BATCH) for _ in batches)


LOADERS = {
    "viewgrain": (lambda folder: viewgrain(folder, False), "viewgrain"),
    "viewgrain, converted": (lambda folder: viewgrain(folder, True), "viewgrain"),
    "torch, the plain way, a worker a core": (lambda folder: opencv_batches(PlainPairs(folder), BATCH), "torch"),
    "floor": (lambda folder: bare(folder, False), "OpenEXR"),
    "floor, converted": (lambda folder: bare(folder, True), "imagecodecs"),
}
TARGETS = [
    Target("viewgrain", "torch", 4, 5, "floor", release=(1.4, 2)),
    Target("viewgrain, converted", "torch", 12, 20, "floor, converted", release=(1.4, 2.5)),
]


def check(batch):
    shapes = {
        "img": (3, SIZE, SIZE),
        "img_sr": (3, 128, 128),
        "img_to_encoder": (3, ENCODER_SIZE, ENCODER_SIZE),
        "depth": (SIZE, SIZE),
        "depth_mask": (SIZE, SIZE),
        "depth_mask_sr": (128, 128),
        "c": (25,),
        "bbox": (4,),
    }
    for key, shape in shapes.items():
        for array in (np.asarray(batch[key]), np.asarray(batch[f"nv_{key}"])):
            assert (array.dtype, array.shape) == (bool if "mask" in key else np.float32, (BATCH, *shape)), key


def comparable(batch):
    """Colour counts only inside the object's outline: the plain loader ignores alpha, where we blend in white."""
    image, depth, camera = (np.asarray(batch[f"nv_{key}"]) for key in ("img", "depth", "c"))
    on_object = depth > depth.max(axis=(1, 2), keepdims=True) / 2
    for axis in (1, 2):
        on_object = on_object & np.roll(on_object, 1, axis) & np.roll(on_object, -1, axis)
    return {"img": np.moveaxis(image + 1, 1, -1) * on_object[..., None], "depth": depth[..., None], "K": camera[:, 16:]}


def generate(folder, views=30):
    import OpenEXR
    import PIL.Image

    from viewgrain.conversion.samples import scenes

    rng = np.random.default_rng(0)
    solids = scenes.random_solids(rng)
    for view in range(views):
        pose = scenes.looking_at_the_origin(2 * np.pi * view / views, 0.4)
        rgba, depth = scenes.cast(solids, pose, 512)
        stem, solid = folder / f"object/{view:05d}/{view:05d}", rgba[..., 3:] > 0
        stem.parent.mkdir(parents=True)
        PIL.Image.fromarray(rgba * solid).save(f"{stem}.png")
        planes = np.where(solid, np.dstack([rgba[..., :3] / 255, np.minimum(depth, 100) % 100]), 0).astype(np.float16)
        OpenEXR.File({"compression": OpenEXR.ZIP_COMPRESSION}, {"RGBA": planes}).write(f"{stem}_nd.exr")
        camera = dict(zip(("x", "y", "z", "origin"), pose[:3].T.tolist(), strict=True))
        stem.with_suffix(".json").write_text(json.dumps(camera | {"x_fov": 0.69, "y_fov": 0.69}))
