"""What the loops of contexts and embedders share: a queue, a thread while there is work, and closing."""

from __future__ import annotations

import queue
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Collection
from contextlib import ExitStack, nullcontext, suppress
from enum import Enum, auto
from typing import Any, ClassVar, Generic, TypeVar

from .._safe import process
from .._safe.batch import BatchedContext
from .._safe.context import ContextHandle
from .._safe.threads import cores, turns
from .._safe.threads.compute import ComputeTask
from .._util.errors import ClosedError, Error, QueueFullError
from .outbox import wake
from .outputs import Output

_O = TypeVar("_O", bound=Output)

MAX_QUEUE = 65_536  # requests that wait on one loop
OWN_CONTEXT = "a hook or logits_processor cannot use its own context, which is waiting for it"


class LoopState(Enum):
    OPEN = auto()
    CLOSING = auto()  # its requests are being ended, and its cache is still whole
    CLOSED = auto()


class Wake:
    """Brings a loop back to its queues, from a burst or from `wait`. Any thread or finalizer may call it."""

    def __init__(self, owner: BatchedContext) -> None:
        self._owner = owner
        self._calls: queue.SimpleQueue[None] = queue.SimpleQueue()

    def __call__(self) -> None:
        self._owner.batch.end_burst()
        self.after_burst()

    def after_burst(self) -> None:
        """Wake the loop, but let a burst run its course."""
        if self._calls.empty():
            self._calls.put(None)

    def wait(self) -> None:
        """Wait until there has been a call since the last wait."""
        self._calls.get()


class Taker(ABC, Generic[_O]):
    """Takes requests from any thread: a loop, or a router over the loops of several replicas."""

    what: ClassVar[str]

    @abstractmethod
    def submit(self, output: _O) -> None: ...

    @abstractmethod
    def cancel(self, output: _O) -> None: ...

    def complete(self, output: _O) -> None:
        """Submit a request and wait for it. If the wait is interrupted, the request is cancelled."""
        try:
            self.submit(output)
            output.wait()
        finally:
            self.cancel(output)
        output.raise_failure(self.what)

    async def acomplete(self, output: _O) -> None:
        try:
            self.submit(output)
            await output.await_end()
        finally:
            self.cancel(output)
        output.raise_failure(self.what)


