import datetime
import random
from decimal import Decimal

import duckdb
import pyarrow as pa
import pytest

from stream_dm.columns import TIMESTAMP
from stream_dm.state.packing import pack, unpack

PAIR = pa.struct({"a": pa.int32(), "b": pa.string()})
COLUMNS = [
    pa.array([True, False, None]),
    pa.array([-128, 127, 0, None], pa.int8()),
    pa.array([-(2**31), 2**31 - 1, -1, 256, None], pa.int32()),
    pa.array([-(2**63), 2**63 - 1, -1, 0, 255, None], pa.int64()),
    pa.array([0, 2**64 - 1, 2**63, 5, None], pa.uint64()),
    pa.array([0, 200, 5, None], pa.uint8()),
    pa.array([float("-inf"), -2.5, -1e-300, 0.0, 3.0, float("inf"), None]),
    pa.array([-2.5, 0.0, 3.0, None], pa.float32()),
    pa.array([Decimal("-1e25"), Decimal("-0.01"), Decimal(10**17), Decimal(1), None], pa.decimal128(38, 2)),
    pa.array([-1, 0, 10**15, None], TIMESTAMP),
    pa.array([datetime.date(1900, 1, 1), datetime.date(2030, 1, 1), None]),
    pa.array([(0, 1, 0), (0, 0, 5000), (0, -1, 0), (2, 0, 0), None], pa.month_day_nano_interval()),
    pa.array(["", "a", "a\0", "a\1", "a\0b", "ab", "é", "z" * 40, None]),
    pa.array([b"", b"\0", b"\xff", b"\1\0", None]),
    pa.array([[], [1], [1, None], [1, 0], [2], [-1, 5], None], pa.list_(pa.int64())),
    pa.array([[], [[]], [["a"], []], [["a", ""]], [None], None], pa.list_(pa.list_(pa.string()))),
    pa.array([{"a": 1, "b": "x"}, {"a": 1, "b": None}, {"a": None, "b": ""}, None], PAIR),
    pa.array([[{"a": 1, "b": "x"}, None], [], None], pa.list_(PAIR)),
]


def shuffled(column, seed):
    return column.take(random.Random(seed).choices(range(len(column)), k=63))[3:]


@pytest.mark.parametrize("column", COLUMNS, ids=lambda column: str(column.type))
def test_bytes_sort_as_sql_does_and_unpack_to_the_same_rows(column):
    columns = [shuffled(column, 1), shuffled(COLUMNS[12], 2), shuffled(column, 3)]
    packed = pack(columns)
    assert unpack(packed, [column.type for column in columns]) == columns
    table = pa.table([*columns, pa.array(range(60))], ["a", "b", "c", "i"])
    expected = duckdb.from_arrow(table).order("a, b, c, i").select("i").fetchall()
    assert sorted(range(60), key=packed.to_binary().to_pylist().__getitem__) == [i for (i,) in expected]


@pytest.mark.parametrize(
    "column",
    [
        *(column[:0] for column in COLUMNS),
        *(pa.nulls(2, column.type) for column in COLUMNS),
        pa.nulls(2),
        pa.array([[("k", 1)], [], None], pa.map_(pa.string(), pa.int32())),
        pa.array([[1, 2], None], pa.list_(pa.int32(), 2)),
        pa.array(["a", None, "b"]).dictionary_encode(),
    ],
)
def test_empty_and_unusual_columns_come_back(column):
    assert unpack(pack([column]), [column.type]) == [column]


def test_zeros_are_equal_and_so_are_nans_which_sort_after_infinity():
    column = pa.array([0.0, -0.0, float("inf"), float("nan"), -float("nan"), None])
    zero, negative_zero, infinity, nan, negative_nan, null = pack([column]).to_binary().to_pylist()
    assert zero == negative_zero < infinity < nan == negative_nan < null
