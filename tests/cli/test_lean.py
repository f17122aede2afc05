import subprocess
import sys

from tests.running import write_lines

RUN = """
import atexit, sys
from stream_dm.cli.app import main
atexit.register(lambda: print(sorted({"pandas", "scipy.linalg"} & sys.modules.keys()), __import__("pandas").__name__))
main()
"""


def test_a_run_loads_neither_pandas_nor_blas_and_leaves_them_importable(in_tmp):
    write_lines("s.jsonl", [{"n": 1}])
    (in_tmp / "query.sql").write_text("CREATE STREAM s (n INT) FROM 's.jsonl'; SELECT sum(n) AS total FROM s")
    done = subprocess.run([sys.executable, "-c", RUN, "run", "query.sql"], capture_output=True, text=True)
    assert done.stdout.splitlines() == ['{"total":1}', "[] pandas"]
