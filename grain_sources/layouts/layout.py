"""What a layout tells `vg.open` and `vg.convert`. docs/extending.md describes each part."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from viewgrain.grain_sources.source import CatalogSource
from viewgrain.grain_sources.stores.store import Store

LEFT_OUT = "left out, with a warning"
"""Among a catalog's `files`."""


@dataclass(frozen=True)
class Layout:
    name: str
    detect: Callable[[Store], bool] | None = None
    open: Callable[..., Any] | None = None
    """Takes a store, or the file of its `container`, and the options. `wanted_splits` is given if it is named."""
    _: KW_ONLY
    sign: str = "its detection accepts the files"
    """What gives it away, for `viewgrain info`."""
    passes_over: Mapping[str, str] = field(default_factory=dict)
    """For each reason, a regular expression for files that it is right not to read."""
    container: str | None = None
    """The kind of file that it reads in place of a store."""
    open_all: Callable[..., Any] | None = None
    """Sees all the files that were given, before any is opened. It gives None unless they are its own."""
    gather: Callable[[Sequence[Store]], Store | None] | None = None
    """The one tree that several archives make, if they are the parts of a download in this layout."""
    check_parts: Callable[[Sequence[CatalogSource], str], None] | None = None
    """Raises if these sources cannot be laid end to end."""
    restore: Callable[..., Any] | None = None
    """Opens a converted dataset whose `about` has this name as a key, or as its `layout`. It takes the options."""
    divide: Callable[[CatalogSource, Sequence[str], Sequence[int] | None, str], CatalogSource] | None = None
    """Gives such a source the splits that are asked for, with `ttv`."""
    always_extends: bool = False
    """Whether converting more of the dataset extends an earlier conversion, even one without a limit."""
    implied_by: str | None = None
    """An option that selects it, by naming a file that describes the dataset."""
    is_fallback: bool = False
    """Whether nearly any tree fits it, so that wrapping folders and splits are looked for first."""
    splits_come_first: bool = False
    folders_are_classes: bool = False
    holds_containers: bool = False
    """Whether archives or HDF5 files may be among its own files, and are not the dataset's parts."""
    holds_shards: Callable[[Store], bool] | None = None
    """Whether a folder has archives that `open` reads itself. It then gets that folder, with the files beside them."""
