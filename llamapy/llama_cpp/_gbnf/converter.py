"""A JSON Schema, as GBNF."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from .patterns import pattern_rule
from .rules import (
    INVALID_RULE_CHARS_RE,
    PRIMITIVE_RULES,
    RESERVED_NAMES,
    SPACE_RULE,
    STRING_FORMAT_RULES,
    quoted,
)

__all__ = ["SchemaConverter", "json_schema_to_gbnf"]

Schema = dict[str, Any]
_BUILT_IN = PRIMITIVE_RULES | STRING_FORMAT_RULES
_COMMA = '"," space'


def json_schema_to_gbnf(schema: str, prop_order: list[str] | None = None) -> str:
    """Convert a schema's JSON. Properties that `prop_order` names come first."""
    order = {name: index for index, name in enumerate(prop_order or ())}
    converter = SchemaConverter(prop_order=order, allow_fetch=False, dotall=False, raw_pattern=False)
    converter.visit(converter.resolve_refs(json.loads(schema), ""), "")
    return converter.format_grammar()


class SchemaConverter:
    """Collects the rules of one or more schemas. It leaves out the bounds of numbers, and fetches nothing."""

    def __init__(
        self, *, prop_order: Mapping[str, int], allow_fetch: bool, dotall: bool, raw_pattern: bool
    ) -> None:
        self._order, self._dotall, self._raw_pattern = prop_order, dotall, raw_pattern
        self._rules = {"space": SPACE_RULE}
        self._document: Schema = {}
        self._names_of_refs: dict[str, str] = {}

    def resolve_refs(self, schema: Schema, url: str) -> Schema:
        """Make `schema` the document in which the next visits look up a `$ref`."""
        self._document, self._names_of_refs = schema, {}
        return schema

    def visit(self, schema: Schema, name: str) -> str:
        """Add a schema's rule, and return its name: `name` if that is free, or "root" for an empty one."""
        self._document = self._document or schema
        rule = self._reserve(name) if name else "root"
        self._rules[rule] = self._body(schema, rule)
        return rule

    def format_grammar(self) -> str:
        return "\n".join(f"{name} ::= {body}" for name, body in sorted(self._rules.items()))

    def not_literal(self, literal: str, dotall: bool = True, maybe_escaped_underscores: bool = False) -> str:
        """Return an expression for a start of `literal` that does not go on to its end."""
        if not literal:
            raise ValueError("the literal is empty")
        expression = ""
        for character in reversed(literal):
            other, same = rf"[^\U{ord(character):08X}]", quoted(character)
            if maybe_escaped_underscores and character == "_":
                other, same = r'[^_\\] | "\\" [^_]', r'"\\"? "_"'
            expression = f"({other} | {same} {expression}?)" if expression else f"({other})"
        return expression

    def _reserve(self, wish: str) -> str:
        name = stem = INVALID_RULE_CHARS_RE.sub("-", wish).strip("-") or "rule"
        while name in self._rules or name in RESERVED_NAMES:
            name = f"{stem}-{len(self._rules)}" if name == stem else f"{name}-"
        self._rules[name] = ""
        return name

    def _built_in(self, name: str) -> str:
        if name not in self._rules:
            self._rules[name] = _BUILT_IN[name].content
            for each in _BUILT_IN[name].deps:
                self._built_in(each)
        return name

    def _target(self, schema: Schema) -> Schema:
        if (ref := schema.get("$ref")) is None:
            return schema
        if not ref.startswith("#"):
            raise ValueError(f"the $ref {ref!r} is outside the schema")
        found: Any = self._document
        try:
            for key in unquote(ref).split("/")[1:]:
                found = found[
                    int(key) if isinstance(found, list) else key.replace("~1", "/").replace("~0", "~")
                ]
        except (LookupError, TypeError, ValueError):
            raise ValueError(f"the $ref {ref!r} points to nothing") from None
        return dict(found)

    def _body(self, schema: Schema | bool, name: str) -> str:
        if isinstance(schema, bool):
            return self._built_in("value")
        if ref := schema.get("$ref"):
            if ref not in self._names_of_refs:  # named before it is visited, since it may hold itself
                rule = self._names_of_refs[ref] = self._reserve(ref.rpartition("/")[2])
                self._rules[rule] = self._body(self._target(schema), rule)
            return self._names_of_refs[ref]
        if "const" in schema or "enum" in schema:
            values = [schema["const"]] if "const" in schema else schema["enum"]
            return f"({' | '.join(quoted(json.dumps(each, ensure_ascii=False)) for each in values)}) space"
        if options := _alternatives(schema):
            return " | ".join(self.visit(each, f"{name}-{index}") for index, each in enumerate(options))
        if "allOf" in schema:
            return self._body(_merged([schema, *map(self._target, schema["allOf"])]), name)
        return self._typed(schema, name)

    def _typed(self, schema: Schema, name: str) -> str:
        kind = schema.get("type")
        if kind in ("object", None) and schema.keys() & {"properties", "additionalProperties"}:
            return self._object(schema, name)
        if kind == "array" or (kind is None and schema.keys() & {"items", "prefixItems"}):
            return self._array(schema, name)
        if kind == "string" or (kind is None and "pattern" in schema):
            return self._string(schema)
        if kind not in (None, "null", "boolean", "integer", "number", "object"):
            raise ValueError(f"{kind!r} is not a type of JSON Schema")
        return self._built_in(kind or "value")

    def _string(self, schema: Schema) -> str:
        if "pattern" in schema:
            text = pattern_rule(schema["pattern"], self._dotall, self._raw_pattern)
            return text if self._raw_pattern else rf'"\"" {text} "\"" space'
        if (form := schema.get("format", "")).startswith("uuid"):
            return self._built_in("uuid")
        if f"{form}-string" in _BUILT_IN:
            return self._built_in(f"{form}-string")
        count = _count(schema.get("minLength", 0), schema.get("maxLength"))
        return rf'"\"" {self._built_in("char")}{count} "\"" space'

    def _array(self, schema: Schema, name: str) -> str:
        items: Any = schema.get("prefixItems", schema.get("items", {}))
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        if isinstance(items, list):
            inside = f" {_COMMA} ".join(self.visit(each, f"{name}-item") for each in items)
        elif most == 0:
            inside = ""
        else:
            item = self.visit(items, f"{name}-item")
            further = f"({_COMMA} {item}){_count(max(least - 1, 0), most and most - 1)}" if most != 1 else ""
            inside = f"({item} {further}){'' if least else '?'}"
        return f'"[" space {inside} "]" space'

    def _object(self, schema: Schema, name: str) -> str:
        """Required properties come first. Others than those named are allowed only if the schema says so."""
        properties, required = schema.get("properties", {}), set(schema.get("required", ()))
        members = {
            key: f'{quoted(json.dumps(key, ensure_ascii=False))} space ":" space '
            + self.visit(properties[key], f"{name}-{key}")
            for key in sorted(properties, key=lambda key: self._order.get(key, len(self._order)))
        }
        optional = [member for key, member in members.items() if key not in required]
        if schema.get("additionalProperties", False) is not False:
            value = self.visit(schema["additionalProperties"], f"{name}-value")
            extra = f'{self._built_in("string")} ":" space {value}'
            optional.append(f"{extra} ({_COMMA} {extra})*")
        inside = f" {_COMMA} ".join(member for key, member in members.items() if key in required)
        if optional:
            rest = self._some_of(optional, name)
            inside = f"{inside} ({_COMMA} {rest})?" if inside else f"{rest}?"
        return f'"{{" space {inside} "}}" space'

    def _some_of(self, members: list[str], name: str) -> str:
        """Add a rule for one or more of these members, in their order."""
        rest = ""
        for member in reversed(members):
            rule = self._reserve(f"{name}-rest")
            self._rules[rule] = f"{member} ({_COMMA} {rest})? | {rest}" if rest else member
            rest = rule
        return rest


def _alternatives(schema: Schema) -> list[Schema]:
    if isinstance(kinds := schema.get("type"), list):
        return [schema | {"type": kind} for kind in kinds]
    return list(schema.get("anyOf") or schema.get("oneOf") or ())


def _merged(parts: list[Schema]) -> Schema:
    merged = {key: value for part in parts for key, value in part.items() if key != "allOf"}
    if "properties" in merged:
        merged["properties"] = {
            key: each for part in parts for key, each in part.get("properties", {}).items()
        }
        merged["required"] = [key for part in parts for key in part.get("required", ())]
    return merged


def _count(least: int, most: int | None) -> str:
    return f"{{{least},{'' if most is None else most}}}"
