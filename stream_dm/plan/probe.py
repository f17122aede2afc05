"""Asks DuckDB what an expression gives, before any row has come."""

import re
from collections.abc import Sequence
from functools import lru_cache

import duckdb
import pyarrow as pa

from stream_dm.duck import connect, normalised, sql_type
from stream_dm.plan.expressions import Column, as_users_write


class ProbeFailure(Exception):
    """DuckDB's objection, without the SQL that it was sent."""


def type_of(parts: Sequence[str | Column]) -> pa.DataType:
    return _probe(parts, rows=0).type


def value_of(parts: Sequence[str | Column]) -> pa.Scalar:
    """The value of an expression without columns."""
    return _probe(parts, rows=1)[0]


def _probe(parts: Sequence[str | Column], rows: int) -> pa.Array:
    columns = dict.fromkeys(part for part in parts if isinstance(part, Column))
    nulls = "".join(f', CAST(NULL AS {sql_type(column.type)}) AS "{column.lineage}"' for column in columns)
    sql = "".join(f'"{part.lineage}"' if isinstance(part, Column) else part for part in parts)
    try:
        # A value may be large, so only types are remembered.
        return (_answer if rows else _remembered)(f'SELECT ({sql}) AS "?" FROM (SELECT 1{nulls}) LIMIT {rows}')
    except (duckdb.Error, pa.ArrowException) as error:
        message = re.sub(r"^[\w ]+ Error: ", "", str(error)).partition("\n")[0]
        for column in columns:
            message = message.replace(column.lineage, column.name)
        raise ProbeFailure(as_users_write(message).replace("_LITERAL", "").rstrip(".! ") + ".") from None


def _answer(query: str) -> pa.Array:
    with connect() as connection:
        result = connection.sql(query).to_arrow_table().column(0).combine_chunks()
    return result.cast(normalised(result.type), safe=False)


# Each edit, and each run of a Pipeline, binds the whole file again.
_remembered = lru_cache(maxsize=1024)(_answer)
