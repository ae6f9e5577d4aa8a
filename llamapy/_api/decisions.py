"""Answers typed questions about inputs, with a probability for each option."""

from __future__ import annotations

import itertools
import numbers
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

import cachetools
import numpy as np

from .._loop.outputs import OptionOutput, RequestOutput, ScoreOutput
from .._loop.replicas.router import Requests
from .._loop.requests import Branch, EvaluateRequest, ScoreRequest
from .._loop.results import Usage
from .._prompt.decisions.chat_readout import ChatReadout
from .._prompt.decisions.inputs import subject_of
from .._prompt.decisions.questions import Question, Questions, by_name
from .._prompt.decisions.readout import Odds, Probe, Readout, Scores
from .._prompt.decisions.trained_readout import TrainedReadout, decision_settings
from .._prompt.encoder import Encoder
from . import many

_REMEMBERED = 2**19  # tokens of the baselines whose scores a context keeps


@dataclass(frozen=True)
class Answer:
    """The likeliest option, as `value`, and every option's probability, in the question's order.

    `mean` is a scale's expected level: the levels are their own numbers, or else 0, 1, 2 and so on.
    `logprobs` are the model's own for the options, before any correction.
    """

    value: Any
    probability: float
    probabilities: dict[Any, float]
    mean: float | None = None
    logprobs: dict[Any, float] | None = field(default=None, repr=False)

    def __bool__(self) -> bool:
        return bool(self.value)


class Decision(dict[str, Answer]):
    """The answer to each question, by its name. `usage` counts the input once."""

    usage: Usage

    @property
    def labels(self) -> dict[str, Any]:
        """Each answer's `value`, as for a row of a table."""
        return {name: answer.value for name, answer in self.items()}


def _answer(question: Question, odds: Odds) -> Answer:
    options, best, mean = question.options, int(odds.probabilities.argmax()), None
    if question.ordered:
        are_numbers = all(isinstance(each, numbers.Real) for each in options)
        mean = float(odds.probabilities @ np.array(options if are_numbers else range(len(options)), float))
    probabilities = dict(zip(options, odds.probabilities.tolist(), strict=True))
    logprobs = None if odds.logprobs is None else dict(zip(options, odds.logprobs.tolist(), strict=True))
    return Answer(options[best], probabilities[options[best]], probabilities, mean, logprobs)


class _Scoring:
    """Makes the requests for some probes, and collects their scores. All go to one replica."""

    def __init__(self, loop: Requests, probes: Iterable[Probe], is_worth_storing: bool) -> None:
        self.loop, self.adapters = loop.together(), loop.adapters
        self.scores: list[Scores] = []
        self._n_tokens = 0
        self._first: OptionOutput | None = None
        self._probes, self._is_worth_storing = probes, is_worth_storing

    def outputs(self) -> Iterator[OptionOutput]:
        """One request scores the first token of all a probe's endings, and another the rest of each."""
        for tokens, endings, n_shared in self._probes:
            scores, branch = np.zeros(len(endings)), Branch(n_shared, self._is_worth_storing)
            self._n_tokens += len(tokens) - (n_shared if self.scores else 0)
            self.scores.append(scores)
            output = OptionOutput(
                EvaluateRequest(tokens=tokens, branch=branch), scores, [e[0] for e in endings]
            )
            self._first = self._first or output
            yield output
            for number, ending in enumerate(endings):
                if len(ending) > 1:
                    rest = ScoreRequest(tokens=tokens + ending[:-1], targets=ending[1:], branch=branch)
                    yield OptionOutput(rest, scores[number : number + 1])

    @property
    def usage(self) -> Usage:
        return Usage(self._n_tokens, self._first.n_cached if self._first else 0, 0)

    def run(self) -> None:
        with closing(many.in_order(self.loop, self.outputs(), lambda output: output)) as outputs:
            for output in outputs:
                _raise_failure(output)

    async def arun(self) -> None:
        import asyncio

        outputs, count = self.outputs(), 4 * self.loop.n_places
        while some := await asyncio.to_thread(list, itertools.islice(outputs, count)):
            try:
                for output in some:
                    self.loop.submit(output)
                for output in some:
                    await output.await_end()
                    output.raise_failure()
            finally:
                for output in some:
                    self.loop.cancel(output)


def _raise_failure(output: RequestOutput | Exception) -> None:
    if isinstance(output, Exception):
        raise output
    output.raise_failure()


@dataclass
class _Row:
    """An input of `decide_many`, with `n_left` requests on their way."""

    index: int
    given: object
    scoring: _Scoring | None = None
    n_left: int = 0
    error: Exception | None = None

    def take(self, output: RequestOutput | Exception) -> None:
        self.n_left -= 1
        try:
            _raise_failure(output)
        except Exception as error:
            self.error = self.error or error


