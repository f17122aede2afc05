"""The settings of an alert."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from stream_dm.options import MINUTE, Duration, OptionError, Options

PositiveDuration = Annotated[Duration, Field(gt=0)]


class AlertOptions(Options):
    severity: str = Field("warning", min_length=1, description="The value of `alert_severity`.")
    summary: str | None = Field(None, description="Text for `alert_summary`, with `{column}` filled in.")
    hold: Duration | None = Field(None, description="Fire only once rows have kept coming for this long.")
    resolve_after: PositiveDuration | None = Field(None, description="Resolve after this long without a row.")
    absent: PositiveDuration | None = Field(None, description="Fire when a key sends nothing for this long.")
    expire: PositiveDuration | None = Field(None, description="Forget an absent key this long after it fired.")

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.absent is None and self.expire is not None:
            raise OptionError("expire", "expire forgets an absent key, so it needs absent as well.")
        for name in ("hold", "resolve_after"):
            if self.absent is not None and getattr(self, name) is not None:
                reason = "an absent key fires after `absent`, and its next row resolves it"
                raise OptionError(name, f"{name} cannot be combined with absent: {reason}.")
        return self

    @property
    def timer(self) -> str | None:
        """The name of a setting that needs time to pass, if one is given."""
        return next((n for n in ("absent", "hold", "resolve_after") if getattr(self, n) is not None), None)

    def silence(self, slide: int | None) -> int:
        """How long a key goes without rows before its timer runs."""
        return self.absent or self.resolve_after or (2 * slide if slide else 5 * MINUTE)
