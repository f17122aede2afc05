"""Avro records as a stream's columns: plain rows, Debezium's events, and the keys of a table."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stream_dm.columns import Array, present
from stream_dm.formats import changes
from stream_dm.formats.avro.messages import Schemas, read, schema_ids
from stream_dm.formats.convert import Converter, Scan
from stream_dm.formats.tokens import EMPTY, FAULT, GOOD, NULL, STRING, Faults, Tokens, tokens_of


def read_rows(messages: Tokens, schemas: Schemas, columns: pa.Schema, converter: Converter) -> Scan:
    rows, wrong, broken = read(messages, schemas.values, pa.struct(columns), converter)
    codes = _codes(present(rows), broken)
    faults = _faults({row: text for row, text in wrong.items() if codes[row] == GOOD}, broken)
    return Scan([(column, {}) for column in rows.flatten()], codes, faults, np.zeros(len(codes), np.bool_))


def read_events(
    messages: Tokens, schemas: Schemas, columns: pa.Schema, converter: Converter, key_at: Sequence[int]
) -> Scan:
    key = pa.struct([columns.field(at) for at in key_at])
    kind = pa.struct({"op": pa.string(), "after": pa.struct(columns), "before": key})
    events, wrong, broken = read(messages, schemas.values, kind, converter)
    op, after, before = events.flatten()
    codes, deleted = changes.verdicts(tokens_of(op, STRING), _codes(messages.kinds > NULL, broken), bool(key_at))
    codes[(codes == GOOD) & ~deleted & ~present(after)] = changes.NO_ROW
    found = after.flatten()
    if deleted.any():
        gone = dict(zip(key_at, before.flatten(), strict=True))
        found = [
            pc.if_else(pa.array(deleted), gone.get(at, pa.scalar(None, column.type)), column)
            for at, column in enumerate(found)
        ]
    sides = {row: ".before" if deleted[row] else ".after" for row in wrong if codes[row] == GOOD}
    wrong = {row: wrong[row].removeprefix(side) for row, side in sides.items() if wrong[row].startswith(side)}
    unusable = {row: changes.REASONS[codes[row]] for row in np.flatnonzero(codes > FAULT).tolist()}
    return Scan([(column, {}) for column in found], codes, _faults(wrong, unusable | broken), deleted)


def read_keys(
    records: pa.RecordBatch, wanted: Array, key: pa.Schema, converter: Converter
) -> tuple[Array, list[pa.Array], Faults]:
    """Which of the wanted records have an Avro key, the primary key's columns in those, and what is wrong."""
    schemas, keys = Schemas.of(records), tokens_of(records.column("_key"), STRING)
    framed = wanted & (schema_ids(keys) >= 0)
    known = framed if schemas.every_key else framed & ~present(records.column("_value"))
    rows, wrong, broken = read(changes.only(known, keys), schemas.keys, pa.struct(key), converter, len(key) == 1)
    faults = {row: f", in the record's key{text}" for row, text in wrong.items()}
    faults |= {row: f": the record's key {text}." for row, text in broken.items()}
    advice = ": it is only in the record's key. If that is Avro, set key_format = 'avro'."
    return framed, rows.flatten(), faults | dict.fromkeys(np.flatnonzero(framed & ~known).tolist(), advice)


def _codes(there: Array, broken: Faults) -> Array:
    codes = np.where(there, np.uint8(GOOD), np.uint8(EMPTY))
    codes[list(broken)] = FAULT
    return codes


def _faults(wrong: Faults, broken: Faults) -> Faults:
    values = {row: f"Column {text[1:]}" for row, text in wrong.items()}
    return values | {row: f"The message {text}." for row, text in broken.items()}
