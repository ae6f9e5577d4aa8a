"""llama.cpp's GBNF, as rules in llguidance's Lark syntax that allow exactly the same text.

llguidance's own converter reads another dialect, and goes wrong where a part can end in what follows it.
"""

from __future__ import annotations

from collections.abc import Collection

from . import lark, lexemes, recursion, syntax
from .syntax import TokenFinder

__all__ = ["TokenFinder", "to_lark"]


def to_lark(source: str, find_token: TokenFinder, ends: Collection[int]) -> str:
    """Translate GBNF to rules that define `reply`.

    `ends` are the tokens that end a generation. Raises `GrammarError`.
    """
    rules = recursion.simplify(syntax.parse(source, find_token))
    return lark.write(rules, lexemes.choose(rules), ends)
