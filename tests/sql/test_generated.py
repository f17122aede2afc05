"""Random queries on random streams give DuckDB's answer, and the same rows in the same order however they are run."""

import random

import pytest

from tests.sql import harness
from tests.sql.generator import STAGES, Generator, write_table


def seeds(quick, long):
    return [pytest.param(seed, marks=[pytest.mark.soak] * (seed >= quick)) for seed in range(long)]


def draw(stage, rng, late=False):
    """Writes streams, and gives a query that has a few rows at least, with DuckDB's answer."""
    harness.write_streams(rng, rows=300, late=late)
    write_table(rng)
    while True:
        query, batch_query = Generator(rng).query(stage)
        if len(expected := harness.by_duckdb(batch_query)) >= 3:
            print(query)
            return query, expected


def answer_however_run(query, rng):
    harness.by_stream_dm(query)
    whole = harness.answer()
    harness.by_stream_dm(query, optimize=False, step_rows=rng.randint(5, 60))
    assert harness.answer() == whole
    assert harness.through_stops_and_crashes(query, rng) == whole
    return whole


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("seed", seeds(quick=1, long=25))
def test_equals_duckdb_without_rules_at_any_step_size_and_through_restarts(in_tmp, stage, seed):
    rng = random.Random(f"{stage} {seed}")
    query, expected = draw(stage, rng)
    harness.assert_same_rows(answer_however_run(query, rng), expected)


@pytest.mark.parametrize("seed", seeds(quick=4, long=120))
def test_late_rows_give_one_answer_however_the_query_is_run(in_tmp, seed):
    rng = random.Random(seed)
    query, _ = draw(rng.choice(STAGES), rng, late=True)
    answer_however_run(query, rng)
