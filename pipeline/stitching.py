"""Joins a model's outputs for sliding windows into whole pictures."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import cv2
import numpy as np

from viewgrain.conversion.held_rows import whole
from viewgrain.core.arrays import Array, Size, is_real
from viewgrain.core.errors import warn
from viewgrain.core.fields.raster import shows_one_frame
from viewgrain.grain_sources.files.retries import retrying
from viewgrain.pipeline.order import graph
from viewgrain.pipeline.order.stream import Stream
from viewgrain.transforms.render import Render
from viewgrain.transforms.windows import KEYS, SlidingWindow

_MOST_CHANNELS = 128  # OpenCV's limit.
_REMEDY = "Pass every batch of one pass. On several hosts, give vg.batches sharding=, and stitch on each of them."


def stitch(batches: Iterable[Mapping[str, Any]], ds: Any = None) -> Iterator[dict[str, Any]]:
    """Yields each picture's `index`, and its `logits`, float32 (H, W, classes), at its original size.

    Overlapping windows are averaged, and resizing is bilinear. Only unfinished pictures are held in memory. If the
    arrays are sharded over several hosts, each host must make this call, and gets every picture.

    >>> import numpy as np
    >>> source = vg.open(vg.sample_data("class_masks"), split="val")
    >>> ds = vg.recipes.segmentation(source, 64, base_size=None, train=False)
    >>> perfect = (batch | {"logits": batch["mask"][..., None] == np.arange(4)} for batch in vg.batches(ds, 16))
    >>> all((each["logits"].argmax(-1) == each["mask"]).all() for each in vg.stitch(perfect, ds))
    True

    Args:
        batches: The batches of windows from `vg.recipes.segmentation`, each with your `logits` (N, h, w, classes)
            added. They may have a lower resolution than the windows.
        ds: The dataset of those batches. With it, each picture also has its true `mask` (H, W), as stored.

    Raises:
        ValueError: At the end, if a picture's windows are incomplete. Where bad records are the cause, as with
            `on_error="replace"`, the picture is left out with a warning instead.
    """
    return _stitched(batches, None if ds is None else _mask_reader(ds))


def _mask_reader(ds: Any) -> Callable[[int], Array]:
    streams = list(graph.streams(ds)) if hasattr(ds, "parents") else []
    if len(streams) != 1 or SlidingWindow not in (kinds := list(map(type, streams[0].steps))):
        raise ValueError("ds must be one dataset of windows, from vg.recipes.segmentation with a size and train=False.")
    steps = [*streams[0].steps[: kinds.index(SlidingWindow)], Render("mask")]
    pictures = Stream(streams[0].records, steps, train=False, seed=streams[0].random_seed, order=None)
    return lambda index: retrying(pictures.__getitem__, index)["mask"]


def _stitched(
    batches: Iterable[Mapping[str, Any]], read_mask: Callable[[int], Array] | None
) -> Iterator[dict[str, Any]]:
    unfinished, latest, gap = dict[int, _Picture](), -1, 0
    for row in (row for batch in batches for row in _rows(batch)):
        if not row["valid"]:  # It may stand for a window of the picture before it, or of the one after.
            gap += 1
            if latest in unfinished:
                unfinished[latest].lost += 1
            continue
        if (latest := int(row["index"])) not in unfinished:
            unfinished[latest] = _Picture(row, lost=gap)
        picture, gap = unfinished[latest], 0
        picture.add(row)
        if len(picture.corners) == picture.count:
            mask = {"mask": read_mask(latest)} if read_mask else {}
            yield {"index": latest, "logits": unfinished.pop(latest).logits()} | mask
    for index, picture in unfinished.items():
        cause = f"only {len(picture.corners)} of its {picture.count} windows came"
        if len(picture.corners) + picture.lost < picture.count:
            raise ValueError(f"Record {index} is incomplete: {cause}. {_REMEDY}")
        warn(f"record {index}", f"{cause}, since the others were bad, so it is left out.")


def _rows(batch: Mapping[str, Any]) -> Iterator[dict[str, Array]]:
    if not isinstance(batch, Mapping) or "logits" not in batch:
        raise ValueError("stitch takes a sequence of batches with your logits added: batch | {'logits': logits}.")
    if missing := [key for key in ("index", *KEYS) if key not in batch]:
        raise ValueError(f"A batch lacks {missing}. vg.recipes.segmentation gives them with a size and train=False.")
    arrays = {key: whole(batch[key]) for key in ("index", "valid", "logits", *KEYS) if key in batch}
    rows, logits = arrays["index"].shape, arrays["logits"]
    if logits.shape[:-3] != rows or logits.ndim < 3 or not is_real(logits.dtype):
        raise ValueError(f"logits must be numbers ({', '.join(map(str, rows))}, h, w, classes); got {logits.shape}.")
    arrays.setdefault("valid", np.ones(rows, bool))
    for place in np.ndindex(rows):
        yield {key: array[place] for key, array in arrays.items()}


class _Picture:
    """The sum of a picture's windows so far. `lost` counts the invalid rows next to them."""

    def __init__(self, row: Mapping[str, Array], lost: int) -> None:
        self.count, self.corners, self.lost = int(row["window_count"]), set[tuple[int, int]](), lost
        self._size: Size = tuple(row["original_size"].tolist())
        self._sums = np.zeros((*row["resized_size"], row["logits"].shape[-1]), np.float32)
        self._overlaps = np.zeros((*row["resized_size"], 1), np.float32)

    def add(self, row: Mapping[str, Array]) -> None:
        (top, left, height, width), logits = row["window"].tolist(), row["logits"]
        if (top, left) in self.corners:
            raise ValueError(f"A window of record {row['index']} came twice. {_REMEDY}")
        if not shows_one_frame(logits.shape[:2], (height, width)):
            raise ValueError(f"Logits of {logits.shape} do not fit a window of {height, width}. Put the classes last.")
        self.corners.add((top, left))
        place = np.s_[top : top + height, left : left + width]
        sums = self._sums[place]
        sums += _resized(np.asarray(logits, np.float32), (height, width))[: len(sums), : sums.shape[1]]
        self._overlaps[place] += 1

    def logits(self) -> Array:
        self._sums /= self._overlaps
        return _resized(self._sums, self._size)


def _resized(values: Array, size: Size) -> Array:
    if values.shape[:2] == size:
        return values
    parts = (values[..., at : at + _MOST_CHANNELS] for at in range(0, values.shape[-1], _MOST_CHANNELS))
    return np.dstack([cv2.resize(part, size[::-1], interpolation=cv2.INTER_LINEAR) for part in parts])
