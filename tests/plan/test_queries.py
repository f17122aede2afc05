"""Whole queries against DuckDB, with the rules on and off and at several step sizes."""

import random

import pytest

from stream_dm.plan.compile import compile_plan
from tests.plan.driver import FILE, by_duckdb, comparable, events, execute

MINUTES = "TUMBLE(s, ts, INTERVAL 1 MINUTE)"
HOPS = "HOP(s, ts, INTERVAL 1 MINUTE, INTERVAL 2 MINUTE)"
IN_BATCH = {
    MINUTES: "(SELECT *, date_trunc('minute', ts) AS window_start,"
    " window_start + INTERVAL 1 MINUTE AS window_end FROM s)",
    HOPS: "(SELECT s.*, date_trunc('minute', ts) - to_minutes(back) AS window_start,"
    " window_start + INTERVAL 2 MINUTE AS window_end FROM s, range(2) r(back))",
}
BY_MINUTE = f"SELECT window_start, k, sum(n) AS total FROM {MINUTES} GROUP BY ALL"

# A query alone, or ours and then DuckDB's.
QUERIES = [
    "SELECT * EXCLUDE (tags) REPLACE (x + 1 AS x) RENAME (k AS name) FROM s",
    "FROM s WHERE n",
    "SELECT x * 2 AS a, a + 1 AS b, b * a AS c, n + 1 AS n, n AS same FROM s WHERE b > 0",
    "SELECT id, id AS again, 1 AS one FROM s AS t WHERE t.k = 'a' AND TRUE AND 1 < 2",
    "SELECT id FROM s WHERE 1 > 2 OR NULL",
    "WITH a AS (SELECT id, x FROM s), s(i) AS (SELECT id FROM a WHERE x > 0) SELECT q.j FROM (SELECT i FROM s) q(j)",
    "(SELECT id FROM (SELECT *, 5 AS five FROM s) WHERE five = 5)",
    f"SELECT window_end, upper(k) AS u, count(*), sum(x) / count(x) FROM {MINUTES} GROUP BY 1, u",
    f"SELECT (N + 1) * 2, count(1) FROM {MINUTES} GROUP BY window_start, n + 1 HAVING max(x) > 0 AND n + 1 < 5",
    f"SELECT k, sum(x) AS x FROM {MINUTES} GROUP BY (k, window_start, window_end) HAVING x > 20 AND sum(x) < 90",
    f"SELECT geo.lat > 0 AS north, min(ts) FROM {MINUTES} GROUP BY window_start, geo.lat > 0",
    f"SELECT window_start, count(*) FILTER (WHERE x > 0), sum(DISTINCT n) FILTER (k = 'a') FROM {HOPS} GROUP BY 1",
    f"SELECT window_start, count(*) FROM {HOPS} WHERE minute(window_start) < 30 AND n > 0 GROUP BY 1",
    f"SELECT max(ts - window_start > INTERVAL 9 SECOND) FROM {MINUTES} WHERE ts > window_start GROUP BY window_end",
    f"SELECT hour(window_start), sum(epoch(window_end - ts)) FROM {HOPS} WHERE n > 0 GROUP BY window_start, 1",
    f"SELECT window_start FROM {MINUTES} GROUP BY 1",
    f"SELECT DISTINCT window_start, k FROM {MINUTES}",
    f"SELECT DISTINCT window_end, k FROM {HOPS}",
    f"SELECT id, window_start, window_end FROM {HOPS} WHERE n > 1",
    f"SELECT id FROM {HOPS}",
    f"SELECT window_start, sum(y) FROM (SELECT *, x + 1 AS y FROM {MINUTES}) GROUP BY 1",
    f"SELECT window_start, max(total) FROM ({BY_MINUTE}) GROUP BY window_start",
    f"SELECT *, total / sum(total) OVER (PARTITION BY window_start) FROM ({BY_MINUTE})",
    f"SELECT k, sum(sum(n)) OVER (PARTITION BY k ORDER BY window_end) FROM {MINUTES} GROUP BY k, window_end",
    (
        f"WITH m AS ({BY_MINUTE}) SELECT window_end, max(total)"
        " FROM TUMBLE(m, window_start, INTERVAL 1 HOUR) GROUP BY 1",
        f"SELECT date_trunc('hour', window_start) + INTERVAL 1 HOUR, max(total) FROM ({BY_MINUTE}) GROUP BY 1",
    ),
    (
        "SELECT w.window_start, count(*)"
        " FROM TABLE(TUMBLE(TABLE s, DESCRIPTOR(ts), INTERVAL '1' MINUTES)) w GROUP BY 1",
        f"SELECT window_start, count(*) FROM {MINUTES} GROUP BY 1",
    ),
    (
        "SELECT window_start, count(*) FROM TUMBLE((SELECT ts AS t FROM s), t, size => '1m') GROUP BY 1",
        f"SELECT window_start, count(*) FROM {MINUTES} GROUP BY 1",
    ),
    (
        "SELECT window_start, count(*) FROM TUMBLE(s, ts, INTERVAL 1 DAY, timezone => 'europe/berlin') GROUP BY 1",
        "SELECT date_trunc('day', ts AT TIME ZONE 'Europe/Berlin') AT TIME ZONE 'Europe/Berlin',"
        " count(*) FROM s GROUP BY 1",
    ),
    (
        "SELECT k, window_start, sum(id) FROM TUMBLE_ROWS(s, 4) GROUP BY k, window_start HAVING count(*) = 4",
        "SELECT k, i // 4 * 4, sum(id) FROM (SELECT *, row_number() OVER (PARTITION BY k ORDER BY id) - 1 AS i FROM s)"
        " GROUP BY 1, 2 HAVING count(*) = 4",
    ),
    "SELECT k, count(*), avg(x) FROM s GROUP BY k",
    "SELECT count(*) FROM s",
    "SELECT count(*), max(x) FROM s WHERE id < 0",
    "SELECT DISTINCT k, n > 0 FROM s",
    "SELECT ts, count(*) FROM s GROUP BY ts",
    "SELECT id, count(*) OVER (w RANGE INTERVAL 1 MINUTE PRECEDING), sum(n) OVER w FROM s"
    " WINDOW w AS (PARTITION BY k ORDER BY ts)",
    "SELECT id, avg(x) FILTER (WHERE n > 0) OVER (ORDER BY ts RANGE BETWEEN INTERVAL 1 HOUR PRECEDING"
    " AND INTERVAL 10 SECOND PRECEDING) AS a FROM s QUALIFY a > 0",
    "SELECT id, sum(x) OVER (PARTITION BY n % 2 ORDER BY ts RANGE BETWEEN INTERVAL 1 MINUTE PRECEDING"
    " AND CURRENT ROW EXCLUDE CURRENT ROW) FROM s WHERE k <> 'a'",
    *(
        (query.replace("ORDER BY id", "ORDER BY ts"), query)
        for query in (
            "SELECT id, lag(x) OVER w, lag(k, 2) OVER w, lag(n, 3, -9) OVER w, lag(x IGNORE NULLS) OVER w,"
            " lag(n, 0) OVER w AS own FROM s WINDOW w AS (PARTITION BY k ORDER BY id)",
            "SELECT id FROM s QUALIFY row_number() OVER (PARTITION BY k ORDER BY id) <= 2",
            "SELECT id, last_value(x IGNORE NULLS) OVER (ORDER BY id ROWS BETWEEN 3 PRECEDING AND 1 PRECEDING) FROM s",
            "SELECT * FROM (SELECT id, count(*) OVER (ORDER BY id ROWS UNBOUNDED PRECEDING) AS c FROM s)"
            " WHERE id % 2 = 0",
            "SELECT k, array_agg(n ORDER BY id), first(x ORDER BY id) FROM s GROUP BY k",
        )
    ),
    (
        "SELECT id, x - lag(x) OVER () AS d, max(d) OVER (ROWS 2 PRECEDING) FROM s",
        "SELECT *, max(d) OVER (ORDER BY id ROWS 2 PRECEDING)"
        " FROM (SELECT id, x - lag(x) OVER (ORDER BY id) AS d FROM s)",
    ),
    "SELECT id, unnest(tags) AS tag, upper(unnest(tags)) FROM s",
    ("SELECT unnest(unnest([[n, 1], [2]])) FROM s", "SELECT unnest([n, 1, 2]) FROM s"),
    "SELECT id, u.tag FROM s, unnest(tags) AS u(tag) WHERE n > 0 AND tag <> 'q'",
    f"SELECT window_start, tag, count(*) FROM {MINUTES} CROSS JOIN unnest(tags) u(tag) GROUP BY ALL",
    "SELECT id, what, v FROM s UNPIVOT (v FOR what IN (x, n AS 'count'))",
    "SELECT * FROM (SELECT id, x, n FROM s) UNPIVOT INCLUDE NULLS (v FOR what IN (x, n))",
    "UNPIVOT (SELECT id, x, n FROM s) ON x, n INTO NAME what VALUE v",
    "SELECT name, sum(value) FROM (UNPIVOT s ON x, n) GROUP BY name",
]


