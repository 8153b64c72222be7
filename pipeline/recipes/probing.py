"""Looks at a few records, for recipes whose steps depend on what the records hold."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import viewgrain as vg

_MOST_TRIES = 1000


def samples(source: Any, count: int = 8) -> Iterator[Any]:
    """Yields up to `count` evenly spread records, from the first on.

    A bad record is passed over for the next, and is reported by the batch that needs it. If none can be read, the last
    error is raised.
    """
    starts = sorted({(len(source) - 1) * part // max(count - 1, 1) for part in range(count)}) if len(source) else []
    error, has_found = None, False
    for start, stop in zip(starts, [*starts[1:], len(source)], strict=False):
        for index in range(start, min(stop, start + _MOST_TRIES)):
            try:
                record = source[index]
            except vg.DataError as met:
                error = met
                continue
            has_found = True
            yield record
            break
    if error and not has_found:
        raise error
