"""The life of an alert's keys: rows and timers, taken in time order.

A timer runs once time is past its deadline, so a row exactly at the deadline is still in time.
"""

from stream_dm.columns import Array
from stream_dm.jit import inline, kernel
from stream_dm.operators.alert.recency import (
    NEXT,
    OWN,
    RECENT,
    SEEN,
    SILENT,
    STATUS,
    UNLISTED,
    append,
    deadline,
    unlink,
)
from stream_dm.operators.base import END

# An entry's own columns: when its run of rows began, and the number of its latest row.
SINCE, LATEST = OWN, OWN + 1
WATCHED, FIRING = 1, 2

# The columns of an event, and its kinds. A key that lapses is forgotten without having fired.
ENTRY, KIND, TIME, ROW = range(4)
FIRED, RESOLVED, LAPSED = range(3)

NEVER = -1

# A step's entries and places, and the number of its first row.
Rows = tuple[Array, Array, int]


@inline
def _record(events: Array, count: int, table: Array, entry: int, kind: int, time: int) -> int:
    events[count, ENTRY] = entry
    events[count, KIND] = kind
    events[count, TIME] = time
    events[count, ROW] = table[entry, LATEST]
    return count + 1


@kernel
def watch_presence(table: Array, rows: Rows, until: int, silence: int, hold: int, events: Array) -> tuple[int, int]:
    """Fires keys that have rows. Returns the number of events and the change in the number of firing keys."""
    entries, places, first = rows
    count = change = 0
    for row in range(len(entries) + 1):
        time = places[row] if row < len(entries) else until
        while deadline(table, RECENT, silence) < time:
            entry = table[RECENT, NEXT]
            due = table[entry, SEEN] + silence
            fired = table[entry, STATUS] == FIRING
            count = _record(events, count, table, entry, RESOLVED if fired else LAPSED, due)
            change -= fired
            unlink(table, entry)
            table[entry, STATUS] = UNLISTED
        if row == len(entries):
            break
        entry = entries[row]
        if table[entry, STATUS] == UNLISTED:
            table[entry, STATUS] = WATCHED
            table[entry, SINCE] = time
        else:
            unlink(table, entry)
        append(table, RECENT, entry)
        table[entry, SEEN] = time
        table[entry, LATEST] = first + row
        if table[entry, STATUS] == WATCHED and time - table[entry, SINCE] >= hold:
            table[entry, STATUS] = FIRING
            count = _record(events, count, table, entry, FIRED, time)
            change += 1
    return count, change


@kernel
def watch_absence(table: Array, rows: Rows, until: int, silence: int, expire: int, events: Array) -> tuple[int, int]:
    """Fires keys that have stopped having rows. Returns what `watch_presence` does."""
    entries, places, first = rows
    count = change = 0
    for row in range(len(entries) + 1):
        time = places[row] if row < len(entries) else until
        while True:
            fire_at = deadline(table, RECENT, silence)
            forget_at = END if expire == NEVER else deadline(table, SILENT, silence + expire)
            if min(fire_at, forget_at) >= time:
                break
            fires = fire_at < forget_at
            entry = table[RECENT if fires else SILENT, NEXT]
            unlink(table, entry)
            if fires:
                append(table, SILENT, entry)
            table[entry, STATUS] = FIRING if fires else UNLISTED
            count = _record(events, count, table, entry, FIRED if fires else RESOLVED, min(fire_at, forget_at))
            change += 1 if fires else -1
        if row == len(entries):
            break
        entry = entries[row]
        table[entry, LATEST] = first + row
        if table[entry, STATUS] == FIRING:
            # A backlog can be older than the timer that ran during the outage.
            count = _record(events, count, table, entry, RESOLVED, max(time, table[entry, SEEN] + silence))
            change -= 1
        if table[entry, STATUS] != UNLISTED:
            unlink(table, entry)
        append(table, RECENT, entry)
        table[entry, STATUS] = WATCHED
        table[entry, SEEN] = time
    return count, change
