"""From a request's options to the `Guidance` that holds its reply to them."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass, replace

from .._grammar.calls import call_rules
from .._grammar.calls.call_rules import ToolSchemas
from .._grammar.calls.spacing import exactly
from .._grammar.constraint import Grammar, Lexicon
from .._grammar.form import Format
from .._grammar.rules import ANY_TEXT, GAP, LINE_BREAKS, Rules
from .._util.errors import GrammarError
from .guide import Guidance
from .parser import Syntax

Answer = Callable[[Rules], str]  # adds the rules for a constrained answer


@dataclass(frozen=True)
class Demands:
    """What a request asks of its reply, besides the tools in its `Syntax`."""

    answer: Answer | None = None
    must_call: bool = False
    reasoning_budget: int | None = None
    prefill: str = ""


def guidance(
    lexicon: Callable[[], Lexicon], syntax: Syntax, demands: Demands, forces: bool
) -> Guidance | None:
    """Plan how to steer a reply, or return None for one that is free. Raises `GrammarError`."""
    budget = (
        demands.reasoning_budget if syntax.form.thought and syntax.start in ("header", "thought") else None
    )
    if not (demands.answer or syntax.tools or budget is not None):
        return None
    unheld = Guidance(lexicon(), syntax, forces, reasoning_budget=budget)
    try:
        return _with_grammars(unheld, demands, _enforceable(json.dumps(syntax.tools)))
    except GrammarError:
        if not syntax.tools:
            raise
    return _with_grammars(unheld, demands, _loosened(json.dumps(syntax.tools), syntax.form))


@functools.lru_cache(maxsize=8)  # agents send the same tools on each turn
def _enforceable(tools: str) -> ToolSchemas:
    return call_rules.enforceable(json.loads(tools))


@functools.lru_cache(maxsize=8)
def _loosened(tools: str, form: Format) -> ToolSchemas:
    return call_rules.loosened(_enforceable(tools), form)


@functools.lru_cache(maxsize=8)
def _call_rules(tools: str, form: Format, several: bool, is_whole: bool) -> tuple[Rules, str | None]:
    """Write the rules for calls of these tools, if there are any, and name the rule of a section."""
    rules, schemas = Rules(form.symbols), json.loads(tools)
    return rules, call_rules.sections(rules, form, schemas, several, is_whole) if schemas else None


def _with_grammars(unheld: Guidance, demands: Demands, schemas: ToolSchemas) -> Guidance:
    unheld, tools = replace(unheld, relaxed_tools=schemas.relaxed), schemas.enforced
    syntax, form = unheld.syntax, unheld.syntax.form
    is_whole = bool(demands.answer or demands.must_call)
    shared, calls = _call_rules(json.dumps(tools), form, syntax.parallel_calls, is_whole)
    rules = shared.copy()

    def compiled(*starts: str, run_on: str = "") -> Grammar:
        larks = (rules.grammar(f"({start}) {run_on}" if run_on else start) for start in starts)
        return unheld.lexicon.compile(*larks, ends_early=bool(run_on))

    if is_whole:
        answer = demands.answer(rules) if demands.answer and not demands.must_call else None
        if calls and not form.separator and syntax.start == "header" and form.calls[0].gap:
            calls = f"{LINE_BREAKS}? {calls}"
        may_repeat = syntax.parallel_calls and any(each.several for each in form.calls)
        if calls and may_repeat:
            calls = f"{calls} {GAP}"
        look_alike = answer and calls and not form.separator and form.calls[0].opening[:1] in "{["
        parts = [(answer, None), (None, calls)] if look_alike else [(answer, calls)]
        starts = [_whole_reply(rules, syntax, *each) for each in parts]
        whole = compiled(*starts, run_on="" if answer or may_repeat else GAP)
        return replace(unheld, whole=whole, prefill=demands.prefill if answer else "")
    if not calls:
        return unheld
    run_on = ANY_TEXT if call_rules.has_clear_end(form, syntax.parallel_calls) else ""
    if not form.separator:
        return replace(unheld, on_opening=compiled(calls, run_on=run_on))
    thinking, not_thinking = (_message_start(rules, form, calls, may) for may in (True, False))
    held = replace(unheld, on_opening=compiled(thinking, run_on=run_on))
    if held.reasoning_budget is None:
        return held
    return replace(held, after_budget=compiled(not_thinking, run_on=run_on))


def _whole_reply(rules: Rules, syntax: Syntax, answer: str | None, calls: str | None) -> str:
    """Write the rule for any thought, and then the answer or the calls."""
    form, thought = syntax.form, syntax.form.thought
    if syntax.start == "text":
        return answer or calls or ""
    if answer and form.text_openers:
        answer = f"{exactly(rules, form.text_openers[0])} {answer}"
    body = rules.add(" | ".join(filter(None, [answer, calls])))
    if not thought or syntax.start == "answer":
        return body
    joint = rules.literal(thought.joint) if syntax.answer == "exact" else f"{LINE_BREAKS}?"
    after = body if form.separator else f"{joint} {body}"
    closer = thought.closer.lstrip()
    if syntax.start == "thought":
        return f"{rules.up_to(closer)} {after}"
    opener = thought.opener.rstrip()
    if form.separator:
        return f"{exactly(rules, opener)} {rules.up_to(closer)} {body} | {body}"
    lead = f"{LINE_BREAKS}?" if opener.startswith("\n") else ""
    whole, skipped = f"{exactly(rules, opener.lstrip())} {rules.up_to(closer)}", rules.literal(closer)
    return f"{lead} ({whole} | {skipped}) {after} | {body}"


def _message_start(rules: Rules, form: Format, calls: str, may_think: bool) -> str:
    """Write the rule for a header, or a whole call, where a reply is a row of messages."""
    headers = [*form.text_openers, *([form.thought.opener] if form.thought and may_think else [])]
    return " | ".join([calls, *(exactly(rules, header) for header in headers)])
