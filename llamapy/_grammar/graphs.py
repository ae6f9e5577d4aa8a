"""Cycles and depth among rules that refer to each other. Nothing here recurses, since chains can be long."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from typing import TypeVar

from .._util.errors import GrammarError

_K = TypeVar("_K", bound=Hashable)

MAX_CHAIN = 2000  # levels. llguidance compiles by recursion, and overflows its stack at twice as many.


def components(edges: Mapping[_K, Collection[_K]]) -> list[list[_K]]:
    """Return the strongly connected components, each after all those that it refers to."""
    backwards: dict[_K, list[_K]] = {key: [] for key in edges}
    for key, targets in edges.items():
        for target in targets:
            backwards[target].append(key)
    seen: set[_K] = set()
    order = [key for start in edges for key in _finished_from(start, backwards, seen)]
    seen.clear()
    return [found for start in reversed(order) if (found := list(_finished_from(start, edges, seen)))]


def reachable(start: _K, edges: Mapping[_K, Collection[_K]]) -> list[_K]:
    return list(_finished_from(start, edges, set()))


def _finished_from(start: _K, edges: Mapping[_K, Iterable[_K]], seen: set[_K]) -> Iterator[_K]:
    """Search depth first, and yield each new key once all of its targets have been visited."""
    if start in seen:
        return
    seen.add(start)
    stack = [(start, iter(edges[start]))]
    while stack:
        for target in stack[-1][1]:
            if target not in seen:
                seen.add(target)
                stack.append((target, iter(edges[target])))
                break
        else:
            yield stack.pop()[0]


def check_chains(what: str, edges: Mapping[_K, Collection[_K]], depths: Mapping[_K, int]) -> None:
    """Raise `GrammarError` if following references could lead more than `MAX_CHAIN` levels down."""
    longest: dict[_K, int] = {}
    for component in components(edges):
        below = (longest.get(target, 0) for key in component for target in edges[key])
        length = sum(depths[key] for key in component) + max(below, default=0)
        if length > MAX_CHAIN:
            raise GrammarError(f"the {what}'s references nest too deeply: the limit is {MAX_CHAIN:,} levels")
        longest.update(dict.fromkeys(component, length))
