"""The server's end of a model's process."""

from __future__ import annotations

import asyncio
import itertools
import os
import pickle
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from .._wire.jobs import Gauges, Job
from .._wire.refusal import Refusal
from ._child import BEAT, HEARTBEAT, LENGTH, LOADING, MAX_MISSED, STALE, WORKER_FROZEN, Load, Loaded
from ._sender import Sender

# It imports what the server does, and nothing from the folder that it happens to start in.
_PROGRAM = "import sys; sys.path[:] = sys.argv[1:]; from llamapy.server._child import main; main()"
_STARTING = 120  # beats that the first may take, while Python starts
_CLOSING = 60  # seconds to write the conversations to disk
_CAUSES = {STALE: "a worker is gone", WORKER_FROZEN: "a worker stopped answering"}


@dataclass(eq=False)
class Ticket:
    """A job on its way. Its results end with None or a `Refusal`."""

    name: str
    job: Job
    results: asyncio.Queue[Any] = field(default_factory=asyncio.Queue)
    cancel: Callable[[], None] = lambda: None
    has_begun: bool = False


class Process:
    """Starts, feeds and watches one child. `on_change` is called when its last job ends, and when it dies."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self.tickets: dict[int, Ticket] = {}
        self.status: int | None = None  # once it has ended
        self.gauges: dict[str, Gauges] = {}  # of each name, from the last heartbeat
        self._on_change = on_change
        self._numbers = itertools.count(LOADING + 1)
        self._process: asyncio.subprocess.Process | None = None
        self._reading: asyncio.Task[None] | None = None
        self._watching: asyncio.Task[None] | None = None
        self._beats_left = _STARTING
        self._sender = Sender()

    @property
    def cause_of_death(self) -> str:
        status = self.status or 0
        if self._beats_left <= 0:
            return "it stopped answering"
        if status < 0:
            return signal.strsignal(-status) or "a signal"
        # Windows gives the cause of a crash as a status, which its manuals list in hexadecimal.
        return _CAUSES.get(status, f"exit status {status:#x}" if status > 255 else f"exit status {status}")

    async def start(self, load: Load) -> Loaded:
        env = os.environ | {"HF_HUB_OFFLINE": "1"}  # so that no request can start a download
        try:
            with self._sender.open() as stdin:
                self._process = await asyncio.create_subprocess_exec(
                    sys.executable,
                    "-c",
                    _PROGRAM,
                    *sys.path,
                    stdin=stdin,
                    stdout=asyncio.subprocess.PIPE,
                    env=env,
                    limit=2**20,
                )
        except OSError as error:
            return Loaded(f"its process cannot start: {error}")
        self._sender.send(LOADING, load)
        self._watching = asyncio.create_task(self._watch())
        if message := await self._receive():
            self._reading = asyncio.create_task(self._read())
            loaded: Loaded = message[1]
            return loaded
        self.status = await self._process.wait()
        return Loaded(f"its process died ({self.cause_of_death})")

    def submit(self, ticket: Ticket) -> None:
        number = next(self._numbers)

        def cancel() -> None:
            if number in self.tickets:
                self._sender.send(number, None)
                self._forget(number)

        self.tickets[number], ticket.cancel = ticket, cancel
        self._sender.send(number, (ticket.name, ticket.job))

    async def stop(self, keeps_conversations: bool = False) -> None:
        """End the process, and wait until its memory is free."""
        self._sender.close()
        if not self._process:
            return
        try:
            if keeps_conversations and self._reading:
                await asyncio.wait([self._reading], timeout=_CLOSING)
        finally:
            self._kill()
            if self._watching:
                self._watching.cancel()
        await (self._reading or self._process.communicate())

    def _kill(self) -> None:
        assert self._process
        with suppress(ProcessLookupError):
            self._process.kill()

    async def _watch(self) -> None:
        """Kill the child after too many missed heartbeats. Counting seconds would kill it after a suspend."""
        while self._beats_left > 0:
            await asyncio.sleep(BEAT)
            self._beats_left -= 1
        self._kill()

    async def _receive(self) -> Any:
        assert self._process and self._process.stdout
        try:
            while True:
                (size,) = LENGTH.unpack(await self._process.stdout.readexactly(LENGTH.size))
                message = pickle.loads(await self._process.stdout.readexactly(size))
                self._beats_left = MAX_MISSED
                if message[0] != HEARTBEAT:
                    return message
                self.gauges = message[1]
        except asyncio.IncompleteReadError:
            return None

    async def _read(self) -> None:
        assert self._process
        while message := await self._receive():
            number, result = message
            is_last = result is None or isinstance(result, Refusal)
            if is_last:
                self._sender.note_ended(number)
            if ticket := self.tickets.get(number):
                ticket.has_begun = True
                ticket.results.put_nowait(result)
                if is_last:
                    self._forget(number)
        self.status = await self._process.wait()
        self._on_change()

    def _forget(self, number: int) -> None:
        del self.tickets[number]
        if not self.tickets:
            self._on_change()
