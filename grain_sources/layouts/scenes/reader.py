"""Reads a layout's annotation files while its index is built."""

from __future__ import annotations

import array
import collections
import functools
import posixpath
import re
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from viewgrain.core import codecs
from viewgrain.core.arrays import Array
from viewgrain.core.codecs.heads import header_in
from viewgrain.core.errors import DataError, Undecodable
from viewgrain.core.text import decode_text, parse_json
from viewgrain.grain_sources.files.names import PICTURES, is_picture
from viewgrain.grain_sources.layouts.blame import blaming
from viewgrain.grain_sources.layouts.markers import Marker
from viewgrain.grain_sources.layouts.scenes.pictures_folder import outward
from viewgrain.grain_sources.stores.store import Store

_DECIMAL_COMMA = re.compile(r"^(?=.*\d,\d)(?=.*[^\s,][ \t;]+[^\s,]).*", re.MULTILINE)
_WINDOWS_INFINITY = re.compile(r"1\.#\w+")


class Reader:
    """Reads camera files for the `frames` function of `Scenes`, and collects warnings.

    It records which files were read, so that the cached index is rebuilt when one of them changes. A file that is
    absent or cannot be parsed raises a `DataError` that names it.
    """

    def __init__(self, store: Store) -> None:
        self.store, self.used, self.left_out = store, array.array("q"), array.array("q")
        self.incomplete, self.marked = array.array("q"), array.array("q")
        self.served = array.array("q")
        self.warnings: list[str] = []
        self.passed_over: dict[str, list[str]] = {}
        self.attached: dict[str, dict[str, int]] = {}
        self._counts: collections.Counter[str] = collections.Counter()
        self._examples: dict[str, str] = {}

    def matching(self, marker: Marker) -> list[re.Match[str]]:
        return marker.every(self.store)

    def by_folder(self, marker: Marker) -> dict[str, list[re.Match[str]]]:
        """Groups a marker's matches by its first group, which is a folder with its slash, or absent at the top."""
        folders: dict[str, list[re.Match[str]]] = {}
        for match in self.matching(marker):
            folders.setdefault(match[1] or "", []).append(match)
        return folders

    def pass_over(self, reason: str, *prefixes: str) -> None:
        """Marks the files under `prefixes` as skipped on purpose, so that `vg.open` does not warn about them."""
        self.passed_over.setdefault(reason, []).extend(prefixes)

    def leave_out(self, reason: str, image: str, *others: str | None) -> None:
        """Counts a skipped view in a warning that says "because `reason`". `others` are the view's other files."""
        self._count(f"view(s) are left out because {reason}", image)
        found = (self.store.names.find(name) for name in (image, *others) if name)
        self.left_out.extend(member for member in found if member is not None)

    def optional(self, name: str | None, image: str) -> str | None:
        """Returns `name`, the depth or mask file of `image`, or None if it is absent.

        An absent file is counted in a warning, unless its whole folder or the image is absent too.
        """
        if name is None or name in self.store.names:
            return name
        folder = posixpath.dirname(name)
        if image in self.store.names and self.store.names.starting_with(folder and f"{folder}/"):
            self.count_absent(name, image)
        return None

    def count_absent(self, name: str, image: str) -> None:
        self._count("depth map(s) or mask(s) are absent", name)
        self.incomplete.append(self.store.position(image))

    def mark(self, name: str | None) -> None:
        """Marks a depth or mask file, so that its field goes through `Scenes.adjusted`."""
        if name is not None:
            self.marked.append(self.store.position(name))

    def attach(self, scene: str, kind: str, name: str) -> None:
        """Makes a file the scene's `kind` entry in the catalog's `group_arrays`. It is read only on request."""
        self.attached.setdefault(kind, {})[scene] = self.store.position(name)

    def _count(self, what: str, example: str) -> None:
        self._counts[what] += 1
        self._examples.setdefault(what, example)

    def all_warnings(self) -> list[str]:
        """Returns the warnings so far, with one for each reason to leave views out."""
        warnings = list(self.warnings)
        for what, count in self._counts.items():
            example, other = self._examples[what], ""
            if what.endswith("absent") and (namesake := self._namesake(example)):
                what, other = what.replace("absent", "not matched"), f" The nearest name is {namesake!r}."
            warnings.append(f"{count:,} {what}, such as {example!r}.{other}")
        return warnings

    def _namesake(self, absent: str) -> str | None:
        """Returns an unread picture or array near an absent one, with its stem."""
        names, stem = self.store.names, posixpath.splitext(posixpath.basename(absent))[0].lower()
        span = next(filter(None, map(names.starting_with, outward(absent if self.served else ""))), range(0))
        near = np.arange(span.start, span.stop)
        near = near[names.ending_with([stem + end for end in (*PICTURES, ".exr", ".npy", ".pfm")], near)]
        unread = map(names.__getitem__, near[~np.isin(near, self.served + self.used + self.left_out)].tolist())
        return next((name for name in unread if posixpath.splitext(posixpath.basename(name))[0].lower() == stem), None)

    def pictures(self, folder: str) -> list[str]:
        """Returns the names of the pictures directly in `folder`, which ends with a slash or is ""."""
        names = self.store.names.under(folder[:-1]) if folder else self.store.names
        return [folder + name for name in names if is_picture(name) and "/" not in name]

    def bytes(self, name: str) -> bytes:
        """Returns a file's content."""
        self.used.append(self.store.position(name))
        return self.store.read_at(self.used[-1])

    def text(self, name: str) -> str:
        return decode_text(self.bytes(name), self.store.where(name), self.store.encoding)

    def lines(self, name: str) -> list[str]:
        """Returns a text file's lines, stripped."""
        return [line.strip() for line in self.text(name).splitlines()]

    def json(self, name: str) -> Any:
        """Parses a JSON file, which may be gzipped."""
        return parse_json(self.bytes(name), self.store.where(name), self.store.encoding)

    def numbers(self, name: str, text: str, *counts: int) -> list[float]:
        """Parses `text`, taken from the file `name`, as numbers. With `counts`, their count must be one of those."""
        if "," in text and (line := _DECIMAL_COMMA.search(text)):
            raise self.error(name, f"it seems to have decimal commas, in {line[0][:40]!r}", "Write them as points.")
        text = _WINDOWS_INFINITY.sub("inf", text) if "#" in text else text
        try:
            numbers = [float(word) for word in text.replace(",", " ").replace(";", " ").split()]
        except ValueError as error:
            raise self.error(name, f"it holds something other than numbers ({error})") from None
        if counts and len(numbers) not in counts:
            raise self.error(name, f"it has {len(numbers)} numbers where {counts[0]} are needed")
        return numbers

    def rows(self, name: str, count: int) -> Array:
        """Reads a text file with `count` numbers on each line. `#` starts a comment."""
        lines = filter(None, (line.partition("#")[0].strip() for line in self.lines(name)))
        if not (rows := [self.numbers(name, line, count) for line in lines]):
            raise self.error(name, "it is empty")
        return np.array(rows)

    def matrix(self, name: str, side: int = 4) -> Array:
        """Reads a text file of one square matrix. It is refused if its last row suggests that it is transposed."""
        matrix = np.reshape(self.numbers(name, self.text(name), side * side), (side, side))
        if np.isfinite(matrix).all() and abs(matrix[-1, :-1]).max() > 1e-4:
            raise self.error(name, f"its last row is not {'0 ' * (side - 1)}1, so it may be transposed")
        return matrix

    def header(self, name: str) -> codecs.Picture:
        self.used.append(position := self.store.position(name))
        try:
            return header_in(functools.partial(self.store.head, position)) or codecs.parse(self.store.read_at(position))
        except Undecodable as error:
            raise self.error(name, str(error)) from None

    def blaming(self, name: str) -> AbstractContextManager[None]:
        """Turns errors such as `KeyError` and `ValueError` inside the block into a `DataError` about the file."""
        return blaming(self.store.where(name))

    def error(self, name: str, cause: str, remedy: str = "Correct or remove it.") -> DataError:
        """Returns a `DataError` about a file, for the caller to raise."""
        return DataError(self.store.where(name), cause, remedy)
