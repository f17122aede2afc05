"""Turns a query's rows into notifications."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from stream_dm.columns import TIMESTAMP, empty_rows
from stream_dm.errors import UsageError
from stream_dm.operators.alert.episodes import Changes, Episodes
from stream_dm.operators.alert.ids import Ids
from stream_dm.operators.alert.options import AlertOptions
from stream_dm.operators.alert.recency import FLUSH
from stream_dm.operators.alert.summary import summary_query
from stream_dm.operators.alert.timers import FIRED
from stream_dm.operators.base import BEGINNING, Batch, Operator, Reject, Times
from stream_dm.options import OptionError
from stream_dm.state.base import State, nest, unnest

_ADDED = pa.schema(
    {
        "alert_name": pa.string(),
        "alert_status": pa.string(),
        "alert_severity": pa.string(),
        "alert_time": TIMESTAMP,
        "alert_id": pa.string(),
    }
)
_SUMMARY = pa.field("alert_summary", pa.string())


class Alert(Operator):
    """`slide` is that of the query's window. Without `timed` the rows have no time, so no timer runs."""

    def __init__(
        self,
        schema: pa.Schema,
        name: str,
        keys: Sequence[str],
        options: AlertOptions,
        slide: int | None,
        timed: bool,
    ) -> None:
        plain = pa.schema([*schema, *_ADDED])
        self.schema = plain if options.summary is None else plain.append(_SUMMARY)
        for column in schema.names:
            if column.lower() in self.schema.names[len(schema) :]:
                raise UsageError(f"Alert {name} adds a column {column} itself. Rename the query's with AS.")
        if options.timer and not timed:
            raise OptionError(options.timer, f"{options.timer} needs time to pass, and these rows have no time.")
        self._name = name
        self._severity = options.severity
        self._timed = timed
        # A window's result is placed just before its end, and people know it by the end.
        self._lag = 1 if slide else 0
        self._summary = None if options.summary is None else summary_query(options.summary, plain)
        self._episodes = Episodes(schema, keys, options, slide) if keys or options.timer else None
        # Saved keys mean nothing to the opposite kind of alert.
        self._kind = "absent" if options.absent else "present"
        self._ids = Ids(name)
        self._notified = 0

    def step(self, inputs: Sequence[Batch], reject: Reject) -> Batch:
        batch, times = inputs[0], inputs[0].times
        if not self._timed:
            batch = Batch(batch.rows, np.full(len(batch), BEGINNING), batch.origins, Times())
        if self._episodes:
            found = self._episodes.advance(batch)
        else:
            found = Changes(batch.rows, np.full(len(batch), FIRED), batch.places) if len(batch) else None
        if found is None:
            return self.no_rows(times)
        # A timer can run ahead of the clock, but a place cannot, and never falls.
        ceiling = batch.places.max(initial=times.clock)
        places = np.maximum.accumulate(np.maximum(np.minimum(found.times, ceiling), self._ids.position[0]))
        self._notified += len(places)
        ids = self._ids.next([*found.rows.columns, pa.array(np.ascontiguousarray(found.kinds))], places)
        return Batch.derived(self._notifications(found, ids), places, times)

    def snapshot(self) -> State:
        episodes = self._episodes.snapshot() if self._episodes else {}
        own = {"position": self._ids.position.copy(), "notified": np.array([self._notified])}
        return own | nest(self._kind, episodes)

    def restore(self, state: State) -> None:
        self._ids.position, self._notified = state["position"], int(state["notified"][0])
        if self._episodes and (saved := unnest(self._kind, state)):
            self._episodes.restore(saved)

    def state_bytes(self) -> int:
        return self._episodes.state_bytes() if self._episodes else 0

    def statistics(self) -> Mapping[str, float]:
        return {"notifications": self._notified} | ({"firing": self._episodes.firing} if self._episodes else {})

    def firing_rows(self, most: int) -> tuple[int | None, pa.RecordBatch]:
        """How many keys fire (None without keys), and the latest row of those that began last, with no id."""
        if self._episodes is None or not self._episodes.firing:
            return (None if self._episodes is None else 0), empty_rows(self.schema)
        found = self._episodes.latest_firing(most)
        return self._episodes.firing, self._notifications(found, pa.nulls(len(found.rows), pa.string()))

    def _notifications(self, changes: Changes, ids: pa.Array) -> pa.RecordBatch:
        timeless = np.abs(changes.times) >= FLUSH
        columns = [
            *changes.rows.columns,
            pa.repeat(self._name, len(ids)),
            pa.array(["firing", "resolved"]).take(np.ascontiguousarray(changes.kinds)),
            pa.repeat(self._severity, len(ids)),
            pa.array(changes.times + self._lag, TIMESTAMP, mask=timeless),
            ids,
        ]
        if self._summary:
            columns.append(self._summary(pa.record_batch(columns, names=self.schema.names[:-1])).column(0))
        return pa.RecordBatch.from_arrays(columns, schema=self.schema)
