"""Shares the CPU's cores: among the contexts that are computing, and with whatever else is running.

The engine's threads spin while they wait for each other. With more threads than free cores, they spend their
time waiting for one that is not running, and a step takes many times as long as it would with fewer.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ... import native
from ..._util import host
from .turns import Turn

_WINDOW = 0.2  # seconds. The system counts CPU time in hundredths.
_PAUSE = 1.0  # seconds without work, after which the last reading says little
_TAKEN = 0.6  # of a core. With less than this gone, a thread on it still does more good than harm.


class Reading(NamedTuple):
    at: float
    others: float  # the CPU seconds of all but the engine's threads


def _read() -> Reading:
    others = host.busy_seconds(host.allowed_cpus()) - native.llamapy_compute_seconds()
    return Reading(time.monotonic(), others)


class Neighbours:
    """Measures how many CPUs other threads and processes keep busy.

    After a pause it counts only those that were there before, and have stayed busy. It yields at most half of
    the CPUs to them. The system then divides the cores fairly, and each side settles for what it was given.
    """

    def __init__(self) -> None:
        self.n_cpus = 0
        self._last: Reading | None = None
        self._is_due_at = self._ended_at = -math.inf

    def note_start(self, n_allowed: int) -> None:
        if time.monotonic() - self._ended_at <= _PAUSE:
            return
        self._is_due_at = -math.inf
        if most := min(self.n_cpus, n_allowed // 2):
            self.n_cpus = min(self.update(), most)
        else:
            self.n_cpus, self._last = 0, None

    def note_end(self) -> None:
        self._ended_at = time.monotonic()

    def update(self) -> int:
        if time.monotonic() >= self._is_due_at:
            self._is_due_at = time.monotonic() + _WINDOW
            last, now = self._last, _read()
            self._last = now
            if last and now.at > last.at:
                self.n_cpus = max(0, math.floor((now.others - last.others) / (now.at - last.at) + 1 - _TAKEN))
        return self.n_cpus


_busy: dict[object, object] = {}
_neighbours = Neighbours()


@contextmanager
def sharing(fixed: int | None, turn: Turn | None = None) -> Iterator[Callable[[], int]]:
    """Count as busy, and get a function that says how many threads to use now: `fixed`, if that is set.

    Contexts with the same `turn` never compute at once, and so count as one.
    """
    cores, n_cpus, ticket = host.cores(), len(host.allowed_cpus()), object()

    def n_threads() -> int:
        if fixed or cores == 1:
            return fixed or 1
        free = min(cores, n_cpus - _neighbours.update())
        return max(1, free // len(set(_busy.copy().values())))

    if not _busy:
        _neighbours.note_start(n_cpus)
    _busy[ticket] = turn or ticket
    try:
        yield n_threads
    finally:
        del _busy[ticket]
        _neighbours.note_end()
