"""llamapy, through its public API."""

from __future__ import annotations

import asyncio
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, Literal
from unittest import mock

import llamapy
from llamapy import native

from . import workload as work

_UNSAID = "never said"  # with a stop string there are no bursts, and Python sees every step


class Ours:
    def __init__(self, setup: work.Setup, n_gpu_layers: int | Literal["auto"] = 0) -> None:
        self._setup = setup
        self._model = llamapy.Model(setup.model, n_gpu_layers=n_gpu_layers)
        self._context = self._model.context(n_ctx=work.N_CTX, n_threads=setup.threads)

    def _stream(self, prompt: list[int], count: int, stop: str | None = None) -> int:
        # As the bare loop does, start from an empty cache.
        stream = self._context.stream(
            prompt, max_tokens=count, stop=stop, ignore_eos=True, cache_prompt=False
        )
        return sum(len(chunk.tokens) for chunk in stream)

    def generate(self) -> int:
        return self._stream(work.SHORT_PROMPT, work.REPLY_TOKENS)

    def stops(self) -> int:
        return self._stream(work.SHORT_PROMPT, work.REPLY_TOKENS, _UNSAID)

    @cached_property
    def _other(self) -> llamapy.Context:
        return self._model.context(n_ctx=work.N_CTX, n_threads=self._setup.threads)

    def turns(self) -> int:
        first = self.generate()
        self._context, self._other = self._other, self._context
        return first + self.generate()

    def prompt(self) -> int:
        self._stream(work.fresh_tokens(work.PROMPT_TOKENS), 1)
        return work.PROMPT_TOKENS

    def threads(self) -> int:
        prompts = [work.fresh_tokens(8) for _ in range(work.STREAMS)]
        with ThreadPoolExecutor(work.STREAMS) as pool:
            return sum(pool.map(lambda prompt: self._stream(prompt, work.STREAM_TOKENS), prompts))

    def tasks(self) -> int:
        async def read() -> int:
            prompt, count = work.fresh_tokens(8), work.STREAM_TOKENS
            stream = self._context.astream(prompt, max_tokens=count, ignore_eos=True, cache_prompt=False)
            return sum([len(chunk.tokens) async for chunk in stream])

        async def read_all() -> int:
            return sum(await asyncio.gather(*(read() for _ in range(work.STREAMS))))

        return asyncio.run(read_all())

    def shared(self) -> int:
        """Returns the prompt tokens that were evaluated."""
        with self._model.context(n_ctx=work.N_CTX, n_threads=self._setup.threads) as context:
            replies = context.generate_many(
                work.sharing_requests(), max_tokens=work.ANSWER_TOKENS, ignore_eos=True
            )
            return sum(reply.usage.prompt_tokens - reply.usage.cached_tokens for reply in replies)

    @cached_property
    def _chat(self) -> llamapy.Context:
        return self._model.context(n_ctx=work.N_CTX, n_threads=self._setup.threads)

    def schema(self) -> int:
        messages = [{"role": "user", "content": work.QUESTION}]
        replies = [
            self._chat.generate(messages, schema=work.SCHEMA, seed=seed) for seed in range(work.OBJECTS)
        ]
        assert all(reply.parsed for reply in replies)
        return sum(len(reply.tokens) for reply in replies)

    @cached_property
    def _embedder(self) -> llamapy.Embedder:
        return llamapy.Model(self._setup.embedder).embedder(n_threads=self._setup.threads)

    def embed(self) -> int:
        return len(self._embedder.embed(work.SENTENCES))

    def embed_threads(self) -> int:
        with ThreadPoolExecutor(work.STREAMS) as pool:
            return len(list(pool.map(self._embedder.embed, work.SENTENCES)))

    def memory(self) -> float:
        contexts, sizes = [], []
        with llamapy.Model(self._setup.small_model) as model:
            for _ in range(5):
                contexts.append(model.context(n_ctx=512, n_threads=self._setup.threads))
                contexts[-1].generate(work.SHORT_PROMPT, max_tokens=8)
                sizes.append(work.resident_mib())
        return (sizes[-1] - sizes[0]) / (len(sizes) - 1)

    def overhead(self) -> list[float]:
        """Median microseconds outside the engine for each token, early and late in a long reply."""
        self.generate()  # a native function's first call replaces it, and would undo the patch
        step, gaps, left = native.llamapy_batch_run, [], time.perf_counter()

        def timed(*arguments: Any) -> int:
            nonlocal left
            gaps.append(time.perf_counter() - left)
            status = step(*arguments)
            left = time.perf_counter()
            return status

        with mock.patch.object(native, "llamapy_batch_run", timed):
            self._stream(work.SHORT_PROMPT, 2000, _UNSAID)
        return [1e6 * statistics.median(gaps[start : start + 200]) for start in (10, 1800)]


if __name__ == "__main__":
    work.serve(Ours)
