"""A table whose rows are matched with a tree's pictures, and the splits that it states."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import cachetools

from viewgrain.core.errors import DataError
from viewgrain.core.splits import WORDS, plain_word, snake_case
from viewgrain.core.text import decode_text
from viewgrain.grain_sources.files.names import is_picture
from viewgrain.grain_sources.files.session import current_session
from viewgrain.grain_sources.layouts.annotations import cells, table
from viewgrain.grain_sources.layouts.annotations.finder import Finder, meaning
from viewgrain.grain_sources.layouts.annotations.table import NUMBER, Table
from viewgrain.grain_sources.layouts.markers import Marker
from viewgrain.grain_sources.layouts.pictures import folders
from viewgrain.grain_sources.layouts.pictures.roles import stem
from viewgrain.grain_sources.layouts.splits import mentioned_splits, split_in

TABLES = Marker(r"(?i)(?![^/]*submission)[^/]*\.(csv|tsv|jsonl)", ".csv", ".tsv", ".jsonl")
TEXTS = Marker(r"(?i)[^/]*\.txt", ".txt")
SAMPLE = 1000
"""How many pictures' names are looked for in a file, before it is parsed."""
KEY = "file_name"
"""The title of the pictures' column in Hugging Face's metadata."""
LABEL_TITLES = ("label", "labels", "class", "classid", "classindex", "target", "category", "y")
SPLIT_TITLES = ("split", "set", "subset", "partition")
_ID_TITLE = re.compile(r"(img|image|picture|file)?(id|name|number|path)?(?<=.)")
_NAME_BREAKS = bytes.maketrans(b'\\/.,;|"#\0', b" " * 9)


def plain(title: str) -> str:
    return re.sub("[ _]", "", title.lower())


def titled_key(parsed: Table) -> int | None:
    return next((i for i, title in enumerate(parsed.titles) if title.lower().replace(" ", "_") == KEY), None)


def are_splits(cells: Iterable[str]) -> bool:
    return all(split_in(cell) for cell in set(cells) if cell)


def split_of_file(file: str) -> str | None:
    """Returns the split that a table's name mentions, if there is just one."""
    word, name = mentioned_splits(stem(file)), stem(file).lower()
    return "trainval" if re.search("train_?val(?![a-z])", name) else word if word in WORDS else plain_word(name)


def mentions(data: bytes, names: Iterable[str]) -> bool:
    """Returns whether a file may name any of these pictures. It is far cheaper than parsing, and decodes nothing."""
    words = set(data.replace(b"\0", b"").translate(_NAME_BREAKS).split())
    for name in names:
        start, _, extension = name.rpartition("/")[2].encode(errors="replace").rpartition(b".")
        number = re.search(rb"(?<!\d)0*(\d+)$", start)
        is_named = extension in words or words.issuperset(start.translate(_NAME_BREAKS).split())
        if is_named or (number and number[1] in words):
            return True
    return False


class Listing(NamedTuple):
    file: str
    table: Table
    split: str | None
    """The split in the file's name."""
    key: int | None
    """The column that names the pictures, if any does."""
    found: list[int | None]
    """Each row's picture."""
    stated: tuple[int, Sequence[str | None]] | None
    """The column that gives splits, and each row's."""
    keys: str | None = None
    """The file through whose ids it names the pictures, if it does."""

    @property
    def finds_any(self) -> bool:
        return self.found.count(None) < len(self.found)

    def warnings(self, finder: Finder) -> list[str]:
        names = () if self.key is None else self.table.columns[self.key]
        lost = [name for name, picture in zip(names, self.found, strict=False) if picture is None]
        return [finder.unmatched(self.file, lost, meaning(self.split))] if lost else []


def read(file: str, data: bytes, where: str, encoding: str | None, finder: Finder, label: object = None) -> Listing:
    """Parses a table and finds its pictures. `label` is the column that the user chose, which names none."""
    session = current_session()
    kept = vars(session.per_thread).setdefault("tables", cachetools.LRUCache(16)) if session else {}
    if where not in kept:  # One call of `vg.open` may look for labels in a table, and then for splits.
        kept[where] = _parsed(data, where, encoding, finder, None)
    parsed = kept[where]
    if isinstance(label, str) and not parsed.titles:
        parsed = _parsed(data, where, encoding, finder, label)
    split = split_of_file(file)
    key = _key(parsed, finder, meaning(split), label)
    stated = _stated(file, parsed, key)
    if stated and split == "eval" and len(set(stated[1])) > 1:  # As in `list_eval_partition`.
        split = None
    names = () if key is None else parsed.columns[key]
    own = meaning(folders.split_of(file) or split)
    found = [finder.find(name, own) for name in names]
    if stated:  # A row's own split decides among namesakes.
        rows = zip(names, stated[1], found, strict=False)
        found = [finder.find(name, meaning(its)) if i is None else i for name, its, i in rows]
    if len(set(found)) < len(set(names)):  # The row of a missing `b/1.jpg` says nothing of `a/1.jpg`.
        agrees = [i is not None and _folders_agree(name, finder.names[i]) for name, i in zip(names, found, strict=True)]
        taken = {i for i, agreed in zip(found, agrees, strict=True) if agreed}
        found = [i if agreed or i not in taken else None for i, agreed in zip(found, agrees, strict=True)]
    return Listing(file, parsed, split, key, found, stated)