class Decider:
    """A context's means to decide. It remembers the scores of the baselines, which need no input."""

    def __init__(self, loop: Requests, encoder: Encoder, metadata: Mapping[str, str]) -> None:
        self.loop, self._encoder, self._metadata = loop, encoder, metadata
        self._lock = threading.Lock()
        self._known = cachetools.LRUCache[Any, tuple[Scores, int]](
            _REMEMBERED, getsizeof=lambda each: each[1]
        )

    def asking(self, given: Questions) -> Asking:
        self.loop.check_open()
        questions, limit = by_name(given), self.loop.max_length
        if decision_settings(self._metadata):
            return Asking(self, questions, TrainedReadout(self._encoder, self._metadata, questions, limit))
        return Asking(self, questions, ChatReadout(self._encoder, list(questions.values()), limit))

    def recall(self, adapters: str, probe: Probe) -> Scores | None:
        with self._lock:
            return self._known.get(_key(adapters, probe), (None,))[0]

    def remember(self, adapters: str, probe: Probe, scores: Scores) -> None:
        if len(probe.tokens) <= _REMEMBERED:
            with self._lock:
                self._known[_key(adapters, probe)] = scores, len(probe.tokens)


def _key(adapters: str, probe: Probe) -> object:
    return adapters, tuple(probe.tokens), tuple(map(tuple, probe.endings))


class Asking:
    """Some questions, ready for any inputs. Work during which the adapters have changed is done again."""

    def __init__(self, decider: Decider, questions: dict[str, Question], readout: Readout) -> None:
        self._decider, self._loop = decider, decider.loop
        self._questions, self._readout = questions, readout
        self._baselines: list[Scores] = []
        self._adapters: str | None = None  # under which those were scored

    def _scoring(self, given: object, is_worth_storing: bool) -> _Scoring:
        return _Scoring(self._loop, self._readout.probes(subject_of(given)), is_worth_storing)

    def _baseline_work(self) -> Iterator[_Scoring]:
        """Yield what must be run before the baselines are known."""
        while (adapters := self._loop.adapters) != self._adapters:
            known = [(probe, self._decider.recall(adapters, probe)) for probe in self._readout.baselines]
            lacking = [probe for probe, scores in known if scores is None]
            yield (scoring := _Scoring(self._loop, lacking, is_worth_storing=False))
            if self._loop.adapters == adapters:
                for probe, scores in zip(lacking, scoring.scores, strict=True):
                    self._decider.remember(adapters, probe, scores)
                new = iter(scoring.scores)
                self._baselines = [next(new) if scores is None else scores for _, scores in known]
                self._adapters = adapters

    def _is_current(self, scoring: _Scoring) -> bool:
        return scoring.adapters == self._adapters == self._loop.adapters

    def _decision(self, scoring: _Scoring) -> Decision:
        odds = self._readout.odds(scoring.scores, self._baselines)
        decision = Decision(zip(self._questions, map(_answer, self._questions.values(), odds), strict=True))
        decision.usage = scoring.usage
        return decision

    def decide(self, given: object, is_worth_storing: bool = True) -> Decision:
        while True:
            scoring = self._scoring(given, is_worth_storing)
            for work in itertools.chain(self._baseline_work(), [scoring]):
                work.run()
            if self._is_current(scoring):
                return self._decision(scoring)

    async def adecide(self, given: object) -> Decision:
        import asyncio

        while True:
            scoring = await asyncio.to_thread(self._scoring, given, True)
            for work in itertools.chain(self._baseline_work(), [scoring]):
                await work.arun()
            if self._is_current(scoring):
                return await asyncio.to_thread(self._decision, scoring)

    def decide_many(
        self, inputs: Iterator[object], return_exceptions: bool
    ) -> Generator[Decision | Exception, None, None]:
        """Decide for each input. Their tokens are not stored, so that they push no conversation out."""
        rows: deque[_Row] = deque()

        def requests() -> Iterator[tuple[Requests, RequestOutput]]:
            for index, given in enumerate(inputs):
                rows.append(row := _Row(index, given))
                try:
                    row.scoring = scoring = self._scoring(given, is_worth_storing=False)
                    for output in scoring.outputs():
                        row.n_left += 1
                        yield scoring.loop, output
                except Exception as error:
                    row.error = error
                yield self._loop, ScoreOutput(ScoreRequest(tokens=[], targets=[]))  # it marks the row's end
                if row.error and not return_exceptions:
                    return

        for work in self._baseline_work():
            work.run()
        ordered = many.in_order(self._loop, requests(), itemgetter(1), True, taker_of=itemgetter(0))
        with closing(ordered):
            for output in ordered:
                if rows[0].n_left:
                    rows[0].take(output)
                    continue
                result = self._result(rows.popleft())
                if isinstance(result, Exception) and not return_exceptions:
                    raise result
                yield result

    def _result(self, row: _Row) -> Decision | Exception:
        self._loop.check_open()
        if row.error:
            return many.naming(row.error, f"the input at index {row.index}")
        if row.scoring and self._is_current(row.scoring):
            return self._decision(row.scoring)
        return self.decide(row.given, is_worth_storing=False)
