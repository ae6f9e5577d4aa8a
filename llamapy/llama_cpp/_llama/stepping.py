"""The part of `Llama` with which a program evaluates and samples tokens itself."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import llamapy

from ..._util.prefixes import common_prefix
from .._state import LlamaState
from ..llama_grammar import LlamaGrammar
from .core import LlamaCore
from .errors import as_the_peers_errors
from .sampling import LogitsProcessorList, Steering, StoppingCriteriaList
from .state import Scores


class LlamaStepping(LlamaCore):
    @property
    def n_tokens(self) -> int:
        return len(self._state.tokens)

    @n_tokens.setter
    def n_tokens(self, count: int) -> None:
        tokens = self._state.tokens
        self._state.tokens = [*tokens, *self._assigned_ids[len(tokens) :], *[0] * count][:count]

    @property
    def input_ids(self) -> NDArray[np.intc]:
        return np.array(self._state.tokens, np.intc)

    @input_ids.setter
    def input_ids(self, tokens: Sequence[int]) -> None:
        """Take tokens, of which `n_tokens` count, whether that is assigned before or after."""
        self._assigned_ids = list(map(int, tokens))
        self._state.tokens = self._assigned_ids[: self.n_tokens]

    @property
    def scores(self) -> Scores:
        return Scores(self._state, self.n_vocab())

    @scores.setter
    def scores(self, _saved: object) -> None:
        """Let a program restore what it saved. The logits follow from the tokens."""

    _input_ids, _scores = input_ids, scores  # programs read these too

    @property
    def eval_tokens(self) -> deque[int]:
        return deque(self._state.tokens)

    @property
    def eval_logits(self) -> deque[list[float]]:
        return deque(self.scores[0 if self._logits_all else -1 :].tolist())

    def reset(self) -> None:
        self._state.tokens = []

    def eval(self, tokens: Sequence[int]) -> None:
        state = self._state
        with state.lock, as_the_peers_errors():
            self._check_room(len(state.tokens) + len(tokens))
            state.tokens = state.sequence().feed([int(token) for token in tokens]).tokens

    def _check_room(self, n_tokens: int) -> None:
        if n_tokens > self.n_ctx():
            raise RuntimeError(f"{n_tokens} tokens exceed the context window of {self.n_ctx()}")

    def sample(
        self,
        top_k: int = 40,
        top_p: float = 0.95,
        min_p: float = 0.05,
        typical_p: float = 1.0,
        temp: float = 0.8,
        repeat_penalty: float = 1.0,
        frequency_penalty: float = 0.0,
        presence_penalty: float = 0.0,
        tfs_z: float = 1.0,
        mirostat_mode: int = 0,
        mirostat_eta: float = 0.1,
        mirostat_tau: float = 5.0,
        penalize_nl: bool = True,
        logits_processor: LogitsProcessorList | None = None,
        grammar: LlamaGrammar | None = None,
        idx: int | None = None,
    ) -> int:
        """Sample a token to follow the one at `idx`, by default the last. It does not join them."""
        given = dict(locals())
        sampling = self._generation_options(given, Steering(given))
        with as_the_peers_errors(), self._state.sequence().fork() as fork:
            if idx is not None:
                fork.rewind(len(fork) - 1 - range(len(fork))[idx])
            reply = fork.generate(max_tokens=1, **sampling)
        return reply.tokens[0] if reply.tokens else self._end_of(reply)

    def _end_of(self, reply: llamapy.Completion) -> int:
        """Return the token that ended a reply. A grammar that is complete ends it with none."""
        return self.token_eos() if reply.stop_token is None else reply.stop_token

    def generate(
        self,
        tokens: Sequence[int],
        top_k: int = 40,
        top_p: float = 0.95,
        min_p: float = 0.05,
        typical_p: float = 1.0,
        temp: float = 0.8,
        repeat_penalty: float = 1.0,
        reset: bool = True,
        frequency_penalty: float = 0.0,
        presence_penalty: float = 0.0,
        tfs_z: float = 1.0,
        mirostat_mode: int = 0,
        mirostat_tau: float = 5.0,
        mirostat_eta: float = 0.1,
        penalize_nl: bool = True,
        logits_processor: LogitsProcessorList | None = None,
        stopping_criteria: StoppingCriteriaList | None = None,
        grammar: LlamaGrammar | None = None,
    ) -> Generator[int, Sequence[int] | None, None]:
        """Yield tokens, the end of a reply among them, until the caller stops.

        Tokens that are sent join them. Processors and criteria are called once for each token that is taken.
        """
        given = dict(locals())
        state, steering = self._state, Steering(given)
        so_far = [*(() if reset else state.tokens), *map(int, tokens)]
        while steering.n_kept is None:
            self._check_room(len(so_far))
            sampling = self._generation_options(given, steering)
            sampling |= {"max_tokens": self.n_ctx() + 1 - len(so_far), "run_ahead": not steering.is_needed}
            state.tokens = so_far
            with as_the_peers_errors(), self._opened().context().stream(so_far, **sampling) as stream:
                for token in self._tokens_of(stream, steering):
                    sent = yield token
                    state.tokens = so_far = [*so_far, token, *(sent or ())]
                    if sent:
                        break
                else:
                    if (
                        steering.n_kept is None
                        and stream.completion.finish_reason == "length"
                        and not stream.completion.tokens
                    ):
                        self._check_room(len(so_far) + 1)

    def _tokens_of(self, stream: llamapy.Stream, steering: Steering) -> Generator[int, None, None]:
        for chunk in stream:
            if steering.n_kept is not None:
                return
            yield from chunk.tokens
            if chunk.finish_reason == "stop":
                yield self._end_of(stream.completion)

    def save_state(self) -> LlamaState:
        with as_the_peers_errors():
            return self._state.save(self._seed)

    def load_state(self, state: LlamaState) -> None:
        with as_the_peers_errors():
            self._state.load(state)
        self.set_seed(state.seed)

    @staticmethod
    def logits_to_logprobs(logits: Any, axis: int = -1) -> NDArray[np.float32]:
        values = np.asarray(logits, np.float32)
        return np.asarray(
            values - np.logaddexp.reduce(values, axis, keepdims=True, dtype=np.float64), np.float32
        )

    @staticmethod
    def longest_token_prefix(a: Sequence[int], b: Sequence[int]) -> int:
        return common_prefix(list(a), list(b))
