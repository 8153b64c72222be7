"""Writes a MOVi-shaped dataset with tensorflow-datasets itself. It runs in the environment of `peers/tensorflow.txt`.

Textured balls fly in straight lines under a dome, and the camera moves too. Everything is stored in Kubric's
conventions. `tests/stored/movi` is `write_movi.py tests/stored/movi --size 18 24 --frames 12 --videos 2 1`.
"""

import argparse

import numpy as np
import tensorflow_datasets as tfds
from tensorflow_datasets.core.utils import gcs_utils

FOCAL_LENGTH, SENSOR_WIDTH, DOME_RADIUS = 35.0, 32.0, 30.0


def features(frames, height, width):
    """MOVi-E's."""
    f = tfds.features

    def floats(*shape):
        return f.Tensor(shape=shape, dtype=np.float32)

    def each_frame(kind, channels, dtype):
        return f.Sequence(kind(shape=(height, width, channels), dtype=dtype), length=frames)

    ranges = {f"{name}_range": floats(2) for name in ("depth", "forward_flow", "backward_flow")}
    sizes = dict.fromkeys(("width", "height", "num_frames"), np.int32)
    instance = {
        **dict.fromkeys(("mass", "friction", "restitution", "scale"), np.float32),
        **{name: floats(frames, 3) for name in ("positions", "velocities", "angular_velocities")},
        "quaternions": floats(frames, 4),
        "bboxes_3d": floats(frames, 8, 3),
        "image_positions": floats(frames, 2),
        "bboxes": f.Sequence(f.BBoxFeature()),
        "bbox_frames": f.Sequence(f.Tensor(shape=(), dtype=np.int32)),
        "visibility": f.Tensor(shape=(frames,), dtype=np.uint16),
        "asset_id": f.Text(),
        "category": f.ClassLabel(names=["Bag", "Shoe", "Toys"]),
        "is_dynamic": np.bool_,
    }
    camera = dict.fromkeys(("focal_length", "sensor_width", "field_of_view"), np.float32)
    collision = {"instances": f.Tensor(shape=(2,), dtype=np.uint16), "frame": np.int32, "position": floats(3)}
    return f.FeaturesDict(
        {
            "metadata": {"video_name": f.Text(), "num_instances": np.uint16, **sizes, **ranges},
            "background": f.Text(),
            "instances": f.Sequence(instance),
            "camera": {**camera, "positions": floats(frames, 3), "quaternions": floats(frames, 4)},
            "events": {"collisions": f.Sequence(collision)},
            "video": f.Video(shape=(frames, height, width, 3)),
            "segmentations": each_frame(f.Image, 1, np.uint8),
            "depth": each_frame(f.Image, 1, np.uint16),
            "forward_flow": each_frame(f.Tensor, 2, np.uint16),
            "backward_flow": each_frame(f.Tensor, 2, np.uint16),
            "normal": f.Video(shape=(frames, height, width, 3), dtype=np.uint16),
            "object_coordinates": f.Video(shape=(frames, height, width, 3), dtype=np.uint16),
        }
    )


