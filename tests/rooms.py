"""A room with known geometry, filmed and then written in each layout by that layout's own conventions."""

import functools
import gzip
import io
import json
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

import torch_files
from support import encode, exr

COUNT = 6
HASH = "0123456789abcdef" * 4
GL = np.diag([1, -1, -1, 1])
WALLS, BALL, RADIUS = np.array([3.0, 1.6, 3.5]), np.array([0.3, 0.5, 1.6]), 0.7


class Film(NamedTuple):
    K: np.ndarray
    poses: np.ndarray
    images: list
    depths: list

    @property
    def inverses(self):
        return np.linalg.inv(self.poses)

    def pictures(self, format="PNG"):
        return [encode(image, format, quality=97) for image in self.images]


def path(count=COUNT, turn=5.0):
    """Sideways, while turning about a tilted axis, so that no mistake in the axes goes unseen."""
    poses = np.tile(np.eye(4), (count, 1, 1))
    for i in range(count):
        poses[i, :3, :3] = Rotation.from_euler(
            "yxz", [turn * (2 - i), -8 + 2 * (i % 5), 10 - 3 * (i % 4)], True
        ).as_matrix()
        poses[i, :3, 3] = 1.2 * np.sin(0.2 * i - 0.6), -0.2 + 0.05 * (i % 3), -1.0 + 0.08 * (i % 7)
    return poses


def cast(K, pose, size):
    y, x = np.mgrid[: size[0], : size[1]] + 0.5
    rays = np.stack([(x - K[0, 2]) / K[0, 0], (y - K[1, 2]) / K[1, 1], np.ones(size)], -1) @ pose[:3, :3].T
    with np.errstate(all="ignore"):
        depth = ((np.copysign(WALLS, rays) - pose[:3, 3]) / rays).min(axis=-1)
        a, b = (rays * rays).sum(axis=-1), rays @ (start := pose[:3, 3] - BALL)
        entry = (-b - np.sqrt(b * b - a * (start @ start - RADIUS**2))) / a
    depth = np.where(entry > 0, entry, depth)
    return colour_at(pose[:3, 3] + rays * depth[..., None]), depth.astype(np.float32)


def colour_at(points):
    waves = np.sin((points @ np.random.default_rng(0).normal(0, 7, (3, 12))).astype(np.float32))
    return (
        128 + 100 * np.tanh(waves.reshape(*points.shape[:-1], 3, 4).sum(axis=-1) / 2 + waves.sum(-1)[..., None] / 2)
    ).astype(np.uint8)


def off_the_surfaces(points):
    """How far each point is from the nearest wall, or the ball."""
    return np.minimum(abs(abs(points) - WALLS).min(axis=-1), abs(np.linalg.norm(points - BALL, axis=-1) - RADIUS))


@functools.cache
def film(fx=230.0, fy=238.0, cx=154.0, cy=125.0, size=(240, 320), count=COUNT, turn=5.0):
    K, poses = np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]]), path(count, turn)
    return Film(K, poses, *zip(*(cast(K, pose, size) for pose in poses), strict=True))


def text(rows):
    return "\n".join(" ".join(repr(float(number)) for number in row) for row in rows) + "\n"


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def npz(**arrays):
    np.savez(file := io.BytesIO(), **arrays)
    return file.getvalue()


def png16(depth, units):
    return encode(np.rint(depth * units).astype(np.uint16))


def pfm(depth):
    return b"Pf\n%d %d\n-1.0\n" % depth.shape[::-1] + depth[::-1].astype("<f4").tobytes()


def from_zero(K):
    """With the first pixel's centre at (0, 0)."""
    return K - [[0, 0, 0.5], [0, 0, 0.5], [0, 0, 0]]


def position_and_quaternion(pose):
    return [*pose[:3, 3], *Rotation.from_matrix(pose[:3, :3]).as_quat()]


