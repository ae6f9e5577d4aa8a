"""Finds out what one template accepts and what its model writes, by rendering test conversations."""

from __future__ import annotations

import json
import re
import threading
import warnings
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from cachetools import LRUCache, cachedmethod

from ..._grammar.form import Format, write_calls
from ..._grammar.symbols import Symbols
from ..._util.errors import TemplateError
from ..media import placeholders
from ..messages import REASONING_KEYS, Messages, calls_of, reasoning_of, text_of, with_reasoning
from ..sandbox import MAX_STEPS
from ..template import ChatTemplate, Pieces
from . import generic, known, probes, repairs
from .learn_calls import learn_calls
from .learn_thinking import Thinking, learn_thinking
from .learn_turn import ReplyFrame, learn_turn
from .probes import ASKING, USER

Tools = list[dict[str, Any]]

_PROBE_STEPS = 20_000  # for each message, so that trying a template that never ends does not take long
_CACHED_PLANS = 256
_PROBE_CALL = probes.calling({probes.KEY: probes.NUMBER})


@dataclass(frozen=True)
class _Style:
    """The form in which a template wants the parts of a message."""

    takes_parts: bool = False
    needs_parts: bool = False  # some for models with vision silently drop content that is a string
    part_keys: frozenset[str] = frozenset()  # it refuses plain text, and may need one of these beside it
    thinking_part: bool = False
    thinking_block: bool = False
    tool_plan: bool = False
    arguments_as_text: bool = False
    null_beside_calls: bool = False
    named_ids: bool = False  # the id is all that it writes of a call's name

    def apply(self, messages: Messages) -> Messages:
        if self.named_ids:
            messages = repairs.with_ids(messages, lambda call, n: f"functions.{call['function']['name']}:{n}")
        return list(map(self._message, messages))

    def _message(self, given: dict[str, Any]) -> dict[str, Any]:
        message, content, reasoning = dict(given), given["content"], reasoning_of(given)
        # Some that take parts from the user print a tool's as a dict.
        takes_parts = self.needs_parts if message["role"] == "tool" else self.takes_parts
        if isinstance(content, list) and not takes_parts:
            if all(self.part_keys.isdisjoint(part) for part in content):
                message["content"] = text_of(content)
        elif isinstance(content, str) and self.needs_parts:
            message["content"] = [{"type": "text", "text": content}]
        if reasoning and self.thinking_part:
            parts = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": text_of(content)}]
            message = {key: message[key] for key in message if key not in REASONING_KEYS} | {"content": parts}
        if self.thinking_block and message["role"] == "assistant":  # all its messages must be of one form
            texts = {"thoughts": reasoning, "response": text_of(content)}
            message["content"] = {
                "blocks": [{"type": kind, "text": texts[kind]} for kind in texts if texts[kind]]
            }
        if calls_of(message):
            if reasoning and self.tool_plan:
                message.setdefault("tool_plan", reasoning)
            if self.null_beside_calls:
                message["content"] = message["content"] or None
            if self.arguments_as_text:
                message["tool_calls"] = list(map(_with_text_arguments, calls_of(message)))
        return message


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


@dataclass(frozen=True)
class Learned:
    """What was found out. Tools, calls or results that the template does not write get the generic form.

    `sample_call` shows a call, in symbols, even if it is of a form that cannot be read.
    """

    form: Format
    style: _Style
    shows_tools: bool
    writes_calls: bool
    writes_results: bool
    result_tags: tuple[str, ...]
    sample_call: str


