"""Rules for calls of given tools, in a model's own form."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Mapping
from typing import NamedTuple

from ..._util.errors import GrammarError
from ..constraint import compile_error
from ..form import ARGUMENTS, NAME, CallForm, Format
from ..rules import GAP, Rules
from ..schemas import subschemas
from ..schemas.schema import Schema
from ..schemas.subschemas import Json
from . import spacing
from .notation_rules import NotationWriter

_STRUCTURE = {"type", "required", "$ref", *subschemas.HOLDERS}


class ToolSchemas(NamedTuple):
    """Each tool's parameters as they are `enforced`, and the tools for which those allow too much."""

    enforced: dict[str, Json]
    relaxed: frozenset[str]


def enforceable(tools: Mapping[str, Json]) -> ToolSchemas:
    """Turn each tool's parameters into a schema that allows no invented keys. Raises `GrammarError`."""
    found, relaxed = {}, set()
    for name, parameters in tools.items():
        is_closed = not parameters.keys() - {"type", "properties", "required", "title", "description"}
        closing = {"properties": {}, "additionalProperties": False} if is_closed else {}
        try:
            checked = Schema({"type": "object", **closing, **parameters}, any_format=True)
        except GrammarError as error:
            raise GrammarError(f"in the tool {name}: {error}") from None
        if checked.is_relaxed:
            relaxed.add(name)
        schema = checked.enforced
        required, properties = schema.get("required"), schema.get("properties")
        if is_closed and isinstance(required, list) and isinstance(properties, dict):
            for key in required:  # one that is not described may hold anything
                properties.setdefault(str(key), {})
        found[name] = schema
    return ToolSchemas(found, frozenset(relaxed))


def loosened(tools: ToolSchemas, form: Format) -> ToolSchemas:
    """Take out the keywords that cannot be enforced, and warn of each.

    An agent's tools are other people's, and one keyword in one of them should not stop it.
    """
    found = copy.deepcopy(tools.enforced)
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
    return ToolSchemas(found, tools.relaxed | {name for name in found if found[name] != tools.enforced[name]})


def _warn(tool: str, what: str) -> None:
    warnings.warn(
        f"calls of the tool {tool} cannot be held to the {what}, and are checked afterwards", stacklevel=2
    )


def _refusal(schema: Json, form: Format) -> str | None:
    rules = Rules(form.symbols)
    try:
        return compile_error(rules.grammar(sections(rules, form, {"f": schema}, several=False)))
    except GrammarError as error:
        return str(error)


def sections(
    rules: Rules, form: Format, tools: Mapping[str, Json], several: bool, whole: bool = False
) -> str:
    """Add the rule for one section of calls.

    With `whole`, it is for all the calls of a reply, whatever number of sections they take.
    """
    arguments: dict[object, dict[str, str]] = {}  # forms that differ only around them share their rules
    found = []
    for each in form.calls:
        key = each.pairs, each.notation
        if key not in arguments:
            arguments[key] = {
                name: NotationWriter(rules, schema, each.notation).arguments(each.pairs)
                for name, schema in tools.items()
            }
        call = _call(rules, each, arguments[key])
        if several and each.several and (whole or each.lead):
            # The parser looks for the separator of messages as it stands.
            between = (spacing.exactly if form.separator else spacing.spaced)(rules, each.between.strip())
            call = f"{call} ({GAP} {between and f'{between} {GAP}'} {call})*"
        lead, tail = spacing.spaced(rules, each.lead), spacing.spaced(rules, each.tail)
        found.append(f"{lead and f'{lead} {GAP}'} {call} {tail and f'{GAP} {tail}'}")
    return rules.add(" | ".join(found))


def has_clear_end(form: Format, several: bool) -> bool:
    """Tell whether a section that could end has ended, and cannot go on with a further call."""
    return not any(several and each.several and each.lead and not each.tail.strip() for each in form.calls)


def _call(rules: Rules, form: CallForm, arguments: Mapping[str, str]) -> str:
    """Add the rule for one call. All tools share the part before the name, which keeps parsing cheap."""
    parts = spacing.parts_of(form.shape)
    if form.pairs:  # their own text starts where the part before them ends
        parts = [("" if part == ARGUMENTS else gap, part) for gap, part in parts]
    first = next(index for index, (_, part) in enumerate(parts) if NAME in part or part == ARGUMENTS)
    gap, part = parts[first]
    rest = [("", part), *parts[first + 1 :]]
    each_tool = rules.add(" | ".join(spacing.written(rules, rest, *tool) for tool in arguments.items()))
    return rules.add(f"{spacing.written(rules, parts[:first])} {gap} {each_tool}")
