"""Writes predicted poses as the CSV file that BOP's evaluation reads."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from viewgrain.conversion.held_rows import whole
from viewgrain.conversion.results_file import ResultsFile

_MILLIMETRES = 1000
_FIELDS = "scene_id", "im_id", "obj_id", "index", "score", "rotation", "translation", "time"
_ROW = np.dtype([(name, "<f8", {"rotation": (3, 3), "translation": (3,)}.get(name, ())) for name in _FIELDS])


def write_bop_results(path: str | os.PathLike[str], batches: Iterable[Mapping[str, Any]]) -> int:
    """Writes predicted poses as a BOP results file, and returns the number of rows: one for each valid prediction.

    An existing file is replaced only once the new one is complete. In a job with several JAX processes, every one must
    make this call, and the file has the rows of all. A sample that several hosts predicted is written once.

    >>> import numpy as np
    >>> ids = {"scene_id": [1], "im_id": [3], "obj_id": [5], "score": [0.9]}
    >>> pose = {"rotation": np.eye(3)[None], "translation": [[0, 0, 0.5]]}
    >>> vg.write_bop_results("mine_lmo-test.csv", [ids | pose])
    1
    >>> from pathlib import Path
    >>> Path("mine_lmo-test.csv").read_text().splitlines()
    ['scene_id,im_id,obj_id,score,R,t,time', '1,3,5,0.9,1 0 0 0 1 0 0 0 1,0 0 500,-1']

    Args:
        path: The file to write. BOP expects the name `METHOD_DATASET-SPLIT.csv`.
        batches: Dicts of `scene_id`, `im_id`, `obj_id`, `score`, the predicted `rotation` (N, 3, 3) and
            `translation` (N, 3) in metres, and optionally `valid`, `index` and `time`. BOP expects one time for each
            image, so all rows of an image get the longest of their times.
    """
    file = ResultsFile(path, "write_bop_results")
    for batch in batches:
        with file.failing_together():
            for index, ids, prediction, time in _valid_rows(batch):
                # Without an index, only an equal prediction shows that two hosts had the same sample.
                file.add(index, f"{ids},{index if index >= 0 else prediction}", (ids, prediction, time))
    rows, times = file.joined(), dict[str, float]()
    for ids, _, time in rows:
        times[_image(ids)] = max(time, times.get(_image(ids), -1.0))
    lines = [f"{ids},{prediction},{times[_image(ids)]:.9g}\n" for ids, prediction, _ in rows]
    file.write("scene_id,im_id,obj_id,score,R,t,time\n" + "".join(lines))
    return len(rows)


def _valid_rows(batch: Mapping[str, Any]) -> Iterator[tuple[int, str, str, float]]:
    """Yields each row's index, its three ids and its prediction as text, and its time."""
    count = len(batch["obj_id"])
    given = {"valid": np.ones(count, bool), "index": -1, "time": -1} | dict(batch)
    columns, rows = {name: whole(given[name]) for name in ("valid", *_FIELDS)}, np.empty(count, _ROW)
    if (columns["rotation"].shape, columns["translation"].shape) != ((count, 3, 3), (count, 3)):
        raise ValueError(f"rotation must be ({count}, 3, 3) and translation ({count}, 3).")
    for name in _FIELDS:
        rows[name] = columns[name]
    for *numbers, score, rotation, translation, time in rows[columns["valid"].astype(bool)].tolist():
        scene, image, number, index = map(int, numbers)
        if not (np.isfinite(rotation).all() and np.isfinite(translation).all() and np.isfinite(score)):
            raise ValueError(f"The prediction for object {number} in image {scene}/{image} is not finite.")
        pose = f"{_spaced(rotation)},{_spaced(translation * _MILLIMETRES)}"
        yield index, f"{scene},{image},{number}", f"{score:.9g},{pose}", time


def _image(ids: str) -> str:
    return ids.rpartition(",")[0]


def _spaced(values: Any) -> str:
    return " ".join(f"{value:.9g}" for value in values.ravel().tolist())
