"""Plans for people and for programs."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from stream_dm.errors import UsageError
from stream_dm.options import format_duration
from stream_dm.plan.compile import compile_both
from stream_dm.plan.logical.base import Roots, walk
from stream_dm.plan.physical import Node, Overrides, Plan, Stream


@dataclass(frozen=True)
class Step:
    """A node of either plan. A step's id is its index, and it comes after its inputs."""

    id: int
    kind: str
    statement: str
    description: str
    inputs: list[int]
    identity: str | None = None


def explain(text: str, file_name: str, overrides: Overrides, format: str = "text") -> str:
    roots, plan = compile_both(text, file_name, overrides)
    plans = {"logical": logical_steps(roots), "physical": physical_steps(plan)}
    match format:
        case "text":
            return "\n\n".join(f"{name.capitalize()} plan\n{as_tree(steps)}" for name, steps in plans.items())
        case "json":
            return json.dumps({name: [asdict(step) for step in steps] for name, steps in plans.items()}, indent=2)
        case "dot":
            clusters = "".join(_cluster(name, steps) for name, steps in plans.items())
            return f"digraph plan {{\n  node [shape=box];\n{clusters}}}"
    raise UsageError(f"There is no format {format}. Use text, dot or json.")


def logical_steps(roots: Roots) -> list[Step]:
    ids = {node: index for index, node in enumerate(walk(roots))}
    return [
        Step(index, type(node).__name__.lower(), node.statement, node.describe(), [ids[i] for i in node.inputs])
        for node, index in ids.items()
    ]


def physical_steps(plan: Plan) -> list[Step]:
    ids: dict[Node | Stream, int] = {}
    steps: list[Step] = []
    for stream in plan.streams:
        ids[stream] = len(steps)
        order = (
            f"ordered by {stream.time} within {format_duration(stream.delay)}" if stream.time else "in arrival order"
        )
        read = f"Read {stream.name} ({', '.join(stream.schema.names)}) from {stream.url}"
        description = f"{read}, {'unordered' if stream.clock is None else order}"
        steps.append(Step(len(steps), "stream", stream.name, description, [], stream.identity))
    for node in plan.nodes:
        ids[node] = len(steps)
        steps.append(
            Step(len(steps), node.kind, node.statement, node.detail, [ids[i] for i in node.inputs], node.identity)
        )
    for end in plan.destinations:
        steps.append(Step(len(steps), "destination", end.name, f"Write {end.name} into {end.url}", [ids[end.input]]))
    return steps


def as_tree(steps: Sequence[Step]) -> str:
    """Each output above its inputs. A step with several readers is spelled out once, and then named by number."""
    inputs = [source for step in steps for source in step.inputs]
    stack = [(step, 1) for step in reversed(steps) if step.id not in inputs]
    numbers: dict[int, int] = {}
    lines = []
    while stack:
        step, depth = stack.pop()
        if step.id in numbers:
            lines.append(f"{'  ' * depth}[{numbers[step.id]}] as above")
            continue
        if inputs.count(step.id) > 1:
            numbers[step.id] = len(numbers) + 1
        label = f"[{numbers[step.id]}] " if step.id in numbers else ""
        lines.append(f"{'  ' * depth}{label}{_printable(step.description)}")
        stack += [(steps[source], depth + 1) for source in reversed(step.inputs)]
    return "\n".join(lines)


def _cluster(name: str, steps: Sequence[Step]) -> str:
    lines = [f'label="{name} plan";']
    for step in steps:
        label = _printable(step.description).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
        lines.append(f'{name}{step.id} [label="{label}"];')
        lines += [f"{name}{source} -> {name}{step.id};" for source in step.inputs]
    return f"  subgraph cluster_{name} {{\n" + "".join(f"    {line}\n" for line in lines) + "  }\n"


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)
