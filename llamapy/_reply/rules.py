"""A grammar in llguidance's Lark syntax, as it is being put together."""

from __future__ import annotations

import json


class Rules:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names: dict[str, str] = {}  # by body
        self._count = 0

    def name(self) -> str:
        """A new name, to `define` later."""
        self._count += 1
        return f"r{self._count}"

    def define(self, head: str, body: str) -> None:
        self._lines.append(f"{head}: {body}\n")

    def add(self, body: str) -> str:
        """The name of a rule with this body."""
        if body not in self._names:
            self._names[body] = self.name()
            self.define(self._names[body], body)
        return self._names[body]

    def include(self, definitions: str) -> None:
        self._lines.append(definitions)

    def grammar(self, start: str) -> str:
        return f"start: {start}\n{''.join(self._lines)}"


def quoted(text: str) -> str:
    """Exactly this text. Lark does not read surrogate pairs, or a raw DEL."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