def _parsed(data: bytes, where: str, encoding: str | None, finder: Finder, label: str | None) -> Table:
    def is_title(cell: str) -> bool:
        return plain(cell) in (*LABEL_TITLES, label and plain(label)) or _ID_TITLE.fullmatch(plain(cell)) is not None

    try:
        text, undecoded = decode_text(data, where, encoding), None
    except DataError as error:  # The cells are then good only for telling whether the table would be used.
        text, undecoded = data.decode("latin-1"), error
    parsed = table.read(text, where, is_title, finder.is_name, finder.with_whole_name)
    return parsed._replace(damage=undecoded or parsed.damage)


def _folders_agree(listed: str, name: str) -> bool:
    one, other = (path.replace("\\", "/").removeprefix("./").split("/")[-2::-1] for path in (listed, name))
    return all(a == b for a, b in zip(one, other, strict=False))


def _key(parsed: Table, finder: Finder, split: str | None, label: object) -> int | None:
    """Returns the column that names the pictures: by file name if one does, else by stem, else by number."""
    columns, titles = parsed.columns, list(map(plain, parsed.titles or [""] * len(parsed.columns)))
    if (key := titled_key(parsed)) is not None:
        return key
    free = [i for i in range(len(columns)) if i != label and titles[i] not in (*LABEL_TITLES, plain(str(label)))]
    if files := [i for i in free if any(is_picture(cell.partition("#")[0]) for cell in columns[i][:8])]:
        return next((i for i in files if any(finder.find(cell, split) is not None for cell in columns[i])), files[0])
    numeric = [i for i in free if all(map(NUMBER.fullmatch, columns[i][:8]))]
    distinct = {i: set(columns[i]) for i in free if i not in numeric}
    for i in sorted(distinct, key=lambda i: -len(distinct[i])):
        if any(finder.is_name(cell) for cell in distinct[i] if not NUMBER.fullmatch(cell)):
            return i
    for i in sorted(numeric, key=lambda i: not _ID_TITLE.fullmatch(titles[i])):
        has_title = _ID_TITLE.fullmatch(titles[i]) is not None
        if has_title or (len(set(columns[i])) == len(columns[i]) and (parsed.titles or i == 0)):
            found = [finder.find(cell, split) is not None for cell in columns[i]]
            is_complete = sum(found) == len(found) == len(finder.of_split(split)) > 1
            # A label is a short number. Row numbers from 0, beside pictures numbered from 1, would shift every label.
            is_id = not parsed.titles and 2 * sum(found) > len(found) and (split or len(columns[i][0]) > 4)
            if is_complete or ((is_id or has_title) and any(found) and (found[0] or columns[i][0] != "0")):
                return i
    return None


def _stated(file: str, parsed: Table, key: int | None) -> tuple[int, Sequence[str | None]] | None:
    """Finds a column of splits: their names, flags under a title such as `is_valid`, or their numbers."""
    name = snake_case(stem(file)).lower()
    for i, column in enumerate(parsed.columns):
        if i == key or len(set(column[:1000])) > 16:
            continue
        # The name of a file of two bare columns is the title of the second.
        title = parsed.titles[i] if parsed.titles else name if (i, len(parsed.columns)) == (1, 2) else ""
        counts = collections.Counter(filter(None, column))
        if plain(title) == "split" or "partition" in name:  # It may have others, such as `gallery`.
            are_names = any(map(plain_word, counts))
        else:
            are_names = len(counts) > 1 and all(map(plain_word, counts))
        is_titled = plain(title) in SPLIT_TITLES or (not parsed.titles and re.search("split|partition", title))
        if are_names or (is_titled and counts and are_splits(counts)):
            return i, [cell.lower() or None for cell in column]
        # As in CelebA and WILDS. The folds of a cross-validation would be of equal sizes.
        if is_titled and counts.keys() == {"0", "1", "2"} and counts["0"] >= 2 * counts["1"]:
            return i, [{"0": "train", "1": "val", "2": "test"}.get(cell) for cell in column]
        words = (mentioned_splits(title) or "").split("_")
        is_flag = is_titled or re.fullmatch(r"is[a-z]+", plain(title))  # A bare `train` may be a class.
        if words[0] and is_flag and set(flags := cells.meanings(column)) == {"yes", "no"}:
            first = WORDS[words[0]]
            other = WORDS[words[1]] if len(words) == 2 else "test" if first == "train" else "train"
            return i, [first if flag == "yes" else other for flag in flags]
    return None
