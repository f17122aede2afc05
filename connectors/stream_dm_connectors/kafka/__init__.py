"""Kafka topics, read and written in columns.

kafka-python supplies connections, TLS, SASL and the protocol's messages. The requests are ours, so that
record batches pass between the socket and the kernels without a Python object for each message.
"""

from stream_dm.connector import Connector
from stream_dm_connectors.kafka.settings import SinkOptions, SourceOptions
from stream_dm_connectors.kafka.sink import KafkaSink
from stream_dm_connectors.kafka.source import KafkaSource

CONNECTOR = Connector(KafkaSource, SourceOptions, KafkaSink, SinkOptions)
