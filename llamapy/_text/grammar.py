"""Schemas, regular expressions, GBNF and tool calls as rules in llguidance's Lark syntax.

Each function defines the rule `reply`, which `whole` makes into a grammar.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from .._errors import GrammarError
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


def _distinct_names(gbnf: str) -> str:
    """The converter takes "start" for itself, and cannot tell fooBar from foo-bar."""
    owners = {"start": "", "root": "root"}

    def rename(match: re.Match[str]) -> str:
        name = match[1]
        if not name or owners.setdefault(re.sub("[-_]", "", name.lower()), name) == name:
            return match[0]
        return f"{name}-{name.encode().hex()}"

    return re.sub(r'"(?:\\.|[^"\\])*"?|\[(?:\\.|[^]\\])*]?|#.*|\{[\d, ]*\}|([\w-]+)', rename, gbnf)


def from_gbnf(source: str) -> str:
    """Raises `GrammarError`."""
    from llguidance.gbnf_to_lark import gbnf_to_lark

    def unescape(match: re.Match[str]) -> str:  # the converter drops the leading zeros of these escapes
        if match[0] == "\\\\":
            return match[0]
        code = int(match[0][2:], 16)
        return chr(code) if code > 127 else f"\\x{code:02x}"

    source = _distinct_names(_bounded("grammar", source))
    try:
        lark = gbnf_to_lark(re.sub(r"\\(\\|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})", unescape, source))
    except Exception as error:  # the converter raises Exception itself
        raise GrammarError(f"the grammar is not valid GBNF: {error}") from None
    lark = lark.removeprefix("%llguidance {}\n")
    # Names outside strings, classes and comments. A prefix keeps the user's apart from `whole`'s.
    words = re.compile(r'"(?:\\.|[^"\\])*"|//.*|/(?:\\.|[^/\\])+/|\{[\d, ]*\}|(\w+)')
    rules = [match[1] for match in words.finditer(lark) if match[1] and not match[1].isupper()]
    # As one terminal, a grammar without recursion is exact. Separate terminals each match greedily.
    start = "G_START_" if rules == ["start"] else "g_start"

    def rename(match: re.Match[str]) -> str:
        if not match[1]:
            return match[0]
        return start if match[1] == "start" else ("G_" if match[1].isupper() else "g_") + match[1]

    return f"reply: {start}\n{words.sub(rename, lark)}\n"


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
