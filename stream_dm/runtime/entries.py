"""Steps as journal entries, and back."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from stream_dm.connector import Fetch, Status
from stream_dm.errors import StreamDmError
from stream_dm.runtime.clock import Ending
from stream_dm.runtime.engine import Engine, Step
from stream_dm.runtime.inlet import Inlet
from stream_dm.runtime.intake import Arrival
from stream_dm.runtime.reading import DECODE_THREADS, decode_ahead
from stream_dm.runtime.retry import until_available
from stream_dm.state import codec
from stream_dm.state.base import State

_STEPS_AHEAD = 3


class InputGone(StreamDmError):
    """A source no longer has the records of a journaled step."""

    def __init__(self, stream: str, message: str) -> None:
        super().__init__(message)
        self.stream = stream


def entry_of(step: Step, engine: Engine) -> list[memoryview]:
    """The entry of the step that the engine has just run."""
    reads: dict[str, Any] = {}
    records: State = {}
    for name, arrival in step.arrivals.items():
        fetch = arrival.fetch
        reads[name] = {
            "wall": arrival.wall,
            "positions": list(fetch.positions.items()),
            "statuses": list(fetch.statuses.items()),
            "rows": sum(batch.num_rows for batch in fetch.records),
        }
        if not engine.inlets[name].stream.source.replayable:
            reads[name]["batches"] = len(fetch.records)
            records |= {f"{name}/{number}": batch for number, batch in enumerate(fetch.records)}
    facts = {"step": engine.step_number, "ending": step.ending, "first": step.first, "reads": reads}
    return codec.encode(facts, records)


def steps_of(entries: Iterable[codec.Record], engine: Engine, stop: threading.Event) -> Iterator[Step]:
    """The journaled steps, with their records read again. The sources must be open."""
    with ThreadPoolExecutor(DECODE_THREADS, "decode") as pool:
        ahead: deque[tuple[codec.Record, dict[str, Future[Arrival]]]] = deque()
        for entry in entries:
            arrivals = {}
            for name, read in entry.facts["reads"].items():
                inlet = engine.inlets[name]
                arrivals[name] = decode_ahead(pool, inlet.intake, _fetch(inlet, entry, stop), read["wall"])
            ahead.append((entry, arrivals))
            if len(ahead) > _STEPS_AHEAD:
                yield _step(*ahead.popleft())
        while ahead:
            yield _step(*ahead.popleft())


def _step(entry: codec.Record, arrivals: dict[str, Future[Arrival]]) -> Step:
    decoded = {name: arrival.result() for name, arrival in arrivals.items()}
    return Step(decoded, Ending(entry.facts["ending"]), entry.facts["first"])


def _fetch(inlet: Inlet, entry: codec.Record, stop: threading.Event) -> Fetch:
    name, source = inlet.stream.name, inlet.stream.source
    read = entry.facts["reads"][name]
    positions = dict(read["positions"])
    if "batches" in read:
        records = [entry.state[f"{name}/{number}"] for number in range(read["batches"])]
    elif positions:
        try:
            records = list(until_available(f"Stream {name}", partial(source.reread, positions), stop))
        except StreamDmError as error:
            raise InputGone(name, str(error)) from None
    else:
        records = []
    if sum(batch.num_rows for batch in records) != read["rows"]:
        raise InputGone(
            name,
            f"Stream {name} no longer holds the rows that were read from it before the last stop. To go on "
            f"without them, run once with --reset {name}.",
        )
    return Fetch(records, positions, {partition: Status(status) for partition, status in read["statuses"]})
