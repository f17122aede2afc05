"""The output columns of patterns and of rules."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from stream_dm.columns import Array
from stream_dm.models.patterns.miner import Found


class Columns(NamedTuple):
    fields: list[tuple[str, pa.DataType]]
    lists_per_row: int
    make: Callable[[Found, Array], list[pa.Array | Array]]
    """Takes what was found and the size of each row's window."""


def pattern_columns(name: str, item_type: pa.DataType) -> Columns:
    fields = [(name, pa.list_(item_type)), ("frequency", pa.int64()), ("support", pa.float64())]
    return Columns(fields, 1, lambda found, rows: [found.lists, found.frequency, found.frequency / rows])


def rule_columns(item_type: pa.DataType) -> Columns:
    sides = [(name, pa.list_(item_type)) for name in ("antecedent", "consequent")]
    return Columns([*sides, *((name, pa.float64()) for name in ("support", "confidence", "lift"))], 2, _rules)


def _rules(found: Found, rows: Array) -> list[pa.Array | Array]:
    firsts = np.arange(0, len(found.lists), 2)
    joint, antecedent, consequent = found.joint[::2], found.frequency[::2], found.frequency[1::2]
    # One division each, so that independent sides have a lift of exactly 1.
    lift = joint * rows / (antecedent * consequent)
    return [found.lists.take(firsts), found.lists.take(firsts + 1), joint / rows, joint / antecedent, lift]
