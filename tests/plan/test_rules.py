"""Each rule has a file in rules/ with its cases: SQL, the plan before the rule and the plan after it."""

import re
from pathlib import Path

import pytest

from stream_dm.plan.compile import compile_both
from stream_dm.plan.physical import Overrides
from stream_dm.plan.rules import RULES
from stream_dm.plan.steps import as_tree, logical_steps

STREAM = "CREATE STREAM s (k TEXT, x DOUBLE, tags TEXT[], ts TIMESTAMP, WATERMARK FOR ts AS ts) FROM 's.jsonl';"


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.__name__)
def test_plans_before_and_after(rule):
    text = (Path(__file__).parent / "rules" / f"{rule.__name__}.txt").read_text()
    for case in text.strip().split("\n\n"):
        sql, before, after = re.split(r"\n(?:before|after):\n", case)
        roots, _ = compile_both(STREAM + sql, "q.sql", Overrides(), optimize=False)
        changed = rule(roots)
        assert as_tree(logical_steps(roots)) == before
        assert as_tree(logical_steps(changed)) == after
