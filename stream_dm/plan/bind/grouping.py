"""GROUP BY: which window the rows are grouped in, and what the rest of the query may then use."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from sqlglot import exp

from stream_dm.aggregates.registry import AGGREGATES
from stream_dm.plan.bind.calls import bind_call, called, require_bounded_memory
from stream_dm.plan.bind.functions import function_name, is_aggregate
from stream_dm.plan.bind.relation import Context, Relation, Windowing
from stream_dm.plan.expressions import Column, Time, digest
from stream_dm.plan.logical.window import RowWindows, Shape, Window
from stream_dm.sql.dialect import Reference
from stream_dm.sql.errors import SqlError, offset_of

_A_WINDOW = "FROM TUMBLE(stream, ts, INTERVAL '1' MINUTE) .. GROUP BY window_start"


def aggregates_in(trees: Iterable[exp.Expr]) -> list[exp.Expr]:
    """The outermost aggregate calls that have no OVER, each with its FILTER."""

    def is_call(node: exp.Expr) -> bool:
        outer = node
        while outer.parent and outer.arg_key == "this" and called(outer.parent) is called(node):
            outer = outer.parent
        has_over = isinstance(outer.parent, exp.Window) and outer.arg_key == "this"
        return is_aggregate(called(node)) and not has_over

    return [node for tree in trees for node in tree.dfs(prune=is_call) if is_call(node)]


def references(trees: Iterable[exp.Expr], columns: Iterable[Column]) -> list[Reference]:
    lineages = {column.lineage for column in columns}
    return [found for tree in trees for found in tree.find_all(Reference) if found.this in lineages]


def with_bounds(context: Context, relation: Relation, trees: Iterable[exp.Expr] | None = None) -> Relation:
    """Gives each row the bounds of the window in FROM: always, or only if one of `trees` uses them."""
    window = relation.window
    if not window or relation.node.columns.issuperset(window.bounds.values()):
        return relation
    shape = window.shape
    tumbles = shape.kind == "time" and shape.size == shape.slide
    if trees is not None:
        used = references(trees, window.bounds.values())
        if not used:
            return relation
        if not tumbles:
            raise SqlError(
                "In this kind of window, the bounds are known only after grouping. Use them in HAVING.", used[0]
            )
    if shape.kind != "time":
        raise SqlError("This kind of window needs GROUP BY window_start and an aggregate.", window.offset)
    node = RowWindows(
        inputs=(relation.node,), statement=context.statement, shape=shape, bounds=window.bounds, offset=window.offset
    )
    if tumbles:
        return replace(relation, node=node)
    return replace(relation, node=node, rows=frozenset([digest(relation.lineage, shape.lineage)]), window=None)


def group(
    context: Context,
    relation: Relation,
    key_trees: Sequence[exp.Expr],
    trees: Sequence[exp.Paren],
    query: exp.Expr,
) -> Relation:
    """Groups the rows, and changes `trees` so that they use the keys and aggregates of the result."""
    scalars = context.scalars
    keys = list(dict.fromkeys(scalars.expression(tree) for tree in key_trees))
    bounds = relation.window.bounds.values() if relation.window else ()
    window = _window(context, relation, [key.output for key in keys], query)
    keys = [key for key in keys if key.output not in window.bounds.values()]
    calls = aggregates_in(trees)
    if bounds:
        own = [tree for tree in key_trees if not isinstance(tree.unnest(), Reference) or not window.bounds]
        relation = with_bounds(context, relation, [*own, *calls])
    shape = window.shape
    identity = digest("window", relation.lineage, shape.lineage, [key.output.lineage for key in keys])
    bound = []
    for node in calls:
        if AGGREGATES[function_name(called(node))].over_only:
            raise SqlError(f"{function_name(called(node))}() works only with OVER (..).", node)
        if shape.kind == "totals":
            require_bounded_memory(relation, node, f"Use a window ({_A_WINDOW})")
        bound.append(bind_call(scalars, relation, node, identity, sliding=False))
        node.replace(scalars.reference(bound[-1].output, node))
    relation = context.computed(relation, [*keys, *(part for call in bound for part in call.inputs)])
    grouped = Window(
        inputs=(relation.node,),
        statement=context.statement,
        identity=identity,
        shape=shape,
        keys=tuple(key.output for key in keys),
        bounds=window.bounds,
        calls={call.output: call.call for call in bound},
        offset=window.offset,
    )
    for tree in trees:
        _use_results(context, tree, grouped)
    rows = frozenset([digest(identity, shape.slide)])
    timed = relation.timed and (shape.kind != "totals" or bool(shape.slide))
    slide = shape.slide if shape.kind in ("time", "totals") else None
    if shape.kind == "time" and not window.bounds:
        slide = relation.slide
    return Relation(grouped, (), rows, _times(relation, grouped), relation.endless, timed, slide or None)


def _window(context: Context, relation: Relation, keys: Sequence[Column], query: exp.Expr) -> Windowing:
    emit = query.meta.get("emit")
    window = relation.window
    time = next((relation.times[key] for key in keys if key in relation.times), None)
    if window and any(bound in keys for bound in window.bounds.values()):
        found = window
    elif window and not relation.node.columns.issuperset(window.bounds.values()):
        raise SqlError("Add window_start to GROUP BY, so that each window has its own result.", window.offset)
    elif time and time.column and not emit:
        # Rows with one time come together, so each instant is a window.
        found = Windowing(Shape("time", 1, 1, time), {}, offset_of(query))
    else:
        return Windowing(Shape("totals", slide=_every(context, relation, query)), {}, offset_of(query))
    if emit:
        raise SqlError("A window emits when it closes. Remove EMIT EVERY, or the window.", emit)
    return found


def _every(context: Context, relation: Relation, query: exp.Expr) -> int:
    emit = query.meta.get("emit")
    if not emit:
        if relation.endless:
            raise SqlError(
                "This would give its result at the end of a stream that has none. "
                f"Add EMIT EVERY INTERVAL '10' SECOND, or use a window: {_A_WINDOW}.",
                query.args.get("group") or query,
            )
        return 0
    every = context.scalars.duration(emit)
    if not every:
        raise SqlError("The interval of EMIT EVERY must be above zero.", emit)
    return every


def _times(relation: Relation, window: Window) -> dict[Column, Time]:
    shape = window.shape
    if shape.kind in ("rows", "totals"):
        return {}
    if not window.bounds:
        return {key: relation.times[key] for key in window.keys if key in relation.times}
    start, end = window.bounds.values()
    times = {end: Time(end, shape.time.lag - 1)}
    if shape.kind == "time" and not shape.timezone:
        times[start] = Time(start, shape.time.lag - 1 + shape.size)
    return times


def _use_results(context: Context, tree: exp.Paren, window: Window) -> None:
    lineages = context.scalars.lineages(tree)
    results = {column.lineage: column for column in window.columns}
    for node in list(tree.this.dfs(prune=lambda node: lineages[id(node)] in results)):
        if isinstance(node, Reference):
            if node.this not in results:
                name = node.meta["name"]
                raise SqlError(f"{name} must be in GROUP BY, or in an aggregate such as last({name}).", node)
        elif lineages[id(node)] in results and node.find(Reference):
            node.replace(context.scalars.reference(results[lineages[id(node)]], node))
