"""Which instances or detections of a BOP dataset become records."""

from __future__ import annotations

import json
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError, warn
from viewgrain.core.text import decode_text, parse_json
from viewgrain.grain_sources.layouts.blame import blaming
from viewgrain.grain_sources.layouts.bop.measures import UNKNOWN_AREA
from viewgrain.grain_sources.layouts.bop.tables import (
    DETECTION,
    RECORD,
    Chosen,
    Dataset,
    instance_rows,
    missing_mesh,
    places,
)

_MOST_NAMED = 40  # MegaPose has tens of thousands of objects.


class SideFile(NamedTuple):
    """The content of a file that an option names."""

    data: bytes
    where: str
    encoding: str | None = None

    def json(self) -> Any:
        return parse_json(*self)


@dataclass(frozen=True)
class Choice:
    """The options of `vg.open` that select records."""

    objects: Sequence[int] | None
    min_visibility: float
    min_area: int
    image_list: SideFile | Sequence[int | str] | None
    targets: bool | SideFile
    detections: SideFile | Mapping[str, Any] | Sequence[Mapping[str, Any]] | None
    top_k: int | None
    min_score: float

    def __post_init__(self) -> None:
        if not 0 <= self.min_visibility < 1 or self.min_area < 0:
            raise ValueError("min_visibility must be from 0 to below 1, and min_area at least 0.")
        if self.top_k is not None and self.top_k < 1:
            raise ValueError(f"top_k must be at least 1; got {self.top_k!r}.")

    def apply(self, dataset: Dataset, splits: Sequence[str]) -> Chosen:
        rank = np.array([splits.index(name) if name in splits else -1 for name in dataset.facts["splits"]])
        wanted = rank[dataset.frames["split"]] >= 0
        start = self._candidates(dataset, wanted, splits)
        records, notes = start.records, list(start.notes)
        # Only columns are copied, since the table may fill gigabytes.
        table = dataset.instances if start.detections is None else start.detections
        numbers = table["object"][records["row"]]
        wanted &= self._in_image_list(dataset)
        kept = wanted[records["frame"]]

        objects = self._objects(dataset, start.objects, numbers[kept])
        if self.objects is None and (strays := np.setdiff1d(numbers[kept], objects).tolist()):
            notes.append(f"Objects {_abridged(strays)} are left out, because the models do not list them.")
        kept &= np.isin(numbers, objects)
        quota = self._quota(dataset, records, numbers)
        kept &= quota > 0
        if start.detections is None:
            kept &= self._is_visible(dataset, records, kept, notes)
        else:
            if self.min_visibility:
                raise ValueError("min_visibility is for annotated instances. For detections, use min_score.")
            kept &= table["score"][records["row"]] >= self.min_score
            # Candidates are in order of frame, object and falling score.
            pairs = records["frame"].astype(np.int64) << 32 | numbers
            kept &= places(pairs) < (np.minimum(quota, self.top_k) if self.top_k else quota)

        if not kept.any():
            cause = "no annotated instance or detection is left"
            if not len(dataset.instances) and start.detections is None:
                raise DataError(dataset.path, f"{list(splits)} has no scene_gt.json", "Pass detections=.")
            raise DataError(dataset.path, cause, " ".join([*notes, "Check split= and the other options."]))
        records = records[kept]
        self._require_meshes(dataset, table, records["row"], notes)
        if not kept.all() or dataset.converted is None or self.detections is not None:
            records["place"] = places(records["frame"])
        records = records[np.argsort(rank[dataset.frames["split"][records["frame"]]], kind="stable")]
        for note in notes:
            warn(dataset.path, note)
        return start._replace(records=records, objects=objects, notes=tuple(notes), frames=np.flatnonzero(wanted))

    def _candidates(self, dataset: Dataset, wanted: Array, splits: Sequence[str]) -> Chosen:
        objects = dataset.facts["objects"]
        if self.detections is not None:
            return _detected(dataset, wanted, self.detections)._replace(objects=objects)
        if (self.top_k or self.min_score) and (dataset.converted is None or dataset.converted.detections is None):
            raise ValueError("top_k and min_score need detections=.")
        if dataset.converted is not None:
            return dataset.converted
        records = np.zeros(len(dataset.instances), RECORD)
        records["frame"] = np.repeat(np.arange(len(wanted)), dataset.frames["count"])
        records["row"] = instance_rows(dataset.frames)
        annotated = set(dataset.frames["split"][dataset.frames["count"] > 0].tolist())
        bare = [name for number, name in enumerate(splits) if number not in annotated]
        notes = [f"{name} has no annotations, so no records. Open it with detections=." for name in bare]
        return Chosen(records, objects, notes=tuple(notes))

    def _objects(self, dataset: Dataset, known: list[int], present: Array) -> list[int]:
        everything = {*known, *np.unique(present).tolist()}
        if self.objects is None:
            return known or sorted(everything)
        try:
            objects = sorted(set(map(operator.index, np.atleast_1d(self.objects))))
        except TypeError:
            raise ValueError(f"objects must be BOP object numbers; got {self.objects!r}.") from None
        if unknown := set(objects) - everything:
            raise DataError(dataset.path, f"it has no object {min(unknown)}", f"Choose from {sorted(everything)}.")
        return objects

    def _in_image_list(self, dataset: Dataset) -> Array:
        if self.image_list is None:
            return np.ones(len(dataset.frames), bool)
        where, lines = "image_list", self.image_list
        if isinstance(lines, SideFile):
            where, lines = lines.where, decode_text(*lines).split()
        with blaming(where, "each line must be IMAGE or SCENE/IMAGE", "Correct it."):
            keys = {tuple(map(int, str(line).replace("\\", "/").split("/"))) for line in lines}
            if any(len(key) > 2 for key in keys):
                raise ValueError("one has several slashes")
        present = _image_keys(dataset)
        if absent := keys - {*present, *(key[1:] for key in present)}:
            warn(where, f"{len(absent):,} listed image(s) are absent, such as {'/'.join(map(str, min(absent)))}.")
        return np.array([key in keys or key[1:] in keys for key in present])

    def _quota(self, dataset: Dataset, records: Array, objects: Array) -> Array:
        """Returns, for each record, how many instances of its object the test targets ask for in its image."""
        if not self.targets:
            return np.full(len(records), len(records))
        file = self.targets
        if not isinstance(file, SideFile):
            if (own := dataset.targets()) is None:
                raise DataError(dataset.path, "it has no test_targets_bop19.json", "Give its path as targets=.")
            file = SideFile(*own)
        with blaming(file.where, "each target needs a scene_id and an im_id", "Download it again."):
            # Since 2024 a target may be a whole image.
            counts = {(t["scene_id"], t["im_id"], t.get("obj_id")): t.get("inst_count", 2**31) for t in file.json()}
        keys = _image_keys(dataset)
        pairs = zip(map(keys.__getitem__, records["frame"].tolist()), objects.tolist(), strict=True)
        return np.array([counts.get((*key, number)) or counts.get((*key, None), 0) for key, number in pairs])

    def _is_visible(self, dataset: Dataset, records: Array, kept: Array, notes: list[str]) -> Array:
        table, rows, visible = dataset.instances, records["row"], np.ones(len(records), bool)
        if self.min_area:
            sides = table["box_visib"][:, 2:] - table["box_visib"][:, :2]
            areas = table["area"]
            visible = ((areas >= self.min_area) & (sides > 2).all(axis=1) | (areas == UNKNOWN_AREA))[rows]
            is_behind = (table["translation"][:, 2] <= 0)[rows]
            for why, gone in (("lie behind the camera", is_behind), ("show too few pixels (min_area)", ~is_behind)):
                if len(first := np.flatnonzero(kept & ~visible & gone)):
                    example = f"object {table['object'][rows[first[0]]]} in {dataset.name(records['frame'][first[0]])}"
                    notes.append(f"{len(first):,} instance(s) are left out because they {why}, such as {example}.")
        return visible & (table["visibility"] > self.min_visibility)[rows] if self.min_visibility else visible

    def _require_meshes(self, dataset: Dataset, table: Array, rows: Array, notes: list[str]) -> None:
        numbers = table["object"][rows]
        if "area" in (table.dtype.names or ()):
            for number in numbers[table["area"][rows] == UNKNOWN_AREA][:1].tolist():
                missing_mesh(dataset.ply(number)[1], number)
        if bare := [number for number in np.unique(numbers).tolist() if not dataset.has_mesh(number)]:
            absent = dataset.ply(bare[0])[1]
            notes.append(f"Objects {_abridged(bare)} have no mesh, which pose targets need: {absent} is absent.")


