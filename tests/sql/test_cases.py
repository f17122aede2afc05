"""Runs the cases of the .sql files beside this one.

A case is a line `-- case: its name` and a query. DuckDB answers the same query, or the one after `-- duckdb:`.
"""

import random
import re
from pathlib import Path

import pytest

from tests.sql import harness


def cases():
    for path in sorted(Path(__file__).parent.glob("*.sql")):
        for name, body in re.findall(r"(?ms)^-- case: (.*?)\n(.*?)(?=^-- case:|\Z)", path.read_text()):
            query, _, batch_query = body.partition("-- duckdb:")
            yield pytest.param(query, batch_query or query, id=f"{path.stem}: {name}")


@pytest.mark.parametrize(("query", "batch_query"), list(cases()))
def test_equals_duckdb_at_any_step_size_and_through_restarts(in_tmp, query, batch_query):
    rng = random.Random(query)
    harness.write_streams(rng)
    harness.by_stream_dm(query)
    whole = harness.answer()
    assert whole
    harness.assert_same_rows(whole, harness.by_duckdb(batch_query))
    harness.by_stream_dm(query, step_rows=rng.randint(3, 12))
    assert harness.answer() == whole
    assert harness.through_stops_and_crashes(query, rng) == whole
