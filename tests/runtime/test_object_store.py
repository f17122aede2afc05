"""State under an s3:// URL, on a real MinIO server on loopback."""

import os
import shutil
import socket
import subprocess
import uuid
from contextlib import closing, suppress

import pytest

from stream_dm.errors import StreamDmError
from stream_dm.state import object_store
from stream_dm.state.store import open_store
from tests.running import run, wait_for, write_lines
from tests.runtime.payments import SQL, payments, written

USER, PASSWORD = "tester", "only-on-loopback"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if not shutil.which("minio"):
        pytest.skip("minio is not installed (conda-forge has it as minio-server)")
    folder = tmp_path_factory.mktemp("minio")
    (folder / "data" / "bucket").mkdir(parents=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    settings = {"MINIO_ROOT_USER": USER, "MINIO_ROOT_PASSWORD": PASSWORD, "HOME": str(folder)}
    settings |= dict.fromkeys(("MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"), "off")
    command = ["minio", "server", "--quiet", "--address", address, folder / "data"]
    with subprocess.Popen(command, env=os.environ | settings, stdout=subprocess.DEVNULL) as process:
        try:
            wait_for(lambda: accepts(address))
            yield address
        finally:
            process.kill()


def accepts(address):
    with suppress(OSError), socket.create_connection(address.split(":")):
        return True


@pytest.fixture
def url(server, in_tmp, monkeypatch):
    settings = {"ENDPOINT": f"http://{server}", "ALLOW_HTTP": "true", "REGION": "us-east-1"}
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in (settings | {"ACCESS_KEY_ID": USER, "SECRET_ACCESS_KEY": PASSWORD}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setattr(object_store, "LEASE_SECONDS", 1.5)
    return f"s3://bucket/{uuid.uuid4().hex}"


def test_stops_and_crashes_change_no_output(url):
    write_lines("in1.jsonl", payments(0, 600))
    run(SQL, dead_letters="dead.jsonl")
    unbroken = written()
    for interruption in ({"crash_at": 4}, {"stop_at": 3}, {"crash_at": 5}, {}):
        run(SQL, state=url, dead_letters="dead.jsonl", step_rows=40, **interruption)
    assert written() == unbroken


def test_a_second_engine_is_refused_while_the_first_lives(url):
    with closing(open_store(url)) as first, closing(open_store(url)) as second:
        first.own()
        with pytest.raises(StreamDmError, match="in use by another engine"):
            second.own()
        first.put("large", [memoryview(b"x" * 3_000_000)])
        assert second.get("large").size == 3_000_000


def test_an_engine_that_was_paused_and_replaced_is_fenced(url, monkeypatch):
    with closing(open_store(url)) as old, closing(open_store(url)) as new:
        monkeypatch.setattr(old, "_keep_lease", lambda: None)
        old.own()
        old.append(1, [memoryview(b"one")])
        new.own()
        for write in (lambda: old.append(2, [memoryview(b"stale")]), lambda: old.put("checkpoint", [])):
            with pytest.raises(StreamDmError, match="in use by another engine"):
                write()
        with pytest.raises(StreamDmError, match="in use by another engine"):
            new.append(1, [memoryview(b"another one")])
        new.append(2, [memoryview(b"two")])
        assert [new.get(name) for name in new.names("journal")] == [b"one", b"two"]
