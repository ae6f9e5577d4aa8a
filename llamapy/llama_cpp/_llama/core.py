"""The part of `Llama` that opens a model, and works on tokens."""

from __future__ import annotations

import random
import threading
from collections import deque
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Self

import llamapy

from ... import native
from ..._util import host
from .._chat.handlers import TemplateHandler
from .._chat.registry import Handler, LlamaChatCompletionHandlerRegistry, get_chat_completion_handler
from .._state import LlamaState
from ..llama_cache import BaseLlamaCache, context_options_of
from ..llama_cpp import RawPointer
from ..llama_grammar import LlamaGrammar
from ..llama_tokenizer import BaseLlamaTokenizer, LlamaTokenizer
from . import options
from .errors import as_the_peers_errors
from .opened import Opened, Prompting, shared_weights
from .private import LlamaContext, LlamaModel
from .sampling import LogitsProcessorList, Steering, StoppingCriteriaList, options_of
from .state import Evaluated, Scores, common_length

_NO_SEED = (None, -1, native.LLAMA_DEFAULT_SEED)
_TEMPLATES = "tokenizer.chat_template"


class LlamaCore:
    """Attributes are plain, and each call reads those that it needs, so assigning one takes effect."""

    ctx, model = RawPointer(), RawPointer()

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
        seed: int = native.LLAMA_DEFAULT_SEED,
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
        tokenizer: BaseLlamaTokenizer | None = None,
        type_k: int | None = None,
        type_v: int | None = None,
        spm_infill: bool = False,
        verbose: bool = True,
        **kwargs: Any,  # llama-cpp-python ignores them too, and libraries pass some
    ) -> None:
        self._given = {name: value for name, value in locals().items() if name not in ("self", "kwargs")}
        if not Path(model_path).exists():
            raise ValueError(f"Model path does not exist: {model_path}")
        self.model_path, self.verbose, self.numa = str(model_path), verbose, int(numa)
        self.tensor_split, self.kv_overrides, self.spm_infill = tensor_split, kv_overrides, spm_infill
        self.lora_base, self.lora_scale, self.lora_path = lora_base, lora_scale, lora_path
        self.n_threads, self.n_threads_batch = n_threads or host.cores(), n_threads_batch or host.cores()
        self.chat_format, self.chat_handler, self.draft_model = chat_format, chat_handler, draft_model
        self.last_n_tokens_size, self._logits_all = last_n_tokens_size, logits_all
        self.cache: BaseLlamaCache | None = None
        self._assigned_ids: list[int] = []
        self._opening = threading.Lock()
        self.set_seed(seed)
        if numa:
            llamapy.engine()
            native.llama_numa_init(self.numa)
        with as_the_peers_errors():
            self._model_options = options.model_options(self._given)
            self._load()
        self.tokenizer_ = tokenizer or LlamaTokenizer(self)

    def _load(self) -> None:
        given, handler = self._given, self.chat_handler
        projector = handler.prompting({}).projector if isinstance(handler, TemplateHandler) else None
        weights = shared_weights(Path(self.model_path), self._model_options | (projector or {}))
        self.metadata = dict(weights.metadata)
        self._chat_handlers: dict[str, Handler] = {
            f"chat_template{key.removeprefix(_TEMPLATES) or '.default'}": TemplateHandler(
                None if key == _TEMPLATES else template
            )
            for key, template in self.metadata.items()
            if f"{key}.".startswith(f"{_TEMPLATES}.")
        }
        if self.chat_format is None and handler is None:
            self.chat_format = "chat_template.default" if weights.chat_template else "llama-2"
        n_ctx = int(given["n_ctx"] or weights.n_ctx_train)
        self._n_ctx, self._n_vocab, self.n_batch = (
            options.padded(n_ctx),
            weights.n_vocab,
            min(n_ctx, given["n_batch"]),
        )
        sizes = {"n_ctx": n_ctx, "n_batch": self.n_batch, "n_ubatch": min(self.n_batch, given["n_ubatch"])}
        others = {
            "n_threads": self.n_threads,
            "n_threads_batch": self.n_threads_batch,
            "embeddings": given["embedding"],
        }
        self.context_params = options.described(native.llama_context_default_params(), given | sizes | others)
        self.model_params = options.described(native.llama_model_default_params(), given)
        self._context_options = (
            {} if given["vocab_only"] else options.context_options(weights, given, self._n_ctx)
        )

        handler = handler or self._chat_handlers.get(self.chat_format or "")
        handler = handler or LlamaChatCompletionHandlerRegistry._chat_handlers.get(self.chat_format or "")
        prompting = handler.prompting(self.metadata) if isinstance(handler, TemplateHandler) else Prompting()
        self._state = Evaluated(Opened(weights, prompting, self._options_now()))
        self._model, self._ctx = LlamaModel(self._state), LlamaContext(self._state)
        # A GPU does not survive a fork anyway, and its lack of memory should show at once.
        if (
            any(each != "CPU" for each in weights.placement.layers)
            and weights.generates
            and not (given["embedding"] or given["vocab_only"])
        ):
            self._state.opened.context()

    def _options_now(self) -> dict[str, Any]:
        draft = "lookup" if self.draft_model else "auto"
        return self._context_options | context_options_of(self.cache) | {"draft": draft}

    def _opened(self, prompting: Prompting | None = None) -> Opened:
        """Return what is open, after opening anew if the attributes or a chat now ask for something else."""
        with self._opening:
            opened = self._state.opened
            if (weights := opened.weights) is None:
                raise RuntimeError("the model is closed")
            template, projector = prompting or opened.prompting
            wanted = Prompting(template, projector or opened.prompting.projector)
            if wanted.projector != opened.prompting.projector:
                weights = shared_weights(Path(self.model_path), self._model_options | (projector or {}))
                self._context_options = options.context_options(weights, self._given, self._n_ctx)
            if (wanted, self._options_now()) != (opened.prompting, opened.options):
                self._state.move_to(Opened(weights, wanted, self._options_now()))
            return self._state.opened

    def _handler(self) -> Handler:
        name = self.chat_format or "chat_template.default"
        handler: Handler = (
            self.chat_handler or self._chat_handlers.get(name) or get_chat_completion_handler(name)
        )
        return handler

    def __getstate__(self) -> dict[str, Any]:
        """Return the arguments that open the same model again."""
        assigned = {
            name: getattr(self, name)
            for name in (
                "chat_format",
                "chat_handler",
                "draft_model",
                "spm_infill",
                "last_n_tokens_size",
                "n_batch",
                "verbose",
            )
        }
        tokenizer = None if type(self.tokenizer_) is LlamaTokenizer else self.tokenizer_
        return self._given | assigned | {"seed": self._seed, "tokenizer": tokenizer}

    def __setstate__(self, state: dict[str, Any]) -> None:
        LlamaCore.__init__(self, **state)

    def close(self) -> None:
        """Free the context. The weights are freed with the last `Llama` over them."""
        with self._opening:
            self._state.opened.close()
            self._context_options = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def set_cache(self, cache: BaseLlamaCache | None) -> None:
        self.cache = cache

    def set_seed(self, seed: int) -> None:
        self._seed, self._seeds = seed, None if seed in _NO_SEED else random.Random(int(seed))

    def _generation_options(self, given: Mapping[str, Any], steering: Steering) -> dict[str, Any]:
        seed = (
            self._seeds and self._seeds.getrandbits(32)
            if given.get("seed") in _NO_SEED
            else int(given["seed"])
        )
        return options_of(given, steering) | {"seed": seed, "repeat_last_n": int(self.last_n_tokens_size)}

    def n_ctx(self) -> int:
        return self._n_ctx

    def n_embd(self) -> int:
        return self._model.n_embd()

    def n_vocab(self) -> int:
        return self._n_vocab

    def token_bos(self) -> int:
        return self._model.token_bos()

    def token_eos(self) -> int:
        return self._model.token_eos()

    def token_nl(self) -> int:
        return self._model.token_nl()

    def pooling_type(self) -> int:
        return options.pooling_type(self._state.opened.model, self._given)

    def tokenizer(self) -> LlamaTokenizer:
        return LlamaTokenizer(self)

    def tokenize(self, text: bytes, add_bos: bool = True, special: bool = False) -> list[int]:
        return self.tokenizer_.tokenize(text, add_bos, special)

    def detokenize(
        self, tokens: Sequence[int], prev_tokens: Sequence[int] | None = None, special: bool = False
    ) -> bytes:
        return self.tokenizer_.detokenize(tokens, prev_tokens=prev_tokens, special=special)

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
        return common_length(a, b)
