"""Plain arrays that depend on their view's canvas, in units of their own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.warp import Warp

Follow: TypeAlias = Callable[[Warp], Array]


class Tied(np.ndarray[Any, Any]):
    """An array like any other, except to geometric steps. `Render` makes it plain again.

    Attributes:
        follow: Gives the values after a warp of the canvas that they were tied to. None means that they were computed
            from the whole picture, as a latent is, so that only a resize keeps them true.
    """

    follow: Follow | None = None
    _moved: Warp | None = None

    @property
    def can_follow(self) -> bool:
        return self.follow not in (None, stranded)

    def warped(self, warp: Warp) -> Tied:
        assert self.follow is not None
        whole = self._moved.then(warp) if self._moved else warp
        moved = tied(self.follow(whole).astype(self.dtype, copy=False), self.follow)
        moved._moved = whole
        return moved

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        """Makes the results of arithmetic plain."""
        plain = np.asarray(array)
        return plain if plain.ndim else plain[()]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _unpickled, (np.asarray(self), vars(self))


def stranded(warp: Warp) -> Array:
    """Takes the place of a `follow` that could not be stored. Geometric steps refuse such an array."""
    raise NotImplementedError


def tied(values: Array, follow: Follow | None = None) -> Tied:
    array = np.asarray(values).view(Tied)
    array.follow = follow
    return array


def _unpickled(values: Array, state: dict[str, Any]) -> Tied:
    array = values.view(Tied)
    vars(array).update(state)
    return array
