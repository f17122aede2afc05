"""SQL to a plan: parse, bind, optimize, lower."""

from collections.abc import Mapping
from dataclasses import replace

from stream_dm.errors import UsageError
from stream_dm.plan.bind.script import Script
from stream_dm.plan.inspections import inspection
from stream_dm.plan.logical.base import Roots
from stream_dm.plan.lowering import Lowering
from stream_dm.plan.physical import Node, Overrides, Plan, Stream
from stream_dm.plan.prompt_joins import prompt_joins
from stream_dm.plan.rules import RULES
from stream_dm.sql.errors import SqlError
from stream_dm.sql.parser import parse_statements
from stream_dm.sql.secrets import Environment

NO_OVERRIDES = Overrides()


class InvalidSql(UsageError):
    """A mistake in the SQL, with its file, line and column."""


def compile_plan(
    text: str,
    file_name: str,
    overrides: Overrides = NO_OVERRIDES,
    *,
    optimize: bool = True,
    until_end: bool = False,
    all_outputs: bool = False,
    may_be_idle: bool = False,
) -> Plan:
    """With `until_end`, live streams end and are flushed in this run, so that a query may wait for that.

    With `all_outputs`, models also compute the columns that no query reads.
    With `may_be_idle`, the text need not have anything to run.
    """
    return compile_both(
        text,
        file_name,
        overrides,
        optimize=optimize,
        until_end=until_end,
        all_outputs=all_outputs,
        may_be_idle=may_be_idle,
    )[1]


def compile_both(
    text: str,
    file_name: str,
    overrides: Overrides,
    *,
    optimize: bool = True,
    until_end: bool = False,
    all_outputs: bool = False,
    may_be_idle: bool = False,
) -> tuple[Roots, Plan]:
    """The logical plan and the physical one. Nothing is opened or connected to."""
    text = text.removeprefix("\ufeff").replace("\r\n", "\n")
    environment = Environment()
    try:
        script = Script(overrides, environment, until_end, all_outputs)
        roots, plan, results = _lowered(script.bind(parse_statements(text), may_be_idle), optimize)
        inspections = []
        for question in script.questions:
            about, ends = _lowered(question.query, optimize)[1:] if question.query else (plan, results)
            inspections.append(inspection(question, about, ends.get(question.name)))
        return roots, replace(plan, secrets=frozenset(environment.secrets), inspections=tuple(inspections))
    except SqlError as error:
        masked = SqlError(environment.mask(str(error)), error.offset)
        raise InvalidSql(masked.shown(text, file_name)) from None


def _lowered(roots: Roots, optimize: bool) -> tuple[Roots, Plan, Mapping[str, Node | Stream]]:
    roots = prompt_joins(roots)
    for rule in RULES if optimize else ():
        roots = rule(roots)
    lowering = Lowering(roots)
    return roots, lowering.plan(), lowering.results
