"""Rows as Avro messages. Each column is encoded whole, and Arrow lays the pieces of each row end to end."""

import json
import re
from itertools import count
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stream_dm.columns import Array, flags, present, values
from stream_dm.errors import UsageError
from stream_dm.formats.avro import kernels
from stream_dm.formats.avro.schema import MAX_DIGITS
from stream_dm.formats.encoder import as_text

_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_NOTHING = pa.scalar(b"", pa.binary())
_ZERO = pa.scalar(b"\0", pa.binary())
_SKIP_NULLS = pc.JoinOptions("replace", "")


def schema_text(schema: pa.Schema) -> str:
    """The schema of `encode`'s messages. Every field may be null and defaults to it, so columns can come and go."""
    numbers = count(1)

    def record(name: str, fields: pa.DataType | pa.Schema) -> dict[str, Any]:
        for field in fields:
            if not _NAME.fullmatch(field.name):
                raise UsageError(
                    f"Avro cannot name a field {field.name!r}. Give it a name of letters, digits and _ with AS."
                )
        listed = [{"name": field.name, "type": ["null", described(field.type)], "default": None} for field in fields]
        return {"type": "record", "name": name, "fields": listed}

    def described(kind: pa.DataType) -> Any:
        if pa.types.is_struct(kind):
            return record(f"Struct{next(numbers)}", kind)
        if pa.types.is_map(kind):
            return described(_entries(kind))
        if pa.types.is_list(kind):
            return {"type": "array", "items": ["null", described(kind.value_type)]}
        return _leaf(kind)[1]

    return json.dumps(record("Row", schema) | {"namespace": "stream_dm"}, separators=(",", ":"))


def encode(rows: pa.RecordBatch, schema_id: int) -> pa.Array:
    header = pa.scalar(b"\0" + schema_id.to_bytes(4), pa.binary())
    return _joined([header, *(piece for column in rows.columns for piece in _pieces(column))])


def _entries(kind: pa.DataType) -> pa.DataType:
    return pa.list_(pa.struct({"key": kind.key_type, "value": kind.item_type}))


def _leaf(kind: pa.DataType) -> tuple[pa.DataType, Any]:
    """The type that a column is cast to, and Avro's for that."""
    types = pa.types
    if types.is_timestamp(kind):
        return pa.timestamp("us", kind.tz), {"type": "long", "logicalType": "timestamp-micros"}
    if types.is_date(kind):
        return pa.date32(), {"type": "int", "logicalType": "date"}
    if types.is_decimal128(kind) or kind == pa.uint64():
        kind = pa.decimal128(MAX_DIGITS, 0) if kind == pa.uint64() else kind
        return kind, {"type": "bytes", "logicalType": "decimal", "precision": kind.precision, "scale": kind.scale}
    if types.is_integer(kind):
        return pa.int64(), "int" if kind.bit_width < 32 or kind == pa.int32() else "long"
    named = {pa.bool_(): "boolean", pa.float32(): "float", pa.float64(): "double", pa.binary(): "bytes"}
    return (kind, named[kind]) if kind in named else (pa.string(), "string")


def _pieces(column: pa.Array) -> list[pa.Array]:
    """The branch of the union, then the value's pieces, which are NULL where it is."""
    if pa.types.is_map(column.type):
        column = column.cast(_entries(column.type))
    there = present(column)
    validity = pa.py_buffer(np.packbits(there, bitorder="little")) if column.null_count else None
    pieces = _value(column, validity)
    if validity is not None and pa.types.is_nested(column.type):
        pieces = [pc.if_else(pa.array(there), _joined(pieces), _NOTHING)]
    return [_fixed(there.view(np.uint8) << 1, 1, None), *pieces]


def _value(column: pa.Array, validity: pa.Buffer | None) -> list[pa.Array]:
    types = pa.types
    if types.is_struct(column.type):
        return [piece for child in column.flatten() for piece in _pieces(child)]
    if types.is_list(column.type):
        lengths = values(pc.list_value_length(column).fill_null(0), np.int32)
        offsets = np.zeros(len(column) + 1, np.int32)
        np.cumsum(lengths, out=offsets[1:])
        items = pc.binary_join(pa.ListArray.from_arrays(offsets, _joined(_pieces(column.flatten()))), _NOTHING)
        return [_longs(lengths, None), items, pc.if_else(pa.array(lengths > 0), _ZERO, _NOTHING)]
    kind = _leaf(column.type)[0]
    column = as_text(column) if types.is_string(kind) else column.cast(kind, safe=False)
    if types.is_string(kind) or types.is_binary(kind):
        return [_longs(values(pc.binary_length(column), np.int32), validity), column.cast(pa.binary())]
    if types.is_boolean(kind):
        return [_fixed(flags(column), 1, validity)]
    if types.is_floating(kind):
        return [_fixed(values(column, np.float32 if kind == pa.float32() else np.float64), kind.byte_width, validity)]
    if types.is_decimal(kind):
        # Two's complement, high byte first, in as many bytes as the precision can need.
        size = (10**kind.precision).bit_length() // 8 + 1
        raw = np.frombuffer(column.buffers()[1] or b"", np.uint8, 16 * len(column), 16 * column.offset)
        sized = np.insert(raw.reshape(-1, 16)[:, size - 1 :: -1], 0, 2 * size, axis=1)
        return [_fixed(np.ascontiguousarray(sized), size + 1, validity)]
    return [_longs(values(column, np.int32 if types.is_date(kind) else np.int64), validity)]


def _fixed(data: Array, width: int, validity: pa.Buffer | None) -> pa.Array:
    return _binary(np.arange(0, (len(data) + 1) * width, width, dtype=np.int32), data, validity)


def _longs(numbers: Array, validity: pa.Buffer | None) -> pa.Array:
    out, offsets = np.empty(10 * len(numbers), np.uint8), np.empty(len(numbers) + 1, np.int32)
    kernels.write_longs(numbers.astype(np.int64), out, offsets)
    return _binary(offsets, out, validity)


def _binary(offsets: Array, data: Array, validity: pa.Buffer | None) -> pa.Array:
    return pa.Array.from_buffers(pa.binary(), len(offsets) - 1, [validity, pa.py_buffer(offsets), pa.py_buffer(data)])


def _joined(pieces: list[pa.Array]) -> pa.Array:
    return pc.call_function("binary_join_element_wise", [*pieces, _NOTHING], _SKIP_NULLS)
