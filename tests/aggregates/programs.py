"""Ways to drive an aggregate as windows and frames do."""

import numpy as np
import pyarrow as pa

from stream_dm.aggregates.base import ADD, CLEAR, EMIT, MERGE, REMOVE
from stream_dm.aggregates.registry import make_aggregate


def program(*steps):
    return np.array(steps, np.int32).reshape(-1, 3)


def each_row(operation, cells, rows):
    return np.column_stack(np.broadcast_arrays(operation, cells, rows)).astype(np.int32)


def build(name, columns, constants=(), distinct=False, sliding=False, keep=None):
    """The aggregate and its prepared input."""
    columns = [column if isinstance(column, pa.Array) else pa.array(column) for column in columns]
    aggregate = make_aggregate(name, [column.type for column in columns], constants, distinct, sliding)
    return aggregate, aggregate.prepare(columns, np.ones(len(columns[0]), bool) if keep is None else keep)


def over_all(name, columns, constants=(), distinct=False, slices=1):
    """The result of one window that is merged from `slices` consecutive slices."""
    aggregate, prepared = build(name, columns, constants, distinct)
    rows = np.arange(len(prepared))
    adds = each_row(ADD, rows * slices // max(len(rows), 1), rows)
    steps = np.concatenate([adds, each_row(MERGE, 0, np.arange(1, slices)), program((EMIT, 0, -1))])
    return aggregate.run(steps, prepared, slices)[0].as_py()


def over_frames(name, columns, length, constants=(), distinct=False, keep=None):
    """Each row's result over the last `length` rows, or over all so far when that is None."""
    aggregate, prepared = build(name, columns, constants, distinct, length is not None, keep)
    steps = []
    for row in range(len(prepared)):
        steps.append((ADD, 0, row))
        if length is not None and row >= length:
            steps.append((REMOVE, 0, row - length))
        steps.append((EMIT, 0, row))
    return aggregate.run(program(*steps), prepared, 1).to_pylist()


def random_program(random, rows, sliding, length=900, cells=4):
    """A program, and for each EMIT the rows that its cell holds and the current row."""
    held, steps, emitted = [[] for _ in range(cells)], [], []
    for step in range(length):
        cell, row, other = random.randrange(cells), random.randrange(rows), random.randrange(cells)
        draw = random.random()
        shrinking = sliding and step % 450 > 280
        if draw < 0.2:
            steps.append((EMIT, cell, row))
            emitted.append((list(held[cell]), row))
        elif draw < (0.205 if sliding else 0.24):
            steps.append((CLEAR, cell, -1))
            held[cell] = []
        elif sliding and held[cell] and draw < (0.95 if shrinking else 0.35):
            steps.append((REMOVE, cell, held[cell].pop(0)))
        elif not sliding and draw < 0.32 and other != cell and len(held[cell] + held[other]) < 150:
            steps.append((MERGE, cell, other))
            held[cell] += held[other]
        else:
            steps.append((ADD, cell, row))
            held[cell].append(row)
    return program(*steps), emitted
