"""The clock that streams share when they meet in an operator."""

import bisect
import enum
from collections.abc import Mapping, Sequence

import numpy as np

from stream_dm.operators.base import BEGINNING, END, Batch, Times
from stream_dm.runtime.dead_letters import DeadLetters
from stream_dm.runtime.inlet import Inlet
from stream_dm.runtime.intake import Arrival
from stream_dm.state.base import State

HELD_ROWS_BUDGET = 500_000
RELEASE_ROWS = 1 << 18

# Later than any window's end, and far enough from END that an operator's shift cannot reach it.
_AFTER_EVERYTHING = END // 2


class Ending(enum.IntEnum):
    """What a step does about streams that have ended."""

    HOLD = 0  # a later run goes on from here, so keep the delay
    RELEASE = 1  # let every row go but those with a wild stamp
    CLOSE = 2  # let those go too, and close the windows that hold rows
    FINISH = 3  # there will be no other step


class _Reach(enum.IntEnum):
    UNKNOWN = -1
    OUT = 0
    IN = 1


class Clock:
    def __init__(self, inlets: Sequence[Inlet]) -> None:
        self.inlets = inlets
        self.time = BEGINNING
        self.behind = False
        """Whether the last step left rows that were due, to keep its size in bounds."""
        self._delay = max(inlet.stream.delay for inlet in inlets)
        self._silent = False
        self._reach = _Reach.UNKNOWN
        self._quiet_since = BEGINNING
        """The wall clock at the last row, or when the sources last came into reach or went out of it."""

    def step(self, arrivals: Mapping[str, Arrival], ending: Ending, dead: DeadLetters) -> dict[str, Batch]:
        for inlet in self.inlets:
            if arrival := arrivals.get(inlet.stream.name):
                self._take_in(inlet, arrival, dead)
        if self.inlets[0].stream.clock is None:
            before, times = END, Times(END, END, END) if ending == Ending.FINISH else Times()
        else:
            before, times = self._advance(ending)
        for inlet in self.inlets:
            inlet.counters.clock = self.time
        return {inlet.stream.name: inlet.release(before, times, dead) for inlet in self.inlets}

    def crowded(self) -> bool:
        waiting = sum(inlet.counters.held for inlet in self.inlets if not inlet.stream.options.sort)
        return waiting > HELD_ROWS_BUDGET

    def paused(self) -> dict[str, frozenset[int]]:
        """By stream, the partitions to leave unread so that waiting rows stay within their budget."""
        lowest = max(self.time, self._lowest_watermark()) if self.crowded() else END
        return {inlet.stream.name: inlet.watermarks.ahead_of(lowest) for inlet in self.inlets}

    def forget_sources(self) -> None:
        """What an earlier process knew of them no longer holds, and the time since was no silence."""
        self._reach = _Reach.UNKNOWN
        for inlet in self.inlets:
            inlet.watermarks.forget_statuses()

    def snapshot(self) -> State:
        return {"clock": np.array([self.time, self._quiet_since, self._silent, self._reach], np.int64)}

    def restore(self, state: State) -> None:
        """Called for each stream, since an edit may have joined streams that had a clock each."""
        time, self._quiet_since, silent, reach = state["clock"].tolist()
        self.time, self._silent, self._reach = max(self.time, time), bool(silent), _Reach(reach)

    def _take_in(self, inlet: Inlet, arrival: Arrival, dead: DeadLetters) -> None:
        has_rows = arrival.has_rows
        if has_rows and self._silent:
            for other in self.inlets:
                other.watermarks.wake_all(arrival.wall)
        inlet.take_in(arrival, self.time, dead)
        reach = _Reach(all(other.watermarks.reachable() for other in self.inlets))
        if has_rows or reach != self._reach:
            self._quiet_since, self._reach = arrival.wall, reach

    def _lowest_watermark(self) -> int:
        return min(inlet.watermarks.lowest() for inlet in self.inlets)

    def _advance(self, ending: Ending) -> tuple[int, Times]:
        """Moves the clock. Returns the place before which rows are released, and the step's times."""
        if ending == Ending.FINISH:
            return END, Times(END, END, END)
        going = [inlet.watermarks for inlet in self.inlets if not inlet.watermarks.ended()]
        marks = going or [inlet.watermarks for inlet in self.inlets]
        newest = max(mark.newest for mark in marks)
        credible = max(mark.newest_credible for mark in marks)
        lowest = self._lowest_watermark()
        self._silent = bool(going) and lowest == END
        if lowest < END:
            target, inclusive = lowest, False
        elif going:
            # Rows from a device that runs fast go when the wall clock reaches them.
            wall = min(mark.wall for mark in going)
            target, inclusive = max(credible, min(newest, wall - self._delay)), True
        elif ending == Ending.CLOSE:
            target, inclusive = newest, True
        else:
            kept_back = self._delay if ending == Ending.HOLD else 0
            target, inclusive = max(mark.newest_trusted for mark in marks) - kept_back, kept_back == 0
        target = max(self.time, target)
        before = self.within_budget(target + inclusive)
        self.behind = before < target + inclusive
        self.time = min(target, before)
        if self.behind or credible == BEGINNING:
            return before, Times(self.time, self.time, self.time)
        if not going:
            return before, Times(self.time, _AFTER_EVERYTHING if ending == Ending.CLOSE else self.time, self.time)
        gone_by = max(mark.wall for mark in going) - self._quiet_since - self._delay
        now = max(self.time, credible + gone_by) if self._silent else self.time
        out_of_reach = self._reach == _Reach.OUT and self.time > BEGINNING
        return before, Times(self.time, now, max(now, self.time + gone_by) if out_of_reach else now)

    def within_budget(self, before: int) -> int:
        """`before`, or the earlier place up to which the waiting rows fill a step."""

        def count(place: int) -> int:
            return sum(inlet.held.count_before(place) for inlet in self.inlets)

        if count(before) <= RELEASE_ROWS:
            return before
        first = min(int(run.places[0]) for inlet in self.inlets for run in inlet.held.runs)
        return first + bisect.bisect_left(range(first, before), RELEASE_ROWS, key=count)
