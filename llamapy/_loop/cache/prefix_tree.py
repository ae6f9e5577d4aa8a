"""The cache's cells as a radix tree, so that finding a prefix takes no longer with more sequences."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from ..._util.prefixes import common_prefix


@dataclass(eq=False)
class RadixNode:
    """Consecutive cells that the same sequences use. Two nodes may hold equal tokens, computed separately."""

    parent: RadixNode | None
    start: int
    tokens: list[int]
    seqs: set[int]
    locks: int = 0
    children: dict[int, list[RadixNode]] = field(default_factory=dict)  # by their first token

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class PrefixTree:
    """A sequence is known by its last node, its leaf. A locked node is one that a running request needs."""

    def __init__(self) -> None:
        self.root = RadixNode(None, 0, [], set())
        self.cells = 0
        self.locked_cells = 0
        self._changing = threading.RLock()  # for `longest_match`, the one call that other threads may make

    def longest_match(self, tokens: list[int]) -> int:
        """Count how many leading tokens some sequence has too."""
        with self._changing:
            return next((end for end, _ in self.matches(tokens, len(tokens))), 0)

    def matches(self, tokens: list[int], limit: int) -> list[tuple[int, RadixNode]]:
        """Find each node that holds part of the first `limit` tokens, and where that part ends.

        Longest first.
        """
        found = []
        to_visit = [self.root] if limit else []
        while to_visit:
            parent = to_visit.pop()
            for node in parent.children.get(tokens[parent.end], ()):
                end = node.start + common_prefix(node.tokens, tokens[node.start : min(node.end, limit)])
                found.append((end, node))
                if node.end == end < limit:
                    to_visit.append(node)
        return sorted(found, key=lambda match: -match[0])

    def tokens(self, leaf: RadixNode) -> list[int]:
        return [token for node in reversed(list(_path(leaf))) for token in node.tokens]

    def count(self, leaves: Iterable[RadixNode]) -> int:
        """Count the cells of these sequences, and those that they share only once."""
        return sum(len(node.tokens) for node in {node for leaf in leaves for node in _path(leaf)})

    def extend(self, leaf: RadixNode, seq: int, tokens: Sequence[int]) -> RadixNode:
        """Add new cells to a locked sequence, and return its leaf."""
        self.cells += len(tokens)
        self.locked_cells += len(tokens)
        with self._changing:
            if len(leaf.seqs) == 1:
                leaf.tokens += tokens
                return leaf
            node = RadixNode(leaf, leaf.end, list(tokens), {seq}, locks=1)
            _attach(node)
            return node

    def share(self, leaf: RadixNode, seq: int) -> None:
        for node in _path(leaf):
            node.seqs.add(seq)

    def cut(self, leaf: RadixNode, seq: int, length: int) -> RadixNode:
        """Take an unlocked sequence out of the cells from `length` on, and return its leaf."""
        left = [node for node in _path(leaf) if node.end > length]
        if not left:
            return leaf
        with self._changing:
            if left[-1].start < length:
                _split(left[-1], length)
            new_leaf = left[-1].parent
            assert new_leaf
            for node in left:
                node.seqs.remove(seq)
                if node.seqs:
                    _merge_with_child(node)
                else:
                    _detach(node)
                    self.cells -= len(node.tokens)
        return new_leaf

    def lock(self, leaf: RadixNode) -> None:
        for node in _path(leaf):
            if not node.locks:
                self.locked_cells += len(node.tokens)
            node.locks += 1

    def unlock(self, leaf: RadixNode) -> None:
        for node in _path(leaf):
            node.locks -= 1
            if not node.locks:
                self.locked_cells -= len(node.tokens)

    def locked_length(self, leaf: RadixNode) -> int:
        return next((node.end for node in _path(leaf) if node.locks), 0)


def _path(node: RadixNode) -> Iterator[RadixNode]:
    """Yield the nodes from this one upwards, without the root."""
    while node.parent:
        yield node
        node = node.parent


def _attach(node: RadixNode) -> None:
    assert node.parent
    node.parent.children.setdefault(node.tokens[0], []).append(node)


def _detach(node: RadixNode) -> None:
    assert node.parent
    siblings = node.parent.children[node.tokens[0]]
    siblings.remove(node)
    if not siblings:
        del node.parent.children[node.tokens[0]]


def _split(node: RadixNode, position: int) -> None:
    """Give the cells before `position` to a new parent. The node keeps its end, and so stays a leaf."""
    _detach(node)
    count = position - node.start
    parent = RadixNode(node.parent, node.start, node.tokens[:count], node.seqs.copy(), node.locks)
    node.parent, node.start, node.tokens = parent, position, node.tokens[count:]
    _attach(parent)
    _attach(node)


def _merge_with_child(node: RadixNode) -> None:
    """Undo a split that no longer divides any sequences."""
    child = next(iter(node.children.values()))[0] if node.children else None
    if child and len(child.seqs) == len(node.seqs):
        _detach(node)
        child.parent, child.start, child.tokens = node.parent, node.start, node.tokens + child.tokens
        node.children.clear()
        _attach(child)
