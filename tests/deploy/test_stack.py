"""The compose stack's commands and files, with real programs on loopback in place of containers."""

import os
import re
import subprocess
from contextlib import ExitStack, contextmanager, suppress

import httpx

from tests.deploy.files import DASHBOARDS, DEPLOY, RULES, SERVICES, outside, read
from tests.running import COMMAND, wait_for
from tests.servers import Alertmanager, Prometheus, free_port

TOKEN = "for-this-test"


@contextmanager
def service(name, folder, environment, *more):
    """Its command from the compose file, but on loopback. Gives a check: True while it runs, else its log."""
    verb, file, *options = SERVICES[name]["command"]
    options = [option.replace("0.0.0.0", "127.0.0.1") for option in options]
    with (folder / f"{name}.log").open("w") as log:
        command = [*COMMAND, verb, outside(name, file), *options, *more]
        process = subprocess.Popen(command, cwd=folder, env=os.environ | environment, stdout=log, stderr=log)
    try:
        yield lambda: process.poll() is None or (folder / f"{name}.log").read_text()
    finally:
        process.kill()
        process.wait()


def scraping(engine, alertmanager):
    config = read("prometheus/prometheus.yml")
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["rule_files"] = [str(DEPLOY / "prometheus" / name) for name in config["rule_files"]]
    config["scrape_configs"][0]["static_configs"] = [{"targets": [engine]}]
    config["alerting"]["alertmanagers"][0]["static_configs"] = [{"targets": [alertmanager]}]
    return config


def queries():
    """Those of the dashboards as Grafana fills them in, and each series that a rule reads."""
    panels = (panel for board in DASHBOARDS.values() for panel in board["panels"])
    shown = {target["expr"] for panel in panels for target in panel["targets"]}
    watched = {name for rule in RULES for name in re.findall(r"stream_dm_\w+", rule["expr"])}
    return {query.replace("$__rate_interval", "20s").replace("$instance", ".*") for query in shown} | watched


def test_every_dashboard_query_returns_data_and_alerts_arrive(broker, tmp_path):
    topics = {name: broker.create_topic(3) for name in ("payments", "readings", "suspect-payments")}
    payments, readings, suspects = map(broker.url, topics.values())
    address = f"127.0.0.1:{free_port()}"
    with ExitStack() as stack:
        alertmanager = stack.enter_context(Alertmanager(tmp_path, DEPLOY / "alertmanager" / "alertmanager.yml"))
        environment = {"KAFKA": broker.address, "ALERTMANAGER": alertmanager.address, "STREAM_DM_TOKEN": TOKEN}
        # The topics have names of their own on a shared broker, and more payments teach the model sooner.
        to_topics = [f"--to=payments_out={payments}", f"--to=readings_out={readings}", "--with=payments.rate=1000"]
        from_topics = [
            f"--from=payments={payments}",
            f"--from=readings={readings}",
            f"--to=suspect_payments={suspects}",
        ]
        running = [
            stack.enter_context(service("traffic", tmp_path, environment, *to_topics)),
            stack.enter_context(service("engine", tmp_path, environment, *from_topics, "--listen", address)),
        ]
        prometheus = stack.enter_context(Prometheus(tmp_path, scraping(address, alertmanager.address)))
        empty = queries()

        def all_answered():
            assert [alive() for alive in running] == [True, True]
            empty.difference_update([q for q in empty if any(s["value"][1] != "NaN" for s in prometheus.query(q))])
            return not empty

        with suppress(AssertionError):
            wait_for(all_answered)
        assert all_answered(), empty
        wait_for(lambda: any(alert["labels"]["alertname"] == "likely_fraud" for alert in alertmanager.alerts()))
        wait_for(lambda: any(broker.end_offsets(topics["suspect-payments"]).values()))

        [group] = prometheus.get("/api/v1/rules").json()["data"]["groups"]
        assert [rule["health"] for rule in group["rules"]] == ["ok"] * len(RULES)
        with httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=30) as client:
            assert [client.get(path).status_code for path in ("/healthz", "/readyz", "/api/statements")] == [
                200,
                200,
                401,
            ]
            assert client.get("/api/statements", headers={"Authorization": f"Bearer {TOKEN}"}).status_code == 200
