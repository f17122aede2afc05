"""A run of 64-bit words for each key, all in one array."""

from typing import NamedTuple

import numpy as np

from stream_dm.columns import Array
from stream_dm.jit import inline, kernel
from stream_dm.state.arrays import grown
from stream_dm.state.base import State

# A key's words are data[HEAD:TAIL], and it may write on up to LIMIT.
HEAD, TAIL, LIMIT = range(3)


class Arena(NamedTuple):
    data: Array
    runs: Array
    top: Array
    """One number: where the unused part of `data` starts."""

    @staticmethod
    def empty() -> "Arena":
        return Arena(np.empty(0, np.int64), np.zeros((0, 3), np.int64), np.zeros(1, np.int64))

    def for_keys(self, keys: int) -> "Arena":
        return self._replace(runs=grown(self.runs, keys))

    def repacked(self, wanted: int) -> "Arena":
        """A copy without the abandoned words, in which any one run can grow by `wanted`."""
        live = int((self.runs[:, TAIL] - self.runs[:, HEAD]).sum())
        # Room in proportion to the keys too, since repacking visits them all.
        data = np.empty(4 * live + 2 * wanted + len(self.runs) + 256, np.int64)
        packed = Arena(data, np.empty_like(self.runs), np.zeros(1, np.int64))
        _repack(self, packed)
        return packed

    def snapshot(self) -> State:
        data, runs, top = self.repacked(0)
        return {"data": data[: top[0]], "runs": runs, "top": top}

    def state_bytes(self) -> int:
        return 8 * int(self.top[0]) + self.runs.nbytes


@inline
def copy_words(source: Array, start: int, target: Array, to: int, count: int) -> None:
    for i in range(count):
        target[np.uint64(to + i)] = source[np.uint64(start + i)]


@kernel
def make_room(arena: Arena, slot: int, extra: int) -> bool:
    """Lets a run grow by `extra` words, moving it if need be. False when the arena must be repacked first."""
    data, runs, top = arena
    if runs[slot, TAIL] + extra <= runs[slot, LIMIT]:
        return True
    live = runs[slot, TAIL] - runs[slot, HEAD]
    room = (live + extra) * 3 // 2
    if top[0] + room > len(data):
        return False
    copy_words(data, runs[slot, HEAD], data, top[0], live)
    runs[slot, HEAD], runs[slot, TAIL], runs[slot, LIMIT] = top[0], top[0] + live, top[0] + room
    top[0] += room
    return True


@kernel
def _repack(source: Arena, target: Arena) -> None:
    top = 0
    for slot in range(len(source.runs)):
        live = source.runs[slot, TAIL] - source.runs[slot, HEAD]
        copy_words(source.data, source.runs[slot, HEAD], target.data, top, live)
        target.runs[slot, HEAD] = top
        top += live
        target.runs[slot, TAIL] = target.runs[slot, LIMIT] = top
    target.top[0] = top
