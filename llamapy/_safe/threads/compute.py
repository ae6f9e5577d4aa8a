"""The threads that call on the engine to compute.

A thread that has run out of work waits for more, and then serves whichever context or embedder asks next.
Only one waits: an engine built with OpenMP keeps a team for each living caller, and idle teams slow the busy
one.
"""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from contextlib import suppress

from .. import process
from . import waiting

_LINGER = 5.0  # seconds

_lock = threading.RLock()
_threads: set[_ComputeThread] = set()


class ComputeTask:
    """Runs `work` at once, on a thread that does nothing else meanwhile. Raises `Error`."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._work = work
        # Not an Event, whose own lock Ctrl-C can leave held.
        self._unfinished = threading.Lock()
        self._unfinished.acquire()
        with _lock:
            idle = (each for each in _threads if each.idle and not process.exiting)
            chosen = next(idle, None) or _ComputeThread()
            chosen.idle = False
            self.thread = chosen.thread
            chosen.inbox.put(self)

    def join(self, timeout: float | None = None) -> None:
        if not self.thread.is_alive():  # as in a forked child
            return
        if timeout is None:
            waiting.until_free(self._unfinished)
        elif self._unfinished.acquire(timeout=timeout):
            self._unfinished.release()


class _ComputeThread:
    def __init__(self) -> None:
        self.idle = False
        self.inbox: queue.SimpleQueue[ComputeTask | None] = queue.SimpleQueue()
        self.thread = process.start_thread("compute", self._serve)
        _threads.add(self)
        process.close_at_exit(self)

    def _serve(self) -> None:
        stays = True
        while stays:
            task = None
            with suppress(queue.Empty):
                task = self.inbox.get(timeout=_LINGER)
            stays = self._run(task) if task else self._settle(may_idle=False)

    def _run(self, task: ComputeTask) -> bool:
        try:
            with suppress(SystemExit):
                task._work()
        finally:
            del task._work
            stays = self._settle(may_idle=True)
            task._unfinished.release()
        return stays

    def _settle(self, may_idle: bool) -> bool:
        """Decide whether the thread stays: it does to idle, or for a task that has just come."""
        with _lock:
            if not self.inbox.empty():
                return True
            self.idle = may_idle and _threads == {self} and not process.exiting
            if not self.idle:
                _threads.discard(self)
            return self.idle

    def close(self) -> None:
        """End an idle thread, at exit. A busy one ends when the owner of its work is closed."""
        with _lock:
            if not self.idle:
                return
            self.inbox.put(None)
        self.thread.join(process.EXIT_GRACE)
