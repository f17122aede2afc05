"""Several views of one stream of readings, each calibrated against its own past.

A view is a measure of strangeness. An instant view depends on one reading. A smoothed view changes slowly, so it
is learned with a delay: otherwise a fault that builds up would only ever be compared with its own beginning.
"""

import math

from stream_dm.columns import Array
from stream_dm.jit import inline, kernel
from stream_dm.models.outliers.tail import (
    ENOUGH,
    LADDER_CELLS,
    SEEN,
    add_to_ladder,
    chance,
    highest,
    surprise_of,
)

# A panel of views: a count, a ladder for each view, then for each smoothed view a ring of values that wait.
_DELAY = 16
# A suspect instant value raises a ladder's top by this factor at most: a glitch hides nothing, a habit is learned.
_GROWTH, _SUSPECT = 1.2, 10.0


def panel_cells(spans: tuple[float, ...]) -> int:
    return 1 + len(spans) * LADDER_CELLS + _DELAY * sum(span > 1 for span in spans)


@inline
def ladder_of(view: int) -> slice:
    return slice(1 + view * LADDER_CELLS, 1 + (view + 1) * LADDER_CELLS)


@kernel
def weigh_views(panel: Array, spans: Array, values: Array, surprises: Array) -> None:
    """A view that is NaN, or too new, has no surprise. `spans` are as for `chance`."""
    for view in range(len(spans)):
        ladder, surprises[view] = panel[ladder_of(view)], 0.0
        if ladder[SEEN] >= ENOUGH and values[view] > 0:
            surprises[view] = surprise_of(chance(ladder, values[view], spans[view]))


@kernel
def learn_views(panel: Array, spans: Array, values: Array, surprises: Array) -> None:
    rows, ring = int(panel[0]), 1 + len(spans) * LADDER_CELLS
    for view in range(len(spans)):
        ladder, value = panel[ladder_of(view)], values[view]
        if spans[view] > 1:
            # A slow view keeps one value in several, and learns it that many times.
            stride = max(int(spans[view]) // 4, 2)
            cell = ring + rows // stride % _DELAY
            due = panel[cell] if rows >= stride * _DELAY else math.nan
            if (rows + 1) % stride == 0:
                panel[cell] = value
            value, ring = due, ring + _DELAY
        elif surprises[view] > _SUSPECT and highest(ladder) > 0:
            value = min(value, _GROWTH * highest(ladder))
        if value == value:
            add_to_ladder(ladder, value)
    panel[0] += 1


@inline
def evidence(surprises: Array) -> tuple[float, float]:
    """The length of the surprises as a vector, which rewards views that agree, and the largest."""
    squares, largest = 0.0, 0.0
    for surprise in surprises:
        squares += surprise * surprise
        largest = max(largest, surprise)
    return math.sqrt(squares), largest


@inline
def smooth(cells: Array, at: int, value: float, rows: float) -> float:
    """Moves a running mean of about that many rows, and gives it. NaN leaves it as it is, and gives NaN."""
    if value != value:
        return math.nan
    # Adding and taking away a small number flushes subnormal numbers, which are very slow.
    cells[at] = cells[at] + (value - cells[at]) / rows + 1e-70 - 1e-70
    return float(cells[at])
