-- case: tumble with every exact aggregate
SELECT window_start, window_end, k, count(*) AS c, count(x) AS cx, count(DISTINCT n) AS d, sum(x) AS sx, sum(n) AS sn,
       avg(x) AS a, min(x) AS lo, max(n) AS hi, stddev(x) AS sd, variance(x) AS v
FROM TUMBLE(s, ts, INTERVAL '1' MINUTE) GROUP BY window_start, window_end, k;

-- case: tumble without keys, with HAVING and expressions
SELECT window_end, sum(x * n) / count(*) AS ratio, max(k) AS last_name
FROM TUMBLE(s, ts, INTERVAL '20' SECOND) WHERE g > 0 GROUP BY window_end HAVING count(*) > 3;

-- case: hop
SELECT window_start, k, g, count(*) AS c, sum(x) AS sx, min(x) AS lo, variance(x) AS v, count(DISTINCT n) AS d
FROM HOP(s, ts, INTERVAL '20' SECOND, INTERVAL '2' MINUTE) GROUP BY window_start, k, g;

-- case: hop whose slide does not divide its size
SELECT window_start, window_end, count(*) AS c, max(x) AS hi
FROM HOP(s, ts, INTERVAL '700' MILLISECOND, INTERVAL '1600' MILLISECOND) GROUP BY window_start, window_end;

-- case: session
SELECT k, window_start, window_end, count(*) AS c, avg(x) AS a, count(DISTINCT n) AS d
FROM SESSION(s, ts, INTERVAL '7' SECOND) GROUP BY k, window_start, window_end;

-- case: synopses are exact on small groups
SELECT window_start, g, approx_count_distinct(k) AS d FROM TUMBLE(s, ts, INTERVAL '1' MINUTE) GROUP BY 1, 2;
-- duckdb:
SELECT window_start, g, count(DISTINCT k) AS d FROM TUMBLE(s, ts, INTERVAL '1' MINUTE) GROUP BY 1, 2;
