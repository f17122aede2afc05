"""Text to statements."""

from collections.abc import Callable
from difflib import get_close_matches
from itertools import pairwise
from typing import Any, Literal, TypeVar

from sqlglot import exp
from sqlglot.errors import ParseError, TokenError
from sqlglot.tokenizer_core import Token, TokenType

from stream_dm.errors import did_you_mean
from stream_dm.sql.dialect import DIALECT, QueryParser
from stream_dm.sql.errors import SqlError
from stream_dm.sql.secrets import is_secret_name
from stream_dm.sql.statements import (
    ComputedColumn,
    CreateModel,
    CreateOutput,
    CreateStream,
    CreateView,
    Setting,
    Settings,
    Statement,
    StoredColumn,
    Watermark,
)
from stream_dm.sql.tokens import statement_tokens

T = TypeVar("T")

_QUERY_STARTS = (TokenType.SELECT, TokenType.WITH, TokenType.FROM, TokenType.L_PAREN, TokenType.UNPIVOT)
_CLAUSES = (
    *("FROM", "WHERE", "GROUP", "HAVING", "WINDOW", "QUALIFY", "EMIT", "WITH"),
    *("FEATURES", "PARTITION", "LABEL", "LEARN"),
)
_REFUSED = {
    (TokenType.CREATE, "TABLE"): "CREATE TABLE is not supported. Read the data with CREATE STREAM.",
    (TokenType.DISTINCT, "ON"): "DISTINCT ON is not supported.",
    (TokenType.WINDOW, "TUMBLING"): "A window goes in FROM, as TUMBLE(stream, ts, size).",
    (TokenType.WINDOW, "HOPPING"): "A window goes in FROM, as HOP(stream, ts, slide, size).",
}


def parse_statements(text: str) -> list[Statement]:
    parser = _StatementParser(dialect=DIALECT)
    return [parser.statement(tokens, text) for tokens in statement_tokens(text)]


