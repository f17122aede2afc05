"""Drops the fields, expressions, aggregates and model outputs that nothing reads."""

from stream_dm.plan.logical.base import Roots, narrowed


def prune_columns(roots: Roots) -> Roots:
    return narrowed(roots, lambda node, wanted: node.pruned(wanted))
