"""The rules that every converted schema can use, and how text is written in GBNF."""

from __future__ import annotations

import re


class BuiltinRule:
    """A rule's right side, and the names of the other built-in rules in it."""

    def __init__(self, content: str, deps: list[str] | None = None) -> None:
        self.content, self.deps = content, deps or []


SPACE_RULE = '" "?'
DOT, DOTALL = r"[^\n\r]", r"[\x00-\U0010FFFF]"

PRIMITIVE_RULES = {
    "null": BuiltinRule('"null" space'),
    "boolean": BuiltinRule('("true" | "false") space'),
    "integral-part": BuiltinRule('"0" | [1-9] [0-9]{0,15}'),
    "decimal-part": BuiltinRule("[0-9]{1,16}"),
    "integer": BuiltinRule('"-"? integral-part space', ["integral-part"]),
    "number": BuiltinRule(
        '"-"? integral-part ("." decimal-part)? ([eE] [+-]? integral-part)? space',
        ["integral-part", "decimal-part"],
    ),
    "char": BuiltinRule(r'[^"\\\x00-\x1F] | "\\" ["\\/bfnrt] | "\\u" [0-9a-fA-F]{4}'),
    "string": BuiltinRule(r'"\"" char* "\"" space', ["char"]),
    "uuid": BuiltinRule(r'"\"" [0-9a-fA-F]{8} ("-" [0-9a-fA-F]{4}){3} "-" [0-9a-fA-F]{12} "\"" space'),
    "array": BuiltinRule('"[" space (value ("," space value)*)? "]" space', ["value"]),
    "object": BuiltinRule(
        '"{" space (string ":" space value ("," space string ":" space value)*)? "}" space',
        ["string", "value"],
    ),
    "value": BuiltinRule(
        "null | boolean | number | string | array | object",
        ["null", "boolean", "number", "string", "array", "object"],
    ),
}

STRING_FORMAT_RULES = {
    "date": BuiltinRule('[0-9]{4} "-" ("0" [1-9] | "1" [0-2]) "-" ("0" [1-9] | [12] [0-9] | "3" [01])'),
    "time": BuiltinRule(
        '([01] [0-9] | "2" [0-3]) (":" [0-5] [0-9]){2} ("." [0-9]{3})? '
        '("Z" | [+-] ([01] [0-9] | "2" [0-3]) ":" [0-5] [0-9])'
    ),
    "date-time": BuiltinRule('date "T" time', ["date", "time"]),
    **{
        f"{name}-string": BuiltinRule(rf'"\"" {name} "\"" space', [name])
        for name in ("date", "time", "date-time")
    },
}

RESERVED_NAMES = {"root", "space", *PRIMITIVE_RULES, *STRING_FORMAT_RULES}
INVALID_RULE_CHARS_RE = re.compile(r"[^A-Za-z0-9-]+")
GRAMMAR_LITERAL_ESCAPES = {"\\": r"\\", '"': r"\"", "\n": r"\n", "\r": r"\r"}
GRAMMAR_LITERAL_ESCAPE_RE = re.compile(r'[\\"\n\r]')
NON_LITERAL_SET = set(".|*+?()[]{}")  # in a regular expression
ESCAPED_IN_REGEXPS_BUT_NOT_IN_LITERALS = NON_LITERAL_SET | set("^$")


def quoted(text: str) -> str:
    return '"' + GRAMMAR_LITERAL_ESCAPE_RE.sub(lambda match: GRAMMAR_LITERAL_ESCAPES[match[0]], text) + '"'
