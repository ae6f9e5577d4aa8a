"""Schemas, regular expressions, GBNF and tool calls as rules in llguidance's Lark syntax.

Each function defines the rule `reply`, which `whole` makes into a grammar.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from .._errors import GrammarError
from .._reply import gbnf
from . import schema
from .reply import THINK_END
from .tools import Format

MAX_GRAMMAR = schema.MAX_SCHEMA

# One spelling for each value: free white space would leave no token forced, and can go on for ever.
_SPACING = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}


def _json(checked: Mapping[str, Any]) -> str:
    try:
        return "%json " + json.dumps({**checked, "x-guidance": _SPACING}, allow_nan=False)
    except ValueError as error:
        raise GrammarError(f"the schema is not JSON: {error}") from None


def _bounded(name: str, source: str) -> str:
    if len(source) > MAX_GRAMMAR:
        raise GrammarError(f"the {name} has {len(source):,} characters; the limit is {MAX_GRAMMAR:,}")
    return source


def from_schema(checked: Mapping[str, Any]) -> str:
    return f"reply: {_json(checked)}\n"


def from_regex(pattern: str) -> str:
    def escape(match: re.Match[str]) -> str:
        return {"/": r"\/", "\n": r"\n", "\\\n": r"\n", "\r": r"\r"}.get(match[0], match[0])

    if not pattern:
        raise GrammarError("the regex is empty")
    escaped = re.sub(r"(?s)\\.|[/\r\n]", escape, _bounded("regex", pattern))
    if (len(escaped) - len(escaped.rstrip("\\"))) % 2:
        raise GrammarError("the regex ends in a lone backslash")
    return f"reply: /{escaped}/\n"


def from_gbnf(source: str, find_token: gbnf.TokenFinder, ends: Iterable[int]) -> str:
    """Raises `GrammarError`."""
    return gbnf.to_lark(_bounded("grammar", source), find_token, list(ends))


def _literal(text: str, controls: Mapping[str, int]) -> str:
    """Text in which the markers in `controls` stand for their control tokens."""
    parts = re.split(f"({'|'.join(map(re.escape, controls))})", text) if controls else [text]
    return " ".join(f"<[{controls[p]}]>" if p in controls else json.dumps(p) for p in parts if p)


def from_tools(tools: Iterable[Mapping[str, Any]], form: Format, controls: Mapping[str, int]) -> str:
    """One call of one of the tools."""
    before, _, after = form.shape.partition("ARGUMENTS")
    calls, rules = [], []
    for index, tool in enumerate(tools):
        function = tool["function"]
        parameters = function.get("parameters") or {}
        if not isinstance(parameters, dict):
            raise GrammarError(f"the parameters of the tool {function['name']} must be a JSON Schema object")
        unlisted = (
            {} if parameters.keys() - {"type", "properties", "required"} else {"additionalProperties": False}
        )
        rules.append(
            f"arguments_{index}: {_json(schema.checked({'type': 'object', **unlisted, **parameters}))}\n"
        )
        start = _literal(before.replace("NAME", function["name"]), controls)
        calls.append(f"{start} arguments_{index} {_literal(after, controls)}")
    return f"reply: {' | '.join(calls)}\n{''.join(rules)}"


def whole(rules: str, thinking: bool, controls: Mapping[str, int]) -> str:
    """The grammar of a reply. If the prompt has opened the model's reasoning, that comes first."""
    if not thinking:
        return f"start: reply\n{rules}"
    if THINK_END in controls:
        thought = f"thought: /(?s:.*)/ <[{controls[THINK_END]}]>"
    else:
        thought = f"thought[lazy]: /(?s:.*)/ {json.dumps(THINK_END)}"
    return f'start: thought "\\n\\n" reply\n{thought}\n{rules}'
