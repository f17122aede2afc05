"""Moves conditions towards the streams, past the nodes that let them by.

Models, frames and windows do not, as their state would then depend on who reads them. Nor does a node that has
other readers.
"""

from collections.abc import Sequence
from dataclasses import replace

from stream_dm.plan.logical.base import Logical, Roots, readers, rewrite
from stream_dm.plan.logical.scalar import Filter


def push_down_filters(roots: Roots) -> Roots:
    read_by = readers(roots)
    shared: set[Logical] = set()

    def push(node: Logical, inputs: Sequence[Logical]) -> Logical:
        new = node.over(*inputs)
        if isinstance(new, Filter):
            new = _sunk(new, shared)
        if len(read_by[node]) > 1:
            shared.add(new)
        return new

    return rewrite(roots, push)


def _sunk(node: Filter, shared: set[Logical]) -> Logical:
    below, conditions = node.inputs[0], node.conditions
    passed = []
    while below not in shared and below.filters_pass:
        # A condition may guard those after it, so none overtakes another.
        known = [below.inputs[0].columns.issuperset(condition.columns) for condition in conditions]
        moving = [*known, False].index(False)
        if not moving:
            break
        passed.append((below, conditions[moving:]))
        below, conditions = below.inputs[0], conditions[:moving]
    if isinstance(below, Filter) and below not in shared:
        conditions = tuple(dict.fromkeys((*below.conditions, *conditions)))
        below = below.inputs[0]
    result: Logical = replace(node, inputs=(below,), conditions=conditions)
    for above, staying in reversed(passed):
        result = above.over(result, *above.inputs[1:])
        if staying:
            result = replace(node, inputs=(result,), conditions=staying)
    return result
