"""Pictures with masks or depth: in a folder beside theirs, or named like them with a word added."""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.core.fields.depth import Depth
from viewgrain.core.fields.mask import Mask
from viewgrain.core.view import View
from viewgrain.grain_sources.files.index_cache import Index, pack_text
from viewgrain.grain_sources.files.names import PICTURES, is_picture
from viewgrain.grain_sources.layouts import masks as mask_files
from viewgrain.grain_sources.layouts import values
from viewgrain.grain_sources.layouts.images import folders, roles
from viewgrain.grain_sources.layouts.images.pictures import PictureFiles
from viewgrain.grain_sources.layouts.images.roles import DEPTH, MASK, OTHER, TRUTH
from viewgrain.grain_sources.layouts.layout import Layout
from viewgrain.grain_sources.source import Source, spread
from viewgrain.grain_sources.stores.store import Store

_ARRAYS = (".npy", ".exr")
_PARTNERS = (MASK, DEPTH, TRUTH, OTHER)
_ABSENT, _SAMPLES = -1, 8
_MOST_LABELS = 64
# A quick look, before any name is taken apart.
_HINT = re.compile(r"mask|label|ann|seg|sem|trimap|matte|gt|truth|target|depth", re.IGNORECASE)
_LOOKS_NUMBERED = re.compile(r".*\d")


class _File(NamedTuple):
    member: int
    name: str
    role: str | None
    is_by_folder: bool
    words: frozenset[str]
    own_words: frozenset[str]
    """Of its stem."""


def detect(store: Store) -> bool:
    names = store.names.sample(64) + list(store.names.spaced(128))
    hinted = sum(_HINT.search(name) is not None for name in names)
    twins = {name[:-4] for name in names if name.endswith(".png")} & {n[:-4] for n in names if n.endswith(".jpg")}
    return (50 * hinted >= len(names) or bool(twins)) and "fits" in _index(store, None, None)


def open(store: Store, *, masks: str | None = None, classes: bool | None = None) -> Source:
    """Takes these options of `vg.open`.

    Args:
        masks: Text in the paths of the masks to read, if there are several kinds, such as "instanceIds".
        classes: Whether the folders are classes. By default they are if they lie above the pictures and the
            masks alike, and are not numbered.
    """
    index = _index(store, masks, classes)
    if "members" not in index:
        cause = f"no picture has a mask{f' with {masks!r} in its path' if masks else ' or depth'} of the same stem"
        raise DataError(store.path, cause, "Name them as images/7.jpg and masks/7.png, or as 7.jpg and 7_mask.png.")
    return _Pairs(store, index)


class _Pairs(PictureFiles):
    def read(self, index: int) -> View:
        fields: dict[str, Any] = dict(super().read(index).fields)
        for role, member in zip((MASK, DEPTH), self._index["partners"][2 * index :][:2].tolist(), strict=True):
            if member != _ABSENT:
                load = functools.partial(values.file_or_array, self.store, member)
                where = self.store.where(self.store.names[member])
                if role == MASK:
                    load = functools.partial(mask_files.conformed, load, self._index["channels"].item(0), where)
                fields[role] = (Mask if role == MASK else Depth)(load, origin=where)
        return View(fields)


def _index(store: Store, masks: str | None, classes: bool | None) -> Index:
    return store.cached(f"pairs {masks!r} {classes}", lambda: _build(store, masks, classes))


def _files(store: Store) -> Iterator[_File]:
    for member in np.flatnonzero(store.names.ending_with((*PICTURES, *_ARRAYS))).tolist():
        name = store.names[member]
        above, own = roles.folders(name.rpartition("/")[0]), roles.part(roles.stem(name))
        role = roles.role_of(above)
        if not (is_by_folder := role in _PARTNERS) or (role == TRUTH and own.role in _PARTNERS):
            role = own.role
        if name.endswith(".png") and role not in _PARTNERS and f"{name[:-4]}.jpg" in store.names:
            role = TRUTH
        yield _File(member, name, role, is_by_folder, own.words.union(*(each.words for each in above)), own.words)


def _matches(files: Sequence[_File], keys: Iterable[str]) -> Iterator[tuple[_File, _File]]:
    """Each partner with its picture."""
    groups: dict[str, list[_File]] = {}
    for file, key in zip(files, keys, strict=True):
        groups.setdefault(key, []).append(file)
    for group in groups.values():
        # In `images/man_with_mask.jpg` the word is only part of the name.
        named_alike = {roles.stem(file.name) for file in group if file.is_by_folder}
        pictures = [
            file
            for file in group
            if is_picture(file.name)
            and not file.is_by_folder
            and (file.role not in _PARTNERS or roles.stem(file.name) in named_alike)
        ]
        for partner in (file for file in group if pictures and file.role in _PARTNERS and file not in pictures):
            fitting = [picture for picture in pictures if picture.own_words <= partner.own_words]
            if len(pictures) == 1 or fitting:
                yield max(fitting or pictures, key=lambda picture: len(picture.own_words)), partner


