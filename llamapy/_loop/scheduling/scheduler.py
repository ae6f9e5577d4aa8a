"""Decides each step: which requests run, from which cached tokens, and how much of each joins the batch."""

from __future__ import annotations

import itertools
import math
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from ..._safe.spans import Encoded, Spans
from ..._util.errors import NonFiniteError
from ..cache.edits import Snapshot
from ..cache.growth import Growth
from ..cache.layout import Layouts
from ..cache.manager import KVCacheManager
from ..cache.slot import Prefix, Slot
from ..commands import Command, Flush, SetAdapters, Sleep
from ..requests import GenerateRequest, LoopRequest
from ..step import (
    BatchResult,
    BatchStep,
    CommandStep,
    EditStep,
    EncodeStep,
    Entry,
    GiveUpStep,
    GrowStep,
    LayoutStep,
    Limits,
    LookUpStep,
    Mishap,
    Result,
    Step,
    WaitStep,
    WakeStep,
)
from ..store.conversation import Conversation
from ..store.store import ConversationStore
from .admission import Admission, Follow, Lengthen, NoRoom, Start
from .checkpoints import likely_forks, take_due_checkpoints
from .request_state import RequestState, RequestStatus
from .token_budget import TokenBudget, entry_for

_LONGEST_BURST = 32  # tokens of each request. Idle tokens are evicted to make room for them.
_MAX_OVERTAKING = 16  # after that many, later requests wait until a long one has had its turn


@dataclass
class _CommandState:
    serial: int
    to_store: list[Slot] | None = None  # the slots that are left, once its turn has come


