"""The floor: `llama_decode` in a loop, with no sampling and no text."""

from __future__ import annotations

import ctypes
import os
from typing import Any

import llamapy
from llamapy import native

from . import workload as work


class Bare:
    def __init__(self, setup: work.Setup, n_gpu_layers: int = 0) -> None:
        llamapy.engine()  # loads the backends
        params = native.llama_model_default_params()
        params.n_gpu_layers = n_gpu_layers
        model = native.llama_model_load_from_file(os.fsencode(setup.model), params)
        self._contexts = {}
        for sequences in (1, work.STREAMS):
            options = native.llama_context_default_params()
            options.n_ctx, options.n_seq_max, options.kv_unified = work.N_CTX, sequences, True
            options.n_threads = options.n_threads_batch = setup.threads
            self._contexts[sequences] = native.llama_init_from_model(model, options)
        self._batch: Any = native.llama_batch_init(work.PROMPT_TOKENS, 0, 1)
        # Straight to the engine's own symbol, and not through llamapy's guard.
        engine = ctypes.CDLL(str(llamapy._library.load().path))
        self._decode = engine.llama_decode
        self._decode.argtypes = [ctypes.c_void_p, native.llama_batch]
        self._wait = engine.llama_synchronize

    def _loop(self, prompts: list[list[int]], steps: int) -> int:
        context, batch = self._contexts[len(prompts)], self._batch
        native.llama_memory_clear(native.llama_get_memory(context), False)
        rows = [(seq, pos, token) for seq, prompt in enumerate(prompts) for pos, token in enumerate(prompt)]
        last = len(prompts[0]) - 1
        for step in range(steps):
            for index, (seq, pos, token) in enumerate(rows):
                batch.token[index], batch.pos[index], batch.logits[index] = token, pos, pos >= last
                batch.n_seq_id[index], batch.seq_id[index][0] = 1, seq
            batch.n_tokens = len(rows)
            if self._decode(context, batch):
                raise RuntimeError("llama_decode failed")
            self._wait(context)
            rows = [(seq, last + 1 + step, 1000 + step) for seq in range(len(prompts))]
        return steps * len(prompts)

    def generate(self) -> int:
        return self._loop([work.SHORT_PROMPT], work.REPLY_TOKENS)

    def turns(self) -> int:
        return self.generate() + self.generate()

    def prompt(self) -> int:
        self._loop([work.fresh_tokens(work.PROMPT_TOKENS)], 1)
        return work.PROMPT_TOKENS

    def threads(self) -> int:
        return self._loop([work.fresh_tokens(8) for _ in range(work.STREAMS)], work.STREAM_TOKENS)

    tasks, stops, schema = threads, generate, generate


if __name__ == "__main__":
    work.serve(Bare)
