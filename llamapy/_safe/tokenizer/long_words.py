"""WordPiece gives a word of over 100 characters the unknown token. llama.cpp would split it."""

from __future__ import annotations

import itertools
import re
import string
import unicodedata

_LONGEST = 100
_LONG_RUN = re.compile(rf"(?<!\S)\S{{{_LONGEST + 1},}}")
_IDEOGRAPH = re.compile("[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002ceaf\U0002f800-\U0002fa1f]")
UNKNOWN_WORD = "\U0001342e\U00014646"  # a hieroglyph of each of two scripts: no vocabulary has both


def _is_in_word(character: str) -> bool:
    is_punctuation = character in string.punctuation or unicodedata.category(character).startswith("P")
    return not is_punctuation and not _IDEOGRAPH.match(character)


def _shortened(run: re.Match[str]) -> str:
    parts = [(is_word, "".join(group)) for is_word, group in itertools.groupby(run[0], _is_in_word)]
    return "".join(UNKNOWN_WORD if is_word and len(part) > _LONGEST else part for is_word, part in parts)


def without_long_words(text: str) -> str:
    return _LONG_RUN.sub(_shortened, text)
