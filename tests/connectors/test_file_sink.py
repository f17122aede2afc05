import gzip
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from stream_dm.connector import Output, Resume
from stream_dm.errors import StreamDmError
from stream_dm_connectors.files import CONNECTOR

SCHEMA = pa.schema({"id": pa.int64(), "name": pa.string()})


def opened(path, saved=None, last_step=0, schema=SCHEMA, durable=True, reset=False, **options):
    sink = CONNECTOR.sink(str(path), CONNECTOR.sink_options.parse(options), schema)
    sink.open(Resume("identity", durable, saved, last_step, reset))
    return sink


def steps(*numbers):
    return [Output(n, pa.record_batch({"id": [n], "name": ["é"]}), pa.nulls(1)) for n in numbers]


def run(path, numbers, **settings):
    sink = opened(path, **settings)
    try:
        sink.write(steps(*numbers))
        return sink.position()
    finally:
        sink.close()


def test_writes_afresh_into_new_folders(tmp_path):
    path = tmp_path / "new" / "out.csv.gz"
    run(path, [7])
    run(path, [1, 2], delivery="at_least_once")
    assert gzip.decompress(path.read_bytes()).decode() == "id,name\n1,é\n2,é\n"


@pytest.mark.parametrize("name", ["out.jsonl", "out.tsv", "out.csv.gz"])
@pytest.mark.parametrize("before", [[], [1]])
def test_a_crash_at_any_byte_gives_the_same_file(tmp_path, name, before):
    path, after = tmp_path / name, range(len(before) + 1, 5)
    saved = run(path, before)
    run(path, after, saved=saved)
    whole = path.read_bytes()
    for length in range(saved["length"], len(whole) + 1, 3):
        for hole in (0, 5):
            path.write_bytes((whole[:length] + b"\0" * hole)[: len(whole)])
            run(path, after, saved=saved, last_step=4)
            assert path.read_bytes() == whole


@pytest.mark.parametrize(
    "change",
    [
        lambda path: path.unlink(),
        lambda path: path.write_text(""),
        lambda path: path.write_bytes(path.read_bytes().replace(b"1", b"9")),
        lambda path: path.write_bytes(path.read_bytes().replace(b"2", b"9")),
        lambda path: path.write_bytes(path.read_bytes() + b"more\n"),
    ],
)
def test_a_changed_file_is_refused(tmp_path, change):
    path = tmp_path / "out.csv"
    saved = run(path, [1])
    run(path, [2], saved=saved)
    change(path)
    with pytest.raises(StreamDmError, match="changed or removed"):
        run(path, [2, 3], saved=saved, last_step=2)


def test_append_keeps_what_is_there_and_allows_rotation(tmp_path):
    path = tmp_path / "out.csv"
    path.write_text("id,name\n0,x")
    saved = run(path, [1], append=True)
    assert path.read_text() == "id,name\n0,x\n1,é\n"
    path.unlink()
    run(path, [2], saved=saved, append=True)
    assert path.read_text() == "id,name\n2,é\n"


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_other_columns_are_refused(tmp_path, name):
    saved = run(tmp_path / name, [1])
    with pytest.raises(StreamDmError, match="other columns"):
        run(tmp_path / name, [], saved=saved, schema=pa.schema({"id": pa.int64()}))


def test_a_lazy_file_appears_with_its_first_row(tmp_path):
    path = tmp_path / "new" / "dead.jsonl"
    saved = run(path, [], lazy=True)
    assert not path.parent.exists()
    for _ in range(2):
        run(path, [1], saved=saved, last_step=1, lazy=True)
        assert path.read_text() == '{"id":1,"name":"é"}\n'


def test_a_second_writer_is_refused_and_harms_nothing(tmp_path):
    first = opened(tmp_path / "out.csv")
    with pytest.raises(StreamDmError, match="another sink or run"):
        opened(tmp_path / "out.csv")
    first.close()
    assert (tmp_path / "out.csv").read_text() == "id,name\n"


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_is_a_clear_error():
    with pytest.raises(StreamDmError, match="Cannot write /dev/full: No space left"):
        run("/dev/full", [1], format="json")


def test_parquet_holds_each_row_once_after_a_crash(tmp_path):
    path = tmp_path / "out.parquet"
    saved = run(path, [1])
    run(path, [2, 3], saved=saved)
    spool = tmp_path / ".out.parquet.spool"
    spool.write_bytes(spool.read_bytes()[:-20])
    run(path, [2, 3, 4], saved=saved, last_step=3)
    assert pq.read_table(path)["id"].to_pylist() == [1, 2, 3, 4]


def test_parquet_without_state_leaves_only_the_file(tmp_path):
    run(tmp_path / "out.parquet", [], durable=False)
    assert os.listdir(tmp_path) == ["out.parquet"]
    assert pq.read_table(tmp_path / "out.parquet").schema == SCHEMA


def test_a_reset_parquet_sink_moves_the_earlier_file_aside(tmp_path):
    path = tmp_path / "out.parquet"
    run(path, [1])
    run(path, [2], reset=True)
    run(path, [3], reset=True)
    ids = {file.name: pq.read_table(file)["id"].to_pylist() for file in tmp_path.glob("*.parquet")}
    assert ids == {"out.1.parquet": [1], "out.2.parquet": [2], "out.parquet": [3]}


def test_a_reset_parquet_sink_refuses_to_drop_rows_that_a_crash_left_unwritten(tmp_path):
    path = tmp_path / "out.parquet"
    saved = run(path, [1])
    path.unlink()
    sink = CONNECTOR.sink(str(path), CONNECTOR.sink_options.parse({}), SCHEMA)
    with pytest.raises(StreamDmError, match="without --reset"):
        sink.open(Resume("identity", durable=True, append=True))
    sink.close()
    run(path, [], saved=saved)
    assert pq.read_table(path)["id"].to_pylist() == [1]