def _abridged(numbers: list[int]) -> str:
    more = len(numbers) - _MOST_NAMED
    return f"{numbers[:_MOST_NAMED]} and {more:,} more" if more > 0 else str(numbers)


def _image_keys(dataset: Dataset) -> list[tuple[int, int]]:
    return list(zip(dataset.frames["scene"].tolist(), dataset.frames["number"].tolist(), strict=True))


def _entries(document: Any) -> Iterator[tuple[tuple[int, ...], int, Sequence[float], Mapping[str, Any]]]:
    """Yields each detection's (scene, image), object number, xywh box and whole entry."""
    if isinstance(document, Mapping):  # GDR-Net's.
        for key, entries in document.items():
            scene, image = map(int, key.split("/"))
            yield from (((scene, image), entry["obj_id"], entry["bbox_est"], entry) for entry in entries)
    else:
        yield from (((e["scene_id"], e["image_id"]), e["category_id"], e["bbox"], e) for e in document)


def _detected(dataset: Dataset, wanted: Array, detections: Any) -> Chosen:
    where, document = (
        (detections.where, detections.json()) if isinstance(detections, SideFile) else ("detections", detections)
    )
    by_key: dict[tuple[int, ...], int] = {}
    for frame, (scene, image) in enumerate(_image_keys(dataset)):
        if wanted[frame] and by_key.setdefault((scene, image), frame) != frame:
            raise DataError(dataset.path, f"several splits have image {scene}/{image}", "Choose one with split=.")
    # In BOP's COCO form a width includes the last pixel. GDR-Net's is one less, as in `scene_gt_info.json`.
    overhang = int(isinstance(document, Mapping))
    rows, owners, segments, strays = [], [], bytearray(), []
    try:
        for key, number, box, entry in _entries(document):
            x, y, width, height = map(float, box)
            score, time = float(entry.get("score", 1)), float(entry.get("time", -1))
            if not (math.isfinite(x + y + width + height + score) and width >= 0 and height >= 0):
                raise ValueError(f"one in image {key} has the box {box} and the score {score}")
            if (key := tuple(map(int, key))) not in by_key:
                strays.append(key)
                continue
            runs = json.dumps(entry["segmentation"]).encode() if entry.get("segmentation") else b""
            corners = x, y, x + width + overhang, y + height + overhang
            rows.append((int(number), len(runs), len(segments), score, time, corners))
            owners.append(by_key[key])
            segments += runs
        table = np.array(rows, DETECTION)
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        detail = f"one has no {error}" if isinstance(error, KeyError) else error
        raise DataError(where, f"they are not BOP's or GDR-Net's detections ({detail})", "Correct the file.") from None
    example = "such as {}/{}".format(*strays[0]) if strays else "since there are none"
    if not rows:
        raise DataError(where, f"no detection is for an image that is here, {example}", "Check the dataset and split=.")
    records = np.zeros(len(table), RECORD)
    records["row"] = np.lexsort((-table["score"], table["object"], np.array(owners)))
    records["frame"] = np.array(owners)[records["row"]]
    notes = [f"{len(strays):,} detection(s) are left out because their image is absent, {example}."] if strays else []
    return Chosen(records, [], table, np.frombuffer(segments, np.uint8), tuple(notes))
