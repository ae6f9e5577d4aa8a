"""Decides where to take checkpoints, for the caches that cannot step back to any token."""

from __future__ import annotations

from ..cache.manager import KVCacheManager
from ..cache.slot import Slot
from ..requests import GenerateRequest, ScoreRequest
from .admission import WORTH_SHARING
from .request_state import RequestState

# A template rewrites the last reply, and its header, on the next turn. This many tokens hold any header.
_HEADER = 32


def likely_forks(state: RequestState, slot: Slot, n_matched: int) -> list[int]:
    """List the positions, from the slot's own on, at which a later prompt may part from this one."""
    request, positions = state.request, set()
    if n_matched >= slot.length + WORTH_SHARING:  # an earlier one has, as after a system prompt
        positions.add(n_matched)
    if request.branch and request.branch.start >= slot.length:
        positions.add(request.branch.start)
    if isinstance(request, ScoreRequest) and request.first_scored:  # other choices follow the same prompt
        positions.add(request.first_scored)
    if request.branch or isinstance(request, ScoreRequest):
        return sorted(positions)
    before_header = len(state.tokens) - _HEADER
    if isinstance(request, GenerateRequest):
        before_header = max(before_header, slot.length)
    if state.spans:  # put it after a token of text, since only then can the engine confirm its position
        before_header = max(before_header, state.spans[-1].end + 1)
    latest = slot.checkpoints[-1].length if slot.checkpoints else 0
    if before_header >= max(slot.length, latest + WORTH_SHARING):
        positions.add(before_header)
    return sorted(positions)


def take_due_checkpoints(running: dict[RequestState, Slot], cache: KVCacheManager) -> None:
    for state, slot in running.items():
        while state.checkpoints_at and state.checkpoints_at[0] <= slot.length:
            is_due = state.checkpoints_at.pop(0) == slot.length
            if is_due and all(checkpoint.length != slot.length for checkpoint in slot.checkpoints):
                cache.checkpoint(slot)
