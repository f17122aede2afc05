"""A query in Quix Streams, exactly-once. Messages are keyed by card already, so nothing is repartitioned."""

import sys
from datetime import UTC, datetime

from quixstreams import Application
from quixstreams.dataframe.windows import Count, Sum

work, address, events, answer, group, state, delay_seconds = sys.argv[1:]
grace_ms = 1000 * int(delay_seconds)


def event_time(value, *_):
    return round(datetime.fromisoformat(value["ts"]).timestamp() * 1000)


def as_row(window, card, *_):
    start = datetime.fromtimestamp(window["start"] / 1000, UTC).isoformat()
    return {"window_start": start, "card": card, "n": window["n"], "total": window["total"]}


no_telemetry = {"enable.metrics.push": False}
app = Application(
    address,
    consumer_group=group,
    auto_offset_reset="earliest",
    processing_guarantee="exactly-once",
    commit_interval=3,
    state_dir=state,
    loglevel="WARNING",
    consumer_extra_config={"heartbeat.interval.ms": 300, "fetch.queue.backoff.ms": 10, **no_telemetry},
    producer_extra_config={"linger.ms": 50, **no_telemetry},
)
# Its JSON is read and written by orjson.
if work == "pass":
    rows = app.dataframe(app.topic(events))
else:
    rows = app.dataframe(app.topic(events, key_deserializer="str", timestamp_extractor=event_time))
    windows = rows.hopping_window(60_000, 10_000, grace_ms) if work == "hop" else rows.tumbling_window(60_000, grace_ms)
    rows = windows.agg(n=Count(), total=Sum("amount")).final().apply(as_row, metadata=True)
rows.to_topic(app.topic(answer, key_serializer="bytes" if work == "pass" else "str"))
app.run()
