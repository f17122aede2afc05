"""Tokens as instants: year-first dates and times, or numbers since the epoch."""

import numpy as np

from stream_dm.columns import Array
from stream_dm.formats.numbers import read_number, scaled
from stream_dm.formats.tokens import (
    COLON,
    COMMA,
    EMPTY,
    FAULT,
    GOOD,
    MINUS,
    PLUS,
    POINT,
    SLASH,
    SPACE,
    ZERO,
    Tokens,
    byte,
    folded,
    is_digit,
    peek,
    skip_spaces,
    trimmed,
    word,
)
from stream_dm.jit import inline, kernel
from stream_dm.options import DAY, HOUR, MINUTE, SECOND

# The power of ten that turns each unit into microseconds.
UNIT_SCALES = {"s": 6, "ms": 3, "us": 0, "ns": -3}
BY_SIZE = 99
NO_EPOCHS = 98
BY_SIZE_FROM_MILLIS = 97

NOT_TIME, NO_SUCH_TIME, OUT_OF_RANGE, NOT_DATE, SKIPPED_TIME = range(FAULT, FAULT + 5)
REASONS = {
    NOT_TIME: "is not an ISO 8601 time or an epoch number. Describe it with an option such as "
    "timestamp_format = '%d/%m/%Y %H:%M:%S' (day first) or '%m/%d/%Y %H:%M:%S' (month first)",
    NO_SUCH_TIME: "is not a date and time that exists",
    OUT_OF_RANGE: "lies outside the years 1 to 9999. Check the option timestamp_unit",
    NOT_DATE: "is not a plain date such as 2024-02-10. Declare the column as TIMESTAMP, or set timestamp_format",
    SKIPPED_TIME: "falls in the hour that the clocks skip. Check the option timezone",
}

_EARLIEST, _LATEST = -62_135_596_800 * SECOND, 253_402_300_800 * SECOND
_DAYS_BEFORE = np.cumsum([0, 31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31])
_Z, _UTC, _GMT = map(word, ("z", "utc", "gmt"))


@inline
def _part(data: Array, position: int, end: int, fewest: int) -> tuple[int, int]:
    """A number of one or two digits, negative if it has too few, and the position after it."""
    first, second = peek(data, position, end), peek(data, position + 1, end)
    if is_digit(first) and is_digit(second):
        return (first - ZERO) * 10 + second - ZERO, position + 2
    if is_digit(first) and fewest == 1:
        return first - ZERO, position + 1
    return -1, position


@inline
def _date(data: Array, position: int, end: int) -> tuple[int, int, int]:
    """A code, the days since the epoch, and the position after the date."""
    century, position = _part(data, position, end, 2)
    year, position = _part(data, position, end, 2)
    separator = peek(data, position, end)
    if century < 0 or year < 0 or not MINUS <= separator <= SLASH:
        return NOT_TIME, 0, position
    month, position = _part(data, position + 1, end, 1)
    if month < 0 or peek(data, position, end) != separator:
        return NOT_TIME, 0, position
    day, position = _part(data, position + 1, end, 1)
    if day < 0:
        return NOT_TIME, 0, position
    leap = 1 if (year if year else century) & 3 == 0 else 0
    year += century * 100
    if year == 0 or not 1 <= month <= 12:
        return NO_SUCH_TIME, 0, position
    if not 1 <= day <= _DAYS_BEFORE[month] - _DAYS_BEFORE[month - 1] + (leap if month == 2 else 0):
        return NO_SUCH_TIME, 0, position
    past = year - 1
    days = past * 365 + past // 4 - past // 100 + past // 400 - 719_162
    return GOOD, days + _DAYS_BEFORE[month - 1] + (leap if month > 2 else 0) + day - 1, position


