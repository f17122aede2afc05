"""Runs a program over messages, and makes columns of the cells that it filled."""

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stream_dm.columns import TIMESTAMP, Array
from stream_dm.formats.avro import kernels
from stream_dm.formats.avro.program import MESSAGES, Program, Reading
from stream_dm.formats.avro.schema import MAX_DIGITS, Node
from stream_dm.formats.convert import Converted, Converter, to_text
from stream_dm.formats.numbers import LIKELY_POINT
from stream_dm.formats.tokens import STRING, Faults, Tokens
from stream_dm.options import DAY

_MICROS = {"date": DAY, "millis": 1000, "micros": 1}
_YEAR_ONE, _YEAR_10000 = -719_162 * DAY, 2_932_897 * DAY
_HEX = np.frombuffer(b"0123456789abcdef", np.uint8)


class Cells:
    def __init__(self, program: Program, data: Array, starts: Array, ends: Array, converter: Converter) -> None:
        self._data, self._converter = data, converter
        self.codes = np.empty(len(starts), np.uint8)
        levels = np.array(program.levels, np.int64)
        stack = np.empty((kernels.MAX_DEPTH, 2), np.int64)
        self._bases = np.zeros(len(levels) + 1, np.int64)
        sizes = np.where(levels == MESSAGES, len(starts), 4 * len(starts))
        while True:
            np.cumsum(sizes, out=self._bases[1:])
            # Arrow's pool reuses its pages, so a large batch costs no page faults.
            self._cells = np.frombuffer(pa.allocate_buffer(16 * self._bases[-1]), np.int64).reshape(-1, 2)
            self._states = np.zeros(len(self._cells), np.uint8)
            counts = np.zeros(len(levels), np.int64)
            outputs = self._cells, self._states, counts, stack, self.codes
            kernels.read_messages(data, starts, ends, program.instructions, self._bases, *outputs)
            self._sizes = np.where(levels == MESSAGES, len(starts), counts[levels])
            if (self._sizes <= sizes).all():
                break
            sizes = self._sizes

    def column(self, reading: Reading | None, kind: pa.DataType, length: int) -> Converted:
        if reading is None:
            return pa.nulls(length, kind), {}
        if reading.node.kind == "union":
            found = [self.column(part, kind, length) for part in reading.parts if part] or [
                (pa.nulls(length, kind), {})
            ]
            faults = {row: fault for _, wrong in found for row, fault in wrong.items()}
            return pc.coalesce(*(column for column, _ in found)) if len(found) > 1 else found[0][0], faults
        cells, states = self._slot(reading.slot)
        if reading.node.kind == "record":
            column, faults = self._records(reading, states)
        elif reading.node.kind == "array":
            column, faults = self._arrays(reading, states)
        elif reading.node.kind in ("string", "bytes", "fixed") and not reading.node.logical:
            starts, ends = (np.multiply(cells[:, side], states, dtype=np.int32, casting="unsafe") for side in (0, 1))
            tokens = Tokens(self._data, starts, ends, states * np.uint8(STRING))
            return self._converter.convert(tokens, kind, self._converter.mark(LIKELY_POINT))
        else:
            column, faults = self._leaves(reading.node, kind, cells, states)
        column, wrong = self._converter.retyped(column, kind)
        return column, wrong | faults

    def _slot(self, slot: int) -> tuple[Array, Array]:
        own = slice(self._bases[slot], self._bases[slot] + self._sizes[slot])
        return self._cells[own], self._states[own]

    def _records(self, reading: Reading, states: Array) -> Converted:
        children = []
        faults: Faults = {}
        for field, part in zip(reading.read_as or (), reading.parts, strict=True):
            child, inner = self.column(part, field.type, len(states))
            children.append(child)
            faults = {row: f".{field.name}{fault}" for row, fault in inner.items()} | faults
        return pa.Array.from_buffers(reading.read_as, len(states), [_validity(states)], children=children), faults

    def _arrays(self, reading: Reading, states: Array) -> Converted:
        assert reading.read_as is not None
        owners = self._slot(reading.items)[0][:, 0]
        offsets = np.zeros(len(states) + 1, np.int32)
        np.cumsum(np.bincount(owners, minlength=len(states)), out=offsets[1:])
        child, inner = self.column(reading.parts[0], reading.read_as.value_type, len(owners))
        faults: Faults = {}
        for item, fault in sorted(inner.items()):
            faults.setdefault(int(owners[item]), f"[{item - offsets[owners[item]] + 1}]{fault}")
        buffers = [_validity(states), pa.py_buffer(offsets)]
        return pa.Array.from_buffers(reading.read_as, len(states), buffers, children=[child]), faults

    def _leaves(self, node: Node, kind: pa.DataType, cells: Array, states: Array) -> Converted:
        if node.logical == "decimal":
            return _decimals(node, kind, cells, states)
        numbers = cells[:, 0] * states
        if node.logical == "uuid":
            return self._uuids(numbers, states)
        if node.logical and not pa.types.is_integer(kind):
            return _times(node.logical, numbers, states)
        if node.kind == "float":
            return _plain(pa.float32(), numbers.astype(np.uint32), states), {}
        if node.kind == "boolean":
            return _plain(pa.bool_(), np.packbits(numbers != 0, bitorder="little"), states), {}
        column = _plain(pa.float64() if node.kind == "double" else pa.int64(), numbers, states)
        return pa.array(node.names, pa.string()).take(column) if node.kind == "enum" else column, {}

    def _uuids(self, starts: Array, states: Array) -> Converted:
        raw = self._data.take(starts[:, None] + np.arange(16), mode="clip")
        digits = _HEX[np.stack((raw >> 4, raw & 15), axis=2).reshape(-1, 32)]
        text = np.insert(digits, [8, 12, 16, 20], ord("-"), axis=1).ravel()
        text.flags.writeable = False
        bounds = np.arange(len(states) + 1, dtype=np.int32) * 36
        return to_text(Tokens(text, bounds[:-1], bounds[1:], states * np.uint8(STRING)))


