"""Executes steps. Nothing else evaluates on a context, edits its cache or samples from it."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from .._errors import Error
from .._safe.batch import BatchHandle, Segment
from .._safe.context import ContextHandle
from .._safe.context_params import SCORED_ROWS, HostMemoryOptions
from .._safe.hooks import Hooks
from .._safe.sampler import NO_TOKEN, SamplerHandle
from .._safe.vocab import VocabHandle
from .logprobs import logprob_of, top_logprobs
from .requests import AdaptRequest, EvaluateRequest, GenerateRequest, Logits, LoopRequest, ScoreRequest
from .step import (
    Copy,
    Edit,
    Entry,
    Limits,
    Restore,
    Result,
    Rewind,
    Sample,
    Save,
    Snapshot,
    Step,
    StepResult,
    Trim,
)


class _Sampler:
    """Chooses one request's tokens: its chain of samplers, and the guide of its reply."""

    def __init__(self, request: GenerateRequest, vocab: VocabHandle) -> None:
        self._request, self._ends = request, vocab.eog
        self.guide = request.guidance.start() if request.guidance else None
        self.chain = SamplerHandle(vocab, request.sampling)
        self.chain.accept(request.tokens)

    def mask(self) -> bytes | None:
        return self.guide.mask() if self.guide else None

    def take(self, token: int, logits: NDArray[np.float32] | None) -> Sample:
        """Go on from a token that the chain has chosen. Raises `Error` and `GrammarError`."""
        if token == NO_TOKEN:
            raise Error("no token can be chosen: the logits are not numbers, or every token is forbidden")
        if token in self._ends:
            return Sample([], ends_reply=True)
        count = self._request.logprobs
        logprob = None if count is None or logits is None else top_logprobs(token, logits, count)
        if not self.guide:
            return Sample([token], logprob)
        forced = self.guide.advance(token)
        self.chain.accept(forced)
        return Sample([token, *forced], logprob, self.guide.complete)


