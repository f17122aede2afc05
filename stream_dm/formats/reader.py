"""A file or pipe as batches of records, in bounded memory."""

import codecs
import json
import logging
import re
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from stream_dm.columns import Array
from stream_dm.connector import MAX_MESSAGE_BYTES
from stream_dm.errors import StreamDmError
from stream_dm.formats import framing
from stream_dm.formats.decoder import TOO_LARGE
from stream_dm.formats.layout import Layout, find_layout
from stream_dm.formats.options import TextFileOptions
from stream_dm.formats.tokens import NEWLINE, readable

log = logging.getLogger("stream_dm")

MAX_READ_BYTES = 8 * 2**20
_PIECE_BYTES = 2**20
_HEAD_BYTES = 2**14
_HEAD_LINES = 30
_LONGEST_HEAD = 2**20
_OVERSIZED_SAMPLE = 1024
_NOT_TEXT = {
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "is saved as UTF-16. Save it as UTF-8",
    (b"\x1f\x8b",): "is compressed with gzip. Unpack it, or give it a name that ends in .gz",
    (b"PK\x03\x04",): "is a spreadsheet or a zip archive. Save it as CSV, or unpack it",
    (b"PAR1\x15",): "is a Parquet file. Give it a name that ends in .parquet",
}


class Place(NamedTuple):
    byte: int = 0
    line: int = 1
    offset: int = 0
    """That of the last record."""
    head: int = 0
    """How many of the first bytes decided the layout."""
    torn: int = 0
    """The length of the last record, if the input ended where that may not have."""
    torn_lines: int = 0


