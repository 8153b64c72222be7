"""Pictures with masks or depth: in a folder that corresponds to theirs, or named like them with a word added."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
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
from viewgrain.grain_sources.layouts.pictures.pairing import File, Kind, Kinds, Mark, Partners
from viewgrain.grain_sources.layouts.pictures.pictures import PictureFiles, beside, incomplete
from viewgrain.grain_sources.layouts.pictures.roles import DEPTH, IMAGE, MASK, TRUTH
from viewgrain.grain_sources.source import Source, spread
from viewgrain.grain_sources.stores.store import Store

_ARRAYS = (".npy", ".exr")
_ENDINGS = (*PICTURES, *_ARRAYS)
_FIELDS, _MOST_KINDS = (MASK, "masks", DEPTH), 8
_SURVEYS = {True: (20_000, 2**28), False: (128, 2**24)}
"""How many masks, and how many bytes of them, decide their form: on a local disk, and elsewhere."""
_SAMPLES = 16
_LOOKS_NUMBERED = re.compile(r"(?!n\d{8}$).*\d")


def detect(store: Store) -> bool:
    # A sample spares most datasets the parsing of every name.
    some = _files([*store.names.sample(64), *store.names.spaced(128)], set())
    is_hinted = 50 * sum(file.mark != Mark.PLAIN for file in some) > len(some)
    return bool((is_hinted or unnamed.words(store)) and matched(store, None, None)["fits"].item())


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
    return Pairs(store, required(store, masks, classes))


def required(store: Store, masks: str | None, classes: bool | None) -> Index:
    """Returns the index for `Pairs`, and raises if nothing is matched."""
    index = matched(store, str(masks) if masks else None, classes)
    if "unclear" in index:
        remedy = f"Pass {unpack_text(index['unclear'])}, or layout='class_folders' if its folders are classes."
        raise DataError(store.path, "some pictures look like masks of the others, and no name says so", remedy)
    if "members" not in index:
        cause = f"no {f'file with {masks!r} in its path' if masks else 'mask or depth'} was matched to one picture"
        raise DataError(store.path, cause, "Name them as images/7.jpg and masks/7.png, or as 7.jpg and 7_mask.png.")
    return index


class Pairs(PictureFiles):
    """The index lists each field's files. A picture that is listed as its own mask has an empty one."""

    def __init__(self, store: Store, index: Index) -> None:
        super().__init__(store, index)
        self._fields = list(index.some(*_FIELDS))

    def read(self, index: int) -> View:
        fields: dict[str, Any] = dict(super().read(index).fields)
        for field in self._fields:
            members, ends = self._index[field], self._index[f"{field} ends"]
            own = members[ends.item(index) : ends.item(index + 1)].tolist()
            if rasters := [self._raster(field, member, index) for member in own]:
                image = fields["image"]
                fields["image"] = beside(image, rasters[0]) if self._fields == [MASK] else image.as_stored()
                fields[field] = Clip(rasters, Mask, origin=rasters[0].origin) if field == "masks" else rasters[0]
        return View.of(fields)

    def _raster(self, field: str, member: int, index: int) -> Mask | Depth:
        load = functools.partial(values.file_or_array, self.store, member)
        where = self.store.where(self.store.names[member])
        if field == DEPTH:
            return Depth(load, origin=where)
        return self.mask(load, where, is_empty=member == self._index["members"].item(index))

    def mask(self, load: Callable[[], bytes | Array], where: str, is_empty: bool) -> Mask:
        """Returns the field for a mask's file. For an empty mask, `load` gives its picture's."""
        return Mask(functools.partial(self._conformed, load, where, is_empty), fill=self._fill, origin=where)

    def _conformed(self, load: Callable[[], bytes | Array], where: str, is_empty: bool) -> bytes | Array:
        if not is_empty:
            return mask_files.conformed(load, self._form, where)
        size = Mask(load, origin=where).size
        return np.zeros(size if self._form.channels == 1 else (*size, 3), chr(self._form.type_code))

    @functools.cached_property
    def _fill(self) -> int:
        """Class numbers are padded with 255, which is ignored. In a mask of the foreground, that is a value."""

        def build() -> dict[str, Array]:
            members = np.setdiff1d(self._index[MASK], self._index["members"])
            some = members[spread(len(members), _SAMPLES)]
            return {"are_classes": np.array([mask_files.are_classes(self.store, some)]), "files": some}

        key = f"are classes {self._index.content}"
        return 255 if MASK in self._index and self.store.cached_from_files(key, build)["are_classes"].item() else 0

    @functools.cached_property
    def _form(self) -> mask_files.Form:
        """It is found when the first mask is needed, so that opening does not wait for it."""

        def build() -> dict[str, Array]:
            members = np.setdiff1d(self._index[self._fields[0]], self._index["members"])
            form = mask_files.survey(self.store, members, *_SURVEYS[self.store.origin.is_local])
            return {"form": np.array(form), "files": members[spread(len(members), 8)]}

        return mask_files.Form(*self.store.cached_from_files(f"form {self._index.content}", build)["form"].tolist())


