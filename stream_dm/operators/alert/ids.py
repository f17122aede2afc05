"""The `alert_id` of each notification."""

import hashlib

import numpy as np
import pyarrow as pa

from stream_dm.columns import Array
from stream_dm.jit import inline, kernel
from stream_dm.operators.base import BEGINNING
from stream_dm.state.packing import pack

_DIGITS = 32
_ODD_LOW, _ODD_HIGH = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xD6E8FEB86659FD93)


class Ids:
    """Hashes of the alert's name, a notification's columns, its place, and its rank at that place.

    The last two tell equal rows apart, and the columns tell apart runs that read different input.
    """

    def __init__(self, name: str) -> None:
        self._seed = np.frombuffer(hashlib.sha256(name.lower().encode()).digest(), "<u8", 2)
        self.position: Array = np.array([BEGINNING, 0])
        """The newest place, and the number of notifications at it."""

    def next(self, columns: list[pa.Array], places: Array) -> pa.Array:
        packed = pack(columns)
        digits = np.empty((len(places), _DIGITS), np.uint8)
        _write_ids(self._seed, packed.data, packed.offsets, np.array(places), self.position, digits)
        return pa.Array.from_buffers(pa.binary(_DIGITS), len(places), [None, pa.py_buffer(digits)]).cast(pa.string())


@inline
def _mix(word: np.uint64) -> np.uint64:
    word = (word ^ (word >> np.uint64(32))) * _ODD_HIGH
    word = (word ^ (word >> np.uint64(32))) * _ODD_HIGH
    return word ^ (word >> np.uint64(32))


@kernel
def _write_ids(seed: Array, data: Array, offsets: Array, places: Array, position: Array, digits: Array) -> None:
    for row in range(len(places)):
        if places[row] > position[0]:
            position[0], position[1] = places[row], 0
        low, high = _mix(seed[0] ^ np.uint64(position[0])), _mix(seed[1] ^ np.uint64(position[1]))
        position[1] += 1
        for at in range(offsets[row], offsets[row + 1]):
            low = (low ^ np.uint64(data[at])) * _ODD_LOW
            high = (high ^ (low >> np.uint64(32))) * _ODD_HIGH
        low = _mix(low ^ _mix(high))
        high = _mix(high ^ low)
        for digit in range(_DIGITS):
            word = low if digit < 16 else high
            nibble = np.int64((word >> np.uint64(4 * (digit % 16))) & np.uint64(15))
            digits[row, digit] = nibble + (48 if nibble < 10 else 87)
