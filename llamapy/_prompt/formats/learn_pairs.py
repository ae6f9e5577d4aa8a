"""Learns how a template writes a call's arguments, where they are not one object."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

from ..._grammar.form import ARGUMENTS, ID, INDEX, NAME, OWN_KEY, PYTHON, SLOT, CallForm, Pairs, Tags
from ..._grammar.symbols import ANY_WORD, SYMBOL, TAG
from .probes import KEY, NUMBER, OTHER_KEY, STRING

Sketch = Callable[[dict[str, Any]], str]  # a call with these arguments, with slots for its name and id

PAIR = re.compile(f"{KEY}(.*?){NUMBER}", re.DOTALL)

_ESCAPED = "<>&\"'\n\r\t\\"  # the characters that a template might not write as they are
_TYPE_WORD = re.compile(r"\b(?:str(?:ing)?|int(?:eger)?|number|float|bool(?:ean)?|object|dict|array|list)\b")


def without_types(text: str) -> str:
    return _TYPE_WORD.sub(ANY_WORD, text)


def with_pairs(call: CallForm, sketch: Sketch) -> CallForm | None:
    """Learn the text around each key and value. None if a reader could not tell where they end."""
    before, _, last = call.shape.partition(ARGUMENTS)
    *start, first = SLOT.split(before)
    last = last.replace(INDEX, ANY_WORD).replace(KEY, OWN_KEY)
    number = PAIR.search(sketch({KEY: NUMBER}))
    between = re.search(f"{NUMBER}(.*?){OTHER_KEY}", sketch({KEY: NUMBER, OTHER_KEY: NUMBER}), re.DOTALL)
    text = re.search(rf"{KEY}(.*){STRING}(\\*)", sketch({KEY: f"{STRING}\\"}), re.DOTALL)
    if not (start and number and between and text and last.strip()) or SLOT.search(last):
        return None
    lead, string_lead = number[1], text[1]
    strings: Literal["raw", "quoted", "unescaped"] = "raw"
    if string_lead in (f'{lead}"', f"{lead}'"):
        strings, string_lead = "quoted" if len(text[2]) > 1 else "unescaped", lead
    empty = re.split(f"[{NAME}{ID}]", sketch({}))[-1].removesuffix(call.tail).rstrip()
    if INDEX in call.shape:
        empty = re.sub(r"\d+", ANY_WORD, empty)
    pairs = Pairs(first, lead, string_lead, between[1].replace(KEY, OWN_KEY), last, empty, strings)
    if not (lead and pairs.between and empty and (pairs.after or strings != "raw")):
        return None
    call = replace(call, shape="".join(start) + ARGUMENTS)
    if strings != "raw":
        return replace(call, pairs=pairs, notation=PYTHON)
    return replace(call, pairs=_with_nesting(_with_escaping(pairs, sketch), sketch))


def _value(pairs: Pairs, sketch: Sketch, value: Any) -> str:
    """Return what the template writes for one argument's value."""
    lead = pairs.string_lead if isinstance(value, str) else pairs.lead
    return sketch({KEY: value}).partition(KEY + lead)[2].rpartition(pairs.for_key(KEY).after)[0]


def _with_escaping(pairs: Pairs, sketch: Sketch) -> Pairs:
    wrapper, escapes = None, []
    for character in _ESCAPED:
        parts = _value(pairs, sketch, STRING + character + STRING).split(STRING)
        if len(parts) != 3 or SYMBOL.search("".join(parts)):
            continue
        if parts[0] and parts[2]:
            wrapper = Tags(parts[0], parts[2])
        elif len(parts[1]) > 1:
            escapes.append((character, parts[1]))
    return replace(pairs, wrapper=wrapper, escapes=tuple(escapes))


def _with_nesting(pairs: Pairs, sketch: Sketch) -> Pairs:
    def tags(value: Any) -> Tags | None:
        written = _value(pairs, sketch, value).replace(OTHER_KEY, OWN_KEY)
        opener, _, closer = written.partition(str(NUMBER))
        is_tagged = TAG.search(opener) and TAG.search(closer) and opener.strip()[0] not in "{["
        return Tags(opener.lstrip(), closer.rstrip()) if is_tagged else None

    return replace(pairs, members=tags({OTHER_KEY: NUMBER}), items=tags([NUMBER]))
