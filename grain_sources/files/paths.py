"""Turns the paths, URLs and patterns that a user gives into `File`s."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Sequence
from typing import TypeAlias

from viewgrain.core.errors import DataError
from viewgrain.core.limits import MAX_MEMBER_BYTES
from viewgrain.grain_sources.files import urls
from viewgrain.grain_sources.files.file import File, too_large
from viewgrain.grain_sources.files.local import LocalFile
from viewgrain.grain_sources.files.names import natural_order

Paths: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_SCHEME = re.compile(r"[A-Za-z][\w+.-]+://")
_BRACES = re.compile(r"\{(\d+)\.\.(\d+)\}")


def given(path: str | os.PathLike[str]) -> File:
    """Returns the `File` for a URL or a local path, which is made absolute."""
    if isinstance(path, File):
        return path.at(path)
    if isinstance(path, str) and _SCHEME.match(path):
        return urls.parse(path)
    return LocalFile(os.path.abspath(os.path.expanduser(path)))


def read_file(path: str | os.PathLike[str]) -> bytes:
    """Returns the whole content of a small file, given its path or URL.

    When a layout calls it during `vg.open`, it uses that call's `storage_options`.
    """
    file = path if isinstance(path, File) else given(path)
    if file.size > MAX_MEMBER_BYTES:
        raise too_large(file, file.size)
    return file.read(0, file.size)


def expand(paths: Paths) -> list[File]:
    """Returns the files that `paths` name. `*`, `?`, `[...]` and `{000..127}` are expanded, in numeric order."""
    patterns = map(given, [paths] if isinstance(paths, str | os.PathLike) else paths)
    files = [file for pattern in patterns for file in _expanded(pattern)]
    if not files:
        raise ValueError("No path was given.")
    if len({file.is_local for file in files}) > 1:
        raise ValueError("The parts of a dataset must be all local or all remote.")
    return files


def _expanded(path: File) -> list[File]:
    if (braces := _BRACES.search(path)) and not os.path.lexists(path):
        numbers = (f"{number:0{len(braces[1])}}" for number in range(int(braces[1]), int(braces[2]) + 1))
        if named := [path.at(path[: braces.start()] + number + path[braces.end() :]) for number in numbers]:
            return [file for each in named for file in _expanded(each)]
    if matches := [match for match in path.matches() if match is path or not match.endswith("-lock")]:
        return sorted(matches, key=natural_order)
    raise DataError(path, "no file matches" if glob.has_magic(path) else "no such file or folder", "Check the path.")
