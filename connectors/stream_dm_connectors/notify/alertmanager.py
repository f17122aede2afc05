"""`alertmanager://host:port[,host:port]`: alerts through the v2 API, sent again for as long as they fire.

A row of the backlog is `labels, annotations, startsAt, endsAt` joined by tabs, which JSON never holds bare. Only a
resolution has an endsAt. A firing alert gets one as it is sent, so that it fires however old its event is.
"""

import json
import logging
import re
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed, wait
from datetime import UTC, datetime
from typing import Annotated

import numpy as np
import pyarrow as pa
from pydantic import Field

from stream_dm.columns import TIMESTAMP
from stream_dm.connector import Connector, Output, Position, Resume
from stream_dm.errors import UsageError
from stream_dm.formats.encoder import as_text, encode
from stream_dm.options import MINUTE, SECOND, Duration, OptionError
from stream_dm_connectors.access import host_and_port, split_url
from stream_dm_connectors.notify.http import HttpOptions, NotNow, Receiver, Refused
from stream_dm_connectors.notify.queued import Message, QueuedSink, packed, unpacked

log = logging.getLogger("stream_dm")

_BATCH = 500
_MOST_WAITING_FOR_A_HOST = 64
_SECONDS_FOR_SLOWER_HOSTS = 1.0
_NOT_ANNOTATIONS = ("alert_name", "alert_status", "alert_severity", "alert_time")


class AlertmanagerOptions(HttpOptions):
    tls: bool = False
    label: dict[str, str | int] = Field({})
    resend: Annotated[Duration, Field(gt=0)] = 15 * SECOND
    lasts: Duration = 5 * MINUTE


class _Host:
    """One Alertmanager. It has a thread of its own, so that one which hangs holds up no other."""

    def __init__(self, receiver: Receiver) -> None:
        self._receiver, self._answered = receiver, True
        self.thread = ThreadPoolExecutor(1, "alertmanager")
        self.waiting: deque[Future[None]] = deque()

    def post(self, body: str) -> Future[None]:
        while self.waiting and (self.waiting[0].done() or len(self.waiting) > _MOST_WAITING_FOR_A_HOST):
            self.waiting.popleft().cancel()
        self.waiting.append(self.thread.submit(self._post, body))
        return self.waiting[-1]

    def _post(self, body: str) -> None:
        try:
            self._receiver.post(body, {})
        except NotNow as reason:
            if self._answered:
                log.warning("An Alertmanager is out of reach (%s).", reason)
            self._answered = False
            raise
        self._answered = True


