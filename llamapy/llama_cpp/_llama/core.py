"""The part of `Llama` that opens a model, and tells about it."""

from __future__ import annotations

import random
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from typing_extensions import Self

import llamapy

from ... import native
from ..._util import host
from .._chat.handlers import TemplateHandler
from .._chat.registry import Handler, LlamaChatCompletionHandlerNotFoundException, get_chat_completion_handler
from ..llama_cache import BaseLlamaCache, context_options_of
from ..llama_cpp import RawPointer
from ..llama_tokenizer import BaseLlamaTokenizer, LlamaTokenizer
from . import options
from .errors import as_the_peers_errors
from .opened import Opened, Prompting, shared_weights
from .private import LlamaContext, LlamaModel
from .sampling import Steering, options_of
from .state import Evaluated

_NO_SEED = (None, -1, native.LLAMA_DEFAULT_SEED)
_OWN_FORMAT = "chat_template.default"
_ASSIGNABLE = ("chat_format", "chat_handler", "draft_model", "spm_infill", "last_n_tokens_size", "n_batch")


def _handlers_in(metadata: Mapping[str, str]) -> dict[str, Handler]:
    """Make a handler for each template of a file."""
    named: dict[str, Handler] = {
        key.removeprefix("tokenizer."): TemplateHandler(template)
        for key, template in metadata.items()
        if key.startswith("tokenizer.chat_template.")
    }
    return named | ({_OWN_FORMAT: TemplateHandler(None)} if "tokenizer.chat_template" in metadata else {})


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
        chat_handler: Handler | None = None,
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
            weights = self._weights_with(self._prompting_of(chat_handler, {}).projector)
            self._describe(weights)
            self._open_first(weights)
        self._model, self._ctx = LlamaModel(self._state), LlamaContext(self._state)
        self.tokenizer_ = tokenizer or LlamaTokenizer(self)

    @staticmethod
    def _prompting_of(handler: Handler | None, metadata: Mapping[str, str]) -> Prompting:
        return handler.prompting(metadata) if isinstance(handler, TemplateHandler) else Prompting()

    def _weights_with(self, projector: dict[str, Any] | None) -> llamapy.Model:
        return shared_weights(Path(self.model_path), self._model_options | (projector or {}))

    def _describe(self, weights: llamapy.Model) -> None:
        """Set the attributes that depend on the file."""
        given, self.metadata, self._n_vocab = self._given, dict(weights.metadata), weights.n_vocab
        self._chat_handlers = _handlers_in(self.metadata)
        if self.chat_format is None and self.chat_handler is None:
            self.chat_format = _OWN_FORMAT if weights.chat_template else "llama-2"
        n_ctx = int(given["n_ctx"] or weights.n_ctx_train)
        self._n_ctx, self.n_batch = options.padded(n_ctx), min(n_ctx, given["n_batch"])
        in_effect = {
            "n_ctx": n_ctx,
            "n_batch": self.n_batch,
            "n_ubatch": min(self.n_batch, given["n_ubatch"]),
            "n_threads": self.n_threads,
            "n_threads_batch": self.n_threads_batch,
            "embeddings": given["embedding"],
        }
        self.context_params = options.described(native.llama_context_default_params(), given | in_effect)
        self.model_params = options.described(native.llama_model_default_params(), given)

    def _open_first(self, weights: llamapy.Model) -> None:
        given, prompting = self._given, Prompting()
        with suppress(LlamaChatCompletionHandlerNotFoundException):  # it may yet be registered
            prompting = self._prompting_of(self._handler(), self.metadata)
        self._context_options = (
            {} if given["vocab_only"] else options.context_options(weights, given, self._n_ctx)
        )
        self._state = Evaluated(Opened(weights, prompting, self._options_now()))
        # A GPU does not survive a fork anyway, and its lack of memory should show at once.
        is_on_gpu = any(each != "CPU" for each in weights.placement.layers)
        if is_on_gpu and weights.generates and not (given["embedding"] or given["vocab_only"]):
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
                weights = self._weights_with(projector)
                self._context_options = options.context_options(weights, self._given, self._n_ctx)
            if (wanted, self._options_now()) != (opened.prompting, opened.options):
                self._state.move_to(Opened(weights, wanted, self._options_now()))
            return self._state.opened

    def _handler(self) -> Handler:
        name = self.chat_format or _OWN_FORMAT
        return self.chat_handler or self._chat_handlers.get(name) or get_chat_completion_handler(name)

    def __getstate__(self) -> dict[str, Any]:
        """Return the arguments that open the same model again."""
        assigned = {name: getattr(self, name) for name in _ASSIGNABLE}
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
