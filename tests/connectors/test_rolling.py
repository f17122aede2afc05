import os
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from stream_dm.connector import Output, Resume
from stream_dm.errors import StreamDmError
from stream_dm_connectors.files import CONNECTOR
from tests.running import COMMAND, wait_for

pytestmark = pytest.mark.usefixtures("in_tmp")

SCHEMA = pa.schema({"id": pa.int64()})


def opened(saved=None, last_step=0, identity="identity", follows=False, **options):
    sink = CONNECTOR.sink("out/part.parquet", CONNECTOR.sink_options.parse(options), SCHEMA)
    try:
        sink.open(Resume(identity, True, saved, last_step, follows=follows))
    except StreamDmError:
        sink.close()
        raise
    return sink


def steps(*numbers, size=3):
    return [Output(n, pa.record_batch({"id": range(size * n - size, size * n)}), pa.nulls(size)) for n in numbers]


def written(numbers, size=3, **settings):
    sink = opened(**settings)
    sink.write(steps(*numbers, size=size))
    saved = sink.position()
    sink.close()
    return saved


def files(folder="out"):
    return [pq.read_table(path)["id"].to_pylist() for path in sorted(Path(folder).glob("[!.]*.parquet"))]


def test_files_roll_by_rows_in_name_order():
    written([1, 2, 3], roll_rows=4)
    assert files() == [[0, 1, 2, 3], [4, 5, 6, 7], [8]]
    assert sorted(os.listdir("out")) == [".part.parquet.ledger", *(f"part-000000000{n}.parquet" for n in (1, 2, 3))]


def test_files_roll_by_size():
    written([1], size=25_000, roll_size="80kB")
    assert list(map(len, files())) == [10_000, 10_000, 5000]


def test_a_quiet_stream_publishes_its_last_file():
    sink = opened(roll_age="100ms")
    for number in (1, 2):
        sink.write(steps(number))
        wait_for(lambda number=number: len(files()) == number)
    sink.close()
    assert files() == [[0, 1, 2], [3, 4, 5]]


def test_a_crash_at_any_move_loses_and_repeats_nothing(monkeypatch):
    """The folder is copied before and after each call that makes something durable or visible."""
    sink, copies = opened(roll_rows=4), []
    sink.write(steps(1))
    saved = sink.position()

    def copying(call):
        def wrapped(*arguments):
            copies.append(shutil.copytree("out", f"copy{len(copies)}"))
            call(*arguments)
            copies.append(shutil.copytree("out", f"copy{len(copies)}"))

        return wrapped

    with monkeypatch.context() as patch:
        for name in ("fsync", "replace"):
            patch.setattr(os, name, copying(getattr(os, name)))
        sink.write(steps(2, 3))
        sink.close()
    assert len(copies) > 20
    for copy in copies:
        shutil.rmtree("out")
        os.rename(copy, "out")
        taken = files()
        for path in Path("out").glob("part*"):
            path.unlink()
        with open("out/.part.parquet.ledger", "ab") as ledger:
            ledger.write(b'["iden')
        written([2, 3, 4], saved=saved, last_step=3, roll_rows=5)
        assert [id for file in taken + files() for id in file] == list(range(12))


def test_a_run_that_is_killed_writes_each_row_once():
    Path("query.sql").write_text("""
        CREATE STREAM s (id BIGINT) FROM 'generate://transactions?rows=20000';
        CREATE SINK out INTO 'out/part.parquet' WITH (roll_rows = 130) AS SELECT id FROM s;""")
    command = [*COMMAND, "run", "query.sql", "--state", "state", "--step-rows", "100"]
    for enough in (10, 60):
        with subprocess.Popen(command, stderr=sys.stderr) as process:
            wait_for(lambda enough=enough: len(list(Path("out").glob("part*"))) >= enough or process.poll() is not None)
            process.kill()
    subprocess.run(command, check=True)
    ids = [id for file in files() for id in file]
    assert ids == list(range(ids[0], ids[0] + 20000))


def test_a_run_that_follows_rolls_unasked_but_keeps_the_single_file_of_its_state():
    saved = written([1])
    saved = written([2], saved=saved, follows=True)
    assert [path.name for path in Path("out").glob("part*")] == ["part.parquet"]
    written([3], saved=written([], saved=saved, roll_rows=9), last_step=2)
    written([4], identity="another", follows=True)
    assert files() == [[6, 7, 8], [9, 10, 11], [0, 1, 2, 3, 4, 5]]


def test_an_old_copy_of_the_state_and_a_second_writer_are_refused():
    saved = written([1], roll_rows=2)
    written([2], saved=saved, last_step=1)
    with pytest.raises(StreamDmError, match="old copy"):
        opened(saved, last_step=1)
    first = opened(roll_rows=2)
    with pytest.raises(StreamDmError, match="another sink or run"):
        opened(roll_rows=2)
    first.close()


def test_a_text_file_says_that_it_does_not_roll(caplog):
    sink = CONNECTOR.sink("out.csv", CONNECTOR.sink_options.parse({"roll_rows": 2}), SCHEMA)
    sink.open(Resume("identity"))
    sink.write(steps(1))
    sink.close()
    assert Path("out.csv").read_text() == "id\n0\n1\n2\n" and "Only Parquet" in caplog.text
