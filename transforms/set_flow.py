"""Keeps flow true in a set of views, where it joins each record to the next."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.fields.flow import Flow
from viewgrain.core.fields.points import Points
from viewgrain.core.long_flow import blanked, direction
from viewgrain.core.view import View

_MARKS, _UNMOVED = "marks of EachView", Points([[0, 0], [1, 0], [0, 1]])


def flows_of(view: Any) -> list[str]:
    return [name for name, field in view.fields.items() if type(field) is Flow] if isinstance(view, View) else []


class SetFlow:
    """Watches the views of one set through the steps of `EachView`, in the set's order."""

    def __init__(self, views: Sequence[Mapping[str, Any]]) -> None:
        self._numbers: list[Any] = [view.get("index") for view in views]
        self._moves: list[list[Array]] = []
        self._served: list[str] = []
        self._unjoined: list[str] = []

    def _is_joined(self, place: int, sign: int) -> bool:
        """Returns whether a view's flow ends in its neighbour. That of the last view does if all the others' do.

        Views without record numbers of their own were put together by the user, and are taken on trust.
        """
        numbers = self._numbers
        if not all(isinstance(number, int | np.integer) for number in numbers) or len(set(numbers)) == 1:
            return True
        if 0 <= place + sign < len(numbers):
            return bool(numbers[place + sign] - numbers[place] == sign)
        return all(b - a == 1 for a, b in itertools.pairwise(numbers))

    def through(self, view: Any, steps: Sequence[Callable[[Any], Any]], output: Collection[str] | None) -> Any:
        """Applies the steps before `Render` to the next view, and notes how each moves the canvas."""
        place, moves = len(self._moves), []
        stray = [name for name in flows_of(view) if not self._is_joined(place, direction(name))]
        for name in [name for name in stray if f"{name}_valid" in view]:
            view = blanked(view, name)
            stray.remove(name)
        for step in steps:
            view, marks = _unmarked(step(view.amended(**{_MARKS: _UNMOVED}) if isinstance(view, View) else view))
            moves.append(marks.xy)
        served = [name for name in flows_of(view) if output is None or name in output]
        self._moves.append(moves)
        self._served += served
        self._unjoined += served if stray else []
        return view

    def verify(self) -> None:
        if self._unjoined:
            raise ValueError(
                f"{self._unjoined[0]!r} joins adjacent records, and this set has the records {self._numbers}. "
                "Choose consecutive views, or drop that field with Select."
            )
        if self._served and len(self._moves) > 1 and not np.allclose(self._moves, self._moves[0]):
            raise ValueError(
                f"The views of this set are cropped, resized or flipped differently, so {self._served[0]!r} does not "
                "join them. Give EachView shared=True and views of one size, or drop that field with Select."
            )


def _unmarked(sample: Any) -> tuple[Any, Points]:
    """Returns a sample without its marks, and the marks. A step that dropped them did not move the canvas."""
    if not (isinstance(sample, Mapping) and _MARKS in sample):
        return sample, _UNMOVED
    fields = dict(sample.fields if isinstance(sample, View) else sample)
    marks = fields.pop(_MARKS)
    unmarked = View.of(fields, sample.known_size) if isinstance(sample, View) else fields
    return unmarked, marks if isinstance(marks, Points) else _UNMOVED
