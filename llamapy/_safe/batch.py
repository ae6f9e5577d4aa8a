"""Evaluates segments of tokens on a context, within the limits past which the engine aborts."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import native
from .._errors import ClosedError, Error
from . import log
from .context import ContextHandle
from .handle import Handle
from .sampler import SamplerHandle, mask_pointer

MAX_STEPS = 32  # in one burst

_BURST = 0.05  # seconds, so that a stream still shows new text 20 times a second
_ABORTED = 2  # llama_decode's status


class Segment(NamedTuple):
    """Checked tokens for one sequence, from position `pos`. The last `n_outputs` of them get logits."""

    seq: int
    pos: int
    tokens: Sequence[int]
    n_outputs: int = 0
    sampler: SamplerHandle | None = None
    mask: bytes | None = None


class BatchHandle(Handle[native.llamapy_batch]):
    what = "context"

    def __init__(self, context: ContextHandle) -> None:
        super().__init__(
            native.llamapy_batch_new(context.pointer), native.llamapy_batch_free, [context.pointer]
        )
        self._context = context
        self._segments = (native.llamapy_segment * context.n_seq_max)()
        self._rows = list(self._segments)
        self._tokens = (ctypes.c_int32 * context.n_batch)()
        self._sampled = (ctypes.c_int32 * (context.n_seq_max * MAX_STEPS))()
        self._steps = (ctypes.c_int32 * 1)()

    def cancel(self) -> None:
        """From any thread: abort the evaluation under way, or else the next. Only the CPU notices."""
        with suppress(ClosedError):
            native.llamapy_batch_cancel(self.pointer, True)

    def end_burst(self) -> None:
        """From any thread: end the burst under way, or else the next, after its current step."""
        with suppress(ClosedError):
            native.llamapy_batch_end_burst(self.pointer)

    def run(
        self, segments: Sequence[Segment], steps: int = 1, embeddings: NDArray[np.float32] | None = None
    ) -> list[list[int]] | None:
        """Return each segment's sampled tokens, one for each step, or None if cancelled. Raises `Error`.

        After either, the cache may hold any part of the segments. Each step after the first evaluates the
        tokens just sampled. There are fewer than `steps` if a reply ends, or if steps are slow.
        """
        context, held, end, outputs = self._context, [], 0, 0
        self._steps[0] = steps = min(steps, MAX_STEPS)
        for index, (seq, pos, tokens, n_outputs, sampler, mask) in enumerate(segments):
            start, end, outputs = end, end + len(tokens), outputs + n_outputs
            if index == context.n_seq_max or end > context.n_batch or outputs > context.max_outputs:
                raise Error("the batch is larger than its context allows")
            if pos + len(tokens) + max(0, steps - 1) > context.max_length:
                raise Error("the sequence is longer than its context allows")
            self._tokens[start:end] = list(tokens)
            held.append(sampler and sampler.pointer)  # a struct's field does not keep it alive
            row = self._rows[index]
            row.seq, row.pos = context.check_seq(seq), pos
            row.n_tokens, row.n_outputs = end - start, n_outputs
            row.sampler, row.mask = held[-1], mask_pointer(mask)

        count, sampled = len(segments), self._sampled
        seconds = _BURST if count == 1 else 2 * _BURST  # each stream adds to the cost of coming back
        inputs = None if embeddings is None else embeddings.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
        with log.explained(Error, "llama.cpp could not evaluate the batch"), context.lock:
            status = native.llamapy_batch_run(
                self.pointer, self._segments, count, self._tokens, inputs, sampled, self._steps, seconds
            )
            held.clear()
            if status == _ABORTED:
                native.llamapy_batch_cancel(self.pointer, False)
                return None
            if status:
                raise Error(f"status {status}")
        return [sampled[index : count * self._steps[0] : count] for index in range(count)]
