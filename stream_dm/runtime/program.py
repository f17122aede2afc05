"""A SQL file with what the command line changes in it."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

from sqlglot import exp

from stream_dm.connector import scheme_of
from stream_dm.plan.compile import compile_plan
from stream_dm.plan.physical import Overrides, Plan
from stream_dm.sql.errors import SqlError
from stream_dm.sql.parser import parse_statements
from stream_dm.sql.secrets import MASK, is_secret_name, safe_url
from stream_dm.sql.statements import CreateOutput, CreateStream

# What --with and --reset call the dead letters' sink.
DEAD_LETTERS_NAME = "dead_letters"


@dataclass(frozen=True)
class Connection:
    """Where a statement reads or writes, as the file has it: the environment is not filled in."""

    reads: bool
    url: exp.Expr
    options: Mapping[str, exp.Expr]


@dataclass(frozen=True)
class Program:
    text: str
    file_name: str
    overrides: Overrides = field(default_factory=Overrides)
    optimize: bool = True
    all_outputs: bool = False
    """Whether models compute even the columns that no query reads, as a report shows them."""

    def compile(self, until_end: bool = True) -> Plan:
        """With `until_end` false, a query that emits only when its input ends is refused on a topic."""
        return compile_plan(
            self.text,
            self.file_name,
            self.overrides,
            optimize=self.optimize,
            until_end=until_end,
            all_outputs=self.all_outputs,
        )

    @cached_property
    def connections(self) -> Mapping[str, Connection]:
        """By lower-case statement name. Empty when the text does not parse, which `compile` reports."""
        try:
            statements = parse_statements(self.text)
        except SqlError:
            return {}
        return {
            statement.name.name.lower(): Connection(
                isinstance(statement, CreateStream),
                statement.url,
                {name: setting.value for name, setting in statement.options.items()},
            )
            for statement in statements
            if isinstance(statement, CreateStream | CreateOutput) and statement.url
        }

    def stored(self) -> dict[str, Any]:
        """The form that a checkpoint holds: all that replaying needs, but for secrets."""
        text = self.text
        for start, end, safe in sorted(self._secret_literals(), reverse=True):
            text = text[:start] + exp.Literal.string(safe).sql() + text[end:]
        sources, sinks, options = asdict(self.overrides).values()
        return {
            "text": text,
            "file_name": self.file_name,
            "sources": {name: safe_url(url) for name, url in sources.items()},
            "sinks": {name: safe_url(url) for name, url in sinks.items()},
            "options": {
                name: {option: _safe_option(option, value) for option, value in settings.items()}
                for name, settings in options.items()
            },
        }

    def earlier(self, stored: dict[str, Any]) -> "Program":
        """The program that a checkpoint was written under, reaching its servers the way this one does."""
        if stored == self.stored():
            return self
        old = Program(stored["text"], stored["file_name"], Overrides(stored["sources"], stored["sinks"]))
        sources, sinks, options = dict(stored["sources"]), dict(stored["sinks"]), dict(stored["options"])
        for name in old.connections.keys() & self.connections.keys():
            url = self._url(name)
            if scheme_of(url) != "file" and _without_host(safe_url(url)) == _without_host(old._url(name)):
                (sources if old.connections[name].reads else sinks)[name] = url
                options[name] = options.get(name, {}) | self._client_options(name)
        return replace(old, overrides=Overrides(sources, sinks, options))

    def skips_gaps(self, stream: str) -> bool:
        """Whether this run was told to go on without messages that the stream has lost."""
        return "skip_gaps" in self.overrides.options.get(stream.lower(), {})

    def _url(self, name: str) -> str:
        redirected = self.overrides.sources if self.connections[name].reads else self.overrides.sinks
        return redirected.get(name, self.connections[name].url.name)

    def _client_options(self, name: str) -> dict[str, str]:
        written = {option: value.name for option, value in self.connections[name].options.items()}
        options = written | dict(self.overrides.options.get(name, {}))
        return {option: value for option, value in options.items() if value and _of_the_client(option)}

    def _secret_literals(self) -> Iterator[tuple[int, int, str]]:
        for connection in self.connections.values():
            hidden = [(value, _safe_option(name, value.name)) for name, value in connection.options.items()]
            for literal, safe in [(connection.url, safe_url(connection.url.name)), *hidden]:
                if safe != literal.name and "start" in literal.meta:
                    yield literal.meta["start"], literal.meta["end"] + 1, safe


def _of_the_client(option: str) -> bool:
    return "." in option or is_secret_name(option)


def _safe_option(name: str, value: str) -> str:
    return MASK if is_secret_name(name) and not re.fullmatch(r"\$\{\w+\}", value) else safe_url(value)


def _without_host(url: str) -> str:
    return re.sub(r"://[^/]*", "://", url, count=1)
