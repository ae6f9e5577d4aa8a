"""An embedder's loop. It has no cache to schedule, so a step is a batch of whole texts, from any callers."""

from __future__ import annotations

import itertools
import threading
import time
from collections import Counter, OrderedDict
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._safe.batch import BatchedContext, Segment
from .._safe.context import ContextHandle
from .._safe.tokenizer.token_types import TokenTypes
from .._util.options import INT32_MAX
from .loop import Loop
from .outputs import Output

Vectors = NDArray[np.float32]

# Attention spans a whole batch, so on a CPU the cost per token is least at about this many.
_CPU_BATCH = 256
_PATIENCE = 0.25  # of the last step's time, spent at most in waiting for callers who are about to come back
_MAX_WAIT = 0.005  # seconds


@dataclass(frozen=True, eq=False)
class EmbedRequest:
    """Texts as tokens. In pairs for a cross-encoder, each document starts at `document_start`."""

    texts: list[list[int]]
    document_start: int = INT32_MAX
    per_token: bool = False  # each token has a vector, and not each text
    mean_from: int | None = None  # the first token of a mean that the engine cannot take


def empty_vectors(request: EmbedRequest, dim: int) -> tuple[Vectors, list[int]]:
    """Make room for a request's vectors, and say where each text's start."""
    counts = [len(tokens) if request.per_token else 1 for tokens in request.texts]
    starts = [0, *itertools.accumulate(counts)]
    return np.zeros((starts[-1], dim), np.float32), starts


class EmbeddingOutput(Output):
    """Fills in the vectors of some `rows`. With `reports`, each step's count of them goes to the outbox."""

    def __init__(
        self, request: EmbedRequest, vectors: Vectors, starts: list[int], rows: list[int], reports: bool
    ) -> None:
        super().__init__()
        self.request, self.vectors, self.starts, self.rows = request, vectors, starts, rows
        self.n_done = 0
        self.reports = reports


class _Text(NamedTuple):
    output: EmbeddingOutput
    row: int
    tokens: list[int]


def _pooled(rows: Vectors, request: EmbedRequest) -> Vectors:
    if request.mean_from is None:
        return rows
    return np.asarray(rows[min(request.mean_from, len(rows) - 1) :].mean(axis=0))


class EmbeddingLoop(Loop[EmbeddingOutput]):
    """Requests take turns at the front, so a short one never waits for all of a long one."""

    what = "embedder"

    def __init__(self, context: ContextHandle, types: TokenTypes | None, n_threads: int | None) -> None:
        super().__init__(BatchedContext(context), n_threads)
        self._types = types
        self._may_hold_nan = False  # in the cache, which a causal model has
        self._batch_tokens = context.n_ctx if context.on_gpu else min(context.n_ctx, _CPU_BATCH)
        self._waiting: OrderedDict[EmbeddingOutput, None] = OrderedDict()
        self._n_callers = 0  # who were in the last step or came during it
        self._callers_due = 0.0  # when those whom it answered should be back, if they are coming
        self._arrived = threading.Lock()  # released by each arrival

    def _step(self, n_threads: int) -> None:
        texts, is_full = self._next_batch()
        if not is_full and len(self._waiting) < self._n_callers and self._wait_for_arrival():
            return
        began = time.monotonic()
        outputs = Counter(text.output for text in texts)
        self._abortable = outputs
        try:
            vectors = self._evaluate(texts, n_threads)
        finally:
            self._abortable = ()
        if vectors is None:  # it was aborted
            return
        now = time.monotonic()
        self._n_callers = len(self._waiting) + len(self._arrivals)
        self._callers_due = now + min(_MAX_WAIT, _PATIENCE * (now - began))
        for text, vector in zip(texts, vectors, strict=True):
            text.output.vectors[slice(*text.output.starts[text.row : text.row + 2])] = vector
            text.output.n_done += 1
        for output, count in outputs.items():
            self._deliver(output, count)

    def _next_batch(self) -> tuple[list[_Text], bool]:
        """Return the texts, and whether any were left out for lack of room."""
        texts: list[_Text] = []
        n_tokens = 0
        for output in self._waiting:
            for index in range(output.n_done, len(output.rows)):
                row = output.rows[index]
                tokens = output.request.texts[row]
                n_tokens += len(tokens)
                if texts and (n_tokens > self._batch_tokens or len(texts) == self.context.n_seq_max):
                    return texts, True
                texts.append(_Text(output, row, tokens))
        return texts, False

    def _wait_for_arrival(self) -> bool:
        """Wait up to 5 ms for the last batch's callers, so that they share the next."""
        return self._arrived.acquire(timeout=max(0, self._callers_due - time.monotonic()))

    def _evaluate(self, texts: list[_Text], n_threads: int) -> list[Vectors] | None:
        """Evaluate the texts.

        A NaN spreads to the other texts of its batch, so after one, each is evaluated alone.
        """
        self.context.set_threads(n_threads)
        vectors = self._evaluate_together(texts)
        if vectors is None or len(texts) == 1 or not self._may_hold_nan:
            return vectors
        vectors = []
        for text in texts:
            alone = self._evaluate_together([text])
            if alone is None:
                return None
            vectors += alone
        return vectors

    def _evaluate_together(self, texts: list[_Text]) -> list[Vectors] | None:
        segments = [Segment(seq, 0, text.tokens, len(text.tokens)) for seq, text in enumerate(texts)]
        inputs = None
        if self._types:
            rows = [self._types.embeddings(text.tokens, text.output.request.document_start) for text in texts]
            inputs = np.concatenate(rows)
        if self._may_hold_nan:
            self.context.wipe()
        self.context.clear(range(self.context.n_seq_max))
        self._may_hold_nan = True  # until the vectors show otherwise
        with self.context.turn:
            if self._owner.batch.run(segments, embeddings=inputs) is None:
                return None
            dim = texts[0].output.vectors.shape[1]
            if self._owner.batch.has_nan:
                return [np.full(dim, np.nan, np.float32)] * len(texts)
            starts = itertools.accumulate((len(text.tokens) for text in texts), initial=0)
            request = texts[0].output.request
            if request.per_token or request.mean_from is not None:
                spans = itertools.pairwise(starts)
                rows = [self.context.token_embeddings(start, end - start, dim) for start, end in spans]
                vectors = [_pooled(each, text.output.request) for each, text in zip(rows, texts, strict=True)]
            else:
                vectors = [self.context.pooled(seq, dim) for seq in range(len(texts))]
        self._may_hold_nan = not all(np.isfinite(each).all() for each in vectors)
        return vectors

    def _deliver(self, output: EmbeddingOutput, n_texts: int) -> None:
        if output.reports:
            output.outbox.put(n_texts)
            self._updated.append(output)
        if output.n_done == len(output.rows):
            self._finish(output)
        else:
            self._waiting.move_to_end(output)

    def _add(self, output: EmbeddingOutput) -> None:
        self._waiting[output] = None

    def _remove(self, output: EmbeddingOutput) -> None:
        del self._waiting[output]

    def _n_waiting(self) -> int:
        return len(self._waiting)

    def _on_arrival(self) -> None:
        with suppress(RuntimeError):  # an earlier arrival has not been seen yet
            self._arrived.release()

    def _reset(self) -> None:
        self._waiting.clear()
