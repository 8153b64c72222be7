"""The rows of a YOLO label file: a class, and then a box, a polygon or a pose, in fractions of the picture."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError

_TOLERANCE = 0.01  # Ultralytics' own.
_MOST_CLASSES = 100_000
_FOR_POSES = " For poses, give kpt_shape in the dataset's YAML."


class Row(NamedTuple):
    line: int
    number: int
    """The class, as the file numbers it."""
    values: Array


def error(where: str, line: int, cause: str, remedy: str = "Correct or remove that line.") -> DataError:
    return DataError(f"{where}, line {line}", cause, remedy)


def parsed(text: str, where: str) -> list[Row]:
    """Returns the distinct rows."""
    rows = dict[tuple[float, ...], Row]()
    for line, content in enumerate(text.splitlines(), 1):
        if not (words := re.sub(r"(?<=\d),(?=\d)", ".", content).split()):
            continue
        try:
            _, *values = numbers = tuple(map(float, words))
        except ValueError:
            raise error(where, line, f"{content[:80]!r} is not numbers with spaces between them") from None
        if not np.isfinite(array := np.array(values)).all():
            raise error(where, line, "it has a number that is not finite")
        rows.setdefault(numbers, Row(line, _class(words[0], where, line), array))
    return list(rows.values())


def classes(text: str, where: str) -> list[int]:
    """Returns the rows' classes, in a fraction of the time that `parsed` takes."""
    firsts = {word for line in text.splitlines() for word in line.split(maxsplit=1)[:1]}
    return [_class(word, where, 0) for word in firsts]


def _class(word: str, where: str, line: int) -> int:
    with contextlib.suppress(ValueError):
        if 0 <= (number := float(word.replace(",", "."))) < _MOST_CLASSES and number.is_integer():
            return int(number)
    raise error(where, line, f"it starts with {word[:20]}, which is no class number")


def shapes(row: Row, pose: Sequence[int], where: str) -> tuple[Array, Array | None, Array | None]:
    """Returns a row's xyxy box, and its polygon (P, 2) or keypoints (K, 3). `pose` is `kpt_shape`, or empty."""
    values, count, polygon, keypoints = row.values, len(row.values), None, None
    if pose and count != (wanted := 4 + pose[0] * pose[1]):
        raise error(where, row.line, f"it has {count} numbers after the class, and {pose[0]} keypoints take {wanted}")
    if not pose and (count < 4 or count % 2):
        cause = f"it has {count} numbers after the class, and a box has 4, and a polygon an even number"
        hint = "If one is a confidence, remove that column." + _FOR_POSES * (count > 5)
        raise error(where, row.line, cause, hint if count > 4 else "Correct or remove that line.")
    if pose:
        points, values = values[4:].reshape(pose), values[:4]
        xy = points[:, :2]
        seen = points[:, 2] if pose[1] == 3 else np.where((xy >= 0).all(axis=1) & xy.any(axis=1), 2.0, 0.0)
        if not np.isin(seen, (0, 1, 2)).all():
            raise error(where, row.line, "a keypoint's visibility is not 0, 1 or 2, as if it were a confidence")
        keypoints = np.column_stack([np.where(seen[:, None] > 0, xy, 0), seen])
    fractions = values if keypoints is None else np.append(values, keypoints[:, :2])
    if (outside := fractions[(fractions < -_TOLERANCE) | (fractions > 1 + _TOLERANCE)]).size:
        hint = "If they are pixels, divide them by the picture's size." + _FOR_POSES * (len(values) > 4)
        raise error(where, row.line, f"it has {outside[0]:g}, and coordinates are fractions from 0 to 1", hint)
    if len(values) > 4:
        polygon = values.reshape(-1, 2)
        box = np.append(polygon.min(axis=0), polygon.max(axis=0))
    else:
        half = np.maximum(values[2:], 0) / 2
        box = np.append(values[:2] - half, values[:2] + half)
    # Rounding puts an edge just outside. One that is further out stays, for `viewgrain check` to find.
    return np.where(abs(box - (inside := box.clip(0, 1))) <= _TOLERANCE, inside, box), polygon, keypoints


def unstated_pose(rows: Sequence[Row], where: str) -> tuple[int, ...]:
    """Returns the `kpt_shape` of rows that are plainly poses, or (). It raises if they only seem to be."""
    lengths = [len(row.values) for row in rows]
    length = max(set(lengths), key=lengths.count, default=0)
    if length < 6 or lengths.count(length) < 0.9 * len(rows):
        return ()
    table = np.stack([row.values for row in rows if len(row.values) == length]).clip(-1e6, 1e6)

    def in_box(xy: Array) -> Array:
        return np.asarray((abs(xy - table[:, None, :2]) <= 0.6 * table[:, None, 2:4] + _TOLERANCE).all(axis=2))

    if length % 3 == 1 and np.isin(table[:, 6::3], (0, 1, 2)).all():
        points = table[:, 4:].reshape(len(table), -1, 3)
        if (points[..., 2] == 2).any() or ((points[..., 2] == 1).any() and in_box(points[..., :2]).mean() > 0.9):
            return points.shape[1:]
    if length % 2 == 0:
        # Read as a polygon, a pose has its box's size as a vertex, which is far from the others.
        points = table.reshape(len(table), -1, 2)
        are_in, is_labelled = in_box(points), points[:, 2:].min(axis=2) > 0
        is_bent = [length == 6 or not cv2.isContourConvex(each.astype(np.float32)) for each in points]
        fits = (are_in[:, 2:] | ~is_labelled).all(axis=1) & is_labelled.any(axis=1)
        if fits.mean() >= 0.8 and (fits & ~are_in[:, 1] & is_bent).sum() >= max(len(table) / 4, 3 * (length == 6)):
            cause = "its rows look like boxes with keypoints inside, and only kpt_shape tells those from polygons"
            raise DataError(where, cause, f"Give kpt_shape: [{length // 2 - 2}, 2] in a data.yaml, with its names.")
    return ()
