"""Rows of any type as byte strings that compare as the rows do in SQL.

Each value is a marker, which puts NULLs last, and a body. A number's body is big-endian with its sign
flipped. Text is escaped and ends in a zero. A list or struct is the text of its packed parts.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from stream_dm.columns import Array, present, values
from stream_dm.errors import StreamDmError
from stream_dm.jit import kernel
from stream_dm.state.arrays import read_only

_VALUE, _NULL = 2, 3
_END, _ESCAPE = 0, 1
_SIGN = np.int64(-(2**63))
_INTERVAL = np.dtype([("months", np.int32), ("days", np.int32), ("nanoseconds", np.int64)])


class Packed(NamedTuple):
    """Row i is `data[offsets[i]:offsets[i + 1]]`."""

    data: Array
    offsets: Array

    @staticmethod
    def of_binary(column: pa.Array) -> "Packed":
        """The bytes of a text or binary column as they are."""
        if len(column) == 0:
            return Packed(np.empty(0, np.uint8), np.zeros(1, np.int64))
        _, offsets, data = column.buffers()
        large = pa.types.is_large_binary(column.type) or pa.types.is_large_string(column.type)
        bounds = np.frombuffer(offsets, np.int64 if large else np.int32, column.offset + len(column) + 1)
        return Packed(np.frombuffer(data or b"", np.uint8), bounds[column.offset :].astype(np.int64))

    def to_binary(self) -> pa.Array:
        buffers = [None, pa.py_buffer(self.offsets), pa.py_buffer(self.data)]
        return pa.Array.from_buffers(pa.large_binary(), len(self.offsets) - 1, buffers)


def pack(columns: Sequence[pa.Array]) -> Packed:
    """One byte string for each row of one or more columns. All NaNs are equal, and so are both zeros."""
    fields: list[tuple[Array, Array, Array | int]] = []
    offsets = np.zeros(len(columns[0]) + 1, np.int64)
    fixed = 0
    for column in columns:
        column = column.cast(plain) if (plain := _plain(column.type)) != column.type else column
        valid = read_only(present(column))
        if widths := _number_widths(plain):
            fields += [(valid, read_only(n), w) for n, w in zip(_numbers(column), widths, strict=True)]
            fixed += sum(widths) + len(widths)
        else:
            text = _as_text(column)
            field = (valid, read_only(text.data), text.offsets)
            fields.append(field)
            _measure_text(*field, offsets)
    _accumulate(offsets, fixed)
    data = np.empty(offsets[-1], np.uint8)
    at = offsets[:-1].copy()
    for valid, body, extent in fields:
        if isinstance(extent, int):
            _write_numbers(valid, body, extent, data, at)
        else:
            _write_text(valid, body, extent, data, at)
    return Packed(data, offsets)


def unpack(packed: Packed, types: Sequence[pa.DataType]) -> list[pa.Array]:
    """The reverse of `pack`."""
    data, at = read_only(packed.data), packed.offsets[:-1].astype(np.int64)
    room = int(packed.offsets[-1] - packed.offsets[0])
    columns = []
    for wanted in types:
        plain = _plain(wanted)
        valid = np.empty(len(at), np.bool_)
        if widths := _number_widths(plain):
            numbers = np.empty((len(widths), len(at)), np.int64)
            for part, width in zip(numbers, widths, strict=True):
                _read_numbers(data, at, width, valid, part)
            column = _from_numbers(numbers, valid, plain)
        else:
            text = Packed(np.empty(room, np.uint8), np.zeros(len(at) + 1, np.int64))
            _read_text(data, at, valid, text.data, text.offsets)
            column = _from_text(Packed(text.data[: text.offsets[-1]], text.offsets), valid, plain)
        if pa.types.is_null(wanted):
            column = pa.nulls(len(at))
        columns.append(column if column.type == wanted else column.cast(wanted))
    return columns


def _plain(kind: pa.DataType) -> pa.DataType:
    """The type in which a column is packed."""
    if pa.types.is_boolean(kind) or pa.types.is_null(kind):
        return pa.int8()
    if pa.types.is_floating(kind):
        return pa.float64()
    if pa.types.is_dictionary(kind):
        return _plain(kind.value_type)
    if pa.types.is_fixed_size_list(kind) or pa.types.is_large_list(kind):
        return pa.list_(kind.value_type)
    return kind


def _number_widths(kind: pa.DataType) -> tuple[int, ...]:
    """The bytes of each integer that a value consists of; none for values of varying length."""
    if pa.types.is_decimal128(kind):
        return (8, 8)
    if pa.types.is_interval(kind):
        return (4, 4, 8)
    return (kind.byte_width,) if pa.types.is_primitive(kind) else ()


def _numbers(column: pa.Array) -> list[Array]:
    kind = column.type
    if pa.types.is_floating(kind):
        doubles = values(column, np.float64)
        return [_flip_negatives(np.where(np.isnan(doubles), np.nan, doubles + 0.0).view(np.int64))]
    if kind.byte_width == 16:
        both = values(column, np.complex128)
        if pa.types.is_interval(kind):
            return [both.view(_INTERVAL)[name].astype(np.int64) for name in _INTERVAL.names or ()]
        return [both.view(np.int64)[1::2], both.view(np.int64)[::2] ^ _SIGN]
    signed = values(column, np.dtype(f"i{kind.byte_width}").type)
    if pa.types.is_unsigned_integer(kind):
        signed = signed ^ np.iinfo(signed.dtype).min
    return [signed.astype(np.int64, copy=False)]


def _from_numbers(numbers: Array, valid: Array, kind: pa.DataType) -> pa.Array:
    body: Array
    if pa.types.is_floating(kind):
        body = _flip_negatives(numbers[0])
    elif pa.types.is_interval(kind):
        body = np.rec.fromarrays(list(numbers), dtype=_INTERVAL).view(np.uint8)
    elif pa.types.is_decimal128(kind):
        body = np.column_stack([numbers[1] ^ _SIGN, numbers[0]])
    else:
        body = numbers[0].astype(f"i{kind.byte_width}")
        if pa.types.is_unsigned_integer(kind):
            body ^= np.iinfo(body.dtype).min
    return pa.Array.from_buffers(kind, len(valid), [_bitmap(valid), pa.py_buffer(body)])


def _flip_negatives(bits: Array) -> Array:
    """Between the bits of doubles and integers in the same order."""
    flipped: Array = bits ^ ((bits >> 63) & ~_SIGN)
    return flipped


def _bitmap(valid: Array) -> pa.Buffer | None:
    return None if valid.all() else pa.py_buffer(np.packbits(valid, bitorder="little"))


def _as_text(column: pa.Array) -> Packed:
    kind = column.type
    if pa.types.is_struct(kind):
        return pack(column.flatten())
    if pa.types.is_list(kind) or pa.types.is_map(kind):
        bounds = column.offsets.to_numpy() if len(column) else np.zeros(1, np.int32)
        # Packed twice, each element ends in its only zero, which tells them apart whatever their type.
        elements = pack([pack([column.values[bounds[0] : bounds[-1]]]).to_binary()])
        return Packed(elements.data, elements.offsets[bounds - bounds[0]])
    if kind not in (pa.string(), pa.binary(), pa.large_string(), pa.large_binary()):
        raise StreamDmError(f"Values of type {kind} cannot be grouped or compared. Cast them to TEXT.")
    return Packed.of_binary(column)


def _from_text(text: Packed, valid: Array, kind: pa.DataType) -> pa.Array:
    if pa.types.is_struct(kind):
        filled = Packed(text.data, np.append(text.offsets[:-1][valid], text.offsets[-1]))
        structs = pa.StructArray.from_arrays(unpack(filled, [f.type for f in kind]), fields=list(kind))
        return structs.take(pa.array(np.cumsum(valid) - 1, mask=~valid))
    if pa.types.is_list(kind) or pa.types.is_map(kind):
        ends = np.append(0, np.flatnonzero(text.data == _END) + 1)
        (once,) = unpack(Packed(text.data, ends), [pa.large_binary()])
        elements = unpack(Packed.of_binary(once), [kind.field(0).type])
        bounds = pa.py_buffer(np.searchsorted(ends, text.offsets).astype(np.int32))
        return pa.Array.from_buffers(kind, len(valid), [_bitmap(valid), bounds], children=elements)
    large = kind in (pa.large_string(), pa.large_binary())
    bounds = pa.py_buffer(text.offsets if large else text.offsets.astype(np.int32))
    return pa.Array.from_buffers(kind, len(valid), [_bitmap(valid), bounds, pa.py_buffer(text.data)])


@kernel
def _measure_text(valid: Array, text: Array, bounds: Array, sizes: Array) -> None:
    escapes = 0
    for i in range(bounds[0], bounds[-1]):
        escapes += text[np.uint64(i)] <= _ESCAPE
    for row in range(len(valid)):
        size = 1
        if valid[row]:
            size += bounds[row + 1] - bounds[row] + 1
            if escapes:
                for i in range(bounds[row], bounds[row + 1]):
                    size += text[i] <= _ESCAPE
        sizes[row + 1] += size


@kernel
def _accumulate(sizes: Array, fixed: int) -> None:
    total = 0
    for row in range(1, len(sizes)):
        total += sizes[row] + fixed
        sizes[row] = total


@kernel
def _write_text(valid: Array, text: Array, bounds: Array, data: Array, at: Array) -> None:
    for row in range(len(valid)):
        to = at[row] + 1
        data[to - 1] = _VALUE if valid[row] else _NULL
        if valid[row]:
            for i in range(bounds[row], bounds[row + 1]):
                byte = text[np.uint64(i)]
                if byte <= _ESCAPE:
                    data[np.uint64(to)] = _ESCAPE
                    to += 1
                    data[np.uint64(to)] = byte + 1
                else:
                    data[np.uint64(to)] = byte
                to += 1
            data[to] = _END
            to += 1
        at[row] = to


@kernel
def _read_text(data: Array, at: Array, valid: Array, text: Array, bounds: Array) -> None:
    to = 0
    for row in range(len(at)):
        i = at[row] + 1
        valid[row] = data[i - 1] == _VALUE
        if valid[row]:
            while data[i] != _END:
                escaped = int(data[i] == _ESCAPE)
                text[to] = data[i + escaped] - escaped
                to += 1
                i += 1 + escaped
            i += 1
        at[row] = i
        bounds[row + 1] = to


@kernel
def _write_numbers(valid: Array, numbers: Array, width: int, data: Array, at: Array) -> None:
    for row in range(len(valid)):
        to = np.uint64(at[row])
        at[row] += 1 + width
        data[to] = _VALUE if valid[row] else _NULL
        number = (numbers[row] << (64 - 8 * width)) ^ _SIGN if valid[row] else 0
        if width == 8:  # a constant bound makes this one store
            for i in range(8):
                data[to + np.uint64(1 + i)] = (number >> (56 - 8 * i)) & 255
        else:
            for i in range(width):
                data[to + np.uint64(1 + i)] = (number >> (56 - 8 * i)) & 255


@kernel
def _read_numbers(data: Array, at: Array, width: int, valid: Array, numbers: Array) -> None:
    for row in range(len(at)):
        valid[row] = data[at[row]] == _VALUE
        number = np.int64(data[at[row] + 1]) - 128
        for i in range(2, width + 1):
            number = (number << 8) | np.int64(data[at[row] + i])
        numbers[row] = number
        at[row] += 1 + width
