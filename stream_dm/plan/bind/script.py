"""A file of statements, each of which sees those before it."""

from collections.abc import Iterable, Sequence

from stream_dm.errors import did_you_mean
from stream_dm.operators.metric import Metric
from stream_dm.plan.bind.model import bind_model
from stream_dm.plan.bind.output import bind_output
from stream_dm.plan.bind.query import bind_query
from stream_dm.plan.bind.relation import Context, Relation
from stream_dm.plan.bind.scalars import Scalars
from stream_dm.plan.bind.stream import bind_stream
from stream_dm.plan.logical.base import Logical, Roots
from stream_dm.plan.logical.output import Watch
from stream_dm.plan.physical import Overrides
from stream_dm.sql.errors import SqlError
from stream_dm.sql.secrets import Environment
from stream_dm.sql.statements import CreateModel, CreateOutput, CreateStream, CreateView, Statement


def bind_script(
    statements: Sequence[Statement], overrides: Overrides, environment: Environment, until_end: bool
) -> Roots:
    unreadable = _declared_names(statements)
    _check_overrides(statements, overrides)
    scalars = Scalars(environment)
    relations: dict[str, tuple[str, Relation]] = {}
    roots: list[Logical] = []
    series: set[str] = set()
    for statement in statements:
        name = statement.name.name
        context = Context(scalars, name, relations, unreadable)
        try:
            match statement:
                case CreateStream():
                    relations[name.lower()] = name, bind_stream(context, statement, overrides, until_end)
                case CreateView():
                    relations[name.lower()] = name, bind_query(context, statement.query)
                case CreateModel():
                    relations[name.lower()] = name, bind_model(context, statement, overrides)
                    roots.append(relations[name.lower()][1].node)
                case CreateOutput():
                    roots.append(bind_output(context, statement, overrides))
                    _claim_series(roots[-1], statement, series)
        except RecursionError:
            raise SqlError("An expression here nests too deeply. Split it over views.", statement.name) from None
    if not roots:
        example = next(reversed(relations.values()), ("my_stream",))[0]
        raise SqlError(
            f"There is nothing to run. Add a sink, an alert, a metric, a model or SELECT * FROM {example};",
            statements[-1].name if statements else 0,
        )
    return tuple(roots)


def _declared_names(statements: Sequence[Statement]) -> dict[str, str]:
    """For each name, what to say if it is read while it is not a known relation."""
    reasons: dict[str, str] = {}
    for statement in statements:
        name = statement.name.name
        if name.lower() in reasons:
            raise SqlError(f"The name {name} is taken by an earlier statement.", statement.name)
        reasons[name.lower()] = (
            f"{name} is an output and cannot be read. Put its query in a view, and read that."
            if isinstance(statement, CreateOutput)
            else f"{name} is not defined yet. A statement can read only those above it."
        )
    return reasons


def _check_overrides(statements: Sequence[Statement], overrides: Overrides) -> None:
    def check(flag: str, given: Iterable[str], what: str, known: Iterable[Statement]) -> None:
        names = [statement.name.name for statement in known]
        for name in given:
            if name.lower() not in map(str.lower, names):
                hint = did_you_mean(name, names) or f" There are: {', '.join(names) or 'none'}."
                raise SqlError(f"{flag} names {name}, and there is no such {what}.{hint}", None)

    check("--from", overrides.sources, "stream", (s for s in statements if isinstance(s, CreateStream)))
    outputs = (s for s in statements if isinstance(s, CreateOutput) and s.kind != "metric")
    check("--to", overrides.sinks, "sink, alert or SELECT", outputs)
    check(
        "--with", overrides.options, "statement with settings", (s for s in statements if not isinstance(s, CreateView))
    )


def _claim_series(node: Logical, statement: CreateOutput, taken: set[str]) -> None:
    if isinstance(node, Watch) and isinstance(node.operator, Metric):
        if clash := taken & node.operator.series_names:
            raise SqlError(f"An earlier metric already has the series {min(clash)}.", statement.name)
        taken |= node.operator.series_names
