"""Counts sequences by following what is left of each list after the earliest match of a prefix.

This is the pseudo-projection of PrefixSpan (Pei and others, 2001).
"""

from typing import NamedTuple

from stream_dm.columns import Array
from stream_dm.jit import inline, kernel
from stream_dm.models.patterns.baskets import ITEMS
from stream_dm.models.patterns.counting import (
    RANKS,
    READY,
    STAMP,
    UNBUILT,
    Tally,
    add_basket,
    clear_totals,
    count_extensions,
    items_in,
    side,
)
from stream_dm.models.patterns.parameters import MAX_LENGTH

_RANK_BOUNDS = 2 * (MAX_LENGTH + 1)


class Projections(NamedTuple):
    """`work` holds the bounds of each level, those of each rank, and the remainders that they point into.

    A remainder is a pair: where it starts and where it ends, which is negative for a list that leaves. Those
    after single items come first, by rank, and then those after each longer part of the path.
    """

    span: Array
    work: Array


@kernel
def _build(span: Array, work: Array, data: Array, tally: Tally) -> None:
    """A counting sort, after which rank r's remainders lie between the bounds r and r + 1."""
    bounds = work[_RANK_BOUNDS : _RANK_BOUNDS + tally.counters[RANKS] + 3]
    for ranked in range(len(bounds)):
        bounds[ranked] = 0
    for placing in (False, True):
        for weight in (-1, 1):
            record, end = side(span, weight)
            while record < end:
                tally.counters[STAMP] += 1
                following = record + data[record]
                for at in range(record + ITEMS, following):
                    ranked = tally.rank[data[at]]
                    if ranked and tally.stamps[ranked] != tally.counters[STAMP]:
                        tally.stamps[ranked] = tally.counters[STAMP]
                        if placing:
                            to = bounds[ranked + 1]
                            work[to], work[to + 1] = at + 1, weight * following
                        bounds[ranked + (1 if placing else 2)] += 2
                record = following
        if not placing:
            bounds[0] = _RANK_BOUNDS + len(bounds)
            for ranked in range(1, len(bounds)):
                bounds[ranked] += bounds[ranked - 1]


@inline
def _skip_to(work: Array, remainder: int, end: int, list_end: int) -> int:
    """Moves on from a remainder that ends before `list_end`, in doubling strides that never pass it."""
    stride = 2
    while remainder + stride < end and abs(work[remainder + stride + 1]) < list_end:
        remainder += stride
        stride *= 2
    return remainder + 2


@kernel
def _narrow(work: Array, data: Array, rank: Array, level: int, ranked: int, to: int) -> int:
    """Writes what a level's remainders hold after their first item of this rank. Returns where that ends."""
    remainder, end = work[2 * level], work[2 * level + 1]
    holder, holders_end = work[_RANK_BOUNDS + ranked], work[_RANK_BOUNDS + ranked + 1]
    # Both are in the order of their lists, so only the lists that hold the item are read.
    while remainder < end and holder < holders_end:
        ours, theirs = abs(work[remainder + 1]), abs(work[holder + 1])
        if ours < theirs:
            remainder = _skip_to(work, remainder, end, theirs)
        elif theirs < ours:
            holder = _skip_to(work, holder, holders_end, ours)
        else:
            for at in range(max(work[remainder], work[holder] - 1), ours):
                if rank[data[at]] == ranked:
                    work[to], work[to + 1] = at + 1, work[remainder + 1]
                    to += 2
                    break
            remainder += 2
            holder += 2
    return to


@count_extensions.of(Projections)
def _count(counter: Projections, data: Array, tally: Tally, depth: int, wanted: Array) -> int:
    span, work = counter
    if span[READY] == UNBUILT:
        # A list of n events has at most n remainders after single items, and one on each of n levels.
        needed = _RANK_BOUNDS + tally.counters[RANKS] + 3 + 4 * items_in(span)
        if needed > len(work):
            return int(needed)
        _build(span, work, data, tally)
        span[READY] = 0
    work[0], work[1] = work[_RANK_BOUNDS + tally.path[0]], work[_RANK_BOUNDS + tally.path[0] + 1]
    for level in range(max(span[READY], 1), depth + 1):
        to = work[2 * level - 1] if level > 1 else work[_RANK_BOUNDS + tally.counters[RANKS] + 1]
        work[2 * level] = to
        work[2 * level + 1] = _narrow(work, data, tally.rank, level - 1, tally.path[level], to)
    span[READY] = depth + 1
    clear_totals(tally, wanted)
    for remainder in range(work[2 * depth], work[2 * depth + 1], 2):
        end = work[remainder + 1]
        add_basket(data, work[remainder], abs(end), 1 if end > 0 else -1, tally)
    return 0
