"""How far each partition of a stream has come, and which of them hold the clock."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from stream_dm.columns import Array
from stream_dm.connector import Status
from stream_dm.jit import kernel
from stream_dm.operators.base import BEGINNING, END
from stream_dm.options import DAY, HOUR
from stream_dm.state.base import State

RECENT_ROWS = 16

# A device that lost its clock reports 1970. Alone in a partition, it would hold everyone else back for ever.
_ANCIENT = 365 * DAY
_UNKNOWN = -1

# The columns of the table of partitions. MARK is the second-newest time among the recent rows, at its highest
# so far. At most one recent row can be newer than that: PEAK, which was row number PEAK_ROW.
MARK, PEAK, PEAK_ROW, ROWS, LATE, WORST_LATENESS, HEARD, STATUS = range(8)
_NEW_PARTITION = (BEGINNING, BEGINNING, 0, 0, 0, 0, BEGINNING, _UNKNOWN)

# The newest time seen, as it is and as capped by arrival.
_NEWEST, _NEWEST_CREDIBLE = range(2)


class Placed(NamedTuple):
    places: Array
    late: Array
    decided_by_arrival: int


@kernel
def _place(
    table: Array,
    newest: Array,
    partitions: Array,
    times: Array,
    credible: Array,
    delay: int,
    clock: int,
    wall: int,
    places: Array,
) -> int:
    decided_by_arrival = 0
    for row in range(len(times)):
        partition = table[partitions[row]]
        time, mark = times[row], partition[MARK]
        own_place = max(time, mark - delay)
        places[row] = max(own_place, clock)
        partition[ROWS] += 1
        partition[LATE] += own_place > time
        partition[WORST_LATENESS] = max(partition[WORST_LATENESS], mark - time)
        vote = credible[row]
        decided_by_arrival += clock > own_place or vote < time - delay
        newest[_NEWEST] = max(newest[_NEWEST], time)
        newest[_NEWEST_CREDIBLE] = max(newest[_NEWEST_CREDIBLE], vote)
        if vote > newest[_NEWEST_CREDIBLE] - _ANCIENT:
            partition[HEARD] = wall
        if vote > mark:
            peak_is_recent = partition[ROWS] - partition[PEAK_ROW] < RECENT_ROWS
            if peak_is_recent:
                partition[MARK] = max(mark, min(vote, partition[PEAK]))
            if vote >= partition[PEAK] or not peak_is_recent:
                partition[PEAK] = vote
                partition[PEAK_ROW] = partition[ROWS]
    return decided_by_arrival


class Watermarks:
    def __init__(self, delay: int, idle: int) -> None:
        self._delay = delay
        self.idle = idle
        self.table = np.empty((0, len(_NEW_PARTITION)), np.int64)
        self._newest = np.full(2, BEGINNING, np.int64)
        self.wall = BEGINNING
        """The wall clock at the last read. Idleness is judged as of then, however long the read was queued."""

    @property
    def newest(self) -> int:
        return int(self._newest[_NEWEST])

    @property
    def newest_credible(self) -> int:
        return int(self._newest[_NEWEST_CREDIBLE])

    @property
    def newest_trusted(self) -> int:
        """The newest time, but for a wild stamp: one far ahead of its partition, which later rows did not bear out."""
        mark, peak = self.table[:, MARK], self.table[:, PEAK]
        wild = (self.table[:, PEAK_ROW] < self.table[:, ROWS]) & (peak - mark > HOUR)
        return min(self.newest, int(np.where(wild, mark, np.maximum(mark, peak)).max(initial=BEGINNING)))

    def observe(self, statuses: Mapping[int, Status], wall: int) -> None:
        self.wall = max(wall, self.wall + 1)
        self.widen(max(statuses, default=-1) + 1)
        status = self.table[:, STATUS]
        self.table[(status == _UNKNOWN) | (status == Status.UNREACHABLE), HEARD] = self.wall
        status[:] = _UNKNOWN
        status[list(statuses)] = list(statuses.values())

    def widen(self, partitions: int) -> None:
        if partitions > len(self.table):
            self.table = np.vstack([self.table, np.tile(_NEW_PARTITION, (partitions - len(self.table), 1))])

    def newest_times(self) -> Array:
        return self._newest.copy()

    def go_on_from(self, newest_times: Array, wall: int) -> None:
        """For a cluster's reader. The driver keeps these, and when each partition was heard, for its checkpoint."""
        self._newest[:], self.wall, self.table[:, HEARD] = newest_times, wall, BEGINNING

    def absorb(self, snapshot: State, partitions: Array) -> None:
        """Takes these partitions from the snapshot of their reader. One that no reader has told of is out of reach."""
        heard = np.maximum(self.table[partitions, HEARD], snapshot["partitions"][partitions, HEARD])
        self.table[partitions] = snapshot["partitions"][partitions]
        self.table[partitions, HEARD] = heard
        self.table[self.table[:, STATUS] == _UNKNOWN, STATUS] = Status.UNREACHABLE
        np.maximum(self._newest, snapshot["newest"], out=self._newest)

    def forget_statuses(self) -> None:
        self.table[:, STATUS] = _UNKNOWN

    def wake_all(self, wall: int) -> None:
        self.table[:, HEARD] = wall

    def place(self, partitions: Array, times: Array, credible: Array, clock: int) -> Placed:
        """Gives each row its place. `credible` is its time as capped by when it arrived."""
        places = np.empty(len(times), np.int64)
        arguments = (partitions, times, credible, self._delay, clock, self.wall, places)
        decided_by_arrival = _place(self.table, self._newest, *arguments)
        return Placed(places, places > times, decided_by_arrival)

    def raise_all(self, time: int) -> None:
        """For a source whose rows are stamped as they are read: no partition can still send an earlier one."""
        self.table[:, MARK] = time

    def lowest(self) -> int:
        """The lowest watermark that holds the clock; END when none does."""
        if not self._known():
            return BEGINNING
        return max(BEGINNING, int(self.of_holders().min()))

    def ahead_of(self, clock: int) -> frozenset[int]:
        """The partitions that can be left unread without keeping the clock from passing `clock`."""
        return frozenset(np.flatnonzero(self.table[:, MARK] - self._delay > clock).tolist())

    def ended(self) -> bool:
        status = self.table[:, STATUS]
        return self._known() and bool(((status == Status.ENDED) | (status == _UNKNOWN)).all())

    def reachable(self) -> bool:
        return self._known() and not (self.table[:, STATUS] == Status.UNREACHABLE).any()

    def snapshot(self) -> State:
        return {"partitions": self.table.copy(), "newest": self._newest.copy(), "wall": np.array(self.wall)}

    def restore(self, state: State) -> None:
        self.table, self._newest, self.wall = state["partitions"], state["newest"], int(state["wall"])

    def _known(self) -> bool:
        return bool((self.table[:, STATUS] != _UNKNOWN).any())

    def of_holders(self) -> Array:
        """Each partition's watermark; END for one that does not hold the clock."""
        status = self.table[:, STATUS]
        idle = (status == Status.CAUGHT_UP) & (self.table[:, HEARD] <= self.wall - self.idle)
        released = idle | (status == Status.ENDED) | (status == _UNKNOWN)
        return np.where(released, END, self.table[:, MARK] - self._delay)
