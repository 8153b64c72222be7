"""Makes one dataset of several COCO files: each is a split, adds to another's pictures, or gives way to it."""

from __future__ import annotations

import collections
import functools
import posixpath
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError, warn
from viewgrain.core.splits import is_wanted, overlaps_by_name, plain_word, with_training
from viewgrain.grain_sources import digests
from viewgrain.grain_sources.catalog import ANNOTATED
from viewgrain.grain_sources.files.index_cache import Index, unpack_text
from viewgrain.grain_sources.layouts.instances.coco_index import BARE, EMPTY, TASKS, in_id_order, unannotated
from viewgrain.grain_sources.layouts.instances.coco_pictures import is_usual, split_of
from viewgrain.grain_sources.layouts.instances.coco_source import Coco, categories_of, twins
from viewgrain.grain_sources.selection import joined, subset
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.stores.store import Store


class Part:
    """A file with its index. `joined` has those that add keypoints or captions to its pictures."""

    def __init__(self, name: str, task: str, index: Index) -> None:
        self.name, self.task, self.index, self.joined = name, task, index, dict[str, Part]()
        self.members, self.facts, own = index["members"], unpack_text(index["facts"]), split_of(name)
        if _is_held_out(stated := split_of(posixpath.basename(name))) and not _is_held_out(own):
            own = stated  # `train/val.json` holds some of that folder out.
        self.split: str = own or self.facts["split"] or ""
        self.rank = [*TASKS, EMPTY, BARE].index(task), self.facts["is_astray"], not plain_word(own or ""), not own
        self.is_kept = np.ones(len(self.members), bool)


def _is_held_out(split: str | None) -> bool:
    """Unlike `for_evaluation`, it knows `minival`."""
    return bool(split and "train" not in split.lower() and split_of(split))


def parts_of(store: Store, files: Sequence[Part]) -> list[Part]:
    """Returns the files whose pictures are the records. So `train.json` and `val.json` come before `trainval.json`."""
    parts, training = list[Part](), with_training(file.split for file in files if len(file.members))
    for file in sorted((each for each in files if len(each.members)), key=lambda each: each.rank):
        shared = {part: share for part in parts if (share := np.isin(file.members, part.members).mean())}
        if file.facts["is_astray"] and any(part.split != file.split for part in shared):
            among = min(part.name for part in shared)
            warn(store.where(file.name), f"it is not read, since its pictures are found only among {among}'s.")
        elif all(_is_another_split(file, part, share, training) for part, share in shared.items()):
            for part in shared:
                _hold_out(store, part, file)
                _hold_out(store, file, part)
            parts.append(file)
        else:
            for part in shared:
                _join(store, part, file)
    for warning in (warning for part in parts for warning in part.facts["warnings"]):
        warn(store.path, warning)
    for part in parts if any(part.split for part in parts) else ():
        part.split = part.split or part.name.rpartition(".")[0]
    return parts


def _is_another_split(file: Part, part: Part, share: float, training: Sequence[str]) -> bool:
    """Returns whether `file` stands beside `part`, though that has this `share` of its pictures."""
    splits = file.split, part.split
    if file.task == part.task and any(map(_is_held_out, splits)) and any(split in training for split in splits):
        return True
    is_mostly_its_own = share < 0.5 and bool(file.split) and not overlaps_by_name(*splits)
    return file.split != part.split and (file.rank == part.rank or is_mostly_its_own)


def _hold_out(store: Store, training: Part, held_out: Part) -> None:
    if with_training([training.split]) and _is_held_out(held_out.split):
        training.is_kept &= ~(is_shared := np.isin(training.members, held_out.members))
        warn(store.path, f"{is_shared.sum():,} picture(s) of {held_out.name} are left out of {training.name}.")


def _join(store: Store, part: Part, file: Part) -> None:
    rival = part if part.task == file.task else part.joined.get(file.task)
    if rival and (rival.rank, rival.split) == (file.rank, file.split):
        cause = f"{rival.name} and {file.name} both annotate the same pictures"
        raise DataError(store.path, cause, "Pass annotations= with a file's name, or a pattern.")
    is_better = not rival or (rival is not part and rival.split != part.split == file.split)
    if file.task in ("keypoints", "captions") and is_better:
        part.joined[file.task] = file


