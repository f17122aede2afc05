"""A hash table inside a block. It grows to a limit, and then a new key takes the place of a little-used one.

The table is three cells of the block's header; each of its records is a key, a count of uses, and values.
"""

from stream_dm.columns import Array
from stream_dm.jit import inline, kernel
from stream_dm.models.blocks import allocate

TABLE_CELLS = 3
_RECORDS, _CAPACITY, _COUNT = range(TABLE_CELLS)
KEY, USES, VALUES = range(3)

MAX_RECORDS = 1 << 17
_PROBES = 24


@inline
def find_record(state: Array, table: int, width: int, key: int) -> int:
    """The offset of a key's record, or 0."""
    records, capacity = int(state[table + _RECORDS]), int(state[table + _CAPACITY])
    for probe in range(min(capacity, _PROBES)):
        at = records + ((key + probe) & (capacity - 1)) * width
        if state[at + KEY] == key + 1:
            return at
        if state[at + KEY] == 0:
            break
    return 0


@inline
def table_growth(state: Array, table: int, width: int, keys: int) -> int:
    """The cells that `widen_table` would allocate."""
    if len(state) == 0:
        return _capacity_for(keys) * width
    capacity = state[table + _CAPACITY]
    needed = int(state[table + _COUNT]) + keys
    return _capacity_for(needed) * width if capacity < min(2 * needed, MAX_RECORDS) else 0


@inline
def _capacity_for(keys: int) -> int:
    capacity = 4
    while capacity < min(2 * keys, MAX_RECORDS):
        capacity *= 2
    return capacity


@kernel
def widen_table(state: Array, table: int, width: int, keys: int, header: int) -> None:
    """Makes room for this many new keys."""
    cells = table_growth(state, table, width, keys)
    if cells == 0:
        return
    old, capacity = int(state[table + _RECORDS]), int(state[table + _CAPACITY])
    state[table + _RECORDS] = allocate(state, cells, header)
    state[table + _CAPACITY] = cells // width
    state[table + _COUNT] = 0
    for at in range(old, old + capacity * width, width):
        if state[at + KEY]:
            moved = claim_record(state, table, width, int(state[at + KEY]) - 1)
            for cell in range(width):
                state[moved + cell] = state[at + cell]


@kernel
def claim_record(state: Array, table: int, width: int, key: int) -> int:
    """The offset of a key's record, which is all zeros but for the key if it is new."""
    records, capacity = int(state[table + _RECORDS]), int(state[table + _CAPACITY])
    chosen = 0
    for probe in range(min(capacity, _PROBES)):
        at = records + ((key + probe) & (capacity - 1)) * width
        if state[at + KEY] == key + 1:
            return at
        if state[at + KEY] == 0:
            state[table + _COUNT] += 1
            chosen = at
            break
        if chosen == 0 or state[at + USES] < state[chosen + USES]:
            chosen = at
    for cell in range(width):
        state[chosen + cell] = 0
    state[chosen + KEY] = key + 1
    return chosen
