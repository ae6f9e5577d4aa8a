"""Learns, from what a template writes, how its model opens a reply, thinks, and ends."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..._grammar.form import Format, Thought
from ..._grammar.symbols import TAG, Symbols
from ..messages import with_reasoning
from . import known, probes
from .probes import TEXT, WHY, Render, shared_start


@dataclass(frozen=True)
class ReplyFrame:
    """What a template writes around a reply. `head` lies between the user's words and the model's."""

    form: Format
    head: str
    ends_reply: Collection[int]

    def written(self, rendered: str) -> str:
        """Cut a rendered reply down to what the model itself writes, without any empty thought before it."""
        form = self.form
        body = rendered[len(shared_start(rendered, self.head)) :]
        empty = [form.thought.opener, form.thought.closer] if form.thought else []
        if form.separator:
            empty = [opener + form.separator for opener in [*empty[:1], *form.text_openers]]
        for part in map(str.strip, empty):
            if body.lstrip().startswith(part):
                body = body.lstrip()[len(part) :]
        return body

    def before_end(self, text: str) -> str:
        text = _before_token(text, self.form.symbols, self.ends_reply).rstrip()
        for end in self.form.ends:
            text = text.removesuffix(end).rstrip()
        return text


def learn_turn(
    render: Render, source: str, symbols: Symbols, ends_reply: Collection[int], thinking_on: Mapping[str, Any]
) -> ReplyFrame:
    prompt = render(None)
    before_text, _, after_text = render({"role": "assistant", "content": TEXT}).partition(TEXT)
    head = shared_start(prompt, before_text)
    ending = _before_token(after_text, symbols, ends_reply)
    ends = (ending.strip(),) if TAG.search(ending) else ()
    pads_text = ending.startswith("\n") and bool(after_text.strip())
    form = Format(symbols, ends=ends, pads_text=pads_text)

    before_why, after_why = _with_thought(render, thinking_on)
    has_no_opener = not before_why.removeprefix(shared_start(head, before_why)).strip()
    head, opener = _thought_opener(head, before_why)
    middle = after_why.partition(TEXT)[0]
    tag = TAG.search(middle)
    if closer := _thought_closer(before_why, middle, is_before_text=TEXT in after_why):
        unmarked = (
            has_no_opener and closer.strip() not in before_text and "think" not in symbols.spell(opener)
        )
        thought = Thought(opener, closer, _space_at(middle, len(closer)), unmarked=unmarked)
    else:
        thought = known.thought(source, symbols)
        head = _before(head, thought)
    frame = ReplyFrame(replace(form, thought=thought), head, ends_reply)

    text_opener = frame.written(before_text)
    if not prompt or not TAG.search(text_opener):
        return frame
    form = replace(frame.form, text_openers=(text_opener,))
    between = middle.removesuffix(text_opener)
    next_header = between[tag.end() :] if tag else ""
    if opener and between != middle and next_header.strip() and head.endswith(next_header):
        form = replace(form, thought=Thought(opener, between), separator=between)
        form = replace(form, text_openers=_text_openers(render, replace(frame, form=form)))
    return replace(frame, form=form)


def _with_thought(render: Render, thinking_on: Mapping[str, Any]) -> tuple[str, str]:
    """Split a rendered reply, before and after its reasoning. Some templates show that only beside a call."""
    replies = {"role": "assistant", "content": TEXT}, probes.calling({probes.KEY: probes.NUMBER})
    for variables in ({}, thinking_on):
        for reply in replies:
            before, found, after = render(with_reasoning(reply, WHY), **variables).partition(WHY)
            if found:
                return before, after
    return "", ""


def _thought_opener(head: str, before_why: str) -> tuple[str, str]:
    """Split the marker that opens a thought from the head. Some templates write it before every reply."""
    if not before_why:
        return head, ""
    head = shared_start(head, before_why)
    tags = list(TAG.finditer(before_why))
    if before_why[len(head) :].strip() or len(tags) < 2:
        return head, before_why[len(head) :]
    return before_why[: tags[-1].start()], before_why[tags[-1].start() :]


def _thought_closer(before_why: str, after_why: str, is_before_text: bool) -> str:
    """Find what closes a thought: a tag, a tag with the prefix that its opener has too, or plain words."""
    first, second = [*TAG.finditer(after_why), None, None][:2]
    if not first:
        return after_why.rstrip() if is_before_text and re.search(r"\w", after_why) else ""
    is_prefix = re.search(rf"{re.escape(first[0])}\W?(?:{TAG.pattern})\s*$", before_why)
    is_joined = second and second.start() - first.end() < 2
    return after_why[: (second if second and is_prefix and is_joined else first).end()]


def _before(head: str, thought: Thought) -> str:
    for marker in (thought.closer, thought.opener):
        if head.rstrip().endswith(marker.strip()):
            head = head.rstrip().removesuffix(marker.strip())
    return head


def _text_openers(render: Render, frame: ReplyFrame) -> tuple[str, ...]:
    """Find the headers that may open text. Text beside a call can have one of its own."""
    form = frame.form
    before, found, _ = render(probes.calling({probes.KEY: probes.NUMBER}, content=TEXT)).partition(TEXT)
    other = frame.written(before) if found else ""
    is_new = TAG.search(other) and form.thought and other not in (form.thought.opener, *form.text_openers)
    return (*form.text_openers, other) if is_new and form.separator not in other else form.text_openers


def _space_at(text: str, at: int) -> str:
    return text[at : len(text) - len(text[at:].lstrip())]


def _before_token(text: str, symbols: Symbols, tokens: Collection[int]) -> str:
    ends = (index for index, character in enumerate(text) if symbols.tokens.get(character) in tokens)
    return text[: next(ends, None)]
