"""Tells whether earlier results came from the function at hand, allowing only for the noise between its own runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from viewgrain.core.arrays import Array, is_bfloat16, is_float

Results = Mapping[str, Array]

# Another process may add float32 numbers in another order, which no run in this one shows.
_ROUNDING = 16 * float(np.finfo(np.float32).eps)
# That also tips a few 16-bit results over to the next value.
_MOST_TIPPED = 0.01
# One more run of the same function very seldom falls this many widths outside the range of this many runs.
_MARGIN, _MOST_RUNS = 4, 16


class Probe:
    """A function's results on a few batches. `run` computes them, and is called again only to measure their noise."""

    def __init__(self, run: Callable[[], Results], results: Results) -> None:
        self._run, self.results = run, results
        self._noise: list[dict[str, _Gap]] = []

    def of_rows(self, rows: Array) -> Probe:
        def taken(results: Results) -> Results:
            return {name: array[rows] for name, array in results.items()}

        return Probe(lambda: taken(self._run()), taken(self.results))

    def differing(self, earlier: Results) -> str | None:
        """Returns the name of a field that this function would not have given as in `earlier`, if there is one."""
        for name in {**self.results, **earlier}:
            ours, theirs = self.results.get(name), earlier.get(name)
            if ours is None or theirs is None or (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
                return name
            if ours.tobytes() != theirs.tobytes() and not self._explains(name, _gap(ours, theirs)):
                return name
        return None

    def _explains(self, name: str, gap: _Gap) -> bool:
        """Runs the function again until its own noise covers the gap, or it is clear that it does not."""
        while not (gap.is_rounding or gap.is_like([noise[name] for noise in self._noise])):
            if len(self._noise) == _MOST_RUNS:
                return False
            self._noise.append({key: _gap(self.results[key], each) for key, each in self._run().items() if each.size})
        return True


class _Gap(NamedTuple):
    """How one run differs from another in a field."""

    is_rounding: bool
    largest: Array
    """The largest difference in each channel, beyond rounding. It shows a change in a few values."""
    overall: Array
    """Averages over the field. They show a change in many values that is smaller than the noise of each."""

    def is_like(self, noise: list[_Gap]) -> bool:
        if not noise:
            return False
        largest, overall = np.array([each.largest for each in noise]), np.array([each.overall for each in noise])
        highest = largest.max(axis=0)
        width = np.maximum(np.ptp(largest, axis=0), highest / 2)  # Sparse noise may repeat one largest difference.
        slack = _MARGIN * np.ptp(overall, axis=0) + _ROUNDING
        return bool(
            (self.largest <= highest + _MARGIN * width).all()
            and (overall.min(axis=0) - slack <= self.overall).all()
            and (self.overall <= overall.max(axis=0) + slack).all()
        )


def _gap(array: Array, other: Array) -> _Gap:
    """Measures in units of each channel's typical size, so that a channel of large values does not hide another."""
    dtype = array.dtype
    channels = array.shape[-1] if is_float(dtype) and array.ndim > 1 else 1
    ours, theirs = (each.reshape(-1, channels).astype(float) for each in (array, other))
    finite = np.isfinite(ours) & np.isfinite(theirs)
    differs = (array != other).reshape(ours.shape) & ~(np.isnan(ours) & np.isnan(theirs))
    ours[~np.isfinite(ours)] = 0
    size = np.abs(ours).mean(axis=0)
    size[size == 0] = 1
    change = np.where(finite, theirs - ours, 0) / size
    ours /= size

    step = 2.0**-7 if is_bfloat16(dtype) else 2.0**-10 if dtype == np.float16 else 0
    rounding = (step + _ROUNDING) * np.abs(ours) + _ROUNDING if is_float(dtype) else 0
    largest = (np.abs(change) - rounding).max(axis=0, initial=0)
    unlike = np.count_nonzero(differs & ~finite if is_float(dtype) else differs)  # No distance measures these.
    tipped = np.count_nonzero(differs) if step else 0
    is_rounding = not (largest.any() or unlike) and tipped <= max(1, _MOST_TIPPED * ours.size)
    overall = np.sqrt(np.mean(change**2)), change.mean(), np.mean(change * np.sign(ours)), unlike
    return _Gap(bool(is_rounding), largest, np.array(overall))
