-- case: interval join with a condition on each side and one on both
SELECT a.id, b.id AS other, a.x - b.x AS gap FROM s AS a JOIN r AS b
ON a.k = b.k AND b.ts BETWEEN a.ts - INTERVAL '5' SECOND AND a.ts + INTERVAL '8' SECOND AND a.g > 0
WHERE b.n <> 2 AND a.x > b.x;

-- case: comma join of a stream to itself, on keys of two types
SELECT a.id, b.id AS other FROM s a, s b
WHERE a.g = b.n AND b.ts > a.ts AND b.ts - a.ts < INTERVAL '4' SECOND;

-- case: left interval join keeps the rows that its ON fails
SELECT a.id, b.id AS other, coalesce(b.k, 'none') AS name FROM s a LEFT JOIN r b
ON coalesce(a.k, 'none') = coalesce(b.k, 'none') AND a.g = 1 AND b.n > 0 AND a.x < b.x
   AND a.ts >= b.ts AND a.ts <= b.ts + INTERVAL '20' SECOND
WHERE a.n <> 3 AND (b.g IS NULL OR b.g < 2);

-- case: right join
SELECT a.id, b.id AS other FROM s a RIGHT JOIN r b
ON a.k = b.k AND a.ts BETWEEN b.ts - INTERVAL '3' SECOND AND b.ts WHERE a.g IS DISTINCT FROM 1;

-- case: a chain of joins, each bounded by the one before
SELECT a.id, b.id AS second, c.id AS third FROM s a
JOIN r b ON a.k = b.k AND b.ts BETWEEN a.ts AND a.ts + INTERVAL '6' SECOND
JOIN s c ON c.g = b.g AND c.ts > b.ts AND c.ts <= b.ts + INTERVAL '4' SECOND;

-- case: a window and a frame on a join
WITH pairs AS (SELECT a.ts, a.k, b.n FROM s a JOIN r b USING (g)
               WHERE b.ts BETWEEN a.ts - INTERVAL '2' SECOND AND a.ts + INTERVAL '9' SECOND),
     framed AS (SELECT *, sum(n) OVER (PARTITION BY k ORDER BY ts RANGE INTERVAL '30' SECOND PRECEDING) AS recent
                FROM pairs)
SELECT window_start, count(*) AS c, sum(recent) AS total FROM TUMBLE(framed, ts, INTERVAL '1' MINUTE) GROUP BY 1;

-- case: a window in FROM goes on through a join
SELECT window_start, b.g, count(*) AS c FROM TUMBLE(s, ts, INTERVAL '1' MINUTE) a
JOIN r b ON a.k = b.k AND b.ts BETWEEN a.ts AND a.ts + INTERVAL '15' SECOND GROUP BY window_start, b.g;

-- case: two windows' results joined with USING
SELECT * FROM (SELECT window_start, k, count(*) AS c FROM TUMBLE(s, ts, INTERVAL '30' SECOND) GROUP BY ALL)
LEFT JOIN (SELECT window_start, k, sum(n) AS t FROM TUMBLE(r, ts, INTERVAL '30' SECOND) GROUP BY ALL)
USING (window_start, k);

-- case: the rows of the same window joined and grouped
SELECT b.window_end, count(*) AS pairs FROM TUMBLE(s, ts, INTERVAL '20' SECOND) a
JOIN TUMBLE(r, ts, INTERVAL '20' SECOND) b
ON a.k = b.k AND a.window_start = b.window_start AND a.window_end = b.window_end GROUP BY b.window_end;

-- case: rows joined to the result of their window
SELECT s.id, w.top FROM s
JOIN (SELECT window_start, window_end, max(x) AS top FROM TUMBLE(s, ts, INTERVAL '30' SECOND) GROUP BY ALL) w
ON s.x = w.top AND s.ts >= w.window_start AND s.ts < w.window_end;

-- case: as-of join to a window's results
SELECT s.id, w.c FROM s
ASOF LEFT JOIN (SELECT window_end, g, count(*) AS c FROM TUMBLE(r, ts, INTERVAL '20' SECOND) GROUP BY ALL) w
ON s.g = w.g AND s.ts >= w.window_end;

