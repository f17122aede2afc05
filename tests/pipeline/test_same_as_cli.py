"""A pipeline gives what the command line gives on the same rows, however they are cut."""

import random
from pathlib import Path

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from stream_dm import Pipeline, StreamDmError
from stream_dm.formats.encoder import encode
from stream_dm.plan.physical import Overrides
from tests.running import at, read_lines, run, write_lines
from tests.sql import harness
from tests.sql.test_cases import cases

EXAMPLES = Path(__file__).parents[2] / "examples"


def lines(*tables):
    return [line for table in tables for batch in table.to_batches() for line in encode(batch, "json").to_pylist()]


def written(path):
    return Path(path).read_bytes().splitlines()


def one_file_each(rng):
    """Out of order within the delay, and some rows later than that."""
    harness.write_streams(rng, rows=250, late=True)
    rows = {}
    for name in "sr":
        Path(f"{name}-1.jsonl").unlink()
        rows[name] = read_lines(f"{name}-0.jsonl")
    return rows


@pytest.mark.parametrize(("query", "batch_query"), list(cases()))
def test_every_sql_case_whole_and_pushed_in_pieces(in_tmp, query, batch_query):
    rng = random.Random(query)
    rows = one_file_each(rng)
    query = query.replace("-1.jsonl", "-0.jsonl")
    by_cli = harness.by_stream_dm(query)
    before, _, last = query.strip().rstrip(";").rpartition(";")
    pipeline = Pipeline(
        f"{harness.STREAMS}{before}{';' * bool(before)} CREATE SINK answer INTO 'other.jsonl' AS {last}"
    )

    results, left = [], {name: list(own) for name, own in rows.items()}
    while names := [name for name in left if left[name]]:
        name, count = rng.choice(names), rng.randint(1, 60)
        results.append(pipeline.push(name, left[name][:count]))
        del left[name][:count]
    results.append(pipeline.finish())
    whole = pipeline.run({name: rng.choice([pl.DataFrame, pa.Table.from_pylist])(own) for name, own in rows.items()})

    assert lines(whole["answer"]) == written("answer.jsonl")
    assert lines(*(result["answer"] for result in results)) == written("answer.jsonl")
    dead = sum(by_cli.monitor.dead.values())
    assert whole.dead_letters.num_rows == sum(result.dead_letters.num_rows for result in results) == dead
    assert not Path("other.jsonl").exists()


@pytest.mark.parametrize(
    ("example", "stream", "alert"), [("fraud", "payments", "likely_fraud"), ("sensors", "readings", "unusual")]
)
def test_the_examples_on_frames(in_tmp, example, stream, alert):
    path = EXAMPLES / f"{example}.sql"
    run(path.read_text(), overrides=Overrides(sinks={alert: "alerts.jsonl"}))
    from_url = Pipeline(path, outputs=[stream]).run()
    frame = from_url[stream].to_pandas()
    assert lines(from_url[alert]) == lines(Pipeline(path).run({stream: frame})[alert]) == written("alerts.jsonl") != []


def test_an_unsorted_frame_is_refused_or_sorted_as_a_file_is(in_tmp):
    rows = [{"n": n, "ts": at(n)} for n in random.Random(1).sample(range(300), 300)]
    sql = """CREATE STREAM s (n INT, ts TIMESTAMP, WATERMARK FOR ts AS ts) FROM 'in.jsonl';
        CREATE SINK o INTO 'out.jsonl' AS SELECT sum(n) OVER (ORDER BY ts ROWS 3 PRECEDING) AS total FROM s"""
    with pytest.raises(StreamDmError, match=r"frame s is not in time order.*sort = true"):
        Pipeline(sql).run(s=pd.DataFrame(rows))
    write_lines("in.jsonl", rows)
    run(sql, overrides=Overrides(options={"s": {"sort": "true"}}))
    sorting = Pipeline(sql, options={"s": {"sort": True}})
    pushed = [sorting.push("s", rows[:100]), sorting.push("s", rows[100:]), sorting.finish()]
    assert lines(*(result["o"] for result in pushed)) == written("out.jsonl")
    assert lines(sorting.run(s=pd.DataFrame(rows))["o"]) == written("out.jsonl")