def _validity(states: Array) -> pa.Buffer | None:
    return None if states.all() else pa.py_buffer(np.packbits(states, bitorder="little"))


def _plain(kind: pa.DataType, numbers: Array, states: Array) -> pa.Array:
    return pa.Array.from_buffers(kind, len(states), [_validity(states), pa.py_buffer(numbers)])


def _times(logical: str, numbers: Array, states: Array) -> Converted:
    unit = logical.rpartition("-")[2]
    counts, scale = (numbers // 1000, 1) if unit == "nanos" else (numbers, _MICROS[unit])
    of_day = logical.startswith("time-")
    low, high = (0, DAY) if of_day else (_YEAR_ONE, _YEAR_10000)
    outside = (counts < low // scale) | (counts >= high // scale)
    limits = "a day" if of_day else "the years 1 to 9999"
    faults = {row: f": the {logical} {numbers[row]} is outside {limits}." for row in np.flatnonzero(outside).tolist()}
    states = states & ~outside
    if logical == "date":
        return _plain(pa.date32(), counts.astype(np.int32), states), faults
    kind = pa.time64("us") if of_day else pa.timestamp("us") if logical.startswith("local") else TIMESTAMP
    return _plain(kind, counts * scale, states), faults


def _decimals(node: Node, kind: pa.DataType, cells: Array, states: Array) -> Converted:
    """As the wanted type if all fit it, which spares spelling them out."""
    limit = divmod(10**MAX_DIGITS, 2**64)
    negative = cells[:, 1] < 0
    high, low = (np.where(negative, ~cells[:, half], cells[:, half]).view(np.uint64) for half in (1, 0))
    beyond = (high > limit[0]) | ((high == limit[0]) & (low >= np.uint64(limit[1]) - negative))
    wide = (states == kernels.TOO_WIDE) | (beyond & (states == kernels.PRESENT))
    faults = dict.fromkeys(np.flatnonzero(wide).tolist(), f": its decimal has more than {MAX_DIGITS} digits.")
    column = _plain(pa.decimal128(MAX_DIGITS, node.scale), cells.copy(), (states != 0) & ~wide)
    if pa.types.is_decimal(kind) and kind.scale == node.scale:
        with suppress(pa.ArrowInvalid):
            column = column.cast(kind)
    return column, faults
