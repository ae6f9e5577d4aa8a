"""Tool definitions."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from .._plain import plain
from .._reply.schema import MAX_SCHEMA

Tool = Mapping[str, Any] | Callable[..., Any]

MAX_TOOLS = 4096


def definitions(tools: Iterable[Tool]) -> list[dict[str, Any]]:
    """Tools in OpenAI's form. Raises `TypeError` and `ValueError`."""
    if isinstance(tools, str | Mapping):
        raise TypeError(f"tools must be a list, not {type(tools).__name__}")
    found: list[dict[str, Any]] = plain("tools", [_define(tool) for tool in tools], MAX_SCHEMA)
    if len(found) > MAX_TOOLS:
        raise ValueError(f"there are {len(found):,} tools; the limit is {MAX_TOOLS:,}")
    names = [tool["function"].get("name") for tool in found]
    for name in names:
        if not isinstance(name, str) or not re.fullmatch(r"[\w.-]+", name):
            raise ValueError(f"a tool needs a name of letters, digits, '_', '.' and '-', not {name!r}")
    if len(set(names)) < len(names):
        raise ValueError(f"two tools have the same name, among {names}")
    return found


def _define(tool: Tool) -> Mapping[str, Any]:
    if isinstance(tool, Mapping):
        if isinstance(tool.get("function"), Mapping):
            return {"type": "function"} | dict(tool)
        return {"type": "function", "function": {key: tool[key] for key in tool if key != "type"}}
    if not callable(tool):
        raise TypeError(f"a tool must be a definition or a function, not {type(tool).__name__}")
    from .._reply import type_schema

    name, parameters = getattr(tool, "__name__", None), type_schema.schema_of(tool, strict=False)
    if parameters.get("type") != "object":
        raise TypeError(f"every parameter of the tool {name} must be one that can be passed by name")
    description = inspect.cleandoc(tool.__doc__ or "")
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }
