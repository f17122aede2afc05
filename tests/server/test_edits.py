import socket
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.running import cli, read_lines, wait_for
from tests.server.engines import running_engine

STREAM = "CREATE STREAM events (id BIGINT, card TEXT) FROM 'ingest:';"
COUNTED = "CREATE OR REPLACE VIEW counted AS SELECT id, count(*) OVER (ROWS {} PRECEDING) AS n FROM events;"


def test_an_edit_survives_a_kill(tmp_path):
    sql = f"{STREAM} CREATE SINK old INTO 'old.jsonl' AS SELECT id FROM events;"
    options = "--state", "state", "--allow", tmp_path
    with running_engine(tmp_path, sql, *options) as engine:
        engine.post("events", [{"id": 1}])
        engine.sql(f"DROP SINK old; {COUNTED.format(9)} CREATE SINK new INTO 'new.jsonl' AS SELECT * FROM counted")
        engine.post("events", [{"id": 2}])
        engine.process.kill()
    with running_engine(tmp_path, sql, *options) as engine:
        assert engine.names() == ["events", "counted", "new"]
        engine.post("events", [{"id": 3}])
    assert read_lines(tmp_path / "old.jsonl") == [{"id": 1}]
    assert read_lines(tmp_path / "new.jsonl") == [{"id": 2, "n": 1}, {"id": 3, "n": 2}]


def test_replacing_a_query_under_load_loses_and_repeats_no_row(tmp_path):
    versioned = "CREATE OR REPLACE SINK out INTO 'out.jsonl' AS SELECT id, {} AS version FROM events;"
    other = "CREATE SINK other INTO 'other.jsonl' AS SELECT * FROM counted;"
    sql = STREAM + COUNTED.format("UNBOUNDED") + other + versioned.format(0)
    enough, sent = threading.Event(), []

    def load():
        while not enough.wait(0.01):
            ids = range(len(sent), len(sent) + 100)
            engine.post("events", [{"id": n} for n in ids])
            sent.extend(ids)

    with running_engine(tmp_path, sql) as engine:
        poster = threading.Thread(target=load)
        poster.start()
        try:
            for version in (1, 2, 3, None):
                wait_for(lambda before=len(sent): len(sent) > before + 200)  # noqa: B008
                if version:
                    assert engine.sql(versioned.format(version)) == [{"message": "Replaced sink out."}]
        finally:
            enough.set()
            poster.join()
    rows = read_lines(tmp_path / "out.jsonl")
    versions = [row["version"] for row in rows]
    assert [row["id"] for row in rows] == sent
    assert versions == sorted(versions)
    assert set(versions) == {0, 1, 2, 3}
    assert read_lines(tmp_path / "other.jsonl") == [{"id": n, "n": n + 1} for n in sent]


def test_state_that_another_statement_would_lose_needs_a_reset(tmp_path):
    sql = f"""{STREAM} CREATE VIEW kept AS SELECT id FROM events;
        CREATE SINK out INTO 'out.jsonl' AS SELECT count(*) OVER (ROWS 9 PRECEDING) AS n FROM kept;"""
    change = "CREATE OR REPLACE VIEW kept AS SELECT id FROM events WHERE id > 0"
    with running_engine(tmp_path, sql) as engine:
        engine.post("events", [{"id": 1}])
        refused = engine.send(change)
        assert (refused.status_code, refused.json()["reset"]) == (409, ["out"])
        engine.post("events", [{"id": 2}])
        engine.sql(change, reset=["out"])
        engine.post("events", [{"id": 3}])
    assert read_lines(tmp_path / "out.jsonl") == [{"n": 1}, {"n": 2}, {"n": 1}]


def test_a_run_with_an_ingest_stream_fails_if_it_cannot_listen(in_tmp, monkeypatch, capsys):
    from stream_dm.cli import running
    from stream_dm.runtime.program import Program
    from stream_dm.runtime.run import RunOptions
    from stream_dm.server.access import Access

    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setattr(running, "DEFAULT_LISTEN", f"127.0.0.1:{taken.getsockname()[1]}")
        assert running.run_to_the_end(Program(STREAM, "live.sql"), RunOptions(), None, Access()) == 1
    assert "Cannot listen" in capsys.readouterr().err


def test_a_bad_allow_or_token_file_stops_the_run_before_it_starts(in_tmp):
    (in_tmp / "live.sql").write_text(STREAM)
    (in_tmp / "empty").write_text("\n")
    for option, value in [("--allow", "localhost"), ("--token-file", "empty"), ("--token-file", "missing")]:
        done = cli("run", "live.sql", "--listen", "127.0.0.1:0", option, value)
        assert done.returncode == 2
        assert value in done.stderr


def test_a_request_that_outlasts_the_engine_gets_an_error_and_leaves_no_traceback(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent, ThreadPoolExecutor(1) as client:
        host = f"127.0.0.1:{silent.getsockname()[1]}"
        sql = f"CREATE STREAM m (id INT) FROM 'mqtt://{host}/m'; CREATE SINK a INTO '-' AS SELECT id FROM m"
        with running_engine(tmp_path, "", "--allow", host) as engine:
            answer = client.submit(engine.send, sql)
            silent.settimeout(120)
            with silent.accept()[0]:
                engine.process.terminate()
                assert answer.result().status_code == 503
            assert engine.process.wait(60) == 0
