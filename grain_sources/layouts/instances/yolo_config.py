"""What describes a YOLO dataset: Ultralytics' YAML, Darknet's `obj.data` and `obj.names`, or `classes.txt`."""

from __future__ import annotations

import collections
import posixpath
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import yaml

from viewgrain.core.errors import DataError
from viewgrain.core.splits import WORDS
from viewgrain.grain_sources.layouts.annotations import split_lists
from viewgrain.grain_sources.layouts.annotations.finder import Finder
from viewgrain.grain_sources.layouts.blame import blaming
from viewgrain.grain_sources.layouts.markers import Marker
from viewgrain.grain_sources.layouts.pictures import folders
from viewgrain.grain_sources.layouts.splits import is_split_folder
from viewgrain.grain_sources.stores.store import Store

YAML = ".yaml", ".yml"
FILES = Marker(
    r"(?i)(.*/)?([^/]*\.(ya?ml|names|data)|classes\.txt|_darknet\.labels)",
    *(*YAML, ".names", ".data", "classes.txt", ".labels"),
)
_SPLITS = {word: name for word, name in WORDS.items() if name in ("train", "val", "test")}  # Darknet's `eval` is none.
_NOTHING = "", "~", "null", "Null", "NULL", "None"
_MOST_TEXT = 2**21


class Config(NamedTuple):
    files: Sequence[str] = ()
    names: Mapping[int, str] = {}
    splits: Mapping[str, Sequence[str]] = {}
    """The folders and lists of each split, as they are written."""
    path: str = ""
    pose: Sequence[int] = ()
    flip_order: Sequence[int] | None = None


