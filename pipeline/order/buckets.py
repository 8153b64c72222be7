"""Which records may share a batch."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt

from viewgrain.core.arrays import Array

COLUMN = "buckets"
"""The catalog's column in which `vg.precompute` keeps them."""


class Buckets:
    """Numbers the distinct rows of `values`, which has an integer or a row of them for each record.

    Attributes:
        numbers: Each record's bucket.
        values: Each bucket's row.
        unknown: The records whose values are negative. They join the commonest bucket.
    """

    def __init__(self, values: npt.ArrayLike, records: int) -> None:
        given = np.asarray(values)
        if given.shape[:1] != (records,) or given.ndim > 2 or given.dtype.kind not in "biu" or not given.size:
            raise ValueError(
                f"buckets needs an integer or a row of them for each of the {records:,} records; "
                f"got {given.dtype} {given.shape}."
            )
        self.unknown = np.flatnonzero((given.reshape(records, -1) < 0).any(axis=1))
        if len(self.unknown) == records:
            raise ValueError("No record has a known bucket. For aspect buckets, each needs a readable `image`.")
        if len(self.unknown):
            known, given = Buckets(np.delete(given, self.unknown, 0), records - len(self.unknown)), given.copy()
            given[self.unknown] = known.values[np.bincount(known.numbers).argmax()]
        numbers = np.zeros(records, np.int64)
        for ranks in map(_ranks, given.reshape(records, -1).T):  # `np.unique(axis=0)` would take many times as long.
            numbers = _ranks(numbers * (ranks.max() + 1) + ranks)
        self.numbers: Array = numbers.astype(np.min_scalar_type(numbers.max()))
        self.values: Array = np.empty((int(numbers.max()) + 1, *given.shape[1:]), np.int64)
        self.values[numbers] = given

    def value(self, number: int) -> Any:
        row = self.values[number].tolist()
        return tuple(row) if isinstance(row, list) else row


def _ranks(values: Any) -> Array:
    return np.asarray(np.unique(values).searchsorted(values))
