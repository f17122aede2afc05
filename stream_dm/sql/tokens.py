"""Text to the tokens of each statement, within the limits on size."""

import re

from sqlglot.errors import TokenError
from sqlglot.tokenizer_core import Token, TokenType

from stream_dm.sql.dialect import DIALECT
from stream_dm.sql.errors import SqlError

MAX_SQL_CHARACTERS = 1_000_000
MAX_NESTING = 32

_OPENING = (TokenType.L_PAREN, TokenType.L_BRACKET, TokenType.L_BRACE)
_CLOSING = (TokenType.R_PAREN, TokenType.R_BRACKET, TokenType.R_BRACE)
_CLOSED_TEXT = re.compile(
    r"""(?:'[^']*+'|"[^"]*+"|`[^`]*+`|--[^\n]*+|/\*.*?\*/|\$\$.*?\$\$|(?!/\*|\$\$)[^'"`])*+""", re.S
)


def statement_tokens(text: str) -> list[list[Token]]:
    if len(text) > MAX_SQL_CHARACTERS:
        raise SqlError(f"The SQL is longer than the limit of {MAX_SQL_CHARACTERS:,} characters.", None)
    if unreadable := re.search("[\0\ud800-\udfff]", text):
        raise SqlError("This is not text. Save the file as UTF-8.", unreadable.start())
    statements: list[list[Token]] = [[]]
    depth = 0
    # A byte order mark becomes a space, so that offsets stay true.
    for token in _tokenize(re.sub("^\ufeff", " ", text)):
        token.comments = []
        depth += (token.token_type in _OPENING) - (token.token_type in _CLOSING)
        if depth > MAX_NESTING:
            raise SqlError(f"Brackets nest deeper than the limit of {MAX_NESTING}.", token.start)
        _check_word(token, text)
        if token.token_type == TokenType.SEMICOLON:
            statements.append([])
        else:
            statements[-1].append(token)
    return [tokens for tokens in statements if tokens]


def _tokenize(text: str) -> list[Token]:
    try:
        return DIALECT.tokenize(text)
    except TokenError:
        closed = _CLOSED_TEXT.match(text)
        offset = closed.end() if closed and closed.end() < len(text) else 0
        raise SqlError("A quote or comment that opens here, or after, is never closed.", offset) from None


def _check_word(token: Token, text: str) -> None:
    if token.token_type == TokenType.VAR and (curly := re.search("[\u2018\u2019\u201c\u201d]", token.text)):
        message = "This is a curly quote. Write text as 'text' and names as \"name\", with straight quotes."
        raise SqlError(message, token.start + curly.start())
    if token.token_type == TokenType.PARAMETER and text.startswith("${", token.start):
        raise SqlError("${NAME} works only inside a string, as in CAST('${NAME}' AS INT).", token.start)
    if "\0" in token.text:
        raise SqlError("Text cannot hold a NUL character.", token.start)
