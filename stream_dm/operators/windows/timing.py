"""How windows read the time of rows and pass time on."""

import numpy as np

from stream_dm.columns import Array, present, values
from stream_dm.operators.base import BEGINNING, Batch, Reject, TimeColumn, Times

MISSED = "a window that it belongs to had already closed"


def timed(batch: Batch, time: TimeColumn, reject: Reject) -> tuple[Batch, Array, Array]:
    """The rows that have a time, their times, and for each the time up to which windows had closed."""
    if time.name is None:
        times = batch.places - time.lag
        return batch, times, times
    column = batch.rows.column(time.name)
    if column.null_count:
        valid = present(column)
        reject(batch.take(np.flatnonzero(~valid)), "malformed", f"{time.name} is NULL, so it is in no window")
        return timed(batch.take(np.flatnonzero(valid)), time, reject)
    return batch, np.maximum(values(column, np.int64), BEGINNING), batch.places - time.lag


def closing_time(times: Times, lag: int) -> int:
    """Windows that hold rows close up to here."""
    return max(times.clock, times.now) - lag


def after_closing(times: Times, closed: int) -> Times:
    """The output's times, given the place below which windows were emitted, perhaps ahead of the clock."""
    clock = max(times.clock, closed)
    return Times(clock, max(times.now, clock), max(times.alarm, clock))
