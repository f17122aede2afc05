"""`LABEL .. AFTER`: the label comes with its row, and is kept from the model for a while."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from stream_dm.columns import Array, values
from stream_dm.models.classify.labels import LabelEncoder
from stream_dm.models.classify.late.schedule import Lessons, parts
from stream_dm.operators.base import Batch
from stream_dm.state.base import State
from stream_dm.state.row_log import RowLog

_SCHEMA = pa.schema({"place": pa.int64(), "label": pa.int32()})


class LabelsAfter:
    """Only a later row makes a label due, so neither silence nor the end of input does."""

    def __init__(self, column: str, delay: int, labels: LabelEncoder) -> None:
        self._column = column
        self._delay = delay
        self._labels = labels
        self._log = RowLog(_SCHEMA)

    @property
    def oldest(self) -> int:
        return self._log.start

    def step(self, inputs: Sequence[Batch]) -> tuple[Batch, Iterator[Lessons]]:
        (batch,) = inputs
        if not len(batch):
            return batch, iter(())
        labels = self._labels.encode(batch.rows.column(self._column))
        self._log.append(pa.record_batch([batch.places.copy(), labels], _SCHEMA))
        return batch, self._due(batch.places)

    def keep_rows(self, stays: Array) -> None:
        """Takes a flag for each waiting row, and numbers those that stay from 0."""
        old, self._log = self._log, RowLog(_SCHEMA)
        for first, stop in parts(old.start, old.end):
            self._log.append(old.read(first, stop).filter(stays[first - old.start : stop - old.start]))

    def statistics(self) -> dict[str, float]:
        return {"waiting_rows": len(self._log)}

    def snapshot(self) -> State:
        return self._log.snapshot()

    def restore(self, state: State) -> None:
        self._log.restore(state)

    def state_bytes(self) -> int:
        return self._log.state_bytes()

    def _due(self, places: Array) -> Iterator[Lessons]:
        for first, stop in parts(self._log.start, self._log.search(int(places[-1]) - self._delay)):
            rows = self._log.read(first, stop)
            self._log.drop_before(stop)
            after = places.searchsorted(values(rows["place"], np.int64) + self._delay, side="right")
            yield Lessons(np.arange(first, stop), values(rows["label"], np.int32), after)
