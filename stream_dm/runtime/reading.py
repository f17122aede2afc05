"""Reads and decodes ahead of the step loop, through bounded queues."""

import threading
import time
from collections import deque
from collections.abc import Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

from stream_dm.connector import Fetch, Position, Status
from stream_dm.runtime.inlet import Inlet
from stream_dm.runtime.intake import Arrival, Intake
from stream_dm.runtime.retry import naming

DECODE_THREADS = 2
_READS_AHEAD = 3
# Below this, handing a read to another thread costs more than decoding it.
_SMALL_READ = 4096
# With too many rows waiting and many partitions level, as at the start, short reads find out which to read on.
_MANY_PARTITIONS = 8
_SHORT_READ = 8192

# How long a read waits for a row, which is also how often timers run.
_BUSY_TICK, _QUIET_TICK = 0.05, 0.25
_QUIET_AFTER = 3.0


def wall_clock() -> int:
    return time.time_ns() // 1000


def decode_ahead(pool: ThreadPoolExecutor, intake: Intake, fetch: Fetch, wall: int) -> Future[Arrival]:
    if sum(batch.num_rows for batch in fetch.records) >= _SMALL_READ:
        return pool.submit(intake.admit, fetch, wall)
    done: Future[Arrival] = Future()
    done.set_result(intake.admit(fetch, wall))
    return done


class Readers:
    """One thread for each stream. It owns the source, which is already open, and closes it."""

    def __init__(self, inlets: Collection[Inlet], step_rows: int) -> None:
        self._changed = threading.Condition()
        self._pool = ThreadPoolExecutor(DECODE_THREADS, "decode")
        self._readers = {inlet.stream.name: _Reader(inlet, step_rows, self._changed, self._pool) for inlet in inlets}
        self._loading: dict[str, set[int]] = {inlet.stream.name: set() for inlet in inlets if inlet.stream.primary_key}
        """The tables not yet read to their end, with the partitions that are."""
        for reader in self._readers.values():
            reader.start()

    def take(self) -> dict[str, Arrival]:
        """The next read of each stream that has one; nothing if none comes within a moment.

        Until every table is loaded, only tables are taken.
        """
        wanted = {name: self._readers[name] for name in self._loading or self._readers}
        with self._changed:
            self._changed.wait_for(lambda: any(reader.ready for reader in wanted.values()), _QUIET_TICK * 2)
            reads = {name: reader.ready.popleft() for name, reader in wanted.items() if reader.ready}
            self._changed.notify_all()
        arrivals = {name: read.result() for name, read in reads.items()}
        for name in self._loading.keys() & arrivals.keys():
            statuses = arrivals[name].fetch.statuses
            self._loading[name] |= {key for key in statuses if statuses[key] in (Status.CAUGHT_UP, Status.ENDED)}
            if statuses and self._loading[name] >= statuses.keys():
                del self._loading[name]
        return arrivals

    def pause(self, paused: Mapping[str, frozenset[int]], crowded: bool) -> None:
        with self._changed:
            for name, partitions in paused.items():
                self._readers[name].paused, self._readers[name].crowded = partitions, crowded
            self._changed.notify_all()

    def acknowledge(self, stream: str, positions: Mapping[int, Position]) -> None:
        with self._changed:
            self._readers[stream].processed.update(positions)

    def close(self) -> None:
        with self._changed:
            for reader in self._readers.values():
                reader.stopping = True
            self._changed.notify_all()
        for reader in self._readers.values():
            reader.join(timeout=5)
        self._pool.shutdown(cancel_futures=True)


class _Reader(threading.Thread):
    def __init__(self, inlet: Inlet, step_rows: int, changed: threading.Condition, pool: ThreadPoolExecutor) -> None:
        super().__init__(name=f"read {inlet.stream.name}", daemon=True)
        self.ready: deque[Future[Arrival]] = deque()
        self.paused: frozenset[int] = frozenset()
        self.crowded = False
        self.processed: dict[int, Position] = {}
        self.stopping = False
        self._stream_name, self._source, self._intake = inlet.stream.name, inlet.stream.source, inlet.intake
        self._step_rows, self._changed, self._pool = step_rows, changed, pool
        # Without event time to order them, files are read one after the other, whatever the step size.
        self._in_turn = not self._source.live and (inlet.stream.time is None or inlet.stream.clock is None)
        self._unfinished: list[int] | None = None
        self._last_rows = time.monotonic()

    def run(self) -> None:
        try:
            while self._wait_for_room():
                self._acknowledge()
                self._offer(self._read())
            self._acknowledge()
        except BaseException as error:
            failed: Future[Arrival] = Future()
            failed.set_exception(error)
            self._offer(failed)
        finally:
            self._source.close()

    def _wait_for_room(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self.stopping or (len(self.ready) < _READS_AHEAD and self._may_read()))
            return not self.stopping

    def _may_read(self) -> bool:
        return self._unfinished is None or not self._left_alone().issuperset(self._unfinished)

    def _left_alone(self) -> frozenset[int]:
        return frozenset((self._unfinished or [])[1:]) if self._in_turn else self.paused

    def _read(self) -> Future[Arrival]:
        paused: Collection[int] = self._left_alone()
        rows = self._step_rows
        if self._unfinished is None and self._in_turn:
            paused = range(2**31)
        elif self.crowded and len(self._unfinished or ()) - len(paused) > _MANY_PARTITIONS:
            rows = min(rows, _SHORT_READ)
        quiet = time.monotonic() - self._last_rows > _QUIET_AFTER
        with naming(self._stream_name):
            fetch = self._source.read(rows, _QUIET_TICK if quiet else _BUSY_TICK, paused)
        if fetch.records:
            self._last_rows = time.monotonic()
        if fetch.statuses:
            self._unfinished = sorted(key for key, status in fetch.statuses.items() if status != Status.ENDED)
        return decode_ahead(self._pool, self._intake, fetch, wall_clock())

    def _offer(self, read: Future[Arrival]) -> None:
        with self._changed:
            self.ready.append(read)
            self._changed.notify_all()

    def _acknowledge(self) -> None:
        with self._changed:
            positions, self.processed = self.processed, {}
        if positions:
            self._source.acknowledge(positions)
