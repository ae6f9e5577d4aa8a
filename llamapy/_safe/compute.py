"""The threads that call on the engine to compute.

OpenMP keeps a team of threads for each such caller, for as long as the caller lives. Once the teams outnumber
the CPUs they sleep at every barrier, which costs a small model a third of its speed. So a thread waits for
more work only while it is the only one, and then serves whichever context or embedder asks next.
"""

from __future__ import annotations

import math
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from . import process

_LINGER = 5.0  # seconds

_lock = threading.RLock()
_runners: set[_Runner] = set()


class Turn:
    """Runs `work` at once, on a thread that does nothing else meanwhile. Raises `Error`."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._work, self._over = work, False
        self._ended: queue.SimpleQueue[None] = queue.SimpleQueue()
        with _lock:
            runner = next((each for each in _runners if each.idle and not process.exiting), None) or _Runner()
            self.thread, runner.idle = runner.thread, False
            runner.inbox.put(self._run)

    def _run(self) -> None:
        try:
            self._work()
        finally:
            del self._work
            self._over = True
            self._ended.put(None)

    def join(self, timeout: float | None = None) -> None:
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while not self._over and self.thread.is_alive() and time.monotonic() < deadline:
            with suppress(queue.Empty):
                self._ended.put(self._ended.get(timeout=process.POLL))  # wakes the next waiter


class _Runner:
    def __init__(self) -> None:
        self.idle = False
        self.inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self.thread = process.start_thread("compute", self._serve)
        _runners.add(self)
        process.close_at_exit(self)

    def _serve(self) -> None:
        while True:
            worked = False
            with suppress(queue.Empty, SystemExit):
                self.inbox.get(timeout=_LINGER)()
                worked = True
            with _lock:
                if self.inbox.empty():
                    self.idle = worked and _runners == {self} and not process.exiting
                    if not self.idle:
                        _runners.discard(self)
                        return

    def close(self) -> None:
        """At exit. A busy thread ends when the owner of its work is closed."""
        with _lock:
            if not self.idle:
                return
            self.inbox.put(lambda: None)
        self.thread.join(process.EXIT_GRACE)
