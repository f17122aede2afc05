"""Alerts in whole runs, where the clock and the end of input are the engine's."""

import pytest

from tests.test_examples import run

READINGS = """CREATE STREAM readings (sensor TEXT, value DOUBLE, ts TIMESTAMP,
    WATERMARK FOR ts AS ts - INTERVAL '1' MINUTE) FROM 'readings.csv';"""
ALERTS = """
CREATE ALERT hot BY (sensor) AS SELECT sensor FROM readings WHERE value > 90;
CREATE ALERT silent BY (sensor) WITH (absent = '3m') AS SELECT sensor FROM readings;
CREATE ALERT hot_window BY (sensor) AS
SELECT sensor FROM TUMBLE(readings, ts, INTERVAL '2' MINUTE) GROUP BY window_start, sensor HAVING min(value) > 90;
"""


@pytest.mark.parametrize("step_rows", ["1", "1000"])
def test_timers_run_up_to_the_last_row_and_no_further(tmp_path, step_rows):
    readings = [(minute, "cools", 99 if minute < 4 else 20) for minute in range(12)]
    readings += [(minute, "stays", 99) for minute in range(12)]
    readings += [(0, "dies", 20)]
    lines = [f"{sensor},{value},2024-01-01T00:{minute:02}:00Z" for minute, sensor, value in sorted(readings)]
    (tmp_path / "readings.csv").write_text("\n".join(["sensor,value,ts", *lines]))
    (tmp_path / "alerts.sql").write_text(READINGS + ALERTS)
    rows = run(tmp_path, "alerts.sql", "--step-rows", step_rows)
    assert sorted((r["alert_name"], r["sensor"], r["alert_time"][14:19], r["alert_status"]) for r in rows) == [
        ("hot", "cools", "00:00", "firing"),
        ("hot", "cools", "08:00", "resolved"),
        ("hot", "stays", "00:00", "firing"),
        ("hot_window", "cools", "02:00", "firing"),
        ("hot_window", "cools", "08:00", "resolved"),
        ("hot_window", "stays", "02:00", "firing"),
        ("silent", "dies", "03:00", "firing"),
    ]