-- case: as-of join with USING, and a condition that must wait for it
SELECT s.id, q.top FROM s ASOF JOIN (SELECT k, ts, max(x) AS top FROM r GROUP BY ALL) q USING (k, ts) WHERE q.top > 50;

-- case: a table's newest rows, through a view that filters them
CREATE TABLE t (id BIGINT PRIMARY KEY, k TEXT, n BIGINT, twice AS n * 2) FROM 'r-0.jsonl';
CREATE VIEW positive AS SELECT id, twice FROM t WHERE n > 0;
SELECT s.id, p.twice, other.k FROM s LEFT JOIN positive p USING (id) JOIN t other ON other.id = s.id + 1
WHERE other.k <> 'a' AND s.g < 2;
-- duckdb:
WITH t AS (FROM 'r-0.jsonl')
SELECT s.id, p.n * 2 AS twice, other.k FROM s LEFT JOIN (FROM t WHERE n > 0) p USING (id)
JOIN t other ON other.id = s.id + 1 WHERE other.k <> 'a' AND s.g < 2;

-- case: a table first in FROM, on a column that is not its key, under a session
CREATE TABLE t (id BIGINT, n INT, x DOUBLE, PRIMARY KEY (id)) FROM 'r-1.jsonl';
SELECT a.k, window_start, count(*) AS c FROM t JOIN SESSION(s, ts, INTERVAL '7' SECOND) a ON t.n = a.n AND t.x > a.x
GROUP BY a.k, window_start;
-- duckdb:
WITH pairs AS (SELECT a.* FROM 'r-1.jsonl' t JOIN s a ON t.n = a.n AND t.x > a.x)
SELECT k, window_start, count(*) AS c FROM SESSION(pairs, ts, INTERVAL '7' SECOND) GROUP BY ALL;

-- case: a window on UNION ALL of three, with types brought together
WITH every AS (SELECT ts, g AS v, k FROM s UNION ALL SELECT ts, x, NULL FROM r UNION ALL SELECT ts, n, 'n' FROM s)
SELECT window_start, k, sum(v) AS total FROM TUMBLE(every, ts, INTERVAL '1' MINUTE) GROUP BY ALL;

-- case: UNION ALL BY NAME
SELECT id, k FROM s WHERE g = 0 UNION ALL BY NAME SELECT x, id FROM r WHERE g = 1;

-- case: INTERSECT goes before EXCEPT and UNION, within a window
SELECT window_end, k FROM TUMBLE(s, ts, INTERVAL '20' SECOND)
EXCEPT SELECT window_end, k FROM TUMBLE(r, ts, INTERVAL '20' SECOND) WHERE g = 0
INTERSECT SELECT window_end, k FROM TUMBLE(r, ts, INTERVAL '20' SECOND) WHERE g = 1
UNION SELECT window_end, upper(k) FROM TUMBLE(r, ts, INTERVAL '20' SECOND) WHERE n = 0;

-- case: EXCEPT ALL on input that ends
SELECT k, g FROM s EXCEPT ALL SELECT k, g FROM r;

-- case: top-N of a window's groups
SELECT window_start, k, count(*) AS c,
       dense_rank() OVER (PARTITION BY window_start ORDER BY count(*) DESC) AS place
FROM TUMBLE(s, ts, INTERVAL '1' MINUTE) GROUP BY window_start, k
QUALIFY rank() OVER (PARTITION BY window_start ORDER BY c DESC) <= 2;

-- case: top-N of a window's rows, through an outer WHERE
SELECT id, place FROM (
  SELECT *, row_number() OVER (PARTITION BY window_end, g ORDER BY x DESC NULLS FIRST, id) AS place
  FROM HOP(s, ts, INTERVAL '30' SECOND, INTERVAL '1' MINUTE)) WHERE place < 3 AND n > 0;

-- case: ranks over all of an input that ends
SELECT k, g, count(*) AS c, rank() OVER (PARTITION BY g ORDER BY count(*) DESC) AS place FROM s GROUP BY k, g
QUALIFY place <= 3;

-- case: ORDER BY and LIMIT
SELECT k, sum(n) AS total FROM s GROUP BY k ORDER BY count(*) DESC, 1 LIMIT 6 OFFSET 1;

