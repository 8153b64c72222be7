"""Which record each position of a stream takes."""

from __future__ import annotations

import abc

from viewgrain.core.arrays import Array


class Order(abc.ABC):
    """A rule for `order=`. As a dataclass, its settings enter the fingerprint."""

    @abc.abstractmethod
    def epoch_length(self, records: int) -> int:
        """The positions in one epoch of a source of that length. Raises if the order is not for it."""

    @abc.abstractmethod
    def record_numbers(self, positions: Array, seed: int) -> Array:
        """The record at each position of an endless stream: a pure function of the seed and that position."""
