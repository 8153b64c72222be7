"""The loop over a batch's rows. A loader replaces it, to stop between rows or to overlap their remote reads."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

_Result = TypeVar("_Result")
Loop = Callable[[Callable[..., Any], Iterable[tuple[Any, ...]]], list[Any]]


def in_turn(function: Callable[..., Any], rows: Iterable[tuple[Any, ...]]) -> list[Any]:
    return [function(*row) for row in rows]


loop = contextvars.ContextVar[Loop]("loop", default=in_turn)


def each(function: Callable[..., _Result], *columns: Iterable[Any]) -> list[_Result]:
    """Like `map`, for a function that may read files. The calls may run at the same time."""
    return loop.get()(function, zip(*columns, strict=True))
