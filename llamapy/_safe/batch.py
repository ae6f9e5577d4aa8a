"""Evaluates segments of tokens on a context, within the limits past which the engine aborts."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import native
from .._util.errors import ClosedError, Error, NonFiniteError
from . import log
from .context import ContextHandle
from .handle import Handle, borrow
from .sampler import SamplerHandle
from .spans import Encoded
from .threads import turns

if TYPE_CHECKING:
    from .._util.library import Pointer

MAX_STEPS = 32  # in one burst

_NO_MASKS: Mapping[int, bytes] = MappingProxyType({})
_ABORTED = 2  # llama_decode's status


class Segment(NamedTuple):
    """Checked tokens for one sequence, from position `pos`. The last `n_outputs` of them get logits.

    The sampler chooses from the first of those.
    """

    seq: int
    pos: int
    tokens: Sequence[int]
    n_outputs: int = 0
    sampler: SamplerHandle | None = None


class DraftWatch:
    """Ends a burst as soon as the samplers' guesses are worth a draft.

    That is when, for some n, the chances of the n likeliest add up to more than `break_even[n - 1]`. Each
    sampler makes up to `longest` guesses.
    """

    def __init__(self, break_even: Sequence[float] = (), longest: int = 0) -> None:
        self.break_even: Any = (ctypes.c_float * len(break_even))(*break_even)
        self.longest = longest


NO_WATCH = DraftWatch()


class BatchHandle(Handle[native.llamapy_batch]):
    what = "context"

    def __init__(self, context: ContextHandle) -> None:
        super().__init__(
            native.llamapy_batch_new(
                context.pointer, context.computes_on_cpu, context.attends_in_shim, context.hides_nan
            ),
            native.llamapy_batch_free,
            [context.pointer],
        )
        self._watch = NO_WATCH
        self._context = context
        self._segments = (native.llamapy_segment * context.n_seq_max)()
        self._rows = list(self._segments)
        self._tokens = (ctypes.c_int32 * context.n_batch)()
        self._sampled = (ctypes.c_int32 * (context.n_seq_max * MAX_STEPS))()
        self._burst = native.llamapy_burst()
        self._burst_pointer = ctypes.pointer(self._burst)
        self._launched: Sequence[Segment] = ()
        self._explained = log.explained(Error, "llama.cpp could not evaluate the batch")

    @property
    def goes_on(self) -> bool:
        """Whether, after `sample`, no reply has ended and nobody has asked for the burst to end."""
        return self._burst.goes_on

    @property
    def has_nan(self) -> bool:
        """Whether the last step of `sample` or `run_span` met a NaN, and so gave no tokens."""
        return self._burst.has_nan

    def cancel(self) -> None:
        """Abort the evaluation under way, or else the next, from any thread. Only the CPU notices."""
        with suppress(ClosedError):
            native.llamapy_batch_cancel(self.pointer, True)

    def end_burst(self) -> None:
        """End the burst under way, or else the next, after its current step. Any thread may call this."""
        with suppress(ClosedError):
            native.llamapy_batch_end_burst(self.pointer)

    def launch(
        self,
        segments: Sequence[Segment],
        abortable: bool = True,
        embeddings: NDArray[np.float32] | None = None,
        hidden: NDArray[np.float32] | None = None,
    ) -> bool:
        """Start to evaluate the segments, and return False if that was cancelled. Raises `Error`.

        After either failure, the cache may hold any part of the segments. After success, a GPU is still at
        work, so the caller must hold the context's turn from before this call until `sample` returns.
        """
        context, end, outputs = self._context, 0, 0
        for index, (seq, pos, tokens, n_outputs, _) in enumerate(segments):
            start, end, outputs = end, end + len(tokens), outputs + n_outputs
            if index == context.n_seq_max or end > context.n_batch or outputs > context.max_outputs:
                raise Error("the batch is larger than its context allows")
            if pos + len(tokens) > context.max_length:
                raise Error("the sequence is longer than its context allows")
            self._tokens[start:end] = list(tokens)
            row = self._rows[index]
            row.seq, row.pos = context.check_seq(seq), pos
            row.n_tokens, row.n_outputs = end - start, n_outputs
        if hidden is not None and hidden.shape != (end, context.n_embd_out):
            raise Error("MTP layers need a hidden state for each token")
        with self._explained:
            status = native.llamapy_batch_launch(
                self.pointer,
                self._segments,
                len(segments),
                self._tokens,
                _floats(embeddings),
                _floats(hidden),
                abortable,
            )
            if not self._is_done(status):
                return False
        self._launched = segments
        return True

    def sample(
        self,
        masks: Mapping[int, bytes] = _NO_MASKS,
        steps: int = 1,
        seconds: float = math.inf,
        watch: DraftWatch = NO_WATCH,
    ) -> list[list[int]]:
        """Wait for what was launched, and return each segment's sampled tokens. Raises `Error`.

        `masks` limits the choice of some segments, by their index. With `steps` above 1, a burst follows:
        each further step evaluates the tokens just sampled. It ends early if a reply does, after
        `seconds`, or when `watch` says so.
        """
        segments, self._launched = self._launched, ()
        burst, held = self._burst, []
        burst.n_steps, burst.seconds = min(steps, MAX_STEPS), seconds
        if watch is not self._watch:
            self._watch, burst.longest_draft = watch, watch.longest
            burst.break_even, burst.n_break_even = watch.break_even, len(watch.break_even)
        for index, (_, pos, tokens, _, sampler) in enumerate(segments):
            if steps > 1 and (masks or not sampler):
                raise Error("a burst needs a sampler, and no mask, for each sequence")
            if pos + len(tokens) + burst.n_steps - 1 > self._context.max_length:
                raise Error("the sequence is longer than its context allows")
            held.append(sampler and sampler.pointer)  # a struct's field does not keep it alive
            row = self._rows[index]
            row.sampler, row.mask = held[-1], masks.get(index)
        count, sampled = len(segments), self._sampled
        with self._explained:
            status = native.llamapy_batch_sample(
                self.pointer, self._segments, count, sampled, self._burst_pointer
            )
            held.clear()
            self._is_done(status)
        return [sampled[index : count * burst.n_steps : count] for index in range(count)]

    def run(
        self,
        segments: Sequence[Segment],
        steps: int = 1,
        abortable: bool = True,
        embeddings: NDArray[np.float32] | None = None,
        hidden: NDArray[np.float32] | None = None,
    ) -> list[list[int]] | None:
        """Launch and sample, with nothing in between. The result is None if it was cancelled."""
        with self._context.turn, turns.computing:
            return self.sample(steps=steps) if self.launch(segments, abortable, embeddings, hidden) else None

    def run_span(self, seq: int, pos: int, span: Encoded, is_causal: bool) -> bool:
        """Evaluate a span as `launch` does a segment. Its last cell's logits become row 0."""
        context, count = self._context, len(span.embeddings)
        if pos + count > context.max_length or (count > context.n_ubatch and not is_causal):
            raise Error("the span is longer than its context allows")
        embeddings = _floats(span.embeddings)
        positions = (span.origin + pos * span.moves).ctypes.data_as(ctypes.POINTER(ctypes.c_int32))
        has_nan = ctypes.pointer(ctypes.c_bool())
        with self._explained, context.turn:
            status = native.llamapy_batch_run_span(
                self.pointer, context.check_seq(seq), embeddings, positions, count, is_causal, has_nan
            )
            self._burst.has_nan = has_nan[0]
            return self._is_done(status)

    def row(self, index: int) -> Pointer[ctypes.c_float]:
        """Return the logits of the last step's token `index`, in place. They last until the next step."""
        row = native.llamapy_batch_logits(self.pointer, index)
        if not row:
            raise Error("llama.cpp produced no output for this input")
        return borrow(row, self.pointer)

    def logits(self, index: int) -> NDArray[np.float32]:
        """Copy a row of logits. Raises `NonFiniteError`."""
        out = np.empty(self._context.n_vocab, np.float32)
        ctypes.memmove(out.ctypes.data, self.row(index), out.nbytes)
        if not out.max() < math.inf:
            raise NonFiniteError("the model's logits are not numbers")
        return out

    def keep_hidden(self, of_outputs_only: bool) -> None:
        """Keep the hidden states that MTP layers read, from now on. Raises `Error` on an engine with none."""
        native.llamapy_batch_keep_hidden(self.pointer, of_outputs_only)

    def hidden(self) -> NDArray[np.float32]:
        """Copy the hidden states: a row for each token launched, and then for each of its burst."""
        held, size = self.pointer, ctypes.c_size_t()
        rows = native.llamapy_batch_hidden(held, ctypes.pointer(size))
        out = np.empty(size.value, np.float32)
        ctypes.memmove(out.ctypes.data, rows, out.nbytes)
        return out.reshape(-1, self._context.n_embd_out)

    def _is_done(self, status: int) -> bool:
        if status == _ABORTED:
            native.llamapy_batch_cancel(self.pointer, False)
        elif status:
            raise Error(f"status {status}")
        return status == 0


def _floats(values: NDArray[np.float32] | None) -> Any:
    return None if values is None else values.ctypes.data_as(ctypes.POINTER(ctypes.c_float))


class BatchedContext:
    """A context, with the batch that evaluates on it."""

    def __init__(self, handle: ContextHandle) -> None:
        self.handle, self.batch = handle, BatchHandle(handle)

    def close(self) -> None:
        self.batch.close()
        self.handle.close()
