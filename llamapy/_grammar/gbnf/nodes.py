"""The parts of a grammar. Nodes may be shared, and are equal only to themselves."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

ROOT = "root"
MAX_CHARACTER = 0x10FFFF

_SURROGATES = (0xD800, 0xDFFF)
_MAX_REGULAR = 2**20  # nodes, with shared ones counted each time

Ranges = Sequence[tuple[int, int]]  # of code points, with both ends included


class Node:
    """A `regular` node can be written as a regular expression: it holds no reference and no token."""

    def __init__(self, children: Sequence[Node] = (), regular: bool = True) -> None:
        self.children = children
        self.size: int = 1 + sum(child.size for child in children)
        self.regular: bool = regular and all(child.regular for child in children) and self.size < _MAX_REGULAR

    def with_children(self, children: Sequence[Node]) -> Node:
        return self


class Characters(Node):
    """One character out of some ranges, which are sorted and apart."""

    def __init__(self, ranges: Ranges) -> None:
        super().__init__()
        self.ranges = ranges


class Token(Node):
    def __init__(self, token: int, negated: bool) -> None:
        super().__init__(regular=False)
        self.token, self.negated = token, negated


class Reference(Node):
    def __init__(self, name: str) -> None:
        super().__init__(regular=False)
        self.name = name


class Concatenation(Node):
    def with_children(self, children: Sequence[Node]) -> Node:
        return concatenation(children)


class Choice(Node):
    def with_children(self, children: Sequence[Node]) -> Node:
        return choice(children)


class Repetition(Node):
    def __init__(self, child: Node, least: int, most: int | None) -> None:
        super().__init__([child])
        self.least, self.most = least, most

    def with_children(self, children: Sequence[Node]) -> Node:
        return repetition(children[0], self.least, self.most)


Rules = dict[str, Node]

EMPTY = Concatenation()  # matches the empty text
NEVER = Choice()  # matches nothing


def concatenation(parts: Iterable[Node]) -> Node:
    """Join nodes in a row. Regular neighbours become one node, which may then be one lexeme."""
    kept = [part for part in parts if part is not EMPTY]
    if NEVER in kept:
        return NEVER
    grouped: list[Node] = []
    for regular, run in itertools.groupby(kept, lambda part: part.regular):
        neighbours = list(run)
        grouped += [Concatenation(neighbours)] if regular and len(neighbours) > 1 else neighbours
    return Concatenation(grouped) if len(grouped) > 1 else next(iter(grouped), EMPTY)


def choice(alternatives: Iterable[Node]) -> Node:
    kept = [each for each in dict.fromkeys(alternatives) if each is not NEVER]
    regular = [each for each in kept if each.regular]
    grouped = [each for each in kept if not each.regular]
    grouped += [Choice(regular)] if len(regular) > 1 else regular
    return Choice(grouped) if len(grouped) > 1 else next(iter(grouped), NEVER)


def repetition(child: Node, least: int, most: int | None) -> Node:
    if child is NEVER:
        return NEVER if least else EMPTY
    if child is EMPTY or most == 0:
        return EMPTY
    return child if least == most == 1 else Repetition(child, least, most)


def characters(ranges: Ranges, negated: bool = False) -> Node:
    outside = ranges if negated else _complement(ranges)
    inside = _complement([*outside, _SURROGATES])
    return Characters(inside) if inside else NEVER


def _complement(ranges: Ranges) -> Ranges:
    gaps, start = [], 0
    for low, high in sorted(ranges):
        if low > min(high, MAX_CHARACTER):
            continue
        if low > start:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    if start <= MAX_CHARACTER:
        gaps.append((start, MAX_CHARACTER))
    return gaps


def references(node: Node) -> list[str]:
    """Return the names that a rule refers to, as it was written: before any node is shared."""
    if isinstance(node, Reference):
        return [node.name]
    return [name for child in node.children if not child.regular for name in references(child)]
