"""Results that are easy to get wrong, from the SQL text to the written row."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from tests.running import at, read_lines, run, write_lines


def select(columns, query):
    run(f"""CREATE STREAM s ({columns}, ts TIMESTAMP, WATERMARK FOR ts AS ts) FROM 's.jsonl';
        CREATE SINK answer INTO 'answer.jsonl' AS {query}""")


@pytest.mark.parametrize(
    ("midnight", "hours"),
    [(datetime(2024, 3, 29, 23, tzinfo=UTC), [24, 23, 24]), (datetime(2024, 10, 25, 22, tzinfo=UTC), [24, 25, 24])],
)
def test_local_days_follow_the_clock_changes(in_tmp, midnight, hours):
    write_lines("s.jsonl", ({"n": n, "ts": (midnight + timedelta(hours=n)).isoformat()} for n in range(sum(hours))))
    select(
        "n INT",
        """SELECT count(*) AS readings, date_diff('hour', window_start, window_end) AS hours,
                  hour(window_start AT TIME ZONE 'Europe/Berlin') AS starts
        FROM TUMBLE(s, ts, INTERVAL '1' DAY, timezone => 'Europe/Berlin') GROUP BY window_start, window_end""",
    )
    assert read_lines("answer.jsonl") == [{"readings": length, "hours": length, "starts": 0} for length in hours]


@pytest.mark.parametrize(
    "rest",
    [
        "AS total FROM s",
        "AS total FROM TUMBLE(s, ts, INTERVAL '1' MINUTE) GROUP BY window_end",
        "AS total FROM SESSION(s, ts, INTERVAL '1' MINUTE) GROUP BY window_end",
        "AS total FROM TUMBLE_ROWS(s, 3) GROUP BY window_end",
        "OVER (ORDER BY ts ROWS 2 PRECEDING) AS total FROM s",
    ],
)
def test_a_decimal_sum_outgrows_its_column(in_tmp, rest):
    write_lines("s.jsonl", ({"amount": amount, "ts": at(0)} for amount in (99.99, 0.02, 99.99)))
    select("amount DECIMAL(4, 2)", f"SELECT sum(amount) {rest}")
    assert Path("answer.jsonl").read_text().splitlines()[-1] == '{"total":200.00}'
