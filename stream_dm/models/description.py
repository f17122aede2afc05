"""Models as people read them."""

from collections.abc import Iterable, Sequence
from functools import singledispatch
from typing import Any, NamedTuple

import numpy as np

from stream_dm.columns import Array

MOST_LINES = 60


class Names(NamedTuple):
    columns: Sequence[str]
    """Those that the algorithm sees. One that marks a category is a condition, such as `shop = 'a'`."""
    marks: int
    """The first column that marks a category."""
    classes: Sequence[str] = ()
    categories: Sequence[dict[int, str]] = ()
    """For each column that holds categories as they were encoded, the text of some codes."""
    spreads: Sequence[float] = ()
    """Each column's standard deviation."""


@singledispatch
def describe(model: Any, state: Array, names: Names) -> list[str]:
    """What one key's model has learned. An algorithm registers a body for its NamedTuple, in plain Python."""
    return []


def number(value: float) -> str:
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e15 else f"{round(value, 30) + 0.0:.4g}"


def mean_and_spread(state: Array, at: int, width: int) -> list[str]:
    """Of each column, from running moments."""
    moments = state[at : at + 3 * width].reshape(3, width).T
    return [f"{number(mean)} ± {number(np.sqrt(variance))}" if weight else "-" for weight, mean, variance in moments]


def table(rows: Iterable[Sequence[str]]) -> list[str]:
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return shortened(["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows])


def shortened(lines: list[str]) -> list[str]:
    return [*lines[:MOST_LINES], f"and {len(lines) - MOST_LINES:,} more"] if len(lines) > MOST_LINES else lines


def literal(value: object) -> str:
    """A key, label or category. Text is quoted and its control characters are escaped."""
    if value is None or isinstance(value, bool):
        return "NULL" if value is None else str(value).upper()
    return repr(value) if isinstance(value, str) else str(value)