class Scheduler:
    """First come, first served, except that a few requests that fit may overtake one that waits for room.

    The request that has run the longest is never preempted, so every request ends.
    """

    def __init__(self, limits: Limits, store: ConversationStore | None = None, adapters: str = "") -> None:
        self.cache = KVCacheManager(limits, store, adapters)
        self.waiting: OrderedDict[RequestState, None] = OrderedDict()
        self.running: dict[RequestState, Slot] = {}  # oldest first
        self.is_asleep = False  # the cache has been freed, so a `WakeStep` must come before its next use
        self._limits, self._budget = limits, TokenBudget()
        self._growth, self._layouts = Growth(), Layouts(self.cache)
        self._states: OrderedDict[LoopRequest, RequestState] = OrderedDict()  # as they arrived
        self._commands: dict[Command, _CommandState] = {}
        self._serials = itertools.count()
        self._started: dict[LoopRequest, int] = {}
        self._may_admit = False  # whether admission could go differently from last time

    # What the loop tells the scheduler

    def add(self, request: LoopRequest) -> None:
        state = RequestState(request, next(self._serials), request.tokens.copy(), Spans.of(request.tokens))
        if not self._states or len(state.tokens) > self._limits.max_length:
            self._growth.try_again()
            self._layouts.try_again()
        self._states[request] = state
        self.waiting[state] = None
        self._may_admit = True

    def finish(self, request: LoopRequest) -> None:
        """Forget a request that has ended, failed or been cancelled. Its tokens stay cached."""
        state = self._states.pop(request)
        self.waiting.pop(state, None)
        self._started.pop(request, None)
        self._release(state, finished=True)

    def pause(self, request: LoopRequest) -> None:
        """Set a paced request aside. It holds no slot meanwhile, so an idle reader holds up no other."""
        state = self._states[request]
        self._release(state, finished=False)
        state.status = RequestStatus.WAITING_FOR_READER

    def resume(self, request: LoopRequest) -> None:
        """Queue a paced request again, behind any commands that have come meanwhile."""
        state = self._states[request]
        state.status, state.serial = RequestStatus.WAITING, next(self._serials)
        self._states.move_to_end(request)
        self.waiting[state] = None
        self._may_admit = True

    def add_command(self, command: Command) -> None:
        self._commands[command] = _CommandState(next(self._serials))

    def finish_command(self, command: Command) -> None:
        del self._commands[command]
        self._may_admit = True

    def add_encoded(self, request: LoopRequest, encoded: dict[int, Encoded]) -> None:
        """Take the answer to an `EncodeStep`."""
        self._states[request].encoded |= encoded

    def add_from_disk(self, request: LoopRequest, found: Conversation | None) -> None:
        """Take the answer to a `LookUpStep`, unless the request has been cancelled since."""
        if state := self._states.get(request):
            state.status, state.from_disk = RequestStatus.WAITING_FOR_ROOM, found
            self._may_admit = True

    def resize(
        self,
        limits: Limits,
        is_intact: bool,
        window_starts: Sequence[float],
        order: Sequence[int] | None = None,
    ) -> None:
        """Note that the sequences have been moved to another cache, with any `LayoutStep`'s order."""
        self._limits = limits
        self.is_asleep, self._may_admit = False, True
        self.cache.move(limits, order)
        self.cache.move_windows(window_starts)
        if not is_intact:
            self.cache.clear()

    def refuse_growth(self, step: GrowStep) -> None:
        self._growth.refuse(step)
        self._may_admit = True

    def settle_layout(self, step: LayoutStep, is_done: bool) -> None:
        self._layouts.settle(step, is_done)
        self._may_admit = True

    def update(self, step: BatchStep, outcome: BatchResult) -> None:
        """Take in what came of a batch."""
        self.cache.move_windows(outcome.window_starts)
        for request, result in outcome.results.items():
            self._advance(self._states[request], result)
        if not outcome.mishap:
            self._layouts.note(step, outcome)
            return
        evaluated = [entry for entry in step.entries if entry.tokens]
        slots = [self.cache.slots[entry.seq] for entry in evaluated]
        self.cache.roll_back(slots, was_interrupted=outcome.mishap is Mishap.INTERRUPTED)
        self._may_admit = True
        if outcome.mishap is Mishap.NAN:
            for entry in evaluated:
                self._suspect(entry, outcome.results[entry.request])
        if any(state.status is RequestStatus.SUSPECT for state in self.running):
            self.cache.scrub()  # also after an abort, which may have left a NaN that nobody has seen

    def _advance(self, state: RequestState, result: Result) -> None:
        slot = self.running[state]
        self.cache.extend(slot, result.cached, state.spans)
        if result.n_accepted < result.n_drafted:
            self.cache.drop_rejected(slot)
        if state.encoded and state.spans.next_start(slot.length) is None:
            state.encoded.clear()
        if not state.n_generated or not result.samples:
            self._may_admit = True  # a request may be waiting for these tokens
        if state.status is RequestStatus.SUSPECT and slot.length >= state.suspect_until:
            state.status = RequestStatus.RUNNING
        state.n_scored += len(result.scores)
        for sample in result.samples:
            state.tokens += sample.tokens
            state.n_generated += len(sample.tokens)

    def _suspect(self, entry: Entry, result: Result) -> None:
        """Have a request repeat a batch that had a NaN, or fail it if that was the repeat.

        Attention spreads a NaN to all that share the cache, so a batch does not show whose it is. Only a
        request that meets one alone, in a scrubbed cache, has brought it.
        """
        state = self._states[entry.request]
        if state.status is RequestStatus.SUSPECT:
            result.error = NonFiniteError("the model's logits are not numbers")
        else:
            state.status = RequestStatus.SUSPECT
            state.suspect_until = entry.start + len(entry.tokens) + len(result.samples)

    # What the scheduler tells the loop

    def schedule(self) -> Step:
        """Choose the next step. Edits, lookups and encodings are asked for once, and others until done."""
        if self._commands and (step := self._command_step()):
            return step
        if self.is_asleep:
            return WakeStep() if self._oldest_serial() < self._barrier() else WaitStep()
        return (
            self._edit_step()
            or self._length_step()
            or self._admit()
            or self._layout_step()
            or self._encode_step()
            or self._batch_step()
        )

    def take_started(self) -> dict[LoopRequest, int]:
        """Return the requests that have left the queue since the last call, and their cached tokens."""
        started, self._started = self._started, {}
        return started

    def _edit_step(self) -> EditStep | None:
        edits = self.cache.take_edits()
        return EditStep(edits) if edits else None

    def _oldest_serial(self) -> float:
        active = (
            each for each in self._states.values() if each.status is not RequestStatus.WAITING_FOR_READER
        )
        return next((state.serial for state in active), math.inf)

    def _barrier(self) -> float:
        """Return the serial of the first command that later requests must wait for."""
        serials = (each.serial for command, each in self._commands.items() if not isinstance(command, Flush))
        return next(serials, math.inf)

    def _command_step(self) -> Step | None:
        for command, state in self._commands.items():
            is_due = isinstance(command, Flush) or self._barrier() == state.serial < self._oldest_serial()
            if is_due and (step := self._step_towards(command, state)):
                return step
        return None

    def _step_towards(self, command: Command, state: _CommandState) -> Step | None:
        """Store one more conversation for a command, or else carry it out. None while the disk is behind."""
        evicts = isinstance(command, SetAdapters)
        if self.is_asleep and evicts:
            return WakeStep()
        if self.is_asleep and isinstance(command, Sleep):
            return CommandStep(command)
        if state.to_store is None:  # the longest goes first, since it may serve for others
            state.to_store = sorted(self.cache.slots, key=lambda slot: slot.length)
        while state.to_store and self.cache.is_stored(state.to_store[-1], in_ram_too=evicts):
            state.to_store.pop()
        if self.is_asleep:
            return WakeStep() if state.to_store else CommandStep(command)
        if state.to_store:
            if self.cache.store.is_behind:
                return None
            self.cache.save(state.to_store.pop(), in_ram_too=evicts)
        return self._edit_step() or CommandStep(command)

    def _length_step(self) -> Step | None:
        for state in [each for each in self.running if len(each.tokens) > self._limits.max_length]:
            if step := self._make_length(state):
                return self._edit_step() or step
        return None

    def _make_length(self, state: RequestState) -> Step | None:
        """Grow for a request that is longer than the cache, or shift it, or give it up. None if it fits."""
        request, limit = state.request, self._limits.max_length
        if len(state.tokens) <= limit:
            return None
        if step := self._lengthen(len(state.tokens), is_running=state in self.running, is_needed=True):
            return step
        if not isinstance(request, GenerateRequest) or request.n_keep is None or request.n_keep + 2 > limit:
            return GiveUpStep(request)
        state.drop_oldest(request.n_keep, max(1, (limit - request.n_keep) // 2))
        if state in self.running:
            self._preempt(state)  # its slot no longer matches
        return None

    def _lengthen(self, length: int, is_running: bool, is_needed: bool) -> Step | None:
        """Ask for a cache in which one sequence can have this many tokens, if there may be one."""
        return self._step_for_room([] if is_running else [length]) or self._growth.step_for(
            length * self._limits.n_streams, self._limits, is_for_one=is_needed
        )

    def _step_for_room(self, joining: list[int]) -> Step | None:
        return self._towards(self._layouts.step_for_room(self._lengths(), joining))

    def _layout_step(self) -> Step | None:
        if self.running and self._layouts.is_due and not self.cache.store.is_behind:
            return self._towards(self._layouts.step_for_speed(self._lengths()))
        return None

    def _lengths(self) -> dict[Slot, int]:
        return {slot: len(state.tokens) for state, slot in self.running.items()}

    def _towards(self, step: LayoutStep | None) -> Step | None:
        """Empty the slots that a change of layout leaves behind, and then ask for it."""
        if step:
            self.cache.evict(step.evicted)
        return step and (self._edit_step() or step)

    def _is_admitting(self) -> bool:
        """Tell whether to look at the queue. Admission evicts, so it pauses while the disk is far behind."""
        return self._may_admit and not self.cache.store.is_behind

    def _admit(self) -> Step | None:
        """Give slots to waiting requests, and return any step that must come before more are given."""
        if not self._is_admitting():
            return None
        n_running = len(self.running)
        step = self._admit_in_order()
        for state in list(self.running)[n_running:]:
            del self.waiting[state]
        self._may_admit = step is not None
        return step if isinstance(step, EditStep | LookUpStep) else self._edit_step() or step

    def _admit_in_order(self) -> Step | None:
        admission, barrier = Admission(self.cache, self.running, self._growth), self._barrier()
        places = self._limits.n_seq_max - len(self.running)
        passed: list[RequestState] = []
        for index, state in enumerate(self.waiting):
            is_held_up = state.serial > barrier or state.status is RequestStatus.WAITING_FOR_DISK
            is_unfair = any(each.n_overtaken >= _MAX_OVERTAKING for each in passed)
            if is_held_up or is_unfair:
                break
            if index - len(passed) >= places:
                return self._step_for_places()
            decision = self._make_length(state) or admission.decide(state)
            if isinstance(decision, Lengthen):
                longer = self._lengthen(decision.length, is_running=False, is_needed=False)
                decision = longer or Start(decision.cached)
            match decision:
                case Start(prefix):
                    self._place(state, prefix)
                    admission.count_in(state)
                    for each in passed:
                        each.n_overtaken += 1
                    if self.cache.is_saving:  # the next request may want the conversation just evicted
                        return self._edit_step()
                case Follow(leader, n_shared):  # it keeps its place in the queue, and a slot
                    self._follow(state, leader, n_shared)
                case NoRoom() if not state.has_started and len(passed) < _MAX_OVERTAKING:
                    passed.append(state)
                case NoRoom():
                    break
                case LookUpStep() as step:
                    state.status, state.leader = RequestStatus.WAITING_FOR_DISK, None
                    return step
                case step:
                    return step
        return None

    def _step_for_places(self) -> Step | None:
        """Ask for more streams, if there are fewer than the context's places."""
        n_places = self._limits.most_streams
        if self._limits.n_seq_max >= n_places:
            return None
        joining = (len(state.tokens) for state in self.waiting if state not in self.running)
        return self._step_for_room(list(itertools.islice(joining, n_places - len(self.running))))

    def _follow(self, state: RequestState, leader: RequestState, n_shared: int) -> None:
        state.status, state.from_disk = RequestStatus.WAITING_FOR_LEADER, None
        state.leader, state.n_shared = leader, n_shared
        pauses_sooner = self.running[leader].length < leader.pause_at < n_shared
        if not pauses_sooner:
            leader.pause_at = n_shared

    def _place(self, state: RequestState, prefix: Prefix) -> None:
        if self._limits.reads_others:
            self.cache.clear_idle(prefix.source, len(state.tokens))
        slot = self.running[state] = self.cache.claim(prefix)
        state.status, state.leader, state.from_disk = RequestStatus.RUNNING, None, None
        saved, length = state.saved_state(self.cache.adapters), len(state.tokens)
        if saved and slot.length < length:
            snapshot = Snapshot(length, saved, mrope_offset=state.spans.mrope_offset(length))
            self.cache.restore(slot, state.tokens, state.spans, snapshot)
        is_mid_reply = state.n_generated and slot.length >= length - 1
        if self._limits.checkpoint_ram and state.request.cache_prompt and not is_mid_reply:
            state.checkpoints_at = likely_forks(state, slot, prefix.n_matched)
        if not state.has_started:
            state.n_cached = self._started[state.request] = slot.length

    def _release(self, state: RequestState, finished: bool) -> None:
        self._may_admit = True
        if slot := self.running.pop(state, None):
            request = state.request
            self.cache.release(slot, len(request.tokens), request.pin if finished else None, request.branch)
            if not state.request.cache_prompt:
                self.cache.trim(slot, 0)

    def _preempt(self, state: RequestState) -> None:
        self._release(state, finished=False)
        state.status = RequestStatus.WAITING
        self.waiting[state] = None
        self.waiting.move_to_end(state, last=False)

    def _encode_step(self) -> EncodeStep | None:
        for state, slot in self.running.items():
            if state.spans and (spans := state.spans_to_encode(slot.length)):
                state.encoded |= dict.fromkeys(spans)
                return EncodeStep(state.request, spans)
        return None

    def _batch_step(self) -> Step:
        """Plan a batch. If the running requests have outgrown the cache, it grows, or the youngest waits."""
        if self._limits.checkpoint_ram:
            take_due_checkpoints(self.running, self.cache)
        while True:
            counts = self._budget.divide(self._runnable(), self._limits)
            n_tokens = sum(counts.values())
            if grow := self._growth.step_for(self.cache.busy_cells + n_tokens, self._limits):
                return self._edit_step() or grow
            if self.cache.make_room(n_tokens):
                break
            self._preempt(next(reversed(self.running)))
        max_steps = self._burst_length(counts)
        if max_steps > 1:
            self.cache.make_room(n_tokens + (max_steps - 1) * len(counts))
        if edits := self._edit_step():
            return edits
        entries = [entry_for(state, self.running[state], count) for state, count in counts.items()]
        self._budget.note(counts, self._runnable())
        paced = tuple(state.request for state in counts if state.is_paced)
        return BatchStep(entries, max_steps, self._is_abortable(entries), paced) if entries else WaitStep()

    def _is_abortable(self, entries: list[Entry]) -> bool:
        """Allow it for long batches only. It would cost a recurrent model every conversation's state."""
        return self._limits.can_truncate and any(len(entry.tokens) > 1 for entry in entries)

    def _runnable(self) -> dict[RequestState, Slot]:
        for state, slot in self.running.items():
            if state.status is RequestStatus.SUSPECT:
                return {state: slot}
        return self.running

    def _burst_length(self, counts: dict[RequestState, int]) -> int:
        """Return how many tokens each request may add in this step, through a burst or a draft."""
        is_left_out = len(counts) < len(self.running) and self._budget.leaves_out(counts, self.running)
        if self._is_admitting() or not counts or is_left_out:
            return 1
        unused = self._limits.n_ctx - self.cache.busy_cells - sum(counts.values())
        steps = min(_LONGEST_BURST, 1 + unused // len(counts))
        for state, count in counts.items():
            is_decoding = state.n_generated and 0 < count == len(state.tokens) - self.running[state].length
            if not is_decoding or state.status is RequestStatus.SUSPECT or state.is_paced:
                return 1
            steps = min(steps, state.tokens_left, self._limits.max_length - len(state.tokens))
        return max(1, steps)
