"""Pieces of work for the scheduler. Generation, the main one, has its own file."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._errors import Error
from .._safe.batch import Run
from .._safe.context import ContextHandle
from .cache import Hold, Slot
from .outbox import Outbox
from .results import log_softmax


class Logits(NamedTuple):
    """A row of logits, and the `ContextHandle.adapted` under which it was computed."""

    values: NDArray[np.float32]
    adapted: str


class Job:
    """Wants `tokens` in the cache, and may add to them as it goes. Its methods run on the driver's thread.

    A job that raises fails alone. It can lose its slot between steps, and then starts from what is cached.
    """

    exclusive = False  # runs by itself, after all earlier jobs and before all later ones
    scores = False  # wants logits for every token
    generating = False  # someone is waiting for each of its steps
    keeps_cache = True
    state: memoryview | None = None  # the engine's state for `tokens`, to try before evaluating them

    def __init__(self, tokens: list[int]) -> None:
        self.tokens = tokens
        self.outbox = Outbox()
        self.hold: Hold | None = None
        self.on_finish: Callable[[None], None] | None = None
        self.cancelled = False  # the one attribute that other threads set
        self.done = False
        self.error: BaseException | None = None
        self.pause_at = 0  # a position at which another job wants to copy this one's state

    def begin(self, context: ContextHandle) -> None:
        """Called when the job's turn comes, and perhaps again while it waits."""

    def reusable(self) -> int:
        """How many leading tokens may come from the cache."""
        return len(self.tokens) - 1

    def growth(self) -> int:
        """How many tokens the job may yet add."""
        return 0

    def steps_ahead(self, context: ContextHandle) -> int:
        """How many tokens may be sampled for the job before it has to see them."""
        return 1

    def placed(self, context: ContextHandle, slot: Slot) -> None:
        """Called when the job gets a slot."""

    def run(self, seq: int, start: int, end: int) -> Run:
        return Run(seq, start, self.tokens[start:end])

    def advance(self, context: ContextHandle, run: Run, row: int, sampled: list[int]) -> None:
        """`run` has been evaluated. Its last token was number `row` of the batch.

        So have all but the last of the tokens `sampled` after it.
        """

    def finish(self, error: BaseException | None = None) -> None:
        if not self.done:
            self.error, self.done = error, True
            self.outbox.put(None)
            if self.on_finish:
                self.on_finish(None)


class Evaluation(Job):
    """Gets the tokens into the cache, with the logits that follow them, and can export their state."""

    def __init__(self, tokens: list[int], logits: Logits | None = None, export: bool = False) -> None:
        super().__init__(tokens)
        self.logits, self.hold = logits, Hold()
        self.exported: bytearray | None = None
        self._export = export

    def begin(self, context: ContextHandle) -> None:
        if self.logits and self.logits.adapted != context.adapted:
            self.logits = self.state = None

    def reusable(self) -> int:
        return len(self.tokens) - (self.logits is None)

    def placed(self, context: ContextHandle, slot: Slot) -> None:
        if len(slot.tokens) == len(self.tokens):
            self._complete(context, slot.seq)

    def run(self, seq: int, start: int, end: int) -> Run:
        return Run(seq, start, self.tokens[start:end], n_outputs=int(end == len(self.tokens)))

    def advance(self, context: ContextHandle, run: Run, row: int, sampled: list[int]) -> None:
        if run.n_outputs:
            self.logits = Logits(context.logits(row), context.adapted)
            self._complete(context, run.seq)

    def _complete(self, context: ContextHandle, seq: int) -> None:
        if self._export:
            self.exported = context.export_state(seq)
        self.finish()


class Scoring(Job):
    """The log-probability of each token after the first, a few rows of logits at a time."""

    scores = True

    def __init__(self, tokens: list[int]) -> None:
        super().__init__(tokens[:-1])
        self._targets = tokens[1:]
        self._scored = 0
        self.logprobs = np.empty(len(self.tokens), np.float32)

    def reusable(self) -> int:
        return self._scored

    def run(self, seq: int, start: int, end: int) -> Run:
        return Run(seq, start, self.tokens[start:end], n_outputs=max(0, end - max(start, self._scored)))

    def advance(self, context: ContextHandle, run: Run, row: int, sampled: list[int]) -> None:
        for index in range(row + 1 - run.n_outputs, row + 1):
            value = log_softmax(context.logits(index))[self._targets[self._scored]]
            if np.isnan(value):
                raise Error("the model's logits are not numbers")
            self.logprobs[self._scored] = value
            self._scored += 1
        if self._scored == len(self.tokens):
            self.finish()


class Change(Job):
    """Changes what the context computes. The scheduler empties the cache first."""

    exclusive = True

    def __init__(self, apply: Callable[[ContextHandle], None]) -> None:
        super().__init__([])
        self._apply = apply

    def begin(self, context: ContextHandle) -> None:
        self._apply(context)
        self.finish()
