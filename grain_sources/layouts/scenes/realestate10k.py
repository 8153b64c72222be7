"""RealEstate10K and ACID: `<clip>.txt`, and frames extracted to a folder `<clip>/` anywhere in the dataset.

After the video's address, each line is a time stamp, normalised `fx fy cx cy`, two zeros, and `camera_from_world`.
"""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator

from viewgrain.core.fields.camera import NORMALISED
from viewgrain.grain_sources.files.names import is_picture, natural_order
from viewgrain.grain_sources.layouts.scenes.frames import Frame, Lens, Scenes
from viewgrain.grain_sources.layouts.scenes.poses import completed, inverted
from viewgrain.grain_sources.layouts.scenes.reader import Reader
from viewgrain.grain_sources.layouts.scenes.signs import CameraFiles, posed, sniffed
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.stores.store import Store

_CLIPS = CameraFiles(r"(.*/)?([^/]+)\.txt", ".txt")
_NUMBERS_A_LINE = 19
_FRAME = r"[1-9]\d{4,9}\.(png|jpg)"


def detect(store: Store) -> bool:
    names = [match[0] for match in _CLIPS.some(store)]
    for name in names[:3] + names[3:][-1:]:
        first, second, *_ = *sniffed(store.read(name)[:4000]).splitlines()[:2], b"", b""
        if b"://" in first and len(second.replace(b",", b" ").split()) >= _NUMBERS_A_LINE:
            return True
        # An empty or truncated file counts too, if a folder of its name has frames named by their time stamps.
        if b"://" in first or not first:
            folder = posixpath.basename(name)[:-4]
            near = [*(f"{folder}/{file}" for file in store.names.under(name[:-4])[:2]), *store.names.spaced(64)]
            if any(re.fullmatch(rf"(.*/)?{re.escape(folder)}/{_FRAME}", each) for each in near):
                return True
    return False


def open(store: Store) -> Source:
    return Scenes(store, _frames, poses_as=("camera_from_world", "opencv"))


def _frames(reader: Reader) -> Iterator[Frame]:
    folders: dict[str, set[str]] = {}
    for name in filter(is_picture, reader.store.names):
        folders.setdefault(posixpath.basename(folder := posixpath.dirname(name)), set()).add(folder)
    if not folders:
        reader.warnings.append("Extract each clip's frames to <clip>/<time stamp>.png.")
    for match in reader.matching(_CLIPS):
        if match[2] not in folders and b"://" not in sniffed(reader.bytes(match[0])).lstrip().partition(b"\n")[0]:
            continue  # Other text is not decoded.
        lines = [line for line in reader.lines(match[0]) if line]
        if len(lines) < 2 and match[2] in folders:
            raise reader.error(match[0], "it lists no camera")
        if not lines or "://" not in lines[0]:
            continue
        rows = [reader.numbers(match[0], line, _NUMBERS_A_LINE) for line in lines[1:]]
        stamps = [line.split()[0].lstrip("0") for line in lines[1:]]
        # If several folders have the clip's name, the one nearest to the camera file is used.
        folder = max(
            sorted(folders.get(match[2], [match[2]])), key=lambda f: len(posixpath.commonprefix([f, match[0]]))
        )
        files = sorted(filter(is_picture, reader.store.names.under(folder)), key=natural_order)
        by_stamp = {file.rpartition(".")[0].lstrip("0"): file for file in files}
        if len(files) == len(rows) and sum(stamp in by_stamp for stamp in stamps) <= 1:
            by_stamp = dict(zip(stamps, files, strict=True))  # The frames are numbered, not named by time stamp.
        for stamp, row in zip(stamps, rows, strict=True):
            pose = inverted(completed(row[7:]))
            picture = f"{folder}/{by_stamp.get(stamp, f'{stamp or 0}.png')}"
            yield Frame(match[0][:-4], picture, pose, Lens(row[1], row[2], row[3], row[4], NORMALISED))


LAYOUT = posed("realestate10k", detect, open, "its text files list a video's cameras")
