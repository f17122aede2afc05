"""All of a run's state at one step."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from stream_dm.errors import StreamDmError
from stream_dm.state import codec
from stream_dm.state.base import Chunk, State
from stream_dm.state.store import Store

LATEST = "checkpoint"
BEFORE_FLUSH = "before-flush"

_CHUNKS = "chunks"


@dataclass(frozen=True)
class Checkpoint:
    facts: dict[str, Any]
    state: State


def save_checkpoint(store: Store, name: str, checkpoint: Checkpoint) -> None:
    """Writes the chunks that are new, then the checkpoint, then deletes the chunks that none refers to."""
    stored = set(store.names(_CHUNKS))
    chunks = {_chunk_name(value.id): value for value in checkpoint.state.values() if isinstance(value, Chunk)}
    for chunk_name in chunks.keys() - stored:
        store.put(chunk_name, codec.encode({}, {"rows": chunks[chunk_name].rows}))
    store.put(name, codec.encode(checkpoint.facts, checkpoint.state))
    unused = stored - chunks.keys()
    if unused and (other := _read(store, BEFORE_FLUSH if name == LATEST else LATEST)):
        unused -= {_chunk_name(value) for value in other.state.values() if isinstance(value, str)}
    for chunk_name in unused:
        store.delete(chunk_name)


def load_checkpoint(store: Store, name: str = LATEST) -> Checkpoint | None:
    record = _read(store, name, partial(_load_chunk, store))
    return Checkpoint(record.facts, record.state) if record else None


def checkpoint_facts(store: Store) -> dict[str, Any]:
    record = _read(store, LATEST)
    return record.facts if record else {}


def _load_chunk(store: Store, chunk_id: str) -> Chunk:
    record = _read(store, _chunk_name(chunk_id))
    if record is None:
        raise _damaged(store, f"{_chunk_name(chunk_id)} is missing")
    return Chunk(record.state["rows"], chunk_id)


def _read(store: Store, name: str, load_chunk: Any = None) -> codec.Record | None:
    buffer = store.get(name)
    try:
        return None if buffer is None else codec.decode(buffer, load_chunk)
    except codec.Damaged:
        raise _damaged(store, f"{name} does not match its checksum") from None


def _chunk_name(chunk_id: str) -> str:
    return f"{_CHUNKS}/{chunk_id}"


def _damaged(store: Store, what: str) -> StreamDmError:
    return StreamDmError(
        f"The checkpoint in {store.location} is damaged ({what}), so it was not loaded. Restore the state from a "
        "backup, or move it away to start afresh."
    )
