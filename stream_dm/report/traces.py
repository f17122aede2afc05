"""A series for each of a few keys, in fixed memory: the whole run in buckets that widen, and the latest rows."""

import numpy as np

from stream_dm.columns import Array
from stream_dm.jit import inline, kernel
from stream_dm.state.arrays import read_only

BUCKETS = 480
LATEST = 160

# A bucket's cells, grouped by how two buckets merge: the least, the greatest, the sum, and the stronger flag.
TIME, LEAST, LOWER, GREATEST, UPPER, ROWS, SUM, FORECASTS, FORECAST_SUM, STRENGTH, FLAG_TIME, FLAG_VALUE = range(12)
_CELLS = FLAG_VALUE + 1


def single_rows(times: Array, values: Array, strengths: Array, band: Array) -> Array:
    """Each row as a bucket. `band` is the forecast, lower and upper. A row with a strength above 0 is flagged."""
    forecasts, lower, upper = band
    sums = [part for column in (values, forecasts) for part in (~np.isnan(column), np.nan_to_num(column))]
    return np.column_stack([times, values, lower, values, upper, *sums, strengths, times, values])


class Traces:
    def __init__(self, keys: int) -> None:
        self._buckets = np.zeros((keys, BUCKETS, _CELLS))
        self._latest = np.zeros((keys, LATEST, _CELLS))
        self.rows = np.zeros(keys, np.int64)
        self.widths = np.ones(keys, np.int64)
        """The rows to a bucket."""

    def add(self, slots: Array, rows: Array) -> None:
        _add(read_only(slots), rows, self._buckets, self._latest, self.rows, self.widths)

    def whole(self, slot: int) -> Array:
        return self._buckets[slot, : -(-self.rows[slot] // self.widths[slot])]

    def latest(self, slot: int) -> Array:
        count = self.rows[slot]
        rows: Array = self._latest[slot, np.arange(max(count - LATEST, 0), count) % LATEST]
        return rows


@kernel
def _add(slots: Array, rows: Array, buckets: Array, latest: Array, counts: Array, widths: Array) -> None:
    for row in range(len(slots)):
        slot = slots[row]
        own, count = buckets[slot], counts[slot]
        if count == BUCKETS * widths[slot]:
            for at in range(BUCKETS):
                _put(own[at // 2], own[at], at % 2 == 0)
            widths[slot] *= 2
        _put(own[count // widths[slot]], rows[row], count % widths[slot] == 0)
        _put(latest[slot, count % LATEST], rows[row], True)
        counts[slot] += 1


@inline
def _put(bucket: Array, other: Array, replace: bool) -> None:
    stronger = other[STRENGTH] > bucket[STRENGTH]
    for cell in range(_CELLS):
        old, new = bucket[cell], other[cell]
        if replace or (stronger if cell >= STRENGTH else old != old):
            bucket[cell] = new
        elif ROWS <= cell < STRENGTH:
            bucket[cell] = old + new
        elif cell < ROWS and (new < old if cell < GREATEST else new > old):
            bucket[cell] = new
