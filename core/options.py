"""Holds options to their annotations: a `Literal` takes only its words, and a `bool` takes no text."""

from __future__ import annotations

import functools
import inspect
import os
import sys
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, TypeVar, cast

_Checked = TypeVar("_Checked", bound=Callable[..., Any])

_TEXT = str, os.PathLike, Any, object


class _Rule(NamedTuple):
    """What an option may be: one of `choices`, or if `takes_others`, anything that is not text."""

    place: int
    choices: tuple[Any, ...]
    takes_others: bool

    def applied(self, name: str, value: Any) -> Any:
        """Returns the value, as the choice itself if it equals one. So `x is False` holds for 0 and NumPy's False."""
        is_text = isinstance(value, str | bytes)
        if self.takes_others and not is_text:
            return value
        if value is None and any(choice is True for choice in self.choices):  # As from a flag that was left out.
            return None
        if is_text or value is None or isinstance(value, int | float) or getattr(value, "shape", None) == ():
            for choice in self.choices:
                if isinstance(choice, str) == isinstance(value, str) and value == choice:
                    return choice
        *words, last = map(repr, self.choices)
        allowed = f"{', '.join(words)} or {last}" if words else last
        raise ValueError(f"{name} must be {allowed}{', or a list' * self.takes_others}; got {value!r}.")


def checked(target: _Checked) -> _Checked:
    """Decorates a function or a class so that its options are checked. A class is changed in place."""
    if isinstance(target, type):
        cls: Any = target
        if "__init__" in vars(cls):
            cls.__init__ = _wrapped(cls.__init__, cls)
        return target
    return cast(_Checked, _wrapped(target, target))


def _wrapped(function: Callable[..., Any], owner: Any) -> Callable[..., Any]:
    rules: dict[str, _Rule] | None = None  # Annotations are read on the first call, so that importing costs nothing.

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        nonlocal rules
        if rules is None:
            rules = _rules(function, owner)
        for name, rule in rules.items():
            if name in options:
                options[name] = rule.applied(name, options[name])
            elif (place := rule.place) < len(arguments):
                arguments = *arguments[:place], rule.applied(name, arguments[place]), *arguments[place + 1 :]
        return function(*arguments, **options)

    return call


def checked_options(function: Callable[..., Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns keyword arguments for `function`, checked if it is ours. A user's annotations may be only hints."""
    is_ours = str(getattr(function, "__module__", "")).startswith("viewgrain.")
    rules = _rules(function.__init__ if isinstance(function, type) else function, function) if is_ours else {}  # type: ignore[misc]
    return {name: rules[name].applied(name, value) if name in rules else value for name, value in options.items()}


def _rules(function: Callable[..., Any], owner: Any) -> dict[str, _Rule]:
    rules = {}
    for place, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        kinds = _members(_evaluated(parameter.annotation, name, owner))
        words = [word for kind in kinds if typing.get_origin(kind) is Literal for word in typing.get_args(kind)]
        choices = [*[True, False] * (bool in kinds), *words]
        others = [kind for kind in kinds if kind not in (bool, type(None)) and typing.get_origin(kind) is not Literal]
        if choices and not any((typing.get_origin(kind) or kind) in _TEXT for kind in others):
            place = sys.maxsize if parameter.kind is parameter.KEYWORD_ONLY else place
            rules[name] = _Rule(place, (*choices, *[None] * (type(None) in kinds)), bool(others))
    return rules


def _evaluated(annotation: Any, name: str, owner: Any) -> Any:
    """Returns what an annotation's text means in its module, which for a dataclass's field may be a base's."""
    if not isinstance(annotation, str):
        return annotation
    declaring = (base for base in getattr(owner, "__mro__", ()) if name in inspect.get_annotations(base))
    try:
        return eval(annotation, vars(sys.modules[next(declaring, inspect.unwrap(owner)).__module__]))
    except (NameError, TypeError):  # It has a class that is imported, or is generic, only for type checkers.
        return Any


def _members(annotation: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return typing.get_args(annotation) if is_union else (annotation,)
