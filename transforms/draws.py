"""Random draws for the transforms, built on `Generator.random` alone.

NumPy may change its other distributions between releases, and that would change the stream.
"""

from __future__ import annotations

import statistics

import numpy as np

from viewgrain.core.arrays import Array

normal_quantile = statistics.NormalDist().inv_cdf


def integer_up_to(most: int, rng: np.random.Generator) -> int:
    """Draws an integer from 0 to `most`, inclusive."""
    return int(rng.random() * (most + 1))


def uniform(bounds: tuple[float, float], rng: np.random.Generator) -> float:
    return bounds[0] + (bounds[1] - bounds[0]) * rng.random()


def log_uniform(bounds: tuple[float, float], rng: np.random.Generator) -> float:
    return float(bounds[0] * (bounds[1] / bounds[0]) ** rng.random())


def permutation(count: int, rng: np.random.Generator) -> Array:
    return np.argsort(rng.random(count))
