"""Several views of one stream of readings, each calibrated against its own past.

A view is a measure of strangeness. An instant view depends on one reading. A smoothed view changes slowly, so it
is learned with a delay: otherwise a fault that builds up would only ever be compared with its own beginning.
"""

import math

from stream_dm.columns import Array
from stream_dm.jit import inline, kernel
from stream_dm.models.outliers.tail import (
    CLEAR,
    ENOUGH,
    LADDER_CELLS,
    SEEN,
    add_to_ladder,
    chance,
    highest,
    surprise_of,
)

# A panel of views: a count, a ladder for each view, then a ring of values that wait. Smoothed views come last.
_DELAY = 16
# A clear outlier raises a ladder's top by this factor at most, so one glitch hides nothing and a habit is learned.
_GROWTH = 1.5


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
    smoothed = 0
    for span in spans:
        smoothed += span > 1
    waiting = 1 + len(spans) * LADDER_CELLS + int(panel[0]) % _DELAY * smoothed
    for view in range(len(spans)):
        ladder, value = panel[ladder_of(view)], values[view]
        if surprises[view] > CLEAR and highest(ladder) > 0:
            value = min(value, _GROWTH * highest(ladder))
        if spans[view] > 1:
            value, panel[waiting] = panel[waiting] if panel[0] >= _DELAY else math.nan, value
            waiting += 1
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
