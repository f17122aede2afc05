"""One input file, read up to the size that it had when it was found."""

import gzip
import io
import logging
import os
import stat
import time
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from stream_dm.connector import MAX_MESSAGE_BYTES, Position
from stream_dm.errors import StreamDmError
from stream_dm.formats.options import TextFileOptions
from stream_dm.formats.reader import MAX_READ_BYTES, Place, RecordReader
from stream_dm_connectors.files.names import is_gzip

log = logging.getLogger("stream_dm")

_CHECKED_BYTES = 2**19
_QUIET_SECONDS = 0.25


def _changed(path: str) -> StreamDmError:
    return StreamDmError(
        f"{path} was replaced, shortened or removed after reading began, so the run cannot go on from where it was. "
        "Put the file back, or read the stream again from its start with --reset <stream>."
    )


class _Reopening(io.RawIOBase):
    """The first bytes of a file, which is open only during a read, so that any number can be read side by side."""

    def __init__(self, path: str, found: os.stat_result, size: int) -> None:
        self._path, self._found, self._size = path, found, size
        self._at = 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset
        return offset

    def tell(self) -> int:
        return self._at

    def readinto(self, buffer: Any) -> int:
        room = memoryview(buffer)[: self._size - self._at]
        with open(self._path, "rb") as file:
            file.seek(self._at)
            if file.readinto(room) < len(room) or not os.path.samestat(os.fstat(file.fileno()), self._found):
                raise _changed(self._path)
        self._at += len(room)
        return len(room)


class Partition(ABC):
    """Its position holds the file's size, a checksum of both ends of that much, and where reading stands."""

    def __init__(self, number: int, path: str, saved: Position) -> None:
        self.number, self.path = number, path
        self.position = saved
        self.ended = False
        self.size = 0
        if saved.get("ended") and not os.path.exists(path):
            self.ended = True
            return
        with self._reporting():
            self._found = os.stat(path)
        if not stat.S_ISREG(self._found.st_mode):
            raise StreamDmError(f"{path} is not a regular file. To read a pipe, use FROM '-'.")
        self.size = self._size_to_read()
        self._verify(saved)
        self.ended = bool(saved.get("ended")) and saved["size"] == self.size

    def read(self, max_rows: int) -> pa.RecordBatch | None:
        with self._reporting():
            records, at, self.ended = self._next(max_rows, None)
            self.position = {
                "file": self.path,
                "size": self.size,
                "checksum": self._whole,
                "at": at,
                "ended": self.ended,
            }
        if self.ended:
            self.rest()
        return self._named(records) if records is not None else None

    def reread(self, until: Position) -> list[pa.RecordBatch]:
        if until.get("size") != self.position.get("size"):
            self._verify(until)
        batches = []
        with self._reporting():
            while "at" in until and (records := self._next(2**16, until["at"])[0]) is not None:
                batches.append(self._named(records))
        self.position = until
        self.ended = bool(until.get("ended")) and until["size"] == self.size
        if until.get("ended"):
            self.rest()
        return batches

    @abstractmethod
    def bytes_read(self) -> float: ...

    @abstractmethod
    def rest(self) -> None:
        """Lets go of its buffers and handles. A later read finds its place again."""

    @abstractmethod
    def _next(self, max_rows: int, stop: Position) -> tuple[pa.RecordBatch | None, Position, bool]:
        """Records before `stop`, where reading then stands, and whether that is the end."""

    def _size_to_read(self) -> int:
        return self._found.st_size

    def _verify(self, position: Position) -> None:
        if "size" in position:
            with self._reporting():
                if position["size"] > self.size or self._checksum(position["size"]) != position["checksum"]:
                    raise _changed(self.path)

    @cached_property
    def _whole(self) -> int:
        return self._checksum(self.size)

    def _checksum(self, size: int) -> int:
        file = _Reopening(self.path, self._found, self.size)
        head = file.read(min(size, _CHECKED_BYTES))
        file.seek(max(len(head), size - _CHECKED_BYTES))
        return zlib.crc32(file.read(size - file.tell()), zlib.crc32(head))

    def _named(self, records: pa.RecordBatch) -> pa.RecordBatch:
        name = pa.scalar(os.fsencode(self.path).decode(errors="backslashreplace"), pa.string())
        return records.append_column("_file", pa.repeat(name, records.num_rows))

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise _changed(self.path) from None
        except (OSError, EOFError, zlib.error, pa.ArrowException) as failure:
            reason = getattr(failure, "strerror", None) or str(failure).strip().rstrip(".")
            raise StreamDmError(f"Cannot read {self.path}: {reason}.") from None


