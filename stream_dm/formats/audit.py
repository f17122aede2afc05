"""Checks a stream's declaration against its first records."""

import contextlib
import difflib
import json
import logging
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from stream_dm.errors import StreamDmError
from stream_dm.formats.layout import Layout

log = logging.getLogger("stream_dm")

_SAMPLE_ROWS = 1000
_NOT_EPOCHS = {
    r"[34]\d{4}([.,]\d+)?": "spreadsheet day numbers. Save them as dates",
    r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d(\d{4}|\d{6})?": "dates without separators. Set timestamp_format = "
    "'%Y%m%d' or '%Y%m%d%H%M%S'",
}

# The names that were seen, each with the names seen inside it.
Seen = dict[str, "Seen"]


def check_names(
    stream: str, schema: pa.Schema, declared: Sequence[str], samples: Sequence[pa.RecordBatch], is_json: bool
) -> None:
    seen: Seen = {}
    fixed, hint = False, ""
    for batch in samples:
        if "_fields" in batch.schema.names:
            fixed = True
            _note_type(batch.schema.field("_fields").type, seen)
        elif (layout := Layout.of(batch)) and layout.header:
            fixed = True
            hint = " If that is not the header, set the option header to its line number, or to false."
            seen.update({name: {} for name in layout.header})
        elif is_json:
            for message in batch.column("_value").slice(0, _SAMPLE_ROWS).drop_null().to_pylist():
                with contextlib.suppress(ValueError, RecursionError):
                    if isinstance(value := json.loads(message), dict):
                        _note_value(value, seen)
        if fixed:
            break
    if seen:
        _compare(stream, "", list(schema), declared, seen, fixed, hint)


def check_names_in_types(stream: str, schema: pa.Schema, declared: Sequence[str], kinds: Sequence[pa.DataType]) -> None:
    """For messages with schemas. A later schema may add a field, so they are judged as JSON is."""
    seen: Seen = {}
    for kind in dict.fromkeys(kinds):
        _note_type(kind, seen)
    if seen:
        _compare(stream, "", list(schema), declared, seen, False, "")


def _note_type(kind: pa.DataType, seen: Seen) -> None:
    if pa.types.is_struct(kind):
        for field in kind:
            _note_type(field.type, seen.setdefault(field.name, {}))
    elif pa.types.is_list(kind):
        _note_type(kind.value_type, seen)


def _note_value(value: Any, seen: Seen) -> None:
    if isinstance(value, dict):
        for name, inner in value.items():
            _note_value(inner, seen.setdefault(name, {}))
    elif isinstance(value, list):
        for item in value:
            _note_value(item, seen)


def _compare(
    stream: str,
    path: str,
    fields: list[pa.Field],
    declared: Sequence[str],
    seen: Seen,
    fixed: bool,
    hint: str,
) -> None:
    """`fixed` says that the input lists its columns, so that one which is absent can never appear."""
    by_lower = {name.lower(): name for name in seen}
    known = {name.lower() for name in declared}
    undeclared = [name for name in by_lower if name not in known]
    for field in fields:
        name, kind = field.name.lower(), field.type
        while pa.types.is_list(kind):
            kind = kind.value_type
        if name in by_lower:
            inner = seen[by_lower[name]]
            if inner and pa.types.is_struct(kind):
                _compare(stream, f"{path}{field.name}.", list(kind), kind.names, inner, fixed, "")
            continue
        problem = f"Stream {stream} declares the column {path}{field.name}, but its first records have no such field."
        near = difflib.get_close_matches(name, undeclared, n=1, cutoff=0.6)
        if not (near or fixed or known.isdisjoint(by_lower)):
            log.warning("%s It is NULL until one has.", problem)
            continue
        suggestion = f" Did you mean {_shown(by_lower[near[0]])}?" if near else ""
        listed = ", ".join(map(_shown, list(seen)[:30])) + (", .." if len(seen) > 30 else "")
        raise StreamDmError(f"{problem}{suggestion} They have: {listed}.{'' if near else hint}")


def _shown(name: str) -> str:
    return name if name.isidentifier() and len(name) <= 60 else repr(name[:60])


def check_epochs(stream: str, stamps: pa.RecordBatch) -> None:
    """Refuses numbers that would be read as epoch counts though they are likely something else."""
    for name, column in zip(stamps.schema.names, stamps.columns, strict=True):
        for pattern, advice in _NOT_EPOCHS.items():
            if pc.all(pc.match_substring_regex(column, rf"^\s*{pattern}\s*$")).as_py():
                raise StreamDmError(
                    f"Column {name} of stream {stream} holds values such as {column.drop_null()[0].as_py()}, "
                    f"which look like {advice}. If they do count from 1970, "
                    "set timestamp_unit to 's', 'ms', 'us' or 'ns'."
                )
