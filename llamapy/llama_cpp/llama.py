"""`Llama`: completions, chats and embeddings."""

from __future__ import annotations

import functools
import itertools
import math
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from typing_extensions import Self

import llamapy

from .._util.prefixes import common_prefix
from .._wire.generation import infill, scored_prompt
from .._wire.refusal import Json
from . import _hub
from ._llama import options
from ._llama.errors import as_the_peers_errors
from ._llama.opened import Opened, Prompting
from ._llama.reading import Reading
from ._llama.sampling import (
    LogitsProcessor,
    LogitsProcessorList,
    MinTokensLogitsProcessor,
    Steering,
    StoppingCriteria,
    StoppingCriteriaList,
)
from ._llama.stepping import LlamaStepping
from ._llama.writers import ChatWriter, TextWriter
from ._state import LlamaState
from .llama_cache import BaseLlamaCache, LlamaDiskCache, LlamaRAMCache, context_options_of
from .llama_grammar import LlamaGrammar
from .llama_speculative import LlamaDraftModel
from .llama_tokenizer import BaseLlamaTokenizer, LlamaTokenizer
from .llama_types import *  # noqa: F403 - programs import these from here too

__all__ = [
    "BaseLlamaCache",
    "BaseLlamaTokenizer",
    "Llama",
    "LlamaDiskCache",
    "LlamaDraftModel",
    "LlamaGrammar",
    "LlamaRAMCache",
    "LlamaState",
    "LlamaTokenizer",
    "LogitsProcessor",
    "LogitsProcessorList",
    "MinTokensLogitsProcessor",
    "StoppingCriteria",
    "StoppingCriteriaList",
]

_OF_A_MESSAGE = (
    "role",
    "content",
    "name",
    "reasoning_content",
    "tool_calls",
    "tool_call_id",
    "function_call",
)


