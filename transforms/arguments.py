"""Argument checks and field accessors that the transforms share."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypeGuard, TypeVar, get_args

import jax
import numpy as np

from viewgrain.core.arrays import Array, Colour, Size
from viewgrain.core.batch import Batch, numeric
from viewgrain.core.fields.field import Field
from viewgrain.core.native import Filter
from viewgrain.core.nesting import typed_in
from viewgrain.core.records import is_typed, view_of
from viewgrain.core.rowwise import each
from viewgrain.core.undrawn import Irregular, Undrawn
from viewgrain.core.view import View, missing_field
from viewgrain.transforms.steps import after_render

Interpolation: TypeAlias = Literal["bilinear", "bicubic", "lanczos"]
_Field = TypeVar("_Field")

_FILTERS = {name: Filter[name.upper()] for name in get_args(Interpolation)}


def settle(transform: object, **values: object) -> None:
    """Stores checked arguments on a frozen dataclass in canonical form, so that equal settings compare equal."""
    for name, value in values.items():
        object.__setattr__(transform, name, value)


def as_integers(value: Any, count: int, least: int, meaning: str) -> tuple[int, ...]:
    """Returns `count` integers of at least `least`, repeating a scalar. `meaning` describes them in the error."""
    try:
        numbers = tuple(map(operator.index, value if np.ndim(value) else [value] * count))
    except TypeError:
        numbers = ()
    if len(numbers) != count or min(numbers) < least:
        raise ValueError(f"Expected {meaning}; got {value!r}.")
    return numbers


def as_integer(value: Any, least: int, meaning: str) -> int:
    return as_integers(value, 1, least, meaning)[0]


def as_size(size: int | Sequence[int]) -> Size:
    height, width = as_integers(size, 2, 1, "a size: one positive integer, or (height, width)")
    return height, width


def as_colour(colour: int | Sequence[int]) -> Colour:
    red, green, blue = as_integers(colour, 3, 0, "a colour: a grey level or (r, g, b), from 0 to 255")
    if max(red, green, blue) > 255:
        raise ValueError(f"A colour goes from 0 to 255; got {colour!r}.")
    return red, green, blue


def as_filter(interpolation: str) -> Filter:
    return _FILTERS[interpolation]


def as_range(name: str, bounds: Any) -> tuple[float, float]:
    if np.shape(bounds) != (2,) or not 0 < bounds[0] <= bounds[1]:
        raise ValueError(f"{name} must be (low, high) with 0 < low <= high; got {bounds!r}.")
    return float(bounds[0]), float(bounds[1])


def require_probability(probability: float) -> None:
    if not 0 <= probability <= 1:
        raise ValueError(f"probability must be from 0 to 1; got {probability!r}.")


def as_names(names: str | Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def is_record(sample: object) -> TypeGuard[Mapping[str, Any]]:
    """Returns whether `sample` is a dict of fields, and neither a rendered sample nor a set of views."""
    if not isinstance(sample, Mapping) or (after_render.get() and not isinstance(sample, View)):
        return False
    return not any(isinstance(value[0] if type(value) is list and value else value, View) for value in sample.values())


def as_view(sample: object, transform: object) -> View:
    """Returns a view, or a user's own record as one."""
    if is_typed(sample):
        return sample
    name = type(transform).__name__
    if not isinstance(sample, Mapping):
        raise TypeError(f"{name} takes a vg.View or a dict with an 'image', not a {type(sample).__name__}.")
    if not is_record(sample):
        remedy = "before Render, or AsView() before it" if after_render.get() else "inside EachView"
        raise TypeError(f"{name} takes one vg.View or record, not a rendered sample or a set. Put it {remedy}.")
    view = view_of(sample)
    if not isinstance(sample, View) and not typed_in(view.fields.values()):
        if (image := view.fields.get("image")) is None:
            raise TypeError(f"{name} finds no picture in a dict of {list(view)}. Name its key with AsView(image=...).")
        found = f"{image.dtype} {image.shape}" if hasattr(image, "shape") else f"a {type(image).__name__}"
        raise TypeError(f"{name} needs 'image' as a file or as uint8 pixels, not {found}. Put it before Render.")
    return view


def as_views(batch: Batch, transform: object) -> Batch:
    """Returns a batch of views, or of a user's own records as views."""
    if all(map(is_typed, batch.distinct)):
        return batch
    return Batch(each(functools.partial(as_view, transform=transform), batch.samples()))


def typed_field(view: object, name: str, kind: type[_Field], transform: object) -> _Field:
    """Returns a view's field after checking its type.

    A camera's K is not rescaled to the canvas, which would read the image's header. `view[name]` does rescale it.
    """
    fields = as_view(view, transform).fields
    if name not in fields:
        raise missing_field(name, fields)
    field = fields[name]
    if not isinstance(field, kind):
        found = type(field).__name__
        raise TypeError(f"{type(transform).__name__} needs {name!r} to be a vg.{kind.__name__}, not a {found}.")
    return field


def array_module(*arrays: object) -> Any:
    """Returns `jax.numpy` if any of `arrays` is a JAX array, and NumPy otherwise."""
    return jax.numpy if any(isinstance(array, jax.Array) for array in arrays) else np


def array_field(sample: Mapping[str, Any], name: str, transform: object) -> Array:
    if name not in sample:
        raise missing_field(name, sample)
    if isinstance(sample[name], Field | bytes):
        raise TypeError(f"{type(transform).__name__} needs {name!r} as an array. Put Render() before it.")
    return np.asarray(sample[name])


def batch_field(batch: Batch, name: str, transform: object) -> Array | Undrawn:
    """Returns a rendered field with its leading axis of rows. It may still be a plan."""
    column = numeric(name, batch.held(name))
    if isinstance(column[0] if type(column) is list else column, Field | bytes):
        raise TypeError(f"{type(transform).__name__} needs {name!r} as an array. Put Render() before it.")
    if type(column) is list and batch.rows > 1:
        raise Irregular(f"{name!r} does not hold numbers in every sample.")
    return column if isinstance(column, Undrawn) else np.asarray(column)


def views_of(batch: Batch, transform: object) -> list[View]:
    """Returns a batch's views, without the arrays that steps have added for all rows at once."""
    return as_views(batch, transform).parts[0]


def updated(sample: Mapping[str, Any], fields: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns a copy of a view or dict with `fields` added or replaced."""
    return sample.replace(fields) if isinstance(sample, View) else {**sample, **fields}
