"""From a path to a source."""

from __future__ import annotations

import inspect
import itertools
import os
from typing import Any

from viewgrain.core.errors import DataError
from viewgrain.grain_sources.handles import reading
from viewgrain.grain_sources.layouts.registry import LAYOUTS
from viewgrain.grain_sources.records import manifest
from viewgrain.grain_sources.records.converted import open_converted
from viewgrain.grain_sources.source import Source, as_source
from viewgrain.grain_sources.stores.directory import DirectoryStore


def open(path: str | os.PathLike[str], layout: str | None = None, split: str | None = None, **options: Any) -> Source:
    """Opens a dataset where it lies, as a Grain source of `View`s."""
    path = os.path.abspath(os.path.expanduser(path))
    with reading(path):
        os.stat(path)
    if split is not None:
        raise DataError(path, "the dataset has no splits", "Leave split= out.")
    if manifest.is_converted(path):
        return open_converted(path, **options)
    if os.path.isdir(os.path.join(path, manifest.UNFINISHED)):
        raise DataError(path, "its conversion did not finish", "Run the same conversion again.")
    store = DirectoryStore(path)
    if not store.names:
        raise DataError(path, "the folder is empty", "Check the path.")
    layout = layout or next((name for name, known in LAYOUTS.items() if known.detect(store)), None)
    if layout is None:
        found = ", ".join(itertools.islice(store.names.children(), 4))
        raise DataError(path, f"no known layout is here, only {found}", "Expected <class>/<picture>.")
    if layout not in LAYOUTS:
        raise ValueError(f"layout must be one of {list(LAYOUTS)}; got {layout!r}.")
    inspect.signature(LAYOUTS[layout].open).bind(store, **options)
    source = as_source(LAYOUTS[layout].open(store, **options))
    source.layout, source._paths = layout, (path,)
    return source
