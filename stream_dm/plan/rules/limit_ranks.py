"""Turns a condition on a rank into the N of a top-N, so that the other rows are never copied."""

import re
from collections.abc import Sequence
from dataclasses import replace

from stream_dm.plan.expressions import Column, Expression
from stream_dm.plan.logical.base import Logical, Roots, readers, rewrite
from stream_dm.plan.logical.order import Rank
from stream_dm.plan.logical.scalar import Filter

# Each way to keep the first ranks, and how far its number is past the last of them.
_FORMS = {r"\0 <= (\d+)": 0, r"\0 < (\d+)": 1, r"\0 = (1)": 0, r"\0 BETWEEN [01] AND (\d+)": 0, r"(\d+) >= \0": 0}


def limit_ranks(roots: Roots) -> Roots:
    read_by = readers(roots)

    def limit(node: Logical, inputs: Sequence[Logical]) -> Logical:
        if not (isinstance(node, Filter) and isinstance(rank := inputs[0], Rank) and len(read_by[node.inputs[0]]) == 1):
            return node.over(*inputs)
        limits = {condition: _limit(condition, rank.output) for condition in node.conditions}
        rank = replace(rank, limit=min(filter(None, limits.values()), default=None))
        others = tuple(condition for condition, most in limits.items() if not most)
        return replace(node, inputs=(rank,), conditions=others) if others else rank

    return rewrite(roots, limit)


def _limit(condition: Expression, rank: Column) -> int:
    """0 for any other condition."""
    if condition.columns != (rank,):
        return 0
    text = "".join("\0" if isinstance(part, Column) else part for part in condition.parts)
    found = (int(match[1]) - past for form, past in _FORMS.items() if (match := re.fullmatch(form, text)))
    return min(max(next(found, 0), 0), 2**62)
