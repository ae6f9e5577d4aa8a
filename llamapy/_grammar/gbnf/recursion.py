"""Takes out all the recursion that a grammar can do without.

A rule that can never end would force text for ever. A rule that ends in itself costs an Earley parser time
for each earlier turn. And only what has no recursion can be a lexeme, which is far quicker to match.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection

from ..._util.errors import GrammarError
from .. import graphs
from .nodes import (
    EMPTY,
    NEVER,
    ROOT,
    Choice,
    Concatenation,
    Node,
    Reference,
    Repetition,
    Rules,
    choice,
    concatenation,
    references,
    repetition,
)

_MAX_TURNED = 20_000  # rules made by `_turn_around` for one cycle

# A rule's alternatives, by the rule in which they end, or None: for each, what comes before that.
Endings = dict[str | None, Node]


def simplify(rules: Rules) -> Rules:
    """Simplify a grammar to its root and the rules that are truly recursive. Raises `GrammarError`."""
    rules = _used(rules)
    graphs.check_chains("grammar", _edges(rules), dict.fromkeys(rules, 1))
    rules = _without_endless(rules)
    if rules[ROOT] is NEVER:
        raise GrammarError("the grammar matches nothing: no alternative of its root can ever end")
    return _inlined(_used(_without_tail_calls(rules)))


def _edges(rules: Rules) -> dict[str, list[str]]:
    return {name: references(body) for name, body in rules.items()}


def _used(rules: Rules) -> Rules:
    return {name: rules[name] for name in graphs.reachable(ROOT, _edges(rules))}


def _replace(node: Node, replacement: Callable[[Reference], Node]) -> Node:
    if isinstance(node, Reference):
        return replacement(node)
    if node.regular:
        return node
    return node.with_children([_replace(child, replacement) for child in node.children])


def _without_endless(rules: Rules) -> Rules:
    ending: set[str] = set()

    def pruned(name: str) -> Node:
        return _replace(rules[name], lambda reference: reference if reference.name in ending else NEVER)

    users = defaultdict(set)
    for name, targets in _edges(rules).items():
        for target in targets:
            users[target].add(name)
    to_try = dict.fromkeys(rules)  # in order, with the rules that others use first
    while to_try:
        name = next(iter(to_try))
        del to_try[name]
        if pruned(name) is not NEVER:
            ending.add(name)
            to_try.update(dict.fromkeys(users[name] - ending))
    return {name: pruned(name) for name in rules}


def _endings(node: Node, names: Collection[str]) -> Endings:
    if isinstance(node, Reference) and node.name in names:
        return {node.name: EMPTY}
    if node.regular:
        return {None: node}
    if isinstance(node, Concatenation):
        *start, last = node.children
        return {name: concatenation([*start, rest]) for name, rest in _endings(last, names).items()}
    optional = isinstance(node, Repetition) and node.most == 1
    if not optional and not isinstance(node, Choice):
        return {None: node}
    found = defaultdict(list)
    for child in [*node.children, *([EMPTY] if optional else [])]:
        for name, before in _endings(child, names).items():
            found[name].append(before)
    return {name: choice(alternatives) for name, alternatives in found.items()}


def _without_tail_calls(rules: Rules) -> Rules:
    tail_calls = {name: list(filter(None, _endings(body, rules))) for name, body in rules.items()}
    changed = dict(rules)
    for cycle in graphs.components(tail_calls):
        if len(cycle) > 1 or cycle[0] in tail_calls[cycle[0]]:
            members = set(cycle)
            endings = {name: _looped(name, _endings(rules[name], members)) for name in cycle}
            changed |= _turn_around(endings, _entered(rules, endings))
    return changed


def _looped(name: str, endings: Endings) -> Endings:
    """Turn a rule's right recursion into repetition. `a ::= x a | y` is `a ::= x* y`."""
    loop = repetition(endings.pop(name, NEVER), 0, None)
    return {target: concatenation([loop, before]) for target, before in endings.items()}


def _entered(rules: Rules, cycle: dict[str, Endings]) -> list[str]:
    """Return the rules of a cycle of tail calls that are also used in some other way."""
    if len(cycle) == 1:
        return list(cycle)
    bodies = [body for name, body in rules.items() if name not in cycle]
    bodies += [before for endings in cycle.values() for before in endings.values()]
    used = {ROOT, *(name for body in bodies for name in references(body))}
    return [name for name in cycle if name in used]


def _turn_around(cycle: dict[str, Endings], entries: list[str]) -> Rules:
    """Rewrite rules that end in each other as rules that start with each other.

    The new rule "a>b" matches the text that leads from the start of a to a tail call of b.
    """
    if len(cycle) == 1:
        return {name: endings[None] for name, endings in cycle.items()}
    if len(cycle) * len(entries) > _MAX_TURNED:
        return {}
    turned = {}
    for entry in entries:
        ways: dict[str | None, list[Node]] = defaultdict(list, {entry: [EMPTY]})
        for name, endings in cycle.items():
            for target, before in endings.items():
                ways[target].append(concatenation([Reference(f"{entry}>{name}"), before]))
        for target, alternatives in ways.items():
            turned[entry if target is None else f"{entry}>{target}"] = choice(alternatives)
    return turned


def _inlined(rules: Rules) -> Rules:
    edges = _edges(rules)
    bodies: Rules = {}
    kept: Rules = {}
    for component in graphs.components(edges):
        recursive = len(component) > 1 or component[0] in edges[component[0]]
        for name in component:
            body = _replace(rules[name], lambda reference: bodies.get(reference.name, reference))
            (kept if recursive or name == ROOT else bodies)[name] = body
    return kept
