"""One run of a program: recover, take over the state, then step until the input ends or it is told to stop."""

import logging
import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stream_dm.errors import UsageError
from stream_dm.runtime import backtest
from stream_dm.runtime.clock import Ending
from stream_dm.runtime.delivery import Delivery
from stream_dm.runtime.engine import Engine, Step
from stream_dm.runtime.guards import InputGuard, default_max_state, state_over_limit
from stream_dm.runtime.outlets import DEAD_LETTER_FILE, open_outlets, outlets_of, refuse_overwrites
from stream_dm.runtime.program import Program
from stream_dm.runtime.reading import Readers
from stream_dm.runtime.recovery import recover
from stream_dm.runtime.restoring import NOTHING_SAVED, Kept, restore, warm, what_is_kept
from stream_dm.runtime.retry import Abandoned
from stream_dm.runtime.stepper import Stepper
from stream_dm.state import row_log
from stream_dm.state.checkpoint import BEFORE_FLUSH, Checkpoint, load_checkpoint
from stream_dm.state.store import Store, open_store

log = logging.getLogger("stream_dm")

HOME = Path(".stream-dm")
STEP_ROWS = 65_536
_PUBLISH_SECONDS = 0.2


@dataclass(frozen=True)
class RunOptions:
    state: str | None = None
    warm_from: str | None = None
    reset: frozenset[str] = frozenset()
    """Lower-case names."""
    dead_letters: str | None = None
    dead_letter_options: Mapping[str, str] = field(default_factory=dict)
    until_end: bool = False
    step_rows: int | None = None
    max_state: int | None = None
    checkpoint_every: float | None = None
    """Seconds; None lets the engine choose."""