class Dialect:
    """Renders for one template. `markers` maps each to its token, and `ends_reply` are the end tokens."""

    def __init__(
        self, template: ChatTemplate, markers: Mapping[str, int], ends_reply: Collection[int]
    ) -> None:
        self._template, self._markers, self._ends_reply = template, markers, ends_reply
        self._plans: LRUCache[Hashable, repairs.Plan] = LRUCache(_CACHED_PLANS)
        self._lock = threading.Lock()

    def render(self, messages: Messages, tools: Tools, variables: Mapping[str, Any] | None) -> Pieces:
        """Render a checked `conversation`. Raises `TemplateError`."""
        learned = self.learned
        if "developer" not in self._template.source:
            messages = repairs.developer_as_system(messages)
        messages = self._as_ordinary_turns(messages, tools)
        shown = tools if tools and learned.shows_tools else None
        opens_turn = bool((variables or {}).get("add_generation_prompt", True))
        plan = self._plan(messages, bool(shown), opens_turn)
        messages = learned.style.apply(repairs.repaired(messages, plan.repairs))
        render = partial(self._template.render, tools=shown, variables=variables)
        if placeholders.has_slots(messages):
            pieces = placeholders.rendered(messages, self._placeholders, render)
        else:
            pieces = render(messages)
        if lost := plan.dropped - {"assistant"}:
            raise TemplateError(f"the chat template leaves out a message whose role is {min(lost)!r}")
        if plan.dropped:  # some templates keep only the last reply, and their models are trained so
            warnings.warn("the chat template leaves out a message of the assistant", stacklevel=2)
        return pieces

    @cached_property
    def _placeholders(self) -> placeholders.Placeholders:
        if not self.learned.style.takes_parts:
            return {}
        return placeholders.learn(partial(self._try, self.learned.style, tools=None))

    def _as_ordinary_turns(self, messages: Messages, tools: Tools) -> Messages:
        learned, given = self.learned, messages
        if not learned.writes_calls:
            messages = generic.with_calls_as_text(messages, learned.form.calls[0])
        if not learned.writes_results:
            messages = generic.with_results_as_text(messages, *learned.result_tags)
        if tools and not learned.shows_tools:
            messages = generic.with_tools(messages, tools, _example(learned))
        flags = {code: self._template.flag(marker) for code, marker in learned.form.symbols.spellings.items()}
        unchanged = set(map(id, given))
        return [
            each if id(each) in unchanged else each | {"content": each["content"].translate(flags)}
            for each in messages
        ]

    @cachedmethod(
        lambda self: self._plans,
        key=lambda _self, messages, *flags: (repairs.signature(messages), flags),
        lock=lambda self: self._lock,
    )
    def _plan(self, messages: Messages, with_tools: bool, opens_turn: bool) -> repairs.Plan:
        tools = probes.TOOLS if with_tools else None
        render = partial(self._text, self.learned.style, tools=tools, add_generation_prompt=opens_turn)
        return repairs.plan(messages, render)

    def _try(self, style: _Style, messages: Messages, tools: Tools | None, **variables: Any) -> Pieces | None:
        steps = min(MAX_STEPS, _PROBE_STEPS * len(messages))
        return self._template.try_render(style.apply(messages), tools, variables, steps)

    def _text(
        self, style: _Style, messages: Messages, tools: Tools | None = None, **variables: Any
    ) -> str | None:
        pieces = self._try(style, messages, tools, **variables)
        return None if pieces is None else "".join(text + (marker or "") for text, marker in pieces)

    def _shows(self, word: str, style: _Style, messages: Messages, tools: Tools | None = None) -> bool:
        """Tell whether the template writes this word as text, and not inside a printed list or dict."""
        text = (
            self._text(style, messages, tools, add_generation_prompt=messages[-1]["role"] != "assistant")
            or ""
        )
        return word in text and (tools is not None or not re.search(f"""["']{word}""", text))

    def _reply(
        self,
        style: _Style,
        symbols: Symbols,
        tools: Tools | None,
        reply: dict[str, Any] | None,
        /,
        **variables: Any,
    ) -> str:
        messages = [ASKING, reply] if reply else [ASKING]
        pieces = self._try(style, messages, tools, add_generation_prompt=reply is None, **variables) or []
        start = max((index for index, (text, _) in enumerate(pieces) if USER in text), default=len(pieces))
        after = "".join(text + (symbols.of(marker) if marker else "") for text, marker in pieces[start:])
        return after.rpartition(USER)[2]

    def _content_style(self) -> _Style:
        takes_parts = self._shows(USER, _Style(needs_parts=True), [ASKING])
        takes_text, source = self._shows(USER, _Style(), [ASKING]), self._template.source
        words = frozenset(() if takes_text else re.findall(r"\w+", source)) - {"type", "text"}
        style = _Style(takes_parts, takes_parts and not takes_text, words, tool_plan="tool_plan" in source)
        thinking = [ASKING, with_reasoning({"role": "assistant", "content": probes.TEXT}, probes.WHY)]
        styles = (style, replace(style, thinking_part=True), replace(style, thinking_block=True))
        return next((each for each in styles if self._shows(probes.WHY, each, thinking)), style)

    @cached_property
    def thinking(self) -> Thinking:
        style = self._content_style()
        return learn_thinking(lambda given: self._text(style, [ASKING], **given), self._template.source)

    @cached_property
    def learned(self) -> Learned:
        source, symbols, style = self._template.source, Symbols(self._markers), self._content_style()
        shows_tools = self._shows(probes.DESCRIPTION, style, [ASKING], probes.TOOLS)
        tools = probes.TOOLS if shows_tools else None
        render = partial(self._reply, style, symbols, tools)
        turn = learn_turn(render, source, symbols, self._ends_reply, self.thinking.on)

        found: list[tuple[Format, _Style]] = []
        for each in _call_styles(style):
            if form := learn_calls(partial(self._reply, each, symbols, tools), turn):
                found.append((form, each))
                if form.calls[0].pairs or form.calls[0].notation.quote != "'":
                    found = found[-1:]
                    break  # or else it only printed a dict, and may do better with text
        sample, writes_calls = "", True
        if found:
            form, style = found[0]
        elif unread := self._unread_call(style, tools, turn):
            form, (sample, style) = turn.form, unread
        else:
            unwritten = known.unwritten_calls(source) if shows_tools else None
            shows_tools, writes_calls = unwritten is not None, False
            form = known.with_calls(turn.form, unwritten or known.GENERIC)
        if form.calls:
            form, sample = known.with_variants(form), write_calls(form.calls[0], [("NAME", {"KEY": 1})])

        called = _PROBE_CALL if writes_calls else {"role": "assistant", "content": "a"}
        result = {"role": "tool", "content": probes.RESULT, "tool_call_id": "zqxcallaa", "name": probes.TOOL}
        has_results = (writes_calls or shows_tools) and self._shows(
            probes.RESULT, style, [ASKING, called, result], tools or []
        )
        tags = () if has_results else tuple(map(symbols.encode, known.RESULT_TAGS))
        return Learned(form, style, shows_tools, writes_calls, has_results, tags, sample)

    def _unread_call(self, style: _Style, tools: Tools | None, turn: ReplyFrame) -> tuple[str, _Style] | None:
        """Return a sample of a call and the style that gives it, if the template writes calls at all."""
        for each in _call_styles(style):
            written = turn.before_end(turn.written(self._reply(each, turn.form.symbols, tools, _PROBE_CALL)))
            if str(probes.NUMBER) in written:
                for probe, shown in (probes.TOOL, "NAME"), (probes.KEY, "KEY"), (str(probes.NUMBER), "1"):
                    written = written.replace(probe, shown)
                return written.strip(), each
        return None


def _example(learned: Learned) -> str:
    calls = learned.form.calls
    return write_calls(calls[0], [("TOOL_NAME", {"PARAMETER": "VALUE"})]) if calls else learned.sample_call


def _call_styles(style: _Style) -> list[_Style]:
    styles = [
        replace(style, arguments_as_text=as_text, null_beside_calls=null)
        for null in (False, True)
        for as_text in (False, True)
    ]
    return [*styles, replace(style, named_ids=True)]
