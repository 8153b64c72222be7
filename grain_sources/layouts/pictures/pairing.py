"""Matches masks and depth files ("partners") to pictures, by what their paths have in common.

A word that only one side has says what a file is, and the shared words say which sample it belongs to. So
`images/21_training.tif` goes with `1st_manual/21_manual1.gif`, whatever those words mean.
"""

from __future__ import annotations

import collections
import enum
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from viewgrain.core.splits import WORDS
from viewgrain.grain_sources.files.names import is_picture
from viewgrain.grain_sources.layouts.pictures import roles
from viewgrain.grain_sources.layouts.pictures.roles import DEPTH, IMAGE, MASK, TRUTH
from viewgrain.grain_sources.layouts.splits import is_split_folder, split_in

_PARTNERS = (DEPTH, MASK, TRUTH)
# Zeros are stripped, since some datasets pad the two numbers differently.
_WHOLE = re.compile(r"(?:0(?=\d))*([^\W_]+)").findall
_CUT = re.compile(r"(?:0(?=\d))*([\da-f]{16,}|\d+|[^\W\d_]+)").findall  # A hash stays whole.

_NO_WORDS, _MOST_RIVALS = frozenset[str](), 32

_Words: TypeAlias = tuple[str, ...]
_Way: TypeAlias = tuple[Callable[["File"], _Words], Callable[["File"], _Words]]


class Mark(enum.IntEnum):
    """How firmly a file is marked as a partner. Its picture is marked less firmly."""

    PLAIN, BY_PIXELS, BY_STEM, BY_FOLDER, ASKED_FOR = range(5)


class Folder(NamedTuple):
    role: str | None
    role_words: frozenset[str]
    split: str | None
    words: _Words
    """Its other words, each with a final slash to tell it from the words of a stem."""


class File(NamedTuple):
    member: int
    name: str
    folder: Folder
    stem: roles.Part
    role: str | None
    mark: Mark


class Kind(NamedTuple):
    """The partners whose paths differ from their pictures' in one way."""

    role: str | None
    mark: Mark
    role_words: frozenset[str]
    other_words: _Words
    """Words of no known meaning that the partner or its picture lacks. With any, the pixels must confirm the match."""
    is_by_object: bool

    @property
    def field(self) -> str:
        return DEPTH if self.role == DEPTH else MASK


Partners: TypeAlias = dict[int, list[File]]
"""Files of one kind, by the position of their picture."""
Kinds: TypeAlias = dict[Kind, Partners]


@functools.lru_cache(maxsize=1024)
def _folder(path: str) -> Folder:
    parts = list(map(roles.part, path.split("/")))
    # In `semantic_drone_dataset/images`, the outer folder is a title.
    said = [part for part in parts if part.role and "dataset" not in part.rest] or parts
    role = next((role for role in (*_PARTNERS, IMAGE) if any(part.role == role for part in said)), None)
    words = [word for part in parts for word in _WHOLE(part.rest)]
    split = next(filter(is_split_folder, words), None)
    role_words = frozenset(" ".join(sorted(part.words)) for part in parts if part.words)
    others = tuple(f"{word}/" for word in words if word != split)
    return Folder(role, role_words, split and WORDS.get(split_in(split) or "", split), others)


def parsed(member: int, name: str, part: Callable[[str], roles.Part] = roles.part) -> File:
    path, _, file = name.rpartition("/")
    folder, stem = _folder(path), part(file.rpartition(".")[0])
    if folder.role in _PARTNERS:
        role = stem.role if folder.role == TRUTH and stem.role in _PARTNERS else folder.role
        return File(member, name, folder, stem, role, Mark.BY_FOLDER)
    return File(
        member, name, folder, stem, stem.role or folder.role, Mark.BY_STEM if stem.role in _PARTNERS else Mark.PLAIN
    )


def _words(file: File, cut: Callable[[str], list[str]] = _WHOLE) -> _Words:
    if not file.stem.rest and file.folder.words:  # In `7/mask.png`, the folder stands in for the stem.
        return *file.folder.words[:-1], *cut(file.folder.words[-1])
    return *file.folder.words, *cut(file.stem.rest)


def _cut_words(file: File) -> _Words:
    return _words(file, _CUT)


def _stem(file: File) -> _Words:
    return tuple(_WHOLE(file.stem.rest))


def _place(file: File) -> _Words:
    return tuple(dict.fromkeys(file.folder.words))


def _as_place(file: File) -> _Words:
    return tuple(dict.fromkeys((*file.folder.words, *(f"{word}/" for word in _stem(file)))))


def _but_last(file: File) -> _Words:
    return _words(file)[:-1]


WAYS = (_words, _words), (_words, _stem), (_cut_words, _cut_words), (_place, _as_place), (_but_last, _words)
"""The words of a partner and of its picture: as written, without the picture's folders, and with `img7` cut in two.
The last two allow a mask for each object, as `7/masks/a.png` and as `masks/7_1.png`."""


