"""Which tokens each of the engine's sequences holds, and which cells of the cache they share."""

from __future__ import annotations

import itertools
import operator
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol


class Memory(Protocol):
    """The part of a context that the cache edits."""

    n_ctx: int
    n_seq_max: int
    rewinds: bool  # False for recurrent state, which exists only as of its last token

    def clear(self, seqs: Iterable[int]) -> None: ...
    def trim(self, seq: int, length: int) -> bool: ...
    def copy(self, source: int, target: int) -> None: ...
    def can_resume(self, seq: int, length: int) -> bool: ...


class Hold:
    """While one of these is alive, the slot that it was left on is the last to be evicted."""


@dataclass(eq=False)
class Slot:
    seq: int
    tokens: list[int] = field(default_factory=list)
    shared: dict[Slot, int] = field(default_factory=dict)  # how many leading cells another slot also uses
    busy: bool = False
    last_used: int = 0
    hold: weakref.ref[Hold] | None = None

    @property
    def held(self) -> bool:
        return self.hold is not None and self.hold() is not None

    @property
    def own_cells(self) -> int:
        return len(self.tokens) - max(self.shared.values(), default=0)


def common_prefix(a: Sequence[int], b: Sequence[int]) -> int:
    return next(itertools.compress(itertools.count(), map(operator.ne, a, b)), min(len(a), len(b)))


class Cache:
    """Counts cells exactly, so that the engine is never given a batch that it has no room for."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.slots = [Slot(seq) for seq in range(memory.n_seq_max)]
        self.free = memory.n_ctx
        self._clock = itertools.count(1)

    def best_prefix(self, tokens: Sequence[int], limit: int) -> tuple[Slot | None, int]:
        """The slot from which most of the first `limit` tokens can be had, and how many."""
        best, most = None, 0
        for slot in sorted(self.slots, key=lambda slot: (slot.busy, len(slot.tokens))):
            length = min(common_prefix(slot.tokens, tokens), limit)
            whole = self.memory.rewinds or length == len(slot.tokens)
            if length > most and whole and self.memory.can_resume(slot.seq, length):
                best, most = slot, length
        return best, most

    def claim(self, source: Slot | None, length: int) -> Slot:
        """An idle slot, made busy, with `source`'s first `length` tokens, or fewer if they cannot be kept."""
        idle = [slot for slot in self.slots if not slot.busy and slot is not source]
        if source and not source.busy:
            loses_nothing = length == len(source.tokens) and (self.memory.rewinds or not source.held)
            if loses_nothing or not idle:
                idle = [source]
        slot = min(idle, key=lambda slot: (slot.held, slot.own_cells > 0, bool(slot.tokens), slot.last_used))
        if slot is not source:
            self.trim(slot, 0)
            if source:
                self._copy(source, slot)
        self.trim(slot, length)
        slot.busy, slot.hold = True, None
        return slot

    def release(self, slot: Slot, hold: Hold | None) -> None:
        slot.busy, slot.last_used = False, next(self._clock)
        slot.hold = weakref.ref(hold) if hold else None

    def extend(self, slot: Slot, tokens: Sequence[int]) -> None:
        slot.tokens += tokens
        self.free -= len(tokens)

    def _copy(self, source: Slot, target: Slot) -> None:
        self.memory.copy(source.seq, target.seq)
        target.tokens = source.tokens.copy()
        for other, length in [*source.shared.items(), (source, len(source.tokens))]:
            target.shared[other] = other.shared[target] = length

    def trim(self, slot: Slot, length: int) -> None:
        """Keep the first `length` tokens, or none if the memory cannot rewind."""
        if length < len(slot.tokens):
            self._cut(slot, length)

    def roll_back(self, slots: Iterable[Slot]) -> None:
        """Remove whatever an interrupted evaluation left in these slots."""
        # Recurrent state is updated in place, and neighbours' is moved about too.
        for slot in slots if self.memory.rewinds else self.slots:
            length = len(slot.tokens)
            self._cut(slot, length if self.memory.can_resume(slot.seq, length) else 0)

    def _cut(self, slot: Slot, length: int) -> None:
        if not (length and self.memory.rewinds and self.memory.trim(slot.seq, length)):
            self.memory.clear([slot.seq])
            length = 0
        self.free += min(slot.own_cells, len(slot.tokens) - length)
        del slot.tokens[length:]
        for other, shared in list(slot.shared.items()):
            slot.shared[other] = other.shared[slot] = min(shared, length)
            if not length:
                del slot.shared[other], other.shared[slot]

    def shared_with_busy(self, slot: Slot) -> int:
        """How many of the slot's cells a running job needs."""
        if slot.busy:
            return len(slot.tokens)
        return max((length for other, length in slot.shared.items() if other.busy), default=0)

    def busy_cells(self) -> int:
        total = 0
        for slot in filter(operator.attrgetter("busy"), self.slots):
            counted = (length for other, length in slot.shared.items() if other.busy and other.seq < slot.seq)
            total += len(slot.tokens) - max(counted, default=0)
        return total

    def make_room(self, cells: int) -> bool:
        """Evict idle tokens, from the end of the least wanted slot, until `cells` are free."""
        if self.free >= cells:
            return True
        idle = (slot for slot in self.slots if not slot.busy)
        for slot in sorted(idle, key=lambda slot: (slot.held, slot.last_used)):
            # A little more than is needed, because each cut scans the whole cache.
            wanted = cells - self.free + self.memory.n_ctx // 64
            floor = self.shared_with_busy(slot)
            self.trim(slot, len(slot.tokens) - wanted if slot.own_cells >= wanted else floor)
            if self.free >= cells:
                return True
        return False
