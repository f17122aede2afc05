import json
import random
import socket
import time

import pytest

from stream_dm.errors import UsageError
from tests.mqtt.support import publish, subscribed
from tests.notify.support import Hook, engine, sink_of
from tests.running import at, read_lines, run, wait_for, write_lines
from tests.servers import Alertmanager, Mosquitto

pytestmark = pytest.mark.usefixtures("in_tmp")

COLUMNS = '(sensor TEXT, "the value" DOUBLE, ts TIMESTAMP, WATERMARK FOR ts AS ts)'


@pytest.fixture
def alertmanager(tmp_path):
    with Alertmanager(tmp_path) as running:
        yield running


def reading(sensor, value, seconds):
    return {"sensor": sensor, "the value": value, "ts": at(seconds)}


def hot(source, hosts, by="BY (sensor)", options=""):
    return f"""CREATE STREAM s {COLUMNS} FROM '{source}';
        CREATE ALERT hot {by} INTO 'alertmanager://{hosts}' WITH (summary = '{{sensor}} is hot' {options}) AS
        SELECT sensor, "the value" FROM s WHERE "the value" > 90;
        CREATE SINK seen INTO 'seen.jsonl' AS SELECT * FROM s"""


def sensors(alertmanager):
    return sorted(alert["labels"]["sensor"] for alert in alertmanager.alerts())


def feed(process, *rows):
    before = len(read_lines("seen.jsonl"))
    process.stdin.write("".join(f"{json.dumps(row)}\n" for row in rows).encode())
    process.stdin.flush()
    wait_for(lambda: process.poll() or len(read_lines("seen.jsonl")) == before + len(rows))


def test_old_events_fire_and_resolve_on_every_host_that_answers(alertmanager, tmp_path):
    odd = 'b"\t\n}é'
    write_lines("in.jsonl", [reading("a", 95, 0), reading(odd, 99, 1000), reading("c", 0, 1001)])
    with Alertmanager(tmp_path) as second, socket.create_server(("127.0.0.1", 0)) as hanging:
        hosts = f"127.0.0.1:{hanging.getsockname()[1]},{alertmanager.address},{second.address}"
        run(hot("in.jsonl", hosts, options=", \"label.team\" = 'ops'"))
        assert sensors(second) == [odd]
    [alert] = alertmanager.alerts()
    assert alert["labels"] == {"alertname": "hot", "severity": "warning", "sensor": odd, "team": "ops"}
    assert alert["annotations"].items() >= {"summary": f"{odd} is hot", "the_value": "99.0"}.items()
    assert (alert["startsAt"], alert["status"]["state"]) == ("2024-03-01T00:16:40.000Z", "active")


def test_alerts_without_a_key_each_fire_and_lapse(alertmanager):
    write_lines("in.jsonl", [reading("a", 95, 0)] * 3)
    run(hot("in.jsonl", alertmanager.address, by="", options=", resend = '1s', lasts = '4s'"))
    assert len(alertmanager.alerts()) == 3
    wait_for(lambda: not alertmanager.alerts())


def test_an_alert_stays_firing_through_restarts_of_either_side_and_an_edit(alertmanager):
    sql = hot("-", alertmanager.address, options=", resend = '200ms', resolve_after = '1h'")
    with engine(sql) as process:
        feed(process, reading("a", 95, 0))
        wait_for(lambda: sensors(alertmanager) == ["a"])
        alertmanager.restart(kill=True)
        wait_for(lambda: sensors(alertmanager) == ["a"])
    alertmanager.restart(kill=True)
    with engine(sql.replace("resend", "severity = 'page', resend")) as process:
        feed(process, reading("a", 0, 1))
        wait_for(lambda: sensors(alertmanager) == ["a"])
        feed(process, reading("b", 95, 7200), reading("b", 95, 7201))
        wait_for(lambda: sensors(alertmanager) == ["b"])


def test_an_alert_that_came_and_went_during_an_outage_is_still_shown(alertmanager):
    alertmanager.stop()
    with engine(hot("-", alertmanager.address)) as process:
        feed(process, reading("a", 95, 0), reading("b", 95, 1000), reading("b", 95, 1001))
        time.sleep(0.3)
        alertmanager.start()
        process.stdin.close()
        assert process.wait(60) == 0
    assert sensors(alertmanager) == ["a", "b"]


def test_a_login_and_a_path_reach_the_server():
    write_lines("in.jsonl", [reading("a", 95, 0)])
    with Hook() as proxy:
        run(hot("in.jsonl", f"127.0.0.1:{proxy.port}/am/", options=", user = 'me', password = 'p/w'"))
    request = proxy.requests[0]
    assert (request.path, request.headers["authorization"]) == ("/am/api/v2/alerts", "Basic bWU6cC93")


def test_two_labels_of_one_name_are_refused():
    with pytest.raises(UsageError, match="two values named severity"):
        sink_of("CREATE ALERT a BY (severity) INTO 'alertmanager://127.0.0.1' AS SELECT k AS severity FROM s")


def test_an_odd_mqtt_reading_fires_and_resolves_in_alertmanager(tmp_path):
    with Hook() as pager:
        config = {
            "route": {"receiver": "pager", "group_wait": "0s", "group_interval": "1s"},
            "receivers": [{"name": "pager", "webhook_configs": [{"url": pager.url}]}],
        }
        with Alertmanager(tmp_path, config) as alertmanager, Mosquitto(tmp_path, "log_type all") as mqtt:
            sql = f"""CREATE STREAM readings (value DOUBLE) FROM '{mqtt.url}/plant/#';
                CREATE VIEW named AS SELECT _topic AS sensor, value FROM readings;
                CREATE MODEL odd ON named USING anomaly() FEATURES (value) PARTITION BY sensor;
                CREATE ALERT odd_reading BY (sensor) INTO '{alertmanager.url.replace("http", "alertmanager")}'
                WITH (resolve_after = '4s') AS SELECT sensor, value, score FROM odd WHERE is_anomaly"""
            noise = random.Random(1)
            usual = [(f"plant/{name}", json.dumps({"value": noise.gauss(20, 1)})) for name in "ab" * 1000]
            with engine(sql) as process:
                wait_for(lambda: process.poll() or subscribed(mqtt))
                publish(mqtt, [*usual, ("plant/b", '{"value": 500}')])
                wait_for(lambda: process.poll() or sensors(alertmanager) == ["plant/b"], 240)
                wait_for(lambda: process.poll() or len(pager.taken()) == 2)
                assert not alertmanager.alerts()
    assert [page["status"] for page in pager.taken()] == ["firing", "resolved"]
    assert pager.taken()[0]["commonAnnotations"]["value"] == "500.0"
