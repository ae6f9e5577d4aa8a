"""Rules for calls of given tools, in a model's own form."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Mapping

from .._errors import GrammarError
from . import subschemas
from .constraint import compile_error
from .form import ARGUMENTS, ID, INDEX, NAME, SLOT, CallForm, Format, shared_start
from .notation_rules import NotationWriter
from .rules import Rules
from .schema import Schema
from .subschemas import Json

_SLOTS = {ID: r"/[a-zA-Z0-9_-]{1,40}/", INDEX: "/[0-9]{1,4}/"}
_STRUCTURE = {"type", "required", "$ref", *subschemas.HOLDERS}


def enforceable(tools: Mapping[str, Json]) -> dict[str, Json]:
    """Each tool's parameters, as a schema that allows no invented keys. Raises `GrammarError`."""
    found = {}
    for name, parameters in tools.items():
        is_closed = not parameters.keys() - {"type", "properties", "required", "title", "description"}
        closing = {"properties": {}, "additionalProperties": False} if is_closed else {}
        try:
            schema = Schema({"type": "object", **closing, **parameters}, any_format=True).enforced
        except GrammarError as error:
            raise GrammarError(f"in the tool {name}: {error}") from None
        required, properties = schema.get("required"), schema.get("properties")
        if is_closed and isinstance(required, list) and isinstance(properties, dict):
            for key in required:  # one that is not described may hold anything
                properties.setdefault(str(key), {})
        found[name] = schema
    return found


def loosened(tools: Mapping[str, Json], form: Format) -> dict[str, Json]:
    """The same, without the keywords that cannot be enforced. It warns of each.

    An agent's tools are other people's, and one keyword in one of them should not stop it.
    """
    found = copy.deepcopy(dict(tools))
    for name, root in found.items():
        if not _refusal(root, form):
            continue
        for path, node in list(subschemas.walk(root)):
            for keyword in sorted(node.keys() - _STRUCTURE):
                alone = {key: node[key] for key in ("type", keyword) if key in node}
                if _refusal({"type": "object", "properties": {"x": alone}, "required": ["x"]}, form):
                    del node[keyword]
                    _warn(name, f"{keyword} of {subschemas.field_name(path) or 'its parameters'}")
        if reason := _refusal(root, form):
            found[name] = {"type": "object"}
            _warn(name, f"schema ({reason})")
    return found


def _warn(tool: str, what: str) -> None:
    warnings.warn(f"calls of the tool {tool} cannot be held to the {what}", stacklevel=2)


def _refusal(schema: Json, form: Format) -> str | None:
    rules = Rules(form.symbols)
    try:
        return compile_error(rules.grammar(sections(rules, form, {"f": schema}, several=False)))
    except GrammarError as error:
        return str(error)


def sections(
    rules: Rules, form: Format, tools: Mapping[str, Json], several: bool, whole: bool = False
) -> str:
    """One section of calls. With `whole`, all the calls of a reply, whatever number of sections they take."""
    arguments: dict[object, dict[str, str]] = {}  # forms that differ only around them share their rules
    found = []
    for each in form.calls:
        key = each.pairs, each.notation
        if key not in arguments:
            arguments[key] = {
                name: NotationWriter(rules, schema, each.notation).arguments(each.pairs)
                for name, schema in tools.items()
            }
        call = rules.add(" | ".join(_call(rules, each, *tool) for tool in arguments[key].items()))
        repeats = several and each.several and (whole or each.lead)
        found.append(f"{rules.literal(each.lead)} {_row(rules, each, call, bool(repeats))}")
    return rules.add(" | ".join(found))


def _call(rules: Rules, form: CallForm, name: str, arguments: str) -> str:
    parts = SLOT.split(form.shape.replace(NAME, name))
    return " ".join(
        arguments if part == ARGUMENTS else _SLOTS.get(part) or rules.literal(part) for part in parts
    )


def _row(rules: Rules, form: CallForm, call: str, repeats: bool) -> str:
    """The lexer never goes back, so what may follow a call is parted where its alternatives differ."""
    if not repeats:
        return f"{call} {rules.literal(form.tail)}"
    shared = shared_start(form.between, form.tail)
    call = f"{call} {rules.literal(shared)}"
    between, tail = (rules.literal(each.removeprefix(shared)) for each in (form.between, form.tail))
    return f"{call} ({between} {call})* {tail}"
