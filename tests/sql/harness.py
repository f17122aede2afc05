"""Compares a query with DuckDB's batch answer on seeded random streams."""

import re
import shutil
from datetime import datetime
from decimal import Decimal
from pathlib import Path

import duckdb
import pytest

from tests.running import at, read_lines, run, write_lines

COLUMNS = "id BIGINT, k TEXT, g INT, x DOUBLE, n BIGINT, ts TIMESTAMP"
STREAMS = "".join(
    f"CREATE STREAM {name} ({COLUMNS}, WATERMARK FOR ts AS ts - INTERVAL '10' SECOND) FROM '{name}-*.jsonl';\n"
    for name in "sr"
)

# The windows, in batch SQL. A session belongs to `k`.
MACROS = """
SET TimeZone = 'UTC';
SET ieee_floating_point_ops = false;
SET error_on_division_by_zero = false;
CREATE MACRO micros(span) AS (epoch(span) * 1e6)::BIGINT;
CREATE MACRO starts(t, slide, size) AS list_transform(
  range((epoch_us(t) - micros(size)) // micros(slide) + 1, epoch_us(t) // micros(slide) + 1),
  lambda i: make_timestamptz(i * micros(slide)));
CREATE MACRO hopped(source, slide, size) AS TABLE
  SELECT *, window_start + size AS window_end
  FROM (SELECT *, unnest(starts(ts, slide, size)) AS window_start FROM query_table(source));
CREATE MACRO sessions(source, gap) AS TABLE
  SELECT * EXCLUDE (opens, session), min(ts) OVER w AS window_start, max(ts) OVER w + gap AS window_end
  FROM (SELECT *, sum(opens) OVER (PARTITION BY k ORDER BY ts) AS session
        FROM (SELECT *, coalesce(ts - lag(ts) OVER (PARTITION BY k ORDER BY ts) >= gap, true)::INT AS opens
              FROM query_table(source)))
  WINDOW w AS (PARTITION BY k, session);
"""


def write_streams(rng, rows=500, late=False):
    """Two files a stream: out of order within the delay, with equal stamps, NULLs, gaps and many keys.

    `id` counts in stream order, so `ORDER BY id` is how DuckDB is told of it. With `late`, one row in 20 is
    up to two minutes behind, and DuckDB's answers no longer apply.
    """
    for name in "sr":
        time, arriving = 0, []
        for number in range(rows):
            time += rng.choice([0, 0, 0.1, 0.7, 1, 2, 5] + [400] * (rng.random() < 0.05))
            row = {
                "k": rng.choice([None, "a", "b", "c", "é", f"rare{rng.randrange(60)}"]),
                "g": rng.randrange(3),
                "x": rng.choice([None, *(round(rng.gauss(50, 30), 2) for _ in range(6))]),
                "n": rng.choice([None, *range(-3, 9)]),
            }
            most_delay = 120 if late and number % 20 == 0 else 9
            arriving.append((rng.randrange(2), time + rng.uniform(0, most_delay), round(time, 1), row))
        arriving.sort(key=lambda entry: entry[:2])
        for number, entry in enumerate(sorted(arriving, key=lambda entry: entry[2])):
            entry[3].update(id=number, ts=at(entry[2]))
        for file in range(2):
            write_lines(f"{name}-{file}.jsonl", (row for partition, _, _, row in arriving if partition == file))


def by_duckdb(query):
    connection = duckdb.connect()
    connection.execute(MACROS)
    for name in "sr":
        connection.execute(f"CREATE TABLE {name} ({COLUMNS}TZ); COPY {name} FROM '{name}-*.jsonl' (FORMAT json)")
    query = re.sub(r"TUMBLE\((\w+), ts, (INTERVAL '[^']+' \w+)\)", r"HOP(\1, ts, \2, \2)", query)
    query = re.sub(r"HOP\((\w+), ts,", r"hopped('\1',", query)
    query = re.sub(r"SESSION\((\w+), ts,", r"sessions('\1',", query)
    return connection.sql(query).to_arrow_table().to_pylist()


def by_stream_dm(sql, **options):
    """`sql` ends in a query; statements may come before it."""
    before, _, query = sql.strip().rstrip(";").rpartition(";")
    program = f"{STREAMS}{before}{';' * bool(before)} CREATE SINK answer INTO 'answer.jsonl' AS {query}"
    return run(program, **options)


def answer():
    return read_lines("answer.jsonl")


def through_stops_and_crashes(sql, rng):
    shutil.rmtree("state", ignore_errors=True)
    Path("answer.jsonl").unlink(missing_ok=True)
    for interruption in rng.sample(["stop_at", "crash_at"], 2):
        by_stream_dm(sql, state="state", step_rows=rng.randint(20, 90), **{interruption: rng.randint(1, 6)})
    by_stream_dm(sql, state="state", step_rows=rng.randint(20, 200))
    return answer()


def assert_same_rows(ours, theirs):
    assert len(ours) == len(theirs)
    assert [list(row) for row in ours[:1]] == [list(row) for row in theirs[:1]]
    ours, theirs = (sorted((list(_flat(list(row.values()))) for row in rows), key=_coarsely) for rows in (ours, theirs))
    for our_row, their_row in zip(ours, theirs, strict=True):
        assert our_row == [_about(value) if isinstance(value, float) else value for value in their_row]


def _about(number):
    return pytest.approx(number, rel=1e-9, abs=1e-9, nan_ok=True)


def _flat(value):
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _flat(item)
    elif isinstance(value, str) and re.fullmatch(r"\d{4}-\d\d-\d\dT.*", value):
        yield datetime.fromisoformat(value).isoformat()
    elif isinstance(value, datetime):
        yield value.isoformat()
    else:
        yield float(value) if isinstance(value, Decimal) else value


def _coarsely(row):
    return [f"{value + 0.0:.6g}" if isinstance(value, int | float) else str(value) for value in row]
