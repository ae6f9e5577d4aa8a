"""Rules for the JSON that fits a schema.

llguidance compiles schemas itself, but holds keys to the schema's order, so a model that writes an optional
key early loses those that it has passed. Objects that have such keys get rules of ours, down to the values.
"""

from __future__ import annotations

import copy
import json
from typing import Any

from ..._util.errors import GrammarError
from ..constraint import compile_error
from ..rules import Rules, quoted
from . import subschemas
from .subschemas import DEFINITIONS, Json

MAX_REORDERED = 64  # optional keys of one object: the bits of a rule's parameter

_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"}
_ANNOTATIONS |= {"$schema", "$comment", *DEFINITIONS}
# One spelling for each value of a reply to a schema, so that all but the values' own tokens can be forced.
_FIXED_SPACING = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}


def json_rule(rules: Rules, schema: Json) -> str:
    """Add the rules for an enforceable schema, and return the name of the first."""
    nodes = [node for _, node in subschemas.walk(schema)]
    if any(map(_could_lose_keys, nodes)) and not any("$id" in node for node in nodes[1:]):
        return JsonRuleWriter(rules, schema).rule(schema)
    return rules.add(compiled(schema))


def blame(schema: Json) -> str | None:
    """Return the first field that llguidance refuses even by itself, and why."""
    for path, node in subschemas.walk(schema):
        alone = {
            key: value for key, value in node.items() if key not in (*subschemas.HOLDERS, "$ref", "required")
        }
        name = subschemas.field_name(path)
        if name and (reason := compile_error(f"start: {compiled(alone)}")):
            return f"the field {name} cannot be enforced: {reason}"
    return None


def compiled(schema: Json, spacing: Json = _FIXED_SPACING) -> str:
    """Return a rule that llguidance makes itself."""
    try:
        return "%json " + json.dumps({**schema, "x-guidance": spacing}, allow_nan=False)
    except ValueError as error:
        raise GrammarError(f"the schema is not JSON: {error}") from None


def _keywords(node: Json) -> set[str]:
    return node.keys() - _ANNOTATIONS


def is_plain_object(node: Json) -> bool:
    properties, required = node.get("properties"), node.get("required", [])
    return (
        node.get("type") == "object"
        and _keywords(node) <= {"type", "properties", "required", "additionalProperties"}
        and node.get("additionalProperties") is False
        and isinstance(properties, dict)
        and isinstance(required, list)
        and all(isinstance(key, str) and key in properties for key in required)
        and len(properties.keys() - set(required)) <= MAX_REORDERED
    )


def _could_lose_keys(node: Json) -> bool:
    return is_plain_object(node) and not set(list(node["properties"])[:-1]) <= set(node.get("required", []))


def _is_plain_array(node: Json) -> bool:
    least, most = node.get("minItems", 0), node.get("maxItems", 2**31)
    return (
        node.get("type") == "array"
        and _keywords(node) <= {"type", "items", "minItems", "maxItems"}
        and isinstance(node.get("items"), dict)
        and type(least) is type(most) is int
        and 0 <= least <= most > 0
    )


def is_impossible(node: Any) -> bool:
    return node is False or (isinstance(node, dict) and node.get("enum") == [])


