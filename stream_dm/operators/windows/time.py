"""TUMBLE and HOP."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from stream_dm.aggregates.base import AggregateCall
from stream_dm.columns import TIMESTAMP, Array
from stream_dm.jit import kernel
from stream_dm.operators.base import BEGINNING, Batch, Reject, TimeColumn
from stream_dm.operators.windows.calls import NO_WINDOW
from stream_dm.operators.windows.grid import Grid, check_output
from stream_dm.operators.windows.panes import (
    HEAD,
    TAIL,
    Panes,
    SlicedWindow,
    Slicing,
    add,
    can_close,
    close,
    first_window,
    locate,
    unstack,
)
from stream_dm.operators.windows.tape import CURSOR, EMITTED, Tape, fits, note
from stream_dm.operators.windows.timing import MISSED, after_closing, closing_time, timed
from stream_dm.state.arrays import grown
from stream_dm.state.base import State

_OPEN = 0  # the first window still open
_DUE = 1  # the first window that holds rows
_ACTIVE = 2  # how many keys have panes
_VISITED = 3  # while a window is being closed: how many of those keys are done,
_STAYING = 4  # how many of them still have panes,
_NEXT_DUE = 5  # and the first window of those panes
_CLOSED = 6  # the place below which results were emitted
_NEVER = 2**63 - 1

# What became of a row, as bits.
_LATE, _UNUSED = 1, 2


class TimeWindow(SlicedWindow):
    def __init__(
        self,
        schema: pa.Schema,
        keys: tuple[str, ...],
        calls: Sequence[AggregateCall],
        time: TimeColumn,
        size: int,
        slide: int,
        timezone: str | None = None,
    ) -> None:
        self._grid = Grid(size, slide, timezone)
        super().__init__(schema, keys, calls, TIMESTAMP, size, slide)
        self._time = time
        self._active: Array = np.empty(0, np.int32)
        self._progress = np.array([-_NEVER, _NEVER, 0, 0, 0, _NEVER, BEGINNING])

    def step(self, inputs: Sequence[Batch], reject: Reject) -> Batch:
        (batch,) = inputs
        grid, lag, progress = self._grid, self._time.lag, self._progress
        until = grid.local_time(closing_time(batch.times, lag))
        if not len(batch) and until < int(progress[_DUE]) * grid.slide + grid.size:
            return self.no_rows(after_closing(batch.times, int(progress[_CLOSED])))
        batch, times, horizons = timed(batch, self._time, reject)
        slots = self._slots(batch)
        self._make_room(len(batch))
        self._active = grown(self._active, self._keys.size)
        fates = np.zeros(len(batch), np.uint8)
        rows = (slots, grid.local(times), grid.local(horizons), fates)
        emitted = 0

        def advance(tape: Tape) -> bool:
            nonlocal emitted
            done = _advance(self._panes, self._slicing, tape, self._active, progress, rows, until)
            check_output(emitted := emitted + int(tape.used[EMITTED]))
            return done

        results = self._run(batch, advance)
        if results is None:
            output = self.no_rows(after_closing(batch.times, int(progress[_CLOSED])))
        else:
            ordered, ends = self._in_order(results), grid.instants(results.ends)
            progress[_CLOSED] = closed = int(ends[-1]) + lag
            output = Batch.derived(ordered, ends + (lag - 1), after_closing(batch.times, closed))
            self._release(results.slots)
        if fates.any():
            self._release(slots[fates & _UNUSED != 0])
            if len(late := np.flatnonzero(fates & _LATE)):
                reject(batch.take(late), "late", MISSED)
        if self._sparse():
            active = self._active[: progress[_ACTIVE]]
            self._active = np.searchsorted(self._compact(), active).astype(np.int32)
        return output

    def _rows(self, keys: list[pa.Array], starts: Array, ends: Array, columns: list[pa.Array]) -> pa.RecordBatch:
        return super()._rows(keys, self._grid.instants(starts), self._grid.instants(ends), columns)

    def _release(self, slots: Array) -> None:
        self._keys.release(slots[self._panes.lists.take(slots, axis=0)[:, HEAD] == 0])

    def snapshot(self) -> State:
        active = self._active[: self._progress[_ACTIVE]]
        return super().snapshot() | {"active": active.copy(), "progress": self._progress.copy()}

    def restore(self, state: State) -> None:
        super().restore(state)
        self._active, self._progress = state["active"], state["progress"]
        tails = self._panes.lists[:, TAIL]
        last_windows = self._panes.slices[tails] // self._slicing.stride
        self._calls.note_added(state, np.where(tails, last_windows * self._slicing.slide, NO_WINDOW))

    def state_bytes(self) -> int:
        return super().state_bytes() + self._active.nbytes


@kernel
def _advance(
    panes: Panes,
    slicing: Slicing,
    tape: Tape,
    active: Array,
    progress: Array,
    rows: tuple[Array, Array, Array, Array],
    until: int,
) -> bool:
    slots, times, horizons, fates = rows
    # Most rows are in the slice of the row before, so what follows from the slice is kept.
    number = low = high = fate = 0
    next_end = -_NEVER
    for row in range(tape.used[CURSOR], len(slots)):
        if horizons[row] >= next_end:
            still_open = max(progress[_OPEN], (horizons[row] - slicing.size) // slicing.slide + 1)
            if not _close_before(panes, slicing, tape, active, progress, still_open):
                tape.used[CURSOR] = row
                return False
            progress[_OPEN] = still_open
            next_end = still_open * slicing.slide + slicing.size
            high = low
        if not fits(tape, 1):
            tape.used[CURSOR] = row
            return False
        if not low <= times[row] < high:
            number, low, high = locate(slicing, times[row])
            first, last = first_window(slicing, number), number // slicing.stride
            fate = _LATE if first < progress[_OPEN] and first <= last else 0
            first = max(first, progress[_OPEN])
            if first > last:
                fate |= _UNUSED
            else:
                progress[_DUE] = min(progress[_DUE], first)
        slot = slots[row]
        if fate:
            fates[row] = fate
            if fate & _UNUSED:
                continue
            unstack(panes, slot)
        if panes.lists[np.uint64(slot), HEAD] == 0:
            active[progress[_ACTIVE]] = slot
            progress[_ACTIVE] += 1
        add(panes, slicing, tape, slot, number, row)
    tape.used[CURSOR] = len(slots)
    return _close_before(panes, slicing, tape, active, progress, (until - slicing.size) // slicing.slide + 1)


@kernel
def _close_before(panes: Panes, slicing: Slicing, tape: Tape, active: Array, progress: Array, still_open: int) -> bool:
    """Closes the windows that hold rows, skipping the gaps between them. False when the tape is full."""
    while progress[_DUE] < still_open:
        window = progress[_DUE]
        start = window * slicing.slide
        stop = window * slicing.stride + slicing.width
        while progress[_VISITED] < progress[_ACTIVE]:
            slot = active[progress[_VISITED]]
            if panes.slices[panes.lists[slot, HEAD]] < stop:
                if not can_close(panes, tape, slot):
                    return False
                close(panes, slicing, tape, slot, window)
                note(tape, slot, start, start + slicing.size)
            progress[_VISITED] += 1
            head = panes.lists[slot, HEAD]
            if head:
                active[progress[_STAYING]] = slot
                progress[_STAYING] += 1
                if progress[_NEXT_DUE] > window + 1:
                    due = max(window + 1, first_window(slicing, panes.slices[head]))
                    progress[_NEXT_DUE] = min(progress[_NEXT_DUE], due)
        progress[_OPEN], progress[_DUE], progress[_ACTIVE] = (
            window + 1,
            progress[_NEXT_DUE],
            progress[_STAYING],
        )
        progress[_VISITED], progress[_STAYING], progress[_NEXT_DUE] = 0, 0, _NEVER
    return True
