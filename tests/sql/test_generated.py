"""Random queries on random streams give DuckDB's answer, and the same rows in the same order however they are run."""

import random

import pytest

from tests.sql import harness
from tests.sql.generator import STAGES, Generator, write_table

QUICK, LONG = 1, 30
SEEDS = [pytest.param(seed, marks=[pytest.mark.soak] * (seed >= QUICK)) for seed in range(LONG)]


def draw(stage, rng):
    """A query whose answer has a few rows at least, with that answer."""
    while True:
        query, batch_query = Generator(rng).query(stage)
        if len(expected := harness.by_duckdb(batch_query)) >= 3:
            return query, expected


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("seed", SEEDS)
def test_equals_duckdb_without_rules_at_any_step_size_and_through_restarts(in_tmp, stage, seed):
    rng = random.Random(f"{stage} {seed}")
    harness.write_streams(rng, rows=300)
    write_table(rng)
    query, expected = draw(stage, rng)
    print(query)
    harness.by_stream_dm(query)
    whole = harness.answer()
    harness.assert_same_rows(whole, expected)
    harness.by_stream_dm(query, optimize=False, step_rows=rng.randint(5, 60))
    assert harness.answer() == whole
    assert harness.through_stops_and_crashes(query, rng) == whole
