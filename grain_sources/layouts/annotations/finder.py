"""Finds the picture that a table's cell names: by its path, the end of its path, its stem or its number."""

from __future__ import annotations

import functools
import re
import unicodedata
from collections.abc import Sequence

from viewgrain.core.splits import plain_word
from viewgrain.grain_sources.files.names import is_picture
from viewgrain.grain_sources.layouts.annotations.cells import as_integer
from viewgrain.grain_sources.layouts.pictures import folders

NUMBERED = re.compile(r"(.*?)(\d{1,18})\.\w+", re.ASCII)


def meaning(split: str | None) -> str | None:
    """Returns one spelling for a split's name: `val` for `Valid` and `validation`."""
    return split and (plain_word(split) or split.lower())


def _divided(name: str) -> tuple[str, str]:
    """Returns a path without its extension, and that. macOS stores an accent differently from other systems."""
    path = name if name.isascii() else unicodedata.normalize("NFC", name)
    stem, _, extension = path.rpartition(".")
    return (stem, extension.lower()) if is_picture(path) else (path, "")


class Finder:
    """Looks cells up among `names`, each of which is in one of `splits` or in none, and returns their positions."""

    def __init__(self, names: Sequence[str], splits: Sequence[str | None]) -> None:
        self.names, self.splits = names, splits
        exact = {name: i for i, name in enumerate(names)}
        self._exact = exact if len(exact) == len(names) else {}
        self._by_depth: dict[int, dict[str, list[int]]] = {}
        self._meanings = {split: meaning(split) for split in set(splits) if split}

    def of_split(self, split: str | None) -> Sequence[int]:
        """Returns the pictures in a split's folder, or all if it has none."""
        if split not in self._meanings.values():
            return range(len(self.names))
        return [i for i in range(len(self.names)) if self._is_in(i, split)]

    def _is_in(self, picture: int, split: str | None) -> bool:
        return self._meanings.get(self.splits[picture] or "") == split

    @functools.cached_property
    def _paths(self) -> list[tuple[str, str]]:
        return list(map(_divided, self.names))

    @functools.cached_property
    def _extensions(self) -> set[str]:
        return {extension for _, extension in self._paths} - {""}

    def _ending(self, tail: str) -> list[int]:
        if (depth := tail.count("/") + 1) not in self._by_depth:
            known = self._by_depth[depth] = {}
            for i, (path, _) in enumerate(self._paths):
                known.setdefault("/".join(path.rsplit("/", depth)[-depth:]), []).append(i)
        return self._by_depth[depth].get(tail, [])

    @functools.cached_property
    def _by_number(self) -> dict[int | None, list[int]]:
        """The pictures by number, if those of each split are named alike but for that, as `img_7.png` is."""
        known, prefixes = dict[int | None, list[int]](), dict[str | None, str]()
        for i, match in enumerate(map(NUMBERED.fullmatch, self.names)):
            if not match or prefixes.setdefault(self.splits[i], match[1]) != match[1]:
                return {}
            known.setdefault(int(match[2]), []).append(i)
        return known

    @functools.cached_property
    def _has_spaces(self) -> bool:
        return any(" " in name for name in self.names)

    def with_whole_name(self, words: list[str]) -> list[str]:
        """Joins the first words of a line, if together they are a picture's name."""
        for count in range(min(len(words), 16), 1, -1) if self._has_spaces else ():
            if (name := " ".join(words[:count])).count("/") < 16 and self._ending(_divided(name)[0]):
                return [name, *words[count:]]
        return words

    def is_name(self, cell: str) -> bool:
        """Returns whether a cell is the name of a picture, which may be one of several, or not in the dataset."""
        path, extension = _divided(cell.replace("\\", "/").partition("#")[0] or cell)
        return bool(extension or self._ending(path.rpartition("/")[2]))

    def find(self, cell: str, split: str | None = None) -> int | None:
        """Returns the one picture that a cell names. A name without folders is looked for only in `split`."""
        if cell in self._exact:
            return self._exact[cell]
        path, extension = _divided(re.sub(r"#\d+$", "", cell) if "#" in cell else cell)  # Flickr8k numbers captions.
        parts = path.replace("\\", "/").split("/")[-8:]
        found: list[int] = []
        while parts and not (found := self._ending("/".join(parts))):
            del parts[0]
        if not (found or extension):
            found = self._by_number.get(as_integer(cell), [])
        if len(found) > 64:  # Many folders have a file of this name.
            return None
        if extension in self._extensions:  # Otherwise the pictures were converted after the table was written.
            found = [i for i in found if self._paths[i][1] == extension]
        if "/" in path:
            split = meaning(folders.split_of(path)) or split
        if split in self._meanings.values() and (len(parts) < 2 or len(found) > 1):
            found = [i for i in found if self._is_in(i, split)]
        if len(found) > 1:
            found = [i for i in found if self._paths[i][0] == path.removeprefix("./")]
        return found[0] if len(found) == 1 else None

    def unmatched(self, file: str, cells: Sequence[str], split: str | None) -> str:
        """Describes the rows of a table that name no picture, with an example of each side."""
        example = self.names[self.of_split(split)[0]]
        return (
            f"{len(cells):,} line(s) of {file} match no single picture, such as {cells[0][:200]!r}. "
            f"The pictures are named like {example!r}."
        )
