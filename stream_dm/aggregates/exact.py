"""Sums of floats, and of their products, without any rounding.

An accumulator is a slot that holds a block, or 0 for zero. The block is a number in base 2**30 with digits
from -2**29 to 2**29 - 1, over only the range that its terms have touched, and counts of the terms that were
not finite. Since nothing is lost, a term can be taken out again, and the order of terms and merges does not
matter.
"""

import math

import numpy as np

from stream_dm.columns import Array
from stream_dm.jit import inline, kernel
from stream_dm.state.heap import allocate, copy_words, release, work_area, zero_words

_BITS = 30
_MASK = (1 << _BITS) - 1
_HALF = 1 << (_BITS - 1)
_TERM_DIGITS = 5  # a shifted term takes 84 bits; the rest is for the carries of 2**63 terms

# The place of the first digit, the number of digits, and the terms that were +inf or NaN, and -inf or NaN.
_LOWEST, _LENGTH, _ABOVE, _BELOW, _DIGITS = range(5)


@inline
def _split(number: float) -> tuple[int, int]:
    """A finite float as an integer and the power of two that scales it."""
    bits = int(np.float64(number).view(np.int64))
    exponent = bits >> 52 & 0x7FF
    mantissa = bits & ((1 << 52) - 1) | (1 << 52 if exponent else 0)
    return -mantissa if bits < 0 else mantissa, max(exponent, 1) - 1075


@kernel
def _widen(heap: Array, slot: int, lowest: int, end: int) -> None:
    old = heap[slot]
    if old:
        lowest, end = min(lowest, heap[old + _LOWEST]), max(end, heap[old + _LOWEST] + heap[old + _LENGTH])
    block = allocate(heap, _DIGITS + end - lowest)
    zero_words(heap, block, _DIGITS + end - lowest)
    if old:
        heap[block + _ABOVE], heap[block + _BELOW] = heap[old + _ABOVE], heap[old + _BELOW]
        copy_words(heap, block + _DIGITS + heap[old + _LOWEST] - lowest, old + _DIGITS, heap[old + _LENGTH])
    heap[block + _LOWEST], heap[block + _LENGTH] = lowest, end - lowest
    release(heap, slot)
    heap[slot] = block


@inline
def _cover(heap: Array, slot: int, lowest: int, end: int) -> int:
    """Makes room for the digits at places `lowest` to `end`, and returns the address of the first."""
    block = heap[slot]
    if block == 0 or lowest < heap[block + _LOWEST] or end > heap[block + _LOWEST] + heap[block + _LENGTH]:
        _widen(heap, slot, lowest, end)
        block = heap[slot]
    return int(block + _DIGITS + lowest - heap[block + _LOWEST])


@inline
def _add_to_digit(heap: Array, at: int, amount: int) -> int:
    """Returns the carry."""
    total: int = heap[at] + amount + _HALF
    heap[at] = (total & _MASK) - _HALF
    return total >> _BITS


@kernel
def _add_scaled(heap: Array, slot: int, integer: int, exponent: int) -> None:
    place = exponent // _BITS
    shift = exponent - place * _BITS
    at = _cover(heap, slot, place, place + _TERM_DIGITS)
    carry = _add_to_digit(heap, at, (integer & _MASK) << shift)
    carry = _add_to_digit(heap, at + 1, carry + (integer >> _BITS << shift))
    carry = _add_to_digit(heap, at + 2, carry)
    at += 3
    while carry:
        carry = _add_to_digit(heap, at, carry)
        at += 1


@kernel
def add_float(heap: Array, slot: int, number: float, sign: int) -> None:
    """Adds a term (`sign` 1) or takes it out again (-1)."""
    if not math.isfinite(number):
        if heap[slot] == 0:
            _widen(heap, slot, heap[slot], heap[slot])
        heap[heap[slot] + _ABOVE] += 0 if number < 0 else sign
        heap[heap[slot] + _BELOW] += 0 if number > 0 else sign
    elif number != 0:
        mantissa, exponent = _split(number)
        _add_scaled(heap, slot, sign * mantissa, exponent)


@kernel
def add_product(heap: Array, slot: int, left: float, right: float, sign: int) -> None:
    """Adds or takes out `left * right`, unless one of them is not finite."""
    if left == 0 or right == 0 or not (math.isfinite(left) and math.isfinite(right)):
        return
    first, exponent = _split(sign * left)
    second, second_exponent = _split(right)
    exponent += second_exponent
    first_high, first_low = first >> 27, first & (1 << 27) - 1
    second_high, second_low = second >> 27, second & (1 << 27) - 1
    _add_scaled(heap, slot, first_high * second_high, exponent + 54)
    _add_scaled(heap, slot, first_high * second_low + first_low * second_high, exponent + 27)
    _add_scaled(heap, slot, first_low * second_low, exponent)


