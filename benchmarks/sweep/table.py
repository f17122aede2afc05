"""A table of cases by axes, and the judging of each cell against its neighbours."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import median

from benchmarks.harness import print_table

USUAL = "usual"
LIMIT = 3
RULE = f"""Cells are CPU time per row (per step). A cell is marked with ! and its factor when it is over {LIMIT}x of:
- on the {USUAL} axis, the median of the other cases;
- on an axis of small steps, its own {USUAL} cost of those rows, plus the other cases' median extra cost per step;
- on an axis of wider or more awkward rows, its own {USUAL} cost, times how many {USUAL} rows one counts as by its size;
- on any other axis, its own {USUAL} cost, times the other cases' median factor on that axis (at least 1)."""


@dataclass(frozen=True)
class Cell:
    case: str
    axis: str
    """Every case has a cell on the axis USUAL."""
    cpu: float
    """Seconds for all its rows."""
    rows: int
    steps: int = 1
    small_steps: bool = False
    """Whether the axis is there to show the fixed cost of a step."""
    worth: float | None = None
    """How many usual rows one of its rows counts as, where that is known. It shows what is slow in every case."""

    @property
    def per_row(self) -> float:
        return self.cpu / self.rows


@dataclass(frozen=True)
class Sweep:
    """One table. A module of this package lists its own in `SWEEPS`."""

    name: str
    title: str
    cells: Callable[[Callable[[str], bool]], Iterable[Cell]]
    """Measures the cases whose names pass the given test."""


def cpu_of(call: Callable[[], object], repeats: int = 2) -> float:
    """CPU seconds, over all threads, of the cheapest call. The first pays for loading kernels."""
    costs = []
    for _ in range(repeats):
        start = time.process_time()
        call()
        costs.append(time.process_time() - start)
    return min(costs)


def excess(cell: Cell, cells: Sequence[Cell]) -> float:
    """The cell's cost over what its neighbours suggest, by RULE; 1 where it has none."""
    usual = {other.case: other.per_row for other in cells if other.axis == USUAL}
    others = [other for other in cells if other.axis == cell.axis and other.case != cell.case]
    if cell.worth and cell.axis != USUAL:
        return cell.per_row / (usual[cell.case] * max(cell.worth, 1))
    if not others:
        return 1
    if cell.axis == USUAL:
        return cell.per_row / median(other.per_row for other in others)
    if cell.small_steps:
        fixed = median(max(other.cpu - usual[other.case] * other.rows, 0) / other.steps for other in others)
        return cell.cpu / (usual[cell.case] * cell.rows + fixed * cell.steps)
    factor = median(other.per_row / usual[other.case] for other in others)
    return cell.per_row / (usual[cell.case] * max(factor, 1))


def print_cells(title: str, cells: Sequence[Cell]) -> list[Cell]:
    """Prints the table, and returns its marked cells."""
    cases, axes = dict.fromkeys(cell.case for cell in cells), dict.fromkeys(cell.axis for cell in cells)
    shown, marked = {}, []
    for cell in cells:
        text = f"{_duration(cell.per_row)} ({_duration(cell.cpu / cell.steps)})"
        if (factor := excess(cell, cells)) > LIMIT:
            text += f" !{factor:.1f}x"
            marked.append(cell)
        shown[cell.case, cell.axis] = text
    if len(axes) > len(cases):
        print_table(title, ("", *cases), ((axis, *(shown.get((case, axis), "") for case in cases)) for axis in axes))
    else:
        print_table(title, ("", *axes), ((case, *(shown.get((case, axis), "") for axis in axes)) for case in cases))
    return marked


def _duration(seconds: float) -> str:
    unit, scale = next((pair for pair in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)) if seconds >= pair[1]), ("ns", 1e-9))
    return f"{seconds / scale:.3g} {unit}"
