"""What callers ask of a context. A request is plain data, already checked. Only its guide ever changes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

if TYPE_CHECKING:
    from .._reply.guide import Guide
    from .._safe.sampler import Sampling

# From the tokens so far, the prompt's included, and the next token's logits, to other logits.
LogitsProcessor = Callable[[NDArray[np.int32], NDArray[np.float32]], ArrayLike]


class Pin:
    """While one of these is alive, the tokens of the request that carried it are the last to be evicted."""


class Logits(NamedTuple):
    """A row of logits, and the name of the adapters under which it was computed."""

    values: NDArray[np.float32]
    adapters: str


class Branch(NamedTuple):
    """Marks one of several requests that part after `start` tokens. Only those may be worth storing."""

    start: int
    is_worth_storing: bool


@dataclass(frozen=True, eq=False, kw_only=True)
class LoopRequest:
    """Wants `tokens` in the cache. `logits`, if known, are those that follow them."""

    tokens: list[int]
    logits: Logits | None = None
    cache_prompt: bool = True
    pin: Pin | None = None
    branch: Branch | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class GenerateRequest(LoopRequest):
    """Adds up to `max_tokens`. With `n_keep`, a full context drops old tokens, but not the first `n_keep`."""

    max_tokens: int
    sampling: Sampling
    guide: Guide | None = None
    logits_processor: LogitsProcessor | None = None
    n_keep: int | None = None
    is_paced: bool = False  # it samples a token only when its reader asks for one


@dataclass(frozen=True, eq=False, kw_only=True)
class EvaluateRequest(LoopRequest):
    """Wants the logits after the tokens. A saved `state` of theirs is tried before they are evaluated."""

    state: memoryview | None = None
    exports_state: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class ScoreRequest(LoopRequest):
    """Wants the log-probabilities of `targets`. The last target is predicted by the last token."""

    targets: list[int]
    n_top: int = 0  # likeliest tokens to report beside each

    @property
    def first_scored(self) -> int:
        """The position whose logits give the first target's."""
        return len(self.tokens) - len(self.targets)
