"""Decides whether a waiting request can start, and from which cached tokens. It changes nothing."""

from __future__ import annotations

from dataclasses import dataclass

from ..._util.prefixes import common_prefix
from ..cache.growth import Growth
from ..cache.manager import WORTH_RESTORING, KVCacheManager
from ..cache.slot import Prefix, Slot
from ..step import GrowStep, LookUpStep
from .request_state import RequestState, RequestStatus

WORTH_SHARING = 16  # tokens, for which a request waits on another, or a checkpoint is taken
_HEADROOM = 64  # cells set aside for each reply, so that a request just admitted is not preempted


@dataclass(slots=True)
class Start:
    prefix: Prefix


@dataclass(slots=True)
class Follow:
    """Wait until a running request has evaluated the tokens that both begin with."""

    leader: RequestState
    n_shared: int


@dataclass(slots=True)
class NoRoom:
    """Wait until running requests have ended."""


@dataclass(slots=True)
class Lengthen:
    """Make the streams long enough for a stored conversation, or else start from `cached`."""

    length: int
    cached: Prefix


Verdict = Start | Follow | NoRoom | Lengthen | GrowStep | LookUpStep


class Admission:
    """One pass over the waiting requests. It counts the cells that the running ones have yet to fill."""

    def __init__(self, cache: KVCacheManager, running: dict[RequestState, Slot], growth: Growth) -> None:
        self._cache, self._limits, self._running, self._growth = cache, cache.limits, running, growth
        self._promised = sum(self._cells_to_come(state, slot.length) for state, slot in running.items())

    def count_in(self, state: RequestState) -> None:
        """Set cells aside for a request that has just started."""
        self._promised += self._cells_to_come(state, self._running[state].length)

    def decide(self, state: RequestState) -> Verdict:
        leader = state.leader
        if leader and leader in self._running and self._running[leader].length < state.n_shared:
            return Follow(leader, state.n_shared)
        n_reusable = state.n_reusable(self._cache.adapters)
        cached = self._cache.longest_prefix(state.tokens, n_reusable)
        return self._find_leader(state, n_reusable, cached.length) or self._start(state, n_reusable, cached)

    def _find_leader(self, state: RequestState, n_reusable: int, n_cached: int) -> Follow | None:
        """Find a running request that is about to evaluate much more of this prompt than is cached."""
        for leader, slot in self._running.items():
            least = max(slot.length + 1, n_cached + WORTH_SHARING)
            if least > min(n_reusable, len(leader.tokens)):
                continue
            if leader.tokens[least - 1] != state.tokens[least - 1]:
                continue
            n_shared = min(common_prefix(leader.tokens, state.tokens), n_reusable)
            if n_shared >= least:
                return Follow(leader, n_shared)
        return None

    def _start(self, state: RequestState, n_reusable: int, cached: Prefix) -> Verdict:
        """Choose between the cache's prefix and the store's, or say what the request must wait for."""
        if (n_cells := self._cells_with(state, cached)) > self._limits.n_ctx:
            if grow := self._growth.step_for(n_cells, self._limits):
                return grow
            if self._running:
                return NoRoom()
        stored = self._cache.longer_in_store(state.tokens, n_reusable, cached, state.from_disk)
        least = (stored or cached).length + WORTH_RESTORING
        has_looked = state.status is RequestStatus.WAITING_FOR_ROOM
        if self._cache.store.has_disk and not has_looked and least <= n_reusable:
            return LookUpStep(state.request, state.tokens[:n_reusable], least)
        is_divided = self._limits.n_streams > 1
        if (
            is_divided
            and stored
            and stored.conversation
            and stored.conversation.length > self._limits.max_length
        ):
            return Lengthen(stored.conversation.length, cached)
        if not stored or (n_cells := self._cells_with(state, stored)) <= self._limits.n_ctx:
            return Start(stored or cached)
        return self._growth.step_for(n_cells, self._limits) or Start(cached)

    def _cells_to_come(self, state: RequestState, n_held: int) -> int:
        headroom = min(_HEADROOM, self._limits.n_ctx // (4 * self._limits.n_seq_max))
        return len(state.tokens) - n_held + min(state.tokens_left, headroom)

    def _cells_with(self, state: RequestState, prefix: Prefix) -> int:
        """Count the cells that the running requests will need, if this one joins them."""
        n_shared = 0
        if prefix.source and state.saved_state(self._cache.adapters) is None:
            n_shared = min(prefix.length, self._cache.busy_length(prefix.source))
        needed = self._cells_to_come(state, n_shared)
        if prefix.conversation:
            needed = max(needed, prefix.conversation.length)
        return self._cache.busy_cells + self._promised + needed
