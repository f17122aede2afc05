"""One worker's part of a stage."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from stream_dm.columns import Array
from stream_dm.operators.base import Batch, Operator, Reject, Times
from stream_dm.plan.physical import Keying, Node, Plan, Stream
from stream_dm.spread.glimpses import glimpse_of
from stream_dm.spread.order import Ties, merged, taken
from stream_dm.spread.parents import step_with_parents
from stream_dm.spread.ranges import Range, dealt
from stream_dm.spread.shards import Sharded
from stream_dm.spread.stages import Stage, stages_of

RunNode: TypeAlias = Callable[[Node, list[Batch]], Batch]
Rows: TypeAlias = tuple[Batch, Ties | None]
"""Without ties where no other worker has rows of that edge."""


class Route(NamedTuple):
    """An edge that crosses into a stage."""

    source: int
    """The position of what gives the rows, among the plan's streams and then its nodes."""
    keys: tuple[str, ...]
    """The columns by which they are dealt. Without any, every receiver gets all."""


@dataclass(frozen=True)
class Parcel:
    """What one share sends another in one step."""

    loads: dict[Route, Rows]
    glimpses: dict[int, Batch]
    """For windows, by their position: the newest of all the sender's rows."""

    @property
    def nbytes(self) -> int:
        parts = [*self.loads.values(), *((glimpse, None) for glimpse in self.glimpses.values())]
        return sum(
            batch.rows.nbytes + batch.places.nbytes + batch.origins.nbytes + (ties.nbytes if ties else 0)
            for batch, ties in parts
        )


class Share:
    """`plan` is `sharded(plan, index, workers)` where the stage is keyed. `index` is 0 where it runs once."""

    def __init__(self, plan: Plan, stage: Stage, index: int, workers: int) -> None:
        stages = stages_of(plan)
        self.stage, self.index = stages[stage.number], index
        self.outputs: dict[str, Batch] = {}
        """In the driver's stage, the last step's rows for each destination."""
        self._sources: list[Node | Stream] = [*plan.streams, *plan.nodes]
        self._positions = {source: position for position, source in enumerate(self._sources)}
        self._alone = self.stage.width(workers) == 1
        self._ranges = tuple(Range.of_worker(worker, workers) for worker in range(workers))
        own = {*self.stage.nodes, *(() if stage.number else plan.streams)}
        ends = {end.name: Route(self._positions[end.input], ()) for end in plan.destinations}
        self._ends = ends if self.stage.placement == "driver" else {}
        self._inputs = {
            node: [Route(r.source, ()) if self._sources[r.source] in own else r for r in self._routes(node, self.stage)]
            for node in self.stage.nodes
        }
        self._shipments = []
        for later in stages[stage.number + 1 :]:
            if stage.number in later.inputs:
                routes = [route for node in later.nodes for route in self._routes(node, later)]
                routes += ends.values() if later.placement == "driver" else ()
                windows = [node for node in later.nodes if _by_time(node) and node.inputs[0] in own and workers > 1]
                sent = [route for route in dict.fromkeys(routes) if self._sources[route.source] in own]
                self._shipments.append(_Shipment(later.number, later.width(workers), sent, windows))

    def step(self, parcels: Iterable[Parcel], run_node: RunNode) -> dict[int, list[Parcel]]:
        """Takes what all shares of the input stages sent it. Gives, by stage, a parcel for each of its shares."""
        loads: defaultdict[Route, list[Rows]] = defaultdict(list)
        glimpses: defaultdict[int, list[Batch]] = defaultdict(list)
        for parcel in parcels:
            for route, load in parcel.loads.items():
                loads[route].append(load)
            for position, glimpse in parcel.glimpses.items():
                glimpses[position].append(glimpse)
        for node in self.stage.nodes:
            if _by_time(node) and self.stage.placement == "keyed" and not self._alone:
                assert isinstance(node.operator, Sharded)
                node.operator.glimpses = glimpses[self._positions[node]]
        return self._run({route: self._merged(parts) for route, parts in loads.items()}, run_node)

    def step_streams(self, streams: Mapping[Stream, tuple[Batch, Array]], run_node: RunNode) -> dict[int, list[Parcel]]:
        """For a reader: each stream's rows with their partitions. Some reader must have each stream."""
        edges = {
            Route(self._positions[stream], ()): (batch, None if self._alone else Ties.by_partition(partitions))
            for stream, (batch, partitions) in streams.items()
        }
        return self._run(edges, run_node)

    def _routes(self, node: Node, stage: Stage) -> list[Route]:
        keys = node.keys if stage.placement == "keyed" else [()] * len(node.inputs)
        return [Route(self._positions[source], key) for source, key in zip(node.inputs, keys, strict=True)]

    def _merged(self, parts: Sequence[Rows]) -> Rows:
        if len(parts) == 1:
            batch, ties = parts[0]
            if not batch.rows.num_columns:
                # Pickling has lost their number.
                batch = taken(batch, np.arange(len(batch)))
        else:
            clocks, nows, alarms = zip(*((b.times.clock, b.times.now, b.times.alarm) for b, _ in parts), strict=True)
            tied = [(batch, ties) for batch, ties in parts if ties]
            batch, ties = merged(tied, Times(min(clocks), min(nows), min(alarms)))
        return batch, None if self._alone else ties

    def _run(self, edges: dict[Route, Rows], run_node: RunNode) -> dict[int, list[Parcel]]:
        for node, routes in self._inputs.items():
            if self.stage.placement != "readers" or routes[0] in edges:
                inputs = [edges[route] for route in routes]
                output = _run_node(node, [batch for batch, _ in inputs], inputs[0][1], run_node)
                edges[Route(self._positions[node], ())] = output
        self.outputs = {name: edges[route][0] for name, route in self._ends.items()}
        return {shipment.stage: self._parcels(shipment, edges) for shipment in self._shipments}

    def _parcels(self, shipment: "_Shipment", edges: Mapping[Route, Rows]) -> list[Parcel]:
        glimpses = {}
        for window in shipment.windows:
            batch, _ = edges.get(Route(self._positions[window.inputs[0]], ()), (None, None))
            if batch and isinstance(window.keying, Keying):
                glimpses[self._positions[window]] = glimpse_of(batch, window.keying)
        parcels = [Parcel({}, glimpses) for _ in range(shipment.width)]
        for route in shipment.routes:
            if rows := edges.get(Route(route.source, ())):
                for parcel, load in zip(parcels, self._cut(*rows, route.keys, shipment.width), strict=True):
                    parcel.loads[route] = load
        return parcels

    def _cut(self, batch: Batch, ties: Ties | None, keys: Sequence[str], width: int) -> list[Rows]:
        if width == 1 or not keys:
            return [(_trimmed(batch), ties)] * width
        ties = ties or Ties.as_they_stand(len(batch))
        if not len(batch):
            return [(_trimmed(batch), ties)] * width
        dealing = dealt([batch.rows[name] for name in keys], self._ranges)
        return [(batch.take(numbers), ties.take(numbers)) for numbers in dealing]


