"""Closes the connections that only hold a place: those that send no request, and those that read nothing."""

from __future__ import annotations

import asyncio
import errno
import logging
import socket
import sys
import time
from collections.abc import Collection
from typing import Any

from .._util.host import allow_open_files
from ._log import event

SILENCE = 20.0  # seconds for a new connection's first request to arrive
KEPT_ALIVE = 75  # seconds between requests. Clients keep a connection for less, so none closes under them.
STALL = 60.0  # seconds in which a client takes nothing of what waits for it
MAX_CONNECTIONS = 4096
_SPARE_FILES = 64  # for models' pipes, and for those who connect between two sweeps
_CLIENT_GONE = (59, 64, 10057)  # ERROR_UNEXP_NET_ERR, ERROR_NETNAME_DELETED and WSAENOTCONN
_QUIET = 60  # seconds between two reports of the same shortage


def _has_client_left(error: object) -> bool:
    return isinstance(error, ConnectionError) or getattr(error, "winerror", None) in _CLIENT_GONE


def keep_accepting(loop: asyncio.AbstractEventLoop) -> None:
    """Go on listening when a client leaves as it is accepted. On Windows, asyncio would stop."""
    if sys.platform == "win32":
        proactor = loop._proactor  # type: ignore[attr-defined]
        accept = proactor.accept

        async def one_that_stays(listener: socket.socket) -> Any:
            while True:
                try:
                    return await accept(listener)
                except OSError as error:
                    if not _has_client_left(error):
                        raise

        proactor.accept = lambda listener: loop.create_task(one_that_stays(listener))


class Sweeper:
    """Closes idle and stalled connections.

    Uvicorn's have a `transport`, and from their first request a `cycle`. It does not promise those, so
    pyproject.toml allows only the versions that have been tested.
    """

    def __init__(self) -> None:
        n_files = allow_open_files(2 * MAX_CONNECTIONS)
        self._most = min(MAX_CONNECTIONS, max(n_files - _SPARE_FILES, n_files // 2))
        self._since: dict[Any, tuple[object, float]] = {}  # what each was last seen to do, and from when
        self._reported = -float("inf")

    def sweep(self, connections: Collection[Any]) -> None:
        now, before, idle = time.monotonic(), self._since, []
        self._since = {}
        for each in list(connections):
            cycle, n_unsent = each.cycle, each.transport.get_write_buffer_size()
            if not n_unsent and cycle and not cycle.response_complete:
                continue
            state = (cycle, n_unsent)
            since = before[each][1] if each in before and before[each][0] == state else now
            self._since[each] = state, since
            if now - since > (STALL if n_unsent else KEPT_ALIVE + SILENCE if cycle else SILENCE):
                each.transport.abort()
            elif not n_unsent and since < now:
                idle.append(each)
        if (excess := len(connections) - self._most) > 0:
            self._report(f"there are over {self._most} connections, so idle ones are being closed")
            for each in sorted(idle, key=lambda each: (each.cycle is not None, self._since[each][1]))[
                :excess
            ]:
                each.transport.abort()

    def on_loop_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """Report a lack of files only once, and a client that has left not at all.

        asyncio gives a traceback for each connection that it has no file for, and on Windows for a reset one.
        """
        error = context.get("exception")
        if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
            self._report("the limit of open files is reached, so new connections wait")
        elif not _has_client_left(error):
            loop.default_exception_handler(context)

    def _report(self, message: str) -> None:
        if time.monotonic() - self._reported > _QUIET:
            self._reported = time.monotonic()
            event("connections", message, logging.WARNING)
