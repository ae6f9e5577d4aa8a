"""The part of `Llama` that opens a model, and works on tokens."""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Self

import llamapy

from . import _opening
from ._opening import as_the_peers_errors
from ._sampling import LogitsProcessorList, Steering, StoppingCriteriaList, options_of
from ._state import Evaluated, LlamaState, Scores
from .llama_cache import BaseLlamaCache
from .llama_cpp import LLAMA_DEFAULT_SEED
from .llama_grammar import LlamaGrammar
from .llama_tokenizer import LlamaTokenizer

_PADDING = 256  # llama.cpp rounds a context's size up to this


class _Setting:
    """An argument of `Llama` that programs also assign afterwards, and that then takes effect as well."""

    def __set_name__(self, _owner: type, name: str) -> None:
        self._name = name

    def __get__(self, llama: LlamaCore | None, _owner: type | None = None) -> Any:
        return self if llama is None else llama._given[self._name]

    def __set__(self, llama: LlamaCore, value: Any) -> None:
        llama._open(llama._given | {self._name: value})


class LlamaCore:
    chat_format, chat_handler, draft_model, spm_infill, cache = (_Setting() for _ in range(5))

    def __init__(
        self,
        model_path: str,
        *,
        n_gpu_layers: int = 0,
        split_mode: int = 1,
        main_gpu: int = 0,
        tensor_split: list[float] | None = None,
        vocab_only: bool = False,
        use_mmap: bool = True,
        use_mlock: bool = False,
        kv_overrides: dict[str, bool | int | float | str] | None = None,
        seed: int = LLAMA_DEFAULT_SEED,
        n_ctx: int = 512,
        n_batch: int = 512,
        n_ubatch: int = 512,
        n_threads: int | None = None,
        n_threads_batch: int | None = None,
        rope_scaling_type: int | None = -1,
        pooling_type: int = -1,
        attention_type: int = -1,
        rope_freq_base: float = 0.0,
        rope_freq_scale: float = 0.0,
        yarn_ext_factor: float = -1.0,
        yarn_attn_factor: float = 1.0,
        yarn_beta_fast: float = 32.0,
        yarn_beta_slow: float = 1.0,
        yarn_orig_ctx: int = 0,
        logits_all: bool = False,
        embedding: bool = False,
        offload_kqv: bool = True,
        flash_attn: bool | None = None,
        op_offload: bool | None = None,
        swa_full: bool | None = None,
        no_perf: bool = False,
        last_n_tokens_size: int = 64,
        lora_base: str | None = None,
        lora_scale: float = 1.0,
        lora_path: str | None = None,
        numa: bool | int = False,
        chat_format: str | None = None,
        chat_handler: Any = None,
        draft_model: Any = None,
        tokenizer: Any = None,
        type_k: int | None = None,
        type_v: int | None = None,
        spm_infill: bool = False,
        verbose: bool = True,
        **kwargs: Any,  # llama-cpp-python ignores them too, and libraries pass some
    ) -> None:
        given = {name: value for name, value in locals().items() if name != "self"}
        if not Path(model_path).exists():
            raise ValueError(f"Model path does not exist: {model_path}")
        self.model_path, self.verbose = str(model_path), verbose
        self.last_n_tokens_size, self._logits_all = last_n_tokens_size, logits_all
        self.set_seed(seed)
        self._weights: llamapy.Model | None = None
        self._given: dict[str, Any] = {}
        self._embedder: llamapy.Embedder | None = None
        self._evaluated: Evaluated | None = None
        self._open(given | {"cache": None})

    def _open(self, given: dict[str, Any]) -> None:
        """Open what these arguments ask for. If that fails, the earlier ones stay in effect.

        Requests that are under way keep the context that they began in.
        """
        _opening.check(given)
        with as_the_peers_errors():
            weights = _opening.weights_for(given, self._given, self._weights)
            name, form = _opening.chat_format(weights, given)
            model, n_ctx = weights.with_chat_template(form.template), given["n_ctx"] or weights.n_ctx_train
            has_weights, padded = not given["vocab_only"], n_ctx + -n_ctx % _PADDING
            options = _opening.context_options(model, given, padded) if has_weights else {}
            if given["embedding"] and has_weights and not self._embedder:
                self._embedder = model.embedder(**_opening.embedder_options(model, given, padded))
            needs_context = has_weights and model.generates and not given["embedding"]
            evaluated = Evaluated(model.context(**options)) if needs_context or self._evaluated else None
        if evaluated and self._evaluated:
            evaluated.tokens = self._evaluated.tokens
        self._given, self._weights, self._model = given | {"chat_format": name}, weights, model
        self._format, self._options, self._evaluated = form, options, evaluated
        self.metadata, self._tokenizer = dict(model.metadata), LlamaTokenizer(model)
        self.context_params = SimpleNamespace(n_ctx=n_ctx, embeddings=given["embedding"])
        self.n_batch = min(n_ctx, given["n_batch"])

    @property
    def tokenizer_(self) -> LlamaTokenizer:
        return self._tokenizer

    @tokenizer_.setter
    def tokenizer_(self, tokenizer: Any) -> None:
        _opening.check(self._given | {"tokenizer": tokenizer})

    @property
    def _state(self) -> Evaluated:
        with as_the_peers_errors():
            self._evaluated = self._evaluated or Evaluated(self._model.context(**self._options))
        return self._evaluated

    def close(self) -> None:
        """Free the context. The weights are freed with the last `Llama` over them."""
        for each in (self._evaluated and self._evaluated.context, self._embedder, self._model):
            if each:
                each.close()
        self._weights, self._options = None, {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def set_cache(self, cache: BaseLlamaCache | None) -> None:
        self.cache = cache

    def set_seed(self, seed: int) -> None:
        self._seed, self._seeds = (
            seed,
            random.Random(None if seed in (-1, LLAMA_DEFAULT_SEED, None) else seed),
        )

    def _generation_options(self, given: Mapping[str, Any], steering: Steering) -> dict[str, Any]:
        seed = given.get("seed")
        seed = self._seeds.getrandbits(32) if seed in (-1, LLAMA_DEFAULT_SEED, None) else seed
        return options_of(given, steering) | {"seed": seed, "repeat_last_n": self.last_n_tokens_size}

    def n_ctx(self) -> int:
        size: int = self.context_params.n_ctx
        return size + -size % _PADDING

    def n_embd(self) -> int:
        return self._model.n_embd

    def n_vocab(self) -> int:
        return self._model.n_vocab

    def token_bos(self) -> int:
        return _or_none(self._model.vocab.bos)

    def token_eos(self) -> int:
        return _or_none(self._model.vocab.eos)

    def token_nl(self) -> int:
        return _or_none(self._model.vocab.nl)

    def tokenizer(self) -> LlamaTokenizer:
        return self.tokenizer_

    def tokenize(self, text: bytes, add_bos: bool = True, special: bool = False) -> list[int]:
        return self.tokenizer_.tokenize(text, add_bos, special)

    def detokenize(
        self, tokens: Sequence[int], prev_tokens: Sequence[int] | None = None, special: bool = False
    ) -> bytes:
        return self.tokenizer_.detokenize(tokens, prev_tokens, special)

    @property
    def n_tokens(self) -> int:
        return len(self._state.tokens)

    @n_tokens.setter
    def n_tokens(self, count: int) -> None:
        self._state.tokens = self._state.tokens[:count]

    @property
    def input_ids(self) -> NDArray[np.intc]:
        return np.array(self._state.tokens, np.intc)

    @property
    def scores(self) -> Scores:
        return Scores(self._state, self.n_vocab())

    _input_ids, _scores = input_ids, scores  # programs read these too

    @property
    def eval_tokens(self) -> deque[int]:
        return deque(self._state.tokens)

    @property
    def eval_logits(self) -> deque[list[float]]:
        return deque(self.scores[0 if self._logits_all else -1 :].tolist())

    def reset(self) -> None:
        if self._evaluated:
            self._evaluated.tokens = []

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
    ) -> int:
        """Sample a next token for what has been evaluated, which it does not join."""
        given = dict(locals())
        options = self._generation_options(given, Steering(given, self._model.vocab))
        with as_the_peers_errors(), self._state.sequence().fork() as fork:
            reply = fork.generate(max_tokens=1, **options)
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
        state, steering = self._state, Steering(given, self._model.vocab)
        so_far = [*(() if reset else state.tokens), *map(int, tokens)]
        while not steering.has_stopped:
            self._check_room(len(so_far))
            options: dict[str, Any] = self._generation_options(given, steering) | {
                "max_tokens": self.n_ctx() + 1 - len(so_far)
            }
            state.tokens, run_ahead = so_far, not steering.is_needed
            with (
                as_the_peers_errors(),
                state.context.stream(so_far, run_ahead=run_ahead, **options) as stream,
            ):
                for token in self._tokens_of(stream, steering):
                    sent = yield token
                    state.tokens = so_far = [*so_far, token, *(sent or ())]
                    if sent:
                        break
                else:
                    if stream.completion.finish_reason == "length" and not stream.completion.tokens:
                        self._check_room(len(so_far) + 1)

    def _tokens_of(self, stream: llamapy.Stream, steering: Steering) -> Generator[int, None, None]:
        for chunk in stream:
            yield from chunk.tokens
            if chunk.finish_reason == "stop" and not steering.has_stopped:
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


def _or_none(token: int | None) -> int:
    return -1 if token is None else token
