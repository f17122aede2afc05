"""The kinds of rows that a pipeline takes."""

from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from stream_dm import Pipeline, StreamDmError, UsageError

NOON = datetime(2024, 3, 1, 12, tzinfo=UTC)
COLUMNS = "n INT, x DOUBLE, k TEXT, ok BOOLEAN, ts TIMESTAMP, day DATE, tags TEXT[], p STRUCT(a TEXT), d DECIMAL(6, 2)"
FULL = {
    "n": 1,
    "x": 0.5,
    "k": "longer than a string view holds inline é",
    "ok": True,
    "ts": NOON,
    "day": date(2024, 3, 1),
    "tags": ["a", "b"],
    "p": {"a": "z"},
    "d": Decimal("1.25"),
}
ROWS = [FULL, dict.fromkeys(FULL), FULL | {"n": 3, "k": "", "tags": []}]


def through(columns, rows, options=""):
    return Pipeline(f"CREATE STREAM s ({columns}) {options}; SELECT * FROM s").run(s=rows)


def values(column, rows, options=""):
    result = through(column, rows, options)
    assert result.dead_letters.to_pylist() == []
    return result["select_1"].column(0).to_pylist()


@pytest.mark.parametrize(
    "kind",
    [
        list,
        iter,
        pl.DataFrame,
        pl.LazyFrame,
        lambda rows: pl.DataFrame(rows).with_columns(pl.col("k").cast(pl.Categorical)),
        lambda rows: pl.DataFrame(rows).with_columns(pl.col("tags").cast(pl.List(pl.Categorical))),
        pd.DataFrame,
        lambda rows: pd.DataFrame(rows).convert_dtypes(),
        lambda rows: pd.DataFrame(rows).astype({"k": "category"}),
        lambda rows: pa.Table.from_pylist(rows).to_pandas(types_mapper=pd.ArrowDtype),
        pa.Table.from_pylist,
        pa.RecordBatch.from_pylist,
        lambda rows: pa.Table.from_pylist(rows).to_reader(max_chunksize=1),
        lambda rows: pa.Table.from_pylist(rows * 2)[3:],
    ],
)
def test_every_type_and_null_from_every_kind_of_frame(kind):
    assert through(COLUMNS, kind(ROWS))["select_1"].to_pylist() == ROWS


@pytest.mark.parametrize("empty", [[], pd.DataFrame(), pl.DataFrame(), pl.LazyFrame(ROWS).head(0), pa.table({})])
def test_no_rows_give_an_empty_table_with_its_columns(empty):
    table = through(COLUMNS, empty)["select_1"]
    assert (table.num_rows, table.column_names) == (0, list(FULL))
    assert pl.DataFrame(table).columns == list(table.to_pandas()) == list(FULL)


def test_nan_is_missing_in_pandas_and_a_value_elsewhere():
    assert values("x DOUBLE", pd.DataFrame({"x": [1.0, np.nan]})) == [1.0, None]
    assert values("x BIGINT", pd.DataFrame({"x": [1.0, np.nan, 1e15]})) == [1, None, 10**15]
    assert values("x TEXT", pd.DataFrame({"x": [np.nan, np.nan]})) == [None, None]
    assert values("x TEXT", [{"x": np.nan}, {"x": "NaN"}]) == [None, "NaN"]
    for rows in (pl.DataFrame({"x": [np.nan]}), [{"x": np.nan}]):
        assert np.isnan(values("x DOUBLE", rows)[0])


def test_numpy_and_pandas_values_in_dicts():
    rows = [{"ts": pd.Timestamp(NOON)}, {"ts": np.datetime64("2024-03-01T12:00", "ns")}, {"ts": pd.NaT}, {"ts": pd.NA}]
    assert values("ts TIMESTAMP", rows) == [NOON, NOON, None, None]
    assert values("v INT[]", [{"v": np.arange(2)}, {"v": (np.int8(3),)}]) == [[0, 1], [3]]


@pytest.mark.parametrize("kind", [list, pd.DataFrame, pl.DataFrame])
def test_a_time_without_a_zone_is_utc_or_in_the_streams_zone(kind):
    naive, zoned = [{"ts": NOON.replace(tzinfo=None)}], [{"ts": NOON.astimezone(timezone(timedelta(hours=5)))}]
    berlin = "WITH (timezone = 'Europe/Berlin')"
    assert values("ts TIMESTAMP", kind(naive)) == values("ts TIMESTAMP", kind(zoned), berlin) == [NOON]
    assert values("ts TIMESTAMP", kind(naive), berlin) == [NOON - timedelta(hours=1)]


