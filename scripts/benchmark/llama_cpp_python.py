"""llama-cpp-python, on the same libraries. It runs one request at a time."""

from __future__ import annotations

import base64
import sys
from functools import cache, cached_property
from typing import Any

import llama_cpp

from . import workload as work
from .clients import Clients, free_port
from .ported import Ported


class Peer:
    def __init__(self, setup: work.Setup) -> None:
        self._setup = setup
        self._open = cache(self._load)
        self._seen: list[Any] = []
        self._llama = self._load(setup.model, n_ctx=work.N_CTX, flash_attn=True)

    def _load(self, path: str, **options: Any) -> Any:
        threads = self._setup.threads
        return llama_cpp.Llama(path, n_threads=threads, n_threads_batch=threads, verbose=False, **options)

    def _stream(self, prompt: list[int], count: int) -> int:
        """Time one stream. Its own way to ban a token is slow, so count what it makes before it stops."""
        for _ in self._llama.create_completion(prompt, max_tokens=count, stream=True):
            pass
        return int(self._llama.n_tokens) - len(prompt) + 1

    def generate(self) -> int:
        self._llama.reset()
        return self._stream(work.SHORT_PROMPT, work.REPLY_TOKENS)

    def prompt(self) -> int:
        self._stream(work.fresh_tokens(work.PROMPT_TOKENS), 1)
        return work.PROMPT_TOKENS

    def threads(self) -> int:
        prompts = (work.fresh_tokens(1) + work.SHORT_PROMPT[1:] for _ in range(work.STREAMS))
        return sum(self._stream(prompt, work.STREAM_TOKENS) for prompt in prompts)

    @cached_property
    def _ported(self) -> Ported:
        return Ported(llama_cpp.Llama, self._setup, needs_lock=True)

    def ported(self, n_threads: str) -> int:
        return self._ported.run(int(n_threads))

    def shared(self) -> None:
        for prompt in work.sharing_requests():
            self._stream(prompt, work.ANSWER_TOKENS)

    def schema(self) -> int:
        llama = self._open(self._setup.model, n_ctx=work.N_CTX, flash_attn=True)
        form = {"type": "json_object", "schema": work.SCHEMA}
        messages = [{"role": "user", "content": work.QUESTION}]
        replies = (
            llama.create_chat_completion(messages, response_format=form, seed=n) for n in range(work.OBJECTS)
        )
        return sum(reply["usage"]["completion_tokens"] for reply in replies)

    def embed(self) -> int:
        return len(self._open(self._setup.embedder, embedding=True).embed(work.SENTENCES))

    def embed_flash(self) -> int:
        return len(self._open(self._setup.embedder, embedding=True, flash_attn=True).embed(work.SENTENCES))

    @cached_property
    def _seeing(self) -> Any:
        handler = llama_cpp.llama_chat_format.MTMDChatHandler(self._setup.projector, verbose=False)
        return self._load(self._setup.seeing_model, n_ctx=work.N_CTX, flash_attn=True, chat_handler=handler)

    def see(self) -> None:
        url = f"data:image/bmp;base64,{base64.b64encode(work.fresh_picture()).decode()}"
        parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": work.SIGHT}]
        self._seen = [{"role": "user", "content": parts}]
        self._seeing.create_chat_completion(self._seen, max_tokens=1)

    def see_again(self) -> None:
        if not self._seen:
            self.see()
        self._seeing.create_chat_completion(work.followed_up(self._seen), max_tokens=1)

    @cached_property
    def _clients(self) -> Clients:
        """Start its server. By default, its server cuts a stream short when another request comes."""
        port, threads = free_port(), self._setup.threads
        flags = {"model": self._setup.model, "host": "127.0.0.1", "port": port, "n_ctx": work.N_CTX}
        flags |= {"n_threads": threads, "n_threads_batch": threads, "flash_attn": True}
        flags |= {"interrupt_requests": False, "verbose": False, "logits_all": False}
        words = [f"--{name}={value}" for name, value in flags.items()]
        return Clients(port, [sys.executable, "-m", "llama_cpp.server", *words])

    def served(self) -> int:
        return self._clients.run()

    def first_token(self) -> float:
        return self._clients.first_token()

    def memory(self) -> float:
        models, sizes = [], []
        for _ in range(5):
            models.append(self._load(self._setup.small_model, n_ctx=512))
            models[-1].create_completion(work.SHORT_PROMPT, max_tokens=8)
            sizes.append(work.resident_mib())
        return (sizes[-1] - sizes[0]) / (len(sizes) - 1)


if __name__ == "__main__":
    work.serve(Peer)