def co3d(shot=None, category="apple", sequence="12_34_56", form="ndc_isotropic"):
    shot = shot or film()
    (height, width), files, frames = shot.depths[0].shape, {}, []
    half = np.full(2, min(height, width) / 2) if form else np.array([width, height]) / 2
    for i, (picture, inverse) in enumerate(zip(shot.pictures("JPEG"), shot.inverses, strict=True)):
        # The numbers in the names are not the frames'.
        folder, stem, flip = f"{category}/{sequence}", f"frame{i + 1:06d}", np.diag([-1, -1, 1])
        paths = [f"{folder}/{name}" for name in (f"images/{stem}.jpg", f"depths/{stem}.jpg.geometric.png")]
        paths += [f"{folder}/masks/{stem}.png", f"{folder}/depth_masks/{stem}.png"]
        bits, trusted = (shot.depths[i] / 2).astype(np.float16).view(np.uint16), np.ones((height, width), bool)
        trusted[:2] = False
        files |= dict(zip(paths, [picture, encode(bits), encode(shot.images[i][..., 0]), encode(trusted)], strict=True))
        viewpoint = {
            "R": (flip @ inverse[:3, :3]).T.tolist(),
            "T": (flip @ inverse[:3, 3]).tolist(),
            "focal_length": (np.diag(shot.K)[:2] / half).tolist(),
            "principal_point": ((np.array([width, height]) / 2 - shot.K[:2, 2]) / half).tolist(),
        }
        frames.append(
            {
                "sequence_name": sequence,
                "frame_number": i,
                "image": {"path": paths[0], "size": [height, width]},
                "depth": {"path": paths[1], "scale_adjustment": 2.0, "mask_path": paths[3]},
                "mask": {"path": paths[2], "mass": 1},
                "viewpoint": viewpoint | ({"intrinsics_format": form} if form else {}),
                "meta": {"frame_type": "train_known"},
            }
        )
    return files | {f"{category}/frame_annotations.jgz": jgz(frames[::-1])}


def jgz(value):
    return gzip.compress(json.dumps(value).encode())


def chunk_scene(key, shot=None):
    shot = shot or film()
    sides = np.tile(shot.depths[0].shape[::-1], 2)
    return torch_files.scene(key, shot.pictures("JPEG"), shot.K[(0, 1, 0, 1), (0, 1, 2, 2)] / sides, shot.inverses)


def pixelsplat():
    return {
        "train/000000.torch": torch_files.saved([chunk_scene("5aca")]),
        "train/index.json": '{"5aca": "000000.torch"}',
    }


def lens_keys(shot, factor=1):
    (fx, _, cx), (_, fy, cy), _ = (factor * shot.K).tolist()
    height, width = (factor * side for side in shot.depths[0].shape)
    return {"fl_x": fx, "fl_y": fy, "cx": cx, "cy": cy, "w": width, "h": height}


def dl3dv(scene=f"1K/{HASH}", poses=None):
    shot = film()
    frames = [
        {"file_path": f"images/frame_{i + 1:05d}.png", "transform_matrix": (pose @ GL).tolist()}
        for i, pose in enumerate(shot.poses if poses is None else poses)
    ]
    document = lens_keys(shot, 8) | {"camera_model": "OPENCV", "applied_transform": GL[:3].tolist(), "frames": frames}
    files = {f"{scene}/images_8/frame_{i + 1:05d}.png": picture for i, picture in enumerate(shot.pictures())}
    return files | {f"{scene}/transforms.json": json.dumps(document)}


def scannet(scene="scans/scene0000_00", shot=None, first=8):
    """Depth is smaller than colour, and 0.4% off its shape."""
    shot = shot or film()
    (height, width), files = shot.depths[0].shape, {}
    size = height // 2, round(width / 2 * 0.996)
    depth_K = shot.K * [[size[1] / width], [size[0] / height], [1]]
    for i, (picture, pose) in enumerate(zip(shot.pictures("JPEG"), shot.poses, strict=True), first):
        files |= {f"color/{i}.jpg": picture, f"depth/{i}.png": png16(cast(depth_K, pose, size)[1], 1000)}
        files[f"pose/{i}.txt"] = text(pose)
    for kind, K in (("color", shot.K), ("depth", depth_K)):
        files[f"intrinsic/intrinsic_{kind}.txt"] = text(np.pad(from_zero(K), (0, 1)) + np.diag([0, 0, 0, 1]))
        files[f"intrinsic/extrinsic_{kind}.txt"] = text(np.eye(4))
    return {f"{scene}/{name}": data for name, data in files.items()}


def cam(inverse, K, rest="1.5 0.02 192 5.32"):
    return f"extrinsic\n{text(inverse)}\nintrinsic\n{text(K)}\n{rest}"


PAIRS = f"{COUNT}\n" + "".join(f"{i}\n1 {i + 1 if i % 3 < 2 else i - 1} 2.5\n" for i in range(COUNT))
"""Two chains: 0, 1, 2 and 3, 4, 5."""


