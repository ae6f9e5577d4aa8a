"""Evaluates a prompt with media through libmtmd's own helper: the benchmark's floor, and the tests' judge."""

from __future__ import annotations

import ctypes
import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import llamapy
from llamapy import native


class BareMedia:
    """Evaluates media with the engine's own helper. It frees nothing."""

    def __init__(
        self,
        model: str | Path,
        projector: str | Path,
        n_ctx: int,
        threads: int,
        on_gpu: bool = False,
        flash_attn: bool = True,
    ) -> None:
        llamapy.engine()  # loads the backends
        load = native.llama_model_default_params()
        load.n_gpu_layers = -1 if on_gpu else 0
        weights = native.llama_model_load_from_file(os.fsencode(model), load)
        self._n_vocab = native.llama_vocab_n_tokens(native.llama_model_get_vocab(weights))
        sizes = native.llama_context_default_params()
        sizes.n_ctx, sizes.n_threads, sizes.n_threads_batch = n_ctx, threads, threads
        if not flash_attn:
            sizes.flash_attn_type = native.LLAMA_FLASH_ATTN_TYPE_DISABLED
        self._context = native.llama_init_from_model(weights, sizes)
        params = native.mtmd_context_params_default()
        params.use_gpu, params.print_timings, params.n_threads = on_gpu, False, threads
        self._projector = native.mtmd_init_from_file(os.fsencode(projector), weights, params)
        library = ctypes.CDLL(str(next(llamapy._util.library.load().path.parent.glob("libmtmd.*"))))
        self._evaluate = library.mtmd_helper_eval_chunks

    def logits(self, prompt: str, *media: NDArray[Any]) -> NDArray[np.float32]:
        """Evaluate a prompt in an empty cache.

        Each <__media__> stands for rows of RGB bytes, or for float samples.
        """
        bitmaps = [
            native.mtmd_bitmap_init(each.shape[1], each.shape[0], np.ctypeslib.as_ctypes(each.ravel().copy()))
            if each.ndim == 3
            else native.mtmd_bitmap_init_from_audio(len(each), np.ctypeslib.as_ctypes(each))
            for each in media
        ]
        text = native.mtmd_input_text(text=prompt.encode(), add_special=False, parse_special=True)
        if hasattr(text, "text_len"):
            text.text_len = len(prompt.encode())
        chunks = native.mtmd_input_chunks_init()
        array = (ctypes.POINTER(native.mtmd_bitmap) * len(bitmaps))(*bitmaps)
        native.llama_memory_clear(native.llama_get_memory(self._context), False)
        end = ctypes.byref(ctypes.c_int32())
        failed = native.mtmd_tokenize(self._projector, chunks, text, array, len(array))
        failed = failed or self._evaluate(self._projector, self._context, chunks, 0, 0, 2048, True, end)
        native.mtmd_input_chunks_free(chunks)
        for bitmap in bitmaps:
            native.mtmd_bitmap_free(bitmap)
        if failed:
            raise RuntimeError("libmtmd could not evaluate the prompt")
        return np.array(native.llama_get_logits_ith(self._context, -1)[: self._n_vocab], np.float32)