class TextPartition(Partition):
    def __init__(self, number: int, path: str, saved: Position, format: str, options: TextFileOptions) -> None:
        super().__init__(number, path, saved)
        self._format, self._options = format, options
        self._open: tuple[_Reopening, RecordReader] | None = None

    def bytes_read(self) -> float:
        return self._open[0].tell() if self._open else 0

    def rest(self) -> None:
        self._open = None

    def _next(self, max_rows: int, stop: Position) -> tuple[pa.RecordBatch | None, Position, bool]:
        until = Place(*stop) if stop else None
        if self._open is None:
            raw = _Reopening(self.path, self._found, self.size)
            file = gzip.GzipFile(fileobj=raw, mode="rb") if is_gzip(self.path) else raw
            reader = RecordReader(self.path, file.readinto, self._format, self._options)
            saved = Place(*self.position.get("at", ()))
            reader.begin(saved.head or (until.head if until else None))
            if saved.torn and (until is None or until.byte > saved.byte):
                file.seek(saved.byte)
                saved = self._mended(saved, file.read(1))
            if saved.head:
                file.seek(saved.byte)
                reader.go_to(saved)
            self._open = raw, reader
        reader = self._open[1]
        records = reader.read(max_rows, self.number, until.byte if until else None)
        return records, list(reader.place), reader.ended

    def _mended(self, place: Place, following: bytes | None) -> Place:
        """Goes back to the start of a record that was read before all of it was written."""
        if not following or following in b"\r\n":
            return place
        line = place.line - place.torn_lines
        log.warning("%s, line %d was unfinished when the last run read it. It is now read whole.", self.path, line)
        return Place(place.byte - place.torn, line, place.offset - 1, place.head)

    def _size_to_read(self) -> int:
        """A file that is being written mostly ends inside a line, so this waits a moment for the rest of it."""
        size = self._found.st_size
        if is_gzip(self.path) or not size or not 0 <= time.time() - self._found.st_mtime < _QUIET_SECONDS:
            return size
        with self._reporting(), open(self.path, "rb") as file:
            file.seek(size - 1)
            rest = file.readline(MAX_MESSAGE_BYTES)
            while not rest.endswith(b"\n") and 0 <= time.time() - self._found.st_mtime < _QUIET_SECONDS:
                time.sleep(0.01)
                rest += file.readline(MAX_MESSAGE_BYTES - len(rest))
        return size - 1 + len(rest)


class ParquetPartition(Partition):
    def __init__(self, number: int, path: str, saved: Position) -> None:
        super().__init__(number, path, saved)
        self._row: int = saved.get("at", 0)
        self._total = 0
        self._batches: Iterator[pa.RecordBatch] | None = None
        self._unread: pa.RecordBatch | None = None

    def bytes_read(self) -> float:
        return self.size * self._row / self._total if self._total else 0

    def rest(self) -> None:
        self._batches = self._unread = None

    def _next(self, max_rows: int, stop: Position) -> tuple[pa.RecordBatch | None, Position, bool]:
        if stop is not None and (max_rows := min(max_rows, stop - self._row)) <= 0:
            return None, self._row, False
        self._batches = self._batches or self._from_row(max_rows)
        rows = self._unread or next(self._batches, None)
        if rows is None:
            return None, self._row, True
        rows, self._unread = rows.slice(0, max_rows), rows.slice(min(max_rows, len(rows)))
        columns = [
            column.dictionary_decode() if pa.types.is_dictionary(column.type) else column for column in rows.columns
        ]
        records = {
            "_partition": np.full(len(rows), self.number, np.int32),
            "_offset": np.arange(self._row, self._row + len(rows)) + 1,
            "_fields": pa.StructArray.from_arrays(columns, rows.schema.names),
        }
        self._row += len(rows)
        return pa.record_batch(records), self._row, self._row == self._total

    def _from_row(self, max_rows: int) -> Iterator[pa.RecordBatch]:
        import pyarrow.parquet as pq

        with open(self.path, "rb") as raw:
            if not os.path.samestat(os.fstat(raw.fileno()), self._found):
                raise _changed(self.path)
            file = pq.ParquetFile(raw, buffer_size=2**16, pre_buffer=False, page_checksum_verification=True)
            self._total = file.metadata.num_rows
            skip = self._row
            for index in range(file.num_row_groups):
                group = file.metadata.row_group(index)
                if skip >= group.num_rows:
                    skip -= group.num_rows
                    continue
                fitting = MAX_READ_BYTES * group.num_rows // max(1, group.total_byte_size)
                size = max(1, min(max(max_rows, 4096), fitting, 2**16))
                for batch in file.iter_batches(size, [index], use_threads=False):
                    if skip < len(batch):
                        yield batch.slice(skip)
                    skip = max(0, skip - len(batch))
