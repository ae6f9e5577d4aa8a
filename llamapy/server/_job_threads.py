"""The threads on which a model's process prepares prompts. Cancelling a job cannot stop those."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

_T = TypeVar("_T")

_N_THREADS = 128  # so that a short prompt does not wait for a thread behind long ones

_of_this_job: ContextVar[set[Future[Any]]] = ContextVar("work")


class JobThreads(ThreadPoolExecutor):
    """An event loop's default executor, which knows whose work it is doing."""

    def __init__(self) -> None:
        super().__init__(_N_THREADS)

    def submit(self, function: Callable[..., _T], /, *arguments: Any, **keywords: Any) -> Future[_T]:
        future = super().submit(function, *arguments, **keywords)
        unfinished = _of_this_job.get(set())
        unfinished.add(future)
        future.add_done_callback(unfinished.discard)
        return future

    @asynccontextmanager
    async def waited_for(self) -> AsyncIterator[None]:
        """End the block only when the work that it has handed to threads has ended too."""
        unfinished: set[Future[Any]] = set()
        _of_this_job.set(unfinished)
        try:
            yield
        finally:
            await asyncio.gather(*map(asyncio.wrap_future, unfinished.copy()), return_exceptions=True)
