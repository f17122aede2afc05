"""Turns any measure of strangeness into a surprise: minus the log of the chance of a value at least as large.

A ladder holds some of the values seen, each with its rank from the top, spaced evenly in log rank. Within it the
chance is the rank's share, whatever the distribution. Above it the chance follows a tail fitted to the top rungs,
which may be anything from a power law to lighter than Gaussian.
"""

import math

from stream_dm.columns import Array
from stream_dm.jit import inline, kernel

# The rungs rise in value and fall in rank. The first is zero, and its rank counts what lay above zero, plus one.
SEEN, _TOP, _VALUE, _RANK = range(4)
POSITIVE = _RANK
_RUNGS = 28
LADDER_CELLS = _VALUE + 2 * (_RUNGS + 1)

ENOUGH = 32
"""The values that a ladder needs before it is asked."""
CLEAR = 13.8
"""The surprise of one row in a million."""
MAX_SURPRISE = 200.0
_MEMORY = 20_000
_FITTED_SHARE, _FITTED_ROWS = 0.3, 300.0
# The tail is exponential in value ** power: 0 stands for the logarithm, and 2 is Gaussian.
_POWERS = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0)
_PRIOR_POWER, _PRIOR_SPREAD = 1.0, 1.5
_SHIFT = 0.05


@inline
def highest(ladder: Array) -> float:
    return float(ladder[_VALUE + int(ladder[_TOP])])


@inline
def _rung_below(ladder: Array, value: float) -> int:
    at, top = 0, int(ladder[_TOP])
    while at < top and ladder[_VALUE + at + 2] <= value:
        at += 2
    return at


@inline
def _share_of_gap(ladder: Array, at: int, value: float) -> float:
    """From 1 at this rung to 0 at the next."""
    return float((ladder[_VALUE + at + 2] - value) / (ladder[_VALUE + at + 2] - ladder[_VALUE + at]))


@kernel
def chance(ladder: Array, value: float, span: float) -> float:
    """`span` is how many successive values are worth one independent value."""
    if value <= 0:
        return 1.0
    at = _rung_below(ladder, value)
    rank, beyond = ladder[_RANK + at], 1.0
    if at < ladder[_TOP]:
        above = ladder[_RANK + at + 2]
        rank = above + (rank - above) * _share_of_gap(ladder, at, value)
    elif at == 0:
        return 0.0
    elif value > ladder[_VALUE + at]:
        beyond = _chance_beyond(ladder, value, span)
    return float(beyond * (rank + span - 1) / (ladder[SEEN] + span))


@inline
def _bent(ratio: float, power: float) -> float:
    logarithm = math.log(ratio + _SHIFT)
    return math.exp(power * logarithm) / power if power else logarithm


@kernel
def _fit(ladder: Array, power: float) -> tuple[float, float, float]:
    """The rows fitted, the sum of their excesses, and the log likelihood that those are exponential."""
    at, unit = int(ladder[_TOP]), highest(ladder)
    limit = min(_FITTED_SHARE * ladder[SEEN], _FITTED_ROWS)
    rows, excess, likelihood, upper = 0.0, 0.0, 0.0, _bent(1.0, power)
    while at > 0 and (rows < limit or rows == 0):
        lower, rank = _bent(ladder[_VALUE + at - 2] / unit, power), ladder[_RANK + at]
        between, gap = max(ladder[_RANK + at - 2] - rank, 1e-3), max(upper - lower, 1e-12)
        rows += between
        excess += gap * (rank + max(between - 1, 0.0) / 2)
        likelihood += between * math.log(gap)
        at, upper = at - 2, lower
    return rows, excess, likelihood - rows * math.log(excess)


