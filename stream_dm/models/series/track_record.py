"""How forecasts at one horizon have turned out, which gives the smoothers' weights and the band's width."""

import math

import numpy as np

from stream_dm.columns import Array
from stream_dm.jit import inline
from stream_dm.models.series.smoothers import LAST_VALUE, LEVEL_GAINS, SLOPE_GAINS, SMOOTHERS

JUDGED, _COMPARED, _SCALE, _WIDENING, _LOSSES = range(5)
TRACK_CELLS = _LOSSES + SMOOTHERS
ENOUGH = 8
"""The errors that a band needs."""

_MISS_RATE = 0.05
_NORMAL_WIDTH = 2.46  # of a 95 % band, in mean absolute errors
_LOSS_GAIN, _SCALE_GAIN, _WIDENING_GAIN = 0.01, 0.04, 0.05
_TINY = 1e-150


@inline
def weigh(track: Array, weights: Array) -> None:
    """A smoother's weight falls with the 32nd power of its mean absolute error, or the 8th while evidence is thin."""
    least, total = np.inf, 0.0
    for k in range(SMOOTHERS):
        least = min(least, track[_LOSSES + k])
    thin = track[_COMPARED] < 2 * ENOUGH
    for k in range(SMOOTHERS):
        ratio = (least + _TINY) / (track[_LOSSES + k] + _TINY)
        weight = max(ratio, 0.01) ** 8
        weights[k] = (weight if thin else weight**4) * (ratio > 0.3)
    for k in range(SMOOTHERS):
        total += weights[k]
    share = 1 / total
    for k in range(SMOOTHERS):
        weights[k] *= share


@inline
def blend(weights: Array, values: Array) -> float:
    """Exact when the values are equal. They are measured from that of the smoother which recovers soonest."""
    base, total = values[LAST_VALUE], 0.0
    for k in range(SMOOTHERS):
        total += weights[k] * (values[k] - base)
    return float(base + total)


@inline
def error_growth(weights: Array, steps: float) -> float:
    """The error that far ahead over that of one step, for Holt's method with the blend's gains."""
    if steps <= 1:
        return 1.0
    level, slope = blend(weights, LEVEL_GAINS), blend(weights, SLOPE_GAINS)
    return math.sqrt(1 + (steps - 1) * (level**2 + level * slope * steps + slope**2 * steps * (2 * steps - 1) / 6))


@inline
def half_width(track: Array) -> float:
    """Of the band, before `error_growth`. NaN until there are enough errors."""
    if track[JUDGED] < ENOUGH:
        return np.nan
    return float(track[_SCALE] * _NORMAL_WIDTH * (1 + track[_WIDENING]) * (1 + 2 / track[JUDGED]))


@inline
def judge(track: Array, forecasts: Array, blended: float, growth: float, width: float, value: float) -> None:
    """Learns from a forecast whose band reached `width` to each side.

    A miss widens later bands and a hit narrows them, which holds the miss rate whatever the errors' distribution.
    """
    error, shrink = abs(value - blended), 1 / growth
    if width == width:
        factor = (1 + track[_WIDENING]) * (1 + _WIDENING_GAIN * ((error > width) - _MISS_RATE))
        track[_WIDENING] = min(max(factor, 0.6), 10.0) - 1
    track[JUDGED] += 1
    track[_COMPARED] += 1
    track[_SCALE] += max(1 / track[JUDGED], _SCALE_GAIN) * (error * shrink - track[_SCALE]) + _TINY
    track[_SCALE] -= _TINY
    gain = max(1 / track[_COMPARED], _LOSS_GAIN)
    for k in range(SMOOTHERS):
        track[_LOSSES + k] += gain * (abs(value - forecasts[k]) * shrink + _TINY - track[_LOSSES + k])


@inline
def reopen(track: Array) -> None:
    """Makes the errors so far count for little, once the smoothers have changed."""
    track[_COMPARED] = min(track[_COMPARED], 1.0)
    track[JUDGED] = min(track[JUDGED], ENOUGH)
