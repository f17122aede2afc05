"""Named settings: `WITH (..)` options and algorithm parameters."""

import re
from collections.abc import Mapping
from datetime import timedelta
from decimal import Decimal
from typing import Annotated, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from stream_dm.errors import UsageError, did_you_mean

SECOND = 1_000_000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
MAX_DURATION = 36_525 * DAY

_UNITS = {"w": 7 * DAY, "d": DAY, "h": HOUR, "m": MINUTE, "s": SECOND, "ms": 1000, "us": 1}
_SPELLED_OUT = {"week": "w", "day": "d", "hour": "h", "minute": "m", "min": "m", "second": "s", "sec": "s"}
_TERM = r"\s*(\d+(?:\.\d+)?)\s*(ms|us|week|day|hour|minute|min|second|sec|[wdhms])s?\s*"


def parse_duration(value: object) -> int:
    """Microseconds in an INTERVAL or in text such as '500ms' or '1h30m'."""
    if isinstance(value, timedelta) and value >= timedelta(0):
        micros = value // timedelta(microseconds=1)
    elif isinstance(value, str) and re.fullmatch(f"(?:{_TERM})+", value.lower()):
        terms = re.findall(_TERM, value.lower())
        micros = int(sum(Decimal(count) * _UNITS[_SPELLED_OUT.get(unit, unit)] for count, unit in terms))
    else:
        raise ValueError("expected a duration such as '500ms', '30s', '2m', '1h' or '7d'")
    if micros > MAX_DURATION:
        raise ValueError("a duration is at most 100 years")
    return micros


def format_duration(micros: int) -> str:
    """The shortest exact spelling that `parse_duration` reads back."""
    if micros == 0:
        return "0s"
    return next(f"{micros // size}{unit}" for unit, size in _UNITS.items() if micros % size == 0 and unit != "w")


Duration = Annotated[int, BeforeValidator(parse_duration)]


class OptionError(UsageError):
    """A bad setting. It carries the name so that the planner can point at it in the SQL."""

    def __init__(self, name: str, message: str) -> None:
        super().__init__(message)
        self.name = name


class Options(BaseModel):
    """A set of settings. One class gives the validation, the error text and the reference page."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, allow_inf_nan=False)

    @classmethod
    def parse(cls, values: Mapping[str, object]) -> Self:
        try:
            return cls.model_validate(dict(values))
        except ValidationError as failure:
            # Values stay out of the message, as they may be secrets.
            error = failure.errors()[0]
            name = str(error["loc"][0]) if error["loc"] else ""
            if error["type"] == "extra_forbidden":
                known = ", ".join(cls.model_fields) or "none"
                hint = did_you_mean(name, cls.model_fields) or f" Known: {known}."
                raise OptionError(name, f"Unknown setting {name}.{hint}") from None
            reason = error["msg"].removeprefix("Value error, ")
            raise OptionError(name, f"{name}: {reason}" if name else reason) from None
