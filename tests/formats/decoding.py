import pyarrow as pa

from stream_dm.formats.decoder import Decoder, FormatOptions


def records_of(messages):
    values = [message.encode() if isinstance(message, str) else message for message in messages]
    return pa.record_batch({"_value": pa.array(values, pa.binary())})


def decoder_for(columns, **options):
    schema = pa.schema(columns)
    return Decoder("events", schema, schema.names, FormatOptions.parse(options), None)


def outcomes(decoder, records):
    """For each record its row, the detail of its fault, or None if it was skipped."""
    decoded = decoder.decode(records)
    decoded.rows.validate(full=True)
    results = [None] * records.num_rows
    kept = range(records.num_rows) if decoded.kept is None else decoded.kept
    for index, row in zip(kept, decoded.rows.to_pylist(), strict=True):
        results[index] = row
    for index, detail in zip(decoded.bad, decoded.details.to_pylist(), strict=True):
        assert results[index] is None
        results[index] = detail
    return results


def decode(columns, messages, **options):
    return outcomes(decoder_for(columns, **options), records_of(messages))
