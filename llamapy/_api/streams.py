"""Views of a running generation: for threads, for asyncio, and for many prompts at once."""

from __future__ import annotations

import queue
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress

from typing_extensions import Self

from .._errors import Error
from .._loop.driver import Driver, raise_failure
from .._loop.generation import Generation
from .._loop.results import Chunk, Completion
from .._safe import process
from .._safe.process import POLL
from .closing import Closing

_AHEAD = 2  # unfinished requests per place in the batch, so that a place never stands empty
_BUFFERED = 64  # results per place that may wait behind a slow one


class _Reader(Closing):
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._job: Generation | None = None
        self._closed = self._ended = False
        self._completion: Completion | None = None

    def _wants_more(self) -> bool:
        if self._closed or self._ended:
            return False
        self._driver.check_open()
        return True

    def _received(self, job: Generation, chunk: Chunk | None) -> Chunk | None:
        if self._closed:
            return None
        if chunk is None:
            raise_failure(job)
        else:
            self._ended = chunk.finish_reason is not None
        return chunk

    @property
    def completion(self) -> Completion:
        """The whole reply, once its last chunk has been read. Raises `Error` before that."""
        if not self._ended or self._job is None:
            raise Error("the stream has not been read to its end")
        self._completion = self._completion or self._job.completion()
        return self._completion

    def close(self) -> None:
        """Stop generating. Dropping the stream does the same."""
        self._closed = True
        if self._job:
            self._driver.cancel(self._job)

    def __del__(self) -> None:
        if not process.exiting:
            self.close()


class Stream(_Reader):
    """An iterator over a reply's `Chunk`s. Generation runs ahead of the reader, who never holds it up."""

    def __init__(
        self, driver: Driver, job: Generation, on_read: Callable[[Chunk | None], None] | None = None
    ):
        super().__init__(driver)
        self._job, self._on_read = job, on_read
        driver.submit(job)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        try:
            if self._job and self._wants_more():
                chunk = self._received(self._job, self._job.outbox.take())
                if self._on_read and not self._closed:
                    self._on_read(chunk)
                if chunk:
                    return chunk
        except BaseException:
            self.close()
            raise
        raise StopIteration


class AsyncStream(_Reader):
    """`Stream` for `async for`. It starts at the first read, which also raises any error in the request."""

    def __init__(self, driver: Driver, prepare: Callable[[], Generation]) -> None:
        super().__init__(driver)
        self._prepare = prepare

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        try:
            if self._wants_more():
                job = self._job or await self._start()
                if not self._closed and (chunk := self._received(job, await job.outbox.atake())):
                    return chunk
        except BaseException:
            self.close()
            raise
        raise StopAsyncIteration

    async def _start(self) -> Generation:
        import asyncio

        job = await asyncio.to_thread(self._prepare)  # templates, tokenizers and grammars can take a while
        if self._job is None and not self._closed:
            self._job = job
            self._driver.submit(job)
        return self._job or job

    async def aclose(self) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_exception: object) -> None:
        self.close()


async def complete(driver: Driver, prepare: Callable[[], Generation]) -> Completion:
    import asyncio

    job = await asyncio.to_thread(prepare)
    try:
        driver.submit(job)
        await job.outbox.atake()
    finally:
        driver.cancel(job)
    raise_failure(job)
    return job.completion()


def in_order(driver: Driver, jobs: Iterator[Generation]) -> Generator[Completion, None, None]:
    """Keep the batch full, and yield each result, or raise each failure, in its turn."""
    places = driver.context.n_seq_max
    finished: queue.SimpleQueue[None] = queue.SimpleQueue()
    window: deque[Generation] = deque()
    unfinished, exhausted = 0, False
    failure: Exception | None = None
    try:
        while True:
            while not exhausted and unfinished < _AHEAD * places and len(window) < _BUFFERED * places:
                try:
                    job = next(jobs)
                    job.on_finish = finished.put
                    driver.submit(job)
                except Exception as error:
                    exhausted, failure = True, None if isinstance(error, StopIteration) else error
                else:
                    window.append(job)
                    unfinished += 1
            if not window:
                break
            if window[0].done and finished.empty():
                driver.check_open()
                raise_failure(window[0])
                yield window.popleft().completion()
                continue
            process.claim_compute()
            with suppress(queue.Empty):
                finished.get(timeout=POLL)
                unfinished -= 1
    finally:
        for job in window:
            driver.cancel(job)
    if failure:
        raise failure
