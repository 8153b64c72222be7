"""The interface between a layout and `vg.open` or `vg.convert`. docs/extending.md describes the main hooks."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.stores.store import Store

LEFT_OUT = "left out, with a warning"
"""A reason in a catalog's `files`, for files that the layout has already warned of."""


class Evidence(enum.IntEnum):
    """What shows that a tree has a layout. The strongest wins."""

    ANY_TREE = enum.auto()
    """Nearly any tree of pictures fits, so wrapping folders and splits are looked for first."""
    EXPORTED = enum.auto()
    """A file of annotations lists the pictures. Such a file is often added to a dataset of another layout."""
    NAMES = enum.auto()
    """Words in the names of files and folders, or files that share a stem."""
    STRUCTURE = enum.auto()
    """The files that the layout needs are where it needs them."""
    DECLARED = enum.auto()
    """A file says what the records are, such as a table or camera file that lists the pictures."""
    REGISTERED = enum.auto()
    """A layout from outside the package accepts the tree."""


class Fit(NamedTuple):
    evidence: Evidence
    sign: str
    """What was seen, as `viewgrain info` prints it."""


@dataclass(frozen=True)
class Layout:
    name: str
    detect: Callable[[Store], bool | Fit] | None = None
    """Returns whether a tree fits. A `Fit` says on what evidence, where that is weaker than `evidence`."""
    open: Callable[..., Any] | None = None
    """Takes a store, or a container of records, and the options. It gets `wanted_splits` if it declares that."""
    _: KW_ONLY
    sign: str = "its detection accepts the files"
    """How the layout is recognised, as `viewgrain info` prints it."""
    evidence: Evidence = Evidence.STRUCTURE
    """The strongest evidence that `detect` finds. It is not called if another layout has found stronger."""
    refines: tuple[str, ...] = ()
    """The layouts whose files this one keeps beside its own. It wins over them, where that would be a tie."""
    passes_over: Mapping[str, str] = field(default_factory=dict)
    """Maps a reason to a regular expression for files that the layout ignores on purpose."""
    offers: Callable[[Store, str], Iterable[Mapping[str, Any]]] | None = None
    """Takes a tree and a file in it that went unread. Yields options, perhaps none, with which `open` may read that."""
    open_all: Callable[..., Any] | None = None
    """Takes all the given paths before any is opened. Returns a source, or None if they are not in this layout."""
    gather: Callable[[Sequence[Store]], Store | None] | None = None
    """Returns one store of several archives if they are the parts of a download in this layout, or else None."""
    check_parts: Callable[[Sequence[Source], str], Sequence[Source] | None] | None = None
    """Raises if these sources cannot be concatenated. It may return them in a form in which they can."""
    restore: Callable[..., Any] | None = None
    """Opens a converted dataset whose `about` has this name as a key, or as its `layout`. It takes the options."""
    divide: Callable[[Source, Sequence[str], Sequence[int] | None, str], Source] | None = None
    """Adds splits to a source whose `about` names this layout. It takes those asked for, `ttv` and the path."""
    splits_come_first: bool = False
    """Whether top-level split folders are read one by one, even if the layout detects the tree as a whole."""
    holds_shards: Callable[[Store], bool] | None = None
    """Whether a folder has archives that `open` reads itself. It then gets that folder, with the files beside them."""

    @property
    def is_for_any_tree(self) -> bool:
        return self.evidence == Evidence.ANY_TREE
