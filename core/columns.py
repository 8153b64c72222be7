"""The fields of several rows at once. A column is an array with a leading axis of rows, or one of these."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from viewgrain.core.arrays import Size
from viewgrain.core.drawing import plan
from viewgrain.core.fields import Spatial
from viewgrain.core.image import Image
from viewgrain.core.view import View
from viewgrain.core.warp import Warp


class Rows(list[Any]):
    """A value for each row, where they are not stacked."""


class Images:
    """An `Image` for each row. Each has its own canvas and its own pending geometry."""

    def __init__(self, images: Sequence[Image], warps: Sequence[Warp | None]) -> None:
        self._images, self._warps = images, warps

    def __getitem__(self, row: int) -> Image:
        return self._images[row]._with(_pending=self._warps[row])

    def sizes(self) -> list[Size]:
        return [warp.size if warp else image.size for image, warp in zip(self._images, self._warps, strict=True)]

    def warped(self, warps: Iterable[Warp | None]) -> Images:
        """Each row after its warp. None leaves a row as it is."""
        pairs = zip(self._warps, warps, strict=True)
        return Images(self._images, [first.then(then) if first and then else first or then for first, then in pairs])

    def undrawn(self) -> Rows:
        rows = Rows()
        for image, warp in zip(self._images, self._warps, strict=True):
            picture, warps = image._picture(), [warp or Warp(image.size, image.size)]
            rows += plan(picture, picture.orientation if image.exif else 1, image.background, warps, image._error)
        return rows


def lone_image(sample: Any) -> Image | None:
    """The picture of a view in which nothing else follows geometry."""
    if type(sample) is not View:
        return None
    spatial = [field for field in sample._fields.values() if isinstance(field, Spatial)]
    if len(spatial) != 1 or type(image := spatial[0]) is not Image:
        return None
    # A picture that took the place of another may be stored at another size than its canvas.
    size, pending = sample._size, image._pending
    is_on_its_canvas = (not size or size == image.size) and (not pending or pending.source == image._upright_size())
    return image if is_on_its_canvas else None


def have_alike_fields(one: View, other: View) -> bool:
    """Whether the names and types are the same, and in the same order."""
    ours, theirs = one._fields, other._fields
    return [*ours, *map(type, ours.values())] == [*theirs, *map(type, theirs.values())]


def gathered(views: Sequence[View]) -> View:
    """The columns of views that `have_alike_fields`, of which one is a `lone_image`."""
    columns: dict[str, Any] = {}
    for name, first in views[0]._fields.items():
        values = Rows([view._fields[name] for view in views])
        columns[name] = Images(values, [image._pending for image in values]) if type(first) is Image else values
    return View._of(columns, None)


def row_of(columns: Mapping[str, Any], row: int) -> Mapping[str, Any]:
    if type(columns) is View:
        return View._of({name: column[row] for name, column in columns._fields.items()}, None)
    return {name: column[row] if type(column) is Rows else column[row, ...] for name, column in columns.items()}
