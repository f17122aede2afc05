"""RANGE frames.

A row enters its key's cell `end` after its place and leaves it once more than `start` has passed. Both happen
in the order of the log, so two cursors scan it, and no key is visited for being old.
"""

import numpy as np
import pyarrow as pa

from stream_dm.aggregates.base import ADD, CLEAR, EMIT, REMOVE
from stream_dm.columns import Array, concat_rows, values
from stream_dm.jit import kernel
from stream_dm.operators.base import Batch
from stream_dm.operators.frames.keyed import MOST_READ, KeyedFrames, put
from stream_dm.operators.frames.peers import SPARE_CELLS, in_row_order, without_each
from stream_dm.operators.splitting import copy_kept_rows
from stream_dm.operators.windows.calls import Calls
from stream_dm.state.arrays import grown, read_only
from stream_dm.state.base import State
from stream_dm.state.row_log import RowLog

_NEVER = 2**63 - 1


class RangeFrames(KeyedFrames):
    _own_fields = (pa.field("place", pa.int64()), pa.field("slot", pa.int32()))

    def __init__(
        self,
        schema: pa.Schema,
        keys: tuple[str, ...],
        calls: Calls,
        start: int | None,
        end: int,
        exclude_current: bool,
    ) -> None:
        super().__init__(schema, keys, calls, start, end)
        self._exclude_current = exclude_current and end == 0
        self._entered = 0
        # The time up to which rows have entered and left.
        self._reached = -_NEVER
        # For each key, its rows that have come and not left.
        self._held: Array = np.zeros(0, np.int32)
        # Scratch space for each key, zero between steps.
        self._next_peer: Array = np.zeros(0, np.int32)

    def step(self, batch: Batch) -> list[pa.Array]:
        if len(batch) == 0 and (batch.times.clock <= self._reached or not len(self._log)):
            return []
        log = self._log
        slots = self._slots(batch)
        self._held = grown(self._held, self._keys.size)
        if self._exclude_current:
            self._next_peer = grown(self._next_peer, self._keys.size)
        columns = [pa.array(batch.places, pa.int64()), pa.array(slots), *self._calls.prepare(batch.rows)]
        rows = pa.RecordBatch.from_arrays(columns, schema=log.schema)
        if self._keeps_rows:
            log.append(rows)
        # No row follows the end of input, so what is held then is dropped unread.
        target = int(batch.places[-1]) if len(batch) else -_NEVER
        target = target if batch.times.ended else max(target, batch.times.clock)
        parts, emptied, done, until = [], [], 0, -_NEVER
        while until < target:
            until = min(target, self._affordable())
            stop = int(batch.places.searchsorted(until, side="right"))
            results, gone = self._advance(rows.slice(done, stop - done), until)
            parts.append(results)
            emptied.append(gone)
            done = stop
        self._reached = target
        if self._start is not None:
            if batch.times.ended:
                log.drop_before(log.end)
                self._entered, self._held = log.end, np.zeros(self._keys.size, np.int32)
                emptied = [np.arange(self._keys.size)]
            self._release(np.concatenate(emptied), batch.times.ended)
        return parts[0] if len(parts) == 1 else [pa.concat_arrays(part) for part in zip(*parts, strict=True)]

    def _affordable(self) -> int:
        """The time up to which a bounded number of rows enter and leave."""
        log, until = self._log, _NEVER
        cursors = [] if self._start is None else [(log.start, self._start + 1)]
        for cursor, delay in [*cursors, (self._entered, self._end)]:
            if delay and cursor + MOST_READ < log.end:
                until = min(until, log.read(cursor + MOST_READ, cursor + MOST_READ + 1)[0][0].as_py() + delay)
        return until

    def _advance(self, arriving: pa.RecordBatch, until: int) -> tuple[list[pa.Array], Array]:
        """Moves on to `until`. Returns the arriving rows' results and the slots emptied meanwhile."""
        log, start, end = self._log, self._start, self._end
        entered = max(self._entered, log.search(until - end + 1)) if end else self._entered
        left = log.start if start is None else log.search(until - start)
        entering, leaving = log.read(self._entered, entered), log.read(log.start, left)
        self._entered = entered
        log.drop_before(entered if start is None else left)
        rows = concat_rows([arriving, entering, leaving])
        counts = (len(arriving), len(entering), len(leaving))
        each = len(arriving).bit_length() + 9 if self._exclude_current else 1
        program = np.empty((len(rows) + each * len(arriving), 3), np.int32)
        emptied = np.empty(len(leaving), np.int32)
        peers = (self._next_peer, np.empty((2, len(arriving)), np.int32), self._keys.size)
        length, gone = _write_program(
            (read_only(values(rows.column(0), np.int64)), read_only(values(rows.column(1), np.int32))),
            counts,
            (0 if start is None else start + 1, end),
            self._held,
            peers if self._exclude_current else None,
            program,
            emptied,
        )
        cells = self._keys.size + SPARE_CELLS * self._exclude_current
        results = self._calls.run(program[:length], rows.columns[2:], cells)
        return in_row_order(results, program[:length]) if self._exclude_current else results, emptied[:gone]

    def _release(self, slots: Array, ended: bool) -> None:
        self._keys.release(slots[self._held[slots] == 0])
        # Compaction rewrites the slots in the log, which pays only if it is not far longer than the index.
        if ended or (self._keys.sparse and len(self._log) < 4 * self._keys.size):
            size = self._keys.size
            self._keep_slots(self._keys.compact(), size)

    def _keep_slots(self, kept: Array, size: int) -> None:
        self._calls.compact(kept)
        self._held, self._next_peer = self._held[kept], np.zeros(0, np.int32)
        old, self._log = self._log, RowLog(self._log.schema)
        stayed = copy_kept_rows(old, self._log, "slot", kept, size)
        self._entered = int(stayed[: max(0, self._entered - old.start)].sum())

    def snapshot(self) -> State:
        return super().snapshot() | {
            "held": self._held[: self._keys.size].copy(),
            "entered": np.array([self._entered]),
        }

    def restore(self, state: State) -> None:
        super().restore(state)
        self._held, self._entered = state["held"], int(state["entered"][0])

    def state_bytes(self) -> int:
        return super().state_bytes() + self._held.nbytes + self._next_peer.nbytes


