"""DISTINCT ON (..) WITHIN."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from stream_dm.columns import Array
from stream_dm.errors import UsageError
from stream_dm.jit import kernel
from stream_dm.operators.base import BEGINNING, END, Batch, Operator, Reject
from stream_dm.operators.splitting import Owned, kept_slots
from stream_dm.state.arrays import grown, read_only
from stream_dm.state.base import State, nest, unnest
from stream_dm.state.keys import KeyIndex

_UNSEEN = -(2**63)


class FirstWithin(Operator):
    """Keeps a key's first row and drops those up to `within` after it, inclusive. A dropped row prolongs nothing."""

    def __init__(self, schema: pa.Schema, keys: Sequence[str], within: int) -> None:
        if within < 0:
            raise UsageError("The interval of WITHIN must be zero or more.")
        self.schema = schema
        self._key_names, self._within = keys, min(within, END - 1)
        self._keys = KeyIndex([schema.field(name).type for name in keys])
        # For each key, the last place at which a row is a repeat.
        self._until: Array = np.zeros(0, np.int64)
        self._swept = BEGINNING

    def step(self, inputs: Sequence[Batch], reject: Reject) -> Batch:
        (batch,) = inputs
        if len(batch):
            slots = self._keys.slots([batch.rows.column(name) for name in self._key_names], len(batch))
            self._until = grown(self._until, self._keys.size, _UNSEEN)
            kept = np.empty(len(batch), np.int64)
            count = _keep_first(slots, read_only(batch.places), self._within, self._until, kept)
            batch = batch if count == len(batch) else batch.take(kept[:count])
        # A kept row outlives at most two sweeps, so they cost a constant time for each.
        if batch.times.clock > self._swept + self._within // 2:
            self._sweep(batch.times.clock)
        return batch

    def _sweep(self, clock: int) -> None:
        self._swept = clock
        until = self._until[: self._keys.size]
        expired = np.flatnonzero((until < clock) & (until != _UNSEEN))
        until[expired] = _UNSEEN
        self._keys.release(expired)
        if self._keys.sparse:
            self._until = until[self._keys.compact()]

    def keep_keys(self, owned: Owned) -> None:
        self._until = self._until[kept_slots(self._keys, owned)]

    def snapshot(self) -> State:
        until = self._until[: self._keys.size].copy()
        return nest("keys", self._keys.snapshot()) | {"until": until, "swept": np.array([self._swept])}

    def restore(self, state: State) -> None:
        self._keys.restore(unnest("keys", state))
        self._until, self._swept = state["until"], int(state["swept"][0])

    def state_bytes(self) -> int:
        return self._keys.state_bytes() + self._until.nbytes


@kernel
def _keep_first(slots: Array, places: Array, within: int, until: Array, kept: Array) -> int:
    count = 0
    for row in range(len(slots)):
        slot = np.uint64(slots[row])
        first = places[row] > until[slot]
        until[slot] = places[row] + within if first else until[slot]
        kept[np.uint64(count)] = row
        count += first
    return count
