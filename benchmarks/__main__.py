"""Runs the benchmarks one after another, and ends with one table of their figures beside the goals."""

import argparse
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.harness import print_figures
from benchmarks.results import RESULTS, recorded

FIRST = ("throughput", "latency")
"""They lead the table, and can run without their peers."""


def benchmark_names() -> list[str]:
    folder = Path(__file__).parent
    programs = {file.stem for file in folder.glob("*.py") if '\nif __name__ == "__main__"' in file.read_text()}
    programs |= {file.parent.name for file in folder.glob("*/__main__.py")}
    return [*FIRST, *sorted(programs - {*FIRST, "__main__", "chart"})]


def main() -> None:
    names = benchmark_names()
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names)
    parser.add_argument("--no-peers", action="store_true", help=f"time stream-dm alone in {' and '.join(FIRST)}")
    parser.add_argument("--recorded", action="store_true", help="run nothing, and show the figures of earlier runs")
    arguments = parser.parse_args()
    chosen = arguments.only or (FIRST if arguments.no_peers else names)
    if arguments.no_peers and not set(chosen) <= set(FIRST):
        parser.error(f"only {' and '.join(FIRST)} run without their peers")
    since, failed = 0 if arguments.recorded else time.time(), []
    for name in () if arguments.recorded else chosen:
        options = ["--no-peers"] if arguments.no_peers else []
        if subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *options]).returncode:
            failed.append(name)
    figures = [
        figure
        for name in chosen
        for figure in recorded(name)
        if figure.measured_at >= since and (figure.goal is not None or name in FIRST)
    ]
    print_figures("Figures and goals", figures)
    print(f"The figures are in {RESULTS}. `python -m benchmarks.chart` draws them.")
    if failed:
        sys.exit(f"These benchmarks failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
