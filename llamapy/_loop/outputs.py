"""The caller's side of a request: it takes each step's result, and makes what the caller reads."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._reply.calls import ToolCall
from .._reply.parser import ReplyParser
from .._reply.spec import ReplySpec
from .._safe import process
from .._safe.sampler import logprobs_of
from .._safe.tokenizer.vocab import VocabHandle
from .._util.errors import ClosedError, GrammarError
from .commands import Command
from .outbox import Outbox
from .requests import GenerateRequest, Logits, LoopRequest, ScoreRequest
from .results import Chunk, Completion, FinishReason, Logprob, Timings, Usage
from .step import Result, Sample


class Output:
    """The loop's thread fills it and finishes it. The caller waits on `outbox`."""

    def __init__(self) -> None:
        self.outbox = Outbox()
        self.on_finish: Callable[[None], None] | None = None
        self.cancelled = False  # this and the next are set by other threads
        self.replica = 0  # the number of the loop that it was given to
        self.done = False
        self.error: BaseException | None = None

    def finish(self, error: BaseException | None = None) -> None:
        self.error = error
        self.done = True
        self.outbox.put(None)
        if self.on_finish:
            self.on_finish(None)

    def wait(self, on_item: Callable[[float], None] | None = None) -> None:
        """Wait until it is finished, and pass on what comes to the outbox meanwhile."""
        while (item := self.outbox.take()) is not None:
            if on_item:
                on_item(item)

    async def await_end(self, on_item: Callable[[float], None] | None = None) -> None:
        while (item := await self.outbox.atake()) is not None:
            if on_item:
                on_item(item)

    def raise_failure(self, owner: str = "context") -> None:
        if isinstance(self.error, ClosedError):
            process.raise_closed(owner)
        if self.error:
            raise self.error


class CommandOutput(Output):
    """Lets a caller wait for a command."""

    def __init__(self, command: Command) -> None:
        super().__init__()
        self.command = command


class RequestOutput(Output, ABC):
    """Takes a request's results, step by step."""

    def __init__(self, request: LoopRequest) -> None:
        super().__init__()
        self.request = request

    @property
    def is_ahead(self) -> bool:
        """Whether it has made all that its reader has asked for so far."""
        return False

    @property
    def is_over(self) -> bool:
        """Whether its caller may have gone on, even if the loop has yet to finish it."""
        return self.done or self.cancelled

    def start(self, n_cached: int) -> None:
        """Note that the request has left the queue, with that many of its tokens in the cache."""

    @abstractmethod
    def add(self, result: Result) -> bool:
        """Take one step's result, and return whether the request has ended."""

    def cut_short(self) -> bool:
        """End early, for lack of room, and return whether what has been made so far is an answer."""
        return False


class EvaluationOutput(RequestOutput):
    logits: Logits
    state: bytearray | None = None

    def add(self, result: Result) -> bool:
        if result.logits:
            self.logits, self.state = result.logits, result.state
        return result.logits is not None


class ScoreOutput(RequestOutput):
    def __init__(self, request: ScoreRequest) -> None:
        super().__init__(request)
        self.logprobs: list[Logprob] = []
        self._n_targets = len(request.targets)
        if not request.targets:
            self.finish()

    def add(self, result: Result) -> bool:
        self.logprobs += result.scores
        return len(self.logprobs) == self._n_targets


class OptionOutput(RequestOutput):
    """Adds log-probabilities to `totals`: those of each of `firsts` after an evaluation, or a score's sum."""

    def __init__(self, request: LoopRequest, totals: NDArray[np.float64], firsts: Sequence[int] = ()) -> None:
        super().__init__(request)
        self.n_cached = 0
        self._totals, self._firsts = totals, list(firsts)
        self._n_left = len(request.targets) if isinstance(request, ScoreRequest) else 1

    def start(self, n_cached: int) -> None:
        self.n_cached = n_cached

    def add(self, result: Result) -> bool:
        if result.logits:
            self._totals += logprobs_of(self._firsts, result.logits.values)
            return True
        self._totals += sum(each.logprob for each in result.scores)
        self._n_left -= len(result.scores)
        return not self._n_left


