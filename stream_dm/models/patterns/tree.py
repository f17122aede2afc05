"""A key's patterns as a prefix tree in one run of words.

The run starts with the number of items in the window and an (item, count) pair for each. Families follow, the
root first. A family holds the frequent patterns that add one item to the same prefix, in the order of those
items' values: its size, the size of its border, its members, and its border. The border is the count of every
candidate that joins two members, frequent or not, so that a slide can update it without the window.
"""

from stream_dm.columns import Array
from stream_dm.jit import inline, kernel
from stream_dm.models.patterns.arena import HEAD, TAIL, Arena

BORDER, MEMBERS = 1, 2

# A member. COUNT is an upper bound, and MISSED of it were not seen: that is 0 but in lossy counting.
# CHILDREN is where its own family starts, or 0. NOTE belongs to the pass that is running.
ITEM, COUNT, MISSED, CHILDREN, NOTE = range(5)
WIDTH = 5


@inline
def root(tree: Array) -> int:
    return int(1 + 2 * tree[0])


@inline
def member(family: int, index: int) -> int:
    return family + MEMBERS + WIDTH * index


@inline
def border(tree: Array, family: int) -> int:
    return member(family, tree[family])


@inline
def cell(size: int, row: int, column: int, ordered: bool) -> int:
    """Where a border holds the join of two members: in a square for sequences, in a triangle for sets."""
    return row * size + column if ordered else row * (2 * size - row - 3) // 2 + column - 1


@inline
def next_pattern(tree: Array, path: Array, length: int) -> int:
    """Moves to the next pattern in dictionary order and returns its length, or 0 after the last.

    `path[d]` is the member at depth d and the end of its family. Start with a length of 0.
    """
    family = tree[path[length - 1, 0] + CHILDREN] if length else root(tree)
    if family and tree[family]:
        path[length, 0], path[length, 1] = member(family, 0), border(tree, family)
        return length + 1
    while length:
        path[length - 1, 0] += WIDTH
        if path[length - 1, 0] < path[length - 1, 1]:
            break
        length -= 1
    return length


@kernel
def find_subset(tree: Array, rank: Array, path: Array, positions: int) -> int:
    """The member for the part of the path's itemset whose positions are set in a mask."""
    depth = 0
    while positions & 1:
        depth += 1
        positions >>= 1
    found = path[depth - 1, 0] if depth else 0
    while positions:
        if positions & 1:
            wanted = rank[tree[path[depth, 0] + ITEM]]
            if found:
                family = tree[found + CHILDREN]
                low, high = 0, tree[family] - 1
                while low < high:
                    middle = (low + high) // 2
                    if rank[tree[member(family, middle) + ITEM]] < wanted:
                        low = middle + 1
                    else:
                        high = middle
                found = member(family, low)
            else:
                found = member(root(tree), wanted - 1)
        depth += 1
        positions >>= 1
    return int(found)


@kernel
def renumber_trees(trees: Arena, numbers: Array, used: Array) -> None:
    """Marks every item as used, and gives it its new number."""
    data, runs, _ = trees
    for slot in range(len(runs)):
        head, tail = runs[slot, HEAD], runs[slot, TAIL]
        if head == tail:
            continue
        family = head + 1 + 2 * data[head]
        for at in range(head + 1, family, 2):
            used[data[at]] = True
            data[at] = numbers[data[at]]
        while family < tail:
            for at in range(member(family, 0) + ITEM, border(data, family), WIDTH):
                used[data[at]] = True
                data[at] = numbers[data[at]]
            family = border(data, family) + data[family + BORDER]
