"""The views that `anomaly` takes of one feature: range, steps, level, noise, flatness and seasons."""

import math

from stream_dm.columns import Array
from stream_dm.jit import inline, kernel
from stream_dm.models.outliers.seasons import (
    CYCLE_CELLS,
    add_to_cycle,
    add_to_profile,
    cycle_expects,
    profile_cells,
    profile_expects,
    ticks_since,
)
from stream_dm.models.outliers.standard import SETTLED
from stream_dm.models.outliers.tail import ENOUGH, POSITIVE, highest
from stream_dm.models.outliers.views import ladder_of, learn_views, panel_cells, smooth, weigh_views
from stream_dm.options import DAY

# The views. A number in a name is the rows over which the view is smoothed.
_HIGH, _LOW, _STEP, _FLAT, _DAY, _CYCLE = range(6)
_LEVEL_4, _LEVEL_16, _LEVEL_64, _NOISE_8, _NOISE_32, _DAY_4, _DAY_16, _WEEK_4, _CYCLE_8 = range(6, 15)
SERIES_SPANS = (1.0,) * 6 + (2.0, 8.0, 32.0, 4.0, 16.0, 2.0, 8.0, 2.0, 4.0)

# The recent past: a cell for each view that needs one. `_HIGH` has the last reading, and `_STEP` the same tamed.
RECENT_CELLS = len(SERIES_SPANS)

# What is learned. Readings are kept as differences from the first, which keeps their precision.
_ROWS, _ORIGIN, _MEAN, _MEAN_STEP, _REPEATS, _PANEL = range(6)
_DAY_BINS, _WEEK_BINS = 48, 168
_DAYS = _PANEL + panel_cells(SERIES_SPANS)
_WEEKS = _DAYS + profile_cells(_DAY_BINS)
_CYCLES = _WEEKS + profile_cells(_WEEK_BINS)
SERIES_CELLS = _CYCLES + CYCLE_CELLS

_MEMORY = 2000
# How far past its range, in ranges, a reading may pull what is remembered.
_FURTHEST_PULL = 2.0
_NOISE_FLOOR = 0.02


@kernel
def observe_series(
    state: Array,
    recent: Array,
    reading: float,
    time: int,
    timed: bool,
    learn: bool,
    spans: Array,
    values: Array,
    surprises: Array,
) -> None:
    """Fills `surprises`, and moves `recent` on. Unless `timed`, `time` counts rows."""
    if state[_ROWS] == 0 and learn:
        state[_ORIGIN] = reading
    panel, days, weeks, cycle = state[_PANEL:], state[_DAYS:], state[_WEEKS:], state[_CYCLES:]
    value, rows = reading - state[_ORIGIN], state[_ROWS] + 1
    tamed = _tamed(state, value)
    step = abs(tamed - recent[_STEP])
    _plain_views(state, recent, value, tamed, values)

    day, week = time // (DAY // _DAY_BINS) % _DAY_BINS, time // (7 * DAY // _WEEK_BINS) % _WEEK_BINS
    ahead = ticks_since(cycle, time)
    daily, cyclic = profile_expects(days, day), cycle_expects(cycle, ahead)
    values[_DAY], values[_CYCLE] = abs(value - daily), abs(value - cyclic)
    values[_DAY_4] = abs(smooth(recent, _DAY_4, tamed - daily, 4.0))
    values[_DAY_16] = abs(smooth(recent, _DAY_16, tamed - daily, 16.0))
    values[_WEEK_4] = abs(smooth(recent, _WEEK_4, tamed - profile_expects(weeks, week), 4.0))
    values[_CYCLE_8] = smooth(recent, _CYCLE_8, abs(tamed - cyclic), 8.0)

    weigh_views(panel, spans, values, surprises)
    _doubt_thin_ladders(state, values, surprises)
    if not learn:
        return
    if rows > SETTLED:
        learn_views(panel, spans, values, surprises)
    state[_ROWS] = rows
    smooth(state, _MEAN, tamed, min(rows, _MEMORY))
    smooth(state, _MEAN_STEP, step, min(rows, _MEMORY))
    smooth(state, _REPEATS, 1.0 if values[_FLAT] else 0.0, min(rows, _MEMORY))
    add_to_cycle(cycle, time, ahead, tamed)
    if timed:
        add_to_profile(days, day, tamed)
        add_to_profile(weeks, week, tamed)


@inline
def _reach(state: Array) -> float:
    """The furthest that readings have been from the mean."""
    return max(highest(state[_PANEL:][ladder_of(_HIGH)]), highest(state[_PANEL:][ladder_of(_LOW)]))


@inline
def _tamed(state: Array, value: float) -> float:
    reach = _FURTHEST_PULL * _reach(state)
    if reach == 0 or state[_ROWS] < ENOUGH:
        return value
    return float(min(max(value, state[_MEAN] - reach), state[_MEAN] + reach))


@kernel
def _plain_views(state: Array, recent: Array, value: float, tamed: float, values: Array) -> None:
    rows, mean, step = state[_ROWS] + 1, state[_MEAN], abs(tamed - recent[_STEP])
    values[_HIGH], values[_LOW] = max(value - mean, 0.0), max(mean - value, 0.0)
    values[_STEP] = abs(value - recent[_HIGH])
    values[_FLAT] = recent[_FLAT] = recent[_FLAT] + 1 if value == recent[_HIGH] else 0.0
    recent[_HIGH], recent[_STEP] = value, tamed
    if state[_REPEATS] > 1 - 0.5 / _MEMORY:
        values[_FLAT] = min(values[_FLAT], 1.0)
    values[_LEVEL_4] = abs(smooth(recent, _LEVEL_4, tamed, min(rows, 4.0)) - mean)
    values[_LEVEL_16] = abs(smooth(recent, _LEVEL_16, tamed, min(rows, 16.0)) - mean)
    values[_LEVEL_64] = abs(smooth(recent, _LEVEL_64, tamed, min(rows, 64.0)) - mean)
    values[_NOISE_8] = smooth(recent, _NOISE_8, step, min(rows, 8.0))
    noise, usual = smooth(recent, _NOISE_32, step, min(rows, 32.0)), state[_MEAN_STEP]
    values[_NOISE_32] = abs(math.log((noise / usual + _NOISE_FLOOR) / (1 + _NOISE_FLOOR))) if usual > 1e-60 else 0.0
    # Until a long mean has parted from the mean of all rows, their difference is smaller than it will be.
    if rows < 2 * 64:
        values[_LEVEL_64] = math.nan
    if rows < 2 * 32:
        values[_NOISE_32] = math.nan


@kernel
def _doubt_thin_ladders(state: Array, values: Array, surprises: Array) -> None:
    """Some views are mostly zero, and their first few other values say little about the rest."""
    rows = state[_ROWS] + 1
    for view in (_HIGH, _LOW):
        if state[_PANEL:][ladder_of(view)][POSITIVE] < SETTLED and values[view] < _FURTHEST_PULL * _reach(state):
            surprises[view] = min(surprises[view], math.log(rows))
    if values[_FLAT]:
        # A run is no stranger than that many repeats by chance.
        repeats = min(state[_REPEATS] + 1 / min(rows, _MEMORY), 1.0)
        surprises[_FLAT] = min(surprises[_FLAT], -values[_FLAT] * math.log(repeats))
