"""Text in which each marker token is one character, so that the same letters as plain text are not it.

The characters are lone surrogates, which neither checked text nor decoded bytes can contain.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

_FIRST, _LAST = 0xD900, 0xDFFF

ANY_WORD = "\ud815"  # stands for a word in a marker that a reader has no use for, such as a type or an index

SYMBOL = re.compile(f"[{chr(_FIRST)}-{chr(_LAST)}]")
# What looks like a marker, whether or not the vocabulary has a token for it.
TAG = re.compile(rf"<[^<>\n]{{1,48}}>|\[/?[A-Z][A-Z_]+\]|{SYMBOL.pattern}")


class Symbols:
    """Gives each marker a symbol, when it is first met. `markers` maps each to its token."""

    def __init__(self, markers: Mapping[str, int]) -> None:
        self._markers = markers
        self.by_token: dict[int, str] = {}
        self.tokens: dict[str, int] = {}
        self.spellings: dict[int, str] = {}  # a table for `str.translate`

    def of(self, marker: str) -> str:
        """Return the marker's symbol, or the marker itself if it is not a token."""
        token, code = self._markers.get(marker), _FIRST + len(self.tokens)
        if token is not None and token not in self.by_token and code <= _LAST:
            self.by_token[token] = chr(code)
            self.tokens[chr(code)] = token
            self.spellings[code] = marker
        return marker if token is None else self.by_token.get(token, marker)

    def encode(self, trusted: str) -> str:
        return TAG.sub(lambda tag: self.of(tag[0]), trusted)

    def spell(self, text: str) -> str:
        return text.translate(self.spellings)

    def split(self, text: str) -> list[str | int]:
        """Return the stretches of plain text, and the tokens between them."""
        parts = re.split(f"({SYMBOL.pattern})", text)
        return [self.tokens.get(part, part) for part in parts if part]
