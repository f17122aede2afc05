"""Sorts byte strings several times faster than by comparing them."""

import numpy as np
import pyarrow.compute as pc

from stream_dm.columns import Array
from stream_dm.jit import kernel
from stream_dm.state.packing import Packed

_LEADING_BYTES = 48


def sort_order(strings: Packed) -> Array:
    """The stable permutation that sorts the strings.

    Their leading bytes become the digits of one integer, each with only the range that occurs at its
    position, so common prefixes and decimal digits take little room. Only strings that then tie are compared.
    """
    count = len(strings.offsets) - 1
    row_bits = count.bit_length()
    numbers = np.empty(count, np.int64)
    _abbreviate(strings.data, strings.offsets, row_bits, np.empty((3, _LEADING_BYTES), np.int64), numbers)
    numbers.sort()
    order = numbers & ((1 << row_bits) - 1)
    numbers >>= row_bits
    same = numbers[1:] == numbers[:-1]
    if same.any():
        tied = np.append(same, False) | np.append(False, same)
        rows = order[tied]
        order[tied] = rows[pc.array_sort_indices(strings.to_binary().take(rows)).to_numpy()]
    return order


@kernel
def _abbreviate(data: Array, offsets: Array, row_bits: int, scratch: Array, numbers: Array) -> None:
    least, most, weights = scratch[0], scratch[1], scratch[2]
    for position in range(_LEADING_BYTES):
        least[position], most[position] = 255, 0
    shortest, longest = _LEADING_BYTES, 0
    for row in range(len(numbers)):
        start = offsets[row]
        length = min(offsets[row + 1] - start, _LEADING_BYTES)
        shortest, longest = min(shortest, length), max(longest, length)
        for position in range(length):
            byte = np.int64(data[np.uint64(start + position)])
            least[position], most[position] = min(least[position], byte), max(most[position], byte)
    room, first, stop = 1 << (62 - row_bits), 0, 0
    while stop < longest:
        # Where some strings have ended, they take the digit 0.
        least[stop] -= stop >= shortest
        room //= most[stop] - least[stop] + 1
        if room == 0:
            break
        weights[stop] = room << row_bits
        first += first == stop and most[stop] == least[stop]
        stop += 1
    for row in range(len(numbers)):
        start, number = offsets[row], row
        for position in range(first, min(offsets[row + 1] - start, stop)):
            at = np.uint64(position)
            number += (np.int64(data[np.uint64(start + position)]) - least[at]) * weights[at]
        numbers[row] = number