@kernel
def _chance_beyond(ladder: Array, value: float, span: float) -> float:
    """The chance of reaching `value`, for a value that passes the top rung."""
    best, total, mixed, ratio = -math.inf, 0.0, 0.0, min(value / highest(ladder), 1e30)
    for power in _POWERS:
        rows, excess, likelihood = _fit(ladder, power)
        step = (_bent(ratio, power) - _bent(1.0, power)) * rows / excess
        # Lomax and not exponential, because the scale is itself an estimate.
        freedom = 2 + rows / span
        beyond = math.exp(-freedom * math.log1p(step / freedom) / 2)
        belief = likelihood / span - 0.5 * ((power - _PRIOR_POWER) / _PRIOR_SPREAD) ** 2
        keep, weight = math.exp(min(best - belief, 0.0)), math.exp(min(belief - best, 0.0))
        best, total, mixed = max(best, belief), total * keep + weight, mixed * keep + weight * beyond
    # Averaging square roots keeps a barely credible heavy tail from excusing every fault.
    return (mixed / total) ** 2


@kernel
def add_to_ladder(ladder: Array, value: float) -> None:
    if ladder[SEEN] == 0:
        ladder[_RANK] = 1
    ladder[SEEN] += 1
    if value > 0:
        at, top = _rung_below(ladder, value), int(ladder[_TOP])
        rank, above = ladder[_RANK + at], ladder[_RANK + at + 2] if at < top else 0.0
        for lower in range(0, at + 2, 2):
            ladder[_RANK + lower] += 1
        if value > ladder[_VALUE + at] and rank + 1 > 1.7 * above:
            between = max(rank - 1 - above, 0.0) * _share_of_gap(ladder, at, value) if at < top else 0.0
            _insert(ladder, at + 2, value, above + between + 1)
    if ladder[SEEN] >= _MEMORY:
        _fade(ladder)


@inline
def _insert(ladder: Array, at: int, value: float, rank: float) -> None:
    top = int(ladder[_TOP]) + 2
    for cell in range(_RANK + top, _RANK + at, -1):
        ladder[cell] = ladder[cell - 2]
    ladder[_VALUE + at], ladder[_RANK + at] = value, rank
    if top == 2 * _RUNGS:
        spare, least = 2, math.inf
        for rung in range(2, top, 2):
            gap = ladder[_RANK + rung - 2] / ladder[_RANK + rung + 2]
            if gap < least:
                spare, least = rung, gap
        for cell in range(_VALUE + spare, _VALUE + top):
            ladder[cell] = ladder[cell + 2]
        top -= 2
    ladder[_TOP] = top


@inline
def _fade(ladder: Array) -> None:
    ladder[SEEN] *= 0.75
    for at in range(int(ladder[_TOP]), -2, -2):
        ladder[_RANK + at] *= 0.75
        if at and ladder[_RANK + at] < 0.5:
            ladder[_TOP] = at - 2


@kernel
def is_next_step(ladder: Array, value: float) -> bool:
    """Whether a value is no further above the top than two rungs are apart, as a coarse sensor's next reading is."""
    widest = 0.0
    for at in range(0, int(ladder[_TOP]), 2):
        if ladder[_RANK + at + 2] >= 4:
            widest = max(widest, ladder[_VALUE + at + 2] - ladder[_VALUE + at])
    return bool(value <= highest(ladder) + 1.5 * widest)


@inline
def surprise_of(probability: float) -> float:
    return min(-math.log(min(max(probability, 1e-300), 1.0)), MAX_SURPRISE)


@kernel
def anchored_surprise(ladder: Array, value: float, share: float, slope: float) -> float:
    """For a value whose tail is known to be exponential: the ladder up to its top `share`, and `slope` from there."""
    at, least = 0, max(share * ladder[SEEN], 4.0)
    while at < ladder[_TOP] and ladder[_RANK + at + 2] >= least:
        at += 2
    anchor = ladder[_VALUE + at]
    if value <= anchor:
        return surprise_of(chance(ladder, value, 1.0))
    return surprise_of(ladder[_RANK + at] / (ladder[SEEN] + 1)) + slope * float(value - anchor)
