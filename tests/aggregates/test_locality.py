import numpy as np
import pytest

from stream_dm.aggregates.base import ADD, EMIT, REMOVE
from stream_dm.aggregates.locality import run_by_cell
from tests.aggregates.programs import build, program


@pytest.mark.parametrize(("name", "distinct"), [("median", False), ("count", True)])
def test_large_frames_give_their_results_in_row_order(name, distinct):
    keys, length, step = 300, 100, 20_000
    random = np.random.default_rng(0)
    cells, numbers = random.integers(keys, size=3 * step), random.integers(10**6, size=3 * step)
    aggregate, prepared = build(name, [numbers], distinct=distinct, sliding=True)
    frames, steps, expected, results = [[] for _ in range(keys)], [], [], []
    for row, cell in enumerate(cells.tolist()):
        frame = frames[cell]
        frame.append(row)
        steps.append((ADD, cell, row))
        if len(frame) > length:
            steps.append((REMOVE, cell, frame.pop(0)))
        steps.append((EMIT, cell, row))
        if row % 7 == 0:
            expected.append(len(set(numbers[frame])) if distinct else np.median(numbers[frame]))
        if (row + 1) % step == 0:
            results += run_by_cell(aggregate, program(*steps), prepared, keys).to_pylist()
            steps = []
    assert aggregate.state_bytes() > 1 << 20
    assert results[::7] == expected
