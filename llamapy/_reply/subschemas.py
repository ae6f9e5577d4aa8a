"""Finding one's way in a JSON Schema."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from . import graphs

Json = dict[str, Any]
Path = tuple[str, ...]

DEFINITIONS = ("$defs", "definitions")
_ONE_SCHEMA = ("items", "additionalProperties", "propertyNames")
_LISTS = ("anyOf", "allOf", "oneOf", "prefixItems")
_MAPS = ("properties", "patternProperties", *DEFINITIONS)
HOLDERS = (*_ONE_SCHEMA, *_LISTS, *_MAPS)


def children(node: Json) -> Iterator[tuple[Path, Json]]:
    """The schemas directly inside one, each with the keys that lead to it."""
    found: list[tuple[Path, Any]] = [((key,), node.get(key)) for key in _ONE_SCHEMA]
    for key in _LISTS:
        if isinstance(node.get(key), list):
            found += [((key, str(index)), child) for index, child in enumerate(node[key])]
    for key in _MAPS:
        if isinstance(node.get(key), dict):
            found += [((key, name), child) for name, child in node[key].items()]
    return ((path, child) for path, child in found if isinstance(child, dict))


def walk(node: Json, path: Path = ()) -> Iterator[tuple[Path, Json]]:
    """A schema, and all those inside it. It does not follow references."""
    yield path, node
    for keys, child in children(node):
        yield from walk(child, path + keys)


def target(root: Json, reference: object) -> Any:
    """What a reference such as "#/$defs/a" leads to, or None."""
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
    """The schema at the end of any chain of references, or an empty one."""
    seen = set()
    while isinstance(node, dict) and "$ref" in node and id(node) not in seen:
        seen.add(id(node))
        node = target(root, node["$ref"])
    return node if isinstance(node, dict) else {}


def check_references(root: Json) -> None:
    """Raises `GrammarError` for chains of references that llguidance's compiler would not survive."""
    nodes = {id(node): node for _, node in walk(root)}
    edges = {}
    for key, node in nodes.items():
        inside = [child for path, child in children(node) if path[0] not in DEFINITIONS]
        used = map(id, [*inside, target(root, node.get("$ref"))])
        edges[key] = [each for each in used if each in nodes]
    graphs.check_chains("schema", edges, dict.fromkeys(nodes, 1))


def field_name(path: Path) -> str:
    """As a user would name the place: "Pet.tags" for $defs/Pet/properties/tags/items."""
    names, keys = [], iter(path)
    for key in keys:
        if key in _MAPS:
            names.append(next(keys))
    return ".".join(names)
