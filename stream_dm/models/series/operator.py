"""The forecaster's row loop. With many keys it would mostly wait for memory, so it reads ahead."""

import numpy as np
import pyarrow as pa

from stream_dm.columns import Array
from stream_dm.jit import Method, kernel
from stream_dm.models.blocks import Blocks, Store, reserve, span
from stream_dm.models.keyed import nullable
from stream_dm.models.rowwise import RowwiseModel, cells, observe

next_cell = Method("next_cell")
"""(model, state, time) -> a cell past the block's head that `observe` is likely to read for a row at that time."""

_AHEAD = 32
_HEAD_CELLS, _LINE_CELLS = 57, 8


class ReadAheadModel(RowwiseModel):
    def observed(self, blocks: Blocks, keys: int, slots: Array, x: Array, times: Array, learn: Array) -> list[pa.Array]:
        # The last row takes the sum of what was read ahead, so that the compiler keeps those reads.
        out, done = np.full((len(slots) + 1, len(self._types)), np.nan), 0
        while done < len(slots):
            done = _run(self._model, blocks.store(keys), slots, x, times, learn, out, done)
        return [nullable(column, kind) for column, kind in zip(out[:-1].T, self._types, strict=True)]


@kernel
def _run(model: object, store: Store, slots: Array, x: Array, times: Array, learn: Array, out: Array, done: int) -> int:
    for first in range(done, len(slots), _AHEAD):
        stop = min(first + _AHEAD, len(slots))
        out[-1, 0] = _read_ahead(model, store, slots[first:stop], times[first:stop])
        for row in range(first, stop):
            if not reserve(store, slots[row], cells(model, store.memory[span(store, slots[row])])):
                return row
            observe(model, store.memory[span(store, slots[row])], x[row], times[row], learn[row], out[row])
    return len(slots)


@kernel
def _read_ahead(model: object, store: Store, slots: Array, times: Array) -> float:
    """These reads do not depend on each other, so the processor waits for them all at once."""
    total = 0.0
    for slot in slots:
        start, last = store.starts[slot], store.sizes[slot] - 1
        for cell in range(0, _HEAD_CELLS if last >= 0 else 0, _LINE_CELLS):
            total += store.memory[start + min(cell, last)]
    for index in range(len(slots)):
        state = store.memory[span(store, slots[index])]
        if len(state):
            cell = next_cell(model, state, times[index])
            total += state[min(cell, len(state) - 1)] + state[min(cell + _LINE_CELLS - 1, len(state) - 1)]
    return total
