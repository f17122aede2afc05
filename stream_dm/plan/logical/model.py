"""A miner."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import pyarrow as pa

from stream_dm.models.base import Algorithm, Feature, ModelInput
from stream_dm.operators.base import Operator
from stream_dm.options import Options
from stream_dm.plan.expressions import Column, Time
from stream_dm.plan.logical.base import Logical, names_of
from stream_dm.plan.lowering import Edge, Lowering


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Model(Logical):
    identity: str
    algorithm: Algorithm
    parameters: Options
    features: Mapping[str, Column]
    keys: tuple[Column, ...]
    label: Column | None
    learn_where: Column | None
    time: Time | None
    added: tuple[Column, ...] = ()
    """The algorithm's columns, under the operator's names for them."""
    outputs: frozenset[str] | None = None

    @property
    def carries_input(self) -> bool:
        return not self.algorithm.makes_rows

    @property
    def makes(self) -> Sequence[Column]:
        return self.added if self.carries_input else (*self.keys, *self.added)

    @property
    def reads(self) -> Sequence[Column]:
        optional = (self.label, self.learn_where, self.time.column if self.time else None)
        return [*self.features.values(), *self.keys, *filter(None, optional)]

    def pruned(self, wanted: Collection[Column]) -> Self:
        return replace(self, outputs=frozenset(column.name for column in self.added if column in wanted))

    def describe(self) -> str:
        by = f" by {names_of(self.keys)}" if self.keys else ""
        label = f" label {self.label.name}" if self.label else ""
        return f"Model {self.statement} using {self.algorithm.name}({', '.join(self.features)}){by}{label}"

    def operator(self, schema: pa.Schema, names: Mapping[Column, str]) -> Operator:
        source = ModelInput(
            schema,
            features=tuple(Feature(name, names[column]) for name, column in self.features.items()),
            keys=tuple(names[key] for key in self.keys),
            label=names[self.label] if self.label else None,
            learn_where=names[self.learn_where] if self.learn_where else None,
            time=self.time.named(names) if self.time else None,
            outputs=self.outputs,
        )
        return self.algorithm.build(self.parameters, source)

    def lower(self, lowering: Lowering, edges: Sequence[Edge]) -> Edge:
        added = {column: column.name for column in self.added}
        edge = lowering.settled(self, edges[0], added.values())
        node = lowering.add(self, self.operator(edge.schema, edge.names), [edge], "model", self.identity)
        carried = edge.names if self.carries_input else {key: edge.names[key] for key in self.keys}
        return Edge(node, {**carried, **added})
