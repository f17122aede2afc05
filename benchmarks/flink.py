"""Runs Flink SQL as a peer: a local cluster inside one JVM, on loopback, without the web UI."""

import hashlib
import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness import CACHE, Cost, measure_command, peer_classpath, run

VERSION = "2.2.0"
_MODULES = (
    "clients",
    "table-api-java-bridge",
    "table-planner-loader",
    "table-runtime",
    "connector-files",
    "json",
    "csv",
)
_RUNNER = Path(__file__).with_name("FlinkRunner.java")

_LOOPBACK = (
    "rest.address",
    "rest.bind-address",
    "jobmanager.rpc.address",
    "jobmanager.bind-host",
    "taskmanager.host",
    "taskmanager.bind-host",
)
# Flink at its quickest: state on the heap, no checkpoints, no copies between chained operators.
_SETTINGS = {
    **dict.fromkeys(_LOOPBACK, "127.0.0.1"),
    "rest.bind-port": "0",
    "execution.runtime-mode": "streaming",
    "pipeline.object-reuse": "true",
    "state.backend.type": "hashmap",
    "restart-strategy.type": "none",
    "table.local-time-zone": "UTC",
}
_JVM = ("-XX:+UseParallelGC", "-XX:MaxRAMPercentage=40")


@dataclass(frozen=True)
class FlinkRun:
    process: Cost
    """The whole JVM, start-up included."""
    jobs: Sequence[Cost]
    """Each job from its start to its end, with the peak memory of the process."""


def run_flink(jobs: Sequence[Sequence[str]], parallelism: int, settings: Mapping[str, str] | None = None) -> FlinkRun:
    """Runs jobs in order, so that earlier ones warm the JVM. A job is statements; the last starts it."""
    chosen = {**_SETTINGS, "parallelism.default": str(parallelism), **(settings or {})}
    texts = ["\n".join(f"{name}={value}" for name, value in chosen.items()), *map("\0".join, jobs)]
    classpath = _classpath()
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, str(number)) for number in range(len(texts))]
        for file, text in zip(files, texts, strict=True):
            file.write_text(text)
        process, output = measure_command(
            ["java", *_JVM, f"-Djava.io.tmpdir={folder}", "-cp", classpath, _RUNNER.stem, *files]
        )
    timings = (map(float, line.split()) for line in output.splitlines()[-len(jobs) :])
    return FlinkRun(process, [Cost(wall, cpu, process.peak_bytes) for wall, cpu in timings])


def setting(name: str, value: object) -> str:
    """A statement that changes a setting for its job."""
    return f"SET {name}={value}"


def look_up_function(table: Path) -> list[str]:
    """Statements that define `look_up(number)`: the text beside that number in a CSV file with a header."""
    return [
        setting("pipeline.global-job-parameters", f"file:{table}"),
        f"CREATE TEMPORARY FUNCTION look_up AS '{_RUNNER.stem}$LookUp'",
    ]


def _classpath() -> str:
    jars = peer_classpath("flink", *(f"org.apache.flink:flink-{module}:{VERSION}" for module in _MODULES))
    classes = CACHE / "peers" / f"flink-runner-{hashlib.sha256(_RUNNER.read_bytes()).hexdigest()[:8]}"
    if not (classes / f"{_RUNNER.stem}.class").exists():
        run(["javac", "-proc:none", "-cp", jars, "-d", classes, _RUNNER])
    return f"{classes}{os.pathsep}{jars}"
