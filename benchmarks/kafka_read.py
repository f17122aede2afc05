"""Kafka to columns before any JSON is parsed, and back, against confluent-kafka on a real broker."""

import argparse
import contextlib
import statistics
import sys
import time
import uuid
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from confluent_kafka import OFFSET_BEGINNING, Consumer, Producer, TopicPartition

from benchmarks.harness import Cost, Ratio, measure_call, print_ratios, print_table
from stream_dm.columns import TIMESTAMP
from stream_dm.connector import Output, Resume, Sink, Status, Unavailable
from stream_dm.formats.encoder import encode
from stream_dm_connectors.kafka import CONNECTOR
from tests.broker import Broker, NoBroker, running_broker

PARTITIONS = 4
STEP_ROWS = 100_000
REPEATS = 3
# The name of the work, the producer's messages a batch, its compression, and the share of the events used.
READS = [
    ("read", 5000, "none", 1.0),
    ("read, lz4", 5000, "lz4", 1.0),
    ("read, batches of 1", 1, "none", 0.1),
    ("read, batches of 10, zstd", 10, "zstd", 0.25),
]


def make_events(count: int) -> pa.RecordBatch:
    """Each has a card, and about 100 bytes of JSON."""
    random = np.random.default_rng(1)
    cards = pc.binary_join_element_wise("card-", pa.array(random.integers(10**5, size=count)).cast("string"), "")
    fields = {
        "id": np.arange(count),
        "card": cards,
        "country": pa.array(["DE", "FR", "US", "JP"]).take(random.integers(4, size=count)),
        "amount": random.lognormal(3, 1, count).round(2),
        "ts": pa.array(1_700_000_000_000_000 + 1000 * np.arange(count), TIMESTAMP),
    }
    return pa.record_batch({"card": cards, "json": encode(pa.record_batch(fields), "json").cast("string")})


def read_ours(broker: Broker, topic: str) -> pa.ChunkedArray:
    with contextlib.closing(CONNECTOR.source(broker.url(topic), CONNECTOR.source_options())) as source:
        source.open({}, uuid.uuid4().hex, until_end=True)
        values = []
        while True:
            fetch = source.read(STEP_ROWS, 1.0, ())
            values += [records.column("_value") for records in fetch.records]
            if set(fetch.statuses.values()) == {Status.ENDED}:
                return pa.chunked_array(values)


def read_theirs(broker: Broker, topic: str, count: int) -> pa.ChunkedArray:
    """It takes only the values, while ours also makes columns of keys, times and offsets."""
    settings = {
        "group.id": "benchmark",
        "enable.auto.commit": False,
        "check.crcs": True,
        "fetch.queue.backoff.ms": 1,
        "fetch.wait.max.ms": 10,
    }
    with contextlib.closing(Consumer(broker.client_config(**settings))) as consumer:
        consumer.list_topics(topic)
        consumer.assign([TopicPartition(topic, number, OFFSET_BEGINNING) for number in range(PARTITIONS)])
        values = []
        while count:
            messages = consumer.consume(min(count, 5000), 1.0)
            values.append(pa.array([message.value() for message in messages], pa.binary()))
            count -= len(messages)
        return pa.chunked_array(values)


def open_sink(broker: Broker, topic: str) -> Sink:
    """An exactly-once sink of one text column, which is also the key."""
    options = CONNECTOR.sink_options.parse({"format": "text", "key": "json"})
    sink = CONNECTOR.sink(broker.url(topic), options, pa.schema({"json": pa.string()}))
    while True:
        with contextlib.suppress(Unavailable):
            sink.open(Resume(uuid.uuid4().hex))
            return sink
        time.sleep(0.1)


def steps_of(events: pa.RecordBatch, size: int) -> list[Output]:
    parts = [events.select(["json"]).slice(start, size) for start in range(0, len(events), size)]
    return [Output(number, rows, pa.nulls(len(rows), TIMESTAMP)) for number, rows in enumerate(parts, 1)]


def compare_writes(broker: Broker, events: pa.RecordBatch) -> Ratio:
    steps, topics = steps_of(events, STEP_ROWS), [broker.create_topic(PARTITIONS) for _ in range(2)]
    with contextlib.closing(open_sink(broker, topics[0])) as sink:
        ours, _ = measure_call(lambda: [sink.write([step]) for step in steps])
    settings = {"transactional.id": uuid.uuid4().hex, "partitioner": "murmur2", "retry.backoff.ms": 1}
    producer = Producer(broker.client_config(**settings, **{"queue.buffering.max.messages": 2 * STEP_ROWS}))
    producer.init_transactions()
    producer.list_topics(topics[1])
    # It is handed Python objects that are already made.
    lists = [step.rows.column(0).cast(pa.binary()).to_pylist() for step in steps]

    def write_theirs() -> None:
        for values in lists:
            producer.begin_transaction()
            for value in values:
                producer.produce(topics[1], value, value)
            producer.commit_transaction()

    theirs, _ = measure_call(write_theirs)
    expect_same([read_theirs(broker, topic, len(events)) for topic in topics])
    for topic in topics:
        broker.delete_topic(topic)
    return ratio("write, keyed, in transactions", len(events), ours, theirs, None)


def compare_reads(broker: Broker, events: pa.RecordBatch, work: str, batch: int, codec: str) -> Ratio:
    topic = broker.create_topic(PARTITIONS)
    messages = ({"key": row["card"], "value": row["json"]} for row in events.to_pylist())
    broker.produce(topic, messages, {"batch.num.messages": batch, "compression.type": codec, "max.in.flight": 5})
    ours, our_values = measure_call(lambda: read_ours(broker, topic), REPEATS)
    theirs, their_values = measure_call(lambda: read_theirs(broker, topic, len(events)), REPEATS)
    expect_same([our_values, their_values])
    broker.delete_topic(topic)
    return ratio(work, len(events), ours, theirs, goal=2)


def commit_milliseconds(broker: Broker, events: pa.RecordBatch) -> list[float]:
    """The time of each of many small transactions, once the sink is warm."""
    topic = broker.create_topic(PARTITIONS)
    with contextlib.closing(open_sink(broker, topic)) as sink:
        costs = [measure_call(lambda step=step: sink.write([step]))[0] for step in steps_of(events[:3000], 10)]
    broker.delete_topic(topic)
    return [1000 * cost.wall for cost in costs[50:]]


def expect_same(sides: Sequence[pa.ChunkedArray]) -> None:
    if not sides[0].sort().equals(sides[1].sort()):
        sys.exit("The two clients disagree about the messages.")


def ratio(work: str, count: int, ours: Cost, theirs: Cost, goal: float | None) -> Ratio:
    note = f"{theirs.cpu / ours.cpu:.1f}x by CPU time"
    return Ratio(work, "confluent-kafka", count / ours.wall, count / theirs.wall, goal, note)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=2_000_000)
    events = make_events(parser.parse_args().events)
    try:
        with running_broker() as broker:
            commits = statistics.quantiles(commit_milliseconds(broker, events), n=100)
            ratios = [
                compare_reads(broker, events[: int(share * len(events))], work, batch, codec)
                for work, batch, codec, share in READS
            ]
            ratios.append(compare_writes(broker, events))
    except NoBroker as reason:
        sys.exit(f"No Kafka broker: {reason}")
    print_ratios("Kafka, without JSON", ratios)
    times = [f"{commits[percentile - 1]:.1f} ms" for percentile in (50, 99)]
    print_table("A transaction of 10 rows", ("Median", "99th percentile"), [times])


if __name__ == "__main__":
    main()
