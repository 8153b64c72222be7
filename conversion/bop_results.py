"""Writes predicted poses as the CSV file that BOP's evaluation reads."""

from __future__ import annotations

import os
import sys
import threading
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.errors import warn

_MILLIMETRES, _QUIET_SECONDS = 1000, 60
_FIELDS = "scene_id", "im_id", "obj_id", "index", "score", "rotation", "translation", "time"
_ROW = np.dtype([(name, "<f8", {"rotation": (3, 3), "translation": (3,)}.get(name, ())) for name in _FIELDS])


def write_bop_results(path: str | os.PathLike[str], batches: Iterable[Mapping[str, Any]]) -> int:
    """Writes predicted poses as a BOP results file, and returns the number of rows: one for each valid prediction.

    An existing file is replaced only once the new one is complete. In a job with several JAX processes, every one must
    make this call, and each writes the rows of all. A sample that several hosts predicted is written once.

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
    table = np.concatenate([np.empty(0, _ROW), *map(_valid_rows, batches)])
    if "jax" in sys.modules and sys.modules["jax"].process_count() > 1:
        table = _merged(_of_each_host(table, path))
    rows, times = [], dict[tuple[int, int], float]()
    for scene, image, number, _, score, rotation, translation, time in zip(*(table[n] for n in _FIELDS), strict=True):
        key = int(scene), int(image)
        if not (np.isfinite(rotation).all() and np.isfinite(translation).all() and np.isfinite(score)):
            raise ValueError(f"The prediction for object {int(number)} in image {key[0]}/{key[1]} is not finite.")
        times[key] = max(float(time), times.get(key, -1.0))
        pose = f"{_spaced(rotation)},{_spaced(translation * _MILLIMETRES)}"
        rows.append((key, f"{key[0]},{key[1]},{int(number)},{score:.9g},{pose}"))
    target = Path(path).expanduser()
    temporary = target.with_name(f"{target.name}.{uuid.uuid4().hex}.tmp")
    try:
        temporary.write_text(
            "scene_id,im_id,obj_id,score,R,t,time\n" + "".join(f"{r},{times[k]:.9g}\n" for k, r in rows)
        )
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
    return len(rows)


def _valid_rows(batch: Mapping[str, Any]) -> Array:
    count = len(batch["obj_id"])
    given = {"valid": np.ones(count, bool), "index": -1, "time": -1} | dict(batch)
    columns, rows = {name: _whole(given[name]) for name in ("valid", *_FIELDS)}, np.empty(count, _ROW)
    if (columns["rotation"].shape, columns["translation"].shape) != ((count, 3, 3), (count, 3)):
        raise ValueError(f"rotation must be ({count}, 3, 3) and translation ({count}, 3).")
    for name in _FIELDS:
        rows[name] = columns[name]
    return np.asarray(rows[columns["valid"].astype(bool)])


def _whole(values: Any) -> Array:
    if not hasattr(values, "is_fully_addressable"):
        return np.asarray(values)
    return np.asarray(sys.modules["jax"].device_get(values)) if values.is_fully_addressable else _gathered(values, True)


def _gathered(values: Any, tiled: bool = False) -> Array:
    import jax
    from jax.experimental import multihost_utils

    with jax.transfer_guard("allow"):
        return np.asarray(multihost_utils.process_allgather(values, tiled=tiled))


def _of_each_host(rows: Array, path: str | os.PathLike[str]) -> list[Array]:
    reminder = threading.Timer(
        _QUIET_SECONDS, warn, (os.fspath(path), "waiting for the other hosts. Each must call vg.write_bop_results.")
    )
    reminder.start()
    try:
        counts = _gathered(np.int32(len(rows))).tolist()
    finally:
        reminder.cancel()
    padded = np.zeros(max(1, *counts), _ROW)
    padded[: len(rows)] = rows
    everyone = _gathered(padded.view(np.uint8))  # As bytes, since JAX would round to 32 bits.
    return [each.view(_ROW)[:count] for each, count in zip(everyone, counts, strict=True)]


def _merged(tables: list[Array]) -> Array:
    """Joins the hosts' rows in the order of `index`. A sample's rows come from the first host that has any."""
    owners: dict[bytes, int] = {}
    kept = []
    for host, rows in enumerate(tables):
        # Without an index, only an equal prediction shows that two hosts had the same sample.
        samples = (each[: 4 if each[3] >= 0 else -1].tobytes() for each in rows[:, None].view("<f8"))
        kept.append(rows[np.array([owners.setdefault(sample, host) == host for sample in samples], bool)])
    joined = np.concatenate(kept)
    return np.asarray(joined[np.argsort(joined["index"], kind="stable")])


def _spaced(values: Any) -> str:
    return " ".join(f"{value:.9g}" for value in values.ravel().tolist())
