"""Plans for people and for programs."""

import json
from collections.abc import Sequence
from dataclasses import asdict

from stream_dm.errors import UsageError
from stream_dm.plan.compile import compile_both
from stream_dm.plan.physical import Overrides
from stream_dm.plan.steps import Step, as_tree, logical_steps, physical_steps, printable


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


def _cluster(name: str, steps: Sequence[Step]) -> str:
    lines = [f'label="{name} plan";']
    for step in steps:
        label = printable(step.description).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
        lines.append(f'{name}{step.id} [label="{label}"];')
        lines += [f"{name}{source} -> {name}{step.id};" for source in step.inputs]
    return f"  subgraph cluster_{name} {{\n" + "".join(f"    {line}\n" for line in lines) + "  }\n"
