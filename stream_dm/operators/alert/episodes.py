"""An alert with keys: each fires once, stays quiet, and resolves."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from stream_dm.columns import Array
from stream_dm.operators.alert import timers
from stream_dm.operators.alert.latest_rows import LatestRows
from stream_dm.operators.alert.options import AlertOptions
from stream_dm.operators.alert.recency import RECENT, SEEN, SILENT, STATUS, UNLISTED, RecentKeys
from stream_dm.operators.base import Batch
from stream_dm.state.base import State, nest, unnest


class Changes(NamedTuple):
    """What is to be notified, in order."""

    rows: pa.RecordBatch
    kinds: Array
    times: Array


class Episodes:
    def __init__(self, schema: pa.Schema, keys: Sequence[str], options: AlertOptions, slide: int | None) -> None:
        self._schema = schema
        self._key_names = tuple(keys)
        self._silence = options.silence(slide)
        self._watch = timers.watch_absence if options.absent else timers.watch_presence
        self._wait = (options.expire or timers.NEVER) if options.absent else (options.hold or 0)
        self._lists = [(RECENT, self._silence)]
        if options.absent and options.expire:
            self._lists.append((SILENT, self._silence + options.expire))
        self._began = SEEN if options.absent else timers.SINCE
        self._keys = RecentKeys([schema.field(key).type for key in keys], own_columns=2)
        self._latest = LatestRows(self._is_latest)
        self._events: Array = np.empty((0, 4), np.int64)
        self._rows_seen = 0
        self.firing = 0

    def advance(self, batch: Batch) -> Changes | None:
        """Takes the rows, and the timers that are due before, between and after them."""
        rows, (places, until) = batch.rows, self._keys.timeline(batch)
        if not len(places) and not any(self._keys.overdue(head, wait, until) for head, wait in self._lists):
            return None
        entries = self._keys.entries([rows.column(key) for key in self._key_names], len(places))
        events = self._room_for_events(2 * (len(places) + len(self._keys)))
        count, change = self._watch(
            self._keys.table, (entries, places, self._rows_seen), until, self._silence, self._wait, events
        )
        events = events[:count]
        if len(places):
            self._latest.add(rows, self._rows_seen, entries)
        self._rows_seen += len(places)
        self.firing += change

        changes = None
        if len(told := events[events[:, timers.KIND] != timers.LAPSED]):
            changes = Changes(self._latest.take(told[:, timers.ROW]), told[:, timers.KIND], told[:, timers.TIME])
        if len(places):
            self._latest.prune()
        if (kept := self._keys.forget_unlisted(events[:, timers.ENTRY])) is not None:
            self._latest.renumber(kept)
        return changes

    def latest_firing(self, most: int) -> Changes:
        """The latest rows of the firing keys that began last, with when their rows began or, if absent, stopped."""
        table = self._keys.table
        entries = np.flatnonzero(table[:, STATUS] == timers.FIRING)
        began = table[entries, self._began]
        newest = np.argpartition(-began, min(most, len(began)) - 1)[:most]
        newest = newest[np.argsort(-began[newest], kind="stable")]
        rows = self._latest.take(table[entries[newest], timers.LATEST])
        return Changes(rows, np.full(len(newest), timers.FIRED), began[newest])

    def snapshot(self) -> State:
        return {
            "counts": np.array([self._rows_seen, self.firing]),
            **nest("keys", self._keys.snapshot()),
            **nest("latest", self._latest.snapshot()),
        }

    def restore(self, state: State) -> None:
        self._rows_seen, self.firing = state["counts"].tolist()
        self._keys.restore(unnest("keys", state))
        self._latest.restore(unnest("latest", state), self._as_edited)

    def state_bytes(self) -> int:
        return self._keys.state_bytes() + self._latest.state_bytes()

    def _room_for_events(self, most: int) -> Array:
        """Pages that are not written cost nothing. The room is kept, since writing to a fresh page costs much."""
        if not most <= len(self._events) <= 8 * most:
            self._events = np.empty((2 * most, 4), np.int64)
        return self._events

    def _as_edited(self, saved: pa.RecordBatch, entries: Array) -> pa.RecordBatch:
        """Saved rows under today's columns. A new or retyped one is NULL until the key's next row."""
        if saved.schema == self._schema:
            return saved
        known = {field.name.lower(): saved.column(field.name) for field in saved.schema}
        if self._key_names:
            known |= zip(map(str.lower, self._key_names), self._keys.keys(entries), strict=True)
        columns = []
        for field in self._schema:
            column = known.get(field.name.lower())
            fits = column is not None and column.type == field.type
            columns.append(column if fits else pa.nulls(len(entries), field.type))
        return pa.RecordBatch.from_arrays(columns, schema=self._schema)

    def _is_latest(self, entries: Array, numbers: Array) -> Array:
        table = self._keys.table
        latest: Array = (table[entries, timers.LATEST] == numbers) & (table[entries, STATUS] != UNLISTED)
        return latest
