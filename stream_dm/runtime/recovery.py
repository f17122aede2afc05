"""After a crash: replays the journal under the SQL that wrote it, up to a new checkpoint."""

import logging
import threading
from collections.abc import Collection, Mapping
from contextlib import ExitStack, closing

from stream_dm.errors import StreamDmError
from stream_dm.runtime.delivery import Delivery
from stream_dm.runtime.engine import DEAD_LETTERS, Engine
from stream_dm.runtime.entries import InputGone, steps_of
from stream_dm.runtime.outlets import open_outlets, outlets_of
from stream_dm.runtime.program import Program
from stream_dm.runtime.restoring import restore, what_is_kept
from stream_dm.runtime.stepper import Stepper
from stream_dm.state.checkpoint import Checkpoint, load_checkpoint
from stream_dm.state.journal import read_journal
from stream_dm.state.store import Store

log = logging.getLogger("stream_dm")


def recover(
    store: Store,
    program: Program,
    dead_letter_options: Mapping[str, str],
    reset: Collection[str],
    stop: threading.Event,
) -> Checkpoint | None:
    """The state after the last journaled step, all of whose output is then delivered; None for a new store."""
    saved = load_checkpoint(store)
    entries = list(read_journal(store, saved.facts["step"] if saved else 0))
    if saved is None and entries:
        raise StreamDmError(f"The state in {store.location} has a journal but has lost its checkpoint.")
    if saved is None or not entries:
        return saved
    log.info("Recovering: replaying %s steps.", f"{len(entries):,}")
    last_step = entries[-1].facts["step"]
    engine = Engine(program.earlier(saved.facts["program"]).compile())
    restore(engine, saved, what_is_kept(engine.plan, saved, ()))
    with ExitStack() as stack:
        outlets = outlets_of(engine, saved.facts["sinks"][DEAD_LETTERS]["url"], dead_letter_options)
        for outlet in outlets:
            outlet.expendable = outlet.key in reset
        open_outlets(outlets, saved.facts["sinks"], True, last_step, stop)
        delivery = Delivery(outlets, store, stop)
        stack.callback(delivery.close)
        facts = {key: saved.facts[key] for key in ("id", "program")}
        stepper = Stepper(engine, delivery, facts)
        try:
            for step in stack.enter_context(closing(steps_of(entries, engine, facts["id"], stop))):
                stepper.advance(step, journaled=True)
        except InputGone as gone:
            if gone.stream.lower() not in reset and not program.skips_gaps(gone.stream):
                raise
            log.warning("%s steps cannot be replayed, so some rows may come twice.", last_step - engine.step_number)
            delivery.drain()
            engine.step_number = last_step
            for outlet in outlets:
                outlet.dropping = True
        stepper.settle()
    return load_checkpoint(store)
