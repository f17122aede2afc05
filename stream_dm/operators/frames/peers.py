"""EXCLUDE CURRENT ROW in a RANGE frame, where a row still sees the other rows of its key at its place.

A cell gives up only its oldest row, so each peer gets a copy of the cell to which the others are added.
Copies are shared by halving: a block of peers starts from its parent block's cell and adds the sibling block,
which takes n log n additions for n peers.
"""

import numpy as np
import pyarrow as pa

from stream_dm.aggregates.base import ADD, CLEAR, EMIT, MERGE
from stream_dm.columns import Array
from stream_dm.jit import kernel
from stream_dm.operators.frames.keyed import put

SPARE_CELLS = 32


@kernel
def without_each(slots: Array, first: int, stop: int, space: tuple[Array, Array, int], program: Array, at: int) -> int:
    """Emits for and adds the rows of one place, key by key. Returns where the program then ends.

    `next_peer` is zero for every key before and after, and the cells from `spare` on are empty.
    """
    next_peer, scratch, spare = space
    following, peers = scratch[0], scratch[1]
    for row in range(stop - 1, first - 1, -1):
        following[row] = next_peer[slots[row]]
        next_peer[slots[row]] = row + 1
    for row in range(first, stop):
        slot, count = slots[row], 0
        while next_peer[slot]:
            peers[count] = next_peer[slot] - 1
            next_peer[slot] = following[peers[count]]
            count += 1
        levels = 0
        while 1 << levels < count:
            levels += 1
        for peer in range(count):
            cell = slot
            for level in range(levels - 1, -1, -1):
                if peer & ((1 << level) - 1) == 0:
                    at = put(program, at, CLEAR, spare + level, -1)
                    at = put(program, at, MERGE, spare + level, cell)
                    sibling = peer ^ (1 << level)
                    for other in range(sibling, min(count, sibling + (1 << level))):
                        at = put(program, at, ADD, spare + level, peers[other])
                cell = spare + level
            at = put(program, at, EMIT, cell, peers[peer])
        for level in range(levels):
            at = put(program, at, CLEAR, spare + level, -1)
        for peer in range(count):
            at = put(program, at, ADD, slot, peers[peer])
    return at


def in_row_order(results: list[pa.Array], program: Array) -> list[pa.Array]:
    rows = program[program[:, 0] == EMIT, 2]
    order = np.empty_like(rows)
    order[rows] = np.arange(len(rows))
    return [column.take(order) for column in results]
