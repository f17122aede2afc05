"""Sends messages to their partitions' leaders."""

import math
import time

from kafka import errors
from kafka.protocol.producer import ProduceRequest

from stream_dm.columns import Array
from stream_dm_connectors.kafka.client import Client, Topic, check
from stream_dm_connectors.kafka.encoding import Messages, Stamp
from stream_dm_connectors.kafka.settings import Address, Compression
from stream_dm_connectors.kafka.transactions import Transactions

_REQUEST_BYTES = 8 * 2**20
_TOO_LARGE = (errors.MessageSizeTooLargeError.errno, errors.RecordListTooLargeError.errno)
_ALL_REPLICAS = -1


class Producer:
    """A partition has one batch under way at a time, which keeps its messages in order whatever fails."""

    def __init__(self, client: Client, codec: Compression, transactions: Transactions | None) -> None:
        self._client, self._codec, self._transactions = client, codec, transactions
        self._batch_bytes = client.settings.batch_size
        self._topic: Topic | None = None
        self._found_at = -math.inf

    async def topic(self) -> Topic:
        if not self._topic or time.monotonic() - self._found_at > self._client.settings.metadata_max_age_ms / 1000:
            self._topic, self._found_at = await self._client.find_topic(create=True), time.monotonic()
        return self._topic

    def forget_leaders(self) -> None:
        self._topic = None

    async def send(self, messages: Messages, unsent: dict[int, Array]) -> None:
        """Takes rows out of `unsent` as the brokers confirm them."""
        topic = await self.topic()
        by_leader: dict[Address, list[int]] = {}
        for partition in unsent:
            by_leader.setdefault(topic.leader(partition).address, []).append(partition)
        await self._client.gather(
            self._send_to(leader, partitions, messages, unsent) for leader, partitions in by_leader.items()
        )

    async def _send_to(
        self, leader: Address, partitions: list[int], messages: Messages, unsent: dict[int, Array]
    ) -> None:
        client, transactions, entry = self._client, self._transactions, ProduceRequest.TopicProduceData
        while partitions := [partition for partition in partitions if partition in unsent]:
            batches, size = {}, 0
            for partition in partitions:
                if size < _REQUEST_BYTES:
                    stamp = transactions.stamp(partition) if transactions else Stamp()
                    batches[partition] = messages.batch(unsent[partition], self._batch_bytes, self._codec, stamp)
                    size += len(batches[partition][0])
            data = [entry.PartitionProduceData(index=index, records=batch) for index, (batch, _) in batches.items()]
            request = ProduceRequest(
                transactional_id=transactions.name if transactions else None,
                acks=_ALL_REPLICAS,
                timeout_ms=client.settings.request_timeout_ms,
                topic_data=[entry(name=client.topic, partition_data=data)],
                min_version=3,
                max_version=9,
            )
            answers = (await client.send(leader, request)).responses[0].partition_responses
            # Those that were written come first, so that no failure hides them.
            for answer in sorted(answers, key=lambda answer: answer.error_code != 0):
                partition = answer.index
                rows, count = unsent[partition], batches[partition][1]
                if answer.error_code not in _TOO_LARGE:
                    check(answer.error_code, f"write to topic {client.topic}", answer.error_message)
                    if transactions:
                        transactions.count_written(partition, count)
                elif count == 1:
                    messages.set_aside(int(rows[0]))
                else:
                    self._batch_bytes = min(self._batch_bytes, int(messages.sizes[rows[:count]].sum()) // 2)
                    continue
                unsent[partition] = rows[count:]
                if count == len(rows):
                    del unsent[partition]
