"""ROWS frames.

Each key's last rows are a linked list through the log, so a key costs only the rows that it has had. Rows
that left stay in the log until they outnumber the others, and then it is written anew.
"""

import numpy as np
import pyarrow as pa

from stream_dm.aggregates.base import ADD, EMIT, REMOVE
from stream_dm.columns import Array
from stream_dm.jit import inline, kernel
from stream_dm.operators.base import Batch
from stream_dm.operators.frames.keyed import MOST_READ, KeyedFrames, put
from stream_dm.operators.windows.calls import Calls
from stream_dm.state.arrays import grown
from stream_dm.state.base import State
from stream_dm.state.row_log import RowLog

# A key's list: its oldest row, the next to enter the frame, its newest row, and its length.
_OLDEST, _WAITING, _NEWEST, _LENGTH = range(4)
# What stands in place of the next row of a list.
_LAST, _GONE = -1, -2
_UNBOUNDED = -1
_WORTH_REWRITING = 16_384


class RowsFrames(KeyedFrames):
    def __init__(self, schema: pa.Schema, keys: tuple[str, ...], calls: Calls, start: int | None, end: int) -> None:
        super().__init__(schema, keys, calls, start, end)
        self._lists: Array = np.zeros((0, 4), np.int32)
        # For each row of the log, the next of its key.
        self._next: Array = np.zeros(0, np.int32)
        self._live = 0

    def step(self, batch: Batch) -> list[pa.Array]:
        if len(batch) == 0:
            return []
        log, rows = self._log, len(batch)
        slots = self._slots(batch)
        prepared = self._calls.prepare(batch.rows)
        if self._keeps_rows:
            self._lists = grown(self._lists, self._keys.size)
            self._next = grown(self._next, log.end + rows)
        program, wanted = np.empty((3 * rows, 3), np.int32), np.empty(2 * rows, np.int64)
        frame = (_UNBOUNDED if self._start is None else self._start, self._end)
        length, reads, kept = _write_program(slots, frame, self._lists, self._next, log.end, program, wanted)
        self._live += kept
        columns = prepared
        if reads:
            columns = [pa.concat_arrays(pair) for pair in zip(prepared, log.take(wanted[:reads]).columns, strict=True)]
        if self._keeps_rows:
            log.append(pa.RecordBatch.from_arrays(prepared, schema=log.schema))
            if len(log) > 2 * self._live + _WORTH_REWRITING:
                self._rewrite()
        return self._calls.run(program[:length], columns, self._keys.size)

    def _keep_slots(self, kept: Array, size: int) -> None:
        self._calls.compact(kept)
        if self._keeps_rows:
            _abandon(np.delete(self._lists[:size], kept, axis=0), self._next)
            self._lists = self._lists[kept]
            self._live = int(self._lists[:, _LENGTH].sum())
            self._rewrite()

    def _rewrite(self) -> None:
        old, lists = self._log, self._lists[: self._keys.size]
        live = self._next[: old.end] != _GONE
        kept = np.flatnonzero(live)
        renumbered = np.append(np.cumsum(live, dtype=np.int32) - 1, np.int32(_LAST))
        self._next = renumbered[self._next[kept]]
        lists[:, :_LENGTH] = renumbered[lists[:, :_LENGTH]]
        self._log = RowLog(old.schema)
        for first in range(0, len(kept), MOST_READ):
            self._log.append(old.take(kept[first : first + MOST_READ]))

    def snapshot(self) -> State:
        lists, following = self._lists[: self._keys.size], self._next[: self._log.end]
        return super().snapshot() | {"lists": lists.copy(), "next": following.copy()}

    def restore(self, state: State) -> None:
        super().restore(state)
        self._lists, self._next = state["lists"], state["next"]
        self._live = int(self._lists[:, _LENGTH].sum())

    def state_bytes(self) -> int:
        return super().state_bytes() + self._lists.nbytes + self._next.nbytes


@kernel
def _write_program(
    slots: Array,
    frame: tuple[int, int],
    lists: Array,
    following: Array,
    base: int,
    program: Array,
    wanted: Array,
) -> tuple[int, int, int]:
    """The batch will follow row `base` of the log. Operands past the batch are the log's rows in `wanted`.

    Returns the lengths of the program and of `wanted`, and by how much the lists grew.
    """
    start, end = frame
    at = reads = kept = 0
    for row in range(len(slots)):
        slot = slots[row]
        if start == _UNBOUNDED and end == 0:
            at = put(program, at, ADD, slot, row)
            at = put(program, at, EMIT, slot, row)
            continue
        number, length = base + row, lists[slot, _LENGTH]
        following[number] = _LAST
        if length:
            following[lists[slot, _NEWEST]] = number
        else:
            lists[slot, _OLDEST] = number
        if length == 0 or end == 0:
            lists[slot, _WAITING] = number
        lists[slot, _NEWEST] = number
        moves = start == _UNBOUNDED or start >= end
        if moves and start != _UNBOUNDED and length > start:
            operand, reads = _operand(lists[slot, _OLDEST], base, len(slots), wanted, reads)
            at = put(program, at, REMOVE, slot, operand)
        if length >= end:
            entering = lists[slot, _WAITING]
            lists[slot, _WAITING] = following[entering]
            if moves:
                operand, reads = _operand(entering, base, len(slots), wanted, reads)
                at = put(program, at, ADD, slot, operand)
        at = put(program, at, EMIT, slot, row)
        if length >= (end if start == _UNBOUNDED else start + 1):
            oldest = lists[slot, _OLDEST]
            lists[slot, _OLDEST], following[oldest] = following[oldest], _GONE
        else:
            lists[slot, _LENGTH] += 1
            kept += 1
    return at, reads, kept


@kernel
def _abandon(lists: Array, following: Array) -> None:
    for slot in range(len(lists)):
        number = lists[slot, _OLDEST]
        for _ in range(lists[slot, _LENGTH]):
            after = following[number]
            following[number] = _GONE
            number = after


@inline
def _operand(number: int, base: int, rows: int, wanted: Array, reads: int) -> tuple[int, int]:
    if number >= base:
        return number - base, reads
    wanted[reads] = number
    return rows + reads, reads + 1
