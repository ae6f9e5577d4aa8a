"""Turns the bytes of a reply into text, reasoning and tool calls, as they arrive."""

from __future__ import annotations

import codecs
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from .calls import Format, ToolCall
from .scanner import Scanner, Trimmer

THINK, THINK_END = "<think>", "</think>"
MAX_STOPS, MAX_STOP_LENGTH = 256, 1024


@dataclass(frozen=True)
class Syntax:
    """What a reply may hold besides text."""

    stops: Sequence[str] = ()
    may_think: bool = False  # it may open with <think>
    thinking: bool = False  # the prompt has opened it
    tools: Format | None = None
    tool_names: Collection[str] = ()
    drop_space: bool = False  # a first space is the tokenizer's, not the reply's

    def __post_init__(self) -> None:
        if len(self.stops) > MAX_STOPS or not all(0 < len(stop) <= MAX_STOP_LENGTH for stop in self.stops):
            raise ValueError(f"stop takes up to {MAX_STOPS} strings of 1 to {MAX_STOP_LENGTH} characters")

    def needs(self, marker: str) -> bool:
        """Whether the parser must see this control token, which is otherwise left out of the text."""
        if (self.may_think or self.thinking) and marker in (THINK, THINK_END):
            return True
        return bool(self.tools and marker in self.tools.markers) or any(marker in stop for stop in self.stops)


class ReplyParser:
    """Call `feed` with each token's bytes and `finish` once, and `take` whenever convenient."""

    def __init__(self, syntax: Syntax) -> None:
        self._syntax = syntax
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._stops = Scanner(syntax.stops)
        self._drop_space = syntax.drop_space
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._held: list[str] = []  # the undecided start of the reply or of its answer, or its calls
        self._state: Callable[[str], None] = self._before_thought
        self.stopped = False
        if syntax.thinking:
            self._open_thought()
        elif not syntax.may_think:
            self._open_answer(after_thought=False)

    def feed(self, data: bytes, is_control: bool = False, final: bool = False) -> None:
        if self.stopped or (is_control and not self._syntax.needs(data.decode(errors="replace"))):
            return
        if self._drop_space and data:
            data, self._drop_space = data.removeprefix(b" "), False
        text, stop, _ = self._stops.feed(self._decode(data, final))
        self.stopped = stop is not None
        self._state(text + self._stops.flush() if final else text)

    def take(self) -> tuple[str, str]:
        """The text and the reasoning that have become certain since the last call."""
        taken = "".join(self._text), "".join(self._reasoning)
        self._text.clear()
        self._reasoning.clear()
        return taken

    def finish(self) -> list[ToolCall]:
        """Release all that is held back. What is not a whole call of a known tool stays text."""
        self.feed(b"", final=True)
        if self._state == self._in_thought:
            self._reasoning.append(self._trimmer.feed(self._scanner.flush()))
            return []
        if self._state == self._before_thought:
            self._open_answer(after_thought=False)
        form, calls, rest = self._syntax.tools, list[ToolCall](), self._release() + self._scanner.flush()
        if form and self._state == self._in_calls:
            calls, rest = form.parse(rest, self._syntax.tool_names)
        self._text.append(self._trimmer.feed(rest) + ("" if calls else self._trimmer.flush()))
        return calls

    def _release(self) -> str:
        held, self._held = self._held, []
        return "".join(held)

    def _before_thought(self, text: str) -> None:
        self._held.append(text)
        if not text.strip() and not self._held[0].strip():
            return
        self._held = ["".join(self._held)]
        start = self._held[0].lstrip()
        if start.startswith(THINK):
            self._held = []
            self._open_thought()
            self._state(start.removeprefix(THINK))
        elif not THINK.startswith(start):
            self._open_answer(after_thought=False)

    def _open_thought(self) -> None:
        self._state, self._scanner, self._trimmer = self._in_thought, Scanner([THINK_END]), Trimmer(True)

    def _in_thought(self, text: str) -> None:
        thought, end, rest = self._scanner.feed(text)
        self._reasoning.append(self._trimmer.feed(thought))
        if end:
            self._open_answer(after_thought=True)
            self._state(rest)

    def _open_answer(self, after_thought: bool) -> None:
        form = self._syntax.tools
        self._scanner, self._trimmer = Scanner([form.opener] if form else []), Trimmer(after_thought)
        self._state = self._before_answer if form or after_thought else self._text.append
        self._state(self._release())

    def _before_answer(self, text: str) -> None:
        self._held.append(text)
        if start := text.lstrip():
            form = self._syntax.tools
            self._state = self._in_calls if form and form.bare and start[0] == "{" else self._in_answer
            self._state(self._release())

    def _in_answer(self, text: str) -> None:
        answer, opener, rest = self._scanner.feed(text)
        self._text.append(self._trimmer.feed(answer))
        if opener:
            self._state = self._in_calls
            self._state(opener + rest)

    def _in_calls(self, text: str) -> None:
        self._held.append(text)
