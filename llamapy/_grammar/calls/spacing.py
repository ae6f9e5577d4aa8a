"""Rules for the fixed text of a call, with free white space between its parts.

A model that is made to use other spacing than its own leaves the path that it was trained on, and may then
write other arguments.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping

from ..form import ARGUMENTS, ID, INDEX, NAME, SLOT
from ..rules import GAP, WHITE_SPACE, Rules
from ..symbols import TAG

_WORD_CHARACTER = f"[\\w{NAME}{ID}{INDEX}]"
_WORD = f"(?:{_WORD_CHARACTER}|[.=-])+"
# A part of the text, with the white space before it: a tag, a string, a word, or any one other character.
_PART = re.compile(rf'(\s*)({TAG.pattern}|"[^"\s]*"|<?{_WORD}|\S)')
_SLOTS = {ID: r"/[a-zA-Z0-9_-]{1,40}/", INDEX: "/[0-9]{1,4}/"}


def parts_of(text: str) -> list[tuple[str, str]]:
    """List each part, after the rule for the white space between it and the one before."""
    found: list[tuple[str, str]] = []
    for space, part in _PART.findall(text):
        if not found:
            gap = GAP if space else ""
        elif re.fullmatch(_WORD_CHARACTER * 2, found[-1][1][-1] + part[0]):
            gap = f"/{WHITE_SPACE}/" if space else ""
        else:
            gap = GAP
        found.append((gap, part))
    return found


def written(rules: Rules, parts: list[tuple[str, str]], name: str = "", arguments: str = "") -> str:
    """Return the rule for these parts, with a tool's name and the rule for its arguments in their slots."""
    slots: Mapping[str, str] = {**_SLOTS, ARGUMENTS: arguments}
    pieces = []
    for gap, part in parts:
        pieces += [
            gap,
            *(slots.get(each) or rules.literal(each) for each in SLOT.split(part.replace(NAME, name))),
        ]
    return " ".join(filter(None, pieces))


def spaced(rules: Rules, text: str) -> str:
    """Write the rule for the text, without the white space at its ends."""
    return written(rules, parts_of(text.strip()))


def exactly(rules: Rules, text: str) -> str:
    """Write the rule for the text with its own white space, but cut into the same lexemes as a call is.

    The lexer never goes back, so a header in one lexeme would shut out any call that begins as it does.
    """
    pieces = [*itertools.chain(*_PART.findall(text)), text[len(text.rstrip()) :]]
    return " ".join(map(rules.literal, filter(None, pieces)))