def of_yaml(text: str, where: str) -> Config | None:
    """Returns None for a file about something else, such as a model or a run."""
    if not re.search(r"""(?m)(^|[{,])\s?\s?["']?(names|nc|kpt_shape|train)["']?[ \t]*:""", text):
        return None
    if len(text) > _MOST_TEXT:
        raise DataError(where, f"it has over {_MOST_TEXT:,} characters, the limit for YAML", "Shorten it.")
    try:
        # This loader builds only text, lists and dicts, so a class called `no` or `010` keeps its name.
        said = yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError) as error:
        raise DataError(where, f"it is not valid YAML ({' '.join(str(error).split())[:300]})", "Correct it.") from None
    said = {key: value for key, value in said.items() if value not in _NOTHING} if isinstance(said, dict) else {}
    if not (said.keys() & {"names", "kpt_shape"} or isinstance(said.get("train"), str | list)):
        return None
    with blaming(where):
        given = said.get("names") or [str(n) for n in range(min(int(*_texts(said, "nc") or "0"), _MOST_TEXT // 8))]
        if isinstance(given, str):
            raise ValueError("names must be a list, or numbers with their names")
        numbers = list(map(int, given)) if isinstance(given, dict) else range(len(given))
        names = _texts({"names": list(given.values()) if isinstance(given, dict) else given}, "names")
        pose, order = (list(map(int, _texts(said, key))) for key in ("kpt_shape", "flip_idx"))
        if pose and not (len(pose) == 2 and 0 < pose[0] < 2**16 and pose[1] in (2, 3)):
            raise ValueError("kpt_shape must be the number of keypoints, and then 2 or 3")
        if pose and order and sorted(order) != list(range(pose[0])):
            raise ValueError(f"flip_idx must hold each number below {pose[0]} once")
        splits = {name: _texts(said, key) for key in said if (name := _SPLITS.get(key.lower()))}
        named = dict(sorted(zip(numbers, names, strict=True)))
        return Config((), named, splits, "".join(_texts(said, "path")), pose, order if pose and order else None)


def _texts(said: Mapping[str, Any], key: str) -> list[str]:
    """Returns a text or a flat list of texts. Through aliases, a short file can repeat one or nest it without end."""
    texts = value if isinstance(value := said.get(key, []), list) else [value]
    if not all(isinstance(each, str) for each in texts) or sum(map(len, texts)) > _MOST_TEXT:
        raise ValueError(f"{key} must hold a few plain values, and no further lists")
    return texts


def read(store: Store) -> tuple[Config, list[int]]:
    """Returns a tree's description, and the files that were looked at. One split's folder gets the whole's names."""
    top, files = store.top, [match[0] for match in FILES.every(store)]
    if files or store is top:
        return _of_files(store, files), list(map(store.position, files))
    files = [m[0] for m in FILES.every(top) if store.path.startswith(top.where(m[1] or ""))]
    config = _of_files(top, files)._replace(files=(), splits={})
    return config, [top.position(file) - store.in_top([0]).item() for file in files]


def _of_files(store: Store, files: Sequence[str]) -> Config:
    """The YAML nearest to the top comes first, and then Darknet's files."""
    config = _of_yamls(store, [file for file in files if file.lower().endswith(YAML)])
    if config.names:
        return config
    lists = [file for file in files if not file.lower().endswith((*YAML, ".data"))]
    for file in (file for file in files if file.endswith(".data") and not config.files):
        said = dict(
            re.findall(r"(?m)^(\w+)[ \t]*=[ \t]*([^\r\n]*)", store.read(file)[:_MOST_TEXT].decode(errors="replace"))
        )
        if "names" in said:
            lists = [each for each in lists if _parts(each)[-1:] == _parts(said["names"])[-1:]] or lists
            config = Config([file], splits={name: [said[key]] for key in said if (name := _SPLITS.get(key.lower()))})
    found = {file: list(map(str.strip, store.text(file).rstrip().splitlines())) for file in lists}
    # labelImg writes the names that it has seen so far into each folder.
    longest = max(found, key=lambda file: len(found[file]), default="")
    if other := next((file for file, names in found.items() if names != found[longest][: len(names)]), None):
        raise DataError(store.path, f"{longest} and {other} name different classes", "Open one folder, or remove one.")
    names = {number: name or str(number) for number, name in enumerate(found.get(longest, ()))}
    return config._replace(files=[*config.files, *lists], names=names)


def _of_yamls(store: Store, files: Sequence[str]) -> Config:
    for depth in sorted({file.count("/") for file in files}):
        level = (file for file in files if file.count("/") == depth)
        found = {file: each for file in level if (each := of_yaml(store.text(file), store.where(file)))}
        found = {file: each for file, each in found.items() if each.names} or found
        usual = [file for file in found if posixpath.basename(file) == "data.yaml"] or list(found)
        if any(found[file] != found[usual[0]] or _parts(file)[:-1] != _parts(usual[0])[:-1] for file in usual):
            cause = f"it has several datasets or descriptions of one: {', '.join(usual[:4])}"
            raise DataError(store.path, cause, "Give vg.open the YAML that you mean.")
        if usual:
            return found[usual[0]]._replace(files=usual)
    return Config()


def _parts(path: str) -> list[str]:
    return [part for part in path.strip().replace("\\", "/").split("/") if part not in ("", ".", "..")]


def _located(store: Store, config: Config, entry: str) -> str | None:
    """Returns the folder, with its final slash, or the file that the longest end of a split's path names.

    Its start is often that of another machine, and Roboflow's `../` is wrong.
    """
    parts, own = [*_parts(config.path), *_parts(entry)][-32:], _parts("".join(config.files[:1]))[:-1]
    for start in range(len(parts) + (not _parts(entry))):
        for name in ("/".join([*base, *parts[start:]]) for base in (own, [])):
            if name in store.names or store.names.starting_with(name := name and f"{name}/"):
                return name
        if is_split_folder(parts[start]) and start >= len(parts) - 2:  # `images` is not `valid/images`.
            break
    return None


def splits(store: Store, config: Config, names: Sequence[str]) -> tuple[dict[str, set[int]], list[str], list[str]]:
    """Returns which of the pictures `names` each stated split has, the lists that were read, and any doubts."""
    finder, files, doubts = Finder(names, [split for split, _ in folders.meanings(names)]), list[str](), list[str]()
    in_folders, in_lists = (collections.defaultdict[str, set[int]](set) for _ in range(2))
    for split, entries in config.splits.items():
        places = {entry: _located(store, config, entry) for entry in dict.fromkeys(entries)}
        doubts += [f"It has no {entry!r}, which is given as {split}." for entry in places if places[entry] is None][:1]
        for place in dict.fromkeys(place for place in places.values() if place is not None):
            if place.endswith("/") or not place:
                in_folders[split] |= {i for i, name in enumerate(names) if name.startswith(place)}
                continue
            files.append(place)
            found = {line: finder.find(line) for line in filter(None, map(str.strip, store.text(place).splitlines()))}
            in_lists[split] |= {i for i in found.values() if i is not None}
            lost = [line for line, i in found.items() if i is None]
            doubts += [finder.unmatched(place, lost, None)] if lost and names else []
    return {name: own for name, own in split_lists.merged(in_folders, in_lists).items() if own}, files, doubts
