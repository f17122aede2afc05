"""The type of a column, from its values. The engine's own converters say whether a guess reads them all."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

import pyarrow as pa

from stream_dm.columns import TIMESTAMP
from stream_dm.duck import normalised
from stream_dm.formats.convert import Converter
from stream_dm.formats.numbers import LIKELY_POINT
from stream_dm.formats.tokens import BARE, CELL, STRING, tokens_of

# Past these, an object's keys are likely data, such as ids, and it stays TEXT.
_MAX_FIELDS, _MAX_DEPTH = 200, 12

_WORDS_FOR_TIME = {"ts", "time", "timestamp", "datetime", "date", "epoch", "at", "when", "t", "dt"}
_WORDS_FOR_TIME |= {"created", "updated", "modified", "eventtime", "unixtime"}
# From September 2001 to 2096, in seconds, milliseconds, microseconds or nanoseconds.
_EPOCH = re.compile(r"[1-3]\d{9}(\d{3}){0,3}(\.\d+)?")
_DAY = r"\d{4}[-/]\d\d?[-/]\d\d?"
_MISSING = re.compile(r"|null|na|n/a|#n/a|\\n", re.IGNORECASE)


class Number(str):
    """A JSON number as it is spelled."""


def parse_json(messages: Iterable[bytes]) -> list[dict[str, Any]]:
    """Those that are objects."""
    found = []
    for message in messages:
        try:
            value = json.loads(message, parse_int=Number, parse_float=Number, parse_constant=Number)
        except (ValueError, RecursionError):
            continue
        if isinstance(value, dict):
            found.append(value)
    return found


def is_nameable(name: str) -> bool:
    return bool(name) and name.isprintable()


def looks_like_epochs(name: str, texts: Sequence[str]) -> bool:
    """Ids and phone numbers can have ten digits too, so the name must speak of time."""
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)
    named = not _WORDS_FOR_TIME.isdisjoint(map(str.lower, words)) and words[-1].lower() != "id"
    return named and bool(texts) and all(map(_EPOCH.fullmatch, texts))


class Guesser:
    def __init__(self, converter: Converter, any_dates: bool) -> None:
        """With `any_dates`, a timestamp_format may read text that does not look like ISO 8601."""
        self._converter, self._any_dates = converter, any_dates

    def fields(self, objects: Sequence[dict[str, Any]], depth: int = 0) -> dict[str, pa.DataType]:
        """Fields that differ only in letter case are one."""
        gathered: dict[str, tuple[str, list[Any]]] = {}
        for item in objects:
            for name, value in item.items():
                gathered.setdefault(name.lower(), (name, []))[1].append(value)
        return {name: self._of_json(name, values, depth) for name, values in gathered.values()}

    def of_cells(self, name: str, cells: Sequence[str], mark: int) -> pa.DataType:
        texts = [cell.strip() for cell in cells if not _MISSING.fullmatch(cell.strip())]
        if texts and all(text.lower() in ("true", "false") for text in texts):
            return pa.bool_()
        # A zero or plus in front belongs to an id, a postcode or a phone number.
        if not texts or any(re.fullmatch(r"[+0]\d+", text) for text in texts):
            return pa.string()
        return self._first_fit(self._numeric(name, texts) + self._temporal(texts), texts, CELL, mark)

    def _of_json(self, name: str, values: Sequence[Any], depth: int) -> pa.DataType:
        values = [value for value in values if value is not None]
        classes = set(map(type, values))
        if classes == {bool}:
            return pa.bool_()
        if classes == {dict} and depth < _MAX_DEPTH:
            fields = self.fields(values, depth + 1)
            if 0 < len(fields) <= _MAX_FIELDS and all(map(is_nameable, fields)):
                return pa.struct(fields)
        if classes == {list} and depth < _MAX_DEPTH:
            return pa.list_(self._of_json(name, [item for items in values for item in items], depth + 1))
        if classes == {Number}:
            return self._first_fit(self._numeric(name, values), values, BARE, LIKELY_POINT)
        if classes <= {str, Number} and values and all(value.isascii() for value in values):
            if looks_like_epochs(name, values):
                return self._first_fit([TIMESTAMP], values, STRING, LIKELY_POINT)
            # Quotes make text, unless other rows have the same field as a bare number.
            padded = any(re.fullmatch(r"[+0]\d+", value) for value in values)
            numeric = self._numeric(name, values) if Number in classes and not padded else []
            return self._first_fit(numeric + self._temporal(values), values, STRING, LIKELY_POINT)
        return pa.string()

    def _numeric(self, name: str, texts: Sequence[str]) -> list[pa.DataType]:
        # An integer too long for BIGINT stays TEXT, as a DOUBLE would lose its last digits.
        whole = all(re.fullmatch(r"-?\d+", text) for text in texts)
        return [TIMESTAMP] * looks_like_epochs(name, texts) + [pa.int64() if whole else pa.float64()]

    def _temporal(self, texts: Sequence[str]) -> list[pa.DataType]:
        if all(re.fullmatch(_DAY, text) for text in texts):
            return [pa.date32()]
        if all(re.match(_DAY, text) for text in texts):
            return [TIMESTAMP]
        if self._any_dates and not any(re.fullmatch(r"[\d.]{,7}", text) for text in texts):
            return [TIMESTAMP] if any(":" in text for text in texts) else [pa.date32(), TIMESTAMP]
        return []

    def _first_fit(self, kinds: Sequence[pa.DataType], texts: Sequence[str], token: int, mark: int) -> pa.DataType:
        tokens = tokens_of(pa.array(texts, pa.string()), token)
        mark = mark if token == BARE else self._converter.mark(mark)
        return next((kind for kind in kinds if not self._converter.convert(tokens, kind, mark)[1]), pa.string())


def declarable(kind: pa.DataType) -> pa.DataType:
    """The column type that reads a file's or a schema's own."""
    kind, types = normalised(kind), pa.types
    if types.is_map(kind):
        return declarable(pa.list_(pa.struct({"key": kind.key_type, "value": kind.item_type})))
    if types.is_list(kind):
        return pa.list_(declarable(kind.value_type))
    if types.is_struct(kind):
        names = {field.name.lower() for field in kind}
        is_plain = 0 < len(names) == kind.num_fields and all(map(is_nameable, names))
        return pa.struct([(field.name, declarable(field.type)) for field in kind]) if is_plain else pa.string()
    if types.is_integer(kind):
        narrow = kind.bit_width < 32 or kind == pa.int32()
        return pa.decimal128(20, 0) if kind == pa.uint64() else pa.int32() if narrow else pa.int64()
    if types.is_floating(kind):
        return pa.float64()
    if types.is_date(kind):
        return pa.date32()
    return kind if kind in (pa.bool_(), TIMESTAMP) or types.is_decimal128(kind) else pa.string()
