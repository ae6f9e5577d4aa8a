"""Runs a long native call on another thread, so that the caller's can still see Ctrl-C."""

from __future__ import annotations

import queue
from collections.abc import Callable
from typing import Any, TypeVar

from ..._util.errors import LoadError
from .. import process
from . import turns, waiting

_T = TypeVar("_T")

ProgressCallback = Callable[[float], object]
Report = Callable[[float], bool]


class Task:
    """Lets the work report progress to its caller, and learn that it has been cancelled."""

    def __init__(self) -> None:
        self.cancelled = False
        self.events: queue.SimpleQueue[float | None] = queue.SimpleQueue()

    def report(self, fraction: float, _user_data: object = None) -> bool:
        """Pass on progress, and say whether to go on. Fits `llama_progress_callback`."""
        self.events.put(fraction)
        return not self.cancelled

    def part(self, number: int, count: int) -> Report:
        """Make the `report` of one of several equal parts of the work."""
        return lambda fraction: self.report((number + fraction) / count)

    def close(self) -> None:
        self.cancelled = True


def run(work: Callable[[Task], _T], progress: ProgressCallback | None = None) -> _T:
    """Return what `work` returns. `progress` is called on this thread, and cancels by returning False."""
    turns.refuse_in_hook()
    task = Task()
    process.close_at_exit(task)
    outcome: dict[str, Any] = {}

    def target() -> None:
        try:
            outcome["result"] = work(task)
        except BaseException as error:
            outcome["error"] = error
        task.events.put(None)

    running = process.start_thread("task", target)
    try:
        while (fraction := waiting.take(task.events)) is not None:
            report(progress, fraction)
        if process.exiting:
            process.raise_closed("engine")
        if "error" in outcome:
            raise outcome.pop("error")
        result: _T = outcome["result"]
        return result
    finally:
        task.close()
        running.join()
        outcome.clear()


def report(progress: ProgressCallback | None, fraction: float) -> None:
    if progress is not None and progress(fraction) is False:
        raise LoadError("cancelled by the progress callback")
