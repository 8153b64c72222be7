"""Describes steps and arguments as text that is the same in every run of one program."""

from __future__ import annotations

import argparse
import collections
import dataclasses
import enum
import functools
import inspect
import numbers
import os
import re
import types
from collections.abc import Mapping
from typing import Any, NamedTuple

import grain
import jax
import numpy as np
import xxhash

from viewgrain.core.runs import Runs
from viewgrain.grain_sources.source import Source

_TRANSFORMS = grain.transforms.Map, grain.transforms.RandomMap, grain.transforms.MapWithIndex
# A table such as an evaluation index does not belong in every checkpoint, so longer text is hashed.
_LONGEST_TEXT = 200
_DEEPEST = 16


class Settings(NamedTuple):
    """A recipe's call or a list of steps as text, and the further sources that it names."""

    text: str
    sources: list[Any]


class Describer:
    """Turns values into text, without reading any data.

    Attributes:
        sources: The sources and datasets among the values, which the text only numbers.
    """

    def __init__(self, own_source: Any = None) -> None:
        self._own_source, self._enclosing = own_source, list[int]()
        self.sources: list[Any] = []

    def __call__(self, value: Any) -> str:
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, enum.Enum):
            return f"{type(value).__name__}.{value.name}"
        if value is None or isinstance(value, numbers.Number | str | range | slice | re.Pattern):
            return _short(repr(value))
        if value is self._own_source:
            return "the source"
        if isinstance(value, Source | grain.MapDataset):
            self.sources.append(value)
            return f"source {len(self.sources)}"
        if id(value) in self._enclosing or len(self._enclosing) > _DEEPEST:
            return "..."
        self._enclosing.append(id(value))
        try:
            return self._composite(value)
        finally:
            self._enclosing.pop()

    def call(self, name: str, arguments: Mapping[str, Any]) -> str:
        return f"{name}({', '.join(f'{key}={self(value)}' for key, value in arguments.items())})"

    def _composite(self, value: Any) -> str:
        if isinstance(value, bytes | bytearray):
            return digest(value)
        if isinstance(value, np.ndarray | Runs | jax.Array):
            return self._array(value)
        if isinstance(value, list | tuple | collections.deque):
            text = f"({', '.join(map(self, value))})"
            return text if any(map(_is_step, value)) else _short(text)
        if isinstance(value, set | frozenset):
            return _short("{" + ", ".join(sorted(map(self, value))) + "}")
        if isinstance(value, Mapping):
            return _short("{" + ", ".join(sorted(f"{self(key)}: {self(item)}" for key, item in value.items())) + "}")
        if isinstance(value, argparse.Namespace | types.SimpleNamespace):
            return self(vars(value))
        if isinstance(value, os.PathLike):
            return self(os.fspath(value))
        if isinstance(value, np.dtype):
            return value.name
        if isinstance(value, functools.partial):
            return self((value.func, value.args, value.keywords))
        if inspect.ismethod(value) and _has_settings(owner := value.__self__):
            return self(owner) if isinstance(owner, _TRANSFORMS) else f"{self(owner)}.{value.__name__}"
        if _has_settings(value):
            return self.call(type(value).__name__, self._settings(value))
        return str(getattr(value, "__name__", type(value).__name__))

    def _array(self, value: Any) -> str:
        if isinstance(value, jax.Array):
            if not (value.is_fully_addressable or value.is_fully_replicated):
                return f"{value.dtype}{value.shape}"
            value = jax.device_get(jax.random.key_data(value) if _is_key(value) else value)
        if (array := np.asarray(value)).dtype.hasobject:
            return self(array.tolist())
        return f"{array.dtype}{list(array.shape)}:{digest(np.ascontiguousarray(array).reshape(-1).view(np.uint8))}"

    def _settings(self, instance: Any) -> dict[str, Any]:
        kind = type(instance)
        if dataclasses.is_dataclass(kind) and kind.__module__.startswith("viewgrain."):
            # Our defaults are left out, so that a new option does not change every state.
            fields = (field for field in dataclasses.fields(kind) if not _is_default(instance, field))
            return {field.name: getattr(instance, field.name) for field in fields}
        theirs = (each for each in kind.__mro__[:-1] if not each.__module__.startswith(("grain.", "viewgrain.")))
        names = {name for owner in theirs for name, member in vars(owner).items() if _is_setting(member)}
        # A cached property appears among the attributes only once it has been used.
        own = getattr(instance, "__dict__", ())
        names |= {name for name in own if not isinstance(getattr(kind, name, None), functools.cached_property)}
        return {name: getattr(instance, name, None) for name in sorted(names) if not name.startswith("_")}


def _is_key(array: jax.Array) -> bool:
    return bool(jax.numpy.issubdtype(array.dtype, jax.dtypes.prng_key))


def _is_step(value: Any) -> bool:
    return isinstance(value, _TRANSFORMS) or callable(value)


def _has_settings(value: Any) -> bool:
    """Whether it is a dataclass, a transform or a callable object. The attributes of others may be anything."""
    if isinstance(value, type) or inspect.isroutine(value) or hasattr(value, "__wrapped__"):
        return False
    return dataclasses.is_dataclass(value) or _is_step(value)


def _is_setting(member: Any) -> bool:
    """Whether a class's member is a value or a slot, and not a method or property."""
    return inspect.ismemberdescriptor(member) or not hasattr(member, "__get__")


def _is_default(instance: Any, field: dataclasses.Field[Any]) -> bool:
    default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    return default is not dataclasses.MISSING and are_alike(getattr(instance, field.name), default)


def are_alike(one: Any, other: Any) -> bool:
    return one is other or Describer()(one) == Describer()(other)


def digest(data: Any) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def _short(text: str) -> str:
    return text if len(text) < _LONGEST_TEXT else digest(text.encode(errors="replace"))
