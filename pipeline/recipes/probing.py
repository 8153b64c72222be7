"""Looks at a few records, for recipes whose steps depend on what the records hold."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

import viewgrain as vg
from viewgrain import transforms as T

_MOST_TRIES = 1000
_NORMALS = re.compile(r"normals?(?![a-z])", re.IGNORECASE)


def samples(source: Any, count: int = 8) -> Iterator[Any]:
    """Yields up to `count` evenly spread records, from the first on. Dicts are typed as views.

    A bad record is passed over for the next, and is reported by the batch that needs it. If none can be read, the last
    error is raised.
    """
    starts = sorted({(len(source) - 1) * part // max(count - 1, 1) for part in range(count)}) if len(source) else []
    error, has_found = None, False
    for start, stop in zip(starts, [*starts[1:], len(source)], strict=False):
        for index in range(start, min(stop, start + _MOST_TRIES)):
            try:
                record = source[index]
                record = T.AsView().map(record) if isinstance(record, Mapping) else record
            except vg.DataError as met:
                error = met
                continue
            has_found = True
            yield record
            break
    if error and not has_found:
        raise error


def fields(source: Any, names: Sequence[str]) -> dict[str, Any]:
    """Returns an example of each of these fields that the records seem to have."""
    views = [view for view in samples(source) if isinstance(view, vg.View)] if names else []
    return {name: view.fields[name] for view in views for name in names if name in view}


def holds(value: Any, kind: Any) -> bool:
    """Returns whether `value` is a typed field of this kind, or has one in a clip, dict or list."""
    if isinstance(value, vg.Clip):
        return issubclass(value.kind, kind)
    if isinstance(value, Mapping | list | tuple):
        return any(holds(item, kind) for item in (value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, kind)


def refuse_mirrored_normals(source: Any, names: Sequence[str]) -> None:
    """A mirror moves a map's pixels, but only the user knows how its values encode a direction."""
    for name, value in fields(source, [name for name in names if _NORMALS.search(name)]).items():
        if type(value[0] if isinstance(value, vg.Clip) else value) in (vg.Mask, vg.Image, np.ndarray):
            raise ValueError(
                f"mirror=True would not reflect the directions in {name!r}. Leave one of them out, or give that field "
                "a class of your own whose `moved` does."
            )
