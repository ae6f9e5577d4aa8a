"""Finds markers in text that arrives in pieces. How it is cut into pieces never changes the result."""

from __future__ import annotations

import re
from collections.abc import Iterable


class Scanner:
    """Passes text through up to the first marker, holding back whatever may yet become one."""

    def __init__(self, markers: Iterable[str]) -> None:
        self._markers = tuple(markers)
        self._held = ""
        firsts = "".join(re.escape(marker[0]) for marker in self._markers)
        self.may_start = re.compile(f"[{firsts}]" if firsts else r"\A(?!)").search

    @property
    def is_empty(self) -> bool:
        return not self._held

    def feed(self, text: str) -> tuple[str, str | None, str]:
        """Return the text before the first marker to end, that marker if any, and the text after it."""
        if not self._markers:
            return text, None, ""
        text, self._held = self._held + text, ""
        found = [(start + len(m), start) for m in self._markers if (start := text.find(m)) >= 0]
        if found:
            end, start = min(found)
            return text[:start], text[start:end], text[end:]
        cut = min(possible_start(text, marker) for marker in self._markers)
        self._held = text[cut:]
        return text[:cut], None, ""

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def possible_start(text: str, marker: str, at: int = 0) -> int:
    """Find where the text, from `at` on, ends in the beginning of the marker; or else its length."""
    start = max(at, len(text) - len(marker) + 1)
    while (start := text.find(marker[0], start)) >= 0:
        if marker.startswith(text[start:]):
            return start
        start += 1
    return len(text)


class Trimmer:
    """Holds back white space until text follows it. With `leading`, drops any before the first text."""

    def __init__(self, leading: bool) -> None:
        self._leading = leading
        self._has_text = False
        self._held: list[str] = []

    def begin_paragraph(self) -> None:
        """Have one empty line stand before any further text, in place of any other white space."""
        self._held = ["\n\n"] if self._has_text or not self._leading else []
        self._leading = True

    def feed(self, text: str) -> str:
        if self._leading:
            text = text.lstrip()
            self._leading = not text
        body = text.rstrip()
        self._has_text = self._has_text or bool(body)
        ready = self.flush() + body if body else ""
        self._held.append(text[len(body) :])
        return ready

    def flush(self) -> str:
        held, self._held = self._held, []
        return "".join(held)
