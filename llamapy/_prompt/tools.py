"""Tool definitions."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from .._grammar.schemas.schema import MAX_SCHEMA
from .._util.plain_data import plain

Tool = Mapping[str, Any] | Callable[..., Any]

MAX_TOOLS = 4096

_SCHEMA_KEYS = ("inputSchema", "input_schema")  # MCP's and Anthropic's
_NOT_FOR_MODELS = {"outputSchema", "annotations", "icons", "execution", "_meta", "meta", "cache_control"}


def definitions(tools: Iterable[Tool]) -> list[dict[str, Any]]:
    """Put tools into OpenAI's form. Raises `TypeError` and `ValueError`."""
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
            return {"type": "function", **tool, "function": _function(tool["function"])}
        return {"type": "function", "function": _function({key: tool[key] for key in tool if key != "type"})}
    if not callable(tool):
        raise TypeError(f"a tool must be a definition or a function, not {type(tool).__name__}")
    return {"type": "function", "function": _described(tool)}


def _function(given: Mapping[str, Any]) -> dict[str, Any]:
    """Give a function a description and properties, since many templates fail without them."""
    function = {
        key: value for key, value in given.items() if value is not None and key not in _NOT_FOR_MODELS
    }
    for key in _SCHEMA_KEYS:
        if key in function:
            function["parameters"] = function.pop(key)
    function.setdefault("description", "")
    parameters = function.setdefault("parameters", {})
    if not isinstance(parameters, Mapping):
        raise TypeError(f"the parameters of the tool {function.get('name')} must be a JSON Schema object")
    if not parameters.keys() - {"type", "required"}:
        function["parameters"] = {"type": "object", **parameters, "properties": {}}
    return function


def _described(function: Callable[..., Any]) -> dict[str, Any]:
    """Move the descriptions of the parameters from the docstring to the schema."""
    import docstring_parser

    from .._grammar.schemas import type_schema

    name, parameters = getattr(function, "__name__", None), type_schema.schema_of(function, strict=False)
    if parameters.get("type") != "object":
        raise TypeError(f"every parameter of the tool {name} must be one that can be passed by name")
    description = inspect.cleandoc(function.__doc__ or "")
    docstring = docstring_parser.parse(description)
    properties = parameters.get("properties", {})
    described = [each for each in docstring.params if each.arg_name in properties and each.description]
    for each in described:
        properties[each.arg_name].setdefault("description", " ".join(str(each.description).split()))
    if described:
        description = (docstring.description or "").strip()
        if docstring.returns and docstring.returns.description:
            description += f"\n\nReturns: {docstring.returns.description}"
    return {"name": name, "description": description, "parameters": parameters}
