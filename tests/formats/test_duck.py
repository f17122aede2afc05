import duckdb
import pyarrow as pa
import pytest

from stream_dm.columns import TIMESTAMP
from stream_dm.duck import BatchQuery, connect, quote_name, quote_text, sql_type

BATCH = pa.record_batch({"n": [2, 0], "s": ["1", "2"]})


def test_dividing_by_zero_gives_null():
    result = BatchQuery("SELECT 1 / n a, 5 // n b, 5 % n c FROM batch", BATCH.schema)(BATCH)
    assert result.to_pylist() == [{"a": 0.5, "b": 2, "c": 1}, {"a": None, "b": None, "c": None}]


def test_a_query_keeps_order_and_works_after_an_error():
    query = BatchQuery("SELECT s::INT v FROM batch", BATCH.schema)
    with pytest.raises(duckdb.ConversionException):
        query(pa.record_batch({"n": [1], "s": ["x"]}))
    numbers = pa.array(range(300_000))
    assert query(pa.record_batch({"n": numbers, "s": numbers.cast(pa.string())}))["v"].equals(numbers.cast("int32"))
    assert query(BATCH.slice(0, 0)).schema == query.schema


@pytest.mark.parametrize(
    "kind", [TIMESTAMP, pa.decimal128(9, 2), pa.list_(pa.struct({'a "b': pa.string(), "t": TIMESTAMP})), pa.int32()]
)
def test_types_come_back_as_ours(kind):
    assert BatchQuery(f"SELECT NULL::{sql_type(kind)} v FROM batch", BATCH.schema)(BATCH)["v"].type == kind


def test_files_are_out_of_reach(tmp_path):
    (tmp_path / "a.txt").write_text("a")
    with pytest.raises(duckdb.PermissionException):
        connect().execute(f"FROM read_text({quote_text(str(tmp_path / 'a.txt'))})")


def test_quoting():
    text = "a'\"; --"
    result = connect().sql(f"SELECT {quote_text(text)} AS {quote_name(text)}")
    assert (result.columns, result.fetchall()) == ([text], [(text,)])
