"""The hashes that fingerprints are made of."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np
import xxhash

from viewgrain.core.arrays import Array

_ROWS_AT_ONCE = 2**18


def batches_of_rows(length: int) -> Iterator[Array]:
    """Yields the numbers below `length` in pieces, so that no column of a large dataset is held whole."""
    return (np.arange(first, min(first + _ROWS_AT_ONCE, length)) for first in range(0, length, _ROWS_AT_ONCE))


def of_texts(texts: Iterable[str]) -> Array:
    """Returns a uint64 hash of each text."""
    return np.fromiter((xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass")) for text in texts), np.uint64)


def of_arrays(arrays: Iterable[Array]) -> str:
    """Returns one hash of the arrays' bytes, end to end."""
    digest = xxhash.xxh3_64()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
