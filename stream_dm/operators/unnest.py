"""Lists to rows."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from stream_dm.columns import values
from stream_dm.operators.base import Batch, Operator, Reject


class Unnest(Operator):
    """A row with the `carried` columns and `item` for each element of the list `items`; none for a NULL list."""

    def __init__(self, schema: pa.Schema, carried: Sequence[str], items: str, item: str) -> None:
        self.schema = pa.schema([*map(schema.field, carried), (item, schema.field(items).type.value_type)])
        self._carried = list(carried)
        self._items = items

    def step(self, inputs: Sequence[Batch], reject: Reject) -> Batch:
        (batch,) = inputs
        if not len(batch):
            return self.no_rows(batch.times)
        lists = batch.rows[self._items]
        lengths = values(lists.value_lengths().fill_null(0), np.int32)
        repeated = batch.with_rows(batch.rows.select(self._carried)).take(np.repeat(np.arange(len(batch)), lengths))
        return repeated.with_rows(
            pa.RecordBatch.from_arrays([*repeated.rows.columns, lists.flatten()], schema=self.schema)
        )
