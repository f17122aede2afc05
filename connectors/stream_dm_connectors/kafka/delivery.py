"""The two guarantees of a sink."""

import contextlib
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

from stream_dm.columns import Array
from stream_dm.connector import Output, Position, Resume, Unavailable
from stream_dm.errors import StreamDmError
from stream_dm_connectors.kafka.client import Client
from stream_dm_connectors.kafka.encoding import Messages
from stream_dm_connectors.kafka.producer import Producer
from stream_dm_connectors.kafka.settings import Compression
from stream_dm_connectors.kafka.transactions import Marker, Transactions

Encode = Callable[[Sequence[Output]], Iterable[Messages]]

# Brokers forget an offset after offsets.retention.minutes, which is a week unless changed.
RENEW_MARKER_SECONDS = 600.0


@contextlib.contextmanager
def _looking_again_after_trouble(client: Client, producer: Producer) -> Iterator[None]:
    try:
        yield
    except Unavailable:
        client.forget_coordinators()
        producer.forget_leaders()
        raise


class AtLeastOnce:
    def __init__(self, client: Client, codec: Compression, encode: Encode) -> None:
        self._client, self._encode = client, encode
        self._producer = Producer(client, codec, None)
        self._unsent: dict[int, Array] = {}
        self._steps: list[int] = []
        self._turn = self._pieces_sent = 0

    async def open(self) -> None:
        await self._producer.topic()

    async def write(self, outputs: Sequence[Output]) -> None:
        with _looking_again_after_trouble(self._client, self._producer):
            # Another try sends only what is unconfirmed, so one sick partition does not flood the others.
            if (steps := [output.step for output in outputs]) != self._steps:
                self._steps, self._unsent, self._pieces_sent, self._turn = steps, {}, 0, self._turn + 1
            partitions = (await self._producer.topic()).partitions
            for messages in islice(self._encode(outputs), self._pieces_sent, None):
                self._unsent = self._unsent or messages.place(partitions, self._turn % partitions)
                await self._producer.send(messages, self._unsent)
                self._pieces_sent += 1
            self._steps = []

    async def position(self) -> Position:
        return None


class ExactlyOnce:
    def __init__(self, client: Client, codec: Compression, encode: Encode, resume: Resume) -> None:
        self._client, self._encode, self._resume = client, encode, resume
        self._transactions = Transactions(client, f"stream-dm-{resume.identity}")
        self._producer = Producer(client, codec, self._transactions)
        self._owner = secrets.token_hex(8)
        self._delivered = 0
        self._in_doubt = False
        self._marked_at = 0.0
        self._turn = 0

    async def open(self) -> None:
        with _looking_again_after_trouble(self._client, self._producer):
            await self._producer.topic()
            await self._transactions.fence()
            marker = await self._transactions.read_marker(settled=True)
            if self._resume.saved is not None:
                self._expect(marker, self._resume.saved["step"])
            if marker and marker.step > self._resume.last_step:
                raise StreamDmError(
                    f"Topic {self._client.topic} has this sink's output up to step {marker.step}, but the "
                    f"state ends at step {self._resume.last_step}: it is an old copy, or another process "
                    "runs on a copy of it. Use the newest state, or run with --reset and the sink's name, "
                    "which may repeat rows."
                )
            # From here on, an older process finds our name in the marker and stops.
            await self._commit(marker.step if marker else 0, ())

    async def write(self, outputs: Sequence[Output]) -> None:
        with _looking_again_after_trouble(self._client, self._producer):
            await self._settle()
            if due := [output for output in outputs if output.step > self._delivered]:
                await self._commit(due[-1].step, self._encode(due))

    async def position(self) -> Position:
        if time.monotonic() - self._marked_at > RENEW_MARKER_SECONDS:
            with contextlib.suppress(Unavailable), _looking_again_after_trouble(self._client, self._producer):
                await self._settle()
                await self._commit(self._delivered, ())
        return {"step": self._delivered}

    async def _commit(self, step: int, pieces: Iterable[Messages]) -> None:
        partitions, self._turn = (await self._producer.topic()).partitions, self._turn + 1
        added: set[int] = set()
        self._in_doubt = True
        try:
            await self._transactions.begin()
            for messages in pieces:
                unsent = messages.place(partitions, self._turn % partitions)
                await self._transactions.add(unsent.keys() - added)
                added.update(unsent)
                await self._producer.send(messages, unsent)
            # After the rows, as a broker that has two requests of a transaction to verify fails one.
            await self._transactions.write_marker(Marker(step, self._owner))
        except StreamDmError:
            # The run stops here. Left open, the transaction would hold up every reader until it timed out.
            with contextlib.suppress(Unavailable, StreamDmError):
                await self._transactions.end(committed=False)
            raise
        await self._transactions.end(committed=True)
        self._delivered, self._in_doubt, self._marked_at = step, False, time.monotonic()

    async def _settle(self) -> None:
        """Finds out whether a transaction that failed was committed after all."""
        if not self._in_doubt:
            return
        # Brokers say "fenced" also after a time-out, so the marker tells whether there is a successor.
        # Looking before fencing leaves that one undisturbed.
        self._stop_if_replaced(await self._transactions.read_marker(settled=False))
        await self._transactions.fence()
        marker = await self._transactions.read_marker(settled=True)
        self._stop_if_replaced(marker)
        self._delivered, self._in_doubt = self._expect(marker, self._delivered), False

    def _stop_if_replaced(self, marker: Marker | None) -> None:
        if marker and marker.owner != self._owner:
            raise StreamDmError(
                f"Another process with the same state has taken over writing to topic {self._client.topic}, "
                "so this one stops."
            )

    def _expect(self, marker: Marker | None, step: int) -> int:
        if marker is None or marker.step < step:
            raise StreamDmError(
                f"Kafka no longer knows what this sink has written to topic {self._client.topic}: the "
                f"offset of group {self._transactions.name} has expired or was changed, or the topic was "
                "deleted. To go on, run with --reset and the sink's name, which may repeat the last rows."
            )
        return marker.step
