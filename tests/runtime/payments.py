"""A pipeline with a frame, a model, a window and an alert, and rows for it, some of them late or broken."""

import random
from pathlib import Path

from tests.running import at, read_lines

STREAM = """CREATE STREAM s (id BIGINT, card TEXT, amount DOUBLE, note TEXT, bad BOOLEAN, ts TIMESTAMP,
  WATERMARK FOR ts AS ts - INTERVAL '5' SECOND) FROM 'in*.jsonl';"""
SQL = (
    STREAM
    + """
CREATE VIEW features AS SELECT *, sum(amount) OVER w AS spent, count(*) OVER w AS n FROM s
WINDOW w AS (PARTITION BY card ORDER BY ts RANGE BETWEEN INTERVAL '2' MINUTE PRECEDING AND CURRENT ROW);
CREATE MODEL m ON features USING naive_bayes() FEATURES (amount, spent) LABEL bad;
CREATE SINK scores INTO 'scores.jsonl' AS SELECT id, spent, n, probability FROM m;
CREATE SINK totals INTO 'totals.csv' AS
SELECT window_start, card, sum(amount) AS total FROM TUMBLE(s, ts, INTERVAL '1' MINUTE) GROUP BY 1, 2;
CREATE ALERT high BY (card) INTO 'alerts.jsonl' WITH (resolve_after = '30s') AS
SELECT card, amount FROM m WHERE amount > 90;
"""
)
OUTPUTS = ("scores.jsonl", "totals.csv", "alerts.jsonl")


def payments(first, last):
    rng = random.Random(first)
    for n in range(first, last):
        amount = round(rng.uniform(1, 100), 2)
        late = 200 if n % 97 == 50 else 0
        row = {"id": n, "card": f"c{rng.randrange(7)}", "amount": amount, "note": f"n{n}", "bad": amount > 80}
        yield "{oops" if n % 131 == 7 else row | {"ts": at(n + rng.randrange(3) - late)}


def written():
    dead = sorted((letter["offset"], letter["reason"], letter["payload"]) for letter in read_lines("dead.jsonl"))
    return [Path(name).read_text() for name in OUTPUTS], dead
