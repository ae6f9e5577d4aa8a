"""From a call's arguments to the options of `Context.generate`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.intc]
Logits = NDArray[np.float32]
LogitsProcessor = Callable[[Tokens, Logits], Logits]
StoppingCriteria = Callable[[Tokens, Logits], bool]

_SAME = ("repeat_penalty", "frequency_penalty", "presence_penalty", "mirostat_tau", "mirostat_eta")
_SHARES = ("top_p", "min_p", "typical_p")
_UNFILTERED = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}


class LogitsProcessorList(list[LogitsProcessor]):
    def __call__(self, input_ids: Tokens, scores: Logits) -> Logits:
        for processor in self:
            scores = processor(input_ids, scores)
        return scores


class StoppingCriteriaList(list[StoppingCriteria]):
    def __call__(self, input_ids: Tokens, logits: Logits) -> bool:
        return any([criterion(input_ids, logits) for criterion in self])  # noqa: C419 - each sees every step


class MinTokensLogitsProcessor:
    """Forbids the end of a reply until it has `min_tokens`."""

    def __init__(self, min_tokens: int, token_eos: int) -> None:
        self.min_tokens, self.token_eos = min_tokens, token_eos
        self.prompt_tokens: int | None = None

    def __call__(self, input_ids: Tokens, scores: Logits) -> Logits:
        if self.prompt_tokens is None:
            self.prompt_tokens = len(input_ids)
        if len(input_ids) < self.prompt_tokens + self.min_tokens:
            scores[self.token_eos] = -np.inf
        return scores


class Steering:
    """A call's processors and stopping criteria, as one logits processor.

    Once a criterion is met, `n_kept` is the length of the reply. Its reader drops any further token.
    """

    def __init__(self, given: Mapping[str, Any]) -> None:
        processors, criteria = given.get("logits_processor") or [], given.get("stopping_criteria") or []
        self._process = processors if callable(processors) else LogitsProcessorList(processors)
        self._should_stop = criteria if callable(criteria) else StoppingCriteriaList(criteria)
        self.is_needed, self.can_stop = bool(processors or criteria), bool(criteria)
        self.n_kept: int | None = None
        self._n_prompt = 0

    def __call__(self, tokens: Tokens, logits: Logits) -> Logits:
        if self.n_kept is None:
            self._n_prompt = self._n_prompt or len(tokens)
            logits = self._process(tokens, logits)
            if self._should_stop(tokens, logits):
                self.n_kept = len(tokens) - self._n_prompt
        return logits


def stops_of(stop: str | Iterable[str] | None) -> list[str]:
    return [each for each in ([stop] if isinstance(stop, str) else stop or ()) if each]


def _choosing_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that choose among the tokens. A negative temperature keeps the model's own odds."""
    temperature = given.get("temperature", given.get("temp"))
    if temperature is not None and temperature < 0:
        return dict(_UNFILTERED)
    options = {"temperature": None if temperature is None else float(temperature)}
    if temperature and given["mirostat_mode"]:  # it takes the place of the other ways to choose
        return options | {"mirostat": int(given["mirostat_mode"])}
    shares = {name: min(max(float(given[name]), 0), 1) for name in _SHARES if given[name] is not None}
    return options | shares | {"top_k": max(int(given["top_k"] or 0), 0)}


def options_of(given: Mapping[str, Any], steering: Steering) -> dict[str, Any]:
    """Translate a call's arguments, which may be any kind of number.

    `tfs_z` and `penalize_nl` are left out, since llama.cpp no longer has them.
    """
    options = _choosing_options(given) | {
        name: float(given[name]) for name in _SAME if given[name] is not None
    }
    if biases := given.get("logit_bias"):
        options["logit_bias"] = {int(token): float(bias) for token, bias in biases.items()}
    if given["grammar"]:
        # With log-probabilities, no token is forced, so a processor sees every one.
        options |= given["grammar"].options | {"logprobs": 0 if steering.is_needed else None}
    options |= {
        "stop": stops_of(given.get("stop")),
        "logits_processor": steering if steering.is_needed else None,
    }
    return {name: value for name, value in options.items() if value is not None}
