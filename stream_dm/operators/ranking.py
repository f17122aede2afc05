"""Top-N within a window, and ORDER BY and LIMIT on input that ends. Rows that tie stay in stream order."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import pyarrow as pa

from stream_dm.operators.base import BEGINNING, Batch, Operator, Reject, Times
from stream_dm.operators.row_codes import Codes, SortKey, latest, run_starts
from stream_dm.state.base import State, nest, unnest
from stream_dm.state.row_log import RowLog

__all__ = ["SortAtEnd", "SortKey", "TopN"]

_WORTH_TRIMMING = 4096


class TopN(Operator):
    """Ranks the rows that share a place and keys, and keeps the ranks up to `limit`.

    Such rows come in one batch, so it holds no state. The output is in the order (place, keys, rank).
    """

    def __init__(
        self,
        schema: pa.Schema,
        keys: Sequence[str],
        order: Sequence[SortKey],
        function: Literal["row_number", "rank", "dense_rank"],
        output: str,
        limit: int | None,
    ) -> None:
        self.schema = schema.append(pa.field(output, pa.int64()))
        self._keys = [SortKey(name) for name in keys]
        self._order, self._function, self._limit = order, function, limit

    def step(self, inputs: Sequence[Batch], reject: Reject) -> Batch:
        (batch,) = inputs
        if len(batch) == 0:
            return Batch.empty(self.schema, batch.times)
        groups = Codes.of_runs(batch.places).then(batch.rows, self._keys)
        peers = groups.then(batch.rows, self._order)
        order = peers.order()
        if self._function == "row_number":
            counted = np.arange(len(order))
        else:
            new_peers = run_starts(peers.numbers[order])
            counted = latest(new_peers) if self._function == "rank" else np.cumsum(new_peers)
        ranks = counted - counted[latest(run_starts(groups.numbers[order]))] + 1
        if self._limit is not None:
            kept = np.flatnonzero(ranks <= self._limit)
            order, ranks = order[kept], ranks[kept]
        ranked = batch.take(order)
        return ranked.with_rows(pa.RecordBatch.from_arrays([*ranked.rows.columns, pa.array(ranks)], schema=self.schema))


class SortAtEnd(Operator):
    """Emits the sorted rows from `offset` on when the input ends, all at the place of the last row.

    With a limit it holds about twice the rows that may be emitted. With no order it holds none, and passes
    them on as they come.
    """

    def __init__(self, schema: pa.Schema, order: Sequence[SortKey], limit: int | None, offset: int = 0) -> None:
        self.schema = schema
        self._order, self._offset = order, offset
        self._stop = None if limit is None else offset + limit
        # Saved rows are matched by position, since a restart may rename the columns.
        self._held = RowLog(pa.schema(field.with_name(str(i)) for i, field in enumerate(schema)))
        self._seen, self._last_place = 0, BEGINNING

    def step(self, inputs: Sequence[Batch], reject: Reject) -> Batch:
        (batch,) = inputs
        seen, self._seen = self._seen, self._seen + len(batch)
        if not self._order:
            wanted = range(self._seen)[self._offset : self._stop]
            return batch.take(np.arange(max(wanted.start, seen), wanted.stop) - seen)
        if len(batch):
            self._hold(batch.rows)
            self._last_place = int(batch.places[-1])
        if batch.times.ended:
            rows = self._take_leaders()[self._offset :]
            return Batch.derived(rows, np.full(len(rows), self._last_place), batch.times)
        if self._stop is not None and len(self._held) > 2 * self._stop + _WORTH_TRIMMING:
            self._hold(self._take_leaders())
        return Batch.empty(self.schema, Times(alarm=batch.times.alarm))

    def _hold(self, rows: pa.RecordBatch) -> None:
        self._held.append(pa.RecordBatch.from_arrays(rows.columns, schema=self._held.schema))

    def _take_leaders(self) -> pa.RecordBatch:
        held = self._held
        rows = pa.RecordBatch.from_arrays(held.read(held.start, held.end).columns, schema=self.schema)
        held.drop_before(held.end)
        if len(rows) == 0:
            return rows
        codes = Codes(np.zeros(len(rows), np.int64), 1).then(rows, self._order)
        return rows.take(codes.order()[: self._stop])

    def snapshot(self) -> State:
        return nest("held", self._held.snapshot()) | {"progress": np.array([self._seen, self._last_place])}

    def restore(self, state: State) -> None:
        self._held.restore(unnest("held", state))
        self._seen, self._last_place = state["progress"].tolist()

    def state_bytes(self) -> int:
        return self._held.state_bytes()
