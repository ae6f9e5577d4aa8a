"""llamapy, through its public API."""

from __future__ import annotations

import asyncio
import ctypes
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal
from unittest import mock

import llamapy
from llamapy import native

from . import passages
from . import workload as work
from .clients import Clients, free_port
from .ported import Ported


class Ours:
    def __init__(self, setup: work.Setup, n_gpu_layers: int | Literal["auto"] = 0) -> None:
        self._setup = setup
        self._model = llamapy.Model(setup.model, n_gpu_layers=n_gpu_layers)
        self._context = self._model.context(n_ctx=work.N_CTX, n_threads=setup.threads)
        self._n_gpu_layers = n_gpu_layers
        self._named, self._opened = cache(self._load), cache(self._open)
        self._held_open = cache(self._quotes)
        self._seen: list[Any] = []
        self._folder = tempfile.TemporaryDirectory(dir=Path(setup.toy).parent if setup.toy else None)
        self._unclosed: list[llamapy.Context] = []  # closing writes to disk, which is no part of the wait
        self._conversations: dict[str, deque[list[int]]] = {}

    def _load(self, name: str) -> llamapy.Model:
        path = getattr(self._setup, name)
        return self._model if name == "model" else llamapy.Model(path, n_gpu_layers=self._n_gpu_layers)

    def _open(self, model: str, _use: str = "", **options: Any) -> llamapy.Context:
        return self._named(model).context(
            **{"n_ctx": work.N_CTX, "n_threads": self._setup.threads, **options}
        )

    def _quotes(self, model: str) -> dict[int, float]:
        """Return biases against the tokens that could end a JSON string."""
        vocab = self._named(model).vocab
        return {token: -100 for token in range(len(vocab)) if b'"' in vocab.piece(token)}

    def survey(self, model: str, streams: str, steps: str, column: str) -> int:
        context = self._opened(model, n_seq_max=int(streams), n_ctx=max(work.N_CTX, 256 * int(streams)))
        columns = itertools.cycle(work.COLUMNS if column == work.MIXED else [column])
        started = []
        for name in itertools.islice(columns, int(streams)):
            options = {"max_tokens": int(steps), "ignore_eos": True, "cache_prompt": False} | work.COLUMNS[
                name
            ]
            options["logit_bias"] = self._held_open(model) if name == "schema" else None
            started.append((work.fresh_tokens(8), options))

        async def read(prompt: list[int], options: Any) -> int:
            return sum([len(chunk.tokens) async for chunk in context.astream(prompt, **options)])

        async def read_all() -> int:
            return sum(await asyncio.gather(*itertools.starmap(read, started)))

        return self._event_loop.run_until_complete(read_all())

    @cached_property
    def _event_loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.new_event_loop()

    def draft(self, model: str, kind: str, streams: str, drafter: str) -> int:
        """Time a reply that could be drafted. The prompt is evaluated only the first time."""
        draft = {"none": None, "auto": "auto", "model": self._model}[drafter]
        context = self._opened(model, kind + streams, draft=draft)
        options: Any = {"max_tokens": passages.REPLY_TOKENS, "ignore_eos": True}
        options["temperature"] = 0.8 if kind == "prose" else 0
        # No seed, or one wrong guess in that seed's text would decide every round.
        started = [context.stream(passages.PROMPTS[kind], **options) for _ in range(int(streams))]
        return sum(len(chunk.tokens) for stream in started for chunk in stream)

    def mtp(self, draft: str) -> int:
        context = self._opened("mtp_model", draft=None if draft == "none" else draft)
        return len(
            context.generate(work.fresh_tokens(2), max_tokens=64, temperature=0, ignore_eos=True).tokens
        )

    def mtp_accuracy(self) -> float:
        """Return the share of single drafted tokens that are right."""
        with (
            mock.patch("llamapy._loop.speculation.mtp.MTPDrafter.longest", 1),
            mock.patch("llamapy._loading.step_cost.StepCost.__call__", return_value=10**6),
        ):
            context = self._open("mtp_model", draft="mtp")
            usage = context.generate(work.SHORT_PROMPT, max_tokens=400, temperature=0, ignore_eos=True).usage
        return usage.accepted_tokens / usage.draft_tokens

    def offer(self, n_tools: str) -> int:
        """Free text, with the tools' definitions in the prompt either way. That is evaluated only once."""
        chat, choice = [{"role": "user", "content": work.QUESTION}], "auto" if int(n_tools) else "none"
        context = self._opened("toy", n_tools, n_ctx=4 * work.N_CTX)
        reply = context.generate(chat, tools=work.TOOLS, tool_choice=choice, max_tokens=128, ignore_eos=True)
        return len(reply.tokens)

    @cached_property
    def _with_defaults(self) -> llamapy.Context:
        return self._model.context()

    def long(self) -> int:
        options: Any = {"max_tokens": work.LONG_REPLY_TOKENS, "temperature": 1.5, "top_k": 100, "min_p": 0}
        return len(self._with_defaults.generate(work.fresh_tokens(8), ignore_eos=True, **options).tokens)

    def beside_openmp(self) -> int:
        """Run a parallel region that does nothing. Its team then stays, as PyTorch's does."""
        idle = ctypes.CDLL(None).getpid
        ctypes.CDLL("libgomp.so.1").GOMP_parallel(idle, None, self._setup.threads, 0)
        return self.long()

    @cached_property
    def _twin(self) -> subprocess.Popen[str]:
        command, pipe = [sys.executable, "-m", "benchmark.ours", sys.argv[1]], subprocess.PIPE
        twin = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)
        assert twin.stdout and twin.stdout.readline()
        return twin

    def two_processes(self) -> int:
        assert self._twin.stdout
        print("long", file=self._twin.stdin, flush=True)
        return self.long() + int(json.loads(self._twin.stdout.readline())[0])

    def revisit(self, cache_ram: str) -> int:
        """Get the first token of the next turn of some conversations, and return their number."""
        n_ctx = work.HELD * (work.CONVERSATION_TOKENS + 100)
        context = self._opened("model", n_ctx=n_ctx, n_seq_max=work.HELD, cache_ram=int(cache_ram))
        if cache_ram not in self._conversations:
            made = [work.fresh_tokens(work.CONVERSATION_TOKENS) for _ in range(work.CONVERSATIONS)]
            self._conversations[cache_ram] = deque(made)
            for tokens in made if int(cache_ram) else ():  # or else all but the last few would be lost anyway
                context.generate(tokens, max_tokens=1)
        conversations = self._conversations[cache_ram]
        for _ in range(work.HELD):
            conversations[0] += work.fresh_tokens(16)
            context.generate(conversations[0], max_tokens=1)
            conversations.rotate(-1)
        return work.HELD

    def fill(self, size: str) -> int:
        """Time a conversation that reaches 8,192 tokens in two turns, on a new context."""
        n_ctx = work.LONG_TOKENS if size == "fixed" else None
        tokens = work.fresh_tokens(work.LONG_TOKENS - 2)
        with self._model.context(n_ctx=n_ctx, n_threads=self._setup.threads) as context:
            for length in (work.CHAT_TOKENS, len(tokens)):
                context.generate(tokens[:length], max_tokens=1)
        return len(tokens)

    def restart(self, where: str) -> int:
        """Open a context, and get the first token of a long chat's next turn."""
        folder = self._folder.name if where == "disk" else None
        if where not in self._conversations:
            self._conversations[where] = deque([work.fresh_tokens(work.CHAT_TOKENS)])
        self._unclosed.append(context := self._model.context(cache_dir=folder, n_threads=self._setup.threads))
        context.generate(self._conversations[where][0] + work.fresh_tokens(16), max_tokens=1)
        if len(self._unclosed) <= 2:  # in the rounds that only warm up
            context.close()
        return 1

    def long_prompts(self, cache: str) -> int:
        """Time streams after unrelated prompts, which are evaluated only the first time."""
        n_ctx = work.STREAMS * (work.CONVERSATION_TOKENS + 24)
        context = self._opened("model", n_ctx=n_ctx, kv_unified=cache == "shared")
        made = [work.fresh_tokens(work.CONVERSATION_TOKENS) for _ in range(work.STREAMS)]
        prompts = self._conversations.setdefault(cache, deque(made))
        return sum(
            len(reply.tokens) for reply in context.generate_many(prompts, max_tokens=16, ignore_eos=True)
        )

    def long_prompt(self, n_ubatch: str) -> int:
        context = self._opened("model", n_ubatch=int(n_ubatch) or None)
        return context.generate(work.fresh_tokens(2048), max_tokens=1, cache_prompt=False).usage.prompt_tokens

    def decide(self, n_questions: str, age: str) -> int:
        """Time questions about a new input. New ones also need their baselines."""
        context, serial = self._opened("model", n_ctx=None), work.fresh_tokens(1)[0]
        asked = dict(list(work.DECISIONS.items())[: int(n_questions)])
        questions = {f"{serial}. {text}" if age == "new" else text: each for text, each in asked.items()}
        context.decide(f"{serial}{' word' * (work.CONVERSATION_TOKENS - 4)}", questions)
        return 1

    def rows_memory(self) -> list[float]:
        """Return the resident MiB after a tenth of many rows, and after all."""
        rows = (f"{number} {text}" for number, text in enumerate(work.SENTENCES * 20))
        questions = dict(list(work.DECISIONS.items())[:2])
        sizes = [work.resident_mib() for _ in self._opened("toy").decide_many(rows, questions)]
        return [sizes[len(sizes) // 10], sizes[-1]]

    def deep(self, flash_attn: str) -> int:
        """Time a reply after a long prompt, which is evaluated only the first time."""
        context = self._opened("model", flash_attn=flash_attn, draft=None)
        (prompt,) = self._conversations.setdefault("deep", deque([work.fresh_tokens(work.CHAT_TOKENS)]))
        return len(context.generate(prompt, max_tokens=work.REPLY_TOKENS, ignore_eos=True).tokens)

    def unflashed(self, layout: str) -> int:
        """Time unrelated prompts and their replies on a new context, whose attention reads every cell."""
        prompts = [work.fresh_tokens(work.PROMPT_TOKENS) for _ in range(work.STREAMS)]
        with self._model.context(flash_attn=False, kv_unified=layout == "shared" or None) as context:
            replies = context.generate_many(prompts, max_tokens=work.REPLY_TOKENS, ignore_eos=True)
            return sum(reply.usage.prompt_tokens + len(reply.tokens) for reply in replies)

    def among_idle(self, count: str) -> int:
        """Time one stream with no flash attention, on a context that has served other conversations."""
        context = self._opened("model", count, flash_attn=False)
        if count not in self._conversations:
            self._conversations[count] = deque(work.fresh_tokens(500) for _ in range(int(count)))
            list(context.generate_many(self._conversations[count], max_tokens=1))
        return len(context.generate(work.SHORT_PROMPT, max_tokens=work.REPLY_TOKENS, ignore_eos=True).tokens)

    def _stream(self, prompt: list[int], count: int, **options: Any) -> int:
        # As the bare loop does, start from an empty cache.
        stream = self._context.stream(
            prompt, max_tokens=count, ignore_eos=True, cache_prompt=False, **options
        )
        return sum(len(chunk.tokens) for chunk in stream)

    def generate(self) -> int:
        return self._stream(work.SHORT_PROMPT, work.REPLY_TOKENS)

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
        """Return the prompt tokens that were evaluated."""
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

    @cached_property
    def _seeing(self) -> llamapy.Context:
        setup = self._setup
        model = llamapy.Model(setup.seeing_model, mmproj=setup.projector, mmproj_threads=setup.threads)
        return model.context(n_ctx=work.N_CTX, n_threads=setup.threads)

    def see(self) -> None:
        parts = [{"type": "image", "image": work.fresh_picture()}, {"type": "text", "text": work.SIGHT}]
        self._seen = [{"role": "user", "content": parts}]
        self._seeing.generate(self._seen, max_tokens=1)

    def see_again(self) -> None:
        if not self._seen:
            self.see()
        self._seeing.generate(work.followed_up(self._seen), max_tokens=1)

    def in_process(self) -> int:
        async def read(prompt: str) -> int:
            stream = self._context.astream(prompt, max_tokens=work.SERVED_TOKENS, ignore_eos=True)
            return sum([len(chunk.tokens) async for chunk in stream])

        async def read_all() -> int:
            return sum(await asyncio.gather(*map(read, work.counting_prompts())))

        return self._event_loop.run_until_complete(read_all())

    @cached_property
    def _clients(self) -> Clients:
        port, setup = free_port(), self._setup
        command = [sys.executable, "-m", "llamapy", "server", setup.model, "-p", str(port), "--preload"]
        command += ["-t", str(setup.threads), "-c", str(work.N_CTX), "-ngl", str(self._n_gpu_layers)]
        return Clients(port, command, ignore_eos=True, stream_options={"include_usage": True})

    def served(self) -> int:
        return self._clients.run()

    def first_token(self) -> float:
        return self._clients.first_token()

    def crowded(self) -> list[float]:
        return self._clients.short_waits()

    @cached_property
    def _ported(self) -> Ported:
        from llamapy.llama_cpp import Llama

        return Ported(Llama, self._setup, needs_lock=False)

    def ported(self, n_threads: str) -> int:
        return self._ported.run(int(n_threads))

    @cached_property
    def _harness(self) -> Any:
        from llamapy.lm_eval import LlamapyLM

        return LlamapyLM(self._model, n_threads=self._setup.threads)

    def choices(self, way: str) -> int:
        """Time the choices. Apart, each choice is only evaluated, which is less than to score it."""
        prompts = [
            self._model.detokenize(work.fresh_tokens(1)) + " a" * (work.CHOICE_PROMPT_TOKENS - 1)
            for _ in range(2)
        ]
        pairs = list(itertools.product(prompts, work.CHOICES))
        if way == "apart":
            list(self._context.generate_many(map("".join, pairs), max_tokens=1, cache_prompt=False))
        else:
            self._harness.loglikelihood([SimpleNamespace(args=pair) for pair in pairs], disable_tqdm=True)
        return len(prompts)

    def memory(self) -> float:
        contexts, sizes = [], []
        with llamapy.Model(self._setup.small_model) as model:
            for _ in range(5):
                contexts.append(model.context(n_ctx=512, n_threads=self._setup.threads))
                contexts[-1].generate(work.SHORT_PROMPT, max_tokens=8)
                sizes.append(work.resident_mib())
        return (sizes[-1] - sizes[0]) / (len(sizes) - 1)

    def overhead(self) -> list[float]:
        """Return median microseconds outside the engine for each token, early and late in a steered reply."""
        self.generate()  # a native function's first call replaces it, and would undo the patch
        launch, gaps, left = native.llamapy_batch_launch, [], time.perf_counter()

        def timed(*arguments: Any) -> int:
            nonlocal left
            gaps.append(time.perf_counter() - left)
            status = launch(*arguments)
            left = time.perf_counter()
            return status

        with mock.patch.object(native, "llamapy_batch_launch", timed):
            self._opened("model", draft=None).generate(
                work.SHORT_PROMPT, max_tokens=2000, ignore_eos=True, logits_processor=lambda _, logits: logits
            )
        return [1e6 * statistics.median(gaps[start : start + 200]) for start in (10, 1800)]


if __name__ == "__main__":
    work.serve(Ours)
