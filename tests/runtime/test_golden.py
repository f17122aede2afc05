"""State that a release wrote opens whole in every later one.

Each archive in golden/ is a run that crashed: its SQL, input, output so far, checkpoint and journal. When the format
version changes, add one with `python -m tests.runtime.test_golden`, and never touch the older ones.
"""

import os
import random
import shutil
import tarfile
import tempfile
from pathlib import Path

import pytest

from stream_dm.state.codec import FORMAT_VERSION
from tests.running import at, read_lines, run, write_lines

GOLDEN = Path(__file__).parent / "golden"


def outputs():
    return {path.name: read_lines(path) for path in Path("out").glob("*.jsonl")}


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_run_goes_on_to_the_output_of_an_unbroken_one(in_tmp, version):
    with tarfile.open(GOLDEN / f"format-{version}.tar.xz") as archive:
        archive.extractall(filter="data")
    sql, so_far = Path("query.sql").read_text(), outputs()
    assert run(sql, state="state").monitor.streams["s"].rows < 400
    resumed = outputs()
    shutil.rmtree("out")
    run(sql)
    assert resumed == outputs()
    assert all(len(resumed[name]) > len(rows) for name, rows in so_far.items())


def write_golden():
    rng = random.Random(0)
    sql = (GOLDEN / "everything.sql").read_text()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        Path("query.sql").write_text(sql)
        amounts = [round(rng.lognormvariate(3, 1), 2) for _ in range(800)]
        rows = [
            {
                "id": n,
                "k": rng.choice("ab"),
                "x": x,
                "bad": x > 40,
                "items": rng.sample("pqrst", 3),
                "ts": at(n - n % 3),
            }
            for n, x in enumerate(amounts)
        ]
        write_lines("events.jsonl", rows)
        write_lines("reports.jsonl", ({"id": row["id"], "ts": at(row["id"] + 20)} for row in rows if row["bad"]))
        write_lines("names.jsonl", [{"k": "a", "name": "Ada"}])
        run(sql, state="state", step_rows=50, stop_at=12)
        run(sql, state="state", step_rows=50, crash_at=4)
        with tarfile.open(GOLDEN / f"format-{FORMAT_VERSION}.tar.xz", "x:xz") as archive:
            archive.add(".", filter=lambda entry: entry.replace(mtime=0, uid=0, gid=0, uname="", gname="", deep=False))


if __name__ == "__main__":
    write_golden()
