"""`LABEL .. FROM`: labels arrive on a stream of their own."""

import logging
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from stream_dm.columns import Array, values
from stream_dm.models.base import LabelFeed
from stream_dm.models.classify.labels import NO_LABEL, LabelEncoder
from stream_dm.models.classify.late import matching
from stream_dm.models.classify.late.ledger import UNMARKED, Ledger, hashed_ids
from stream_dm.models.classify.late.matching import MARKED_ROWS, MATCHED, REPEATED, TOO_LATE, UNMATCHED
from stream_dm.models.classify.late.schedule import Lessons, first_at, parts
from stream_dm.models.keyed import Stateful
from stream_dm.operators.base import Batch, TimeColumn
from stream_dm.operators.merging import Merger
from stream_dm.options import format_duration
from stream_dm.state.arrays import grown
from stream_dm.state.base import State, nest, unnest

log = logging.getLogger("stream_dm")

REMEMBERED_ROWS = 1 << 20
"""How many expired rows keep their ids, so that a label that is too late can be told from a stray."""

_MANY_UNMATCHED = 100
_WARNINGS = {
    TOO_LATE: "Labels that came after their rows had waited {within}: {count:,}. They are not learned; "
    "a longer WITHIN would take them.",
    REPEATED: "Labels for rows that already had one: {count:,}. The first label stands.",
    UNMATCHED: "Labels that match no waiting row: {count:,}. Their ids are unknown, or they came far too late.",
}


