"""A conversation that has left the cache, and how much of one a later prompt can use."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from ..._safe.spans import Spans
from ..cache.edits import Snapshot
from ..step import Limits


def pack(tokens: list[int]) -> bytes:
    """Turn tokens into int64s. A span's number is a hash of its medium, of which 63 bits are kept."""
    return np.array([token if token >= 0 else token % -(2**63) for token in tokens], "<i8").tobytes()


@dataclass(eq=False)
class Conversation:
    adapters: str
    tokens: list[int]
    snapshot: Snapshot
    checkpoints: list[Snapshot]
    spans: Spans
    n_prompt: int  # the tokens before its last reply
    serial: int = field(default_factory=itertools.count().__next__)  # higher is younger

    @property
    def length(self) -> int:
        return len(self.tokens)

    @property
    def size(self) -> int:
        return self.snapshot.size + sum(checkpoint.size for checkpoint in self.checkpoints)

    @functools.cached_property
    def packed(self) -> bytes:
        return pack(self.tokens)


class Held(Protocol):
    """Tokens whose state is in a slot, in host memory or in a file."""

    @property
    def length(self) -> int: ...
    @property
    def spans(self) -> Spans: ...
    @property
    def checkpoints(self) -> list[Snapshot]: ...


class ResumePoint(NamedTuple):
    """How many tokens can be reused, and any checkpoint that their state must be rewound to."""

    length: int
    checkpoint: Snapshot | None = None


def window_start(held: Held, length: int, limits: Limits) -> int:
    """Return the oldest position that the token after the first `length` attends to, itself counted."""
    return max(0, length - held.spans.mrope_offset(length) - limits.window + 1) if limits.window else 0


def can_resume(held: Held, oldest_held: float, length: int, limits: Limits) -> bool:
    """Tell whether the token after the first `length` would find all that it depends on."""
    if not limits.can_truncate:
        return length == held.length
    return oldest_held <= window_start(held, length, limits)


def latest_checkpoint(held: Held, limit: int) -> Snapshot | None:
    return next((checkpoint for checkpoint in reversed(held.checkpoints) if checkpoint.length <= limit), None)


def resume_point(stored: Held, n_matched: int, limits: Limits) -> ResumePoint:
    """Find how much of a stored conversation a prompt can use. The engine stores only the latest window."""
    if can_resume(stored, window_start(stored, stored.length, limits), n_matched, limits):
        return ResumePoint(n_matched)
    checkpoint = latest_checkpoint(stored, n_matched)
    return ResumePoint(checkpoint.length if checkpoint else 0, checkpoint)
