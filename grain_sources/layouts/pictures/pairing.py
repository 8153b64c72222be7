"""Matches masks and depth files ("partners") to pictures, by their names alone."""

from __future__ import annotations

import collections
import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from viewgrain.grain_sources.files.names import PICTURES, is_picture
from viewgrain.grain_sources.layouts.pictures import roles
from viewgrain.grain_sources.layouts.pictures.folders import split_of
from viewgrain.grain_sources.layouts.pictures.roles import DEPTH, MASK, TRUTH
from viewgrain.grain_sources.stores.store import Store

ARRAYS = (".npy", ".exr")
PARTNERS = (MASK, DEPTH, TRUTH)
_SUFFIX = re.compile(r"(.*\d)[-_.]([a-z][a-z_]*)")


class Candidate(NamedTuple):
    """A picture or array file, with what its path says about it."""

    member: int
    name: str
    role: str | None
    is_by_folder: bool
    """Whether a folder above it, such as `masks/`, makes it a partner."""
    words: frozenset[str]
    own_words: frozenset[str]
    """The role words in its stem alone. `words` also has those of its folders."""
    key: str
    """Equal for `images/train/7.jpg`, `train_masks/7.png` and `train/7_depth.png`."""


Match: TypeAlias = tuple[Candidate, Candidate]
"""A picture and a partner."""


@functools.lru_cache(maxsize=1024)
def _folder(path: str) -> tuple[str | None, frozenset[str], str]:
    parts = roles.folders(path)
    words = frozenset[str]().union(*(each.words for each in parts))
    return roles.role_of(parts), words, "".join(f"{each.rest}/" for each in parts if each.rest)


def files(store: Store) -> Iterator[Candidate]:
    members = np.flatnonzero(store.names.ending_with((*PICTURES, *ARRAYS))).tolist()
    names = list(map(store.names.__getitem__, members))
    jpegs = {name[:-4] for name in names if name.endswith(".jpg")}
    for member, name in zip(members, names, strict=True):
        folder, _, file = name.rpartition("/")
        (role, words, start), own = _folder(folder), roles.part(file.rpartition(".")[0])
        if not (is_by_folder := role in PARTNERS) or (role == TRUTH and own.role in PARTNERS):
            role = own.role
        if role not in PARTNERS and name.endswith(".png") and name[:-4] in jpegs:
            role = TRUTH
        words = words | own.words if own.words else words
        yield Candidate(
            member, name, role, is_by_folder, words, own.words, start + own.rest if own.rest else start[:-1]
        )


def matches(files: Sequence[Candidate]) -> tuple[list[Match], bool]:
    """Returns the pairs from the first rule that finds any, and whether that rule is loose.

    The pairs from a loose rule must be confirmed by the files' content.
    """
    if not any(file.role in PARTNERS for file in files):
        return [], False
    # Some datasets pad the two numbers differently.
    for keys in (file.key for file in files), (re.sub(r"(?<!\d)0+(?=\d)", "", file.key) for file in files):
        if found := list(_of_equal_keys(files, keys)):
            return found, False
    bare = [_without_suffix(file) if file.is_by_folder else file for file in files]
    return list(_of_equal_keys(bare, (file.key for file in bare))) or _by_stem(files) or _by_stem(bare), True


def kind_of(picture: Candidate, partner: Candidate) -> frozenset[str]:
    """Returns the words that tell a partner's kind, such as `instanceids`.

    Words in the picture's stem or in the folders above both files, such as a class `photo`, do not count.
    """
    return (
        partner.words
        - picture.own_words
        - _shared_words(picture.name.rpartition("/")[0], partner.name.rpartition("/")[0])
    )


@functools.lru_cache(maxsize=1024)
def _shared_words(one: str, other: str) -> frozenset[str]:
    pairs = zip(roles.folders(one), roles.folders(other), strict=False)
    return frozenset[str]().union(*(part.words for part, _ in itertools.takewhile(lambda p: p[0] == p[1], pairs)))


def _without_suffix(file: Candidate) -> Candidate:
    """Moves a suffix from the key to the words, so that `labels/7_L.png` is a mask of `7` of the kind `l`."""
    match = _SUFFIX.fullmatch(file.key)
    return file._replace(key=match[1], words=file.words | {match[2]}) if match else file


def _by_stem(files: Sequence[Candidate]) -> list[Match]:
    """Pairs files by stem alone, for folders whose names do not correspond. Each picture's stem must be unique."""
    stems = [file.key.rpartition("/")[2] for file in files]
    uses = collections.Counter(stem for file, stem in zip(files, stems, strict=True) if not file.is_by_folder)
    if max(uses.values(), default=0) > 1:
        return []
    # Each folder of partners is a kind of its own.
    kinds = [file._replace(words=file.words | {file.key.rpartition("/")[0]}) for file in files]
    found = _of_equal_keys(kinds, stems)
    return [(one, other) for one, other in found if split_of(other.name) in (None, split_of(one.name))]


def _of_equal_keys(files: Sequence[Candidate], keys: Iterable[str]) -> Iterator[Match]:
    groups: dict[str, list[Candidate]] = {}
    for file, key in zip(files, keys, strict=True):
        groups.setdefault(key, []).append(file)
    for group in groups.values():
        pictures, partners = list[Candidate](), list[Candidate]()
        for file in group if len(group) > 1 else ():
            if file.role in PARTNERS and (file.is_by_folder or not _is_named_alike(file, group)):
                partners.append(file)
            elif is_picture(file.name):
                pictures.append(file)
        for partner in partners:
            if len(pictures) == 1:
                yield pictures[0], partner
            elif fitting := [picture for picture in pictures if picture.own_words <= partner.own_words]:
                yield max(fitting, key=lambda picture: len(picture.own_words)), partner


def _is_named_alike(file: Candidate, group: Sequence[Candidate]) -> bool:
    """Returns whether a role word is only part of a name, as in `images/a_mask.jpg` beside `masks/a_mask.png`."""
    stems = (roles.stem(other.name) for other in group if other.is_by_folder)
    return roles.stem(file.name) in stems and is_picture(file.name)
