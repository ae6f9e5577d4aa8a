"""Executes steps on a context. Nothing else evaluates on it, edits its cache or samples from it.

A step goes through `prepare`, `launch`, `make_masks`, `sample` and `read`. A GPU computes from `launch` until
`sample`, and the host is free meanwhile.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from .._grammar.constraint import prepare_masks
from .._loading.step_cost import StepCost
from .._safe.adapter import AdapterHandle
from .._safe.batch import NO_WATCH, BatchedContext, DraftWatch, Segment
from .._safe.hooks import Hooks
from .._safe.spans import Span
from .._safe.threads import turns
from .._safe.tokenizer.vocab import VocabHandle
from .cache.editor import apply_edits, window_starts
from .cache.edits import Edit
from .decode_state import DecodeState
from .requests import EvaluateRequest, GenerateRequest, Logits, LoopRequest, ScoreRequest
from .sampling import RequestSampler, scored
from .speculation.drafter import Drafter
from .speculation.lengths import DraftRule
from .step import BatchResult, BatchStep, EditResult, Entry, Limits, Mishap, Result

_WORTH_SHARING = 4  # masks, and threads to make them on. Fewer are done before other threads have woken.
BURST_SECONDS = 0.05  # so that a stream still shows new text 20 times a second


def burst_seconds(n_streams: int) -> float:
    """Say how long tokens may wait for their readers. Each stream adds to the cost of handing them over."""
    return BURST_SECONDS if n_streams == 1 else 2 * BURST_SECONDS


@dataclass(slots=True)
class Batch:
    """A step on its way through the runner. It has a segment for each of `parts`, until it fails."""

    outcome: BatchResult
    parts: list[DecodeState | Entry] = field(default_factory=list)
    segments: list[Segment] = field(default_factory=list)
    n_steps: int = 1
    watch: DraftWatch = NO_WATCH
    masks: dict[int, bytes] = field(default_factory=dict)
    sampled: list[list[int]] = field(default_factory=list)

    def fail(self, error: BaseException | None, mishap: Mishap = Mishap.INTERRUPTED) -> None:
        """Fail the batch's requests, or have them scheduled again if `error` is None."""
        results = self.outcome.results
        for part in self.parts:
            if error:
                results[part.request] = Result(error=error)
            else:
                del results[part.request]
        self.outcome.mishap, self.parts = mishap, []