class _StatementParser(QueryParser):
    _selects = 0

    def statement(self, tokens: list[Token], text: str) -> Statement:
        for first, second in pairwise(tokens):
            if refusal := _REFUSED.get((first.token_type, second.text.upper())):
                raise SqlError(refusal, first.start)
        self.reset()
        self.sql, self._tokens, self._tokens_size, self._index = text, tokens, len(tokens), -1
        self._advance()
        try:
            statement = self._statement()
        except ParseError as error:
            raise vars(error).get("mistake") or SqlError("This is not valid SQL.", self._offset()) from None
        except RecursionError:
            raise SqlError("This expression nests too deeply. Split it over views.", self._offset()) from None
        except (TokenError, AssertionError, AttributeError, LookupError, TypeError, ValueError):
            # On some broken input sqlglot trips over a part that is missing.
            raise SqlError("This is not valid SQL.", self._offset()) from None
        if self._curr:
            self.expected("the end of the statement", self._hint_for_leftover())
        return statement

    def _hint_for_leftover(self) -> str:
        if self._curr.token_type in (TokenType.CREATE, TokenType.SELECT):
            return " Is a semicolon missing?"
        # A misspelt keyword is often taken for an alias, so that the next word is the first to be out of place.
        words = [token.text.upper() for token in (self._curr, self._prev) if token.token_type == TokenType.VAR]
        near = [clause for word in words for clause in get_close_matches(word, _CLAUSES, 1, 0.7) if clause != word]
        return f" Did you mean {near[0]}?" if near else ""

    def _statement(self) -> Statement:
        if self._curr.token_type in _QUERY_STARTS:
            self._selects += 1
            name = _identifier(f"select_{self._selects}", self._curr)
            return CreateOutput(name, "select", (), None, {}, self._query())
        if not self._match(TokenType.CREATE):
            self.expected("CREATE or SELECT", did_you_mean(self._curr.text, ("CREATE", "SELECT")))
        self._match_text_seq("OR", "REPLACE")
        kinds: dict[str, Callable[[], Statement]] = {
            "STREAM": self._stream,
            "VIEW": self._view,
            "MODEL": self._model,
            "SINK": lambda: self._output("sink"),
            "ALERT": lambda: self._output("alert"),
            "METRIC": lambda: self._output("metric"),
        }
        if not self._match_texts(kinds):
            self.expected("STREAM, VIEW, MODEL, SINK, ALERT or METRIC", did_you_mean(self._curr.text, kinds))
        return kinds[self._prev.text.upper()]()

    def _stream(self) -> CreateStream:
        name = self._name("the stream's name")
        items = self._list(self._column_or_watermark, "the stream's columns")
        watermarks = [item for item in items if isinstance(item, Watermark)]
        if len(watermarks) > 1:
            raise SqlError("A stream has one WATERMARK at most.", watermarks[1].column)
        columns = tuple(item for item in items if not isinstance(item, Watermark))
        self._keyword("FROM", "FROM 'url'")
        return CreateStream(name, columns, next(iter(watermarks), None), self._url(), self._options())

    def _column_or_watermark(self) -> StoredColumn | ComputedColumn | Watermark:
        if self._next.token_type == TokenType.FOR:
            self._keyword("WATERMARK")
            self._advance()
            return self._watermark()
        name = self._name("a column's name")
        if self._match(TokenType.ALIAS):
            return ComputedColumn(name, self._scalar())
        kind = self._parse_types() or self.expected(f"the type of {name.name}, such as TEXT or DOUBLE,")
        not_null = self._match_text_seq("NOT", "NULL")
        self._match(TokenType.NULL)
        return StoredColumn(name, kind, not_null)

    def _watermark(self) -> Watermark:
        column = self._name("the time column")
        self._keyword("AS")
        if self._curr.text.lower() != column.name.lower():
            self.expected(f"{column.name} or {column.name} - INTERVAL '5' SECOND")
        self._advance()
        return Watermark(column, self._scalar() if self._match(TokenType.DASH) else None)

    def _view(self) -> CreateView:
        name = self._name("the view's name")
        self._keyword("AS", "AS SELECT ..")
        return CreateView(name, self._query())

    def _model(self) -> CreateModel:
        name = self._name("the model's name")
        self._keyword("ON", "ON and the stream or view that the model reads")
        if self._curr.token_type == TokenType.L_PAREN:
            source = self._parse_table() or self.expected("a query")
        else:
            source = exp.Table(this=self._name("a stream or view"))
        self._keyword("USING", "USING and an algorithm")
        algorithm = self._name("an algorithm")
        parameters = self._settings() if self._curr.token_type == TokenType.L_PAREN else {}
        clauses = self._clauses(
            {
                "FEATURES": lambda: self._list(self._feature, "the features"),
                "PARTITION BY": self._model_keys,
                "LABEL": self._label,
                "LEARN WHERE": self._scalar,
            }
        )
        if "FEATURES" not in clauses:
            self.expected("FEATURES (..)", did_you_mean(self._curr.text, ["FEATURES"]))
        return CreateModel(
            name,
            source,
            algorithm,
            parameters,
            clauses["FEATURES"],
            clauses.get("PARTITION BY", ()),
            clauses.get("LABEL"),
            clauses.get("LEARN WHERE"),
        )

    def _feature(self) -> exp.Expr:
        return self._parse_expression() or self.expected("a feature")

    def _model_keys(self) -> tuple[exp.Expr, ...]:
        if self._curr.token_type == TokenType.L_PAREN:
            return self._list(self._scalar, "the keys")
        return tuple(self._parse_csv(self._scalar))

    def _label(self) -> exp.Expr:
        label = self._scalar()
        if self._curr.text.upper() in ("AFTER", "FROM"):
            raise SqlError("Labels that come later than their row are not supported.", self._offset())
        return label

    def _output(self, kind: Literal["sink", "alert", "metric"]) -> CreateOutput:
        name = self._name(f"the {kind}'s name")
        parsers: dict[str, Callable[[], Any]] = {"WITH": self._settings}
        if kind != "metric":
            parsers["INTO"] = self._url
        if kind != "sink":
            parsers["BY"] = self._output_keys
        clauses = self._clauses(parsers)
        if kind == "sink" and "INTO" not in clauses:
            self.expected("INTO 'url'")
        self._keyword("AS", "AS SELECT ..")
        keys, url, options = clauses.get("BY", ()), clauses.get("INTO"), clauses.get("WITH", {})
        return CreateOutput(name, kind, keys, url, options, self._query())

    def _output_keys(self) -> tuple[exp.Identifier, ...]:
        return self._list(lambda: self._name("a column of the query"), "columns of the query")

    def _clauses(self, parsers: dict[str, Callable[[], Any]]) -> dict[str, Any]:
        """Each of these clauses once at most, in any order."""
        found: dict[str, Any] = {}
        while words := next((words for words in parsers if self._match_words(words)), None):
            if words in found:
                raise SqlError(f"{words} is given twice.", self._prev.start)
            found[words] = parsers[words]()
        return found

    def _match_words(self, words: str) -> bool:
        return self._match_text_seq(words) or self._match_text_seq(*words.split())

    def _options(self) -> Settings:
        return self._settings() if self._match(TokenType.WITH) else {}

    def _settings(self) -> Settings:
        settings: dict[str, Setting] = {}
        if self._match_pair(TokenType.L_PAREN, TokenType.R_PAREN):
            return settings
        for name, setting in self._list(self._setting, "settings"):
            if settings.setdefault(name, setting) is not setting:
                raise SqlError(f"{name} is given twice.", setting.offset)
        return settings

    def _setting(self) -> tuple[str, Setting]:
        offset = self._offset()
        parts = [self._prev.text if self._match(TokenType.STRING) else self._name("name = value").name]
        while self._match(TokenType.DOT):
            parts.append(self._name("the rest of the name").name)
        if not self._match_set((TokenType.EQ, TokenType.FARROW, TokenType.COLON_EQ)):
            self.expected("= or =>")
        name, value = ".".join(parts).lower(), self._scalar()
        if is_secret_name(name) and not isinstance(value, exp.Literal):
            # Only a plain string can be hidden wherever the SQL is shown or stored.
            raise SqlError(f"Write {name} as one string in single quotes, such as '${{SECRET}}'.", offset)
        return name, Setting(value, offset)

    def _list(self, item: Callable[[], T], what: str) -> tuple[T, ...]:
        if not self._match(TokenType.L_PAREN):
            self.expected(f"( and {what}")
        items = [item()]
        while self._match(TokenType.COMMA) and self._curr.token_type != TokenType.R_PAREN:
            items.append(item())
        if not self._match(TokenType.R_PAREN):
            self.expected("a comma or )")
        return tuple(items)

    def _query(self) -> exp.Expr:
        if self._curr.token_type not in _QUERY_STARTS:
            self.expected("SELECT", did_you_mean(self._curr.text, ["SELECT"]))
        if self._match(TokenType.UNPIVOT):
            return self._parse_simplified_pivot(is_unpivot=True)
        return self._parse_select(table=self._curr.token_type == TokenType.L_PAREN) or self.expected("SELECT")

    def _scalar(self) -> exp.Expr:
        return self._parse_assignment() or self.expected("an expression")

    def _url(self) -> exp.Expr:
        if not self._match(TokenType.STRING):
            self.expected("a path or URL in single quotes")
        return exp.Literal.string(self._prev.text).update_positions(self._prev)

    def _name(self, what: str) -> exp.Identifier:
        token = self._curr
        is_word = token.text.isidentifier() and self.sql[token.start] == token.text[0]
        if not token.text or not (is_word or token.token_type == TokenType.IDENTIFIER):
            self.expected(what)
        self._advance()
        return _identifier(token.text, token)

    def _keyword(self, word: str, what: str | None = None) -> None:
        if not self._match_text_seq(word):
            self.expected(what or word, did_you_mean(self._curr.text, [word]))

    def _offset(self) -> int:
        return (self._curr or self._prev).start


def _identifier(name: str, token: Token) -> exp.Identifier:
    return exp.Identifier(this=name, quoted=False).update_positions(token)
