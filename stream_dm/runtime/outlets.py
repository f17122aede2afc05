"""The sinks of a run, the dead letters' among them."""

import logging
import os
import threading
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from stream_dm.connector import Output, Resume, Sink, find_connector, scheme_of
from stream_dm.errors import StreamDmError, UsageError
from stream_dm.plan.physical import Plan
from stream_dm.runtime import dead_letters
from stream_dm.runtime.engine import DEAD_LETTERS, Engine
from stream_dm.runtime.monitor import SinkCounters
from stream_dm.runtime.program import DEAD_LETTERS_NAME
from stream_dm.runtime.retry import naming, until_available
from stream_dm.sql.secrets import Environment, safe_url

log = logging.getLogger("stream_dm")

T = TypeVar("T")

_PATIENCE_IF_EXPENDABLE = 20.0

# The default. It is made when first needed, and people may clear it out between runs.
DEAD_LETTER_FILE = "dead-letters.jsonl"


@dataclass(eq=False)
class Outlet:
    name: str
    url: str
    sink: Sink
    counters: SinkCounters
    follows: bool = False
    identity: str = field(default_factory=lambda: uuid.uuid4().hex)
    expendable: bool = False
    """Whether a failure only makes it drop its output. That is so in a recovery after which it is reset or gone."""
    dropping: bool = False

    @property
    def key(self) -> str:
        """What --reset calls it."""
        return self.name.lower() or DEAD_LETTERS_NAME

    @property
    def title(self) -> str:
        return "The dead-letter sink" if self.name == DEAD_LETTERS else f"Sink {self.name}"

    def open(self, saved: Mapping[str, Any] | None, durable: bool, last_step: int, stop: threading.Event) -> None:
        """`saved` is what `facts` gave. It is None in a new run, and has no position for a sink that joins later."""
        going_on = saved is not None and "position" in saved
        self.identity = saved["identity"] if saved and going_on else self.identity
        append = saved is not None and not going_on
        resume = Resume(self.identity, durable, (saved or {}).get("position"), last_step, append, self.follows)
        self._patiently(lambda: self.sink.open(resume), stop)
        self.counters.sink = self.sink

    def write(self, outputs: Sequence[Output], give_up: threading.Event) -> None:
        self._patiently(lambda: self.sink.write(outputs), give_up)
        rows = sum(output.rows.num_rows for output in outputs)
        if self.dropping:
            log.warning("%s is reset or gone, so up to %s rows of the replay are left out.", self.title, rows)
        else:
            self.counters.rows += rows

    def flush(self, give_up: threading.Event) -> None:
        self._patiently(self.sink.flush, give_up)

    def facts(self, give_up: threading.Event) -> dict[str, Any]:
        position = self._patiently(self.sink.position, give_up)
        resumable = {"identity": self.identity, "position": position, "backlog": self.sink.backlog}
        return {"url": self.url} | ({} if self.dropping else resumable)

    def goes_on_from(self, saved: Mapping[str, Any]) -> bool:
        """Whether the facts of an earlier sink of its name hold for it. What that one still owed goes to the new
        address, which is how a dead one is mended."""
        kinds = {scheme_of(url).removesuffix("s") for url in (saved["url"], self.url)}
        return bool(saved["url"] == self.url or (saved.get("backlog") and len(kinds) == 1))

    def _patiently(self, call: Callable[[], T], give_up: threading.Event) -> T | None:
        deadline = time.monotonic() + _PATIENCE_IF_EXPENDABLE

        def note_failure() -> None:
            self.counters.reachable = False
            if self.expendable and time.monotonic() > deadline:
                raise StreamDmError("It stays out of reach.")

        try:
            with naming(self.key):
                result = None if self.dropping else until_available(self.title, call, give_up, note_failure)
        except StreamDmError as failure:
            if not self.expendable:
                raise
            log.warning("%s failed while recovering: %s", self.title, failure)
            result, self.dropping = None, True
        self.counters.reachable = True
        return result


def outlets_of(engine: Engine, follows: bool = False) -> list[Outlet]:
    return [
        Outlet(destination.name, destination.url, destination.sink, engine.monitor.sinks[destination.name], follows)
        for destination in engine.plan.destinations
    ]


def dead_letter_outlet(url: str, options: Mapping[str, str]) -> Outlet:
    return Outlet(DEAD_LETTERS, safe_url(url), _dead_letter_sink(url, options), SinkCounters())


def open_outlets(
    outlets: Sequence[Outlet], saved: Mapping[str, Any], durable: bool, last_step: int, stop: threading.Event
) -> None:
    """Opens all or none. An outlet goes on from what is `saved` under its name."""
    with ExitStack() as opened:
        for outlet in outlets:
            opened.callback(outlet.sink.close)
            outlet.open(saved.get(outlet.name.lower()), durable, last_step, stop)
        opened.pop_all()


def refuse_overwrites(outlets: Sequence[Outlet], plan: Plan, sql_file: str) -> None:
    inputs = {path: f"the input of stream {stream.name}" for stream in plan.streams for path in stream.source.paths}
    inputs[Path(sql_file)] = "the SQL file"
    taken = {_file_key(path): user for path, user in inputs.items()}
    for outlet in outlets:
        if outlet.sink.path:
            key = _file_key(outlet.sink.path)
            if key in taken:
                raise UsageError(f"{outlet.title} would overwrite {outlet.sink.path}, which is {taken[key]}.")
            taken[key] = f"written by {outlet.title[0].lower()}{outlet.title[1:]}"


def _file_key(path: Path) -> object:
    """The same for every name of one file, through links too."""
    return (path.stat().st_dev, path.stat().st_ino) if os.path.isfile(path) else os.path.realpath(path)


def _dead_letter_sink(written_url: str, written_options: Mapping[str, str]) -> Sink:
    environment = Environment()
    url = environment.url(written_url)
    connector = find_connector(url)
    if connector.sink is None:
        raise UsageError(f"Dead letters cannot be written to {safe_url(written_url)}.")
    options: dict[str, Any] = {"lazy": True, "append": True} if Path(url).name == DEAD_LETTER_FILE else {}
    for name, value in written_options.items():
        group, dot, setting = name.partition(".")
        (options.setdefault(group, {}) if dot else options)[setting or name] = environment.expand(value)
    return connector.sink(url, connector.sink_options.parse(options), dead_letters.SCHEMA)
