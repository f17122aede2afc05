"""Rows into a Parquet file.

Parquet cannot be appended to, and is unreadable until it is closed. So rows gather in a hidden spool beside the
file, which survives a crash, and the file is made from the spool, in one step, whenever the run stops.
"""

import itertools
import logging
import os
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from stream_dm.connector import Output, Position, Resume, Sink
from stream_dm.errors import StreamDmError, UsageError
from stream_dm_connectors.files.names import local_path
from stream_dm_connectors.files.output_file import OutputFile, writing
from stream_dm_connectors.files.sink import FileSinkOptions

_ROW_GROUP_BYTES = 32 * 2**20
_ROW_GROUP_BATCHES = 10_000


class ParquetSink(Sink):
    def __init__(self, url: str, options: FileSinkOptions, schema: pa.Schema) -> None:
        if options.append:
            raise UsageError("A Parquet file cannot be appended to. Write .jsonl or .csv instead.")
        try:
            pq.ParquetWriter(pa.MockOutputStream(), schema).close()
        except pa.ArrowException as failure:
            raise UsageError(f"Parquet cannot hold one of these columns; cast it to TEXT. {failure}") from None
        self.path = self._target = Path(local_path(url))
        self._schema = schema
        self._columns = zlib.crc32(repr([(field.name, str(field.type)) for field in schema]).encode())
        self._spool = OutputFile(self._target.with_name(f".{self._target.name}.spool"))
        self._lazy = options.lazy
        self._opened = self._durable = False

    def open(self, resume: Resume) -> None:
        if resume.saved and resume.saved.get("columns") != self._columns:
            raise StreamDmError(
                f"{self.path} has other columns than the query now gives. Write to another file, "
                "or start it afresh with --reset <sink>."
            )
        with writing(self._target):
            self._spool.create()
            if resume.saved:
                self._spool.resume(resume.saved)
            else:
                if resume.append:
                    self._keep_earlier_rows()
                self._spool.start_at(0)
            self._spool.drop_ahead()
        self._opened, self._durable = True, resume.durable

    def write(self, outputs: Sequence[Output]) -> None:
        with writing(self._target):
            for output in outputs:
                if output.rows.num_rows:
                    self._spool.append(memoryview(output.rows.serialize()).cast("B"))

    def position(self) -> Position:
        with writing(self._target):
            return self._spool.sync() | {"columns": self._columns}

    def close(self) -> None:
        opened, self._opened = self._opened, False
        with writing(self._target):
            try:
                if opened and (self._spool.length or not self._lazy):
                    self._publish()
            finally:
                if opened and not self._durable:
                    self._spool.path.unlink(missing_ok=True)
                self._spool.close()

    def _keep_earlier_rows(self) -> None:
        """Moves the file of a sink that was reset out of the way."""
        spool = self._spool.path.stat()
        if spool.st_size and (not self._target.exists() or self._target.stat().st_mtime_ns < spool.st_mtime_ns):
            raise StreamDmError(
                f"{self._spool.path} holds rows that are not in {self.path} yet, as a run did not stop in order. "
                "Run the earlier SQL once without --reset to write them, or delete that file to give them up."
            )
        if self._target.exists():
            names = (self._target.with_stem(f"{self._target.stem}.{number}") for number in itertools.count(1))
            aside = self._target.rename(next(name for name in names if not name.exists()))
            logging.getLogger("stream_dm").warning("%s starts afresh. Its earlier rows are in %s.", self.path, aside)

    def _publish(self) -> None:
        partial = self._target.with_name(f".{self._target.name}.partial")
        try:
            with partial.open("wb") as file:
                with pq.ParquetWriter(file, self._schema) as writer:
                    for group in self._row_groups():
                        writer.write_table(group)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self._target)
        finally:
            partial.unlink(missing_ok=True)

    def _row_groups(self) -> Iterator[pa.Table]:
        with self._spool.path.open("rb") as spool:
            while (start := spool.tell()) < self._spool.length:
                batches: list[pa.RecordBatch] = []
                end = min(self._spool.length, start + _ROW_GROUP_BYTES)
                while spool.tell() < end and len(batches) < _ROW_GROUP_BATCHES:
                    batches.append(pa.ipc.read_record_batch(pa.ipc.read_message(spool), self._schema))
                yield pa.Table.from_batches(batches, self._schema).combine_chunks()
