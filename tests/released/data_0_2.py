"""Writes the data in tests/stored/release_0_2. It runs only with that release."""

import itertools
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

import rooms
import viewgrain as vg
from examples import write_tar
from released import release_0_2
from released.data_0_1 import detailed
from released.release_0_2 import CONVERTED, PRECOMPUTED
from support import encode, write_files

HEIGHT, WIDTH, FOCAL = 24, 32, 24.0


def film(count=rooms.COUNT, turn=5.0):
    return rooms.film(FOCAL, FOCAL + 1, 15.5, 12.25, (HEIGHT, WIDTH), count, turn)


def lens_keys():
    return {"w": WIDTH, "h": HEIGHT, "fl_x": FOCAL, "fl_y": FOCAL + 1, "cx": 15.5, "cy": 12.25}


def write_rooms(folder):
    """Two scenes in nerfstudio's layout. The camera turns fast in one, so that some views share no surface."""
    for scene, shot in {"hall": film(8, 20.0), "study": film(4)}.items():
        files, frames = {}, []
        for i, picture in enumerate(shot.pictures("JPEG")):
            paths = {"file_path": f"images/{i}.jpg", "depth_file_path": f"depth/{i}.png"}
            files |= dict(zip(paths.values(), [picture, rooms.png16(shot.depths[i], 1000)], strict=True))
            frames.append(paths | {"transform_matrix": (shot.poses[i] @ rooms.GL).round(8).tolist()})
        write_files(folder / scene, files | {"transforms.json": json.dumps(lens_keys() | {"frames": frames})})


def write_wai(folder):
    shot, frames = film(), []
    files = {"covisibility/v0/pairwise_covisibility--6x6.npy": rooms.npy(rooms.COVISIBILITY)}
    for i, picture in enumerate(shot.pictures("JPEG")):
        paths = {"file_path": f"images/{i}.jpg", "depth": f"depth/{i}.npy", "mask": f"masks/{i}.png"}
        contents = picture, rooms.npy(shot.depths[i].astype(np.float16)), encode(np.uint8(shot.depths[i] > 3) * 255)
        files |= dict(zip(paths.values(), contents, strict=True))
        frames.append(paths | {"frame_name": str(i), "transform_matrix": shot.poses[i].round(8).tolist()})
    kinds = {"depth": {"frame_key": "depth", "format": "depth"}, "mask": {"frame_key": "mask", "format": "binary"}}
    document = lens_keys() | {"camera_model": "PINHOLE", "camera_convention": "opencv", "frame_modalities": kinds}
    write_files(folder / "office", files | {"scene_meta.json": json.dumps(document | {"frames": frames})})


def write_mvsnet(folder):
    shot, files = film(), {"cams/pair.txt": rooms.PAIRS}
    for i, picture in enumerate(shot.pictures("JPEG")):
        files[f"blended_images/{i:08d}.jpg"] = picture
        files[f"cams/{i:08d}_cam.txt"] = rooms.cam(shot.inverses[i], shot.K)
        files[f"rendered_depth_maps/{i:08d}.pfm"] = rooms.pfm(shot.depths[i])
    write_files(folder / "57f8d9bb", files)


def write_colmap(folder):
    shot, files, images = film(), {}, ""
    for i, (picture, inverse) in enumerate(zip(shot.pictures("JPEG"), shot.inverses, strict=True)):
        pose = [*np.roll(Rotation.from_matrix(inverse[:3, :3]).as_quat(), 1), *inverse[:3, 3]]
        files[f"images/{i}.jpg"] = picture
        images += f"{i + 1} {rooms.text([pose]).strip()} 1 {i}.jpg\n\n"
    points = np.random.default_rng(0).uniform([-1, -1, 1], [1, 1, 3.5], (40, 3)).round(3)
    model = {
        "cameras": f"1 PINHOLE {WIDTH} {HEIGHT} {FOCAL} {FOCAL + 1} 15.5 12.25\n",
        "images": images,
        "points3D": "".join(f"{n + 1} {x} {y} {z} 9 9 9 0.5 1 0 2 0\n" for n, (x, y, z) in enumerate(points)),
    }
    write_files(folder / "yard", files | {f"sparse/0/{name}.txt": text for name, text in model.items()})


def write_llff(folder):
    shot = rooms.film(FOCAL, FOCAL, WIDTH / 2, HEIGHT / 2, (HEIGHT, WIDTH), 9)
    rows = [
        [*np.stack([pose[:3, 1], pose[:3, 0], -pose[:3, 2], pose[:3, 3], [HEIGHT, WIDTH, FOCAL]], 1).ravel(), 1.5, 6]
        for pose in shot.poses
    ]
    files = {f"images/{i}.jpg": picture for i, picture in enumerate(shot.pictures("JPEG"))}
    write_files(folder / "fern", files | {"poses_bounds.npy": rooms.npy(np.array(rows))})


def write_thumbnails(folder):
    """Small, since every format stores them again."""
    for i in range(12):
        name = f"{'val' if i % 4 == 3 else 'train'}/{['ant', 'bee', 'cat'][i % 3]}/{i:02}.{'png' if i % 2 else 'jpg'}"
        write_files(folder, {name: encode(detailed(17 + i, 30 - i, 40 + i), "PNG" if i % 2 else "JPEG")})


def write_captions(path):
    files = {}
    for i in range(5):
        files |= {f"{i:03}.jpg": encode(detailed(21, 26 + i, 60 + i), "JPEG"), f"{i:03}.txt": f"picture {'x' * i}"}
    write_tar(path, files)


def converter(name, format, selection, options):
    return lambda folder: vg.convert(release_0_2.path_of(name), folder, format, workers=0, **selection, **options)


def write_killed(folder):
    """The folder as it is in the middle of a run, which is what a kill leaves."""
    run, calls = PRECOMPUTED["precomputed_hdf5"], itertools.count()
    with tempfile.TemporaryDirectory() as scratch:

        def copying(batch):
            if next(calls) == 6:
                shutil.copytree(Path(scratch, "out"), folder)
            return run.function(batch)

        run._replace(function=copying).write(Path(scratch, "out"))


WRITERS = {
    "rooms": write_rooms,
    "wai": write_wai,
    "mvsnet": write_mvsnet,
    "colmap": write_colmap,
    "llff": write_llff,
    "thumbnails": write_thumbnails,
    "captions.tar": write_captions,
    **{name: converter(*conversion) for name, conversion in CONVERTED.items()},
    **{name: run.write for name, run in PRECOMPUTED.items()},
    "precompute_killed": write_killed,
}
