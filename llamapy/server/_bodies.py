"""Reads request bodies, within limits on the size of each, on the size of all together, and on time."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.requests import Request

from .._wire.refusal import Refusal
from ._encodings import decoder_for

FREE_BYTES = 2**18  # of each body, so that large bodies cannot shut ordinary ones out
_LARGEST_AT_ONCE = 4
_SECONDS = 120  # for a body to arrive


class Bodies:
    """A body counts from its first byte until its request ends, since the job holds what it held."""

    def __init__(self, max_body: int, max_requests: int) -> None:
        self._max_body = max_body
        self._bytes_left = max_body * min(max_requests, _LARGEST_AT_ONCE)

    @asynccontextmanager
    async def received(self, request: Request) -> AsyncIterator[bytearray]:
        """Read a body, which counts until the block ends. Raises `Refusal` and `ClientDisconnect`."""
        body, n_charged = bytearray(), 0
        stated = request.headers.get("content-length", "")
        self._check_size(int(stated) if stated.isdecimal() else 0)
        decode = decoder_for(request.headers.get("content-encoding", ""))

        async def read() -> None:
            nonlocal n_charged
            async for data in request.stream():
                part = decode(data, self._max_body - len(body) + 1)
                self._check_size(len(body) + len(part))
                more = max(0, len(body) + len(part) - FREE_BYTES) - n_charged
                if more > self._bytes_left:
                    # At once, or the other bodies that are arriving now would be refused too.
                    self._bytes_left, n_charged = self._bytes_left + n_charged, 0
                    body.clear()
                    raise Refusal(429, "the server holds too many large requests", "rate_limit_exceeded")
                self._bytes_left, n_charged = self._bytes_left - more, n_charged + more
                body.extend(part)

        try:
            try:
                await asyncio.wait_for(read(), _SECONDS)
            except asyncio.TimeoutError:
                raise Refusal(408, f"the body did not arrive in {_SECONDS} seconds", "timeout") from None
            yield body
        finally:
            body.clear()  # an exception's traceback may keep it
            self._bytes_left += n_charged

    def _check_size(self, size: int) -> None:
        if size > self._max_body:
            message = f"the body has over {self._max_body:,} bytes, which is the limit; see --max-body"
            raise Refusal(413, message)
