"""The aggregate calls of one window or frame, handled together."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from stream_dm.aggregates.base import AggregateCall
from stream_dm.columns import Array, empty_rows, flags
from stream_dm.state.base import State, nest, unnest


class Calls:
    """Calls that compute the same thing run once. Lists of columns follow the order of `distinct`."""

    def __init__(self, schema: pa.Schema, calls: Sequence[AggregateCall]) -> None:
        by_identity = {call.identity: call for call in calls}
        self.distinct = list(by_identity.values())
        self.fields = [pa.field(call.output, call.aggregate.result_type) for call in calls]
        self._positions = [list(by_identity).index(call.identity) for call in calls]
        self._schema = schema

    def prepare(self, rows: pa.RecordBatch) -> list[pa.Array]:
        every_row = np.ones(len(rows), np.bool_)
        return [
            call.aggregate.prepare(
                [rows.column(name) for name in call.arguments],
                every_row if call.where is None else flags(rows.column(call.where)),
            )
            for call in self.distinct
        ]

    def prepare_nothing(self) -> list[pa.Array]:
        return self.prepare(empty_rows(self._schema))

    def run(self, program: Array, prepared: Sequence[pa.Array], cells: int) -> list[pa.Array]:
        pairs = zip(self.distinct, prepared, strict=True)
        return [call.aggregate.run(program, column, cells) for call, column in pairs]

    def outputs(self, results: Sequence[pa.Array]) -> list[pa.Array]:
        """The columns of `fields`."""
        return [results[position] for position in self._positions]

    def compact(self, kept: Array) -> None:
        if len(kept):
            # A call added at a restart has no cells until it has run.
            self.run(np.empty((0, 3), np.int32), self.prepare_nothing(), int(kept.max()) + 1)
        for call in self.distinct:
            call.aggregate.compact(kept.astype(np.int32))

    def snapshot(self) -> State:
        state: State = {}
        for call in self.distinct:
            state |= nest(f"calls/{call.identity}", call.aggregate.snapshot())
        return state

    def restore(self, state: State) -> None:
        for call in self.distinct:
            if saved := unnest(f"calls/{call.identity}", state):
                call.aggregate.restore(saved)

    def state_bytes(self) -> int:
        return sum(call.aggregate.state_bytes() for call in self.distinct)
