"""A context's loop: ask the scheduler for a step, carry it out, and hand its results to the outputs."""

from __future__ import annotations

import _thread
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from typing_extensions import Self

from .._loading.resizable import ResizableContext
from .._safe import process
from .._safe.context import Memory, summed
from .._safe.hooks import Hooks
from .._safe.spans import spans_in
from .._safe.threads import turns
from .._safe.tokenizer.vocab import VocabHandle
from .._util.errors import DeviceError
from .._util.wording import worded
from .cache.editor import window_starts
from .cache.limits import limits_of
from .commands import Command, Flush, SetAdapters, Sleep
from .encoding import Encode, Encodings
from .loop import Loop
from .outputs import CommandOutput, RequestOutput
from .requests import LoopRequest
from .results import CacheUsage
from .runner import Runner, burst_seconds
from .scheduling.scheduler import Scheduler
from .speculation.drafter import Drafter
from .step import (
    BatchResult,
    BatchStep,
    CommandStep,
    EditStep,
    EncodeStep,
    GiveUpStep,
    GrowStep,
    LayoutStep,
    Limits,
    LookUpStep,
    WaitStep,
    WakeStep,
)
from .store.store import Answers, ConversationStore
from .text_writer import TextWriter

# What each open context with a `cache_dir` needs for its last flush, which a garbage cycle would free first.
_kept_for_flush: dict[ResizableContext, Runner] = {}


