"""From a call's arguments to the options of `Context.generate`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

import llamapy

Tokens = NDArray[np.intc]
Logits = NDArray[np.float32]
LogitsProcessor = Callable[[Tokens, Logits], Logits]
StoppingCriteria = Callable[[Tokens, Logits], bool]

_SAME = (
    "top_p",
    "min_p",
    "typical_p",
    "repeat_penalty",
    "frequency_penalty",
    "presence_penalty",
    "mirostat_tau",
    "mirostat_eta",
)


class LogitsProcessorList(list[LogitsProcessor]):
    def __call__(self, input_ids: Tokens, scores: Logits) -> Logits:
        for processor in self:
            scores = processor(input_ids, scores)
        return scores


class StoppingCriteriaList(list[StoppingCriteria]):
    def __call__(self, input_ids: Tokens, logits: Logits) -> bool:
        return any([criterion(input_ids, logits) for criterion in self])  # noqa: C419 - each sees every step


class Steering:
    """A call's processors and stopping criteria, as one logits processor.

    It stops a reply by forcing its end.
    """

    def __init__(self, given: Mapping[str, Any], vocab: llamapy.Vocab) -> None:
        processors, criteria = given.get("logits_processor") or [], given.get("stopping_criteria") or []
        self._process = processors if callable(processors) else LogitsProcessorList(processors)
        self._should_stop = criteria if callable(criteria) else StoppingCriteriaList(criteria)
        self.is_needed, self.can_stop, self.has_stopped = bool(processors or criteria), bool(criteria), False
        self._end = vocab.eos

    def __call__(self, tokens: Tokens, logits: Logits) -> Logits:
        logits = self._process(tokens, logits)
        if self._should_stop(tokens, logits):
            self.has_stopped = True
            return np.where(np.arange(len(logits)) == self._end, 0, -np.inf).astype(np.float32)
        return logits


def options_of(given: Mapping[str, Any], steering: Steering) -> dict[str, Any]:
    """Translate a call's arguments.

    `tfs_z` and `penalize_nl` are left out, since llama.cpp no longer has them.
    """
    options = {name: given[name] for name in _SAME if given.get(name) is not None}
    temperature = given.get("temperature", given.get("temp"))
    if temperature is not None and temperature < 0:
        raise ValueError("a negative temperature is not supported")
    options |= {
        "temperature": temperature,
        "top_k": max(given["top_k"] or 0, 0),
        "logit_bias": given.get("logit_bias"),
    }
    if temperature and given["mirostat_mode"]:  # it takes the place of the other ways to choose
        options = {
            name: value
            for name, value in options.items()
            if name not in ("top_k", "top_p", "min_p", "typical_p")
        }
        options["mirostat"] = given["mirostat_mode"]
    if options["logit_bias"]:
        options["logit_bias"] = {int(token): bias for token, bias in options["logit_bias"].items()}
    if given["grammar"]:
        if steering.can_stop:
            raise ValueError("stopping_criteria is not supported together with a grammar")
        options |= given["grammar"].options
    stop = given.get("stop") or []
    options["stop"] = [each for each in ([stop] if isinstance(stop, str) else stop) if each]
    options["logits_processor"] = steering if steering.is_needed else None
    return {name: value for name, value in options.items() if value is not None}