class _Shipment(NamedTuple):
    """What a share sends to one later stage."""

    stage: int
    width: int
    routes: Sequence[Route]
    windows: Sequence[Node]


def _by_time(node: Node) -> bool:
    return isinstance(node.keying, Keying) and node.keying.by_time


def _run_node(node: Node, inputs: list[Batch], ties: Ties | None, run_node: RunNode) -> Rows:
    if ties is None:
        return run_node(node, inputs), None
    if _by_time(node):
        output = run_node(node, inputs)
        return output, Ties.by_key([output.rows[name] for name in node.keys[0]])
    tracer = _Tracer(node.operator)
    output = run_node(_StandIn(node, tracer), inputs)
    if node.kind in ("unnest", "join"):
        return output, ties.take(tracer.parents).then_as_they_stand()
    return output, ties if len(output) == len(inputs[0]) else ties.take(tracer.parents)


def _trimmed(batch: Batch) -> Batch:
    """Pickling a slice would send the whole of its buffers."""
    rows = batch.rows
    if rows.get_total_buffer_size() <= 2 * rows.nbytes + 256 * rows.num_columns:
        return batch
    return replace(batch, rows=pa.concat_batches([rows])) if len(batch) else taken(batch, np.empty(0, np.int64))


class _Tracer(Operator):
    def __init__(self, operator: Operator) -> None:
        self.schema, self._operator = operator.schema, operator
        self.parents: Array = np.empty(0, np.int64)

    def step(self, inputs: Sequence[Batch], reject: Reject) -> Batch:
        output, self.parents = step_with_parents(self._operator, inputs, reject)
        return output

    def state_bytes(self) -> int:
        return self._operator.state_bytes()

    def statistics(self) -> Mapping[str, float]:
        return self._operator.statistics()


class _StandIn(Node):
    """A node with its operator wrapped. It equals the node, so that it finds the node's counters."""

    _node: Node

    def __init__(self, node: Node, operator: Operator) -> None:
        vars(self).update(vars(node), operator=operator, _node=node)

    def __hash__(self) -> int:
        return hash(self._node)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._node
