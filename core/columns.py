"""Several rows of a batch held as columns, one per field, so that a step can process them at once.

A column is an array with a leading axis of rows, a `Rows` or an `Images`.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from viewgrain.core.arrays import Size
from viewgrain.core.fields.field import Field
from viewgrain.core.fields.image import Image
from viewgrain.core.following import is_tied
from viewgrain.core.names import coordinates_in
from viewgrain.core.nesting import SCALARS
from viewgrain.core.view import View
from viewgrain.core.warp import Warp


class Rows(list[Any]):
    """A column that is not stacked: a list with one value per row."""


class Images:
    """A column with one `Image` per row. Each has its own canvas and its own pending warp."""

    def __init__(self, images: Sequence[Image], warps: Sequence[Warp | None]) -> None:
        self._images, self._warps = images, warps

    def __getitem__(self, row: int) -> Image:
        return self._images[row].replace(pending=self._warps[row])

    def sizes(self) -> list[Size]:
        return [warp.size if warp else image.size for image, warp in zip(self._images, self._warps, strict=True)]

    def warped(self, warps: Iterable[Warp | None]) -> Images:
        """Returns the column with one more warp applied to each row. None leaves a row as it is."""
        pairs = zip(self._warps, warps, strict=True)
        return Images(self._images, [first.then(then) if first and then else first or then for first, then in pairs])

    def undrawn(self) -> Rows:
        rows = Rows()
        for image, warp in zip(self._images, self._warps, strict=True):
            rows += image.undrawn([warp or Warp(image.size, image.size)])
        return rows


def picture_name(sample: Any) -> str:
    """Returns the name of a view's `Image` if that is its only spatial field, or else ""."""
    if type(sample) is not View:
        return ""
    names = [name for name, field in sample.fields.items() if isinstance(field, Field)]
    return names[0] if len(names) == 1 and type(sample.fields[names[0]]) is Image else ""


def gathered(views: Sequence[View], name: str) -> View | None:
    """Returns one view of columns, made from views whose `picture_name` is `name`.

    Returns None if their fields differ in name or type, or if a picture is not stored at the size of its canvas.
    """
    fields = [view.fields for view in views]
    if len(set(map(tuple, fields))) > 1:
        return None
    columns = dict(zip(fields[0], map(Rows, zip(*(each.values() for each in fields), strict=True)), strict=True))
    if any(len(set(map(type, column))) > 1 for column in columns.values()):
        return None
    images = columns[name]
    for view, image in zip(views, images, strict=True):
        # A picture that replaced another can differ in size from the canvas.
        size, pending = view.known_size, image.pending
        if (size and size != image.size) or (pending and pending.source != image.upright_size()):
            return None
    return View.of(columns | {name: Images(images, [image.pending for image in images])})


def only_pictures_move(columns: Mapping[str, Any], name: str) -> bool:
    """Returns whether a warp of the `Images` column `name` concerns no other column. If not, each row decides."""
    coordinates = coordinates_in(tuple(columns))
    return not any(
        is_tied(other, value, size, other in coordinates)
        for other, column in columns.items()
        if type(column) is Rows and (type(column[0]) not in SCALARS or other in coordinates)
        for value, size in zip(column, columns[name].sizes(), strict=True)
    )


def row_of(columns: Mapping[str, Any], row: int) -> Mapping[str, Any]:
    if type(columns) is View:
        return View.of({name: column[row] for name, column in columns.fields.items()})
    return {name: column[row] if type(column) is Rows else column[row, ...] for name, column in columns.items()}
