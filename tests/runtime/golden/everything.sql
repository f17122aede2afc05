-- One of each kind of state.
CREATE STREAM s (id BIGINT, k TEXT, x DOUBLE, bad BOOLEAN, items TEXT[], ts TIMESTAMP,
  WATERMARK FOR ts AS ts - INTERVAL '5' SECOND) FROM 'events.jsonl';
CREATE STREAM reports (id BIGINT, confirmed AS TRUE, ts TIMESTAMP, WATERMARK FOR ts AS ts) FROM 'reports.jsonl';
CREATE TABLE names (k TEXT, name TEXT, PRIMARY KEY (k)) FROM 'names.jsonl';

CREATE SINK hops INTO 'out/hops.jsonl' AS
SELECT window_end, k, count(*) AS n, sum(x) AS total, max(x) AS top, round(stddev(x), 6) AS spread,
       count(DISTINCT bad) AS kinds, approx_count_distinct(id) AS ids, approx_quantile(x, 0.5) AS middle,
       approx_top_k(bad, 1) AS usual
FROM HOP(s, ts, INTERVAL '1' MINUTE, INTERVAL '3' MINUTE) GROUP BY window_end, k;
CREATE SINK sessions INTO 'out/sessions.jsonl' AS
SELECT k, count(*) AS n FROM SESSION(s, ts, INTERVAL '10' SECOND) WHERE bad GROUP BY window_start, k;
CREATE SINK batches INTO 'out/batches.jsonl' AS SELECT k, sum(x) AS total FROM TUMBLE_ROWS(s, 30) GROUP BY window_start, k;
CREATE SINK totals INTO 'out/totals.jsonl' AS SELECT k, count(*) AS n FROM s GROUP BY k;
CREATE SINK frames INTO 'out/frames.jsonl' AS
SELECT id, sum(x) OVER (PARTITION BY k ORDER BY ts RANGE INTERVAL '1' MINUTE PRECEDING) AS total,
       max(x) OVER (PARTITION BY k ORDER BY ts ROWS 9 PRECEDING) AS top, count(*) OVER (PARTITION BY k) AS n
FROM s;
CREATE SINK firsts INTO 'out/firsts.jsonl' AS SELECT DISTINCT ON (k) WITHIN INTERVAL '40' SECOND k, id FROM s;

CREATE SINK named INTO 'out/named.jsonl' AS SELECT id, name FROM s JOIN names USING (k);
CREATE SINK pairs INTO 'out/pairs.jsonl' AS
SELECT s.id, r.confirmed FROM s LEFT JOIN reports r ON s.id = r.id AND r.ts BETWEEN s.ts AND s.ts + INTERVAL '1' MINUTE;
CREATE SINK latest INTO 'out/latest.jsonl' AS
SELECT r.id, s.x FROM reports r ASOF JOIN s ON r.id % 5 = s.id % 5 AND r.ts >= s.ts;

CREATE MODEL bayes ON s USING naive_bayes() FEATURES (x, k) LABEL bad AFTER INTERVAL '30' SECOND;
CREATE SINK bayes_scores INTO 'out/bayes.jsonl' AS SELECT round(probability, 6) AS p FROM bayes;
CREATE MODEL boosted ON s USING boosting(models => 2) FEATURES (x, k)
LABEL confirmed FROM reports USING (id) WITHIN INTERVAL '1' MINUTE DEFAULT FALSE;
CREATE SINK boosted_scores INTO 'out/boosted.jsonl' AS SELECT round(probability, 6) AS p FROM boosted;
CREATE MODEL groups ON s USING kmeans(k => 2) FEATURES (x);
CREATE SINK clusters INTO 'out/clusters.jsonl' AS SELECT cluster FROM groups;
CREATE MODEL odd ON s USING anomaly() FEATURES (x) PARTITION BY k;
CREATE SINK oddness INTO 'out/oddness.jsonl' AS SELECT round(score, 6) AS score FROM odd;
CREATE MODEL ahead ON s USING forecast(season => 4) FEATURES (x);
CREATE SINK forecasts INTO 'out/forecasts.jsonl' AS SELECT round(forecast, 6) AS forecast FROM ahead;
CREATE MODEL baskets ON s USING frequent_itemsets(min_support => 0.3, size => 200, slide => 100) FEATURES (items);
CREATE SINK itemsets INTO 'out/itemsets.jsonl' AS SELECT rows_seen, itemset, frequency FROM baskets;

CREATE ALERT high BY (k) INTO 'out/alerts.jsonl' WITH (resolve_after = '20s') AS SELECT k, x FROM s WHERE x > 60;
CREATE METRIC spend BY (k) WITH (type = 'counter') AS SELECT k, x AS value FROM s;