def matched(store: Store, masks: str | None, classes: bool | None) -> Index:
    words = unnamed.words(store)
    return store.cached_from_files(
        f"matched pairs {masks!r} {classes}",
        lambda: _build(store, _files(store.names, words), masks, classes),
        str(sorted(words)),
    )


def _files(names: Iterable[str], words: set[str]) -> list[File]:
    """Parses the names. Those with one of `words` are marked as masks, and so is `7.png` beside `7.jpg`."""
    part = functools.cache(roles.part)  # A mask usually has its picture's stem.
    files = [pairing.parsed(*each, part) for each in enumerate(names) if each[1].lower().endswith(_ENDINGS)]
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


def _rank(kind: Kind, files: Partners) -> tuple[Any, ...]:
    """Sorts the likeliest masks first: those named so, the commonest, those not for show, and the plainest."""
    words = sorted([*kind.role_words, *kind.other_words])
    is_for_show = re.search("colou?r|rgb|instance|object|jpe?g", " ".join(words)) is not None
    by_name = kind.mark != Mark.ASKED_FOR, kind.mark == Mark.BY_PIXELS
    return *by_name, -len(files), is_for_show, len(" ".join(words).split()), words


def _first(files: Partners) -> tuple[int, File]:
    """Returns the position of a kind's first picture, and its partner."""
    return next((picture, some[0]) for picture, some in files.items())


def _members(files: Partners) -> Iterator[int]:
    return (file.member for some in files.values() for file in some)


def _choices(store: Store, kinds: Sequence[Partners]) -> str:
    """Returns a value of `masks=` for each of these kinds, which come in the order of their ranks."""
    examples, found = [_first(each)[1] for each in kinds], []
    for each, file in zip(kinds[:_MOST_KINDS], examples, strict=False):
        last, others = each[max(each)][-1].name, [store.names[_first(each)[0]], *(other.name for other in examples)]
        *path, name = file.name.split("/")
        texts = [*path[::-1], *re.findall(r"[^\W_]+", name), *(name[-length:] for length in range(4, len(name)))]
        texts = [t for t in texts if t in last and next(filter(None, _named_by(t, examples, store)))[0] is file]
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
    if not kinds:  # `images/` and `masks/` are no classes even then, so they fit, and `open` refuses them.
        named = [file.member for file in files if file.folder.role == MASK][-1:]
        mask = unnamed.decoded(store, named[0]) if {file.folder.role for file in files} == {IMAGE, MASK} else None
        return {"files": np.array(named), "fits": np.array([mask is not None and mask_files.looks_drawn(mask)])}
    kinds = dict(sorted(kinds.items(), key=lambda each: _rank(*each)))
    confirmed, looked_at = dict[str, Kind](), list[int]()
    for kind in itertools.islice(kinds, _MOST_KINDS):
        # Beside depth, masks that no name tells are read only if they are asked for.
        if kind.field not in confirmed and not (confirmed and kind.mark == Mark.BY_PIXELS):
            each = list(kinds[kind].values())
            some = [min(each[i], key=_lossiness) for i in spread(len(each), 3)]
            looked_at += (file.member for file in some)
            if _pixels_confirm(store, kind, _first(kinds[kind])[0], some):
                confirmed[kind.field] = kind
    chosen = confirmed or {kind.field: kind for kind in list(kinds)[:1]}  # For `layout="pairs"`.

    # The records are the pictures with a partner of any kind, and those that nothing marks as a partner or a map.
    paired, others = set[int]().union(*kinds.values()), rivals.union(*map(_members, kinds.values()))
    alone = {f.member for f in files if f.mark <= Mark.BY_PIXELS and f.member not in paired and is_picture(f.name)}
    records = paired | (alone - others)
    index, fits, doubts = _records(store, [file for file in files if file.member in records], kinds, chosen, classes)

    masks = {kind: each for kind, each in kinds.items() if kind.field == MASK}
    unread = [member for kind in masks if kind != chosen.get(MASK) for member in _members(masks[kind])]
    picture, partner = _first(kinds[chosen.get(MASK) or chosen[DEPTH]])
    if partner.mark == Mark.BY_PIXELS and (unread or unnamed.may_be_classes(store.names[picture], partner.name)):
        index["unclear"] = pack_text(_choices(store, list(masks.values())))
        fits &= bool(unread) or roles.stem(store.names[picture]) != roles.stem(partner.name)  # Classes warn of that.
    elif unread and not wanted:
        choices = _choices(store, list(masks.values()))
        doubt = f"{len(unread):,} picture(s) are not read, and could be the masks: pass {choices}."
        doubts.insert(0, f"It reads files such as {partner.name!r}. {doubt}")
    return index | {
        "files": np.array(looked_at),
        "fits": np.array([fits and bool(confirmed)]),
        "other masks": np.array(unread, np.uint32),
        "doubts": pack_text(doubts),
    }


