"""Rewrites a JSON Schema into one that llguidance can enforce, and that allows no invented keys."""

from __future__ import annotations

import math
from typing import Any

from ..._util.errors import GrammarError
from . import string_formats, subschemas
from .subschemas import Json

MAX_OPTIONAL = 2000  # properties of one object. Compiling them takes quadratic time.

_LARGEST = 2**63 - 1024  # llguidance holds a bound in a float, and then in an int64
_SMALLEST = 1e-20  # it spells out a bound's zeros


def rewrite(root: Json, typed: bool) -> bool:
    """Change a schema in place, and return whether a reply that fits it may not fit the original.

    A `typed` schema's replies are validated anyway, so its unknown formats are dropped rather than refused.
    """
    root.pop("x-guidance", None)  # it could tell the compiler to skip keywords
    subschemas.check_references(root)
    combined = _combined(root)
    relaxed = False
    for path, node in list(subschemas.walk(root)):
        _require_tag(root, node)
        relaxed |= _relax_one_of(root, node)
        relaxed |= _list_property_names(root, node)
        relaxed |= bool(node.pop("uniqueItems", False))
        _narrow_bounds(node)
        _spell_out_format(node, typed)
        _check_optional(node, path)
        if id(node) not in combined:
            _close(node)
    return relaxed


def _combined(root: Json) -> set[int]:
    """Return the ids of the schemas that may share an object with another, so that their keys add up."""

    def combines(node: Json) -> bool:
        n_parts = len(_list(node.get("allOf"))) + sum(key in node for key in ("$ref", "anyOf", "oneOf"))
        return n_parts + any(key in node for key in ("properties", "required", "items")) > 1

    found: set[int] = set()
    to_visit = [node for _, node in subschemas.walk(root) if combines(node)]
    while to_visit:
        node = to_visit.pop()
        if isinstance(node, dict) and id(node) not in found:
            found.add(id(node))
            to_visit.append(subschemas.target(root, node.get("$ref")))
            to_visit += [
                child for path, child in subschemas.children(node) if path[0] not in subschemas.DEFINITIONS
            ]
    return found


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _dict(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def _close(node: Json) -> None:
    keys = _dict(node.get("properties"))
    all_listed = all(str(key) in keys for key in _list(node.get("required")))
    if keys and all_listed and "minProperties" not in node:
        node.setdefault("additionalProperties", False)


def _require_tag(root: Json, node: Json) -> None:
    """Require a union's tag in each member.

    A tag that has a default is optional in its class's schema, but a union cannot do without it.
    """
    tag = _dict(node.pop("discriminator", None)).get("propertyName")
    if not isinstance(tag, str):
        return
    to_visit, seen = [node], set()
    while to_visit:
        member = subschemas.resolved(root, to_visit.pop())
        if id(member) in seen:
            continue
        seen.add(id(member))
        to_visit += _list(member.get("oneOf")) + _list(member.get("anyOf"))
        required = _list(member.get("required"))
        if tag in _dict(member.get("properties")) and tag not in required:
            member["required"] = [tag, *required]


def _relax_one_of(root: Json, node: Json) -> bool:
    """Turn a `oneOf` of objects into `anyOf`.

    llguidance can seldom prove that objects exclude each other, and a reply seldom fits two.
    """
    members = [subschemas.resolved(root, member) for member in _list(node.get("oneOf"))]
    objects = [
        each for each in members if each.get("type") == "object" or each.keys() & {"properties", "oneOf"}
    ]
    if len(objects) < 2 or "anyOf" in node:
        return False
    node["anyOf"] = node.pop("oneOf")
    return True


def _list_property_names(root: Json, node: Json) -> bool:
    if "propertyNames" not in node:
        return False
    names = subschemas.resolved(root, node.pop("propertyNames"))
    values = node.get("additionalProperties", True)
    pattern = names.get("pattern") or _format_pattern(names)
    listed = [names["const"]] if "const" in names else _list(names.get("enum"))
    if node.keys() & {"properties", "patternProperties"}:
        return True
    if listed:
        node.update(properties=dict.fromkeys(map(str, listed), values), additionalProperties=False)
    elif isinstance(pattern, str):
        node.update(patternProperties={pattern: values}, additionalProperties=False)
    return True


def _narrow_bounds(node: Json) -> None:
    """Move each bound inwards, to the nearest that llguidance holds exactly."""
    for keyword, inwards in (
        ("minimum", 1),
        ("exclusiveMinimum", 1),
        ("maximum", -1),
        ("exclusiveMaximum", -1),
    ):
        bound = node.get(keyword)
        if isinstance(bound, bool) or not isinstance(bound, int | float):
            continue
        if bound * inwards < -_LARGEST:
            node[keyword] = -inwards * _LARGEST
        elif 0 < abs(bound) < _SMALLEST:
            node[keyword] = inwards * _SMALLEST if bound * inwards > 0 else 0
        elif abs(bound) <= _LARGEST and (int(float(bound)) - int(bound)) * inwards < 0:
            node[keyword] = int(math.nextafter(float(bound), inwards * math.inf))


def _format_pattern(node: Json) -> str | None:
    pattern = string_formats.PATTERNS.get(str(node.get("format")))
    return pattern and f"^{pattern}$"


def _spell_out_format(node: Json, typed: bool) -> None:
    if "format" not in node:
        return
    name, pattern = str(node["format"]), _format_pattern(node)
    if pattern and "pattern" in node:
        node["allOf"] = [{"pattern": pattern}, *_list(node.get("allOf"))]
    elif pattern:
        node["pattern"] = pattern
    if pattern or name in string_formats.DESCRIPTIVE or (typed and name not in string_formats.BUILT_IN):
        del node["format"]


def _check_optional(node: Json, path: subschemas.Path) -> None:
    count = len(_dict(node.get("properties"))) - len(_list(node.get("required")))
    if count > MAX_OPTIONAL:
        where = subschemas.field_name(path) or "the schema"
        raise GrammarError(f"{where} has {count:,} optional properties; the limit is {MAX_OPTIONAL:,}")
