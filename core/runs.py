"""A long list of record numbers in little memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from viewgrain.core.arrays import Array


class Runs:
    """A sequence of record numbers, stored as runs of consecutive ones. It is indexed like an array."""

    def __init__(self, starts: npt.ArrayLike, lengths: npt.ArrayLike) -> None:
        self._firsts = np.cumsum(np.append(0, lengths), dtype=np.int64)
        self._shifts = np.asarray(starts, np.int64) - self._firsts[:-1]

    @classmethod
    def of(cls, numbers: Array) -> Runs:
        firsts = np.flatnonzero(np.diff(numbers, prepend=-2) != 1)
        return cls(numbers[firsts], np.diff(firsts, append=len(numbers)))

    @classmethod
    def of_spans(cls, spans: Sequence[range]) -> Runs:
        return cls([span.start for span in spans], list(map(len, spans)))

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def __getitem__(self, places: Any) -> Any:
        return places + self._shifts[self._firsts.searchsorted(places, "right") - 1]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[np.arange(len(self))], dtype)
