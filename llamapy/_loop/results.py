"""What generation and scoring return."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, Generic, Literal

import numpy as np
from numpy.typing import NDArray
from typing_extensions import TypeVar

from .._reply.calls import ToolCall, ToolCallDelta, as_message

FinishReason = Literal["stop", "length", "tool_calls", "cancelled"]
Parsed = TypeVar("Parsed", covariant=True, default=Any)


@dataclass(frozen=True)
class Logprob:
    """A token's log-probability under the model's raw logits, and the likeliest tokens', best first."""

    token: int
    logprob: float
    top: dict[int, float]


@dataclass(frozen=True)
class CacheUsage:
    """What a context has cached, over all its replicas.

    The cache holds `tokens`, and has room for `capacity` before it must grow or evict. `evictions` counts the
    conversations that have had to leave it, and `stored_bytes` is the host memory that such ones take now.
    """

    tokens: int = 0
    capacity: int = 0
    evictions: int = 0
    stored_bytes: int = 0


@dataclass(frozen=True)
class Usage:
    """Counts of tokens. `cached_tokens` are those of the prompt that did not have to be evaluated.

    `draft_tokens` were proposed by a drafter, and `accepted_tokens` of them were right. `dropped_messages`
    is how many of the conversation's messages a context shift left out of the prompt.
    """

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    draft_tokens: int = 0
    accepted_tokens: int = 0
    dropped_messages: int = 0


@dataclass(frozen=True)
class Timings:
    """Seconds spent waiting for a place, from then to the first token, and from then to the last."""

    queued: float
    prompt: float
    generation: float


@dataclass(slots=True)
class Chunk:
    """What one step added to a reply. Only the last has a `finish_reason`, and any `tool_calls`.

    `tool_call_deltas` are the parts of calls as they are written. One that is cut short never becomes a call.
    """

    text: str
    tokens: list[int]
    reasoning: str
    logprobs: list[Logprob] | None
    tool_calls: list[ToolCall]
    finish_reason: FinishReason | None
    tool_call_deltas: list[ToolCallDelta] = field(default_factory=list)


@dataclass(frozen=True)
class Completion(Generic[Parsed]):
    """A whole reply. `tokens` include those of a stop string, but not the token that ends a generation.

    `parsed` is the value of a reply to a `schema`, and None if that was cut short. `stop_string` is the one
    that ended the reply, if any did, and `stop_token` the token with which the model ended it.
    """

    text: str
    tokens: list[int] = field(repr=False)
    finish_reason: FinishReason
    usage: Usage
    timings: Timings = field(repr=False, compare=False)
    logprobs: list[Logprob] | None = field(repr=False)
    parsed: Parsed
    tool_calls: list[ToolCall]
    reasoning: str | None
    stop_string: str | None = field(default=None, repr=False)
    stop_token: int | None = field(default=None, repr=False)

    def __str__(self) -> str:
        return self.text

    @property
    def message(self) -> dict[str, Any]:
        """The reply as an OpenAI-style message, to append to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [as_message(call) for call in self.tool_calls]
        return message


@dataclass(frozen=True, eq=False)
class Score:
    """The log-probability of each token, given all before it. The first token of a whole text has none.

    `top` has the likeliest tokens in the place of each, best first, if they were asked for.
    """

    tokens: list[int] = field(repr=False)
    logprobs: NDArray[np.float32]
    top: list[dict[int, float]] | None = field(default=None, repr=False)

    @property
    def perplexity(self) -> float:
        mean = float(self.logprobs.mean(dtype=np.float64))
        return math.exp(-mean) if mean > -700 else math.inf
