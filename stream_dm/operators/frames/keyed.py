"""What RANGE and ROWS frames share: a cell for each key, and a log of the rows that may still move."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import ClassVar

import numpy as np
import pyarrow as pa

from stream_dm.columns import Array
from stream_dm.jit import inline
from stream_dm.operators.base import Batch
from stream_dm.operators.splitting import Owned, kept_slots
from stream_dm.operators.windows.calls import Calls
from stream_dm.state.base import State, nest, unnest
from stream_dm.state.keys import KeyIndex
from stream_dm.state.row_log import RowLog

# The most rows read from the log at once, which bounds memory when many move together.
MOST_READ = 1 << 19


class KeyedFrames(ABC):
    _own_fields: ClassVar[tuple[pa.Field, ...]] = ()
    """The log's columns before the calls' prepared ones."""

    def __init__(self, schema: pa.Schema, keys: tuple[str, ...], calls: Calls, start: int | None, end: int) -> None:
        self._key_names = keys
        self._keys = KeyIndex([schema.field(name).type for name in keys])
        self._calls = calls
        self._start, self._end = start, end
        self._keeps_rows = start is not None or end > 0
        # A call's column in the log is named for the restart at which the call came. So rows from before it
        # are NULL to it, even those that an earlier call of the same identity saw.
        self._restarts = 0
        self._came_at = {call.identity: 0 for call in calls.distinct}

    @abstractmethod
    def step(self, batch: Batch) -> list[pa.Array]:
        """The results of the distinct calls; anything for a batch without rows."""

    @abstractmethod
    def _keep_slots(self, kept: Array, size: int) -> None:
        """Of `size` slots, renumbers `kept[i]` to i and drops the others with their rows."""

    def keep_keys(self, owned: Owned) -> None:
        if self._key_names:
            size = self._keys.size
            self._keep_slots(kept_slots(self._keys, owned), size)

    @cached_property
    def _log(self) -> RowLog:
        names = [f"{identity}@{restart}" for identity, restart in self._came_at.items()]
        prepared = zip(names, self._calls.prepare_nothing(), strict=True)
        return RowLog(pa.schema([*self._own_fields, *((name, column.type) for name, column in prepared)]))

    def _slots(self, batch: Batch) -> Array:
        return self._keys.slots([batch.rows.column(name) for name in self._key_names], len(batch))

    def snapshot(self) -> State:
        came_at = {identity: np.array([restart]) for identity, restart in self._came_at.items()}
        return (
            nest("keys", self._keys.snapshot())
            | nest("log", self._log.snapshot())
            | nest("came_at", came_at)
            | self._calls.snapshot()
            | {"restarts": np.array([self._restarts])}
        )

    def restore(self, state: State) -> None:
        self._restarts = int(state["restarts"][0]) + 1
        saved = unnest("came_at", state)
        self._came_at = {name: int(saved[name][0]) if name in saved else self._restarts for name in self._came_at}
        self.__dict__.pop("_log", None)
        self._log.restore(unnest("log", state))
        self._keys.restore(unnest("keys", state))
        self._calls.restore(state)

    def state_bytes(self) -> int:
        return self._keys.state_bytes() + self._calls.state_bytes() + self._log.state_bytes()


@inline
def put(program: Array, at: int, operation: int, cell: int, operand: int) -> int:
    """Writes an instruction and returns where the next goes."""
    program[np.uint64(at), 0] = operation
    program[np.uint64(at), 1] = cell
    program[np.uint64(at), 2] = operand
    return at + 1
