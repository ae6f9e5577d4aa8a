"""Writes a grammar's nodes in llguidance's Lark syntax, one definition each."""

from __future__ import annotations

from collections.abc import Callable, Collection

from .. import graphs
from .nodes import EMPTY, ROOT, Characters, Concatenation, Node, Reference, Repetition, Rules, Token


def write(rules: Rules, is_lexeme: Callable[[Node], bool], ends: Collection[int]) -> str:
    """Write the definitions as Lark. Raises `GrammarError` if the definitions nest too deeply."""
    names: dict[tuple[Node, bool], str] = {}
    to_define: list[tuple[Node, bool]] = []

    def name_of(node: Node, in_lexeme: bool) -> str:
        while isinstance(node, Reference) and not isinstance(rules[node.name], Reference):
            node = rules[node.name]
        key = node, in_lexeme or is_lexeme(node)
        if key not in names:
            names[key] = f"{'G' if key[1] else 'g'}_{len(names)}"  # a lexeme's name is in capitals
            to_define.append(key)
        return names[key]

    lines = [f"reply: {name_of(rules[ROOT], False)}"]
    tokens: dict[str, Token] = {}
    uses: dict[str, list[str]] = {}
    while to_define:
        node, lexeme = key = to_define.pop()
        children = [rules[node.name]] if isinstance(node, Reference) else node.children
        if lexeme and _is_text(node):
            children = []
        uses[names[key]] = parts = [name_of(child, lexeme) for child in children]
        if isinstance(node, Token):
            tokens[names[key]] = node
        else:
            lines.append(f"{names[key]}: {_definition(node, parts)}")
    named = {node.token for node in tokens.values()}
    lines += [f"{name}: {_token_sets(node, named, ends)}" for name, node in tokens.items()]
    graphs.check_chains("grammar", uses, dict.fromkeys(uses, 1))
    return "\n".join(lines) + "\n"


def _token_sets(node: Token, named: set[int], ends: Collection[int]) -> str:
    """Divide the grammar's tokens into sets.

    A token that is in two of llguidance's sets matches only one, so no two may overlap.
    """
    if not node.negated:
        return f"<[{node.token}]>"
    # "Any other token" must not end an unfinished reply.
    unnamed = f"<[^{','.join(map(str, sorted(named.union(ends))))}]>"
    return " | ".join([unnamed, *(f"<[{token}]>" for token in sorted(named.difference([node.token], ends)))])


def _is_text(node: Node) -> bool:
    return isinstance(node, Concatenation) and all(isinstance(child, Characters) for child in node.children)


def _definition(node: Node, parts: list[str]) -> str:
    if node is EMPTY:
        return '""'
    if isinstance(node, Repetition):
        return f"{parts[0]}{{{node.least},{'' if node.most is None else node.most}}}"
    if not parts:
        classes = (each for each in node.children or [node] if isinstance(each, Characters))
        return f"/{''.join(map(_pattern, classes))}/"
    return (" " if isinstance(node, Concatenation) else " | ").join(parts)


def _pattern(characters: Characters) -> str:
    ranges = (
        rf"\x{{{low:x}}}" + (rf"-\x{{{high:x}}}" if high > low else "") for low, high in characters.ranges
    )
    return f"[{''.join(ranges)}]"
