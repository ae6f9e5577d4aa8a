"""Has a context's spans encoded on another thread, so that its other requests go on meanwhile."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from .._safe import process
from .._safe.projector import Cancel
from .._safe.spans import Encoded, Span
from .._safe.threads import cores, turns
from .._safe.threads.compute import ComputeTask
from .requests import LoopRequest

Encode = Callable[[list[Span], Cancel], dict[int, Encoded]]


@dataclass(eq=False)
class EncodeJob:
    request: LoopRequest
    spans: list[Span]
    cancel: Cancel = field(default_factory=Cancel)
    encoded: dict[int, Encoded] = field(default_factory=dict)
    error: BaseException | None = None


class Encodings:
    """Queues spans for the projector.

    Only `close` may be called off the loop's thread. `on_done` is called on the encoding thread, after each
    job.
    """

    def __init__(self, encode: Encode, on_done: Callable[[], None]) -> None:
        self._encode, self._on_done = encode, on_done
        self._jobs: dict[LoopRequest, EncodeJob] = {}
        self._queued: deque[EncodeJob] = deque()
        self._done: deque[EncodeJob] = deque()
        self._lock = threading.RLock()
        self._task: ComputeTask | None = None

    def start(self, request: LoopRequest, spans: list[Span]) -> None:
        job = self._jobs[request] = EncodeJob(request, spans)
        with self._lock:
            self._task = self._task or ComputeTask(self._serve)
            self._queued.append(job)

    def cancel(self, request: LoopRequest) -> None:
        if job := self._jobs.pop(request, None):
            job.cancel.set()

    def take_done(self) -> Iterator[EncodeJob]:
        while self._done:
            job = self._done.popleft()
            if not job.cancel.is_set():
                yield self._jobs.pop(job.request)

    def close(self) -> None:
        for job in self._jobs.copy().values():
            job.cancel.set()
        task = self._task
        if task and task.thread is not threading.current_thread() and not turns.is_in_hook():
            task.join(process.EXIT_GRACE if process.exiting else None)

    def _serve(self) -> None:
        while job := self._next():
            try:
                with cores.sharing(None):
                    job.encoded = self._encode(job.spans, job.cancel)
            except BaseException as error:
                job.error = error
            if not job.cancel.is_set():
                self._done.append(job)
                self._on_done()

    def _next(self) -> EncodeJob | None:
        with self._lock:
            if self._queued:
                return self._queued.popleft()
            self._task = None
            return None
