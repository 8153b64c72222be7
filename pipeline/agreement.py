"""Checks that all processes of a JAX job are about to load the same stream."""

from __future__ import annotations

import itertools
import json
import textwrap
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import xxhash
from jax.experimental import multihost_utils

from viewgrain.core.arrays import Array


def compare(facts: Mapping[str, Any]) -> None:
    """Raises on every host unless all pass the same facts.

    This is a collective operation: every process must call it, from the thread that runs its other computations.
    """
    text = json.dumps(facts, sort_keys=True).encode()
    everyone = _gathered(np.array([len(text), *_words(text)], np.uint32))
    if (everyone == everyone[0]).all():
        return

    texts = _gathered(np.frombuffer(text.ljust(everyone[:, 0].max()), np.uint8))
    hosts = [json.loads(row.tobytes()) for row in texts]
    odd = [number for number, host in enumerate(hosts) if host != hosts[0]]
    first, other = hosts[0], hosts[odd[0]]
    differences = [
        "{} is {} on host 0 and {} on host {}".format(key, *quoted(first.get(key), other.get(key)), odd[0])
        for key in first | other
        if first.get(key) != other.get(key)
    ]
    raise ValueError(
        f"{len(odd)} of {jax.process_count()} hosts would load another stream than host 0: {'; '.join(differences)}. "
        "Give every host the same data, seed and settings: each then takes its own rows. "
        "To load alone, pass shard=(0, 1)."
    )


def quoted(one: Any, other: Any) -> tuple[str, str]:
    """Returns two unequal values as text. Long ones start at their first difference, and are cut short."""
    if len(f"{one}{other}") <= 400:
        return str(one), str(other)
    words = str(one).split(), str(other).split()
    first = next((n for n, pair in enumerate(itertools.zip_longest(*words)) if pair[0] != pair[1]), 0)
    start = max(0, first - 1)
    one, other = (textwrap.shorten(" ".join(each[start:]), 100, placeholder=" ...") for each in words)
    return (f"... {one}", f"... {other}") if start else (one, other)


def _words(data: bytes) -> Array:
    return np.frombuffer(xxhash.xxh3_64_digest(data), "<u4")


def _gathered(values: Array) -> Array:
    with jax.transfer_guard("allow"):
        return np.asarray(multihost_utils.process_allgather(values))
