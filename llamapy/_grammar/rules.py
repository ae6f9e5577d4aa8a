"""A grammar in llguidance's Lark syntax, as it is being put together."""

from __future__ import annotations

import json
import re

from .._util.errors import GrammarError
from .symbols import ANY_WORD, Symbols

ANY_TEXT = "/(?s:.*)/"
LINE_BREAKS = r"/\n{1,2}/"
# Between the parts of a call. It has a bound, since a model that is forbidden all else would write it for
# ever.
WHITE_SPACE = r"[ \t\n\r]{1,64}"
GAP = f"/{WHITE_SPACE}/?"


class Rules:
    def __init__(self, symbols: Symbols | None = None) -> None:
        self.symbols = symbols or Symbols({})
        self._lines: list[str] = []
        self._names: dict[tuple[str, str, str], str] = {}
        self._count = 0

    def copy(self) -> Rules:
        other = Rules(self.symbols)
        other._lines, other._names, other._count = self._lines.copy(), self._names.copy(), self._count
        return other

    def name(self) -> str:
        """Return a new name, to `define` later."""
        self._count += 1
        return f"r{self._count}"

    def define(self, head: str, body: str) -> None:
        self._lines.append(f"{head}: {body}\n")

    def add(self, body: str) -> str:
        """Add a rule with this body, and return its name."""
        return self._add(body, "r", "")

    def terminal(self, body: str) -> str:
        """Add a lexeme, and return its name.

        Regular expressions in it may be joined by & and negated by ~.
        """
        return self._add(body, "T", "")

    def _add(self, body: str, prefix: str, attributes: str) -> str:
        key = prefix, attributes, body
        if key not in self._names:
            self._names[key] = prefix + self.name()[1:]
            self.define(self._names[key] + attributes, body)
        return self._names[key]

    def literal(self, text: str) -> str:
        """Match exactly this text, in which symbols are their tokens."""
        if ANY_WORD in text:
            return r" /\w{1,16}/ ".join(map(self.literal, text.split(ANY_WORD)))
        parts = self.symbols.split(text)
        return " ".join(quoted(part) if isinstance(part, str) else f"<[{part}]>" for part in parts)

    def up_to(self, end: str) -> str:
        """Match any text, through the first `end`."""
        first = self.symbols.split(end)[0]
        if isinstance(first, int):
            return f"{ANY_TEXT} {self.literal(end)}"
        return f"{self.shortest(f'{ANY_TEXT} {quoted(first)}')} {self.literal(end[len(first) :])}"

    def shortest(self, body: str) -> str:
        """Add a lexeme that ends as soon as it matches, and return its name."""
        return self._add(body, "r", "[lazy]")

    def include(self, definitions: str) -> None:
        self._lines.append(definitions)

    def grammar(self, start: str) -> str:
        return f"start: {start}\n{''.join(self._lines)}"


def quoted(text: str) -> str:
    """Quote exactly this text. Lark does not read surrogate pairs, or a raw DEL."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def regex(pattern: str) -> str:
    """Write a regular expression as Lark. Raises `GrammarError`."""

    def escape(match: re.Match[str]) -> str:
        return {"/": r"\/", "\n": r"\n", "\\\n": r"\n", "\r": r"\r"}.get(match[0], match[0])

    escaped = re.sub(r"(?s)\\.|[/\r\n]", escape, pattern)
    if (len(escaped) - len(escaped.rstrip("\\"))) % 2:
        raise GrammarError("the regex ends in a lone backslash")
    return f"/{escaped}/"