@kernel
def add_accumulator(heap: Array, slot: int, other_slot: int) -> None:
    other = heap[other_slot]
    if other == 0:
        return
    lowest, length = heap[other + _LOWEST], heap[other + _LENGTH]
    at = _cover(heap, slot, lowest, lowest + length)
    carry = 0
    index = 0
    while index < length or carry:
        carry = _add_to_digit(heap, at + index, carry + (heap[other + _DIGITS + index] if index < length else 0))
        index += 1
    heap[heap[slot] + _ABOVE] += heap[other + _ABOVE]
    heap[heap[slot] + _BELOW] += heap[other + _BELOW]


@inline
def is_finite(heap: Array, slot: int) -> bool:
    block = heap[slot]
    return bool(block == 0 or heap[block + _ABOVE] + heap[block + _BELOW] == 0)


@kernel
def rounded(heap: Array, slot: int) -> float:
    """The float nearest to the sum."""
    block = heap[slot]
    if block == 0:
        return 0.0
    if heap[block + _ABOVE]:
        return math.nan if heap[block + _BELOW] else math.inf
    if heap[block + _BELOW]:
        return -math.inf
    return _round_digits(heap, block + _DIGITS, heap[block + _LENGTH], heap[block + _LOWEST])


@inline
def _digit(heap: Array, digits: int, index: int) -> int:
    return int(heap[digits + index]) if index >= 0 else 0


@inline
def _highest(heap: Array, digits: int, length: int) -> int:
    """The index of the highest digit that is not zero; negative if there is none."""
    index = length - 1
    while index >= 0 and heap[digits + index] == 0:
        index -= 1
    return index


@kernel
def _round_digits(heap: Array, digits: int, length: int, lowest: int) -> float:
    top = _highest(heap, digits, length)
    if top < 0:
        return 0.0
    high = (heap[digits + top] << _BITS) + _digit(heap, digits, top - 1)
    low = (_digit(heap, digits, top - 2) << _BITS) + _digit(heap, digits, top - 3)
    rest = _digit(heap, digits, _highest(heap, digits, top - 3))
    # Keep about 60 bits, rounded to odd, so that the conversion to a float is the only true rounding.
    shift = 7 - _split(float(high))[1]
    dropped = 2 * _BITS - shift
    kept = (high << shift) + ((low - (1 if rest < 0 else 0)) >> dropped)
    if rest or low & (1 << dropped) - 1:
        kept |= 1
    return math.ldexp(float(kept), (lowest + top - 1) * _BITS - shift)


@inline
def _multiply_into(heap: Array, target: int, factor: int, block: int) -> None:
    if factor:
        for index in range(_highest(heap, block + _DIGITS, heap[block + _LENGTH]) + 1):
            product = factor * heap[block + _DIGITS + index]
            heap[target + index] += product & _MASK
            heap[target + index + 1] += product >> _BITS


@kernel
def comoment(heap: Array, rows: int, products_slot: int, left_slot: int, right_slot: int) -> float:
    """rows * sum(left * right) - sum(left) * sum(right), rounded once."""
    products, left, right = heap[products_slot], heap[left_slot], heap[right_slot]
    lowest, end = 1000, -1000
    if products:
        lowest = heap[products + _LOWEST]
        end = lowest + heap[products + _LENGTH] + 3
    if left and right:
        place = heap[left + _LOWEST] + heap[right + _LOWEST]
        lowest, end = min(lowest, place), max(end, place + heap[left + _LENGTH] + heap[right + _LENGTH] + 1)
    digits = work_area(heap)
    zero_words(heap, digits, end - lowest)
    if products:
        for index in range(3):
            target = digits + heap[products + _LOWEST] - lowest + index
            _multiply_into(heap, target, rows >> _BITS * index & _MASK, products)
    if left and right:
        for index in range(heap[left + _LENGTH]):
            target = digits + heap[left + _LOWEST] + heap[right + _LOWEST] - lowest + index
            _multiply_into(heap, target, -heap[left + _DIGITS + index], right)
    carry = 0
    for index in range(end - lowest):
        carry = _add_to_digit(heap, digits + index, carry)
    return _round_digits(heap, digits, end - lowest, lowest)
