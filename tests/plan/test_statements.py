"""What statements, options and the command line's overrides become in the plan."""

import json

import pyarrow as pa
import pytest

from stream_dm.errors import UsageError
from stream_dm.plan.compile import compile_plan
from stream_dm.plan.explain import explain
from stream_dm.plan.physical import Overrides
from tests.plan.driver import FILE, TOPIC, events, execute, plan_of
from tests.running import read_lines, run, write_lines

SECURED = """
CREATE STREAM s (k TEXT) FROM 'kafka://${BROKER}/s' WITH (
  start = 'latest', format = 'json', idle = INTERVAL 2 SECOND, "kafka.security_protocol" = 'SASL_SSL',
  kafka.sasl_plain_username = '${NAME:-me}', 'kafka.sasl_plain_password' = 'hunter22');
CREATE ALERT a INTO 'kafka://${BROKER}/a' WITH (severity = 'critical', compression = 'lz4')
AS SELECT k FROM s WHERE k = '${WORD}';
"""


@pytest.fixture
def variables(monkeypatch):
    monkeypatch.setenv("BROKER", "localhost:7654")
    monkeypatch.setenv("WORD", "open sesame")


def test_only_outputs_and_models_run():
    plan = plan_of(
        "CREATE STREAM unread (a INT) FROM 'a.csv'; CREATE VIEW v AS SELECT sum(a) OVER () FROM unread;"
        "CREATE MODEL m ON s USING kmeans FEATURES (x)"
    )
    assert [stream.name for stream in plan.streams] == ["s"]
    assert [node.kind for node in plan.nodes] == ["model"]
    assert not plan.destinations


@pytest.mark.parametrize(
    ("sql", "ordered"),
    [
        ("SELECT x + 1 FROM s WHERE n > 0", False),
        ("SELECT _late FROM s", True),
        ("SELECT lag(x) OVER () FROM s", True),
        ("CREATE ALERT a AS SELECT x FROM s", True),
        ("CREATE METRIC m AS SELECT x AS value FROM s", True),
    ],
)
def test_a_stream_is_ordered_only_if_something_needs_it(sql, ordered):
    assert (plan_of(sql).streams[0].clock is not None) == ordered


def test_streams_that_do_not_meet_have_their_own_clocks():
    plan = plan_of("SELECT _late FROM s; SELECT _late FROM t", FILE + FILE.replace("STREAM s", "STREAM t"))
    assert len({stream.clock for stream in plan.streams}) == 2


def test_only_needed_fields_are_decoded():
    stream = "CREATE STREAM t (a INT, b INT NOT NULL, c INT, d INT, ms BIGINT, e AS c + 1, ts AS epoch_ms(ms),"
    (read,) = plan_of("SELECT e FROM t", f"{stream} WATERMARK FOR ts AS ts) FROM 't.csv';").streams
    assert read.decoder.schema.names == ["b", "c", "ms"]
    assert (read.schema.names, read.time, read.metadata) == (["c", "ts"], "ts", ())


def test_computed_and_metadata_columns_through_a_model(in_tmp):
    write_lines("t.jsonl", [{"ms": 2000, "x": 5}, {"ms": 1000, "x": 7}, {"ms": 3000}])
    run(
        "CREATE STREAM t (x INT NOT NULL, y AS x * 2, ms BIGINT, z AS y + 1, ts AS epoch_ms(ms),"
        " WATERMARK FOR ts AS ts - INTERVAL 5 SECOND) FROM 't.jsonl';"
        "CREATE MODEL m ON t USING kmeans FEATURES (z, z / 2 AS half);"
        "CREATE SINK o INTO 'o.jsonl' AS SELECT * EXCLUDE (ts, cluster, distance), _offset FROM m"
    )
    assert [list(row.items()) for row in read_lines("o.jsonl")] == [
        [("x", 7), ("y", 14), ("ms", 1000), ("z", 15), ("_offset", 2)],
        [("x", 5), ("y", 10), ("ms", 2000), ("z", 11), ("_offset", 1)],
    ]


def test_a_query_that_reads_no_column(in_tmp):
    write_lines("t.jsonl", [{"x": [1]}] * 3)
    run(
        "CREATE STREAM t (x INT[]) FROM 't.jsonl'; CREATE SINK a INTO 'a.jsonl' AS SELECT count(*) AS c FROM t;"
        "CREATE SINK b INTO 'b.jsonl' AS SELECT row_number() OVER () AS r, unnest([7]) AS u FROM t"
    )
    assert read_lines("a.jsonl") == [{"c": 3}]
    assert read_lines("b.jsonl") == [{"r": number, "u": 7} for number in (1, 2, 3)]


