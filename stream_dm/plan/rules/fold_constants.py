"""Computes once what is the same for every row, and drops the conditions that always hold."""

import re
from collections.abc import Sequence
from dataclasses import replace

from stream_dm.duck import quote_text
from stream_dm.plan.expressions import Column, Constant, Expression, as_users_write
from stream_dm.plan.logical.base import Logical, Roots, rewrite
from stream_dm.plan.logical.scalar import Compute, Filter
from stream_dm.plan.probe import ProbeFailure, value_of

# The types whose text reads back as the same value.
_NUMBERS = re.compile(r"BOOLEAN|INTEGER|BIGINT|DOUBLE|DECIMAL\([\d,]+\)")
_OTHERS = ("VARCHAR", "DATE", "INTERVAL", "TIMESTAMP WITH TIME ZONE")
_LONGEST_VALUE = 200


def fold_constants(roots: Roots) -> Roots:
    constants: dict[Column, Expression] = {}

    def fold(node: Logical, inputs: Sequence[Logical]) -> Logical:
        if isinstance(node, Compute):
            expressions = tuple(map(_folded, node.expressions))
            constants.update((e.output, e) for e in expressions if not e.columns)
            return replace(node, inputs=tuple(inputs), expressions=expressions)
        if not isinstance(node, Filter):
            return node.over(*inputs)
        conditions = []
        for condition in node.conditions:
            holds = _verdict(condition.inlined(constants))
            if not holds:
                conditions.append(
                    _folded(condition) if holds is None else Expression(condition.output, ("FALSE",), "FALSE")
                )
        return replace(node, inputs=tuple(inputs), conditions=tuple(conditions)) if conditions else inputs[0]

    return rewrite(roots, fold)


def _verdict(condition: Expression) -> bool | None:
    """None when it depends on the row, or fails."""
    try:
        return None if condition.columns else value_of(condition.parts).as_py() is True
    except ProbeFailure:
        return None


def _folded(expression: Expression) -> Expression:
    parts, text = list(expression.parts), expression.text
    for index, part in enumerate(parts):
        if isinstance(part, Constant) and (literal := _literal(part)):
            parts[index], shown = literal
            # What comes from the environment is not shown.
            if "${" not in part.shown:
                text = re.sub(rf"(?<![\w.]){re.escape(part.shown)}(?![\w.])", shown.replace("\\", r"\\"), text, count=1)
    return replace(expression, parts=tuple(parts), text=text)


def _literal(constant: Constant) -> tuple[str, str] | None:
    """Its value, for DuckDB and for people. One that fails is left to fail on the rows that reach it."""
    try:
        kind, value = value_of((f"[typeof({constant}), CAST({constant} AS VARCHAR)]",)).as_py()
    except ProbeFailure:
        return None
    is_number = _NUMBERS.fullmatch(kind)
    if value is None or len(value) > _LONGEST_VALUE or "\0" in value or not (is_number or kind in _OTHERS):
        return None
    shown = value if is_number else f"{as_users_write(kind)} {quote_text(value)}".removeprefix("TEXT ")
    return f"CAST({quote_text(value)} AS {kind})", shown
