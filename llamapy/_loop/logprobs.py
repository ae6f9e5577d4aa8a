"""Log-probabilities, from a row of logits."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from .._errors import Error
from .results import Logprob


def _log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    with np.errstate(invalid="ignore"):
        shifted: NDArray[np.float32] = logits - logits.max()
        shifted -= np.log(np.exp(shifted).sum())
    return shifted


def logprob_of(token: int, logits: NDArray[np.float32]) -> float:
    """Raises `Error` for logits that are not numbers."""
    return logprobs_of([token], logits)[0]


def logprobs_of(tokens: list[int], logits: NDArray[np.float32]) -> list[float]:
    values: list[float] = _log_softmax(logits)[tokens].tolist()
    if any(map(math.isnan, values)):
        raise Error("the model's logits are not numbers")
    return values


def top_logprobs(token: int, logits: NDArray[np.float32], count: int) -> Logprob:
    logprobs = _log_softmax(logits)
    count = min(count, len(logits))
    best = np.argpartition(logprobs, -count)[-count:].tolist() if count else []
    best.sort(key=lambda each: (-logprobs[each], each))
    return Logprob(token, float(logprobs[token]), {each: float(logprobs[each]) for each in best})
