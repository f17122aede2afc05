"""From argument columns to the records that aggregates read."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from stream_dm.aggregates.words import bitmap, column_over, doubles, is_narrow, narrow_words, wide_words
from stream_dm.columns import Array, present

VARIABLE = -1


@dataclass(frozen=True)
class Encoded:
    """One record for each row."""

    words: Array
    """A word or a row of words for each record or, with `sizes`, all records end to end."""
    keep: Array
    sizes: Array | None = None

    def to_arrow(self) -> pa.Array:
        if self.sizes is not None:
            offsets = np.zeros(len(self.keep) + 1, np.int64)
            np.cumsum(self.sizes * 8, out=offsets[1:])
            buffers = [bitmap(self.keep), pa.py_buffer(offsets), pa.py_buffer(self.words)]
            return pa.Array.from_buffers(pa.large_binary(), len(self.keep), buffers)
        if self.words.ndim == 1:
            return column_over(self.words, self.keep, pa.int64())
        if self.words.shape[1] == 0:
            return column_over(np.zeros((len(self.keep) + 7) // 8, np.uint8), self.keep, pa.bool_())
        return column_over(self.words, self.keep, pa.binary(8 * self.words.shape[1]))


def _read_only(buffer: pa.Buffer | None, dtype: type[np.generic], item_bytes: int) -> Array:
    """Kernels are compiled for read-only arrays, whether or not Arrow would let them write."""
    array = np.frombuffer(buffer, dtype, buffer.size // item_bytes) if buffer else np.empty(0, dtype)
    array.setflags(write=False)
    return array


_NO_WORDS = _read_only(None, np.int64, 8)
_ALL_VALID = _read_only(None, np.uint8, 1)


def buffers_of(prepared: pa.Array) -> tuple[Array, Array, Array, int, int]:
    """The words, byte offsets, validity bits, first row and words a row of a column made by `to_arrow`."""
    buffers = prepared.buffers()
    validity = _ALL_VALID if buffers[0] is None else _read_only(buffers[0], np.uint8, 1)
    words = _read_only(buffers[-1], np.int64, 8)
    if len(buffers) == 3:
        return words, _read_only(buffers[1], np.int64, 8), validity, prepared.offset, VARIABLE
    return words, _NO_WORDS, validity, prepared.offset, prepared.type.bit_width // 64


def without_nulls(arguments: Sequence[pa.Array], keep: Array) -> Array:
    for column in arguments:
        if column.null_count:
            keep = keep & present(column)
    return keep


def encode_presence(arguments: Sequence[pa.Array], keep: Array) -> Encoded:
    """Records of no words."""
    return Encoded(np.empty((len(keep), 0), np.int64), without_nulls(arguments, keep))


def encode_floats(arguments: Sequence[pa.Array], keep: Array) -> Encoded:
    """The bits of one float for each argument."""
    columns = [doubles(column) for column in arguments]
    numbers = columns[0] if len(columns) == 1 else np.column_stack(columns)
    return Encoded(numbers.view(np.int64), without_nulls(arguments, keep))


def encode_value(arguments: Sequence[pa.Array], keep: Array) -> Encoded:
    """Words that compare as the first argument does."""
    column, keep = arguments[0], without_nulls(arguments, keep)
    if is_narrow(column.type):
        return Encoded(narrow_words(column), keep)
    words, sizes = wide_words(column)
    return Encoded(words, keep, sizes)


def encode_value_or_null(arguments: Sequence[pa.Array], keep: Array) -> Encoded:
    """Like `encode_value`, but a NULL is a record of no words instead of being skipped."""
    column, known = arguments[0], present(arguments[0])
    if is_narrow(column.type):
        return Encoded(narrow_words(column)[known], keep, known.astype(np.int64))
    words, sizes = wide_words(column)
    return Encoded(words[np.repeat(known, sizes)], keep, sizes * known)