def _lossiness(file: File) -> int:
    """Ranks formats from exact to lossy. Of two files with one stem, the lossier is a preview."""
    return file.name.lower().endswith((".jpg", ".jpeg", ".webp")) - file.name.endswith(_ARRAYS)


def _flawless(pictures: Sequence[File], masks: Partners) -> list[File]:
    """Returns the pictures of `test/good/`, in a dataset of defects whose training split has only `good/`."""
    masked = {file.folder for file in pictures if file.member in masks}
    splits = {folder.split for folder in masked}
    if "train" in splits or None in splits:
        return []
    good = {f.folder.words for f in pictures if f.folder.split == "train"} - {folder.words for folder in masked}
    return [file for file in pictures if file.folder.split in splits and file.folder.words in good]


def _records(
    store: Store, pictures: Sequence[File], kinds: Kinds, chosen: dict[str, Kind], classes: bool | None
) -> tuple[dict[str, Array], bool, list[str]]:
    """Returns the index of these pictures, whether enough of them have partners, and any doubts."""
    names, members = [file.name for file in pictures], np.array([file.member for file in pictures], np.uint32)
    partners, doubts = {field: kinds[kind] for field, kind in chosen.items()}, []
    if MASK in partners and (flawless := _flawless(pictures, partners[MASK])):
        partners[MASK] = partners[MASK] | {file.member: [file] for file in flawless}
        doubts.append(f"Pictures such as {flawless[0].name!r} get empty masks, as their class has none in any split.")
    has = np.stack([np.isin(members, list(each)) for each in partners.values()], axis=1)
    # Within a split all records have the same fields. One such as `test` may have no masks at all.
    splits = np.array([split for split, _ in folders.meanings(names)], object)
    is_whole, is_lacking = np.zeros((2, len(names)), bool)
    for split in dict.fromkeys(splits):
        needs = has[inside := splits == split].any(axis=0)
        is_lacking[inside] = (has[inside] != needs).any(axis=1)
        is_whole[inside] = ~is_lacking[inside] & bool(split or needs.any())
        if split and not needs.all():
            lack = " or ".join(itertools.compress(chosen, ~needs))
            doubts.append(f"The split {split!r} has no {lack} that was matched to a picture, as others do.")
    kept, left_out = (list(itertools.compress(names, each)) for each in (is_whole, ~is_whole))
    if not kept:
        return {}, False, []

    index, unread = {"members": members[is_whole]}, members[~is_whole].tolist()
    for field, each in partners.items():
        found = [each.get(member, ()) for member in index["members"].tolist()]
        is_stack = chosen[field].is_by_object and field == MASK and max(map(len, found)) > 1
        found = [some if is_stack or len(some) < 2 else [min(some, key=_lossiness)] for some in found]
        name = "masks" if is_stack else field
        index[name] = np.array([file.member for some in found for file in some], np.uint32)
        index[f"{name} ends"] = np.cumsum([0, *map(len, found)])
        unread += [file.member for member in members[~is_whole].tolist() for file in each.get(member, ())]

    lack = f"{' or '.join(sorted(chosen)[::-1])} file"
    warning = "{:,} picture(s) are left out because no {} was matched to them, such as {!r}."
    index |= {
        "also_read": np.concatenate([index[field] for field in _FIELDS if field in index]),
        "left_out": np.array(unread, np.uint32),
        "warnings": pack_text([warning.format(len(left_out), lack, name) for name in left_out[:1]]),
        **incomplete(members[is_lacking], len(kept), f"{lack} that was matched to it"),
    }
    # `images/` beside `masks/` is proof enough. Otherwise most pictures need a partner, and not only an EXR, which may
    # hold anything.
    fits = has[is_whole].any(axis=1).sum() >= len(left_out)
    if any(kind.mark == Mark.BY_FOLDER for kind in chosen.values()):
        fits |= pictures[int(is_whole.argmax())].role == IMAGE or not folders.class_of(kept[0])
    else:
        fits &= not store.names.ending_with([".exr"], index["also_read"].astype(int)).all()
    return index | folders.splits(splits[is_whole]) | _labels(kept, classes), fits, doubts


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