class Runner:
    """One thread at a time may use it. Any may call `batch.cancel` and `batch.end_burst`."""

    def __init__(
        self, context: ContextHandle, vocab: VocabHandle, hooks: Hooks | None, memory: HostMemoryOptions
    ) -> None:
        self.batch = BatchHandle(context)
        self.limits = Limits(
            n_ctx=context.n_ctx,
            max_length=context.max_length,
            n_seq_max=context.n_seq_max,
            n_batch=context.n_batch,
            n_ubatch=context.n_ubatch,
            n_scored=SCORED_ROWS,
            on_gpu=context.on_gpu,
            rewinds=context.rewinds,
            window=context.window,
            checkpoint_ram=memory["checkpoint_ram"] if context.forgets else 0,
            cache_ram=memory["cache_ram"],
        )
        self.adapters = ""  # names the adapters in effect, and their scales
        self._context, self._vocab, self._hooks = context, vocab, hooks
        self._samplers: dict[LoopRequest, _Sampler] = {}

    def execute(self, step: Step, n_threads: int) -> StepResult:
        """A request's own failure is in its result. Whatever is raised concerns the whole context."""
        outcome = StepResult(emptied=self._edit(step.edits))
        if not outcome.emptied:  # or else the entries start from tokens that are not there
            self._context.set_threads(n_threads)
            self._run(step, outcome)
        if self.limits.window:
            outcome.window_starts = [self._context.window_start(seq) for seq in range(self.limits.n_seq_max)]
        return outcome

    def finish(self, request: LoopRequest) -> None:
        if sampler := self._samplers.pop(request, None):
            sampler.chain.close()  # it holds the weights

    def _edit(self, edits: list[Edit]) -> set[int]:
        """Returns the sequences that were emptied instead, because the engine refused."""
        emptied: set[int] = set()
        for edit in edits:
            match edit:
                case Trim(seq, 0):
                    self._context.clear([seq])
                    emptied.discard(seq)
                    continue
                case Trim(seq, length):
                    done = self._context.trim(seq, length)
                case Copy(seq, source):
                    done = source not in emptied and self._context.copy(source, seq)
                case Save(seq, snapshot, is_checkpoint, limit):
                    if seq not in emptied:
                        snapshot.state = self._context.export_state(seq, is_checkpoint, limit)
                    continue
                case Restore(seq, Snapshot(length, state)):
                    done = state is not None and self._context.import_state(seq, state, length)
                case Rewind(seq, Snapshot(length, state)):
                    usable = seq not in emptied and state is not None
                    done = usable and self._context.import_state(
                        seq, state or b"", length, is_checkpoint=True
                    )
            if not done:
                self._context.clear([seq])
                emptied.add(seq)
        return emptied

    def _run(self, step: Step, outcome: StepResult) -> None:
        batched: list[Entry] = []
        segments: list[Segment] = []
        for entry in step.entries:
            try:
                if entry.tokens:
                    segments.append(self._segment(entry))
                    batched.append(entry)
                else:
                    outcome.results[entry.request] = self._without_batch(entry)
            except Exception as error:
                outcome.results[entry.request] = Result(error=error)
        if not segments:
            return
        try:
            sampled = self._evaluate(segments, step.max_steps)
        except BaseException as error:
            outcome.interrupted = True
            outcome.results.update((entry.request, Result(error=error)) for entry in batched)
            return
        if sampled is None:
            outcome.interrupted = True
            return
        row = -1
        for entry, tokens in zip(batched, sampled, strict=True):
            row += len(entry.tokens)
            result = outcome.results[entry.request] = Result(cached=entry.tokens + tokens[:-1])
            try:
                self._read(entry, row, tokens, result)
            except Exception as error:
                result.error = error

    def _sampler(self, request: GenerateRequest) -> _Sampler:
        if request not in self._samplers:
            self._samplers[request] = _Sampler(request, self._vocab)
        return self._samplers[request]

    def _segment(self, entry: Entry) -> Segment:
        if entry.is_last and isinstance(entry.request, GenerateRequest):
            sampler = self._sampler(entry.request)
            return Segment(entry.seq, entry.start, entry.tokens, 1, sampler.chain, sampler.mask())
        return Segment(entry.seq, entry.start, entry.tokens, entry.n_logits)

    def _evaluate(self, segments: list[Segment], max_steps: int) -> list[list[int]] | None:
        if not self._hooks:
            return self.batch.run(segments, max_steps)
        sampled = self.batch.run(segments)  # a hook's failure must end the step that it came in
        self._hooks.raise_failure()
        return sampled

    def _read(self, entry: Entry, row: int, sampled: list[int], result: Result) -> None:
        """Collect what an evaluated entry asked for. Its last token was number `row` of the batch."""
        request = entry.request
        if not entry.n_logits:
            return
        if isinstance(request, GenerateRequest):
            logits = None if request.logprobs is None else self._context.logits(row)
            sampler = self._samplers[request]
            for token in sampled:
                result.samples.append(sampler.take(token, logits))
        elif isinstance(request, ScoreRequest):
            end = entry.start + len(entry.tokens) - request.first_scored
            targets = request.targets[end - entry.n_logits : end]
            rows = enumerate(targets, row + 1 - entry.n_logits)
            result.scores = [logprob_of(target, self._context.logits(index)) for index, target in rows]
        else:
            result.logits = Logits(self._context.logits(row), self.adapters)
            result.state = self._exported(entry)

    def _without_batch(self, entry: Entry) -> Result:
        request = entry.request
        if isinstance(request, AdaptRequest):
            self._context.set_adapters(request.scales)
            self.adapters = request.name
            return Result()
        assert request.logits
        if not isinstance(request, GenerateRequest):
            return Result(logits=request.logits, state=self._exported(entry))
        sampler = self._sampler(request)
        token = sampler.chain.sample(request.logits.values, sampler.mask())
        return Result(samples=[sampler.take(token, request.logits.values)])

    def _exported(self, entry: Entry) -> bytearray | None:
        wanted = isinstance(entry.request, EvaluateRequest) and entry.request.exports_state
        return self._context.export_state(entry.seq) if wanted else None
