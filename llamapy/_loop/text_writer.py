"""Holds steps' results for a moment, and then has their outputs turn them into text.

Waking a reader for each token costs several percent of a small model's step, so text is made in bursts.
"""

from __future__ import annotations

import time

from .outputs import RequestOutput
from .step import Result


class TextWriter:
    def __init__(self) -> None:
        self._backlog: dict[RequestOutput, list[Result]] = {}
        self._ended: dict[RequestOutput, BaseException | None] = {}
        self._written_at = self._stepped_at = time.perf_counter()
        self._step_seconds = 0.0

    def add(self, output: RequestOutput, result: Result) -> None:
        if output not in self._ended:
            self._backlog.setdefault(output, []).append(result)

    def forget(self, output: RequestOutput) -> None:
        self._backlog.pop(output, None)
        self._ended.pop(output, None)

    def end_step(self) -> None:
        now = time.perf_counter()
        self._step_seconds, self._stepped_at = now - self._stepped_at, now

    def is_due(self, seconds: float) -> bool:
        """Tell whether one more step would leave readers without new text for longer than this."""
        return bool(self._backlog) and self._stepped_at + self._step_seconds - self._written_at > seconds

    def write(self) -> list[RequestOutput]:
        """Give every result to its output, and return those outputs."""
        backlog, self._backlog, self._written_at = self._backlog, {}, self._stepped_at
        for output, results in backlog.items():
            try:
                for result in results:
                    if output.add(result) or result.error:
                        self._ended[output] = result.error
                        break
            except Exception as error:
                self._ended[output] = error
        return list(backlog)

    def take_ended(self) -> list[tuple[RequestOutput, BaseException | None]]:
        """Return the outputs that `write` found to have ended, with their errors.

        A step may still have had them.
        """
        ended, self._ended = self._ended, {}
        return list(ended.items())
