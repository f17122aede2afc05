"""SELECT, clause by clause in the order of evaluation."""

from collections.abc import Sequence
from dataclasses import replace

from sqlglot import exp

from stream_dm.plan.bind.functions import is_constant
from stream_dm.plan.bind.grouping import aggregates_in, filtered_early, group, grouped_select, with_bounds
from stream_dm.plan.bind.names import Item, Names, require_distinct_names
from stream_dm.plan.bind.over import frames
from stream_dm.plan.bind.relation import Context, Field, Relation, conjuncts
from stream_dm.plan.bind.reshape import unnest_in_from, unnest_in_select, unpivot
from stream_dm.plan.bind.windows import windowed
from stream_dm.sql.dialect import arguments_given
from stream_dm.sql.errors import SqlError

_CLAUSES = ("with_", "expressions", "distinct", "from_", "joins", "where", "group", "having", "windows", "qualify")
_REFUSALS = {
    "order": "ORDER BY is not supported. Rows come out in the order of time.",
    "limit": "LIMIT is not supported. To keep the first rows, use QUALIFY row_number() OVER () <= 10.",
}


def bind_statement(context: Context, query: exp.Expr) -> Relation:
    return bind_query(context, query)


def bind_query(context: Context, query: exp.Expr) -> Relation:
    if with_ := query.args.get("with_"):
        if with_.args.get("recursive"):
            raise SqlError("WITH RECURSIVE is not supported.", with_)
        for table in with_.expressions:
            relation = _aliased(bind_query(context, table.this), table)
            context = replace(context, relations={**context.relations, table.alias.lower(): (table.alias, relation)})
    if isinstance(query, exp.Select):
        return _select(context, query)
    if isinstance(query, exp.Subquery):
        return bind_source(context, query)
    if isinstance(query, exp.Pivot):
        _allow(query, "with_", "this", "expressions", "unpivot", "into", "using", "group")
        return unpivot(context, bind_source(context, query.this), query)
    if isinstance(query, exp.SetOperation):
        raise SqlError(f"{query.key.upper()} is not supported.", query.expression)
    raise SqlError("Expected SELECT here.", query)


def bind_source(context: Context, source: exp.Expr, grouping: bool = False) -> Relation:
    """What FROM names. With `grouping`, the bounds of a window are left for the caller to compute."""
    if isinstance(source, exp.Select):
        return bind_query(context, source)
    if not isinstance(source, exp.Subquery | exp.Table):
        raise SqlError("Expected a stream, a view, a model, a window or a subquery here.", source)
    _allow(source, "this", "alias", "pivots", "with_")
    if isinstance(source, exp.Subquery):
        inner = source.this
        relation = bind_source(context, inner) if isinstance(inner, exp.Table) else bind_query(context, inner)
    elif isinstance(source.this, exp.Identifier):
        relation = context.relation(source.this)
    else:
        relation = windowed(context, source.this, lambda inner: bind_source(context, inner))
    relation = _aliased(relation, source)
    for pivot in source.args.get("pivots") or ():
        relation = _aliased(unpivot(context, with_bounds(context, relation), pivot), pivot)
    return relation if grouping else with_bounds(context, relation)


def _select(context: Context, query: exp.Select) -> Relation:
    _allow(query, *_CLAUSES)
    relation = _from(context, query)
    names = Names(context.scalars, relation.fields, query.args.get("windows") or ())
    items = names.items(query.expressions)
    if not items:
        raise SqlError("This SELECT has no columns.", query)
    require_distinct_names(items)
    keys = _group_keys(context, query, names, items)
    where = conjuncts(_clause(query, "where", names))
    outputs = [item.tree for item in items]
    grouped_names = {key.unnest().meta.get("name", "").lower() for key in keys}
    having = _clause(query, "having", names, {item.name.lower() for item in items} - grouped_names)
    qualify = _clause(query, "qualify", names)
    later = [*outputs, *filter(None, (having, qualify))]
    if query.args.get("group") or having or aggregates_in(later):
        relation = context.filtered(grouped_select(context, relation, where, keys, later, query), conjuncts(having))
    elif "emit" in query.meta and not query.args.get("distinct"):
        raise SqlError("EMIT EVERY is for a query with GROUP BY or an aggregate.", query.meta["emit"])
    else:
        relation, late = filtered_early(context, relation, where)
        relation = context.filtered(with_bounds(context, relation), late)
    relation = context.filtered(frames(context, relation, later), conjuncts(qualify))
    relation = unnest_in_select(context, relation, outputs)
    if query.args.get("distinct"):
        relation = group(context, relation, [tree.copy() for tree in outputs], outputs, query)
    return _projected(context, relation, items)


