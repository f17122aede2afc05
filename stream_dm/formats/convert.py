"""Tokens as a column of a declared type. Every format's values come through here."""

import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stream_dm.columns import TIMESTAMP, Array, flags, values
from stream_dm.formats import changes, json_scan, numbers, text, times
from stream_dm.formats.encoder import as_text
from stream_dm.formats.options import FormatOptions
from stream_dm.formats.tokens import (
    BARE,
    CELL,
    DOUBLED,
    EMPTY,
    ESCAPED,
    FAULT,
    GOOD,
    STRING,
    Faults,
    Tokens,
    tokens_of,
)
from stream_dm.options import DAY

Converted = tuple[pa.Array, Faults]


class Scan(NamedTuple):
    """A batch of records, read."""

    columns: list[Converted]
    codes: Array
    faults: Faults
    deleted: Array


def explain(tokens: Tokens, codes: Array, reasons: Mapping[int, str], kind: pa.DataType | None = None) -> Faults:
    rows = np.flatnonzero(codes >= FAULT)
    if not len(rows):
        return {}
    name = _type_name(kind) if kind else ""
    worded = {code: reason.replace("{type}", name) for code, reason in reasons.items()}
    data = tokens.data.data
    found = zip(*(part.tolist() for part in (rows, tokens.starts[rows], tokens.ends[rows], codes[rows])), strict=True)
    return {row: f": {_quoted(data[start:end])} {worded[code]}." for row, start, end, code in found}


def _quoted(value: memoryview) -> str:
    """The start of a value, for a message."""
    text = str(value[:60], "utf-8", "replace")
    return repr(text + ".." if len(value) > 60 else text)


def _type_name(kind: pa.DataType) -> str:
    from stream_dm.duck import sql_type

    return sql_type(kind)


def _validity(codes: Array, worst: int) -> pa.Buffer | None:
    return pa.py_buffer(np.packbits(codes == GOOD, bitorder="little")) if worst else None


def _column(kind: pa.DataType, codes: Array, worst: int, *buffers: Array) -> pa.Array:
    return pa.Array.from_buffers(kind, len(codes), [_validity(codes, worst), *map(pa.py_buffer, buffers)])


def _text_room(tokens: Tokens) -> tuple[Array, Array, Array]:
    """Buffers for a text column: characters, offsets and codes."""
    rows = len(tokens.kinds)
    size = int((tokens.ends - tokens.starts).sum()) + rows
    return np.empty(size, np.uint8), np.empty(rows + 1, np.int32), np.empty(rows, np.uint8)


def to_text(tokens: Tokens) -> Converted:
    chars, offsets, codes = _text_room(tokens)
    worst = text.copy_text(tokens, chars, offsets, codes)
    faults = explain(tokens, codes, text.REASONS) if worst >= FAULT else {}
    return _column(pa.string(), codes, worst, offsets, chars[: offsets[-1]]), faults


def _rewritten(tokens: Tokens, rewrite: Callable[[pa.Array], pa.Array] | None) -> tuple[Tokens, Faults]:
    """The same values without escapes, and passed through `rewrite`."""
    column, faults = to_text(tokens)
    plain = tokens_of(rewrite(column) if rewrite else column, CELL)
    kinds = np.where(tokens.kinds == ESCAPED, STRING, np.where(tokens.kinds == DOUBLED, CELL, tokens.kinds))
    return plain._replace(kinds=kinds.astype(np.uint8)), faults


@cache
def _field_names(kind: pa.DataType) -> json_scan.Names:
    return json_scan.names_of([field.name for field in kind])


