"""Aggregate calls, as windows and frames hold them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from stream_dm.aggregates.base import Aggregate, AggregateCall
from stream_dm.aggregates.registry import make_aggregate
from stream_dm.plan.expressions import Column, digest


@dataclass(frozen=True)
class Call:
    function: str
    arguments: tuple[Column, ...]
    constants: tuple[object, ...]
    distinct: bool
    where: Column | None

    @property
    def identity(self) -> str:
        arguments = [column.lineage for column in self.arguments]
        return digest(self.function, arguments, self.constants, self.distinct, self.where and self.where.lineage)

    @property
    def reads(self) -> tuple[Column, ...]:
        return (*self.arguments, self.where) if self.where else self.arguments

    def aggregate(self, sliding: bool) -> Aggregate:
        types = [column.type for column in self.arguments]
        return make_aggregate(self.function, types, self.constants, self.distinct, sliding)


def lower_calls(calls: Mapping[Column, Call], names: Mapping[Column, str], sliding: bool) -> Sequence[AggregateCall]:
    return [
        AggregateCall(
            names[output],
            call.aggregate(sliding),
            tuple(names[column] for column in call.arguments),
            names[call.where] if call.where else None,
            call.identity,
        )
        for output, call in calls.items()
    ]
