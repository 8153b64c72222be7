"""What one call of `vg.open` asks for, and which layouts can answer it."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from viewgrain.core.options import checked_options
from viewgrain.grain_sources.detection import choice
from viewgrain.grain_sources.layouts import registry
from viewgrain.grain_sources.layouts.layout import Evidence, Layout
from viewgrain.grain_sources.records.converted import CONVERTED
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.stores.store import Store
from viewgrain.grain_sources.wrappers import as_source

_PASSED_IF_DECLARED = ("wanted_splits", "encoding")


class UnfitOptions(ValueError):
    """The layout that reads the files does not take the given options."""


@dataclass(frozen=True)
class Request:
    added: Mapping[str, Layout]
    layout: str | None
    options: Mapping[str, Any]
    root: str | None = None
    wanted_splits: Sequence[str] | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        if self.layout not in (None, *self.layouts, *CONVERTED):
            raise ValueError(f"layout must be one of {sorted({*self.layouts, *CONVERTED})}; got {self.layout!r}.")
        if not isinstance(self.root, str | os.PathLike | None):
            raise TypeError(f"root must name a folder; got {self.root!r}.")

    def __reduce__(self) -> tuple[Any, ...]:
        """Leaves out the cached layouts, since every large index carries its request to the workers."""
        return Request, tuple(getattr(self, field.name) for field in fields(self))

    @functools.cached_property
    def layouts(self) -> dict[str, Layout]:
        return registry.layouts(self.added)

    @functools.cached_property
    def asked(self) -> Layout | None:
        """The layout that was named, or that an option implies. It reads a tree that no candidate detects."""
        if self.layout:
            return self.layouts.get(self.layout)
        return next(
            (self.layouts[name] for name, option in registry.IMPLIED_BY.items() if option in self.options), None
        )

    @functools.cached_property
    def candidates(self) -> list[Layout]:
        if self.asked and not self.layout:
            option = registry.IMPLIED_BY[self.asked.name]
            takers = [each for each in self.layouts.values() if option in own_options(each.open)]
            is_text = isinstance(self.options[option], str)  # Then it is not for a layout that takes it as a flag.
            return [each for each in takers if not (is_text and _is_flag(each.open, option))]
        return [each for each in self.layouts.values() if self.layout in (None, each.name)]

    @property
    def plain(self) -> Layout:
        """The last fallback, which reads a tree's pictures and gives its folders no meaning."""
        return self.layouts[[each.name for each in registry.built_in().values() if each.is_for_any_tree][-1]]

    @property
    def wants_classes(self) -> bool:
        """Whether a fallback that gives folders a meaning was asked for, so that a lone folder is no wrapper."""
        return self.asked is not None and self.asked.is_for_any_tree and self.asked is not self.plain

    def matches(self, store: Store, above: Evidence = Evidence.ANY_TREE) -> list[choice.Match]:
        """Returns the candidates with the strongest evidence for a tree, if that is `above` some level."""
        found = choice.strongest((each for each in self.candidates if each.evidence > above), store)
        return [each for each in found if each.evidence > above]

    def arguments(self, opener: Callable[..., Any]) -> dict[str, Any] | None:
        """Returns the keyword arguments for `opener`, or None if it does not accept the options."""
        signature = inspect.signature(opener)
        given = {"wanted_splits": self.wanted_splits} | ({"encoding": self.encoding} if self.encoding else {})
        arguments = {**self.options, **{name: given[name] for name in given if name in signature.parameters}}
        try:
            signature.bind(None, **arguments)
        except TypeError:
            return None
        return checked_options(opener, arguments)

    def call(self, opener: Any, subject: object, what: str) -> Source:
        if (arguments := self.arguments(opener)) is None:
            raise self.unfit(opener, what)
        return as_source(opener(subject, **arguments))

    def unfit(self, opener: Callable[..., Any], what: str) -> UnfitOptions:
        message = f"The options {list(self.options)} do not fit {what}. Its own are: {own_options(opener) or 'none'}."
        others = [name for name, each in self.layouts.items() if self.options.keys() <= {*own_options(each.open)}]
        return UnfitOptions(f"{message} They are for {', '.join(others)}." if self.options and others else message)


def _is_flag(opener: Any, option: str) -> bool:
    return isinstance(inspect.signature(opener).parameters[option].default, bool)


def own_options(opener: Callable[..., Any] | None) -> list[str]:
    names = list(inspect.signature(opener).parameters)[1:] if opener else []
    return [name for name in names if name not in _PASSED_IF_DECLARED]
