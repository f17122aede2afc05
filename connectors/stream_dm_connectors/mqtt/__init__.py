"""`mqtt://` and `mqtts://`: topics read and written with QoS 1."""

from stream_dm.connector import Connector
from stream_dm_connectors.mqtt.settings import SinkOptions, SourceOptions
from stream_dm_connectors.mqtt.sink import MqttSink
from stream_dm_connectors.mqtt.source import MqttSource

CONNECTOR = Connector(MqttSource, SourceOptions, MqttSink, SinkOptions)
