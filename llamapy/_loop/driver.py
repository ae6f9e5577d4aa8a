"""All that touches a context. It takes a thread while there is work, and callers wait on their jobs."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Collection
from contextlib import suppress

from .._errors import ClosedError, ContextFullError, Error
from .._safe import compute, process
from .._safe.batch import BatchHandle
from .._safe.context import ContextHandle
from .._safe.hooks import Hooks
from . import cores
from .jobs import Job
from .outbox import wake
from .scheduler import Scheduler

MAX_QUEUE = 65_536  # requests that wait on one context


class Driver:
    """Owns `context`. Its public methods may be called from any thread."""

    def __init__(self, context: ContextHandle, n_threads: int | None, hooks: Hooks | None) -> None:
        self.context = context
        self._batch = BatchHandle(context)
        self._scheduler = Scheduler(context)
        self._n_threads, self._hooks = n_threads, hooks
        # Takes no lock to put to, so finalizers may. None says to look for cancelled jobs.
        self._inbox: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._starting = threading.RLock()
        self._turn: compute.Turn | None = None
        self._worth_aborting: Collection[Job] = ()
        self._cancellations = self.closed = False
        process.close_at_exit(self)

    def check_open(self) -> None:
        if self.closed:
            process.raise_closed("context")

    def submit(self, job: Job) -> None:
        """Raises `ClosedError` and `ContextFullError`."""
        process.claim_compute()
        with self._starting:
            self.check_open()
            if self._is_serving():
                raise Error("a hook cannot use its own context, which is waiting for the hook")
            if len(self._scheduler.waiting) + self._inbox.qsize() >= MAX_QUEUE:
                raise ContextFullError(f"{MAX_QUEUE:,} requests are already waiting on this context")
            self._turn = self._turn or compute.Turn(self._serve)
            self._inbox.put(job)
        if self._scheduler.running:
            self._batch.hurry()

    def cancel(self, job: Job) -> None:
        if job.done or job.cancelled:
            return
        job.cancelled = True
        self._inbox.put(None)
        self._batch.hurry()
        running = self._worth_aborting
        if job in running and all(each.cancelled for each in running):
            self._batch.cancel()

    def complete(self, job: Job) -> None:
        """Submit a job and wait for it. If the wait is interrupted, the job is cancelled."""
        try:
            self.submit(job)
            job.outbox.take()
        finally:
            self.cancel(job)
        raise_failure(job)

    def close(self) -> None:
        self.closed = True
        self._batch.cancel()
        self._inbox.put(None)
        turn = self._turn
        try:
            if turn and not self._is_serving():
                turn.join(process.EXIT_GRACE if process.exiting else None)
        finally:
            self._batch.close()
            self.context.close()

    def _is_serving(self) -> bool:
        turn = self._turn
        return turn is not None and turn.thread is threading.current_thread()

    def _serve(self) -> None:
        while True:
            with self._starting:
                if not self._is_serving():  # Ctrl-C came while the turn was being started
                    return
                if self._inbox.empty():
                    self._turn = None
                    return
            self._receive(self._inbox.get())
            self._work()

    def _receive(self, job: Job | None) -> None:
        if job:
            self._scheduler.add(job)
        self._cancellations |= job is None or job.cancelled

    def _work(self) -> None:
        with cores.sharing(self._n_threads) as n_threads:
            while self._scheduler.busy:
                try:
                    self._step(n_threads)
                except BaseException as error:
                    self._fail_all(error)
                self._wake()

    def _wake(self) -> None:
        touched = self._scheduler.touched
        wake([job.outbox for job in touched])
        touched.clear()

    def _step(self, n_threads: Callable[[], int]) -> None:
        scheduler = self._scheduler
        for _ in range(self._inbox.qsize()):
            self._receive(self._inbox.get())
        if self.closed:
            raise ClosedError
        if self._cancellations:
            self._cancellations = False
            scheduler.drop_cancelled()
        if scheduler.changed:
            scheduler.admit()
            self._wake()
        runs = scheduler.plan()
        if not runs:
            return
        self.context.set_threads(n_threads())
        # A step of single tokens is soon over, and an abort costs recurrent models their cache.
        if any(len(run.tokens) > 1 for run in runs.values()):
            self._worth_aborting = runs
        try:
            sampled = self._batch.run(list(runs.values()), 1 if self._hooks else scheduler.steps(runs))
            if self._hooks:
                self._hooks.raise_failure()
        except BaseException as error:
            scheduler.roll_back(runs)
            for job in runs:
                scheduler.end(job, error)
            return
        finally:
            self._worth_aborting = ()
        if sampled is None:
            scheduler.roll_back(runs)
        else:
            scheduler.advance(runs, sampled)

    def _fail_all(self, error: BaseException) -> None:
        """After a close, or a failure that no one job caused, leave nobody waiting and nothing cached."""
        old, self._scheduler = self._scheduler, Scheduler(self.context)
        failure = ClosedError() if self.closed else error
        for job in (*old.running, *old.waiting):
            job.finish(failure)
        wake([job.outbox for job in (*old.running, *old.waiting, *old.touched)])
        if not self.closed:
            with suppress(Error, SystemExit):
                self.context.clear(range(self.context.n_seq_max))


def raise_failure(job: Job) -> None:
    if isinstance(job.error, ClosedError):
        process.raise_closed("context")
    if job.error:
        raise job.error