class Scene:
    """The world's z is up. A camera looks along its -z with y up, at the origin. Time runs from 0 to 1."""

    def __init__(self, rng, count, height, width):
        self.height, self.width, self.focal = height, width, width * FOCAL_LENGTH / SENSOR_WIDTH
        self.radii = rng.uniform(0.7, 1.3, count)
        self.starts = np.column_stack([rng.uniform(-3, 3, (count, 2)), self.radii + rng.uniform(0, 1, count)])
        self.moves = np.column_stack([rng.uniform(-3, 3, (count, 2)), rng.uniform(0, 1, count)])
        self.moves[0] = 14, 0, 0  # It leaves the picture.
        angle = rng.uniform(0, 2 * np.pi)
        self.eye, self.drift = np.array([9 * np.cos(angle), 9 * np.sin(angle), 4.0]), rng.uniform(-2, 2, 3)

    def camera(self, time):
        """Its position, its axes as columns, and those as a quaternion (w, x, y, z)."""
        position = self.eye + time * self.drift
        back = position / np.linalg.norm(position)
        right = np.cross((0, 0, 1), back) / np.hypot(*back[:2])
        turn, tilt = np.arctan2(right[1], right[0]) / 2, np.arccos(back[2]) / 2
        quaternion = np.outer((np.cos(turn), np.sin(turn)), (np.cos(tilt), np.sin(tilt))).ravel()[[0, 1, 3, 2]]
        return position, np.column_stack([right, np.cross(back, right), back]), quaternion

    def seen_at(self, points, time):
        """As (row, column)."""
        position, axes, _ = self.camera(time)
        x, y, z = np.moveaxis((points - position) @ axes, -1, 0)
        return np.stack([self.height / 2 + self.focal * y / z, self.width / 2 - self.focal * x / z], axis=-1)

    def frame(self, time, step):
        position, axes, _ = self.camera(time)
        rows, columns = np.indices((self.height, self.width)) + 0.5
        local = np.dstack([columns - self.width / 2, self.height / 2 - rows, np.full_like(rows, -self.focal)])
        rays = local @ axes.T / np.linalg.norm(local, axis=-1, keepdims=True)

        def to_ball(centre, radius, side):
            along = rays @ (centre - position)
            square = along**2 - np.sum((centre - position) ** 2) + radius**2
            return np.where((square > 0) & (along > 0) | (side > 0), along + side * np.sqrt(abs(square)), np.inf)

        floor = np.where(rays[..., 2] < 0, -position[2] / np.minimum(rays[..., 2], -1e-9), np.inf)
        centres = np.vstack([(0, 0, 0), self.starts + time * self.moves])
        balls = [to_ball(centre, radius, -1) for centre, radius in zip(centres[1:], self.radii, strict=True)]
        hits = np.stack([np.minimum(floor, to_ball(centres[0], DOME_RADIUS, 1)), *balls])
        ids, distance = hits.argmin(axis=0), hits.min(axis=0)
        points, move = position + rays * distance[..., None], np.vstack([(0, 0, 0), self.moves])[ids] * step
        own = (points - centres[ids]) / np.append(DOME_RADIUS, self.radii)[ids, None]
        pattern = np.sin((points - centres[ids]) @ [[3, 1, -2], [1, -2, 3], [2, 3, 1]] + ids[..., None] * (1, 2, 4))
        here = np.dstack([rows, columns])
        return {
            "video": 120 + 60 * pattern + 50 * np.cos(ids[..., None] * (2, 3, 5)),
            "segmentations": ids[..., None],
            "depth": distance[..., None],
            "forward_flow": self.seen_at(points + move, time + step) - here,
            "backward_flow": here - self.seen_at(points - move, time - step),
            "normal": np.where((ids == 0)[..., None], (0, 0, 1), own),
            "object_coordinates": np.where((ids == 0)[..., None], -1, own),
        }

    def instance(self, number, times, segmentations):
        positions, radius = self.starts[number] + times[:, None] * self.moves[number], self.radii[number]
        covers, size = segmentations[..., 0] == number + 1, np.array([self.height, self.width])
        pixels = [np.argwhere(cover) for cover in covers if cover.any()]
        corners = 2 * np.indices((2, 2, 2)).reshape(3, 8).T - 1
        floats = {
            "positions": positions,
            "quaternions": np.tile((1, 0, 0, 0), (len(times), 1)),
            "velocities": np.tile(self.moves[number] / 2, (len(times), 1)),
            "angular_velocities": np.zeros((len(times), 3)),
            "bboxes_3d": positions[:, None] + radius * corners,
            "image_positions": (np.array(list(map(self.seen_at, positions, times))) / size)[:, ::-1],
        }
        return {name: array.astype(np.float32) for name, array in floats.items()} | {
            "mass": radius**3,
            "friction": 0.5,
            "restitution": 0.5,
            "scale": radius,
            "asset_id": f"ball_{number}",
            "category": number % 3,
            "is_dynamic": True,
            "bboxes": [tfds.features.BBox(*(p.min(axis=0) / size), *((p.max(axis=0) + 1) / size)) for p in pixels],
            "bbox_frames": np.flatnonzero(covers.any(axis=(1, 2))).astype(np.int32),
            "visibility": covers.sum(axis=(1, 2)).astype(np.uint16),
        }


def video(seed, frames, height, width):
    rng, count, times = np.random.default_rng(seed), 3 + 4 * seed % 17, np.arange(frames) / frames
    scene = Scene(rng, count, height, width)
    drawn = [scene.frame(time, 1 / frames) for time in times]
    clips = {name: np.stack([frame[name] for frame in drawn]) for name in drawn[0]}
    clips["video"] = (clips["video"] + rng.normal(0, 2, clips["video"].shape)).clip(0, 255).astype(np.uint8)
    clips["segmentations"] = clips["segmentations"].astype(np.uint8)
    metadata = {"video_name": str(seed), "width": width, "height": height, "num_frames": frames, "num_instances": count}
    for name in ("depth", "forward_flow", "backward_flow", "normal", "object_coordinates"):
        low, high = -1, 1
        if name.endswith(("depth", "flow")):
            low, high = metadata[f"{name}_range"] = np.float32([clips[name].min(), clips[name].max()])
        clips[name] = np.rint((clips[name] - low) / (high - low) * 65535).clip(0, 65535).astype(np.uint16)
    positions, _, quaternions = map(np.float32, zip(*map(scene.camera, times), strict=True))
    lens = {"focal_length": FOCAL_LENGTH, "sensor_width": SENSOR_WIDTH}
    collision = {"instances": np.uint16([0, 65535]), "frame": 2, "position": np.float32([1, 2, 0])}
    return clips | {
        "metadata": metadata,
        "background": "dome",
        "instances": [scene.instance(number, times, clips["segmentations"]) for number in range(count)],
        "camera": lens
        | {"positions": positions, "quaternions": quaternions}
        | {"field_of_view": 2 * np.arctan(SENSOR_WIDTH / 2 / FOCAL_LENGTH)},
        "events": {"collisions": [collision] * (seed % 3)},
    }


def write(folder, size, frames, videos):
    gcs_utils._is_gcs_disabled = True
    seeds = {"train": range(videos[0]), "validation": range(videos[0], sum(videos))}

    class MoviE(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            return tfds.core.DatasetInfo(builder=self, features=features(frames, *size))

        def _split_generators(self, _):
            return {name: self._generate_examples(numbers) for name, numbers in seeds.items()}

        def _generate_examples(self, numbers):
            return ((seed, video(seed, frames, *size)) for seed in numbers)

    MoviE(data_dir=folder).download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--size", type=int, nargs=2, default=(128, 128), help="height and width")
    parser.add_argument("--frames", type=int, default=24)
    parser.add_argument("--videos", type=int, nargs=2, default=(48, 1), help="in train and in validation")
    write(**vars(parser.parse_args()))