class JsonRuleWriter:
    _spacing: Json = _FIXED_SPACING
    _comma = quoted(", ")
    _gap = ""  # inside brackets

    def __init__(self, rules: Rules, root: Json) -> None:
        self._rules, self._root = rules, root
        self._names: dict[int, str] = {}
        self._to_define: list[Json] = []

    def rule(self, schema: Json) -> str:
        first = self._name(schema)
        self._define_all()
        return first

    def _define_all(self) -> None:
        while self._to_define:  # not by recursion, since references can lead a long way
            node = self._to_define.pop()
            self._rules.define(self._names[id(node)], self._body(node))

    def _name(self, node: Any) -> str:
        if not isinstance(node, dict):
            return self._rules.add(compiled({"allOf": [node]}))
        if id(node) not in self._names:
            self._names[id(node)] = self._rules.name()
            self._to_define.append(node)
        return self._names[id(node)]

    def _body(self, node: Json) -> str:
        referred = subschemas.target(self._root, node.get("$ref"))
        if _keywords(node) == {"$ref"} and referred is not None:
            return self._name(referred)
        if _keywords(node) == {"anyOf"} and isinstance(node["anyOf"], list):
            possible = [member for member in node["anyOf"] if not is_impossible(member)]
            if possible:
                return " | ".join(map(self._name, possible))
        if is_plain_object(node):
            return self._object(node)
        if _is_plain_array(node):
            return self._array(node)
        return self._leaf(node)

    def _leaf(self, node: Json) -> str:
        return self._rules.add(compiled(self._standing_alone(node), self._spacing))

    def _standing_alone(self, node: Json) -> Json:
        """Return a part of the schema, with whatever it refers to."""
        alone = {key: node[key] for key in node if key not in _ANNOTATIONS}
        if not any("$ref" in each for _, each in subschemas.walk(alone)):
            return alone
        whole: Json = copy.deepcopy(alone)
        whole["$defs"] = {"root": copy.deepcopy({k: v for k, v in self._root.items() if k != "$id"})}
        for _, each in subschemas.walk(whole):
            if str(each.get("$ref")).startswith("#"):
                each["$ref"] = "#/$defs/root" + each["$ref"][1:]
        return whole

    def _array(self, node: Json) -> str:
        item, least, most = self._name(node["items"]), node.get("minItems", 0), node.get("maxItems")
        more = (
            "" if most == 1 else f"({self._comma} {item}){{{max(0, least - 1)},{most - 1 if most else ''}}}"
        )
        return f'"[" {self._gap} ({item} {more} {self._gap}){"" if least else "?"} "]"'

    def _object(self, node: Json) -> str:
        """Write the rule for an object.

        Required keys keep their order. An optional one may come in its own place, or in any later one.

        There is a rule for each count of required keys written. Its parameter has a bit for each optional
        one.
        """
        required = set(node.get("required", []))
        if all(key in required or is_impossible(value) for key, value in node["properties"].items()):
            keys = [key for key in node["properties"] if key in required]
            labels = [quoted(json.dumps(key, ensure_ascii=False) + ": ") for key in keys]
            members = [
                f"{label} {self._name(node['properties'][key])}"
                for label, key in zip(labels, keys, strict=True)
            ]
            return '"{" ' + ' ", " '.join(members) + ' "}"'
        stages = [self._rules.name() for _ in range(len(required) + 1)]
        first: list[str] = [] if required else ['"}"']
        later: list[list[str]] = [[] for _ in stages]
        later[-1].append('"}"')
        stage = bit = 0
        for key, value in node["properties"].items():
            if key not in required and is_impossible(value):
                continue
            label, rule = json.dumps(key, ensure_ascii=False) + ": ", self._name(value)
            opening, following = f"{quoted(label)} {rule}", f"{quoted(', ' + label)} {rule}"
            if key in required:
                first += [f"{opening} {stages[1]}::0x0"] if stage == 0 else []
                later[stage].append(f"{following} {stages[stage + 1]}::_")
                stage += 1
                continue
            first += [f"{opening} {stages[0]}::{1 << bit:#x}"] if stage == 0 else []
            for each in range(stage, len(stages)):
                later[each].append(f"{following} {stages[each]}::set_bit({bit}) %if bit_clear({bit})")
            bit += 1
        for name, alternatives in zip(stages, later, strict=True):
            # llguidance refuses a rule that does not use its parameter.
            conditional = [each if "::" in each else f"{each} %if true" for each in alternatives]
            self._rules.define(f"{name}::_", "\n  | ".join(conditional))
        return f'"{{" ({" | ".join(first)})'
