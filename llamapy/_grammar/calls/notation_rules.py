"""Rules for a call's arguments: in any order, and in the model's own notation."""

from __future__ import annotations

import json
import re
from typing import Any

from ..form import OWN_KEY, Notation, Pairs, Tags, string_end
from ..rules import ANY_TEXT, GAP, WHITE_SPACE, Rules, quoted, regex
from ..schemas import string_formats, subschemas
from ..schemas.json_rules import MAX_REORDERED, JsonRuleWriter, is_impossible
from ..schemas.subschemas import Json
from ..symbols import SYMBOL
from .spacing import spaced

_ANYTHING: Json = {}
_FREE_KEY = r"/[\w.-]+/"
_WORDS = {True: '("true" | "True")', False: '("false" | "False")', None: '("null" | "None")'}
_COLON = f'{GAP} ":" {GAP}'
_ARRAY_KEYWORDS = {"prefixItems", "contains"}  # with these, an array is left to llguidance, as JSON


class NotationWriter(JsonRuleWriter):
    """Writes the rules for one tool's enforceable schema.

    What it has no rule for is written as JSON, which is always read.

    White space is free, except beside raw strings, where the template's own tells where a string ends.
    """

    _spacing = {"whitespace_pattern": WHITE_SPACE}
    _comma = f'{GAP} "," {GAP}'
    _gap = GAP

    def __init__(self, rules: Rules, root: Json, notation: Notation) -> None:
        super().__init__(rules, root)
        self._notation = notation
        self._tagged: dict[tuple[int, str], str] = {}  # rules for values in tags, by schema and closing tag

    def arguments(self, pairs: Pairs | None) -> str:
        if not pairs:
            return self.rule(self._root)
        first = self._pairs(subschemas.resolved(self._root, self._root), pairs)
        self._define_all()
        return first

    def _name(self, node: Any) -> str:
        return super()._name(_ANYTHING if node is True else node)

    def _body(self, node: Json) -> str:
        if self._notation.is_json:
            return super()._body(node)
        return " | ".join(map(self._value, subschemas.by_type(self._root, node))) or super()._body(node)

    def _value(self, node: Json) -> str:
        """Write the rule for a schema of one type."""
        if "const" in node:
            return self._constant(node["const"])
        if node["type"] == "string":
            return self._string(node)
        if node["type"] == "boolean":
            return f"{_WORDS[True]} | {_WORDS[False]}"
        if node["type"] == "null":
            return _WORDS[None]
        if self._notation.is_json:
            return super()._body(node)
        if node["type"] == "array" and not node.keys() & _ARRAY_KEYWORDS and node.get("maxItems") != 0:
            return self._array({"items": _ANYTHING} | node)
        if node["type"] == "object" and node.get("properties"):
            return self._object(node)
        if node["type"] == "object" and node.get("additionalProperties") is not False:
            key = self._rules.add(" | ".join([self._string({}), *([_FREE_KEY] * self._notation.bare_keys)]))
            pair = f"{key} {_COLON} {self._name(node.get('additionalProperties', True))}"
            return f'"{{" {GAP} ({pair} ({self._comma} {pair})* {GAP})? "}}"'
        return self._leaf(node)

    def _constant(self, value: Any) -> str:
        if isinstance(value, bool) or value is None:
            return _WORDS[value]
        if isinstance(value, list | dict):
            return self._leaf({"const": value})
        return " | ".join(map(self._rules.literal, self._spellings(value)))

    def _spellings(self, value: Any) -> list[str]:
        quote = self._notation.quote
        as_json = json.dumps(value, ensure_ascii=False)
        if not isinstance(value, str) or quote == '"' or (quote in value or (quote == "'" and "\\" in value)):
            return [as_json]
        return [quote + value + quote, as_json]

    def _string(self, node: Json) -> str:
        quote = self._notation.quote
        if quote == '"':
            return self._leaf({"type": "string"} | node)
        if quote != "'":
            return f"{self._rules.literal(quote)} {self._raw(node, quote, quote)}"
        limits = _limits(node)
        body = " & ".join([*limits, r"/[^'\\]*/"]) if limits else r"""/([^'\\]|\\[\\'"nrt])*/"""
        return self._rules.terminal(f""""'" ({body}) "'" """) + " | " + self._leaf({"type": "string"} | node)

    def _raw(self, node: Json, after: str, end: str) -> str:
        """Write the rule for a string with no escapes, and `after` it. Its reader stops at `end`."""
        if "const" in node:
            return self._rules.literal(node["const"] + after)
        limits = _limits(node)
        if not limits:
            return self._rules.up_to(end)
        text, *rest = self._rules.symbols.split(after)
        if not isinstance(text, str) or text.isspace():  # a token ends it
            return f"{self._rules.terminal(' & '.join(limits))} {self._rules.literal(after)}"
        excluded = f"~({ANY_TEXT} {quoted(text.lstrip())} {ANY_TEXT})"
        whole = self._rules.terminal(f"({' & '.join([*limits, excluded])}) {quoted(text)}")
        return f"{whole} {self._rules.literal(after[len(text) :]) if rest else ''}"

    def _object(self, node: Json) -> str:
        members = {}
        for key, value in _properties(node).items():
            spellings = [key] if self._notation.bare_keys and re.fullmatch(r"[^\s:,{}'\"]+", key) else []
            value = self._name(value)
            members[key] = [
                f"{self._rules.literal(each)} {_COLON} {value}" for each in spellings + self._spellings(key)
            ]
        return self._any_order(members, node, f'"{{" {GAP}', self._comma, f'{GAP} "}}"', f'"{{" {GAP} "}}"')

    def _pairs(self, node: Json, pairs: Pairs) -> str:
        """Add the rule for keys and values that are not one object.

        Each value's rule includes its terminator.
        """
        rules, literal = self._rules, self._rules.literal
        if pairs.strings == "raw":
            first, empty = literal(pairs.first), literal(pairs.empty)
            between, last = (literal(each.removeprefix(pairs.after)) for each in (pairs.between, pairs.last))
        else:
            # An unescaped string is known to end only by the character straight after its quote.
            before = GAP if pairs.strings == "quoted" else ""
            first, empty = f"{spaced(rules, pairs.first)} {GAP}", spaced(rules, pairs.empty)
            between, last = (
                f"{before} {spaced(rules, pairs.between)} {GAP}",
                f"{before} {spaced(rules, pairs.last)}",
            )
        if _properties(node) or node.get("additionalProperties") is False:
            members = {
                key: [f"{literal(key)} {value}" for value in self._pair_values(schema, pairs.for_key(key))]
                for key, schema in _properties(node).items()
            }
            return rules.add(self._any_order(members, node, first, between, last, empty))
        if OWN_KEY in pairs.last:  # no grammar can match each closing tag with a key that is free
            return rules.add(f"{first} {self._through(pairs.last.rpartition(OWN_KEY)[2])} | {empty}")
        values = self._pair_values(node.get("additionalProperties", True), pairs)
        pair = rules.add(" | ".join(f"{_FREE_KEY} {value}" for value in values))
        return rules.add(f"{first} {pair} ({between} {pair})* {last} | {empty}")

    def _pair_values(self, schema: Any, pairs: Pairs) -> list[str]:
        """Write the rules for what may follow a key: each lead, with the values that it can bring."""
        by_lead: dict[str, list[str]] = {}
        for node in subschemas.by_type(self._root, schema):
            lead = pairs.string_lead if node["type"] == "string" else pairs.lead
            if pairs.strings == "raw":
                rule = self._bare_value(node, pairs, pairs.after)
            elif pairs.strings == "unescaped" and node["type"] == "string":
                rule = self._unescaped(node, pairs)
            else:
                rule = f"({self._value(node)})"
            by_lead.setdefault(lead, []).append(rule)
        gap = "" if pairs.strings == "raw" else GAP
        return [
            f"{gap} {self._rules.literal(lead)} {gap} {self._rules.add(' | '.join(values))}"
            for lead, values in by_lead.items()
        ]

    def _bare_value(self, node: Json, pairs: Pairs, after: str) -> str:
        """Write the rule for a value of one type where strings have no quotes, and `after` it."""
        tags = {"object": pairs.members, "array": pairs.items}.get(node["type"])
        if node["type"] == "string":
            return self._bare_string(node, pairs, after)
        if tags and "const" not in node:
            return self._in_tags(node, pairs, tags, after)
        return f"({self._value(node)}) {self._rules.literal(after)}"

    def _bare_string(self, node: Json, pairs: Pairs, after: str) -> str:
        end, wrapper = string_end(after), pairs.wrapper
        if "const" in node:
            spellings = [pairs.escaped(node["const"])]
            spellings += [wrapper.opener + node["const"] + wrapper.closer] if wrapper else []
            return " | ".join(self._rules.literal(each + after) for each in spellings)
        if not wrapper:  # limits are for a string's own characters, and not for their escapes
            return self._raw({} if pairs.escapes else node, after, end)
        ending = self._rules.symbols.split(end)[0]
        if isinstance(ending, int):
            return self._rules.up_to(end)
        opener, body = quoted(wrapper.opener), " & ".join([ANY_TEXT, *_limits(node)])
        wrapped = f"{opener} ({body}) {quoted(wrapper.closer + after[: len(after) - len(end)] + ending)}"
        bare = f"(({body}) {quoted(ending)}) & ~({opener} {ANY_TEXT})"
        either = self._rules.shortest(self._rules.terminal(f"({wrapped}) | ({bare})"))
        return f"{either} {self._rules.literal(end[len(ending) :])}"

    def _in_tags(self, node: Json, pairs: Pairs, tags: Tags, after: str) -> str:
        """Write the rule for an object or a list whose parts have tags.

        One that its schema does not describe is left free.
        """
        rules, is_list = self._rules, node["type"] == "array"
        if not (node.get("items") if is_list else _properties(node)):
            return self._through(after)
        if is_list:
            item = rules.add(
                f"{self._tag(tags.opener)} {self._tagged_value(node['items'], pairs, tags.closer)}"
            )
            return f"{item}{'+' if node.get('minItems') else '*'} {self._tag(after)}"
        members = {
            key: [f"{self._tag(own.opener)} {self._tagged_value(schema, pairs, own.closer)}"]
            for key, schema in _properties(node).items()
            for own in [tags.for_key(key)]
        }
        return self._any_order(members, node, "", "", self._tag(after), self._tag(after))

    def _tag(self, text: str) -> str:
        """Write the rule for the text, with any white space before it."""
        return f"{GAP} {self._rules.literal(text.lstrip())}"

    def _through(self, after: str) -> str:
        """Write the rule for anything, with any of the markers that nested tags have, through `after`."""
        rules = self._rules
        if not SYMBOL.search(after):
            return rules.up_to(string_end(after))
        marker = rules.add(" | ".join(map(rules.literal, sorted(set(SYMBOL.findall(after))))))
        return f"({ANY_TEXT} | {marker})* {rules.literal(string_end(after))}"

    def _tagged_value(self, schema: Any, pairs: Pairs, closer: str) -> str:
        key = id(schema), closer
        if key not in self._tagged:  # it is named first, since a schema can hold itself
            self._tagged[key] = self._rules.name()
            nodes = subschemas.by_type(self._root, schema)
            self._rules.define(
                self._tagged[key], " | ".join(self._bare_value(n, pairs, closer) for n in nodes)
            )
        return self._tagged[key]

    def _unescaped(self, node: Json, pairs: Pairs) -> str:
        followers = "".join(rf"\x{{{ord(each[0]):x}}}" for each in (pairs.between, pairs.last))
        limits = [quoted(node["const"])] if "const" in node else _limits(node)
        found = []
        for quote in "'\"":
            body = " & ".join([*limits, f"/([^{quote}]|{quote}+[^{quote}{followers}])*{quote}*/"])
            found.append(self._rules.terminal(f"{quoted(quote)} ({body}) {quoted(quote)}"))
        return " | ".join(found)

    def _any_order(
        self,
        members: dict[str, list[str]],
        node: Json,
        first: str,
        between: str,
        last: str,
        empty: str,
    ) -> str:
        """Write the rule for an object's members, in any order.

        `members` has the ways to write each key with its value. The rest are rules for the punctuation.

        The rule for the rest has a parameter, with a bit for each key that has been written. When the bits
        run out, the further keys come last, in the schema's order.
        """
        rules = self._rules
        listed = node.get("required")
        required = {key for key in members if isinstance(listed, list) and key in listed}
        keys = sorted(members, key=lambda key: key not in required)
        free, further = keys[:MAX_REORDERED], keys[MAX_REORDERED:]
        if not keys:
            return empty

        def member(before: str, key: str) -> str:
            return rules.add(f"{before} ({' | '.join(members[key])})")

        starts, ending = [] if required else [empty], last
        for key in reversed(further):
            if not required:
                starts.append(f"{member(first, key)} {ending}")
            ending = rules.add(f"{member(between, key)}{'' if key in required else '?'} {ending}")
        rest = rules.name()
        is_whole = f"is_ones([0:{min(len(required), MAX_REORDERED)}])" if required else "true"
        later = [f"{ending} %if {is_whole}"]
        for bit, key in enumerate(free):
            starts.append(f"{member(first, key)} {rest}::{1 << bit:#x}")
            later.append(f"{member(between, key)} {rest}::set_bit({bit}) %if bit_clear({bit})")
        rules.define(f"{rest}::_", "\n  | ".join(later))
        return " | ".join(starts)


