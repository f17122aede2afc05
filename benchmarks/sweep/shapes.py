"""Seeded rows of each shape that messages come in."""

from collections.abc import Callable
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks.sweep.table import USUAL
from stream_dm.columns import TIMESTAMP
from stream_dm.duck import sql_type

STEP = 20_000
WIDE = "200 fields"
_START = 1_700_000_000_000_000

Columns = dict[str, object]


def _words(random: np.random.Generator, rows: int, pattern: str) -> pa.Array:
    return pa.array([pattern.format(number) for number in range(5000)]).take(random.integers(5000, size=rows))


def _usual(random: np.random.Generator, rows: int) -> Columns:
    return {
        "id": np.arange(rows),
        "name": _words(random, rows, "user-{}"),
        "amount": random.gamma(2, 40, rows).round(2),
        "ok": random.random(rows) < 0.5,
        "ts": pa.array(_START + 1000 * np.arange(rows), TIMESTAMP),
    }


def _nested(random: np.random.Generator, rows: int) -> Columns:
    offsets = np.append(0, np.cumsum(random.integers(5, size=rows))).astype(np.int32)
    return {
        "place": pa.record_batch(
            {"x": random.integers(999, size=rows), "city": _words(random, rows, "c{}")}
        ).to_struct_array(),
        "tags": pa.ListArray.from_arrays(offsets, _words(random, offsets[-1], "t{}")),
    }


def _wide(random: np.random.Generator, rows: int) -> Columns:
    kinds = [lambda: random.integers(10**6, size=rows), lambda: _words(random, rows, "w{}")]
    kinds.append(lambda: random.gamma(2, 40, rows).round(2))
    return {f"field_{number:03}": kinds[number % 3]() for number in range(195)}


def _mostly_null(random: np.random.Generator, rows: int) -> Columns:
    columns = _usual(random, rows)
    return {name: pc.if_else(random.random(rows) < 0.9, None, columns[name]) for name in ("name", "amount", "ok")}


# The columns that each shape changes or adds.
SHAPES: dict[str, Callable[[np.random.Generator, int], Columns]] = {
    USUAL: lambda random, rows: {},
    WIDE: _wide,
    "nested": _nested,
    "escapes": lambda random, rows: {"name": _words(random, rows, 'say "{}",\n\\ go')},
    "non-ASCII": lambda random, rows: {"name": _words(random, rows, "Zoë 東京 {} 🙂")},
    "17 digits": lambda random, rows: {"amount": random.normal(0, 100, rows)},
    "decimals": lambda random, rows: {"amount": pa.array(random.gamma(2, 40, rows)).cast(pa.decimal128(18, 8))},
    "90 % NULL": _mostly_null,
}


@cache
def shaped(shape: str = USUAL, rows: int | None = None) -> pa.RecordBatch:
    random, rows = np.random.default_rng(9), rows or (STEP // 10 if shape == WIDE else STEP)
    return pa.record_batch(_usual(random, rows) | SHAPES[shape](random, rows))


def worth(shape: str) -> float:
    """How many usual rows one of this shape counts as: by its fields if it is wide, else by its bytes."""
    rows, usual = shaped(shape), shaped()
    return len(rows.schema) / len(usual.schema) if shape == WIDE else rows.nbytes / len(rows) * STEP / usual.nbytes


def steps(size: int) -> list[pa.RecordBatch]:
    """Enough usual steps of this size to time."""
    rows = shaped(USUAL, max(size, min(30 * size, STEP)))
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def step_axes() -> dict[str, list[pa.RecordBatch]]:
    return {f"steps of {size:,}": steps(size) for size in (10, 1000, 100_000)}


def is_small(batches: list[pa.RecordBatch]) -> bool:
    return len(batches[0]) < STEP // 10


def declaration(schema: pa.Schema) -> str:
    return ", ".join(f"{field.name} {sql_type(field.type)}" for field in schema)
