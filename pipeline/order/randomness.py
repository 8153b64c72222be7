"""Stateless randomness: every order and draw is a function of the seed and a position.

Saved iterator states rely on these functions never changing. Tests pin their values.
"""

from __future__ import annotations

import functools
import hashlib
import math
from typing import Any

import numpy as np
from numpy.random import PCG64, Generator
from numpy.random.bit_generator import ISpawnableSeedSequence

from viewgrain.core.arrays import Array

_WORD = 2**64 - 1
_ROUNDS = 6
# Epochs up to this length use a table, since a Feistel network on a few bits reaches too few permutations.
_TABLE_LENGTH = 4096
_MOST_SHIFTS = 2**14


def _digest(*parts: int | str) -> bytes:
    return hashlib.blake2b(repr(parts).encode()).digest()


class _Seed(ISpawnableSeedSequence):
    """Seeds a generator from a hash, several times faster than `SeedSequence` does."""

    def __init__(self, *parts: int | str) -> None:
        self._parts, self._spawned = parts, 0

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Array:
        words = np.frombuffer(bytearray(_digest(*self._parts)), dtype, n_words)
        return words if np.little_endian else words.byteswap()

    def spawn(self, n_children: int) -> list[Any]:
        self._spawned += n_children
        return [_Seed(*self._parts, child) for child in range(self._spawned - n_children, self._spawned)]


def generator(seed: int, position: int, name: str) -> Generator:
    return Generator(PCG64(_Seed(seed, position, name)))  # type: ignore[arg-type]


def derived_seed(seed: int, position: int, name: str) -> int:
    return int.from_bytes(_digest(seed, position, name)[:8], "little")


def _scramble(x: Any) -> Any:
    """Applies SplitMix64's finaliser to a Python integer or a uint64 array."""
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _WORD
    x = (x ^ x >> 27) * 0x94D049BB133111EB & _WORD
    return x ^ x >> 31


@functools.lru_cache(maxsize=64)
def _keys(seed: int, epoch: int) -> list[int]:
    keys: list[int] = np.frombuffer(_digest(seed, epoch, "order"), "<u8", _ROUNDS).tolist()
    return keys


@functools.lru_cache(maxsize=64)
def _table(length: int, seed: int, epoch: int) -> Array:
    first, second = _keys(seed, epoch)[:2]
    return np.argsort(_scramble(_scramble(np.arange(length, dtype=np.uint64) ^ first) ^ second))


def _sides(length: int) -> tuple[int, int]:
    """Returns the rows and columns of a near-square grid that is just large enough to hold `length` items."""
    rows = math.isqrt(length - 1) + 1
    return rows, -(-length // rows)


def _shift(place: Any, key: int, side: int) -> Any:
    return _scramble(place ^ key) % side


@functools.lru_cache(maxsize=64)
def _shifts(key: int, places: int, side: int) -> Array:
    return np.asarray(_shift(np.arange(places, dtype=np.uint64), key, side))


def _feistel(x: Any, length: int, keys: list[int]) -> Any:
    """Permutes the cells of the grid. For an array, each round's shifts are looked up, unless there are very many."""
    rows, columns = _sides(length)
    row, column = divmod(x, columns)
    is_tabled = isinstance(x, np.ndarray) and rows <= _MOST_SHIFTS
    for row_key, column_key in zip(keys[::2], keys[1::2], strict=True):
        row = (row + (_shifts(row_key, columns, rows)[column] if is_tabled else _shift(column, row_key, rows))) % rows
        shift = _shifts(column_key, rows, columns)[row] if is_tabled else _shift(row, column_key, columns)
        column = (column + shift) % columns
    return row * columns + column


def shuffled(position: int, length: int, seed: int) -> int:
    """Returns the item at `position` in endless epochs, each a new permutation of `range(length)`."""
    epoch, item = divmod(position, length)
    if length <= _TABLE_LENGTH:
        return int(_table(length, seed, epoch)[item])
    return _walked(item, length, _keys(seed, epoch))


def _walked(item: int, length: int, keys: list[int]) -> int:
    while (item := _feistel(item, length, keys)) >= length:
        pass  # Cycle walking: permuting again until the result is in range keeps it a bijection.
    return item


def shuffled_many(positions: Array, length: int, seed: int) -> Array:
    """Returns `shuffled` of each position."""
    epochs, items = np.divmod(positions, length)
    for epoch in np.unique(epochs).tolist():
        chosen = np.flatnonzero(epochs == epoch)
        if length <= _TABLE_LENGTH:
            items[chosen] = _table(length, seed, epoch)[items[chosen]]
            continue
        items[chosen] = _feistel(items[chosen].astype(np.uint64), length, _keys(seed, epoch))
        for row in chosen[items[chosen] >= length].tolist():  # There are few, so plain Python beats NumPy.
            items[row] = _walked(items.item(row), length, _keys(seed, epoch))
    return np.asarray(items)
