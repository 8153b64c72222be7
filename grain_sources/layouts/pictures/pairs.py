"""Pictures with masks or depth: in a folder that corresponds to theirs, or named like them with a word added."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.core.fields.clip import Clip
from viewgrain.core.fields.depth import Depth
from viewgrain.core.fields.mask import Mask, is_cut_out
from viewgrain.core.view import View
from viewgrain.grain_sources.files.index_cache import Index, pack_text, unpack_text
from viewgrain.grain_sources.files.names import PICTURES, is_picture
from viewgrain.grain_sources.layouts import masks as mask_files
from viewgrain.grain_sources.layouts import values
from viewgrain.grain_sources.layouts.layout import Evidence, Layout
from viewgrain.grain_sources.layouts.pictures import folders, pairing, roles, unnamed
from viewgrain.grain_sources.layouts.pictures.pairing import File, Kind, Kinds, Mark
from viewgrain.grain_sources.layouts.pictures.pictures import PictureFiles, incomplete
from viewgrain.grain_sources.layouts.pictures.roles import DEPTH, IMAGE, MASK, TRUTH
from viewgrain.grain_sources.source import Source, spread
from viewgrain.grain_sources.stores.store import Store

_ARRAYS = (".npy", ".exr")
_ENDINGS = (*PICTURES, *_ARRAYS)
_MOST_KINDS = 8
_LOOKS_NUMBERED = re.compile(r"(?!n\d{8}$).*\d")


def detect(store: Store) -> bool:
    # A sample spares most datasets the parsing of every name.
    some = _files([*store.names.sample(64), *store.names.spaced(128)], set())
    is_hinted = 50 * sum(file.mark != Mark.PLAIN for file in some) > len(some)
    return bool(is_hinted or unnamed.words(store)) and "fits" in _index(store, None, None)


def offers(store: Store, name: str) -> Iterator[dict[str, Any]]:
    if name.lower().endswith(_ARRAYS):
        yield {}
    elif is_picture(name) and "/" in name:
        yield {"masks": name.split("/")[-2]}


def open(store: Store, *, masks: str | None = None, classes: bool | None = None) -> Source:
    """Takes these options of `vg.open`.

    Args:
        masks: The folder of the masks to read, or any text in their paths, such as "instanceIds".
        classes: Whether the folders are classes. By default they are if they lie above the pictures and the
            masks alike, and are not numbered.
    """
    index = _index(store, str(masks) if masks else None, classes)
    if "unclear" in index:
        remedy = f"Pass {unpack_text(index['unclear'])}, or layout= if it has no masks."
        raise DataError(store.path, "several kinds of file could be its masks", remedy)
    if "members" not in index:
        cause = f"no {f'file with {masks!r} in its path' if masks else 'mask or depth'} was matched to one picture"
        raise DataError(store.path, cause, "Name them as images/7.jpg and masks/7.png, or as 7.jpg and 7_mask.png.")
    return _Pairs(store, index)


class _Pairs(PictureFiles):
    def __init__(self, store: Store, index: Index) -> None:
        super().__init__(store, index)
        self._fields = list(index.some(MASK, "masks", DEPTH))
        self._form = mask_files.Form(*index["form"].tolist() if "form" in index else ())

    def read(self, index: int) -> View:
        fields: dict[str, Any] = dict(super().read(index).fields)
        for field in self._fields:
            members, ends = self._index[field], self._index[f"{field} ends"]
            if rasters := [
                self._raster(field, members.item(at)) for at in range(ends.item(index), ends.item(index + 1))
            ]:
                fields["image"] = fields["image"].as_stored()
                fields[field] = Clip(rasters, Mask, origin=rasters[0].origin) if field == "masks" else rasters[0]
        return View.of(fields)

    def _raster(self, field: str, member: int) -> Mask | Depth:
        load = functools.partial(values.file_or_array, self.store, member)
        where = self.store.where(self.store.names[member])
        if field == DEPTH:
            return Depth(load, origin=where)
        return Mask(functools.partial(mask_files.conformed, load, self._form, where), origin=where)


def _index(store: Store, masks: str | None, classes: bool | None) -> Index:
    words = unnamed.words(store)
    key = f"pairs by structure {masks!r} {classes}"
    return store.cached_from_files(
        key, lambda: _build(store, _files(store.names, words), masks, classes), str(sorted(words))
    )


def _files(names: Iterable[str], words: set[str]) -> list[File]:
    """Parses the names. Those with one of `words` are marked as masks, and so is `7.png` beside `7.jpg`."""
    files = [pairing.parsed(*each) for each in enumerate(names) if each[1].lower().endswith(_ENDINGS)]
    twins = {f"{file.name[:-4]}.png" for file in files if file.name.endswith(".jpg")}
    for number, file in enumerate(files):
        if file.mark == Mark.PLAIN and (file.name in twins or (words and not words.isdisjoint(unnamed.words_of(file)))):
            files[number] = file._replace(role=TRUTH, mark=Mark.BY_STEM if file.name in twins else Mark.BY_PIXELS)
    return files


def _named_by(text: str, files: Sequence[File], store: Store) -> Iterator[list[File]]:
    """Yields what `masks=text` may mean: a folder, masks with it in their paths, any such files, or a whole path."""
    folder = f"/{text.strip('/')}/"
    yield [file for file in files if folder in f"/{file.name}"]
    yield [file for file in files if text in file.name and file.mark != Mark.PLAIN]
    yield [file for file in files if text in file.name]
    yield [file for file in files if folder in f"/{store.where(file.name)}"]


def _kinds(store: Store, files: list[File], wanted: str | None) -> tuple[Kinds, set[int]]:
    if wanted is None:
        return pairing.kinds_of(files)
    for named in filter(None, _named_by(wanted, files, store)):
        members = {file.member for file in named if file.role != DEPTH} or {file.member for file in named}
        kinds, rivals = pairing.kinds_of(
            f._replace(role=MASK, mark=Mark.ASKED_FOR) if f.member in members else f for f in files
        )
        if any(kind.mark == Mark.ASKED_FOR for kind in kinds):
            return kinds, rivals
    return {}, set()


def _rank(kind: Kind, count: int) -> tuple[Any, ...]:
    """Sorts the likeliest masks first: those named so, the commonest, those not for show, and the plainest."""
    words = sorted([*kind.role_words, *kind.other_words])
    is_for_show = re.search("colou?r|rgb|instance|object", " ".join(words)) is not None
    return (
        kind.mark != Mark.ASKED_FOR,
        kind.mark == Mark.BY_PIXELS,
        -count,
        is_for_show,
        len(" ".join(words).split()),
        words,
    )


def _choices(store: Store, kinds: Sequence[dict[int, list[File]]]) -> str:
    """Returns a value of `masks=` for each of these kinds, which come in the order of their ranks."""
    examples, found = [next(iter(each.values()))[0] for each in kinds], []
    for each, file in zip(kinds[:_MOST_KINDS], examples, strict=False):
        last, others = each[max(each)][-1].name, [store.names[next(iter(each))], *(other.name for other in examples)]
        *path, name = file.name.split("/")
        texts = [*path[::-1], *re.findall(r"[^\W_]+", name), *(name[-length:] for length in range(4, len(name)))]
        chosen = {text: next(filter(None, _named_by(text, examples, store)))[0] for text in texts if text in last}
        texts = [text for text in chosen if chosen[text] is file]
        found += sorted(texts, key=lambda text: sum(text in other for other in others))[:1]
    return " or ".join(f"masks={text!r}" for text in found)


def _pixels_confirm(store: Store, kind: Kind, picture: int, some: Sequence[File]) -> bool:
    """Returns whether these files look like masks or depth. A class of photos may be called `mask` or `gt` too."""
    is_loose = kind.other_words or pairing.parsed(picture, store.names[picture]).folder.words != some[0].folder.words
    if kind.mark in (Mark.ASKED_FOR, Mark.BY_PIXELS) or (kind.role == DEPTH and not is_loose):
        return True
    samples = [mask for file in some if (mask := unnamed.decoded(store, file.member)) is not None]
    if kind.role == TRUTH or (kind.role == MASK and is_loose):
        return bool(samples) and all(map(mask_files.looks_drawn, samples))
    return not samples or any(mask_files.is_grey(m) or mask_files.looks_drawn(m) or is_cut_out(m) for m in samples)


def _build(store: Store, files: list[File], wanted: str | None, classes: bool | None) -> dict[str, Array]:
    kinds, rivals = _kinds(store, files, wanted)
    ranked = sorted(kinds, key=lambda kind: _rank(kind, len(kinds[kind])))
    chosen, looked_at = dict[str, Kind](), list[File]()
    for kind in ranked[:_MOST_KINDS]:
        if (role := DEPTH if kind.role == DEPTH else MASK) not in chosen:
            each = list(kinds[kind].values())
            looked_at += (some := [min(each[i], key=_lossiness) for i in spread(len(each), 3)])
            # Among three folders of the same names, one of drawings is a class.
            if _pixels_confirm(store, kind, next(iter(kinds[kind])), some) and not (
                kind.mark == Mark.BY_PIXELS and rivals
            ):
                chosen[role] = kind
    index = {"files": np.array([file.member for file in looked_at], np.int64)}
    if not kinds:  # `images/` and `masks/` are no classes even then, so `open` refuses them.
        last = [file for file in files if file.folder.role == MASK][-1:]
        if last and {file.folder.role for file in files} == {IMAGE, MASK}:
            mask = unnamed.decoded(store, last[0].member)
            index |= {"fits": np.ones(1, bool)} if mask is not None and mask_files.looks_drawn(mask) else {}
        return index
    is_sure, chosen = bool(chosen), chosen or {DEPTH if ranked[0].role == DEPTH else MASK: ranked[0]}

    partners = {file.member for each in kinds.values() for some in each.values() for file in some} | rivals
    paired = set[int]().union(*kinds.values())
    alone = (f.member for f in files if f.mark <= Mark.BY_PIXELS and f.member not in partners and is_picture(f.name))
    index |= _records(store, np.array(sorted(paired.union(alone)), np.uint32), kinds, chosen, classes)
    index["files"] = np.unique([*index["files"], *index.pop("surveyed", ())])
    if not is_sure:  # It still opens with `layout="pairs"`.
        index.pop("fits", None)
    masks = [kind for kind in ranked if kind.role != DEPTH]
    if MASK in chosen and "members" in index and (others := [kind for kind in masks if kind != chosen[MASK]]):
        index["other masks"] = np.array([f.member for kind in others for some in kinds[kind].values() for f in some])
        choices = "" if wanted else _choices(store, [kinds[kind] for kind in masks])
        if chosen[MASK].mark == Mark.BY_PIXELS:
            index["unclear"] = pack_text(choices)
        elif not wanted:
            doubt = (
                f"The masks are files such as {next(iter(kinds[chosen[MASK]].values()))[0].name!r}. "
                f"{len(index['other masks']):,} picture(s) are not read, and could be the masks too: pass {choices}."
            )
            index["doubts"] = pack_text([doubt, *unpack_text(index["doubts"])])
    return index


def _lossiness(file: File) -> int:
    """Ranks formats from exact to lossy. Of two files with one stem, the lossier is a preview."""
    return file.name.lower().endswith((".jpg", ".jpeg", ".webp")) - file.name.endswith(_ARRAYS)


def _records(
    store: Store, members: Array, kinds: Kinds, chosen: dict[str, Kind], classes: bool | None
) -> dict[str, Array]:
    names = list(map(store.names.__getitem__, members.tolist()))
    has = np.stack([np.isin(members, list(kinds[kind])) for kind in chosen.values()], axis=1)
    # Within a split all records have the same fields. One such as `test` may have no masks at all.
    splits = np.array([split for split, _ in folders.meanings(names)], object)
    is_whole, is_lacking, doubts = np.zeros(len(names), bool), np.zeros(len(names), bool), []
    for split in dict.fromkeys(splits):
        needs = has[inside := splits == split].any(axis=0)
        is_lacking[inside] = (has[inside] != needs).any(axis=1)
        is_whole[inside] = ~is_lacking[inside] & bool(split or needs.any())
        if split and not needs.all():
            lack = " or ".join(itertools.compress(chosen, ~needs))
            doubts.append(f"The split {split!r} has no {lack} that was matched to a picture, as others do.")
    kept, left_out = (list(itertools.compress(names, each)) for each in (is_whole, ~is_whole))
    if not kept:
        return {}

    index, read, unread = {"members": members[is_whole]}, [], members[~is_whole].tolist()
    for role, kind in chosen.items():
        found = [kinds[kind].get(member, ()) for member in index["members"].tolist()]
        is_stack = kind.is_by_object and role == MASK and max(map(len, found)) > 1
        found = [some if is_stack or len(some) < 2 else [min(some, key=_lossiness)] for some in found]
        field = "masks" if is_stack else role
        index[field] = files = np.array([file.member for some in found for file in some], np.uint32)
        index[f"{field} ends"] = np.cumsum([0, *map(len, found)])
        read.append(files)
        unread += [file.member for member in members[~is_whole].tolist() for file in kinds[kind].get(member, ())]
        if role == MASK:
            index |= {"form": np.array(mask_files.survey(store, files)), "surveyed": files[spread(len(files), 8)]}

    lack = f"{' or '.join(sorted(chosen)[::-1])} file"
    warning = "{:,} picture(s) are left out because no {} was matched to them, such as {!r}."
    index |= {
        "also_read": np.concatenate(read),
        "left_out": np.array(unread, np.uint32),
        "warnings": pack_text([warning.format(len(left_out), lack, name) for name in left_out[:1]]),
        "doubts": pack_text(doubts),
        **incomplete(members[is_lacking], len(kept), f"{lack} that was matched to it"),
    }
    # `images/` beside `masks/` is proof enough. Otherwise most pictures need a partner, and not only an EXR, which may
    # hold anything.
    is_by_folder = any(kind.mark == Mark.BY_FOLDER for kind in chosen.values())
    is_usual = has[is_whole].any(axis=1).sum() >= len(left_out)
    if is_by_folder:
        is_usual |= pairing.parsed(0, kept[0]).role == IMAGE or not folders.class_of(kept[0])
    if is_usual and (is_by_folder or not store.names.ending_with([".exr"], index["also_read"].astype(int)).all()):
        index["fits"] = np.ones(1, bool)
    return index | folders.splits(splits[is_whole]) | _labels(kept, classes)


def _labels(names: Sequence[str], classes: bool | None) -> dict[str, Array]:
    labels = {} if classes is False else folders.labels(names)
    if classes is None and labels:
        found = unpack_text(labels["class_names"])
        folder = found[labels["labels"][0]]
        is_below_a_kind = any(roles.part(each).role for each in f"/{names[0]}".partition(f"/{folder}/")[0].split("/"))
        if is_below_a_kind or len(found) == len(names) or all(map(_LOOKS_NUMBERED.match, found)):
            return {"notes": pack_text([f"Folders such as {folder!r} give no labels. classes=True makes them do so."])}
    return labels


LAYOUT = Layout(
    "pairs",
    detect,
    open,
    sign="its pictures have masks or depth that correspond to them",
    evidence=Evidence.NAMES,
    refines=("captions", "label_file"),
    offers=offers,
)
