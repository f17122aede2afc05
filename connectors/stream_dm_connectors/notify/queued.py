"""A sink whose `write` only queues. A thread sends in order, and the checkpoint carries what is left.

A message that the receiver refuses is set aside, so that it blocks nothing. It is given up only if it is refused again
after a later one was taken: until then the fault may be the receiver's, and nothing is lost to that.
"""

import base64
import json
import logging
import threading
import time
import zlib
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from stream_dm.connector import Output, Position, Resume, Sink, Unavailable
from stream_dm.errors import StreamDmError
from stream_dm_connectors.bookmark import Bookmark
from stream_dm_connectors.notify.http import NotNow, Receiver, Refused

log = logging.getLogger("stream_dm")

MAX_BACKLOG_BYTES = 64 * 2**20
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 10.0
_WARN_EVERY = 60.0
_PATIENCE = 2.0


class Message(NamedTuple):
    """One request's rows: those of a step up to `end`."""

    step: int
    end: int
    key: str
    rows: list[str]

    def halves(self) -> list["Message"]:
        middle = len(self.rows) // 2
        return [
            Message(self.step, self.end - len(self.rows) + middle, f"{self.key}a", self.rows[:middle]),
            Message(self.step, self.end, f"{self.key}b", self.rows[middle:]),
        ]