class Runner:
    """Runs one step at a time.

    A request's own failure is in its result. Whatever a method raises concerns the whole context.
    """

    def __init__(
        self,
        owner: BatchedContext,
        limits: Limits,
        vocab: VocabHandle,
        hooks: Hooks | None,
        drafter: Drafter | None,
        step_cost: StepCost,
    ) -> None:
        self.adapters = ""  # names the adapters in effect, and their scales
        self._scales: Mapping[AdapterHandle, float] = {}
        self._vocab, self._hooks, self._own_drafter = vocab, hooks, drafter
        self._step_cost = step_cost
        self._samplers: dict[LoopRequest, RequestSampler] = {}
        self.move_to(owner, limits)

    def move_to(self, owner: BatchedContext, limits: Limits, order: Sequence[int] | None = None) -> None:
        """Go on with the context that the sequences have been moved to. `order` has their old ids."""
        self._context, self._batch, self.limits = owner.handle, owner.batch, limits
        self._drafter = self._own_drafter if limits.may_draft else None
        self._rule = DraftRule(self._drafter, limits, self._step_cost) if self._drafter else None
        if self._drafter and order is not None:
            self._drafter.renumber(order)
        if self._scales:
            self._context.set_adapters(self._scales)

    def set_adapters(self, scales: Mapping[AdapterHandle, float], name: str) -> None:
        self._context.set_adapters(scales)
        self.adapters, self._scales = name, scales

    def drop_adapters(self) -> None:
        self._scales = {}

    def edit(self, edits: list[Edit]) -> EditResult:
        result = apply_edits(self._context, edits)
        if self._drafter:
            self._drafter.follow(edits, result.emptied)
        return result

    def prepare(self, step: BatchStep, n_threads: int) -> Batch:
        """Answer the entries that need no batch, and add drafts to the rest."""
        batch = Batch(BatchResult())
        if self._drafter:
            self._drafter.follow((), ())  # the cache may have moved
        self._context.set_threads(n_threads)
        for entry in step.entries:
            result = batch.outcome.results[entry.request] = Result()
            try:
                if not entry.tokens:
                    self._answer_without_batch(entry, result)
                elif entry.encoded:
                    self._evaluate_span(entry, batch.outcome)
                elif entry.is_last and isinstance(entry.request, GenerateRequest):
                    batch.parts.append(DecodeState(entry, self._sampler(entry.request), step.max_steps - 1))
                else:
                    batch.parts.append(entry)
            except Exception as error:
                result.error = error
        if not self._context.kv_unified:  # the engine computes together only neighbours that come in order
            batch.parts.sort(key=lambda part: part.seq)
        decoding = [part for part in batch.parts if isinstance(part, DecodeState)]
        if step.max_steps > 1 and len(decoding) == len(batch.parts) > 0:
            has_drafts = self._rule and self._rule.fill(decoding)
            if not (has_drafts or self._hooks):
                self._plan_burst(batch, decoding, step.max_steps)
        batch.segments = list(map(_segment, batch.parts))
        return batch

    def _plan_burst(self, batch: Batch, decoding: list[DecodeState], max_steps: int) -> None:
        """Let the shim go on by itself for as long as no guide, processor or drafter needs Python."""
        batch.n_steps = min(max_steps, *(part.sampler.steps_without_python() for part in decoding))
        if self._drafter and self._rule and batch.n_steps > 1:
            batch.n_steps = min(batch.n_steps, *map(self._drafter.patience, decoding))
            batch.watch = self._rule.watch(len(decoding))

    @contextmanager
    def launch(self, batch: Batch) -> Iterator[None]:
        """Start the device on the batch. The block has the device's turn, and must end with `sample`."""
        with self._context.turn, turns.computing:
            try:
                if batch.parts and not self._batch.launch(batch.segments):
                    batch.fail(None)
            except Exception as error:
                batch.fail(error)
            yield

    def make_masks(self, batch: Batch) -> None:
        """Work out which tokens each constrained request may sample next."""
        guides = {
            index: part.request.guide
            for index, part in enumerate(batch.parts)
            if isinstance(part, DecodeState) and part.request.guide and part.sampler.samples_in_shim
        }
        if len(guides) >= _WORTH_SHARING and self._context.n_threads >= _WORTH_SHARING:
            prepare_masks([guide.constraint for guide in guides.values() if guide.constraint])
        for index, guide in guides.items():
            try:
                if mask := guide.mask():
                    batch.masks[index] = mask
            except Exception as error:
                batch.outcome.results[batch.parts[index].request].error = error

    def sample(self, batch: Batch) -> None:
        """Wait for the device, and sample. If no request needs Python, the shim goes on in a burst."""
        try:
            if batch.parts:
                batch.sampled = self._batch.sample(
                    batch.masks, batch.n_steps, burst_seconds(len(batch.parts)), batch.watch
                )
        except BaseException as error:
            batch.fail(error)
        if self._hooks and (failure := self._hooks.take_failure()):
            batch.fail(failure, batch.outcome.mishap or Mishap.HOOK_FAILED)
        if batch.parts and self._batch.has_nan:
            self._keep_samples_before_nan(batch)

    def _keep_samples_before_nan(self, batch: Batch) -> None:
        """Keep what a burst had sampled before its last step. Nothing of that step can be trusted."""
        for part, sampled in zip(batch.parts, batch.sampled, strict=True):
            result = batch.outcome.results[part.request]
            try:
                if isinstance(part, DecodeState) and len(sampled) > 1:
                    part.sampler.take(sampled[:-1], result.samples)
            except Exception as error:
                result.error = error
        batch.outcome.mishap, batch.parts = Mishap.NAN, []

    def read(self, batch: Batch) -> BatchResult:
        """Collect each request's tokens, logits or scores. Users' `logits_processor`s run here."""
        end = 0
        for index, part in enumerate(batch.parts):
            result, sampled = batch.outcome.results[part.request], batch.sampled[index]
            end += len(batch.segments[index].tokens)
            result.cached = batch.segments[index].tokens
            try:
                if isinstance(part, DecodeState) and not result.error:
                    # The last step of a burst had one token for each part.
                    row = index if len(sampled) > 1 else end - 1 - len(part.draft)
                    result.n_drafted = len(part.draft)
                    part.read(self._batch, row, sampled, result)
                elif isinstance(part, Entry) and part.n_logits:
                    self._read_logits(part, end - 1, result)
            except Exception as error:
                result.error = error
        if self._drafter and batch.parts:
            self._drafter.observe(
                batch.segments, [batch.outcome.results[part.request].cached for part in batch.parts]
            )
        batch.outcome.window_starts = window_starts(self._context)
        return batch.outcome

    def finish(self, request: LoopRequest) -> None:
        if sampler := self._samplers.pop(request, None):
            sampler.chain.close()  # it holds the weights
        if self._own_drafter:
            self._own_drafter.finish(request)

    def _evaluate_span(self, entry: Entry, outcome: BatchResult) -> None:
        """Evaluate an image or a sound. It has a step to itself, and nothing to overlap with."""
        span, result = entry.tokens[0], outcome.results[entry.request]
        assert entry.encoded and isinstance(span, Span)
        outcome.mishap = Mishap.INTERRUPTED  # unless the engine gets through it
        is_whole = self._batch.run_span(entry.seq, entry.position, entry.encoded, span.shape.is_causal)
        failure = self._hooks and self._hooks.take_failure()
        if not is_whole:
            del outcome.results[entry.request]
        elif failure:
            outcome.mishap, result.error = Mishap.HOOK_FAILED, failure
        elif self._batch.has_nan:
            outcome.mishap = Mishap.NAN
        else:
            outcome.mishap, result.cached = None, entry.tokens
            if entry.n_logits and isinstance(entry.request, GenerateRequest):
                sampler = self._sampler(entry.request)
                sampler.take([sampler.choose(self._batch.logits(0))], result.samples)
            elif entry.n_logits:
                self._read_logits(entry, 0, result)

    def _sampler(self, request: GenerateRequest) -> RequestSampler:
        if request not in self._samplers:
            self._samplers[request] = RequestSampler(request, self._vocab)
            if self._own_drafter:
                self._own_drafter.start(self._samplers[request])
        return self._samplers[request]

    def _read_logits(self, entry: Entry, row: int, result: Result) -> None:
        """Collect the logits that an entry asked for. Its last token was number `row` of the batch."""
        request = entry.request
        if isinstance(request, ScoreRequest):
            end = entry.start + len(entry.tokens) - request.first_scored
            rows = enumerate(request.targets[end - entry.n_logits : end], row + 1 - entry.n_logits)
            result.scores = [
                scored([target], self._batch.logits(index), request.n_top)[0] for index, target in rows
            ]
        else:
            result.logits, result.state = (
                Logits(self._batch.logits(row), self.adapters),
                self._exported(entry),
            )

    def _answer_without_batch(self, entry: Entry, result: Result) -> None:
        request = entry.request
        if isinstance(request, GenerateRequest):
            assert request.logits
            sampler = self._sampler(request)
            sampler.take([sampler.choose(request.logits.values)], result.samples)
        else:
            result.logits, result.state = request.logits, self._exported(entry)

    def _exported(self, entry: Entry) -> bytearray | None:
        wanted = isinstance(entry.request, EvaluateRequest) and entry.request.exports_state
        return self._context.export_state(entry.seq) if wanted else None


def _segment(part: DecodeState | Entry) -> Segment:
    if isinstance(part, DecodeState):
        return part.segment()
    # Logits that nobody reads still show a NaN, in the step that brings it, before it is shared or stored.
    return Segment(part.seq, part.position, part.tokens, max(1, part.n_logits))