class Converter:
    def __init__(self, options: FormatOptions) -> None:
        self._options = options
        self._thread = threading.local()

    def convert(self, tokens: Tokens, kind: pa.DataType, mark: int) -> Converted:
        """The column, NULL where a value is faulty. `mark` is the decimal mark of numbers written as text."""
        types = pa.types
        if types.is_string(kind):
            return to_text(tokens)
        is_time = types.is_timestamp(kind) or types.is_date(kind)
        earlier: Faults = {}
        if is_time and self._options.timestamp_format:
            tokens, earlier = _rewritten(tokens, self._apply_format)
        elif tokens.kinds.max(initial=0) >= ESCAPED:
            tokens, earlier = _rewritten(tokens, None)
        if types.is_date(kind) and self._options.envelope:
            column, faults = self._days_or_dates(tokens, kind)
        elif is_time:
            column, faults = self._instants(tokens, kind)
        elif types.is_floating(kind):
            column, faults = _doubles(tokens, kind, mark)
        elif types.is_boolean(kind):
            column, faults = _booleans(tokens)
        elif types.is_list(kind):
            column, faults = self._lists(tokens, kind, mark)
        elif types.is_struct(kind):
            column, faults = self._structs(tokens, kind, mark)
        else:
            column, faults = _exact(tokens, kind, mark)
        if faults and self._options.envelope and (types.is_decimal(kind) or types.is_floating(kind)):
            faults = {row: fault + changes.BASE64_HINT for row, fault in faults.items()}
        return column, faults | earlier

    def retyped(self, column: pa.Array, kind: pa.DataType) -> Converted:
        """A typed column as another type. Unless the cast is exact, its values are spelled out and read."""
        if column.type == kind:
            return column, {}
        types = pa.types
        if types.is_dictionary(column.type):
            return self.retyped(column.dictionary_decode(), kind)
        own = column.type
        if types.is_timestamp(own) and kind == TIMESTAMP and (own.tz or not self._options.timezone):
            return column.cast(kind, safe=False), {}
        if (types.is_integer(own) or types.is_floating(own)) and kind == pa.float64():
            return column.cast(kind, safe=False), {}
        if types.is_integer(own) and types.is_integer(kind):
            with suppress(pa.ArrowInvalid):
                return column.cast(kind), {}
        if types.is_binary(own) or types.is_large_binary(own):
            tokens = tokens_of(column.cast(pa.binary()), STRING)
        elif types.is_string(kind):
            return as_text(column), {}
        else:
            is_text = types.is_string(own) or types.is_large_string(own) or types.is_string_view(own)
            tokens = tokens_of(as_text(column), STRING if is_text else BARE)
        return self.convert(tokens, kind, self.mark(numbers.LIKELY_POINT))

    def mark(self, otherwise: int) -> int:
        """The decimal mark of numbers in text."""
        return ord(self._options.decimal) if self._options.decimal else otherwise

    def _days_or_dates(self, tokens: Tokens, kind: pa.DataType) -> Converted:
        """Debezium writes a date as the days since 1970."""
        counted = tokens.kinds == BARE
        days, faults = _exact(changes.only(counted, tokens), pa.int32(), numbers.LIKELY_POINT)
        dates, others = self._instants(changes.only(~counted, tokens), kind)
        return pc.coalesce(days.cast(kind), dates), faults | others

    def _apply_format(self, column: pa.Array) -> pa.Array:
        """Respells the values that match `timestamp_format` as ISO 8601."""
        from stream_dm.duck import BatchQuery, quote_text

        batch = pa.record_batch({"v": column})
        if not hasattr(self._thread, "query"):
            parsed = f"try_strptime(trim(v), {quote_text(self._options.timestamp_format or '')})"
            self._thread.query = BatchQuery(f"SELECT coalesce({parsed}::VARCHAR, v) FROM batch", batch.schema)
        return self._thread.query(batch).column(0)

    def _instants(self, tokens: Tokens, kind: pa.DataType) -> Converted:
        rows, dates = len(tokens.kinds), pa.types.is_date(kind)
        micros, local, codes = np.empty(rows, np.int64), np.empty(rows, np.bool_), np.empty(rows, np.uint8)
        undeclared = times.NO_EPOCHS if self._options.timestamp_format else times.BY_SIZE
        if self._options.envelope:
            undeclared = times.BY_SIZE_FROM_MILLIS
        scale = times.UNIT_SCALES.get(self._options.timestamp_unit or "", undeclared)
        worst = times.to_instants(tokens, scale, dates, micros, local, codes)
        if self._options.envelope:
            # Debezium counts from 1970 only for the types that have no zone.
            local |= tokens.kinds == BARE
        if dates:
            micros = (micros // DAY).astype(np.int32)
        elif self._options.timezone and local.any():
            micros[local], skipped = localised(micros[local], self._options.timezone)
            codes[np.flatnonzero(local)[skipped]] = times.SKIPPED_TIME
            worst = codes.max()
        faults = explain(tokens, codes, times.REASONS) if worst >= FAULT else {}
        return _column(kind, codes, worst, micros), faults

    def _lists(self, tokens: Tokens, kind: pa.DataType, mark: int) -> Converted:
        items, offsets, codes = json_scan.find_items(tokens)
        child, inner = self.convert(items, kind.value_type, mark)
        faults: Faults = {}
        owners = np.searchsorted(offsets, list(inner), side="right") - 1
        for row, (item, fault) in zip(owners.tolist(), inner.items(), strict=True):
            faults.setdefault(row, f"[{item - offsets[row] + 1}]{fault}")
        buffers = [_validity(codes, codes.max(initial=0)), pa.py_buffer(offsets)]
        column = pa.Array.from_buffers(kind, len(codes), buffers, children=[child])
        return column, faults | explain(tokens, codes, json_scan.REASONS)

    def _structs(self, tokens: Tokens, kind: pa.DataType, mark: int) -> Converted:
        found, codes = json_scan.find_fields(tokens, _field_names(kind))
        codes[(codes == EMPTY) & (tokens.kinds == STRING)] = json_scan.NOT_OBJECT
        children = []
        faults: Faults = {}
        for field, field_tokens in zip(kind, found, strict=True):
            child, inner = self.convert(field_tokens, field.type, mark)
            children.append(child)
            faults = {row: f".{field.name}{fault}" for row, fault in inner.items()} | faults
        column = pa.Array.from_buffers(kind, len(codes), [_validity(codes, codes.max(initial=0))], children=children)
        return column, faults | explain(tokens, codes, json_scan.REASONS)


def localised(micros: Array, zone: str) -> tuple[Array, Array]:
    """Wall-clock times in `zone` as instants, and which of them the clocks skipped. A repeated time is the first."""
    wall = pa.array(micros, pa.timestamp("us"))
    instants = pc.assume_timezone(wall, zone, ambiguous="earliest", nonexistent="latest")
    return values(instants, np.int64), flags(pc.not_equal(pc.local_timestamp(instants), wall))


def _exact(tokens: Tokens, kind: pa.DataType, mark: int) -> Converted:
    rows = len(tokens.kinds)
    codes = np.empty(rows, np.uint8)
    if pa.types.is_decimal(kind):
        out = np.empty((rows, 2), np.int64)
        worst = numbers.to_exact(tokens, mark, kind.scale, kind.precision, 0, out, codes)
    else:
        out = np.empty((rows, 1), np.int64)
        worst = numbers.to_exact(tokens, mark, 0, 19, 2 ** (kind.bit_width - 1) - 1, out, codes)
        out = out.astype(f"int{kind.bit_width}", copy=False)
    faults = explain(tokens, codes, numbers.REASONS, kind) if worst >= FAULT else {}
    return _column(kind, codes, worst, out), faults


def _doubles(tokens: Tokens, kind: pa.DataType, mark: int) -> Converted:
    chars, offsets, codes = _text_room(tokens)
    worst = numbers.tidy_doubles(tokens, mark, chars, offsets, codes)
    column = _column(pa.string(), codes, worst, offsets, chars).cast(kind)
    infinite = np.isinf(values(column, np.dtype(f"float{kind.bit_width}").type))
    if infinite.any():
        # A number that overflowed ends in a digit or point, and the word for infinity in a letter.
        codes[infinite & (codes == GOOD) & (chars[offsets[1:] - 1] < ord("A"))] = numbers.OUT_OF_RANGE
        worst = codes.max()
    return column, explain(tokens, codes, numbers.REASONS, kind) if worst >= FAULT else {}


def _booleans(tokens: Tokens) -> Converted:
    truths, codes = np.empty(len(tokens.kinds), np.bool_), np.empty(len(tokens.kinds), np.uint8)
    worst = numbers.to_booleans(tokens, truths, codes)
    faults = explain(tokens, codes, numbers.REASONS) if worst >= FAULT else {}
    return _column(pa.bool_(), codes, worst, np.packbits(truths, bitorder="little")), faults