class QueuedSink(Sink):
    remote = True

    def __init__(self, receivers: Sequence[Receiver]) -> None:
        self._receivers = receivers
        self._title = ", ".join(receiver.address for receiver in receivers)
        self._changed = threading.Condition()
        self._sender: threading.Thread | None = None

    @abstractmethod
    def _messages(self, output: Output) -> Iterator[Message]:
        """Called once for each output, in order, and cutting it the same way in a replay."""

    @abstractmethod
    def _send(self, message: Message) -> None:
        """Raises Refused or NotNow."""

    def _keep_alive(self) -> float | None:
        """Called between messages. Returns the seconds until it should be called again, if ever."""
        return None

    def _hang_up(self) -> None:
        for receiver in self._receivers:
            receiver.close()

    def open(self, resume: Resume) -> None:
        for receiver in self._receivers:
            receiver.open()
        self._resume, self._bookmark = resume, Bookmark(resume)
        self._queue: deque[Message] = deque()
        self._refused: deque[Message] = deque()
        self._closed = False
        self._carried = resume.durable
        """Whether the backlog outlives this sink: in the state, or in the position that a successor was given."""
        self._failure: Exception | None = None
        self._trouble, self._warned = "", -_WARN_EVERY
        self.backlog = self._bytes = 0
        self._enqueue([Message(*saved) for saved in unpacked(resume.saved["backlog"])] if resume.saved else [])
        self._catching_up = bool(self._queue)
        """Whether the queue holds messages that had to wait for the receiver."""
        self._sender = threading.Thread(target=self._serve, name="notify", daemon=True)
        self._sender.start()

    def write(self, outputs: Sequence[Output]) -> None:
        with self._changed:
            if not self._wait_for(lambda: self._bytes < MAX_BACKLOG_BYTES):
                if not self._queue:
                    raise self._all_refused()
                raise Unavailable(f"{self.backlog:,} rows wait for {self._title}, which is all that may")
        self._carried = self._resume.durable
        self._enqueue([message for output in outputs if output.rows.num_rows for message in self._messages(output)])

    def position(self) -> Position:
        with self._changed:
            waiting = [*self._refused, *self._queue]
            self._bookmark.checkpointed()
        self._carried = True
        return {"backlog": packed(waiting)}

    def flush(self) -> None:
        with self._changed:
            while self._queue or (self._refused and not self._trouble):
                before = (self.backlog, len(self._queue))
                if not self._wait_for(lambda: before != (self.backlog, len(self._queue))) and self._queue:  # noqa: B023
                    raise Unavailable(self._trouble or f"{self._title} is slow to answer")
            if not self._wait_for(lambda: not self.backlog):
                raise Unavailable(self._trouble) if self._queue else self._all_refused()

    def close(self) -> None:
        sender, self._sender = self._sender, None
        if sender is None:
            return
        with self._changed:
            if not self._carried:
                self._changed.wait_for(lambda: not self._queue or self._trouble, _PATIENCE)
            self._closed = True
            self._changed.notify_all()
        sender.join(_PATIENCE)
        with self._changed:
            self._bookmark.close()
        self._hang_up()
        if self.backlog and not self._carried:
            log.warning("%s rows never reached %s. With --state they would be kept.", self.backlog, self._title)

    def _all_refused(self) -> StreamDmError:
        return StreamDmError(
            f"The last {self.backlog:,} rows of <sink> were refused: {self._trouble}. A run with state keeps them and "
            "tries again at its next start; --reset <sink> drops them."
        )

    def _wait_for(self, condition: Callable[[], object]) -> bool:
        met = self._changed.wait_for(lambda: self._failure or condition(), _PATIENCE)
        if self._failure:
            raise self._failure
        return bool(met)

    def _enqueue(self, messages: Sequence[Message]) -> None:
        with self._changed:
            owed = [message for message in messages if (message.step, message.end) > self._bookmark.place]
            self._queue.extend(owed)
            self.backlog += sum(len(message.rows) for message in owed)
            self._bytes += sum(sum(map(len, message.rows)) for message in owed)
            self._changed.notify_all()

    def _serve(self) -> None:
        pause = _FIRST_PAUSE
        try:
            while not self._closed:
                try:
                    idle = self._keep_alive()
                    if self._advance():
                        pause = _FIRST_PAUSE
                        continue
                    with self._changed:
                        self._catching_up &= bool(self._queue)
                        self._changed.wait_for(lambda: self._closed or self._queue, pause if self._refused else idle)
                except NotNow as reason:
                    self._catching_up = True
                    self._note_trouble(str(reason))
                    with self._changed:
                        self._changed.wait_for(lambda: self._closed, max(pause, reason.retry_after))
                pause = min(2 * pause, _LONGEST_PAUSE)
        except Exception as failure:
            with self._changed:
                self._failure = StreamDmError(f"Sending to {self._title} failed: {failure!r}.")
                self._changed.notify_all()

    def _advance(self) -> bool:
        """Whether there was anything new to try."""
        if self._refused and self._taken(self._refused[0]):
            # The receiver was at fault, so all that it refused goes first, in order.
            with self._changed:
                self._settle(self._refused)
                self._queue.extendleft(reversed(self._refused))
                self._refused.clear()
            return True
        if not self._queue:
            return False
        message = self._queue[0]
        if self._taken(message):
            self._settle(self._queue)
            while self._refused and not self._closed:
                if not self._taken(suspect := self._refused[0]):
                    log.error("Gave up a message, as %s to it but takes others: %s", self._trouble, suspect.rows[0])
                self._settle(self._refused)
            self._trouble = ""
            return True
        with self._changed:
            self._queue.popleft()
            if len(message.rows) > 1:
                self._queue.extendleft(reversed(message.halves()))
            else:
                self._refused.append(message)
            self._changed.notify_all()
        return True

    def _taken(self, message: Message) -> bool:
        try:
            self._send(message)
        except Refused as reason:
            self._note_trouble(str(reason))
            return False
        if self._trouble and not self._refused:
            log.info("%s takes messages again.", self._title)
        self._trouble = ""
        return True

    def _settle(self, messages: deque[Message]) -> None:
        """The first of these is done with."""
        with self._changed:
            message = messages.popleft()
            self.backlog -= len(message.rows)
            self._bytes -= sum(map(len, message.rows))
            if messages is self._refused or not self._refused:
                self._bookmark.move(message.step, message.end)
            self._changed.notify_all()

    def _note_trouble(self, trouble: str) -> None:
        self._trouble = trouble
        if time.monotonic() - self._warned > _WARN_EVERY and not self._closed:
            self._warned = time.monotonic()
            log.warning("Cannot deliver: %s. %s rows wait, and the run goes on.", trouble, f"{self.backlog:,}")


def packed(value: object) -> str:
    return base64.b64encode(zlib.compress(json.dumps(value).encode(), 1)).decode()


def unpacked(text: str) -> Any:
    return json.loads(zlib.decompress(base64.b64decode(text)))
