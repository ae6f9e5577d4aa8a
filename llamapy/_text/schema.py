"""JSON Schemas, from users' dicts, classes and functions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from .._errors import GrammarError
from .._plain import plain, strict_json

MAX_SCHEMA = 2**20  # characters

Schema = Mapping[str, Any] | type

_ONE_SCHEMA = ("items", "additionalProperties")
_LISTS = ("anyOf", "allOf", "oneOf", "prefixItems")
_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_COMBINING = ("$ref", "anyOf", "allOf", "oneOf")

# llguidance's own formats allow the year 0, February 29 in any year, and second 60, which parsers refuse.
_BY_FOUR = "(0[48]|[2468][048]|[13579][26])"
_YEAR = "([0-9]{3}[1-9]|[0-9]{2}[1-9]0|[0-9][1-9]00|[1-9]000)"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_DAY}|([0-9]{{2}}{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](\.[0-9]{{1,6}})?(Z|[+-]{_MINUTE})"
_FORMATS = {"date": f"^{_DATE}$", "time": f"^{_TIME}$", "date-time": f"^{_DATE}T{_TIME}$"}


@functools.lru_cache(maxsize=128)
def _adapter(source: Any) -> Any:
    import pydantic  # slow to import, and most programs never need it

    return pydantic.TypeAdapter(source)


def schema_of(source: Callable[..., Any]) -> dict[str, Any]:
    """The schema of a class, or of a function's parameters. Raises `TypeError`."""
    from pydantic import PydanticUserError
    from pydantic.json_schema import GenerateJsonSchema

    class Untitled(GenerateJsonSchema):
        def field_title_should_be_set(self, schema: Any) -> bool:
            return False  # titles only repeat the names, and cost tokens in a prompt

    try:
        return dict(_adapter(source).json_schema(schema_generator=Untitled))
    except (PydanticUserError, NameError) as error:
        raise TypeError(f"cannot make a JSON Schema of {source!r}: {error}") from None


def resolve(schema: Schema) -> tuple[dict[str, Any], Callable[[str], Any]]:
    """The JSON Schema, and the function that parses a reply to it. Raises `GrammarError` and `TypeError`."""
    if isinstance(schema, type):
        return checked(schema_of(schema)), _adapter(schema).validate_json
    return checked(schema), strict_json.decode


def checked(schema: Mapping[str, Any]) -> dict[str, Any]:
    """A copy that allows no invented keys and no impossible dates. Raises `GrammarError`."""
    try:
        copy: dict[str, Any] = plain("the schema", schema, MAX_SCHEMA)
    except ValueError as error:
        raise GrammarError(str(error)) from None
    copy.pop("x-guidance", None)  # it could tell the compiler to skip keywords
    closing = not _combines(copy)
    for node in list(_subschemas(copy)):
        if closing:
            _close(node)
        if pattern := _FORMATS.get(str(node.get("format"))):
            node["allOf"] = [{"pattern": pattern}, *node.get("allOf", ())]
    return copy


def _combines(node: Any) -> bool:
    """Whether one object may be described by several schemas, whose keys add up."""
    if isinstance(node, list):
        return any(map(_combines, node))
    if not isinstance(node, dict):
        return False
    mixed = any(key in node for key in _COMBINING) and ("properties" in node or "required" in node)
    return "allOf" in node or mixed or any(map(_combines, node.values()))


def _subschemas(node: Any) -> Iterator[dict[str, Any]]:
    if isinstance(node, dict):
        yield node
        children = [node.get(key) for key in _ONE_SCHEMA]
        children += [child for key in _LISTS if isinstance(node.get(key), list) for child in node[key]]
        children += [
            child for key in _MAPS if isinstance(node.get(key), dict) for child in node[key].values()
        ]
        for child in children:
            yield from _subschemas(child)


def _close(node: dict[str, Any]) -> None:
    keys, required = node.get("properties"), node.get("required", [])
    listed = (
        isinstance(keys, dict) and isinstance(required, list) and all(str(key) in keys for key in required)
    )
    if keys and listed and "minProperties" not in node:
        node.setdefault("additionalProperties", False)
