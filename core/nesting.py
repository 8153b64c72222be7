"""Typed fields inside a view's mappings, lists and tuples."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from viewgrain.core.fields.field import Field

NESTS = dict, list, tuple, Mapping
SCALARS = frozenset((str, bool, int, float, type(None), *(kind for kind in np.sctypeDict.values())))
"""The exact types that cannot hold anything spatial."""


def items_of(nest: Any) -> Iterable[tuple[Any, Any]]:
    return nest.items() if isinstance(nest, Mapping) else enumerate(nest)


def typed_in(values: Iterable[Any]) -> list[Field]:
    """Returns the typed fields among `values`, at any depth."""
    found: list[Field] = []
    for value in values:
        if isinstance(value, Field):
            found.append(value)
        elif type(value) not in SCALARS and type(value) is not np.ndarray and isinstance(value, NESTS):
            inner = value if isinstance(value, list | tuple) else value.values()
            if not SCALARS.issuperset(map(type, inner)):
                found += typed_in(inner)
    return found


def rebuilt(nest: Any, values: list[Any]) -> Any:
    """Returns a dict, list or tuple like `nest` that holds `values`, or `nest` itself if it holds them already."""
    if all(old is new for (_, old), new in zip(items_of(nest), values, strict=True)):
        return nest
    if isinstance(nest, Mapping):
        return dict(zip(nest, values, strict=True))
    return type(nest)(*values) if hasattr(nest, "_fields") else type(nest)(values)


def each_typed(value: Any, change: Callable[[Any], Any]) -> Any:
    """Applies `change` to a typed field, or to each one inside `value`."""
    if isinstance(value, Field):
        return change(value)
    if isinstance(value, NESTS) and typed_in([value]):
        return rebuilt(value, [each_typed(item, change) for _, item in items_of(value)])
    return value
