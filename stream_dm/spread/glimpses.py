"""How a window that holds some of the keys keeps time with one that holds all.

A silence closes only windows that hold rows, of whichever key. So each shard is also given one blank row of a key
that it does not own, as late in time as the step's rows are, and whatever comes of that row is dropped.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from stream_dm.columns import concat_rows, present, values
from stream_dm.operators.base import BEGINNING, DERIVED, Batch
from stream_dm.plan.physical import Keying
from stream_dm.spread.ranges import Range


def glimpse_of(batch: Batch, keying: Keying) -> Batch:
    """The key and time of the newest of one or more rows, and of the last."""
    numbers = [len(batch) - 1]
    if keying.time:
        numbers.insert(0, _newest(batch.rows[keying.time]))
    names = dict.fromkeys([*keying.columns, *filter(None, [keying.time])])
    return batch.with_rows(batch.rows.select(list(names))).take(np.array(numbers))


class Pacer:
    """Adds the blank row for one shard. It always has the same key, so that such keys do not pile up."""

    def __init__(self, keying: Keying, owned: Range) -> None:
        self._keying, self._owned = keying, owned
        self._blank: pa.RecordBatch | None = None

    def paced(self, batch: Batch, glimpses: Sequence[Batch]) -> Batch:
        """`glimpses` are of the rows of all keys, in one or more parts."""
        seen = concat_rows([glimpse.rows for glimpse in glimpses])
        row = self._blank = self._blank or self._blank_row(seen, batch.rows.schema)
        if row is None:
            # The shard has those very rows itself.
            return batch
        if time := self._keying.time:
            at = row.schema.get_field_index(time)
            if time in self._keying.columns:
                return self._with_foreign_rows(batch, seen, glimpses)
            row = row.set_column(at, row.schema.field(at), seen[time].slice(_newest(seen[time]), 1))
        return _followed_by(batch, row, glimpses)

    def _blank_row(self, seen: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch | None:
        foreign = self._foreign(seen)
        return _widened(foreign.slice(0, 1), schema) if len(foreign) else None

    def _with_foreign_rows(self, batch: Batch, seen: pa.RecordBatch, glimpses: Sequence[Batch]) -> Batch:
        """Where the time is part of the key, another time would make another key."""
        return _followed_by(batch, _widened(self._foreign(seen), batch.rows.schema), glimpses)

    def _foreign(self, seen: pa.RecordBatch) -> pa.RecordBatch:
        return seen.filter(~self._owned.owns([seen[name] for name in self._keying.columns]))


def _newest(times: pa.Array) -> int:
    numbers = values(times, np.int64)
    return int((np.where(present(times), numbers, BEGINNING) if times.null_count else numbers).argmax())


def _widened(rows: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    columns = [rows[f.name] if f.name in rows.schema.names else pa.nulls(len(rows), f.type) for f in schema]
    return pa.RecordBatch.from_arrays(columns, schema=schema)


def _followed_by(batch: Batch, rows: pa.RecordBatch, glimpses: Sequence[Batch]) -> Batch:
    last = max(glimpse.places[-1] for glimpse in glimpses)
    places = np.concatenate([batch.places, np.full(len(rows), last)])
    origins = np.concatenate([batch.origins, np.full(len(rows), DERIVED)])
    return replace(batch, rows=concat_rows([batch.rows, rows]), places=places, origins=origins)
