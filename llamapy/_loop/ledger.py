"""Which tokens each of the engine's sequences holds, and which cells of the cache they share.

The ledger only compares tokens and counts them, one cell each. It calls no engine: it lists the edits that
bring the real cache into line, for the next step.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from .prefix_tree import Node, PrefixTree
from .requests import Pin
from .step import Copy, Edit, Limits, Restore, Trim


@dataclass(eq=False)
class Slot:
    """One of the engine's sequences. It is busy while a request runs in it, and then stays cached."""

    seq: int
    leaf: Node
    busy: bool = False
    last_used: int = 0
    pin: weakref.ref[Pin] | None = None
    window_start: float = 0

    @property
    def length(self) -> int:
        return self.leaf.end

    @property
    def pinned(self) -> bool:
        return self.pin is not None and self.pin() is not None

    @property
    def own_cells(self) -> int:
        return len(self.leaf.tokens) if len(self.leaf.seqs) == 1 else 0


@dataclass(frozen=True)
class Prefix:
    """The first `length` tokens of `source`."""

    source: Slot | None = None
    length: int = 0


class Ledger:
    """Counts cells exactly, so that the engine is never given a batch that it has no room for."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._tree = PrefixTree()
        self._edits: list[Edit] = []
        self._clock = itertools.count(1)
        self.slots = [Slot(seq, self._tree.root) for seq in range(limits.n_seq_max)]

    @property
    def free_cells(self) -> int:
        return self._limits.n_ctx - self._tree.cells

    @property
    def busy_cells(self) -> int:
        return self._tree.locked_cells

    def take_edits(self) -> list[Edit]:
        edits, self._edits = self._edits, []
        return edits

    def longest_prefix(self, tokens: list[int], limit: int) -> Prefix:
        """The most of the first `limit` tokens that a request can start from."""
        for length, node in self._tree.matches(tokens, limit):
            holders = (self.slots[seq] for seq in node.seqs)
            usable = [slot for slot in holders if self._can_resume(slot, length)]
            if usable:
                return Prefix(min(usable, key=lambda slot: (slot.busy, slot.length, slot.seq)), length)
        return Prefix()

    def _can_resume(self, slot: Slot, length: int) -> bool:
        """Whether a token at position `length` would find all that it depends on."""
        if not self._limits.rewinds:
            return length == slot.length
        return slot.window_start <= max(0, length - self._limits.window)

    def claim(self, prefix: Prefix) -> Slot:
        """An idle slot, made busy, that holds `prefix`."""
        slot = self._choose_slot(prefix)
        if slot is not prefix.source:
            self.trim(slot, 0)
            if prefix.source:
                self._copy(prefix.source, slot)
        self.trim(slot, prefix.length)
        if not slot.length:
            slot.window_start = 0
        slot.busy = True
        slot.pin = None
        self._tree.lock(slot.leaf)
        return slot

    def _choose_slot(self, prefix: Prefix) -> Slot:
        source = prefix.source
        others = [slot for slot in self.slots if not slot.busy and slot is not source]
        if source and not source.busy:
            # Recurrent state cannot come back to where a pinned sequence left it.
            loses_nothing = prefix.length == source.length and (self._limits.rewinds or not source.pinned)
            if loses_nothing or not others:
                return source
        return min(
            others, key=lambda slot: (slot.pinned, slot.own_cells > 0, slot.length > 0, slot.last_used)
        )

    def release(self, slot: Slot, pin: Pin | None) -> None:
        self._tree.unlock(slot.leaf)
        slot.busy = False
        slot.last_used = next(self._clock)
        slot.pin = weakref.ref(pin) if pin else None

    def extend(self, slot: Slot, tokens: Sequence[int]) -> None:
        """Note that a busy slot has evaluated these tokens."""
        if tokens:
            slot.leaf = self._tree.extend(slot.leaf, slot.seq, tokens)

    def restore(self, slot: Slot, tokens: list[int], state: memoryview) -> None:
        """Replace what a busy slot holds by an exported state, if there is room."""
        self.trim(slot, 0)
        if self.make_room(len(tokens)):
            self._edits.append(Restore(slot.seq, state, len(tokens)))
            self.extend(slot, tokens)
            slot.window_start = max(0, len(tokens) - self._limits.window) if self._limits.window else 0

    def _copy(self, source: Slot, target: Slot) -> None:
        self._edits.append(Copy(target.seq, source.seq))
        self._tree.share(source.leaf, target.seq)
        target.leaf = source.leaf
        target.window_start = source.window_start

    def trim(self, slot: Slot, length: int) -> None:
        """Keep the first `length` tokens, or none if the memory cannot rewind."""
        if length < slot.length:
            self._cut(slot, length if self._limits.rewinds else 0)

    def _cut(self, slot: Slot, length: int) -> None:
        self._edits.append(Trim(slot.seq, length))
        if slot.busy:
            self._tree.unlock(slot.leaf)
        slot.leaf = self._tree.cut(slot.leaf, slot.seq, length)
        if slot.busy:
            self._tree.lock(slot.leaf)
        if not length:
            slot.window_start = 0

    def clear(self) -> None:
        for slot in self.slots:
            self._cut(slot, 0)

    def roll_back(self, slots: Iterable[Slot]) -> None:
        """Remove whatever an interrupted batch left in these slots."""
        if not self._limits.rewinds:  # the state is updated in place, and neighbours' is moved about too
            self.clear()
            return
        for slot in slots:
            self._cut(slot, slot.length if self._can_resume(slot, slot.length) else 0)

    def busy_length(self, slot: Slot) -> int:
        """How many of the slot's leading cells some running request needs."""
        return self._tree.locked_length(slot.leaf)

    def make_room(self, cells: int) -> bool:
        """Evict idle tokens, from the end of the least wanted slot, until `cells` are free."""
        if self.free_cells >= cells:
            return True
        idle = [slot for slot in self.slots if not slot.busy]
        for slot in sorted(idle, key=lambda slot: (slot.pinned, slot.last_used)):
            # A little more than is needed, because each cut scans the whole cache.
            wanted = cells - self.free_cells + self._limits.n_ctx // 64
            self.trim(slot, slot.length - wanted if slot.own_cells >= wanted else self.busy_length(slot))
            if self.free_cells >= cells:
                return True
        return False
