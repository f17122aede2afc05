"""Brings values that are compared or stacked to one type."""

from collections.abc import Sequence

import pyarrow as pa
from sqlglot import exp

from stream_dm.duck import sql_type
from stream_dm.plan.bind.scalars import Scalars
from stream_dm.plan.expressions import Expression, type_name
from stream_dm.sql.dialect import DIALECT
from stream_dm.sql.errors import SqlError


def cast(tree: exp.Expr, kind: pa.DataType) -> exp.Expr:
    return exp.Cast(this=tree.copy(), to=exp.DataType.build(sql_type(kind), dialect=DIALECT))


def in_one_type(scalars: Scalars, trees: Sequence[exp.Expr]) -> list[Expression]:
    expressions = [scalars.expression(tree) for tree in trees]
    kinds = list(dict.fromkeys(expression.output.type for expression in expressions))
    if len(kinds) == 1:
        return expressions
    # DuckDB knows which type holds them all. A bare NULL goes with any.
    typed = [cast(exp.Null(), e.output.type) for e in expressions if e.parts != ("NULL",)]
    try:
        common = scalars.expression(exp.Anonymous(this="coalesce", expressions=typed)).output.type
    except SqlError:
        message = f"{expressions[0].output.name} is {type_name(kinds[0])} on one side and {type_name(kinds[1])}"
        raise SqlError(f"{message} on the other. CAST one of them.", trees[-1]) from None
    return [
        expression
        if expression.output.type == common
        else scalars.expression(cast(tree, common), expression.output.name)
        for expression, tree in zip(expressions, trees, strict=True)
    ]
