"""A topic as a sink."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import pyarrow as pa

from stream_dm.columns import concat_rows
from stream_dm.connector import MAX_MESSAGE_BYTES, Output, Position, Resume, Sink
from stream_dm.errors import StreamDmError, did_you_mean
from stream_dm.formats.encoder import as_text, check_format, encode
from stream_dm.options import OptionError
from stream_dm_connectors.kafka.settings import SinkOptions, parse_endpoint

if TYPE_CHECKING:
    from stream_dm_connectors.kafka.client import Client
    from stream_dm_connectors.kafka.delivery import AtLeastOnce, ExactlyOnce
    from stream_dm_connectors.kafka.encoding import Messages


class KafkaSink(Sink):
    remote = True

    def __init__(self, url: str, options: SinkOptions, schema: pa.Schema) -> None:
        self._endpoint = parse_endpoint(url, options.kafka)
        self._options = options
        check_format(schema, options.format)
        self._key = None if options.key is None else _key_column(options.key, schema)
        self._client: Client | None = None
        self._delivery: AtLeastOnce | ExactlyOnce

    def open(self, resume: Resume) -> None:
        # Imported here so that checking a query does not load the Kafka library.
        from stream_dm_connectors.kafka.client import Client
        from stream_dm_connectors.kafka.delivery import AtLeastOnce, ExactlyOnce

        self._client = client = self._client or Client(self._endpoint)
        self._run = client.run
        if self._options.delivery == "exactly_once":
            self._delivery = ExactlyOnce(client, self._options.compression, self._encode, resume)
        else:
            self._delivery = AtLeastOnce(client, self._options.compression, self._encode)
        self._run(self._delivery.open)

    def write(self, outputs: Sequence[Output]) -> None:
        if filled := [output for output in outputs if output.rows.num_rows]:
            self._run(self._delivery.write, filled)

    def position(self) -> Position:
        return self._run(self._delivery.position)

    def close(self) -> None:
        client, self._client = self._client, None
        if client:
            client.close()

    def _encode(self, outputs: Sequence[Output]) -> "Messages":
        from stream_dm_connectors.kafka.encoding import Messages

        rows = concat_rows([output.rows for output in outputs])
        keys = None if self._key is None else _key_bytes(rows.column(self._key))
        messages = Messages(keys, encode(rows, self._options.format))
        if (largest := int(messages.sizes.max())) > MAX_MESSAGE_BYTES:
            raise StreamDmError(
                f"A message of {largest:,} bytes is too large for topic {self._endpoint.topic}: "
                f"the limit is {MAX_MESSAGE_BYTES >> 20} MiB. Filter such rows out and run once with --reset <sink>, "
                "which leaves out the rows that the sink still owes."
            )
        return messages


def _key_column(name: str, schema: pa.Schema) -> int:
    names = [column.lower() for column in schema.names]
    if name.lower() not in names:
        raise OptionError("key", f"key: the query has no column {name}.{did_you_mean(name, schema.names)}")
    return names.index(name.lower())


def _key_bytes(column: pa.Array) -> pa.Array:
    return column if pa.types.is_binary(column.type) else as_text(column)