class Run:
    """Building one checks the program and writes nothing."""

    def __init__(self, program: Program, options: RunOptions) -> None:
        self._options = options
        self._stop = threading.Event()
        self._store: Store | None = None
        self._edited = self.interrupted = False
        name = Path(program.file_name).name
        self.state = options.state
        self._started = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
        self._program = backtest.isolated(program, self._folder(name), HOME / name)
        self.engine = Engine(self._program.compile(options.until_end and not options.state))
        self.monitor = self.engine.monitor
        sources = [stream.source for stream in self.engine.plan.streams]
        remote = any(source.remote for source in sources)
        self.follows = remote and not options.until_end
        """Whether it is a service that runs until it is stopped."""
        if self.follows and not self.state:
            self.state = str(HOME / name)
        self._leaves_open = remote and options.until_end and self.state is not None
        self._files = self._folder(name)
        self.dead_letters = options.dead_letters or str(self._files / DEAD_LETTER_FILE)
        self.outlets = outlets_of(self.engine, self.dead_letters, options.dead_letter_options)
        inputs = {
            path: f"the input of stream {stream.name}"
            for stream in self.engine.plan.streams
            for path in stream.source.paths
        }
        refuse_overwrites(self.outlets, inputs | {Path(program.file_name): "the SQL file"})

    def stop(self) -> None:
        """Asks for a checkpoint and an end, with windows left open. Safe from any thread or signal handler."""
        self._stop.set()

    @contextmanager
    def owning_state(self) -> Iterator[None]:
        """Keeps any other engine off this run's state. `execute` is called within."""
        with ExitStack() as stack:
            if self.state:
                self._store = stack.enter_context(closing(open_store(self.state)))
                self._store.own()
            yield

    def execute(self) -> None:
        self.interrupted = True
        with suppress(Abandoned), ExitStack() as stack:
            store = self._store
            saved, kept = self._take_over(store)
            state_id = saved.facts.get("id") or uuid.uuid4().hex[:16]
            with ExitStack() as opening:
                # Sources go first: a missing input must not cost the output of an earlier run.
                for inlet in self.engine.inlets.values():
                    opening.callback(inlet.stream.source.close)
                    inlet.open_source(state_id, self._options.until_end)
                delivery = self._open_sinks(store, saved, kept)
                stack.callback(delivery.close)
                facts = {"id": state_id, "program": self._program.stored()}
                stepper = Stepper(self.engine, delivery, facts if store else None)
                if not self._resumes_unchanged(saved, kept):
                    stepper.settle()
                opening.pop_all()
            del saved
            readers = stack.enter_context(
                closing(Readers(self.engine.inlets.values(), self._options.step_rows or STEP_ROWS))
            )
            delivery.acknowledge = readers.acknowledge
            stack.callback(self.engine.publish_statistics)
            self.monitor.recovering = False
            self._step_until_done(readers, stepper, delivery)

    def _folder(self, name: str) -> Path:
        """Where dead letters and a backtest's outputs go: with the state, or apart from every other run's."""
        if self.state:
            return HOME / name if "://" in self.state else Path(self.state)
        return HOME / "runs" / f"{Path(name).stem}-{self._started}"

    def _take_over(self, store: Store | None) -> tuple[Checkpoint, Kept]:
        options, saved = self._options, None
        if store:
            self._files.mkdir(parents=True, exist_ok=True)
            row_log.spill_to(self._files)
            saved = recover(store, self._program, options.dead_letter_options, options.reset, self._stop)
        saved = saved or NOTHING_SAVED
        self._edited = saved.facts.get("program") != self._program.stored() or bool(options.reset)
        # A table's file may have been edited, and an edited query may need other columns or rows of any table.
        from_files = any(stream.primary_key and not stream.source.remote for stream in self.engine.plan.streams)
        kept = what_is_kept(self.engine.plan, saved, options.reset, reload_tables=self._edited or from_files)
        restore(self.engine, saved, kept)
        if options.warm_from:
            warmed = warm(self.engine, _state_to_warm_from(options.warm_from), kept)
            if not warmed and not kept.nodes:
                raise UsageError(f"Nothing in {options.warm_from} computes the same as a statement of this file.")
            log.info("Warmed from %s: %s.", options.warm_from, ", ".join(warmed) or "nothing, as all has its state")
        return saved, kept

    def _open_sinks(self, store: Store | None, saved: Checkpoint, kept: Kept) -> Delivery:
        going_on: dict[str, Mapping[str, Any]] = {}
        if saved is not NOTHING_SAVED:
            # The sources do not go back, so no sink of a resumed run may erase what it finds.
            for outlet in self.outlets:
                name = outlet.name.lower()
                same = name in kept.sinks and saved.facts["sinks"][name]["url"] == outlet.url
                going_on[name] = saved.facts["sinks"][name] if same else {}
        open_outlets(self.outlets, going_on, store is not None, self.engine.step_number, self._stop)
        return Delivery(self.outlets, store, self._stop)

    def _resumes_unchanged(self, saved: Checkpoint, kept: Kept) -> bool:
        """Whether the saved checkpoint is one that the coming steps can be replayed from."""
        sinks = {sink.get("identity") for sink in saved.facts["sinks"].values()}
        return (
            not (self._edited or self._options.warm_from)
            and sinks == {outlet.identity for outlet in self.outlets}
            and kept.nodes == {node: node.identity for node in self.engine.plan.nodes if node.identity}
            and len(kept.streams) == len(self.engine.inlets)
        )

    def _step_until_done(self, readers: Readers, stepper: Stepper, delivery: Delivery) -> None:
        engine, options = self.engine, self._options
        guards = {
            name: InputGuard(inlet, inlet.has_good_rows and not self._edited) for name, inlet in engine.inlets.items()
        }
        ending = Ending.CLOSE if self.follows else Ending.HOLD if self._leaves_open else Ending.RELEASE
        max_state = options.max_state or default_max_state()
        first, published = True, 0.0
        while not self._stop.is_set() and (first or not engine.ended()):
            arrivals = {} if engine.behind() else readers.take()
            try:
                for name, arrival in arrivals.items():
                    guards[name].check(arrival)
                stepper.advance(Step(arrivals, ending, first))
            except Exception:
                # The steps before this one were sound, so their output still leaves.
                with suppress(Exception):
                    delivery.drain()
                raise
            first = False
            for clock in engine.clocks:
                readers.pause(clock.paused(), clock.crowded())
            if time.monotonic() - published > _PUBLISH_SECONDS:
                engine.publish_statistics()
                published = time.monotonic()
            if too_large := state_over_limit(engine, max_state):
                stepper.settle()
                raise too_large
            stepper.checkpoint_if_due(options.checkpoint_every)
        stopped = first or not engine.ended()
        if not stopped and not self._leaves_open:
            self._flush(stepper)
        stepper.settle()
        self.interrupted = stopped

    def _flush(self, stepper: Stepper) -> None:
        if self.engine.finished:
            log.info("There is no new input since the run that left this state.")
            return
        if self.state:
            stepper.settle(BEFORE_FLUSH)
            stepper.advance(Step(ending=Ending.CLOSE))
        stepper.advance(Step(ending=Ending.FINISH))


def _state_to_warm_from(location: str) -> Checkpoint:
    with closing(open_store(location)) as store:
        latest = load_checkpoint(store)
        if latest is None:
            raise UsageError(f"--warm-from {location}: there is no state. Make it with --state {location}.")
        return (load_checkpoint(store, BEFORE_FLUSH) if latest.facts["finished"] else None) or latest
