"""Chooses one request's tokens: its samplers, the guide of its reply, and any function of the user's."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from .._safe.batch import MAX_STEPS, BatchHandle
from .._safe.sampler import NO_TOKEN, SamplerHandle, logprobs_of
from .._safe.spans import text_tokens
from .._safe.tokenizer.vocab import VocabHandle
from .._util.errors import Error
from .requests import GenerateRequest
from .results import Logprob
from .step import Sample


class RequestSampler:
    """Holds what one request needs between steps.

    Its methods raise `Error`, `GrammarError`, and whatever the request's `logits_processor` does.
    """

    def __init__(self, request: GenerateRequest, vocab: VocabHandle) -> None:
        self.request = request
        self._ends = vocab.eog
        self._has_logprobs = request.sampling.n_logprobs is not None
        self._processor = request.logits_processor
        self._guide = request.guide
        self.chain = SamplerHandle(vocab, request.sampling)
        self.tokens = text_tokens(request.tokens)  # and those chosen since
        self.chain.accept_prompt(self.tokens)
        self._array = np.empty(0, np.int32)  # the same for the processor, as far as it has been called
        self._n_in_array = 0
        self.samples_in_shim = self._processor is None

    def steps_without_python(self) -> int:
        """Say how many tokens a burst may sample for this request."""
        if not self.samples_in_shim:
            return 1
        return self._guide.n_free(MAX_STEPS) if self._guide else MAX_STEPS

    def has_reached_stop(self) -> bool:
        """Tell whether tokens that the shim has not already checked may have completed a stop string."""
        return bool(self.request.sampling.stops) and self.chain.take_stop()

    def mask(self) -> bytes | None:
        return self._guide.mask() if self._guide else None

    def choose(self, logits: NDArray[np.float32]) -> int:
        if not self._processor:
            return self.chain.sample(logits, self.mask())
        processed = np.asarray(self._processor(self._tokens_as_array(), logits.copy()))
        if processed.shape != logits.shape or processed.dtype.kind not in "fiu":
            raise ValueError(f"logits_processor must return {len(logits):,} numbers, not {processed!r:.80}")
        return self.chain.sample(processed, self.mask(), logits)

    def choose_in(self, batch: BatchHandle, row: int) -> int:
        if self._processor:
            return self.choose(batch.logits(row))
        return self.chain.sample_row(batch.row(row), self.mask())

    def _tokens_as_array(self) -> NDArray[np.int32]:
        count = len(self.tokens)
        if count > len(self._array):
            self._array = np.resize(self._array, 2 * count)
        self._array[self._n_in_array : count] = self.tokens[self._n_in_array :]
        self._n_in_array = count
        view = self._array[:count]
        view.flags.writeable = False
        return view

    def take(self, chosen: list[int], samples: list[Sample]) -> None:
        """Go on from tokens that the chain has chosen, and add them to `samples`."""
        is_last = chosen[-1] == NO_TOKEN or chosen[-1] in self._ends
        if not (self._guide or self._has_logprobs or is_last):
            self.tokens += chosen
            samples += [Sample([token]) for token in chosen]
            return
        logprobs = self.chain.take_logprobs(len(chosen)) if self._has_logprobs else None
        for index, token in enumerate(chosen):
            if token == NO_TOKEN:
                raise Error("no token can be chosen: the logits are not numbers, or every token is forbidden")
            if token in self._ends:
                samples.append(Sample([], ends_reply=True, stop_token=token))
                return
            tokens, ends_reply, fragment = [token], False, None
            if self._guide:
                if forced := self._guide.advance(token):
                    self.chain.accept(forced)
                    tokens += forced
                ends_reply, fragment = self._guide.complete, self._guide.parser.take()
            self.tokens += tokens
            logprob = Logprob(token, *logprobs[index]) if logprobs else None
            samples.append(Sample(tokens, logprob, ends_reply, fragment))
            if ends_reply:
                return


def scored(tokens: list[int], logits: NDArray[np.float32], n_top: int) -> list[Logprob]:
    """Return each token's log-probability under one row of logits. Raises `Error`."""
    best: list[int] = []
    if n_top == 1:
        best = [int(logits.argmax())]
    elif n_top:
        unordered = np.argpartition(logits, -min(n_top, len(logits)))[-n_top:]
        best = unordered[np.argsort(-logits[unordered], kind="stable")].tolist()
    values = logprobs_of(tokens + best, logits)
    top = dict(zip(best, values[len(tokens) :], strict=True))
    return [Logprob(token, value, top.copy()) for token, value in zip(tokens, values, strict=False)]
