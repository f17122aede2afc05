"""Two streams joined where their times are close."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from stream_dm.operators.base import Batch, Reject, TimeColumn
from stream_dm.operators.joins.pairs import Pairing, Residual
from stream_dm.operators.joins.recent import Reach, RecentRows
from stream_dm.operators.joins.side import Side
from stream_dm.operators.merging import Merger, Merging, interleaved
from stream_dm.operators.splitting import Owned
from stream_dm.state.base import State, nest, unnest

_MISSED = "a row that it could have joined had already gone out, since the input was silent"


class _ByInterval(Merging):
    """Pairs rows whose right time less left time is from `lower` to `upper` microseconds.

    A row is kept for as long as a row that is on time could match it. A late row meets those kept at its place.
    """

    def __init__(
        self,
        left: pa.Schema,
        right: pa.Schema,
        left_keys: Sequence[str],
        right_keys: Sequence[str],
        left_time: TimeColumn,
        right_time: TimeColumn,
        lower: int,
        upper: int,
        outer: bool,
        residual: Residual | None = None,
        identities: Mapping[str, str] | None = None,
    ) -> None:
        self._left = Side(left, left_keys, identities, left_time)
        self._right = Side(right, right_keys, identities, right_time)
        self._lower, self._upper = lower, upper
        # How far a partner's place can be before and after a left row's.
        self._behind = max(0, left_time.lag - right_time.lag - lower)
        self._ahead = max(0, right_time.lag - left_time.lag + upper)
        self._pairing = Pairing(self._left, self._right, outer, residual)
        self.schema = self._pairing.schema
        self._rights = RecentRows(self._right)
        self._lefts = RecentRows(self._left)
        self._prepare(residual)

    @abstractmethod
    def _prepare(self, residual: Residual | None) -> None:
        """Adds the Merger."""

    @property
    def _parts(self) -> dict[str, Merger | RecentRows]:
        return {"lefts": self._lefts, "rights": self._rights, "merger": self.merger}

    def keys(self, side: int, rows: pa.RecordBatch) -> list[pa.Array]:
        return (self._left, self._right)[side].keys(rows)

    def keep_keys(self, owned: Owned) -> None:
        self._lefts.keep_keys(owned)
        self._rights.keep_keys(owned)

    def snapshot(self) -> State:
        return {key: value for name, part in self._parts.items() for key, value in nest(name, part.snapshot()).items()}

    def restore(self, state: State) -> None:
        for name, part in self._parts.items():
            part.restore(unnest(name, state))

    def state_bytes(self) -> int:
        return sum(part.state_bytes() for part in self._parts.values())


class IntervalJoin(_ByInterval):
    """Each left row waits until its last partner can have come, and then goes out with all of them.

    A silence lets it go sooner. It is then kept until the clock passes it, to tell which right rows missed it.
    """

    @property
    def delay(self) -> int:
        """What it adds to left's places, and so to the lag of left's time column."""
        return self._ahead

    def _prepare(self, residual: Residual | None) -> None:
        self.merger = Merger([self._left.schema, self._right.schema], urgent=1)

    def admit(self, side: int, batch: Batch) -> Batch:
        return self._right.matchable(self._right.admit(batch)) if side else self._left.admit(batch, self.delay)

    def step(self, inputs: Sequence[Batch], reject: Reject) -> Batch:
        right = self.admit(1, inputs[1])
        span, right_clock = self._behind + self._ahead, right.times.clock
        if len(right) and len(self._lefts.log):
            self._reject_those_that_missed(right, span, reject)
        left, right = self.merger.step([self.admit(0, inputs[0]), right])
        if (early := int(left.places.searchsorted(right_clock))) < len(left):
            self._lefts.add(self._left.matchable(left.take(np.arange(early, len(left)))))
        self._lefts.expire(right_clock)
        self._rights.add(right)
        if len(left):
            pairs = self._rights.partners(self._left, left, Reach(-span, 0, self._lower, self._upper))
            output = self._pairing.join(left, pairs, self._rights.log, reject)
        else:
            output = self.no_rows(left.times)
        self._rights.expire(left.times.clock - span)
        return output

    def _reject_those_that_missed(self, right: Batch, span: int, reject: Reject) -> None:
        missed = np.zeros(len(right), np.bool_)
        for rows, _ in self._lefts.partners(self._right, right, Reach(0, span, -self._upper, -self._lower)):
            missed[rows] = True
        if missed.any():
            reject(self._right.as_given(right.take(np.flatnonzero(missed))), "late", _MISSED)


class PromptIntervalJoin(_ByInterval):
    """An inner join whose pairs go out with the later of their two rows, and have its place.

    So neither side's time column tells the place of a pair.
    """

    def _prepare(self, residual: Residual | None) -> None:
        self.merger = Merger([self._left.schema, self._right.schema])
        self._flipped = Pairing(self._left, self._right, False, residual, flipped=True)

    def admit(self, side: int, batch: Batch) -> Batch:
        own = (self._left, self._right)[side]
        return own.matchable(own.admit(batch))

    def step(self, inputs: Sequence[Batch], reject: Reject) -> Batch:
        left, right = self.merger.step([self.admit(0, inputs[0]), self.admit(1, inputs[1])])
        output = self._pair(left, right, reject) if len(left) or len(right) else self.no_rows(left.times)
        self._rights.expire(left.times.clock - self._behind)
        self._lefts.expire(left.times.clock - self._ahead)
        return output

    def _pair(self, left: Batch, right: Batch, reject: Reject) -> Batch:
        self._lefts.add(left)
        self._rights.add(right)
        # Of two rows with one place, the left one counts as the later.
        pairs = self._rights.partners(self._left, left, Reach(-self._behind, 0, self._lower, self._upper))
        by_left = self._pairing.join(left, pairs, self._rights.log, reject)
        pairs = self._lefts.partners(self._right, right, Reach(-self._ahead, -1, -self._upper, -self._lower))
        by_right = self._flipped.join(right, pairs, self._lefts.log, reject)
        return interleaved([by_right, by_left])