def test_a_miner_that_makes_rows_can_be_windowed():
    plan = plan_of(
        "CREATE MODEL m ON s USING frequent_itemsets(size => 50, slide => 25) FEATURES (tags) PARTITION BY n > 1 ;"
        "SELECT * FROM m; SELECT count(*) AS c FROM TUMBLE(m, window_end, INTERVAL 1 HOUR) GROUP BY window_end"
    )
    outputs, dead = execute(plan, events(), 30)
    assert not dead
    assert list(outputs["select_1"][0])[:3] == ["n > 1", "rows_seen", "window_end"]
    assert sum(row["c"] for row in outputs["select_2"]) == len(outputs["select_1"])


def test_the_environment_stays_text(monkeypatch):
    monkeypatch.setenv("WORD", "a' OR TRUE OR '${HOME}")
    outputs, _ = execute(plan_of("SELECT '${WORD}' AS w, '${STREAM_DM_UNSET:-b}' AS d FROM s"), events(1))
    assert outputs["select_1"] == [{"w": "a' OR TRUE OR '${HOME}", "d": "b"}]


def test_options_go_to_those_who_know_them(variables):
    plan = compile_plan(SECURED, "q.sql", Overrides(options={"s": {"max_ahead": "2m"}}))
    assert (plan.streams[0].options.idle, plan.streams[0].options.max_ahead) == (2_000_000, 120_000_000)
    assert (plan.streams[0].url, plan.destinations[0].url) == ("kafka://${BROKER}/s", "kafka://${BROKER}/a")
    assert plan.secrets == {"localhost:7654", "open sesame", "hunter22"}


def test_a_redirected_file_needs_nothing_of_the_old_connector(monkeypatch):
    monkeypatch.setenv("WORD", "a")
    monkeypatch.delenv("BROKER", raising=False)
    plan = compile_plan(SECURED, "q.sql", Overrides({"s": "s.csv"}, {"a": "a.csv"}))
    assert (plan.streams[0].url, plan.streams[0].source.format) == ("s.csv", "csv")
    assert plan.streams[0].options.idle == 2_000_000
    assert not plan.destinations[0].sink.remote


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"sources": {"ss": "a.csv"}}, "--from names ss.*Did you mean s?"),
        ({"sinks": {"select1": "a.csv"}}, "--to names select1.*Did you mean select_1?"),
        ({"options": {"zz": {"a": "b"}}}, "--with names zz.*There are: s, select_1"),
        ({"options": {"s": {"sortt": "true"}}}, "Did you mean sort?"),
    ],
)
def test_unknown_overrides_get_the_nearest_name(overrides, message):
    with pytest.raises(UsageError, match=message):
        plan_of("SELECT * FROM s", **overrides)


@pytest.mark.parametrize("format", ["text", "dot", "json"])
def test_explain_shows_no_secret(variables, format):
    shown = explain(SECURED, "q.sql", Overrides(), format)
    assert "${WORD}" in shown
    assert not any(secret in shown for secret in ("7654", "sesame", "hunter22"))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("'hunter22'", "'hunter22', oops = 1"),
        ("'hunter22'", "'hunter22"),
        ("'hunter22'", "hunter22"),
        ("= 'hunter22'", "'hunter22'"),
        ("${BROKER}/s", "me:hunter22@${BROKER}"),
        ("k = '${WORD}'", "1 = '${WORD}'::INT"),
        ("'latest'", "'${WORD}'"),
    ],
)
def test_errors_show_no_secret(variables, old, new):
    with pytest.raises(UsageError) as raised:
        compile_plan(SECURED.replace(old, new), "q.sql")
    assert not any(secret in str(raised.value) for secret in ("7654", "sesame", "hunter22"))


def test_explain_as_json_and_dot():
    sql = TOPIC + 'SELECT "k" || \'"\\\' AS a FROM s WHERE x > 1'
    plans = json.loads(explain(sql, "q.sql", Overrides(), "json"))
    assert [(step["kind"], step["inputs"]) for step in plans["physical"]] == [
        ("stream", []),
        ("project", [0]),
        ("destination", [1]),
    ]
    assert [step["kind"] for step in plans["logical"]] == ["scan", "filter", "compute", "write"]
    assert """[label="Compute k || '\\"\\\\' AS a"];""" in explain(sql, "q.sql", Overrides(), "dot")


def test_a_view_is_computed_once_and_its_neighbours_are_fused():
    plan = plan_of(
        "CREATE VIEW a AS SELECT x + 1 AS y, k FROM s WHERE n > 0;"
        "CREATE VIEW b AS SELECT y * 2 AS z, k FROM a WHERE y > 3;"
        "SELECT z, k FROM b; SELECT z AS other FROM b"
    )
    shared, *picks = plan.nodes
    assert shared.operator.schema == pa.schema({"k": pa.string(), "z": pa.float64()})
    assert [pick.inputs for pick in picks] == [(shared,), (shared,)]
