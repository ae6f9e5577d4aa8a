"""Messages that know which options they name, so that each front end can spell those its own way."""

from __future__ import annotations

import string
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple


class Mention(NamedTuple):
    """An option in a message, with any value as Python writes it. That is "" for a bare `name=`."""

    option: str
    value: str | None = None

    def __str__(self) -> str:
        return self.option if self.value is None else f"{self.option}={self.value}"


class Wording(str):
    """A message as Python's users read it, which keeps its options apart from the rest of its text."""

    parts: tuple[str | Mention, ...]

    def __new__(cls, parts: Iterable[str | Mention]) -> Wording:
        parts = tuple(parts)
        self = super().__new__(cls, "".join(map(str, parts)))
        self.parts = parts
        return self

    def __reduce__(self) -> tuple[type[Wording], tuple[object]]:
        return Wording, (self.parts,)

    @property
    def options(self) -> list[str]:
        return [part.option for part in self.parts if isinstance(part, Mention)]

    def spelled(self, spell: Callable[[Mention], str | None]) -> str:
        """Write the message with what `spell` makes of each option. None leaves one as it is."""
        return "".join(part if isinstance(part, str) else spell(part) or str(part) for part in self.parts)


def worded(template: str, *values: object) -> Wording:
    """Fill in a template as `str.format` does. Backticks mark its options, as in "`n_ctx={}` is too small".

    The values stay text, whatever they hold. One that is itself worded, or an error with such a message,
    keeps its options.
    """
    unused, parts = iter(values), list[str | Mention]()
    for index, piece in enumerate(template.split("`")):
        filled = _filled(piece, unused)
        if index % 2:
            option, equals, value = "".join(map(str, filled)).partition("=")
            parts.append(Mention(option, value if equals else None))
        else:
            parts += filled
    return Wording(parts)


def wording_of(message: object) -> Wording:
    """Return the wording of an error, a warning or a text. One that was never worded names no option."""
    if isinstance(message, BaseException) and len(message.args) == 1 and isinstance(message.args[0], Wording):
        return message.args[0]
    return message if isinstance(message, Wording) else Wording([str(message)])


def _filled(piece: str, values: Iterator[object]) -> Iterator[str | Mention]:
    formatter = string.Formatter()
    for literal, field, spec, conversion in formatter.parse(piece):
        yield literal
        if field is not None:
            value = formatter.convert_field(next(values), conversion)
            yield from [format(value, spec)] if spec else wording_of(value).parts