def test_pandas_bins_are_text_and_durations_are_refused():
    assert values("k TEXT", pd.DataFrame({"k": pd.cut([1, 9], [0.5, 5.5])})) == ["(0.5, 5.5]", None]
    with pytest.raises(UsageError, match="durations"):
        through("k DOUBLE", pd.DataFrame({"k": [timedelta(seconds=1)]}))


def test_a_named_index_is_a_column():
    frame = pd.DataFrame({"TS": pd.to_datetime([NOON]).as_unit("ns"), "k": ["a"], "x": [2], 7: [object()]})
    for indexed in (frame.set_index("TS"), frame.set_index(["k", "TS"]), frame.set_index("TS", drop=False)):
        assert through("ts TIMESTAMP, k TEXT", indexed)["select_1"].to_pylist() == [{"ts": NOON, "k": "a"}]


@pytest.mark.parametrize(
    "rows",
    [
        pd.DataFrame({"n": [1, "many", 3], "k": "a"}),
        pl.DataFrame({"n": [1, 1.5, 3], "k": "a"}, strict=False).with_columns(pl.col("k").cast(pl.Categorical)),
        pa.table({"n": [1, 2**40, 3], "k": pa.array(["a"] * 3, pa.string_view())}),
        [{"n": 1, "k": "a"}, {"n": [2], "k": "a"}, {"n": "3", "k": "a"}],
    ],
)
def test_a_value_that_does_not_fit_costs_its_row(rows, caplog):
    result = through("n INT, k TEXT", rows)
    assert result["select_1"]["n"].to_pylist() == [1, 3]
    [dead] = result.dead_letters.to_pylist()
    assert (dead["reason"], dead["offset"]) == ("malformed", 1)
    assert '"k":"a"' in dead["payload"]
    assert "dead_letters" in caplog.text


@pytest.mark.parametrize("kind", [list, pd.DataFrame, pl.LazyFrame, pa.Table.from_pylist])
def test_a_missing_column_is_named(kind):
    rows = kind([{"id": 1, "amuont": 2.0}])
    pipeline = Pipeline("CREATE STREAM s (id INT, amount DOUBLE); SELECT * FROM s")
    with pytest.raises(StreamDmError, match="Did you mean amuont"):
        pipeline.push("s", rows)
    assert pipeline.push("s", {"id": 2, "amount": 3})["select_1"].to_pylist() == [{"id": 2, "amount": 3}]
    with pytest.raises(StreamDmError, match="Did you mean amuont"):
        pipeline.run(s=rows)


@pytest.mark.parametrize("rows", ["in.csv", 3, None, [(1,)], [{"n": object()}], pl.Series([1]), np.ones((2, 1))])
def test_what_is_no_table_is_refused(rows):
    with pytest.raises(UsageError, match=r"\bs\b"):
        through("n INT", rows)


def test_more_rows_than_a_step_keep_their_order_and_offsets():
    numbers = np.arange(200_000)
    frame = pl.concat([pl.DataFrame({"n": part}) for part in np.array_split(numbers, 7)], rechunk=False)
    table = Pipeline("CREATE STREAM s (n BIGINT); SELECT n, _offset AS place FROM s").run(s=frame)["select_1"]
    assert np.array_equal(table["n"], numbers)
    assert np.array_equal(table["place"], numbers)


@pytest.mark.parametrize("kind", [list, pd.DataFrame, pl.DataFrame])
def test_a_frame_supplies_a_topics_key_and_time(kind):
    pipeline = Pipeline("""CREATE STREAM s (n INT) FROM 'kafka://localhost/s';
        SELECT _key AS k, sum(n)::INT AS n FROM TUMBLE(s, _timestamp, INTERVAL '1' MINUTE)
        GROUP BY window_start, _key""")
    rows = [{"n": n, "_key": "a", "_timestamp": NOON + timedelta(seconds=25 * n)} for n in range(5)]
    assert pipeline.run(s=kind(rows))["select_1"].to_pylist() == [{"k": "a", "n": 3}, {"k": "a", "n": 7}]


def test_changing_a_frame_leaves_its_waiting_rows_alone():
    pipeline = Pipeline("""CREATE STREAM s (x DOUBLE, ts TIMESTAMP, WATERMARK FOR ts AS ts);
        SELECT sum(x) OVER (ORDER BY ts) AS total FROM s""")
    frame = pd.DataFrame({"x": [1.0], "ts": [NOON]})
    pipeline.push("s", frame)
    frame.loc[0, "x"] = 9.0
    assert pipeline.finish()["select_1"].to_pylist() == [{"total": 1.0}]
