"""Divides a step's tokens among the running requests."""

from __future__ import annotations

from ..cache.slot import Slot
from ..requests import ScoreRequest
from ..step import Entry, Limits
from .request_state import RequestState

Running = dict[RequestState, Slot]

_CPU_SLICE = 64  # caps the prompt tokens of a CPU's step, so that running streams keep their latency


def scheduled_token_counts(running: Running, limits: Limits, took_span: bool) -> dict[RequestState, int]:
    """Count each request's tokens in the next batch. A span needs one to itself, so they alternate."""
    pending, ready = {}, None
    for state, slot in running.items():
        span = state.span_at(slot.length)
        if not span:
            pending[state] = len(state.tokens) - slot.length
        elif state.encoded.get(span):
            ready = ready or {state: span.shape.n_tokens}
    return ready if ready and not (pending and took_span) else _divide_budget(pending, running, limits)


def _divide_budget(
    pending: dict[RequestState, int], running: Running, limits: Limits
) -> dict[RequestState, int]:
    """Split a step's tokens evenly, and give what the short requests leave to the long ones."""
    if max(pending.values(), default=0) <= 1:
        return pending
    budget = _token_budget(running, limits, min(pending.values()))
    n_scoring = sum(isinstance(state.request, ScoreRequest) for state in pending)
    counts: dict[RequestState, int] = {}
    for state in sorted(pending, key=pending.__getitem__):
        even_part = budget // (len(pending) - len(counts))
        counts[state] = min(
            pending[state], even_part, _most_tokens(state, running[state].length, n_scoring, limits)
        )
        budget -= counts[state]
    return counts


def _token_budget(running: Running, limits: Limits, shortest: int) -> int:
    """Choose a batch's size. It is small while a reply streams, or a short prompt is beside a long one."""
    longest = max(len(state.tokens) - slot.length for state, slot in running.items())
    has_short_and_long = shortest <= _CPU_SLICE and longest >= limits.n_ubatch
    stalls_a_stream = len(running) > 1 and (has_short_and_long or any(state.n_generated for state in running))
    if limits.on_gpu:
        return limits.n_ubatch if stalls_a_stream else limits.n_batch
    return min(limits.n_ubatch, _CPU_SLICE + len(running)) if stalls_a_stream else limits.n_ubatch


def _most_tokens(state: RequestState, position: int, n_scoring: int, limits: Limits) -> int:
    """Limit a request's part. It ends before a span, and wherever a checkpoint or a copy is to be taken."""
    end = state.spans.next_start(position) or len(state.tokens)
    cannot_go_back = limits.checkpoint_ram or not limits.can_truncate
    if cannot_go_back and state.pause_at > position:
        end = min(end, state.pause_at)
    if state.checkpoints_at:
        end = min(end, state.checkpoints_at[0])
    if isinstance(state.request, ScoreRequest):
        n_rows = max(1, limits.n_scored // n_scoring)
        end = min(end, state.request.first_scored + state.n_scored + n_rows)
    return end - position


def entry_for(state: RequestState, slot: Slot, count: int) -> Entry:
    request, start = state.request, slot.length
    end = start + count
    is_last = end == len(state.tokens)
    if isinstance(request, ScoreRequest):
        n_logits = max(0, end - (request.first_scored + state.n_scored))
    else:
        n_logits = 1 if is_last and count else 0
    span = state.span_at(start)
    encoded = state.encoded[span] if span else None
    return Entry(
        request, slot.seq, start, state.tokens[start:end], n_logits, is_last, slot.mrope_offset, encoded
    )