def _from(context: Context, query: exp.Select) -> Relation:
    if not query.args.get("from_"):
        raise SqlError("A query needs FROM and a stream, view or model.", query)
    relation = bind_source(context, query.args["from_"].this, grouping=True)
    for join in query.args.get("joins") or ():
        source = join.this.this if isinstance(join.this, exp.Lateral) else join.this
        if (
            not isinstance(source, exp.Unnest)
            or set(arguments_given(join)) - {"this", "kind"}
            or join.kind not in ("", "CROSS")
        ):
            raise SqlError("Joins are not supported, other than CROSS JOIN unnest(list).", join)
        if source is not join.this and not source.alias:
            source.set("alias", join.this.args.get("alias"))
        relation = unnest_in_from(context, relation, source)
    return relation


def _clause(query: exp.Select, name: str, names: Names, aliases_first: set[str] | None = None) -> exp.Paren | None:
    clause = query.args.get(name)
    return names.resolve(clause.this, aliases_first or ()) if clause else None


def _group_keys(context: Context, query: exp.Select, names: Names, items: Sequence[Item]) -> list[exp.Paren]:
    clause = query.args.get("group")
    if not clause:
        return []
    if set(arguments_given(clause)) - {"expressions", "all"} or clause.find(exp.Cube, exp.Rollup, exp.GroupingSets):
        raise SqlError("ROLLUP, CUBE and GROUPING SETS are not supported. Write a query for each grouping.", clause)
    if clause.args.get("all") and not clause.expressions:
        plain = (item.tree for item in items if not aggregates_in([item.tree]) and not item.tree.find(exp.Window))
        return [tree.copy() for tree in plain if not is_constant(tree)]
    keys = []
    for entry in clause.expressions:
        for key in entry.expressions if isinstance(entry, exp.Tuple) else [entry]:
            if not (isinstance(key, exp.Literal) and key.is_int):
                keys.append(names.resolve(key))
            elif 1 <= int(key.name) <= len(items):
                keys.append(items[int(key.name) - 1].tree.copy())
            else:
                raise SqlError(f"GROUP BY takes the number of a column, from 1 to {len(items)}.", key)
    return keys


def _projected(context: Context, relation: Relation, items: Sequence[Item]) -> Relation:
    expressions = [context.scalars.expression(item.tree, item.name) for item in items]
    fields = [Field(item.name, e.output) for item, e in zip(items, expressions, strict=True)]
    taken = {item.name.lower() for item in items}
    fields += [field for field in relation.fields if field.hidden and field.name.lower() not in taken]
    return replace(context.computed(relation, expressions), fields=tuple(fields)).called("")


def _aliased(relation: Relation, source: exp.Expr) -> Relation:
    names = source.alias_column_names
    if len(names) > len(relation.visible):
        raise SqlError(f"There are {len(names)} names here for {len(relation.visible)} columns.", source.args["alias"])
    renamed = dict(zip(relation.visible, names, strict=False))
    fields = tuple(replace(field, name=renamed.get(field, field.name)) for field in relation.fields)
    relation = replace(relation, fields=fields)
    return relation.called(source.alias) if source.alias else relation


def _allow(node: exp.Expr, *parts: str) -> None:
    """Refuses the syntax that sqlglot reads and that would otherwise be passed over in silence."""
    for name in arguments_given(node):
        if name not in parts:
            part = node.args[name]
            part = part[0] if isinstance(part, list) else part
            message = _REFUSALS.get(name, "This clause is not supported.")
            raise SqlError(message, part if isinstance(part, exp.Expr) else node)