def candidates(
    partners: Sequence[File], pictures: Sequence[File], way: _Way
) -> Iterator[tuple[File, _Words, list[tuple[File, _Words]]]]:
    """Yields each partner with the pictures that have the same shared words. Each file comes with its other words."""
    ours, theirs = list(map(way[0], partners)), list(map(way[1], pictures))
    shared = set(itertools.chain.from_iterable(ours)).intersection(itertools.chain.from_iterable(theirs))

    def divided(words: _Words) -> tuple[_Words, _Words]:
        if shared.issuperset(words):
            return words, ()
        return tuple(filter(shared.__contains__, words)), tuple(itertools.filterfalse(shared.__contains__, words))

    by_key: dict[_Words, list[tuple[File, _Words]]] = {}
    for picture, (key, others) in zip(pictures, map(divided, theirs), strict=True):
        by_key.setdefault(key, []).append((picture, others))
    for partner, (key, others) in zip(partners, map(divided, ours), strict=True):
        # A stem that shares no word matches nothing.
        has_id = bool(key) if way[0] is _place else not others or bool(key and key[-1][-1] != "/")
        fitting = by_key.get(key, []) if has_id else []
        if len(fitting) <= _MOST_RIVALS and (
            fitting := [each for each in fitting if partner.folder.split in (None, each[0].folder.split)]
        ):
            yield partner, others, fitting


def _distance(partner: File, picture: File, others: _Words) -> tuple[int, ...]:
    """Sorts first the picture that is likeliest to be the partner's, among those with its shared words."""
    is_apart, stem_words = picture.folder.split != partner.folder.split, picture.stem.words ^ partner.stem.words
    is_respelled = picture.stem.rest != partner.stem.rest
    return picture.mark, is_apart, bool(others), picture.role != IMAGE, len(stem_words), is_respelled


def _matched(partners: Sequence[File], pictures: Sequence[File], way: _Way) -> tuple[Kinds, set[int]]:
    kinds, rivals = collections.defaultdict[tuple[Any, ...], Partners](dict), set[int]()
    is_by_object = way in WAYS[-2:]
    for partner, others, fitting in candidates(partners, pictures, way):
        if len(fitting) > 1:
            fitting.sort(key=lambda each: _distance(partner, *each))
            one, other = fitting[0][0], fitting[1][0]
            # `A/7.png` and `B/7.png` beside `label/7.png` show one sample. Any other tie is a likeness by chance.
            is_one_sample = (
                way is WAYS[0] and not others and (one.stem, one.folder.split) == (other.stem, other.folder.split)
            )
            if not is_one_sample and _distance(partner, *fitting[0]) == _distance(partner, *fitting[1]):
                continue
            rivals.update(each.member for each, _ in fitting[1:] if each.folder.split == one.folder.split)
        picture, lacking = fitting[0]
        role_words = (partner.folder.role_words - picture.folder.role_words) | (partner.stem.words - picture.stem.words)
        if others or lacking:  # The pictures may lie in several folders, and be named for their splits.
            own = (word for word in lacking if word[-1] != "/" and word not in WORDS)
            others = (*(word for word in others if word not in picture.folder.words), *own)
        kind = partner.role, partner.mark, role_words, others, is_by_object
        kinds[kind].setdefault(picture.member, []).append(partner)
    # Two names that differ in a way of their own are alike by chance.
    least = min(2, max(map(len, kinds.values()), default=0))
    found = {Kind(*kind): each for kind, each in kinds.items()}
    return {kind: each for kind, each in found.items() if len(each) >= least or not kind.other_words}, rivals


def _best(partners: Sequence[File], pools: Iterable[Sequence[File]]) -> tuple[Kinds, set[int]]:
    """Matches in each way in turn, until one explains nearly all partners, or most of them and every picture."""
    tried = []
    for pictures, way in itertools.product(filter(None, pools), WAYS):
        kinds, rivals = _matched(partners, pictures, way)
        largest = max(map(len, kinds.values()), default=0)
        count = sum(sum(map(len, each.values())) for each in kinds.values())
        is_close = any(len(each) == largest and not kind.other_words for kind, each in kinds.items())
        tried.append(((largest, count, is_close), kinds, rivals))
        if not is_close and 2 * largest <= len(pictures):  # `r_5_depth_1` may have met `r_5_normal_1`, and not `r_5`.
            continue
        # The two ways for objects are both tried: `gt2/7_2.png` is no object of `2.png`.
        if way is not WAYS[-2] and largest > 1 and count > (0.5 if largest == len(pictures) else 0.9) * len(partners):
            break
    return max(tried, key=lambda each: each[0])[1:] if tried else ({}, set())


def kinds_of(files: Iterable[File]) -> tuple[Kinds, set[int]]:
    """Returns the partners, and the positions of other maps of the same pictures, such as `normals/7.png`."""
    sides = collections.defaultdict[tuple[Mark, frozenset[str]], list[File]](list)
    for file in files:
        sides[file.mark, file.folder.role_words if file.mark == Mark.BY_FOLDER else _NO_WORDS].append(file)
    kinds, rivals, paired = Kinds(), set[int](), set[int]()
    for mark, words in sorted((side for side in sides if side[0] != Mark.PLAIN), key=lambda side: -side[0]):
        # `images/a_mask.jpg` may be the picture of `masks/a_mask.png`.
        partners = [file for file in sides[mark, words] if file.member not in paired]
        pools = [[file for side in sides if side[0] < mark for file in sides[side] if is_picture(file.name)]]
        if mark == Mark.ASKED_FOR:  # `rater_1/` has more in common with `rater_2/` than with the photos.
            plain = [file for file in pools[0] if file.mark == Mark.PLAIN]
            pools.insert(0, [file for file in plain if file.role == IMAGE] or plain)
        found, others = _best(partners, pools)
        for kind, each in found.items():
            kinds.setdefault(kind, {}).update(each)
            paired.update(each)
        rivals |= others
    return kinds, rivals - paired
