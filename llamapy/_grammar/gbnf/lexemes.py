"""Chooses the parts of a grammar that llguidance may match as one lexeme.

Its lexer never goes back: while any lexeme that it expects can take the next byte, none may end. That loses
text whenever one could have ended there, and that byte could have followed it. Lexemes of one character
never do so, but make each mask slow. So the largest parts are tried, and those that would run on are split.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple

from .nodes import ROOT, Characters, Choice, Concatenation, Node, Reference, Repetition, Rules, Token

_BUDGET = 1_000_000  # steps of the search, about a second's worth. Past it, every lexeme is one character.
_COUNTED = 8  # repetitions. More are taken for any number, which can only split more.


class Place(NamedTuple):
    """A node where its parent uses it."""

    node: Node
    parent: Node | None
    number: int


class Rest(NamedTuple):
    """What a lexeme has yet to match: `node`, but for `done` of its parts or turns, and then `after`."""

    node: Node
    done: int
    after: Rest | None


LexerState = frozenset[tuple[Place, Rest | None]]
Move = tuple[Characters, Rest | None]


class _TooLong(Exception):
    pass


def choose(rules: Rules) -> Callable[[Node], bool]:
    """Return a test of whether a node, where a rule uses it, is a lexeme."""
    split: set[Node] = set()

    def is_lexeme(node: Node) -> bool:
        return node.regular and node not in split

    steps = itertools.count()
    try:
        while not is_lexeme(rules[ROOT]) and (greedy := _Search(rules, is_lexeme, steps).greedy_lexemes()):
            split |= greedy
    except _TooLong:
        return lambda node: isinstance(node, Characters)
    return is_lexeme


class _Search:
    """Visits every state that the lexer could be in, and some that it could not."""

    def __init__(self, rules: Rules, is_lexeme: Callable[[Node], bool], steps: Iterator[int]) -> None:
        self._rules, self._is_lexeme, self._steps = rules, is_lexeme, steps
        # The ways between lexemes. A rule may return to any place that uses it.
        self._ways: dict[Hashable, list[Hashable]] = defaultdict(list)
        self._lexemes: dict[Hashable, Place] = {}
        self._moves_of: dict[Rest | None, tuple[list[Move], bool]] = {}
        self._expected_at: dict[Hashable, tuple[LexerState, int]] = {}
        self._root = Place(rules[ROOT], None, 0)
        self._connect()

    def _spend(self) -> None:
        if next(self._steps) > _BUDGET:
            raise _TooLong

    def _connect(self) -> None:
        to_visit, seen = [self._root], set()
        while to_visit:
            self._spend()
            place = to_visit.pop()
            node = place.node
            if isinstance(node, Token) or self._is_lexeme(node):
                self._lexemes["start", place] = place
                if node.regular and self._moves(Rest(node, 0, None))[1]:
                    self._ways["start", place].append(("end", place))
                continue
            self._ways["start", place].append(("start", node))
            self._ways["end", node].append(("end", place))
            if node not in seen:
                seen.add(node)
                to_visit += self._connect_inside(node)

    def _connect_inside(self, node: Node) -> list[Place]:
        children = [self._rules[node.name]] if isinstance(node, Reference) else node.children
        places = [Place(child, node, number) for number, child in enumerate(children)]
        for path in [places] if isinstance(node, Concatenation) else [[place] for place in places]:
            sources = [("start", node), *(("end", place) for place in path)]
            targets = [*(("start", place) for place in path), ("end", node)]
            for source, target in zip(sources, targets, strict=True):
                self._ways[source].append(target)
        if isinstance(node, Repetition) and node.least == 0:
            self._ways["start", node].append(("end", node))
        if isinstance(node, Repetition) and node.most != 1:
            self._ways["end", places[0]].append(("start", places[0]))
        return places

    def _expected(self, point: Hashable) -> tuple[LexerState, int]:
        """Return the lexemes that can start at a point, and the bytes with which they can."""
        if point not in self._expected_at:
            to_visit, seen = [point], {point}
            while to_visit:
                self._spend()
                new = [target for target in self._ways[to_visit.pop()] if target not in seen]
                seen.update(new)
                to_visit += new
            places = (self._lexemes[each] for each in seen if each in self._lexemes)
            state = frozenset((place, Rest(place.node, 0, None)) for place in places)
            first_bytes = _first_bytes(move for _, rest in state for move in self._moves(rest)[0])
            self._expected_at[point] = state, first_bytes
        return self._expected_at[point]

    def _moves(self, start: Rest | None) -> tuple[list[Move], bool]:
        """Return the characters that can come next in a lexeme, and whether it can end instead."""
        if start not in self._moves_of:
            moves: list[Move] = []
            to_visit, seen = [start], {start}
            while to_visit:
                self._spend()
                rest = to_visit.pop()
                if rest and isinstance(rest.node, Characters):
                    moves.append((rest.node, rest.after))
                elif rest:
                    new = [each for each in _unfold(rest) if each not in seen]
                    seen.update(new)
                    to_visit += new
            self._moves_of[start] = moves, None in seen
        return self._moves_of[start]

    def greedy_lexemes(self) -> set[Node]:
        greedy: set[Node] = set()
        # Each state comes with whether a character has been read.
        to_visit = [(self._expected(("start", self._root))[0], False)]
        seen = set(to_visit)
        while to_visit:
            state, begun = to_visit.pop()
            ending = [place for place, rest in state if self._can_end(place, rest, begun)]
            following = [self._expected(("end", place)) for place in ending]
            wanted = functools.reduce(int.__or__, (first_bytes for _, first_bytes in following), 0)
            if begun and wanted:
                greedy.update(p.node for p, rest in state if _first_bytes(self._moves(rest)[0]) & wanted)
            targets = [(target, True) for target in self._next_states(state)]
            targets.append((frozenset(item for expected, _ in following for item in expected), False))
            to_visit += [target for target in targets if target not in seen]
            seen.update(targets)
        return greedy

    def _can_end(self, place: Place, rest: Rest | None, begun: bool) -> bool:
        return isinstance(place.node, Token) or (begun and self._moves(rest)[1])

    def _next_states(self, state: LexerState) -> set[LexerState]:
        by_class = defaultdict(list)
        for place, rest in state:
            for characters, after in self._moves(rest)[0]:
                self._spend()
                by_class[characters].append((place, after))
        edges = defaultdict(list)  # the code points at which each class comes into force, or goes out
        for characters in by_class:
            for low, high in characters.ranges:
                edges[low].append(characters)
                edges[high + 1].append(characters)
        in_force: frozenset[Characters] = frozenset()
        overlaps = set()
        for code in sorted(edges):
            self._spend()
            in_force = in_force.symmetric_difference(edges[code])
            overlaps.add(in_force)
        return {frozenset(item for each in overlap for item in by_class[each]) for overlap in overlaps}


def _unfold(rest: Rest) -> list[Rest | None]:
    """Return the ways to go on without reading a character."""
    node, done, after = rest
    if isinstance(node, Choice):
        return [Rest(child, 0, after) for child in node.children]
    if isinstance(node, Concatenation):
        finished = done == len(node.children)
        return [after if finished else Rest(node.children[done], 0, Rest(node, done + 1, after))]
    if not isinstance(node, Repetition):
        return []
    least = min(node.least, _COUNTED)
    ways = [after] if done >= least else []
    if node.most is None or node.most > _COUNTED:
        ways.append(Rest(node.children[0], 0, Rest(node, min(done + 1, least), after)))
    elif done < node.most:
        ways.append(Rest(node.children[0], 0, Rest(node, done + 1, after)))
    return ways


def _first_bytes(moves: Iterable[Move]) -> int:
    """Return a bit for each byte with which one of these characters can start in UTF-8."""
    bits = 0
    for characters in {characters for characters, _ in moves}:
        for low, high in characters.ranges:
            first, last = chr(low).encode()[0], chr(high).encode()[0]
            bits |= (2 << last) - (1 << first)
    return bits
