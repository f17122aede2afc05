"""Updates a metric's series row by row, expiring and capping them in time order."""

from stream_dm.columns import Array
from stream_dm.jit import kernel
from stream_dm.operators.alert.recency import NEXT, RECENT, SEEN, STATUS, UNLISTED, append, deadline, unlink

LISTED = 1
FOREVER = -1

# The counts that are carried from step to step.
SERIES, OVERFLOW = range(2)


@kernel
def update(
    table: Array,
    cells: Array,
    counts: Array,
    rows: tuple[Array, Array, Array],
    until: int,
    settings: tuple[bool, Array, int, int],
    dropped: Array,
) -> int:
    """Returns how many entries were written to `dropped`: those that expired or found no room.

    A series' first cell is its value or sum, and the others are a histogram's buckets.
    """
    entries, places, values = rows
    sums, bounds, lifetime, max_series = settings
    count = 0
    for row in range(len(entries) + 1):
        time = places[row] if row < len(entries) else until
        while lifetime != FOREVER and deadline(table, RECENT, lifetime) < time:
            entry = table[RECENT, NEXT]
            unlink(table, entry)
            table[entry, STATUS] = UNLISTED
            counts[SERIES] -= 1
            dropped[count] = entry
            count += 1
        if row == len(entries):
            break
        entry, value = entries[row], values[row]
        if table[entry, STATUS] == LISTED:
            unlink(table, entry)
        elif counts[SERIES] < max_series:
            table[entry, STATUS] = LISTED
            counts[SERIES] += 1
            for cell in range(cells.shape[1]):
                cells[entry, cell] = 0.0
        else:
            counts[OVERFLOW] += 1
            dropped[count] = entry
            count += 1
            continue
        append(table, RECENT, entry)
        table[entry, SEEN] = time
        cells[entry, 0] = cells[entry, 0] + value if sums else value
        if len(bounds):
            bucket = 1
            for bound in bounds:
                bucket += value > bound
            cells[entry, bucket] += 1.0
    return count
