"""A plan as one state machine: the same steps give the same output. It does no input or output of its own."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pyarrow as pa

from stream_dm.columns import TIMESTAMP
from stream_dm.connector import Output
from stream_dm.operators.base import BEGINNING, END, Batch
from stream_dm.plan.physical import Node, Plan, Stream
from stream_dm.runtime.clock import Clock, Ending
from stream_dm.runtime.dead_letters import DeadLetters
from stream_dm.runtime.inlet import Inlet
from stream_dm.runtime.intake import Arrival
from stream_dm.runtime.monitor import Monitor
from stream_dm.state.base import State, nest
from stream_dm.state.checkpoint import Checkpoint

# No statement can have this name.
DEAD_LETTERS = ""


@dataclass(frozen=True)
class Step:
    arrivals: Mapping[str, Arrival] = field(default_factory=dict)
    ending: Ending = Ending.RELEASE
    first: bool = False
    """The first step of a process: what an earlier one knew of its partitions' ends no longer holds."""


class Engine:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.monitor = Monitor(plan)
        self.inlets = {stream.name: Inlet(stream, self.monitor.streams[stream.name]) for stream in plan.streams}
        sharing: dict[int | str, list[Inlet]] = defaultdict(list)
        for name, inlet in self.inlets.items():
            sharing[name if inlet.stream.clock is None else inlet.stream.clock].append(inlet)
        self.clocks = [Clock(inlets) for inlets in sharing.values()]
        self.watchers: Mapping[Node, Callable[[Batch], None]] = {}
        """Each is shown its node's output."""
        self.step_number = 0
        self.finished = False
        """Whether the input was flushed and no record has come since."""
        # A batch is let go after its last reader, so that a long plan does not hold every stage at once.
        self._last_reader = {source: node for node in plan.nodes for source in node.inputs}
        for destination in plan.destinations:
            self._last_reader.pop(destination.input, None)

    def step(self, step: Step) -> dict[str, Output]:
        """Returns the output of each destination that has any, and the dead letters under DEAD_LETTERS."""
        started = time.perf_counter()
        self.step_number += 1
        if step.first:
            for clock in self.clocks:
                clock.forget_sources()
        events = (arrival for name, arrival in step.arrivals.items() if not self.inlets[name].stream.primary_key)
        if any(batch.num_rows for arrival in events for batch in arrival.fetch.records):
            self.finished = False
        dead = DeadLetters()
        batches: dict[Node | Stream, Batch] = {}
        for clock in self.clocks:
            released = clock.step(step.arrivals, step.ending, dead)
            batches |= {self.inlets[name].stream: batch for name, batch in released.items()}
        for node in self.plan.nodes:
            self._run(node, batches, dead)
        outputs = {
            destination.name: Output(self.step_number, batch.rows, _event_times(batch))
            for destination in self.plan.destinations
            if len(batch := batches[destination.input])
        }
        if dead.counts:
            rows = dead.rows()
            outputs[DEAD_LETTERS] = Output(self.step_number, rows, pa.nulls(rows.num_rows, TIMESTAMP))
            for cause, count in dead.counts.items():
                self.monitor.dead[cause] += count
        self.monitor.count_step(time.perf_counter() - started)
        return outputs

    def behind(self) -> bool:
        """Whether another step has rows to release without any new input."""
        return any(clock.behind for clock in self.clocks)

    def ended(self) -> bool:
        return not self.behind() and all(inlet.watermarks.ended() for inlet in self.inlets.values())

    def publish_statistics(self) -> None:
        for node, counters in self.monitor.nodes.items():
            counters.statistics = dict(node.operator.statistics())

    def snapshot(self) -> Checkpoint:
        facts: dict[str, Any] = {"streams": {}, "nodes": {}}
        state: State = {}
        for clock in self.clocks:
            for inlet in clock.inlets:
                name = inlet.stream.name.lower()
                facts["streams"][name] = inlet.facts() | {"identity": stream_identity(inlet.stream)}
                facts["streams"][name]["table"] = bool(inlet.stream.primary_key)
                state |= nest(f"stream/{name}", inlet.snapshot() | clock.snapshot())
        for node in self.plan.nodes:
            if node.identity:
                facts["nodes"][node.identity] = {
                    "statement": node.statement,
                    "parts": node.parts,
                    "table": holds_table(node),
                }
                state |= nest(f"node/{node.identity}", node.operator.snapshot())
        return Checkpoint(facts, state)

    def _run(self, node: Node, batches: dict[Node | Stream, Batch], dead: DeadLetters) -> None:
        started = time.perf_counter()
        inputs = [batches[source] for source in node.inputs]
        batches[node] = node.operator.step(inputs, partial(dead.reject, node.statement))
        if watcher := self.watchers.get(node):
            watcher(batches[node])
        for source in set(node.inputs):
            if self._last_reader.get(source) is node:
                del batches[source]
        counters = self.monitor.nodes[node]
        counters.rows_in += sum(map(len, inputs))
        counters.rows_out += len(batches[node])
        counters.state_bytes = node.operator.state_bytes()
        counters.seconds += time.perf_counter() - started


def stream_identity(stream: Stream) -> str:
    """Positions hold for one input, and watermarks for one time column."""
    return f"{stream.identity}/{(stream.time or '').lower()}"


def holds_table(node: Node) -> bool:
    """Whether its state is a copy of a table, which can be loaded again."""
    return any(
        bool(source.primary_key) if isinstance(source, Stream) else not source.identity and holds_table(source)
        for source in node.inputs
    )


def _event_times(batch: Batch) -> pa.Array:
    if batch.places[0] <= BEGINNING or batch.places[-1] >= END // 4:
        return pa.nulls(len(batch), TIMESTAMP)
    return pa.array(batch.places, TIMESTAMP)