class AlertmanagerSink(QueuedSink):
    def __init__(self, url: str, options: AlertmanagerOptions, schema: pa.Schema) -> None:
        if b"alert" not in (schema.metadata or {}):
            raise UsageError("Alertmanager takes only alerts. Write CREATE ALERT .. INTO 'alertmanager://..'.")
        options.check_tls(options.tls, "tls = true")
        if options.lasts < 2 * options.resend:
            raise OptionError("lasts", "lasts must be at least twice resend, or alerts would lapse while they fire.")
        super().__init__([Receiver(each, options) for each in _api_urls(url, options.tls)])
        self._options = options
        alert = json.loads(schema.metadata[b"alert"])
        self._by: list[str] = alert["by"]
        self._resolves = alert["kind"] != "once"
        self._kind = [alert["kind"], *(str(schema.field(name).type) for name in self._by)]
        told_apart_by = self._by if self._resolves else ["alert_id"]
        own = [("alertname", "alert_name"), ("severity", "alert_severity")]
        self._labels = _named([*own, *((name, name) for name in told_apart_by)])
        self._constants = _named([(name, str(value)) for name, value in options.label.items()], self._labels)
        rest = [name for name in schema.names if name not in (*_NOT_ANNOTATIONS, *self._by)]
        summary = {} if "summary" in rest else {"alert_summary": "summary"}
        self._annotations = _named([(summary.get(name, name), name) for name in rest])

    def open(self, resume: Resume) -> None:
        saved = resume.saved or {}
        # After an edit to another kind of alert or key, nothing would ever resolve the saved ones.
        self._firing: dict[str, str] = unpacked(saved["firing"]) if saved.get("kind") == self._kind else {}
        self._shown_late: set[str] = set()
        self._resend_at = 0.0
        self._hosts = [_Host(receiver) for receiver in self._receivers]
        super().open(resume)

    def position(self) -> Position:
        return super().position() | {"kind": self._kind, "firing": packed(self._firing)}

    def _hang_up(self) -> None:
        wait([post for host in self._hosts for post in host.waiting], _SECONDS_FOR_SLOWER_HOSTS)
        for host in self._hosts:
            host.thread.shutdown(wait=False, cancel_futures=True)
        super()._hang_up()

    def _messages(self, output: Output) -> Iterator[Message]:
        rows, now = output.rows, time.time_ns() // 1000
        micros = np.clip(rows["alert_time"].cast(pa.int64()).fill_null(now).to_numpy(), 0, now)
        columns = (
            _objects(rows, {str(number): name for number, name in enumerate(["alert_name", *self._by])}, {}),
            rows["alert_status"].to_pylist(),
            _objects(rows, self._labels, self._constants),
            _objects(rows, self._annotations, {}),
            as_text(pa.array(micros, TIMESTAMP)).to_pylist(),
        )
        lines = []
        for key, status, labels, annotations, at in zip(*columns, strict=True):
            if status == "firing":
                lines.append(f"{labels}\t{annotations}\t{at}\t")
                if self._resolves:
                    self._firing[key] = lines[-1]
            else:
                # It resolves under the labels that it fired with, which an edit may since have changed.
                fired_as, _, since, _ = self._firing.pop(key, f"{labels}\t\t{at}\t").split("\t")
                lines.append(f"{fired_as}\t{annotations}\t{since}\t{max(at, since)}")
        for start in range(0, len(lines), _BATCH):
            yield Message(output.step, min(start + _BATCH, len(lines)), "", lines[start : start + _BATCH])

    def _send(self, message: Message) -> None:
        lines = message.rows
        if self._catching_up:
            # Resolved at once, an alert that came and went during an outage would notify nobody. It lapses instead.
            self._shown_late.update(line.partition("\t")[0] for line in lines if line.endswith("\t"))
            lines = [line for line in lines if line.endswith("\t") or line.partition("\t")[0] not in self._shown_late]
        else:
            self._shown_late.clear()
        self._post(lines)

    def _keep_alive(self) -> float:
        if time.monotonic() >= self._resend_at:
            firing = list(self._firing.copy().values())
            for start in range(0, len(firing), _BATCH):
                try:
                    self._post(firing[start : start + _BATCH])
                except Refused as reason:
                    log.warning("Cannot keep alerts firing: %s.", reason)
            self._resend_at = time.monotonic() + self._options.resend / SECOND
        return max(self._resend_at - time.monotonic(), 0.0)

    def _post(self, lines: Sequence[str]) -> None:
        """Posts to every host, and returns once one of them has taken it."""
        lapse = datetime.fromtimestamp(time.time() + self._options.lasts / SECOND, UTC).isoformat()
        alerts = ",".join(
            f'{{"labels":{labels},"annotations":{annotations},"startsAt":"{since}","endsAt":"{until or lapse}"}}'
            for labels, annotations, since, until in (line.split("\t") for line in lines)
        )
        failures = []
        for answer in as_completed([host.post(f"[{alerts}]") for host in self._hosts]):
            if (failure := answer.exception()) is None:
                return
            failures.append(failure)
        if passing := [failure for failure in failures if isinstance(failure, NotNow)]:
            # A host that comes back may have forgotten what is firing.
            self._resend_at = 0.0
        raise (passing or failures)[0]


def _api_urls(url: str, tls: bool) -> Iterator[str]:
    login, hosts, path = split_url(url)
    prefix = f"/{path}".rstrip("/").removesuffix("/api/v2/alerts")
    for written in hosts.split(","):
        host, port = host_and_port(written, 9093)
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        yield f"{'https' if tls else 'http'}://{login}@{address}{prefix}/api/v2/alerts"


def _named(pairs: Sequence[tuple[str, str]], taken: Mapping[str, str] = {}) -> dict[str, str]:
    """Under names that Alertmanager accepts."""
    named: dict[str, str] = {}
    for written, value in pairs:
        name = re.sub(r"^(?=\d|$)|\W", "_", written, flags=re.ASCII)
        if name in named or name in taken:
            raise UsageError(f"Alertmanager would get two values named {name}. Give {written} another name.")
        named[name] = value
    return named


def _objects(rows: pa.RecordBatch, columns: Mapping[str, str], constants: Mapping[str, str]) -> list[str]:
    """For each row, a JSON object of text."""
    members = {name: as_text(rows[column]).fill_null("NULL") for name, column in columns.items()}
    members |= {name: pa.repeat(value, rows.num_rows) for name, value in constants.items()}
    objects: list[str] = encode(pa.record_batch(members), "json").cast(pa.string()).to_pylist()
    return objects


CONNECTOR = Connector(sink=AlertmanagerSink, sink_options=AlertmanagerOptions)
