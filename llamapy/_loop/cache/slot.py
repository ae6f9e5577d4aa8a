"""One of the engine's sequences, as the cache's manager sees it, and a prefix to start from."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field

from ..._safe.spans import Spans
from ..requests import Pin
from ..store.conversation import Conversation
from .edits import Snapshot
from .prefix_tree import RadixNode


@dataclass(eq=False)
class Slot:
    """One of the engine's sequences. It is busy while a request runs in it, and then stays cached."""

    seq: int
    leaf: RadixNode
    busy: bool = False
    last_used: int = 0
    pin: weakref.ref[Pin] | None = None
    window_start: float = 0
    checkpoints: list[Snapshot] = field(default_factory=list)  # earliest first
    spans: Spans = field(default_factory=Spans)
    reach: int = 0  # about how far into a shared cache its cells lie
    n_prompt: int = 0  # of the last request that left it
    n_to_store: int = 0  # the tokens that requests have left in it. What an eviction leaves does not count.

    @property
    def length(self) -> int:
        return self.leaf.end

    @property
    def mrope_offset(self) -> int:
        return self.spans.mrope_offset(self.length)

    @property
    def pinned(self) -> bool:
        return self.pin is not None and self.pin() is not None

    @property
    def own_cells(self) -> int:
        return len(self.leaf.tokens) if len(self.leaf.seqs) == 1 else 0

    @property
    def worth(self) -> tuple[bool, bool, bool, int]:
        """Its rank among idle slots. The lowest is the first to be reused."""
        return self.pinned, self.own_cells > 0, self.length > 0, self.last_used

    def mostly_lies_within(self, length: int) -> bool:
        """Tell whether a request that uses this many of its tokens keeps at least half of its own cells."""
        return 2 * (self.length - length) <= self.own_cells


@dataclass(frozen=True)
class Prefix:
    """The first `length` tokens of `source`, or of a `conversation` from the store.

    If `checkpoint` is set, the source has moved on, and must be rewound to it. `n_matched` is how many tokens
    match some in the cache, whether or not they can be reused.
    """

    source: Slot | None = None
    length: int = 0
    checkpoint: Snapshot | None = None
    conversation: Conversation | None = None
    n_matched: int = 0
    in_place: bool = False  # the source must be taken over, since a copy could not have its window
