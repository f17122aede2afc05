"""SQL to a plan: parse, bind, optimize, lower."""

from stream_dm.errors import UsageError
from stream_dm.plan.bind.script import bind_script
from stream_dm.plan.logical.base import Roots
from stream_dm.plan.lowering import Lowering
from stream_dm.plan.physical import Overrides, Plan
from stream_dm.plan.rules import RULES
from stream_dm.sql.errors import SqlError
from stream_dm.sql.parser import parse_statements
from stream_dm.sql.secrets import Environment

NO_OVERRIDES = Overrides()


class InvalidSql(UsageError):
    """A mistake in the SQL, with its file, line and column."""


def compile_plan(
    text: str, file_name: str, overrides: Overrides = NO_OVERRIDES, *, optimize: bool = True, until_end: bool = False
) -> Plan:
    """With `until_end`, live streams end and are flushed in this run, so that a query may wait for that."""
    return compile_both(text, file_name, overrides, optimize=optimize, until_end=until_end)[1]


def compile_both(
    text: str, file_name: str, overrides: Overrides, *, optimize: bool = True, until_end: bool = False
) -> tuple[Roots, Plan]:
    """The logical plan and the physical one. Nothing is opened or connected to."""
    text = text.removeprefix("\ufeff").replace("\r\n", "\n")
    environment = Environment()
    try:
        roots = bind_script(parse_statements(text), overrides, environment, until_end)
        for rule in RULES if optimize else ():
            roots = rule(roots)
        return roots, Lowering(roots).plan(environment.secrets)
    except SqlError as error:
        masked = SqlError(environment.mask(str(error)), error.offset)
        raise InvalidSql(masked.shown(text, file_name)) from None