def blended(scene="57f8d9bb"):
    shot, files = film(), {"cams/pair.txt": PAIRS}
    for i, picture in enumerate(shot.pictures("JPEG")):
        files |= {f"blended_images/{i:08d}.jpg": picture, f"cams/{i:08d}_cam.txt": cam(shot.inverses[i], shot.K)}
        files[f"blended_images/{i:08d}_masked.jpg"] = encode(shot.images[i] // 2, "JPEG")
        files[f"rendered_depth_maps/{i:08d}.pfm"] = pfm(shot.depths[i])
    return {f"{scene}/{name}": data for name, data in files.items()}


def dtu_film():
    return film(size=(256, 320))


def dtu(scan=2):
    shot, files = dtu_film(), {"Cameras/pair.txt": PAIRS}
    small = shot.K * [[0.5], [0.5], [1]]
    for i, picture in enumerate(shot.pictures()):
        files[f"Cameras/train/{i:08d}_cam.txt"] = cam(shot.inverses[i], small, "1.5 0.02")
        files[f"Cameras/{i:08d}_cam.txt"] = cam(shot.inverses[i], shot.K * [[5], [5], [1]], "1.5 0.02")
        files[f"Depths/scan{scan}_train/depth_map_{i:04d}.pfm"] = pfm(cast(small, shot.poses[i], (128, 160))[1])
        for light, data in ((0, encode(shot.images[i] // 2)), (3, picture)):
            files[f"Rectified/scan{scan}_train/rect_{i + 1:03d}_{light}_r5000.png"] = data
    return files


def centred(focal, size=(240, 320)):
    return film(focal, focal, size[1] / 2, size[0] / 2, size)


def llff():
    shot = centred(230.0)
    rows = [
        [*np.stack([pose[:3, 1], pose[:3, 0], -pose[:3, 2], pose[:3, 3], [960, 1280, 920]], 1).ravel(), 1 + i / 10, 6]
        for i, pose in enumerate(shot.poses)
    ]
    files = {f"fern/images_4/image{i:03d}.png": picture for i, picture in enumerate(shot.pictures())}
    return files | {"fern/poses_bounds.npy": npy(np.array(rows))}


def idr():
    """The stored world is ours, 50 times as large and moved. The projections have a negative factor."""
    shot, sphere = film(), np.array([[50, 0, 0, 7], [0, 50, 0, -3], [0, 0, 50, 600], [0, 0, 0, 1.0]])
    matrices, files = {}, {}
    for i, picture in enumerate(shot.pictures()):
        projection = -50 * from_zero(shot.K) @ shot.inverses[i, :3] @ np.linalg.inv(sphere)
        matrices |= {f"world_mat_{i}": np.vstack([projection, [0, 0, 0, 1]]), f"scale_mat_{i}": sphere}
        files |= {f"scan65/image/{i:06d}.png": picture, f"scan65/mask/{i:03d}.png": picture}
    return files | {"scan65/cameras_sphere.npz": npz(**matrices)}


def tum(folder="rgbd_dataset_freiburg2_desk"):
    """The track is sampled before and after each picture, and never at it."""
    shot, files, lists, track = centred(262.5), {}, {"rgb": "# color images\n", "depth": "# depth maps\n"}, []
    for i, picture in enumerate(shot.pictures()):
        time = 1305031229.5 + i
        for kind, data, at in (("rgb", picture, time), ("depth", png16(shot.depths[i], 5000), time + 0.012)):
            files[f"{kind}/{at:.6f}.png"], lists[kind] = data, lists[kind] + f"{at:.6f} {kind}/{at:.6f}.png\n"
        for seconds, sign in ((-1 / 128, 1), (3 / 128, -1)):
            moved = np.eye(4)
            moved[:3, :3], moved[:3, 3] = Rotation.from_rotvec([0, seconds, 0]).as_matrix(), 2 * seconds
            numbers = np.array(position_and_quaternion(shot.poses[i] @ moved))
            track.append([time + seconds, *numbers[:3], *sign * numbers[3:]])
    files |= {f"{kind}.txt": lines for kind, lines in lists.items()} | {"groundtruth.txt": "# t\n" + text(track)}
    return {f"{folder}/{name}": data for name, data in files.items()}


def seven_scenes(sequence="chess/seq-01"):
    shot, files = centred(292.5), {}
    for i, picture in enumerate(shot.pictures()):
        stem, depth = f"{sequence}/frame-{i:06d}", shot.depths[i].copy()
        depth[0], depth[1] = 65.535, 0
        files |= {f"{stem}.color.png": picture, f"{stem}.depth.png": png16(depth, 1000)}
        files[f"{stem}.pose.txt"] = text(shot.poses[i]).replace(" ", "\t").replace("\n", "\t\r\n")
    return files


def replica():
    shot, files = film(), {}
    for i, picture in enumerate(shot.pictures("JPEG")):
        files[f"room0/results/frame{i:06d}.jpg"] = picture
        files[f"room0/results/depth{i:06d}.png"] = png16(shot.depths[i], 6553.5)
    camera = {"w": 320, "h": 240, "fx": 230, "fy": 238, "cx": 153.5, "cy": 124.5, "scale": 6553.5}
    return files | {
        "room0/traj.txt": text(shot.poses.reshape(-1, 16)),
        "cam_params.json": json.dumps({"camera": camera}),
    }


def tartanair(camera="left", folder="office/Easy/P000"):
    shot, files = centred(160.0, (240, 320) if "cam" not in camera else (320, 320)), {}
    for i, picture in enumerate(shot.pictures()):
        files[f"image_{camera}/{i:06d}_{camera}.png"], depth = picture, shot.depths[i].copy()
        depth[:2] = 10_000 + 3e4 * i
        if "cam" in camera:
            packed = depth.view(np.uint8).reshape(*depth.shape, 4)[..., [2, 1, 0, 3]]
            files[f"depth_{camera}/{i:06d}_{camera}_depth.png"] = encode(packed)
        else:
            files[f"depth_{camera}/{i:06d}_{camera}_depth.npy"] = npy(depth)
    files[f"pose_{camera}.txt"] = text(position_and_quaternion(pose[:, [2, 0, 1, 3]]) for pose in shot.poses)
    return {f"{folder}/{name}": data for name, data in files.items()}


def zero123(folder="views_release/000a"):
    shot = centred(350.0, (320, 320))
    files = {f"{folder}/{i:03d}.png": picture for i, picture in enumerate(shot.pictures())}
    return files | {f"{folder}/{i:03d}.npy": npy((GL @ inverse)[:3]) for i, inverse in enumerate(shot.inverses)}


COVISIBILITY = np.float32(
    0.8 * np.eye(COUNT) + 0.45 * np.eye(COUNT, k=2) + 0.1 * np.eye(COUNT, k=-2) + 0.19 * np.eye(COUNT, k=1)
)
"""Over 0.25 it links 0, 2, 4 and 1, 3, 5."""


def wai(scene="office"):
    shot, frames = film(), []
    files = {f"covisibility/v0/pairwise_covisibility--{COUNT}x{COUNT}.npy": npy(COVISIBILITY)}
    for i, picture in enumerate(shot.pictures()):
        name, pose = f"f{9 - i}", shot.poses[i]
        paths = {"file_path": f"images/{name}.png", "depth": f"depth/{name}.exr", "mvs": f"mvs/v0/{name}.exr"}
        halves = [exr({"Y": (factor * shot.depths[i]).astype(np.float16)}) for factor in (1, 2)]
        files |= dict(zip(paths.values(), [picture, *halves], strict=True))
        frames.append(
            paths | {"frame_name": name, "transform_matrix": (pose.ravel() if i % 2 else pose).tolist(), "fl_x": 230}
        )
    modalities = {
        "image": {"frame_key": "file_path", "format": "image"},
        "pred_depth": {
            "moge": {"frame_key": "moge", "format": "depth"},
            "mvs": {"frame_key": "mvs", "format": "depth"},
        },
        "depth": {"frame_key": "depth", "format": "depth"},
    }
    document = lens_keys(shot) | {"fl_x": 1, "camera_model": "PINHOLE", "camera_convention": "opencv", "frames": frames}
    files["scene_meta.json"] = json.dumps(
        document | {"frame_modalities": modalities, "_applied_transform": GL.tolist()}
    )
    return {f"{scene}/{name}": data for name, data in files.items()}


# name: (layout, its files, the film that they hold, whether they have depth)
LAYOUTS = {
    "CO3D": ("co3d", co3d, film, True),
    "CO3D, older intrinsics": ("co3d", lambda: co3d(form=None), film, True),
    "chunks": ("pixelsplat", pixelsplat, film, False),
    "DL3DV": ("dl3dv", dl3dv, film, False),
    "ScanNet": ("scannet", scannet, film, True),
    "BlendedMVS": ("mvsnet", blended, film, True),
    "DTU": ("mvsnet", dtu, dtu_film, True),
    "LLFF": ("llff", llff, lambda: centred(230.0), False),
    "IDR": ("idr", idr, film, False),
    "TUM": ("tum_rgbd", tum, lambda: centred(262.5), True),
    "7-Scenes": ("seven_scenes", seven_scenes, lambda: centred(292.5), True),
    "Replica": ("replica", replica, film, True),
    "TartanAir v1": ("tartanair", tartanair, lambda: centred(160.0), True),
    "TartanAir v2": ("tartanair", lambda: tartanair("lcam_front"), lambda: centred(160.0, (320, 320)), True),
    "Zero123": ("zero123", zero123, lambda: centred(350.0, (320, 320)), False),
    "WAI": ("wai", wai, film, True),
}


@functools.cache
def files_of(name):
    """Tests must not change the dict."""
    return LAYOUTS[name][1]()
