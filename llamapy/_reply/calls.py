"""Tool calls, and the formats in which models write them."""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from .._plain import plain, strict_json

PROBE = "probe_tool"  # the tool that a template is shown, to learn its format


@dataclass(frozen=True)
class ToolCall:
    """A call that the model asks for. Give `id` back as the result message's `tool_call_id`."""

    name: str
    arguments: dict[str, Any]
    # Mistral's templates insist on nine letters or digits.
    id: str = field(default_factory=lambda: secrets.token_hex(5)[:9], compare=False)


@dataclass(frozen=True)
class Format:
    """How a family of models writes a call.

    `shape` is a call, with NAME and ARGUMENTS for its parts. `sign` matches a template's own rendering.
    Calls start at `opener`. `around` matches what may surround each JSON value, and may capture a name.
    """

    sign: str
    shape: str
    opener: str
    around: str
    markers: tuple[str, ...]
    bare: bool = False  # a reply that starts with "{" is a call too

    def parse(self, text: str, names: Collection[str]) -> tuple[list[ToolCall], str]:
        """The calls at the start of `text`, and the rest of it. What is not a call stays in the rest."""
        around, calls, end, rest = re.compile(self.around), [], 0, 0
        while lead := around.match(text, end):
            try:
                value, end = strict_json.raw_decode(text, lead.end())
                value = plain("a call", value, len(text))
                if name := lead.groupdict().get("name"):
                    value = {"name": name, "arguments": value}
                calls += [
                    _call(each, names) for each in (value if isinstance(value, list) and value else [value])
                ]
            except (ValueError, RecursionError):
                break
            closer = _CLOSER.match(text, end)
            rest = end = closer.end() if closer else end
        return calls, text[rest:]


def _call(value: Any, names: Collection[str]) -> ToolCall:
    if isinstance(value, dict) and isinstance(name := value.get("name"), str) and name in names:
        arguments = value.get("arguments", value.get("parameters", {}))
        if isinstance(arguments, str):
            arguments = plain("a call", strict_json.decode(arguments), len(arguments))
        if isinstance(arguments, dict):
            json.dumps(arguments, allow_nan=False)  # 1e999 is read as infinity, which cannot be written back
            return ToolCall(name, arguments)
    raise ValueError("not a call")


_CLOSER = re.compile(r"\s*</tool_call>")

HERMES = Format(
    sign=r"""<tool_call>\s*\{\s*["'](name|arguments)["']""",
    shape='<tool_call>\n{"name": "NAME", "arguments": ARGUMENTS}\n</tool_call>',
    opener="<tool_call>",
    around=r"\s*<tool_call>\s*",
    markers=("<tool_call>", "</tool_call>"),
)
LLAMA3 = Format(
    sign=rf'(<\|end_header_id\|>\s*|<\|python_tag\|>)\{{"name": "{PROBE}", "parameters"',
    shape='{"name": "NAME", "parameters": ARGUMENTS}',
    opener="<|python_tag|>",
    around=r"[\s;]*(<\|python_tag\|>\s*)?",
    markers=("<|python_tag|>",),
    bare=True,
)
MISTRAL_LIST = Format(
    sign=r"\[TOOL_CALLS\]\s*\[\s*\{",
    shape='[TOOL_CALLS][{"name": "NAME", "arguments": ARGUMENTS}]',
    opener="[TOOL_CALLS]",
    around=r"\s*\[TOOL_CALLS\]\s*((?P<name>[\w.-]+)(\[CALL_ID\]\w+)?\[ARGS\]\s*)?",
    markers=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
)
MISTRAL_NAMED = Format(
    sign=rf"\[TOOL_CALLS\]{PROBE}(\[CALL_ID\]\w+)?\[ARGS\]",
    shape="[TOOL_CALLS]NAME[ARGS]ARGUMENTS",
    opener=MISTRAL_LIST.opener,
    around=MISTRAL_LIST.around,
    markers=MISTRAL_LIST.markers,
)


def detect(rendered: str) -> Format | None:
    """The format of a prompt that offers, and perhaps calls, the tool `PROBE`."""
    formats = (HERMES, LLAMA3, MISTRAL_LIST, MISTRAL_NAMED)
    return next((each for each in formats if re.search(each.sign, rendered)), None)


def as_message(call: ToolCall) -> dict[str, Any]:
    arguments = json.dumps(call.arguments, ensure_ascii=False)
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
