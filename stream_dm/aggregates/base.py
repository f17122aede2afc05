"""The aggregate contract.

Windows and aggregates meet in a program. A window or frame decides which numbered cells (partial results) there
are and writes down what happens to them; each of its aggregates then runs that program over its own cells. So a
window knows no aggregate, an aggregate knows no window, and each is compiled once.

A program is an int32 array of rows (operation, cell, operand). Every cell starts empty.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from stream_dm.columns import Array
from stream_dm.state.base import State

ADD = 0  # add input row `operand` to the cell
REMOVE = 1  # take out input row `operand`, the oldest row still in the cell; sliding aggregates only
MERGE = 2  # add all that cell `operand` holds, as rows that came later; an empty cell becomes an exact copy
CLEAR = 3  # empty the cell and free what it held
EMIT = 4  # append the cell's result to the output; in a frame `operand` is the current input row, else -1


class Aggregate(ABC):
    """The cells of one aggregate call."""

    result_type: pa.DataType
    small: bool
    """Whether a cell has a small fixed size, so that keeping running merges of cells is cheap."""

    @abstractmethod
    def prepare(self, arguments: Sequence[pa.Array], keep: Array) -> pa.Array:
        """The input of `run` as one column, which is NULL in rows to skip, such as those not in `keep`.

        Frames store this column until its rows leave, so it is compact and means the same in any process.
        """

    @abstractmethod
    def run(self, program: Array, prepared: pa.Array, cells: int) -> pa.Array:
        """Runs a program over cells numbered below `cells` and returns one result for each EMIT."""

    @abstractmethod
    def compact(self, kept: Array) -> None:
        """Renumbers cell `kept[i]` to i, drops the others and gives their memory back."""

    @abstractmethod
    def snapshot(self) -> State: ...

    @abstractmethod
    def restore(self, state: State) -> None: ...

    @abstractmethod
    def state_bytes(self) -> int: ...


@dataclass(frozen=True)
class AggregateCall:
    """An aggregate as an operator uses it."""

    output: str
    aggregate: Aggregate
    arguments: tuple[str, ...]
    """Input columns."""
    where: str | None
    """A BOOLEAN input column, for FILTER."""
    identity: str
    """A hash of what it computes. State is saved under it, so that adding a call keeps the others' state."""
