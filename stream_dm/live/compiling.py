"""A running program with one more query, compiled apart from the plan that runs."""

import re

from stream_dm.errors import UsageError
from stream_dm.plan.compile import InvalidSql, compile_both
from stream_dm.plan.logical.base import Roots
from stream_dm.plan.physical import Node, Plan, Stream
from stream_dm.runtime.program import Program
from stream_dm.sql.commands import TYPED

QUERY = "this query"
"""The name of the added statement."""


def compiled_with(program: Program, query: str, optimize: bool) -> tuple[Roots, Plan]:
    """A mistake is shown at its place in the query."""
    before = f"{program.text}\n;CREATE SINK \"{QUERY}\" INTO '-' AS\n"
    try:
        return compile_both(before + query, TYPED, program.overrides, optimize=optimize, may_be_idle=True)
    except InvalidSql as error:
        lines = before.count("\n")
        message = re.sub(rf"^{TYPED}:(\d+)", lambda at: f"{TYPED}:{max(1, int(at[1]) - lines)}", str(error))
        raise UsageError(message) from None


def upstream(end: Node | Stream) -> set[Node | Stream]:
    """Itself and all that it reads, however indirectly."""
    found, waiting = {end}, [end]
    while waiting:
        last = waiting.pop()
        new = set(last.inputs) - found if isinstance(last, Node) else set()
        found |= new
        waiting += new
    return found
