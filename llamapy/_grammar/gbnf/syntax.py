"""Reads GBNF as llama.cpp's parser does. Names may also hold underscores and any letters."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import NoReturn

from ..._util.errors import GrammarError
from ..._util.plain_data import MAX_DEPTH
from . import nodes
from .nodes import ROOT, Node, Rules

# From an id or a spelling such as "<think>" to a token of the model, or to None if it has no such token.
TokenFinder = Callable[[int | str], int | None]

MAX_REPEATS = 10**9

_SPACE = re.compile(r"(?:[ \t]+|#[^\r\n]*)*")
_SPACE_AND_LINES = re.compile(r"(?:[ \t\r\n]+|#[^\r\n]*)*")
_NAME = re.compile(r"[\w-]+")
_NUMBER = re.compile(r"[0-9]{1,18}")
_TOKEN = re.compile(r"(!?)(<\[([0-9]{1,18})\]>|<(?!\[)[^>]*>)")
_ESCAPE = re.compile(r'\\(?:(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})|([trn\\"\[\]-]))')
_CONTROLS = {"t": "\t", "r": "\r", "n": "\n"}
_COUNTS: dict[str, tuple[int, int | None]] = {"*": (0, None), "+": (1, None), "?": (0, 1)}


def parse(source: str, find_token: TokenFinder) -> Rules:
    """Parse GBNF. Raises `GrammarError`, with the line and column."""
    rules = _Parser(source, find_token).rules()
    if ROOT not in rules:
        raise GrammarError(f"the grammar is not valid GBNF: it has no rule named {ROOT}")
    for name, body in rules.items():
        for target in nodes.references(body):
            if target not in rules:
                raise GrammarError(
                    f"the grammar is not valid GBNF: {name} uses {target}, which is not defined"
                )
    return rules


class _Parser:
    def __init__(self, source: str, find_token: TokenFinder) -> None:
        self._source, self._find_token = source, find_token
        self._at = 0
        self._character_node = functools.cache(lambda code: nodes.characters([(code, code)]))

    def _fail(self, problem: str) -> NoReturn:
        lines = self._source[: self._at].split("\n")
        where = f"line {len(lines)}, column {len(lines[-1]) + 1}"
        raise GrammarError(f"the grammar is not valid GBNF: {problem} at {where}")

    def _peek(self, ahead: int = 0) -> str:
        return self._source[self._at + ahead : self._at + ahead + 1]

    def _take(self, text: str) -> bool:
        found = self._source.startswith(text, self._at)
        self._at += len(text) if found else 0
        return found

    def _expect(self, text: str) -> None:
        if not self._take(text):
            self._fail(f"expected {text}")

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        match = pattern.match(self._source, self._at)
        self._at = match.end() if match else self._at
        return match

    def _skip(self, lines: bool) -> None:
        self._match(_SPACE_AND_LINES if lines else _SPACE)

    def rules(self) -> Rules:
        rules: Rules = {}
        self._take("\ufeff")
        self._skip(lines=True)
        while self._peek():
            name = self._match(_NAME) or self._fail("expected a rule's name")
            self._skip(lines=False)
            self._expect("::=")
            self._skip(lines=True)
            rules[name[0]] = self._alternatives(0)
            if self._peek() not in ("", "\r", "\n"):
                self._fail(f"unexpected {self._peek()!r}")
            self._skip(lines=True)
        return rules

    def _alternatives(self, depth: int) -> Node:
        alternatives = [self._sequence(depth)]
        while self._take("|"):
            self._skip(lines=True)
            alternatives.append(self._sequence(depth))
        return nodes.choice(alternatives)

    def _sequence(self, depth: int) -> Node:
        """Parse one alternative. Outside parentheses, the end of the line ends it."""
        parts = []
        while part := self._atom(depth):
            self._skip(lines=depth > 0)
            repeats = 0
            while counts := self._counts():
                repeats += 1
                self._check_depth(depth + repeats)
                part = nodes.repetition(part, *counts)
                self._skip(lines=depth > 0)
            parts.append(part)
        return nodes.concatenation(parts)

    def _check_depth(self, depth: int) -> None:
        if depth > MAX_DEPTH:
            self._fail(f"nesting passes the limit of {MAX_DEPTH} levels")

    def _atom(self, depth: int) -> Node | None:
        if self._take('"'):
            return self._literal()
        if self._take("["):
            return self._class()
        if self._take("."):
            return nodes.characters([], negated=True)
        if self._take("("):
            self._check_depth(depth + 1)
            self._skip(lines=True)
            group = self._alternatives(depth + 1)
            self._expect(")")
            return group
        if token := self._match(_TOKEN):
            found = self._find_token(int(token[3]) if token[3] else token[2])
            if found is None:
                self._fail(f"the model has no token {token[2]}, which ends")
            return nodes.Token(found, negated=bool(token[1]))
        name = self._match(_NAME)
        return nodes.Reference(name[0]) if name else None

    def _character(self) -> int:
        if escape := self._match(_ESCAPE):
            return int(escape[1][1:], 16) if escape[1] else ord(_CONTROLS.get(escape[2], escape[2]))
        character = self._peek()
        if character in ("", "\\"):
            self._fail("an unknown escape" if character else "an unexpected end")
        self._at += 1
        return ord(character)

    def _literal(self) -> Node:
        parts = []
        while not self._take('"'):
            parts.append(self._character_node(self._character()))
        return nodes.concatenation(parts)

    def _class(self) -> Node:
        negated, ranges = self._take("^"), []
        while not self._take("]"):
            low = high = self._character()
            if self._peek(1) != "]" and self._take("-"):
                high = self._character()
            ranges.append((low, high))
        return nodes.characters(ranges, negated) if ranges else nodes.EMPTY

    def _counts(self) -> tuple[int, int | None] | None:
        if counts := _COUNTS.get(self._peek()):
            self._at += 1
            return counts
        if not self._take("{"):
            return None
        least = self._number()
        if least is None:
            self._fail("expected a number")
        most = self._number() if self._take(",") else least
        self._expect("}")
        if most is not None and most < least:
            self._fail("a repetition's counts are the wrong way round")
        return least, most

    def _number(self) -> int | None:
        self._skip(lines=True)
        digits = self._match(_NUMBER)
        if digits and int(digits[0]) > MAX_REPEATS:
            self._fail(f"a repetition passes the limit of {MAX_REPEATS:,}")
        self._skip(lines=True)
        return int(digits[0]) if digits else None