class FedLabels:
    """Without a default, a row is learned as its label comes. With one, every row is learned at its deadline: a
    feed of frauds alone would otherwise teach them weeks ahead of the good rows, and inflate every probability.

    A deadline passes only when the feed shows a later time of its own. The shared clock will not do, since it goes
    on without a feed that has stalled.
    """

    def __init__(self, feed: LabelFeed, schema: pa.Schema, time: TimeColumn | None, labels: LabelEncoder) -> None:
        self._feed = feed
        self._time = time
        self._labels = labels
        (self._default,) = labels.encode(pa.array([feed.default], labels.classes.type))
        self._merger = Merger([schema, feed.schema], urgent=1)
        self._rows, self._early = Ledger(), Ledger()
        self._parts: dict[str, Stateful] = {"merger": self._merger, "rows": self._rows, "early": self._early}
        self._counts = np.zeros(matching.COUNTS, np.int64)
        self.oldest = self._unlabelled = self._strays = 0
        self._warned = dict.fromkeys(_WARNINGS, 0)
        self._stalled = False

    def step(self, inputs: Sequence[Batch]) -> tuple[Batch, Iterator[Lessons]]:
        rows, labels = self._merger.step(inputs)
        return rows, self._lessons(rows, labels)

    def statistics(self) -> dict[str, float]:
        counts, rows = self._counts.tolist(), self._rows.log.end
        done = counts[MARKED_ROWS] + self._unlabelled if self._default == NO_LABEL else self.oldest
        return {
            "waiting_rows": rows - done,
            "unlabelled_rows": self._unlabelled,
            "matched_labels": counts[MATCHED],
            "repeated_labels": counts[REPEATED],
            "late_labels": counts[TOO_LATE],
            "unmatched_labels": counts[UNMATCHED],
        }

    def snapshot(self) -> State:
        progress = np.array([self.oldest, self._unlabelled, self._strays])
        state = {"counts": self._counts.copy(), "progress": progress}
        for name, part in self._parts.items():
            state |= nest(name, part.snapshot())
        return state

    def restore(self, state: State) -> None:
        self._counts = state["counts"]
        self.oldest, self._unlabelled, self._strays = state["progress"].tolist()
        self._warned = {kind: int(self._counts[kind]) for kind in _WARNINGS}
        for name, part in self._parts.items():
            part.restore(unnest(name, state))

    def state_bytes(self) -> int:
        return sum(part.state_bytes() for part in self._parts.values())

    def _lessons(self, rows: Batch, labels: Batch) -> Iterator[Lessons]:
        if len(rows) or len(labels):
            after = rows.places.searchsorted(labels.places, side="right")
            expired, marked = self._match(rows, labels, after)
            if self._default == NO_LABEL:
                for first, stop in parts(0, len(marked.numbers)):
                    yield Lessons(*(column[first:stop] for column in marked))
            if len(labels):
                yield from self._expire(expired, after)
        self._warn(rows)

    def _match(self, rows: Batch, labels: Batch, after: Array) -> tuple[Array, Lessons]:
        """Gives how many rows have expired after each label, and the rows that got a label."""
        feed = self._feed
        waiting, early = self._rows.with_room(len(rows)), self._early.with_room(len(labels))
        new_rows = matching.NewRows(self._rows.log.end, hashed_ids(rows.rows, feed.keys), self._stale(rows, labels))
        self._rows.record(rows.places, new_rows.ids)
        first_open, expired = self._deadlines(labels)
        ids, codes = hashed_ids(labels.rows, feed.feed_keys), self._labels.encode(labels.rows.column(feed.column))
        early_ends = np.full(len(labels) + 1, self._early.log.end)
        new_labels = matching.NewLabels(ids, codes, after, first_open, early_ends, REMEMBERED_ROWS)

        cursor, pairs = np.zeros(matching.CURSOR, np.int64), np.empty((len(labels) + 1, 2), np.int64)
        cursor[matching.FIRST_EARLY] = self._early.log.start
        while not matching.match_labels(waiting, early, new_rows, new_labels, self._counts, cursor, pairs):
            pairs = grown(pairs, len(pairs) + 1)

        kept = np.diff(early_ends) > 0
        self._early.record(labels.places[kept], ids[kept])
        stop = int(cursor[matching.FIRST_EARLY])
        self._strays += int(np.count_nonzero(self._early.marks(self._early.log.start, stop) < matching.USED))
        self._early.log.drop_before(stop)
        numbers, rows_before = pairs[: cursor[matching.PAIRS]].T
        return expired, Lessons(numbers, waiting.marks[numbers - waiting.base].astype(np.int32), rows_before)

    def _stale(self, rows: Batch, labels: Batch) -> Array:
        """For each row, how many labels came so long before it that they have stopped waiting."""
        earliest = np.maximum.accumulate(_own_times(rows, self._time)) - self._feed.within
        stale: Array = first_at(self._early.log, self._early.log.start, earliest) + labels.places.searchsorted(earliest)
        return stale

    def _deadlines(self, labels: Batch) -> tuple[Array, Array]:
        """For each label, the oldest row that it is in time for, and the oldest that still waits after it."""
        in_time = first_at(self._rows.log, self.oldest, _own_times(labels, self._feed.time) - self._feed.within)
        expired = np.maximum.accumulate(in_time)
        # A backlog shares one place, and comes partition by partition: none of it expires rows for the rest.
        already = np.concatenate([[self.oldest], expired])[labels.places.searchsorted(labels.places)]
        return np.maximum(in_time, already), expired

    def _expire(self, expired: Array, after: Array) -> Iterator[Lessons]:
        for first, stop in parts(self.oldest, int(expired[-1])):
            marks = self._rows.marks(first, stop)
            unlabelled = marks == UNMARKED
            self._unlabelled += int(np.count_nonzero(unlabelled))
            self.oldest = stop
            if self._default != NO_LABEL:
                numbers = np.arange(first, stop)
                labels = np.where(unlabelled, self._default, marks)
                yield Lessons(numbers, labels, after[expired.searchsorted(numbers, side="right")])
        self._rows.log.drop_before(self.oldest - REMEMBERED_ROWS)

    def _warn(self, rows: Batch) -> None:
        """Speaks of the first odd label of each kind, and again whenever there are ten times as many."""
        within, counts = self._feed.within, self._counts.tolist()
        if not rows.times.ended and counts[UNMATCHED] < _MANY_UNMATCHED:
            # The others may only be early.
            counts[UNMATCHED] = self._strays
        for kind, text in _WARNINGS.items():
            if counts[kind] and counts[kind] >= 10 * self._warned[kind]:
                self._warned[kind] = counts[kind]
                log.warning(text.format(count=counts[kind], within=format_duration(within)))
        if len(rows):
            stalled = self._rows.log.search(int(rows.places[-1]) - 2 * within) > self.oldest
            if stalled and not self._stalled:
                log.warning(
                    "Rows have waited over twice WITHIN (%s), as their label stream has shown no later time. "
                    "They wait on until it does.",
                    format_duration(within),
                )
            self._stalled |= stalled


def _own_times(batch: Batch, time: TimeColumn | None) -> Array:
    """Unlike its place, a late row's own time has not been moved up to the clock."""
    if time is None or time.name is None:
        return batch.places
    own: Array = np.minimum(values(batch.rows.column(time.name), np.int64) + time.lag, batch.places)
    return own
