"""Tells the markers that a template wrote from the same characters in users' text.

Escaping users' text would not do: templates join it, cut it and search it, and so can put a marker
together from harmless parts. Instead the markers in the template's own literals are flagged, with lone
surrogates, which no checked text contains. Only a marker that comes out flagged is a control token.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Any

_OPEN, _CLOSE, _BEFORE_ROLE = "\ud800", "\ud801", "\ud802"
_FLAGS = re.compile(f"[{_OPEN}{_CLOSE}{_BEFORE_ROLE}]")
_CHARACTER = re.compile(f"[{_OPEN}{_BEFORE_ROLE}]*[^{_OPEN}{_CLOSE}{_BEFORE_ROLE}]{_CLOSE}*")
_ROLE_MARKER = re.compile(r"(\W+)(system|developer|user|assistant|tool|function|ipython|observation)\W+")


def unflag(value: Any) -> Any:
    if isinstance(value, str):
        return _FLAGS.sub("", value)
    return type(value)(map(unflag, value)) if type(value) in (list, tuple) else value


def length(value: Any) -> int:
    return len(unflag(value) if isinstance(value, str) else value)


def cut(value: Any, start: Any, stop: Any, step: Any) -> Any:
    """Take a slice, in which flags take up no place."""
    if isinstance(value, str) and _FLAGS.search(value):
        return "".join(_CHARACTER.findall(value)[start:stop:step])
    return value[start:stop:step]


def is_flagged(text: str) -> bool:
    return _OPEN in text


def _any_of(strings: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(set(strings), key=len, reverse=True))) or "(?!)"


class Markers:
    """The spellings of a vocabulary's control tokens."""

    def __init__(self, markers: Iterable[str]) -> None:
        self._known = frozenset(filter(None, markers))
        self._whole = re.compile(_any_of(self._known))
        # Some templates write '<|' + role + '|>'.
        roles = [match for marker in self._known if (match := _ROLE_MARKER.fullmatch(marker))]
        self._before_role = re.compile(rf"({_any_of(match[1] for match in roles)})\Z")
        self._trusted = re.compile(
            f"{_OPEN}([^{_OPEN}{_CLOSE}]*){_CLOSE}|{_BEFORE_ROLE}({_any_of(match[0] for match in roles)})"
        )

    def flag(self, literal: str) -> str:
        literal = self._whole.sub(f"{_OPEN}\\g<0>{_CLOSE}", literal)
        return self._before_role.sub(f"{_BEFORE_ROLE}\\g<0>", literal)

    def split(self, flagged: str) -> Iterator[tuple[str, str | None]]:
        """Yield each stretch of plain text, with the marker that follows it. The last has none."""
        start = 0
        for match in self._trusted.finditer(flagged):
            if (marker := match[1] or match[2]) in self._known:
                yield unflag(flagged[start : match.start()]), marker
                start = match.end()
        yield unflag(flagged[start:]), None
