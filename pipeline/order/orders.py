"""Which record each position of a stream takes."""

from __future__ import annotations

import abc
from typing import Any

from viewgrain.core.arrays import Array


class Order(abc.ABC):
    """A rule for `order=`. As a dataclass, its settings enter the fingerprint."""

    @abc.abstractmethod
    def epoch_length(self, records: int) -> int:
        """The positions in one epoch of a source of that length. Raises if the order is not for it."""

    @abc.abstractmethod
    def record_numbers(self, positions: Array, seed: int) -> Array:
        """The record at each position of an endless stream: a pure function of the seed and that position."""

    def require_batch_size(self, batch_size: int) -> None:  # noqa: B027
        """Raises if the order was made for batches of another size."""

    def fetch_ahead(self, records: Any, positions: Array, seed: int) -> None:  # noqa: B027
        """Starts to fetch the files of `records` that will be wanted some time after these positions."""

    def advance(self, batch_size: int) -> int:
        """How many records a batch of this size takes."""
        return batch_size

    def narrowed(self, repeats: int) -> tuple[Order, int]:
        """This order for batches in which each record takes `repeats` rows, and the equal parts of such a batch."""
        return self, 1

    def open_shards(self, rows: Array) -> int | None:
        """How many shards these rows of a batch draw from at a time. None is all of them."""
        return None
