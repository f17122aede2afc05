"""Inputs whose clocks differ, brought to one time."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from stream_dm.columns import concat_rows, values
from stream_dm.operators.base import BEGINNING, Batch, Operator, Reject, Times
from stream_dm.state.base import State, nest, unnest
from stream_dm.state.row_log import RowLog

# No column of a query has an empty name.
_PLACE = pa.field("", pa.int64())


class Merger:
    """Holds back the rows of the inputs that are ahead, so that all are released up to one common `Times`.

    In a silence, held rows go when `now` has passed them on every input. The clock then moves up to them, as it does
    after a window, and what the other inputs bring later takes that place. With `urgent`, only the rows of that many
    first inputs are a reason to do so.
    """

    def __init__(self, schemas: Sequence[pa.Schema], urgent: int | None = None) -> None:
        self.schemas, self.urgent = schemas, urgent
        self._held = [Held(schema) for schema in schemas]
        self._floor = BEGINNING

    def step(self, inputs: Sequence[Batch]) -> list[Batch]:
        inputs = [self._raised(batch) for batch in inputs]
        before, times = self._cut(self._held, inputs)
        return [held.release(before, batch, times) for held, batch in zip(self._held, inputs, strict=True)]

    def _cut(self, kept: Sequence["Held"], inputs: Sequence[Batch]) -> tuple[int, Times]:
        """The place before which rows go, and the times with which they do. Of the rows it reads only the places."""
        clock = max(self._floor, min(batch.times.clock for batch in inputs))
        now = max(clock, min(batch.times.now for batch in inputs))
        alarm = max(clock, min(batch.times.alarm for batch in inputs))
        before = clock
        # An input that has let go of rows at its own clock is idle, and has no others there to wait for.
        if any(len(batch) and batch.times.clock <= clock <= batch.places[-1] for batch in inputs):
            before += 1
        if now > clock:
            waiting = list(zip(kept, inputs, strict=True))[: self.urgent]
            last = max(held.last_before(now, batch) for held, batch in waiting)
            before = max(before, last + 1)
            if last > clock:
                self._floor = clock = before
        return before, Times(clock, now, max(alarm, clock))

    def snapshot(self) -> State:
        state: State = {"floor": np.array([self._floor])}
        for number, held in enumerate(self._held):
            state |= nest(str(number), held.log.snapshot())
        return state

    def restore(self, state: State) -> None:
        self._floor = int(state["floor"][0])
        for number, held in enumerate(self._held):
            held.log.restore(unnest(str(number), state))

    def state_bytes(self) -> int:
        return sum(held.log.state_bytes() for held in self._held)

    def _raised(self, batch: Batch) -> Batch:
        if not len(batch) or batch.places[0] >= self._floor:
            return batch
        return Batch(batch.rows, np.maximum(batch.places, self._floor), batch.origins, batch.times)


class Merging(Operator):
    """Its inputs pass a Merger, and then rows of different keys have nothing to do with each other.

    Each row that it gives has the origin of a row of an urgent input. They come by place, then from the last input to
    the first, and then in the order of those rows.
    """

    merger: Merger

    @abstractmethod
    def admit(self, side: int, batch: Batch) -> Batch:
        """One input as the Merger gets it. This changes no state."""

    @abstractmethod
    def keys(self, side: int, rows: pa.RecordBatch) -> list[pa.Array]:
        """Those of rows that it has admitted."""


class Held:
    def __init__(self, schema: pa.Schema) -> None:
        self.log = RowLog(schema.insert(0, _PLACE))

    def last_before(self, place: int, batch: Batch) -> int:
        """The highest place below this one, among the held rows and the batch."""
        if count := int(batch.places.searchsorted(place)):
            return int(batch.places[count - 1])
        stop = self.log.search(place)
        return int(self.log.read(stop - 1, stop).column(0)[0].as_py()) if stop > self.log.start else BEGINNING

    def release(self, before: int, batch: Batch, times: Times) -> Batch:
        count = int(batch.places.searchsorted(before))
        rows = batch.rows if count == len(batch) else batch.rows.slice(0, count)
        parts = [Batch(rows, batch.places[:count], batch.origins[:count], times)]
        if len(self.log) and (stop := self.log.search(before)) > self.log.start:
            due = self.log.read(self.log.start, stop)
            self.log.drop_before(stop)
            parts.insert(0, Batch.derived(due.remove_column(0), values(due.column(0), np.int64), times))
        if count < len(batch):
            columns = [pa.array(batch.places[count:]), *batch.rows.slice(count).columns]
            self.log.append(pa.RecordBatch.from_arrays(columns, schema=self.log.schema))
        return _end_to_end(parts)


def interleaved(batches: Sequence[Batch]) -> Batch:
    """Batches of one schema and one `Times` as one, ordered by place and then as they are listed."""
    joined = _end_to_end(batches)
    if (joined.places[1:] >= joined.places[:-1]).all():
        return joined
    # The stable sort of int64 merges the runs that it finds.
    return joined.take(np.argsort(joined.places, kind="stable"))


def _end_to_end(batches: Sequence[Batch]) -> Batch:
    filled = [batch for batch in batches if len(batch)] or batches[:1]
    if len(filled) == 1:
        return filled[0]
    places = np.concatenate([batch.places for batch in filled])
    origins = np.concatenate([batch.origins for batch in filled])
    return Batch(concat_rows([batch.rows for batch in filled]), places, origins, filled[0].times)


class Delay(Operator):
    """Moves rows to later places, which makes them wait in the Merger that follows."""

    def __init__(self, schema: pa.Schema, by: int) -> None:
        self.schema = schema
        self._by = by

    def step(self, inputs: Sequence[Batch], reject: Reject) -> Batch:
        (batch,) = inputs
        return Batch(batch.rows, batch.places + self._by, batch.origins, batch.times.shifted(self._by))


class UnionAll(Operator):
    """The rows of several inputs with one schema, by place and then by input."""

    def __init__(self, schema: pa.Schema, count: int) -> None:
        self.schema = schema
        self._merger = Merger([schema] * count)

    def step(self, inputs: Sequence[Batch], reject: Reject) -> Batch:
        return interleaved(self._merger.step(inputs))

    def snapshot(self) -> State:
        return self._merger.snapshot()

    def restore(self, state: State) -> None:
        self._merger.restore(state)

    def state_bytes(self) -> int:
        return self._merger.state_bytes()