@inline
def _time_of_day(data: Array, position: int, end: int) -> tuple[int, int, int]:
    hour, position = _part(data, position, end, 1)
    if hour < 0 or peek(data, position, end) != COLON:
        return NOT_TIME, 0, position
    minute, position = _part(data, position + 1, end, 2)
    second = fraction = 0
    if peek(data, position, end) == COLON:
        second, position = _part(data, position + 1, end, 2)
        mark = peek(data, position, end)
        if mark == POINT or mark == COMMA:  # noqa: SIM109
            position += 1
            for _ in range(6):
                fraction *= 10
                if is_digit(peek(data, position, end)):
                    fraction += byte(data, position) - ZERO
                    position += 1
            while is_digit(peek(data, position, end)):
                position += 1
    if minute < 0 or second < 0:
        return NOT_TIME, 0, position
    micros = hour * HOUR + minute * MINUTE + second * SECOND + fraction
    # 24:00:00 and a leap second both run on into what follows.
    return GOOD if minute < 60 and second <= 60 and micros <= DAY else NO_SUCH_TIME, micros, position


@inline
def _offset(data: Array, position: int, end: int) -> tuple[int, int]:
    position = skip_spaces(data, position, end)
    sign = peek(data, position, end)
    if sign != PLUS and sign != MINUS:
        name = folded(data, position, end)
        return GOOD if name == _Z or name == _UTC or name == _GMT else NOT_TIME, 0  # noqa: SIM109
    hours, position = _part(data, position + 1, end, 2)
    minutes = 0
    if position < end:
        minutes, position = _part(data, position + (1 if byte(data, position) == COLON else 0), end, 2)
    if position < end or not (0 <= hours < 24 and 0 <= minutes < 60):
        return NOT_TIME, 0
    return GOOD, (hours * HOUR + minutes * MINUTE) * (1 if sign == PLUS else -1)


@kernel
def _epoch(data: Array, start: int, end: int, scale: int) -> tuple[int, int]:
    for mark in (POINT, COMMA):
        number = read_number(data, start, end, mark)
        if number.code == GOOD:
            break
    if number.code != GOOD or scale == NO_EPOCHS:
        return NOT_TIME, 0
    if scale == BY_SIZE or scale == BY_SIZE_FROM_MILLIS:  # noqa: SIM109
        # From 1973 to 5138 the four units' counts do not overlap.
        size = scaled(data, number, 0)[2]
        # Debezium writes no time in seconds, but a plain integer column may hold those of this age.
        in_seconds = size <= 11 if scale == BY_SIZE else size == 10 and not number.negative
        scale = 6 if in_seconds else 3 if size <= 14 else 0 if size <= 17 else -3
    _, micros, digits, _ = scaled(data, number, scale)
    micros = -micros if number.negative else micros
    return GOOD if digits <= 18 and _EARLIEST <= micros < _LATEST else OUT_OF_RANGE, micros


@kernel
def to_instants(tokens: Tokens, scale: int, dates: bool, out: Array, local: Array, codes: Array) -> int:
    """Microseconds since the epoch; `local` marks those that named no offset. With `dates`, only midnights."""
    data = tokens.data
    worst = GOOD
    for row in range(len(codes)):
        start, end = trimmed(tokens, row)
        code, micros, offset, no_offset = EMPTY, 0, 0, False
        if start >= 0:
            code, days, position = _date(data, start, end)
            if code == NOT_TIME:
                code, micros = (NOT_DATE, 0) if dates else _epoch(data, start, end, scale)
            else:
                if code == GOOD and position < end:
                    char = byte(data, position)
                    code = NOT_TIME
                    if char == SPACE or char | 32 == 116:
                        code, micros, position = _time_of_day(data, position + 1, end)
                no_offset = position == end
                if code == GOOD and not no_offset:
                    code, offset = _offset(data, position, end)
                if dates and code == GOOD and micros:
                    code = NOT_DATE
                micros += days * DAY - (0 if dates else offset)
        out[row], local[row], codes[row] = micros if code == GOOD else 0, no_offset, code
        worst = max(worst, code)
    return worst
