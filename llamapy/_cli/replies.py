"""Prints a reply as it comes: its text to stdout, and all else to stderr."""

from __future__ import annotations

import os
import re
import sys
from dataclasses import dataclass
from typing import Any, TextIO

import llamapy

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a model must not steer the terminal


def _can_dim() -> bool:
    """Windows' old console would print the escape sequence. Its newer terminals announce themselves."""
    is_old_console = sys.platform == "win32" and not os.environ.keys() & {
        "WT_SESSION",
        "TERM",
        "TERM_PROGRAM",
    }
    return not (is_old_console or os.environ.get("NO_COLOR"))


def _write(text: str, file: TextIO, dimmed: bool = False) -> None:
    if text and file.isatty():
        text = _CONTROLS.sub("", text)
        if dimmed and _can_dim():
            text = f"\x1b[2m{text}\x1b[0m"
    print(text, end="", file=file, flush=True)


def note(text: str) -> None:
    _write(text + "\n", sys.stderr, dimmed=True)


@dataclass
class Printer:
    context: llamapy.Context
    options: dict[str, Any]
    shows_speed: bool

    def reply(self, prompt: Any, interruptible: bool = False) -> llamapy.Completion:
        """Print a reply as it comes. If `interruptible`, Ctrl-C only ends the reply."""
        is_thinking = False
        with self.context.stream(prompt, **self.options) as stream:
            try:
                for chunk in stream:
                    _write(chunk.reasoning, sys.stderr, dimmed=True)
                    is_thinking = is_thinking or bool(chunk.reasoning)
                    if is_thinking and chunk.text:
                        _write("\n\n", sys.stderr)
                        is_thinking = False
                    _write(chunk.text, sys.stdout)
            except KeyboardInterrupt:
                if not interruptible:
                    raise
            finally:
                print(flush=True)
        completion = stream.completion
        if self.shows_speed:
            note(_speed(completion))
        return completion

    def check_whole(self, completion: llamapy.Completion) -> None:
        """Raise `ContextFullError` for a reply that was cut, unless it is free text that -n was to cut."""
        if completion.finish_reason != "length":
            return
        made = completion.usage.completion_tokens
        if made != self.options.get("max_tokens"):
            can_be_larger = self.context.max_length < self.context.model.n_ctx_train
            advice = "; raise -c" if can_be_larger else ""
            raise llamapy.ContextFullError(
                f"the reply was cut short after {made:,} tokens, since the context is full{advice}"
            )
        if self.options.keys() & {"schema", "regex", "grammar"}:
            raise llamapy.ContextFullError("the reply was cut short, so it is incomplete; raise -n")


def _speed(completion: llamapy.Completion) -> str:
    usage, timings = completion.usage, completion.timings
    line = f"prompt: {usage.prompt_tokens} tokens, {usage.cached_tokens} cached, in {timings.prompt:.2f} s"
    line += f"; reply: {usage.completion_tokens} tokens"
    if usage.completion_tokens > 1 and timings.generation:  # the first comes with the prompt
        line += f", {(usage.completion_tokens - 1) / timings.generation:.1f} tokens/s"
    return line