class GenerationLoop(Loop[RequestOutput | CommandOutput]):
    what = "context"

    def __init__(
        self,
        owner: ResizableContext,
        store: ConversationStore,
        checkpoint_ram: int,
        vocab: VocabHandle,
        n_threads: int | None,
        hooks: Hooks | None,
        drafter: Drafter | None,
        encode: Encode,
    ) -> None:
        self._resizable, self._store, self._checkpoint_ram = owner, store, checkpoint_ram
        self.n_ctx, self.max_length, self.drafter = owner.n_ctx_limit, owner.length_limit, drafter
        self.n_seq_max = self.n_places = owner.n_seq_max
        super().__init__(owner, n_threads)
        self._runner = Runner(owner, self._limits(), vocab, hooks, drafter, owner.step_cost)
        self._scheduler = Scheduler(self._runner.limits, store)
        self._outputs: dict[LoopRequest, RequestOutput] = {}
        self._commands: dict[Command, CommandOutput] = {}
        self._paused: dict[RequestOutput, None] = {}
        self._writer = TextWriter()
        self._holds_text = hooks is None  # a hook may wait for the reader of its stream
        self._encodings = Encodings(encode, self.wake)
        if store.has_disk:
            _kept_for_flush[owner] = self._runner
        self._from_disk = Answers()
        store.watchers.append(self.wake)

    def __del__(self) -> None:
        """Have a thread store what a dropped context holds, since a finalizer must not wait for a disk."""
        if self._store.has_disk and not self.closed and not process.exiting:
            _thread.start_new_thread(self.close, ())

    @property
    def adapters(self) -> str:
        """Names the adapters in effect, and their scales."""
        return self._runner.adapters

    # On callers' threads

    def submit(self, output: RequestOutput | CommandOutput) -> None:
        """Queue a request or a command. Raises `ClosedError`, `QueueFullError` and `ValueError`."""
        for _, span in spans_in(output.request.tokens) if isinstance(output, RequestOutput) else ():
            if not span.shape.is_causal and span.shape.n_tokens > self.context.n_ubatch:
                raise ValueError(
                    worded(
                        "{} has {} tokens that this model must see at once, but `n_ubatch` is {}; raise it, "
                        "or lower `image_max_tokens`",
                        span.medium.name,
                        span.shape.n_tokens,
                        self.context.n_ubatch,
                    )
                )
        super().submit(output)

    def together(self) -> Self:
        """Return what takes requests that must all go to one replica."""
        return self

    def longest_match(self, tokens: list[int]) -> int:
        return self._scheduler.cache.longest_match(tokens)

    @property
    def usage(self) -> CacheUsage:
        cache = self._scheduler.cache
        return CacheUsage(cache.n_cells_used, cache.limits.n_ctx, cache.n_evictions, self._store.ram_bytes)

    @property
    def memory(self) -> dict[str, Memory]:
        """What the weights, the context and its drafter hold on each device now."""
        handle = self.context
        own = {name: Memory(held.weights) if handle.closed else held for name, held in handle.memory.items()}
        return summed([own, self.drafter.memory if self.drafter else {}])

    def reachable_length(self) -> int:
        """Return the most tokens of one request that the free memory would let the cache grow to."""
        self.check_open()
        return self._resizable.reachable_length(self._drafts_bytes())

    def _drafts_bytes(self) -> dict[str, int]:
        return {name: each.total for name, each in self.drafter.memory.items()} if self.drafter else {}

    def close(self) -> None:
        is_holding_it_up = self.is_own_thread() or turns.is_in_hook()
        if self._store.has_disk and is_holding_it_up and not process.exiting:
            self.begin_closing()
            _thread.start_new_thread(self.close, ())  # which can wait for the step to end
            return
        try:
            super().close()
        finally:
            _kept_for_flush.pop(self._resizable, None)
            self._encodings.close()
            self._runner.drop_adapters()
            if self.drafter:
                self.drafter.close()

    def _may_abort_to_close(self) -> bool:
        return self.context.can_truncate or not self._store.has_disk

    def _before_freeing(self) -> None:
        """Flush, on the closer's thread: at exit, the loop could not start one of its own."""
        try:
            if self._store.has_disk and not self._unfinished and process.can_compute():
                self._store.write_missing()
                self._accept(CommandOutput(Flush()))
                while self._unfinished:
                    self._step(self.context.n_threads)
                self._store.wait_until_written()
        finally:
            self._store.free_ram()

    def _on_arrival(self) -> None:
        if self._scheduler.running:
            self.wake()
        else:
            self.wake.after_burst()

    def _n_waiting(self) -> int:
        return len(self._scheduler.waiting)

    # On the loop's thread

    def _step(self, n_threads: int) -> None:
        self._take_answers()
        step = self._scheduler.schedule()
        for request, n_cached in self._scheduler.take_started().items():
            self._outputs[request].start(n_cached)
        match step:
            case BatchStep():
                self._run_batch(step, n_threads)
            case EditStep(edits):
                self._scheduler.cache.update(edits, self._runner.edit(edits))
            case LookUpStep():
                self._store.look_up(step, self.adapters, self._from_disk)
            case EncodeStep(request, spans):
                self._encodings.start(request, spans)
            case _ if self._end_replies_before_a_pause():
                pass  # the step may no longer be needed
            case GrowStep():
                self._grow(step)
            case LayoutStep():
                self._rearrange(step)
            case WakeStep():
                self._wake_up()
            case GiveUpStep(request):
                self._give_up(self._outputs[request])
            case CommandStep(command):
                self._obey(command)
            case WaitStep():
                self.wake.wait()

    def _take_answers(self) -> None:
        """Pass on what the projector and the disk have finished, and what readers have asked for."""
        for output in [each for each in self._paused if not each.is_ahead]:
            del self._paused[output]
            self._scheduler.resume(output.request)
        for job in self._encodings.take_done():
            if job.error:
                self._finish(self._outputs[job.request], job.error)
            else:
                self._scheduler.add_encoded(job.request, job.encoded)
        while self._from_disk:
            self._scheduler.add_from_disk(*self._from_disk.popleft())

    def _run_batch(self, step: BatchStep, n_threads: int) -> None:
        runner = self._runner
        if step.max_steps == 1:  # it may have a prompt, and take long
            self._write_text()
        if step.abortable:
            self._abortable = {self._outputs[entry.request] for entry in step.entries}
        batch = runner.prepare(step, n_threads)
        with runner.launch(batch):  # from here until `sample`, a GPU computes in the background
            if self._is_text_due():
                self._write_text()  # of earlier steps
            runner.make_masks(batch)
            runner.sample(batch)
        outcome = runner.read(batch)
        self._abortable = ()
        self._scheduler.update(step, outcome)
        self._take_results(outcome)
        for request in step.paced:
            if (output := self._outputs.get(request)) and output.is_ahead:
                self._paused[output] = None
                self._scheduler.pause(request)

    def _obey(self, command: Command) -> None:
        error = None
        try:
            match command:
                case Sleep() if not self._resizable.is_asleep:
                    n_cells = self._scheduler.cache.n_cells_held
                    self._resizable.sleep(n_cells)
                    self._scheduler.is_asleep = True
                    if self.drafter:
                        self.drafter.sleep(n_cells)
                case SetAdapters(scales, name):
                    self._runner.set_adapters(scales, name)
                    self._scheduler.cache.change_adapters(name)
        except DeviceError as lack_of_memory:
            error = lack_of_memory
        self._finish(self._commands[command], error)

    def _give_up(self, output: RequestOutput) -> None:
        """End a request that is too long. One that has begun its reply keeps that."""
        n_tokens, has_reply = len(output.request.tokens), output.cut_short()
        self._finish(output, None if has_reply else self._resizable.too_long(n_tokens, self._drafts_bytes()))

    def _grow(self, step: GrowStep) -> None:
        """Grow. If a request would be refused or cut short for the memory that drafts hold, they stop."""
        owner, n_cells = self._resizable, step.n_cells
        self._move(lambda: owner.grow(n_cells))
        is_stuck = step.is_for_one and self.context.n_ctx < n_cells and not owner.is_asleep
        if is_stuck and self.drafter and owner.may_draft and (self._drafts_bytes() or self.context.n_rs_seq):
            self.drafter.give_way()
            self._move(lambda: owner.grow(n_cells, without_drafts=True))
        if self.context.n_ctx < n_cells:
            self._scheduler.refuse_growth(step)

    def _rearrange(self, step: LayoutStep) -> None:
        attempt = partial(self._resizable.rearrange, step.n_streams, step.n_cells, step.order)
        self._scheduler.settle_layout(step, is_done=self._move(attempt, step.order))

    def _move(self, attempt: Callable[[], bool], order: Sequence[int] | None = None) -> bool:
        """Try to move the context, and return whether it did. If not, it may be rebuilt, or asleep."""
        old, is_done = self.context, False
        with suppress(DeviceError):
            is_done = attempt()
        if self._resizable.is_asleep:
            self._scheduler.is_asleep = True
        elif self.context is not old:
            self._follow_move(order if is_done else None)
        return is_done

    def _wake_up(self) -> None:
        """Wake the context. If the memory is not there, all that wait end, and it sleeps on with no loss."""
        try:
            self._resizable.wake()
        except DeviceError as error:
            for output in list(self._outputs.values()):
                self._finish(output, None if output.cut_short() else error)
            for command, waiting in list(self._commands.items()):
                self._finish(waiting, None if isinstance(command, Sleep) else error)
        else:
            self._follow_move()

    def _limits(self) -> Limits:
        return limits_of(self._resizable, self._checkpoint_ram)

    def _follow_move(self, order: Sequence[int] | None = None) -> None:
        limits = self._limits()
        self._runner.move_to(self._resizable, limits, order)
        self._scheduler.resize(limits, self._resizable.is_intact, window_starts(self.context), order)

    def _take_results(self, outcome: BatchResult) -> None:
        """Hand results to their outputs. Text that ends no reply may wait for a GPU's next step."""
        may_wait = self._holds_text
        for request, result in outcome.results.items():
            self._writer.add(self._outputs[request], result)
            may_wait &= result.goes_on
        self._writer.end_step()
        if not may_wait or (self._is_text_due() and not self.context.on_gpu):
            self._write_text()
        self._finish_ended()

    def _is_text_due(self) -> bool:
        return self._writer.is_due(burst_seconds(len(self._scheduler.running)))

    def _write_text(self) -> None:
        self._updated += self._writer.write()
        self._wake_readers()

    def _finish_ended(self) -> bool:
        ended = self._writer.take_ended()
        for output, error in ended:
            self._finish(output, error)
        return bool(ended)

    def _end_replies_before_a_pause(self) -> bool:
        """Write the text that was held back, and return whether that ended any reply."""
        self._write_text()
        return self._finish_ended()

    def _add(self, output: RequestOutput | CommandOutput) -> None:
        if isinstance(output, CommandOutput):
            self._commands[output.command] = output
            self._scheduler.add_command(output.command)
        else:
            self._outputs[output.request] = output
            self._scheduler.add(output.request)

    def _remove(self, output: RequestOutput | CommandOutput) -> None:
        if isinstance(output, CommandOutput):
            del self._commands[output.command]
            self._scheduler.finish_command(output.command)
            return
        del self._outputs[output.request]
        self._writer.forget(output)
        self._paused.pop(output, None)
        self._scheduler.finish(output.request)
        self._runner.finish(output.request)
        self._encodings.cancel(output.request)

    def _reset(self) -> None:
        for request in self._outputs:
            self._runner.finish(request)
            self._encodings.cancel(request)
        self._outputs, self._commands, self._paused = {}, {}, {}
        self._writer, self._abortable = TextWriter(), ()
        n_evictions = self._scheduler.cache.n_evictions
        self._scheduler = Scheduler(self._runner.limits, self._store, self.adapters)
        self._scheduler.cache.n_evictions = n_evictions
        self._scheduler.cache.clear()
        self._scheduler.is_asleep = self._resizable.is_asleep
