"""The shape of saved state."""

import uuid
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import pyarrow as pa


@dataclass(frozen=True)
class Chunk:
    """Rows that never change. A store writes them once, and every later checkpoint refers to them by id."""

    rows: pa.RecordBatch
    id: str = field(default_factory=lambda: uuid.uuid4().hex)


# Each value is a numpy array of numbers or booleans (any shape), an Arrow record batch or a Chunk. Arrays in a
# snapshot are copies, since they are written out while the next steps run. Restored arrays are writable and
# belong to whoever receives them.
State: TypeAlias = dict[str, Any]


def nest(prefix: str, state: State) -> State:
    """A part's state, under the part's name."""
    return {f"{prefix}/{name}": value for name, value in state.items()}


def unnest(prefix: str, state: State) -> State:
    """The reverse of `nest`; empty when the part was not saved."""
    start = f"{prefix}/"
    return {name.removeprefix(start): value for name, value in state.items() if name.startswith(start)}
