"""Deals a request's texts out to an embedder's replicas, of which there may be only one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from ..embedding import EmbeddingLoop, EmbeddingOutput, EmbedRequest, Vectors, empty_vectors

OnProgress = Callable[[float], None] | None


class Spreader:
    def __init__(self, loops: Sequence[EmbeddingLoop], dim: int) -> None:
        self._loops, self._dim = loops, dim

    def run(self, request: EmbedRequest, on_progress: OnProgress) -> Vectors:
        """Return the vectors. If the wait is interrupted, the request is cancelled."""
        with self._submitted(request, on_progress) as (vectors, parts, on_item):
            for part in parts:
                part.wait(on_item)
                part.raise_failure("embedder")
        return vectors

    async def arun(self, request: EmbedRequest, on_progress: OnProgress) -> Vectors:
        with self._submitted(request, on_progress) as (vectors, parts, on_item):
            for part in parts:
                await part.await_end(on_item)
                part.raise_failure("embedder")
        return vectors

    @contextmanager
    def _submitted(
        self, request: EmbedRequest, on_progress: OnProgress
    ) -> Iterator[tuple[Vectors, list[EmbeddingOutput], OnProgress]]:
        """Deal the texts to the loops in turn, starting with the idlest."""
        vectors, starts = empty_vectors(request, self._dim)
        rows = [row for row, tokens in enumerate(request.texts) if tokens]  # the others keep their zeros
        loops, reports = sorted(self._loops, key=lambda loop: loop.n_open)[: len(rows)], bool(on_progress)
        parts = [
            EmbeddingOutput(request, vectors, starts, rows[n :: len(loops)], reports)
            for n in range(len(loops))
        ]

        n_done = 0

        def on_item(count: float) -> None:
            nonlocal n_done
            n_done += int(count)
            if on_progress:
                on_progress(n_done / len(rows))

        try:
            for loop, part in zip(loops, parts, strict=True):
                loop.submit(part)
            yield vectors, parts, on_item
        finally:
            for loop, part in zip(loops, parts, strict=True):
                loop.cancel(part)
