"""Pictures with masks or depth: in a folder beside theirs, or named like them with a word added."""

from __future__ import annotations

import collections
import functools
import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.core.fields.depth import Depth
from viewgrain.core.fields.mask import Mask, is_cut_out
from viewgrain.core.view import View
from viewgrain.grain_sources.files.index_cache import Index, pack_text
from viewgrain.grain_sources.files.names import is_picture
from viewgrain.grain_sources.layouts import masks as mask_files
from viewgrain.grain_sources.layouts import values
from viewgrain.grain_sources.layouts.layout import Evidence, Layout
from viewgrain.grain_sources.layouts.pictures import folders, pairing, roles
from viewgrain.grain_sources.layouts.pictures.pairing import Candidate, Match
from viewgrain.grain_sources.layouts.pictures.pictures import PictureFiles, incomplete
from viewgrain.grain_sources.layouts.pictures.roles import DEPTH, IMAGE, MASK, TRUTH
from viewgrain.grain_sources.source import Source, spread
from viewgrain.grain_sources.stores.store import Store

_ROLES = (MASK, DEPTH)
_ABSENT, _SAMPLES, _MOST_LOOKED_AT = -1, 8, 24
# A cheap test that spares most datasets the parsing of every name.
_HINT = re.compile(r"mask|label|ann|seg|sem|trimap|matte|gt|truth|target|depth", re.IGNORECASE)
_LOOKS_NUMBERED = re.compile(r"(?!n\d{8}$).*\d")


def detect(store: Store) -> bool:
    names = store.names.sample(64) + list(store.names.spaced(128))
    hinted = sum(_HINT.search(name) is not None for name in names)
    twins = {name[:-4] for name in names if name.endswith(".png")} & {n[:-4] for n in names if n.endswith(".jpg")}
    return (50 * hinted >= len(names) or bool(twins)) and "fits" in _index(store, None, None)