class GenerationOutput(RequestOutput):
    """Turns tokens into chunks. With `streaming`, each goes to the outbox.

    If the request has a guide, its tokens end with those that the guide forces the reply to open with. The
    output is done from the start if those are the whole reply.
    """

    def __init__(
        self,
        request: GenerateRequest,
        spec: ReplySpec,
        vocab: VocabHandle,
        streaming: bool,
        n_dropped: int = 0,
    ) -> None:
        super().__init__(request)
        self._spec, self._vocab, self._streaming = spec, vocab, streaming
        guide = request.guide
        opening = guide.opening if guide else []
        self._parser = guide.parser if guide else ReplyParser(spec.syntax)
        self._has_logprobs = request.sampling.n_logprobs is not None
        self._chunks: list[Chunk] = []
        self._n_prompt = len(request.tokens) - len(opening)
        self._n_dropped = n_dropped
        self._n_cached = self._n_drafted = self._n_accepted = 0
        self._made_at = time.perf_counter()
        self._started_at: float | None = None
        self._first_token_at: float | None = None
        self._ended_at: float | None = None
        self._stop_token: int | None = None
        self.is_paced, self.n_asked = request.is_paced, 1  # the chunks that its reader has asked for, if so
        self._n_wanted: int | None = None  # how many chunks there were when the reader stopped

        self._tokens_left = len(opening) + request.max_tokens
        first = Sample(opening, None, guide.complete, self._parser.take()) if guide else Sample([])
        if (opening or first.ends_reply or not self._tokens_left) and self._add_sample(first):
            self.finish()

    def finish(self, error: BaseException | None = None) -> None:
        self._parser.close()
        super().finish(error)

    @property
    def has_started(self) -> bool:
        return self._started_at is not None

    @property
    def is_over(self) -> bool:
        return super().is_over or self._ended_at is not None

    @property
    def is_ahead(self) -> bool:
        return len(self._chunks) >= self.n_asked

    def start(self, n_cached: int) -> None:
        self._n_cached = min(n_cached, self._n_prompt)
        self._started_at = time.perf_counter()

    def add(self, result: Result) -> bool:
        if result.samples and self._first_token_at is None:
            self._first_token_at = time.perf_counter()
        self._n_drafted += result.n_drafted
        self._n_accepted += result.n_accepted
        for sample in result.samples:
            tokens, logprob, ends_reply, fragment, _ = sample
            is_usual = len(tokens) == 1 and self._tokens_left > 1 and not ends_reply and not fragment
            text = self._parser.plain(self._vocab.piece(tokens[0]), tokens[0]) if is_usual else None
            if text is not None:
                self._tokens_left -= 1
                self._put(Chunk(text, tokens, "", [logprob] if logprob else None, [], None, []))
            elif self._add_sample(sample):
                return True
        return False

    def cut_short(self) -> bool:
        self._tokens_left = 0
        return self._first_token_at is not None and self._add_sample(Sample([]))

    def _add_sample(self, sample: Sample) -> bool:
        """Make a chunk, and return whether it is the last."""
        tokens, logprob, has_stopped, fragment, self._stop_token = sample
        self._tokens_left -= len(tokens)
        if fragment is None:
            for token in tokens:
                self._parser.feed(self._vocab.piece(token), token)
            has_stopped = has_stopped or self._parser.stopped
        text, reasoning, deltas = fragment or ("", "", [])
        reason, calls = self._end(has_stopped) if has_stopped or not self._tokens_left else (None, [])
        if fragment is None or reason:
            more = self._parser.take()
            text, reasoning, deltas = text + more.text, reasoning + more.reasoning, deltas + more.deltas
        logprobs = None
        if self._has_logprobs:
            logprobs = [logprob] if logprob else []
        self._put(Chunk(text, tokens, reasoning, logprobs, calls, reason, deltas))
        return reason is not None

    def _end(self, has_stopped: bool) -> tuple[FinishReason, list[ToolCall]]:
        calls = self._parser.finish(is_cut=not has_stopped)
        self._ended_at = time.perf_counter()  # before the reader can see the last chunk
        if not (has_stopped or self._parser.stopped):  # the last bytes can complete a stop string
            return "length", calls
        return "tool_calls" if calls else "stop", calls

    def _put(self, chunk: Chunk) -> None:
        self._chunks.append(chunk)
        if self._streaming:
            self.outbox.put(chunk)

    def stop(self) -> None:
        """Leave whatever is still to come out of `so_far`. The reader's thread calls this."""
        if self._n_wanted is None:
            self._n_wanted = len(self._chunks)
            self._ended_at = self._ended_at or time.perf_counter()

    def so_far(self) -> Completion[Any]:
        """Return what has been made, on any thread and at any time. It is not parsed."""
        chunks = self._chunks[: self._n_wanted]
        tokens = [token for chunk in chunks for token in chunk.tokens]
        logprobs = [logprob for chunk in chunks for logprob in chunk.logprobs or ()]
        return Completion(
            text="".join(chunk.text for chunk in chunks),
            tokens=tokens,
            finish_reason=(chunks[-1].finish_reason if chunks else None) or "cancelled",
            usage=Usage(
                self._n_prompt,
                self._n_cached,
                len(tokens),
                self._n_drafted,
                self._n_accepted,
                self._n_dropped,
            ),
            timings=self._timings(),
            logprobs=logprobs if self._has_logprobs else None,
            parsed=None,
            tool_calls=chunks[-1].tool_calls if chunks else [],
            reasoning="".join(chunk.reasoning for chunk in chunks) or None,
            stop_string=self._parser.stop_string if chunks and chunks[-1].finish_reason else None,
            stop_token=self._stop_token if chunks and chunks[-1].finish_reason else None,
        )

    def _timings(self) -> Timings:
        ended = self._ended_at or time.perf_counter()
        first_token = min(self._first_token_at or ended, ended)
        started = min(self._started_at or first_token, first_token)
        return Timings(started - self._made_at, first_token - started, ended - first_token)

    def check_calls(self, calls: list[ToolCall]) -> None:
        """Raise `GrammarError` for a call that its tool refuses. That can be slow, so readers do it."""
        try:
            self._spec.check_calls(calls)
        except ValueError as cause:
            error = GrammarError(str(cause))
            error.completion = replace(self.so_far(), tool_calls=[])
            raise error from None

    def parsed(self, completion: Completion[Any]) -> Completion[Any]:
        """Add the value of a reply to a schema. Users' validators run here, so not on the loop's thread.

        Raises `GrammarError`.
        """
        self.check_calls(completion.tool_calls)
        schema = self._spec.schema
        if not schema or completion.finish_reason != "stop" or self._parser.stopped:
            return completion
        prefill = self._spec.guidance.prefill if self._spec.guidance else ""
        try:
            return replace(completion, parsed=schema.parse(prefill + completion.text))
        except (ValueError, RecursionError) as cause:
            error = GrammarError(f"the reply {completion.text!r} is refused by its schema: {cause}")
            error.completion = completion
            raise error from cause

    def completion(self) -> Completion[Any]:
        """Return the reply of a finished request. Raises what the request failed with."""
        self.raise_failure()
        return self.parsed(self.so_far())