def unlisted(store: Store, parts: Sequence[Part], members: Sequence[int]) -> tuple[list[Part], Array]:
    """Sorts the pictures that no file lists: the folders that are splits of their own, and those beside listed ones."""
    by_folder, folders, beside = collections.defaultdict(list), [], []
    for member in members:
        by_folder[posixpath.dirname(store.names[member])].append(member)
    listed = np.sort(np.concatenate([part.members for part in parts]))
    for folder, own in by_folder.items():
        span, split = store.names.starting_with(folder and f"{folder}/"), split_of(folder)
        if np.ptp(listed.searchsorted([span.start, span.stop])):
            beside += own
        elif split and is_usual(folder) and not any(is_wanted(part.split, [split]) for part in parts):
            build, stamp = functools.partial(unannotated, own), digests.of_arrays([np.array(own)])
            folders.append(Part(folder, BARE, store.cached(f"coco folder {folder}", build, stamp)))
            if not re.search("(?i)test|unlabel", split):
                warn(store.path, f"no COCO file annotates the pictures in {folder!r}.")
    return folders, np.array(beside, np.int64)


def source_of(store: Store, parts: Sequence[Part]) -> Source:
    """Joins the parts. One whose list of annotations is empty takes the form of the first that has objects."""
    annotated = [part for part in parts if part.task in ("instances", "keypoints", "panoptic")]
    are_captions = not annotated and any(part.task == "captions" for part in parts)
    common, keypoints = _common_categories(annotated or parts), {part: _keypoints(store, part) for part in annotated}
    sources = []
    for part in sorted(parts, key=lambda each: (each.members[0], each.name)):
        like = part if part in annotated else next(iter(annotated), part)
        posed, captions = keypoints.get(like), part.joined.get("captions")
        categories = (categories_of(part.index) or categories_of(like.index)) if common is None else common
        source: Source = Coco(
            store,
            part.index,
            [] if are_captions else categories,
            has_objects=part in annotated or (part.task == EMPTY and not are_captions),
            has_masks=not annotated or bool(len(like.index["shapes"])),
            posed=posed if part is like else posed and (posed[0], part.index),
            captions=captions.index if captions else None,
        )
        columns = dict.fromkeys(ANNOTATED if part.task == BARE else (), np.zeros(len(source), bool))
        source = source.amended(columns=columns, splits={part.split: [range(len(source))]} if part.split else {})
        sources += [subset(source, np.flatnonzero(part.is_kept))] if part.is_kept.any() else []
    return joined(sources, [None] * len(sources)) if len(sources) > 1 else sources[0]


def _common_categories(parts: Sequence[Part]) -> list[dict[str, Any]] | None:
    """Returns all the files' categories in the order of their ids, unless the files number them differently."""
    by_id, by_name = dict[str, dict[str, Any]](), collections.defaultdict[str, list[set[str]]](list)
    for part in parts:
        ids = collections.defaultdict(set)
        for each in categories_of(part.index):
            if by_id.setdefault(str(each["id"]), each)["name"] != each["name"]:
                return None
            ids[each["name"]].add(str(each["id"]))
        for name, own in ids.items():
            by_name[name].append(own)
    if any(set[str]().union(*sets) not in sets for sets in by_name.values()):
        return None
    return sorted(by_id.values(), key=lambda each: in_id_order(each["id"]))


def _keypoints(store: Store, part: Part) -> tuple[Index, Index] | None:
    """Returns the index that holds a part's keypoints, and the one that gives each object's row there."""
    if len(part.index["keypoints"]) or not (other := part.joined.get("keypoints")):
        return (part.index, part.index) if len(part.index["keypoints"]) else None
    build, stamp = functools.partial(twins, part.index, other.index), part.index.digest + other.index.digest
    count, lost = (rows := store.cached(f"coco keypoints {part.name}", build, stamp))["counts"].tolist()
    if lost:
        cause = f"{lost:,} of its {count:,} objects have no twin of the same id and box in {part.name}"
        warn(store.where(other.name), f"{cause}, and are not read. annotations='keypoints' reads them.")
    return (other.index, rows) if 2 * lost <= count else None
