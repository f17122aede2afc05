"""Rows as messages. The bytes of a row depend on that row alone."""

import json
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stream_dm.columns import Array
from stream_dm.errors import UsageError

DELIMITERS = {"csv": ",", "tsv": "\t"}

_PIECE_ROWS = 8192
_ENCODERS = ThreadPoolExecutor(2, "encode")

_FORMULA = r"^(?:[\t\r]|\s*[=+\-@＝＋－＠])"  # noqa: RUF001
_PLAIN_NUMBER = r"^[+-]?[0-9]+(?:\.[0-9]+)?$"


def check_format(schema: pa.Schema, format: str) -> None:
    """Raises UsageError if rows with these columns cannot be written so."""
    if format == "avro":
        raise UsageError("format = 'avro' is written to Kafka topics only.")
    if format == "text" and len(schema) != 1:
        raise UsageError(f"format = 'text' writes one column, but the query has {len(schema)}.")


def encode(rows: pa.RecordBatch, format: str, delimiter: str | None = None, end: str = "") -> pa.Array:
    """One message a row, each followed by `end`. The formats are json, csv, tsv and text."""
    check_format(rows.schema, format)
    if format == "json":
        parts = _members(rows.schema.names, rows.columns)
    elif format == "text":
        parts = [as_text(rows.column(0))]
    else:
        delimiter = delimiter or DELIMITERS[format]
        parts = [part for column in rows.columns for part in (delimiter, _cells(column, delimiter))][1:]
    return _joined(*parts, end, null="null" if format == "json" else "").cast(pa.binary())


def encode_lines(rows: pa.RecordBatch, format: str, delimiter: str | None = None) -> memoryview:
    return _bytes_of(encode(rows, format, delimiter, "\n")).data


def encode_pieces(rows: pa.RecordBatch, format: str, delimiter: str | None = None) -> Iterator[memoryview]:
    """The lines in pieces that fit the processor's cache, made on other threads while the caller writes."""
    pieces = [rows[start : start + _PIECE_ROWS] for start in range(0, rows.num_rows, _PIECE_ROWS)]
    each = _ENCODERS.map if len(pieces) > 1 else map
    return each(partial(encode_lines, format=format, delimiter=delimiter), pieces)


def header_line(schema: pa.Schema, format: str, delimiter: str | None = None) -> bytes:
    """What comes before the rows of a file."""
    if format not in DELIMITERS:
        return b""
    names = pa.record_batch([pa.array([name]) for name in schema.names], names=schema.names)
    return bytes(encode_lines(names, format, delimiter))


def as_text(column: pa.Array) -> pa.Array:
    """Values as they are spelled outside quotes; nested ones as JSON."""
    kind, types = column.type, pa.types
    if types.is_dictionary(kind):
        return as_text(column.dictionary_decode())
    if types.is_nested(kind):
        return json_values(column)
    if types.is_timestamp(kind):
        # Arrow is much quicker without a zone.
        spelled = column.cast(pa.timestamp("us"), safe=False).cast(pa.string())
        spelled = pc.replace_substring(spelled, " ", "T")
        return _joined(spelled, "Z") if kind.tz else spelled
    if types.is_floating(kind):
        return _floats(column)
    if types.is_decimal(kind) and kind.scale > 6:
        return _fixed_point(column)
    if types.is_interval(kind):
        return _intervals(column)
    if types.is_binary(kind) or types.is_large_binary(kind) or types.is_fixed_size_binary(kind):
        return _spelled_bytes(column)
    if isinstance(kind, pa.BaseExtensionType):
        return as_text(column.storage)
    return column.cast(pa.string())


def json_values(column: pa.Array) -> pa.Array:
    """Each value as JSON; NULL stays NULL."""
    kind, types = column.type, pa.types
    if types.is_struct(kind):
        objects = _joined(*_members(kind.names, column.flatten()), null="null")
        return pc.if_else(column.is_valid(), objects, _scalar(None)) if column.null_count else objects
    if types.is_map(kind):
        return json_values(column.cast(pa.list_(pa.struct({"key": kind.key_type, "value": kind.item_type}))))
    if types.is_nested(kind):
        column = column.cast(pa.list_(kind.value_type))
        offsets = np.zeros(len(column) + 1, np.int32)
        np.cumsum(pc.list_value_length(column).fill_null(0).to_numpy(), out=offsets[1:])
        items = json_values(column.flatten()).fill_null(_scalar("null"))
        lists = pa.ListArray.from_arrays(offsets, items, mask=column.is_null())
        return _joined("[", pc.binary_join(lists, _scalar(",")), "]")
    text = as_text(column)
    if types.is_floating(kind):
        finite = pc.is_finite(column)
        return pc.if_else(finite, text, _joined('"', text, '"')) if finite.false_count else text
    if is_number(kind):
        return text
    return _joined('"', text if types.is_temporal(kind) else _escaped(text), '"')


