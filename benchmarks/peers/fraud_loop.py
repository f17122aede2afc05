"""The fraud example as a plain loop over kafka-python and river, writing in transactions. It saves no state."""

import heapq
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from datetime import datetime

import orjson
from kafka import KafkaConsumer, KafkaProducer, OffsetAndMetadata, TopicPartition
from river import ensemble, tree

address, events, answer, alerts, group, partitions, delay_seconds, label_delay_seconds = sys.argv[1:]
DELAY_MS, LABEL_DELAY_MS = 1000 * int(delay_seconds), 1000 * int(label_delay_seconds)
RESOLVE_AFTER_MS = 300_000
# River's trees are several times quicker when every feature is a number.
COUNTRIES = ("US", "DE", "GB", "FR", "ES", "IT", "NL", "BR", "IN", "JP", "NG", "RO")
ONE_HOT = {country: {other: float(other == country) for other in COUNTRIES} for country in COUNTRIES}


class Frame:
    def __init__(self, length_ms):
        self.length_ms, self.rows, self.total = length_ms, deque(), 0.0

    def add(self, now, amount):
        self.rows.append((now, amount))
        self.total += amount
        while self.rows[0][0] < now - self.length_ms:
            self.total -= self.rows.popleft()[1]


frames = defaultdict(lambda: (Frame(5_000), Frame(3_600_000)))
model = ensemble.AdaBoostClassifier(tree.HoeffdingTreeClassifier(), n_models=10, seed=1)
unlabelled, firing, suspect_spend = deque(), OrderedDict(), Counter()


def features_of(now, payment):
    recent, hour = frames[payment["card"]]
    amount = payment["amount"]
    recent.add(now, amount)
    hour.add(now, amount)
    usual = hour.total / len(hour.rows)
    return {"amount": amount, "recent_payments": len(recent.rows), "vs_usual": amount / usual}


def process(now, payment):
    features = features_of(now, payment)
    if payment["id"] % 100 == 0:
        producer.send(answer, orjson.dumps({"id": payment["id"], **features}))
    features |= ONE_HOT[payment["country"]]
    while unlabelled and unlabelled[0][0] < now - LABEL_DELAY_MS:
        model.learn_one(*unlabelled.popleft()[1:])
    probability = model.predict_proba_one(features).get(True, 0.0)
    unlabelled.append((now, features, payment["is_fraud"]))

    while firing and next(iter(firing.values()))[0] < now - RESOLVE_AFTER_MS:
        producer.send(alerts, orjson.dumps(firing.popitem(last=False)[1][1] | {"alert_status": "resolved"}))
    if probability > 0.9:
        suspect_spend[payment["country"]] += payment["amount"]
        alert = payment | {"probability": round(probability, 2)}
        if firing.pop(payment["card"], None) is None:
            producer.send(alerts, orjson.dumps(alert | {"alert_status": "firing"}))
        firing[payment["card"]] = now, alert


consumer = KafkaConsumer(
    bootstrap_servers=address,
    auto_offset_reset="earliest",
    enable_auto_commit=False,
    isolation_level="read_committed",
    max_poll_records=10_000,
)
newest = {TopicPartition(events, number): 0 for number in range(int(partitions))}
consumer.assign(list(newest))
producer = KafkaProducer(bootstrap_servers=address, transactional_id=group, linger_ms=50)
producer.init_transactions()
waiting = []
while True:
    if not (fetched := consumer.poll(timeout_ms=1000)):
        continue
    producer.begin_transaction()
    for partition, messages in fetched.items():
        for message in messages:
            payment = orjson.loads(message.value)
            now = round(datetime.fromisoformat(payment["ts"]).timestamp() * 1000)
            newest[partition] = max(newest[partition], now)
            heapq.heappush(waiting, (now, partition.partition, message.offset, payment))
    watermark = min(newest.values()) - DELAY_MS
    while waiting and waiting[0][0] < watermark:
        now, _, _, payment = heapq.heappop(waiting)
        process(now, payment)
    offsets = {partition: OffsetAndMetadata(messages[-1].offset + 1, "", -1) for partition, messages in fetched.items()}
    producer.send_offsets_to_transaction(offsets, group)
    producer.commit_transaction()