def assert_equals_duckdb(ours, theirs):
    rows = events()
    for window, subquery in IN_BATCH.items():
        theirs = theirs.replace(window, subquery)
    expected = comparable(by_duckdb(theirs, rows))
    for optimize, step_rows in ((True, 1000), (False, 37)):
        outputs, dead = execute(compile_plan(FILE + ours, "q.sql", optimize=optimize), rows, step_rows)
        assert not dead
        assert comparable(outputs["select_1"]) == expected, ours


@pytest.mark.parametrize("query", QUERIES, ids=lambda query: str(query)[:70])
def test_equals_duckdb(query):
    assert_equals_duckdb(*((query, query) if isinstance(query, str) else query))


def random_query(rng):
    """Layers of subqueries, each with the columns k, x, n and ts."""
    query = "SELECT k, x, n, ts FROM s"
    for _ in range(rng.randint(1, 4)):
        where = " AND ".join(
            rng.sample(["x > -50", "n <> 1", "k IS NOT NULL", "1 = 1", "x + n < 80"], rng.randint(1, 2))
        )
        frame = f"(PARTITION BY k ORDER BY ts RANGE INTERVAL {rng.choice([5, 600])} SECOND PRECEDING)"
        columns = rng.choice(
            [
                "k, x, n, ts",
                "upper(k) AS k, x - n AS x, 2 AS n, ts",
                f"k, sum(x) OVER {frame} AS x, count(n) OVER {frame} AS n, ts",
                "k, x, unnest([n, n + 1]) AS n, ts",
                "k, max(x) AS x, count(*) AS n, ts",
            ]
        )
        query = f"SELECT {columns} FROM ({query}) WHERE {where}" + " GROUP BY k, ts" * ("max(" in columns)
    return f"SELECT {', '.join(rng.sample(['k', 'x', 'n', 'ts'], 2))} FROM ({query})"


