"""The base class of orders, which map a stream's positions to record numbers."""

from __future__ import annotations

import abc
from typing import Any

from viewgrain.core.arrays import Array


class Order(abc.ABC):
    """A rule for `order=`. Subclasses are dataclasses, so that their fields enter the fingerprint."""

    @abc.abstractmethod
    def epoch_length(self, records: int) -> int:
        """Returns the length of an epoch over this many records. Raises if the order is for a different source."""

    @abc.abstractmethod
    def record_numbers(self, positions: Array, seed: int) -> Array:
        """Returns the record at each position of an endless stream: a pure function of the seed and the position."""

    def require_batch_size(self, batch_size: int) -> None:  # noqa: B027
        """Raises if the order was made for batches of another size."""

    def fetch_ahead(self, records: Any, positions: Array, seed: int) -> None:  # noqa: B027
        """Starts fetching the files of `records` that will be needed some time after these positions."""

    def records_per_batch(self, batch_size: int) -> int:
        """Returns how many records a batch of this size consumes, not counting copies."""
        return batch_size

    def for_copies(self, repeats: int) -> tuple[Order, int]:
        """Returns this order for batches in which each record fills `repeats` rows, and its number of lanes."""
        return self, 1

    def open_shards(self, rows: Array) -> int | None:
        """Returns how many shards these rows of a batch read at a time. None means all of them."""
        return None
