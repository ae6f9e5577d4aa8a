"""A client's tools as the plain functions that templates know, and their calls back in the client's form."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from .refusal import Json, Refusal, unsupported

_ONE_STRING = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_DEFAULT_NAMESPACE = "functions"


@dataclass(frozen=True)
class ClientTool:
    """A custom tool takes one free string in place of JSON."""

    name: str
    namespace: str | None = None
    is_custom: bool = False

    @property
    def for_model(self) -> str:
        return (
            self.name if self.namespace in (None, "", _DEFAULT_NAMESPACE) else f"{self.namespace}.{self.name}"
        )


class Toolbox:
    """OpenAI's tools, as either of its formats writes them. Raises `Refusal`.

    A hosted tool, such as a web search, runs at its provider. Agents offer those unasked, so they are left
    out.
    """

    def __init__(self, tools: list[Json]) -> None:
        self.functions: list[Json] = []
        self.left_out: list[str] = []
        self._tools: dict[str, ClientTool] = {}
        for tool in tools:
            if tool.get("type") != "namespace":
                self._add(tool, None)
                continue
            members = tool.get("tools")
            if not isinstance(members, list) or not isinstance(tool.get("name"), str):
                raise Refusal(400, "a namespace needs a name and a list of tools", "invalid_value", "tools")
            for member in members:
                self._add(member, tool["name"])

    def _add(self, tool: Any, namespace: str | None) -> None:
        kind = tool.get("type") if isinstance(tool, dict) else None
        if not isinstance(kind, str):
            raise Refusal(400, "each tool must be an object with a type", "invalid_value", "tools")
        if kind not in ("function", "custom"):
            self.left_out.append(f"tools.{kind}")
            return
        about = tool.get(kind, tool)
        if not isinstance(about, dict) or not isinstance(about.get("name"), str):
            raise Refusal(400, "each tool needs a name", "invalid_value", "tools")
        own = ClientTool(about["name"], namespace, kind == "custom")
        self._tools[own.for_model] = own
        function = _custom(about) if own.is_custom else about
        if kind not in tool:  # the other keys are the protocol's, and not for the template
            function = {
                key: function[key] for key in ("name", "description", "parameters") if key in function
            }
        self.functions.append({"type": "function", "function": function | {"name": own.for_model}})

    def called(self, name: str | None) -> ClientTool:
        return self._tools.get(name or "") or ClientTool(name or "")

    def options(self, choice: str | Json | None, parallel: bool | None) -> Json:
        chosen = self._choice(choice) if isinstance(choice, dict) else choice
        if chosen == "required" and self.left_out and not self.functions:
            raise cannot_force(self.left_out[0].removeprefix("tools."))
        return {"tools": self.functions or None, "tool_choice": chosen, "parallel_tool_calls": parallel}

    def _choice(self, choice: Json) -> Json:
        if choice.get("type") != "allowed_tools":
            return _named(choice)
        allowed = choice.get("allowed_tools", choice)
        tools = allowed.get("tools") if isinstance(allowed, dict) else None
        if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
            raise Refusal(400, "allowed_tools needs a list of tools", "invalid_value", "tool_choice")
        own = [tool for tool in tools if f"tools.{tool.get('type')}" not in self.left_out] or tools
        return {"type": "allowed_tools", "mode": allowed.get("mode", "auto"), "tools": list(map(_named, own))}


def cannot_force(kind: object) -> Refusal:
    return unsupported("tool_choice", f"only the client's own tools can be called, not {kind}")


def _named(choice: Json) -> Json:
    kind = choice.get("type", "function")
    if kind not in ("function", "custom"):
        raise cannot_force(kind)
    about = choice.get(kind, choice)
    if not isinstance(about, dict) or not isinstance(about.get("name"), str):
        raise Refusal(400, "tool_choice must name a tool", "invalid_value", "tool_choice")
    return {"type": "function", "name": ClientTool(about["name"], about.get("namespace")).for_model}


def _custom(tool: Json) -> Json:
    """Describe a custom tool as a function.

    A custom tool's grammar is shown to the model, but not enforced.
    """
    form, description = tool.get("format"), tool.get("description") or ""
    grammar = form.get("grammar", form) if isinstance(form, dict) else None
    if isinstance(grammar, dict) and grammar.get("definition"):
        description = (
            f"{description}\n\nThe input's grammar ({grammar.get('syntax')}):\n{grammar['definition']}"
        )
    return {"name": tool["name"], "description": description, "parameters": _ONE_STRING}


def custom_input(arguments: str) -> str:
    """Return the string that a custom tool was called with. That of a call that was cut short is empty."""
    try:
        return str(json.loads(arguments)["input"])
    except (ValueError, KeyError, TypeError, RecursionError):
        return ""