def _holds_labels(store: Store, members: Sequence[int]) -> bool:
    masks = mask_files.sampled(store, (members[i] for i in spread(len(members), 3)))
    counts = [len(np.unique(mask)) for mask in masks]
    return bool(counts) and max(counts) <= _MOST_LABELS


def _partners(store: Store, matches: Sequence[tuple[_File, _File]], wanted: str | None) -> dict[str, dict[int, _File]]:
    """For each role the one kind that most pictures have, by the picture's position."""
    kinds: dict[tuple[str | None, frozenset[str]], dict[int, _File]] = collections.defaultdict(dict)
    for picture, partner in matches:
        if partner.role == DEPTH or (partner.role != OTHER and (wanted or "") in partner.name):
            kinds[partner.role, partner.words - picture.own_words].setdefault(picture.member, partner)

    def rank(kind: tuple[str | None, frozenset[str]]) -> tuple[Any, ...]:
        is_for_show = re.search("colou?r|rgb|instance|object", " ".join(kind[1])) is not None
        return -len(kinds[kind]), is_for_show, len(kind[1]), sorted(kind[1])

    chosen: dict[str, dict[int, _File]] = {}
    for kind in sorted(kinds, key=rank):
        if kind[0] != TRUTH or wanted or _holds_labels(store, [file.member for file in kinds[kind].values()]):
            chosen.setdefault(DEPTH if kind[0] == DEPTH else MASK, kinds[kind])
    return chosen


def _build(store: Store, wanted: str | None, classes: bool | None) -> dict[str, Array]:
    files = list(_files(store))
    keys = [roles.key(file.name) for file in files]
    # Some datasets pad the two numbers differently.
    unpadded = (re.sub(r"(?<!\d)0+(?=\d)", "", key) for key in keys)
    matches = list(_matches(files, keys)) or list(_matches(files, unpadded))
    chosen = _partners(store, matches, wanted)
    if not chosen or (wanted and MASK not in chosen):
        return {}
    paired, partners = {picture.member for picture, _ in matches}, {partner.member for _, partner in matches}
    pictures = [
        file
        for file in files
        if file.member in paired
        or (is_picture(file.name) and file.role not in _PARTNERS and file.member not in partners)
    ]
    # Within a split all records have the same fields. One such as `test` may have no masks at all.
    needs: dict[str | None, set[str]] = collections.defaultdict(set)
    for picture in pictures:
        needs[folders.split_of(picture.name)].update(role for role in chosen if picture.member in chosen[role])
    kept, left_out = list[_File](), list[_File]()
    for picture in pictures:
        split = folders.split_of(picture.name)
        is_whole = all(picture.member in chosen[role] for role in needs[split]) and (split or needs[split])
        (kept if is_whole else left_out).append(picture)
    if not kept:
        return {}

    warnings = [
        f"{len(left_out):,} picture(s) are left out because they lack a {' or '.join(sorted(chosen)[::-1])} file, "
        f"such as {picture.name!r}."
        for picture in left_out[:1]
    ]
    bare = [split for split, found in needs.items() if split and len(found) < len(chosen)]
    doubts = [f"The split {name!r} has no {' or '.join(chosen.keys() - needs[name])}, as others do." for name in bare]
    table = np.array(
        [[(chosen.get(role, {}).get(p.member) or (_ABSENT,))[0] for role in (MASK, DEPTH)] for p in kept + left_out]
    )
    used, unused = table[: len(kept)], table[len(kept) :]
    names = [picture.name for picture in kept]
    index = {
        "members": np.array([picture.member for picture in kept], np.uint32),
        "partners": used.ravel(),
        "also_read": used[used != _ABSENT],
        "left_out": np.append(unused[unused != _ABSENT], [picture.member for picture in left_out]).astype(np.int64),
        "channels": np.array([_channels(store, used[used[:, 0] != _ABSENT, 0])]),
        "warnings": pack_text(warnings),
        "doubts": pack_text(doubts),
    }
    # A folder speaks for itself. A word in a name must be the rule, and an EXR may hold anything.
    every = [file for kind in chosen.values() for file in kind.values()]
    is_usual = len(kept) >= len(left_out) and not all(file.name.endswith(".exr") for file in every)
    if is_usual or any(file.is_by_folder for file in every):
        index["fits"] = np.ones(1, bool)
    return index | folders.splits(names) | _labels(names, classes)


def _channels(store: Store, members: Array) -> int:
    samples = list(mask_files.sampled(store, members[spread(len(members), _SAMPLES)].tolist()))
    coloured = [mask for mask in samples if not mask_files.is_grey(mask)]
    return 3 if coloured else mask_files.GREY


def _labels(names: Sequence[str], classes: bool | None) -> dict[str, Array]:
    labels = {} if classes is False else folders.labels(names)
    if classes is None and labels:
        folder = folders.class_of(names[0])
        above = roles.folders(f"/{names[0]}".partition(f"/{folder}/")[0][1:])
        if roles.role_of(above) or all(_LOOKS_NUMBERED.match(folders.class_of(name) or "") for name in names):
            return {"notes": pack_text([f"Folders such as {folder!r} give no labels. classes=True makes them do so."])}
    return labels


LAYOUT = Layout("pairs", detect, open, sign="its pictures have masks or depth of the same stems")
