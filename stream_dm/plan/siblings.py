"""Gives the Projects that read the same rows one DuckDB call between them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from stream_dm.operators.project import Evaluation, Project
from stream_dm.plan.physical import Node, Stream


def fuse_siblings(nodes: Sequence[Node]) -> tuple[list[Node], dict[Node | Stream, Node]]:
    """The new nodes in order, and which of them stands for each old one."""
    siblings: defaultdict[Node | Stream, dict[Node, Project]] = defaultdict(dict)
    for node in nodes:
        if isinstance(node.operator, Project) and node.operator.computes:
            siblings[node.inputs[0]][node] = node.operator
    ordered: list[Node] = []
    new: dict[Node | Stream, Node] = {}
    evaluations: dict[Node | Stream, Node] = {}
    for node in nodes:
        source, inputs = node.inputs[0], tuple(new.get(source, source) for source in node.inputs)
        if len(siblings[source]) > 1 and node in siblings[source]:
            if source not in evaluations:
                schema = source.schema
                evaluation = Evaluation(schema, list(siblings[source].values()))
                detail = f"Evaluate the expressions of {len(siblings[source])} projections"
                evaluations[source] = Node(evaluation, inputs, node.statement, "evaluate", detail=detail)
                ordered.append(evaluations[source])
            inputs = (evaluations[source],)
        new[node] = replace(node, inputs=inputs)
        ordered.append(new[node])
    return ordered, new
