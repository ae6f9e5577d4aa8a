"""`Llama`: completions, chats and embeddings."""

from __future__ import annotations

import itertools
import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from typing_extensions import Self

import llamapy

from .._wire.generation import infill, scored_prompt
from .._wire.refusal import Json
from . import _hub
from ._core import LlamaCore
from ._opening import as_the_peers_errors
from ._replies import ChatWriter, TextWriter
from ._sampling import LogitsProcessor, LogitsProcessorList, Steering, StoppingCriteria, StoppingCriteriaList
from ._state import LlamaState
from .llama_cache import LlamaDiskCache
from .llama_grammar import LlamaGrammar

__all__ = [
    "Llama",
    "LlamaState",
    "LogitsProcessor",
    "LogitsProcessorList",
    "StoppingCriteria",
    "StoppingCriteriaList",
]


class Llama(LlamaCore):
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

    def _options_for(self, given: Mapping[str, Any]) -> Json:
        asked = given["max_tokens"]
        options = self._generation_options(given, Steering(given, self._model.vocab))
        return options | {
            "max_tokens": None if asked is None or asked <= 0 else asked,
            "max_length": self.n_ctx(),
        }

    def _start(self, prompt: llamapy.Prompt, options: Json) -> llamapy.Stream:
        """Start a reply. Raises `ValueError` if the prompt leaves it no room."""
        try:
            stream = self._state.context.stream(prompt, **options)
            if (n_tokens := stream.usage.prompt_tokens) < self.n_ctx():
                return stream
        except llamapy.ContextFullError as error:
            n_tokens = error.n_tokens or self.n_ctx()
        raise ValueError(f"Requested tokens ({n_tokens}) exceed context window of {self.n_ctx()}")

    def _chunks(self, stream: llamapy.Stream, prompt: Callable[[], list[int]]) -> Iterator[llamapy.Chunk]:
        """Read a reply, and note what was evaluated. That lacks its last token, unless the model ended it."""
        with as_the_peers_errors(), stream:
            yield from stream
            reply = stream.completion
            is_whole = reply.finish_reason != "length" and reply.stop_string is None
            self._state.note(prompt, reply.tokens if is_whole else reply.tokens[:-1])
            if isinstance(self.cache, LlamaDiskCache):
                self._state.context.flush()

    def _whole(self, stream: llamapy.Stream, prompt: Callable[[], list[int]]) -> llamapy.Completion:
        deque(self._chunks(stream, prompt), maxlen=0)
        return stream.completion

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
        given, vocab = dict(locals()), self._model.vocab
        with as_the_peers_errors():
            tokens = self._prompt_tokens(prompt, suffix)
            reply = self._start(tokens, self._options_for(given) | {"logprobs": logprobs})
            text = prompt if isinstance(prompt, str) else self._model.detokenize(tokens)
            echoes = echo and not stream
            writer = TextWriter(
                model or self.model_path, vocab, logprobs is not None, 0 if echoes else len(text)
            )
            if stream:
                return writer.chunks(self._chunks(reply, tokens.copy))
            scored = []
            if echoes and logprobs is not None:
                score = self._state.context.score(tokens, top=logprobs) if len(tokens) > 1 else None
                scored = scored_prompt(vocab, tokens, score)[tokens[0] == vocab.bos :]
            return writer.whole(self._whole(reply, tokens.copy), text if echo else "", scored)

    __call__ = create_completion

    def _prompt_tokens(self, prompt: str | list[int], suffix: str | None) -> list[int]:
        if not isinstance(prompt, str):
            if suffix:
                raise ValueError("suffix needs a prompt of text")
            return [int(token) for token in prompt] or [self.token_bos()]
        if suffix:
            return infill(self._model, prompt, suffix)
        return self._model.tokenize(prompt) or [self.token_bos()]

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
        given, chat = dict(locals()), list(map(_with_tool_calls, messages))
        offered = tools or functions or None
        with as_the_peers_errors():
            options: Json = self._options_for(given) | {"logprobs": (top_logprobs or 0) if logprobs else None}
            options["stop"] = options["stop"] + list(self._format.stop)
            if offered:
                options |= {"tools": offered, "tool_choice": tool_choice or function_call or "auto"}
            if response_format and response_format.get("type") != "text":
                options = {name: options[name] for name in options if name != "grammar"} | {
                    "schema": response_format
                }
            writer = ChatWriter(model or self.model_path, self._model.vocab, bool(logprobs))
            reply, tokens = self._start(chat, options), partial(self._model.chat_tokens, chat, offered)
            if stream:
                return writer.chunks(self._chunks(reply, tokens))
            return writer.whole(self._whole(reply, tokens))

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
        if not (embedder := self._embedder):
            raise RuntimeError("Llama model must be created with embedding=True to call this method")
        texts = [input] if isinstance(input, str) else list(input)
        with as_the_peers_errors():
            rows = embedder.embed(texts, normalize=bool(normalize), truncate=bool(truncate)).tolist()
            counts = (
                embedder.count_tokens(texts, truncate=bool(truncate))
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


def _with_tool_calls(message: Mapping[str, Any]) -> Json:
    """Put the forms that came before tools into today's."""
    found = {key: value for key, value in message.items() if key != "function_call"}
    if message.get("function_call") and not message.get("tool_calls"):
        found["tool_calls"] = [{"type": "function", "function": message["function_call"]}]
    return found | ({"role": "tool"} if message.get("role") == "function" else {})
