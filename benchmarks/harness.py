"""What the benchmarks share: peers' environments, the data folder, measuring, and the table of ratios."""

import hashlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from rich.console import Console
from rich.table import Table
from rich.text import Text

T = TypeVar("T")

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "stream-dm"
STREAM_DM = Path(sys.executable).with_name("stream-dm")

# A child's peak memory starts from its parent's, so a small process in between does the measuring.
_LAUNCHER = """
import os, sys, time
start = time.perf_counter()
_, status, used = os.wait4(os.posix_spawnp(sys.argv[2], sys.argv[2:], os.environ), 0)
peak = used.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
with open(sys.argv[1], "w") as report:
    print(time.perf_counter() - start, used.ru_utime + used.ru_stime, peak, file=report)
sys.exit(os.waitstatus_to_exitcode(status))
"""


@dataclass(frozen=True)
class Cost:
    wall: float
    cpu: float
    """Seconds, over all threads."""
    peak_bytes: int = 0
    """Resident memory; known for commands only."""


@dataclass(frozen=True)
class Ratio:
    """Our rate and a peer's on the same work, in rows a second."""

    work: str
    peer: str
    ours: float
    theirs: float
    goal: float | None = None
    note: str = ""


def data_folder() -> Path:
    if not os.environ.get("STREAM_DM_DATA"):
        sys.exit("Set STREAM_DM_DATA to the folder with the public data sets.")
    return Path(os.environ["STREAM_DM_DATA"])


def peer_python(name: str, *requirements: str) -> Path:
    """The interpreter of a virtual environment that holds these requirements, made on first use."""
    folder = _peer_folder(name, requirements)
    python = folder / "bin" / "python"
    if not (folder / "ready").exists():
        run([sys.executable, "-m", "venv", "--clear", folder])
        run([python, "-m", "pip", "install", "--quiet", *requirements])
        (folder / "ready").touch()
    return python


def peer_classpath(name: str, *coordinates: str) -> str:
    """A Java class path for these `group:artifact:version`s and all they need, fetched on first use."""
    folder = _peer_folder(name, coordinates)
    if not (folder / "ready").exists():
        dependencies = "".join(
            "<dependency><groupId>{}</groupId><artifactId>{}</artifactId><version>{}</version></dependency>".format(
                *coordinate.split(":")
            )
            for coordinate in coordinates
        )
        (folder / "pom.xml").write_text(
            "<project><modelVersion>4.0.0</modelVersion><groupId>peer</groupId><artifactId>peer</artifactId>"
            f"<version>1</version><dependencies>{dependencies}</dependencies></project>"
        )
        run(["mvn", "-B", "-q", "dependency:copy-dependencies", "-DoutputDirectory=jars"], cwd=folder)
        (folder / "ready").touch()
    return os.pathsep.join(sorted(map(str, folder.glob("jars/*.jar"))))


def _peer_folder(name: str, contents: Sequence[str]) -> Path:
    folder = CACHE / "peers" / f"{name}-{hashlib.sha256(repr(contents).encode()).hexdigest()[:8]}"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def run(command: Sequence[str | Path], cwd: Path | None = None, env: Mapping[str, str] | None = None) -> str:
    """A command's standard output. `env` adds to the environment. A failure ends the benchmark."""
    done = subprocess.run(command, cwd=cwd, env={**os.environ, **(env or {})}, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"A command failed with status {done.returncode}:\n{done.stdout[-2000:]}{done.stderr[-6000:]}")
    return done.stdout


def measure_command(
    command: Sequence[str | Path], cwd: Path | None = None, env: Mapping[str, str] | None = None
) -> tuple[Cost, str]:
    """The cost of a whole process, and its standard output."""
    with tempfile.NamedTemporaryFile("r") as report:
        output = run([sys.executable, "-S", "-c", _LAUNCHER, report.name, *command], cwd, env)
        wall, cpu, peak = report.read().split()
    return Cost(float(wall), float(cpu), int(peak)), output


def measure_call(call: Callable[[], T], repeats: int = 1) -> tuple[Cost, T]:
    """The cost and result of the quickest of `repeats` calls."""
    runs = []
    for _ in range(repeats):
        wall, cpu = time.perf_counter(), time.process_time()
        result = call()
        runs.append((Cost(time.perf_counter() - wall, time.process_time() - cpu), result))
    return min(runs, key=lambda measured: measured[0].wall)


def print_table(title: str, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(*headings, title=title)
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else 160).print(table)


def print_ratios(title: str, ratios: Iterable[Ratio]) -> None:
    rows = []
    for ratio in ratios:
        times = ratio.ours / ratio.theirs
        goal = "" if ratio.goal is None else f"{ratio.goal:g}x, {'met' if times >= ratio.goal else 'missed'}"
        rates = f"{ratio.ours:,.0f}", ratio.peer, f"{ratio.theirs:,.0f}"
        rows.append((ratio.work, *rates, f"{times:.2f}x", goal, ratio.note))
    print_table(title, ("Work", "stream-dm rows/s", "Peer", "Peer rows/s", "Ratio", "Goal", "Note"), rows)
