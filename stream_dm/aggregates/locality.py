"""Runs a frame's program cell by cell, so that a large cell is fetched into the cache once and not for each row."""

import numpy as np
import pyarrow as pa

from stream_dm.aggregates.base import EMIT, MERGE, Aggregate
from stream_dm.columns import Array

# Sorting pays when the cells are large, do not fit in the cache together, and are each visited often.
_LARGE_CELL, _CACHED_BYTES, _MANY_VISITS = 2 << 10, 1 << 20, 16


def run_by_cell(aggregate: Aggregate, program: Array, prepared: pa.Array, cells: int) -> pa.Array:
    """Gives what `aggregate.run` does."""
    if (
        len(program) < _MANY_VISITS * cells
        or aggregate.state_bytes() < max(_CACHED_BYTES, _LARGE_CELL * cells)
        # Putting lists back in order costs as much as was saved.
        or pa.types.is_nested(aggregate.result_type)
        # Only a MERGE ties one cell to another.
        or (program[:, 0] == MERGE).any()
    ):
        return aggregate.run(program, prepared, cells)
    # Narrow integers sort in linear time.
    owners = program[:, 1].astype(np.min_scalar_type(cells))
    results = aggregate.run(program.take(np.argsort(owners, kind="stable"), axis=0), prepared, cells)
    positions = np.empty(len(results), np.int64)
    positions[np.argsort(owners[program[:, 0] == EMIT], kind="stable")] = np.arange(len(results))
    return results.take(positions)
