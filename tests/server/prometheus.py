"""Reads scrapes with Prometheus's own tools."""

import os
import shutil
import subprocess

import pytest
from prometheus_client.parser import text_string_to_metric_families


def samples(scrape):
    """(name, labels, value) for each sample."""
    families = text_string_to_metric_families(scrape.decode())
    return [(sample.name, sample.labels, sample.value) for family in families for sample in family.samples]


def assert_promtool_accepts(scrape):
    if not shutil.which("promtool"):
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("promtool is not installed (Debian has it in the package prometheus)")
    checked = subprocess.run(["promtool", "check", "metrics"], input=scrape, capture_output=True)
    assert checked.returncode == 0, checked.stderr.decode()
