"""How windows read the time of rows and pass time on."""

import numpy as np

from stream_dm.columns import Array, present, values
from stream_dm.operators.base import BEGINNING, Batch, Reject, TimeColumn, Times
from stream_dm.state.arrays import read_only

MISSED = "a window that it belongs to had already closed"


def timed(batch: Batch, time: TimeColumn, reject: Reject) -> tuple[Batch, Array, Array]:
    """The rows that have a time, their times, and for each the time up to which windows had closed."""
    if time.name is None:
        times = read_only(batch.places - time.lag)
        return batch, times, times
    column = batch.rows.column(time.name)
    times = read_only(values(column, np.int64))
    if column.null_count or times.min(initial=0) <= BEGINNING:
        valid = present(column) & (times > BEGINNING)
        reject(batch.take(np.flatnonzero(~valid)), "malformed", f"{time.name} holds no time to find a window by")
        return timed(batch.take(np.flatnonzero(valid)), time, reject)
    horizons = batch.places - time.lag if time.lag else batch.places
    return batch, times, read_only(horizons)


def closing_time(times: Times, lag: int) -> int:
    """Windows that hold rows close up to here."""
    return max(times.clock, times.now) - lag


def after_closing(times: Times, closed: int) -> Times:
    """The output's times, given the place below which windows were emitted, perhaps ahead of the clock."""
    clock = max(times.clock, closed)
    return Times(clock, max(times.now, clock), max(times.alarm, clock))
