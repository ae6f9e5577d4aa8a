"""Walks a JSON Schema, and resolves its references and types."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from .. import graphs

Json = dict[str, Any]
Path = tuple[str, ...]

DEFINITIONS = ("$defs", "definitions")
_ONE_SCHEMA = ("items", "additionalProperties", "propertyNames")
_LISTS = ("anyOf", "allOf", "oneOf", "prefixItems")
_MAPS = ("properties", "patternProperties", *DEFINITIONS)
_ANY_TYPE = ["string", "number", "boolean", "null", "array", "object"]
_TYPE_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_TYPE_NAMES |= {list: "array", dict: "object"}
HOLDERS = (*_ONE_SCHEMA, *_LISTS, *_MAPS)


def children(node: Json) -> Iterator[tuple[Path, Json]]:
    """Yield the schemas directly inside one, each with the keys that lead to it."""
    found: list[tuple[Path, Any]] = [((key,), node.get(key)) for key in _ONE_SCHEMA]
    for key in _LISTS:
        if isinstance(node.get(key), list):
            found += [((key, str(index)), child) for index, child in enumerate(node[key])]
    for key in _MAPS:
        if isinstance(node.get(key), dict):
            found += [((key, name), child) for name, child in node[key].items()]
    return ((path, child) for path, child in found if isinstance(child, dict))


def walk(node: Json, path: Path = ()) -> Iterator[tuple[Path, Json]]:
    """Yield a schema, and all those inside it. It does not follow references."""
    yield path, node
    for keys, child in children(node):
        yield from walk(child, path + keys)


def target(root: Json, reference: object) -> Any:
    """Return what a reference such as "#/$defs/a" leads to, or None."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    found: Any = root
    for part in unquote(reference).split("/")[1:]:
        key = part.replace("~1", "/").replace("~0", "~")
        if isinstance(found, list):
            found = {str(index): item for index, item in enumerate(found)}
        found = found.get(key) if isinstance(found, dict) else None
    return found


def resolved(root: Json, node: Any) -> Json:
    """Return the schema at the end of any chain of references, or an empty one."""
    seen = set()
    while isinstance(node, dict) and "$ref" in node and id(node) not in seen:
        seen.add(id(node))
        node = target(root, node["$ref"])
    return node if isinstance(node, dict) else {}


def member(root: Json, schema: Json, key: str) -> Any:
    """Return the schema of one key's value, in the object that `schema` describes."""
    node = resolved(root, schema)
    properties = node.get("properties")
    if isinstance(properties, dict) and key in properties:
        return properties[key]
    return node.get("additionalProperties") or True


def type_of(value: Any) -> str:
    return _TYPE_NAMES[type(value)]


def by_type(root: Json, schema: Any) -> list[Json]:
    """Return schemas of one type each, which together allow what this one does."""
    found: list[Json] = []
    to_visit: list[tuple[Any, Json]] = [(schema, {})]  # each with the keywords of those around it
    seen = set()
    while to_visit:
        given, around = to_visit.pop()
        if given is False or (isinstance(given, dict) and id(given) in seen):
            continue
        seen.add(id(given))
        node = around | (given if isinstance(given, dict) else {})
        inner = _pop_alternatives(root, node)
        to_visit += [(each, node) for each in reversed(inner or [])]
        if inner is None:
            found += _typed(node)
    return found


def _pop_alternatives(root: Json, node: Json) -> list[Any] | None:
    if "$ref" in node:
        return [target(root, node.pop("$ref"))]
    for key in ("anyOf", "oneOf", "allOf"):
        if isinstance(node.get(key), list) and (key != "allOf" or len(node[key]) == 1):
            return list(node.pop(key))
    return None


def _typed(node: Json) -> list[Json]:
    values = [node["const"]] if "const" in node else node.get("enum")
    if isinstance(values, list):
        return [{"type": type_of(value), "const": value} for value in values]
    implied = ["object"] if "properties" in node else ["array"] if "items" in node else _ANY_TYPE
    types = node.get("type", implied)
    return [node | {"type": str(each)} for each in (types if isinstance(types, list) else [types])]


def check_references(root: Json) -> None:
    """Refuse chains of references that llguidance's compiler would not survive. Raises `GrammarError`."""
    nodes = {id(node): node for _, node in walk(root)}
    edges = {}
    for key, node in nodes.items():
        inside = [child for path, child in children(node) if path[0] not in DEFINITIONS]
        used = map(id, [*inside, target(root, node.get("$ref"))])
        edges[key] = [each for each in used if each in nodes]
    graphs.check_chains("schema", edges, dict.fromkeys(nodes, 1))


def field_name(path: Path) -> str:
    """Name a place as a user would: "Pet.tags" for $defs/Pet/properties/tags/items."""
    names, keys = [], iter(path)
    for key in keys:
        if key in _MAPS:
            names.append(next(keys))
    return ".".join(names)
