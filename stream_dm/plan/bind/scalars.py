"""Syntax trees whose names are resolved, to typed expressions and constants."""

from datetime import timedelta
from decimal import Decimal
from itertools import islice

import pyarrow as pa
from sqlglot import exp

from stream_dm.duck import sql_type
from stream_dm.errors import did_you_mean
from stream_dm.options import parse_duration
from stream_dm.plan.bind.functions import FRAME_FUNCTIONS, check_construct, function_name, is_aggregate, is_constant
from stream_dm.plan.expressions import Column, Expression, digest, type_name
from stream_dm.plan.probe import ProbeFailure, probe
from stream_dm.sql.dialect import Reference, arguments_given, to_sql
from stream_dm.sql.errors import SqlError, blame, offset_of
from stream_dm.sql.secrets import Environment

MAX_EXPANDED_NODES = 100_000

_TYPE_NAMES = ("BOOLEAN", "INT", "BIGINT", "DOUBLE", "DECIMAL", "TEXT", "VARCHAR", "TIMESTAMP", "DATE", "STRUCT")
_COMPARISONS = (exp.EQ, exp.NEQ, exp.GT, exp.GTE, exp.LT, exp.LTE, exp.In, exp.Between)
_MOST_PROBES = 100


class Scalars:
    """The expressions of one SQL file."""

    def __init__(self, environment: Environment) -> None:
        self.environment = environment
        self._columns: dict[str, Column] = {}
        self._types: dict[str, pa.DataType] = {}
        self._expanded = 0

    def reference(self, column: Column, at: exp.Expr, name: str | None = None) -> Reference:
        self._columns[column.lineage] = column
        reference = Reference(this=column.lineage)
        reference.meta.update(start=offset_of(at), name=name or column.name)
        return reference

    def copy(self, tree: exp.Expr, at: exp.Expr) -> exp.Expr:
        """A tree to put in the place of its alias. Aliases that use each other twice double at every turn."""
        self._expanded += sum(1 for _ in tree.walk())
        if self._expanded > MAX_EXPANDED_NODES:
            raise SqlError("These expressions repeat each other too often. Split them over views.", at)
        return exp.Paren(this=tree.copy())

    def text(self, tree: exp.Expr) -> str:
        """The expression for people, with the environment not filled in."""
        names = {reference.this: reference.meta["name"] for reference in tree.find_all(Reference)}
        pieces = to_sql(tree.unnest()).split("\0")
        return "".join(names[piece] if index % 2 else piece for index, piece in enumerate(pieces))

    def expression(self, tree: exp.Expr, name: str | None = None) -> Expression:
        tree = tree.unnest()
        if isinstance(tree, Reference):
            return Expression.of(self._columns[tree.this])
        _require_scalar(tree)
        lineage, parts, text = self.lineages(tree)[id(tree)], self._parts(tree), self.text(tree)
        if lineage not in self._types:
            self._types[lineage] = self._type(tree, parts)
        return Expression(Column(lineage, self._types[lineage], name or text), parts, text)

    def condition(self, tree: exp.Expr) -> Expression:
        expression = self.expression(tree)
        if pa.types.is_integer(expression.output.type):
            return self.expression(exp.Cast(this=tree.copy(), to=exp.DataType.build("BOOLEAN")))
        if not pa.types.is_boolean(expression.output.type):
            raise SqlError(f"A condition must be true or false, and this is {type_name(expression.output.type)}.", tree)
        return expression

    def declared_type(self, kind: exp.Expr) -> pa.DataType:
        return self.expression(exp.Cast(this=exp.Null(), to=kind.copy())).output.type

    def constant(self, tree: exp.Expr) -> object:
        """The value of an expression without columns. An INTERVAL becomes a timedelta."""
        if tree.is_string:
            with blame(tree):
                return self.environment.expand(tree.name)
        if column := tree.find(exp.Column, Reference):
            raise SqlError("Expected a constant here. Text goes in single quotes.", column)
        for node in tree.walk():
            check_construct(node)
        try:
            return _plain(probe(self.expression(tree).parts)[0].as_py(), tree)
        except (ProbeFailure, OverflowError, ValueError) as failure:
            raise SqlError(f"This is not a usable value: {failure}", tree) from None

    def duration(self, tree: exp.Expr) -> int:
        """An INTERVAL in microseconds."""
        value = self.constant(tree)
        if not isinstance(value, timedelta | str):
            raise SqlError("Expected a length of time here, such as INTERVAL '10' SECOND.", tree)
        try:
            return parse_duration(value)
        except ValueError:
            raise SqlError("Expected an INTERVAL from 0 to 100 years, such as INTERVAL '10' SECOND.", tree) from None

    def count(self, tree: exp.Expr) -> int:
        value = self.constant(tree)
        if type(value) is not int or not 0 <= value < 2**31:
            raise SqlError("Expected a number of rows here, from 0 to 2,147,483,647.", tree)
        return value

    def lineages(self, tree: exp.Expr) -> dict[int, str]:
        """The lineage of every node, by its id. Brackets, letter case and aliases leave no trace."""
        found: dict[int, str] = {}

        def of(value: object) -> object:
            if isinstance(value, list):
                return [of(item) for item in value]
            return found[id(value)] if isinstance(value, exp.Expr) else value

        for node in reversed(list(tree.dfs())):
            if isinstance(node, Reference):
                lineage = node.this
            elif isinstance(node, exp.Paren):
                lineage = found[id(node.this)]
            elif isinstance(node, exp.Literal):
                is_text = node.is_string and not isinstance(node.parent, exp.Interval)
                lineage = digest(is_text, self.constant(node) if node.is_string else node.name)
            elif isinstance(node, exp.Identifier | exp.Var):
                names_field = isinstance(node.parent, exp.PropertyEQ | exp.ColumnDef)
                lineage = digest(node.name if names_field else node.name.lower())
            elif isinstance(node, exp.Anonymous):
                lineage = digest(function_name(node), of(node.expressions))
            else:
                lineage = digest(node.key, {name: of(node.args[name]) for name in arguments_given(node)})
            found[id(node)] = lineage
        return found

    def _parts(self, tree: exp.Expr) -> tuple[str | Column, ...]:
        tree = tree.copy()
        for node in tree.find_all(exp.Literal, exp.DataType):
            if node.is_string:
                node.set("this", self.constant(node))
            elif isinstance(node, exp.DataType) and node.this.name.startswith(("TIMESTAMP", "DATETIME")):
                node.set("this", exp.DType.TIMESTAMPTZ)
                node.set("expressions", None)
        pieces = to_sql(tree).split("\0")
        return tuple(self._columns[piece] if index % 2 else piece for index, piece in enumerate(pieces))

    def _type(self, tree: exp.Expr, parts: tuple[str | Column, ...]) -> pa.DataType:
        try:
            kind = probe(parts).type
        except ProbeFailure:
            kind = self._type_after_failure(tree, parts)
        try:
            # This is how it will run. It also turns the type of a bare NULL into a real one.
            return probe(("TRY(CAST(", *parts, f" AS {sql_type(kind)}))"), rows=0).type
        except (ProbeFailure, KeyError):
            raise SqlError("A column cannot hold a value of this type. CAST it to another.", tree) from None

    def _type_after_failure(self, tree: exp.Expr, parts: tuple[str | Column, ...]) -> pa.DataType:
        """Refuses an expression that would fail on every row, but not one that fails on a row of NULLs."""
        try:
            kind = probe(parts, rows=0).type
        except ProbeFailure as failure:
            culprit, message = self._culprit(tree, str(failure), rows=0)
            unknown = (
                t for t in culprit.find_all(exp.DataType) if t.is_type(exp.DType.USERDEFINED) or t.args.get("kind")
            )
            if unknown_type := next(unknown, None):
                name = to_sql(unknown_type)
                raise SqlError(f"There is no type {name}.{did_you_mean(name, _TYPE_NAMES)}", unknown_type) from None
            raise SqlError(message, culprit) from None
        culprit, message = self._culprit(tree, self._failure(tree, rows=1), rows=1)
        compares_with_text = isinstance(culprit, _COMPARISONS) and any(c.is_string for c in culprit.iter_expressions())
        if (is_constant(culprit) or compares_with_text) and not culprit.find_ancestor(exp.Case, exp.If, exp.Anonymous):
            raise SqlError(message, culprit)
        return kind

    def _culprit(self, tree: exp.Expr, message: str, rows: int) -> tuple[exp.Expr, str]:
        """The innermost part of a failing expression that fails by itself, and why."""
        parts = tree.dfs(prune=lambda node: isinstance(node, exp.Lambda | exp.Comprehension))
        culprit = tree
        for part in islice(filter(_stands_alone, parts), 1, _MOST_PROBES):
            if _is_within(part, culprit) and (failure := self._failure(part, rows)):
                culprit, message = part, failure
        return culprit, message

    def _failure(self, tree: exp.Expr, rows: int) -> str:
        try:
            probe(self._parts(tree), rows)
        except ProbeFailure as failure:
            return str(failure)
        return ""