@pytest.mark.parametrize("seed", range(25))
def test_random_queries_equal_duckdb(seed):
    query = random_query(random.Random(seed))
    assert_equals_duckdb(query, query)


def test_queries_in_one_file_give_what_each_gives_alone():
    rng, rows = random.Random(1), events()
    queries = [random_query(rng) for _ in range(10)] + [BY_MINUTE, BY_MINUTE.replace("sum(n)", "max(x)"), BY_MINUTE]
    together, _ = execute(compile_plan(FILE + ";".join(queries), "q.sql"), rows, 50)
    for number, query in enumerate(queries, 1):
        assert together[f"select_{number}"] == execute(compile_plan(FILE + query, "q.sql"), rows)[0]["select_1"]


def test_a_row_that_fails_in_one_query_counts_in_the_others():
    rows = events()
    queries = [
        f"SELECT window_start, count(*) FROM {MINUTES} GROUP BY 1",
        f"SELECT window_start, count(*), sum(n * 1000000000) FROM {MINUTES} GROUP BY 1",
        f"SELECT window_start, sum(x * 2) FILTER (WHERE k = 'a') FROM {MINUTES} GROUP BY 1",
        "SELECT id, n * 1000000000 FROM s WHERE n < 3",
        "SELECT id FROM s WHERE x > 0 AND n * 1000000000 > 0",
    ]
    plan = compile_plan(FILE + ";".join(queries), "q.sql")
    assert [node.kind for node in plan.nodes if node.kind != "project"] == ["evaluate", "window", "window"]
    together, dead = execute(plan, rows, 50)
    alone = [execute(compile_plan(FILE + query, "q.sql"), rows) for query in queries]
    assert list(together.values()) == [outputs["select_1"] for outputs, _ in alone]
    assert sum(len(letters[0]) for letters in dead) == sum(len(letters[0]) for _, own in alone for letters in own) > 0


def test_emit_every_ends_with_the_totals():
    rows = events()
    sql = "SELECT k, count(*) AS c FROM s GROUP BY ALL EMIT EVERY INTERVAL 1 HOUR"
    updates = execute(compile_plan(FILE + sql, "q.sql"), rows, 20)[0]["select_1"]
    latest = {row["k"]: row for row in updates}
    assert len(updates) > len(latest)
    assert comparable(latest.values()) == comparable(by_duckdb(sql.partition("EMIT")[0], rows))
