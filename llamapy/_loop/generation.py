"""The way of each token, from sampled logits to a chunk of text."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from .._errors import Error, GrammarError
from .._safe.batch import Run
from .._safe.context import ContextHandle
from .._safe.sampler import NO_TOKEN, SamplerHandle
from .._safe.vocab import VocabHandle
from .._text.reply import ReplyParser, Syntax
from .cache import Slot
from .jobs import Job, Logits
from .results import Chunk, Completion, FinishReason, Logprob, Timings, Usage, log_softmax

if TYPE_CHECKING:
    from .constraint import Constraint


@dataclass(frozen=True)
class Request:
    """A checked request. With `keep`, a full context drops old tokens, but not that many leading ones."""

    prompt: list[int]
    max_tokens: int
    sampler: SamplerHandle
    syntax: Syntax
    constraint: Constraint | None = None
    parse: Callable[[str], Any] | None = None
    logprobs: int | None = None
    cache_prompt: bool = True
    keep: int | None = None


class Generation(Job):
    """With `streaming`, each chunk goes to the outbox. `logits`, if known, are those after the prompt."""

    def __init__(self, request: Request, vocab: VocabHandle, streaming: bool, logits: Logits | None = None):
        super().__init__(request.prompt.copy())
        self.keeps_cache = request.cache_prompt
        self.chunks: list[Chunk] = []
        self._request, self._vocab, self._streaming = request, vocab, streaming
        self._logits = logits if request.cache_prompt else None
        self._parser = ReplyParser(request.syntax)
        self._unsent: list[int] = []
        self._count = self._cached = 0
        self._was_placed = False
        self._times = [time.perf_counter()]  # made, begun, first sampled, finished
        request.sampler.accept(request.prompt)

    def begin(self, context: ContextHandle) -> None:
        if len(self._times) > 1:
            return
        self._times.append(time.perf_counter())
        logits, self._logits = self._logits, None
        self._extend(context, [], None)
        if logits and logits.adapted == context.adapted and not self.done and not self._count:
            self._cached = len(self._request.prompt)  # true unless the reply goes on, and is placed
            token = self._request.sampler.sample(logits.values, self._mask())
            self._sampled(context, token, logits.values)

    def reusable(self) -> int:
        return len(self.tokens) - 1 if self.keeps_cache else 0

    def growth(self) -> int:
        return self._request.max_tokens - self._count

    def steps_ahead(self, context: ContextHandle) -> int:
        request = self._request
        if not self.generating or request.constraint or request.syntax.stops or request.logprobs is not None:
            return 1
        return max(1, min(self.growth(), context.max_length - len(self.tokens)))

    def placed(self, context: ContextHandle, slot: Slot) -> None:
        if not self._was_placed:
            self._was_placed = True
            self._cached = min(len(slot.tokens), len(self._request.prompt))
            if not self.generating:
                self._times[1] = time.perf_counter()

    def run(self, seq: int, start: int, end: int) -> Run:
        if end < len(self.tokens):
            return Run(seq, start, self.tokens[start:end])
        return Run(seq, start, self.tokens[start:], 1, self._request.sampler, self._mask())

    def _mask(self) -> bytes | None:
        constraint = self._request.constraint
        return constraint.mask() if constraint else None

    def advance(self, context: ContextHandle, run: Run, row: int, sampled: list[int]) -> None:
        for token in sampled if run.n_outputs else ():
            self._sampled(context, token, None if self._request.logprobs is None else context.logits(row))

    def _sampled(self, context: ContextHandle, token: int, logits: NDArray[np.float32] | None) -> None:
        if not self.generating:
            self.generating = True
            self._times.append(time.perf_counter())
        if token == NO_TOKEN:
            raise Error("no token can be chosen: the logits are not numbers, or every token is forbidden")
        if token in self._vocab.eog:
            self._send("stop", None)
            return
        if constraint := self._request.constraint:
            constraint.accept(token)
        top = self._request.logprobs
        self._extend(
            context, [token], None if logits is None or top is None else _logprob(token, logits, top)
        )

    def _extend(self, context: ContextHandle, tokens: list[int], logprob: Logprob | None) -> None:
        """Add a sampled token, if any, and those that the constraint forces after it."""
        request, constraint = self._request, self._request.constraint
        if constraint and request.logprobs is None:  # a forced token has no logits of its own
            forced = constraint.forced()
            request.sampler.accept(forced)
            tokens += forced
        room = request.max_tokens - self._count
        if request.keep is None:
            room = min(room, context.max_length - len(self.tokens))
        whole = len(tokens) <= room
        del tokens[room:]
        self.tokens += tokens
        self._unsent += tokens
        self._count += len(tokens)
        for token in tokens:
            piece = self._vocab.piece(token)
            if token not in self._vocab.control or request.syntax.needs(piece.decode(errors="replace")):
                self._parser.feed(piece)

        if self._parser.stopped or (constraint and whole and constraint.complete):
            self._send("stop", logprob)
        elif len(tokens) == room:
            self._send("length", logprob)
        elif tokens:
            self._send(None, logprob)
        if request.keep is not None and len(self.tokens) > context.max_length:
            # A new list tells the scheduler that the slot no longer matches.
            tail = max(1, (context.max_length - request.keep) // 2)
            self.tokens = self.tokens[: request.keep] + self.tokens[-tail:]

    def _send(self, reason: FinishReason | None, logprob: Logprob | None) -> None:
        calls = self._parser.finish() if reason else []
        if reason == "length" and self._parser.stopped:
            reason = "stop"
        if calls and reason == "stop":
            reason = "tool_calls"
        text, reasoning = self._parser.take()
        logprobs = None if self._request.logprobs is None else [logprob] if logprob else []
        self.chunks.append(chunk := Chunk(text, self._unsent, reasoning, logprobs, calls, reason))
        self._unsent = []
        if self._streaming:
            self.outbox.put(chunk)
        if reason:
            self._times += [time.perf_counter()] * (4 - len(self._times))
            self.finish()

    def finish(self, error: BaseException | None = None) -> None:
        self._request.sampler.close()  # it holds the weights
        super().finish(error)

    def completion(self) -> Completion:
        """Join the chunks of a finished reply, on the caller's thread. Raises `GrammarError`."""
        request, chunks, last = self._request, self.chunks, self.chunks[-1]
        assert last.finish_reason
        text, (made, begun, first, end) = "".join(chunk.text for chunk in chunks), self._times
        parsed = None
        if request.parse and last.finish_reason == "stop":
            try:
                parsed = request.parse(text)
            except (ValueError, RecursionError) as error:
                raise GrammarError(f"the reply {text!r} fits the schema, but is refused: {error}") from error
        return Completion(
            text=text,
            tokens=[token for chunk in chunks for token in chunk.tokens],
            finish_reason=last.finish_reason,
            usage=Usage(len(request.prompt), self._cached, self._count),
            timings=Timings(begun - made, first - begun, end - first),
            logprobs=None if request.logprobs is None else [p for c in chunks for p in c.logprobs or ()],
            parsed=parsed,
            tool_calls=last.tool_calls,
            reasoning="".join(chunk.reasoning for chunk in chunks) or None,
        )


def _logprob(token: int, logits: NDArray[np.float32], count: int) -> Logprob:
    logprobs, count = log_softmax(logits), min(count, len(logits))
    best = np.argpartition(logprobs, -count)[-count:].tolist() if count else []
    top = {each: float(logprobs[each]) for each in sorted(best, key=lambda each: (-logprobs[each], each))}
    return Logprob(token, float(logprobs[token]), top)
