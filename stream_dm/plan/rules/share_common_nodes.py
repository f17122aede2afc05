"""Makes one node of those that do the same to the same input. Windows and frames pool their aggregates."""

from collections.abc import Hashable

from stream_dm.plan.logical.base import Logical, Roots, walk


def share_common_nodes(roots: Roots) -> Roots:
    firsts: dict[Hashable, Logical] = {}
    first_of: dict[Logical, Logical] = {}
    merged: dict[Logical, Logical] = {}
    for node in walk(roots):
        likeness = type(node), node.signature, *(first_of[source] for source in node.inputs)
        first = first_of[node] = firsts.setdefault(likeness, node)
        merged[first] = node if first is node else merged[first].merged(node)
    for first, node in merged.items():
        merged[first] = node.over(*(merged[first_of[source]] for source in node.inputs))
    return tuple(merged[first_of[root]] for root in roots)
