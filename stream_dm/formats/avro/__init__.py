"""Avro in the framing of a Confluent-style schema registry: a zero byte, a four-byte schema id, one value."""
