"""The heads of a folder's files, sorted by their tokens, so that a lookup takes no longer among many."""

from __future__ import annotations

import bisect
import threading
from typing import NamedTuple

import numpy as np

from .disk_file import Head

# Files on each side of a prompt's place. The nearest has its longest prefix, but may lack a checkpoint there.
_NEIGHBOURS = 16


class Neighbour(NamedTuple):
    name: str
    head: Head
    n_matched: int


class DiskIndex:
    """Finds the files that begin most like a prompt. Any thread may use it, and none waits for a disk."""

    def __init__(self) -> None:
        self._heads: dict[str, Head] = {}
        self._sorted: list[tuple[bytes, bytes, str]] = []  # each file's key, tokens and name
        self._lock = threading.RLock()

    def add(self, name: str, head: Head) -> None:
        with self._lock:
            self.discard(name)
            self._heads[name] = head
            bisect.insort(self._sorted, (head.key, head.packed, name))

    def discard(self, name: str) -> None:
        with self._lock:
            if head := self._heads.pop(name, None):
                del self._sorted[bisect.bisect_left(self._sorted, (head.key, head.packed, name))]

    def neighbours(self, key: bytes, packed: bytes) -> list[Neighbour]:
        with self._lock:
            place = bisect.bisect_left(self._sorted, (key, packed))
            near = self._sorted[max(0, place - _NEIGHBOURS) : place + _NEIGHBOURS]
            heads = {name: self._heads[name] for other, _, name in near if other == key}
        return [Neighbour(name, head, _n_matched(head.packed, packed)) for name, head in heads.items()]


def _n_matched(a: bytes, b: bytes) -> int:
    count = min(len(a), len(b)) // 8
    differs = np.frombuffer(a, "<i8", count) != np.frombuffer(b, "<i8", count)
    return int(differs.argmax()) if differs.any() else count
