"""Collects the text, the reasoning and the calls that a parser finds. Stop strings apply to the text."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from .._grammar.symbols import Symbols
from .calls import ToolCall, ToolCallDelta
from .scanner import Scanner, Trimmer


class Stopped(Exception):
    """The text has reached a stop string, which is the argument."""


class Fragment(NamedTuple):
    """What some tokens have added to a reply."""

    text: str
    reasoning: str
    deltas: list[ToolCallDelta]


class Parts:
    def __init__(self, stops: Sequence[str], symbols: Symbols, control: Collection[int]) -> None:
        self.trims = False  # hold white space back, since it is dropped before a call
        self._stops, self._scanner = stops, Scanner(stops)
        self.may_stop = self._scanner.may_start
        self._symbols = symbols
        self._spellings = {
            code: "" if symbols.tokens[chr(code)] in control and not self.is_in_stop(marker) else marker
            for code, marker in symbols.spellings.items()
        }
        self._text_trimmer, self._thought_trimmer = Trimmer(leading=False), Trimmer(leading=True)
        self._has_text = False
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._deltas: list[tuple[int, ToolCall | None, list[str]]] = []  # with the call, if they begin it
        self._ids: list[str] = []
        self._calls: list[ToolCall] = []

    @property
    def holds_nothing(self) -> bool:
        return not self.trims and self._scanner.is_empty

    def is_in_stop(self, marker: str) -> bool:
        return any(marker in stop for stop in self._stops)

    def show_markers(self) -> None:
        """Keep even control tokens in the text, since a call could not be read."""
        self._spellings = self._symbols.spellings

    def begin_thought(self) -> None:
        self._thought_trimmer.begin_paragraph()

    def think(self, text: str) -> None:
        self._reasoning.append(self._thought_trimmer.feed(text.translate(self._spellings)))

    def begin_text(self) -> None:
        if self._has_text:
            self.trims = True
            self._text_trimmer.begin_paragraph()

    def say(self, text: str) -> None:
        """Add text to the reply. Raises `Stopped`."""
        if not text.isascii():
            text = text.translate(self._spellings)
        text, stop, _ = self._scanner.feed(text)
        self._add_text(text)
        if stop:
            raise Stopped(stop)

    def drop_space(self) -> None:
        """Drop the white space at the end of the text so far, which was the format's."""
        self._add_text(self._scanner.flush())
        self._text_trimmer.flush()

    def _add_text(self, text: str) -> None:
        if self.trims:
            text = self._text_trimmer.feed(text)
        self._has_text = self._has_text or bool(text)
        self._text.append(text)

    def add_arguments(self, call: ToolCall, text: str) -> None:
        if call.id not in self._ids[-1:]:
            self._add_text(self._scanner.flush())
            self._ids.append(call.id)
            self._deltas.append((len(self._ids) - 1, call, []))
        elif not self._deltas:
            self._deltas.append((len(self._ids) - 1, None, []))
        self._deltas[-1][2].append(text)

    def add_call(self, call: ToolCall) -> None:
        self._calls.append(call)
        if self._has_text:
            self._text_trimmer.begin_paragraph()
        else:
            self._text_trimmer = Trimmer(leading=True)

    def take(self) -> Fragment:
        deltas = [
            ToolCallDelta(index, call.id if call else None, call.name if call else None, "".join(parts))
            for index, call, parts in self._deltas
        ]
        taken = Fragment("".join(self._text), "".join(self._reasoning), deltas)
        self._text.clear()
        self._reasoning.clear()
        self._deltas.clear()
        return taken

    def finish(self) -> list[ToolCall]:
        self._add_text(self._scanner.flush())
        if not self._calls:
            self._text.append(self._text_trimmer.flush())
        return self._calls