-- case: ORDER BY and LIMIT after a set operation
(SELECT id, x FROM s ORDER BY x DESC, id LIMIT 5) UNION SELECT id, -x FROM r ORDER BY ALL LIMIT 300;

-- case: DISTINCT ON in an order
SELECT DISTINCT ON (k) k, id FROM s ORDER BY x DESC, id;

-- case: DISTINCT ON within a time longer than the input
SELECT DISTINCT ON (k, g) WITHIN INTERVAL '1' DAY * EXCLUDE (x) FROM s;
-- duckdb:
SELECT DISTINCT ON (k, g) * EXCLUDE (x) FROM s ORDER BY id;

-- case: the fields of a struct
SELECT id, p.* EXCLUDE (c) FROM (SELECT id, {'a': k, 'b': n + 1, 'c': x} AS p FROM s);

-- case: the column of USING after a right join
SELECT * FROM (SELECT ts, id FROM s) a RIGHT JOIN (SELECT g, ts FROM r) b USING (ts);

-- case: a share of all groups
SELECT k, sum(n) / sum(sum(n)) OVER () AS share FROM s GROUP BY k;

-- case: a share of the groups of a partition
SELECT k, g, count(*) / sum(count(*)) OVER (PARTITION BY g) AS share FROM s GROUP BY k, g;

-- case: a share of totals and sorted rows together
SELECT k, n / sum(n) OVER () AS share
FROM (SELECT k, sum(n) AS n FROM s GROUP BY k UNION ALL (SELECT k, n FROM r ORDER BY id LIMIT 9));

-- case: a window on a union whose sides lag differently
WITH u AS (SELECT k, ts FROM s UNION ALL SELECT k, window_start FROM TUMBLE(r, ts, INTERVAL '3' MINUTE) GROUP BY ALL)
SELECT window_end, count(*) AS n FROM TUMBLE(u, ts, INTERVAL '1' MINUTE) GROUP BY window_end;

-- case: a union whose sides lag differently
SELECT k, ts FROM s UNION ALL SELECT k, window_start FROM TUMBLE(r, ts, INTERVAL '3' MINUTE) GROUP BY ALL;

-- case: the starts of windows that are also ends
SELECT k, window_start FROM TUMBLE(s, ts, INTERVAL '1' MINUTE)
INTERSECT SELECT k, window_end FROM TUMBLE(r, ts, INTERVAL '1' MINUTE);

-- case: a session as Flink writes it
SELECT `k`, g, window_start, count(*) AS `the rows`
FROM SESSION(TABLE s PARTITION BY (k, g), DESCRIPTOR(ts), INTERVAL '1' MINUTE) WHERE g = 1
GROUP BY g, k, window_start, window_end EMIT FINAL;
-- duckdb:
WITH ones AS (SELECT * FROM s WHERE g = 1)
SELECT k, g, window_start, count(*) AS "the rows" FROM SESSION(ones, ts, INTERVAL '1' MINUTE) GROUP BY ALL;

-- case: windows stacked by window_time, with named arguments
CREATE TEMPORARY VIEW IF NOT EXISTS minutes AS
SELECT k, window_time, count(*) AS n, sum(count(*)) OVER (PARTITION BY window_time) AS total
FROM TABLE(TUMBLE(DATA => TABLE s, TIMECOL => DESCRIPTOR(ts), SIZE => INTERVAL '1' MINUTE))
GROUP BY k, window_start, window_end, window_time;
SELECT window_time, sum(n) AS n, max(total) AS peak
FROM TUMBLE(TABLE minutes, DESCRIPTOR(window_time), INTERVAL '3' MINUTE) GROUP BY window_start, window_time;
-- duckdb:
WITH minutes AS (SELECT window_start AS ts, count(*) AS n FROM TUMBLE(s, ts, INTERVAL '1' MINUTE) GROUP BY ALL)
SELECT window_end - INTERVAL '1' MILLISECOND AS window_time, sum(n) AS n, max(n) AS peak
FROM TUMBLE(minutes, ts, INTERVAL '3' MINUTE) GROUP BY ALL;

-- case: a push query as ksqlDB writes it
SELECT id FROM s EMIT CHANGES LIMIT 7;
-- duckdb:
SELECT id FROM s ORDER BY id LIMIT 7;
