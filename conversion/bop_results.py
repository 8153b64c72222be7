"""Writes predicted poses as the CSV file that BOP's evaluation reads."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

_MILLIMETRES = 1000


def write_bop_results(path: str | os.PathLike[str], batches: Iterable[Mapping[str, Any]]) -> int:
    """Writes predicted poses as a BOP results file, and returns the number of rows: one for each valid prediction.

    An existing file is replaced only once the new one is complete.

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
            `translation` (N, 3) in metres, and optionally `valid` and `time`. BOP expects one time for each image,
            so all rows of an image get the longest of their times.
    """
    rows, times = [], dict[tuple[int, int], float]()
    for batch in batches:
        count = len(batch["obj_id"])
        given = {"valid": np.ones(count, bool), "time": np.full(count, -1.0)} | dict(batch)
        names = "scene_id", "im_id", "obj_id", "score", "rotation", "translation", "time"
        valid, columns = np.asarray(given["valid"], bool), [np.asarray(given[name]) for name in names]
        if (columns[4].shape, columns[5].shape) != ((count, 3, 3), (count, 3)):
            raise ValueError(f"rotation must be ({count}, 3, 3) and translation ({count}, 3).")
        for scene, image, number, score, rotation, translation, time in zip(*(c[valid] for c in columns), strict=True):
            if not (np.isfinite(rotation).all() and np.isfinite(translation).all() and np.isfinite(score)):
                raise ValueError(f"The prediction for object {number} in image {scene}/{image} is not finite.")
            key, millimetres = (int(scene), int(image)), translation.astype(np.float64) * _MILLIMETRES
            times[key] = max(float(time), times.get(key, -1.0))
            rows.append(
                (key, f"{key[0]},{key[1]},{int(number)},{score:.9g},{_spaced(rotation)},{_spaced(millimetres)}")
            )
    target = Path(path).expanduser()
    temporary = target.with_name(f"{target.name}.{os.getpid()}.tmp")
    try:
        temporary.write_text(
            "scene_id,im_id,obj_id,score,R,t,time\n" + "".join(f"{r},{times[k]:.9g}\n" for k, r in rows)
        )
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
    return len(rows)


def _spaced(values: Any) -> str:
    return " ".join(f"{value:.9g}" for value in values.ravel().tolist())
