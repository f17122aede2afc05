"""Records as typed rows. A scanner finds each declared value, and a converter reads it or says why it cannot."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stream_dm.columns import TIMESTAMP, Array, empty_rows, present
from stream_dm.connector import MAX_MESSAGE_BYTES
from stream_dm.errors import StreamDmError, UsageError
from stream_dm.formats import audit, csv_scan, json_scan
from stream_dm.formats.convert import Converted, Converter, explain
from stream_dm.formats.encoder import as_text, json_values
from stream_dm.formats.layout import Layout
from stream_dm.formats.numbers import LIKELY_POINT
from stream_dm.formats.options import FormatOptions
from stream_dm.formats.text import strip_lines
from stream_dm.formats.tokens import BARE, GOOD, NULL, STRING, Faults, Tokens, readable, tokens_of

__all__ = ["TOO_LARGE", "Decoded", "Decoder", "FormatOptions", "as_text", "payloads"]

log = logging.getLogger("stream_dm")

TOO_LARGE = f"The message is larger than the limit of {MAX_MESSAGE_BYTES // 2**20} MiB."

_NO_ROWS = np.empty(0, np.int64)
_NO_DETAILS = pa.nulls(0, pa.string())


class Decoded(NamedTuple):
    rows: pa.RecordBatch
    kept: Array | None
    """The record that each row came from; None when every record gave one."""
    bad: Array
    details: pa.Array
    """What is wrong with each of the `bad` records."""


class _Scan(NamedTuple):
    columns: list[Converted]
    codes: Array
    faults: Faults


class Decoder:
    """Decodes `columns`, which are some of a stream's `declared` ones. Threads may share it."""

    def __init__(
        self,
        stream_name: str,
        columns: pa.Schema,
        declared: Sequence[str],
        options: FormatOptions,
        default_format: str | None,
    ) -> None:
        self.schema = pa.schema([(field.name, field.type) for field in columns])
        self._stream = stream_name
        self._required = [not field.nullable for field in columns]
        self._declared = declared
        self._options = options
        self._format = options.format or default_format or "json"
        self._converter = Converter(options)
        self._names = json_scan.names_of(columns.names)
        self._reported: set[str] = set()
        if self._format == "text" and len(declared) > 1:
            raise UsageError(
                f"Stream {stream_name} has format = 'text', which fills one column with each line. "
                "Declare one, and compute the others from it (name AS expression)."
            )
        for field in columns:
            if not _is_decodable(field.type):
                raise UsageError(
                    f"Column {field.name} of stream {stream_name} has a type that cannot be read from input. "
                    "Use BOOLEAN, INT, BIGINT, DOUBLE, DECIMAL, TEXT, TIMESTAMP, DATE, a list or a STRUCT."
                )

    def decode(self, records: pa.RecordBatch) -> Decoded:
        """NULL messages and blank lines are neither kept nor bad."""
        if not records.num_rows:
            return Decoded(empty_rows(self.schema), None, _NO_ROWS, _NO_DETAILS)
        names = records.schema.names
        scan = self._fields(records) if "_fields" in names else self._messages(records)
        faults: Faults = {}
        for name, required, (column, wrong) in zip(self.schema.names, self._required, scan.columns, strict=True):
            if required and column.null_count:
                missing = np.flatnonzero(~present(column) & (scan.codes == GOOD)).tolist()
                wrong = dict.fromkeys(missing, ": it is declared NOT NULL but has no value.") | wrong
            if wrong:
                faults = {
                    row: f"Column {name}{text}" for row, text in wrong.items() if scan.codes[row] == GOOD
                } | faults
        faults |= scan.faults
        if "_problem" in names and records.column("_problem").null_count < records.num_rows:
            problems = records.column("_problem")
            faults.update(
                zip(np.flatnonzero(present(problems)).tolist(), problems.drop_null().to_pylist(), strict=True)
            )
        if scan.columns:
            rows = pa.RecordBatch.from_arrays([column for column, _ in scan.columns], schema=self.schema)
        else:
            rows = records.select([]).replace_schema_metadata()
        if not faults and not scan.codes.any():
            return Decoded(rows, None, _NO_ROWS, _NO_DETAILS)
        bad = sorted(faults)
        good = scan.codes == GOOD
        good[bad] = False
        kept = np.flatnonzero(good)
        rows = rows.filter(pa.array(good)) if scan.columns else rows.slice(0, len(kept))
        return Decoded(rows, kept, np.array(bad, np.int64), pa.array([faults[row] for row in bad], pa.string()))

    def audit(self, samples: Sequence[pa.RecordBatch]) -> None:
        """Raises StreamDmError if the first records show that a column is declared wrongly."""
        samples = [batch for batch in samples if batch.num_rows]
        if self._format != "text":
            audit.check_names(self._stream, self.schema, self._declared, samples, self._format == "json")
        stamps = pa.schema([(field.name, pa.string()) for field in self.schema if field.type == TIMESTAMP])
        if stamps.names and samples and not (self._options.timestamp_unit or self._options.timestamp_format):
            spelled = Decoder(self._stream, stamps, self._declared, self._options, self._format)
            spelled._reported = self._reported
            audit.check_epochs(self._stream, pa.concat_batches([spelled.decode(batch).rows for batch in samples]))

    def _messages(self, records: pa.RecordBatch) -> _Scan:
        messages = tokens_of(records.column("_value"), STRING)
        oversized = np.flatnonzero(messages.ends - messages.starts > MAX_MESSAGE_BYTES + 1).tolist()
        messages.kinds[oversized] = NULL
        mark, reasons, noun = LIKELY_POINT, json_scan.REASONS, "message"
        if self._format == "json":
            found, codes = json_scan.find_fields(messages, self._names)
        elif self._format == "text":
            found, codes = self._lines(messages)
        else:
            layout = Layout.of(records) or Layout(self._options.delimiter or ("\t" if self._format == "tsv" else ","))
            names = layout.header or self._declared
            targets = np.full(len(names), -1, np.int64)
            for column, cell in enumerate(self._locate(names, records)):
                if cell is not None:
                    targets[cell] = column
            found, codes = csv_scan.find_cells(messages, layout, targets, len(self.schema))
            expected = f"{len(names)} {'in the header' if layout.header else 'declared'}"
            reasons = {code: text.replace("{type}", expected) for code, text in csv_scan.REASONS.items()}
            mark, noun = layout.mark, "row"
            if layout.header_line:
                csv_scan.blank_repeats(messages, readable(layout.header_line.encode()), codes)
        mark = ord(self._options.decimal) if self._options.decimal else mark
        columns = [
            self._converter.convert(tokens, kind, mark) for tokens, kind in zip(found, self.schema.types, strict=True)
        ]
        faults = {row: f"The {noun}{text[1:]}" for row, text in explain(messages, codes, reasons).items()}
        return _Scan(columns, codes, faults | dict.fromkeys(oversized, TOO_LARGE))

    def _lines(self, messages: Tokens) -> tuple[list[Tokens], Array]:
        lines = Tokens(messages.data, messages.starts.copy(), messages.ends.copy(), messages.kinds)
        codes = np.empty(len(messages.kinds), np.uint8)
        strip_lines(lines, codes)
        return [lines] * len(self.schema), codes

    def _fields(self, records: pa.RecordBatch) -> _Scan:
        fields = records.column("_fields")
        children = fields.flatten()
        places = self._locate(fields.type.names, records)
        columns = [
            (pa.nulls(len(fields), kind), {}) if place is None else self._retyped(children[place], kind)
            for place, kind in zip(places, self.schema.types, strict=True)
        ]
        return _Scan(columns, (~present(fields)).astype(np.uint8), {})

    def _retyped(self, column: pa.Array, kind: pa.DataType) -> Converted:
        """A typed column as another type. Unless the cast is always exact, its values are spelled out and read."""
        if column.type == kind:
            return column, {}
        types = pa.types
        if types.is_dictionary(column.type):
            return self._retyped(column.dictionary_decode(), kind)
        own = column.type
        if types.is_timestamp(own) and kind == TIMESTAMP and (own.tz or not self._options.timezone):
            return column.cast(kind, safe=False), {}
        if (types.is_integer(own) or types.is_floating(own)) and kind == pa.float64():
            return column.cast(kind, safe=False), {}
        if types.is_signed_integer(own) and types.is_integer(kind) and own.bit_width <= kind.bit_width:
            return column.cast(kind), {}
        if types.is_binary(own) or types.is_large_binary(own):
            tokens = tokens_of(column.cast(pa.binary()), STRING)
        elif types.is_string(kind):
            return as_text(column), {}
        else:
            is_text = types.is_string(own) or types.is_large_string(own) or types.is_string_view(own)
            tokens = tokens_of(as_text(column), STRING if is_text else BARE)
        return self._converter.convert(tokens, kind, ord(self._options.decimal or chr(LIKELY_POINT)))

    def _locate(self, names: Sequence[str], records: pa.RecordBatch) -> list[int | None]:
        """Where each column is among a file's, in any letter case."""
        places: list[int | None] = []
        for wanted in self.schema.names:
            found = [index for index, name in enumerate(names) if name.lower() == wanted.lower()]
            found = [index for index in found if names[index] == wanted] or found
            if len(found) > 1:
                raise StreamDmError(
                    f"The input of stream {self._stream} has {len(found)} columns named {wanted}. Rename all but one."
                )
            # The first file answers to the audit, which says more.
            if not found and wanted not in self._reported and records.column("_partition")[0].as_py():
                self._reported.add(wanted)
                log.warning("A file of stream %s has no column %s, which is NULL there.", self._stream, wanted)
            places.append(found[0] if found else None)
        return places


def _is_decodable(kind: pa.DataType) -> bool:
    types = pa.types
    if types.is_list(kind):
        return _is_decodable(kind.value_type)
    if types.is_struct(kind):
        return all(_is_decodable(field.type) for field in kind)
    plain = (pa.bool_(), pa.float32(), pa.float64(), pa.string(), pa.date32(), TIMESTAMP)
    return bool(kind in plain or types.is_signed_integer(kind) or types.is_decimal128(kind))


def payloads(records: pa.RecordBatch) -> pa.Array:
    """Each record as text for a dead letter, less its line ending. A byte that is not UTF-8 is written as `\\xNN`."""
    if "_fields" in records.schema.names:
        return json_values(records.column("_fields"))
    text = as_text(records.column("_value"))
    return pc.replace_substring_regex(text, r"\r?\n$", "", max_replacements=1)