def open(store: Store, *, masks: str | None = None, classes: bool | None = None) -> Source:
    """Takes these options of `vg.open`.

    Args:
        masks: A substring of the paths of the masks to read, such as "instanceIds", if there are several kinds.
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
        for role, member in zip(_ROLES, self._index["partners"][2 * index :][:2].tolist(), strict=True):
            if member != _ABSENT:
                load = functools.partial(values.file_or_array, self.store, member)
                where = self.store.where(self.store.names[member])
                if role == MASK:
                    load = functools.partial(mask_files.conformed, load, self._index["channels"].item(0), where)
                fields["image"] = fields["image"].as_stored()
                fields[role] = (Mask if role == MASK else Depth)(load, origin=where)
        return View.of(fields)


def _index(store: Store, masks: str | None, classes: bool | None) -> Index:
    return store.cached_from_files(f"pairs {masks!r} {classes}", lambda: _build(store, masks, classes))


def _kinds(matches: Sequence[Match], wanted: str | None) -> list[dict[int, Candidate]]:
    """Returns a dict from picture position to partner for each kind of partner, with the commonest kind first."""
    kinds: dict[tuple[str | None, frozenset[str]], dict[int, Candidate]] = collections.defaultdict(dict)
    for picture, partner in matches:
        if partner.role == DEPTH or (wanted or "") in partner.name:
            kind = kinds[partner.role, pairing.kind_of(picture, partner)]
            if (rival := kind.setdefault(picture.member, partner)) is not partner:
                kind[picture.member] = min(rival, partner, key=_lossiness)

    def rank(kind: tuple[str | None, frozenset[str]]) -> tuple[Any, ...]:
        is_for_show = re.search("colou?r|rgb|instance|object", " ".join(kind[1])) is not None
        return -len(kinds[kind]), is_for_show, len(kind[1]), sorted(kind[1])

    return [kinds[kind] for kind in sorted(kinds, key=rank)]


def _lossiness(file: Candidate) -> int:
    """Ranks formats from exact to lossy. Of two files with one stem, the lossier is a preview."""
    return file.name.lower().endswith((".jpg", ".jpeg", ".webp")) - file.name.endswith(pairing.ARRAYS)


def _some(kind: dict[int, Candidate], count: int) -> list[Candidate]:
    files = list(kind.values())
    return [files[i] for i in spread(len(files), count)]


def _content_confirms(store: Store, some: Sequence[Candidate], is_loose: bool) -> bool:
    """Returns whether these files look like masks or depth. A class of photos may be called `mask` or `gt` too."""
    if some[0].role == DEPTH and not is_loose:
        return True
    samples = list(mask_files.sampled(store, (file.member for file in some)))
    if some[0].role == TRUTH or (is_loose and some[0].role == MASK):
        return bool(samples) and all(map(mask_files.looks_drawn, samples))
    return not samples or any(mask_files.is_grey(m) or mask_files.looks_drawn(m) or is_cut_out(m) for m in samples)


def _build(store: Store, wanted: str | None, classes: bool | None) -> dict[str, Array]:
    files = list(pairing.files(store))
    matches, is_loose = pairing.matches(files)
    kinds, chosen, looked_at = _kinds(matches, wanted), dict[str, dict[int, Candidate]](), list[Candidate]()
    for kind in kinds:
        role = DEPTH if (some := _some(kind, 3))[0].role == DEPTH else MASK
        if role not in chosen and len(looked_at) < _MOST_LOOKED_AT:
            looked_at += some
            if (wanted and role == MASK) or _content_confirms(store, some, is_loose):
                chosen[role] = kind
    is_sure = bool(chosen)
    if kinds and not chosen:  # For `layout="pairs"`.
        chosen[DEPTH if looked_at[0].role == DEPTH else MASK] = kinds[0]
    index = _records(store, files, matches, chosen, classes) if chosen and (MASK in chosen or not wanted) else {}
    if not is_sure:
        index.pop("fits", None)
    return index | {"files": np.unique([*index.get("files", ()), *(file.member for file in looked_at)])}


def _pictures(files: Sequence[Candidate], matches: Sequence[Match]) -> list[Candidate]:
    paired, partners = {picture.member for picture, _ in matches}, {partner.member for _, partner in matches}
    keys = {picture.key for picture, _ in matches}

    def stands_alone(file: Candidate) -> bool:
        if file.role in pairing.PARTNERS or file.member in partners or not is_picture(file.name):
            return False
        return file.key in keys or roles.without_other_maps(file.key) not in keys

    return [file for file in files if file.member in paired or stands_alone(file)]


def _records(
    store: Store,
    files: Sequence[Candidate],
    matches: Sequence[Match],
    chosen: dict[str, dict[int, Candidate]],
    classes: bool | None,
) -> dict[str, Array]:
    pictures = _pictures(files, matches)
    # Within a split all records have the same fields. One such as `test` may have no masks at all.
    splits = [folders.split_of(picture.name) for picture in pictures]
    members = np.array([picture.member for picture in pictures], np.uint32)
    table = np.full((len(pictures), len(_ROLES)), _ABSENT, np.int64)
    for column, role in enumerate(_ROLES):
        kind = chosen.get(role, {})
        table[members.searchsorted(list(kind)), column] = [file.member for file in kind.values()]
    is_whole, split_array, doubts = np.zeros(len(pictures), bool), np.array(splits, object), []
    is_lacking = is_whole.copy()
    for split in dict.fromkeys(splits):
        has = table[inside := split_array == split] != _ABSENT
        needs = has.any(axis=0)
        is_lacking[inside] = (has != needs).any(axis=1)
        is_whole[inside] = ~is_lacking[inside] & bool(split or needs.any())
        if split and (
            lacking := [role for role, need in zip(_ROLES, needs, strict=True) if role in chosen and not need]
        ):
            doubts.append(f"The split {split!r} has no {' or '.join(lacking)}, as others do.")
    kept, left_out = (list(itertools.compress(pictures, each)) for each in (is_whole, ~is_whole))
    if not kept:
        return {}

    lack = f"{' or '.join(sorted(chosen)[::-1])} file"
    warnings = [
        f"{len(left_out):,} picture(s) are left out because they lack a {lack}, such as {picture.name!r}."
        for picture in left_out[:1]
    ]
    used, unused = table[is_whole], table[~is_whole]
    masks = used[used[:, 0] != _ABSENT, 0]
    masks = masks[spread(len(masks), _SAMPLES)]
    names = [picture.name for picture in kept]
    index = {
        "members": members[is_whole],
        "partners": used.ravel(),
        "also_read": used[used != _ABSENT],
        "left_out": np.append(unused[unused != _ABSENT], members[~is_whole]),
        "channels": np.array([_channels(store, masks)]),
        "files": masks,
        "warnings": pack_text(warnings),
        "doubts": pack_text(doubts),
        **incomplete(members[is_lacking], len(kept), lack),
    }
    # `images/` beside `masks/` is proof enough. Otherwise most pictures need a partner, and not only an EXR, which may
    # hold anything.
    every = [file for kind in chosen.values() for file in kind.values()]
    is_by_folder = any(file.is_by_folder for file in every)
    is_usual = len(kept) >= len(left_out) and (is_by_folder or not all(file.name.endswith(".exr") for file in every))
    if is_usual or (is_by_folder and (roles.of_file(names[0]) == IMAGE or not folders.class_of(names[0]))):
        index["fits"] = np.ones(1, bool)
    return index | folders.splits(map(folders.split_of, names)) | _labels(names, classes)


def _channels(store: Store, members: Array) -> int:
    return 3 if mask_files.are_in_colour(mask_files.sampled(store, members.tolist())) else mask_files.GREY


def _labels(names: Sequence[str], classes: bool | None) -> dict[str, Array]:
    labels = {} if classes is False else folders.labels(names)
    if classes is None and labels:
        first = next(filter(folders.class_of, names))
        folder = folders.class_of(first)
        above = roles.folders(f"/{first}".partition(f"/{folder}/")[0][1:])
        if roles.role_of(above) or all(_LOOKS_NUMBERED.match(folders.class_of(name) or "") for name in names):
            return {"notes": pack_text([f"Folders such as {folder!r} give no labels. classes=True makes them do so."])}
    return labels


LAYOUT = Layout(
    "pairs", detect, open, sign="its pictures have masks or depth of the same stems", evidence=Evidence.NAMES
)