@kernel
def _write_program(
    rows: tuple[Array, Array],
    counts: tuple[int, int, int],
    frame: tuple[int, int],
    held: Array,
    peers: tuple[Array, Array, int] | None,
    program: Array,
    emptied: Array,
) -> tuple[int, int]:
    """`rows` are those that arrive, then those that enter, then those that leave.

    Without `peers` the current row is included, and the code that excludes it is not compiled. Returns the
    lengths of the program and of `emptied`.
    """
    places, slots = rows
    arrivals, entries, _ = counts
    leaves_after, enters_after = frame
    enter, leave = arrivals, arrivals + entries
    first = at = gone = int(np.int64(0))  # a literal would have each callee compiled twice
    while True:
        time = places[np.uint64(first)] if first < arrivals else _NEVER - 1
        # Rows enter and leave in the order of time, so a cell's history does not depend on where steps end.
        while True:
            enters = places[np.uint64(enter)] + enters_after if enter < arrivals + entries else _NEVER
            leaves = places[np.uint64(leave)] + leaves_after if leave < len(places) else _NEVER
            if min(enters, leaves) > time:
                break
            if enters < leaves:
                at = put(program, at, ADD, slots[np.uint64(enter)], enter)
                enter += 1
                continue
            slot = slots[np.uint64(leave)]
            held[np.uint64(slot)] -= 1
            empty = held[np.uint64(slot)] == 0
            at = put(program, at, CLEAR if empty else REMOVE, slot, leave)
            emptied[np.uint64(gone)] = slot
            gone += empty
            leave += 1
        if first == arrivals:
            return at, gone
        stop = first
        while stop < arrivals and places[np.uint64(stop)] == time:
            held[np.uint64(slots[np.uint64(stop)])] += 1
            if peers is None and not enters_after:
                at = put(program, at, ADD, slots[np.uint64(stop)], stop)
            stop += 1
        if peers is not None:
            at = without_each(slots, first, stop, peers, program, at)
        else:
            for row in range(first, stop):
                at = put(program, at, EMIT, slots[np.uint64(row)], row)
        first = stop
