"""A place in text that is still arriving.

Readers are generators that yield whenever they need more of it. So they are written as if all of it were
there, and where it was cut cannot change what they find.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from .._grammar.symbols import ANY_WORD
from .scanner import possible_start

_T = TypeVar("_T")
Reading = Generator[None, None, _T]
Sink = Callable[[str], None]

_SPACE = re.compile(r"\s*")
_WORD_CHARACTER = re.compile(r"\w")


class Unreadable(Exception):
    """The text is not what its reader expects."""


class Cursor:
    def __init__(self, text: str = "", ended: bool = False) -> None:
        self.ended = ended
        self._text, self._at = text, 0
        self._mark: int | None = None
        self._kept: list[str] = []  # read since the mark, and no longer in `_text`

    def feed(self, text: str) -> None:
        if self._mark is not None:
            self._kept.append(self._text[self._mark : self._at])
            self._mark = 0
        self._text, self._at = self.rest + text, 0

    @property
    def rest(self) -> str:
        """What has arrived, and has not been read."""
        return self._text[self._at :]

    def skip(self, count: int) -> str:
        self._at += count
        return self._text[self._at - count : self._at]

    def mark(self) -> None:
        self._mark, self._kept = self._at, []

    def unmark(self) -> str:
        """Return what has been read since the mark."""
        read = "".join(self._kept) + self._text[self._mark : self._at]
        self._mark, self._kept = None, []
        return read

    def unread(self, text: str) -> None:
        """Step back over the text that was read last."""
        if len(text) <= self._at:
            self._at -= len(text)
        else:
            self._text, self._at = text + self.rest, 0

    def peek(self, offset: int = 0) -> Reading[str]:
        """Return the character so far ahead, or "" past the end."""
        while self._at + offset >= len(self._text) and not self.ended:
            yield
        return self._text[self._at + offset : self._at + offset + 1]

    def ahead(self, literal: str, or_end: bool = False) -> Reading[int | None]:
        """Return the length of `literal` as it comes next, with any white space, or None if it does not."""
        offset = 0
        for wanted in "".join(literal.split()):
            while (found := (yield from self.peek(offset))).isspace():
                offset += 1
            if wanted == ANY_WORD:
                while _WORD_CHARACTER.match((yield from self.peek(offset))):
                    offset += 1
            elif found == wanted:
                offset += 1
            else:
                return offset if or_end and not found else None
        return offset

    def starts_with(self, literal: str) -> Reading[bool]:
        """Tell whether exactly `literal` comes next."""
        for offset, wanted in enumerate(literal):
            if (yield from self.peek(offset)) != wanted:
                return False
        return True

    def take(self, literal: str, or_end: bool = False) -> Reading[bool]:
        """Pass `literal` if it comes next. With `or_end`, the text may end anywhere in it."""
        length = yield from self.ahead(literal, or_end)
        self.skip(length or 0)
        return length is not None

    def expect(self, literal: str, or_end: bool = False) -> Reading[None]:
        if not (yield from self.take(literal, or_end)):
            raise Unreadable

    def take_exactly(self, literal: str) -> Reading[None]:
        """Pass as much of `literal` as comes next."""
        for wanted in literal:
            if (yield from self.peek()) != wanted:
                return
            self.skip(1)

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """Read a run of characters, whose pattern is a class and a star."""
        parts = []
        while True:
            match = characters.match(self._text, self._at)
            parts.append(self.skip(len(match[0]) if match else 0))
            if self._at < len(self._text) or self.ended:
                return "".join(parts)
            yield

    def skip_space(self) -> Reading[str]:
        """Skip white space, and return the character after it, which is not passed."""
        yield from self.run(_SPACE)
        return (yield from self.peek())

    def until(self, markers: Sequence[str], sink: Sink) -> Reading[str | None]:
        """Give `sink` the text up to the first marker, and return that, unpassed; or None at the end."""
        pattern = re.compile("|".join(map(re.escape, sorted(markers, key=len, reverse=True))) or "(?!)")
        while True:
            match = pattern.search(self._text, self._at)
            end = len(self._text)
            if not self.ended:  # a marker that has begun may yet turn out to be the first
                end = min((possible_start(self._text, each, self._at) for each in markers), default=end)
            if match and match.start() < end:
                sink(self.skip(match.start() - self._at))
                return match[0]
            sink(self.skip(end - self._at))
            if self.ended:
                return None
            yield


def read_whole(reading: Reading[_T]) -> _T:
    """Return the result of a reader whose cursor has ended, so that it never waits."""
    try:
        next(reading)
    except StopIteration as stop:
        result: _T = stop.value
        return result
    raise AssertionError("a reader waited for text that had ended")
