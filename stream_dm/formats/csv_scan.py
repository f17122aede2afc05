"""Finds the cells of CSV rows."""

import numpy as np

from stream_dm.columns import Array
from stream_dm.formats.layout import Layout
from stream_dm.formats.tokens import (
    CELL,
    DOUBLED,
    EMPTY,
    FAULT,
    GOOD,
    NEWLINE,
    NULL,
    QUOTE,
    RETURN,
    SPACE,
    Tokens,
    byte,
    peek,
    skip_mark,
    span,
    token_table,
    trim_end,
)
from stream_dm.jit import inline, kernel

TOO_FEW, TOO_MANY, BAD_QUOTE, SEVERAL_ROWS = range(FAULT, FAULT + 4)
REASONS = {
    TOO_FEW: "has fewer fields than the {type}. Fill in the missing delimiters, or check the option delimiter",
    TOO_MANY: "has more fields than the {type}. Put double quotes around a value that holds the delimiter",
    BAD_QUOTE: 'has a quote that is not closed before a delimiter. Inside quotes, write a quote as ""',
    SEVERAL_ROWS: "holds several lines. Send one row a message",
}


def find_cells(rows: Tokens, layout: Layout, targets: Array, wanted: int) -> tuple[list[Tokens], Array]:
    """The tokens of `wanted` columns and a code for each row. Cell i goes to column `targets[i]`, or if -1 nowhere."""
    starts, ends, kinds = token_table(wanted, len(rows.kinds))
    codes = np.empty(len(rows.kinds), np.uint8)
    _scan_rows(rows, ord(layout.delimiter), layout.padded, targets, starts, ends, kinds, codes)
    return [Tokens(rows.data, *column) for column in zip(starts, ends, kinds, strict=True)], codes


@inline
def ends_line(char: int) -> bool:
    return char in (NEWLINE, RETURN)


@inline
def skip_padding(data: Array, position: int, end: int, delimiter: int) -> int:
    while delimiter != SPACE and peek(data, position, end) == SPACE:
        position += 1
    return position


@inline
def closing_quote(data: Array, position: int, end: int) -> tuple[int, int]:
    """Where the quote at `position` closes (`end` if it does not), and the kind of its token."""
    kind = CELL
    position += 1
    while position < end:
        if byte(data, position) == QUOTE:
            if peek(data, position + 1, end) != QUOTE:
                break
            kind = DOUBLED
            position += 1
        position += 1
    return position, kind


@kernel
def _scan_rows(
    rows: Tokens,
    delimiter: int,
    padded: bool,
    targets: Array,
    starts: Array,
    ends: Array,
    kinds: Array,
    codes: Array,
) -> None:
    data = rows.data
    for row in range(len(codes)):
        position, end = span(rows, row)
        position = end if rows.kinds[row] == NULL else skip_mark(data, position, end)
        while end > position and ends_line(byte(data, end - 1)):
            end -= 1
        cell, code, blank = 0, GOOD, True
        while position <= end and code == GOOD:
            start, kind = position, CELL
            position = skip_padding(data, position, end, delimiter)
            if peek(data, position, end) == QUOTE:
                start = position + 1
                stop, kind = closing_quote(data, position, end)
                position = skip_padding(data, stop + 1, end, delimiter)
                if stop == end or (position < end and byte(data, position) != delimiter):
                    code, blank = BAD_QUOTE, False
            else:
                start = position if padded else start
                while position < end and byte(data, position) != delimiter:
                    if byte(data, position) == NEWLINE:
                        code = SEVERAL_ROWS
                    position += 1
                stop = trim_end(data, start, position) if padded else position
            if trim_end(data, start, stop) > start:
                blank = False
                if cell >= len(targets) and code == GOOD:
                    code = TOO_MANY
            if cell < len(targets) and targets[cell] >= 0 and code == GOOD:
                column = targets[cell]
                starts[column, row], ends[column, row] = start, stop
                kinds[column, row] = kind
            cell += 1
            position += 1
        codes[row] = EMPTY if blank else TOO_FEW if code == GOOD and cell < len(targets) else code


@kernel
def blank_repeats(rows: Tokens, header: Array, codes: Array) -> None:
    for row in range(len(codes)):
        start, end = span(rows, row)
        start = skip_mark(rows.data, start, end)
        same = 0
        while same < len(header) and peek(rows.data, start + same, end) == header[same]:
            same += 1
        if same == len(header) and trim_end(rows.data, start, end) == start + same:
            codes[row] = EMPTY
