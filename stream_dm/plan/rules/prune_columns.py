"""Drops the fields, expressions, aggregates and model outputs that nothing reads."""

from collections import defaultdict
from collections.abc import Sequence

from stream_dm.plan.expressions import Column
from stream_dm.plan.logical.base import Logical, Roots, rewrite, walk


def prune_columns(roots: Roots) -> Roots:
    wanted: defaultdict[Logical, set[Column]] = defaultdict(set)
    pruned: dict[Logical, Logical | None] = {}
    for node in reversed(walk(roots)):
        kept = pruned[node] = node.pruned(wanted[node])
        for side, source in enumerate(node.inputs):
            wanted[source] |= (kept.needs(wanted[node], side) if kept else wanted[node]) & source.columns

    def prune(node: Logical, inputs: Sequence[Logical]) -> Logical:
        kept = pruned[node]
        return kept.over(*inputs) if kept else inputs[0]

    return rewrite(roots, prune)
