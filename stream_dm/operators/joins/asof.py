"""Each left row joined to the right row that was the latest at its time."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from stream_dm.columns import Array
from stream_dm.jit import inline, kernel
from stream_dm.operators.base import BEGINNING, Batch, Reject, TimeColumn, Times
from stream_dm.operators.joins.pairs import Pairing, only_partners
from stream_dm.operators.joins.side import Side, flagged, slices, thinned
from stream_dm.operators.merging import Merger, Merging
from stream_dm.operators.splitting import Owned
from stream_dm.state.arrays import grown, read_only
from stream_dm.state.base import State, nest, unnest
from stream_dm.state.row_log import RowLog

# A row that is on time needs only the latest. The others are for late rows.
VERSIONS = 4

_TIME, _NUMBER = range(2)
_NO_PARTNER, _FORGOTTEN = -1, -2
_SPARE_ROWS = 4096
_TOO_LATE = f"the ASOF join keeps {VERSIONS} rows for each key, and all of them are later than this one"


class AsofJoin(Merging):
    """With `strict`, the right time must be less than the left, not equal. Of equal right times, the last row wins.

    Only the log of right rows is saved, and the index is built from it again.
    """

    def __init__(
        self,
        left: pa.Schema,
        right: pa.Schema,
        left_keys: Sequence[str],
        right_keys: Sequence[str],
        left_time: TimeColumn,
        right_time: TimeColumn,
        strict: bool,
        outer: bool,
        identities: Mapping[str, str] | None = None,
    ) -> None:
        self._left = Side(left, left_keys, identities, left_time)
        self._right = Side(right, right_keys, identities, right_time)
        self._strict = int(strict)
        # Moved by this, a right row has the place of the first left row that may take it.
        self._shift = left_time.lag - right_time.lag + self._strict
        self.merger = Merger([self._left.schema, self._right.schema], urgent=1)
        self._pairing = Pairing(self._left, self._right, outer, None)
        self.schema = self._pairing.schema
        self._load(RowLog(self._right.schema))

    def admit(self, side: int, batch: Batch) -> Batch:
        return self._right.matchable(self._right.admit(batch, self._shift)) if side else self._left.admit(batch)

    def keys(self, side: int, rows: pa.RecordBatch) -> list[pa.Array]:
        return (self._left, self._right)[side].keys(rows)

    def step(self, inputs: Sequence[Batch], reject: Reject) -> Batch:
        left, right = self.merger.step([self.admit(0, inputs[0]), self.admit(1, inputs[1])])
        if not len(left) and not len(right):
            return self.no_rows(left.times)
        partners = self._advance(self._log.end, right.rows, right.places, left)
        self._log.append(right.rows)
        if len(forgotten := np.flatnonzero(partners == _FORGOTTEN)):
            reject(self._left.as_given(left.take(forgotten)), "late", _TOO_LATE)
        output = self._pairing.join(left, only_partners(partners), self._log, reject)
        if len(self._log) > 2 * self._kept + _SPARE_ROWS:
            self._thin()
        return output

    def snapshot(self) -> State:
        return nest("merger", self.merger.snapshot()) | nest("log", self._log.snapshot())

    def restore(self, state: State) -> None:
        self.merger.restore(unnest("merger", state))
        self._log.restore(unnest("log", state))
        self._load(self._log)

    def keep_keys(self, owned: Owned) -> None:
        self._load(thinned(self._log, flagged(self._log, lambda rows: owned(self._right.keys(rows)))))

    def state_bytes(self) -> int:
        return self.merger.state_bytes() + self._log.state_bytes() + self._keys.state_bytes() + self._versions.nbytes

    def _load(self, log: RowLog) -> None:
        self._log, self._kept = log, 0
        self._keys = self._right.new_index()
        # For each key, its latest rows from the newest: one cache line.
        self._versions: Array = np.empty((0, VERSIONS, 2), np.int64)
        for first, rows in slices(log):
            self._advance(first, rows, np.zeros(len(rows), np.int64), Batch.empty(self._left.schema, Times()))

    def _advance(self, first: int, rows: pa.RecordBatch, places: Array, left: Batch) -> Array:
        """Takes in right rows numbered from `first`, and returns the partner of each left row among them."""
        rights = (self._keys.slots(self._right.keys(rows), len(rows)), read_only(places), self._right.times(rows))
        self._versions = grown(self._versions, self._keys.size, BEGINNING)
        times = self._left.times(left.rows) - self._strict
        lefts = (self._left.find(self._keys, left.rows), read_only(left.places), times)
        partners = np.empty(len(left), np.int64)
        self._kept += _match(self._versions, first, rights, lefts, partners)
        return partners

    def _thin(self) -> None:
        numbers = self._versions[: self._keys.size, :, _NUMBER]
        wanted = np.zeros(len(self._log), np.bool_)
        wanted[numbers[numbers >= 0]] = True
        self._log = thinned(self._log, wanted)
        numbers[:] = np.where(numbers >= 0, (wanted.cumsum() - 1)[numbers.clip(0)], numbers)


@kernel
def _match(
    versions: Array, first: int, rights: tuple[Array, Array, Array], lefts: tuple[Array, Array, Array], partners: Array
) -> int:
    """Returns by how many the kept versions grew."""
    right_slots, right_places, right_times = rights
    slots, places, times = lefts
    row = growth = 0
    for right in range(len(right_slots) + 1):
        while row < len(slots) and (right == len(right_slots) or places[row] < right_places[right]):
            known = slots[row] >= 0 and times[row] > BEGINNING
            partners[row] = _latest(versions, slots[row], times[row]) if known else _NO_PARTNER
            row += 1
        if right < len(right_slots):
            growth += _insert(versions, right_slots[right], right_times[right], first + right)
    return growth


@inline
def _latest(versions: Array, slot: int, time: int) -> int:
    for age in range(VERSIONS):
        if versions[slot, age, _TIME] <= time:
            return int(max(_NO_PARTNER, versions[slot, age, _NUMBER]))
    return _FORGOTTEN


@inline
def _insert(versions: Array, slot: int, time: int, number: int) -> int:
    for age in range(VERSIONS):
        old_time, old_number = versions[slot, age, _TIME], versions[slot, age, _NUMBER]
        if old_time <= time:
            versions[slot, age, _TIME], versions[slot, age, _NUMBER] = time, number
            if old_time == BEGINNING:
                return 1
            if old_time == time:
                break
            time, number = old_time, old_number
    return 0
