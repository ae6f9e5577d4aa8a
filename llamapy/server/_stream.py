"""Server-sent events to one client, who may read slowly, or wait long for the first."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Mapping

from starlette.types import Send

from .._wire import base
from .._wire.refusal import Refusal

KEEP_ALIVE = 10.0  # seconds of silence
MAX_BACKLOG = 2**22  # bytes that wait behind those being sent
_HEADERS = {
    "content-type": "text/event-stream",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # or nginx holds a stream back
}


class EventStream:
    """Buffers a reply's events. One task adds events and never waits, while another runs `send_all`."""

    def __init__(self, send: Send, writer: base.ReplyWriter, headers: Mapping[str, str]) -> None:
        self.is_open = False  # its status is settled
        self._send, self._writer = send, writer
        self._headers = [(name.encode(), value.encode()) for name, value in {**_HEADERS, **headers}.items()]
        self._backlog = bytearray()
        self._news = asyncio.Event()
        self._is_sending = self._has_ended = False

    def add(self, events: Iterable[base.Event]) -> None:
        """Queue events.

        Raises `Refusal` if the client is too far behind, and drops what it has not been sent.
        """
        if self._is_sending and len(self._backlog) > MAX_BACKLOG:
            self._backlog = bytearray()
            message = f"the stream was read too slowly: over {MAX_BACKLOG:,} bytes were waiting"
            raise Refusal(408, message, "slow_reader")
        self._append(events)

    def open(self) -> None:
        """Send the status, even if there is no event yet."""
        self.is_open = True
        self._news.set()

    def end(self, events: Iterable[base.Event] = ()) -> None:
        self._has_ended = True
        self._append(events)
        self._news.set()

    def _append(self, events: Iterable[base.Event]) -> None:
        for name, data in events:
            text = data if isinstance(data, str) else base.dumps(data)
            self._backlog += (f"event: {name}\ndata: {text}\n\n" if name else f"data: {text}\n\n").encode()
            self.open()

    async def send_all(self) -> None:
        """Send the events as they come.

        If there is none, nothing is sent, so that an error can still be a status.
        """
        await self._wait()
        if not self.is_open:
            return
        await self._send({"type": "http.response.start", "status": 200, "headers": self._headers})
        while True:
            body, goes_on = bytes(self._backlog), not self._has_ended
            self._backlog, self._is_sending = bytearray(), True
            self._news.clear()
            await self._send({"type": "http.response.body", "body": body, "more_body": goes_on})
            self._is_sending = False
            if not goes_on:
                return
            await self._wait()

    async def _wait(self) -> None:
        timer = asyncio.get_running_loop().call_later(KEEP_ALIVE, self._keep_alive)
        try:
            await self._news.wait()
        finally:
            timer.cancel()

    def _keep_alive(self) -> None:
        if not self._has_ended:
            self._append(self._writer.keep_alive())
