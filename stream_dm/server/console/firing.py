"""The keys that are firing, from the alert's own state, so that those from before a restart are there too."""

import numpy as np
import pyarrow as pa

from stream_dm.columns import TIMESTAMP, empty_rows
from stream_dm.operators.alert.operator import Alert
from stream_dm.operators.alert.recency import FLUSH, SEEN, STATUS
from stream_dm.operators.alert.timers import FIRING, LATEST, SINCE


def firing_rows(alert: Alert, most: int) -> tuple[int | None, pa.RecordBatch]:
    """How many keys fire, and the latest row of those that began last. The caller holds the operator still.

    `alert_time` is when the key's rows began or, with `absent`, stopped. An alert without keys has no count.
    """
    episodes = alert._episodes
    if episodes is None or not episodes.firing:
        return (None if episodes is None else 0), empty_rows(alert.schema)
    table = episodes._keys.table
    entries = np.flatnonzero(table[:, STATUS] == FIRING)
    began = table[entries, SEEN if alert._kind == "absent" else SINCE]
    newest = np.argpartition(-began, min(most, len(began)) - 1)[:most]
    newest = newest[np.argsort(-began[newest], kind="stable")]
    count, times = len(newest), began[newest]
    columns = [
        *episodes._latest.take(table[entries[newest], LATEST]).columns,
        *(pa.repeat(text, count) for text in (alert._name, "firing", alert._severity)),
        pa.array(times + alert._lag, TIMESTAMP, mask=np.abs(times) >= FLUSH),
        pa.nulls(count, pa.string()),
    ]
    if alert._summary:
        columns.append(alert._summary(pa.record_batch(columns, names=alert.schema.names[:-1])).column(0))
    return episodes.firing, pa.RecordBatch.from_arrays(columns, schema=alert.schema)
