"""The topic of each row that is written. A row's text cannot add a wildcard, nor a level unless it is asked to."""

import re
from urllib.parse import quote

import pyarrow as pa
import pyarrow.compute as pc

from stream_dm.errors import UsageError, did_you_mean
from stream_dm.formats.encoder import as_text
from stream_dm_connectors.mqtt.settings import UNPRINTABLE

_IN_A_LEVEL = re.compile(rf"^\$|[/+#%{UNPRINTABLE}]")
_IN_A_TOPIC = re.compile(rf"^\$|[+#{UNPRINTABLE}]")
_LONGEST_VALUE, _MOST_LEVELS = 1024, 64


class Topics:
    def __init__(self, template: str, column: str | None, schema: pa.Schema) -> None:
        if not template and column is None:
            raise UsageError("The URL needs a topic, as in mqtt://localhost:1883/alerts/{sensor}, or set topic_column.")
        pieces = re.split(r"\{([^{}]*)\}", template)
        if re.search("[+#{}]", "".join(pieces[::2])):
            raise UsageError("A topic that is written to has no + or #, and braces only around a column's name.")
        self._parts: list[str | tuple[str, re.Pattern[str]]] = [
            (_column(piece, schema), _IN_A_LEVEL) if number % 2 else piece for number, piece in enumerate(pieces)
        ]
        if column is not None:
            self._parts += [
                "/" if template and not template.endswith("/") else "",
                (_column(column, schema), _IN_A_TOPIC),
            ]

    def of(self, rows: pa.RecordBatch) -> pa.Array:
        parts = [part if isinstance(part, str) else _escaped(rows[part[0]], part[1]) for part in self._parts]
        return pc.binary_join_element_wise(pa.repeat("", rows.num_rows), *parts, "").cast(pa.binary())


def _column(name: str, schema: pa.Schema) -> str:
    by_lower: dict[str, str] = {column.lower(): column for column in schema.names}
    if name.strip().lower() not in by_lower:
        raise UsageError(f"The topic needs a column {name}, which the query lacks.{did_you_mean(name, schema.names)}")
    return by_lower[name.strip().lower()]


def _escaped(column: pa.Array, special: re.Pattern[str]) -> pa.Array:
    def escape(value: str) -> str:
        text = special.sub(lambda found: quote(found[0], safe=""), value[:_LONGEST_VALUE]) or "_"
        *levels, rest = text.split("/", _MOST_LEVELS - 1)
        return "/".join([*levels, rest.replace("/", "%2F")])

    coded = as_text(column).fill_null("").dictionary_encode()
    return pa.array(map(escape, coded.dictionary.to_pylist()), pa.string()).take(coded.indices)
