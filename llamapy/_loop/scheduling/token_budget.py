"""Divides a step's tokens among the running requests.

Every reply gets its next token. Prompts are finished one after another, as they came, so that the first to
come does not wait for all the others. A much shorter prompt goes before the oldest, but not twice in a row.
"""

from __future__ import annotations

from ..cache.slot import Slot
from ..requests import ScoreRequest
from ..step import Entry, Limits
from .request_state import RequestState

Running = dict[RequestState, Slot]
Counts = dict[RequestState, int]

_CPU_SLICE = 64  # caps the prompt tokens of a CPU's step, so that running streams keep their pace
_MUCH_SHORTER = 4  # times
_WORTH_A_STEP = 2048  # cells. A GPU reads all its weights in the time that a prompt's tokens read so many.


class TokenBudget:
    """Remembers who was left out of the last batch, and so comes first in the next."""

    def __init__(self) -> None:
        self._owes_text = False  # a span had the batch to itself
        self._owes_replies = False  # prompts had it to themselves
        self._owes_oldest = False  # shorter prompts went before it

    def divide(self, running: Running, limits: Limits) -> Counts:
        """Count each request's tokens in the next batch. A span needs one to itself."""
        replies, prompts, span = _pending(running)
        if span and not ((replies or prompts) and self._owes_text):
            return span
        if not prompts:
            return _evenly(replies, running, limits.n_ubatch, limits)
        if replies and _keeps_prompts_apart(replies, running, limits):
            if self._owes_replies:
                return _evenly(replies, running, limits.n_ubatch, limits)
            return self._in_order(prompts, running, limits.n_ubatch, limits)
        counts = _evenly(replies, running, limits.n_ubatch - 1, limits)
        budget, n_step = limits.n_prompt_step or limits.n_ubatch, max(limits.n_prompt_step, limits.n_ubatch)
        if any(state.n_generated for state in replies):
            budget, n_step = limits.n_ubatch if limits.on_gpu else _CPU_SLICE, limits.n_ubatch
        return counts | self._in_order(prompts, running, min(budget, n_step - sum(counts.values())), limits)

    def note(self, counts: Counts, running: Running) -> None:
        """Note that a batch with these counts is about to run."""
        replies, prompts, span = _pending(running)
        self._owes_text = bool(span) and span == counts
        self._owes_replies = not replies.keys() <= counts.keys()
        if prompts.keys() & counts.keys():
            self._owes_oldest = next(iter(prompts)) not in counts

    @staticmethod
    def leaves_out(counts: Counts, running: Running) -> bool:
        """Tell whether a request with text to evaluate has no part in the batch."""
        replies, prompts, _ = _pending(running)
        return any(state not in counts for state in replies | prompts)

    def _in_order(self, prompts: Counts, running: Running, budget: int, limits: Limits) -> Counts:
        order, n_oldest = list(prompts), next(iter(prompts.values()))
        shorter = [state for state in order if _MUCH_SHORTER * prompts[state] <= n_oldest]
        if shorter and not self._owes_oldest and n_oldest > budget:
            # On a CPU, a step's time goes by its tokens, so filling it up would only delay the short ones.
            others = [state for state in order if state not in shorter] if limits.on_gpu else []
            order = sorted(shorter, key=prompts.__getitem__) + others
        counts, n_rows = {}, limits.n_scored
        for state in order:
            position = running[state].length
            if count := min(prompts[state], budget, _most_tokens(state, position, n_rows, limits)):
                counts[state] = count
                budget -= count
                n_rows -= _n_scored(state, position + count)
        return counts


def _pending(running: Running) -> tuple[Counts, Counts, Counts]:
    """Count the tokens still to be evaluated: of replies, of prompts, and of one span that is ready."""
    replies, prompts, ready = {}, {}, dict[RequestState, int]()
    for state, slot in running.items():
        count = len(state.tokens) - slot.length
        if span := state.span_at(slot.length):
            ready = ready or ({state: span.shape.n_tokens} if state.encoded.get(span) else {})
        elif count == 0 or (state.n_generated and count <= _CPU_SLICE):  # a constraint may force several
            replies[state] = count
        else:
            prompts[state] = count
    return replies, prompts, ready


def _keeps_prompts_apart(replies: Counts, running: Running, limits: Limits) -> bool:
    """Tell whether prompts need steps of their own, so as not to read the replies' cells.

    The engine gives each sequence only its own cells if all have as many tokens in the batch.
    """
    return limits.gathers_on_gpu and sum(running[state].own_cells for state in replies) > _WORTH_A_STEP


def _evenly(pending: Counts, running: Running, budget: int, limits: Limits) -> Counts:
    """Split a budget evenly, and give what the short requests leave to the long ones."""
    if max(pending.values(), default=0) <= 1:
        return pending
    counts: Counts = {}
    for state in sorted(pending, key=pending.__getitem__):
        even_part = budget // (len(pending) - len(counts))
        counts[state] = min(pending[state], even_part, _most_tokens(state, running[state].length, 0, limits))
        budget -= counts[state]
    return counts


def _most_tokens(state: RequestState, position: int, n_rows: int, limits: Limits) -> int:
    """Limit a request's part. It ends before a span, and wherever a checkpoint or a copy is to be taken."""
    end = state.spans.next_start(position) or len(state.tokens)
    cannot_go_back = limits.checkpoint_ram or not limits.can_truncate
    if cannot_go_back and state.pause_at > position:
        end = min(end, state.pause_at)
    if state.checkpoints_at:
        end = min(end, state.checkpoints_at[0])
    if isinstance(state.request, ScoreRequest):
        end = min(end, state.request.first_scored + state.n_scored + n_rows)
    return max(0, end - position)


def _n_scored(state: RequestState, end: int) -> int:
    """Count the rows of logits that a part which ends here needs for scoring."""
    request = state.request
    return max(0, end - request.first_scored - state.n_scored) if isinstance(request, ScoreRequest) else 0


def entry_for(state: RequestState, slot: Slot, count: int) -> Entry:
    request, start = state.request, slot.length
    end = start + count
    is_last = end == len(state.tokens)
    n_logits = _n_scored(state, end) if isinstance(request, ScoreRequest) else int(is_last and count > 0)
    span = state.span_at(start)
    encoded = state.encoded[span] if span else None
    return Entry(
        request, slot.seq, start, state.tokens[start:end], n_logits, is_last, slot.mrope_offset, encoded
    )
