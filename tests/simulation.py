"""Carries out a scheduler's steps with no engine, on lists that stand for cells, and checks each."""

import dataclasses
import json
from collections import deque

from llamapy._loop.cache.edits import Copy, Restore, Rewind, Save, Scrub, Trim
from llamapy._loop.commands import Command, Flush, SetAdapters, Sleep
from llamapy._loop.requests import GenerateRequest, ScoreRequest
from llamapy._loop.scheduling.scheduler import Scheduler
from llamapy._loop.step import (
    BatchResult,
    BatchStep,
    CommandStep,
    EditResult,
    EditStep,
    GiveUpStep,
    GrowStep,
    LayoutStep,
    Limits,
    LookUpStep,
    Mishap,
    Result,
    Sample,
    WaitStep,
    WakeStep,
)
from llamapy._loop.store.budget import HostBudget
from llamapy._loop.store.store import ConversationStore

NAN = 999  # a token that makes the model compute NaN


def limits(n_ctx=100, n_seq_max=4, n_streams=1, **others):
    sizes = {"n_batch": 16, "n_ubatch": 16, "n_scored": 5} | others
    return Limits(n_ctx, n_ctx // n_streams, n_seq_max, n_streams=n_streams, **sizes)


def changing(n_seq_max):
    """The limits of a context whose layout follows the load."""
    return {"most_streams": n_seq_max, "reads_others": True, "cell_bytes": 6}


def generate(tokens, max_tokens=1, **others):
    return GenerateRequest(tokens=tokens, max_tokens=max_tokens, sampling=None, **others)


@dataclasses.dataclass(eq=False)
class Cell:
    token: int
    adapters: str
    is_spoiled: bool = False


class Engine:
    """A cache that forgets what a real one does: old windows, and all but the latest recurrent state."""

    def __init__(self, limits):
        self.limits = limits
        self.seqs = [[] for _ in range(limits.n_seq_max)]
        self.oldest = [0] * limits.n_seq_max  # the first position that each sliding window has
        self.is_sound = [True] * limits.n_seq_max  # whether its recurrent state is that of its cells
        self.has_nan = False  # in any cell, free or not

    def used(self):
        return len({cell for cells in self.seqs for cell in cells})

    def window_of(self, length):
        return max(0, length - self.limits.window + 1) if self.limits.window else 0

    def window_starts(self):
        return self.oldest.copy() if self.limits.window else []

    def edit(self, edits, refuses_last):
        emptied = set()
        for edit in edits:
            if isinstance(edit, Scrub):
                assert not any(cell.is_spoiled for cells in self.seqs for cell in cells)
                self.has_nan = False
            elif isinstance(edit, Trim) and not edit.length:
                self._empty(edit.seq)
                emptied.discard(edit.seq)
            elif {edit.seq, getattr(edit, "source", None)} & emptied or not self._make(edit):
                self._empty(edit.seq)
                emptied.add(edit.seq)
            assert self.used() <= self.limits.n_ctx
        if refuses_last and not isinstance(edits[-1], Scrub):
            self._empty(edits[-1].seq)
            emptied.add(edits[-1].seq)
        return EditResult(emptied, self.window_starts())

    def renumber(self, order, n_seq_max):
        """Move each sequence as an export does: with cells of its own, and only its last window."""
        assert all(self.is_sound) and not any(
            cells for seq, cells in enumerate(self.seqs) if seq not in order
        )
        n_empty = n_seq_max - len(order)
        self.seqs = [list(map(dataclasses.replace, self.seqs[seq])) for seq in order]
        latest = [self.window_of(len(cells)) for cells in self.seqs]
        self.oldest = [*map(max, latest, (self.oldest[seq] for seq in order)), *[0] * n_empty]
        self.seqs += [[] for _ in range(n_empty)]
        self.is_sound, self.limits = [True] * n_seq_max, dataclasses.replace(self.limits, n_seq_max=n_seq_max)

    def _empty(self, seq):
        self.seqs[seq], self.oldest[seq], self.is_sound[seq] = [], 0, True

    def _make(self, edit):
        seq, cells = edit.seq, self.seqs[edit.seq]
        match edit:
            case Trim(_, length):
                assert self.limits.can_truncate
                del cells[length:]
            case Copy(_, source):
                assert not cells and self.is_sound[source]
                cells += self.seqs[source]
                latest = self.window_of(len(cells)) if self.limits.copies_window else 0
                self.oldest[seq] = max(self.oldest[source], latest)
            case Save(_, snapshot, is_checkpoint, limit):
                assert snapshot.length == len(cells) and self.is_sound[seq]
                assert not any(cell.is_spoiled for cell in cells)
                assert self.oldest[seq] <= self.window_of(len(cells))
                state = json.dumps([[cell.token for cell in cells], cells[-1].adapters]).encode()
                snapshot.state = state if len(state) <= limit else None
                snapshot.mtp_state = None if is_checkpoint else b"drafts"
            case Restore(_, snapshot) | Rewind(_, snapshot) if snapshot.state is None:
                return False
            case Restore(_, snapshot):
                assert not cells
                tokens, adapters = json.loads(bytes(snapshot.state))
                assert len(tokens) <= self.limits.max_length
                cells += [Cell(token, adapters) for token in tokens]
                self.oldest[seq] = self.window_of(len(cells))
            case Rewind(_, checkpoint):
                del cells[checkpoint.length :]
                assert [cell.token for cell in cells] == json.loads(bytes(checkpoint.state))[0]
                self.oldest[seq], self.is_sound[seq] = self.window_of(len(cells)), True
        return True

    def evaluate(self, seq, tokens, adapters):
        cells = self.seqs[seq]
        assert all(cell.adapters == adapters and not cell.is_spoiled for cell in cells)
        assert self.is_sound[seq] and self.oldest[seq] <= self.window_of(len(cells))
        if self.limits.copies_window:
            self.oldest[seq] = self.window_of(len(cells))
        cells += [Cell(token, adapters, self.has_nan) for token in tokens]
        assert len(cells) <= self.limits.max_length


class Simulation:
    """Does what the loop and the runner would. The disk's work waits in `disk_jobs` until it is needed."""

    def __init__(self, limits, longest_burst=32, cache_ram=0, folder=None):
        self.engine, self.longest_burst = Engine(limits), longest_burst
        self.disk_jobs, self.answers = [], deque()
        self.store = ConversationStore(limits, HostBudget(cache_ram), folder, self.disk_jobs.append)
        self.scheduler = Scheduler(limits, self.store)
        self.adapters, self.has_memory, self.is_asleep = "", True, False
        self.wanted = {}  # for each unfinished request, its tokens so far, and for each command, None
        self.scored, self.cached, self.ended = {}, {}, []
        self.on_success = lambda work, tokens: None
        self.n_evaluated = 0
        self._first_limits, self.layouts = limits, []

    @staticmethod
    def saved(tokens):
        return memoryview(json.dumps([tokens, ""]).encode())

    def add(self, work):
        if isinstance(work, Command):
            self.wanted[work] = None
            self.store.write_missing()
            self.scheduler.add_command(work)
        else:
            self.wanted[work], self.scored[work] = work.tokens.copy(), 0
            self.scheduler.add(work)
        return work

    def finish(self, work, succeeded=False):
        tokens = self.wanted.pop(work)
        self.ended.append(work)
        (self.scheduler.finish_command if tokens is None else self.scheduler.finish)(work)
        if succeeded:
            self.on_success(work, tokens)

    def run_disk(self):
        while self.disk_jobs:
            self.disk_jobs.pop(0)()

    def drain(self):
        for _ in range(400 * len(self.wanted)):
            if self.wanted:
                self.step()
        assert not self.wanted

    def step(self, mishap=""):
        """Take steps until one is a batch or a wait, and return that. `mishap` befalls the first it can."""
        for _ in range(1000):
            while self.answers:
                request, found = self.answers.popleft()
                self.scheduler.add_from_disk(request, found)
            step = self.scheduler.schedule()
            self.cached |= self.scheduler.take_started()
            assert not (self.is_asleep and isinstance(step, BatchStep | EditStep | GrowStep | LayoutStep))
            self._take(step, mishap)
            if isinstance(step, EditStep) and mishap == "refusal":
                mishap = ""
            if isinstance(step, BatchStep | WaitStep):
                assert sum(each.size for each in self.store._ram.conversations) <= self.store.ram_limit
                return step
        raise AssertionError("the scheduler goes round in circles")

    def _take(self, step, mishap):
        match step:
            case BatchStep():
                self._run_batch(step, mishap)
            case EditStep(edits):
                self.scheduler.cache.update(edits, self.engine.edit(edits, mishap == "refusal"))
            case LookUpStep():
                self.store.look_up(step, self.adapters, self.answers)
            case GrowStep(n_cells) if self.has_memory:
                self._move(min(max(n_cells, 2 * self.engine.limits.n_ctx), self.engine.limits.n_ctx_limit))
            case GrowStep():
                self.scheduler.refuse_growth(step)
            case LayoutStep():
                if self.has_memory:
                    self._rearrange(step)
                self.scheduler.settle_layout(step, self.has_memory)
            case WakeStep() if self.has_memory:
                self._move(self.engine.limits.n_ctx)
            case WakeStep():
                for work in list(self.wanted):
                    self.finish(work)
            case GiveUpStep(request):
                assert len(self.wanted[request]) > self.engine.limits.max_length
                self.finish(request)
            case CommandStep(command):
                self._obey(command)
            case WaitStep():
                assert self.disk_jobs or not self.wanted, "nothing will ever wake the loop"
                self.run_disk()

    def _rearrange(self, step):
        engine, first = self.engine, self._first_limits
        assert step.n_streams <= first.most_streams and step.n_cells <= first.n_ctx_limit
        self.layouts.append(step.n_streams)
        if step.order is not None:
            engine.renumber(step.order, first.n_seq_max if step.is_shared else step.n_streams)
        copies_window = first.copies_window or bool(first.window and not step.is_shared)
        engine.limits = dataclasses.replace(
            engine.limits, n_streams=step.n_streams, reads_others=step.is_shared, copies_window=copies_window
        )
        self._move(max(step.n_cells, first.n_ctx), step.order)
        assert engine.used() <= engine.limits.n_ctx
        assert max(map(len, engine.seqs)) <= engine.limits.max_length

    def _move(self, n_ctx, order=None):
        engine, self.is_asleep = self.engine, False
        max_length = n_ctx // engine.limits.n_streams
        engine.limits = dataclasses.replace(engine.limits, n_ctx=n_ctx, max_length=max_length)
        self.scheduler.resize(engine.limits, True, engine.window_starts(), order)

    def _obey(self, command):
        if not isinstance(command, Flush):
            earliest = next(work for work in self.wanted if not isinstance(work, Flush))
            assert earliest is command and not self.scheduler.running
        if isinstance(command, Sleep):
            self.is_asleep = self.scheduler.is_asleep = True
        elif isinstance(command, SetAdapters):
            self.adapters = command.name
            self.scheduler.cache.change_adapters(command.name)
        self.finish(command, succeeded=True)

    def _run_batch(self, step, mishap):
        engine, sizes = self.engine, self.engine.limits
        assert engine.used() == sizes.n_ctx - self.scheduler.cache.free_cells
        assert sum(len(entry.tokens) for entry in step.entries) <= sizes.n_batch
        assert sum(entry.n_logits for entry in step.entries) <= sizes.n_scored + len(step.entries)
        assert self.store.is_behind or not any(isinstance(work, Flush) for work in self.wanted)
        evaluated = [entry for entry in step.entries if entry.tokens]
        engine.has_nan |= any(NAN in entry.tokens for entry in evaluated)
        outcome = BatchResult(mishap=self._mishap_of(step, mishap) if evaluated else None)
        n_steps = 1 if outcome.mishap else min(step.max_steps, self.longest_burst)
        outcome.results = {entry.request: self._evaluate(entry, n_steps) for entry in step.entries}
        assert engine.used() <= sizes.n_ctx
        for entry in evaluated if outcome.mishap else ():
            engine.is_sound[entry.seq] = sizes.can_truncate
            outcome.results[entry.request] = Result(error=ValueError() if mishap == "hook" else None)
        if outcome.mishap is Mishap.INTERRUPTED:
            engine.is_sound = [sizes.can_truncate] * sizes.n_seq_max
        outcome.window_starts = engine.window_starts()
        self.scheduler.update(step, outcome)
        for entry in step.entries:
            result = outcome.results[entry.request]
            if result.error or (mishap == "cancel" and entry.tokens):
                assert mishap in ("hook", "cancel") or NAN in entry.request.tokens
                self.finish(entry.request)
            elif not (outcome.mishap and entry.tokens) and self._has_ended(entry, result):
                self.finish(entry.request, succeeded=True)

    def _mishap_of(self, step, asked):
        """The engine can "abort" any batch, but a "cancel" of all its requests only one that allows it."""
        if asked == "abort" or (asked == "cancel" and step.abortable):
            return Mishap.INTERRUPTED
        return Mishap.HOOK_FAILED if asked == "hook" else Mishap.NAN if self.engine.has_nan else None

    def _evaluate(self, entry, n_steps):
        request, cells = entry.request, self.engine.seqs[entry.seq]
        end = entry.start + len(entry.tokens)
        assert entry.start == len(cells)
        assert [cell.token for cell in cells] + entry.tokens == self.wanted[request][:end]
        assert entry.tokens or request.logits.adapters == self.adapters
        result = Result(cached=entry.tokens.copy())
        if isinstance(request, ScoreRequest):
            result.scores = [0] * entry.n_logits
            assert not entry.n_logits or end - entry.n_logits == request.first_scored + self.scored[request]
        elif isinstance(request, GenerateRequest) and entry.is_last:
            sampled = [(entry.start + number) % 2 for number in range(n_steps)]
            result.samples = [Sample([token]) for token in sampled]
            result.cached += sampled[:-1]
        self.engine.evaluate(entry.seq, result.cached, self.adapters)
        self.n_evaluated += len(result.cached)
        return result

    def _has_ended(self, entry, result):
        request = entry.request
        self.scored[request] += len(result.scores)
        self.wanted[request] += [token for sample in result.samples for token in sample.tokens]
        if isinstance(request, ScoreRequest):
            return self.scored[request] == len(request.targets)
        if isinstance(request, GenerateRequest):
            assert len(self.wanted[request]) <= len(request.tokens) + request.max_tokens
            return len(self.wanted[request]) == len(request.tokens) + request.max_tokens
        return entry.is_last
