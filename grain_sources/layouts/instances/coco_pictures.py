"""Finds the pictures that a COCO file lists. The format does not say which folder they are in."""

from __future__ import annotations

import collections
import functools
import posixpath
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from viewgrain.core.errors import DataError
from viewgrain.core.splits import WORDS, overlaps_by_name, snake_case
from viewgrain.grain_sources.layouts.pictures.pictures import picture_members
from viewgrain.grain_sources.layouts.splits import is_split_folder
from viewgrain.grain_sources.stores.store import Store

ABSENT = -1
_WORD = f"(?:{'|'.join(WORDS)}|unlabell?ed)"
_SPLIT = re.compile(rf"(?<![a-z])(mini)?{_WORD}([-_]?({_WORD}|challenge))*(set)?(\d{{4}}(?!\d))?(?![a-z])")
_USUAL = re.compile(r"(?i)((jpe?g)?images?|imgs?|data|default)[-_]?|")
_MOST_FOLDERS = 8


def split_of(path: str) -> str | None:
    """Returns the split of a file or folder, as `train2017` or `test-dev2017`. A folder so named comes first."""
    parts = path.split("/")[::-1]
    words = (match[0] for part in parts if (match := _SPLIT.search(snake_case(part).lower())))
    return next(filter(is_split_folder, parts), None) or next(words, None)


def is_usual(folder: str) -> bool:
    """Returns whether a path has only such names as `images` and `val2017`."""
    return all(_USUAL.fullmatch(_SPLIT.sub("", snake_case(part).lower()).strip("-_")) for part in folder.split("/"))


def names_of(picture: Any) -> tuple[str, str]:
    """Returns the path that an entry's `file_name` gives, and the one in its `coco_url`, by which LVIS goes."""
    name, url = (picture.get(key) if type(picture) is dict else None for key in ("file_name", "coco_url"))
    return _plain(name), "/".join(_plain(url).split("/")[-2:])


def _plain(name: Any) -> str:
    if type(name) is not str:
        return ""
    if "/" in name or "\\" in name:
        name = "/".join(part for part in re.split(r"[/\\]", name) if part not in ("", ".", ".."))
    return name if name.isascii() else unicodedata.normalize("NFC", name)  # macOS stores accents apart.


class Found(NamedTuple):
    members: list[int]
    """Each name's position in the store, or `ABSENT`."""
    split: str | None = None
    """The split of the folder that they all lie in."""
    is_astray: bool = False
    """Whether that is another split than the file's, so that they may only be namesakes."""


class Pictures:
    """The pictures of a store that lie under `folder`."""

    def __init__(self, store: Store, folder: str = "") -> None:
        self._store, self._prefix = store, folder and f"{folder}/"
        self._by_depth: dict[int, dict[str, list[int]]] = {}

    @functools.cached_property
    def _paths(self) -> dict[int, str]:
        paths = ((member, self._store.names[member]) for member in picture_members(self._store).tolist())
        plain = functools.partial(unicodedata.normalize, "NFC")
        return {member: plain(path) for member, path in paths if path.startswith(self._prefix)}

    def without(self, members: Sequence[int]) -> Pictures:
        others, left_out = Pictures(self._store), set(members)
        others._paths = {member: path for member, path in self._paths.items() if member not in left_out}
        return others

    def ending(self, tail: str) -> list[int]:
        """Returns the pictures whose paths end with these whole parts."""
        if (depth := tail.count("/") + 1) > _MOST_FOLDERS:
            return []
        if depth not in self._by_depth:
            known = self._by_depth[depth] = {}
            for member, path in self._paths.items():
                known.setdefault("/".join(path.rsplit("/", depth)[-depth:]), []).append(member)
        return self._by_depth[depth].get(tail, [])

    def find(self, file: str, *namings: Sequence[str], are_masks: bool = False) -> Found:
        """Finds the pictures of `file` by the first of `namings` that fits any, with as much of its paths as fits.

        All come from equally likely folders, so that a namesake elsewhere never stands in for a missing picture.
        """
        own, astray = split_of(file), None
        for names in _shortened(namings):
            by_folder = collections.defaultdict[str, dict[str, int]](dict)
            for name in dict.fromkeys(names):
                for member in self.ending(name):
                    by_folder[self._paths[member][: -len(name)]][name] = member
            by_rank = collections.defaultdict[tuple[int, ...], list[dict[str, int]]](list)
            for folder, found in by_folder.items():
                by_rank[_rank(folder, file, own, are_masks)].append(found)
            if not by_rank:
                continue
            best = max(by_rank)
            chosen = {name: member for found in by_rank[best] for name, member in found.items()}
            rivals = by_rank[best] if sum(map(len, by_rank[best])) > len(chosen) else []
            fuller = [f for rank in by_rank if rank[0] for f in by_rank[rank] if len(f) > 2 * len(chosen)]
            if (rivals or fuller) and not astray:
                folders = sorted(
                    f or "./" for f, found in by_folder.items() if found in (*by_rank[best][:4], *fuller[:2])
                )
                cause = f"its {'masks' if are_masks else 'pictures'} may be those in any of {folders[:6]}"
                remedy = "Name their folder as this file." if are_masks else "Pass images= with the right folder."
                raise DataError(self._store.where(file), cause, remedy)
            splits = set(map(split_of, {posixpath.dirname(self._paths[member]) for member in chosen.values()}))
            result = Found([chosen.get(name, ABSENT) for name in names], splits.pop() if len(splits) == 1 else None)
            if best[0] or self._prefix:
                return result
            astray = astray or result._replace(is_astray=True)
        return astray or Found([ABSENT] * len(namings[0]))


def _shortened(namings: Sequence[Sequence[str]]) -> Iterator[Sequence[str]]:
    """Yields the names, then their last parts while those tell them apart. The rest may be another machine's."""
    yield from namings
    for names in namings:
        distinct, deepest = len(set(names)), max((name.count("/") for name in names), default=0)
        for kept in range(min(deepest, _MOST_FOLDERS), 0, -1):
            if len(set(tails := ["/".join(name.split("/")[-kept:]) for name in names])) == distinct:
                yield tails


def _rank(folder: str, file: str, split: str | None, are_masks: bool) -> tuple[int, ...]:
    """Returns how likely the pictures of `file` lie in `folder`. It starts with 0 if that is another split's."""
    home, own = re.sub(r"(?i)(annotations?[^/]*/)?[^/]*$", "", file), split_of(folder)
    agreement = (own == split) + overlaps_by_name(own, split) if own and split else None
    nearness = posixpath.commonpath([f"/{folder}", f"/{home}"]).rstrip("/").count("/")
    is_for_masks = folder == f"{file.rpartition('.')[0]}/" if are_masks else "panoptic_" in folder
    is_named = file.rpartition(".")[0].endswith(f"_{posixpath.basename(folder[:-1])}")  # As CVAT names its subsets.
    return agreement != 0, is_for_masks == are_masks, nearness, agreement or 0, is_named, is_usual(folder) != are_masks
