"""Records that describe changes: Debezium's events, and the keys of a table's records."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from stream_dm.columns import Array
from stream_dm.formats import json_scan
from stream_dm.formats.tokens import ABSENT, BARE, EMPTY, ESCAPED, FAULT, GOOD, NULL, QUOTE, STRING, Tokens, tokens_of

NOT_AN_EVENT, NO_ROW, TRUNCATION = range(max(json_scan.REASONS) + 1, max(json_scan.REASONS) + 4)
REASONS = json_scan.REASONS | {
    NOT_AN_EVENT: "is not a Debezium change event, whose op is c, r, u or d. If the events are flattened, "
    "leave out the option envelope",
    NO_ROW: "is a Debezium change event without its row",
    TRUNCATION: "empties the source table, which is not followed here. Its rows stay until they are deleted one by one",
}
BASE64_HINT = (
    " Debezium writes DECIMAL and NUMERIC columns in base64 unless its connector has "
    "decimal.handling.mode = string (or double)."
)

_EVENT = json_scan.names_of(["before", "after", "op", "schema", "payload"])
_CREATE, _READ, _UPDATE, _DELETE, _TRUNCATE, _MESSAGE = b"crudtm"


class Events(NamedTuple):
    rows: Tokens
    """Each event's row as a JSON object; absent where the event is passed over or faulty."""
    deleted: Array
    codes: Array


def debezium_events(messages: Tokens, table: bool) -> Events:
    """A stream takes the inserts and snapshot reads, and a table every change."""
    (before, after, op), _, codes = _unwrapped(messages, _EVENT)
    codes, deleted = verdicts(op, codes, table)
    rows = _either(deleted, before, after) if deleted.any() else after
    codes[(codes == GOOD) & (rows.kinds != BARE) & ~deleted] = NO_ROW
    return Events(only(codes == GOOD, rows), deleted, codes)


def verdicts(op: Tokens, codes: Array, table: bool) -> tuple[Array, Array]:
    """The codes of events with these operations, and which of them delete a row."""
    letters = np.zeros(len(codes), np.uint8)
    spelled = (op.kinds == STRING) & (op.ends - op.starts == 1) & (codes == GOOD)
    letters[spelled] = op.data[op.starts[spelled]]
    by_letter = np.full(256, NOT_AN_EVENT, np.uint8)
    by_letter[[_CREATE, _READ]] = GOOD
    by_letter[[_UPDATE, _DELETE]] = GOOD if table else EMPTY
    by_letter[[_TRUNCATE, _MESSAGE]] = TRUNCATION if table else EMPTY, EMPTY
    return np.where(codes == GOOD, by_letter[letters], codes), (letters == _DELETE) & table


def key_names(primary_key: Sequence[str]) -> json_scan.Names:
    return json_scan.names_of([*primary_key, "schema", "payload"])


def key_fields(keys: pa.Array, wanted: Array, names: json_scan.Names) -> list[Tokens]:
    """The primary key in each wanted record's key: the fields of a JSON object, or a bare value for a lone column."""
    found, whole, codes = _unwrapped(only(wanted, tokens_of(keys, STRING)), names)
    found = [only(codes == GOOD, tokens) for tokens in found]
    if len(found) > 1 or not (bare := codes >= FAULT).any():
        return found
    rows = np.flatnonzero(bare & (whole.ends - whole.starts >= 2))
    rows = rows[(whole.data[whole.starts[rows]] == QUOTE) & (whole.data[whole.ends[rows] - 1] == QUOTE)]
    whole = Tokens(whole.data, whole.starts.copy(), whole.ends.copy(), whole.kinds.copy())
    rows = rows[json_scan.are_strings(whole, rows)]
    whole.starts[rows] += 1
    whole.ends[rows] -= 1
    whole.kinds[rows] = ESCAPED
    return [_either(bare, whole, found[0])]


def only(wanted: Array, tokens: Tokens) -> Tokens:
    return tokens._replace(kinds=np.where(wanted, tokens.kinds, np.uint8(ABSENT)))


def _either(first_one: Array, first: Tokens, second: Tokens) -> Tokens:
    return Tokens(first.data, *(np.where(first_one, *both) for both in zip(first[1:], second[1:], strict=True)))


def _unwrapped(messages: Tokens, names: json_scan.Names) -> tuple[list[Tokens], Tokens, Array]:
    """Looks inside Kafka Connect's wrapper where there is one, whose two fields end `names`.

    Returns the other fields, the value that holds them, and a code for each message.
    """
    (*found, schema, payload), codes = json_scan.find_fields(messages, names)
    wrapped = (codes == GOOD) & (schema.kinds >= NULL) & (payload.kinds >= NULL)
    if not wrapped.any():
        return found, messages, codes
    inner, inner_codes = json_scan.find_fields(only(wrapped, payload), names)
    found = [_either(wrapped, inside, outside) for inside, outside in zip(inner, found, strict=False)]
    return found, _either(wrapped, payload, messages), np.where(wrapped, inner_codes, codes)
