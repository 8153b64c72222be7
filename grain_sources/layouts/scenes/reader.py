"""What a posed layout lists its frames with."""

from __future__ import annotations

import array
import collections
import contextlib
import json
import posixpath
import re
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from viewgrain.core import codecs
from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError, Undecodable
from viewgrain.core.limits import MAX_JSON_BYTES
from viewgrain.grain_sources.files.names import is_picture
from viewgrain.grain_sources.layouts.images import label_table
from viewgrain.grain_sources.layouts.markers import Marker
from viewgrain.grain_sources.stores.store import Store


class Reader:
    """Reads a layout's camera files, and notes which, so that the cached index follows edits to them."""

    def __init__(self, store: Store) -> None:
        self.store, self.used, self.left_out = store, array.array("q"), array.array("q")
        self.warnings: list[str] = []
        self.passed_over: dict[str, list[str]] = {}
        self.attached: dict[str, dict[str, int]] = {}
        self._counts: collections.Counter[str] = collections.Counter()
        self._examples: dict[str, str] = {}

    def matching(self, marker: Marker) -> list[re.Match[str]]:
        return marker.every(self.store)

    def pass_over(self, reason: str, *prefixes: str) -> None:
        """Notes why files that begin so are not read, so that `vg.open` need not warn of them."""
        self.passed_over.setdefault(reason, []).extend(prefixes)

    def leave_out(self, reason: str, image: str, *others: str | None) -> None:
        """Counts a view in one warning that ends "because `reason`". `others` are its further files."""
        self._count(f"view(s) are left out because {reason}", image)
        found = (self.store.names.find(name) for name in (image, *others) if name)
        self.left_out.extend(member for member in found if member is not None)

    def optional(self, name: str | None, image: str) -> str | None:
        """A view's depth or mask, if it is there. A gap in a folder of them is counted in a warning."""
        if name is None or name in self.store.names:
            return name
        folder = posixpath.dirname(name)
        if image in self.store.names and self.store.names.starting_with(folder and f"{folder}/"):
            self._count("depth map(s) or mask(s) are absent", name)
        return None

    def attach(self, scene: str, kind: str, name: str) -> None:
        """Gives a scene one of the catalog's `group_arrays`. The file is read when that is asked for."""
        self.attached.setdefault(kind, {})[scene] = self.store.position(name)

    def _count(self, what: str, example: str) -> None:
        self._counts[what] += 1
        self._examples.setdefault(what, example)

    def all_warnings(self) -> list[str]:
        counted = (f"{count:,} {what}, such as {self._examples[what]!r}." for what, count in self._counts.items())
        return [*self.warnings, *counted]

    def pictures(self, folder: str) -> list[str]:
        """The names of those directly in a folder, which is given with its slash."""
        names = self.store.names.under(folder[:-1]) if folder else self.store.names
        return [folder + name for name in names if is_picture(name) and "/" not in name]

    def bytes(self, name: str) -> bytes:
        self.used.append(self.store.position(name))
        return self.store.read_at(self.used[-1])

    def lines(self, name: str) -> list[str]:
        return [line.strip() for line in label_table.decode(self.bytes(name)).splitlines()]

    def json(self, name: str) -> Any:
        """It may be gzipped."""
        data = self.bytes(name)
        try:
            is_gzipped = data.startswith(b"\x1f\x8b")
            return json.loads(zlib.decompressobj(31).decompress(data, MAX_JSON_BYTES) if is_gzipped else data)
        except (ValueError, RecursionError, zlib.error) as error:
            raise self.error(name, f"it is not valid JSON ({error})") from None

    def numbers(self, name: str, text: str, *counts: int) -> list[float]:
        try:
            numbers = [float(word) for word in text.replace(",", " ").split()]
        except ValueError as error:
            raise self.error(name, f"it holds something other than numbers ({error})") from None
        if counts and len(numbers) not in counts:
            raise self.error(name, f"it has {len(numbers)} numbers where {counts[0]} are needed")
        return numbers

    def rows(self, name: str, count: int) -> Array:
        """A table with so many numbers on each line. `#` starts a comment."""
        lines = filter(None, (line.partition("#")[0].strip() for line in self.lines(name)))
        if not (rows := [self.numbers(name, line, count) for line in lines]):
            raise self.error(name, "it is empty")
        return np.array(rows)

    def matrix(self, name: str, side: int = 4) -> Array:
        """A file of one square matrix, whose last row is zeros but for its end."""
        matrix = np.reshape(self.numbers(name, " ".join(self.lines(name)), side * side), (side, side))
        if np.isfinite(matrix).all() and abs(matrix[-1, :-1]).max() > 1e-4:
            raise self.error(name, f"its last row is not {'0 ' * (side - 1)}1, so it may be transposed")
        return matrix

    def header(self, name: str) -> codecs.Picture:
        try:
            return codecs.parse(self.bytes(name))
        except Undecodable as error:
            raise self.error(name, str(error)) from None

    @contextlib.contextmanager
    def blaming(self, name: str) -> Iterator[None]:
        """A missing key or a value of the wrong kind inside the block is a fault of that file."""
        try:
            yield
        except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
            raise self.error(name, f"it lacks {error}" if isinstance(error, KeyError) else str(error)) from None

    def error(self, name: str, cause: str, remedy: str = "Correct or remove it.") -> DataError:
        return DataError(self.store.where(name), cause, remedy)
