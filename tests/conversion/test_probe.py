"""The same function is accepted, whatever its noise, and no other."""

import ml_dtypes
import numpy as np
import pytest

from viewgrain.conversion.probe import Probe

VALUES = np.random.default_rng(0).normal(size=(12, 8, 8, 4)).astype(np.float32) * np.float32([1, 1, 1e-3, 1e3])
SMALL = VALUES[:, 0].reshape(12, 32)


def with_value(array, value):
    changed = array.copy()
    changed.flat[202] = value
    return changed


def noisy(values, rng, level):
    return values * (1 + level * rng.standard_normal(values.shape, np.float32))


def half(values):
    return values.astype(ml_dtypes.bfloat16)


def is_accepted(earlier, now, seed=0):
    rng = np.random.default_rng(seed)
    stored = {"x": earlier(rng)}
    return Probe(lambda: {"x": now(rng)}, {"x": now(rng)}).differing(stored) is None


SAME = {
    "exact, with NaN": lambda rng: with_value(VALUES, np.nan),
    "slight noise": lambda rng: noisy(VALUES, rng, 1e-4),
    "slight noise, few values": lambda rng: noisy(SMALL, rng, 1e-4),
    "slight noise, with infinity": lambda rng: with_value(noisy(VALUES, rng, 1e-4), np.inf),
    "one number a row": lambda rng: noisy(SMALL[:, 0], rng, 0.1),
    "a sampled latent": lambda rng: VALUES + np.exp(VALUES[..., :1]) * rng.standard_normal(VALUES.shape, np.float32),
    "one draw for all": lambda rng: VALUES * np.float32(1 + rng.normal() / 100),
    "bfloat16": lambda rng: half(noisy(VALUES, rng, 1e-4)),
    "dropout": lambda rng: SMALL * (rng.random(SMALL.shape) > 0.1),
    "codes near a tie": lambda rng: (VALUES[..., :2] + rng.normal(size=(12, 8, 8, 2)) / 100).argmax(-1),
}


@pytest.mark.parametrize("name", SAME)
def test_another_run_of_the_same_function_is_accepted(name):
    assert all(is_accepted(SAME[name], SAME[name], seed) for seed in range(100))


@pytest.mark.parametrize("cast", [np.asarray, half])
def test_rounding_that_only_another_process_shows_is_accepted(cast):
    assert is_accepted(lambda rng: cast(noisy(VALUES, rng, 1e-7)), lambda rng: cast(VALUES))


OTHER = {
    "a hundredth of a percent": (lambda rng: VALUES, lambda rng: VALUES * np.float32(1.0001)),
    "less than a step of bfloat16": (lambda rng: half(VALUES), lambda rng: half(VALUES * 1.002)),
    "one value of a small channel": (lambda rng: VALUES, lambda rng: with_value(VALUES, VALUES.flat[202] + 1e-5)),
    "one value beside noise": (SAME["slight noise"], lambda rng: with_value(noisy(VALUES, rng, 1e-4), 0.01)),
    "a scale below the noise": (lambda rng: noisy(VALUES, rng, 0.02), lambda rng: noisy(VALUES, rng, 0.02) * 1.015),
    "less noise than before": (lambda rng: noisy(VALUES, rng, 3e-4), SAME["slight noise"]),
    "NaN for 0": (lambda rng: with_value(VALUES, 0), lambda rng: with_value(VALUES, np.nan)),
    "infinity for NaN": (lambda rng: with_value(VALUES, np.nan), lambda rng: with_value(VALUES, np.inf)),
    "one large integer": (lambda rng: np.full(300, 2**60), lambda rng: with_value(np.full(300, 2**60), 2**60 + 1)),
    "one bool": (lambda rng: np.zeros(300, bool), lambda rng: with_value(np.zeros(300, bool), True)),
    "another dtype": (lambda rng: VALUES, lambda rng: VALUES.astype(float)),
}


@pytest.mark.parametrize("name", OTHER)
def test_another_function_is_not(name):
    assert not any(is_accepted(*OTHER[name], seed) for seed in range(10))
