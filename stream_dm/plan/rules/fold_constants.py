"""Settles the conditions that are the same for every row.

Constant parts of other expressions are folded by DuckDB when it prepares them.
"""

from collections.abc import Sequence
from dataclasses import replace

from stream_dm.plan.expressions import Column, Expression
from stream_dm.plan.logical.base import Logical, Roots, rewrite
from stream_dm.plan.logical.scalar import Compute, Filter
from stream_dm.plan.probe import ProbeFailure, value_of


def fold_constants(roots: Roots) -> Roots:
    constants: dict[Column, Expression] = {}

    def fold(node: Logical, inputs: Sequence[Logical]) -> Logical:
        if isinstance(node, Compute):
            constants.update((e.output, e) for e in node.expressions if not e.columns)
        if not isinstance(node, Filter):
            return node.over(*inputs)
        conditions = tuple(c for c in node.conditions if not _always_holds(c.inlined(constants)))
        return replace(node, inputs=tuple(inputs), conditions=conditions) if conditions else inputs[0]

    return rewrite(roots, fold)


def _always_holds(condition: Expression) -> bool:
    try:
        return not condition.columns and value_of(condition.parts).as_py() is True
    except ProbeFailure:
        return False
