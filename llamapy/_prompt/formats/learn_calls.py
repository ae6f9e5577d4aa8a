"""Learns the form of tool calls, from what a template writes for calls that differ in one thing."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from ..._grammar.form import ARGUMENTS, ID, INDEX, NAME, SLOT, CallForm, Format, Notation
from ..._grammar.schemas.subschemas import type_of
from ..._grammar.symbols import TAG
from ..._reply.parser import ReplyParser, Syntax
from .learn_pairs import PAIR, with_pairs, without_types
from .learn_turn import ReplyFrame
from .probes import CALL_ID, KEY, NUMBER, OTHER_KEY, STRING, TOOL, Render, calling, shared_end, shared_start

_ONE = {KEY: NUMBER}
_NESTED = {KEY: {OTHER_KEY: [STRING, True]}}
_OBJECT = re.compile(rf"""\{{\s*(["']?){KEY}\1\s*:\s*{NUMBER}\s*\}}""")
_NOTATION = re.compile(
    rf"""(?P<bare>[{{\s])?{OTHER_KEY}[^:]*(?P<colon>: ?)\s*\[\s*(?P<quote>\S+?){STRING}(?P=quote)"""
    r"(?P<comma>,\s?)\s*(?P<word>[tT]rue)"
)
_COUNTER = re.compile(r"(?<![^\W_])[0-3](?!\w)")
# A value of each type, and a string with all that a template might escape.
_EVERY_KIND = {
    "zqxa": {OTHER_KEY: [STRING, True, {KEY: NUMBER}]},
    "zqxb": "a <b> & 'c'\nd",
    "zqxc": 2.5,
    "zqxd": False,
    "zqxe": [],
    "zqxf": "1",
}


def learn_calls(render: Render, frame: ReplyFrame) -> Format | None:
    """Return the turn's format with its calls; or None if the template writes none that can be read back."""

    def written(*arguments: dict[str, Any]) -> str:
        return frame.written(render(calling(*arguments)))

    def sketch(*arguments: dict[str, Any]) -> str:
        """Render these calls, with slots in place of the name and id, up to the end of the reply."""
        text = frame.before_end(CALL_ID.sub(ID, written(*arguments).replace(TOOL, NAME)))
        return without_types(text) if names_types else text

    of_types = written(_ONE), written({KEY: STRING}).replace(STRING, str(NUMBER))
    names_types = of_types[0] != of_types[1] and len(set(map(without_types, of_types))) == 1
    one = sketch(_ONE)
    pattern = _OBJECT if _OBJECT.search(one) else PAIR
    if NAME not in one or not pattern.search(one):
        return None
    single, double, triple = (pattern.sub(ARGUMENTS, sketch(*[_ONE] * count)) for count in (1, 2, 3))
    call = (
        _section(single, triple, 3)
        or _section(_COUNTER.sub(INDEX, single), _COUNTER.sub(INDEX, triple), 3)
        or _section(single, double, 2)
        or CallForm(single, several=False)
    )
    notations = [_notation(written({KEY: value})) for value in (_NESTED[KEY], [_NESTED[KEY]])]
    call = replace(call, notation=min(notations, key=lambda notation: notation.is_json))
    if pattern is PAIR:
        found = with_pairs(call, sketch)
        if not found:
            return None
        call = found
    form = _placed(call, frame.form)
    return form if _reads_back(form, frame.before_end(written(_EVERY_KIND))) else None


def _section(single: str, several: str, count: int) -> CallForm | None:
    """Compare one call with several, to tell what is written once from what is written for each."""
    slots = list(SLOT.finditer(single))
    start, end = slots[0].start(), slots[-1].end()
    before, body = single[:start], single[start:end]
    parts = several.split(body)
    if len(parts) != count + 1 or len(set(parts[1:-1])) != 1:
        return None
    after = parts[-1]
    post = shared_start(parts[1], after)
    post = post.rstrip() if post != after else post
    pre = shared_end(parts[1][len(post) :], before)
    lead, between = before.removesuffix(pre), parts[1][len(post) :].removesuffix(pre)
    space = pre[: len(pre) - len(pre.lstrip("\n"))]
    return CallForm(pre[len(space) :] + body + post, lead + space, between + space, after[len(post) :])


def _notation(nested: str) -> Notation:
    match = _NOTATION.search(nested)
    if not match:
        return Notation()
    comma = match["comma"].replace("\n", " ")
    return Notation(comma, match["colon"], match["quote"], bool(match["bare"]), match["word"] == "True")


def _placed(call: CallForm, form: Format) -> Format:
    """Add a form of call to a format, without the white space before it or the marker that ends the turn."""
    gap = call.opening.startswith("\n")
    if not form.separator:
        lead = call.lead.lstrip()
        call = replace(call, lead=lead, shape=call.shape if lead else call.shape.lstrip(), gap=gap)
    if call.lead or not TAG.fullmatch(call.tail.strip()):
        return replace(form, calls=(call if call.lead else replace(call, tail=""),))
    return replace(form, ends=(*form.ends, call.tail.strip()), calls=(replace(call, tail=""),))


def _reads_back(form: Format, written: str) -> bool:
    parameters = {"properties": {key: {"type": type_of(value)} for key, value in _EVERY_KIND.items()}}
    parser = ReplyParser(Syntax(form=form, start="header", tools={TOOL: parameters}))
    for part in form.symbols.split(written):
        parser.feed(part.encode()) if isinstance(part, str) else parser.feed(b"", part)
    return [call.arguments for call in parser.finish()] == [_EVERY_KIND]
