"""Every aggregate function, by name."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import pyarrow as pa

from stream_dm.aggregates import counts, picks, sums
from stream_dm.aggregates.base import Aggregate
from stream_dm.aggregates.cells import CellAggregate, Recipe
from stream_dm.aggregates.request import Request
from stream_dm.errors import UsageError, did_you_mean


@dataclass(frozen=True)
class Entry:
    recipe: Callable[[Request], Recipe]
    columns: int = 1
    """How many leading arguments are columns. Only count may have fewer."""
    constants: tuple[str, ...] = ()
    """The names of the arguments after those, which are constants."""
    over_only: bool = False


_FUNCTIONS = {
    "count": Entry(counts.count),
    "count_if countif": Entry(partial(counts.truths, counts.HOW_MANY)),
    "bool_and": Entry(partial(counts.truths, counts.ALL)),
    "bool_or": Entry(partial(counts.truths, counts.ANY)),
    "sum": Entry(partial(sums.total, False)),
    "avg mean": Entry(partial(sums.total, True)),
    "min": Entry(partial(picks.pick, picks.LEAST)),
    "max": Entry(partial(picks.pick, picks.GREATEST)),
    "arg_min argmin min_by": Entry(partial(picks.pick, picks.LEAST), columns=2),
    "arg_max argmax max_by": Entry(partial(picks.pick, picks.GREATEST), columns=2),
    "first first_value arbitrary": Entry(partial(picks.pick, picks.FIRST, skip_nulls=False)),
    "last last_value": Entry(partial(picks.pick, picks.LAST, skip_nulls=False)),
    "any_value": Entry(partial(picks.pick, picks.FIRST)),
}

AGGREGATES: Mapping[str, Entry] = {
    name: entry for names, entry in _FUNCTIONS.items() for name in names.split()
}


def make_aggregate(
    name: str,
    argument_types: Sequence[pa.DataType],
    constants: Sequence[object] = (),
    distinct: bool = False,
    sliding: bool = False,
) -> Aggregate:
    """The cells for one call. A `sliding` aggregate takes REMOVE and never MERGE; any other, the reverse."""
    entry = AGGREGATES.get(name)
    if entry is None:
        raise UsageError(f"There is no aggregate named {name}.{did_you_mean(name, AGGREGATES)}")
    counts_rows = name == "count" and not argument_types and not distinct
    if (len(argument_types) != entry.columns and not counts_rows) or len(constants) != len(entry.constants):
        arguments = ", ".join([*"xy"[: entry.columns], *entry.constants])
        raise UsageError(f"{name} is called as {name}({arguments}).")
    return CellAggregate(entry.recipe(Request(name, argument_types, constants, distinct, sliding)))