class RecordReader:
    """`fetch` reads into a buffer and returns the count of bytes: 0 at the end, None if there are none for now."""

    def __init__(
        self, name: str, fetch: Callable[[memoryview], int | None], format: str, options: TextFileOptions
    ) -> None:
        self.place = Place()
        self._name, self._fetch, self._format, self._options = name, fetch, format, options
        self._buffer = memoryview(b"")
        self._exhausted = False
        self._layout: Layout | None = None
        self._in_array = False
        self._row_bytes = 128.0
        self._oversized: bytes | None = None

    @property
    def ended(self) -> bool:
        return self._exhausted and not self._buffer and self._oversized is None

    @property
    def drained(self) -> bool:
        """Whether every byte that was fetched has been handed on."""
        return not self._buffer

    def begin(self, head_bytes: int | None = None) -> bool:
        """Works out the layout and passes the header; False if too little has arrived. Given the `head` of an
        earlier place, it comes to the same layout though the file has grown."""
        is_table = self._format in ("csv", "tsv")
        size = head_bytes or _HEAD_BYTES
        head = bytes(self._fill(size))
        wanted_lines = _HEAD_LINES + (self._options.header or 0)
        while (
            is_table and not head_bytes and len(head) == size < _LONGEST_HEAD and len(head.splitlines()) < wanted_lines
        ):
            size *= 4
            head = bytes(self._fill(size))
        for signatures, advice in _NOT_TEXT.items():
            if head.startswith(signatures):
                raise StreamDmError(f"{self._name} {advice}.")
        body = head.removeprefix(codecs.BOM_UTF8)
        more_may_come = not self._exhausted and len(head) < size
        skipped: list[bytes] = []
        if is_table:
            lines = body.splitlines(keepends=True)
            whole = head_bytes or self._exhausted or body.endswith(b"\n")
            if lines and not whole and (more_may_come or len(lines) > 1):
                cut_off = len(lines.pop())
                head, body = head[:-cut_off], body[:-cut_off]
            if more_may_come and not b"".join(lines[max(0, (self._options.header or 0) - 1) :]).strip():
                return False
            self._layout, count = find_layout(self._name, lines, self._options, tabs=self._format == "tsv")
            skipped = lines[:count]
            if self._options.header is None and b"".join(skipped[:-1]).strip() and not head_bytes:
                log.info("The header of %s ends on line %d; the lines above it are passed over.", self._name, count)
        elif more_may_come and body.strip() in (b"", b"["):
            return False
        self._in_array = self._format == "json" and bool(re.match(rb"\s*\[\s*[{\]]", body))
        self.place = Place(head=len(head))
        self._advance(len(head) - len(body) + sum(map(len, skipped)), len(skipped))
        return True

    def go_to(self, place: Place) -> None:
        """Goes on from an earlier place, to which the caller has moved the input."""
        self.place, self._buffer, self._exhausted = place, memoryview(b""), False

    def read(self, max_rows: int, partition: int, stop: int | None = None) -> pa.RecordBatch | None:
        """The next records, or None if there are none for now. The input is taken to end at byte `stop`."""
        size = min(int(max_rows * self._row_bytes * 1.02) + 1024, MAX_READ_BYTES)
        while self._oversized is None:
            left = 2**62 if stop is None else stop - self.place.byte
            window = self._fill(min(size, left))
            if not window:
                return None
            final = len(window) == left or (self._exhausted and len(window) == len(self._buffer))
            data = readable(window)
            starts, ends, lines = np.empty((3, min(max_rows, len(data))), np.int32)
            count, used, passed = self._cut(data, final, starts, ends, lines)
            first_line = self.place.line
            self._advance(used, passed)
            if count:
                self._row_bytes = used / count
                messages = _gathered(data, starts[:count], ends[:count])
                if self.ended and ends[count - 1] == len(data):
                    self._note_if_torn(messages[-1].as_py(), passed - int(lines[count - 1]))
                return self._records(messages, lines[:count].astype(np.int64) + first_line, partition)
            if used:
                continue
            if len(window) > MAX_MESSAGE_BYTES:
                if self._in_array or NEWLINE in data:
                    raise StreamDmError(f"{self._name}, line {self.place.line}: {TOO_LARGE}")
                self._oversized = bytes(window[:_OVERSIZED_SAMPLE])
            elif len(window) < size:
                return None
            size = min(4 * size, MAX_MESSAGE_BYTES + 1)
        return self._pass_long_line(partition, stop)

    def _note_if_torn(self, record: bytes, lines: int) -> None:
        if self._format == "json":
            with suppress(ValueError, RecursionError):
                json.loads(record)
                return
        if not record.endswith((b"\n", b"\r")):
            self.place = self.place._replace(torn=len(record), torn_lines=lines)

    def _cut(self, data: Array, final: bool, *found: Array) -> tuple[int, int, int]:
        if self._layout:
            return framing.cut_csv(data, ord(self._layout.delimiter), final, *found)
        # In pieces, so that the mask stays in the processor's cache.
        pieces = range(0, len(data), _PIECE_BYTES)
        newlines = np.concatenate([np.flatnonzero(data[at : at + _PIECE_BYTES] == NEWLINE) + at for at in pieces])
        if self._format == "json":
            return framing.cut_json(data, newlines, self._in_array, final, *found)
        return framing.cut_lines(data, newlines, final, *found)

    def _pass_long_line(self, partition: int, stop: int | None) -> pa.RecordBatch | None:
        line = self.place.line
        while self.place.line == line and self.place.byte != stop:
            chunk = bytes(self._fill(MAX_READ_BYTES if stop is None else min(MAX_READ_BYTES, stop - self.place.byte)))
            if not chunk and not self._exhausted:
                return None
            if not chunk:
                break
            length = chunk.find(b"\n") + 1
            self._advance(length or len(chunk), 1 if length else 0)
        sample, self._oversized = self._oversized, None
        records = self._records(pa.array([sample], pa.binary()), np.array([line]), partition)
        return records.append_column("_problem", pa.array([f"{TOO_LARGE} Only its start is kept here."]))

    def _records(self, messages: pa.Array, lines: Array, partition: int) -> pa.RecordBatch:
        # Records that share a line, as in a list without line breaks, are numbered on from it.
        ramp = np.arange(len(lines))
        offsets = np.maximum(np.maximum.accumulate(lines - ramp), self.place.offset + 1) + ramp
        self.place = self.place._replace(offset=int(offsets[-1]))
        columns = {"_partition": np.full(len(lines), partition, np.int32), "_offset": offsets, "_value": messages}
        if self._layout:
            columns[self._layout.column_name()] = pa.nulls(len(lines))
        return pa.record_batch(columns)

    def _fill(self, size: int) -> memoryview:
        held = len(self._buffer)
        if held < size and not self._exhausted:
            # Arrow's pool reuses its pages, so a large read costs no page faults.
            room = memoryview(pa.allocate_buffer(size)).cast("B")
            while held < size and not self._exhausted and (count := self._fetch(room[held:])) is not None:
                held += count
                self._exhausted = not count
            if held > len(self._buffer):
                room[: len(self._buffer)] = self._buffer
                # Records keep their buffer alive, so a few must not hold a large one.
                self._buffer = room[:held] if 2 * held > size else memoryview(bytes(room[:held]))
        return self._buffer[:size]

    def _advance(self, size: int, lines: int) -> None:
        rest = self._buffer[size:]
        # A small rest is copied, so that a paused file does not hold on to its last large read.
        self._buffer = memoryview(bytes(rest)) if len(rest) < size else rest
        self.place = self.place._replace(
            byte=self.place.byte + size, line=self.place.line + lines, torn=0, torn_lines=0
        )


def _gathered(data: Array, starts: Array, ends: Array) -> pa.Array:
    """The spans as a binary column, copied only if there are gaps between them."""
    has_gaps = not np.array_equal(starts[1:], ends[:-1])
    bounds = np.column_stack((starts, ends)).ravel() if has_gaps else np.append(starts, ends[-1:])
    spans = pa.Array.from_buffers(pa.binary(), len(bounds) - 1, [None, pa.py_buffer(bounds), pa.py_buffer(data)])
    return spans.take(np.arange(0, len(bounds), 2)) if has_gaps else spans