class Loop(Taker[_O]):
    """Owns a context. Its public methods may be called from any thread, and the rest run on its own."""

    closes_first = True

    def __init__(self, owner: BatchedContext, n_threads: int | None) -> None:
        self.state = LoopState.OPEN
        self._owner, self._n_threads = owner, n_threads
        # Appending to a deque takes no lock, so a finalizer may cancel.
        self._arrivals: deque[_O] = deque()
        self._cancellations: deque[_O] = deque()
        self._starting, self._closing = threading.RLock(), threading.RLock()
        self._task: ComputeTask | None = None
        self._unfinished: dict[_O, None] = {}
        self._abortable: Collection[_O] = ()  # those in the batch under way, if it is worth aborting
        self._updated: list[_O] = []  # those that may have something new in their outbox
        self.wake = Wake(owner)
        process.close_at_exit(self)

    @property
    def context(self) -> ContextHandle:
        return self._owner.handle

    @property
    def closed(self) -> bool:
        return self.state is not LoopState.OPEN

    @property
    def n_open(self) -> int:
        """The number of requests that run or wait."""
        return len(self._unfinished) + len(self._arrivals)

    @abstractmethod
    def _add(self, output: _O) -> None: ...

    @abstractmethod
    def _remove(self, output: _O) -> None: ...

    @abstractmethod
    def _step(self, n_threads: int) -> None: ...

    @abstractmethod
    def _n_waiting(self) -> int: ...

    @abstractmethod
    def _on_arrival(self) -> None:
        """Tell the loop, from the submitter's thread, that it has more work."""

    @abstractmethod
    def _reset(self) -> None:
        """Forget all requests, and trust nothing in the cache."""

    def _may_abort_to_close(self) -> bool:
        return True

    def _before_freeing(self) -> None:
        """Keep what must outlive the context. `close` calls this once, on its caller's thread."""
        return

    def check_open(self) -> None:
        if self.closed:
            process.raise_closed(self.what)

    def submit(self, output: _O) -> None:
        """Queue a request. Raises `ClosedError` and `QueueFullError`."""
        process.claim_compute()
        if self.context.turn and not self.is_own_thread():
            turns.refuse_in_hook()
        with self._starting:
            self.check_open()
            if self.is_own_thread():
                raise Error(OWN_CONTEXT)
            if output.done:
                return
            if self._n_waiting() + len(self._arrivals) >= MAX_QUEUE:
                raise QueueFullError(f"{MAX_QUEUE:,} requests are already waiting on this {self.what}")
            self._task = self._task or ComputeTask(self._serve)
            self._arrivals.append(output)
        self._on_arrival()

    def cancel(self, output: _O) -> None:
        if not (output.done or output.cancelled):
            output.cancelled = True
            self.withdraw(output)

    def withdraw(self, output: _O) -> None:
        """End a request that has just been marked as cancelled."""
        self._cancellations.append(output)
        self.wake()
        abortable = self._abortable
        if output in abortable and all(each.cancelled for each in abortable):
            self._owner.batch.cancel()

    def join(self, timeout: float | None = None) -> None:
        """Wait until there is no work left."""
        task = self._task
        if task and not self.is_own_thread() and not turns.is_in_hook():
            task.join(timeout)

    def close(self) -> None:
        self.begin_closing()
        try:
            self.join(process.EXIT_GRACE if process.exiting else None)
            with self._closing, suppress(ClosedError):  # another closer may be interrupted, and free it
                if self.state is LoopState.CLOSING:
                    try:
                        self._before_freeing()
                    finally:
                        self.state = LoopState.CLOSED
                if not self._unfinished:
                    self._reset()
        finally:
            self._owner.close()
        self.context.turn.wait_for_cleanups()

    def begin_closing(self) -> None:
        """Refuse new work, and have the loop's thread end what it has."""
        # In a forked child, a thread that is gone may hold the lock.
        with self._starting if process.can_compute() else nullcontext():
            if self.state is LoopState.OPEN:
                self.state = LoopState.CLOSING
        if self._may_abort_to_close():
            self._owner.batch.cancel()
        self.wake()

    def is_own_thread(self) -> bool:
        task = self._task
        return task is not None and task.thread is threading.current_thread()

    def _serve(self) -> None:
        while self._has_arrivals():
            with cores.sharing(self._n_threads, self.context.turn) as n_threads:
                while self._arrivals or self._unfinished:
                    self._take_step(n_threads())

    def _has_arrivals(self) -> bool:
        """Tell whether there is more work. If not, the next request starts another task."""
        with self._starting:
            if not self.is_own_thread():  # Ctrl-C came while the task was being started
                return False
            if not self._arrivals:
                self._task = None
            return bool(self._arrivals)

    def _take_step(self, n_threads: int) -> None:
        try:
            self._receive()
            match self.state:
                case LoopState.OPEN if self._unfinished:
                    self._step(n_threads)
                case LoopState.CLOSING:
                    for output in list(self._unfinished):
                        self._finish(output, ClosedError())
                case LoopState.CLOSED:  # its closer could not wait for this thread
                    self._fail_all(ClosedError())
        except BaseException as error:
            self._fail_all(ClosedError() if self.closed else error)
        self._wake_readers()

    def _wake_readers(self) -> None:
        wake([output.outbox for output in self._updated])
        self._updated.clear()

    def _receive(self) -> None:
        for _ in range(len(self._arrivals)):
            output = self._arrivals.popleft()
            self._accept(output)
            if output.cancelled:
                self._finish(output)
        for _ in range(len(self._cancellations)):
            output = self._cancellations.popleft()
            if output in self._unfinished:
                self._finish(output)

    def _accept(self, output: _O) -> None:
        self._unfinished[output] = None
        self._add(output)

    def _finish(self, output: _O, error: BaseException | None = None) -> None:
        self._remove(output)
        del self._unfinished[output]
        output.finish(error)
        self._updated.append(output)

    def _fail_all(self, error: BaseException) -> None:
        """Leave nobody waiting, after a failure that no one request caused."""
        self._reset()
        failed, self._unfinished = self._unfinished, {}
        for output in failed:
            output.finish(error)
        self._updated += failed


def close_together(loops: Collection[Loop[Any]]) -> None:
    """Close loops so that none goes on while another is waited for. An interrupt leaves none open."""
    for loop in loops:
        loop.begin_closing()
    with ExitStack() as stack:
        for loop in loops:
            stack.callback(loop.close)
