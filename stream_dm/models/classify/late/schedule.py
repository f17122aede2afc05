"""When each row is learned. A schedule sees times, ids and labels, and nothing of features or models.

Rows are numbered from 0 as they are scored. At equal times scoring comes first.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from stream_dm.columns import Array, values
from stream_dm.models.keyed import Stateful
from stream_dm.operators.base import Batch
from stream_dm.state.row_log import RowLog

MOST_LESSONS = 1 << 16
"""Weeks of rows can fall due at once, so they are handed over in parts."""


class Lessons(NamedTuple):
    """Rows to learn, in order."""

    numbers: Array
    labels: Array
    after: Array
    """How many of the step's rows are scored first. It never falls."""


class Schedule(Stateful, Protocol):
    @property
    def oldest(self) -> int:
        """No row before this one will be learned any more."""

    def step(self, inputs: Sequence[Batch]) -> tuple[Batch, Iterator[Lessons]]:
        """The rows to score, and what to learn among them. The caller takes every lesson before anything else."""

    def statistics(self) -> dict[str, float]: ...


def parts(start: int, stop: int) -> Iterator[tuple[int, int]]:
    return ((first, min(first + MOST_LESSONS, stop)) for first in range(start, stop, MOST_LESSONS))


def first_at(log: RowLog, start: int, times: Array) -> Array:
    """For each time, the first row from `start` on whose place, the log's first column, reaches it."""
    numbers = np.full(len(times), start)
    if len(times):
        for first, stop in parts(start, log.search(int(times.max()))):
            numbers += values(log.read(first, stop).column(0), np.int64).searchsorted(times)
    return numbers
