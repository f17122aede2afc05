"""CREATE MODEL."""

from dataclasses import replace

import pyarrow as pa

from stream_dm.errors import did_you_mean
from stream_dm.models.registry import ALGORITHMS
from stream_dm.plan.bind.names import Names, require_distinct_names
from stream_dm.plan.bind.query import bind_source
from stream_dm.plan.bind.relation import Context, Field, Relation
from stream_dm.plan.bind.settings import Given
from stream_dm.plan.expressions import ARRIVAL, Column, Time, digest
from stream_dm.plan.logical.model import Model
from stream_dm.plan.lowering import unique_names
from stream_dm.plan.physical import Overrides
from stream_dm.sql.errors import SqlError
from stream_dm.sql.statements import CreateModel


def bind_model(context: Context, statement: CreateModel, overrides: Overrides) -> Relation:
    scalars, name = context.scalars, statement.name.name
    relation = bind_source(context, statement.input)
    algorithm = ALGORITHMS.get(statement.algorithm.name.lower())
    if algorithm is None:
        hint = did_you_mean(statement.algorithm.name, ALGORITHMS) or f" There are: {', '.join(ALGORITHMS)}."
        raise SqlError(f"There is no algorithm {statement.algorithm.name}.{hint}", statement.algorithm)
    given = Given(scalars, statement.algorithm, statement.parameters, overrides.options.get(name.lower(), {}))
    (parameters,) = given.parse([algorithm.parameters])

    names = Names(scalars, relation.fields)
    key_items, items = names.items(statement.keys), names.items(statement.features)
    require_distinct_names(items)
    require_distinct_names(key_items)
    features = {item.name: scalars.expression(item.tree, item.name) for item in items}
    keys = {item.name: scalars.expression(item.tree, item.name) for item in key_items}
    label = scalars.expression(names.resolve(statement.label)) if statement.label else None
    learn_where = scalars.condition(names.resolve(statement.learn_where)) if statement.learn_where else None
    if label and (leak := next((item for item in items if features[item.name] == label), None)):
        raise SqlError(f"{leak.name} is the label, so it cannot also be a feature.", leak.tree)
    roles = [
        list(features.values()),
        list(keys.values()),
        [label] if label else [],
        [learn_where] if learn_where else [],
    ]
    relation = context.computed(relation, [expression for role in roles for expression in role])
    identity = digest(
        "model",
        name.lower(),
        relation.lineage,
        algorithm.name,
        parameters.model_dump(exclude_defaults=True, warnings=False),
        [[expression.output.lineage for expression in role] for role in roles],
    )
    model = Model(
        inputs=(relation.node,),
        statement=name,
        identity=identity,
        algorithm=algorithm,
        parameters=parameters,
        features={feature: expression.output for feature, expression in features.items()},
        keys=tuple(dict.fromkeys(key.output for key in keys.values())),
        label=label.output if label else None,
        learn_where=learn_where.output if learn_where else None,
        time=next(iter(relation.times.values()), ARRIVAL if relation.timed else None),
    )
    with given.blame(statement.algorithm):
        model = replace(model, added=_added_columns(model))
    kept = [Field(key, e.output) for key, e in keys.items()] if algorithm.makes_rows else relation.fields
    added = {column.name: column for column in model.added}
    if clash := next((field.name for field in kept if field.name.lower() in added), None):
        raise SqlError(
            f"{algorithm.name} adds a column {clash.lower()}, and the input has one. "
            f"Rename it in a view: SELECT * RENAME ({clash} AS input_{clash}) FROM ..",
            statement.input,
        )
    relation = replace(relation, node=model, fields=(*kept, *(Field(key, column) for key, column in added.items())))
    if not algorithm.makes_rows:
        return relation
    times = {added["window_end"]: Time(added["window_end"], -1)} if relation.timed else {}
    return replace(relation, rows=frozenset([identity]), times=times, slide=None)


def _added_columns(model: Model) -> tuple[Column, ...]:
    """Only the operator knows what it adds, so one is built on the columns that the model reads."""
    names = unique_names(model.reads)
    schema = model.operator(pa.schema((name, column.type) for column, name in names.items()), names).schema
    carried = len(model.keys) if model.algorithm.makes_rows else len(names)
    return tuple(Column(digest(model.identity, field.name), field.type, field.name) for field in list(schema)[carried:])
