"""Regular expressions, GBNF and tool calls as rules. Each function returns what matches the reply."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from .._errors import GrammarError
from . import gbnf
from .calls import Format
from .json_rules import json_rule
from .parser import THINK_END
from .rules import Rules, quoted
from .schema import MAX_SCHEMA, Schema

MAX_GRAMMAR = MAX_SCHEMA


def _bounded(name: str, source: str) -> str:
    if len(source) > MAX_GRAMMAR:
        raise GrammarError(f"the {name} has {len(source):,} characters; the limit is {MAX_GRAMMAR:,}")
    return source


def from_regex(rules: Rules, pattern: str) -> str:
    def escape(match: re.Match[str]) -> str:
        return {"/": r"\/", "\n": r"\n", "\\\n": r"\n", "\r": r"\r"}.get(match[0], match[0])

    if not pattern:
        raise GrammarError("the regex is empty")
    escaped = re.sub(r"(?s)\\.|[/\r\n]", escape, _bounded("regex", pattern))
    if (len(escaped) - len(escaped.rstrip("\\"))) % 2:
        raise GrammarError("the regex ends in a lone backslash")
    return rules.add(f"/{escaped}/")


def from_gbnf(rules: Rules, source: str, find_token: gbnf.TokenFinder, ends: Collection[int]) -> str:
    rules.include(gbnf.to_lark(_bounded("grammar", source), find_token, ends))
    return "reply"


def _literal(text: str, controls: Mapping[str, int]) -> str:
    """Text in which the markers in `controls` stand for their control tokens."""
    parts = re.split(f"({'|'.join(map(re.escape, controls))})", text) if controls else [text]
    return " ".join(f"<[{controls[p]}]>" if p in controls else quoted(p) for p in parts if p)


def from_tools(
    rules: Rules, tools: Iterable[Mapping[str, Any]], form: Format, controls: Mapping[str, int]
) -> str:
    """One call of one of the tools."""
    markers = {marker: controls[marker] for marker in form.markers if marker in controls}
    before, _, after = form.shape.partition("ARGUMENTS")
    calls = []
    for tool in tools:
        function = tool["function"]
        parameters = function.get("parameters") or {}
        if not isinstance(parameters, dict):
            raise GrammarError(f"the parameters of the tool {function['name']} must be a JSON Schema object")
        unlisted = (
            {} if parameters.keys() - {"type", "properties", "required"} else {"additionalProperties": False}
        )
        arguments = json_rule(rules, Schema({"type": "object", **unlisted, **parameters}).enforced)
        start = _literal(before.replace("NAME", function["name"]), markers)
        calls.append(f"{start} {arguments} {_literal(after, markers)}")
    return rules.add(" | ".join(calls))


def after_thought(rules: Rules, answer: str, controls: Mapping[str, int]) -> str:
    """The rest of the reasoning that the prompt has opened, and then the answer."""
    if THINK_END in controls:
        rules.define("thought", f"/(?s:.*)/ <[{controls[THINK_END]}]>")
    else:
        rules.define("thought[lazy]", f"/(?s:.*)/ {quoted(THINK_END)}")
    return f'thought "\\n\\n" {answer}'
