"""Reads a value in JSON, in Python's literals or in a model's own notation, and gives it on as JSON text."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable
from typing import Any

from .._grammar.form import Notation
from .._util.plain_data import MAX_DEPTH
from .cursor import Cursor, Reading, Sink, Unreadable, read_whole

_WORD = re.compile(r"[\w.+-]*")
_BARE_KEY = re.compile("[^:,{}\n\ud900-\udfff]*")
_NUMBER = re.compile(r"-?[0-9]{1,4000}(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_WORDS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}
_ESCAPES = dict(zip("nrtbf/\\\"'", "\n\r\t\b\f/\\\"'", strict=True))
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


class ValueReader:
    """Parses the values of a call.

    `spell` turns the markers inside a string back into text. Its methods raise `Unreadable`.
    """

    def __init__(self, cursor: Cursor, notation: Notation, spell: Callable[[str], str], emit: Sink) -> None:
        self._cursor, self._notation, self._spell, self._emit = cursor, notation, spell, emit

    def value(self, depth: int = 0) -> Reading[None]:
        if depth >= MAX_DEPTH - 8:  # the conversation that it goes back into is a few levels deep itself
            raise Unreadable
        first = yield from self._cursor.skip_space()
        if first in ("{", "["):
            yield from self._container(self._cursor.skip(1), depth + 1)
        elif not (yield from self._string()):
            self._emit(_scalar((yield from self._cursor.run(_WORD))))

    def text(self, part: str) -> None:
        """Give on a part of a string, without its quotes."""
        self._emit(json.dumps(self._spell(part), ensure_ascii=False)[1:-1])

    def spelled_by(self, text: str) -> Any:
        """Return the value that this whole text spells, or else the text."""
        cursor, parts = Cursor(text, ended=True), list[str]()
        try:
            read_whole(ValueReader(cursor, self._notation, self._spell, parts.append).value())
        except Unreadable:
            return text
        return text if cursor.rest.strip() else json.loads("".join(parts))

    def _container(self, opener: str, depth: int) -> Reading[None]:
        cursor, closer, is_first = self._cursor, "}" if opener == "{" else "]", True
        self._emit(opener)
        while not (yield from cursor.take(closer)):
            if not is_first:
                yield from cursor.expect(",")
                if (yield from cursor.take(closer)):
                    break
                self._emit(", ")
            is_first = False
            if opener == "{":
                yield from self._key()
            yield from self.value(depth)
        self._emit(closer)

    def _key(self) -> Reading[None]:
        yield from self._cursor.skip_space()
        if not (yield from self._string()):
            key = (yield from self._cursor.run(_BARE_KEY)).rstrip()
            if not key:
                raise Unreadable
            self._emit(json.dumps(key, ensure_ascii=False))
        yield from self._cursor.expect(":")
        self._emit(": ")

    def _string(self) -> Reading[bool]:
        cursor = self._cursor
        quote = yield from cursor.peek()
        if quote in ('"', "'"):
            markers = [cursor.skip(1), "\\"]
        elif (yield from cursor.take(self._notation.quote)):
            markers = [quote := self._notation.quote]
        else:
            return False
        self._emit('"')
        while (marker := (yield from cursor.until(markers, self.text))) != quote:
            if marker is None:
                raise Unreadable
            self._emit(json.dumps((yield from self._escape()), ensure_ascii=False)[1:-1])
        cursor.skip(len(quote))
        self._emit('"')
        return True

    def _escape(self) -> Reading[str]:
        letter = yield from self._cursor.peek(1)
        if letter in _ESCAPES:
            self._cursor.skip(2)
            return _ESCAPES[letter]
        code = yield from self._code()
        if code is None:
            return self._cursor.skip(1)  # as in Python, an unknown escape keeps its backslash
        if 0xD800 <= code < 0xDC00:
            low = (yield from self._code()) or 0
            if 0xDC00 <= low < 0xE000:
                return chr(0x10000 + ((code - 0xD800) << 10) + low - 0xDC00)
        if 0xD800 <= code < 0xE000 or code > 0x10FFFF:
            raise Unreadable
        return chr(code)

    def _code(self) -> Reading[int | None]:
        """Pass an escape such as \\u00e9, if one comes next."""
        cursor = self._cursor
        if (yield from cursor.peek()) != "\\":
            return None
        count = _HEX_DIGITS.get((yield from cursor.peek(1)), 0)
        for offset in range(2, 2 + count):
            if not re.fullmatch("[0-9a-fA-F]", (yield from cursor.peek(offset))):
                return None
        return int(cursor.skip(2 + count)[2:], 16) if count else None


def _scalar(word: str) -> str:
    if word in _WORDS:
        return _WORDS[word]
    number = _NUMBER.fullmatch(word)
    if not number:
        raise Unreadable
    if not number[1] and not number[2]:
        return str(int(word))
    if math.isinf(float(word)):
        raise Unreadable  # it could not be written back
    return repr(float(word))
