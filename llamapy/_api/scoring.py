"""The log-probabilities of a text, and of several continuations of one prompt."""

from __future__ import annotations

from contextlib import closing

import numpy as np

from .._loop.outputs import EvaluationOutput, ScoreOutput
from .._loop.replicas.router import Requests
from .._loop.requests import EvaluateRequest, Pin, ScoreRequest
from .._loop.results import Logprob, Score
from .._loop.sampling import scored
from .._prompt.lengths import check_fits
from .._util.options import integer
from . import many


def score_of(tokens: list[int], found: list[Logprob], top: int) -> Score:
    logprobs = np.array([each.logprob for each in found], np.float32)
    return Score(tokens, logprobs, [each.top for each in found] if top else None)


def output_for(loop: Requests, tokens: list[int], top: int) -> ScoreOutput:
    if len(tokens) < 2:
        raise ValueError(f"scoring needs at least 2 tokens, and the text has {len(tokens)}")
    if min(tokens) < 0:
        raise ValueError("an image or a sound has no probability; score_choices scores what follows one")
    check_fits(len(tokens), loop.max_length, "text")
    return ScoreOutput(ScoreRequest(tokens=tokens[:-1], targets=tokens[1:], n_top=integer("top", top)))


def score_choices(loop: Requests, prompt: list[int], choices: list[list[int]], top: int) -> list[Score]:
    """Score each choice.

    The prompt's own logits score each choice's first token. The rest start from the cached prompt.
    """
    top = integer("top", top)
    if not prompt:
        raise ValueError("the prompt is empty")
    for index, choice in enumerate(choices):
        if not choice:
            raise ValueError(f"choice {index} is empty")
        check_fits(len(prompt) + len(choice), loop.max_length, f"prompt with choice {index}")
    if not choices:
        return []
    loop = loop.together()
    evaluated = EvaluationOutput(EvaluateRequest(tokens=prompt, pin=Pin()))
    loop.complete(evaluated)
    firsts = scored([choice[0] for choice in choices], evaluated.logits.values, top)

    def rest_of(choice: list[int]) -> ScoreOutput:
        return ScoreOutput(ScoreRequest(tokens=prompt + choice[:-1], targets=choice[1:], n_top=top))

    scores = []
    with closing(many.in_order(loop, choices, rest_of)) as rests:
        for choice, first, rest in zip(choices, firsts, rests, strict=True):
            if isinstance(rest, Exception):
                raise rest
            rest.raise_failure()
            scores.append(score_of(choice, [first, *rest.logprobs], top))
    if loop.adapters != evaluated.logits.adapters:  # another thread has changed them in between
        return score_choices(loop, prompt, choices, top)
    return scores
