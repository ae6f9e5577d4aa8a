"""Decides which jobs run, from which cached tokens, and how much of each goes into the next batch."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

from .._safe.batch import Run
from .._safe.context import ContextHandle
from .._safe.context_params import SCORED_ROWS
from .cache import Cache, Slot, common_prefix
from .jobs import Job

_CPU_SLICE = 64  # prompt tokens per step while streams run: the most that a CPU takes in a blink
_HEADROOM = 64  # cells set aside for each job's reply, so that one just admitted is not put out again
_WORTH_WAITING = 16  # tokens that another job is about to evaluate


class Scheduler:
    """First come, first served. The oldest job is never put out, so every job ends."""

    def __init__(self, context: ContextHandle) -> None:
        self.cache = Cache(context)
        self.waiting: deque[Job] = deque()
        self.running: dict[Job, Slot] = {}  # oldest first
        self.touched: list[Job] = []  # jobs that may have something new in their outbox
        self.changed = False  # whether admission could go differently from last time
        self._context = context

    @property
    def busy(self) -> bool:
        return bool(self.running or self.waiting or self.touched)

    def add(self, job: Job) -> None:
        self.waiting.append(job)
        self.changed = True

    def drop_cancelled(self) -> None:
        for job in [job for job in (*self.running, *self.waiting) if job.cancelled]:
            self.end(job)
        self.waiting = deque(job for job in self.waiting if not job.done)

    def end(self, job: Job, error: BaseException | None = None) -> None:
        job.finish(error)
        self.touched.append(job)
        self._release(job)

    def _release(self, job: Job) -> None:
        self.changed = True
        if slot := self.running.pop(job, None):
            self.cache.release(slot, job.hold if job.done else None)
            if not job.keeps_cache:
                self.cache.trim(slot, 0)

    def _put_back(self, job: Job) -> None:
        self._release(job)
        self.waiting.appendleft(job)

    def _attempt(self, job: Job, method: Callable[..., Any], *arguments: Any) -> Any:
        """Call one of a job's methods, so that its failure is its own."""
        try:
            result = method(*arguments)
        except Exception as error:
            self.end(job, error)
            return None
        if job.done:
            self.end(job)
        else:
            self.touched.append(job)
        return result

    def admit(self) -> None:
        """Give slots to waiting jobs, in order, for as long as there is room."""
        self.changed = False
        deferred: list[Job] = []  # each keeps its place in the queue, and a slot
        while self.waiting and len(self.running) + len(deferred) < len(self.cache.slots):
            job = self.waiting[0]
            if job.exclusive:
                if self.running or deferred:
                    break
                for slot in self.cache.slots:
                    self.cache.trim(slot, 0)
            self._attempt(job, job.begin, self._context)
            if not job.done:
                source, length = self.cache.best_prefix(job.tokens, job.reusable())
                if self._will_share_more(job, length):
                    deferred.append(job)
                elif self._fits(job, source, length):
                    self._place(job, source, length)
                else:
                    break
            self.waiting.popleft()
        self.waiting.extendleft(reversed(deferred))

    def _will_share_more(self, job: Job, length: int) -> bool:
        """Whether a running job is about to evaluate much more of this one's prompt than is cached."""
        for leader, slot in self.running.items():
            common = min(common_prefix(leader.tokens, job.tokens), job.reusable())
            if common > len(slot.tokens) and common >= length + _WORTH_WAITING:
                if not len(slot.tokens) < leader.pause_at < common:
                    leader.pause_at = common
                return True
        return False

    def _fits(self, job: Job, source: Slot | None, length: int) -> bool:
        if not self.running:
            return True
        headroom = min(_HEADROOM, self._context.n_ctx // (4 * len(self.cache.slots)))
        shared = min(length, self.cache.shared_with_busy(source)) if source and not job.state else 0
        needed = self.cache.busy_cells() + len(job.tokens) - shared + min(job.growth(), headroom)
        for other, slot in self.running.items():
            needed += len(other.tokens) - len(slot.tokens) + min(other.growth(), headroom)
        return needed <= self._context.n_ctx

    def _place(self, job: Job, source: Slot | None, length: int) -> None:
        slot = self.running[job] = self.cache.claim(source, length)
        state, job.state = job.state, None
        if state and len(slot.tokens) < len(job.tokens):
            self.cache.trim(slot, 0)
            size = len(job.tokens)
            if self.cache.make_room(size) and self._context.import_state(slot.seq, state, size):
                self.cache.extend(slot, job.tokens)
        self._attempt(job, job.placed, self._context, slot)

    def plan(self) -> dict[Job, Run]:
        """The next batch. If the cache lacks room for it, the youngest jobs go back to the queue."""
        while True:
            shares = self._shares()
            if self.cache.make_room(sum(shares.values())):
                break
            self._put_back(next(reversed(self.running)))
        runs = {}
        for job, share in shares.items():
            slot = self.running[job]
            start = len(slot.tokens)
            if run := self._attempt(job, job.run, slot.seq, start, start + share):
                runs[job] = run
        return runs

    def _shares(self) -> dict[Job, int]:
        """Split a step's tokens evenly, and give what the short jobs leave to the long ones."""
        context = self._context
        pending = {job: len(job.tokens) - len(slot.tokens) for job, slot in self.running.items()}
        if sum(pending.values()) == len(pending):
            return pending
        if any(job.generating for job in pending) and len(pending) > 1:
            budget = context.n_ubatch if context.on_gpu else min(context.n_ubatch, _CPU_SLICE + len(pending))
        else:
            budget = context.n_batch if context.on_gpu else context.n_ubatch
        rows = max(1, SCORED_ROWS // max(1, sum(job.scores for job in pending)))
        shares: dict[Job, int] = {}
        for job in sorted(pending, key=pending.__getitem__):
            share = min(pending[job], budget // (len(pending) - len(shares)))
            if not context.rewinds and (to_pause := job.pause_at - len(self.running[job].tokens)) > 0:
                share = min(share, to_pause)
            shares[job] = share = min(share, rows) if job.scores else share
            budget -= share
        return shares

    def steps(self, runs: dict[Job, Run]) -> int:
        """How many steps this batch may take in a burst, before any job sees its tokens.

        Coming back to Python and waking a reader costs several percent of a small model's step.
        """
        if self.changed or any(len(run.tokens) > 1 for run in runs.values()):
            return 1
        return min(self.cache.free // len(runs), *(job.steps_ahead(self._context) for job in runs))

    def advance(self, runs: dict[Job, Run], sampled: list[list[int]]) -> None:
        row = -1
        for (job, run), tokens in zip(runs.items(), sampled, strict=True):
            self.cache.extend(self.running[job], [*run.tokens, *tokens[:-1]])
            row += len(run.tokens)
            self.changed |= len(run.tokens) > 1 or not job.generating
            before = job.tokens
            self._attempt(job, job.advance, self._context, run, row, tokens)
            if job.tokens is not before and not job.done:
                self._put_back(job)

    def roll_back(self, runs: dict[Job, Run]) -> None:
        self.cache.roll_back([self.running[job] for job in runs])
        self.changed = True
