import numpy as np
import pyarrow as pa
import pytest

from stream_dm.errors import UsageError
from stream_dm.operators.frames import Frame, by_rows, by_time
from stream_dm.state import row_log
from tests.operators.driving import Driver, at, drive, saved_bytes
from tests.operators.window_streams import (
    ANY_ORDER,
    CALLS,
    SCHEMA,
    ask,
    calls,
    random_stream,
    rows_at,
    tuples,
)

BOUNDS = [(0, 0), (1, 0), (25, 0), (2000, 0), (25, 4), (3, 3), (None, 0), (None, 5), (2, 6)]


def framing(unit, start, end=0, exclude=False, keys=("k",), names=ANY_ORDER):
    return lambda: Frame(SCHEMA, keys, calls(names, sliding=start is not None), unit, start, end, exclude)


def expected(rows, places, unit, start, end=0, exclude=False, keys=("k",), names=ANY_ORDER):
    frame = f"""{"PARTITION BY " if keys else ""}{", ".join(keys)}
        ORDER BY {"i" if unit == "rows" else "place"}
        {unit} BETWEEN {"UNBOUNDED" if start is None else start} PRECEDING
        AND {f"{end} PRECEDING" if end else "CURRENT ROW"} {"EXCLUDE CURRENT ROW" if exclude else ""}"""
    aggregates = ", ".join(f"{name} OVER w" for name in names)
    return ask(f"SELECT k, j, x, ok, t, {aggregates} FROM s WINDOW w AS ({frame}) ORDER BY i", rows, places)


@pytest.fixture
def tight_limits(monkeypatch):
    """Small streams then spill, are read back in pieces, and have their logs rewritten."""
    monkeypatch.setattr(row_log, "CHUNK_BYTES", 2000)
    monkeypatch.setattr(row_log, "HEAP_BUDGET", 5000)
    monkeypatch.setattr(by_time, "MOST_READ", 16)
    monkeypatch.setattr(by_rows, "MOST_READ", 16)
    monkeypatch.setattr(by_rows, "_WORTH_REWRITING", 10)


@pytest.mark.parametrize("exclude", [False, True])
@pytest.mark.parametrize(("start", "end"), BOUNDS)
@pytest.mark.parametrize("unit", ["range", "rows"])
def test_equals_duckdb_at_any_split(unit, start, end, exclude, request):
    for seed, keys in [(None, ("k", "j")), (1, ()), (2, ("k",))]:
        rows, places = random_stream(seed or 0, keys=4, late=0.1)
        frame = (unit, start, end, exclude, keys, list(CALLS) if unit == "rows" else ANY_ORDER)
        run = drive(framing(*frame), rows, places, seed)
        assert tuples(run.table) == expected(rows, places, *frame)
        assert run.places.tolist() == places.tolist()
        if seed is None:
            request.getfixturevalue("tight_limits")


@pytest.mark.parametrize("peers", [2, 3, 5, 64, 1000])
def test_each_of_many_peers_sees_all_the_others(peers):
    times = np.repeat([0, 1], peers)
    rows = rows_at(times, x=np.arange(2 * peers))
    frame = ("range", 5, 0, True)
    assert tuples(drive(framing(*frame), rows, times).table) == expected(rows, times, *frame)


@pytest.mark.parametrize("end", [0, 4])
def test_keys_that_come_and_go_survive_compaction(end):
    rng = np.random.default_rng(0)
    times = np.sort(np.concatenate([rng.integers(0, 20, 20_000), rng.integers(0, 200, 2000)]))
    rows = rows_at(times, rng.integers(0, 9000, len(times)).astype(str), rng.integers(0, 9, len(times)))
    assert tuples(drive(framing("range", 15, end), rows, times, 3).table) == expected(rows, times, "range", 15, end)


@pytest.mark.usefixtures("tight_limits")
@pytest.mark.parametrize("unit", ["range", "rows"])
def test_a_call_added_at_a_restart_sees_only_later_rows(unit):
    run = Driver(framing(unit, 299, names=["count(*)", "sum(x)"]))

    def feed(start, stop):
        times = np.arange(start, stop)
        return [row[5:] for row in tuples(run.step(rows_at(times), times, at(stop)).rows)]

    feed(0, 200)
    run.restart(framing(unit, 299, names=["count(*)"]))
    feed(200, 210)
    run.restart(framing(unit, 299, names=["sum(x)", "count(*)"]))
    run.restart()
    assert feed(210, 600) == [(min(time - 209, 300), min(time + 1, 300)) for time in range(210, 600)]


def test_state_shrinks_when_only_the_clock_moves():
    count = 200_000
    run = Driver(framing("range", 10, names=["count(*)"]))
    run.step(rows_at(np.zeros(count, int), pa.array(np.arange(count))), np.zeros(count), at(1))
    run.step(rows_at([5], "7"), [5], at(10, now=1000))
    assert saved_bytes(run.operator) > 5_000_000
    run.step(rows_at([]), [], at(11))
    assert saved_bytes(run.operator) < 20_000
    assert run.operator.state_bytes() < 200_000
    assert run.step(rows_at([12], "7"), [12], at(12)).rows["count(*)"].to_pylist() == [2]


def test_a_long_rows_frame_holds_only_the_rows_that_keys_have_had():
    run = Driver(framing("rows", 1_000_000, names=["sum(x)"]))
    run.step(rows_at(np.zeros(10_000, int), pa.array(np.arange(10_000))), np.zeros(10_000), at(1))
    assert saved_bytes(run.operator) < 200 * 10_000


def test_a_quiet_key_does_not_pin_the_rows_of_a_busy_one():
    run = Driver(framing("rows", 1, names=["sum(x)"]))
    run.step(rows_at([0], "quiet", x=5), [0], at(0))
    for time in range(1, 30):
        run.step(rows_at([time] * 10_000, "busy"), [time] * 10_000, at(time))
    assert saved_bytes(run.operator) < 300_000
    assert run.step(rows_at([40], "quiet"), [40], at(40)).rows["sum(x)"].to_pylist() == [6]


@pytest.mark.parametrize("start", [-1, 2**63])
def test_bounds_out_of_range_are_refused(start):
    with pytest.raises(UsageError, match="UNBOUNDED"):
        framing("range", start)()
