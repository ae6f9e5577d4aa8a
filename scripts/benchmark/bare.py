"""The floor: `llama_decode` in a loop, with no sampling and no text."""

from __future__ import annotations

import ctypes
import functools
import io
import os
from typing import Any

import numpy as np
from PIL import Image

import llamapy
from benchmark.bare_media import BareMedia
from llamapy import native
from llamapy._safe import process

from . import passages
from . import workload as work


class _Loop:
    def __init__(self, model: Any, n_seq: int, n_ctx: int, threads: int) -> None:
        options = native.llama_context_default_params()
        options.n_ctx, options.n_seq_max, options.kv_unified = n_ctx, n_seq, True
        options.n_threads = options.n_threads_batch = threads
        self._context = native.llama_init_from_model(model, options)
        self._batch: Any = native.llama_batch_init(work.PROMPT_TOKENS, 0, 1)
        # Straight to the engine's own symbol, and not through llamapy's guard.
        engine = ctypes.CDLL(str(process.start().path))
        self._decode = engine.llama_decode
        self._decode.argtypes = [ctypes.c_void_p, native.llama_batch]
        self._wait = engine.llama_synchronize

    def run(self, prompts: list[list[int]], steps: int, n_cached: int = 0) -> int:
        """Decode, and return the rate.

        The first `n_cached` tokens of each prompt are there from the last run.
        """
        context, batch = self._context, self._batch
        native.llama_memory_seq_rm(native.llama_get_memory(context), -1, n_cached, -1)
        rows = [(seq, pos, token) for seq, prompt in enumerate(prompts) for pos, token in enumerate(prompt)]
        rows, last = [row for row in rows if row[1] >= n_cached], len(prompts[0]) - 1
        for step in range(steps):
            if step < 2:
                for index, (seq, pos, token) in enumerate(rows):
                    batch.token[index], batch.pos[index], batch.logits[index] = token, pos, pos >= last
                    batch.n_seq_id[index], batch.seq_id[index][0] = 1, seq
                batch.n_tokens = len(rows)
                rows = [(seq, last + 1, 1000) for seq in range(len(prompts))]
                positions = batch.pos
            else:
                for seq in range(len(prompts)):
                    positions[seq] = last + step
            if self._decode(context, batch):
                raise RuntimeError("llama_decode failed")
            self._wait(context)
        return steps * len(prompts)


class Bare:
    def __init__(self, setup: work.Setup, n_gpu_layers: int = 0) -> None:
        llamapy.engine()  # loads the backends
        self._setup, self._n_gpu_layers = setup, n_gpu_layers
        self._model = functools.cache(self._load)
        self._loop = functools.cache(self._open)
        self._cached: dict[str, list[int]] = {}

    def _load(self, name: str) -> Any:
        params = native.llama_model_default_params()
        params.n_gpu_layers = self._n_gpu_layers
        return native.llama_model_load_from_file(os.fsencode(getattr(self._setup, name)), params)

    def _open(self, n_seq: int, model: str = "model", _use: str = "") -> _Loop:
        return _Loop(self._model(model), n_seq, max(work.N_CTX, 256 * n_seq), self._setup.threads)

    def generate(self) -> int:
        return self._loop(1).run([work.SHORT_PROMPT], work.REPLY_TOKENS)

    def long(self) -> int:
        return self._loop(1).run([work.SHORT_PROMPT], work.LONG_REPLY_TOKENS)

    def turns(self) -> int:
        return self.generate() + self.generate()

    def prompt(self) -> int:
        self._loop(1).run([work.fresh_tokens(work.PROMPT_TOKENS)], 1)
        return work.PROMPT_TOKENS

    def survey(self, model: str, streams: str, steps: str) -> int:
        prompts = [work.fresh_tokens(8) for _ in range(int(streams))]
        return self._loop(len(prompts), model).run(prompts, int(steps))

    def threads(self) -> int:
        return self.survey("model", str(work.STREAMS), str(work.STREAM_TOKENS))

    def draft(self, model: str, kind: str, streams: str) -> int:
        """Time a reply that could be drafted. The prompt is evaluated only the first time."""
        key = f"{model} {kind} {streams}"
        is_new = key not in self._cached
        if is_new:
            with llamapy.Model(self._setup.model, vocab_only=True) as vocabulary:
                self._cached[key] = vocabulary.tokenize(passages.PROMPTS[kind])
        prompts = [self._cached[key]] * int(streams)
        n_cached = 0 if is_new else len(prompts[0]) - 1
        return self._loop(len(prompts), model, key).run(prompts, passages.REPLY_TOKENS, n_cached)

    @functools.cached_property
    def _seeing(self) -> BareMedia:
        return BareMedia(self._setup.seeing_model, self._setup.projector, work.N_CTX, self._setup.threads)

    def see(self) -> None:
        pixels = np.asarray(Image.open(io.BytesIO(work.fresh_picture())))
        self._seeing.logits(f"<|im_start|>User:<__media__>{work.SIGHT}<end_of_utterance>\nAssistant:", pixels)

    tasks, schema = threads, generate


if __name__ == "__main__":
    work.serve(Bare)
