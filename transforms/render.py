"""The step at which a view's pixels are decoded and its geometry is applied."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np

from viewgrain.core.arrays import Size
from viewgrain.core.batch import Batch
from viewgrain.core.fields.clip import first_of
from viewgrain.core.fields.field import Field
from viewgrain.core.fields.flow import Flow
from viewgrain.core.fields.instances import Instances
from viewgrain.core.fields.raster import Raster
from viewgrain.core.following import LeftBehind
from viewgrain.core.nesting import SCALARS, typed_in
from viewgrain.core.records import view_of
from viewgrain.core.rowwise import each
from viewgrain.core.undrawn import Undrawn
from viewgrain.core.view import View
from viewgrain.transforms.arguments import as_names, as_size, as_view, is_record, settle
from viewgrain.transforms.steps import BatchMap, Finisher, Rendering

_NUMBERS = int, float, np.number, np.bool_, np.ndarray, LeftBehind
_FLAT = SCALARS | {np.ndarray}


@dataclass(frozen=True)
class Render(Rendering, Finisher, BatchMap):
    """Decodes a `View` or a record, and applies its pending geometry, giving a dict of NumPy arrays.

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

    def map_batch(self, batch: Batch) -> Batch:
        if not all(isinstance(sample, View) for sample in batch.distinct):
            batch = Batch(each(self._as_view, batch.samples()))
        columns, views = batch.parts[1], batch.distinct
        if any(name in columns for name, _ in self.resized.values()) or not all(map(_is_rendered, columns.values())):
            columns, views = {}, batch.samples()
        columns = {name: columns[name] for name in (columns if self.fields is None else self.fields) if name in columns}
        if any(views):
            rendered = Batch(each(functools.partial(self._rendered, tuple(columns)), views))
        else:
            self._rendered(tuple(columns), views[0])  # It raises if a field is missing.
            rendered = Batch.of({}, batch.rows)
        for name, column in columns.items():
            if isinstance(column, Raster):  # A source read it for all the rows at once.
                (columns[name],) = column.undrawn(column.warps(column.size, [column.size]))
        return rendered.replace(columns)

    def _as_view(self, sample: Any) -> View:
        """Unlike other steps on views, this takes a dict that has no picture."""
        return view_of(sample) if is_record(sample) else as_view(sample, self)

    def remedy(self, odd_keys: Collection[str]) -> str | None:
        return "Put Undistort() before Render." if set(odd_keys) == {"distortion"} else None

    def _rendered(self, done: tuple[str, ...], view: View) -> dict[str, Any]:
        """Returns the view's fields, except those `done`, as arrays and as plans for arrays."""
        wanted = _wanted(tuple(view if self.fields is None else self.fields), done, *self.resized.items())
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
            elif requests[-1][1]:
                raise ValueError(f"Render cannot resize {name!r}, which is not a typed field.")
            elif type(value) not in _FLAT and typed_in([value]):
                outputs.append((name, _nested(value, name, view)))
            else:
                outputs.append((name, _plain(value, name)))
        return _by_key(outputs, done)


@functools.lru_cache(maxsize=64)
def _wanted(names: tuple[str, ...], done: tuple[str, ...], *resized: tuple[str, Any]) -> dict[str, list[Any]]:
    """Returns the (key, size) of each output of each field."""
    wanted: dict[str, list[Any]] = {name: [(name, None)] for name in names if name not in done}
    for key, (name, size) in resized:
        wanted.setdefault(name, []).append((key, size))
    return wanted


def _is_rendered(column: Any) -> bool:
    return isinstance(column, np.ndarray | Undrawn | Raster)


def _by_key(outputs: list[tuple[str, Any]], taken: Collection[str] = ()) -> dict[str, Any]:
    rendered = dict(outputs)
    if len(rendered) < len(outputs) or not rendered.keys().isdisjoint(taken):
        keys = [*taken, *(key for key, _ in outputs)]
        raise ValueError(f"Render would write {max(keys, key=keys.count)!r} twice. Rename one of them.")
    return rendered


def _nested(value: Any, name: str, view: View) -> Any:
    """Renders a dict or list that holds typed fields. In a list, a camera or objects become a dict of their arrays."""
    if isinstance(value, Field):
        unprefixed = "instances" if isinstance(first_of(value), Instances) else "camera"
        outputs = value.fitted(view).rendered([(unprefixed, None)], view)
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


def _is_numeric(value: object) -> bool:
    return isinstance(value, _NUMBERS) or (isinstance(value, list | tuple) and all(map(_is_numeric, value)))