def is_number(kind: pa.DataType) -> bool:
    types = pa.types
    return bool(types.is_integer(kind) or types.is_floating(kind) or types.is_decimal(kind) or kind == pa.bool_())


@lru_cache(maxsize=4096)
def _scalar(text: str | None) -> pa.Scalar:
    return pa.scalar(text, pa.string())


def _joined(*parts: str | pa.Array, null: str | None = None) -> pa.Array:
    """The parts side by side. A NULL part is written as `null`, or without that makes the result NULL."""
    options = None if null is None else pc.JoinOptions("replace", null)
    arguments = [_scalar(part) if isinstance(part, str) else part for part in (*parts, "")]
    return pc.call_function("binary_join_element_wise", arguments, options)


def _members(names: Sequence[str], columns: Sequence[pa.Array]) -> list[str | pa.Array]:
    parts: list[str | pa.Array] = []
    for name, column in zip(names, columns, strict=True):
        parts += [("," if parts else "{") + json.dumps(name, ensure_ascii=False) + ":", json_values(column)]
    return [*parts, "}"]


def _bytes_of(text: pa.Array) -> Array:
    if not len(text):
        return np.empty(0, np.uint8)
    offsets = np.frombuffer(text.buffers()[1], np.int32, len(text) + 1, 4 * text.offset)
    return np.frombuffer(text.buffers()[2] or b"", np.uint8)[offsets[0] : offsets[-1]]


def _escaped(text: pa.Array) -> pa.Array:
    data = _bytes_of(text)
    special = data[(data < 32) | (data == ord('"')) | (data == ord("\\"))]
    # The backslash is the highest, so it goes first.
    for char in map(chr, np.unique(special)[::-1] if len(special) else ()):
        text = pc.replace_substring(text, char, json.dumps(char)[1:-1])
    return text


def _spelled_bytes(column: pa.Array) -> pa.Array:
    try:
        return column.cast(pa.string())
    except pa.ArrowInvalid:
        texts = [None if value is None else value.decode(errors="backslashreplace") for value in column.to_pylist()]
        return pa.array(texts, pa.string())


def _floats(column: pa.Array) -> pa.Array:
    """The shortest spelling that reads back the same, with `.0` where it would look like an integer."""
    text = column.cast(pa.string())
    whole = pc.ascii_is_decimal(pc.ascii_ltrim(text, "-"))
    if whole.true_count:
        text = _joined(text, pc.if_else(whole, _scalar(".0"), _scalar("")))
    if pc.is_finite(column).false_count:
        text = pc.replace_substring(pc.replace_substring(text, "inf", "Infinity"), "nan", "NaN")
    return text


def _fixed_point(column: pa.Array) -> pa.Array:
    """Decimals without the exponent that Arrow gives to small ones."""
    kind = column.type
    unscaled = {4: pa.decimal32, 8: pa.decimal64, 16: pa.decimal128, 32: pa.decimal256}[kind.byte_width]
    signed = column.view(unscaled(kind.precision, 0)).cast(pa.string())
    digits = pc.ascii_lpad(pc.ascii_ltrim(signed, "-"), kind.scale + 1, "0")
    sign = pc.if_else(pc.starts_with(signed, "-"), _scalar("-"), _scalar(""))
    return _joined(sign, pc.binary_replace_slice(digits, -kind.scale, -kind.scale, "."))


def _intervals(column: pa.Array) -> pa.Array:
    """As DuckDB spells them, such as `1 day 00:05:00`."""
    from stream_dm.duck import BatchQuery

    batch = pa.record_batch({"v": column})
    return BatchQuery("SELECT v::VARCHAR FROM batch", batch.schema)(batch).column(0)


def _cells(column: pa.Array, delimiter: str) -> pa.Array:
    text, kind = as_text(column), column.type
    is_plain = is_number(kind) or pa.types.is_timestamp(kind) or pa.types.is_date(kind)
    if is_plain and delimiter in ",;\t|":
        return text
    if not is_plain and (formula := pc.match_substring_regex(text, _FORMULA)).true_count:
        formula = pc.and_not(formula, pc.match_substring_regex(text, _PLAIN_NUMBER))
        text = pc.if_else(formula, _joined("'", text), text)
    # A spreadsheet may split at a delimiter other than ours.
    needs_quotes = pc.match_substring_regex(text, rf'[",;\t\r\n\x{ord(delimiter):02x}]')
    if not needs_quotes.true_count:
        return text
    return pc.if_else(needs_quotes, _joined('"', pc.replace_substring(text, '"', '""'), '"'), text)