def _properties(node: Json) -> Json:
    properties = node.get("properties")
    listed = properties if isinstance(properties, dict) else {}
    required = node.get("required")
    unlisted = map(str, required) if isinstance(required, list) else ()
    every = listed | {key: True for key in unlisted if key not in listed}
    return {key: value for key, value in every.items() if not is_impossible(value)}


def _limits(node: Json) -> list[str]:
    """Return regular expressions that a string's own characters must all match."""
    members = [node, *(each for each in node.get("allOf", []) if isinstance(each, dict))]
    patterns = [_whole(each["pattern"]) for each in members if isinstance(each.get("pattern"), str)]
    if str(node.get("format")) in string_formats.BUILT_IN:
        patterns.append(string_formats.BUILT_IN[node["format"]])
    if node.keys() & {"minLength", "maxLength"}:
        patterns.append(f"(?s:.){{{node.get('minLength', 0)},{node.get('maxLength', '')}}}")
    return list(map(regex, patterns))


def _whole(pattern: str) -> str:
    """Make a pattern match a whole string.

    A schema's pattern may match anywhere in a string, unless it is anchored.
    """
    body = pattern.removeprefix("^").replace("$|^", "|")
    is_closed = body.endswith("$") and not body.endswith(r"\$")
    start, end = "" if pattern.startswith("^") else "(?s:.*)", "" if is_closed else "(?s:.*)"
    return f"{start}(?:{body.removesuffix('$') if is_closed else body}){end}"