def _require_scalar(tree: exp.Expr) -> None:
    for node in tree.walk():
        name = function_name(node)
        if isinstance(node, exp.Window):
            raise SqlError("OVER cannot be used here. Compute it in a view or subquery, or filter with QUALIFY.", node)
        if name in FRAME_FUNCTIONS:
            raise SqlError(f"{name}() needs OVER (..).", node)
        if is_aggregate(node):
            raise SqlError(f"The aggregate {name}() cannot be used here. Use HAVING, or compute it in a view.", node)
        if name == "unnest":
            raise SqlError("unnest() can stand only in the SELECT list or in FROM.", node)


def _stands_alone(node: exp.Expr) -> bool:
    is_method = isinstance(node.parent, exp.Dot) and node.arg_key == "expression"
    is_part = isinstance(node, exp.PropertyEQ | exp.Kwarg | exp.Literal)
    return isinstance(node, exp.Condition | exp.Interval) and not is_method and not is_part


def _is_within(node: exp.Expr | None, outer: exp.Expr) -> bool:
    while node is not None and node is not outer:
        node = node.parent
    return node is outer


def _plain(value: object, at: exp.Expr) -> object:
    if isinstance(value, pa.MonthDayNano):
        if value.months:
            raise SqlError("Months and years differ in length. Use days, as in INTERVAL '30' DAY.", at)
        return timedelta(days=value.days, microseconds=value.nanoseconds // 1000)
    if isinstance(value, list):
        return [_plain(item, at) for item in value]
    return float(value) if isinstance(value, Decimal) else value
