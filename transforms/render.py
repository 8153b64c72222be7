"""The step at which a view's pixels are decoded and its geometry is applied."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np
from grain.transforms import Map

from viewgrain.core.arrays import Array, Size
from viewgrain.core.columns import Images, Rows
from viewgrain.core.drawing import drawn
from viewgrain.core.fields.field import Field
from viewgrain.core.fields.flow import Flow
from viewgrain.core.following import LeftBehind
from viewgrain.core.nesting import NESTS, SCALARS, typed_in
from viewgrain.core.view import View
from viewgrain.transforms.arguments import as_names, as_size, as_view, settle

_SCALARS = int, float, np.number, np.bool_
_NUMBERS = *_SCALARS, np.ndarray, LeftBehind
_FLAT = SCALARS | {np.ndarray, Rows}


@dataclass(frozen=True)
class Render(Map):
    """Decodes a `View` and applies its pending geometry, giving a dict of NumPy arrays.

    An `Image` becomes uint8 RGB (H, W, 3). A field named `camera` gives `K` (3, 3), `world_from_camera` (4, 4) and, if
    its lens has any, `distortion`. Other cameras give the same keys with a prefix: `left` and `left_camera` both give
    `left_K`. Numbers become arrays, and text passes through unchanged. Typed fields inside a dict or list are
    rendered in place.

    Attributes:
        fields: The fields to output, by default all. The others are not decoded.
        resized: Further outputs, as `{key: (field, size)}`: the field's whole canvas, resized to that size.
            All sizes of a field come from one decode.

    >>> from viewgrain import transforms as T
    >>> view = T.Resize(64).map(vg.open(vg.sample_data("photos"))[0])
    >>> sample = T.Render(["image", "label"], resized={"small": ("image", 16)}).map(view)
    >>> {key: sample[key].shape for key in sorted(sample)}
    {'image': (64, 64, 3), 'label': (), 'small': (16, 16, 3)}
    """

    fields: str | Sequence[str] | None = None
    _: KW_ONLY
    resized: Mapping[str, tuple[str, int | Size]] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        settle(
            self,
            fields=None if self.fields is None else as_names(self.fields),
            resized={key: (name, as_size(size)) for key, (name, size) in self.resized.items()},
        )

    def map(self, view: View) -> dict[str, Any]:
        rendered: dict[str, Any] = drawn(self.deferred(view))
        return rendered

    def takes_columns(self, columns: Mapping[str, Any]) -> bool:
        if self.resized:
            return not any(isinstance(column, Images | Rows) for column in columns.values())
        return not any(type(c) is Rows and isinstance(c[0], NESTS) and typed_in(c) for c in columns.values())

    def deferred(self, view: View) -> dict[str, Any]:
        names = as_view(view, self) if self.fields is None else self.fields
        wanted: dict[str, list[tuple[str, Any]]] = {name: [(name, None)] for name in names}
        for key, (name, size) in self.resized.items():
            wanted.setdefault(name, []).append((key, size))

        outputs: list[tuple[str, Any]] = []
        for name, requests in wanted.items():
            value = view[name]
            if isinstance(value, Field):
                if type(value) is Flow and value.is_blank and f"{name}_valid" not in wanted:
                    raise ValueError(
                        f"{name!r} is blank, since the frame that it ends in is not the next view, and only "
                        f"'{name}_valid' says so. Keep that too, choose consecutive views, or drop the flow."
                    )
                outputs += value.rendered(requests, view)
            elif type(value) is Images:
                outputs.append((name, value.undrawn()))
            elif requests[-1][1]:
                raise ValueError(f"Render cannot resize {name!r}, which is not a typed field.")
            elif type(value) not in _FLAT and typed_in([value]):
                outputs.append((name, _nested(value, name, view)))
            else:
                outputs.append((name, _plain_rows(value, name) if type(value) is Rows else _plain(value, name)))
        return _by_key(outputs)


def _by_key(outputs: list[tuple[str, Any]]) -> dict[str, Any]:
    rendered = dict(outputs)
    if len(rendered) < len(outputs):
        keys = [key for key, _ in outputs]
        raise ValueError(f"Render would write {max(keys, key=keys.count)!r} twice. Rename one of them.")
    return rendered


def _nested(value: Any, name: str, view: View) -> Any:
    """Renders a dict or list that holds typed fields. A camera in a list becomes a dict of its arrays."""
    if isinstance(value, Field):
        outputs = value.fitted(view).rendered([("camera", None)], view)
        return outputs[0][1] if len(outputs) == 1 else dict(outputs)
    if not typed_in([value]):
        return _plain(value, name)
    if not isinstance(value, Mapping):
        return [_nested(item, name, view) for item in value]
    outputs = []
    for key, item in value.items():
        if isinstance(item, Field):
            outputs += item.fitted(view).rendered([(key, None)], view)
        else:
            outputs.append((key, _nested(item, f"{name}/{key}", view)))
    return _by_key(outputs)


def _plain(value: Any, name: str) -> Any:
    try:
        return np.asarray(value) if _is_numeric(value) else value
    except ValueError:
        raise ValueError(f"The field {name!r} has rows of several lengths. Pad it, or leave it out.") from None


def _plain_rows(values: Rows, name: str) -> Array | Rows:
    """Stacks a column of scalars of one type into an array. Any other column stays a list of rows."""
    if isinstance(values[0], _SCALARS) and len(set(map(type, values))) == 1:
        stacked = np.array(values)
        if stacked.dtype == np.asarray(values[0]).dtype != object:  # A huge integer changes the dtype.
            return stacked
    return Rows(_plain(value, name) for value in values)


def _is_numeric(value: object) -> bool:
    return isinstance(value, _NUMBERS) or (isinstance(value, list | tuple) and all(map(_is_numeric, value)))
