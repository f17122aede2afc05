"""Each key's queue of baskets: a run of records, each its length in words, its time and its items."""

from stream_dm.columns import Array
from stream_dm.jit import inline, kernel
from stream_dm.models.patterns.arena import HEAD, TAIL, Arena, copy_words, make_room
from stream_dm.operators.base import BEGINNING

TIME, ITEMS = 1, 2

# A key's ledger. The window is the first HELD records of the queue, which take WORDS words; the records
# behind them have yet to enter. ENTERED counts all that ever did. LATEST is the newest time queued, and
# records up to the time DISORDER may be out of order.
ENTERED, HELD, WORDS, LATEST, DISORDER = range(5)
LEDGER_WIDTH = 5


@kernel
def append(queues: Arena, ledger: Array, slots: Array, times: Array, offsets: Array, items: Array, row: int) -> int:
    """Queues the baskets from `row` on. Returns the row at which room ran out, or the row count."""
    data, runs, _ = queues
    while row < len(slots):
        slot, count = slots[row], offsets[row + 1] - offsets[row]
        if runs[slot, TAIL] == runs[slot, HEAD] and ledger[slot, ENTERED] == 0:
            ledger[slot, LATEST], ledger[slot, DISORDER] = times[row], BEGINNING
        if not make_room(queues, slot, ITEMS + count):
            break
        at = runs[slot, TAIL]
        data[at], data[at + TIME] = ITEMS + count, times[row]
        copy_words(items, offsets[row], data, at + ITEMS, count)
        runs[slot, TAIL] += ITEMS + count
        if times[row] < ledger[slot, LATEST]:
            ledger[slot, DISORDER] = ledger[slot, LATEST]
        else:
            ledger[slot, LATEST] = times[row]
        row += 1
    return row


@inline
def skip(data: Array, at: int, records: int) -> int:
    for _ in range(records):
        at += data[at]
    return at


@kernel
def drop_older(data: Array, head: int, end: int, start: int) -> tuple[int, int]:
    """Drops the records before `start`, wherever they stand. Returns the new head and the rows left."""
    at, to, rows = head, head, 0
    while at < end:
        length = data[at]
        if data[at + TIME] >= start:
            copy_words(data, at, data, to, length)
            to += length
            rows += 1
        at += length
    for i in range(1, to - head + 1):
        data[end - i] = data[to - i]
    return end - (to - head), rows


@kernel
def renumber_baskets(queues: Arena, numbers: Array, used: Array) -> None:
    """Marks every item as used, and gives it its new number."""
    data, runs, _ = queues
    for slot in range(len(runs)):
        record = runs[slot, HEAD]
        while record < runs[slot, TAIL]:
            for at in range(record + ITEMS, record + data[record]):
                used[data[at]] = True
                data[at] = numbers[data[at]]
            record += data[record]
