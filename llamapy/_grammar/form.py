"""How a model lays out a reply. One `Format` drives both the parser and the grammar.

Every string here is in `symbols`.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from .._util.prefixes import common_prefix
from .symbols import ANY_WORD, TAG, Symbols

# The parts of a call that vary.
NAME, ARGUMENTS, ID, INDEX = "\ud810", "\ud811", "\ud812", "\ud813"
SLOT = re.compile(f"([{NAME}-{INDEX}])")
OWN_KEY = "\ud814"  # in a tag that is named after its argument


def shared_start(a: str, b: str) -> str:
    return a[: common_prefix([*map(ord, a)], [*map(ord, b)])]


@dataclass(frozen=True)
class Notation:
    """How a model spells objects and lists. A string in other quotes than " and ' has no escapes."""

    comma: str = ", "
    colon: str = ": "
    quote: str = '"'
    bare_keys: bool = False
    python_words: bool = False

    @property
    def is_json(self) -> bool:
        return self.quote == '"' and not self.bare_keys and not self.python_words


PYTHON = Notation(quote="'", python_words=True)  # its rules allow JSON too


@dataclass(frozen=True)
class Tags:
    """What stands around one member of an object, or one item of a list."""

    opener: str
    closer: str

    def for_key(self, key: str) -> Tags:
        return Tags(self.opener.replace(OWN_KEY, key), self.closer.replace(OWN_KEY, key))


@dataclass(frozen=True)
class Pairs:
    """Arguments that are not written as one object: `first` KEY `lead` VALUE `between` KEY ... `last`.

    A string follows `string_lead`. It is "raw", up to `after`; or "quoted", with backslashes; or in quotes
    but "unescaped", so that only what follows a quote tells whether it is the last.

    A raw string may stand in a `wrapper`, such as XML's CDATA, or else spell some characters as `escapes`
    say. Objects and lists are in the form's notation, unless their `members` and `items` have tags.
    """

    first: str
    lead: str
    string_lead: str
    between: str
    last: str
    empty: str
    strings: Literal["raw", "quoted", "unescaped"]
    wrapper: Tags | None = None
    escapes: tuple[tuple[str, str], ...] = ()  # each character, and its spelling
    members: Tags | None = None
    items: Tags | None = None

    @property
    def after(self) -> str:
        """What follows every value, the last one too."""
        return shared_start(self.between, self.last).partition(ANY_WORD)[0]

    def for_key(self, key: str) -> Pairs:
        return replace(self, between=self.between.replace(OWN_KEY, key), last=self.last.replace(OWN_KEY, key))

    def escaped(self, text: str) -> str:
        return text.translate({ord(character): spelling for character, spelling in self.escapes})


def string_end(after: str) -> str:
    """Return what ends a raw string.

    Models leave out the line break before a closing tag after an empty one.
    """
    return after.lstrip() or after


@dataclass(frozen=True)
class CallForm:
    """A section of calls: `lead` SHAPE `between` SHAPE ... `tail`. With no `lead`, each call is a section."""

    shape: str
    lead: str = ""
    between: str = "\n"
    tail: str = ""
    several: bool = True
    gap: bool = False  # the template writes a line break before it
    pairs: Pairs | None = None
    notation: Notation = Notation()

    @property
    def opening(self) -> str:
        return self.lead + SLOT.split(self.shape)[0]

    @property
    def trigger(self) -> str | None:
        """What opens a section anywhere in a text. Without one, it can only be at the start of the answer."""
        tag = TAG.match(self.opening) or re.match(r"<\w{3,}\S*", self.opening)
        if tag:
            return tag[0]
        words = self.opening.strip().partition("\n")[0]
        is_distinct = words[:1] not in "{[" and re.search(r"[^\W\d_]{4}", words)
        return words if is_distinct else None


@dataclass(frozen=True)
class Thought:
    """The markers of a thought. `joint` follows the closer. `usual` says that the template shows thinking.

    One that is `unmarked` begins where an answer would, so only its closer shows that it was a thought.
    """

    opener: str
    closer: str
    joint: str = ""
    usual: bool = True
    unmarked: bool = False


@dataclass(frozen=True, eq=False)
class Format:
    """Describes how a model writes a reply.

    With a `separator`, a reply is a row of messages, and each starts with a header that says what it is.

    `ends` may follow the text or the calls, before the token that ends the reply. The first of `calls` is
    the template's own, and the others are those that its models are known to write too. There are none if the
    template writes calls that cannot be read.
    """

    symbols: Symbols = field(default_factory=lambda: Symbols({}))
    thought: Thought | None = None
    text_openers: tuple[str, ...] = ()
    separator: str = ""
    ends: tuple[str, ...] = ()
    pads_text: bool = False  # white space at the end of the text is the template's
    calls: tuple[CallForm, ...] = ()


def write_calls(form: CallForm, calls: list[tuple[str, Mapping[str, Any]]]) -> str:
    """Write a section with these names and arguments.

    Nested values are written as JSON, which every reader takes.
    """
    written = []
    for index, (name, arguments) in enumerate(calls):
        parts = {NAME: name, ID: f"call{index:05}", INDEX: str(index), ARGUMENTS: _write(form, arguments)}
        written.append("".join(parts.get(part, part) for part in SLOT.split(form.shape)))
    return form.lead + form.between.join(written) + form.tail


def _write(form: CallForm, arguments: Mapping[str, Any]) -> str:
    pairs = form.pairs
    if not pairs and form.notation.bare_keys:
        quote, colon = form.notation.quote, form.notation.colon
        values = (
            quote + each + quote if isinstance(each, str) else json.dumps(each) for each in arguments.values()
        )
        return (
            "{"
            + form.notation.comma.join(
                key + colon + each for key, each in zip(arguments, values, strict=True)
            )
            + "}"
        )
    if not pairs:
        return json.dumps(arguments, ensure_ascii=False)
    written = pairs.first if arguments else pairs.empty
    for number, (key, value) in enumerate(arguments.items(), 1):
        if isinstance(value, str) and pairs.strings == "raw":
            written += key + pairs.string_lead + pairs.escaped(value)
        else:
            written += key + pairs.lead + json.dumps(value, ensure_ascii=False)
        own = pairs.for_key(key)
        written += own.last if number == len(arguments) else own.between
    return written.replace(ANY_WORD, "value")