class Llama(LlamaStepping):
    """A model with a context of its own. Completions from any threads are batched together."""

    @classmethod
    def from_pretrained(
        cls,
        repo_id: str,
        filename: str | None,
        additional_files: list[str] | None = None,
        local_dir: str | os.PathLike[str] | None = None,
        local_dir_use_symlinks: object = "auto",
        cache_dir: str | os.PathLike[str] | None = None,
        **kwargs: Any,
    ) -> Self:
        """Download a model, and open it.

        `filename` is a pattern, such as "*q8_0.gguf", that one file of the repository matches.
        """
        where = {"local_dir": local_dir, "cache_dir": cache_dir}
        return cls(_hub.download(repo_id, filename or "*.gguf", additional_files or (), **where), **kwargs)

    def _start(
        self,
        opened: Opened,
        prompt: llamapy.Prompt,
        tokens: Callable[[], list[int]],
        given: Json,
        **others: Any,
    ) -> Reading:
        """Start a reply. Raises `ValueError` if the prompt leaves it no room."""
        steering, asked, n_top = Steering(given), given["max_tokens"], given["logprobs"]
        others |= self._generation_options(given, steering) | {
            "max_tokens": math.ceil(asked) if asked is not None and 0 < asked < self.n_ctx() else None,
            "max_length": self.n_ctx(),
        }
        if n_top is not None:
            others["logprobs"] = int(n_top)
        self._load_from_cache(tokens)
        try:
            stream = opened.context().stream(prompt, **others)
            if (n_tokens := stream.usage.prompt_tokens) < self.n_ctx():
                return Reading(
                    stream, steering, opened.model.vocab, functools.partial(self._end, opened, tokens)
                )
        except llamapy.ContextFullError as error:
            n_tokens = error.n_tokens or self.n_ctx()
        raise ValueError(f"Requested tokens ({n_tokens}) exceed context window of {self.n_ctx()}")

    def _load_from_cache(self, prompt: Callable[[], list[int]]) -> None:
        cache = self.cache
        if cache is None or (context_options_of(cache) and not cache.cache_size):
            return
        tokens = prompt()
        with suppress(KeyError):
            state = cache[tokens]
            stored = list(state.input_ids[: state.n_tokens])
            if common_prefix(stored, tokens) > common_prefix(self._state.tokens, tokens):
                self._state.load(state)

    def _end(self, opened: Opened, prompt: Callable[[], list[int]], reply: llamapy.Completion) -> None:
        """Note what was evaluated. That lacks the reply's last token, unless the model ended it."""
        is_whole = reply.finish_reason != "length" and reply.stop_string is None
        evaluated, cache = reply.tokens if is_whole else reply.tokens[:-1], self.cache
        if cache is None or context_options_of(cache):
            self._state.note(prompt, evaluated)
            if isinstance(cache, LlamaDiskCache):
                opened.context().flush()
            return
        with self._state.lock:
            self._state.note(prompt, evaluated)
            if tokens := self._state.tokens:
                cache[tokens + reply.tokens[len(evaluated) :]] = self.save_state()

    def create_completion(
        self,
        prompt: str | list[int],
        suffix: str | None = None,
        max_tokens: int | None = 16,
        temperature: float = 0.8,
        top_p: float = 0.95,
        min_p: float = 0.05,
        typical_p: float = 1.0,
        logprobs: int | None = None,
        echo: bool = False,
        stop: str | list[str] | None = None,
        frequency_penalty: float = 0.0,
        presence_penalty: float = 0.0,
        repeat_penalty: float = 1.0,
        top_k: int = 40,
        stream: bool = False,
        seed: int | None = None,
        tfs_z: float = 1.0,
        mirostat_mode: int = 0,
        mirostat_tau: float = 5.0,
        mirostat_eta: float = 0.1,
        model: str | None = None,
        stopping_criteria: StoppingCriteriaList | None = None,
        logits_processor: LogitsProcessorList | None = None,
        grammar: LlamaGrammar | None = None,
        logit_bias: dict[int, float] | None = None,
    ) -> Any:
        """Return a `CreateCompletionResponse`, or with `stream` an iterator of them.

        `max_tokens` of -1 is no limit.
        """
        given, opened = dict(locals()), self._opened()
        vocab, echoes = opened.model.vocab, echo and not stream
        with as_the_peers_errors():
            tokens = self._prompt_tokens(opened.model, prompt, suffix)
            reply = self._start(opened, tokens, tokens.copy, given)
            text = prompt if isinstance(prompt, str) else opened.model.detokenize(tokens)
            writer = TextWriter(
                model or self.model_path, vocab, logprobs is not None, 0 if echoes else len(text)
            )
            if stream:
                return writer.chunks(reply.chunks())
            scored = []
            if echoes and logprobs is not None:
                score = opened.context().score(tokens, top=int(logprobs)) if len(tokens) > 1 else None
                scored = scored_prompt(vocab, tokens, score)[tokens[0] == vocab.bos :]
            return writer.whole(reply.whole(), text if echo else "", scored)

    @functools.wraps(create_completion, assigned=["__doc__"])
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.create_completion(*args, **kwargs)  # which a subclass may have replaced

    def _prompt_tokens(self, model: llamapy.Model, prompt: str | list[int], suffix: str | None) -> list[int]:
        if not isinstance(prompt, str):
            if suffix:
                raise ValueError("suffix needs a prompt of text")
            return [int(token) for token in prompt] or [self.token_bos()]
        if not suffix:
            return list(self.tokenize(prompt.encode(), True, True)) or [self.token_bos()]
        tokens = infill(model, prompt, suffix)
        if not self.spm_infill:
            return tokens
        start, middle = (tokens.index(each or 0) for each in (model.vocab.fim_pre, model.vocab.fim_suf))
        return [*tokens[:start], *tokens[middle:-1], *tokens[start:middle], tokens[-1]]

    def create_chat_completion(
        self,
        messages: list[Any],
        functions: list[Any] | None = None,
        function_call: str | Json | None = None,
        tools: list[Any] | None = None,
        tool_choice: str | Json | None = None,
        temperature: float = 0.2,
        top_p: float = 0.95,
        top_k: int = 40,
        min_p: float = 0.05,
        typical_p: float = 1.0,
        stream: bool = False,
        stop: str | list[str] | None = None,
        seed: int | None = None,
        response_format: Any = None,
        max_tokens: int | None = None,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        repeat_penalty: float = 1.0,
        tfs_z: float = 1.0,
        mirostat_mode: int = 0,
        mirostat_tau: float = 5.0,
        mirostat_eta: float = 0.1,
        model: str | None = None,
        logits_processor: LogitsProcessorList | None = None,
        grammar: LlamaGrammar | None = None,
        logit_bias: dict[int, float] | None = None,
        logprobs: bool | None = None,
        top_logprobs: int | None = None,
    ) -> Any:
        """Return a `CreateChatCompletionResponse`, or with `stream` an iterator of chunks."""
        given = {name: value for name, value in locals().items() if name != "self"}
        return self._handler()(llama=self, **given | {"stop": [] if stop is None else stop})

    def _complete_chat(self, prompting: Prompting, given: Json, variables: Json) -> Any:
        """Answer for a `TemplateHandler`."""
        opened = self._opened(prompting)
        chat = [_message_for(opened.model.chat_template or "", each) for each in given["messages"]]
        offered, choice = (
            given["tools"] or given["functions"] or None,
            given["tool_choice"] or given["function_call"],
        )
        others: Json = {"template_vars": variables or None}
        tokens = functools.partial(opened.model.chat_tokens, chat, offered, **others)
        if offered:
            others |= {"tools": offered, "tool_choice": choice or "auto"}
            given = given | {"grammar": None if isinstance(choice, dict) else given["grammar"]}
        with as_the_peers_errors():
            reply = self._start(opened, chat, tokens, given, **others)
            writer = ChatWriter(
                given["model"] or self.model_path, opened.model.vocab, given["logprobs"] is not None
            )
            if given["stream"]:
                return writer.chunks(reply.chunks(), is_forced=bool(offered) and isinstance(choice, dict))
            return writer.whole(reply.whole())

    def create_chat_completion_openai_v1(self, *args: Any, **kwargs: Any) -> Any:
        """Complete a chat, and return the objects of the `openai` package."""
        from openai.types.chat import ChatCompletion, ChatCompletionChunk

        result = self.create_chat_completion(*args, **kwargs)
        return (
            ChatCompletion(**result)
            if isinstance(result, dict)
            else (ChatCompletionChunk(**each) for each in result)
        )

    def embed(
        self,
        input: str | list[str],
        normalize: bool = False,
        truncate: bool = True,
        return_count: bool = False,
    ) -> Any:
        """Return a vector for each text, or if the model does not pool, one for each of its tokens."""
        if not self.context_params.embeddings:
            raise RuntimeError("Llama model must be created with embedding=True to call this method")
        texts, opened = [input] if isinstance(input, str) else list(input), self._opened()
        with as_the_peers_errors():
            longest = int(min(self.n_ctx(), self.n_batch))
            embedder = opened.embedder(
                options.embedder_options(opened.model, self._given, self._context_options, longest)
            )
            rows = embedder.embed(
                texts, normalize=bool(normalize), prompt="", truncate=bool(truncate)
            ).tolist()
            counts = (
                embedder.count_tokens(texts, prompt="", truncate=bool(truncate))
                if return_count or embedder.pooling == "none"
                else []
            )
        if embedder.pooling == "none":
            rows = [
                rows[start:end] for start, end in itertools.pairwise(itertools.accumulate(counts, initial=0))
            ]
        found = rows[0] if isinstance(input, str) else rows
        return (found, sum(counts)) if return_count else found

    def create_embedding(self, input: str | list[str], model: str | None = None) -> Json:
        rows, count = self.embed([input] if isinstance(input, str) else input, return_count=True)
        data = [{"object": "embedding", "embedding": row, "index": index} for index, row in enumerate(rows)]
        usage = {"prompt_tokens": count, "total_tokens": count}
        return {"object": "list", "data": data, "model": model or self.model_path, "usage": usage}


def _message_for(template: str, message: Mapping[str, Any]) -> Json:
    """Put the forms that came before tools into today's, and leave out a program's own notes."""
    found = {key: value for key, value in message.items() if key in _OF_A_MESSAGE or key in template}
    if (call := found.pop("function_call", None)) and not message.get("tool_calls"):
        found["tool_calls"] = [{"type": "function", "function": call}]
    return found | ({"role": "tool"} if message.get("role") == "function" else {})
