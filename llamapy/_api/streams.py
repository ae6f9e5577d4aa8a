"""Views of a running generation, for threads and for asyncio."""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import Any, Generic

from typing_extensions import Self

from .._loop.outputs import GenerationOutput
from .._loop.replicas.router import Requests
from .._loop.results import Chunk, Completion, Parsed, Timings, Usage
from .._safe import process
from .._safe.sampler import SamplingOptions
from .._util.errors import Error
from .._util.options import resolve
from .closing import Closing


class _Reader(Closing, Generic[Parsed]):
    def __init__(self, loop: Requests) -> None:
        self._loop = loop
        self._output: GenerationOutput | None = None
        self._closed = False
        self._read_to_end = False
        self._completion: Completion[Parsed] | None = None

    def _wants_more(self) -> bool:
        if self._closed or self._read_to_end:
            return False
        self._loop.check_open()
        return True

    def _received(self, output: GenerationOutput, chunk: Chunk | None) -> Chunk | None:
        if self._closed:
            return None
        if chunk is None:
            output.raise_failure()
        else:
            if chunk.tool_calls:
                output.check_calls(chunk.tool_calls)
            self._read_to_end = chunk.finish_reason is not None
        return chunk

    def _so_far(self) -> Completion[Any]:
        if self._output is None:
            raise Error("the stream has not started")
        return self._completion or self._output.so_far()

    @property
    def completion(self) -> Completion[Parsed]:
        """The whole reply, once its last chunk has been read. Raises `Error` before that, and `GrammarError`.

        After an early `close`, it is what had been made, and its `finish_reason` may be "cancelled".
        """
        if self._output is None or not (self._read_to_end or self._closed):
            raise Error("the stream has not been read to its end")
        self._completion = self._completion or self._output.parsed(self._output.so_far())
        return self._completion

    @property
    def usage(self) -> Usage:
        """The token counts of what has been made so far, which may be more than has been read."""
        return self._so_far().usage

    @property
    def timings(self) -> Timings:
        return self._so_far().timings

    def close(self) -> None:
        """Stop generating. Dropping the stream does the same."""
        self._closed = True
        if self._output:
            self._output.stop()
            self._loop.cancel(self._output)

    def __del__(self) -> None:
        if not process.exiting:
            self.close()


class Stream(_Reader[Parsed]):
    """An iterator over a reply's `Chunk`s. Its reader never holds up another request."""

    def __init__(
        self,
        loop: Requests,
        output: GenerationOutput,
        on_read: Callable[[Chunk | None], None] | None = None,
    ) -> None:
        super().__init__(loop)
        self._output, self._on_read = output, on_read
        self._n_read = 0
        loop.submit(output)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        try:
            if self._output and self._wants_more():
                if self._output.is_paced:
                    self._output.n_asked = self._n_read = self._n_read + 1
                    self._loop.wake()
                chunk = self._received(self._output, self._output.outbox.take())
                if self._on_read and not self._closed:
                    self._on_read(chunk)
                if chunk:
                    return chunk
        except BaseException:
            self.close()
            raise
        raise StopIteration


class AsyncStream(_Reader[Parsed]):
    """Streams a reply to `async for`. It starts when it is awaited, entered or first read.

    That is also when it raises any error in the request, so a server can await it before sending a status.
    """

    def __init__(
        self, loop: Requests, prepare: Callable[[int | None], GenerationOutput], seed: int | None
    ) -> None:
        super().__init__(loop)
        self._prepare, self._seed = prepare, seed

    def resample(self, seed: int | None = None) -> AsyncStream[Parsed]:
        """Make a stream of another reply to the same request.

        The prompt, with its media, is prepared once.
        """
        return AsyncStream(self._loop, self._prepare, resolve(SamplingOptions, {"seed": seed})["seed"])

    def __await__(self) -> Generator[Any, None, Self]:
        return self._started().__await__()

    async def _started(self) -> Self:
        import asyncio

        if self._output or self._closed:
            return self
        try:
            # Templates, tokenizers and grammars take a while.
            output = await asyncio.to_thread(self._prepare, self._seed)
            if self._output is None and not self._closed:
                self._output = output
                self._loop.submit(output)
        except BaseException:
            self.close()
            raise
        return self

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        try:
            if self._output is None:
                await self._started()
            if self._output and self._wants_more():
                chunk = self._received(self._output, await self._output.outbox.atake())
                if chunk:
                    return chunk
        except BaseException:
            self.close()
            raise
        raise StopAsyncIteration

    async def aclose(self) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return await self._started()

    async def __aexit__(self, *_exception: object) -> None:
        self.close()
