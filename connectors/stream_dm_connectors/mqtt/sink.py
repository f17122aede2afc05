"""Topics as a sink: at least once, in order, with as many messages in flight as the broker allows."""

import uuid
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from stream_dm.connector import Output, Position, Resume, Sink, Unavailable
from stream_dm.errors import StreamDmError
from stream_dm.formats.encoder import check_format, encode
from stream_dm_connectors.bookmark import Bookmark
from stream_dm_connectors.mqtt.packets import Packets, publications
from stream_dm_connectors.mqtt.settings import SinkOptions, parse_endpoint
from stream_dm_connectors.mqtt.topics import Topics

if TYPE_CHECKING:
    from stream_dm_connectors.mqtt.client import Connection

_CONNECT_SECONDS = 2.0
# MQTT 3.1.1 cannot tell its window. This is mosquitto's default.
_WIDEST_WINDOW, _UNKNOWN_WINDOW = 1000, 20
_LARGEST_PACKET = 2**28 - 1
_FIRST_FAILURE, _OVER_QUOTA = 0x80, 0x97
_WAY_OUT = "Mend that, or run once with --reset <sink>, which leaves out the rows that the sink still owes"


class MqttSink(Sink):
    remote = True

    def __init__(self, url: str, options: SinkOptions, schema: pa.Schema) -> None:
        self._endpoint, self._options = parse_endpoint(url, options), options
        check_format(schema, options.format)
        self._topics = Topics(self._endpoint.topic, options.topic_column, schema)
        self._connection: Connection | None = None
        # A broker lets only one connection use an id.
        self.hands_over = options.client_id is not None
        self._connections = 0
        self._reasons: list[int] = []

    def open(self, resume: Resume) -> None:
        # Imported here so that checking a query does not load paho.
        from stream_dm_connectors.mqtt.client import Connection

        self._bookmark = Bookmark(resume)
        self._connection = connection = Connection(self._endpoint, f"streamdm{uuid.uuid4().hex[:15]}", self, 0)
        connection.start()
        with connection.changed:
            connection.wait_for(lambda: connection.up, _CONNECT_SECONDS)

    def write(self, outputs: Sequence[Output]) -> None:
        for output in outputs:
            skipped = self._bookmark.delivered(output)
            if not (rows := output.rows[skipped:]).num_rows:
                continue
            topics, payloads = self._topics.of(rows).to_pylist(), encode(rows, self._options.format).to_pylist()
            done = 0
            while done < len(topics):
                done += self._publish(topics[done : done + _WIDEST_WINDOW], payloads[done : done + _WIDEST_WINDOW])
                self._bookmark.move(output.step, skipped + done)

    def position(self) -> Position:
        self._bookmark.checkpointed()
        return None

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.stop()
            self._bookmark.close()

    def connected(self, session_present: bool, limits: Any) -> None:
        self._connections += 1
        self._window = getattr(
            limits, "ReceiveMaximum", _WIDEST_WINDOW if self._options.version == "5" else _UNKNOWN_WINDOW
        )
        self._largest = getattr(limits, "MaximumPacketSize", _LARGEST_PACKET)
        if self._connection and getattr(limits, "MaximumQoS", 1) == 0:
            self._connection.fail("does not offer QoS 1")
        if self._connection and self._options.retain and not getattr(limits, "RetainAvailable", 1):
            self._connection.fail("retains no messages, so retain = true cannot be used")

    def received(self, packets: Packets) -> None:
        self._reasons += packets.reasons

    def _publish(self, topics: Sequence[bytes], payloads: Sequence[bytes]) -> int:
        """Sends as many as fit the broker's window, and returns how many that was once it has them all."""
        connection = self._connection
        assert connection
        with connection.changed:
            if not connection.wait_for(lambda: connection.up, _CONNECT_SECONDS):
                raise Unavailable(f"{self._endpoint}: {connection.trouble}")
            window, sent_on = self._window, self._connections
            packets = publications(topics[:window], payloads[:window], self._options.retain, connection.version_5)
            if (size := max(map(len, packets))) > self._largest:
                raise StreamDmError(
                    f"The MQTT broker {self._endpoint} takes {self._largest:,} bytes at most, and a message has "
                    f"{size:,}. {_WAY_OUT}."
                )
            self._reasons = []
            connection.send(b"".join(packets))
            # Pings end this wait if the broker falls silent.
            connection.wait_for(
                lambda: len(self._reasons) >= len(packets) or not connection.up or self._connections != sent_on, None
            )
            if len(self._reasons) < len(packets):
                raise Unavailable(f"{self._endpoint}: {connection.trouble}")
            worst = max(self._reasons)
        if worst == _OVER_QUOTA:
            raise Unavailable(f"{self._endpoint}: its quota is exceeded")
        if worst >= _FIRST_FAILURE:
            from paho.mqtt.packettypes import PacketTypes
            from paho.mqtt.reasoncodes import ReasonCode

            reason, topic = ReasonCode(PacketTypes.PUBACK, identifier=worst), topics[self._reasons.index(worst)]
            raise StreamDmError(
                f"The MQTT broker {self._endpoint} refuses a message to {topic.decode()}: {reason}. {_WAY_OUT}."
            )
        return len(packets)
