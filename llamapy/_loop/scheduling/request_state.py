"""What the scheduler knows of one request."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto

from ..._safe.spans import Encoded, Span, Spans
from ..requests import EvaluateRequest, GenerateRequest, LoopRequest, ScoreRequest
from ..store.conversation import Conversation


class RequestStatus(Enum):
    WAITING = auto()  # it is new, or has been preempted
    WAITING_FOR_LEADER = auto()  # a running request is about to evaluate tokens that this one can share
    WAITING_FOR_DISK = auto()  # and so do those behind it
    WAITING_FOR_ROOM = auto()  # the disk has answered
    WAITING_FOR_READER = auto()  # it is paced, and has left its slot and the queue
    RUNNING = auto()
    SUSPECT = auto()  # its batch had a NaN, so it evaluates those tokens again, alone


@dataclass(eq=False)
class RequestState:
    """How far a request has come. A preempted request keeps this, and resumes from what is still cached."""

    request: LoopRequest
    serial: int  # requests and commands are numbered as they arrive
    tokens: list[int]  # the request's, and those generated since
    spans: Spans
    status: RequestStatus = RequestStatus.WAITING
    n_cached: int | None = None  # how many tokens it found in the cache when it first ran
    n_generated: int = 0
    n_scored: int = 0
    n_overtaken: int = 0  # how many later requests have started while it waited for room
    pause_at: int = 0  # a position at which a waiting request wants to copy this one's recurrent state
    checkpoints_at: list[int] = field(default_factory=list)  # positions still to come, in order
    encoded: dict[int, Encoded | None] = field(default_factory=dict)  # None while the projector has the span
    # Each of these belongs to one status.
    leader: RequestState | None = None  # WAITING_FOR_LEADER
    n_shared: int = 0  # WAITING_FOR_LEADER: how many of the leader's tokens
    from_disk: Conversation | None = None  # WAITING_FOR_ROOM
    suspect_until: int = 0  # SUSPECT: the position at which it is cleared

    @property
    def has_started(self) -> bool:
        return self.n_cached is not None

    @property
    def tokens_left(self) -> int:
        """How many more tokens it may generate."""
        return self.request.max_tokens - self.n_generated if isinstance(self.request, GenerateRequest) else 0

    @property
    def is_paced(self) -> bool:
        return isinstance(self.request, GenerateRequest) and self.request.is_paced

    def n_reusable(self, adapters: str) -> int:
        """Count the leading tokens that may come from the cache. The rest are evaluated for their logits."""
        request = self.request
        if not request.cache_prompt or not self.tokens:
            return 0
        if isinstance(request, ScoreRequest):
            return request.first_scored + self.n_scored
        if self._knows_logits(adapters):
            return len(self.tokens)
        return self.spans.round_down(len(self.tokens) - 1)

    def saved_state(self, adapters: str) -> memoryview | None:
        """Return the state of a saved sequence, if the request may start from that."""
        request = self.request
        if isinstance(request, EvaluateRequest) and self._knows_logits(adapters) and not self.has_started:
            return request.state
        return None

    def _knows_logits(self, adapters: str) -> bool:
        logits = self.request.logits
        return logits is not None and logits.adapters == adapters and not self.n_generated

    def span_at(self, index: int) -> Span | None:
        token = self.tokens[index] if self.spans and index < len(self.tokens) else None
        return token if isinstance(token, Span) else None

    def spans_to_encode(self, n_held: int) -> list[Span]:
        """List the spans after `n_held` tokens that are not ready, unless the projector has others of its."""
        if any(each is None for each in self.encoded.values()):
            return []
        spans = (self.span_at(placed.start) for placed in self.spans if placed.start >= n_held)
        return list(dict.fromkeys(span for span in spans if span and span not in self.encoded))

    def drop_oldest(self, n_keep: int, n_latest: int) -> None:
        """Keep that many tokens at each end, or fewer where that would cut a span."""
        del self.tokens[self.spans.round_down(n_keep) : self.spans.round_up(len(self.tokens) - n_latest)]
        self.spans = Spans.of(self.tokens)
