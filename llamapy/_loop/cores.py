"""Shares the CPU's cores between the contexts that are computing. Too many threads stall each other."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from .. import _host

_busy: set[object] = set()


@contextmanager
def sharing(fixed: int | None) -> Iterator[Callable[[], int]]:
    """Count as busy, and get a function that says how many threads to use now: `fixed`, if that is set."""
    cores, ticket = _host.cores(), object()
    _busy.add(ticket)
    try:
        yield lambda: fixed or max(1, cores // len(_busy))
    finally:
        _busy.discard(ticket)
