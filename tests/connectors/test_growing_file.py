"""A file whose last line is still being written."""

import time

import pytest

from stream_dm_connectors.files import partitions
from tests.connectors.reading import drain, json_copy, listed, source_for
from tests.running import read_lines, run


def append(path, text):
    with open(path, "a") as file:
        file.write(text)


def test_a_row_that_was_half_written_is_read_whole_by_the_next_run(in_tmp):
    sql = "CREATE STREAM s (id INT) FROM 'in.jsonl'; CREATE SINK out INTO 'out.jsonl' AS SELECT id, _offset FROM s;"
    for text in ('{"id":1}\n{"id":2', "2", '}\n{"id":3}', '\n{"id":4}'):
        append("in.jsonl", text)
        run(sql, state="state")
    assert [tuple(row.values()) for row in read_lines("out.jsonl")] == [(1, 1), (22, 2), (3, 3), (4, 4)]


@pytest.mark.parametrize(("more", "expected"), [("3\n4,5\n", [b"2,23\n", b"4,5\n"]), ("\n4,5\n", [b"\n", b"4,5\n"])])
def test_the_rest_of_a_line_is_never_a_row_of_its_own_and_a_replay_agrees(tmp_path, more, expected):
    append(path := tmp_path / "a.csv", "a,b\n1,1\n2,2")
    first, before = drain(source_for(path))
    append(path, more)
    second, after = drain(source_for(path, before))
    assert [record["_value"] for record in second] == expected
    replay = source_for(path)
    assert [listed(replay.reread(json_copy(until))) for until in (before, after)] == [first, second]


def test_a_busy_writer_gets_to_finish_its_line(tmp_path, monkeypatch):
    append(path := tmp_path / "a.csv", "a,b\n1,1")
    monkeypatch.setattr(partitions, "_QUIET_SECONDS", 60)
    monkeypatch.setattr(time, "sleep", lambda seconds: append(path, "9\n2,"))
    assert [record["_value"] for record in drain(source_for(path))[0]] == [b"1,19\n"]
